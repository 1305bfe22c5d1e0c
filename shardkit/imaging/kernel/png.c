/* Decodes plain PNGs: 8-bit RGB or grey, not interlaced. Bare ones, which format/png.py writes
 * for small pictures, need no decoding. */
#include "kernel.h"
#include <zlib.h>

enum { HEADER_SIZE = 33, CHUNK_OVERHEAD = 12 };

#define CUT_SHORT "the PNG is cut short"

static uint32_t big_endian(const uint8_t *bytes) {
    return (uint32_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}

INLINE int paeth(int left, int up, int corner) {
    int to_left = abs(up - corner);
    int to_up = abs(left - corner);
    int to_corner = abs(left + up - 2 * corner);
    int other = to_up <= to_corner ? up : corner;
    return to_left <= MIN(to_up, to_corner) ? left : other;
}

/* `row` and `above` follow `step` zero bytes, which stand for the pixel left of the first. */
INLINE bool unfilter(int kind, uint8_t *restrict row, const uint8_t *restrict above, long size,
                     int step) {
    switch (kind) {
    case 0:
        return true;
    case 1:
        for (long i = 0; i < size; i++)
            row[i] += row[i - step];
        return true;
    case 2:
        for (long i = 0; i < size; i++)
            row[i] += above[i];
        return true;
    case 3:
        for (long i = 0; i < size; i++)
            row[i] += (row[i - step] + above[i]) / 2;
        return true;
    case 4:
        for (long i = 0; i < size; i++)
            row[i] += paeth(row[i - step], above[i], above[i - step]);
        return true;
    default:
        return false;
    }
}

/* Inflate until `stream` has no room left, taking IDAT chunks from `*chunk` on. */
static const char *fill(z_stream *stream, const uint8_t **chunk, const uint8_t *end) {
    while (stream->avail_out) {
        int status = inflate(stream, Z_NO_FLUSH);
        if (!stream->avail_out)
            break;
        if (status != Z_OK && status != Z_BUF_ERROR)
            return "the PNG's compressed data is damaged";
        while (!stream->avail_in) {
            if (end - *chunk < CHUNK_OVERHEAD)
                return CUT_SHORT;
            size_t size = big_endian(*chunk);
            if (size > (size_t)(end - *chunk) - CHUNK_OVERHEAD)
                return CUT_SHORT;
            if (!memcmp(*chunk + 4, "IDAT", 4)) {
                stream->next_in = (Bytef *)*chunk + 8;
                stream->avail_in = size;
            }
            *chunk += CHUNK_OVERHEAD + size;
        }
    }
    return NULL;
}

static const char *read_rows(Worker *worker, z_stream *stream, const uint8_t *chunk,
                             const uint8_t *end, int width, int channels) {
    Resizer *resizer = &worker->resizer;
    /* zlib is slow on short outputs, so inflate many rows at once. */
    size_t size = (size_t)width * channels;
    size_t stride = 3 * (size_t)width + 3;
    size_t strip_rows = 65536 / size + 1;
    uint8_t *memory =
        reserve(&worker->rows, 3 * stride + strip_rows * (size + 1) + resizer->line_padding);
    if (!memory)
        return NO_MEMORY;
    memset(memory, 0, 2 * stride);
    uint8_t *rgb = memory + 2 * stride;
    uint8_t *strip = rgb + stride;
    for (int y = 0; y < resizer->y.end; y++) {
        if (y % strip_rows == 0) {
            stream->next_out = strip;
            stream->avail_out = MIN(strip_rows, (size_t)(resizer->y.end - y)) * (size + 1);
            const char *error = fill(stream, &chunk, end);
            if (error)
                return error;
        }
        const uint8_t *filtered = strip + y % strip_rows * (size + 1);
        uint8_t *row = memory + y % 2 * stride + 3;
        uint8_t *above = memory + (y + 1) % 2 * stride + 3;
        memcpy(row, filtered + 1, size);
        if (!(channels == 3 ? unfilter(*filtered, row, above, size, 3)
                            : unfilter(*filtered, row, above, size, 1))) {
            return "the PNG has an unknown row filter";
        }
        if (y < resizer->y.first)
            continue;
        if (channels == 1) {
            for (int x = 0; x < width; x++)
                memset(rgb + 3 * x, row[x], 3);
            row = rgb;
        }
        resizer_push(resizer, row + 3 * resizer->x.first);
    }
    return NULL;
}

/* Sets how many channels it has. */
static const char *read_header(const uint8_t *data, size_t size, int width, int height,
                               int *channels) {
    if (size < HEADER_SIZE || memcmp(data, "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16))
        return "it is not a PNG";
    if (big_endian(data + 16) != (uint32_t)width || big_endian(data + 20) != (uint32_t)height)
        return WRONG_SIZE;
    int depth = data[24];
    int colour = data[25];
    int interlaced = data[28];
    if (depth != 8 || (colour != 0 && colour != 2) || interlaced)
        return "it is not a plain PNG";
    *channels = colour ? 3 : 1;
    return NULL;
}

/* A bare PNG's rows are RGB and unfiltered, and follow the header in one stored block. */
bool open_bare_png(Source *source) {
    enum { ROWS_AT = HEADER_SIZE + 15, ZLIB_OVERHEAD = 11, CHECKSUMS = 8 };

    const uint8_t *data = source->data;
    size_t stride = 1 + 3 * (size_t)source->width;
    size_t size = stride * source->height;
    int channels;
    if (source->codec != CODEC_PNG || size > 0xFFFF || source->size < ROWS_AT + size + CHECKSUMS ||
        read_header(data, source->size, source->width, source->height, &channels) ||
        channels != 3) {
        return false;
    }
    const uint8_t lengths[] = {size, size >> 8, ~size, ~size >> 8};
    if (big_endian(data + HEADER_SIZE) != size + ZLIB_OVERHEAD ||
        memcmp(data + HEADER_SIZE + 4, "IDAT\x78\x01\x01", 7) ||
        memcmp(data + ROWS_AT - sizeof lengths, lengths, sizeof lengths)) {
        return false;
    }
    for (size_t at = 0; at < size; at += stride)
        if (data[ROWS_AT + at]) /* the row's filter */
            return false;
    *source = (Source){data + ROWS_AT + 1, size - 1,       CODEC_PIXELS,
                       source->width,      source->height, .row_gap = 1};
    return true;
}

const char *decode_png(Worker *worker, const uint8_t *data, size_t size, int width, int height) {
    int channels;
    const char *error = read_header(data, size, width, height, &channels);
    if (error)
        return error;
    z_stream stream = {0};
    if (inflateInit(&stream) != Z_OK)
        return NO_MEMORY;
    error = read_rows(worker, &stream, data + HEADER_SIZE, data + size, width, channels);
    inflateEnd(&stream);
    return error;
}
