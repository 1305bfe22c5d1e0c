/* One sample's way from encoded bytes to its place in the batch. */
#include "kernel.h"

static bool axis_fits(const Axis *axis, int side) {
    return axis->start >= 0 && axis->length > 0 && axis->length <= side - axis->start &&
           axis->size > 0 && axis->size <= MAX_SIDE && axis->scaled > 0 &&
           axis->scaled <= 1 << 30 && axis->shift > -axis->size && axis->shift < axis->scaled;
}

bool view_fits(const View *view, int width, int height) {
    return width > 0 && width <= MAX_SIDE && height > 0 && height <= MAX_SIDE &&
           axis_fits(&view->x, width) && axis_fits(&view->y, height);
}

Source image_of(const Job *job, size_t index) {
    const Task *task = &job->tasks[index];
    return (Source){job->bytes + task->start + task->image_offset, task->image_size, task->codec,
                    task->width, task->height};
}

/* The job's sizes were checked against its buffers when it was made. */
const char *decode_sample(Worker *worker, const Job *job, size_t index) {
    const Task *task = &job->tasks[index];
    const uint8_t *sample = job->bytes + task->start;
    if (checksum(sample, task->size) != task->checksum)
        return "its checksum does not match";
    Source source = image_of(job, index);
    const Planes *planes = &job->outputs->planes;
    if (!planes->bands != (task->codec != CODEC_NPY))
        return WRONG_ARRAY;
    open_bare_png(&source);
    const char *error = planes->bands ? open_npy(planes, &source) : NULL;
    return error ? error : run_programs(worker, job->outputs, job->output_count, index, source);
}

/* Feed a started resizer from an RGB picture. It reads past a row's end, so the last are copied. */
static const char *resize_pixels(Worker *worker, const Source *source) {
    const uint8_t *pixels = source->data;
    Resizer *resizer = &worker->resizer;
    size_t size = 3 * (size_t)(resizer->x.end - resizer->x.first);
    size_t padded = size + resizer->line_padding;
    uint8_t *copy = reserve(&worker->rows, padded);
    if (!copy)
        return NO_MEMORY;
    for (size_t y = resizer->y.first; y < (size_t)resizer->y.end; y++) {
        size_t at = y * row_stride(source) + 3 * resizer->x.first;
        bool has_room = at + padded <= source->size;
        resizer_push(resizer, has_room ? pixels + at : memcpy(copy, pixels + at, size));
    }
    finish_stores();
    return NULL;
}

const char *render_view(Worker *worker, const Source *source, const View *view, const Style *style,
                        uint8_t *out) {
    View moved = *view;
    moved.x.start -= source->left;
    moved.y.start -= source->top;
    bool is_scaled = view->x.length != view->x.scaled || view->y.length != view->y.scaled;
    if (source->codec == CODEC_PIXELS && !is_scaled)
        return copy_view(worker, source, &moved, style, out);
    const char *error = resizer_start(&worker->resizer, &moved, style, out);
    if (error)
        return error;
    if (source->codec == CODEC_PIXELS)
        return resize_pixels(worker, source);
    error = (source->codec == CODEC_JPEG ? decode_jpeg : decode_png)(
        worker, source->data, source->size, source->width, source->height);
    finish_stores();
    return error;
}

void worker_free(Worker *worker) {
    resizer_free(&worker->resizer);
    jpeg_free(worker->jpeg);
    free(worker->rows.data);
    free(worker->decoded.data);
    free(worker->canvas.data);
}
