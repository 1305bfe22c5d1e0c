/* Writes a JPEG again from its coefficients, as one sequential scan with restart markers.
 *
 * libjpeg can do that too, but takes twice as long. So it only reads what entropy.c does not:
 * progressive and arithmetic coding, several scans, and data that is not regular. */
#include "scan.h"
#include <setjmp.h>

#include <jerror.h>

#define IRREGULAR "the JPEG is irregular"

enum { SOF0 = 0xC0, SOF1 = 0xC1, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };

enum {
    VALUES = 1 << 16,
    RUNS = 16,
    LENGTH_BITS = 5,
    SMOOTHED = 10, /* libjpeg makes up so many coefficients, where a progressive file lacks bits */
    HEADER_BYTES = 2048,
    STRETCH_BYTES = 4096,
    MCU_BYTES = C_MAX_BLOCKS_IN_MCU * BLOCK_SIZE * sizeof(uint32_t),
};

/* A symbol's bits and its value's, then their number in LENGTH_BITS. 0 if there is no such code. */
typedef uint32_t Code;

/* By a value's 16 bits, and by the run of zeros before it. Few of its pages are ever touched. */
typedef struct {
    JHUFF_TBL dc_table, ac_table;
    Code dc[VALUES], ac[VALUES][RUNS];
} Codebook;

typedef struct {
    uint8_t *next;
    uint64_t pending; /* its last `count` bits start the next byte */
    unsigned count;
} Bits;

struct Rewriter {
    struct jpeg_decompress_struct info; /* first, so that callbacks can find the rest */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Entropy *entropy;
    jvirt_barray_ptr *arrays; /* libjpeg's coefficients, or NULL while `entropy` reads them */
    int across, down, blocks; /* MCUs in the picture, and blocks in each */
    uint8_t components[C_MAX_BLOCKS_IN_MCU];
    int16_t gathered[C_MAX_BLOCKS_IN_MCU][BLOCK_SIZE];
    uint8_t stretch[STRETCH_BYTES + MCU_BYTES]; /* of the scan, before its zeros are stuffed */
    uint8_t *out;
    size_t size, capacity;
    Codebook books[2]; /* for the first component, and for the others */
};

static void on_error(j_common_ptr info) {
    longjmp(((Rewriter *)info)->escape, 1);
}

/* Spare bytes before a marker leave the coefficients whole. Other flaws may not. */
static void on_message(j_common_ptr info, int level) {
    if (level < 0 && info->err->msg_code != JWRN_EXTRANEOUS_DATA)
        on_error(info);
}

static void fill_codes(Code *codes, int runs, const JHUFF_TBL *table) {
    for (int length = 1, code = 0, index = 0; length <= 16; length++, code *= 2) {
        for (int n = table->bits[length]; n > 0; n--, code++, index++) {
            int run = table->huffval[index] >> 4;
            int size = table->huffval[index] & 15;
            for (int bits = 0; bits < 1 << size; bits++) {
                int value = 2 * bits < 1 << size ? bits + 1 - (1 << size) : bits;
                codes[(uint16_t)value * runs + run] =
                    (Code)(code << size | bits) << LENGTH_BITS | (length + size);
            }
        }
    }
}

/* All files get the standard's tables, so a reader builds its look-ups once. A file's own best
 * would save 5% of its bytes, and take a second pass. */
static void fill_books(Rewriter *self) {
    struct jpeg_compress_struct defaults = {.err = &self->errors};
    jpeg_create_compress(&defaults);
    defaults.in_color_space = JCS_RGB;
    jpeg_set_defaults(&defaults);
    for (int i = 0; i < 2; i++) {
        Codebook *book = &self->books[i];
        book->dc_table = *defaults.dc_huff_tbl_ptrs[i];
        book->ac_table = *defaults.ac_huff_tbl_ptrs[i];
        fill_codes(book->dc, 1, &book->dc_table);
        fill_codes((Code *)book->ac, RUNS, &book->ac_table);
    }
    jpeg_destroy_compress(&defaults);
}

static void make_room(Rewriter *self, size_t more) {
    if (self->size + more <= self->capacity)
        return;
    uint8_t *larger = realloc(self->out, 2 * (self->size + more));
    if (!larger)
        ERREXIT(&self->info, JERR_OUT_OF_MEMORY);
    self->out = larger;
    self->capacity = 2 * (self->size + more);
}

static void put_byte(Rewriter *self, int byte) {
    self->out[self->size++] = byte;
}

static void put_word(Rewriter *self, int word) {
    put_byte(self, word >> 8);
    put_byte(self, word);
}

static void start_segment(Rewriter *self, int marker, int length) {
    put_word(self, 0xFF00 | marker);
    put_word(self, 2 + length);
}

/* Returns whether a baseline file can hold it. */
static bool put_quantisers(Rewriter *self, int number, const JQUANT_TBL *table) {
    bool wide = false;
    for (int i = 0; i < BLOCK_SIZE; i++)
        wide |= table->quantval[i] > UINT8_MAX;
    start_segment(self, DQT, 1 + (BLOCK_SIZE << wide));
    put_byte(self, wide << 4 | number);
    for (int i = 0; i < BLOCK_SIZE; i++)
        (wide ? put_word : put_byte)(self, table->quantval[ZIGZAG[i]]);
    return !wide;
}

static void put_huffman_table(Rewriter *self, int name, const JHUFF_TBL *table) {
    int count = 0;
    for (int length = 1; length <= 16; length++)
        count += table->bits[length];
    start_segment(self, DHT, 1 + 16 + count);
    put_byte(self, name);
    for (int length = 1; length <= 16; length++)
        put_byte(self, table->bits[length]);
    for (int i = 0; i < count; i++)
        put_byte(self, table->huffval[i]);
}

/* Between scans, a table's number may pass to another table. libjpeg keeps each component's own. */
static const JQUANT_TBL *quantisers_of(const Rewriter *self, int component) {
    const jpeg_component_info *part = &self->info.comp_info[component];
    return self->arrays ? part->quant_table : self->info.quant_tbl_ptrs[part->quant_tbl_no];
}

static void put_header(Rewriter *self, int interval) {
    Header *header = &self->info;
    int count = header->num_components;
    int numbers[MAX_CHANNELS];
    bool is_baseline = true;
    make_room(self, HEADER_BYTES);
    for (int i = 0; i < count; i++) {
        const JQUANT_TBL *table = quantisers_of(self, i);
        if (i && header->comp_info[i].quant_tbl_no == header->comp_info[i - 1].quant_tbl_no &&
            !memcmp(table, quantisers_of(self, i - 1), sizeof table->quantval))
            numbers[i] = numbers[i - 1];
        else
            is_baseline &= put_quantisers(self, numbers[i] = i, table);
    }
    start_segment(self, is_baseline ? SOF0 : SOF1, 6 + 3 * count);
    put_byte(self, 8);
    put_word(self, header->image_height);
    put_word(self, header->image_width);
    put_byte(self, count);
    for (int i = 0; i < count; i++) {
        const jpeg_component_info *part = &header->comp_info[i];
        put_byte(self, part->component_id); /* without a marker, these tell RGB from YCbCr */
        put_byte(self, count == 1 ? 0x11 : part->h_samp_factor << 4 | part->v_samp_factor);
        put_byte(self, numbers[i]);
    }
    for (int i = 0; i < MIN(count, 2); i++) {
        put_huffman_table(self, i, &self->books[i].dc_table);
        put_huffman_table(self, 0x10 | i, &self->books[i].ac_table);
    }
    start_segment(self, DRI, 2);
    put_word(self, interval);
    start_segment(self, SOS, 4 + 2 * count);
    put_byte(self, count);
    for (int i = 0; i < count; i++)
        put_word(self, header->comp_info[i].component_id << 8 | (i ? 0x11 : 0));
    put_word(self, BLOCK_SIZE - 1); /* from the first coefficient to the last */
    put_byte(self, 0);
}

INLINE uint64_t big_endian(uint64_t word) {
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(word) : word;
}

INLINE void add_code(Bits *bits, Code code) {
    unsigned length = code % (1 << LENGTH_BITS);
    bits->pending = bits->pending << length | code >> LENGTH_BITS;
    bits->count += length;
}

/* After at most two codes. It writes eight bytes, as a branch for a full word would be
 * mispredicted. */
INLINE void flush(Bits *bits) {
    uint64_t word = big_endian(bits->pending << (-bits->count & 63));
    memcpy(bits->next, &word, sizeof word);
    bits->next += bits->count / 8;
    bits->count %= 8;
}

INLINE void put_code(Bits *bits, Code code) {
    add_code(bits, code);
    flush(bits);
}

/* A bit for each coefficient that is not zero. */
static inline uint64_t nonzeros(const int16_t *block) {
    uint8_t flags[BLOCK_SIZE];
    uint64_t mask = 0;
    for (int i = 0; i < BLOCK_SIZE; i++)
        flags[i] = block[i] != 0;
    for (int i = 0; i < BLOCK_SIZE; i += 8) {
        uint64_t eight;
        memcpy(&eight, flags + i, sizeof eight);
        eight = __builtin_bswap64(big_endian(eight));
        mask |= eight * 0x0102040810204080 >> 56 << i; /* the product gathers each byte's bit */
    }
    return mask;
}

#if defined(__x86_64__)
SIMD static inline uint64_t nonzeros_with_avx2(const int16_t *block) {
    uint64_t zeros = 0;
    for (int i = 0; i < 2; i++) {
        const __m256i *values = (const __m256i *)block + 2 * i;
        __m256i bytes =
            _mm256_packs_epi16(_mm256_loadu_si256(values), _mm256_loadu_si256(values + 1));
        bytes = _mm256_cmpeq_epi8(_mm256_permute4x64_epi64(bytes, 0xD8), _mm256_setzero_si256());
        zeros |= (uint64_t)(uint32_t)_mm256_movemask_epi8(bytes) << 32 * i;
    }
    return ~zeros;
}
#endif

/* Adds the first coefficient that is `left`, and the zeros from `next` to it. */
INLINE bool add_coefficient(Bits *bits, const Code (*codes)[RUNS], const int16_t *block,
                            uint64_t *left, size_t *next) {
    size_t place = (unsigned)__builtin_ctzll(*left);
    size_t run = place - *next;
    for (; __builtin_expect(run >= RUNS, 0); run -= RUNS)
        put_code(bits, codes[0][RUNS - 1]);
    Code code = codes[(uint16_t)block[place]][run];
    add_code(bits, code);
    *left &= *left - 1;
    *next = place + 1;
    return code;
}

/* False if a value is too large for a baseline file. */
INLINE bool put_block(Bits *bits, const Codebook *book, const int16_t *block, uint64_t mask,
                      int difference) {
    uint64_t left = mask & ~1ull;
    size_t next = 1;
    if (abs(difference) >> MAX_VALUE_BITS)
        return false;
    add_code(bits, book->dc[(uint16_t)difference]);
    while (left) {
        if (!add_coefficient(bits, book->ac, block, &left, &next))
            return false;
        flush(bits);
        if (left && !add_coefficient(bits, book->ac, block, &left, &next))
            return false;
    }
    put_code(bits, book->ac[0][0] & -(next < BLOCK_SIZE)); /* its end, unless it is full */
    return true;
}

/* Moves the whole bytes of `stretch` to the file, and leaves room for a marker. */
static void put_stretch(Rewriter *self, const uint8_t *end) {
    make_room(self, 2 * (end - self->stretch) + 2);
    for (const uint8_t *at = self->stretch; at < end;) {
        const uint8_t *mark = memchr(at, 0xFF, end - at);
        size_t size = (mark ? mark + 1 : end) - at;
        memcpy(self->out + self->size, at, size);
        self->size += size;
        at += size;
        if (mark)
            put_byte(self, 0);
    }
}

/* An MCU's blocks from libjpeg, in the stored order. */
static const int16_t *gather_mcu(Rewriter *self, int mcu) {
    j_decompress_ptr info = &self->info;
    int16_t (*block)[BLOCK_SIZE] = self->gathered;
    for (int i = 0; i < info->num_components; i++) {
        int across = self->blocks == 1 ? 1 : info->comp_info[i].h_samp_factor;
        int down = self->blocks == 1 ? 1 : info->comp_info[i].v_samp_factor;
        JBLOCKARRAY rows = info->mem->access_virt_barray((j_common_ptr)info, self->arrays[i],
                                                         mcu / self->across * down, down, FALSE);
        for (int n = 0; n < across * down; n++, block++) {
            const JCOEF *values = rows[n / across][mcu % self->across * across + n % across];
            for (int k = 0; k < BLOCK_SIZE; k++)
                (*block)[k] = values[ZIGZAG[k]];
        }
    }
    return *self->gathered;
}

INLINE bool put_scan(Rewriter *self, int interval, uint64_t (*mask_of)(const int16_t *)) {
    Bits bits = {self->stretch};
    for (int mcu = 0, total = self->across * self->down, restarts = 0; mcu < total; restarts++) {
        int last_dc[MAX_CHANNELS] = {0};
        for (int end = MIN(mcu + interval, total), count; mcu < end; mcu++) {
            const int16_t *block =
                self->arrays ? gather_mcu(self, mcu) : entropy_mcus(self->entropy, mcu, &count);
            if (!block)
                return false;
            /* All at once, or each would wait for the mispredicted end of the block before. */
            uint64_t masks[C_MAX_BLOCKS_IN_MCU];
            for (int i = 0; i < self->blocks; i++)
                masks[i] = mask_of(block + i * BLOCK_SIZE);
            for (int i = 0; i < self->blocks; i++, block += BLOCK_SIZE) {
                int part = self->components[i];
                if (!put_block(&bits, &self->books[part > 0], block, masks[i],
                               *block - last_dc[part]))
                    return false;
                last_dc[part] = *block;
            }
            if (bits.next > self->stretch + STRETCH_BYTES) {
                put_stretch(self, bits.next);
                bits.next = self->stretch;
            }
        }
        unsigned ones = -bits.count % 8;
        put_code(&bits, ((1 << ones) - 1) << LENGTH_BITS | ones);
        put_stretch(self, bits.next);
        bits.next = self->stretch;
        put_word(self, 0xFF00 | (mcu < total ? JPEG_RST0 + restarts % 8 : JPEG_EOI));
    }
    return true;
}

#if defined(__x86_64__)
SIMD static bool put_scan_with_avx2(Rewriter *self, int interval) {
    return put_scan(self, interval, nonzeros_with_avx2);
}
#endif

static bool put_file(Rewriter *self, int interval) {
    self->size = 0;
    put_header(self, interval);
#if defined(__x86_64__)
    if (use_simd)
        return put_scan_with_avx2(self, interval);
#endif
    return put_scan(self, interval, nonzeros);
}

/* False unless one scan can hold the components, and libjpeg can make pixels of them. */
static bool lay_out(Rewriter *self) {
    Header *header = &self->info;
    bool grey = header->num_components == 1;
    int across = grey ? 1 : header->max_h_samp_factor;
    int down = grey ? 1 : header->max_v_samp_factor;
    if (header->data_precision != 8 || !(grey || header->num_components == MAX_CHANNELS))
        return false;
    self->across = divide_up(header->image_width, BLOCK_SIDE * across);
    self->down = divide_up(header->image_height, BLOCK_SIDE * down);
    self->blocks = 0;
    for (int i = 0; i < header->num_components; i++) {
        const jpeg_component_info *part = &header->comp_info[i];
        int blocks = grey ? 1 : part->h_samp_factor * part->v_samp_factor;
        if (self->blocks + blocks > C_MAX_BLOCKS_IN_MCU ||
            (!grey && (across % part->h_samp_factor || down % part->v_samp_factor))) {
            return false;
        }
        memset(self->components + self->blocks, i, blocks);
        self->blocks += blocks;
    }
    return true;
}

/* False unless the coefficients alone make the pixels. */
static bool read_by_libjpeg(Rewriter *self) {
    j_decompress_ptr info = &self->info;
    self->arrays = jpeg_read_coefficients(info);
    for (int i = 0; i < info->num_components; i++) {
        if (!info->comp_info[i].quant_table) /* it was in no scan */
            return false;
        for (int k = 0; info->progressive_mode && k < SMOOTHED; k++)
            if (info->coef_bits[i][k])
                return false;
    }
    return true;
}

static const char *attempt(Rewriter *self, const Source *source, int interval) {
    j_decompress_ptr info = &self->info;
    if (setjmp(self->escape))
        return self->errors.msg_code == JERR_OUT_OF_MEMORY ? NO_MEMORY : IRREGULAR;
    if (!*self->books->dc)
        fill_books(self);
    jpeg_create_decompress(info);
    jpeg_mem_src(info, source->data, source->size);
    jpeg_read_header(info, TRUE);
    if (info->image_width != (JDIMENSION)source->width ||
        info->image_height != (JDIMENSION)source->height) {
        return WRONG_SIZE;
    }
    if (!lay_out(self))
        return IRREGULAR;
    int mcus = interval ? interval : self->across;
    self->arrays = NULL;
    if (is_plain_scan(info, MAX_BLOCKS)) {
        Grid grid = grid_under(info, (Span){0, source->width}, (Span){0, source->height});
        if (!entropy_start(self->entropy, info, &grid, NULL))
            return NO_MEMORY;
        if (put_file(self, mcus) && entropy_ends_well(self->entropy))
            return NULL;
    }
    return read_by_libjpeg(self) && put_file(self, mcus) ? NULL : IRREGULAR;
}

Rewriter *rewriter_new(void) {
    Rewriter *self = calloc(1, sizeof *self);
    if (!self || !(self->entropy = entropy_new())) {
        free(self);
        return NULL;
    }
    self->info.err = jpeg_std_error(&self->errors);
    self->errors.error_exit = on_error;
    self->errors.emit_message = on_message;
    return self;
}

/* `source` becomes the new file from its tables on, which lasts until the next call. It has a
 * restart marker every `interval` MCUs, or with 0, after each row of them. */
const char *rewrite_jpeg(Rewriter *self, Source *source, int interval) {
    const char *error = attempt(self, source, interval);
    jpeg_destroy_decompress(&self->info);
    if (!error) {
        source->data = self->out;
        source->size = self->size;
    }
    return error;
}
