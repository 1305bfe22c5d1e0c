/* zlib's CRC-32. By carry-less multiplication, or by Arm's instructions for it, which most builds
 * of zlib do not use. */
#include "kernel.h"
#include <zlib.h>

#ifdef __x86_64__
/* Move 128 bits forward by the distance that `powers` stands for, and add the data there. */
SIMD INLINE __m128i fold(__m128i sum, __m128i powers, __m128i data) {
    return _mm_clmulepi64_si128(sum, powers, 0x00) ^ _mm_clmulepi64_si128(sum, powers, 0x11) ^ data;
}

WIDE INLINE __m512i fold_wide(__m512i sum, __m128i powers, __m512i data) {
    __m512i wide = _mm512_broadcast_i32x4(powers);
    return _mm512_clmulepi64_epi128(sum, wide, 0x00) ^ _mm512_clmulepi64_epi128(sum, wide, 0x11) ^
           data;
}

/* Adds to the 64 bytes of `sum` as much of the data as it can, four times as fast, and returns how
 * much. */
WIDE static size_t add_wide(void *sum, __m128i by_64_bytes, const uint8_t *data, size_t size) {
    const __m128i by_256_bytes = _mm_set_epi64x(0x1322d1430, 0x11542778a);
    __m512i sums[4] = {_mm512_loadu_si512(sum)};
    memcpy(sums + 1, data, 192);
    size_t done = 192;
    for (; size - done >= 256; done += 256)
        for (int i = 0; i < 4; i++)
            sums[i] = fold_wide(sums[i], by_256_bytes, _mm512_loadu_si512(data + done + 64 * i));
    for (int i = 1; i < 4; i++)
        sums[0] = fold_wide(sums[0], by_64_bytes, sums[i]);
    _mm512_storeu_si512(sum, sums[0]);
    return done;
}

SIMD static uint32_t checksum_simd(const uint8_t *data, size_t size) {
    /* x to the powers 512 -/+ 32 and 128 -/+ 32, modulo the polynomial, bit-reflected. */
    const __m128i by_64_bytes = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
    const __m128i by_16_bytes = _mm_set_epi64x(0x0ccaa009e, 0x1751997d0);
    __m128i sums[4];
    memcpy(sums, data, sizeof sums);
    sums[0] ^= _mm_cvtsi32_si128(-1);
    size_t done =
        64 +
        (use_simd == AVX512 && size >= 256 ? add_wide(sums, by_64_bytes, data + 64, size - 64) : 0);
    for (data += done, size -= done; size >= 64; data += 64, size -= 64)
        for (int i = 0; i < 4; i++)
            sums[i] = fold(sums[i], by_64_bytes, _mm_loadu_si128((const __m128i *)data + i));
    for (int i = 1; i < 4; i++)
        sums[0] = fold(sums[0], by_16_bytes, sums[i]);
    /* What is left has the same checksum as the whole, so zlib can finish it. */
    return crc32(crc32(0xffffffff, (const uint8_t *)sums, 16), data, size);
}
#elif defined(NEON) && (defined(__ARM_FEATURE_CRC32) || defined(__linux__))
#ifdef __ARM_FEATURE_CRC32
#define HAS_ARM_CRC true
#else /* the instructions are optional before Armv8.1 */
#include <sys/auxv.h>
#define HAS_ARM_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

/* In assembly, as compilers differ in how they offer an instruction that the target may lack. */
static uint32_t checksum_arm(const uint8_t *data, size_t size) {
    uint32_t sum = 0xffffffff;
    for (; size >= 64; data += 64, size -= 64) {
        for (int at = 0; at < 64; at += 8) {
            uint64_t word;
            memcpy(&word, data + at, sizeof word);
            __asm__ volatile(".arch_extension crc\ncrc32x %w0, %w0, %x1" : "+r"(sum) : "r"(word));
        }
    }
    return crc32(~sum, data, size);
}
#endif

uint32_t checksum(const uint8_t *data, size_t size) {
#ifdef __x86_64__
    if (use_simd && size >= 64)
        return checksum_simd(data, size);
#elif defined(HAS_ARM_CRC)
    if (use_simd && HAS_ARM_CRC)
        return checksum_arm(data, size);
#endif
    return crc32(0, data, size);
}
