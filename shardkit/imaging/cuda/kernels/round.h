/* A round is as many pictures as fit in one block of device memory, the arena:
 *
 *   | Round | Storage... | Picture... | Rendering... | statuses | samples' data | their scratch |
 *
 * The host writes all but the scratch (kernel/stage.c) and uploads it in one copy. An offset counts
 * bytes from the arena's start, or from the scratch's. Nothing here is a pointer or a `long`, so
 * both sides agree. */
#ifndef SHARDKIT_ROUND_H
#define SHARDKIT_ROUND_H
#include "../../kernel/mcus.h"
#include "../../kernel/operations.h"

typedef struct ALIGNED(16) {
    uint32_t size; /* of the arena that it needs. It is first, and rounds.py reads it */
    int32_t views; /* of each picture */
    uint32_t storages, pictures, renderings, scratch;
    uint32_t statuses; /* each is 0 if its picture came out right */
} Round;

/* How one view's batch holds its values. */
typedef struct {
    uint32_t levels[3][256]; /* the bits that are stored for each channel and level */
    int32_t item_size, format, channels;
} Storage;

typedef struct {
    uint8_t counts[16]; /* of the codes of each length */
    uint8_t values[256];
} HuffmanCode;

/* A *segment* is the data between restart markers, or a whole scan that has none. A thread decodes
 * one *piece*: a short segment, or part of a long one. Positions count bits of the picture's data.
 */
typedef struct {
    uint32_t segment_start, segment_end;
    int32_t segment_mcu;      /* its segment's first */
    int32_t number, siblings; /* it is piece `number` of `siblings` in its segment */
} Piece;

/* How a component with fewer samples than pixels is stretched. */
enum { SMOOTH_ACROSS = 1, SMOOTH_DOWN = 2 };

typedef struct {
    int32_t across, down, first_block; /* its blocks in an MCU */
    int32_t stretch_across, stretch_down, smoothing;
} Component;

/* All zeros for a picture that the host declined, which gives each kernel nothing to do. A bare PNG
 * has no components or MCUs, and so gives none to the kernels that decode. */
typedef struct {
    int32_t width, height, component_count, is_rgb;
    int32_t bare_stride; /* bytes from row to row, if its pixels are uploaded as they are */
    Component components[MAX_CHANNELS];
    int32_t mcu_blocks;
    uint32_t block_components; /* two bits for each block of an MCU */
    int32_t mcus_across, mcu_count, segment_mcus;
    Span columns, rows;         /* the pixels that any view needs; a JPEG's in whole blocks */
    Span mcu_columns, mcu_rows; /* the MCUs that those need: the *kept* ones */
    int32_t code_pairs;         /* the last pair serves all later components */
    int32_t piece_count, is_split, builds_lookups, word_count;

    uint32_t codes, quantisers, pieces, words, bare; /* uploaded */
    uint32_t lookups;              /* scratch, in which each line shares memory: */
    uint32_t coefficients, pixels; /* the first is dead when the second is made */
    uint32_t routes, planes;
} Picture;

/* One view of a picture. All zeros if the picture was declined. */
typedef struct {
    int64_t place; /* in the output, in values */
    View view;
    int32_t filter, tap_stride;
    Span columns, rows;      /* the pixels that it needs */
    int32_t steps, erasures; /* its operations: those that change levels, and then the rest */

    uint32_t operations;  /* uploaded */
    uint32_t taps;        /* scratch, as are the rest */
    uint32_t narrowed;    /* in the picture's `planes`, which are dead by then */
    uint32_t canvases[2]; /* step n reads canvas n % 2 */
    uint32_t tallies, tables;
} Rendering;

/* What an operation works out once for the whole picture. */
typedef struct ALIGNED(16) {
    uint32_t counts[3][256];
    uint8_t levels[3][256];
    int16_t weights[MAX_RADIUS + 1];
    int32_t radius, mean;
} Tables;

/* The widest load or store. */
enum { QUAD = 4 };

typedef struct ALIGNED(16) {
    uint32_t words[QUAD];
} Quad;

typedef struct ALIGNED(8) {
    uint32_t words[2];
} Pair;

/* What a thread is given. */
typedef struct {
    uint8_t *arena, *scratch, *out;
    const Picture *picture;
    uint32_t *status;
    const Rendering *rendering; /* these three only in the kernels that make views */
    const Storage *storage;
    int step;
} Work;

#define UPLOADED(type, field) ((const type *)(work->arena + work->field))
#define SCRATCH(type, field) ((type *)(work->scratch + work->field))

/* Whatever is not plainly regular is decoded again on the CPU, so the two can never disagree.
 * Several threads may store this at once. */
INLINE void leave_to_cpu(const Work *work) {
    *work->status = 1;
}

INLINE int kept_mcus(const Picture *p) {
    return length_of(p->mcu_columns) * length_of(p->mcu_rows);
}

INLINE int kept_blocks(const Picture *p) {
    return kept_mcus(p) * p->mcu_blocks;
}

INLINE int component_of(const Picture *p, int block) {
    return p->block_components >> 2 * block & 3;
}

#endif
