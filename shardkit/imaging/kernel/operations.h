/* What each augmentation operation does to one pixel. The CPU's loops and the GPU's kernels both
 * call these, so they use no library, and floats must not be fused.
 *
 * A picture is rows of pixels, each `step` bytes that start with R, G and B. The roundings are
 * Pillow's. augment/programs.py mirrors the types. */
#ifndef SHARDKIT_OPERATIONS_H
#define SHARDKIT_OPERATIONS_H
#include "weights.h"

enum {
    OP_END,
    OP_BRIGHTNESS,
    OP_CONTRAST,
    OP_SATURATION,
    OP_SHARPNESS,
    OP_HUE,
    OP_POSTERIZE,
    OP_SOLARIZE,
    OP_LIGHTEN,
    OP_AUTOCONTRAST,
    OP_EQUALIZE,
    OP_WARP,
    OP_BLUR,
    OP_PAD,
    OP_ERASE,
    OP_COUNT
};

enum { EDGE_CONSTANT, EDGE_REPEAT, EDGE_REFLECT, EDGE_SYMMETRIC, EDGE_COUNT };

enum { FORMAT_UINT8, FORMAT_FLOAT32, FORMAT_FLOAT16, FORMAT_BFLOAT16, FORMAT_COUNT };

enum { MAX_RADIUS = 127, TAP_BITS = 10 };

typedef struct {
    int left, top, right, bottom;
} Box;

/* Pixel (x, y) comes from (xx * x + xy * y + x0, yx * x + yy * y + y0), in 65,536ths of a pixel. */
typedef struct {
    int taps; /* along each axis: 1 for nearest, 2 for bilinear, 4 for bicubic */
    uint8_t fill[4];
    int xx, xy, yx, yy;
    int64_t x0, y0;
} Warp;

/* Along one axis. The tap at distance d weighs decay^(d * d), and the outermost `rim` times that.
 */
typedef struct {
    int vertical, edge, radius;
    float decay, rim;
} Blur;

/* Makes what lies outside `picture` from what lies inside. */
typedef struct {
    Box picture;
    int edge;
    uint8_t fill[4];
} Pad;

/* Acts on the stored values, not on levels: each becomes `value` plus `spread` times noise. */
typedef struct {
    Box box;
    uint32_t seed;
    float value[3], spread[3];
} Erase;

typedef struct {
    int code;

    union {
        float factor; /* brightness, contrast, saturation, sharpness */
        int amount;   /* hue, posterize, solarize, lighten */
        Warp warp;
        Blur blur;
        Pad pad;
        Erase erase;
    };
} Operation;

INLINE bool changes_levels(const Operation *operation) {
    return operation->code != OP_END && operation->code != OP_ERASE;
}

INLINE int distance_between(int a, int b) {
    return a - b < 0 ? b - a : a - b;
}

INLINE int to_level(int value) {
    return clamp(value, 0, 255);
}

/* Where position `at`, which may lie outside a line of `size` pixels, takes its pixel from. */
INLINE int source_of(int at, int size, int edge) {
    if (at >= 0 && at < size)
        return at;
    if (edge == EDGE_REPEAT || size == 1)
        return at < 0 ? 0 : size - 1;
    int doubled = edge == EDGE_SYMMETRIC;
    int period = 2 * (size - 1 + doubled);
    at = (at % period + period) % period;
    return at < size ? at : period - doubled - at;
}

/* Colour */

INLINE int blend(int base, int level, float factor) {
    return to_level((int)((float)base + factor * (float)(level - base)));
}

/* A pixel as one word, which vectorises well. */
INLINE uint32_t pack_pixel(int r, int g, int b) {
    return r | g << 8 | b << 16;
}

INLINE int channel_of(uint32_t word, int channel) {
    return word >> 8 * channel & 255;
}

INLINE uint32_t pixel_at(const uint8_t *bytes) {
    return pack_pixel(bytes[0], bytes[1], bytes[2]);
}

/* Four-byte pixels are such words already, and take one load. */
INLINE uint32_t pixel_in(const uint8_t *picture, int step, int64_t number) {
    return step == 4 ? ((const uint32_t *)picture)[number] : pixel_at(picture + step * number);
}

INLINE int grey_of(uint32_t word) {
    return (19595 * channel_of(word, 0) + 38470 * channel_of(word, 1) + 7471 * channel_of(word, 2) +
            32768) >>
           16;
}

INLINE int mean_grey(uint64_t sum, uint64_t pixels) {
    return (int)((2 * sum + pixels) / (2 * pixels));
}

INLINE int posterized(int level, int mask) {
    return level & mask;
}

INLINE int solarized(int level, int threshold) {
    return level < threshold ? level : 255 - level;
}

INLINE int lightened(int level, int amount) {
    return level < 128 ? level + amount : level;
}

INLINE uint32_t saturated(uint32_t word, float factor) {
    int grey = grey_of(word);
    return pack_pixel(blend(grey, channel_of(word, 0), factor),
                      blend(grey, channel_of(word, 1), factor),
                      blend(grey, channel_of(word, 2), factor));
}

/* By way of 8-bit hue and saturation. A quotient of such small integers truncates exactly. */
INLINE uint32_t hue_turned(uint32_t word, int amount) {
    int r = channel_of(word, 0);
    int g = channel_of(word, 1);
    int b = channel_of(word, 2);
    int top = MAX(MAX(r, g), b);
    int range = top - MIN(MIN(r, g), b);
    int around = g == top ? 2 * range + b - r : 4 * range + r - g;
    around = r == top ? g - b + (g < b ? 6 * range : 0) : around;
    int hue = (int)((float)around * 42.5f / (float)MAX(range, 1));
    int saturation = (int)((float)range * 255.0f / (float)MAX(top, 1));
    int angle = 6 * ((hue + amount) & 255); /* 255 to each sixth of the circle */
    float depth = (float)top * (float)saturation * (1.0f / (255 * 255));
    float ceiling = (float)top + 0.5f;
    r = (int)(ceiling - depth * (float)to_level(510 - distance_between(angle, 765)));
    g = (int)(ceiling - depth * (float)to_level(distance_between(angle, 510) - 255));
    b = (int)(ceiling - depth * (float)to_level(distance_between(angle, 1020) - 255));
    return pack_pixel(r, g, b);
}

/* What autocontrast and equalize need to know of a channel. */
typedef struct {
    int low, high;       /* the levels that it has */
    uint32_t below_high; /* pixels */
} Spread;

INLINE Spread spread_of(const uint32_t *counts) {
    Spread spread = {255, 0, 0};
    uint32_t passed = 0;
    for (int level = 0; level < 256; passed += counts[level++]) {
        if (counts[level]) {
            spread.low = MIN(spread.low, level);
            spread.high = level;
            spread.below_high = passed;
        }
    }
    return spread;
}

/* `darker` counts the channel's pixels below this level. */
INLINE int spread_level(int code, Spread spread, int level, uint32_t darker) {
    if (code == OP_EQUALIZE) {
        uint32_t step = spread.below_high / 255;
        return step ? (int)MIN((darker + step / 2) / step, 255) : level;
    }
    double scale = 255.0 / MAX(spread.high - spread.low, 1);
    double offset = -spread.low * scale;
    return spread.high > spread.low ? to_level((int)(level * scale + offset)) : level;
}

/* Neighbourhoods */

/* `around` is the sum of its eight neighbours. Sharpness leaves the picture's border alone. */
INLINE int sharpened(int level, uint16_t around, float factor) {
    return blend((uint16_t)(around + 5 * level + 6) / 13, level, factor);
}

/* Half of all the weight: that of the centre's half, and of the taps on one side. If `weights` is
 * given, each gets its share of `half`, rounded as a running sum so that the total is exact. */
INLINE float add_up_blur(const Blur *blur, float half, int16_t *weights, int *radius) {
    float weight = 1;
    float ratio = blur->decay;
    float sum = 0.5f;
    for (int d = 0, given = 0;; d++) {
        int share = weights ? (int)(sum / half * HALF + 0.5f) - given : 0;
        if (weights)
            weights[d] = d ? share : 2 * share;
        if (share) {
            *radius = d;
            given += share;
        }
        if (d == blur->radius || weight * ratio < 1e-9f)
            return sum;
        weight *= ratio;
        ratio *= blur->decay * blur->decay;
        sum += d + 1 == blur->radius ? weight * blur->rim : weight;
    }
}

/* The weight at each distance, in 2^WEIGHT_BITS-ths. Returns the last distance that has any. */
INLINE int blur_weights(const Blur *blur, int16_t *weights) {
    int radius = 0;
    add_up_blur(blur, add_up_blur(blur, 0, 0, &radius), weights, &radius);
    return radius;
}

/* Geometry */

INLINE int64_t warp_x(const Warp *warp, int64_t x, int64_t y) {
    return warp->xx * x + warp->xy * y + warp->x0;
}

INLINE int64_t warp_y(const Warp *warp, int64_t x, int64_t y) {
    return warp->yx * x + warp->yy * y + warp->y0;
}

INLINE int lands_inside(const Warp *warp, int x, int y, int width, int height) {
    return (uint64_t)warp_x(warp, x, y) < (uint64_t)width << 16 &&
           (uint64_t)warp_y(warp, x, y) < (uint64_t)height << 16;
}

/* A position's first tap, and how many 256ths it lies past the centre of the pixel before it. */
INLINE int first_tap(uint32_t position, int taps) {
    return (int)((position + 0x8080) >> 16) - taps / 2;
}

INLINE int tap_phase(uint32_t position) {
    return (position + 0x8080) >> 8 & 255;
}

/* Linear, or the cubic with a slope of -1 that Pillow warps with. They add up to 2^TAP_BITS. */
INLINE void tap_weights(int taps, int phase, int *weights) {
    if (taps == 2) {
        weights[1] = phase << (TAP_BITS - 8);
        weights[0] = (1 << TAP_BITS) - weights[1];
        return;
    }
    int linear = phase << 16;
    int square = phase * phase << 8;
    int cube = phase * phase * phase;
    int shift = 24 - TAP_BITS;
    int half = 1 << (shift - 1);
    weights[0] = (2 * square - linear - cube + half) >> shift;
    weights[2] = (linear + square - cube + half) >> shift;
    weights[3] = (cube - square + half) >> shift;
    weights[1] = (1 << TAP_BITS) - weights[0] - weights[2] - weights[3];
}

/* The colour at a position inside the picture. */
INLINE uint32_t interpolated(int taps, const uint8_t *picture, int step, int width, int height,
                             uint32_t x, uint32_t y) {
    if (taps == 1)
        return pixel_in(picture, step, (int64_t)(y >> 16) * width + (x >> 16));
    int across[4];
    int down[4];
    int sums[3] = {0, 0, 0};
    tap_weights(taps, tap_phase(x), across);
    tap_weights(taps, tap_phase(y), down);
    UNROLLED for (int j = 0; j < taps; j++) {
        int64_t row = clamp(first_tap(y, taps) + j, 0, height - 1);
        int line[3] = {0, 0, 0};
        UNROLLED for (int i = 0; i < taps; i++) {
            uint32_t pixel =
                pixel_in(picture, step, row * width + clamp(first_tap(x, taps) + i, 0, width - 1));
            UNROLLED for (int channel = 0; channel < 3; channel++)
                line[channel] += channel_of(pixel, channel) * across[i];
        }
        UNROLLED for (int channel = 0; channel < 3; channel++)
            sums[channel] += line[channel] * down[j];
    }
    int shift = 2 * TAP_BITS;
    return pack_pixel(to_level(sums[0] >> shift), to_level(sums[1] >> shift),
                      to_level(sums[2] >> shift));
}

INLINE int box_holds(const Box *box, int x, int y) {
    return x >= box->left && x < box->right && y >= box->top && y < box->bottom;
}

/* It reads only inside `pad->picture`. */
INLINE uint32_t padded(const Pad *pad, const uint8_t *picture, int step, int width, int x, int y) {
    const Box *box = &pad->picture;
    if (pad->edge == EDGE_CONSTANT && !box_holds(box, x, y))
        return pixel_at(pad->fill);
    int64_t row = box->top + source_of(y - box->top, box->bottom - box->top, pad->edge);
    return pixel_in(picture, step,
                    row * width + box->left +
                        source_of(x - box->left, box->right - box->left, pad->edge));
}

/* Erasing */

typedef union {
    float real;
    uint32_t bits;
} FloatBits;

/* A standard normal number: a hash, through a fit to the inverse distribution good to 0.001. */
INLINE float noise(uint32_t seed, uint32_t number) {
    uint32_t hash = seed + number * 0x9E3779B9u;
    hash = (hash ^ hash >> 16) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
    float even =
        (float)((int)(hash >> 8 | 1) - (1 << 23)) * (1.0f / (1 << 23)); /* within (-1, 1) */
    FloatBits tails;
    tails.real = (1 - even) * (1 + even);
    float m = (float)(int)(tails.bits & 0x7FFFFF) * (1.0f / (1 << 23));
    float mantissa_log =
        (((-0.08427316f * m + 0.32361048f) * m - 0.67807154f) * m + 1.43854537f) * m;
    float w = (float)(127 - (int)(tails.bits >> 23)) - mantissa_log; /* -log2(tails) */
    float high = ((4.613384e-8f * w - 3.752575e-6f) * w + 1.201107e-4f) * w - 1.825999e-3f;
    return even * (((high * w + 9.242045e-3f) * w + 0.2265452f) * w + 1.25339f);
}

/* The bits of a number in a batch's format, rounded to nearest with ties to even. */
INLINE uint32_t stored_bits(float value, int format) {
    FloatBits number, tiny;
    number.real = value;
    if (format == FORMAT_UINT8)
        return to_level((int)value);
    if (format == FORMAT_FLOAT32)
        return number.bits;
    if (format == FORMAT_BFLOAT16)
        return (number.bits + 0x7FFF + (number.bits >> 16 & 1)) >> 16;
    uint32_t sign = number.bits >> 16 & 0x8000;
    number.bits &= 0x7FFFFFFF;
    tiny.real = number.real + 0.5f; /* the addition rounds to a subnormal half's last place */
    int normal = (int)(number.bits + 0xFFF + (number.bits >> 13 & 1) - (112u << 23)) >> 13;
    int is_tiny = -(number.bits < 113u << 23);
    return sign | (is_tiny & (tiny.bits - (126u << 23))) | (~is_tiny & MIN(normal, 0x7C00));
}

/* Value `number` of the picture, which is in `channel`. */
INLINE uint32_t erased(const Erase *erase, int format, uint32_t number, int channel) {
    return stored_bits(erase->value[channel] + erase->spread[channel] * noise(erase->seed, number),
                       format);
}

#endif
