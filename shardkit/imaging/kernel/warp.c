/* The affine warp, in portable C, AVX2 and NEON. All give the same bytes. */
#include "kernel.h"

#ifdef SIMD
/* `tap_weights` for each phase: as 16-bit pairs to go across a row, and as words to go down. */
typedef struct {
    int16_t across[4];
    int down[4];
} Phase;

/* `interpolated`, where no tap lies outside the picture. It writes a fourth byte. */
SIMD INLINE void interpolate_simd(int taps, const uint8_t *corner, size_t stride, const Phase *x,
                                  const Phase *y, uint8_t *out) {
#ifdef NEON
    int16x4_t across = vld1_s16(x->across);
    int32x4_t down = vld1q_s32(y->down), sum = {0};
    for (int j = 0; j < taps; j++) {
        Bytes row = load(corner + j * stride);
        int16x8_t two = (int16x8_t)picked(row, pick_two_pixels(0));
        int32x4_t line =
            vmlal_high_lane_s16(vmull_lane_s16(vget_low_s16(two), across, 0), two, across, 1);
        if (taps == 4) {
            two = (int16x8_t)picked(row, pick_two_pixels(6));
            line = vmlal_high_lane_s16(vmlal_lane_s16(line, vget_low_s16(two), across, 2), two,
                                       across, 3);
        }
        sum += line * down[j];
    }
    int16x8_t words = (int16x8_t)shifted_to_shorts((Ints)sum, (Ints)sum, 16);
    uint32_t pixel = ((uint32x2_t)vqshrun_n_s16(words, 2 * TAP_BITS - 16))[0];
#else
    /* The first two pixels as 16-bit R R G G B B in the low half, and the next two in the high. */
    const __m256i spread =
        _mm256_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1, 6, -1, 9, -1, 7,
                         -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    __m256i across = _mm256_permutevar8x32_epi32(
        _mm256_castsi128_si256(_mm_loadl_epi64((const __m128i *)x->across)),
        _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
    __m256i sums = _mm256_setzero_si256();
    for (int j = 0; j < taps; j++) {
        __m256i row =
            _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(corner + j * stride)));
        __m256i pairs = _mm256_madd_epi16(_mm256_shuffle_epi8(row, spread), across);
        sums = _mm256_add_epi32(sums, _mm256_mullo_epi32(pairs, _mm256_set1_epi32(y->down[j])));
    }
    __m128i sum = _mm256_castsi256_si128(sums);
    if (taps == 4)
        sum = _mm_add_epi32(sum, _mm256_extracti128_si256(sums, 1));
    __m128i words = _mm_packs_epi32(_mm_srai_epi32(sum, 2 * TAP_BITS), sum);
    int32_t pixel =
        _mm_cvtsi128_si32(_mm_packus_epi16(words, words)); /* GCC 9 lacks _mm_storeu_si32 */
#endif
    memcpy(out, &pixel, sizeof pixel);
}
#endif

/* Fills the ends of row `y` that come from outside the picture, and finds the part between them. */
static void fill_ends(const Warp *warp, const Canvas *canvas, int y, int *first, int *end) {
    int width = canvas->width;
    int height = canvas->height;
    int low = 0;
    int high = width;
    uint8_t *row = canvas->spare + 3 * (size_t)width * y;
    while (low < high && !lands_inside(warp, low, y, width, height))
        memcpy(row + 3 * low++, warp->fill, 3);
    while (low < high && !lands_inside(warp, high - 1, y, width, height))
        memcpy(row + 3 * --high, warp->fill, 3);
    *first = low;
    *end = high;
}

/* Runs `statement` for each pixel `out` that comes from inside the picture, at (`x`, `y`). It may
 * write a fourth byte unless the pixel is the `last` of its row. Inside, 32 bits hold a position.
 */
#define FOR_EACH_INSIDE(statement)                                                           \
    for (int row = 0, first, end; row < height; row++) {                                     \
        fill_ends(warp, canvas, row, &first, &end);                                          \
        unsigned x = warp_x(warp, first, row), y = warp_y(warp, first, row);                 \
        unsigned step_x = warp->xx, step_y = warp->yx;                                       \
        uint8_t *out = canvas->spare + 3 * ((size_t)width * row + first);                    \
        for (int left = end - first; left > 0; left--, x += step_x, y += step_y, out += 3) { \
            bool last = left == 1;                                                           \
            statement;                                                                       \
        }                                                                                    \
    }

#ifdef SIMD
SIMD INLINE void warp_simd_by(int taps, const Warp *warp, const Canvas *canvas) {
    const uint8_t *pixels = canvas->pixels;
    int width = canvas->width;
    int height = canvas->height;
    unsigned columns = MAX(width - taps + 1, 0);
    unsigned rows = MAX(height - taps + 1, 0);
    size_t stride = 3 * (size_t)width;
    Phase phases[256] = {0};
    for (int phase = 0; phase < 256; phase++) {
        tap_weights(taps, phase, phases[phase].down);
        for (int tap = 0; tap < taps; tap++)
            phases[phase].across[tap] = phases[phase].down[tap];
    }
    FOR_EACH_INSIDE({
        unsigned column = first_tap(x, taps);
        unsigned line = first_tap(y, taps);
        if (__builtin_expect(last || column >= columns || line >= rows, 0)) {
            put_pixel(out, interpolated(taps, pixels, 3, width, height, x, y));
        } else {
            interpolate_simd(taps, pixels + line * stride + 3 * column, stride,
                             phases + tap_phase(x), phases + tap_phase(y), out);
        }
    })
}

SIMD static void warp_simd(const Warp *warp, const Canvas *canvas) {
    if (warp->taps == 2)
        warp_simd_by(2, warp, canvas);
    else
        warp_simd_by(4, warp, canvas);
}
#endif

INLINE void warp_by(int taps, const Warp *warp, const Canvas *canvas) {
    const uint8_t *pixels = canvas->pixels;
    int width = canvas->width;
    int height = canvas->height;
    FOR_EACH_INSIDE({
        if (taps == 1 && !last)
            memcpy(out, pixels + 3 * ((size_t)(y >> 16) * width + (x >> 16)), 4);
        else
            put_pixel(out, interpolated(taps, pixels, 3, width, height, x, y));
    })
}

void warp_picture(const Warp *warp, const Canvas *canvas) {
    if (warp->taps == 1)
        return warp_by(1, warp, canvas);
#ifdef SIMD
    if (use_simd)
        return warp_simd(warp, canvas);
#endif
    if (warp->taps == 2)
        warp_by(2, warp, canvas);
    else
        warp_by(4, warp, canvas);
}
