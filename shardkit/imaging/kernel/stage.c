/* Prepares a round for the GPU: checks each sample, reads its header, and copies what its views
 * need. Whatever is not a plain baseline JPEG or a bare PNG is declined, and the CPU decodes it. */
#include "gpu.h"
#include <setjmp.h>

enum {
    MAX_PICTURES = 4096,
    MAX_GRID_ROWS = 65535,
    MAX_WEIGHTS = 400,     /* of one output: Lanczos, shrinking 64 times */
    MAX_NEAREST = 1 << 14, /* outputs on an axis, as each thread walks to its own */
    MAX_OUTPUT = 1 << 28,  /* pixels */
    MAX_SCAN = 1 << 28,    /* bytes, as positions count bits */
    SHARED_CODES = 8,
};

typedef enum { STAGED, DECLINED, NO_ROOM } Outcome;

typedef struct {
    struct jpeg_decompress_struct info; /* first, so that the callback can find the rest */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Staging *staging;
    const Job *job;
    const uint8_t *next_sample;
    int64_t uploaded, scratch;                /* bytes so far */
    const Picture *code_owners[SHARED_CODES]; /* a dataset's pictures mostly have the same codes */
} Stager;

static void give_up(j_common_ptr info) {
    longjmp(((Stager *)info)->escape, 1);
}

static void on_message(j_common_ptr info, int level) {
    if (level < 0)
        give_up(info); /* a warning */
}

static int64_t region_size(int64_t size) {
    return REGION_GAP + (size + 15) / 16 * 16;
}

static uint32_t take(int64_t *used, int64_t size) {
    *used += region_size(size);
    return *used - region_size(size) + REGION_GAP;
}

static uint32_t take_upload(Stager *self, int64_t size) {
    return take(&self->uploaded, size);
}

static uint32_t take_scratch(Stager *self, int64_t size) {
    return take(&self->scratch, size);
}

/* The pixels that a view needs along one axis. */
static bool plan_axis(Rendering *r, const Axis *axis, Span *pixels) {
    Filtering how = filtering_of(axis, r->filter);
    int first = MAX(axis->shift, 0);
    int last = MIN(axis->shift + axis->size, axis->scaled) - 1;
    int drift = how.filter == NEAREST && how.scale != 1; /* its walk may end a pixel off */
    pixels->first = axis->start + MAX(first_input(&how, first) - drift, 0);
    pixels->end = axis->start + MIN(end_input(&how, last) + drift, axis->length);
    r->tap_stride = MAX(r->tap_stride, TAP_WEIGHTS + most_weights(&how));
    return length_of(*pixels) > 0 && most_weights(&how) <= MAX_WEIGHTS &&
           !(drift && last >= MAX_NEAREST);
}

static Span both(Span a, Span b) {
    return (Span){MIN(a.first, b.first), MAX(a.end, b.end)};
}

static bool plan_views(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    for (size_t view = 0; view < self->job->output_count; view++) {
        const Output *output = self->job->outputs + view;
        const Program *program = program_at(output, index);
        Rendering *r = renderings + view;
        *r = (Rendering){
            .place = output->places[index], .view = program->view, .filter = program->filter};
        const Operation *next = program->operations;
        const Operation *end = next + output->length;
        for (; next < end && changes_levels(next); next++)
            r->steps++;
        for (; next < end && next->code == OP_ERASE; next++)
            r->erasures++;
        if (!plan_axis(r, &r->view.x, &r->columns) || !plan_axis(r, &r->view.y, &r->rows) ||
            (int64_t)r->view.x.size * r->view.y.size > MAX_OUTPUT) {
            return false;
        }
        p->columns = view ? both(p->columns, r->columns) : r->columns;
        p->rows = view ? both(p->rows, r->rows) : r->rows;
    }
    return true;
}

static void place_codes(Stager *self, Picture *p, const Codes codes) {
    for (int i = 0; i < SHARED_CODES && self->code_owners[i]; i++) {
        const Picture *owner = self->code_owners[i];
        if (!memcmp(self->staging->upload + owner->codes, codes, sizeof(Codes)) &&
            owner->code_pairs == p->code_pairs) {
            p->codes = owner->codes;
            p->lookups = owner->lookups;
            return;
        }
    }
    p->builds_lookups = true;
    p->codes = take_upload(self, sizeof(Codes));
    p->lookups = take_scratch(self, lookup_entries(p) * sizeof(uint16_t));
}

static int64_t operations_size(const Rendering *r) {
    return (r->steps + r->erasures) * sizeof(Operation);
}

static int64_t narrowed_size(const Rendering *r) {
    return PIXEL_SIZE * (int64_t)narrowed_height(r) * narrowed_width(r);
}

static void place_view(Stager *self, Rendering *r, const Operation *operations) {
    int tallies = 0;
    int prepares = 0;
    for (int step = 0; step < r->steps; step++) {
        tallies = MAX(tallies, tally_size(operations[step].code));
        prepares |= prepare_count(operations[step].code);
    }
    r->taps = take_scratch(self, (int64_t)(r->view.x.size + r->view.y.size) * r->tap_stride *
                                     sizeof(int16_t));
    for (int i = 0; i < MIN(r->steps, 2); i++)
        r->canvases[i] = take_scratch(self, (int64_t)PIXEL_SIZE * pixel_count(r));
    if (tallies)
        r->tallies = take_scratch(self, (int64_t)lane_count(r) * tallies);
    if (prepares)
        r->tables = take_scratch(self, sizeof(Tables));
    if (operations_size(r))
        r->operations = take_upload(self, operations_size(r));
}

static void place_scratch(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    int64_t samples = (int64_t)kept_mcus(p) * p->mcu_blocks * BLOCK_SIZE;
    int64_t rows = length_of(p->rows);
    int64_t narrowed = 0;
    for (size_t view = 0; view < self->job->output_count; view++) {
        place_view(self, renderings + view,
                   program_at(self->job->outputs + view, index)->operations);
        narrowed += narrowed_size(renderings + view);
    }
    int64_t routes = (int64_t)scout_items(p) * WAYPOINTS * sizeof(Waypoint);
    p->coefficients = p->pixels =
        take_scratch(self, MAX(2 * samples, PIXEL_SIZE * rows * length_of(p->columns)));
    p->routes = p->planes = take_scratch(self, MAX(routes, MAX(samples, narrowed)));
    for (size_t view = 0, at = p->planes; view < self->job->output_count;
         at += narrowed_size(renderings + view++)) {
        renderings[view].narrowed = at;
    }
}

static void add_pieces(Picture *p, Piece *pieces, uint32_t start, uint32_t end, int mcu) {
    int siblings = end - start > LONGEST_UNSPLIT_BITS ? divide_up(end - start, PIECE_BITS) : 1;
    p->is_split |= siblings > 1;
    for (int number = 0; number < siblings; number++)
        pieces[p->piece_count++] = (Piece){start, end, mcu, number, siblings};
}

/* Every marker must be in order, even past the crop: libjpeg has ways of its own with the rest. */
static bool copy_segments(Stager *self, Picture *p) {
    const uint8_t *in = self->info.src->next_input_byte;
    const uint8_t *end = in + self->info.src->bytes_in_buffer;
    uintptr_t ahead = (uintptr_t)self->next_sample - (uintptr_t)in;
    uint8_t *data = self->staging->upload + p->words;
    uint8_t *out = data;
    int row = p->mcu_rows.first * p->mcus_across;
    int end_row = p->mcu_rows.end * p->mcus_across; /* by their first MCUs */
    for (int first = 0, number = 0; first < p->mcu_count; first += p->segment_mcus, number++) {
        while (row + p->mcu_columns.end <= first)
            row += p->mcus_across;
        bool needed = row < end_row && row + p->mcu_columns.first < first + p->segment_mcus;
        uint32_t start = 8 * (out - data);
        int marker = next_marker(&in, end, needed ? &out : NULL, ahead);
        if (first + p->segment_mcus < p->mcu_count ? marker != JPEG_RST0 + number % 8 : !marker)
            return false;
        if (needed) {
            add_pieces(p, (Piece *)(self->staging->upload + p->pieces), start, 8 * (out - data),
                       first);
        }
    }
    memset(out, 0, 4);
    p->word_count = (out - data) / 4 + 1;
    return true;
}

static bool fits(const Stager *self) {
    return self->uploaded <= (int64_t)self->staging->upload_room &&
           self->uploaded + self->scratch <= (int64_t)MIN(self->staging->arena_size, MAX_ARENA);
}

/* The last step for any picture, once the rest of its upload has a place. */
static bool stage_views(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    place_scratch(self, index, p, renderings);
    if (!fits(self))
        return false;
    for (size_t view = 0; view < self->job->output_count; view++) {
        const Rendering *r = renderings + view;
        memcpy(self->staging->upload + r->operations,
               program_at(self->job->outputs + view, index)->operations, operations_size(r));
        self->staging->steps = MAX(self->staging->steps, r->steps);
    }
    return true;
}

static Outcome stage_pixels(Stager *self, size_t index, const Source *source, Picture *p,
                            Rendering *renderings) {
    if (!plan_views(self, index, p, renderings))
        return DECLINED;
    size_t stride = p->bare_stride = row_stride(source);
    size_t size = (length_of(p->rows) - 1) * stride + 3 * length_of(p->columns);
    p->bare = take_upload(self, size);
    if (!stage_views(self, index, p, renderings))
        return NO_ROOM;
    memcpy(self->staging->upload + p->bare,
           source->data + p->rows.first * stride + 3 * p->columns.first, size);
    return STAGED;
}

static Outcome stage_jpeg(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    Header *info = &self->info;
    Codes codes = {0};
    int64_t scan_size = info->src->bytes_in_buffer;
    if ((int)info->image_width != p->width || (int)info->image_height != p->height ||
        scan_size > MAX_SCAN || !is_plain_scan(info, D_MAX_BLOCKS_IN_MCU) ||
        !plan_views(self, index, p, renderings) || !read_layout(info, p)) {
        return DECLINED;
    }
    read_codes(info, p, codes);

    int64_t most_pieces =
        length_of(p->mcu_rows) * p->mcus_across / p->segment_mcus + 2 + 8 * scan_size / PIECE_BITS;
    place_codes(self, p, codes);
    p->quantisers = take_upload(self, p->component_count * BLOCK_SIZE * sizeof(uint16_t));
    p->pieces = take_upload(self, most_pieces * sizeof(Piece));
    int64_t before_words = self->uploaded;
    p->words = take_upload(self, scan_size + 4);
    if (!fits(self))
        return NO_ROOM;
    if (!copy_segments(self, p))
        return DECLINED;
    /* The crop often needs far less than the whole scan. */
    self->uploaded = before_words + region_size(4 * p->word_count);
    if (!stage_views(self, index, p, renderings))
        return NO_ROOM;

    uint8_t *upload = self->staging->upload;
    if (p->builds_lookups)
        memcpy(upload + p->codes, codes, sizeof codes);
    for (int i = 0; i < p->component_count; i++) {
        memcpy((uint16_t *)(upload + p->quantisers) + i * BLOCK_SIZE,
               info->quant_tbl_ptrs[info->comp_info[i].quant_tbl_no]->quantval,
               BLOCK_SIZE * sizeof(uint16_t));
    }
    return STAGED;
}

static Outcome stage_sample(Stager *self, size_t index, Picture *p, Rendering *renderings) {
    const Task *task = self->job->tasks + index;
    const uint8_t *sample = self->job->bytes + task->start;
    Source source = image_of(self->job, index);
    bool is_bare = open_bare_png(&source);
    if (!(is_bare || task->codec == CODEC_JPEG) || checksum(sample, task->size) != task->checksum)
        return DECLINED;
    if (is_bare)
        return stage_pixels(self, index, &source, p, renderings);
    if (setjmp(self->escape))
        return DECLINED;
    /* A fresh decoder each time, or a file without tables would inherit another's. */
    jpeg_destroy_decompress(&self->info);
    jpeg_create_decompress(&self->info);
    jpeg_mem_src(&self->info, source.data, source.size);
    jpeg_read_header(&self->info, TRUE);
    return stage_jpeg(self, index, p, renderings);
}

static void share_codes(Stager *self, const Picture *p) {
    int free = 0;
    while (free < SHARED_CODES && self->code_owners[free])
        free++;
    if (free < SHARED_CODES)
        self->code_owners[free] = p;
}

/* By the CPU's own store, of every level. */
static void describe_storage(const Output *output, Storage *storage) {
    int size = storage->item_size = output->style.item_size;
    storage->format = output->format;
    storage->channels = channels_of(&output->style);
    uint8_t levels[3 * 256];
    uint32_t values[3 * 256];
    for (int i = 0; i < 3 * 256; i++)
        levels[i] = i / 3;
    if (size > 1)
        store_levels(&output->style, levels, (uint8_t *)values, sizeof levels);
    for (int i = 0; i < 3 * 256; i++) {
        storage->levels[i % 3][i / 3] = size == 1   ? levels[i]
                                        : size == 2 ? ((uint16_t *)values)[i]
                                                    : values[i];
    }
}

void stage_round(Staging *staging, const Job *job) {
    Stager self = {.staging = staging, .job = job, .uploaded = sizeof(Round)};
    self.info.err = jpeg_std_error(&self.errors);
    self.errors.error_exit = give_up;
    self.errors.emit_message = on_message;

    size_t views = job->output_count;
    size_t records = sizeof(Picture) + views * sizeof(Rendering);
    Round *round = (Round *)staging->upload;
    round->views = views;
    round->storages = take_upload(&self, views * sizeof(Storage));
    for (size_t view = 0; view < views; view++) {
        describe_storage(job->outputs + view,
                         (Storage *)(staging->upload + round->storages) + view);
    }
    size_t room = MIN(staging->upload_room, staging->arena_size) - self.uploaded;
    size_t count =
        MIN(MIN(job->count, room / (4 * records)), MIN(MAX_PICTURES, MAX_GRID_ROWS / views));
    round->pictures = take_upload(&self, count * sizeof(Picture));
    round->renderings = take_upload(&self, count * views * sizeof(Rendering));
    round->statuses = take_upload(&self, count * sizeof(uint32_t));
    uint32_t *statuses = (uint32_t *)(staging->upload + round->statuses);

    size_t taken = 0;
    for (bool empty = true; taken < count; taken++) {
        Picture *p = (Picture *)(staging->upload + round->pictures) + taken;
        Rendering *renderings = (Rendering *)(staging->upload + round->renderings) + taken * views;
        *p = (Picture){.width = job->tasks[taken].width, .height = job->tasks[taken].height};
        self.next_sample = job->bytes + job->tasks[MIN(taken + 1, count - 1)].start;
        int64_t uploaded = self.uploaded;
        int64_t scratch = self.scratch;
        Outcome outcome = stage_sample(&self, taken, p, renderings);
        statuses[taken] = outcome != STAGED;
        if (outcome == STAGED) {
            empty = false;
            if (p->builds_lookups)
                share_codes(&self, p);
            continue;
        }
        *p = (Picture){0};
        self.uploaded = uploaded;
        self.scratch = scratch;
        memset(renderings, 0, views * sizeof(Rendering));
        if (outcome == NO_ROOM && !empty)
            break; /* if it does not fit alone, it is the CPU's */
    }
    jpeg_destroy_decompress(&self.info);
    round->scratch = self.uploaded;
    round->size = self.uploaded + self.scratch;
    staging->pictures = taken;
    staging->uploaded = self.uploaded;
    staging->statuses = round->statuses;
}
