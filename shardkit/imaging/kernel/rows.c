/* The vertical filter and the last step to a stored row, in portable C and with vectors.
 * Both give the same bytes. */
#include "kernel.h"

#ifdef SIMD
SIMD INLINE void filter_rows_by(int pairs, const uint8_t **restrict rows,
                                const int16_t *restrict weights, uint8_t *restrict out,
                                size_t size) {
    const Ints half = (Ints){0} + HALF;
    for (size_t next = 0; next < size; next += VECTOR) {
        size_t at = MIN(next, size - VECTOR); /* the last step overlaps rather than overruns */
        Ints sums[4] = {half, half, half, half};
        for (int pair = 0; pair < pairs; pair++) {
            Shorts weight = each_pair(weights + 2 * pair);
            Bytes a = load(rows[2 * pair] + at);
            Bytes b = load(rows[2 * pair + 1] + at);
            for (int i = 0; i < 4; i++)
                sums[i] = add_products(sums[i], pair_widened(a, b, i), weight);
        }
        store(out + at, to_bytes(sums));
    }
}

SIMD INLINE void blend_rows(const uint8_t *first, const uint8_t *second, int weight, uint8_t *out,
                            size_t size) {
    const Shorts weights = (Shorts){0} + (uint16_t)weight;
    for (size_t next = 0; next < size; next += VECTOR) {
        size_t at = MIN(next, size - VECTOR);
        Bytes a = load(first + at);
        Bytes b = load(second + at);
        store(out + at, to_levels(between(pair_bytes(a, b, false), weights),
                                  between(pair_bytes(a, b, true), weights)));
    }
}

SIMD static void filter_rows_simd(const uint8_t **rows, const int16_t *weights, int count,
                                  uint8_t *out, size_t size) {
    int pairs = (count + 1) / 2;
    if (count == 2)
        blend_rows(rows[0], rows[1], weights[1], out, size);
    else if (pairs == 2)
        filter_rows_by(2, rows, weights, out, size);
    else
        filter_rows_by(pairs, rows, weights, out, size);
}
#endif

#ifdef __x86_64__
/* Returns how many values it stored. A float batch dwarfs the cache, so the stores go past it. */
SIMD static size_t store_floats_simd(const Style *style, const uint8_t *row, float *out,
                                     size_t size) {
    __m256 scale[3], bias[3];
    for (int i = 0; i < 3; i++) {
        __m256i channels =
            _mm256_setr_epi32(2 * i % 3, (2 * i + 1) % 3, (2 * i + 2) % 3, 2 * i % 3,
                              (2 * i + 1) % 3, (2 * i + 2) % 3, 2 * i % 3, (2 * i + 1) % 3);
        scale[i] =
            _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(style->scale)), channels);
        bias[i] =
            _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(style->bias)), channels);
    }
    bool aligned = (uintptr_t)out % 32 == 0;
    size_t at = 0;
    while (at + 24 <= size) {
        for (int i = 0; i < 3; i++, at += 8) {
            __m256i levels = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(row + at)));
            __m256 values = _mm256_cvtepi32_ps(levels) * scale[i] + bias[i];
            if (aligned)
                _mm256_stream_ps(out + at, values);
            else
                _mm256_storeu_ps(out + at, values);
        }
    }
    return at;
}

/* `grey_of` for eight pixels. Green's weight is over 15 bits, so it comes in two halves. */
SIMD INLINE __m256i eight_greys(const uint8_t *pixels) {
    const __m256i red_green =
        _mm256_setr_epi8(0, -1, 1, -1, 3, -1, 4, -1, 6, -1, 7, -1, 9, -1, 10, -1, 4, -1, 5, -1, 7,
                         -1, 8, -1, 10, -1, 11, -1, 13, -1, 14, -1);
    const __m256i green_blue = _mm256_add_epi16(red_green, _mm256_set1_epi16(1));
    __m256i bytes =
        _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)pixels)),
                                _mm_loadu_si128((const __m128i *)(pixels + 8)), 1);
    __m256i first = _mm256_madd_epi16(_mm256_shuffle_epi8(bytes, red_green),
                                      _mm256_set1_epi32(19595 | 19235 << 16));
    __m256i second = _mm256_madd_epi16(_mm256_shuffle_epi8(bytes, green_blue),
                                       _mm256_set1_epi32(19235 | 7471 << 16));
    __m256i sum = _mm256_add_epi32(_mm256_add_epi32(first, second), _mm256_set1_epi32(32768));
    return _mm256_srli_epi32(sum, 16);
}

/* For at least 32 pixels. */
SIMD void greys_simd(const uint8_t *pixels, uint8_t *out, size_t count) {
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for (size_t next = 0; next < count; next += 32) {
        size_t at = MIN(next, count - 32);
        const uint8_t *from = pixels + 3 * at;
        __m256i low = _mm256_packs_epi32(eight_greys(from), eight_greys(from + 24));
        __m256i high = _mm256_packs_epi32(eight_greys(from + 48), eight_greys(from + 72));
        _mm256_storeu_si256((__m256i *)(out + at),
                            _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
    }
}
#endif

static void make_greys(const uint8_t *pixels, uint8_t *out, size_t count) {
#ifdef SIMD
    if (use_simd && count >= 32)
        return greys_simd(pixels, out, count);
#endif
    for (size_t i = 0; i < count; i++)
        out[i] = grey_of(pixel_at(pixels + 3 * i));
}

INLINE void store_grey_inline(const Style *style, const uint8_t *pixels, uint8_t *restrict out,
                              size_t count) {
    enum { STRIP = 1024 };

    if (style->item_size == 1)
        return make_greys(pixels, out, count);
    uint8_t greys[STRIP];
    for (size_t first = 0; first < count; first += STRIP) {
        size_t length = MIN(count - first, STRIP);
        make_greys(pixels + 3 * first, greys, length);
        if (style->item_size == 2) {
            for (size_t i = 0; i < length; i++)
                ((uint16_t *)out)[first + i] = style->table[0][greys[i]];
        } else {
            float scale = style->scale[0];
            float bias = style->bias[0];
            for (size_t i = 0; i < length; i++)
                ((float *)out)[first + i] = greys[i] * scale + bias;
        }
    }
}

#ifdef __x86_64__
SIMD static void store_grey_avx2(const Style *style, const uint8_t *pixels, uint8_t *out,
                                 size_t count) {
    store_grey_inline(style, pixels, out, count);
}
#endif

void store_grey(const Style *style, const uint8_t *pixels, uint8_t *out, size_t count) {
#ifdef __x86_64__
    if (use_simd)
        return store_grey_avx2(style, pixels, out, count);
#endif
    store_grey_inline(style, pixels, out, count);
}

void filter_rows(const uint8_t **rows, const int16_t *weights, int count, uint8_t *out,
                 size_t size) {
#ifdef SIMD
    if (use_simd && size >= VECTOR)
        return filter_rows_simd(rows, weights, count, out, size);
#endif
    enum { STRIP = 256 }; /* in strips, which compilers vectorise */

    for (size_t at = 0; at < size; at += STRIP) {
        size_t length = MIN(STRIP, size - at);
        int32_t sums[STRIP] = {0};
        for (int tap = 0; tap < count; tap++)
            for (size_t i = 0; i < length; i++)
                sums[i] += rows[tap][at + i] * weights[tap];
        for (size_t i = 0; i < length; i++)
            out[at + i] = to_byte(sums[i] + HALF);
    }
}

void store_levels(const Style *style, const uint8_t *row, uint8_t *out, size_t size) {
    size_t at = 0;
    if (style->item_size == 2) {
        for (; at < size; at += 3)
            for (int channel = 0; channel < 3; channel++)
                ((uint16_t *)out)[at + channel] = style->table[channel][row[at + channel]];
        return;
    }
#ifdef __x86_64__
    if (use_simd)
        at = store_floats_simd(style, row, (float *)out, size);
#endif
    for (; at < size; at += 3) {
        for (int channel = 0; channel < 3; channel++) {
            ((float *)out)[at + channel] =
                row[at + channel] * style->scale[channel] + style->bias[channel];
        }
    }
}

/* Stores that went past the cache must land before another thread is told of them. */
void finish_stores(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}
