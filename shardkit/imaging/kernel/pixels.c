/* From coefficients to rows of RGB for the resizer, a row of MCUs at a time. */
#include "samples.h"

#ifdef SIMD
enum {
    BORDER = 32,                     /* bytes on each side of a plane's row */
    MOST_LINES = 2 * BLOCK_SIDE + 1, /* that one row of MCUs completes */
};

INLINE uint8_t *row_of(const Plane *plane, int row) {
    return plane->samples + (row & (plane->rows - 1)) * plane->stride;
}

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
            fit &= inverse_dcts(&blocks, plane, out);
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
            convert_row(samples + i, resizer->x.end - left - x, lines + i * line_size);
        for (int i = 0; i < count; i++, y++)
            resizer_push(resizer, lines + i * line_size + 3 * (resizer->x.first % 2));
    }
    return PIXELS_MADE;
}
#endif
