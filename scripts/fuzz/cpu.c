/* A libFuzzer target for the CPU decoder and the rewriter; kernel.sh builds and runs it. */
#include "../../shardkit/imaging/kernel/scan.h"
#include "task.h"

static uint8_t ours[256 * 256 * 3], theirs[sizeof ours];

/* It prints nothing. */
static void count_warning(j_common_ptr info, int level) {
    info->err->num_warnings += level < 0;
}

/* Returns the number of warnings. An error exits, which is a finding. */
static long decode_with_libjpeg(const Source *source, uint8_t *pixels) {
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct info = {.err = jpeg_std_error(&errors)};
    errors.emit_message = count_warning;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, source->data, source->size);
    jpeg_read_header(&info, TRUE);
    info.out_color_space = JCS_RGB;
    jpeg_start_decompress(&info);
    for (int y = 0; y < source->height; y++)
        jpeg_read_scanlines(&info, (JSAMPROW[]){pixels + 3 * source->width * y}, 1);
    jpeg_finish_decompress(&info);
    jpeg_destroy_decompress(&info);
    return errors.num_warnings;
}

/* Whatever the kernel's own decoder calls flawless, libjpeg decodes alike and without a warning. */
static void compare_with_libjpeg(const Source *source) {
    static Worker worker = {.strict = true};
    int width = source->width;
    int height = source->height;
    View whole = {{0, width, width, 0, width}, {0, height, height, 0, height}};
    use_simd = best_simd();
    if (render_view(&worker, source, &whole, &(Style){NEAREST, 1}, ours))
        return;
    assert(!decode_with_libjpeg(source, theirs));
    assert(!memcmp(ours, theirs, 3 * width * height));
}

/* Whatever is written again is flawless, and has the same pixels. */
static void compare_rewritten(const Source *source, int interval) {
    static Rewriter *rewriter;
    Source body = *source;
    rewriter = rewriter ? rewriter : rewriter_new();
    use_simd = MIN(interval % 2, best_simd());
    if (rewrite_jpeg(rewriter, &body, interval / 2 % 5))
        return;

    /* Packing copies the JFIF or Adobe segment. This one says the same of the colours. */
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct info = {.err = jpeg_std_error(&errors)};
    errors.emit_message = count_warning;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, source->data, source->size);
    jpeg_read_header(&info, TRUE);
    uint8_t start[18] = "\xFF\xD8\xFF\xEE\0\016Adobe";
    start[17] = info.jpeg_color_space == JCS_YCbCr;
    jpeg_destroy_decompress(&info);

    Source again = body;
    uint8_t *file = memcpy(malloc(again.size += sizeof start), start, sizeof start);
    memcpy(file + sizeof start, body.data, body.size);
    again.data = file;
    assert(!decode_with_libjpeg(&again, ours));
    decode_with_libjpeg(source, theirs);
    assert(!memcmp(ours, theirs, 3 * source->width * source->height));
    free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size <= CHOICES)
        return 0;
    Task task;
    Output output;
    Job job = choose_job(data, size, &task, &output);

    /* All code paths must agree, and must write every byte, whatever the output held before. */
    size_t length = output_size(&output);
    uint8_t *outs[AVX512 + 1] = {0};
    bool failed[AVX512 + 1];
    for (use_simd = PORTABLE; use_simd <= best_simd(); use_simd++) {
        Worker worker = {0};
        output.out = outs[use_simd] = memset(malloc(length), use_simd, length);
        failed[use_simd] = decode_sample(&worker, &job, 0);
        worker_free(&worker);
        assert(failed[use_simd] == failed[0] &&
               (failed[0] || !memcmp(output.out, outs[0], length)));
    }
    if (task.codec == CODEC_JPEG) {
        Source source = {job.bytes, task.size, CODEC_JPEG, task.width, task.height};
        compare_with_libjpeg(&source);
        compare_rewritten(&source, data[CHOICES - 2]);
    }
    for (int i = PORTABLE; i <= AVX512; i++)
        free(outs[i]);
    use_simd = best_simd();
    return 0;
}
