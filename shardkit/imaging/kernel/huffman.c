/* Entropy decoding for baseline JPEGs, in place of libjpeg's, where most of a decode's time goes.
 *
 * It yields the same coefficients, and is faster in two ways. Its loop has one unpredictable branch
 * per block. And where the file has restart markers, it steps over what the crop does not need.
 * It accepts only regular data: on anything else it raises an error, and jpeg.c asks libjpeg. */
#include "kernel.h"
#include <stdio.h>

#include <jpeglib.h>
#include <jerror.h>

/* The head of libjpeg's private struct of this name, the same from 6b to libjpeg-turbo 3. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
};
#define LAYOUT_IS_KNOWN (LIBJPEG_TURBO_VERSION_NUMBER < 4000000)

enum {
    LOOKUP_BITS = 10,
    END_OF_BLOCK = 64, /* as a run, it ends the block's loop */
    MAX_MCU_BYTES = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 + 16,
};

typedef struct {
    uint8_t bits, code_bits, value_shift, run; /* `bits` counts code and value; 0 is "longer" */
} Symbol;

typedef struct {
    JHUFF_TBL source; /* a dataset's files share their tables, so keep what was built */
    Symbol lookup[1 << LOOKUP_BITS];
    int32_t limit[17], base[17]; /* by length: the first code past it, and a code's place in `source` */
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* left-aligned */
    unsigned count;
} Bits;

struct Huffman {
    Table tables[2][NUM_HUFF_TBLS]; /* DC, then AC */
    const Table *block_tables[D_MAX_BLOCKS_IN_MCU][2];
    const uint8_t *input, *input_end;
    Scratch segment; /* the data between two restart markers, without stuffed zeros */
    size_t segment_bits;
    Bits reader;
    unsigned dc[MAX_COMPS_IN_SCAN];
    unsigned row, column, first_row, end_column; /* in MCUs */
    unsigned until_restart, restarts;
    bool row_segments; /* each row of MCUs is a segment, so rows and their ends can be skipped */
};

/* Zigzag order. A run past the block's end lands on its last coefficient, as in libjpeg. */
static const uint8_t PLACE[2 * DCTSIZE2] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, [63 ... 127] = 63};

static Symbol symbol_for(int code_bits, int value) {
    int size = value & 15, run = value >> 4;
    return (Symbol){code_bits + size, code_bits, 63 - size, size || run == 15 ? run : END_OF_BLOCK};
}

/* libjpeg has already refused a table with too many codes. */
static const Table *build_table(Table *table, const JHUFF_TBL *source) {
    if (!memcmp(&table->source, source, offsetof(JHUFF_TBL, huffval) + sizeof source->huffval))
        return table;
    table->source = *source;
    memset(table->lookup, 0, sizeof table->lookup);
    for (int length = 1, code = 0, index = 0; length <= 16; length++, code *= 2) {
        table->base[length] = index - code;
        for (int n = 0; n < source->bits[length]; n++, code++, index++)
            for (int spare = LOOKUP_BITS - length, i = 0; spare >= 0 && i < 1 << spare; i++)
                table->lookup[code << spare | i] = symbol_for(length, source->huffval[index]);
        table->limit[length] = code;
    }
    return table;
}

static Symbol long_symbol(j_decompress_ptr info, const Table *table, uint64_t bits) {
    for (int length = LOOKUP_BITS + 1; length <= 16; length++) {
        int32_t code = bits >> (64 - length);
        if (code < table->limit[length])
            return symbol_for(length, table->source.huffval[table->base[length] + code]);
    }
    ERREXIT(info, JWRN_HUFF_BAD_CODE);
    return (Symbol){0};
}

INLINE void refill(Bits *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

/* Returns the next coefficient, and the zeros before it in `run`. */
INLINE int read_value(j_decompress_ptr info, Bits *reader, const Table *table, unsigned *run) {
    /* A symbol leaves at least 25 bits, so the look-up need not wait for the refill. */
    Symbol symbol = table->lookup[reader->bits >> (64 - LOOKUP_BITS)];
    refill(reader);
    if (__builtin_expect(!symbol.bits, 0)) symbol = long_symbol(info, table, reader->bits);
    uint64_t value = reader->bits << symbol.code_bits;
    reader->bits <<= symbol.bits;
    reader->count -= symbol.bits;
    *run = symbol.run;
    uint64_t negative = (value >> 63) - 1; /* a leading 0 means the complement of a magnitude */
    return (int)((((value ^ negative) >> 1 >> symbol.value_shift) ^ negative) - negative);
}

/* Step to the end of the next segment, and make it the one being read if it is `wanted`. */
static void next_segment(j_decompress_ptr info, Huffman *self, bool wanted) {
    const uint8_t *in = self->input, *end = self->input_end;
    if (self->restarts++) {
        if (end - in < 2 || in[1] != JPEG_RST0 + (self->restarts - 2) % 8) ERREXIT(info, JWRN_MUST_RESYNC);
        in += 2;
    }
    uint8_t *start = self->segment.data, *out = start;
    for (bool stuffed = true; stuffed;) {
        const uint8_t *mark = memchr(in, 0xff, end - in);
        stuffed = mark && end - mark > 1 && mark[1] == 0;
        size_t size = (mark ? mark : end) - in + stuffed;
        if (wanted) out = (uint8_t *)memcpy(out, in, size) + size;
        in += size + stuffed;
    }
    self->input = in;
    self->segment_bits = 8 * (size_t)(out - start);
    self->reader = (Bits){start, 0, 0};
    refill(&self->reader);
    memset(self->dc, 0, sizeof self->dc);
    self->until_restart = info->restart_interval ? info->restart_interval : UINT32_MAX;
}

/* `blocks` are zeroed, or NULL where libjpeg is skipping rows. */
INLINE boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Huffman *self = info->client_data;
    bool wanted = !self->row_segments || (self->row >= self->first_row && self->column < self->end_column);
    if (!self->until_restart) next_segment(info, self, wanted);
    self->until_restart--;
    if (++self->column == info->MCUs_per_row) self->column = 0, self->row++;
    if (!wanted) return TRUE;

    Bits reader = self->reader;
    JBLOCK discarded;
    for (int b = 0; b < info->blocks_in_MCU; b++) {
        JCOEF *block = blocks ? *blocks[b] : discarded;
        const Table *ac = self->block_tables[b][1];
        unsigned run, *dc = &self->dc[info->MCU_membership[b]];
        block[0] = (JCOEF)(*dc += read_value(info, &reader, self->block_tables[b][0], &run));
        for (size_t k = 1; k < DCTSIZE2; k++) {
            int value = read_value(info, &reader, ac, &run);
            block[PLACE[k += run]] = value;
        }
    }
    self->reader = reader;
    /* The segment is followed by room for one MCU, so one check for each is enough. */
    if (8 * (size_t)(reader.next - (uint8_t *)self->segment.data) - reader.count > self->segment_bits)
        ERREXIT(info, JWRN_HIT_MARKER);
    return TRUE;
}

static boolean decode_mcu_portable(j_decompress_ptr info, JBLOCKROW *blocks) { return decode_mcu(info, blocks); }
#ifdef SIMD
SIMD static boolean decode_mcu_bmi2(j_decompress_ptr info, JBLOCKROW *blocks) { return decode_mcu(info, blocks); }
#endif

/* Call when a single-scan decode has just started. Pixels above `top` and from `right` on may be
 * left undecoded. Returns whether it took over. */
bool huffman_take_over(Huffman **huffman, j_decompress_ptr info, int top, int right) {
    bool baseline_scan = info->Ss == 0 && info->Se == DCTSIZE2 - 1 && info->entropy->decode_mcu;
    if (!LAYOUT_IS_KNOWN || !baseline_scan || info->data_precision != 8) return false;
    Huffman *self = *huffman ? *huffman : (*huffman = calloc(1, sizeof *self));
    if (!self || !reserve(&self->segment, info->src->bytes_in_buffer + MAX_MCU_BYTES)) return false;
    for (int b = 0; b < info->blocks_in_MCU; b++) {
        const jpeg_component_info *component = info->cur_comp_info[info->MCU_membership[b]];
        int dc = component->dc_tbl_no, ac = component->ac_tbl_no;
        self->block_tables[b][0] = build_table(&self->tables[0][dc], info->dc_huff_tbl_ptrs[dc]);
        self->block_tables[b][1] = build_table(&self->tables[1][ac], info->ac_huff_tbl_ptrs[ac]);
    }
    bool interleaved = info->comps_in_scan > 1;
    int mcu_width = DCTSIZE * (interleaved ? info->max_h_samp_factor : 1);
    int mcu_height = DCTSIZE * (interleaved ? info->max_v_samp_factor : 1);
    self->first_row = top / mcu_height;
    self->end_column = (right + mcu_width - 1) / mcu_width;
    self->row_segments = info->restart_interval == info->MCUs_per_row;
    self->row = self->column = self->until_restart = self->restarts = 0;
    self->input = info->src->next_input_byte;
    self->input_end = self->input + info->src->bytes_in_buffer;
    info->client_data = self;
    info->entropy->decode_mcu = decode_mcu_portable;
#ifdef SIMD
    if (use_simd) info->entropy->decode_mcu = decode_mcu_bmi2;
#endif
    return true;
}

void huffman_free(Huffman *huffman) {
    if (huffman) free(huffman->segment.data);
    free(huffman);
}
