/* Prepares a round for the GPU: checks each sample, reads its header, and copies the segments that
 * its views need. Whatever is not a plain baseline JPEG is declined, and the CPU decodes it. */
#include "gpu.h"
#include "scan.h"
#include <limits.h>
#include <setjmp.h>

enum {
    MAX_PICTURES = 4096,
    MAX_GRID_ROWS = 65535,
    MAX_WEIGHTS = 400,      /* of one output: Lanczos, shrinking 64 times */
    MAX_NEAREST = 1 << 14,  /* outputs on an axis, as each thread walks to its own */
    MAX_OUTPUT = 1 << 28,   /* pixels */
    MAX_SCAN = 1 << 28,     /* bytes, as positions count bits */
    SHARED_CODES = 8,
    USUAL_THREADS = 1 << 12,
};

typedef enum { STAGED, DECLINED, NO_ROOM } Outcome;
typedef HuffmanCode Codes[2 * MAX_CHANNELS]; /* for each component, DC and then AC */

typedef struct {
    struct jpeg_decompress_struct info; /* first, so that the callback can find the rest */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Staging *staging;
    const Job *job;
    const uint8_t *next_sample;
    int64_t front, back; /* what lies between them is free */
    const Picture *code_owners[SHARED_CODES]; /* a dataset's pictures mostly have the same codes */
} Stager;

static void give_up(j_common_ptr info) { longjmp(((Stager *)info)->escape, 1); }

static void on_message(j_common_ptr info, int level) {
    if (level < 0) give_up(info); /* a warning */
}

static int64_t region_size(int64_t size) { return REGION_GAP + (size + 15) / 16 * 16; }

static uint32_t take_front(Stager *self, int64_t size) {
    self->front += region_size(size);
    return self->front - region_size(size) + REGION_GAP;
}

static uint32_t take_back(Stager *self, int64_t size) { return (self->back -= region_size(size)) + REGION_GAP; }

static void copy_code(HuffmanCode *code, const JHUFF_TBL *table) {
    int count = 0;
    for (int length = 1; length <= 16; length++) count += code->counts[length - 1] = table->bits[length];
    memcpy(code->values, table->huffval, count);
}

static void read_format(Header *header, Picture *p, Codes codes) {
    Grid grid = grid_under(header, p->columns, p->rows);
    p->components = header->num_components, p->luma_across = grid.luma_across, p->luma_down = grid.luma_down;
    p->mcus_across = grid.across, p->mcu_columns = grid.columns, p->mcu_rows = grid.rows;
    for (int i = 0; i < p->components; i++) {
        copy_code(&codes[2 * i], header->dc_huff_tbl_ptrs[header->comp_info[i].dc_tbl_no]);
        copy_code(&codes[2 * i + 1], header->ac_huff_tbl_ptrs[header->comp_info[i].ac_tbl_no]);
    }
}

/* The pixels that a view needs along one axis. */
static bool plan_axis(Rendering *r, const Axis *axis, Span *pixels) {
    Filtering how = filtering_of(axis, r->filter);
    int first = MAX(axis->shift, 0), last = MIN(axis->shift + axis->size, axis->scaled) - 1;
    int drift = how.filter == NEAREST && how.scale != 1; /* its walk may end a pixel off */
    pixels->first = axis->start + MAX(first_input(&how, first) - drift, 0);
    pixels->end = axis->start + MIN(end_input(&how, last) + drift, axis->length);
    r->tap_stride = MAX(r->tap_stride, TAP_WEIGHTS + most_weights(&how));
    return length_of(*pixels) > 0 && most_weights(&how) <= MAX_WEIGHTS && !(drift && last >= MAX_NEAREST);
}

static Span both(Span a, Span b) { return (Span){MIN(a.first, b.first), MAX(a.end, b.end)}; }

static bool plan_views(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    for (size_t view = 0; view < self->job->output_count; view++) {
        const Output *output = self->job->outputs + view;
        const Program *program = program_at(output, index);
        Rendering *r = renderings + view;
        *r = (Rendering){.place = output->places[index], .view = program->view, .filter = program->filter};
        const Operation *next = program->operations, *end = next + output->length;
        for (; next < end && changes_levels(next); next++) r->steps++;
        for (; next < end && next->code == OP_ERASE; next++) r->erasures++;
        if (!plan_axis(r, &r->view.x, &r->columns) || !plan_axis(r, &r->view.y, &r->rows) ||
            (int64_t)r->view.x.size * r->view.y.size > MAX_OUTPUT)
            return false;
        p->columns = view ? both(p->columns, r->columns) : r->columns;
        p->rows = view ? both(p->rows, r->rows) : r->rows;
    }
    return true;
}

static void place_codes(Stager *self, Picture *p, const Codes codes) {
    for (int i = 0; i < SHARED_CODES && self->code_owners[i]; i++) {
        const Picture *owner = self->code_owners[i];
        if (!memcmp(self->staging->upload + owner->codes, codes, sizeof(Codes)) && owner->components == p->components) {
            p->codes = owner->codes, p->lookups = owner->lookups;
            return;
        }
    }
    p->builds_lookups = true;
    p->codes = take_front(self, sizeof(Codes));
    p->lookups = take_back(self, lookups_items(p) * sizeof(uint16_t));
}

static int64_t operations_size(const Rendering *r) { return (r->steps + r->erasures) * sizeof(Operation); }
static int64_t narrowed_size(const Rendering *r) { return 4 * (int64_t)length_of(r->rows) * r->view.x.size; }

static void place_view(Stager *self, Rendering *r, const Operation *operations) {
    int tally_size = 0, prepares = 0;
    for (int step = 0; step < r->steps; step++) {
        tally_size = MAX(tally_size, 4 * tally_words(operations[step].code));
        prepares |= prepare_count(operations[step].code);
    }
    r->taps = take_back(self, (int64_t)(r->view.x.size + r->view.y.size) * r->tap_stride * sizeof(int16_t));
    for (int i = 0; i < MIN(r->steps, 2); i++) r->canvases[i] = take_back(self, (int64_t)PIXEL_SIZE * pixel_count(r));
    if (tally_size) r->tallies = take_back(self, 3 * lane_count(r) * tally_size);
    if (prepares) r->tables = take_back(self, sizeof(Tables));
    if (operations_size(r)) r->operations = take_front(self, operations_size(r));
}

static void place_scratch(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    int64_t samples = (int64_t)kept_mcus(p) * mcu_blocks(p) * BLOCK_SIZE, rows = length_of(p->rows), narrowed = 0;
    for (size_t view = 0; view < self->job->output_count; view++) {
        place_view(self, renderings + view, program_at(self->job->outputs + view, index)->operations);
        narrowed += narrowed_size(renderings + view);
    }
    p->coefficients = p->pixels = take_back(self, MAX(2 * samples, 4 * rows * length_of(p->columns)));
    p->planes = take_back(self, MAX(samples, narrowed));
    for (size_t view = 0, at = p->planes; view < self->job->output_count; at += narrowed_size(renderings + view++))
        renderings[view].narrowed = at;
}

static void add_pieces(Picture *p, Piece *pieces, Piece segment) {
    uint32_t bits = segment.segment_end - segment.segment_start;
    segment.siblings = bits > LONGEST_UNSPLIT_BITS ? (bits - 1) / PIECE_BITS + 1 : 1;
    p->is_split |= segment.siblings > 1;
    for (; segment.number < segment.siblings; segment.number++) pieces[p->piece_count++] = segment;
}

/* Every marker must be in order, even past the crop: libjpeg has ways of its own with the rest. */
static bool copy_segments(Stager *self, Picture *p, int interval, int mcus) {
    const uint8_t *in = self->info.src->next_input_byte, *end = in + self->info.src->bytes_in_buffer;
    uintptr_t ahead = (uintptr_t)self->next_sample - (uintptr_t)in;
    uint8_t *data = self->staging->upload + p->words, *out = data;
    for (int first = 0, number = 0; first < mcus; first += interval, number++) {
        int count = MIN(interval, mcus - first), marker = first + count < mcus ? JPEG_RST0 + number % 8 : JPEG_EOI;
        bool needed = end_of_kept(p, first, first + count) > first;
        uint32_t start = 8 * (out - data);
        if (next_marker(&in, end, needed ? &out : NULL, ahead) != marker) return false;
        if (needed)
            add_pieces(p, (Piece *)(self->staging->upload + p->pieces),
                       (Piece){.segment_start = start, .segment_end = 8 * (out - data), .segment_mcus = count,
                               .start = start, .first_mcu = first, .mcus = count});
    }
    memset(out, 0, 4);
    p->word_count = (out - data) / 4 + 1;
    return true;
}

static Outcome stage_jpeg(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    Header *info = &self->info;
    Codes codes = {0};
    int64_t scan_size = info->src->bytes_in_buffer;
    if ((int)info->image_width != p->width || (int)info->image_height != p->height || !is_plain_scan(info) ||
        !has_usual_colours(info) || !plan_views(self, index, p, renderings) || scan_size > MAX_SCAN)
        return DECLINED;
    read_format(info, p, codes);

    int mcus = p->mcus_across * divide_up(p->height, BLOCK_SIDE * p->luma_down);
    int interval = info->restart_interval ? (int)info->restart_interval : mcus;
    int64_t most_pieces = length_of(p->mcu_rows) * p->mcus_across / interval + 2 + 8 * scan_size / PIECE_BITS;
    place_codes(self, p, codes);
    place_scratch(self, index, p, renderings);
    p->quantisers = take_front(self, p->components * BLOCK_SIZE * sizeof(uint16_t));
    p->pieces = take_front(self, most_pieces * sizeof(Piece));
    if (self->front + region_size(scan_size + 4) > MIN(self->back, (int64_t)self->staging->upload_room)) return NO_ROOM;

    p->words = self->front + REGION_GAP;
    if (!copy_segments(self, p, interval, mcus)) return DECLINED;
    take_front(self, 4 * p->word_count);
    uint8_t *upload = self->staging->upload;
    if (p->builds_lookups) memcpy(upload + p->codes, codes, sizeof codes);
    for (int i = 0; i < p->components; i++)
        memcpy((uint16_t *)(upload + p->quantisers) + i * BLOCK_SIZE,
               info->quant_tbl_ptrs[info->comp_info[i].quant_tbl_no]->quantval, BLOCK_SIZE * sizeof(uint16_t));
    for (size_t view = 0; view < self->job->output_count; view++) {
        const Rendering *r = renderings + view;
        memcpy(upload + r->operations, program_at(self->job->outputs + view, index)->operations, operations_size(r));
        self->staging->steps = MAX(self->staging->steps, r->steps);
    }
    return STAGED;
}

static Outcome stage_sample(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    const Task *task = self->job->tasks + index;
    const uint8_t *sample = self->job->bytes + task->start;
    if (task->codec != CODEC_JPEG || checksum(sample, task->size) != task->checksum) return DECLINED;
    if (setjmp(self->escape)) return DECLINED;
    /* A fresh decoder each time, or a file without tables would inherit another's. */
    jpeg_destroy_decompress(&self->info);
    jpeg_create_decompress(&self->info);
    jpeg_mem_src(&self->info, sample + task->image_offset, task->image_size);
    jpeg_read_header(&self->info, TRUE);
    return stage_jpeg(self, index, p, renderings);
}

static void share_codes(Stager *self, const Picture *p) {
    int free = 0;
    while (free < SHARED_CODES && self->code_owners[free]) free++;
    if (free < SHARED_CODES) self->code_owners[free] = p;
}

/* By the CPU's own store, of every level. */
static void describe_storage(const Output *output, Storage *storage) {
    int size = storage->item_size = output->style.item_size;
    storage->format = output->format;
    uint8_t levels[3 * 256];
    uint32_t values[3 * 256];
    for (int i = 0; i < 3 * 256; i++) levels[i] = i / 3;
    if (size > 1) store_levels(&output->style, levels, (uint8_t *)values, sizeof levels);
    for (int i = 0; i < 3 * 256; i++)
        storage->levels[i % 3][i / 3] = size == 1 ? levels[i] : size == 2 ? ((uint16_t *)values)[i] : values[i];
}

void stage_round(Staging *staging, const Job *job) {
    Stager self = {.staging = staging, .job = job, .front = sizeof(Round), .back = MIN(staging->arena_size, MAX_ARENA) / 16 * 16};
    self.info.err = jpeg_std_error(&self.errors);
    self.errors.error_exit = give_up;
    self.errors.emit_message = on_message;

    size_t views = job->output_count, records = sizeof(Picture) + views * sizeof(Rendering);
    Round *round = (Round *)staging->upload;
    round->views = views;
    round->storages = take_front(&self, views * sizeof(Storage));
    for (size_t view = 0; view < views; view++)
        describe_storage(job->outputs + view, (Storage *)(staging->upload + round->storages) + view);
    size_t room = MIN(staging->upload_room, staging->arena_size) - self.front;
    size_t count = MIN(MIN(job->count, room / (4 * records)), MIN(MAX_PICTURES, MAX_GRID_ROWS / views));
    round->pictures = take_front(&self, count * sizeof(Picture));
    round->renderings = take_front(&self, count * views * sizeof(Rendering));
    round->statuses = take_front(&self, count * sizeof(uint32_t));
    uint32_t *statuses = (uint32_t *)(staging->upload + round->statuses);

    size_t taken = 0;
    for (bool empty = true; taken < count; taken++) {
        Picture *p = (Picture *)(staging->upload + round->pictures) + taken;
        Rendering *renderings = (Rendering *)(staging->upload + round->renderings) + taken * views;
        *p = (Picture){.width = job->tasks[taken].width, .height = job->tasks[taken].height};
        self.next_sample = job->bytes + job->tasks[MIN(taken + 1, count - 1)].start;
        int64_t front = self.front, back = self.back;
        Outcome outcome = stage_sample(&self, taken, p, renderings);
        statuses[taken] = outcome != STAGED;
        if (outcome == STAGED) {
            empty = false;
            if (p->builds_lookups) share_codes(&self, p);
            continue;
        }
        *p = (Picture){0}, self.front = front, self.back = back;
        memset(renderings, 0, views * sizeof(Rendering));
        if (outcome == NO_ROOM && !empty) break; /* if it does not fit alone, it is the CPU's */
    }
    jpeg_destroy_decompress(&self.info);
    staging->pictures = taken, staging->uploaded = self.front, staging->statuses = round->statuses;
}

#define COUNT_ITEMS(name, block) \
    case KERNEL_##name: items = name##_thread(upload, NULL, row, launch->step, INT_MAX, 0); break;

/* Every row gets the same threads. One that has far more to do than the rest takes several turns. */
static int count_blocks(uint8_t *upload, const Launch *launch) {
    int64_t total = 0, most = 0;
    for (int row = 0, items = 0; row < launch->rows; row++) {
        switch (launch->kernel) { EACH_KERNEL(COUNT_ITEMS) }
        total += items, most = MAX(most, items);
    }
    return divide_up(MIN(most, MAX(4 * total / launch->rows, USUAL_THREADS)), block_threads(launch->kernel));
}

bool next_launch(const Staging *staging, Launch *launch) {
    do {
        if (++launch->kernel == KERNELS) launch->kernel = KERNEL_tally, launch->step++;
        if (launch->kernel >= KERNEL_tally && launch->step >= staging->steps) return false;
        launch->rows = staging->pictures * (launch->kernel < KERNEL_taps ? 1 : ((const Round *)staging->upload)->views);
    } while (!(launch->blocks = count_blocks(staging->upload, launch)));
    return true;
}
