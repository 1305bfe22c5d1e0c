/* A view that is not scaled is a copy: cut, padded with black, and perhaps mirrored. The resizer
 * gives the same bytes, but on a small picture its plans cost more than all of this. */
#include "kernel.h"

enum { STRIP_BYTES = 16 << 10 }; /* of levels that wait in the cache to be stored */

/* Whole words are quicker to move, but at either end they would reach outside. */
static void mirror(const uint8_t *restrict pixels, uint8_t *restrict out, size_t count) {
    const uint8_t *last = pixels + 3 * (count - 1);
    memcpy(out, last, 3);
    for (size_t at = 3; at < 3 * (count - 1); at += 3)
        memcpy(out + at, last - at, 4);
    memcpy(out + 3 * (count - 1), pixels, 3);
}

/* So many of the view's rows, from `top` on. */
static void copy_rows(const Source *source, const View *view, int top, int count, uint8_t *out) {
    const Axis *x = &view->x;
    const Axis *y = &view->y;
    size_t size = 3 * (size_t)x->size;
    size_t before = MAX(-x->shift, 0);
    size_t shown = MIN(x->size, x->length - x->shift) - before;
    int first = MAX(top + y->shift, 0);
    int end = MIN(top + count + y->shift, y->length);
    if (shown < (size_t)x->size || end - first < count)
        memset(out, 0, count * size);
    size_t left = view->flip ? x->size - before - shown : before;
    for (int row = first; row < end; row++) {
        const uint8_t *from = source->data + (y->start + row) * row_stride(source) +
                              3 * (x->start + MAX(x->shift, 0));
        uint8_t *to = out + (row - y->shift - top) * size + 3 * left;
        if (view->flip)
            mirror(from, to, shown);
        else
            memcpy(to, from, 3 * shown);
    }
}

const char *copy_view(Worker *worker, const Source *source, const View *view, const Style *style,
                      uint8_t *out) {
    size_t width = view->x.size;
    if (style->item_size == 1 && !style->grey) {
        copy_rows(source, view, 0, view->y.size, out);
        return NULL;
    }
    int strip_rows = STRIP_BYTES / (3 * width) + 1;
    uint8_t *strip = reserve(&worker->rows, 3 * width * strip_rows);
    if (!strip)
        return NO_MEMORY;
    for (int top = 0; top < view->y.size; top += strip_rows) {
        int count = MIN(strip_rows, view->y.size - top);
        uint8_t *to = out + top * width * channels_of(style) * style->item_size;
        copy_rows(source, view, top, count, strip);
        if (style->grey)
            store_grey(style, strip, to, count * width);
        else
            store_levels(style, strip, to, 3 * count * width);
    }
    finish_stores();
    return NULL;
}
