/* From coefficients to rows of RGB for the resizer, to the same bytes as libjpeg-turbo.
 * cuda/kernels/pixels.h has the same arithmetic in plain C. */
#include "scan.h"

#ifdef SIMD
enum { BORDER = 32 }; /* bytes on each side of a plane's row */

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
    static const int16_t odd_weights[4][4] = {{11363, 9633, 6437, 2260},
                                              {9633, -2259, -11362, -6436},
                                              {6437, -11362, 2261, 9633},
                                              {2260, -6436, 9633, -11363}};
    uint32_t half = (offset << shift) + (1 << (shift - 1));
    Ints sum = mix(pairs[0], 8192, 8192) + half;
    Ints difference = mix(pairs[0], 8192, -8192) + half;
    Ints outer = mix(pairs[1], 10703, 4433);
    Ints inner = mix(pairs[1], 4433, -10704);
    Ints even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
    Ints results[BLOCK_SIDE];
    for (int i = 0; i < 4; i++) {
        const int16_t *weights = odd_weights[i];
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

/* Fills the planes with the crop's share of one row of MCUs. */
SIMD static PixelOutcome decode_mcu_row(Entropy *entropy, const Grid *grid, const Plane *planes,
                                        int row) {
    Shorts magnitudes = {0};
    for (int done = 0, count; done < length_of(grid->columns); done += count) {
        const int16_t *mcus =
            entropy_mcus(entropy, row * grid->across + grid->columns.first + done, &count);
        if (!mcus)
            return PIXELS_REFUSED;
        count = MIN(count, length_of(grid->columns) - done);
        for (int block = 0; block < grid->blocks; block++) {
            const Plane plane = planes[grid->components[block]];
            bool is_luma = !grid->components[block];
            int across = is_luma ? grid->luma_across : 1;
            int number = is_luma ? block : 0;
            uint8_t *out = row_of(&plane, row * plane.rows / 2 + number / across * BLOCK_SIDE) +
                           BLOCK_SIDE * (done * across + number % across);
            const int16_t *in = mcus + block * BLOCK_SIZE;
            for (int i = count, step = grid->size; i > 0;
                 i--, in += step, out += BLOCK_SIDE * across) {
                magnitudes |= inverse_dct(in, &plane, out);
            }
        }
    }
    /* No encoder makes magnitudes of 2^14 or more. Damage can, and libjpeg-turbo overflows in its
     * own way. */
    return is_zero((Ints)(magnitudes & 0xC000)) ? PIXELS_MADE : PIXELS_OVERFLOWED;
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

/* The factors are libjpeg's, halved to fit in 16 bits, which changes no result. */
SIMD INLINE void store_rgb(Shorts luma, Shorts cb, Shorts cr, uint8_t *out) {
    Shorts red = luma + cr + scaled(cr, (Shorts){0} + 13173);
    Shorts blue = luma + cb + scaled(cb, (Shorts){0} + 25297);
    Ints tints[2];
    for (int i = 0; i < 2; i++)
        tints[i] = add_mix((Ints){0} + (1 << 14), pair_shorts(cb, cr, i), -11277, -23401);
    store_pixels(red, luma + shifted_to_shorts(tints[0], tints[1], 15), blue, out);
}

/* `columns` count from the planes' start, and the first is even. It writes up to 15 pixels more. */
SIMD static void convert_row(const Grid *grid, const Plane *planes, int y, int height, Span columns,
                             uint8_t *out) {
    const uint8_t *luma = row_of(planes, y);
    if (grid->blocks == 1) {
        for (int x = columns.first; x < columns.end; x += PIXELS, out += 3 * PIXELS)
            store_rgb(load_widened(luma + x), (Shorts){0}, (Shorts){0}, out);
        return;
    }
    bool halved = grid->luma_down == 2;
    int near = y >> halved;
    int far = halved ? clamp(near + (y % 2 ? 1 : -1), 0, (height - 1) / 2) : y;
    const uint8_t *cb = row_of(planes + 1, near);
    const uint8_t *far_cb = row_of(planes + 1, far);
    const uint8_t *cr = row_of(planes + 2, near);
    const uint8_t *far_cr = row_of(planes + 2, far);
    if (grid->luma_across == 1) {
        for (int x = columns.first; x < columns.end; x += PIXELS, out += 3 * PIXELS) {
            store_rgb(load_widened(luma + x), load_widened(cb + x) - 128,
                      load_widened(cr + x) - 128, out);
        }
        return;
    }
    /* libjpeg rounds even and odd columns differently. */
    Shorts rounding = (Shorts)((Ints){0} + (halved ? 8u | 7 << 16 : 4u | 8 << 16)) - 16 * 128;
    for (size_t x = columns.first / 2, end = (columns.end + 1) / 2; x < end;
         x += PIXELS / 2, out += 3 * PIXELS) {
        store_rgb(load_widened(luma + 2 * x), upsampled(cb + x, far_cb + x, rounding),
                  upsampled(cr + x, far_cr + x, rounding), out);
    }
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
    size_t line_size = 3 * (width + 16) + resizer->line_padding;
    uint8_t order[BLOCK_SIZE];
    uint8_t *memory = reserve(&worker->rows, MAX_CHANNELS * plane_size + line_size);
    order_in_pairs(order);
    if (!memory || !entropy_start(entropy, header, grid, order))
        return PIXELS_REFUSED;
    Plane planes[MAX_CHANNELS];
    for (int i = 0; i < header->num_components; i++) {
        planes[i] =
            (Plane){memory + i * plane_size + BORDER, stride, 2 * (i ? BLOCK_SIDE : mcu_height)};
        const JQUANT_TBL *table = header->quant_tbl_ptrs[header->comp_info[i].quant_tbl_no];
        for (int k = 0; k < BLOCK_SIZE; k++)
            planes[i].quantisers[order[k]] = table->quantval[k];
    }

    Span columns = {(resizer->x.first - left) & ~1, resizer->x.end - left};
    uint8_t *line = memory + MAX_CHANNELS * plane_size;
    for (int row = grid->rows.first, y = resizer->y.first; row < grid->rows.end; row++) {
        PixelOutcome outcome = decode_mcu_row(entropy, grid, planes, row);
        if (outcome != PIXELS_MADE)
            return outcome;
        for (int i = 1; i < MAX_CHANNELS && grid->luma_across == 2; i++)
            repeat_edges(planes + i, row, (MIN(width, (int)header->image_width - left) - 1) / 2);
        int waiting = grid->luma_down == 2 &&
                      row < grid->down - 1; /* the last row needs the next one's chroma */
        for (int end = MIN((row + 1) * mcu_height - waiting, resizer->y.end); y < end; y++) {
            convert_row(grid, planes, y, height, columns, line);
            resizer_push(resizer, line + 3 * (resizer->x.first % 2));
        }
    }
    return PIXELS_MADE;
}
#endif
