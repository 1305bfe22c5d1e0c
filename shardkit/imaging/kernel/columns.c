/* The horizontal filter, in portable C, AVX2 and AVX-512. All give the same bytes. */
#include "kernel.h"

#ifdef SIMD
enum { BLENDS = AVX512 + 1 }; /* the other loops are named by their instruction set */

SIMD INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                   _mm_loadu_si128((const __m128i *)high), 1);
}

/* Eight outputs at a time: register i holds outputs i and i + 4, one in each half. */
SIMD INLINE void filter_columns_by(int pairs, const Resizer *resizer, const uint8_t *row,
                                   uint8_t *out) {
    const __m256i spread[2] = {/* two neighbouring pixels, as 16-bit R R G G B B */
                               _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                   0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1)),
                               _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                   6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1))};
    const __m256i squeeze = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const __m256i *weights = resizer->lanes.data;
    const int32_t *starts = resizer->x.starts;
    for (int left = resizer->width; left > 0; left -= 8, starts += 8, out += 24) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) {
            const uint8_t *low = row + 3 * (size_t)starts[i];
            const uint8_t *high = row + 3 * (size_t)starts[i + 4];
            sums[i] = _mm256_set1_epi32(HALF);
            for (int pair = 0; pair < pairs; pair += 2, low += 12, high += 12) {
                __m256i pixels = load_halves(low, high);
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

SIMD static void filter_columns_avx2(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    switch (resizer->x.pairs) { /* a constant lets the compiler unroll */
    case 1:
        filter_columns_by(1, resizer, row, out);
        break;
    case 2:
        filter_columns_by(2, resizer, row, out);
        break;
    case 3:
        filter_columns_by(3, resizer, row, out);
        break;
    case 4:
        filter_columns_by(4, resizer, row, out);
        break;
    default:
        filter_columns_by(resizer->x.pairs, resizer, row, out);
    }
}

/* Lay the weights out in the order in which that loop multiplies by them. */
static bool prepare_avx2(Resizer *resizer) {
    const Taps *x = &resizer->x;
    size_t outputs = (resizer->width + 7) & ~7;
    uint8_t *lanes = reserve(&resizer->lanes, outputs * x->pairs * 16);
    for (size_t i = 0; lanes && i < outputs; i++) {
        for (int pair = 0; pair < x->pairs; pair++) {
            uint8_t *lane = lanes + ((i / 8 * 4 + i % 4) * x->pairs + pair) * 32 + (i & 4) * 4;
            for (int channel = 0; channel < 4; channel++)
                memcpy(lane + 4 * channel, x->weights + i * x->stride + 2 * pair, 4);
        }
    }
    return lanes;
}

/* Where a picture grows by bilinear filtering, 32 values at a time. Each eight of them blend
 * pairs of levels that are picked from the 16 bytes at a window. */
typedef struct ALIGNED(32) {
    uint8_t picks[2][16]
                 [2]; /* these two hold eights 0 and 2, then 1 and 3, which packing puts in order */
    int16_t weights[2][16];
    uint32_t windows[4];
} Blends;

SIMD static void blend_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    const Blends *next = resizer->lanes.data;
    for (uint8_t *end = out + 3 * resizer->width; out < end; out += 32, next++) {
        __m256i values[2];
        for (int i = 0; i < 2; i++) {
            __m256i levels =
                _mm256_shuffle_epi8(load_halves(row + next->windows[i], row + next->windows[i + 2]),
                                    _mm256_load_si256((const __m256i *)next->picks[i]));
            values[i] = between(levels, _mm256_load_si256((const __m256i *)next->weights[i]));
        }
        _mm256_storeu_si256((__m256i *)out, _mm256_packus_epi16(values[0], values[1]));
    }
}

static bool prepare_blends(Resizer *resizer) {
    const Taps *x = &resizer->x;
    size_t values = 3 * resizer->width;
    size_t size = (values + 31) / 32 * sizeof(Blends);
    Blends *all = x->pairs == 1 ? reserve(&resizer->lanes, size) : NULL;
    if (!all)
        return false;
    memset(all, 0, size);
    for (size_t first = 0; first < values; first += 8) {
        size_t end = MIN(first + 8, values);
        size_t eight = first / 8 % 4;
        Blends *blends = all + first / 32;
        uint32_t window = blends->windows[eight] =
            3 * MIN(x->starts[first / 3], x->starts[(end - 1) / 3]);
        for (size_t value = first, lane = eight / 2 * 8; value < end; value++, lane++) {
            uint32_t at = 3 * x->starts[value / 3] + value % 3 - window;
            if (at >= 16 - 3 || !x->counts[value / 3])
                return false;
            blends->picks[eight % 2][lane][0] = at;
            blends->picks[eight % 2][lane][1] = at + 3;
            blends->weights[eight % 2][lane] = x->weights[value / 3 * x->stride + 1];
        }
    }
    return true;
}

/* Five outputs at a time, with a 32-bit lane for each channel. A group is a register that picks
 * each lane's first two inputs from 64 bytes, and one register of weights for each pair of taps. */
enum { GROUP = 5, LANES = 16, WINDOW = LANES - 1 /* the spare lane: where those bytes start */ };

WIDE INLINE void filter_groups_by(int pairs, const Resizer *resizer, const uint8_t *row,
                                  uint8_t *out) {
    const __mmask64 low_bytes = 0x5555555555555555;
    const uint32_t *group = resizer->lanes.data;
    for (int left = resizer->width; left > 0; left -= GROUP, out += 3 * GROUP) {
        __m512i window = _mm512_loadu_si512(row + group[WINDOW]);
        __m512i picks = _mm512_load_si512(group);
        __m512i sums = _mm512_set1_epi32(HALF);
        group += LANES;
        for (int pair = 0; pair < pairs; pair++, group += LANES) {
            __m512i words = _mm512_maskz_permutexvar_epi8(low_bytes, picks, window);
            sums = _mm512_add_epi32(sums, _mm512_madd_epi16(words, _mm512_load_si512(group)));
            picks = _mm512_add_epi8(picks, _mm512_set1_epi8(6)); /* on to the next two pixels */
        }
        sums = _mm512_max_epi32(_mm512_srai_epi32(sums, WEIGHT_BITS), _mm512_setzero_si512());
        _mm_storeu_si128((__m128i *)out, _mm512_cvtusepi32_epi8(sums));
    }
}

WIDE static void filter_columns_avx512(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    switch (resizer->x.pairs) {
    case 1:
        filter_groups_by(1, resizer, row, out);
        break;
    case 2:
        filter_groups_by(2, resizer, row, out);
        break;
    case 3:
        filter_groups_by(3, resizer, row, out);
        break;
    case 4:
        filter_groups_by(4, resizer, row, out);
        break;
    default:
        filter_groups_by(resizer->x.pairs, resizer, row, out);
    }
}

/* Fails if the picture shrinks so much that a group's inputs lie over 64 bytes apart. */
static bool prepare_avx512(Resizer *resizer) {
    const Taps *x = &resizer->x;
    size_t step = (1 + x->pairs) * LANES;
    size_t groups = (resizer->width + GROUP - 1) / GROUP;
    uint32_t *group = reserve(&resizer->lanes, groups * step * sizeof *group);
    for (int first = 0; group && first < resizer->width; first += GROUP, group += step) {
        int end = MIN(first + GROUP, resizer->width);
        int low = x->end - x->first;
        for (int i = first; i < end; i++)
            low = x->counts[i] ? MIN(low, x->starts[i]) : low;
        group[WINDOW] = 3 * low;
        for (size_t i = first; i < (size_t)end; i++) {
            uint32_t *lane = group + 3 * (i - first);
            uint32_t at = x->counts[i] ? 3 * (x->starts[i] - low) : 0;
            if (at + 6 * x->pairs > 64)
                return false;
            for (int channel = 0; channel < 3; channel++, lane++, at++) {
                *lane = at | (at + 3) << 16;
                for (int pair = 0; pair < x->pairs; pair++)
                    memcpy(lane + (1 + pair) * LANES, x->weights + i * x->stride + 2 * pair, 4);
            }
        }
    }
    return group;
}
#endif

const char *prepare_columns(Resizer *resizer) {
    resizer->column_loop = resizer->copies_columns ? PORTABLE : use_simd;
#ifdef SIMD
    if (resizer->column_loop && prepare_blends(resizer))
        resizer->column_loop = BLENDS;
    if (resizer->column_loop == AVX512 && !prepare_avx512(resizer))
        resizer->column_loop = AVX2;
    if (resizer->column_loop == AVX2 && !prepare_avx2(resizer))
        return NO_MEMORY;
#endif
    return NULL;
}

void filter_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
#ifdef SIMD
    if (resizer->column_loop == BLENDS)
        return blend_columns(resizer, row, out);
    if (resizer->column_loop == AVX512)
        return filter_columns_avx512(resizer, row, out);
    if (resizer->column_loop == AVX2)
        return filter_columns_avx2(resizer, row, out);
#endif
    const Taps *x = &resizer->x;
    for (size_t i = 0; i < (size_t)resizer->width; i++) {
        const uint8_t *pixel = row + 3 * (size_t)x->starts[i];
        const int16_t *weights = x->weights + i * x->stride;
        int32_t sums[3] = {HALF, HALF, HALF};
        for (int tap = 0; tap < x->counts[i]; tap++, pixel += 3)
            for (int channel = 0; channel < 3; channel++)
                sums[channel] += pixel[channel] * weights[tap];
        for (int channel = 0; channel < 3; channel++)
            *out++ = to_byte(sums[channel]);
    }
}
