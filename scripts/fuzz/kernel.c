/* A libFuzzer target for the kernel; kernel.sh builds and runs it.
 * An input is 16 bytes that choose the size, the view and the style, and then an image. */
#include "../../shardkit/imaging/kernel/kernel.h"
#include <assert.h>

int use_simd;

static Axis choose_axis(const uint8_t *choices, int side) {
    Axis axis = {.start = choices[0] % side, .scaled = 1 + choices[1], .size = 1 + choices[2] % 70};
    axis.length = 1 + choices[3] % (side - axis.start);
    if (choices[4] & 1) axis.scaled = axis.length;
    axis.shift = choices[5] % (axis.scaled + axis.size - 1) - (axis.size - 1);
    return axis;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 17) return 0;
    Task task = {.size = size - 16, .image_size = size - 16, .width = 1 + data[0], .height = 1 + data[1]};
    task.codec = data[16] == 0x89 ? CODEC_PNG : CODEC_JPEG;
    task.checksum = checksum(data + 16, size - 16);
    task.view = (View){choose_axis(data + 2, task.width), choose_axis(data + 8, task.height), data[14] & 1};
    assert(view_fits(&task.view, task.width, task.height));

    int64_t place = 0;
    Job job = {.bytes = data + 16, .tasks = &task, .places = &place};
    job.style.filter = data[14] / 2 % FILTERS;
    job.style.item_size = 1 << data[15] % 3;
    for (int channel = 0; channel < 3; channel++) job.style.scale[channel] = 1;

    /* All code paths must agree, and must write every byte, whatever the output held before. */
    size_t length = 3 * task.view.x.size * task.view.y.size * job.style.item_size;
    uint8_t *outs[AVX512 + 1] = {0};
    bool failed[AVX512 + 1];
    for (use_simd = PORTABLE; use_simd <= best_simd(); use_simd++) {
        Worker worker = {0};
        job.out = outs[use_simd] = memset(malloc(length), use_simd, length);
        failed[use_simd] = decode_sample(&worker, &job, 0);
        worker_free(&worker);
        assert(failed[use_simd] == failed[0] && (failed[0] || !memcmp(job.out, outs[0], length)));
    }
    for (int i = PORTABLE; i <= AVX512; i++) free(outs[i]);
    use_simd = best_simd();
    return 0;
}
