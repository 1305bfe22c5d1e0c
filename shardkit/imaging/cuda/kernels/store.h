/* Where a view's pixels go, four at a time: to the canvas of its next step, or into the batch. */
#include "round.h"

enum { PIXEL_SIZE = 4 };

INLINE int pixel_count(const Rendering *r) {
    return r->view.x.size * r->view.y.size;
}

INLINE int quads_across(const Rendering *r) {
    return divide_up(r->view.x.size, QUAD);
}

INLINE int quad_count(const Rendering *r) {
    return quads_across(r) * r->view.y.size;
}

/* The bits of twelve values, which are the first pixel's and so on. */
typedef struct {
    uint32_t bits[3 * QUAD];
} Values;

INLINE void erase_box(const Work *work, const Erase *erase, int x, int y, Values *values) {
    if (y < erase->box.top || y >= erase->box.bottom || x + QUAD <= erase->box.left ||
        x >= erase->box.right) {
        return;
    }
    int first = 3 * (y * work->rendering->view.x.size + x);
    UNROLLED for (int i = 0; i < 3 * QUAD; i++)
        if (box_holds(&erase->box, x + i / 3, y))
            values->bits[i] = erased(erase, work->storage->format, first + i, i % 3);
}

/* The first `count` of them, from value `place` of the batch on. */
INLINE void store_values(const Work *work, int64_t place, Values values, int count) {
    int size = work->storage->item_size;
    uint8_t *out = work->out + size * place;
    const uint32_t *bits = values.bits;
    if (count < 3 * QUAD || (uint64_t)out & (QUAD * size - 1)) {
        UNROLLED for (int i = 0; i < 3 * QUAD; i++) {
            if (i < count && size == 4)
                ((uint32_t *)out)[i] = bits[i];
            if (i < count && size == 2)
                ((uint16_t *)out)[i] = (uint16_t)bits[i];
            if (i < count && size == 1)
                out[i] = (uint8_t)bits[i];
        }
    } else if (size == 4) {
        UNROLLED for (int i = 0; i < 3; i++, bits += QUAD) {
            Quad four = {{bits[0], bits[1], bits[2], bits[3]}};
            ((Quad *)out)[i] = four;
        }
    } else if (size == 2) {
        UNROLLED for (int i = 0; i < 3; i++, bits += QUAD) {
            Pair four = {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}};
            ((Pair *)out)[i] = four;
        }
    } else {
        UNROLLED for (int i = 0; i < 3; i++, bits += QUAD)
            ((uint32_t *)out)[i] = bits[0] | bits[1] << 8 | bits[2] << 16 | bits[3] << 24;
    }
}

/* One value for each of `count` pixels, from (x, y) on. */
INLINE void store_greys(const Work *work, int x, int y, Quad pixels, int count) {
    const Rendering *r = work->rendering;
    int first = y * r->view.x.size + x;
    Values values = {{0}};
    UNROLLED for (int i = 0; i < QUAD; i++)
        values.bits[i] = work->storage->levels[0][grey_of(pixels.words[i])];
    ROLLED for (int n = 0; n < r->erasures; n++) {
        const Erase *erase = &UPLOADED(Operation, rendering->operations)[r->steps + n].erase;
        UNROLLED for (int i = 0; i < QUAD; i++)
            if (box_holds(&erase->box, x + i, y))
                values.bits[i] = erased(erase, work->storage->format, first + i, 0);
    }
    store_values(work, r->place + first, values, count);
}

/* Hand the pixels from (x, y) on to step `next`, or to the batch if there is no such step. */
INLINE void pass_on(const Work *work, int next, int x, int y, Quad pixels) {
    const Rendering *r = work->rendering;
    int first = y * r->view.x.size + x;
    int count = MIN(r->view.x.size - x, QUAD);
    if (next < r->steps) {
        uint32_t *out = SCRATCH(uint32_t, rendering->canvases[next % 2]) + first;
        if (r->view.x.size % QUAD == 0) {
            *(Quad *)out = pixels;
        } else {
            UNROLLED for (int i = 0; i < QUAD; i++)
                if (i < count)
                    out[i] = pixels.words[i];
        }
        return;
    }
    if (work->storage->channels == 1) {
        store_greys(work, x, y, pixels, count);
        return;
    }
    Values values;
    UNROLLED for (int i = 0; i < 3 * QUAD; i++)
        values.bits[i] = work->storage->levels[i % 3][channel_of(pixels.words[i / 3], i % 3)];
    ROLLED for (int i = 0; i < r->erasures; i++) {
        erase_box(work, &UPLOADED(Operation, rendering->operations)[r->steps + i].erase, x, y,
                  &values);
    }
    store_values(work, r->place + 3 * (int64_t)first, values, 3 * count);
}
