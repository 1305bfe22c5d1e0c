/* Huffman decoding, where most of a decode's time goes.
 *
 * A symbol cannot be looked up before the one ahead of it is, which leaves a processor mostly idle.
 * So one loop takes turns among several independent streams. Nothing in it branches on the data,
 * not even a block's end: a stream's place in its MCU picks the table, and the symbol moves the
 * place. */
#include "scan.h"

enum {
    STEPS_PER_LOAD = 3,
#ifndef LEAST_PAIRED     /* the fuzzer's files are small */
    LEAST_PAIRED = 4096, /* bytes of a scan that repay building a table of pairs */
#endif
};

const uint8_t ZIGZAG[BLOCK_SIZE] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                    12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                    35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                    58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* The step for a code. The bit after the code says whether its value is `positive`. */
static Step step_for(const Table *table, int length, int code, bool positive) {
    int meaning = table->source.huffval[table->base[length] + code];
    int size = meaning & 15;
    int run = meaning >> 4;
    if (size > MAX_VALUE_BITS)
        return (Step){0};
    int bias = -(code << size) - (positive ? 0 : (1 << size) - 1);
    Step step = {
        .bias = bias, .bits = length + size, .shift = 64 - length - size, .advance = run + 1};
    if (table->kind > 0) {
        step.bias += DC_TAG;
        step.advance = table->kind;
    } else if (!size && run < 15) {
        step.fill = BLOCK_SIZE - 1;
        step.advance = 1;
    }
    return step;
}

/* Two symbols as one step. `prefix` is all the bits of the first. */
static Step led_by(Step step, const Step *lead, int prefix) {
    step.lead = prefix + lead->bias;
    step.bias -=
        prefix << step.bits; /* it now lies above the second's bits; all this is modulo 16 bits */
    step.bits += lead->bits;
    step.shift -= lead->bits;
    step.advance += !step.fill; /* a block's end is where it was */
    return step;
}

/* Fills in the steps whose index starts with the `lead->bits` bits of `prefix`: those of a whole
 * symbol that goes first, or none. */
static void fill_lookup(Table *table, const Step *lead, int prefix) {
    int room = LOOKUP_BITS - lead->bits;
    Step *next = table->lookup + (prefix << room);
    for (int length = 1, code = 0; length < room; length++, code *= 2) {
        for (; code << (16 - length) < table->limit[length]; code++) {
            for (int positive = 0; positive < 2; positive++) {
                Step step = step_for(table, length, code, positive);
                Step *end = next + (1 << (room - 1 - length));
                bool fits = step.bits && step.bits + lead->bits <= LOADED_BITS / STEPS_PER_LOAD;
                if (lead->bits)
                    step = led_by(step, lead, prefix);
                while (fits && next < end)
                    *next++ = step;
                next = end;
            }
        }
    }
}

static const Table *build_table(Table *table, const JHUFF_TBL *source, int kind) {
    if (table->kind == kind &&
        !memcmp(&table->source, source, offsetof(JHUFF_TBL, huffval) + sizeof source->huffval)) {
        return table;
    }
    table->source = *source;
    table->kind = kind;
    for (int length = 1, code = 0, index = 0; length <= 16; length++, code *= 2) {
        table->base[length] = index - code;
        index += source->bits[length];
        code += source->bits[length];
        table->limit[length] = code << (16 - length);
    }
    memset(table->lookup, 0, sizeof table->lookup);
    fill_lookup(table, &(Step){0}, 0);
    for (int index = 0; kind == PAIRED_AC && index < 1 << LOOKUP_BITS; index++) {
        Step lead = table->lookup[index];
        if (!lead.bits || lead.bits >= LOOKUP_BITS - 1 || lead.advance != 1 || lead.fill)
            continue;
        fill_lookup(table, &lead, index >> (LOOKUP_BITS - lead.bits));
        index += (1 << (LOOKUP_BITS - lead.bits)) - 1;
    }
    return table;
}

void huffman_start(Huffman *self, Header *header, const Grid *grid,
                   const uint8_t order[BLOCK_SIZE]) {
    self->mcu_size = grid->size;
    self->as_stored = !order;
    for (int i = 0; order && i < MAX_MCU_SIZE; i++) {
        int k = i % BLOCK_SIZE;
        int before = (k + BLOCK_SIZE - 1) % BLOCK_SIZE;
        self->store_at[i] = self->coefficients + order[ZIGZAG[k]] - k;
        self->store_before[i] = self->coefficients + order[ZIGZAG[before]] - before - 1;
    }
    for (int i = 0; i < grid->gap + 1; i++)
        self->table_at[i] = &self->none;
    for (int block = 0; block < grid->blocks; block++) {
        const jpeg_component_info *part = &header->comp_info[grid->components[block]];
        const JHUFF_TBL *dc = header->dc_huff_tbl_ptrs[part->dc_tbl_no];
        const JHUFF_TBL *ac = header->ac_huff_tbl_ptrs[part->ac_tbl_no];
        const Table **tables = self->table_at + grid->gap + block * BLOCK_SIZE;
        const Table *single = build_table(&self->single_ac[part->ac_tbl_no], ac, SINGLE_AC);
        const Table *usual = single;
        if (header->src->bytes_in_buffer >= LEAST_PAIRED)
            usual = build_table(&self->paired_ac[part->ac_tbl_no], ac, PAIRED_AC);
        for (int k = 1; k < BLOCK_SIZE - 1; k++)
            tables[k] = usual;
        /* What follows the last coefficient is for another table. */
        tables[BLOCK_SIZE - 1] = single;
        if (block) {
            tables[0] = build_table(&self->dc[part->dc_tbl_no], dc, 1);
        } else {
            self->table_at[0] =
                build_table(&self->first_dc, dc, grid->gap + 1); /* it leaps the gap */
        }
    }
    for (int i = grid->size; i < MAX_MCU_SIZE; i++)
        self->table_at[i] = self->table_at[i - grid->size];
}

/* The bits from `bit` on, and then a one, whose place tells how many are used up. */
INLINE uint64_t bits_at(const uint8_t *data, size_t bit) {
    uint64_t word;
    memcpy(&word, data + bit / 8, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return (word | 1) << bit % 8;
}

/* Where those bits have got to, since they were loaded at `bit`. */
INLINE size_t bit_reached(size_t bit, uint64_t bits) {
    return (bit & -8) + __builtin_ctzll(bits);
}

/* Returns the next place. */
INLINE size_t take(Huffman *self, const Step *step, uint64_t bits, size_t place, bool as_stored) {
    size_t next = (place | step->fill) + step->advance;
    int16_t value = (bits >> step->shift) + step->bias;
    if (as_stored) {
        self->coefficients[place] = step->lead;
        self->coefficients[next - 1] = value;
    } else {
        self->store_at[place % MAX_MCU_SIZE][place] = step->lead;
        self->store_before[next % MAX_MCU_SIZE][next] = value;
    }
    return next;
}

/* Nonsense is no error here, as a lane may have started at a guess. It ends the block, and marks
 * it. */
INLINE void take_rare_symbol(Huffman *self, const uint8_t *data, Lane *lane) {
    const Table *table = self->table_at[lane->place % MAX_MCU_SIZE];
    uint64_t bits = bits_at(data, lane->bit);
    int length = 1; /* without a branch for each, which would be mispredicted */
    for (int i = 1; i <= 16; i++)
        length += (int32_t)(bits >> 48) >= table->limit[i];
    Step step = table->kind && length <= 16
                    ? step_for(table, length, bits >> (64 - length), bits << length >> 63)
                    : (Step){0};
    if (!step.bits) {
        self->coefficients[lane->place & -BLOCK_SIZE] = 0;
        step = (Step){.bits = 1, .shift = 63, .fill = BLOCK_SIZE - 1, .advance = 1};
    }
    lane->bit += step.bits;
    lane->place = take(self, &step, bits, lane->place, self->as_stored);
}

/* Until a lane reaches either of its ends, or a rare symbol, in which case it is returned. Taking
 * that symbol in this loop would cost it its registers. */
INLINE Lane *run_together(Huffman *self, const uint8_t *data, Lane *lanes, int count,
                          bool as_stored) {
    size_t places[LANES];
    uint64_t bits[LANES];
    Lane *rare = NULL;
    for (int i = 0; i < count; i++) {
        places[i] = lanes[i].place;
        bits[i] = bits_at(data, lanes[i].bit);
    }
    for (;;) {
#pragma GCC unroll 8
        for (int turn = 0; turn < STEPS_PER_LOAD; turn++) {
#pragma GCC unroll 8
            for (int i = 0; i < count; i++) {
                const Step *step = &self->table_at[places[i] % MAX_MCU_SIZE]
                                        ->lookup[bits[i] >> (64 - LOOKUP_BITS)];
                size_t used = step->bits;
                if (__builtin_expect(!used, 0)) {
                    rare = lanes + i;
                    goto stop;
                }
                places[i] = take(self, step, bits[i], places[i], as_stored);
                bits[i] <<= used;
                if (__builtin_expect(places[i] >= lanes[i].end_place, 0))
                    goto stop;
                if (turn == STEPS_PER_LOAD - 1) {
                    size_t bit = bit_reached(lanes[i].bit, bits[i]);
                    if (__builtin_expect(bit >= lanes[i].end_bit, 0))
                        goto stop;
                    bits[i] = bits_at(data, lanes[i].bit = bit);
                }
            }
        }
    }
stop:
    for (int i = 0; i < count; i++) {
        lanes[i].bit = bit_reached(lanes[i].bit, bits[i]);
        lanes[i].place = places[i];
    }
    return rare;
}

INLINE void run_in_turns(Huffman *self, const uint8_t *data, Lane *next, Lane *end,
                         bool as_stored) {
    Lane *homes[LANES];
    Lane *lanes = self->running;
    for (int count = 0;;) {
        for (; count < LANES && next < end; count++)
            lanes[count] = *(homes[count] = next++);
        Lane *rare;
        switch (count) { /* a constant keeps the lanes in registers */
        case 0:
            return;
        case 1:
            rare = run_together(self, data, lanes, 1, as_stored);
            break;
        case 2:
            rare = run_together(self, data, lanes, 2, as_stored);
            break;
        case 3:
            rare = run_together(self, data, lanes, 3, as_stored);
            break;
        default:
            rare = run_together(self, data, lanes, LANES, as_stored);
        }
        if (rare)
            take_rare_symbol(self, data, rare);
        for (int i = count - 1; i >= 0; i--) {
            Lane *lane = lanes + i;
            if (lane->bit >= lane->end_bit) {
                lane->end_place =
                    MIN(lane->end_place, (lane->place + self->mcu_size - 1) & -self->mcu_size);
                lane->end_bit = SIZE_MAX;
            }
            if (lane->place >= lane->end_place) {
                *homes[i] = *lane;
                *lane = lanes[--count];
                homes[i] = homes[count];
            }
        }
    }
}

INLINE void run_all(Huffman *self, const uint8_t *data, Lane *next, Lane *end) {
    if (self->as_stored)
        run_in_turns(self, data, next, end, true);
    else
        run_in_turns(self, data, next, end, false);
}

#ifdef __x86_64__
SIMD static void run_with_bmi2(Huffman *self, const uint8_t *data, Lane *lanes, int count) {
    run_all(self, data, lanes, lanes + count);
}
#endif

/* A lane's coefficients must start as zeros. It notices `end_bit` up to LOADED_BITS late, and then
 * ends its MCU. On irregular data it may write part of a block past `end_place`. */
void huffman_run(Huffman *self, const uint8_t *data, Lane *lanes, int count) {
#ifdef __x86_64__
    if (use_simd)
        return run_with_bmi2(self, data, lanes, count);
#endif
    run_all(self, data, lanes, lanes + count);
}
