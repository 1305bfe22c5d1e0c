/* A libFuzzer target for the CPU decoder; kernel.sh builds and runs it. */
#include "../../shardkit/imaging/kernel/scan.h"
#include "task.h"

/* Whatever the kernel's own decoder calls flawless, libjpeg decodes alike and without a warning. */
static void compare_with_libjpeg(const Task *task, const uint8_t *file) {
    static Worker worker = {.strict = true};
    static uint8_t ours[256][3 * 256], row[3 * 256];
    int width = task->width;
    int height = task->height;
    Source source = {file, task->size, CODEC_JPEG, width, height};
    View whole = {{0, width, width, 0, width}, {0, height, height, 0, height}};
    use_simd = best_simd();
    if (render_view(&worker, &source, &whole, &(Style){NEAREST, 1}, *ours))
        return;

    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct info = {
        .err = jpeg_std_error(&errors)}; /* an error exits, which is a finding */
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, file, task->size);
    jpeg_read_header(&info, TRUE);
    info.out_color_space = JCS_RGB;
    jpeg_start_decompress(&info);
    for (int y = 0; y < height; y++) {
        jpeg_read_scanlines(&info, (JSAMPROW[]){row}, 1);
        assert(!memcmp(row, (uint8_t *)ours + 3 * width * y, 3 * width));
    }
    jpeg_finish_decompress(&info);
    assert(!errors.num_warnings);
    jpeg_destroy_decompress(&info);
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
    if (task.codec == CODEC_JPEG)
        compare_with_libjpeg(&task, job.bytes);
    for (int i = PORTABLE; i <= AVX512; i++)
        free(outs[i]);
    use_simd = best_simd();
    return 0;
}
