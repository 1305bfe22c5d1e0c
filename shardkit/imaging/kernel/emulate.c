/* Runs the GPU's kernels on the CPU, one thread after another. */
static _Thread_local long symbols_read;
#define COUNT_SYMBOL() symbols_read++
#include "gpu.h"

static uint64_t common_divisor(uint64_t a, uint64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

/* Steps of this length visit each of `count` places once. */
static uint64_t scattering_step(uint64_t count, uint32_t seed) {
    uint64_t step = (seed * 0x9E3779B97F4A7C15 >> 8) % count;
    while (common_divisor(step, count) != 1)
        step++;
    return step;
}

#define RUN_THREAD(name, block)                                                              \
    case KERNEL_##name:                                                                      \
        items = name##_thread(arena, out, at / threads, launch.step, at % threads, threads); \
        break;

Effort emulate_launch(Launch launch, uint8_t *arena, uint8_t *out, uint32_t seed) {
    int threads = launch.blocks * block_threads(launch.kernel);
    uint64_t count = (uint64_t)threads * launch.rows;
    uint64_t step = seed ? scattering_step(count, seed) : 1;
    Effort effort = {0};
    for (uint64_t done = 0, at = seed % count; done < count; done++) {
        int items = symbols_read = 0;
        switch (launch.kernel) { EACH_KERNEL(RUN_THREAD) }
        effort.items += at % threads ? 0 : items;
        effort.symbols += symbols_read;
        effort.slowest = MAX(effort.slowest, symbols_read);
        if ((at += step) >= count)
            at -= count;
    }
    return effort;
}
