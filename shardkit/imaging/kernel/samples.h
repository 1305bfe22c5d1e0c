/* The two steps from coefficients to pixels, which pixels.c takes a row of MCUs through. Both give
 * libjpeg-turbo's bytes, and cuda/kernels/pixels.h has the same arithmetic in plain C. */
#ifndef SHARDKIT_SAMPLES_H
#define SHARDKIT_SAMPLES_H

#include "scan.h"

/* Two rows of MCUs of one component, as a ring, since chroma is mixed with the rows around it. */
typedef struct {
    uint8_t *samples;
    size_t stride;
    int rows;
    int16_t quantisers[BLOCK_SIZE] ALIGNED(32);
} Plane;

/* Blocks of one component, each `step` after the last, that lie `spacing` apart in their plane. */
typedef struct {
    const int16_t *first;
    size_t count, step, spacing;
} Blocks;

/* A row's samples from an even column on. Grey has no chroma. */
typedef struct {
    const uint8_t *luma, *near[2], *far[2]; /* Cb, then Cr */
    uint32_t rounding; /* for even and odd columns, as libjpeg has it, or 0 if chroma is whole */
} Samples;

/* Where `inverse_dcts` wants the quantisers, and without AVX-512 the coefficients too. */
void order_in_pairs(uint8_t order[BLOCK_SIZE]);

/* False if they overflow. */
bool inverse_dcts(const Blocks *blocks, const Plane *plane, uint8_t *out);

/* It writes up to 31 pixels more. */
void convert_row(const Samples *row, size_t count, uint8_t *out);

#endif
