/* A view's operations, one step of all programs at a time, by the definitions in
 * kernel/operations.h.
 *
 * `tally`, `total` and `prepare` work out what a step needs of the whole picture, and `perform` has
 * a thread for every four pixels. Whichever kernel makes a view's last levels also stores and
 * erases them. */
#include "store.h"

INLINE const Operation *operation_of(const Work *work) {
    return UPLOADED(Operation, rendering->operations) + work->step;
}

INLINE int code_of(const Work *work) {
    return work->step < work->rendering->steps ? operation_of(work)->code : OP_END;
}

INLINE const uint32_t *canvas_of(const Work *work) {
    return SCRATCH(const uint32_t, rendering->canvases[work->step % 2]);
}

INLINE Tables *tables_of(const Work *work) {
    return SCRATCH(Tables, rendering->tables);
}

INLINE bool needs_counts(int code) {
    return code == OP_AUTOCONTRAST || code == OP_EQUALIZE;
}

/* Without atomics, each *lane* of pixels has a tally of its own: a byte for each channel and level,
 * or a sum of greys. Four lanes share the words of their bytes, so that a warp's counts lie close
 * together. */
enum { PIXELS_PER_LANE = 255, PIXELS_AT_ONCE = 5, COUNTS = 3 * 256 };

INLINE int lane_count(const Rendering *r) {
    return QUAD * divide_up(pixel_count(r), QUAD * PIXELS_PER_LANE);
}

INLINE int tally_size(int code) {
    return needs_counts(code) ? COUNTS : code == OP_CONTRAST ? 4 : 0;
}

INLINE int tally_items(const Work *work) {
    return (needs_counts(code_of(work)) ? 3 : code_of(work) == OP_CONTRAST) *
           lane_count(work->rendering);
}

INLINE void tally(const Work *work, int item) {
    const uint32_t *pixels = canvas_of(work);
    int count = pixel_count(work->rendering);
    int lanes = lane_count(work->rendering);
    int lane = item % lanes;
    int channel = item / lanes;
    if (code_of(work) == OP_CONTRAST) {
        uint32_t sum = 0;
        for (int first = lane; first < count; first += PIXELS_AT_ONCE * lanes) UNROLLED
            for (int i = 0; i < PIXELS_AT_ONCE; i++)
                sum += first + i * lanes < count ? grey_of(pixels[first + i * lanes]) : 0;
        SCRATCH(uint32_t, rendering->tallies)
        [lane] = sum;
        return;
    }
    uint8_t *counts = SCRATCH(uint8_t, rendering->tallies) + 256 * channel * lanes + lane;
    for (int level = 0; level < 256; level++)
        counts[level * lanes] = 0;
    for (int first = lane; first < count; first += PIXELS_AT_ONCE * lanes) {
        uint32_t loaded[PIXELS_AT_ONCE]; /* or each would wait for memory in turn */
        UNROLLED for (int i = 0; i < PIXELS_AT_ONCE; i++)
            loaded[i] = pixels[MIN(first + i * lanes, count - 1)];
        UNROLLED for (int i = 0; i < PIXELS_AT_ONCE; i++)
            counts[channel_of(loaded[i], channel) * lanes] += first + i * lanes < count;
    }
}

INLINE int total_items(const Work *work) {
    return needs_counts(code_of(work)) ? COUNTS : 0;
}

INLINE void total(const Work *work, int item) {
    uint32_t sum = 0;
    uint32_t words = lane_count(work->rendering) / QUAD;
    const uint32_t *counts = SCRATCH(const uint32_t, rendering->tallies) + item * words;
    for (uint32_t i = 0; i < words; i++) UNROLLED
        for (int lane = 0; lane < QUAD; lane++)
            sum += channel_of(counts[i], lane);
    tables_of(work)->counts[item / 256][item % 256] = sum;
}

INLINE int prepare_count(int code) {
    return needs_counts(code) ? COUNTS : code == OP_CONTRAST || code == OP_BLUR;
}

INLINE int prepare_items(const Work *work) {
    return prepare_count(code_of(work));
}

INLINE void prepare(const Work *work, int item) {
    Tables *tables = tables_of(work);
    int code = code_of(work);
    if (code == OP_BLUR) {
        tables->radius = blur_weights(&operation_of(work)->blur, tables->weights);
    } else if (code == OP_CONTRAST) {
        uint64_t sum = 0;
        for (int i = 0; i < lane_count(work->rendering); i++)
            sum += SCRATCH(const uint32_t, rendering->tallies)[i];
        tables->mean = mean_grey(sum, pixel_count(work->rendering));
    } else {
        int channel = item / 256;
        int level = item % 256;
        uint32_t darker = 0;
        for (int i = 0; i < level; i++)
            darker += tables->counts[channel][i];
        tables->levels[channel][level] =
            (uint8_t)spread_level(code, spread_of(tables->counts[channel]), level, darker);
    }
}

/* A weighted sum of pixels. */
typedef struct {
    int32_t channels[3];
} Sum;

INLINE void add_pixel(Sum *sum, uint32_t pixel, int weight) {
    UNROLLED for (int channel = 0; channel < 3; channel++)
        sum->channels[channel] += channel_of(pixel, channel) * weight;
}

INLINE uint32_t rounded(Sum sum) {
    return pack_pixel(to_byte(sum.channels[0] + HALF), to_byte(sum.channels[1] + HALF),
                      to_byte(sum.channels[2] + HALF));
}

INLINE uint32_t blurred(const Work *work, int x, int y) {
    const Blur *blur = &operation_of(work)->blur;
    const Tables *tables = tables_of(work);
    int width = work->rendering->view.x.size;
    int height = work->rendering->view.y.size;
    Sum sum = {{0}};
    for (int d = -tables->radius; d <= tables->radius; d++) {
        int at = blur->vertical ? source_of(y + d, height, blur->edge) * width + x
                                : y * width + source_of(x + d, width, blur->edge);
        add_pixel(&sum, canvas_of(work)[at], tables->weights[distance_between(d, 0)]);
    }
    return rounded(sum);
}

INLINE uint32_t warped(const Warp *warp, const uint8_t *picture, int width, int height, int x,
                       int y) {
    if (!lands_inside(warp, x, y, width, height))
        return pixel_at(warp->fill);
    uint32_t from_x = (uint32_t)warp_x(warp, x, y);
    uint32_t from_y = (uint32_t)warp_y(warp, x, y);
    if (warp->taps == 1)
        return interpolated(1, picture, PIXEL_SIZE, width, height, from_x, from_y);
    if (warp->taps == 2)
        return interpolated(2, picture, PIXEL_SIZE, width, height, from_x, from_y);
    return interpolated(4, picture, PIXEL_SIZE, width, height, from_x, from_y);
}

INLINE uint32_t sharpened_pixel(const uint32_t *pixel, int width, float factor) {
    Sum around = {{0}};
    UNROLLED for (int i = 0; i < 9; i++)
        add_pixel(&around, pixel[(i / 3 - 1) * width + i % 3 - 1], i != 4);
    uint32_t made = 0;
    UNROLLED for (int channel = 0; channel < 3; channel++) {
        made |= sharpened(channel_of(*pixel, channel), (uint16_t)around.channels[channel], factor)
                << 8 * channel;
    }
    return made;
}

/* For the operations that read other pixels. */
INLINE uint32_t gathered(const Work *work, const Operation *operation, int x, int y) {
    const uint8_t *picture = (const uint8_t *)canvas_of(work);
    int width = work->rendering->view.x.size;
    int height = work->rendering->view.y.size;
    if (operation->code == OP_WARP)
        return warped(&operation->warp, picture, width, height, x, y);
    if (operation->code == OP_BLUR)
        return blurred(work, x, y);
    if (operation->code == OP_PAD)
        return padded(&operation->pad, picture, PIXEL_SIZE, width, x, y);
    const uint32_t *pixel = canvas_of(work) + y * width + x;
    return !x || !y || x == width - 1 || y == height - 1
               ? *pixel
               : sharpened_pixel(pixel, width, operation->factor);
}

#define EACH_PIXEL(result)                    \
    UNROLLED for (int i = 0; i < QUAD; i++) { \
        uint32_t pixel = pixels.words[i];     \
        pixels.words[i] = result;             \
    }                                         \
    return pixels

#define EACH_LEVEL(result)                                       \
    UNROLLED for (int i = 0; i < QUAD; i++) {                    \
        uint32_t pixel = 0;                                      \
        UNROLLED for (int channel = 0; channel < 3; channel++) { \
            int level = channel_of(pixels.words[i], channel);    \
            pixel |= (result) << 8 * channel;                    \
        }                                                        \
        pixels.words[i] = pixel;                                 \
    }                                                            \
    return pixels

/* For the operations that treat each pixel by itself. */
INLINE Quad recoloured(const Work *work, const Operation *operation, Quad pixels) {
    switch (operation->code) {
    case OP_SATURATION:
        EACH_PIXEL(saturated(pixel, operation->factor));
    case OP_HUE:
        EACH_PIXEL(hue_turned(pixel, operation->amount));
    case OP_BRIGHTNESS:
        EACH_LEVEL(blend(0, level, operation->factor));
    case OP_CONTRAST:
        EACH_LEVEL(blend(tables_of(work)->mean, level, operation->factor));
    case OP_POSTERIZE:
        EACH_LEVEL(posterized(level, operation->amount));
    case OP_SOLARIZE:
        EACH_LEVEL(solarized(level, operation->amount));
    case OP_LIGHTEN:
        EACH_LEVEL(lightened(level, operation->amount));
    default:
        EACH_LEVEL(tables_of(work)->levels[channel][level]);
    }
}

INLINE bool gathers(int code) {
    return code == OP_WARP || code == OP_BLUR || code == OP_PAD || code == OP_SHARPNESS;
}

INLINE int perform_items(const Work *work) {
    return code_of(work) == OP_END ? 0 : quad_count(work->rendering);
}

INLINE void perform(const Work *work, int item) {
    const Operation *operation = operation_of(work);
    uint32_t across = quads_across(work->rendering);
    int width = work->rendering->view.x.size;
    int x = item % across * QUAD;
    int y = item / across;
    Quad pixels = {{0}};
    if (gathers(operation->code)) {
        ROLLED for (int i = 0; i < QUAD; i++) { /* by shifting, as registers have no index */
            Quad shifted = {{pixels.words[1], pixels.words[2], pixels.words[3],
                             gathered(work, operation, MIN(x + i, width - 1), y)}};
            pixels = shifted;
        }
    } else {
        UNROLLED for (int i = 0; i < QUAD; i++)
            pixels.words[i] = canvas_of(work)[y * width + MIN(x + i, width - 1)];
        pixels = recoloured(work, operation, pixels);
    }
    pass_on(work, work->step + 1, x, y, pixels);
}
