/* From coefficients to rows of RGB for the resizer, to the same bytes as libjpeg-turbo.
 * cuda/kernels/pixels.h has the same arithmetic in plain C. */
#include "scan.h"

#ifdef SIMD
enum {
    BORDER = 32,                     /* bytes on each side of a plane's row */
    MOST_LINES = 2 * BLOCK_SIDE + 1, /* that one row of MCUs completes */
};

/* Two rows of MCUs of one component, as a ring, since chroma is mixed with the rows around it. */
typedef struct {
    uint8_t *samples;
    size_t stride;
    int rows;
    int16_t quantisers[BLOCK_SIZE] ALIGNED(32);
} Plane;

INLINE uint8_t *row_of(const Plane *plane, int row) {
    return plane->samples + (row & (plane->rows - 1)) * plane->stride;
}

/* The transform multiplies pairs of values: 0 and 4, 2 and 6, 1 and 3, 5 and 7. So coefficients are
 * stored with their rows in those pairs, and their columns in that order. */
static void order_in_pairs(uint8_t order[BLOCK_SIZE]) {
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
 *   store_rows    stores each part as two rows, four rows below the last part's
 *   store_pixels  clamps three channels, and stores them as RGB */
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

SIMD INLINE void store_pixels(Shorts red, Shorts green, Shorts blue, uint8_t *out) {
    __m256i reds_greens = (__m256i)to_levels(red, green);
    __m256i blues = (__m256i)to_levels(blue, blue);
#define PICK(bytes, ...) \
    _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__)))
    __m256i head = PICK(reds_greens, 0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5) |
                   PICK(blues, -1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1);
    __m256i tail = PICK(reds_greens, 13, -1, 6, 14, -1, 7, 15, -1, -1, -1, -1, -1, -1, -1, -1, -1) |
                   PICK(blues, -1, 5, -1, -1, 6, -1, -1, 7, -1, -1, -1, -1, -1, -1, -1, -1);
    _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(head));
    _mm_storel_epi64((__m128i *)(out + 16), _mm256_castsi256_si128(tail));
    _mm_storeu_si128((__m128i *)(out + 24), _mm256_extracti128_si256(head, 1));
    _mm_storel_epi64((__m128i *)(out + 40), _mm256_extracti128_si256(tail, 1));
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

INLINE void store_pixels(Shorts red, Shorts green, Shorts blue, uint8_t *out) {
    uint8x8x3_t channels = {
        {vqmovun_s16((int16x8_t)red), vqmovun_s16((int16x8_t)green), vqmovun_s16((int16x8_t)blue)}};
    vst3_u8(out, channels);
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

/* Blocks of one component, each `step` after the last, that lie `spacing` apart in their plane. */
typedef struct {
    const int16_t *first;
    size_t count, step, spacing;
} Blocks;

/* No encoder makes magnitudes of 2^14 or more. Damage can, and libjpeg-turbo overflows in its own
 * way. */
enum { OVERFLOWING = 0xC000 };

/* False if they overflow. */
SIMD static bool inverse_dcts(const Blocks *given, const Plane *shared, uint8_t *out) {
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
    uint8_t interleaved[128]; /* RGB, from packed reds and greens, and then blues */
    uint8_t neighbours[64];   /* the nearest chroma and the next, for each pixel */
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
        picks.neighbours[i] = 1 + i / 4 + (i % 2 ? i % 4 - 2 : 0);
    }
    for (int i = 0; i < 3 * 32; i++)
        picks.interleaved[i] = i / 24 * 16 + i / 3 % 8 + (i % 3 == 2 ? 64 : i % 3 * 8);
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

/* Fills the planes with the crop's share of one row of MCUs. */
static PixelOutcome decode_mcu_row(Entropy *entropy, const Grid *grid, const Plane *planes,
                                   int row) {
    bool fit = true;
    for (int done = 0, count; done < length_of(grid->columns); done += count) {
        const int16_t *mcus =
            entropy_mcus(entropy, row * grid->across + grid->columns.first + done, &count);
        if (!mcus)
            return PIXELS_REFUSED;
        count = MIN(count, length_of(grid->columns) - done);
        for (int block = 0; block < grid->blocks; block++) {
            const Plane *plane = planes + grid->components[block];
            bool is_luma = !grid->components[block];
            int across = is_luma ? grid->luma_across : 1;
            int number = is_luma ? block : 0;
            uint8_t *out = row_of(plane, row * plane->rows / 2 + number / across * BLOCK_SIDE) +
                           BLOCK_SIDE * (done * across + number % across);
            Blocks blocks = {mcus + block * BLOCK_SIZE, count, grid->size, BLOCK_SIDE * across};
            fit &= WIDEST(inverse_dcts)(&blocks, plane, out);
        }
    }
    return fit ? PIXELS_MADE : PIXELS_OVERFLOWED;
}

/* At the picture's edges, halved chroma is its own neighbour. */
static void repeat_edges(const Plane *plane, int row, int last_column) {
    for (int i = 0; i < BLOCK_SIDE; i++) {
        uint8_t *samples = row_of(plane, row * BLOCK_SIDE + i);
        samples[-1] = samples[0];
        samples[last_column + 1] = samples[last_column];
    }
}

enum { PIXELS = VECTOR / 2 }; /* at a time */

/* Their chroma, less 128, from an even column on: three parts of the nearest sample to one of the
 * next, along both axes. */
SIMD INLINE Shorts upsampled(const uint8_t *near, const uint8_t *far, Shorts rounding) {
    static const uint8_t nearest[32] = {1, 1, 2, 2, 3, 3, 4, 4, [16] = 5, 5, 6, 6, 7, 7, 8, 8};
    static const uint8_t next[32] = {0, 2, 1, 3, 2, 4, 3, 5, [16] = 4, 6, 5, 7, 6, 8, 7, 9};
    Bytes neighbours = pair_bytes(load(nearest), load(next), false);
    Shorts sum = mix_bytes(picked(load_into_each_part(near - 1), neighbours), 9, 3) +
                 mix_bytes(picked(load_into_each_part(far - 1), neighbours), 3, 1);
    return (Shorts)((SignedShorts)(sum + rounding) >> 4);
}

/* libjpeg's factors, halved to fit in 16 bits, which changes no result. The first two lack a one.
 */
enum { RED_BY_CR = 13173, BLUE_BY_CB = 25297, GREEN_BY_CB = -11277, GREEN_BY_CR = -23401 };

SIMD INLINE void store_rgb(Shorts luma, Shorts cb, Shorts cr, uint8_t *out) {
    Shorts red = luma + cr + scaled(cr, (Shorts){0} + RED_BY_CR);
    Shorts blue = luma + cb + scaled(cb, (Shorts){0} + BLUE_BY_CB);
    Ints tints[2];
    for (int i = 0; i < 2; i++)
        tints[i] = add_mix((Ints){0} + (1 << 14), pair_shorts(cb, cr, i), GREEN_BY_CB, GREEN_BY_CR);
    store_pixels(red, luma + shifted_to_shorts(tints[0], tints[1], 15), blue, out);
}

/* A row's samples from an even column on. Grey has no chroma. */
typedef struct {
    const uint8_t *luma, *near[2], *far[2]; /* Cb, then Cr */
    uint32_t rounding; /* for even and odd columns, as libjpeg has it, or 0 if chroma is whole */
} Samples;

/* It writes up to 31 pixels more. */
SIMD static void convert_row(const Samples *given, size_t count, uint8_t *out) {
    const Samples row = *given;
    Shorts rounding = (Shorts)((Ints){0} + row.rounding) - 16 * 128;
    for (size_t x = 0; x < count; x += PIXELS, out += 3 * PIXELS) {
        Shorts chroma[2] = {{0}};
        for (int i = 0; row.near[0] && i < 2; i++) {
            chroma[i] = row.rounding ? upsampled(row.near[i] + x / 2, row.far[i] + x / 2, rounding)
                                     : load_widened(row.near[i] + x) - 128;
        }
        store_rgb(load_widened(row.luma + x), chroma[0], chroma[1], out);
    }
}

#ifdef WIDE
WIDE INLINE __m512i load_widened_wide(const uint8_t *samples) {
    return _mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)samples));
}

WIDE INLINE __m512i mix_neighbours(const uint8_t *samples, __m512i neighbours, int nearest) {
    __m512i loaded = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(samples - 1)));
    return _mm512_maddubs_epi16(_mm512_permutexvar_epi8(neighbours, loaded),
                                _mm512_set1_epi16(nearest | nearest / 3 << 8));
}

WIDE static void convert_row_wide(const Samples *given, size_t count, uint8_t *out) {
    const Samples row = *given;
    __m512i rounding =
        _mm512_sub_epi16(_mm512_set1_epi32(row.rounding), _mm512_set1_epi16(16 * 128));
    __m512i neighbours = _mm512_load_si512(picks.neighbours);
    __m512i head = _mm512_load_si512(picks.interleaved);
    __m512i tail = _mm512_load_si512(picks.interleaved + 64);
    for (size_t x = 0; x < count; x += 32, out += 3 * 32) {
        __m512i luma = load_widened_wide(row.luma + x);
        __m512i chroma[2] = {{0}}, tints[2];
        for (int i = 0; row.near[0] && i < 2; i++) {
            if (row.rounding) {
                __m512i sum = _mm512_add_epi16(mix_neighbours(row.near[i] + x / 2, neighbours, 9),
                                               mix_neighbours(row.far[i] + x / 2, neighbours, 3));
                chroma[i] = _mm512_srai_epi16(_mm512_add_epi16(sum, rounding), 4);
            } else {
                chroma[i] =
                    _mm512_sub_epi16(load_widened_wide(row.near[i] + x), _mm512_set1_epi16(128));
            }
        }
        __m512i cb = chroma[0], cr = chroma[1];
        __m512i red = _mm512_add_epi16(_mm512_add_epi16(luma, cr),
                                       _mm512_mulhrs_epi16(cr, _mm512_set1_epi16(RED_BY_CR)));
        __m512i blue = _mm512_add_epi16(_mm512_add_epi16(luma, cb),
                                        _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(BLUE_BY_CB)));
        for (int i = 0; i < 2; i++) {
            __m512i pairs = i ? _mm512_unpackhi_epi16(cb, cr) : _mm512_unpacklo_epi16(cb, cr);
            __m512i weights =
                _mm512_set1_epi32((uint16_t)GREEN_BY_CB | (uint32_t)GREEN_BY_CR << 16);
            tints[i] = _mm512_srai_epi32(
                _mm512_dpwssd_epi32(_mm512_set1_epi32(1 << 14), pairs, weights), 15);
        }
        __m512i green = _mm512_add_epi16(luma, _mm512_packs_epi32(tints[0], tints[1]));
        __m512i reds_greens = _mm512_packus_epi16(red, green);
        __m512i blues = _mm512_packus_epi16(blue, blue);
        _mm512_storeu_si512(out, _mm512_permutex2var_epi8(reds_greens, head, blues));
        _mm256_storeu_si256((__m256i *)(out + 64), _mm512_castsi512_si256(_mm512_permutex2var_epi8(
                                                       reds_greens, tail, blues)));
    }
}
#endif

/* `x` counts from the planes' start. */
static Samples samples_at(const Grid *grid, const Plane *planes, int x, int y, int height) {
    bool halved = grid->luma_down == 2;
    int near = y >> halved;
    int far = halved ? clamp(near + (y % 2 ? 1 : -1), 0, (height - 1) / 2) : y;
    Samples row = {row_of(planes, y) + x};
    if (grid->luma_across == 2) {
        row.rounding = halved ? 8 | 7 << 16 : 4 | 8 << 16;
        x /= 2;
    }
    for (int i = 0; grid->blocks > 1 && i < 2; i++) {
        row.near[i] = row_of(planes + 1 + i, near) + x;
        row.far[i] = row_of(planes + 1 + i, far) + x;
    }
    return row;
}

/* For a plain scan with the usual colours. It refuses one that is irregular, or if memory is short.
 */
PixelOutcome decode_pixels(Worker *worker, Entropy *entropy, Header *header, const Grid *grid) {
    Resizer *resizer = &worker->resizer;
    int mcu_width = BLOCK_SIDE * grid->luma_across;
    int mcu_height = BLOCK_SIDE * grid->luma_down;
    int left = grid->columns.first * mcu_width;
    int width = length_of(grid->columns) * mcu_width;
    int height = header->image_height;
    size_t stride = width + 2 * BORDER;
    size_t plane_size = 2 * mcu_height * stride;
    size_t line_size = (3 * (width + 32) + resizer->line_padding + 63) & ~63;
    uint8_t order[BLOCK_SIZE];
    uint8_t *memory = reserve(&worker->rows, MOST_LINES * line_size + MAX_CHANNELS * plane_size);
    order_in_pairs(order);
    if (!memory || !entropy_start(entropy, header, grid, use_simd == AVX512 ? NULL : order))
        return PIXELS_REFUSED;
    Plane planes[MAX_CHANNELS];
    for (int i = 0; i < header->num_components; i++) {
        planes[i] = (Plane){memory + MOST_LINES * line_size + i * plane_size + BORDER, stride,
                            2 * (i ? BLOCK_SIDE : mcu_height)};
        const JQUANT_TBL *table = header->quant_tbl_ptrs[header->comp_info[i].quant_tbl_no];
        for (int k = 0; k < BLOCK_SIZE; k++)
            planes[i].quantisers[order[k]] = table->quantval[k];
    }

    int x = (resizer->x.first - left) & ~1;
    uint8_t *lines = memory;
    for (int row = grid->rows.first, y = resizer->y.first; row < grid->rows.end; row++) {
        PixelOutcome outcome = decode_mcu_row(entropy, grid, planes, row);
        if (outcome != PIXELS_MADE)
            return outcome;
        for (int i = 1; i < MAX_CHANNELS && grid->luma_across == 2; i++)
            repeat_edges(planes + i, row, (MIN(width, (int)header->image_width - left) - 1) / 2);
        int waiting = grid->luma_down == 2 &&
                      row < grid->down - 1; /* the last row needs the next one's chroma */
        int count = MIN((row + 1) * mcu_height - waiting, resizer->y.end) - y;
        /* All before any is read, as reading what was just written in other widths stalls. */
        Samples samples[MOST_LINES];
        for (int i = 0; i < count; i++)
            samples[i] = samples_at(grid, planes, x, y + i, height);
        for (int i = 0; i < count; i++)
            WIDEST(convert_row)(samples + i, resizer->x.end - left - x, lines + i * line_size);
        for (int i = 0; i < count; i++, y++)
            resizer_push(resizer, lines + i * line_size + 3 * (resizer->x.first % 2));
    }
    return PIXELS_MADE;
}
#endif
