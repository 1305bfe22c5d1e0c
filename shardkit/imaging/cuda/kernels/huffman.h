/* Reads MCUs from any place in a picture's bits. A batch waits for the thread that reads the most
 * symbols, so what counts here is the time from one symbol to the next. */
#include "round.h"

#ifndef COUNT_SYMBOL /* kernel/emulate.c counts them */
#define COUNT_SYMBOL()
#endif

/* A symbol is packed as: the bits of its code and value | its value's bits << 5 | advance << 9. */
enum { END_OF_BLOCK = BLOCK_SIZE + 1, NOT_FOUND = END_OF_BLOCK << 9 };

/* The symbol that these 16 bits start with, if its code has at most `longest` of them. */
INLINE uint32_t find_symbol(const HuffmanCode *code, bool is_ac, uint32_t bits, int longest) {
    for (int length = 1, first = 0, index = 0; length <= longest; length++) {
        int count = code->counts[length - 1];
        int number = (int)(bits >> (16 - length)) - first;
        if (number < count) {
            int value = code->values[index + number];
            int size = value & 15;
            int run = value >> 4;
            return (length + size) | size << 5 |
                   (is_ac && !size && run < 15 ? END_OF_BLOCK : run + 1) << 9;
        }
        index += count;
        first = 2 * (first + count);
    }
    return NOT_FOUND;
}

/* A lookup starts with an entry for the first ten bits. Long codes nearly always start with six
 * ones, and from about there it has an entry for all sixteen. Each pair of codes has two lookups:
 * DC, then AC. */
enum { LOOKUP_SIZE = 2048, SHORT_BITS = 10, LONG_OFFSET = 65536 - LOOKUP_SIZE, FIRST_LONG = 1008 };

INLINE uint32_t lookup_index(uint32_t bits) {
    return MAX((int)(bits >> (32 - SHORT_BITS)), (int)(bits >> 16) - LONG_OFFSET);
}

INLINE int lookup_entries(const Picture *p) {
    return 2 * p->code_pairs * LOOKUP_SIZE;
}

INLINE int lookups_items(const Picture *p) {
    return p->builds_lookups * lookup_entries(p);
}

INLINE void lookups(const Work *work, int item) {
    int table = item / LOOKUP_SIZE;
    int index = item % LOOKUP_SIZE;
    bool is_short = index < FIRST_LONG;
    uint32_t bits = is_short ? index << (16 - SHORT_BITS) : index + LONG_OFFSET;
    const HuffmanCode *code = UPLOADED(HuffmanCode, picture->codes) + table;
    SCRATCH(uint16_t, picture->lookups)
    [item] = (uint16_t)find_symbol(code, table % 2, bits, is_short ? SHORT_BITS : 16);
}

/* A place between two MCUs. */
typedef struct {
    uint32_t position;
    int mcu;
    uint32_t dc, second_dc, third_dc;
    bool irregular;
} Cursor;

/* Each is one instruction on a device, whose compiler does not find it in plain C. `bits_from`
 * gives the 32 bits that start `count % 32` bits into its 64. */
#ifdef __CUDACC_RTC__
INLINE uint32_t byte_swapped(uint32_t word) {
    return __byte_perm(word, 0, 0x0123);
}

INLINE uint32_t bits_from(uint32_t high, uint32_t low, uint32_t count) {
    return __funnelshift_l(low, high, count);
}
#else
INLINE uint32_t byte_swapped(uint32_t word) {
    return __builtin_bswap32(word);
}

INLINE uint32_t bits_from(uint32_t high, uint32_t low, uint32_t count) {
    return ((uint64_t)high << 32 | low) << count % 32 >> 32;
}
#endif

/* Past the data's end its last word repeats. Whoever gets there is found out by its position. */
INLINE uint32_t word_at(const uint32_t *words, uint32_t index, uint32_t last) {
    return words[MIN(index, last)];
}

/* A warp stalls whenever one of its threads misses the cache, which would be at nearly every
 * symbol. So each loads its data at the start, all at once. This is 0, but a compiler cannot tell,
 * and keeps the loads. */
enum { SECTOR_WORDS = 8, SECTORS_AT_ONCE = 12 };

INLINE uint32_t warm_cache(const Work *work, uint32_t position, uint32_t end_position) {
    uint32_t loaded = 0;
    uint32_t last = MIN(end_position / 32, (uint32_t)work->picture->word_count - 1);
    for (uint32_t index = position / 32; index <= last; index += SECTORS_AT_ONCE * SECTOR_WORDS) {
        UNROLLED for (int i = 0; i < SECTORS_AT_ONCE; i++)
            loaded |= word_at(UPLOADED(uint32_t, picture->words), index + i * SECTOR_WORDS, last);
    }
    return loaded & work->picture->word_count >> 31;
}

/* Where the coefficients of an MCU go, or NULL if it is not kept. It counts from the first kept. */
INLINE int16_t *coefficients_of(int16_t *first, uint32_t column, uint32_t row, uint32_t across,
                                uint32_t down, int blocks) {
    return column < across && row < down ? first + (row * across + column) * blocks * BLOCK_SIZE
                                         : 0;
}

/* Read whole MCUs until either limit is reached. It is one flat loop, a symbol a turn, so that a
 * warp's threads stay together. A turn first looks up the next symbol, and deals with its own while
 * that loads. */
INLINE Cursor read_mcus(const Work *work, Cursor at, uint32_t end_position, int end_mcu,
                        bool keep) {
    const Picture *p = work->picture;
    const uint32_t *words = UPLOADED(uint32_t, picture->words);
    const uint16_t *lookups = SCRATCH(const uint16_t, picture->lookups);
    const uint32_t last_word = p->word_count - 1;
    const uint32_t last_pair = p->code_pairs - 1;
    const uint32_t block_components = p->block_components;
    const uint32_t blocks = p->mcu_blocks;

    const uint32_t kept_across = length_of(p->mcu_columns);
    const uint32_t kept_down = length_of(p->mcu_rows);
    const int first_column = -p->mcu_columns.first;
    const int end_column = first_column + p->mcus_across;
    int column = first_column + at.mcu % p->mcus_across;
    int row = at.mcu / p->mcus_across - p->mcu_rows.first;
    int16_t *first_kept = SCRATCH(int16_t, picture->coefficients);
    int16_t *out =
        keep ? coefficients_of(first_kept, column, row, kept_across, kept_down, blocks) : 0;

    uint32_t index = at.position / 32;
    uint32_t second = byte_swapped(word_at(words, index + 1, last_word));
    uint32_t third = byte_swapped(word_at(words, index + 2, last_word));
    uint32_t fourth = word_at(words, index + 3, last_word);
    uint32_t ahead = bits_from(byte_swapped(word_at(words, index, last_word)), second, at.position);
    uint32_t next_symbol = lookups[lookup_index(ahead)];

    uint32_t block = 0;
    uint32_t k = 0;
    uint32_t component = 0;
    uint32_t next_component = block_components >> 2 & 3;
    uint32_t ac_lookup = LOOKUP_SIZE;
    uint32_t next_dc_lookup = 2 * LOOKUP_SIZE * MIN(next_component, last_pair);

    for (bool more = at.position < end_position && at.mcu < end_mcu; more;) {
        COUNT_SYMBOL();
        uint32_t symbol = next_symbol;
        uint32_t bits = ahead;
        uint32_t before = at.position;
        bool is_dc = !k;
        ahead = bits_from(bits, bits_from(second, third, before), symbol);
        k += symbol >> 9;
        next_symbol = lookups[(k < BLOCK_SIZE ? ac_lookup : next_dc_lookup) + lookup_index(ahead)];

        at.position += symbol & 31;
        if ((at.position ^ before) & 32) {
            second = third;
            third = byte_swapped(fourth);
            fourth = word_at(words, at.position / 32 + 3, last_word);
        }
        uint32_t mask = (1 << (symbol >> 5 & 15)) - 1;
        uint32_t value = bits_from(0, bits, symbol) & mask;
        if (value <= mask >> 1)
            value -= mask; /* a leading 0 means a negative number */
        if (is_dc)
            value = at.dc += value;
        if (out && k <= BLOCK_SIZE)
            out[k - 1] = (int16_t)value;
        if (k < BLOCK_SIZE)
            continue;

        if (symbol == NOT_FOUND) { /* it took no bits, so the next turn does it again */
            k -= END_OF_BLOCK;
            const HuffmanCode *code =
                UPLOADED(HuffmanCode, picture->codes) + ac_lookup / LOOKUP_SIZE - is_dc;
            next_symbol = find_symbol(code, !is_dc, ahead >> 16, 16);
            if (next_symbol == NOT_FOUND) {
                next_symbol = 1 | END_OF_BLOCK << 9;
                at.irregular = true;
            }
            continue;
        }
        at.irregular |= k > BLOCK_SIZE && mask;
        if (next_component != component) { /* `dc` is the present component's */
            uint32_t done = at.dc;
            at.dc = at.second_dc;
            at.second_dc = at.third_dc;
            at.third_dc = done;
        }
        if (out)
            out += BLOCK_SIZE;
        if (++block == blocks) {
            block = 0;
            at.mcu++;
            more = at.position < end_position && at.mcu < end_mcu;
            if (++column == end_column) {
                column = first_column;
                row++;
            }
            if (keep)
                out = coefficients_of(first_kept, column, row, kept_across, kept_down, blocks);
        }
        k = 0;
        component = next_component;
        next_component = block_components >> (2 * block + 2) & 3;
        ac_lookup = next_dc_lookup + LOOKUP_SIZE;
        next_dc_lookup = 2 * LOOKUP_SIZE * MIN(next_component, last_pair);
    }
    return at;
}
