/* A program makes one view of a sample: a crop, operations on its levels, then stored values. */
#include "kernel.h"

enum { OVERREACH = 64 }; /* the warp reads a little past a pixel */

const Program *program_at(const Output *output, size_t index) {
    return (const Program *)(output->programs +
                             index * (sizeof(Program) + output->length * sizeof(Operation)));
}

bool program_fits(const Program *program, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (!operation_fits(program->operations + i, program->view.x.size, program->view.y.size))
            return false;
    return program->filter >= 0 && program->filter < FILTERS;
}

static const char *prepare_canvas(Worker *worker, Canvas *canvas) {
    size_t row = 3 * (size_t)canvas->width;
    size_t size = (row * canvas->height + OVERREACH + 63) & ~(size_t)63;
    if (!reserve(&worker->canvas, 2 * size + row + 6 * MAX_RADIUS))
        return NO_MEMORY;
    canvas->pixels = worker->canvas.data;
    canvas->spare = canvas->pixels + size;
    canvas->line = canvas->spare + size;
    return NULL;
}

static const char *run_program(Worker *worker, const Output *output, size_t index,
                               const Source *source) {
    const Program *program = program_at(output, index);
    const Operation *operation = program->operations;
    const Operation *end = operation + output->length;
    uint8_t *out = output->out + output->places[index] * output->style.item_size;
    Canvas canvas = {.width = program->view.x.size, .height = program->view.y.size};
    size_t size = 3 * (size_t)canvas.width * canvas.height;

    /* With nothing to do to the levels, the resizer stores them itself. */
    bool direct = operation == end || !changes_levels(operation);
    Style style = output->style;
    style.filter = program->filter;
    if (!direct) {
        style.item_size = 1;
        style.grey = false;
    }
    const char *error = direct ? NULL : prepare_canvas(worker, &canvas);
    if (error || (error = render_view(worker, source, &program->view, &style,
                                      direct ? out : canvas.pixels))) {
        return error;
    }
    if (!direct) {
        for (; operation < end && changes_levels(operation); operation++)
            operate(operation, &canvas);
        if (output->style.grey)
            store_grey(&output->style, canvas.pixels, out, size / 3);
        else if (output->style.item_size == 1)
            memcpy(out, canvas.pixels, size);
        else
            store_levels(&output->style, canvas.pixels, out, size);
        finish_stores();
    }
    for (; operation < end && operation->code == OP_ERASE; operation++)
        erase_values(&operation->erase, output->format, channels_of(&output->style), out,
                     canvas.width);
    return NULL;
}

/* Widens `axis` to hold what `other` cuts out. */
static void cover(Axis *axis, const Axis *other) {
    int end = MAX(axis->start + axis->length, other->start + other->length);
    axis->start = MIN(axis->start, other->start);
    axis->length = axis->scaled = axis->size = end - axis->start;
    axis->shift = 0;
}

/* Decodes the part of the picture that any view shows, and makes that the source. */
static const char *decode_once(Worker *worker, const Output *outputs, size_t count, size_t index,
                               Source *source) {
    View all = program_at(outputs, index)->view;
    all.flip = false;
    for (size_t i = 0; i < count; i++) {
        cover(&all.x, &program_at(outputs + i, index)->view.x);
        cover(&all.y, &program_at(outputs + i, index)->view.y);
    }
    /* Not `reserve`, which would touch memory before the image has confirmed its size. */
    size_t size = 3 * (size_t)all.x.size * all.y.size;
    if (size > worker->decoded.size) {
        free(worker->decoded.data);
        worker->decoded.data = malloc(size);
        worker->decoded.size = worker->decoded.data ? size : 0;
        if (!worker->decoded.data)
            return NO_MEMORY;
    }
    static const Style levels = {.filter = NEAREST, .item_size = 1};
    const char *error = render_view(worker, source, &all, &levels, worker->decoded.data);
    *source = (Source){worker->decoded.data, size,        CODEC_PIXELS, all.x.size,
                       all.y.size,           all.x.start, all.y.start};
    return error;
}

const char *run_programs(Worker *worker, const Output *outputs, size_t count, size_t index,
                         Source source) {
    const char *error = count > 1 && source.codec != CODEC_PIXELS
                            ? decode_once(worker, outputs, count, index, &source)
                            : NULL;
    for (size_t i = 0; i < count && !error; i++)
        error = (outputs->planes.bands ? move_planes : run_program)(worker, outputs + i, index,
                                                                    &source);
    return error;
}
