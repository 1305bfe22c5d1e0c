/* What code needs that is built both by the C compiler and by NVRTC, which has no system headers.
 */
#ifndef SHARDKIT_PORTABLE_H
#define SHARDKIT_PORTABLE_H

#ifdef __CUDACC_RTC__
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#include <stdbool.h>
#include <stdint.h>
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED
#define ROLLED
#endif

#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE int clamp(int value, int low, int high) {
    return MIN(MAX(value, low), high);
}

#endif
