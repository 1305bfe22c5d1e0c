/* Pillow's antialiased resize, as a stream: each source row is filtered horizontally into a small
 * ring, and each output row is written as soon as the ring holds all that it needs. */
#include "kernel.h"

enum { ROWS_AHEAD = 4 };

static const char *plan_taps(Taps *taps, const Axis *axis, int filter, bool flip) {
    Filtering how = filtering_of(axis, filter);
    size_t outputs = (axis->size + 7) & ~7; /* the SIMD loop takes eight at a time */
    size_t stride = taps->stride = most_weights(&how);
    size_t size =
        stride * sizeof(double) + outputs * (2 * sizeof(int32_t) + stride * sizeof(int16_t));
    double *exact = reserve(&taps->memory, size);
    if (!exact)
        return NO_MEMORY;
    memset(exact, 0, size);
    taps->starts = (int32_t *)(exact + stride);
    taps->counts = taps->starts + outputs;
    taps->weights = (int16_t *)(taps->counts + outputs);

    int first = axis->length;
    int end = 0;
    int widest = 1;
    double walked = how.filter == NEAREST ? walk_to(&how, MAX(axis->shift, 0)) : 0;
    for (int i = MAX(0, -axis->shift); i < MIN(axis->size, axis->scaled - axis->shift); i++) {
        int out = flip ? axis->size - 1 - i : i;
        int start = 0;
        int count = 1;
        int16_t *weights = taps->weights + out * stride;
        if (how.filter == NEAREST) {
            start = MIN((int)walked, axis->length - 1);
            walked += how.scale;
            weights[0] = 1 << WEIGHT_BITS;
        } else {
            count = weigh(&how, axis->shift + i, exact, weights, &start);
        }
        taps->starts[out] = start;
        taps->counts[out] = count;
        first = MIN(first, start);
        end = MAX(end, start + count);
        widest = MAX(widest, count);
    }
    if (end <= first)
        return "the crop misses the image";
    for (int i = 0; i < axis->size; i++)
        taps->starts[i] = taps->counts[i] ? taps->starts[i] - first : 0;
    taps->first = axis->start + first;
    taps->end = axis->start + end;
    taps->pairs = (widest + 1) / 2;
    return NULL;
}

const char *resizer_start(Resizer *resizer, const View *view, const Style *style, uint8_t *out) {
    const Axis *x = &view->x;
    const char *error = plan_taps(&resizer->x, x, style->filter, view->flip);
    if (error || (error = plan_taps(&resizer->y, &view->y, style->filter, false)))
        return error;
    resizer->style = style;
    resizer->out = out;
    resizer->width = x->size;
    resizer->height = view->y.size;
    resizer->copies_columns =
        x->length == x->scaled && !view->flip && x->shift >= 0 && x->shift + x->size <= x->scaled;
    resizer->line_padding = 6 * resizer->x.pairs + 64;
    resizer->ring_stride = (3 * (size_t)x->size + 32 + 63) & ~63;
    resizer->ring_rows = 2 << (31 - __builtin_clz(resizer->y.stride));
    resizer_rewind(resizer);
    bool reserved = reserve(&resizer->ring, resizer->ring_rows * resizer->ring_stride) &&
                    reserve(&resizer->sources, resizer->y.stride * sizeof(uint8_t *)) &&
                    reserve(&resizer->line, resizer->ring_stride);
    return reserved ? prepare_columns(resizer) : NO_MEMORY;
}

void resizer_rewind(Resizer *resizer) {
    resizer->rows_in = resizer->rows_out = 0;
}

static uint8_t *ring_row(const Resizer *resizer, int row) {
    return (uint8_t *)resizer->ring.data + (row & (resizer->ring_rows - 1)) * resizer->ring_stride;
}

void resizer_push(Resizer *resizer, const uint8_t *row) {
    const Taps *y = &resizer->y;
    size_t size = 3 * (size_t)resizer->width;
    size_t item_size = resizer->style->item_size;
    size_t stored = channels_of(resizer->style) * item_size * resizer->width;
    bool grey = resizer->style->grey;
    uint8_t *filtered = ring_row(resizer, resizer->rows_in++);
    if (resizer->copies_columns)
        memcpy(filtered, row, size);
    else
        filter_columns(resizer, row, filtered);

    /* Reading a row that was just written in other widths would stall, so that waits a turn. */
    int ready = resizer->rows_in - (resizer->rows_in < y->end - y->first);
    for (; resizer->rows_out < resizer->height; resizer->rows_out++) {
        size_t i = resizer->rows_out;
        int start = y->starts[i];
        int count = y->counts[i];
        if (start + count > ready)
            break;
        const uint8_t **sources = resizer->sources.data;
        for (int tap = 0; tap < count; tap++)
            sources[tap] = ring_row(resizer, start + tap);
        sources[count] = filtered; /* completes an odd pair, with a weight of zero */
        uint8_t *out = resizer->out + i * stored;
        if ((item_size == 1 || grey) &&
            i + ROWS_AHEAD < (size_t)resizer->height) { /* a batch is not in the cache */
            for (size_t at = 0; at < stored; at += 64)
                __builtin_prefetch(out + ROWS_AHEAD * stored + at, 1);
        }
        uint8_t *line = item_size == 1 && !grey ? out : resizer->line.data;
        if (count != 1)
            filter_rows(sources, y->weights + i * y->stride, count, line, size);
        else if (!grey)
            memcpy(line, sources[0], size);
        if (grey)
            store_grey(resizer->style, count == 1 ? sources[0] : line, out, resizer->width);
        else if (item_size > 1)
            store_levels(resizer->style, line, out, size);
    }
}

void resizer_free(Resizer *resizer) {
    free(resizer->x.memory.data);
    free(resizer->y.memory.data);
    free(resizer->ring.data);
    free(resizer->lanes.data);
    free(resizer->sources.data);
    free(resizer->line.data);
}
