/* The host's share of GPU decoding: stage.c prepares a round, with layout.c for each header,
 * launches.c lists its kernels, and emulate.c runs them without a GPU. */
#include "scan.h"

#include "../cuda/kernels/kernels.h"

#define KERNEL_NUMBER(name, block) KERNEL_##name,

enum { EACH_KERNEL(KERNEL_NUMBER) KERNELS };

#define BLOCK_THREADS(name, block) block,

INLINE int block_threads(int kernel) {
    return (int[]){EACH_KERNEL(BLOCK_THREADS)}[kernel];
}

enum {
    MAX_ARENA = 1 << 30, /* so that an int can count anything in it */
    MIN_UPLOAD = 1 << 13,
    UPLOAD_PER_VIEW = 1 << 12, /* on top of that */
    REGION_GAP = 16, /* before each region of an arena; the fuzzer has a sanitizer watch these */
};

typedef struct {
    uint8_t *upload; /* 16-byte aligned; what is written here goes to the arena's start */
    size_t upload_room, arena_size;
    /* Set by `stage_round`: */
    size_t pictures, uploaded, statuses;
    int steps; /* of its longest program */
} Staging;

typedef struct {
    int kernel, blocks, rows, step; /* a grid has so many blocks in each of its rows */
} Launch;

typedef HuffmanCode Codes[2 * MAX_CHANNELS]; /* pairs of DC and AC */

/* For a plain scan, and a picture that has its size and crop. False unless it is grey, YCbCr or
 * RGB, in a sampling that libjpeg takes. */
bool read_layout(Header *header, Picture *p);
void read_codes(Header *header, Picture *p, Codes codes);

/* Take as many of the job's tasks as fit, and at least one. Their sizes must have been checked. */
void stage_round(Staging *staging, const Job *job);

/* In order. The second returns how many there are. */
size_t most_launches(const Staging *staging);
size_t list_launches(const Staging *staging, Launch *launches);

/* What a launch did, in units that do not depend on a device. */
typedef struct {
    int64_t items, symbols, slowest; /* the last is the most Huffman symbols that one thread read */
} Effort;

/* Its threads run in order if `seed` is 0, else in an order that the seed picks. */
Effort emulate_launch(Launch launch, uint8_t *arena, uint8_t *out, uint32_t seed);
