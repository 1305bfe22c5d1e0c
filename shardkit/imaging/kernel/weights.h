/* The weights of Pillow's antialiased resize, for the CPU and the GPU alike.
 *
 * They use only arithmetic that IEEE 754 defines exactly, so both get the same integers, provided
 * that neither compiler fuses a multiplication with an addition. */
#ifndef SHARDKIT_WEIGHTS_H
#define SHARDKIT_WEIGHTS_H
#include "portable.h"

enum { NEAREST, BOX, BILINEAR, BICUBIC, LANCZOS, FILTERS };

enum { WEIGHT_BITS = 14, HALF = 1 << (WEIGHT_BITS - 1) };

/* These mirror the NumPy types in geometry.py. */
typedef struct {
    int32_t start, length, scaled, shift, size;
} Axis;

typedef struct {
    Axis x, y;
    int32_t flip;
} View;

/* How one axis is filtered. Inputs count from the axis's start, and outputs from before its shift.
 */
typedef struct {
    int filter, length;
    double scale, spread, reach;
} Filtering;

INLINE Filtering filtering_of(const Axis *axis, int filter) {
    if (axis->length == axis->scaled)
        filter = NEAREST; /* the same result, for far less work */
    double scale = (double)axis->length / axis->scaled;
    double spread = MAX(scale, 1);
    Filtering made = {filter, axis->length, scale, spread,
                      (filter <= BOX ? 0.5 : filter - 1) * spread};
    return made;
}

/* No output has more weights than this, which is even. */
INLINE int most_weights(const Filtering *how) {
    return 2 * ((int)how->reach + ((int)how->reach < how->reach)) + 2;
}

INLINE int first_input(const Filtering *how, int output) {
    return MAX((int)((output + 0.5) * how->scale - how->reach + 0.5), 0);
}

INLINE int end_input(const Filtering *how, int output) {
    return MIN((int)((output + 0.5) * how->scale + how->reach + 0.5), how->length);
}

/* sin(pi x) / (pi x), for x from 0 to 3. By its series, as each library rounds `sin` its own way.
 */
INLINE double sinc(double x) {
    if (x == 0)
        return 1;
    int nearest = (int)(x + 0.5);
    double rest = x - nearest;
    double angle = 3.14159265358979323846 * rest;
    double square = angle * angle;
    double sum = 1;
    UNROLLED for (int n = 20; n > 0; n -= 2)
        sum = 1 - square * (1.0 / (n * (n + 1))) * sum;
    return (nearest % 2 ? -rest : rest) * sum / x;
}

INLINE double response(int filter, double x) {
    double a = x < 0 ? -x : x;
    switch (filter) {
    case BOX:
        return x > -0.5 && x <= 0.5;
    case BILINEAR:
        return a < 1 ? 1 - a : 0;
    case BICUBIC:
        return a < 1 ? (1.5 * a - 2.5) * a * a + 1 : a < 2 ? ((2.5 - 0.5 * a) * a - 4) * a + 2 : 0;
    default:
        return a < 3 ? sinc(a) * sinc(a / 3) : 0;
    }
}

/* One output's weights, for any filter but NEAREST. Returns their count, without zeros at the ends.
 * `remembered` is room for as many responses, or NULL to work each out twice. */
INLINE int weigh(const Filtering *how, int output, double *remembered, int16_t *weights,
                 int *start) {
    double centre = (output + 0.5) * how->scale;
    double step = 1 / how->spread;
    double total = 0;
    int low = first_input(how, output);
    int high = end_input(how, output);
    for (int i = low; i < high; i++) {
        double value = response(how->filter, (i - centre + 0.5) * step);
        if (remembered)
            remembered[i - low] = value;
        total += value;
    }
    /* Rounding the running sum keeps the total exact, however many weights there are. */
    double sum = 0;
    double unit = total > 0 ? (1 << WEIGHT_BITS) / total : 0;
    int given = 0;
    int count = 0;
    int kept = 0;
    for (int i = low; i < high; i++) {
        sum += remembered ? remembered[i - low] : response(how->filter, (i - centre + 0.5) * step);
        int weight = (int)(sum * unit + 65536.5) - 65536 - given;
        given += weight;
        if (!weight && !kept)
            continue;
        if (!kept)
            *start = i;
        weights[kept++] = (int16_t)weight;
        if (weight)
            count = kept;
    }
    return count;
}

/* Where NEAREST samples an output. Pillow adds up steps, which decides its ties. */
INLINE double walk_to(const Filtering *how, int output) {
    if (how->scale == 1)
        return output + 0.5;
    double walked = how->scale / 2;
    for (int i = 0; i < output; i++)
        walked += how->scale;
    return walked;
}

/* A weighted sum as a level. */
INLINE uint8_t to_byte(int32_t sum) {
    return (uint8_t)clamp(sum >> WEIGHT_BITS, 0, 255);
}

#endif
