/* The inverse DCT, from blocks of coefficients to a plane's samples. */
#include "samples.h"

#ifdef SIMD
/* The transform multiplies pairs of values: 0 and 4, 2 and 6, 1 and 3, 5 and 7. So coefficients are
 * stored with their rows in those pairs, and their columns in that order. */
void order_in_pairs(uint8_t order[BLOCK_SIZE]) {
    static const uint8_t rank[BLOCK_SIDE] = {0, 4, 2, 5, 1, 6, 3, 7};
    for (int i = 0; i < BLOCK_SIZE; i++) {
        int row = rank[i / 8];
        int column = rank[i % 8];
        order[i] = row / 2 * 16 + column / 4 * 8 + pair_place(column % 4, row % 2, 4);
    }
}

/* For the first four results, of values 1, 3, 5 and 7. */
static const int16_t ODD_WEIGHTS[4][4] = {{11363, 9633, 6437, 2260},
                                          {9633, -2259, -11362, -6436},
                                          {6437, -11362, 2261, 9633},
                                          {2260, -6436, 9633, -11363}};

enum { ROUNDS = 2 / PARTS }; /* in which a block's eight rows or columns are transformed */

/* The steps that move values between parts, or that NEON has an instruction for:
 *
 *   turn          makes the second pass's pairs of the first one's results
 *   store_rows    stores each part as two rows, four rows below the last part's */
#ifdef __x86_64__
SIMD INLINE void turn(Shorts packed[ROUNDS][4], Shorts pairs[ROUNDS][4]) {
    __m256 *rows = (__m256 *)packed;
    __m256 upper[2] = {_mm256_shuffle_ps(rows[0], rows[1], 0x88),
                       _mm256_shuffle_ps(rows[0], rows[1], 0xDD)};
    __m256 lower[2] = {_mm256_shuffle_ps(rows[2], rows[3], 0x88),
                       _mm256_shuffle_ps(rows[2], rows[3], 0xDD)};
    for (int i = 0; i < 2; i++) {
        pairs[0][i] = (Shorts)_mm256_permute2f128_ps(upper[i], lower[i], 0x20);
        pairs[0][2 + i] = (Shorts)_mm256_permute2f128_ps(upper[i], lower[i], 0x31);
    }
}

SIMD INLINE void store_rows(Ints rows, uint8_t *out, size_t stride) {
    __m128i parts[2] = {_mm256_castsi256_si128((__m256i)rows),
                        _mm256_extracti128_si256((__m256i)rows, 1)};
    for (int i = 0; i < 2; i++, out += 4 * stride) {
        _mm_storel_epi64((__m128i *)out, parts[i]);
        _mm_storeh_pi((__m64 *)(out + stride), (__m128)parts[i]);
    }
}
#else
INLINE void turn(Shorts packed[ROUNDS][4], Shorts pairs[ROUNDS][4]) {
    for (int round = 0; round < ROUNDS; round++) {
        for (int side = 0; side < 2; side++) {
            uint16x8_t *rows = (uint16x8_t *)packed[side] + 2 * round;
            uint16x8_t even = vuzp1q_u16(rows[0], rows[1]);
            uint16x8_t odd = vuzp2q_u16(rows[0], rows[1]);
            pairs[round][2 * side] = (Shorts)vuzp1q_u16(even, odd);
            pairs[round][2 * side + 1] = (Shorts)vuzp2q_u16(even, odd);
        }
    }
}

INLINE void store_rows(Ints rows, uint8_t *out, size_t stride) {
    vst1q_lane_u64((uint64_t *)out, (uint64x2_t)rows, 0);
    vst1q_lane_u64((uint64_t *)(out + stride), (uint64x2_t)rows, 1);
}
#endif

/* Four transforms at once in each part. Each of `packed` gets two results in a row for them. */
SIMD INLINE void transform(const Shorts pairs[4], int offset, int shift, Shorts packed[4]) {
    uint32_t half = (offset << shift) + (1 << (shift - 1));
    Ints sum = mix(pairs[0], 8192, 8192) + half;
    Ints difference = mix(pairs[0], 8192, -8192) + half;
    Ints outer = mix(pairs[1], 10703, 4433);
    Ints inner = mix(pairs[1], 4433, -10704);
    Ints even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
    Ints results[BLOCK_SIDE];
    for (int i = 0; i < 4; i++) {
        const int16_t *weights = ODD_WEIGHTS[i];
        Ints odd = add_mix(mix(pairs[2], weights[0], weights[1]), pairs[3], weights[2], weights[3]);
        results[i] = even[i] + odd;
        results[7 - i] = even[i] - odd;
    }
    for (int i = 0; i < 4; i++)
        packed[i] = shifted_to_shorts(results[2 * i], results[2 * i + 1], shift);
}

/* Returns the magnitudes between the two passes, ored together. */
SIMD INLINE Shorts inverse_dct(const int16_t *block, const Plane *plane, uint8_t *out) {
    Shorts pairs[ROUNDS][4];
    Shorts packed[ROUNDS][4];
    Shorts magnitudes = {0};
#pragma GCC unroll 2
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0, at = 8 * round; i < 4; i++, at += 16)
            pairs[round][i] = (Shorts)load(block + at) * (Shorts)load(plane->quantisers + at);
        transform(pairs[round], 0, 11, packed[round]);
        for (int i = 0; i < 4; i++)
            magnitudes |= magnitudes_of(packed[round][i]);
    }
    turn(packed, pairs);

    const Bytes by_rows = EACH_PART(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    size_t stride = plane->stride;
#pragma GCC unroll 2
    for (int round = 0; round < ROUNDS; round++, out += 4 * stride) {
        Shorts columns[4];
        transform(pairs[round], 128, 18, columns);
        Ints left = (Ints)picked(to_levels(columns[0], columns[1]), by_rows);
        Ints right = (Ints)picked(to_levels(columns[2], columns[3]), by_rows);
        store_rows(alternate_ints(left, right, false), out, stride);
        store_rows(alternate_ints(left, right, true), out + 2 * stride, stride);
    }
    return magnitudes;
}

/* No encoder makes magnitudes of 2^14 or more. Damage can, and libjpeg-turbo overflows in its own
 * way. */
enum { OVERFLOWING = 0xC000 };

SIMD static bool inverse_dcts_simd(const Blocks *given, const Plane *shared, uint8_t *out) {
    const Blocks blocks = *given; /* copies, which no store can change */
    const Plane plane = *shared;
    Shorts magnitudes = {0};
    for (size_t i = 0; i < blocks.count; i++)
        magnitudes |= inverse_dct(blocks.first + i * blocks.step, &plane, out + i * blocks.spacing);
    return is_zero((Ints)(magnitudes & OVERFLOWING));
}

#ifdef WIDE
/* AVX-512 holds a block in two registers, and can put it in any order at once. */
static struct {
    uint16_t from_stored[BLOCK_SIZE]; /* the first pass's pairs */
    uint32_t turned[BLOCK_SIZE / 2];  /* the second's */
    uint8_t in_rows[BLOCK_SIZE];
} ALIGNED(64) picks;

__attribute__((constructor)) static void prepare_picks(void) {
    uint8_t order[BLOCK_SIZE];
    order_in_pairs(order);
    for (int i = 0; i < BLOCK_SIZE; i++) {
        int row = i / 8, column = i % 8;
        int back = MIN(column, 7 - column); /* the last four results come in reverse */
        picks.from_stored[order[ZIGZAG[i]]] = i;
        if (row < 4)
            picks.turned[i] = column / 4 * 16 + back % 2 * 8 + row / 2 * 4 + back / 2 * 2 + row % 2;
        picks.in_rows[i] = back % 2 * 32 + row / 4 * 16 + column / 4 * 8 + back / 2 * 4 + row % 4;
    }
}

WIDE INLINE __m512i weights_by_half(const int16_t low[2], const int16_t high[2]) {
    return _mm512_mask_set1_epi32(_mm512_set1_epi32((uint16_t)low[0] | (uint32_t)low[1] << 16),
                                  0xFF00, (uint16_t)high[0] | (uint32_t)high[1] << 16);
}

/* Adds results `i` and `i + 1`, one in each half, of two pairs that also take a half each. */
WIDE INLINE __m512i add_results(__m512i sums, __m512i pairs, const int16_t weights[4][4], int i) {
    __m512i swapped = _mm512_shuffle_i64x2(pairs, pairs, 0x4E);
    sums = _mm512_dpwssd_epi32(sums, pairs, weights_by_half(weights[i], weights[i + 1] + 2));
    return _mm512_dpwssd_epi32(sums, swapped, weights_by_half(weights[i] + 2, weights[i + 1]));
}

/* Eight transforms. The first of `packed` gets results 0 to 3, and the second 7 to 4. */
WIDE INLINE void transform_wide(const __m512i pairs[2], int offset, int shift, __m512i packed[2]) {
    static const int16_t even_weights[4][4] = {{8192, 8192, 10703, 4433},
                                               {8192, -8192, 4433, -10704},
                                               {8192, -8192, -4433, 10704},
                                               {8192, 8192, -10703, -4433}};
    __m512i half = _mm512_set1_epi32((offset << shift) + (1 << (shift - 1)));
    __m512i sums[2], differences[2];
    for (int i = 0; i < 2; i++) {
        __m512i even = add_results(half, pairs[0], even_weights, 2 * i);
        __m512i odd = add_results(_mm512_setzero_si512(), pairs[1], ODD_WEIGHTS, 2 * i);
        sums[i] = _mm512_srai_epi32(_mm512_add_epi32(even, odd), shift);
        differences[i] = _mm512_srai_epi32(_mm512_sub_epi32(even, odd), shift);
    }
    packed[0] = _mm512_packs_epi32(sums[0], sums[1]);
    packed[1] = _mm512_packs_epi32(differences[0], differences[1]);
}

/* Of coefficients in the stored order. Each step goes over a strip of blocks, as the processor
 * cannot see from one whole block to the next, and would wait on each instruction. */
WIDE static bool inverse_dcts_wide(const Blocks *blocks, const Plane *plane, uint8_t *out) {
    enum { STRIP = 16 };

    __m512i quantisers[2], from_stored[2], turned[2], pairs[2], packed[2], strip[STRIP][2];
    __m512i in_rows = _mm512_load_si512(picks.in_rows);
    __m512i magnitudes = _mm512_setzero_si512();
    for (int i = 0; i < 2; i++) {
        quantisers[i] = _mm512_loadu_si512(plane->quantisers + 32 * i);
        from_stored[i] = _mm512_load_si512(picks.from_stored + 32 * i);
        turned[i] = _mm512_load_si512(picks.turned + 16 * i);
    }
    const int16_t *block = blocks->first;
    size_t stride = plane->stride, step = blocks->step, spacing = blocks->spacing;
    for (size_t left = blocks->count, count; (count = MIN(left, STRIP)); left -= count) {
        for (size_t n = 0; n < count; n++, block += step) {
            __m512i stored[2] = {_mm512_loadu_si512(block), _mm512_loadu_si512(block + 32)};
            for (int i = 0; i < 2; i++) {
                pairs[i] = _mm512_mullo_epi16(
                    _mm512_permutex2var_epi16(stored[0], from_stored[i], stored[1]), quantisers[i]);
            }
            transform_wide(pairs, 0, 11, strip[n]);
        }
        for (size_t n = 0; n < count; n++) {
            magnitudes |= _mm512_abs_epi16(strip[n][0]) | _mm512_abs_epi16(strip[n][1]);
            for (int i = 0; i < 2; i++)
                pairs[i] = _mm512_permutex2var_epi32(strip[n][0], turned[i], strip[n][1]);
            transform_wide(pairs, 128, 18, packed);
            strip[n][0] =
                _mm512_permutexvar_epi8(in_rows, _mm512_packus_epi16(packed[0], packed[1]));
        }
        for (size_t n = 0; n < count; n++, out += spacing)
            for (int row = 0; row < BLOCK_SIDE; row++)
                memcpy(out + row * stride, (uint8_t *)strip[n] + row * BLOCK_SIDE, BLOCK_SIDE);
    }
    return !_mm512_test_epi16_mask(magnitudes, _mm512_set1_epi16((int16_t)OVERFLOWING));
}
#endif

bool inverse_dcts(const Blocks *blocks, const Plane *plane, uint8_t *out) {
    return WIDEST(inverse_dcts)(blocks, plane, out);
}
#endif
