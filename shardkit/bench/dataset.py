"""Measuring a packed dataset."""

from functools import partial
from typing import Any

from shardkit.bench import cold, epochs
from shardkit.bench import dataset_probes as probes
from shardkit.bench.findings import Findings
from shardkit.bench.options import BenchOptions
from shardkit.bench.trial import ProbeFailed, Runner, Trial, Work
from shardkit.plan.extents import Extents
from shardkit.reading.dataset import Dataset, index_of
from shardkit.reading.ranks import fits_in_cache
from shardkit.storage import LocalStore
from shardkit.storage.machine import usable_cores
from shardkit.text import counted


def measure_dataset(dataset: Dataset, options: BenchOptions, runner: Runner) -> Findings:
    index = index_of(dataset)
    store, manifest, marks = index.store, index.manifest, index.marks()
    extents = Extents(marks["sample"], marks["position"])
    local = isinstance(store, LocalStore)
    notes = []

    def run_cold(name: str, work: Work, readers: int, **limits: Any) -> Trial:
        if local:
            cold.chill_files(store.describe(shard.name) for shard in manifest.shards)
        return runner.run(name, work, readers, **limits)

    readers = min(options.ranks, index.samples)
    if readers > 1 and local and extents.size <= extents.window_bytes(probes.BUFFER_BYTES, True):
        readers = 1
        notes.append(
            "The dataset fits in one shuffle window. All ranks read the same bytes through the "
            "page cache, so the disk sees one Reader."
        )
    work = partial(probes.fetch_as_reader, index, extents)
    storage = run_cold("shardkit Reader", work, readers, seconds=options.seconds)
    work = partial(probes.read_pages, index)
    pages = run_cold("4 kB at random", work, readers, seconds=options.brief_seconds)
    reads = {"reader": storage, "seeks": pages}
    try:
        work = partial(probes.read_as_webdataset, index)
        busy = min(options.ranks, len(manifest.shards))
        reads["webdataset"] = run_cold("webdataset", work, busy, seconds=options.seconds)
        if busy < options.ranks:
            notes.append(f"webdataset splits by shard, so it has only {counted(busy, 'reader')}.")
    except ProbeFailed as error:
        notes.append(str(error))

    decoding = {"cpu": measure_decoding(dataset, None, options, runner)}
    if probes.may_have_gpu():
        try:
            decoding["gpu"] = measure_decoding(dataset, "cuda", options, runner)
        except ProbeFailed as error:
            notes.append(str(error))

    if local:
        doubt = cold.doubt(storage, store.location)
    else:
        doubt = "The data is remote, and the server's caches cannot be emptied from here."
    room = options.cache_room()
    if options.memory:
        fits = extents.size <= options.memory
    else:
        fits = fits_in_cache(extents.size, options.ranks, probes.BUFFER_BYTES)
    findings = Findings(
        path=runner.path,
        kind="dataset",
        images=index.samples,
        count="exact",
        bytes=manifest.size,
        cache_room=room,
        # A Reader keeps all of a dataset in the page cache, or none of it.
        uncached=1.0 if not (local and fits) else None if room is None else 0.0,
        cold=doubt is None,
        storage=storage,
        fastest_images_per_s=storage.images_per_s,
        seek_share=min(storage.reads_per_s / pages.reads_per_s, 1),
        reads=reads,
        decoding=decoding,
        notes=[doubt, *notes] if doubt else notes,
        remote=not local,
    )
    if options.epochs:
        work = partial(probes.read_epochs, dataset, options.epochs, "keep" if fits else "drop")
        points = epochs.timeline_points(options.epochs)
        timeline = run_cold("epochs", work, options.ranks, points=points).timeline
        findings.epochs = epochs.analyse(timeline, index.samples, options.epochs, options.ranks)
    return findings


def measure_decoding(
    dataset: Dataset, device: str | None, options: BenchOptions, runner: Runner
) -> Trial:
    name = "Reader, one GPU" if device else f"Reader, {counted(usable_cores(), 'thread')}"
    work = partial(probes.decode_in_memory, dataset, device)
    return runner.run(name, work, 1, options.brief_seconds)
