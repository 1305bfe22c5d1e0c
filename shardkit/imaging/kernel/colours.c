/* Upsamples chroma, and converts a row to RGB. */
#include "samples.h"

#ifdef SIMD
/* Clamps three channels, and stores them as RGB. */
#ifdef __x86_64__
SIMD INLINE void store_pixels(Shorts red, Shorts green, Shorts blue, uint8_t *out) {
    __m256i reds_greens = (__m256i)to_levels(red, green);
    __m256i blues = (__m256i)to_levels(blue, blue);
#define PICK(bytes, ...) \
    _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__)))
    __m256i head = PICK(reds_greens, 0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5) |
                   PICK(blues, -1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1);
    __m256i tail = PICK(reds_greens, 13, -1, 6, 14, -1, 7, 15, -1, -1, -1, -1, -1, -1, -1, -1, -1) |
                   PICK(blues, -1, 5, -1, -1, 6, -1, -1, 7, -1, -1, -1, -1, -1, -1, -1, -1);
    _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(head));
    _mm_storel_epi64((__m128i *)(out + 16), _mm256_castsi256_si128(tail));
    _mm_storeu_si128((__m128i *)(out + 24), _mm256_extracti128_si256(head, 1));
    _mm_storel_epi64((__m128i *)(out + 40), _mm256_extracti128_si256(tail, 1));
}
#else
INLINE void store_pixels(Shorts red, Shorts green, Shorts blue, uint8_t *out) {
    uint8x8x3_t channels = {
        {vqmovun_s16((int16x8_t)red), vqmovun_s16((int16x8_t)green), vqmovun_s16((int16x8_t)blue)}};
    vst3_u8(out, channels);
}
#endif

enum { PIXELS = VECTOR / 2 }; /* at a time */

/* Their chroma, less 128, from an even column on: three parts of the nearest sample to one of the
 * next, along both axes. */
SIMD INLINE Shorts upsampled(const uint8_t *near, const uint8_t *far, Shorts rounding) {
    static const uint8_t nearest[32] = {1, 1, 2, 2, 3, 3, 4, 4, [16] = 5, 5, 6, 6, 7, 7, 8, 8};
    static const uint8_t next[32] = {0, 2, 1, 3, 2, 4, 3, 5, [16] = 4, 6, 5, 7, 6, 8, 7, 9};
    Bytes neighbours = pair_bytes(load(nearest), load(next), false);
    Shorts sum = mix_bytes(picked(load_into_each_part(near - 1), neighbours), 9, 3) +
                 mix_bytes(picked(load_into_each_part(far - 1), neighbours), 3, 1);
    return (Shorts)((SignedShorts)(sum + rounding) >> 4);
}

/* libjpeg's factors, halved to fit in 16 bits, which changes no result. The first two lack a one.
 */
enum { RED_BY_CR = 13173, BLUE_BY_CB = 25297, GREEN_BY_CB = -11277, GREEN_BY_CR = -23401 };

SIMD INLINE void store_rgb(Shorts luma, Shorts cb, Shorts cr, uint8_t *out) {
    Shorts red = luma + cr + scaled(cr, (Shorts){0} + RED_BY_CR);
    Shorts blue = luma + cb + scaled(cb, (Shorts){0} + BLUE_BY_CB);
    Ints tints[2];
    for (int i = 0; i < 2; i++)
        tints[i] = add_mix((Ints){0} + (1 << 14), pair_shorts(cb, cr, i), GREEN_BY_CB, GREEN_BY_CR);
    store_pixels(red, luma + shifted_to_shorts(tints[0], tints[1], 15), blue, out);
}

SIMD static void convert_row_simd(const Samples *given, size_t count, uint8_t *out) {
    const Samples row = *given;
    Shorts rounding = (Shorts)((Ints){0} + row.rounding) - 16 * 128;
    for (size_t x = 0; x < count; x += PIXELS, out += 3 * PIXELS) {
        Shorts chroma[2] = {{0}};
        for (int i = 0; row.near[0] && i < 2; i++) {
            chroma[i] = row.rounding ? upsampled(row.near[i] + x / 2, row.far[i] + x / 2, rounding)
                                     : load_widened(row.near[i] + x) - 128;
        }
        store_rgb(load_widened(row.luma + x), chroma[0], chroma[1], out);
    }
}

#ifdef WIDE
static struct {
    uint8_t interleaved[128]; /* RGB, from packed reds and greens, and then blues */
    uint8_t neighbours[64];   /* the nearest chroma and the next, for each pixel */
} ALIGNED(64) picks;

__attribute__((constructor)) static void prepare_picks(void) {
    for (int i = 0; i < 3 * 32; i++)
        picks.interleaved[i] = i / 24 * 16 + i / 3 % 8 + (i % 3 == 2 ? 64 : i % 3 * 8);
    for (int i = 0; i < 2 * 32; i++)
        picks.neighbours[i] = 1 + i / 4 + (i % 2 ? i % 4 - 2 : 0);
}

WIDE INLINE __m512i load_widened_wide(const uint8_t *samples) {
    return _mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)samples));
}

WIDE INLINE __m512i mix_neighbours(const uint8_t *samples, __m512i neighbours, int nearest) {
    __m512i loaded = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(samples - 1)));
    return _mm512_maddubs_epi16(_mm512_permutexvar_epi8(neighbours, loaded),
                                _mm512_set1_epi16(nearest | nearest / 3 << 8));
}

WIDE static void convert_row_wide(const Samples *given, size_t count, uint8_t *out) {
    const Samples row = *given;
    __m512i rounding =
        _mm512_sub_epi16(_mm512_set1_epi32(row.rounding), _mm512_set1_epi16(16 * 128));
    __m512i neighbours = _mm512_load_si512(picks.neighbours);
    __m512i head = _mm512_load_si512(picks.interleaved);
    __m512i tail = _mm512_load_si512(picks.interleaved + 64);
    for (size_t x = 0; x < count; x += 32, out += 3 * 32) {
        __m512i luma = load_widened_wide(row.luma + x);
        __m512i chroma[2] = {{0}}, tints[2];
        for (int i = 0; row.near[0] && i < 2; i++) {
            if (row.rounding) {
                __m512i sum = _mm512_add_epi16(mix_neighbours(row.near[i] + x / 2, neighbours, 9),
                                               mix_neighbours(row.far[i] + x / 2, neighbours, 3));
                chroma[i] = _mm512_srai_epi16(_mm512_add_epi16(sum, rounding), 4);
            } else {
                chroma[i] =
                    _mm512_sub_epi16(load_widened_wide(row.near[i] + x), _mm512_set1_epi16(128));
            }
        }
        __m512i cb = chroma[0], cr = chroma[1];
        __m512i red = _mm512_add_epi16(_mm512_add_epi16(luma, cr),
                                       _mm512_mulhrs_epi16(cr, _mm512_set1_epi16(RED_BY_CR)));
        __m512i blue = _mm512_add_epi16(_mm512_add_epi16(luma, cb),
                                        _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(BLUE_BY_CB)));
        for (int i = 0; i < 2; i++) {
            __m512i pairs = i ? _mm512_unpackhi_epi16(cb, cr) : _mm512_unpacklo_epi16(cb, cr);
            __m512i weights =
                _mm512_set1_epi32((uint16_t)GREEN_BY_CB | (uint32_t)GREEN_BY_CR << 16);
            tints[i] = _mm512_srai_epi32(
                _mm512_dpwssd_epi32(_mm512_set1_epi32(1 << 14), pairs, weights), 15);
        }
        __m512i green = _mm512_add_epi16(luma, _mm512_packs_epi32(tints[0], tints[1]));
        __m512i reds_greens = _mm512_packus_epi16(red, green);
        __m512i blues = _mm512_packus_epi16(blue, blue);
        _mm512_storeu_si512(out, _mm512_permutex2var_epi8(reds_greens, head, blues));
        _mm256_storeu_si256((__m256i *)(out + 64), _mm512_castsi512_si256(_mm512_permutex2var_epi8(
                                                       reds_greens, tail, blues)));
    }
}
#endif

void convert_row(const Samples *row, size_t count, uint8_t *out) {
    WIDEST(convert_row)(row, count, out);
}
#endif
