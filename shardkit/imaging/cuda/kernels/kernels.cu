/* The kernels' entry points on a device. A grid has a row of blocks for each picture or view. */
#include "kernels.h"

#define DEFINE_ENTRY(name, block)                                                     \
    extern "C" __global__ void __launch_bounds__(block)                               \
        shardkit_##name(uint8_t *arena, uint8_t *out, int step) {                     \
        name##_thread(arena, out, blockIdx.y, step, blockIdx.x * block + threadIdx.x, \
                      gridDim.x * block);                                             \
    }
EACH_KERNEL(DEFINE_ENTRY)
