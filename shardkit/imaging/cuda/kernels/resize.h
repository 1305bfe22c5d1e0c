/* Crop, resize, pad and flip, in kernel/resize.c's two passes and with its rounding. */
#include "augment.h"
#include "pixels.h"

/* Each output column, then each output row, has `tap_stride` numbers: these two and its weights. */
enum { TAP_START, TAP_COUNT, TAP_WEIGHTS };

INLINE int taps_items(const Work *work) {
    return work->rendering->view.x.size + work->rendering->view.y.size;
}

INLINE void taps(const Work *work, int item) {
    const Rendering *r = work->rendering;
    bool is_column = item < r->view.x.size;
    const Axis *axis = is_column ? &r->view.x : &r->view.y;
    Span inputs = is_column ? r->columns : r->rows;
    int output = axis->shift + (!is_column     ? item - r->view.x.size
                                : r->view.flip ? axis->size - 1 - item
                                               : item);
    int16_t *out = SCRATCH(int16_t, rendering->taps) + item * r->tap_stride;
    out[TAP_START] = out[TAP_COUNT] = 0; /* black */
    if (output < 0 || output >= axis->scaled)
        return;

    Filtering how = filtering_of(axis, r->filter);
    int start = 0;
    int count = 1;
    if (how.filter == NEAREST) {
        start = clamp((int)walk_to(&how, output), 0, axis->length - 1);
        out[TAP_WEIGHTS] = 1 << WEIGHT_BITS;
    } else {
        count = weigh(&how, output, 0, out + TAP_WEIGHTS, &start);
    }
    start += axis->start;
    if (!count || start < inputs.first || start + count > inputs.end) {
        leave_to_cpu(work);
    } else {
        out[TAP_START] = (int16_t)(start - inputs.first);
        out[TAP_COUNT] = (int16_t)count;
    }
}

INLINE const int16_t *tap_of(const Work *work, int number) {
    return SCRATCH(const int16_t, rendering->taps) + number * work->rendering->tap_stride;
}

/* A thread makes one column in several rows, which have the same weights. */
enum { ROWS_AT_ONCE = 8 };

INLINE int narrowed_width(const Rendering *r) {
    return QUAD * quads_across(r);
}

INLINE int narrowed_height(const Rendering *r) {
    return ROWS_AT_ONCE * divide_up(length_of(r->rows), ROWS_AT_ONCE);
}

INLINE int columns_items(const Work *work) {
    return work->rendering->view.x.size * (narrowed_height(work->rendering) / ROWS_AT_ONCE);
}

INLINE void columns(const Work *work, int item) {
    const Picture *p = work->picture;
    const Rendering *r = work->rendering;
    uint32_t width = r->view.x.size;
    uint32_t x = item % width;
    uint32_t top = item / width * ROWS_AT_ONCE;
    const int16_t *tap = tap_of(work, x);
    const uint32_t *pixels = SCRATCH(const uint32_t, picture->pixels) +
                             (r->columns.first - p->columns.first) + (uint16_t)tap[TAP_START];
    const uint32_t *lines[ROWS_AT_ONCE];
    Sum sums[ROWS_AT_ONCE] = {{{0}}};
    UNROLLED for (int j = 0; j < ROWS_AT_ONCE; j++) {
        lines[j] = pixels + (MIN(r->rows.first + (int)top + j, r->rows.end - 1) - p->rows.first) *
                                length_of(p->columns);
    }
    ROLLED for (int i = 0, count = tap[TAP_COUNT]; i < count; i++) UNROLLED
        for (int j = 0; j < ROWS_AT_ONCE; j++)
            add_pixel(sums + j, lines[j][i], tap[TAP_WEIGHTS + i]);
    uint32_t *out = SCRATCH(uint32_t, rendering->narrowed) + x;
    uint32_t step = narrowed_width(r);
    UNROLLED for (int j = 0; j < ROWS_AT_ONCE; j++)
        out[(top + j) * step] = rounded(sums[j]);
}

INLINE int rows_items(const Work *work) {
    return quad_count(work->rendering);
}

INLINE void rows(const Work *work, int item) {
    uint32_t across = quads_across(work->rendering);
    uint32_t x = item % across;
    uint32_t y = item / across;
    const int16_t *tap = tap_of(work, work->rendering->view.x.size + y);
    const Quad *column =
        SCRATCH(const Quad, rendering->narrowed) + (uint16_t)tap[TAP_START] * across + x;
    Sum sums[QUAD] = {{{0}}};
    ROLLED for (int i = 0, count = tap[TAP_COUNT]; i < count; i++) {
        Quad pixels = column[i * across];
        UNROLLED for (int j = 0; j < QUAD; j++)
            add_pixel(sums + j, pixels.words[j], tap[TAP_WEIGHTS + i]);
    }
    Quad made;
    UNROLLED for (int j = 0; j < QUAD; j++)
        made.words[j] = rounded(sums[j]);
    pass_on(work, 0, QUAD * x, y, made);
}
