// A libcuda for machines without a GPU. It checks what it is asked, and runs kernels.cu's entry
// points on the CPU. Its devices are sm_80 and sm_90.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static thread_local struct {
    unsigned x, y;
} blockIdx, threadIdx, gridDim;

#define __global__
#define __launch_bounds__(threads)
#include "kernels.cu"

enum {
    INVALID_VALUE = 1,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_SUCH_NAME = 500,
    LAUNCH_FAILED = 719
};

struct Context {
    const char *module;
};

static Context contexts[2];
static thread_local Context *current;

extern "C" {
int retained[2], launches_left = -1;
void *last_stream;

int cuInit(unsigned) {
    return 0;
}

int cuGetExportTable(void **, void *) {
    return NO_SUCH_NAME;
} // NVRTC asks, for its own cache

int cuDeviceGet(int *device, int index) {
    return (*device = index) < 2 ? 0 : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 8 + device : 0;
    return attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    retained[device]++;
    *context = &contexts[device];
    return 0;
}

int cuCtxSetCurrent(Context *context) {
    current = context;
    return 0;
}

int cuModuleLoadData(const char **module, const char *image) {
    if (!current)
        return INVALID_CONTEXT;
    if (memcmp(image, "\177ELF", 4))
        return INVALID_IMAGE;
    *module = current->module = image;
    return 0;
}

int cuModuleGetFunction(void **function, const char *module, const char *name) {
    Dl_info self;
    dladdr(contexts, &self);
    size_t headers = *(const size_t *)(module + 0x28); // an ELF file's names lie before these
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    return *function && memmem(module, headers, name, strlen(name) + 1) ? 0 : NO_SUCH_NAME;
}

int cuLaunchKernel(void (*function)(uint8_t *, uint8_t *, int), unsigned across, unsigned down,
                   unsigned deep, unsigned threads, unsigned block_y, unsigned block_z,
                   unsigned shared, void *stream, uint8_t ***arguments, void **extra) {
    if (!current || !current->module)
        return INVALID_CONTEXT;
    if (!across || !down || down > 65535 || deep * block_y * block_z != 1 || threads > 1024 ||
        shared || extra) {
        return INVALID_VALUE;
    }
    if (!launches_left)
        return LAUNCH_FAILED;
    launches_left--;
    last_stream = stream;
    gridDim.x = across;
    for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                function(*arguments[0], *arguments[1], *(int *)arguments[2]);
    }
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long, int *status) {
    Dl_info self;
    dladdr(contexts, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (status)
        *status = !*function;
    return 0;
}
}
