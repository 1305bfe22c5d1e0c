/* From coefficients to rows of RGB for the resizer, in AVX2, to the same bytes as libjpeg-turbo.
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
 * stored with their rows interleaved in those pairs, and their columns in that order. */
static void order_in_pairs(uint8_t order[BLOCK_SIZE]) {
    static const uint8_t rank[BLOCK_SIDE] = {0, 4, 2, 5, 1, 6, 3, 7};
    for (int i = 0; i < BLOCK_SIZE; i++)
        order[i] = rank[i / 8] / 2 * 16 + rank[i % 8] * 2 + rank[i / 8] % 2;
}

SIMD INLINE __m256i mix(__m256i pairs, int first, int second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((uint16_t)first | (uint32_t)second << 16));
}

/* Eight transforms at once. Each of `packed` gets two results in a row, for four of them in each
 * half. */
SIMD INLINE void transform(const __m256i pairs[4], int offset, int shift, __m256i packed[4]) {
    static const int16_t odd_weights[4][4] = {{11363, 9633, 6437, 2260},
                                              {9633, -2259, -11362, -6436},
                                              {6437, -11362, 2261, 9633},
                                              {2260, -6436, 9633, -11363}};
    __m256i half = _mm256_set1_epi32((offset << shift) + (1 << (shift - 1)));
    __m256i sum = _mm256_add_epi32(mix(pairs[0], 8192, 8192), half);
    __m256i difference = _mm256_add_epi32(mix(pairs[0], 8192, -8192), half);
    __m256i outer = mix(pairs[1], 10703, 4433);
    __m256i inner = mix(pairs[1], 4433, -10704);
    __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                       _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
    __m256i results[BLOCK_SIDE];
    for (int i = 0; i < 4; i++) {
        const int16_t *weights = odd_weights[i];
        __m256i odd = _mm256_add_epi32(mix(pairs[2], weights[0], weights[1]),
                                       mix(pairs[3], weights[2], weights[3]));
        results[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
        results[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
    for (int i = 0; i < 4; i++)
        packed[i] = _mm256_packs_epi32(results[2 * i], results[2 * i + 1]);
}

/* Returns the magnitudes between the two passes, ored together. */
SIMD INLINE __m256i inverse_dct(const int16_t *block, const Plane *plane, uint8_t *out) {
    __m256i pairs[4];
    __m256i packed[4];
    __m256i magnitudes = _mm256_setzero_si256();
    for (int i = 0; i < 4; i++) {
        pairs[i] = _mm256_mullo_epi16(_mm256_loadu_si256((const __m256i *)block + i),
                                      ((const __m256i *)plane->quantisers)[i]);
    }
    transform(pairs, 0, 11, packed);
    for (int i = 0; i < 4; i++)
        magnitudes |= _mm256_abs_epi16(packed[i]);

    __m256 *rows = (__m256 *)packed;
    __m256 upper[2] = {_mm256_shuffle_ps(rows[0], rows[1], 0x88),
                       _mm256_shuffle_ps(rows[0], rows[1], 0xDD)};
    __m256 lower[2] = {_mm256_shuffle_ps(rows[2], rows[3], 0x88),
                       _mm256_shuffle_ps(rows[2], rows[3], 0xDD)};
    for (int i = 0; i < 2; i++) {
        pairs[i] = (__m256i)_mm256_permute2f128_ps(upper[i], lower[i], 0x20);
        pairs[2 + i] = (__m256i)_mm256_permute2f128_ps(upper[i], lower[i], 0x31);
    }
    transform(pairs, 128, 18, packed);

    __m256i by_rows = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    __m256i left = _mm256_shuffle_epi8(_mm256_packus_epi16(packed[0], packed[1]), by_rows);
    __m256i right = _mm256_shuffle_epi8(_mm256_packus_epi16(packed[2], packed[3]), by_rows);
    __m256i first = _mm256_unpacklo_epi32(left, right);
    __m256i second = _mm256_unpackhi_epi32(left, right);
    __m128i two_rows[4] = {_mm256_castsi256_si128(first), _mm256_castsi256_si128(second),
                           _mm256_extracti128_si256(first, 1), _mm256_extracti128_si256(second, 1)};
    for (size_t i = 0, stride = plane->stride; i < 4; i++, out += 2 * stride) {
        _mm_storel_epi64((__m128i *)out, two_rows[i]);
        _mm_storeh_pi((__m64 *)(out + stride), (__m128)two_rows[i]);
    }
    return magnitudes;
}

/* Fills the planes with the crop's share of one row of MCUs. */
SIMD static PixelOutcome decode_mcu_row(Entropy *entropy, const Grid *grid, const Plane *planes,
                                        int row) {
    __m256i magnitudes = _mm256_setzero_si256();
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
    return _mm256_testz_si256(magnitudes, _mm256_set1_epi16((int16_t)0xC000)) ? PIXELS_MADE
                                                                              : PIXELS_OVERFLOWED;
}

/* At the picture's edges, halved chroma is its own neighbour. */
static void repeat_edges(const Plane *plane, int row, int last_column) {
    for (int i = 0; i < BLOCK_SIDE; i++) {
        uint8_t *samples = row_of(plane, row * BLOCK_SIDE + i);
        samples[-1] = samples[0];
        samples[last_column + 1] = samples[last_column];
    }
}

SIMD INLINE __m256i widened(const uint8_t *samples) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)samples));
}

/* Sixteen pixels' chroma, less 128, from an even column on: three parts of the nearest sample to
 * one of the next, along both axes. */
SIMD INLINE __m256i upsampled(const uint8_t *near, const uint8_t *far, __m256i rounding) {
    const __m256i neighbours = _mm256_setr_epi8(1, 0, 1, 2, 2, 1, 2, 3, 3, 2, 3, 4, 4, 3, 4, 5, 5,
                                                4, 5, 6, 6, 5, 6, 7, 7, 6, 7, 8, 8, 7, 8, 9);
    __m256i a = _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(near - 1))), neighbours);
    __m256i b = _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(far - 1))), neighbours);
    __m256i sum = _mm256_add_epi16(_mm256_maddubs_epi16(a, _mm256_set1_epi16(0x0309)),
                                   _mm256_maddubs_epi16(b, _mm256_set1_epi16(0x0103)));
    return _mm256_srai_epi16(_mm256_add_epi16(sum, rounding), 4);
}

/* The factors are libjpeg's, halved to fit in 16 bits, which changes no result. */
SIMD INLINE void store_rgb(__m256i luma, __m256i cb, __m256i cr, uint8_t *out) {
    __m256i red = _mm256_add_epi16(_mm256_add_epi16(luma, cr),
                                   _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13173)));
    __m256i blue = _mm256_add_epi16(_mm256_add_epi16(luma, cb),
                                    _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(25297)));
    __m256i tints[2] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
    for (int i = 0; i < 2; i++) {
        tints[i] = _mm256_srai_epi32(
            _mm256_add_epi32(mix(tints[i], -11277, -23401), _mm256_set1_epi32(1 << 14)), 15);
    }
    __m256i green = _mm256_add_epi16(luma, _mm256_packs_epi32(tints[0], tints[1]));

    __m256i reds_greens = _mm256_packus_epi16(red, green);
    __m256i blues = _mm256_packus_epi16(blue, blue);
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

/* `columns` count from the planes' start, and the first is even. It writes up to 15 pixels more. */
SIMD static void convert_row(const Grid *grid, const Plane *planes, int y, int height, Span columns,
                             uint8_t *out) {
    const uint8_t *luma = row_of(planes, y);
    if (grid->blocks == 1) {
        for (int x = columns.first; x < columns.end; x += 16, out += 48)
            store_rgb(widened(luma + x), _mm256_setzero_si256(), _mm256_setzero_si256(), out);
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
        __m256i middle = _mm256_set1_epi16(128);
        for (int x = columns.first; x < columns.end; x += 16, out += 48) {
            store_rgb(widened(luma + x), _mm256_sub_epi16(widened(cb + x), middle),
                      _mm256_sub_epi16(widened(cr + x), middle), out);
        }
        return;
    }
    /* libjpeg rounds even and odd columns differently. */
    __m256i rounding = _mm256_sub_epi16(_mm256_set1_epi32(halved ? 8 | 7 << 16 : 4 | 8 << 16),
                                        _mm256_set1_epi16(16 * 128));
    for (size_t x = columns.first / 2, end = (columns.end + 1) / 2; x < end; x += 8, out += 48) {
        store_rgb(widened(luma + 2 * x), upsampled(cb + x, far_cb + x, rounding),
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
