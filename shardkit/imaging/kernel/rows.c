/* The inner loops over one row, in portable C and in AVX2. Both give the same bytes. */
#include "kernel.h"

enum { HALF = 1 << (WEIGHT_BITS - 1) };

INLINE uint8_t to_byte(int32_t sum) { return MIN(MAX(sum >> WEIGHT_BITS, 0), 255); }

#ifdef SIMD
SIMD INLINE __m256i to_bytes(const __m256i sums[4]) {
    __m256i shifted[4];
    for (int i = 0; i < 4; i++) shifted[i] = _mm256_srai_epi32(sums[i], WEIGHT_BITS);
    return _mm256_packus_epi16(_mm256_packs_epi32(shifted[0], shifted[1]),
                               _mm256_packs_epi32(shifted[2], shifted[3]));
}

/* Eight outputs at a time: register i holds outputs i and i + 4, one in each half. */
SIMD INLINE void filter_columns_by(int pairs, const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    const __m256i spread[2] = { /* two neighbouring pixels, as 16-bit R R G G B B */
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1))};
    const __m256i squeeze =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const __m256i *weights = resizer->lanes.data;
    const int32_t *starts = resizer->x.starts;
    for (int left = resizer->width; left > 0; left -= 8, starts += 8, out += 24) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) {
            const uint8_t *low = row + 3 * (size_t)starts[i], *high = row + 3 * (size_t)starts[i + 4];
            sums[i] = _mm256_set1_epi32(HALF);
            for (int pair = 0; pair < pairs; pair += 2, low += 12, high += 12) {
                __m256i pixels = _mm256_loadu2_m128i((const __m128i *)high, (const __m128i *)low);
                for (int half = 0; half < 2 && pair + half < pairs; half++) {
                    __m256i words = _mm256_shuffle_epi8(pixels, spread[half]);
                    __m256i product = _mm256_madd_epi16(words, _mm256_loadu_si256(weights++));
                    sums[i] = _mm256_add_epi32(sums[i], product);
                }
            }
        }
        __m256i bytes = _mm256_shuffle_epi8(to_bytes(sums), squeeze);
        _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(out + 12), _mm256_extracti128_si256(bytes, 1));
    }
}

SIMD static void filter_columns_simd(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    switch (resizer->x.pairs) { /* a constant lets the compiler unroll */
    case 1: filter_columns_by(1, resizer, row, out); break;
    case 2: filter_columns_by(2, resizer, row, out); break;
    case 3: filter_columns_by(3, resizer, row, out); break;
    case 4: filter_columns_by(4, resizer, row, out); break;
    default: filter_columns_by(resizer->x.pairs, resizer, row, out);
    }
}

SIMD INLINE void filter_rows_by(int pairs, const uint8_t **restrict rows,
                                const int16_t *restrict weights, uint8_t *restrict out, size_t size) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(HALF);
    for (size_t next = 0; next < size; next += 32) {
        size_t at = MIN(next, size - 32); /* the last step overlaps rather than overruns */
        __m256i sums[4] = {half, half, half, half};
        for (int pair = 0; pair < pairs; pair++) {
            __m256i weight = _mm256_broadcastd_epi32(_mm_loadu_si32(weights + 2 * pair));
            __m256i a = _mm256_loadu_si256((const __m256i *)(rows[2 * pair] + at));
            __m256i b = _mm256_loadu_si256((const __m256i *)(rows[2 * pair + 1] + at));
            __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
            __m256i words[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
            for (int i = 0; i < 4; i++)
                sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(words[i], weight));
        }
        _mm256_storeu_si256((__m256i *)(out + at), to_bytes(sums));
    }
}

SIMD static void filter_rows_simd(const uint8_t **rows, const int16_t *weights, int pairs,
                                  uint8_t *out, size_t size) {
    if (pairs == 1) filter_rows_by(1, rows, weights, out, size);
    else if (pairs == 2) filter_rows_by(2, rows, weights, out, size);
    else filter_rows_by(pairs, rows, weights, out, size);
}

/* Returns how many values it stored. A float batch dwarfs the cache, so the stores go past it. */
SIMD static size_t store_floats_simd(const Style *style, const uint8_t *row, float *out, size_t size) {
    __m256 scale[3], bias[3];
    for (int i = 0; i < 3; i++) {
        __m256i channels = _mm256_setr_epi32(2 * i % 3, (2 * i + 1) % 3, (2 * i + 2) % 3, 2 * i % 3,
                                             (2 * i + 1) % 3, (2 * i + 2) % 3, 2 * i % 3, (2 * i + 1) % 3);
        scale[i] = _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(style->scale)), channels);
        bias[i] = _mm256_permutevar8x32_ps(_mm256_castps128_ps256(_mm_loadu_ps(style->bias)), channels);
    }
    bool aligned = (uintptr_t)out % 32 == 0;
    size_t at = 0;
    while (at + 24 <= size)
        for (int i = 0; i < 3; i++, at += 8) {
            __m256i levels = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(row + at)));
            __m256 values = _mm256_cvtepi32_ps(levels) * scale[i] + bias[i];
            if (aligned) _mm256_stream_ps(out + at, values);
            else _mm256_storeu_ps(out + at, values);
        }
    return at;
}
#endif

/* Lay the horizontal weights out in the order in which the SIMD loop multiplies by them. */
const char *prepare_columns(Resizer *resizer) {
    const Taps *x = &resizer->x;
    if (!use_simd || resizer->copies_columns) return NULL;
    size_t outputs = (resizer->width + 7) & ~7;
    uint8_t *lanes = reserve(&resizer->lanes, outputs * x->pairs * 16);
    if (!lanes) return NO_MEMORY;
    for (size_t i = 0; i < outputs; i++)
        for (int pair = 0; pair < x->pairs; pair++) {
            uint8_t *lane = lanes + ((i / 8 * 4 + i % 4) * x->pairs + pair) * 32 + (i & 4) * 4;
            for (int channel = 0; channel < 4; channel++)
                memcpy(lane + 4 * channel, x->weights + i * x->stride + 2 * pair, 4);
        }
    return NULL;
}

void filter_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
#ifdef SIMD
    if (use_simd) return filter_columns_simd(resizer, row, out);
#endif
    const Taps *x = &resizer->x;
    for (size_t i = 0; i < (size_t)resizer->width; i++) {
        const uint8_t *pixel = row + 3 * (size_t)x->starts[i];
        const int16_t *weights = x->weights + i * x->stride;
        int32_t sums[3] = {HALF, HALF, HALF};
        for (int tap = 0; tap < x->counts[i]; tap++, pixel += 3)
            for (int channel = 0; channel < 3; channel++) sums[channel] += pixel[channel] * weights[tap];
        for (int channel = 0; channel < 3; channel++) *out++ = to_byte(sums[channel]);
    }
}

void filter_rows(const uint8_t **rows, const int16_t *weights, int count, uint8_t *out, size_t size) {
#ifdef SIMD
    if (use_simd && size >= 32) return filter_rows_simd(rows, weights, (count + 1) / 2, out, size);
#endif
    enum { STRIP = 256 }; /* in strips, which compilers vectorise */
    for (size_t at = 0; at < size; at += STRIP) {
        size_t length = MIN(STRIP, size - at);
        int32_t sums[STRIP] = {0};
        for (int tap = 0; tap < count; tap++)
            for (size_t i = 0; i < length; i++) sums[i] += rows[tap][at + i] * weights[tap];
        for (size_t i = 0; i < length; i++) out[at + i] = to_byte(sums[i] + HALF);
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
#ifdef SIMD
    if (use_simd) at = store_floats_simd(style, row, (float *)out, size);
#endif
    for (; at < size; at += 3)
        for (int channel = 0; channel < 3; channel++)
            ((float *)out)[at + channel] = row[at + channel] * style->scale[channel] + style->bias[channel];
}

/* Stores that went past the cache must land before another thread is told of them. */
void finish_stores(void) {
#ifdef SIMD
    _mm_sfence();
#endif
}
