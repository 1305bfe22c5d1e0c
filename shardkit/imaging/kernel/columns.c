/* The horizontal filter, in portable C, with vectors, and in AVX-512. All give the same bytes. */
#include "kernel.h"

#ifdef SIMD
enum { BLENDS = AVX512 + 1 }; /* the other loops are named by their instruction set */

enum { OUTPUTS = 4 * PARTS };

/* Four outputs at a time in each part: vector i holds output i, and then output i + 4. */
SIMD INLINE void filter_columns_by(int pairs, const Resizer *resizer, const uint8_t *row,
                                   uint8_t *out) {
    const Bytes spread[2] = {pick_two_pixels(0), pick_two_pixels(6)};
    const Bytes squeeze = EACH_PART(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 15, 15, 15, 15);
    const Shorts *weights = resizer->lanes.data;
    const int32_t *starts = resizer->x.starts;
    for (int left = resizer->width; left > 0;
         left -= OUTPUTS, starts += OUTPUTS, out += 3 * OUTPUTS) {
        Ints sums[4];
        for (int i = 0; i < 4; i++) {
            const uint8_t *low = row + 3 * (size_t)starts[i];
            const uint8_t *high = row + 3 * (size_t)starts[i + OUTPUTS - 4];
            sums[i] = (Ints){0} + HALF;
            for (int pair = 0; pair < pairs; pair += 2, low += 12, high += 12) {
                Bytes pixels = load_parts(low, high);
                for (int half = 0; half < 2 && pair + half < pairs; half++)
                    sums[i] =
                        add_products(sums[i], (Shorts)picked(pixels, spread[half]), *weights++);
            }
        }
        store_parts(out, out + 12, picked(to_bytes(sums), squeeze));
    }
}

SIMD static void filter_columns_simd(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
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
SIMD static bool prepare_simd(Resizer *resizer) {
    const Taps *x = &resizer->x;
    size_t outputs = (resizer->width + 7) & ~7;
    uint8_t *lanes = reserve(&resizer->lanes, outputs * x->pairs * 16);
    for (size_t i = 0; lanes && i < outputs; i++) {
        for (int pair = 0; pair < x->pairs; pair++) {
            size_t vector = (i / OUTPUTS * 4 + i % 4) * x->pairs + pair;
            Shorts weights = each_pair(x->weights + i * x->stride + 2 * pair);
            memcpy(lanes + vector * VECTOR + i % OUTPUTS / 4 * 16, &weights, 16);
        }
    }
    return lanes;
}

/* Where a picture grows by bilinear filtering, a vector of values at a time. Each eight of them
 * blend pairs of levels that are picked from the 16 bytes at a window. */
typedef struct {
    Bytes picks[2]; /* these two hold the even eights, then the odd, which packing puts in order */
    Shorts weights[2];
    uint32_t windows[2 * PARTS];
} Blends;

SIMD static void blend_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
    const Blends *next = resizer->lanes.data;
    for (uint8_t *end = out + 3 * resizer->width; out < end; out += VECTOR, next++) {
        Shorts values[2];
        for (int i = 0; i < 2; i++) {
            Bytes levels =
                load_parts(row + next->windows[i], row + next->windows[i + 2 * PARTS - 2]);
            values[i] = between(picked(levels, next->picks[i]), next->weights[i]);
        }
        store(out, to_levels(values[0], values[1]));
    }
}

static bool prepare_blends(Resizer *resizer) {
    const Taps *x = &resizer->x;
    size_t values = 3 * resizer->width;
    size_t size = (values + VECTOR - 1) / VECTOR * sizeof(Blends);
    Blends *all = x->pairs == 1 ? reserve(&resizer->lanes, size) : NULL;
    if (!all)
        return false;
    memset(all, 0, size);
    for (size_t first = 0; first < values; first += 8) {
        size_t end = MIN(first + 8, values);
        size_t eight = first % VECTOR / 8;
        Blends *blends = all + first / VECTOR;
        uint32_t window = blends->windows[eight] =
            3 * MIN(x->starts[first / 3], x->starts[(end - 1) / 3]);
        uint8_t *picks = (uint8_t *)&blends->picks[eight % 2] + eight / 2 * 16;
        int16_t *weights = (int16_t *)&blends->weights[eight % 2] + eight / 2 * 8;
        for (size_t value = first, lane = 0; value < end; value++, lane++) {
            uint32_t at = 3 * x->starts[value / 3] + value % 3 - window;
            if (at >= 16 - 3 || !x->counts[value / 3])
                return false;
            picks[pair_place(lane, 0, 8)] = at;
            picks[pair_place(lane, 1, 8)] = at + 3;
            weights[lane] = x->weights[value / 3 * x->stride + 1];
        }
    }
    return true;
}
#endif

#ifdef WIDE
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
            sums = _mm512_dpwssd_epi32(sums, words, _mm512_load_si512(group));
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
#ifdef WIDE
    if (resizer->column_loop == AVX512 && !prepare_avx512(resizer))
        resizer->column_loop = VECTORS;
#endif
    if (resizer->column_loop == VECTORS && !prepare_simd(resizer))
        return NO_MEMORY;
#endif
    return NULL;
}

void filter_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out) {
#ifdef SIMD
    if (resizer->column_loop == BLENDS)
        return blend_columns(resizer, row, out);
#ifdef WIDE
    if (resizer->column_loop == AVX512)
        return filter_columns_avx512(resizer, row, out);
#endif
    if (resizer->column_loop == VECTORS)
        return filter_columns_simd(resizer, row, out);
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
