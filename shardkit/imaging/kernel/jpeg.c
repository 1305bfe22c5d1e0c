/* Decodes the part of a JPEG that the resizer needs, to the same pixels as a whole decode. */
#include "scan.h"
#include <setjmp.h>

#include <jerror.h>

#ifndef LIBJPEG_TURBO_VERSION
#error \
    "the first jpeglib.h on the include path is not libjpeg-turbo's. In conda, replace the package jpeg with libjpeg-turbo"
#endif

/* The head of libjpeg's private struct of this name, the same from 6b to libjpeg-turbo 3.
 * Without vectors, or for a rare sampling, our coefficients reach libjpeg through `decode_mcu`. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
};

#define LAYOUT_IS_KNOWN (LIBJPEG_TURBO_VERSION_NUMBER < 4000000)

#define IRREGULAR "the JPEG is irregular"

enum {
    ROWS = 16,
    MARGIN = 2,          /* chroma upsampling looks at neighbours, so a crop's edge differs */
    MIN_CROP_WIDTH = 16, /* on narrower crops libjpeg may switch to another upsampler */
    MAX_SCANS = 256,     /* each scan of a progressive file costs a pass over the image */
    MISALIGNMENT = 8,    /* libjpeg-turbo writes an aligned row past the cache, out of reach */
    MAX_MEMORY = 1 << 30,
};

struct Jpeg {
    struct jpeg_decompress_struct info; /* first, so that callbacks can find the rest */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    char message[JMSG_LENGTH_MAX];
    bool warned, ran_out, own_entropy;
    Entropy *entropy;
    Grid grid;
    int row, column; /* of the MCU that libjpeg asks for next */
};

static void on_error(j_common_ptr info) {
    Jpeg *jpeg = (Jpeg *)info;
    info->err->format_message(info, jpeg->message);
    longjmp(jpeg->escape, 1);
}

/* Warnings are harmless, as they are to Pillow, until one means that the file is cut short. */
static void on_message(j_common_ptr info, int level) {
    Jpeg *jpeg = (Jpeg *)info;
    jpeg->warned |= level < 0;
    if (level < 0 && info->err->msg_code == JWRN_JPEG_EOF)
        jpeg->ran_out = true;
    if (level < 0 && info->err->msg_code == JWRN_HIT_MARKER && jpeg->ran_out)
        on_error(info);
}

static void on_progress(j_common_ptr info) {
    Jpeg *jpeg = (Jpeg *)info;
    if (jpeg->info.input_scan_number > MAX_SCANS) {
        strcpy(jpeg->message, "the JPEG has too many scans");
        longjmp(jpeg->escape, 1);
    }
}

/* Stands in for libjpeg's Huffman decoder. `blocks` are zeroed, or NULL where it is skipping rows.
 */
static boolean supply_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Jpeg *jpeg = (Jpeg *)info;
    const Grid *grid = &jpeg->grid;
    int row = jpeg->row;
    int column = jpeg->column;
    int count;
    if (++jpeg->column == grid->across) {
        jpeg->column = 0;
        jpeg->row++;
    }
    if (!blocks || row < grid->rows.first || row >= grid->rows.end ||
        column < grid->columns.first || column >= grid->columns.end) {
        return TRUE;
    }
    const int16_t *coefficients = entropy_mcus(jpeg->entropy, row * grid->across + column, &count);
    if (!coefficients)
        longjmp(jpeg->escape, 1); /* to a second attempt, by libjpeg alone */
    for (int i = 0; i < grid->blocks; i++)
        memcpy(blocks[i], coefficients + i * BLOCK_SIZE, sizeof(JBLOCK));
    return TRUE;
}

static const char *decode_by_libjpeg(Worker *worker) {
    Jpeg *jpeg = worker->jpeg;
    Resizer *resizer = &worker->resizer;
    j_decompress_ptr info = &jpeg->info;
    info->out_color_space = JCS_RGB;
    jpeg_start_decompress(info);
    if (jpeg->own_entropy) {
        uint8_t in_rows[BLOCK_SIZE];
        for (int i = 0; i < BLOCK_SIZE; i++)
            in_rows[i] = i;
        if (!LAYOUT_IS_KNOWN || !entropy_start(jpeg->entropy, info, &jpeg->grid, in_rows))
            return IRREGULAR;
        jpeg->row = jpeg->column = 0;
        info->entropy->decode_mcu = supply_mcu;
    }

    JDIMENSION left = 0;
    JDIMENSION columns = info->image_width;
    JDIMENSION top = resizer->y.first;
    JDIMENSION bottom = resizer->y.end;
    if (!jpeg_has_multiple_scans(info) &&
        !info->arith_code) { /* elsewhere, cropping has had bugs */
        int right = MIN(MAX(resizer->x.end + MARGIN, MIN_CROP_WIDTH), (int)columns);
        left = MAX(MIN(resizer->x.first - MARGIN, right - MIN_CROP_WIDTH), 0);
        columns = right - left;
        jpeg_crop_scanline(info, &left, &columns);
        jpeg_skip_scanlines(info, top - top % info->max_v_samp_factor); /* whole row groups only */
    }

    size_t stride = (3 * (size_t)columns + 63) & ~63;
    uint8_t *memory = reserve(&worker->rows, MISALIGNMENT + ROWS * stride + resizer->line_padding);
    if (!memory)
        return NO_MEMORY;
    JSAMPROW rows[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = memory + MISALIGNMENT + i * stride;
    while (info->output_scanline < bottom) {
        JDIMENSION y = info->output_scanline;
        JDIMENSION count = jpeg_read_scanlines(info, rows, MIN(ROWS, bottom - y));
        if (!count)
            return "the JPEG is cut short";
        for (JDIMENSION i = 0; i < count; i++)
            if (y + i >= top)
                resizer_push(resizer, rows[i] + 3 * (resizer->x.first - left));
    }
    return NULL;
}

/* From the kernel's own coefficients. False if they are irregular. */
static bool make_pixels(Worker *worker) {
#ifdef SIMD
    Jpeg *jpeg = worker->jpeg;
    if (use_simd && has_usual_colours(&jpeg->info)) {
        PixelOutcome outcome = decode_pixels(worker, jpeg->entropy, &jpeg->info, &jpeg->grid);
        if (outcome != PIXELS_OVERFLOWED)
            return outcome == PIXELS_MADE;
        resizer_rewind(&worker->resizer);
    }
#endif
    return !decode_by_libjpeg(worker);
}

static const char *decode_region(Worker *worker, bool try_own_entropy) {
    Jpeg *jpeg = worker->jpeg;
    Header *header = &jpeg->info;
    jpeg->own_entropy = try_own_entropy && is_plain_scan(header, MAX_BLOCKS);
    if (!jpeg->own_entropy)
        return worker->strict ? IRREGULAR : decode_by_libjpeg(worker);

    const Resizer *resizer = &worker->resizer;
    Span columns = {resizer->x.first, resizer->x.end};
    Span rows = {resizer->y.first, resizer->y.end};
    if (worker->strict) {
        columns = (Span){0, header->image_width};
        rows = (Span){0, header->image_height};
    }
    jpeg->grid = grid_under(header, columns, rows);
    return make_pixels(worker) &&
                   (!worker->strict || (!jpeg->warned && entropy_ends_well(jpeg->entropy)))
               ? NULL
               : IRREGULAR;
}

static const char *attempt(Worker *worker, const uint8_t *data, size_t size, int width, int height,
                           bool try_own_entropy) {
    Jpeg *jpeg = worker->jpeg;
    jpeg->warned = jpeg->ran_out = jpeg->own_entropy = false;
    if (setjmp(jpeg->escape))
        return jpeg->message;
    /* A fresh decoder each time, or a file without tables would inherit another's. */
    jpeg_destroy_decompress(&jpeg->info);
    jpeg_create_decompress(&jpeg->info);
    jpeg->info.progress = &jpeg->progress;
    jpeg->info.mem->max_memory_to_use = MAX_MEMORY;
    jpeg_mem_src(&jpeg->info, data, size);
    jpeg_read_header(&jpeg->info, TRUE);
    if (jpeg->info.image_width != (JDIMENSION)width ||
        jpeg->info.image_height != (JDIMENSION)height) {
        return WRONG_SIZE;
    }
    return decode_region(worker, try_own_entropy);
}

const char *decode_jpeg(Worker *worker, const uint8_t *data, size_t size, int width, int height) {
    if (!worker->jpeg) {
        Jpeg *jpeg = worker->jpeg = calloc(1, sizeof *jpeg);
        if (!jpeg)
            return NO_MEMORY;
        jpeg->info.err = jpeg_std_error(&jpeg->errors);
        jpeg->errors.error_exit = on_error;
        jpeg->errors.emit_message = on_message;
        jpeg->progress.progress_monitor = on_progress;
    }
    if (!worker->jpeg->entropy && !(worker->jpeg->entropy = entropy_new()))
        return NO_MEMORY;
    const char *error = attempt(worker, data, size, width, height, true);
    if (error && worker->jpeg->own_entropy && !worker->strict) { /* libjpeg has the last word */
        resizer_rewind(&worker->resizer);
        error = attempt(worker, data, size, width, height, false);
    }
    return error;
}

void jpeg_free(Jpeg *jpeg) {
    if (!jpeg)
        return;
    jpeg_destroy_decompress(&jpeg->info);
    entropy_free(jpeg->entropy);
    free(jpeg);
}
