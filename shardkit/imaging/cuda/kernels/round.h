/* A round is as many pictures as fit in one block of device memory, the arena:
 *
 *   | Round | Storage... | Picture... | Rendering... | statuses | each sample's data ->   <- its scratch |
 *
 * The host writes the left part (kernel/stage.c) and uploads it in one copy. Every offset counts
 * bytes from the arena's start. Nothing here is a pointer or a `long`, so both sides agree. */
#ifndef SHARDKIT_ROUND_H
#define SHARDKIT_ROUND_H
#include "../../kernel/mcus.h"
#include "../../kernel/operations.h"

enum { LOOKUP_SIZE = 2048 };

typedef struct ALIGNED(16) {
    int32_t views;                                     /* of each picture */
    uint32_t storages, pictures, renderings, statuses; /* offsets. A status is 0 if its picture came out right */
} Round;

/* How one view's batch holds its values. */
typedef struct {
    uint32_t levels[3][256]; /* the bits that are stored for each channel and level */
    int32_t item_size, format;
} Storage;

typedef struct {
    uint8_t counts[16]; /* of the codes of each length */
    uint8_t values[256];
} HuffmanCode;

/* A *segment* is the data between restart markers, or a whole scan that has none. A thread decodes
 * one *piece*: a short segment, or part of a long one. Positions count bits of the picture's data. */
typedef struct {
    uint32_t segment_start, segment_end;
    int32_t segment_mcus, number, siblings; /* it is piece `number` of `siblings` in its segment */
    uint32_t start, stop, scouted_stop;
    int32_t first_mcu, mcus, irregular;
    uint32_t dc[MAX_CHANNELS]; /* at its start; between `scout` and `chain`, their change in it */
} Piece;

/* All zeros for a picture that the host declined, which gives each kernel nothing to do. */
typedef struct {
    int32_t width, height;
    int32_t components, luma_across, luma_down; /* the last two count blocks in an MCU */
    int32_t mcus_across;
    Span columns, rows;         /* the pixels that any view needs */
    Span mcu_columns, mcu_rows; /* the MCUs that those need: the *kept* ones */
    int32_t piece_count, is_split, builds_lookups, word_count;

    uint32_t codes, quantisers, pieces, words; /* uploaded */
    uint32_t lookups, planes;                  /* scratch */
    uint32_t coefficients, pixels;             /* share memory, as one is dead when the other is made */
} Picture;

/* One view of a picture. All zeros if the picture was declined. */
typedef struct {
    int64_t place; /* in the output, in values */
    View view;
    int32_t filter, tap_stride;
    Span columns, rows;      /* the pixels that it needs */
    int32_t steps, erasures; /* its operations: those that change levels, and then the rest */

    uint32_t operations;     /* uploaded */
    uint32_t taps, narrowed; /* scratch; the second is in the picture's `planes`, which are dead by then */
    uint32_t canvases[2];    /* step n reads canvas n % 2 */
    uint32_t tallies, tables;
} Rendering;

/* What an operation works out once for the whole picture. */
typedef struct {
    uint32_t counts[3][256];
    uint8_t levels[3][256];
    int16_t weights[MAX_RADIUS + 1];
    int32_t radius, mean;
} Tables;

typedef struct ALIGNED(16) {
    int16_t values[BLOCK_SIDE];
} BlockRow;

/* What a thread is given. */
typedef struct {
    uint8_t *arena, *out;
    const Round *round;
    const Picture *picture;
    uint32_t *status;
    const Rendering *rendering; /* these three only in the kernels that make views */
    const Storage *storage;
    int step;
} Work;

#define IN_ARENA(type, field) ((type *)(work->arena + work->picture->field))
#define OF_VIEW(type, field) ((type *)(work->arena + work->rendering->field))

/* Whatever is not plainly regular is decoded again on the CPU, so the two can never disagree.
 * Several threads may store this at once. */
INLINE void leave_to_cpu(const Work *work) { *work->status = 1; }

INLINE int luma_blocks(const Picture *p) { return p->luma_across * p->luma_down; }
INLINE int mcu_blocks(const Picture *p) { return luma_blocks(p) + p->components - 1; }
INLINE int kept_mcus(const Picture *p) { return length_of(p->mcu_columns) * length_of(p->mcu_rows); }
INLINE int kept_blocks(const Picture *p) { return kept_mcus(p) * mcu_blocks(p); }

INLINE int end_of_kept(const Picture *p, int first, int end) {
    return end_within(p->mcu_columns, p->mcu_rows, p->mcus_across, first, end);
}

#endif
