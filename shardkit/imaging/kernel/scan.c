/* What a JPEG's header says of its scan, and the markers in it. */
#include "scan.h"

/* False for a table that libjpeg would refuse or supply itself. */
static bool is_sound(JHUFF_TBL *const tables[NUM_HUFF_TBLS], int number, bool is_dc) {
    if (number >= NUM_HUFF_TBLS || !tables[number])
        return false;
    int count = 0;
    for (int length = 1, next = 0; length <= 16; length++, next *= 2) {
        count += tables[number]->bits[length];
        if ((next += tables[number]->bits[length]) >= 1 << length)
            return false;
    }
    if (count > 256)
        return false;
    for (int i = 0; is_dc && i < count; i++)
        if (tables[number]->huffval[i] > 15)
            return false;
    return true;
}

/* One sequential Huffman scan of 8-bit samples, with every component in order, and all its tables.
 * An MCU has at most so many blocks. */
bool is_plain_scan(Header *header, int most_blocks) {
    if (header->comps_in_scan != header->num_components || header->progressive_mode ||
        header->arith_code || header->data_precision != 8 || header->Ss ||
        header->Se != BLOCK_SIZE - 1 || header->Ah || header->Al) {
        return false;
    }
    int blocks = 0;
    for (int i = 0; i < header->num_components; i++) {
        const jpeg_component_info *part = header->cur_comp_info[i];
        if (part != &header->comp_info[i] || part->quant_tbl_no >= NUM_QUANT_TBLS ||
            !header->quant_tbl_ptrs[part->quant_tbl_no] ||
            !is_sound(header->dc_huff_tbl_ptrs, part->dc_tbl_no, true) ||
            !is_sound(header->ac_huff_tbl_ptrs, part->ac_tbl_no, false)) {
            return false;
        }
        blocks += part->h_samp_factor * part->v_samp_factor;
    }
    return blocks <= most_blocks || header->num_components == 1;
}

/* Grey, or YCbCr as 4:4:4, 4:2:2 or 4:2:0. */
bool has_usual_colours(Header *header) {
    if (header->jpeg_color_space != JCS_YCbCr)
        return header->jpeg_color_space == JCS_GRAYSCALE;
    for (int i = 1; i < MAX_CHANNELS; i++)
        if (header->comp_info[i].h_samp_factor * header->comp_info[i].v_samp_factor != 1)
            return false;
    int across = header->max_h_samp_factor; /* libjpeg upsamples chroma another way if it is at most
                                               two samples wide */
    return header->max_v_samp_factor <= across &&
           (across == 1 || (across == 2 && header->image_width > 4));
}

/* For a plain scan, and a crop in pixels. */
Grid grid_under(Header *header, Span columns, Span rows) {
    bool grey = header->num_components == 1;
    Grid grid = {grey ? 1 : header->max_h_samp_factor, grey ? 1 : header->max_v_samp_factor,
                 .size = BLOCK_SIZE};
    grid.across = divide_up(header->image_width, BLOCK_SIDE * grid.luma_across);
    grid.down = divide_up(header->image_height, BLOCK_SIDE * grid.luma_down);
    grid.columns = mcus_under(columns, header->image_width, grid.luma_across);
    grid.rows = mcus_under(rows, header->image_height, grid.luma_down);
    for (int i = 0; i < header->num_components; i++) {
        for (int n = grey ? 1
                          : header->comp_info[i].h_samp_factor * header->comp_info[i].v_samp_factor;
             n > 0; n--) {
            grid.components[grid.blocks++] = i;
        }
    }
    while (grid.size < grid.blocks * BLOCK_SIZE)
        grid.size *= 2;
    grid.gap = grid.size - grid.blocks * BLOCK_SIZE;
    return grid;
}

/* The code of the marker that `mark` starts, perhaps with fill bytes, or 0 if it is none. */
INLINE int read_marker(const uint8_t *mark, const uint8_t *end, const uint8_t **after) {
    while (mark < end && *mark == 0xFF)
        mark++;
    *after = mark + (mark < end);
    return mark < end ? *mark : 0;
}

#ifdef SIMD
#ifdef NEON
enum { STEP = 16, MASK_BITS = 4 };
#else
enum { STEP = 64, MASK_BITS = 1 };
#endif

/* So many bits for each of a step's bytes. */
SIMD INLINE uint64_t equal_bytes(const uint8_t *bytes, uint8_t value) {
#ifdef NEON
    return ((uint64x1_t)vshrn_n_u16((uint16x8_t)(load(bytes) == value), 4))[0];
#else
    __m256i values = _mm256_set1_epi8(value);
    uint32_t low =
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *)bytes), values));
    uint32_t high = _mm256_movemask_epi8(
        _mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *)bytes + 1), values));
    return low | (uint64_t)high << 32;
#endif
}

/* Does most of `next_marker`'s work, and stops at a marker or near the end. Every 200th byte or so
 * is stuffed, and two library calls for each would take as long as all the rest of staging for a
 * GPU. Meanwhile it fetches the bytes `ahead`, such as the next sample's, whose checksum would wait
 * for memory. */
SIMD static const uint8_t *approach_marker(const uint8_t *in, const uint8_t *end, uint8_t **out,
                                           uintptr_t ahead) {
    uint8_t *to = out ? *out : NULL;
    while (end - in > STEP + 1) {
        __builtin_prefetch((const void *)((uintptr_t)in + ahead), 0, 2);
        uint64_t marks = equal_bytes(in, 0xFF);
        uint64_t zeros = equal_bytes(in + 1, 0);
        for (int i = 0; to && i < STEP; i += VECTOR)
            store(to + i, load(in + i));
        if (!to)
            marks &= ~zeros;
        if (__builtin_expect(!marks,
                             1)) { /* a branch, so that the next load need not wait for this one */
            in += STEP;
            to = to ? to + STEP : NULL;
            continue;
        }
        int size = __builtin_ctzll(marks) / MASK_BITS;
        int is_stuffed = zeros >> size * MASK_BITS & 1;
        in += size + 2 * is_stuffed;
        to = to ? to + size + is_stuffed : NULL;
        if (!is_stuffed)
            break;
    }
    if (out)
        *out = to;
    return in;
}
#endif

/* Step past the next marker and return its code, or 0 if there is none. With `out`, copy the bytes
 * before it there, less their stuffed zeros. */
int next_marker(const uint8_t **in, const uint8_t *end, uint8_t **out, uintptr_t ahead) {
    const uint8_t *at = *in;
#ifdef SIMD
    if (use_simd)
        at = approach_marker(at, end, out, ahead);
#endif
    while (at < end && (at[0] != 0xFF || (at + 1 < end && !at[1]))) {
        const uint8_t *mark = memchr(at, 0xFF, end - at);
        bool is_stuffed = mark && mark + 1 < end && !mark[1];
        size_t size = (mark ? mark : end) - at + is_stuffed;
        if (out)
            *out = (uint8_t *)memcpy(*out, at, size) + size;
        at += size + is_stuffed;
    }
    return read_marker(at, end, in);
}
