/* Finds independent streams in a scan for huffman.c, and hands out their MCUs in order.
 *
 * A *segment* is the data between restart markers, or a whole scan that has none. A short one is
 * one stream, and is stepped over if the crop does not need it. A long one is cut at guessed
 * places: a decoder that starts at a wrong bit soon falls into step with the right one. Such a
 * *piece* is believed only from an MCU that starts at the very bit where the proven MCUs end. */
#include "scan.h"

enum {
    MAX_PIECES = 64,
    ROUND_PLACES = MAX_PLACES /
        4, /* about what is decoded at a time, so that it stays in the cache */
    LONGEST_SHORT = ROUND_PLACES / 2,
    FIRST_PLACE = 2 * MAX_MCU_SIZE, /* before it is room for a single MCU */
#ifndef PIECE_BITS     /* the fuzzer makes them small, so that small files are cut too */
    PIECE_BITS = 8192, /* the least that repays falling into step */
#endif
};

/* A round of short segments ends only with a piece for every lane. */
_Static_assert(FIRST_PLACE + ROUND_PLACES + LANES * LONGEST_SHORT + BLOCK_SIZE <= MAX_PLACES,
               "a round must fit");

typedef struct {
    size_t start_bit, end_bit;
    int first, end, needed_end; /* MCUs */
} Segment;

struct Entropy {
    Grid grid;
    const uint8_t *input, *input_end;
    int interval;              /* MCUs in a segment */
    int segments_read, marker; /* the second follows them */
    Span wanted;               /* the crop's MCUs in the first row that the input has not passed */
    bool are_long, has_spare_bytes;
    Scratch data;                 /* of `segments`, without stuffed zeros */
    Segment segments[MAX_PIECES]; /* a short one for each piece, or one long one */
    size_t places[MAX_PIECES];    /* where each piece starts */
    Lane stops[MAX_PIECES];       /* how far it got */
    Lane retraced[LANES];         /* how far a guessed one has been gone over again */
    int piece, piece_count;
    size_t bit; /* where the proven MCUs end */
    uint16_t dc[MAX_COMPS_IN_SCAN];
    int16_t *run; /* the latest of them, from `run_first` to `mcu` */
    int run_first, mcu;
    Huffman huffman;
};

Entropy *entropy_new(void) {
    Entropy *self = aligned_alloc(64, sizeof *self);
    return self ? memset(self, 0, sizeof *self) : NULL;
}

void entropy_free(Entropy *self) {
    if (self)
        free(self->data.data);
    free(self);
}

/* Pieces that touch are cleared at once. */
static void forget_pieces(Entropy *self) {
    for (int i = 0; i < self->piece_count; i++) {
        size_t start = self->places[i];
        while (i + 1 < self->piece_count && self->stops[i].place == self->places[i + 1])
            i++;
        memset(self->huffman.coefficients + start, 0,
               (self->stops[i].place + BLOCK_SIZE - start) * sizeof(int16_t));
    }
    self->piece = self->piece_count = 0;
}

/* Returns the place of its end. */
static size_t add_piece(Entropy *self, size_t bit, size_t end_bit, size_t place, size_t mcus) {
    Lane lane = {bit, place, end_bit, place + mcus * self->grid.size};
    self->stops[self->piece_count] = lane;
    self->places[self->piece_count++] = place;
    return lane.end_place;
}

/* Steps over the segments that the crop does not need, and copies the next one to `out`.
 * False if there is none, or a marker is wrong. */
static bool read_segment(Entropy *self, Segment *segment, uint8_t **out) {
    const Grid *grid = &self->grid;
    Span *wanted = &self->wanted;
    int first = self->segments_read * self->interval;
    while (wanted->end <= first) {
        wanted->first += grid->across;
        wanted->end += grid->across;
    }
    if (wanted->first >= grid->rows.end * grid->across)
        return false;
    for (;; first += self->interval) {
        if (self->segments_read && self->marker != JPEG_RST0 + (self->segments_read - 1) % 8)
            return false;
        self->segments_read++;
        if (first + self->interval > wanted->first)
            break;
        self->marker = next_marker(&self->input, self->input_end, NULL, 0);
    }
    int end = MIN(first + self->interval, grid->across * grid->down);
    segment->first = first;
    segment->end = end;
    segment->needed_end =
        end <= wanted->end ? end : end_within(grid->columns, grid->rows, grid->across, first, end);
    segment->start_bit = 8 * (*out - (uint8_t *)self->data.data);
    self->marker = next_marker(&self->input, self->input_end, out, 0);
    segment->end_bit = 8 * (*out - (uint8_t *)self->data.data);
    return true;
}

static void start_segment(Entropy *self, const Segment *segment) {
    self->mcu = segment->first;
    self->bit = segment->start_bit;
    memset(self->dc, 0, sizeof self->dc);
}

static void start_run(Entropy *self, size_t place) {
    self->run = self->huffman.coefficients + place + self->grid.gap;
    self->run_first = self->mcu;
}

/* Takes the MCUs from `place` to where a lane stopped as the next, unless they are irregular.
 * That goes for those past the crop too, as a fault in one block may show only in the next. */
static bool take_mcus(Entropy *self, const Segment *segment, size_t place, const Lane *stop) {
    const Grid *grid = &self->grid;
    int end = self->mcu + ((stop->place - place) >> __builtin_ctz(grid->size));
    if (stop->place & (grid->size - 1) || stop->bit > segment->end_bit || end > segment->end)
        return false;
    self->has_spare_bytes |= end == segment->end && segment->end_bit - stop->bit >= 8;
    self->mcu = MIN(end, segment->needed_end);
    self->bit = stop->bit;
    int16_t *first = self->huffman.coefficients + place + grid->gap;
    int16_t *last = first + (stop->place - place);
    unsigned untagged = 0;
    unsigned most = 1 << MAX_VALUE_BITS;
    for (int block = 0, end_block; block < grid->blocks; block = end_block) {
        int component = grid->components[block];
        for (end_block = block;
             end_block < grid->blocks && grid->components[end_block] == component;) {
            end_block++;
        }
        uint16_t dc = self->dc[component];
        for (int16_t *mcu = first; mcu < last; mcu += grid->size) {
            for (int i = block * BLOCK_SIZE; i < end_block * BLOCK_SIZE; i += BLOCK_SIZE) {
                int difference = mcu[i] - DC_TAG;
                untagged |= difference + most;
                mcu[i] = dc += difference;
            }
        }
        self->dc[component] = dc;
    }
    return untagged < 2 * most;
}

/* Decodes the next few that are needed, each right behind the last. A lane that writes past its end
 * spoils the next piece, but its own is refused first. */
static bool decode_short_segments(Entropy *self) {
    uint8_t *out = self->data.data;
    forget_pieces(self);
    for (size_t place = FIRST_PLACE;
         self->piece_count < MAX_PIECES && (place <= ROUND_PLACES || self->piece_count % LANES);) {
        Segment *segment = &self->segments[self->piece_count];
        if (!read_segment(self, segment, &out))
            break;
        place = add_piece(self, segment->start_bit, segment->end_bit + 1, place,
                          segment->needed_end - segment->first);
    }
    huffman_run(&self->huffman, self->data.data, self->stops, self->piece_count);
    return self->piece_count;
}

/* Segments that follow one another in the picture make one run. */
static bool next_short_run(Entropy *self) {
    if (self->piece == self->piece_count && !decode_short_segments(self))
        return false;
    self->mcu = self->segments[self->piece].first;
    start_run(self, self->places[self->piece]);
    for (; self->piece < self->piece_count && self->segments[self->piece].first == self->mcu;
         self->piece++) {
        const Segment *segment = &self->segments[self->piece];
        start_segment(self, segment);
        if (!take_mcus(self, segment, self->places[self->piece], &self->stops[self->piece]))
            return false;
    }
    return true;
}

/* Cuts up what follows the proven MCUs of a long segment, and decodes it. */
static void guess_pieces(Entropy *self, const Segment *segment) {
    int mcus = MIN(segment->needed_end - self->mcu, ROUND_PLACES / self->grid.size);
    size_t left = segment->end_bit -
                  self->bit; /* a lane must not run on into the padding, and make an MCU of it */
    size_t bits = (double)(left - MIN(left, LATE_BITS)) * mcus / (segment->end - self->mcu);
    size_t count = MAX(MIN(bits / PIECE_BITS, LANES), 1);
    size_t each = bits / count;
    size_t place = FIRST_PLACE;
    /* Plain parts of a picture have many more MCUs in as many bits. */
    int room = MIN(segment->needed_end - self->mcu,
                   (MAX_PLACES - FIRST_PLACE) / LANES / self->grid.size - 2);
    forget_pieces(self);
    for (size_t i = 0, bit = self->bit; i < count; i++, bit += each)
        place = add_piece(self, bit, bit + MAX(each, 1), place, room) + 2 * self->grid.size;
    memcpy(self->retraced, self->stops, sizeof self->retraced);
    huffman_run(&self->huffman, self->data.data, self->stops, self->piece_count);
}

static void decode_one_mcu(Entropy *self, Lane *lane) {
    lane->end_bit = SIZE_MAX;
    lane->end_place = (lane->place | (self->grid.size - 1)) + 1;
    huffman_run(&self->huffman, self->data.data, lane, 1);
}

static bool next_long_run(Entropy *self) {
    Segment *segment = self->segments;
    if (!self->segments_read || self->mcu == segment->needed_end) {
        uint8_t *out = self->data.data;
        forget_pieces(self);
        if (!read_segment(self, segment, &out))
            return false;
        start_segment(self, segment);
    }
    for (;; self->piece++) {
        if (self->piece == self->piece_count)
            guess_pieces(self, segment);
        /* Go over the piece again, which writes the same values, to learn where its MCUs start. */
        Lane *again = &self->retraced[self->piece];
        Lane *stop = &self->stops[self->piece];
        while (again->place < stop->place && again->bit < self->bit)
            decode_one_mcu(self, again);
        if (again->place >= stop->place)
            continue;
        if (again->bit == self->bit && again->place % self->grid.size == 0) {
            self->piece++;
            start_run(self, again->place);
            return take_mcus(self, segment, again->place, stop);
        }
        Lane single = {self->bit}; /* not in step yet */
        memset(self->huffman.coefficients, 0, self->grid.size * sizeof(int16_t));
        decode_one_mcu(self, &single);
        start_run(self, 0);
        return take_mcus(self, segment, 0, &single);
    }
}

bool entropy_start(Entropy *self, Header *header, const Grid *grid,
                   const uint8_t order[BLOCK_SIZE]) {
    if (!reserve(&self->data, header->src->bytes_in_buffer + 2 * MAX_MCU_BYTES))
        return false;
    huffman_start(&self->huffman, header, grid, order);
    self->grid = *grid;
    self->input = header->src->next_input_byte;
    self->input_end = self->input + header->src->bytes_in_buffer;
    self->interval = MIN(header->restart_interval ? (int)header->restart_interval : INT32_MAX,
                         grid->across * grid->down);
    self->are_long = self->interval > LONGEST_SHORT / grid->size ||
                     (self->interval == grid->across * grid->down &&
                      header->src->bytes_in_buffer > 2 * PIECE_BITS / 8);
    self->has_spare_bytes = false;
    self->wanted = (Span){grid->rows.first * grid->across + grid->columns.first,
                          grid->rows.first * grid->across + grid->columns.end};
    self->segments_read = self->mcu = 0;
    forget_pieces(self);
    return true;
}

/* The blocks of an MCU under the crop, or NULL if the data is irregular. Ask for them in order.
 * `count` becomes how many MCUs lie there, each `grid->size` after the last. */
const int16_t *entropy_mcus(Entropy *self, int mcu, int *count) {
    while (self->mcu <= mcu)
        if (!(self->are_long ? next_long_run(self) : next_short_run(self)))
            return NULL;
    *count = self->mcu - mcu;
    return self->run + (mcu - self->run_first) * self->grid.size;
}

/* For a crop of the whole picture: whether all of it is regular, and nothing but the file's end
 * follows. */
bool entropy_ends_well(Entropy *self) {
    int count;
    return entropy_mcus(self, self->grid.across * self->grid.down - 1, &count) &&
           !self->has_spare_bytes && self->marker == JPEG_EOI;
}
