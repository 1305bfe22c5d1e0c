/* The kernel's own decoder for JPEGs of one sequential scan, which are nearly all:
 *
 *   scan.c     tells such a file by its header, and walks its markers, for the GPU too
 *   entropy.c  cuts the scan into pieces, and joins their coefficients up again
 *   huffman.c  decodes several pieces at once
 *   pixels.c   makes rows of pixels, with idct.c and colours.c. Without vectors, or for rare
 *              samplings, libjpeg does
 *
 * It makes libjpeg-turbo's very pixels of *regular* data: what an encoder could have written. If
 * what a crop needs is not regular, jpeg.c gives the file to libjpeg. */
#ifndef SHARDKIT_SCAN_H
#define SHARDKIT_SCAN_H

#include "kernel.h"
#include "mcus.h"
#include <stdio.h>

#include <jpeglib.h>

typedef const struct jpeg_decompress_struct Header;

enum { MAX_BLOCKS = 8, MAX_MCU_SIZE = MAX_BLOCKS * BLOCK_SIZE };

bool is_plain_scan(Header *header, int most_blocks);
bool has_usual_colours(Header *header);
int next_marker(const uint8_t **in, const uint8_t *end, uint8_t **out, uintptr_t ahead);

/* A scan's MCUs, and those of them that a crop needs. */
typedef struct {
    int luma_across, luma_down; /* an MCU's size, in blocks */
    int across, down;
    Span columns, rows;
    /* In memory an MCU takes a power of two of coefficients, so its `blocks` follow a `gap`. */
    int blocks, gap, size;
    uint8_t components[MAX_BLOCKS];
} Grid;

Grid grid_under(Header *header, Span columns, Span rows);

/* Where one stream of symbols has got to, and where it is to stop. A place counts coefficients. */
typedef struct {
    size_t bit, place;
    size_t end_bit, end_place; /* it stops at the place, or with the MCU that passes the bit */
} Lane;

enum {
    LANES = 4,
    LOOKUP_BITS = 11,
    LOADED_BITS = 56, /* the least that eight bytes hold, from any bit of the first, less one */
    LATE_BITS = LOADED_BITS +
        7, /* by which a lane may pass `end_bit` unawares, and a segment's padding */
    MAX_VALUE_BITS = 11,
    MAX_MCU_BYTES = MAX_MCU_SIZE * (16 + MAX_VALUE_BITS) / 8 + 16,
    /* Added to a DC difference. A block lacks it if it holds nonsense, or if a run of zeros went
     * past the end of the block before. No other check finds either, which keeps them out of the
     * loop. */
    DC_TAG = 0x4000,
    MAX_PLACES = 3 << 17,
};

/* One symbol, and sometimes a short one that leads it. */
typedef struct {
    int16_t lead;  /* the coefficient at the present place, or 0 */
    int16_t bias;  /* plus the last 16 of the step's bits: the coefficient before the next place */
    uint8_t bits;  /* their number; 0 if the look-up is too short to tell */
    uint8_t shift; /* 64 less that */
    uint8_t fill, advance; /* the next place is (place | fill) + advance */
} Step;

enum { PAIRED_AC = -2, SINGLE_AC = -1 };

typedef struct {
    Step lookup[1 << LOOKUP_BITS];
    JHUFF_TBL source;  /* a dataset's files share their tables, so keep what was built */
    int kind;          /* one of the above, a DC table's advance, or 0 for no codes */
    int32_t limit[17]; /* by length: the first 16 bits past its codes */
    int32_t base[17];  /* by length: a code's place in `source` */
} Table;

typedef struct {
    /* By a place in an MCU. The last two, plus the whole place, say where coefficients belong. */
    const Table *table_at[MAX_MCU_SIZE];
    int16_t *store_at[MAX_MCU_SIZE], *store_before[MAX_MCU_SIZE];
    Table first_dc, dc[NUM_HUFF_TBLS], single_ac[NUM_HUFF_TBLS], paired_ac[NUM_HUFF_TBLS], none;
    size_t mcu_size;
    bool as_stored;
    Lane running[LANES];
    int16_t coefficients[MAX_PLACES] ALIGNED(64);
} Huffman;

extern const uint8_t ZIGZAG[BLOCK_SIZE]; /* the row and column of each stored coefficient */

/* `order` gives the place in a block of each coefficient, by its row and column. The first stays
 * first. Without one they stay as they are stored, which is faster. */
void huffman_start(Huffman *self, Header *header, const Grid *grid,
                   const uint8_t order[BLOCK_SIZE]);
void huffman_run(Huffman *self, const uint8_t *data, Lane *lanes, int count);

typedef struct Entropy Entropy;
Entropy *entropy_new(void);
bool entropy_start(Entropy *self, Header *header, const Grid *grid,
                   const uint8_t order[BLOCK_SIZE]);
const int16_t *entropy_mcus(Entropy *self, int mcu, int *count);
bool entropy_ends_well(Entropy *self);
void entropy_free(Entropy *self);

typedef enum { PIXELS_MADE, PIXELS_REFUSED, PIXELS_OVERFLOWED } PixelOutcome;

PixelOutcome decode_pixels(Worker *worker, Entropy *entropy, Header *header, const Grid *grid);

#endif
