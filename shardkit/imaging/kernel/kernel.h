/* The kernel turns encoded samples into a batch's pixels, one row at a time:
 *
 *   module.c   the Python interface
 *   queue.c    hands samples to threads that never take the GIL
 *   sample.c   checks one sample and picks its decoder (crc32.c, jpeg.c with scan.h, png.c)
 *   program.c  makes its views, with operations.h and the loops of augment.c, neon.c and warp.c
 *   planes.c   does that for native pixels, of any bands and type
 *   copy.c     cuts, pads and mirrors pixels that need no resizing
 *   resize.c   filters rows as they arrive, with weights.h and the loops of columns.c and rows.c
 *
 * vectors.h lets one loop serve AVX2 and NEON. gpu.h has the host's share of decoding on a GPU.
 * rewrite.c gives a JPEG restart markers.
 *
 * A function that can fail returns a message, and NULL on success. */
#ifndef SHARDKIT_KERNEL_H
#define SHARDKIT_KERNEL_H

#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "operations.h"
#include "vectors.h"
#include "weights.h"

#define NO_MEMORY "out of memory"
#define WRONG_SIZE "the image's size differs from the index's"
#define WRONG_ARRAY "its pixels are not of the dataset's type and bands, and the index's size"

enum { MAX_SIDE = 65535, MAX_BANDS = 64, MAX_VIEWS = 256, MESSAGE_SIZE = 256 };

enum { CODEC_PIXELS, CODEC_JPEG, CODEC_PNG, CODEC_NPY = 4 };

/* The formats that only planes.c knows. */
enum { FORMAT_UINT16 = FORMAT_COUNT, FORMAT_INT16, FORMAT_INT32, FORMAT_INT64 };

enum { PORTABLE, VECTORS /* AVX2 or NEON */, AVX512 };

extern int use_simd;

/* A vector loop, or its AVX-512 form. */
#ifdef WIDE
#define WIDEST(loop) (use_simd == AVX512 ? loop##_wide : loop##_simd)
#else
#define WIDEST(loop) loop##_simd
#endif

static inline int best_simd(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
        __builtin_cpu_supports("pclmul")) {
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
                       __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("vpclmulqdq")
                   ? AVX512
                   : VECTORS;
    }
#elif defined(NEON)
    return VECTORS;
#endif
    return PORTABLE;
}

/* Memory that a thread reuses from sample to sample. Growing it discards its contents. */
typedef struct {
    void *data;
    size_t size;
} Scratch;

static inline void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size) {
        free(scratch->data);
        if (posix_memalign(&scratch->data, 64, size))
            scratch->data = NULL; /* on a cache line */
        else
            memset(scratch->data, 0, size);
        scratch->size = scratch->data ? size : 0;
    }
    return scratch->data;
}

/* This mirrors the NumPy type in tasks.py. */
typedef struct {
    uint64_t start;
    uint32_t size, checksum, image_offset, image_size;
    int32_t width, height, codec;
} Task;

/* How pixels are filtered and stored: as bytes, through a 16-bit table, or as scaled floats. */
typedef struct {
    int filter, item_size;
    bool grey; /* one value for each pixel, stored as the first channel would be */

    union {
        uint16_t table[3][256];

        struct {
            float scale[3], bias[3];
        };
    };
} Style;

/* Output i is the weighted sum of `counts[i]` inputs from `starts[i]` on. */
typedef struct {
    int first, end; /* the inputs that any output needs; `starts` count from `first` */
    int stride;     /* weights per output: even, and padded with zeros */
    int pairs;      /* the largest count, in pairs */
    int32_t *starts, *counts;
    int16_t *weights;
    Scratch memory;
} Taps;

typedef struct {
    Taps x, y;
    const Style *style;
    int width, height;             /* of the output */
    int rows_in, rows_out;         /* so far */
    bool copies_columns;           /* the horizontal filter changes nothing */
    int column_loop;               /* the one that `lanes` are laid out for */
    size_t line_padding;           /* readable bytes that must follow a pushed row */
    size_t ring_stride, ring_rows; /* the second is a power of two */
    uint8_t *out;
    Scratch ring, lanes, sources, line;
} Resizer;

typedef struct Jpeg Jpeg;

/* One thread's state. Zeroed is ready for use. */
typedef struct {
    Resizer resizer;
    Jpeg *jpeg;
    bool strict; /* takes only plain JPEGs that are flawless to their last marker */
    Scratch rows, decoded, canvas;
} Worker;

/* An image file, or the RGB pixels of the part of a picture that starts at (`left`, `top`). */
typedef struct {
    const uint8_t *data;
    size_t size;
    int codec, width, height, left, top;
    int row_gap; /* bytes between one row's pixels and the next's */
} Source;

/* Mirrors augment/programs.py. */
typedef struct {
    View view;
    int32_t filter;
    Operation operations[];
} Program;

/* Native pixels: what they are, and how each band is stored. No bands stand for 8-bit RGB. */
typedef struct {
    int bands, source; /* the second is a format */
    bool has_fill;     /* in place of the operations' own */
    float scale[MAX_BANDS], bias[MAX_BANDS], fill[MAX_BANDS];
} Planes;

/* One view of each of a job's samples. */
typedef struct {
    const uint8_t *programs;
    size_t length;         /* operations in each program */
    const int64_t *places; /* in items from `out` */
    uint8_t *out;
    Style style;
    int format;
    Planes planes;
} Output;

/* A picture being augmented, room for its next state, and room for a padded row. */
typedef struct {
    uint8_t *pixels, *spare, *line;
    int width, height;
} Canvas;

typedef struct Job {
    const uint8_t *bytes;
    const Task *tasks;
    const Output *outputs;
    size_t output_count;
    size_t count, taken, finished;
    size_t failed; /* the first task that failed, if there is a message */
    char message[MESSAGE_SIZE];
    struct Job *next;
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t work, done;
    Job *jobs;
    bool closed;
    double busy_seconds;
} Queue;

void queue_init(Queue *queue);
void queue_put(Queue *queue, Job *job);
void queue_work(Queue *queue, bool until_closed);
bool queue_wait(Queue *queue, Job *job, double seconds);
void queue_cancel(Queue *queue, Job *job);
void queue_close(Queue *queue);

bool view_fits(const View *view, int width, int height);
Source image_of(const Job *job, size_t index);
const char *decode_sample(Worker *worker, const Job *job, size_t index);
const char *render_view(Worker *worker, const Source *source, const View *view, const Style *style,
                        uint8_t *out);
void worker_free(Worker *worker);

const Program *program_at(const Output *output, size_t index);
bool program_fits(const Program *program, size_t length);
const char *run_programs(Worker *worker, const Output *outputs, size_t count, size_t index,
                         Source source);
bool operation_fits(const Operation *operation, int width, int height);
void operate(const Operation *operation, Canvas *canvas);
bool operate_neon(const Operation *operation, const Canvas *canvas); /* false if it cannot */
void count_levels(const uint8_t *pixels, size_t size, unsigned counts[3][256]);
void spread_levels(int code, const unsigned counts[256], uint8_t table[256]);
void warp_picture(const Warp *warp, const Canvas *canvas); /* into the spare picture */
void erase_values(const Erase *erase, int format, int channels, uint8_t *out, int width);
void greys_simd(const uint8_t *pixels, uint8_t *out, size_t count);
void store_grey(const Style *style, const uint8_t *pixels, uint8_t *out, size_t count);

int item_size_of(int format);        /* 0 for no format */
const char *npy_type_of(int format); /* NULL unless native pixels can have it */
size_t planes_size(const Planes *planes, int width, int height);
const char *open_npy(const Planes *planes, Source *source); /* which becomes its pixels */
const char *move_planes(Worker *worker, const Output *output, size_t index, const Source *source);

uint32_t checksum(const uint8_t *data, size_t size);
bool open_bare_png(Source *source); /* which becomes its pixels, if it is one */
const char *decode_png(Worker *worker, const uint8_t *data, size_t size, int width, int height);
const char *decode_jpeg(Worker *worker, const uint8_t *data, size_t size, int width, int height);
void jpeg_free(Jpeg *jpeg);

typedef struct Rewriter Rewriter;
Rewriter *rewriter_new(void);
const char *rewrite_jpeg(Rewriter *self, Source *source, int interval);

/* For a view of pixels that is not scaled. */
const char *copy_view(Worker *worker, const Source *source, const View *view, const Style *style,
                      uint8_t *out);

/* Start, then push source rows y.first to y.end, each as RGB from column x.first to x.end. */
const char *resizer_start(Resizer *resizer, const View *view, const Style *style, uint8_t *out);
void resizer_rewind(Resizer *resizer);
void resizer_push(Resizer *resizer, const uint8_t *row);
void resizer_free(Resizer *resizer);

#ifdef SIMD
/* Weighted sums to levels. */
SIMD INLINE Bytes to_bytes(const Ints sums[4]) {
    return to_levels(shifted_to_shorts(sums[0], sums[1], WEIGHT_BITS),
                     shifted_to_shorts(sums[2], sums[3], WEIGHT_BITS));
}

/* Picks the two pixels from byte `at` on, as a pair of shorts for each channel. */
SIMD INLINE Bytes pick_two_pixels(uint16_t at) {
    const Shorts first =
        (Shorts)EACH_PART(0, NOTHING, 1, NOTHING, 2, NOTHING, 3, NOTHING, 0, 0, 0, 0, 0, 0, 0, 0);
    return (Bytes)pair_shorts(first + at, first + at + 3, false);
}

/* What two weights make of pairs of levels, given the second weight. As weights add up to one, that
 * is the first level and a share of the difference, which fits in 16 bits. */
SIMD INLINE Shorts between(Bytes pairs, Shorts second_weights) {
    return add_firsts(scaled(mix_bytes(pairs, -2, 2), second_weights), pairs);
}
#endif

INLINE int channels_of(const Style *style) {
    return style->grey ? 1 : 3;
}

INLINE size_t row_stride(const Source *pixels) {
    return 3 * (size_t)pixels->width + pixels->row_gap;
}

INLINE void put_pixel(uint8_t *bytes, uint32_t pixel) {
    for (int channel = 0; channel < 3; channel++)
        bytes[channel] = channel_of(pixel, channel);
}

const char *prepare_columns(Resizer *resizer);
void filter_columns(const Resizer *resizer, const uint8_t *row, uint8_t *out);
void filter_rows(const uint8_t **rows, const int16_t *weights, int count, uint8_t *out,
                 size_t size);
void store_levels(const Style *style, const uint8_t *row, uint8_t *out, size_t size);
void finish_stores(void);

#endif
