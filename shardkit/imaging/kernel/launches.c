/* The kernels that a staged round needs, and their grids. */
#include "gpu.h"
#include <limits.h>

/* A few times what the largest cards run at once. More would only be started to find nothing to do.
 */
enum { USUAL_THREADS = 1 << 20, MOST_TURNS = 16 };

#define COUNT_ITEMS(name, block) \
    case KERNEL_##name:          \
        return name##_thread(upload, NULL, row, launch->step, INT_MAX, 0);

static int count_items(uint8_t *upload, const Launch *launch, int row) {
    switch (launch->kernel) { EACH_KERNEL(COUNT_ITEMS) }
    return 0;
}

/* Every row gets the same threads, which take several turns where there are more items. */
static int count_blocks(uint8_t *upload, const Launch *launch) {
    int most = 0;
    for (int row = 0; row < launch->rows; row++) {
        int items = count_items(upload, launch, row);
        most = MAX(most, items);
    }
    return divide_up(MIN(most, MAX(USUAL_THREADS / launch->rows, most / MOST_TURNS)),
                     block_threads(launch->kernel));
}

size_t most_launches(const Staging *staging) {
    return KERNEL_tally + staging->steps * (KERNELS - KERNEL_tally);
}

size_t list_launches(const Staging *staging, Launch *launches) {
    size_t count = 0;
    size_t views = ((const Round *)staging->upload)->views;
    for (Launch launch = {0}; launch.kernel < KERNEL_tally || launch.step < staging->steps;) {
        launch.rows = staging->pictures * (launch.kernel < KERNEL_taps ? 1 : views);
        if ((launch.blocks = count_blocks(staging->upload, &launch)))
            launches[count++] = launch;
        if (++launch.kernel == KERNELS) {
            launch.kernel = KERNEL_tally;
            launch.step++;
        }
    }
    return count;
}
