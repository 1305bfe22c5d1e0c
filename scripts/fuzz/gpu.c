/* A libFuzzer target for the GPU decoder, built for the host; kernel.sh builds and runs it.
 * Whatever the kernels accept, the CPU decoder must accept too, and with the same bytes. */
#include "task.h"
#include <sanitizer/asan_interface.h>

enum { ARENA = 1 << 20 };

/* Let the sanitizer see an access that leaves its region, though it stays in the arena. */
static void guard_regions(uint8_t *arena) {
    const Round *round = (const Round *)arena;
    const Picture *p = (const Picture *)(arena + round->pictures);
    const Rendering *r = (const Rendering *)(arena + round->renderings);
    uint32_t uploaded[] = {round->storages, round->pictures, round->renderings, round->statuses,
                           p->codes,        p->quantisers,   p->pieces,         p->words,
                           p->bare,         r->operations};
    uint32_t scratch[] = {p->lookups,     p->coefficients, p->planes,  r->taps,
                          r->canvases[0], r->canvases[1],  r->tallies, r->tables};
    ASAN_POISON_MEMORY_REGION(arena + round->size, ARENA - round->size);
    for (size_t i = 0; i < sizeof uploaded / sizeof *uploaded; i++)
        if (uploaded[i])
            ASAN_POISON_MEMORY_REGION(arena + uploaded[i] - REGION_GAP, REGION_GAP);
    for (size_t i = 0; i < sizeof scratch / sizeof *scratch; i++)
        if (scratch[i])
            ASAN_POISON_MEMORY_REGION(arena + round->scratch + scratch[i] - REGION_GAP, REGION_GAP);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size <= CHOICES)
        return 0;
    use_simd = best_simd();
    Task task;
    Output output;
    Job job = choose_job(data, size, &task, &output);

    static uint8_t upload[ARENA / 8] ALIGNED(16), arena[ARENA] ALIGNED(16);
    Staging staging = {.upload = upload, .upload_room = sizeof upload, .arena_size = ARENA};
    stage_round(&staging, &job);
    if (upload[staging.statuses])
        return 0;
    ASAN_UNPOISON_MEMORY_REGION(arena, ARENA);
    memset(arena, data[15], ARENA); /* what an earlier round left */
    memcpy(arena, upload, staging.uploaded);
    guard_regions(arena);

    size_t length = output_size(&output);
    uint8_t *out = memset(malloc(length), 0x5A, length);
    Launch launches[most_launches(&staging)];
    for (size_t i = 0, count = list_launches(&staging, launches); i < count; i++)
        emulate_launch(launches[i], arena, out, task.checksum);
    if (!arena[staging.statuses]) {
        Worker worker = {0};
        output.out = malloc(length);
        assert(!decode_sample(&worker, &job, 0) && !memcmp(out, output.out, length));
        worker_free(&worker);
        free(output.out);
    }
    free(out);
    return 0;
}
