/* Pictures of any bands and type, through a program's geometry. planes.py is the NumPy form.
 *
 * All work is in float32, a row at a time: down the source's rows, across the line that this
 * makes, and into the batch. Only padding and warps need the whole picture. Each sum has a fixed
 * order, so every instruction set gives the same bytes. A tap without weight reads nothing, or a
 * NaN would spread further than the filter. */
#include "kernel.h"
#include <math.h>
#include <stdio.h>

/* A pixel's bands are filtered so many at a time. The last step overruns into the next pixel, or
 * into the spare floats that follow each buffer. */
enum { LANES = 8, NO_INPUT = -1 };

typedef float Lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

/* Tap t of the i-th output that shows the picture is entry t * count + i. */
typedef struct {
    int before, count; /* outputs: the padding before the picture, and the picture's */
    int taps;
    int first, end; /* the inputs that any output needs */
    int32_t *inputs;
    float *weights;
} FloatTaps;

/* The scale and bias of each value in a stretch of whole pixels. */
typedef struct {
    int length;
    float scale[16 * MAX_BANDS], bias[16 * MAX_BANDS];
} Tile;

typedef struct {
    const Planes *planes;
    const uint8_t *pixels;
    size_t stride; /* of the source, in values */
    FloatTaps x, y;
    bool copies_columns;
    int width, height, format;
    float *line, *canvas, *spare;
    uint8_t *out;
    Tile tile;
} Move;

int item_size_of(int format) {
    static const int sizes[] = {1, 4, 2, 2, 2, 2, 4, 8};
    return (unsigned)format < sizeof sizes / sizeof *sizes ? sizes[format] : 0;
}

const char *npy_type_of(int format) {
    static const char *const types[] = {"|u1", "<f4", NULL, NULL, "<u2", "<i2"};
    return (unsigned)format < sizeof types / sizeof *types ? types[format] : NULL;
}

size_t planes_size(const Planes *planes, int width, int height) {
    return (size_t)width * height * planes->bands * item_size_of(planes->source);
}

/* `pack` writes the header, so there is just one that a sample can have. */
const char *open_npy(const Planes *planes, Source *source) {
    enum { MAGIC = 8, START = MAGIC + 2 };

    char header[128];
    size_t length = snprintf(
        header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': (%d, %d, %d), }",
        npy_type_of(planes->source), source->height, source->width, planes->bands);
    const uint8_t *data = source->data;
    size_t size = planes_size(planes, source->width, source->height);
    if (source->size < START + length + size || memcmp(data, "\x93NUMPY\1\0", MAGIC) ||
        memcmp(data + START, header, length) ||
        source->size - size != (size_t)START + (data[MAGIC] | data[MAGIC + 1] << 8)) {
        return WRONG_ARRAY;
    }
    *source =
        (Source){data + source->size - size, size, CODEC_PIXELS, source->width, source->height};
    return NULL;
}

static bool plan_float_taps(FloatTaps *taps, Scratch *memory, const Axis *axis, int filter,
                            bool flip) {
    Filtering how = filtering_of(axis, filter);
    int first = MAX(axis->shift, 0);
    int count = MIN(axis->shift + axis->size, axis->scaled) - first;
    size_t most = how.filter == NEAREST ? 1 : most_weights(&how);
    double *responses = reserve(memory, most * (sizeof(double) + count * 2 * sizeof(float)));
    if (!responses)
        return false;
    int before = first - axis->shift;
    *taps = (FloatTaps){flip ? axis->size - count - before : before, count, 1, axis->length, 0};
    taps->inputs = (int32_t *)(responses + most);
    taps->weights = (float *)(taps->inputs + most * count);

    double walked = how.filter == NEAREST ? walk_to(&how, first) : 0;
    for (int i = 0; i < count; i++, walked += how.scale) {
        int low = MIN((int)walked, axis->length - 1);
        int high = low + 1;
        double total = responses[0] = 1;
        if (how.filter != NEAREST) {
            double centre = (first + i + 0.5) * how.scale;
            double step = 1 / how.spread;
            low = first_input(&how, first + i);
            high = end_input(&how, first + i);
            total = 0;
            for (int at = low; at < high; at++)
                total += responses[at - low] = response(how.filter, (at - centre + 0.5) * step);
        }
        if (total == 0) { /* a box's edge can fall between two pixels */
            low = MIN(low, axis->length - 1);
            high = low + 1;
            total = responses[0] = 1;
        }
        size_t column = flip ? count - 1 - i : i;
        size_t tap = 0;
        for (int at = low; at < high; at++) {
            float weight = responses[at - low] / total;
            if (weight != 0) {
                taps->inputs[tap * count + column] = at;
                taps->weights[tap++ * count + column] = weight;
            }
        }
        taps->taps = MAX(taps->taps, (int)tap);
        taps->first = MIN(taps->first, low);
        taps->end = MAX(taps->end, high);
        for (; tap < most; tap++) {
            taps->inputs[tap * count + column] = NO_INPUT;
            taps->weights[tap * count + column] = 0;
        }
    }
    return true;
}

/* A sample may lie at any address. */
#define LOADED(type)                                          \
    ({                                                        \
        type value;                                           \
        memcpy(&value, row + i * sizeof value, sizeof value); \
        (float)value;                                         \
    })

INLINE float value_at(int format, const uint8_t *row, size_t i) {
    return format == FORMAT_UINT8    ? row[i]
           : format == FORMAT_UINT16 ? LOADED(uint16_t)
           : format == FORMAT_INT16  ? LOADED(int16_t)
                                     : LOADED(float);
}

INLINE void filter_down_as(int format, const Move *move, size_t y, float *restrict line) {
    const FloatTaps *taps = &move->y;
    size_t size = (size_t)(move->x.end - move->x.first) * move->planes->bands;
    size_t stride = move->stride * item_size_of(format);
    for (size_t tap = 0, at = y; tap < (size_t)taps->taps; tap++, at += taps->count) {
        if (taps->inputs[at] == NO_INPUT)
            break;
        const uint8_t *restrict row = move->pixels + taps->inputs[at] * stride;
        float weight = taps->weights[at];
        if (tap)
            for (size_t i = 0; i < size; i++)
                line[i] += weight * value_at(format, row, i);
        else
            for (size_t i = 0; i < size; i++)
                line[i] = weight * value_at(format, row, i);
    }
}

INLINE void filter_down(const Move *move, int y, float *line) {
    switch (move->planes->source) { /* a constant lets the compiler vectorise */
    case FORMAT_UINT8:
        return filter_down_as(FORMAT_UINT8, move, y, line);
    case FORMAT_UINT16:
        return filter_down_as(FORMAT_UINT16, move, y, line);
    case FORMAT_INT16:
        return filter_down_as(FORMAT_INT16, move, y, line);
    default:
        return filter_down_as(FORMAT_FLOAT32, move, y, line);
    }
}

/* By now the inputs count floats in `line`, and a missing one is the zeros that follow it. */
INLINE void filter_across_by(int taps, const FloatTaps *x, int bands, const float *restrict line,
                             float *restrict out) {
    const int32_t *restrict inputs = x->inputs;
    const float *restrict weights = x->weights;
    size_t count = x->count;
    if (bands == 1) {
        for (size_t i = 0; i < count; i++) {
            float sum = weights[i] * line[inputs[i]];
            for (int tap = 1; tap < taps; tap++)
                sum += weights[tap * count + i] * line[inputs[tap * count + i]];
            out[i] = sum;
        }
        return;
    }
    for (size_t i = 0; i < count; i++, out += bands) {
        for (int band = 0; band < bands; band += LANES) {
            const float *from = line + band;
            Lanes sum = weights[i] * *(const Lanes *)(from + inputs[i]);
            for (int tap = 1; tap < taps; tap++)
                sum += weights[tap * count + i] * *(const Lanes *)(from + inputs[tap * count + i]);
            *(Lanes *)(out + band) = sum;
        }
    }
}

INLINE void filter_across(const FloatTaps *x, int bands, const float *line, float *out) {
    switch (x->taps) {
    case 1:
        return filter_across_by(1, x, bands, line, out);
    case 2:
        return filter_across_by(2, x, bands, line, out);
    case 3:
        return filter_across_by(3, x, bands, line, out);
    case 4:
        return filter_across_by(4, x, bands, line, out);
    default:
        return filter_across_by(x->taps, x, bands, line, out);
    }
}

INLINE void fill_pixels(float *restrict row, int first, int end, const float *fill, int bands) {
    for (size_t x = first; x < (size_t)end; x++)
        for (int band = 0; band < bands; band++)
            row[x * bands + band] = fill[band];
}

/* Row `y` of the view. */
INLINE void make_row(const Move *move, int y, float *row) {
    const FloatTaps *x = &move->x;
    const float *fill = move->planes->fill;
    int bands = move->planes->bands;
    if (y < move->y.before || y >= move->y.before + move->y.count)
        return fill_pixels(row, 0, move->width, fill, bands);
    float *picture = row + (size_t)x->before * bands;
    filter_down(move, y - move->y.before, move->copies_columns ? picture : move->line);
    if (!move->copies_columns)
        filter_across(x, bands, move->line, picture);
    fill_pixels(row, 0, x->before, fill, bands);
    fill_pixels(row, x->before + x->count, move->width, fill, bands);
}

INLINE int rounded(float value, float low, float high) {
    value = value == value ? value : 0;
    return (int)rintf(MIN(MAX(value, low), high));
}

INLINE void store_as(int format, const Tile *tile, const float *restrict row, size_t size,
                     void *restrict out) {
    for (size_t first = 0; first < size; first += tile->length) {
        size_t length = MIN(size - first, (size_t)tile->length);
        for (size_t i = 0; i < length; i++) {
            size_t at = first + i;
            float value = row[at] * tile->scale[i] + tile->bias[i];
            /* Which of two NaNs a sum keeps is up to the compiler, so all become the same. */
            if (format == FORMAT_FLOAT32)
                ((float *)out)[at] = value == value ? value : NAN;
            else if (format == FORMAT_FLOAT16)
                ((uint16_t *)out)[at] = value == value ? stored_bits(value, format) : 0x7E00;
            else if (format == FORMAT_BFLOAT16)
                ((uint16_t *)out)[at] = value == value ? stored_bits(value, format) : 0x7FC0;
            else if (format == FORMAT_UINT8)
                ((uint8_t *)out)[at] = rounded(value, 0, UINT8_MAX);
            else if (format == FORMAT_UINT16)
                ((uint16_t *)out)[at] = rounded(value, 0, UINT16_MAX);
            else if (format == FORMAT_INT16)
                ((int16_t *)out)[at] = rounded(value, INT16_MIN, INT16_MAX);
            else if (format == FORMAT_INT32)
                ((int32_t *)out)[at] = rounded(value, -2e9f, 2e9f);
            else
                ((int64_t *)out)[at] = rounded(value, -2e9f, 2e9f);
        }
    }
}

#define STORE_CASE(format) \
    case format:           \
        return store_as(format, &move->tile, row, size, move->out + y * size * item_size_of(format))

INLINE void store_row(const Move *move, size_t y, const float *row) {
    size_t size = (size_t)move->width * move->planes->bands;
    switch (move->format) {
        STORE_CASE(FORMAT_UINT8);
        STORE_CASE(FORMAT_FLOAT32);
        STORE_CASE(FORMAT_FLOAT16);
        STORE_CASE(FORMAT_BFLOAT16);
        STORE_CASE(FORMAT_UINT16);
        STORE_CASE(FORMAT_INT16);
        STORE_CASE(FORMAT_INT32);
        STORE_CASE(FORMAT_INT64);
    }
}

/* The caller's, or else the operation's own three levels in turn. */
static void choose_fill(const Planes *planes, const uint8_t *own, float *fill) {
    for (int band = 0; band < planes->bands; band++)
        fill[band] = planes->has_fill ? planes->fill[band] : own[band % 3];
}

static void pad_planes(const Move *move, const Pad *pad) {
    const Box *box = &pad->picture;
    size_t bands = move->planes->bands;
    size_t width = move->width;
    float fill[MAX_BANDS];
    choose_fill(move->planes, pad->fill, fill);
    for (int y = 0; y < move->height; y++) {
        int row = box->top + source_of(y - box->top, box->bottom - box->top, pad->edge);
        for (int x = 0; x < move->width; x++) {
            if (box_holds(box, x, y)) {
                x = box->right - 1;
                continue;
            }
            int column = box->left + source_of(x - box->left, box->right - box->left, pad->edge);
            const float *inside = move->canvas + (row * width + column) * bands;
            memcpy(move->canvas + (y * width + x) * bands,
                   pad->edge == EDGE_CONSTANT ? fill : inside, bands * sizeof(float));
        }
    }
}

/* Linear, or the cubic with a slope of -1 that Pillow warps with. */
INLINE void warp_taps(int taps, int64_t position, int size, size_t *inputs, float *weights) {
    position -= 0x8000;
    float t = (float)(int)(position & 0xFFFF) / 65536;
    if (taps == 2) {
        weights[0] = 1 - t;
        weights[1] = t;
    } else {
        weights[0] = ((2 - t) * t - 1) * t;
        weights[1] = (t - 2) * t * t + 1;
        weights[2] = ((1 - t) * t + 1) * t;
        weights[3] = (t - 1) * t * t;
    }
    for (int tap = 0; tap < taps; tap++)
        inputs[tap] = clamp((int)(position >> 16) - (taps == 4) + tap, 0, size - 1);
}

INLINE void warp_row_by(int taps, const Move *move, const Warp *warp, const float *fill, int y,
                        float *restrict out) {
    const float *restrict canvas = move->canvas;
    size_t bands = move->planes->bands;
    size_t width = move->width;
    uint64_t right = (uint64_t)move->width << 16;
    uint64_t bottom = (uint64_t)move->height << 16;
    int64_t from_x = warp_x(warp, 0, y);
    int64_t from_y = warp_y(warp, 0, y);
    for (size_t x = 0; x < width; x++, from_x += warp->xx, from_y += warp->yx, out += bands) {
        bool inside = (uint64_t)from_x < right && (uint64_t)from_y < bottom;
        if (taps == 1 || !inside) {
            const float *from =
                inside ? canvas + ((from_y >> 16) * width + (from_x >> 16)) * bands : fill;
            for (size_t band = 0; band < bands; band += LANES)
                *(Lanes *)(out + band) = *(const Lanes *)(from + band);
            continue;
        }
        size_t columns[4], rows[4];
        float across[4], down[4];
        warp_taps(taps, from_x, move->width, columns, across);
        warp_taps(taps, from_y, move->height, rows, down);
        for (size_t band = 0; band < bands; band += LANES) {
            Lanes sum = {0};
            for (int j = 0; j < taps; j++) {
                for (int i = 0; i < taps; i++) {
                    const float *from = canvas + (rows[j] * width + columns[i]) * bands + band;
                    float weight = down[j] * across[i];
                    if (weight != 0)
                        sum += weight * *(const Lanes *)from;
                }
            }
            *(Lanes *)(out + band) = sum;
        }
    }
}

INLINE void warp_row(const Move *move, const Warp *warp, const float *fill, int y, float *out) {
    if (warp->taps == 1)
        warp_row_by(1, move, warp, fill, y, out);
    else if (warp->taps == 2)
        warp_row_by(2, move, warp, fill, y, out);
    else
        warp_row_by(4, move, warp, fill, y, out);
}

static const Operation *next_geometry(const Operation *operation, const Operation *end) {
    while (operation < end && operation->code != OP_PAD && operation->code != OP_WARP)
        operation++;
    return operation;
}

/* The view and each warp are a pass over the rows. The last pass stores them as they are made. */
INLINE void move_inline(Move *move, const Operation *next, const Operation *end) {
    size_t size = (size_t)move->width * move->planes->bands;
    float fill[MAX_BANDS] = {0};
    for (const Warp *warp = NULL;; warp = &next++->warp) {
        next = next_geometry(next, end);
        if (warp)
            choose_fill(move->planes, warp->fill, fill);
        for (int y = 0; y < move->height; y++) {
            float *row = move->spare + (next < end ? y * size : 0);
            if (warp)
                warp_row(move, warp, fill, y, row);
            else
                make_row(move, y, row);
            if (next == end)
                store_row(move, y, row);
        }
        if (next == end)
            return;
        float *made = move->spare;
        move->spare = move->canvas;
        move->canvas = made;
        for (; next < end && next->code == OP_PAD; next = next_geometry(next + 1, end))
            pad_planes(move, &next->pad);
        if (next == end)
            break;
    }
    for (int y = 0; y < move->height; y++)
        store_row(move, y, move->canvas + y * size);
}

#ifdef __x86_64__
SIMD static void move_avx2(Move *move, const Operation *first, const Operation *end) {
    move_inline(move, first, end);
}
#endif

/* A mask without warps needs no arithmetic: each number is picked, and widened. */
static bool only_picks(const Output *output, const Program *program, int *edge) {
    const Planes *planes = &output->planes;
    *edge = EDGE_CONSTANT;
    for (size_t i = 0; i < output->length; i++) {
        if (program->operations[i].code == OP_WARP)
            return false;
        if (program->operations[i].code == OP_PAD)
            *edge = program->operations[i].pad.edge;
    }
    return program->filter == NEAREST && planes->bands == 1 && planes->has_fill &&
           planes->scale[0] == 1 && planes->bias[0] == 0 &&
           (planes->source == FORMAT_UINT8 || planes->source == FORMAT_UINT16) &&
           (output->format == FORMAT_INT32 || output->format == FORMAT_INT64);
}

INLINE void put_number(int format, void *out, size_t at, int number) {
    if (format == FORMAT_INT32)
        ((int32_t *)out)[at] = number;
    else
        ((int64_t *)out)[at] = number;
}

INLINE int number_at(int source, const uint8_t *row, size_t i) {
    uint16_t wide;
    return source == FORMAT_UINT8 ? row[i] : *(uint16_t *)memcpy(&wide, row + 2 * i, sizeof wide);
}

INLINE void pick_as(int source, int format, const Move *move, int edge) {
    const FloatTaps x = move->x;
    int fill = rounded(move->planes->fill[0], -2e9f, 2e9f);
    for (int y = 0; y < move->height; y++) {
        void *restrict out = move->out + (size_t)y * move->width * item_size_of(format);
        int from = y - move->y.before;
        if (edge == EDGE_CONSTANT && (from < 0 || from >= move->y.count)) {
            for (int at = 0; at < move->width; at++)
                put_number(format, out, at, fill);
            continue;
        }
        from = move->y.inputs[source_of(from, move->y.count, edge)];
        const uint8_t *restrict row = move->pixels + from * move->stride * item_size_of(source);
        for (int at = 0; at < x.count; at++)
            put_number(format, out, x.before + at, number_at(source, row, x.inputs[at]));
        for (int margin = 0; margin < move->width - x.count; margin++) {
            int at = margin < x.before ? margin : margin + x.count;
            int number = fill;
            if (edge != EDGE_CONSTANT)
                number = number_at(source, row, x.inputs[source_of(at - x.before, x.count, edge)]);
            put_number(format, out, at, number);
        }
    }
}

static void pick(const Move *move, int edge) {
    bool narrow = move->planes->source == FORMAT_UINT8;
    if (move->format == FORMAT_INT32)
        narrow ? pick_as(FORMAT_UINT8, FORMAT_INT32, move, edge)
               : pick_as(FORMAT_UINT16, FORMAT_INT32, move, edge);
    else
        narrow ? pick_as(FORMAT_UINT8, FORMAT_INT64, move, edge)
               : pick_as(FORMAT_UINT16, FORMAT_INT64, move, edge);
}

static void lay_tile(Tile *tile, const Planes *planes) {
    int bands = planes->bands;
    tile->length = bands * (bands <= 4 ? 64 : 16);
    for (int at = 0; at < tile->length; at += bands) {
        memcpy(tile->scale + at, planes->scale, bands * sizeof(float));
        memcpy(tile->bias + at, planes->bias, bands * sizeof(float));
    }
}

const char *move_planes(Worker *worker, const Output *output, size_t index, const Source *source) {
    const Program *program = program_at(output, index);
    const Operation *end = program->operations + output->length;
    const View *view = &program->view;
    const Planes *planes = &output->planes;
    size_t bands = planes->bands;
    Move move = {.planes = planes,
                 .stride = source->width * bands,
                 .copies_columns = view->x.length == view->x.scaled && !view->flip,
                 .width = view->x.size,
                 .height = view->y.size,
                 .format = output->format,
                 .out = output->out + output->places[index] * item_size_of(output->format)};
    FloatTaps *x = &move.x;
    if (!plan_float_taps(x, &worker->resizer.x.memory, &view->x, program->filter, view->flip) ||
        !plan_float_taps(&move.y, &worker->resizer.y.memory, &view->y, program->filter, false)) {
        return NO_MEMORY;
    }
    size_t corner = view->y.start * move.stride + (view->x.start + x->first) * bands;
    move.pixels = source->data + corner * item_size_of(planes->source);

    size_t line = (x->end - x->first) * bands;
    bool streams = next_geometry(program->operations, end) == end;
    size_t canvas = move.width * bands * (streams ? 1 : move.height) + LANES;
    if (!(move.line = reserve(&worker->rows, (line + MAX_BANDS) * sizeof(float))) ||
        !(move.canvas = reserve(&worker->canvas, 2 * canvas * sizeof(float)))) {
        return NO_MEMORY;
    }
    move.spare = move.canvas + canvas;
    memset(move.line + line, 0, MAX_BANDS * sizeof(float));
    for (int32_t *input = x->inputs; input < x->inputs + (size_t)x->taps * x->count; input++)
        *input = *input == NO_INPUT ? line : (*input - x->first) * bands;
    int edge;
    if (only_picks(output, program, &edge)) {
        pick(&move, edge);
        return NULL;
    }
    lay_tile(&move.tile, planes);
#ifdef __x86_64__
    if (use_simd) {
        move_avx2(&move, program->operations, end);
        return NULL;
    }
#endif
    move_inline(&move, program->operations, end);
    return NULL;
}
