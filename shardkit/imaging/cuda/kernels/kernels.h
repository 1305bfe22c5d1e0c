/* The GPU decoder's kernels: one source for NVRTC (kernels.cu) and for the host (kernel/emulate.c).
 *
 * A kernel NAME does `NAME_items` independent items of work for each picture, or for each view of
 * one. There are no barriers, shared memory or atomics, so the items may run in any order.
 *
 *   kernel            an item is                 its work
 *   lookups, clear    an entry                   Huffman tables; zeroed coefficients
 *   scout, rescout    256 bytes of a segment     guesses where decoding can start (pieces.h)
 *   chain             a long segment             proves those places
 *   entropy           a short segment or piece   Huffman decoding
 *   idct              a block under the crop     dequantising and the inverse DCT
 *   colour            eight pixels of the crop   chroma upsampling and conversion to RGB
 *   unpack            a pixel                    takes a bare PNG's rows as they lie
 *   taps              an output column or row    resize weights
 *   columns, rows     eight, then four pixels    resizing, padding and flipping
 *   tally to perform  see augment.h              one operation of each view's program
 *
 * A segment lies between restart markers. `pack` writes one every three MCUs, so segments are
 * decoded side by side, and those outside the crop are not uploaded. */
#include "pieces.h"
#include "resize.h"

/* In the order of their launches, each with its threads in a block. */
#define EACH_PICTURE_KERNEL(KERNEL) \
    KERNEL(lookups, 256)            \
    KERNEL(clear, 256)              \
    KERNEL(scout, 64)               \
    KERNEL(rescout, 64)             \
    KERNEL(chain, 64)               \
    KERNEL(entropy, 64)             \
    KERNEL(idct, 128)               \
    KERNEL(colour, 256)             \
    KERNEL(unpack, 256)

/* Those from `tally` on are launched again for each step of the programs. */
#define EACH_VIEW_KERNEL(KERNEL) \
    KERNEL(taps, 64)             \
    KERNEL(columns, 256)         \
    KERNEL(rows, 256)            \
    KERNEL(tally, 32)            \
    KERNEL(total, 256)           \
    KERNEL(prepare, 256)         \
    KERNEL(perform, 256)

#define EACH_KERNEL(KERNEL) EACH_PICTURE_KERNEL(KERNEL) EACH_VIEW_KERNEL(KERNEL)

INLINE Work work_on_picture(uint8_t *arena, uint8_t *out, int picture) {
    const Round *round = (const Round *)arena;
    const Picture *record = (const Picture *)(arena + round->pictures) + picture;
    uint32_t *status = (uint32_t *)(arena + round->statuses) + picture;
    Work work = {arena, arena + round->scratch, out, record, status, 0, 0, 0};
    return work;
}

INLINE Work work_on_view(uint8_t *arena, uint8_t *out, int rendering, int step) {
    const Round *round = (const Round *)arena;
    Work work = work_on_picture(arena, out, rendering / round->views);
    work.rendering = (const Rendering *)(arena + round->renderings) + rendering;
    work.storage = (const Storage *)(arena + round->storages) + rendering % round->views;
    work.step = step;
    return work;
}

/* What one thread does in a row of a kernel's grid. It returns the items of the whole row, so a
 * thread that is given none, as the host's is, only counts them. */
#define DEFINE_THREAD(name, work_on_row, items_of_work)                                   \
    INLINE int name##_thread(uint8_t *arena, uint8_t *out, int row, int step, int thread, \
                             int threads) {                                               \
        Work work = work_on_row;                                                          \
        int items = items_of_work;                                                        \
        for (int item = thread; item < items; item += threads)                            \
            name(&work, item);                                                            \
        return items;                                                                     \
    }
#define PICTURE_THREAD(name, block) \
    DEFINE_THREAD(name, work_on_picture(arena, out, row), name##_items(work.picture))
#define VIEW_THREAD(name, block) \
    DEFINE_THREAD(name, work_on_view(arena, out, row, step), name##_items(&work))
EACH_PICTURE_KERNEL(PICTURE_THREAD)
EACH_VIEW_KERNEL(VIEW_THREAD)
