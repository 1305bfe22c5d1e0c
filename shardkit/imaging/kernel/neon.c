/* Loops that have no form in common with AVX2, as NEON splits pixels into channels while it loads
 * them, and looks up 64 bytes at once. They give the bytes that operations.h defines. The other
 * operations are left to the compiler, in augment.c.
 *
 * Those that change a canvas run on past its last pixel, into the room that follows it. */
#include "kernel.h"

#ifdef NEON
INLINE uint16x8_t half_of(uint8x16_t bytes, bool high) {
    return high ? vmovl_high_u8(bytes) : vmovl_u8(vget_low_u8(bytes));
}

/* `grey_of` for eight of sixteen pixels. */
INLINE uint16x8_t greys_of(uint8x16x3_t pixels, bool high) {
    uint16x8_t r = half_of(pixels.val[0], high);
    uint16x8_t g = half_of(pixels.val[1], high);
    uint16x8_t b = half_of(pixels.val[2], high);
    uint32x4_t first = vmull_n_u16(vget_low_u16(r), 19595);
    first = vmlal_n_u16(vmlal_n_u16(first, vget_low_u16(g), 38470), vget_low_u16(b), 7471);
    uint32x4_t second =
        vmlal_high_n_u16(vmlal_high_n_u16(vmull_high_n_u16(r, 19595), g, 38470), b, 7471);
    return vrshrn_high_n_u32(vrshrn_n_u32(first, 16), second, 16);
}

/* For at least 16 pixels. */
void greys_simd(const uint8_t *pixels, uint8_t *out, size_t count) {
    for (size_t next = 0; next < count; next += 16) {
        size_t at = MIN(next, count - 16);
        uint8x16x3_t some = vld3q_u8(pixels + 3 * at);
        vst1q_u8(out + at,
                 vuzp1q_u8((uint8x16_t)greys_of(some, false), (uint8x16_t)greys_of(some, true)));
    }
}

static uint64_t sum_of_greys(const uint8_t *pixels, size_t count) {
    uint64x2_t sums = {0};
    for (; count >= 16; count -= 16, pixels += 48) {
        uint8x16x3_t some = vld3q_u8(pixels);
        sums = vpadalq_u32(sums, vpaddlq_u16(greys_of(some, false) + greys_of(some, true)));
    }
    uint64_t total = vaddvq_u64(sums);
    for (size_t i = 0; i < count; i++)
        total += grey_of(pixel_at(pixels + 3 * i));
    return total;
}

/* `blend` for eight levels, but for clamping them to a byte. */
INLINE Shorts blended(uint16x8_t bases, uint16x8_t levels, float factor) {
    int32x4_t results[2];
    int16x8_t differences = (int16x8_t)(levels - bases);
    for (int high = 0; high < 2; high++) {
        uint32x4_t base = high ? vmovl_high_u16(bases) : vmovl_u16(vget_low_u16(bases));
        int32x4_t difference =
            high ? vmovl_high_s16(differences) : vmovl_s16(vget_low_s16(differences));
        results[high] = vcvtq_s32_f32(vcvtq_f32_u32(base) + factor * vcvtq_f32_s32(difference));
    }
    return shifted_to_shorts((Ints)results[0], (Ints)results[1], 0);
}

static void saturate(uint8_t *pixels, size_t size, float factor) {
    for (uint8_t *end = pixels + size; pixels < end; pixels += 48) {
        uint8x16x3_t some = vld3q_u8(pixels), made;
        uint16x8_t greys[2] = {greys_of(some, false), greys_of(some, true)};
#pragma GCC unroll 3
        for (int channel = 0; channel < 3; channel++) {
            made.val[channel] =
                (uint8x16_t)to_levels(blended(greys[0], half_of(some.val[channel], false), factor),
                                      blended(greys[1], half_of(some.val[channel], true), factor));
        }
        vst3q_u8(pixels, made);
    }
}

enum { EVERY = -1 };

/* Replaces every byte, or else those of one channel. A place outside a quarter finds a zero. */
INLINE void look_up(const uint8_t table[256], uint8_t *pixels, size_t size, int channel) {
    uint8x16x4_t first = vld1q_u8_x4(table), second = vld1q_u8_x4(table + 64);
    uint8x16x4_t third = vld1q_u8_x4(table + 128), fourth = vld1q_u8_x4(table + 192);
#define FOUND(levels)                                              \
    (vqtbl4q_u8(first, levels) | vqtbl4q_u8(second, levels ^ 64) | \
     vqtbl4q_u8(third, levels ^ 128) | vqtbl4q_u8(fourth, levels ^ 192))
    for (size_t at = 0; at < size; at += channel == EVERY ? 16 : 48) {
        if (channel == EVERY) {
            vst1q_u8(pixels + at, FOUND(vld1q_u8(pixels + at)));
        } else {
            uint8x16x3_t some = vld3q_u8(pixels + at);
            some.val[channel] = FOUND(some.val[channel]);
            vst3q_u8(pixels + at, some);
        }
    }
}

static void blend_with(int base, uint8_t *pixels, size_t size, float factor) {
    uint8_t levels[256];
    for (int level = 0; level < 256; level++)
        levels[level] = blend(base, level, factor);
    look_up(levels, pixels, size, EVERY);
}

/* Counts only each channel's lowest and highest level, which is all that autocontrast asks. */
static void count_extremes(const uint8_t *pixels, size_t size, unsigned counts[3][256]) {
    uint8x16x3_t low = vld3q_u8(pixels + size - 48), high = low;
    for (size_t at = 0; at + 48 < size; at += 48) {
        uint8x16x3_t some = vld3q_u8(pixels + at);
        for (int channel = 0; channel < 3; channel++) {
            low.val[channel] = vminq_u8(low.val[channel], some.val[channel]);
            high.val[channel] = vmaxq_u8(high.val[channel], some.val[channel]);
        }
    }
    for (int channel = 0; channel < 3; channel++) {
        counts[channel][vminvq_u8(low.val[channel])] = 1;
        counts[channel][vmaxvq_u8(high.val[channel])] = 1;
    }
}

/* A channel at a time, as one table takes half of the registers. */
static void spread_by_tables(int code, uint8_t *pixels, size_t size) {
    unsigned counts[3][256] = {{0}};
    (code == OP_AUTOCONTRAST ? count_extremes : count_levels)(pixels, size, counts);
#pragma GCC unroll 3
    for (int channel = 0; channel < 3; channel++) {
        uint8_t levels[256];
        spread_levels(code, counts[channel], levels);
        look_up(levels, pixels, size, channel);
    }
}

static void solarize(uint8_t *pixels, size_t size, uint8_t threshold) {
    for (size_t at = 0; at < size; at += 16) {
        Bytes levels = load(pixels + at);
        store(pixels + at, levels ^ (Bytes)(levels >= threshold));
    }
}

bool operate_neon(const Operation *operation, const Canvas *canvas) {
    uint8_t *pixels = canvas->pixels;
    size_t count = (size_t)canvas->width * canvas->height;
    size_t size = 3 * count;
    if (count < 16)
        return false;
    switch (operation->code) {
    case OP_BRIGHTNESS:
        blend_with(0, pixels, size, operation->factor);
        return true;
    case OP_CONTRAST:
        blend_with(mean_grey(sum_of_greys(pixels, count), count), pixels, size, operation->factor);
        return true;
    case OP_SATURATION:
        saturate(pixels, size, operation->factor);
        return true;
    case OP_SOLARIZE:
        if (operation->amount < 256)
            solarize(pixels, size, operation->amount);
        return true;
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE:
        spread_by_tables(operation->code, pixels, size);
        return true;
    default:
        return false;
    }
}
#endif
