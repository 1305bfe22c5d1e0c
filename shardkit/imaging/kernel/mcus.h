/* Where a crop lies among a JPEG's MCUs, for the CPU and the GPU alike. An MCU is the blocks of all
 * components for one square of the picture. They are numbered in rows, as they are stored. */
#ifndef SHARDKIT_MCUS_H
#define SHARDKIT_MCUS_H
#include "portable.h"

enum { BLOCK_SIDE = 8, BLOCK_SIZE = 64, MAX_CHANNELS = 3 };

typedef struct {
    int32_t first, end;
} Span;

INLINE int length_of(Span span) {
    return span.end - span.first;
}

INLINE int divide_up(int count, int divisor) {
    return (count + divisor - 1) / divisor;
}

/* Along an axis on which the picture has `side` pixels, and an MCU so many `blocks`. */
INLINE Span mcus_under(Span pixels, int side, int blocks) {
    int margin = blocks > 1; /* halved chroma is mixed with its neighbours */
    Span mcus = {MAX(pixels.first - margin, 0) / (BLOCK_SIDE * blocks),
                 divide_up(MIN(pixels.end + margin, side), BLOCK_SIDE * blocks)};
    return mcus;
}

/* Just past the last MCU from `first` to `end` that is in these columns and rows, or `first` if
 * none is. */
INLINE int end_within(Span columns, Span rows, int across, int first, int end) {
    if (end <= first)
        return first;
    int row = (end - 1) / across;
    int column = MIN(end - row * across, columns.end);
    if (column <= columns.first) {
        row--;
        column = columns.end;
    }
    if (row >= rows.end) {
        row = rows.end - 1;
        column = columns.end;
    }
    return row < rows.first ? first : MAX(row * across + column, first);
}

#endif
