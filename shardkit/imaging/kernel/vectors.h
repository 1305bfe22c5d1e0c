/* What lets a loop be written once for AVX2 and NEON: the compiler's own vectors, which have the
 * operators, and the few operations that they lack.
 *
 * A vector is made of 16-byte *parts*: two on x86, one on Arm. Nothing moves from part to part.
 * Its numbers are unsigned so that they wrap, and each operation says if it takes them as signed.
 *
 * A vector of *pairs* has two numbers for each lane of a result that is twice as wide. AVX2
 * multiplies them side by side, and NEON as all the firsts and then all the seconds. So only
 * `pair_place` and the functions that make pairs know their order. */
#ifndef SHARDKIT_VECTORS_H
#define SHARDKIT_VECTORS_H

#include "portable.h"
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define SIMD __attribute__((target("avx2,bmi2,pclmul")))
#define WIDE __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vnni,vpclmulqdq")))
#define PARTS 2
#define EACH_PART(...) ((Bytes){__VA_ARGS__, __VA_ARGS__})
#define EITHER(avx2, neon) avx2
#elif defined(__AARCH64EL__)
#include <arm_neon.h>
#define NEON
#define SIMD /* every such processor has NEON */
#define PARTS 1
#define EACH_PART(...) ((Bytes){__VA_ARGS__})
#define EITHER(avx2, neon) neon
#endif

#ifdef SIMD
enum { VECTOR = 16 * PARTS, NOTHING = 255 /* picks a zero */ };

typedef uint8_t Bytes __attribute__((vector_size(VECTOR)));
typedef uint16_t Shorts __attribute__((vector_size(VECTOR)));
typedef int16_t SignedShorts __attribute__((vector_size(VECTOR)));
typedef uint32_t Ints __attribute__((vector_size(VECTOR)));
typedef int32_t SignedInts __attribute__((vector_size(VECTOR)));

/* An instruction on two vectors. NEON's takes them as `type`. */
#define BINARY(avx2, neon, type, a, b) \
    EITHER(avx2((__m256i)(a), (__m256i)(b)), neon((type)(a), (type)(b)))

SIMD INLINE Bytes load(const void *from) {
    return (Bytes)EITHER(_mm256_loadu_si256(from), vld1q_u8(from));
}

SIMD INLINE void store(void *to, Bytes bytes) {
    EITHER(_mm256_storeu_si256(to, (__m256i)bytes), vst1q_u8(to, (uint8x16_t)bytes));
}

/* These two use `second` only if there is such a part. */
SIMD INLINE Bytes load_parts(const void *first, const void *second) {
    return (Bytes)EITHER(_mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(first)),
                                                 _mm_loadu_si128(second), 1),
                         load(first));
}

SIMD INLINE void store_parts(void *first, void *second, Bytes bytes) {
    memcpy(first, &bytes, 16);
    EITHER(_mm_storeu_si128(second, _mm256_extracti128_si256((__m256i)bytes, 1)), );
}

SIMD INLINE Bytes load_into_each_part(const void *from) {
    return (Bytes)EITHER(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), load(from));
}

SIMD INLINE Shorts load_widened(const void *from) {
    return (Shorts)EITHER(_mm256_cvtepu8_epi16(_mm_loadu_si128(from)), vmovl_u8(vld1_u8(from)));
}

SIMD INLINE Bytes picked(Bytes bytes, Bytes places) {
    return (Bytes)BINARY(_mm256_shuffle_epi8, vqtbl1q_u8, uint8x16_t, bytes, places);
}

SIMD INLINE bool is_zero(Ints ints) {
    return EITHER(_mm256_testz_si256((__m256i)ints, (__m256i)ints), !vmaxvq_u32((uint32x4_t)ints));
}

SIMD INLINE Shorts magnitudes_of(Shorts values) {
    return (Shorts)EITHER(_mm256_abs_epi16((__m256i)values), vabsq_s16((int16x8_t)values));
}

/* Signed, by signed 2^15ths, and rounded. */
SIMD INLINE Shorts scaled(Shorts values, Shorts factors) {
    return (Shorts)BINARY(_mm256_mulhrs_epi16, vqrdmulhq_s16, int16x8_t, values, factors);
}

/* These two take signed numbers, and clamp them. Each part gets `a`'s and then `b`'s. */
SIMD INLINE Shorts shifted_to_shorts(Ints a, Ints b, int shift) {
#ifdef NEON /* compilers do not find these shorter ways, which want a literal */
    if (shift == 11)
        return (Shorts)vqshrn_high_n_s32(vqshrn_n_s32((int32x4_t)a, 11), (int32x4_t)b, 11);
    if (shift == 14)
        return (Shorts)vqshrn_high_n_s32(vqshrn_n_s32((int32x4_t)a, 14), (int32x4_t)b, 14);
    if (shift == 15)
        return (Shorts)vqshrn_high_n_s32(vqshrn_n_s32((int32x4_t)a, 15), (int32x4_t)b, 15);
    if (shift >= 16)
        return (Shorts)(vuzp2q_s16((int16x8_t)a, (int16x8_t)b) >> (int16_t)(shift - 16));
#endif
    SignedInts low = (SignedInts)a >> shift;
    SignedInts high = (SignedInts)b >> shift;
    return (Shorts)EITHER(_mm256_packs_epi32((__m256i)low, (__m256i)high),
                          vqmovn_high_s32(vqmovn_s32((int32x4_t)low), (int32x4_t)high));
}

SIMD INLINE Bytes to_levels(Shorts a, Shorts b) {
    return (Bytes)EITHER(_mm256_packus_epi16((__m256i)a, (__m256i)b),
                         vqmovun_high_s16(vqmovun_s16((int16x8_t)a), (int16x8_t)b));
}

/* These three take the low or the high half of each part. */
SIMD INLINE Ints alternate_ints(Ints a, Ints b, bool high) {
    return (Ints)(high ? BINARY(_mm256_unpackhi_epi32, vzip2q_u32, uint32x4_t, a, b)
                       : BINARY(_mm256_unpacklo_epi32, vzip1q_u32, uint32x4_t, a, b));
}

SIMD INLINE Bytes pair_bytes(Bytes a, Bytes b, bool high) {
    return (Bytes)(high ? BINARY(_mm256_unpackhi_epi8, vzip2q_u64, uint64x2_t, a, b)
                        : BINARY(_mm256_unpacklo_epi8, vzip1q_u64, uint64x2_t, a, b));
}

SIMD INLINE Shorts pair_shorts(Shorts a, Shorts b, bool high) {
    return (Shorts)(high ? BINARY(_mm256_unpackhi_epi16, vzip2q_u64, uint64x2_t, a, b)
                         : BINARY(_mm256_unpacklo_epi16, vzip1q_u64, uint64x2_t, a, b));
}

/* Pairs of shorts, from one quarter of each part. */
SIMD INLINE Shorts pair_widened(Bytes a, Bytes b, int quarter) {
    Bytes half =
        EITHER(pair_bytes(a, b, quarter / 2), (Bytes)alternate_ints((Ints)a, (Ints)b, quarter / 2));
    return (Shorts)(quarter % 2
                        ? BINARY(_mm256_unpackhi_epi8, vzip2q_u8, uint8x16_t, half, (Bytes){0})
                        : BINARY(_mm256_unpacklo_epi8, vzip1q_u8, uint8x16_t, half, (Bytes){0}));
}

/* The same two shorts for every lane. */
SIMD INLINE Shorts each_pair(const int16_t two[2]) {
#ifdef __x86_64__
    int32_t both; /* not by _mm_loadu_si32, which GCC 9 lacks and GCC 11.2 gets wrong */
    memcpy(&both, two, sizeof both);
    return (Shorts)_mm256_set1_epi32(both);
#else
    return (Shorts)vcombine_s16(vdup_n_s16(two[0]), vdup_n_s16(two[1]));
#endif
}

/* Where in a part a lane's first (0) or second (1) number lies, if the part has so many lanes. */
INLINE int pair_place(int lane, int which, int lanes) {
    return EITHER(2 * lane + which, lane + which * lanes);
}

/* Adds both products of each pair, which are signed. */
SIMD INLINE Ints add_products(Ints sums, Shorts pairs, Shorts weights) {
#ifdef __x86_64__
    return sums + (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)weights);
#else
    int16x8_t a = (int16x8_t)pairs, b = (int16x8_t)weights;
    return (Ints)vmlal_high_s16(vmlal_s16((int32x4_t)sums, vget_low_s16(a), vget_low_s16(b)), a, b);
#endif
}

#ifdef NEON
/* Hidden from the compiler, which would fill a register with each, and run out of registers. */
INLINE int16x4_t two_constants(int first, int second) {
    int16x4_t both = {first, second};
    __asm__("" : "+w"(both));
    return both;
}
#endif

/* These three weigh each pair by constants, and add it up. Shorts are signed, and bytes are not. */
SIMD INLINE Ints mix(Shorts pairs, int first, int second) {
#ifdef __x86_64__
    return (Ints)_mm256_madd_epi16((__m256i)pairs,
                                   _mm256_set1_epi32((uint16_t)first | (uint32_t)second << 16));
#else
    int16x8_t both = (int16x8_t)pairs;
    int16x4_t by = two_constants(first, second);
    return (Ints)vmlal_high_lane_s16(vmull_lane_s16(vget_low_s16(both), by, 0), both, by, 1);
#endif
}

SIMD INLINE Ints add_mix(Ints sums, Shorts pairs, int first, int second) {
#ifdef __x86_64__
    return sums + mix(pairs, first, second);
#else
    int16x8_t both = (int16x8_t)pairs;
    int16x4_t by = two_constants(first, second);
    return (Ints)vmlal_high_lane_s16(vmlal_lane_s16((int32x4_t)sums, vget_low_s16(both), by, 0),
                                     both, by, 1);
#endif
}

SIMD INLINE Shorts mix_bytes(Bytes pairs, int first, int second) {
#ifdef __x86_64__
    return (Shorts)_mm256_maddubs_epi16((__m256i)pairs,
                                        _mm256_set1_epi16((uint8_t)first | second << 8));
#else
    uint8x16_t both = (uint8x16_t)pairs;
    uint16x8_t sums = vmull_high_u8(both, vdupq_n_u8(second));
    return (Shorts)(first < 0 ? vmlsl_u8(sums, vget_low_u8(both), vdup_n_u8(-first))
                              : vmlal_u8(sums, vget_low_u8(both), vdup_n_u8(first)));
#endif
}

SIMD INLINE Shorts add_firsts(Shorts sums, Bytes pairs) {
    return EITHER(sums + ((Shorts)pairs & 0xFF),
                  (Shorts)vaddw_u8((uint16x8_t)sums, vget_low_u8((uint8x16_t)pairs)));
}
#endif

#endif
