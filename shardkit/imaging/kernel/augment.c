/* Runs a program's operations over a whole picture. The loops are written once, around the
 * definitions in operations.h, and the compiler vectorises them for each instruction set. */
#include "kernel.h"

static bool box_fits(const Box *box, int width, int height) {
    return 0 <= box->left && box->left < box->right && box->right <= width && 0 <= box->top &&
           box->top < box->bottom && box->bottom <= height;
}

static bool within(float value, float low, float high) {
    return value >= low && value <= high;
}

bool operation_fits(const Operation *operation, int width, int height) {
    const Warp *warp = &operation->warp;
    const Blur *blur = &operation->blur;
    const Pad *pad = &operation->pad;
    const Erase *erase = &operation->erase;
    switch (operation->code) {
    case OP_END:
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE:
        return true;
    case OP_BRIGHTNESS:
    case OP_CONTRAST:
    case OP_SATURATION:
    case OP_SHARPNESS:
        return within(operation->factor, -1e6f, 1e6f);
    case OP_HUE:
    case OP_POSTERIZE:
    case OP_SOLARIZE:
    case OP_LIGHTEN:
        return operation->amount >= 0 &&
               operation->amount <= (operation->code == OP_LIGHTEN ? 128 : 256);
    case OP_WARP:
        return (warp->taps == 1 || warp->taps == 2 || warp->taps == 4) &&
               within(warp->x0, -0x1p60f, 0x1p60f) && within(warp->y0, -0x1p60f, 0x1p60f);
    case OP_BLUR:
        return blur->edge > EDGE_CONSTANT && blur->edge < EDGE_COUNT && blur->radius >= 0 &&
               blur->radius <= MAX_RADIUS && within(blur->decay, 0, 1) && within(blur->rim, 0, 1);
    case OP_PAD:
        return pad->edge >= 0 && pad->edge < EDGE_COUNT && box_fits(&pad->picture, width, height);
    case OP_ERASE:
        for (int channel = 0; channel < 3; channel++) {
            if (!within(erase->value[channel], -1e8f, 1e8f) ||
                !within(erase->spread[channel], -1e8f, 1e8f)) {
                return false;
            }
        }
        return box_fits(&erase->box, width, height);
    default:
        return false;
    }
}

INLINE size_t row_size(const Canvas *canvas) {
    return 3 * (size_t)canvas->width;
}

INLINE void swap_pictures(Canvas *canvas) {
    uint8_t *pixels = canvas->pixels;
    canvas->pixels = canvas->spare;
    canvas->spare = pixels;
}

#ifdef __x86_64__
/* These two take whole groups of eight, and return how many pixels that was. */
SIMD static int widen_simd(const uint8_t *pixels, uint32_t *words, int count) {
    const __m256i spread = _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4,
                                            5, 6, -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1);
    for (int i = 0; i + 8 <= count; i += 8, pixels += 24) {
        __m256i bytes = _mm256_inserti128_si256(
            _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)pixels)),
            _mm_loadu_si128((const __m128i *)(pixels + 8)), 1);
        _mm256_storeu_si256((__m256i *)(words + i), _mm256_shuffle_epi8(bytes, spread));
    }
    return count & ~7;
}

SIMD static int narrow_simd(const uint32_t *words, uint8_t *pixels, int count) {
    const __m256i squeeze = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    for (int i = 0; i + 8 <= count; i += 8, pixels += 24) {
        __m256i halves =
            _mm256_shuffle_epi8(_mm256_loadu_si256((const __m256i *)(words + i)), squeeze);
        __m256i bytes =
            _mm256_permutevar8x32_epi32(halves, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
        _mm_storeu_si128((__m128i *)pixels, _mm256_castsi256_si128(bytes));
        _mm_storel_epi64((__m128i *)(pixels + 16), _mm256_extracti128_si256(bytes, 1));
    }
    return count & ~7;
}
#endif

static void widen(const uint8_t *pixels, uint32_t *words, int count) {
    int i = 0;
#ifdef __x86_64__
    if (use_simd)
        i = widen_simd(pixels, words, count);
#endif
    for (; i < count; i++)
        words[i] = pixel_at(pixels + 3 * i);
}

static void narrow(const uint32_t *words, uint8_t *pixels, int count) {
    int i = 0;
#ifdef __x86_64__
    if (use_simd)
        i = narrow_simd(words, pixels, count);
#endif
    for (; i < count; i++)
        put_pixel(pixels + 3 * i, words[i]);
}

/* Saturation or hue, a strip of words at a time; or for contrast, the sum of the greys. */
INLINE uint64_t by_words(Operation operation, uint8_t *pixels, size_t count) {
    enum { STRIP = 1024 };

    _Alignas(64) uint32_t words[STRIP];
    uint64_t total = 0;
    for (size_t first = 0; first < count; first += STRIP, pixels += 3 * STRIP) {
        int length = MIN(count - first, STRIP);
        int sum = 0;
        widen(pixels, words, length);
        if (operation.code == OP_CONTRAST)
            for (int i = 0; i < length; i++)
                sum += grey_of(words[i]);
        else if (operation.code == OP_SATURATION)
            for (int i = 0; i < length; i++)
                words[i] = saturated(words[i], operation.factor);
        else
            for (int i = 0; i < length; i++)
                words[i] = hue_turned(words[i], operation.amount);
        if (operation.code != OP_CONTRAST)
            narrow(words, pixels, length);
        total += sum;
    }
    return total;
}

void count_levels(const uint8_t *restrict pixels, size_t size, unsigned counts[restrict 3][256]) {
    for (size_t at = 0; at < size; at += 3)
        for (int channel = 0; channel < 3; channel++)
            counts[channel][pixels[at + channel]]++;
}

void spread_levels(int code, const unsigned counts[256], uint8_t table[256]) {
    Spread spread = spread_of(counts);
    for (unsigned level = 0, darker = 0; level < 256; darker += counts[level++])
        table[level] = spread_level(code, spread, level, darker);
}

static void spread_channels(int code, uint8_t *restrict pixels, size_t size) {
    unsigned counts[3][256] = {{0}};
    uint8_t tables[3][256];
    count_levels(pixels, size, counts);
    for (int channel = 0; channel < 3; channel++)
        spread_levels(code, counts[channel], tables[channel]);
    for (size_t at = 0; at < size; at += 3)
        for (int channel = 0; channel < 3; channel++)
            pixels[at + channel] = tables[channel][pixels[at + channel]];
}

INLINE void sharpen(const uint8_t *restrict in, uint8_t *restrict out, size_t stride, size_t size,
                    float factor) {
    /* As one long row, whose border values are then put back. */
    for (size_t at = stride + 3; at + stride + 3 < size; at++) {
        const uint8_t *here = in + at;
        const uint8_t *above = here - stride;
        const uint8_t *below = here + stride;
        out[at] = sharpened(*here,
                            above[-3] + *above + above[3] + here[-3] + here[3] + below[-3] +
                                *below + below[3],
                            factor);
    }
    memcpy(out, in, stride);
    memcpy(out + size - stride, in + size - stride, stride);
    for (size_t at = stride; at < size; at += stride)
        memcpy(out + at - 3, in + at - 3, 6);
}

static void blur_picture(const Blur *blur, Canvas *canvas) {
    int16_t by_distance[MAX_RADIUS + 1], weights[2 * MAX_RADIUS + 2];
    const uint8_t *sources[2 * MAX_RADIUS + 2];
    int radius = blur_weights(blur, by_distance);
    int count = 2 * radius + 1;
    int width = canvas->width;
    if (!radius)
        return;
    for (int tap = 0; tap <= count; tap++) { /* one more, of no weight, completes the last pair */
        weights[tap] = tap < count ? by_distance[abs(tap - radius)] : 0;
        sources[tap] = canvas->line + 3 * MIN(tap, count - 1);
    }
    size_t size = row_size(canvas);
    for (int y = 0; y < canvas->height; y++) {
        if (blur->vertical) {
            for (int tap = 0; tap <= count; tap++) {
                sources[tap] =
                    canvas->pixels + source_of(y + tap - radius, canvas->height, blur->edge) * size;
            }
        } else {
            const uint8_t *row = canvas->pixels + y * size;
            uint8_t *middle = memcpy(canvas->line + 3 * radius, row, size);
            for (int d = 1; d <= radius; d++) {
                memcpy(middle - 3 * d, row + 3 * source_of(-d, width, blur->edge), 3);
                memcpy(middle + size + 3 * (d - 1),
                       row + 3 * source_of(width - 1 + d, width, blur->edge), 3);
            }
        }
        filter_rows(sources, weights, count, canvas->spare + y * size, size);
    }
    swap_pictures(canvas);
}

/* As `padded` has it, but a column or a row at a time: first beside the picture, then the rest. */
static void pad_picture(const Pad *pad, const Canvas *canvas) {
    const Box *box = &pad->picture;
    size_t size = row_size(canvas);
    bool fills = pad->edge == EDGE_CONSTANT;
    for (int x = 0; x < canvas->width; x++) {
        if (x >= box->left && x < box->right)
            continue;
        int from = box->left + source_of(x - box->left, box->right - box->left, pad->edge);
        for (int y = box->top; y < box->bottom; y++) {
            uint8_t *row = canvas->pixels + y * size;
            memcpy(row + 3 * x, fills ? pad->fill : row + 3 * from, 3);
        }
    }
    for (int x = 0; fills && x < canvas->width; x++)
        memcpy(canvas->line + 3 * x, pad->fill, 3);
    for (int y = 0; y < canvas->height; y++) {
        if (y >= box->top && y < box->bottom)
            continue;
        int from = box->top + source_of(y - box->top, box->bottom - box->top, pad->edge);
        memcpy(canvas->pixels + y * size, fills ? canvas->line : canvas->pixels + from * size,
               size);
    }
}

INLINE void operate_inline(const Operation *operation, Canvas *canvas) {
    uint8_t *pixels = canvas->pixels;
    size_t count = (size_t)canvas->width * canvas->height;
    size_t size = 3 * count;
    float factor = operation->factor;
    int amount = operation->amount;
    switch (operation->code) {
    case OP_BRIGHTNESS:
    case OP_CONTRAST: {
        int base = operation->code == OP_CONTRAST
                       ? mean_grey(by_words(*operation, pixels, count), count)
                       : 0;
        for (size_t i = 0; i < size; i++)
            pixels[i] = blend(base, pixels[i], factor);
        break;
    }
    case OP_SATURATION:
    case OP_HUE:
        by_words(*operation, pixels, count);
        break;
    case OP_POSTERIZE:
        for (size_t i = 0; i < size; i++)
            pixels[i] = posterized(pixels[i], amount);
        break;
    case OP_SOLARIZE:
        for (size_t i = 0; i < size; i++)
            pixels[i] = solarized(pixels[i], amount);
        break;
    case OP_LIGHTEN:
        for (size_t i = 0; i < size; i++)
            pixels[i] = lightened(pixels[i], amount);
        break;
    case OP_AUTOCONTRAST:
    case OP_EQUALIZE:
        spread_channels(operation->code, pixels, size);
        break;
    case OP_SHARPNESS:
        sharpen(pixels, canvas->spare, row_size(canvas), size, factor);
        swap_pictures(canvas);
        break;
    case OP_WARP:
        warp_picture(&operation->warp, canvas);
        swap_pictures(canvas);
        break;
    case OP_BLUR:
        blur_picture(&operation->blur, canvas);
        break;
    case OP_PAD:
        pad_picture(&operation->pad, canvas);
        break;
    }
}

INLINE void erase_as(int format, int channels, Erase erase, uint8_t *restrict out, int width) {
    for (size_t y = erase.box.top; y < (size_t)erase.box.bottom; y++) {
        for (size_t i = y * width + erase.box.left; i < y * width + erase.box.right; i++) {
            for (int channel = 0; channel < channels; channel++) {
                size_t at = channels * i + channel;
                unsigned bits = erased(&erase, format, at, channel);
                if (format == FORMAT_UINT8)
                    out[at] = bits;
                else if (format == FORMAT_FLOAT32)
                    ((uint32_t *)out)[at] = bits;
                else
                    ((uint16_t *)out)[at] = bits;
            }
        }
    }
}

INLINE void erase_inline(const Erase *erase, int format, int channels, uint8_t *out, int width) {
    switch (format) { /* a constant lets the compiler vectorise */
    case FORMAT_UINT8:
        erase_as(FORMAT_UINT8, channels, *erase, out, width);
        break;
    case FORMAT_FLOAT32:
        erase_as(FORMAT_FLOAT32, channels, *erase, out, width);
        break;
    case FORMAT_FLOAT16:
        erase_as(FORMAT_FLOAT16, channels, *erase, out, width);
        break;
    default:
        erase_as(FORMAT_BFLOAT16, channels, *erase, out, width);
    }
}

#ifdef __x86_64__
SIMD static void operate_avx2(const Operation *operation, Canvas *canvas) {
    operate_inline(operation, canvas);
}

WIDE static void operate_avx512(const Operation *operation, Canvas *canvas) {
    operate_inline(operation, canvas);
}

SIMD static void erase_avx2(const Erase *erase, int format, int channels, uint8_t *out, int width) {
    if (channels == 1)
        erase_inline(erase, format, 1, out, width);
    else
        erase_inline(erase, format, 3, out, width);
}
#endif

void operate(const Operation *operation, Canvas *canvas) {
#ifdef __x86_64__
    if (use_simd)
        return (use_simd == AVX512 ? operate_avx512 : operate_avx2)(operation, canvas);
#elif defined(NEON)
    if (use_simd && operate_neon(operation, canvas))
        return;
#endif
    operate_inline(operation, canvas);
}

void erase_values(const Erase *erase, int format, int channels, uint8_t *out, int width) {
#ifdef __x86_64__
    if (use_simd)
        return erase_avx2(erase, format, channels, out, width);
#endif
    erase_inline(erase, format, channels, out, width);
}
