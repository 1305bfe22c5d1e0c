/* From coefficients to RGB pixels, to the same bytes as libjpeg-turbo.
 *
 * The arithmetic is that of the Independent JPEG Group's library: its constants and rounding for
 * the Loeffler-Ligtenberg-Moschytz IDCT, its triangle filter for chroma, and its colour matrix. */
#include "round.h"

/* Eight values, `step` apart, in place. Unsigned, so that nonsense wraps and is not undefined. */
INLINE void transform(uint32_t *d, int step, int shift) {
    uint32_t rotated = (d[2 * step] + d[6 * step]) * 4433;
    uint32_t half = 1 << (shift - 1);
    uint32_t inner = rotated - d[6 * step] * 15137;
    uint32_t outer = rotated + d[2 * step] * 6270;
    uint32_t sum = ((d[0] + d[4 * step]) << 13) + half;
    uint32_t difference = ((d[0] - d[4 * step]) << 13) + half;
    uint32_t even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};

    uint32_t d1 = d[step];
    uint32_t d3 = d[3 * step];
    uint32_t d5 = d[5 * step];
    uint32_t d7 = d[7 * step];
    uint32_t all = (d1 + d3 + d5 + d7) * 9633;
    uint32_t z17 = (d1 + d7) * 7373;
    uint32_t z35 = (d3 + d5) * 20995;
    uint32_t z37 = all - (d3 + d7) * 16069;
    uint32_t z15 = all - (d1 + d5) * 3196;
    uint32_t odd[4] = {d1 * 12299 - z17 + z15, d3 * 25172 - z35 + z37, d5 * 16819 - z35 + z15,
                       d7 * 2446 - z17 + z37};
    UNROLLED for (int i = 0; i < 4; i++) {
        d[i * step] = (int32_t)(even[i] + odd[i]) >> shift;
        d[(7 - i) * step] = (int32_t)(even[i] - odd[i]) >> shift;
    }
}

/* Nonzero unless all 64 values fit in so many bits, with their signs. */
INLINE uint32_t exceeds(const uint32_t *block, int bits) {
    uint32_t all = 0;
    UNROLLED for (int i = 0; i < BLOCK_SIZE; i++)
        all |= block[i] + (1 << (bits - 1));
    return all >> bits;
}

INLINE int plane_width(const Picture *p, const Component *part) {
    return BLOCK_SIDE * length_of(p->mcu_columns) * part->across;
}

INLINE uint8_t *plane_of(const Work *work, const Component *part) {
    return SCRATCH(uint8_t, picture->planes) +
           part->first_block * kept_mcus(work->picture) * BLOCK_SIZE;
}

typedef struct ALIGNED(16) {
    int16_t values[BLOCK_SIDE];
} BlockRow;

INLINE int idct_items(const Picture *p) {
    return kept_blocks(p);
}

INLINE void idct(const Work *work, int item) {
    const uint8_t unzigzag[BLOCK_SIZE] = {
        0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
        41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
        30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    const Picture *p = work->picture;
    int mcu = item / p->mcu_blocks;
    int number = item % p->mcu_blocks;
    int component = component_of(p, number);
    uint32_t block[BLOCK_SIZE];
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
        BlockRow row = SCRATCH(const BlockRow, picture->coefficients)[item * BLOCK_SIDE + i];
        UNROLLED for (int j = 0; j < BLOCK_SIDE; j++)
            block[unzigzag[BLOCK_SIDE * i + j]] = row.values[j];
    }
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
        BlockRow row = UPLOADED(BlockRow, picture->quantisers)[component * BLOCK_SIDE + i];
        UNROLLED for (int j = 0; j < BLOCK_SIDE; j++)
            block[BLOCK_SIDE * i + j] *= (uint16_t)row.values[j];
    }

    /* No encoder makes values past these bounds, but damage can. There libjpeg-turbo's SIMD code
     * wraps or saturates in 16 bits, and its C code wraps in 10, each to a result of its own. */
    uint32_t too_large = exceeds(block, 15);
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++)
        transform(block + i, BLOCK_SIDE, 11);
    too_large |= exceeds(block, 15);
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++)
        transform(block + BLOCK_SIDE * i, 1, 18);
    if (too_large | exceeds(block, 10))
        leave_to_cpu(work);

    const Component *part = p->components + component;
    number -= part->first_block;
    int row = mcu / length_of(p->mcu_columns) * part->down + number / part->across;
    int column = mcu % length_of(p->mcu_columns) * part->across + number % part->across;
    int width = plane_width(p, part);
    uint8_t *out = plane_of(work, part) + BLOCK_SIDE * (row * width + column);
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
        Pair packed = {{0, 0}};
        UNROLLED for (int j = 0; j < BLOCK_SIDE; j++) {
            packed.words[j / 4] |= (uint32_t)to_level((int32_t)block[BLOCK_SIDE * i + j] + 128)
                                   << 8 * (j % 4);
        }
        *(Pair *)(out + i * width) = packed;
    }
}

/* The sample that covers a pixel, when each covers `stretch` of them: from 1 to 4. */
INLINE int sample_under(int pixel, int stretch) {
    return stretch == 3 ? pixel / 3 : pixel >> (stretch >> 1);
}

/* One component of the eight pixels from (x, y) on. Smoothing mixes three parts of the nearest
 * sample with one of the second nearest. */
INLINE void upsample(const Work *work, const Component *part, int x, int y,
                     int values[BLOCK_SIDE]) {
    const Picture *p = work->picture;
    int width = plane_width(p, part);
    int near_row = sample_under(y, part->stretch_down);
    int left = BLOCK_SIDE * part->across * p->mcu_columns.first;
    int top = BLOCK_SIDE * part->down * p->mcu_rows.first;
    int far_row = part->smoothing & SMOOTH_DOWN
                      ? clamp(near_row + (y % 2 ? 1 : -1), 0, (p->height - 1) / 2)
                      : near_row;
    const uint8_t *near = plane_of(work, part) + (near_row - top) * width;
    const uint8_t *far = near + (far_row - near_row) * width;

    if (part->smoothing & SMOOTH_ACROSS) {
        int sums[BLOCK_SIDE / 2 + 2];
        int last = MIN((p->width - 1) / 2 - left, width - 1);
        UNROLLED for (int i = 0; i < BLOCK_SIDE / 2 + 2; i++) {
            uint32_t column = clamp(x / 2 - left + i - 1, 0, last);
            sums[i] = 3 * near[column] + far[column];
        }
        int even_half = part->smoothing & SMOOTH_DOWN ? 8 : 4;
        int odd_half = part->smoothing & SMOOTH_DOWN ? 7 : 8;
        UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
            values[i] = (3 * sums[i / 2 + 1] +
                         (i % 2 ? sums[i / 2 + 2] + odd_half : sums[i / 2] + even_half)) >>
                        4;
        }
    } else if (part->stretch_across == 1 && !part->smoothing) {
        Pair samples = *(const Pair *)(near + (x - left));
        UNROLLED for (int i = 0; i < BLOCK_SIDE; i++)
            values[i] = channel_of(samples.words[i / 4], i % 4);
    } else {
        UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
            int column = sample_under(x + i, part->stretch_across) - left;
            values[i] = (3 * near[column] + far[column] + 1 + y % 2) >> 2;
        }
    }
}

INLINE uint32_t from_ycbcr(int luma, int blue, int red) {
    blue -= 128;
    red -= 128;
    return pack_pixel(to_level(luma + ((91881 * red + 32768) >> 16)),
                      to_level(luma + ((32768 - 22554 * blue - 46802 * red) >> 16)),
                      to_level(luma + ((116130 * blue + 32768) >> 16)));
}

INLINE int colour_items(const Picture *p) {
    return p->bare_stride ? 0 : length_of(p->columns) / BLOCK_SIDE * length_of(p->rows);
}

INLINE void colour(const Work *work, int item) {
    const Picture *p = work->picture;
    uint32_t across = length_of(p->columns) / BLOCK_SIDE;
    uint32_t pixels[BLOCK_SIDE];
    int x = p->columns.first + item % across * BLOCK_SIDE;
    int y = p->rows.first + item / across;
    int values[MAX_CHANNELS][BLOCK_SIDE];
    upsample(work, p->components, x, y, values[0]);
    if (p->component_count == 1) {
        UNROLLED for (int i = 0; i < BLOCK_SIDE; i++)
            pixels[i] = pack_pixel(values[0][i], values[0][i], values[0][i]);
    } else {
        UNROLLED for (int i = 1; i < MAX_CHANNELS; i++)
            upsample(work, p->components + i, x, y, values[i]);
        if (p->is_rgb) UNROLLED
            for (int i = 0; i < BLOCK_SIDE; i++)
                pixels[i] = pack_pixel(values[0][i], values[1][i], values[2][i]);
        else UNROLLED
            for (int i = 0; i < BLOCK_SIDE; i++)
                pixels[i] = from_ycbcr(values[0][i], values[1][i], values[2][i]);
    }
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i += QUAD) {
        Quad quad = {{pixels[i], pixels[i + 1], pixels[i + 2], pixels[i + 3]}};
        SCRATCH(Quad, picture->pixels)
        [2 * item + i / QUAD] = quad;
    }
}

/* In place of all that, a bare PNG's pixels only become words. */
INLINE int unpack_items(const Picture *p) {
    return p->bare_stride ? length_of(p->columns) * length_of(p->rows) : 0;
}

INLINE void unpack(const Work *work, int item) {
    const Picture *p = work->picture;
    uint32_t across = length_of(p->columns);
    const uint8_t *row = UPLOADED(uint8_t, picture->bare) + item / across * p->bare_stride;
    uint32_t *pixels = SCRATCH(uint32_t, picture->pixels);
    pixels[item] = pixel_at(row + 3 * (item % across));
}
