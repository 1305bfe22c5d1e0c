"""The probes of a packed dataset."""

import contextlib
import inspect
import math
import os
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from shardkit.bench.findings import BATCH_SIZE, Findings, Measurement, RecipeRates
from shardkit.bench.probe.eviction import evict_files
from shardkit.bench.probe.runner import Probe, ProbeRunner, Tally
from shardkit.bench.recipes.recipe import Workload
from shardkit.errors import UsageError
from shardkit.format.index import Index
from shardkit.format.manifest import Shard
from shardkit.imaging.crops import Buckets
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import FULL, Order, Schedule
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.reading.dataset import Dataset, composition_of, index_of
from shardkit.reading.distributed.ranks import fits_in_cache
from shardkit.reading.fetch import Fetcher, WindowSlot
from shardkit.reading.fidelity import check_recipe
from shardkit.reading.reader import Reader
from shardkit.reading.stats import Meter
from shardkit.storage import LocalStore, Store
from shardkit.storage.machine import memory_for_cache, usable_cores
from shardkit.storage.stream import FileStream
from shardkit.text import counted

BUFFER_BYTES: int = inspect.signature(Reader).parameters["buffer_bytes"].default
PAGE = 4096

_DECODED_BYTES = 32 << 20
_DECODED_BATCH = 256
_ANY_SIZE: dict[str, Any] = {"upscale": True}  # the rate is right, and a note tells the rest
_SCATTERED_AT_ONCE = 128  # or a hard disk would overrun the probe's time by far


def measure_dataset(dataset: Dataset, work: Workload, runner: ProbeRunner) -> Findings:
    index, options = index_of(dataset), runner.options
    store, manifest = index.store, index.manifest
    if not manifest.has_images:
        raise UsageError(
            f"{store.location} has no images, which bench-io's recipes decode. `reader.stats()` "
            "tells whether a loop waits for its arrays."
        )
    extents = composition_of(dataset).read_extents(shuffled=True)
    local = isinstance(store, LocalStore)

    def run_cold(name: str, probe: Probe, readers: int, seconds: float = math.inf) -> Measurement:
        if local:
            evict_files(store.describe(shard.name) for shard in manifest.shards)
        return runner.run(name, probe, readers, seconds)

    # First, so that a recipe that fails on these pictures does so at once.
    decoding, recipe = measure_decoding(dataset, work, runner, _may_have_gpu())
    readers = min(options.ranks, index.samples)
    if readers > 1 and local and extents.size <= extents.window_bytes(BUFFER_BYTES, True):
        readers = 1
        runner.notes.append(
            "The dataset fits in one shuffle window. All ranks read the same bytes through the "
            "page cache, so the disk sees one Reader."
        )
    fetch, pages = partial(fetch_as_reader, index, extents), partial(read_pages, index)
    scatter = partial(fetch, shuffle=FULL)
    reads = {
        "reader": run_cold("shardkit Reader", fetch, readers, options.seconds),
        "scattered": run_cold('shuffle="full"', scatter, readers, options.brief_seconds),
        "seeks": run_cold("4 kB at random", pages, readers, options.brief_seconds),
    }
    with runner.optional():
        peer, busy = partial(read_as_webdataset, index), min(options.ranks, len(manifest.shards))
        reads["webdataset"] = run_cold("webdataset", peer, busy, options.seconds)
        if busy < options.ranks:
            runner.notes.append(
                f"webdataset splits by shard, so it has only {counted(busy, 'reader')}."
            )

    room = options.memory or memory_for_cache()
    if options.memory:
        fits = extents.size <= options.memory
    else:
        fits = fits_in_cache(extents.size, options.ranks, BUFFER_BYTES)
    loop = partial(read_epochs, dataset, work, options.epochs, "keep" if fits else "drop")
    return Findings(
        path=runner.path,
        kind="dataset",
        options=options,
        images=index.samples,
        count="exact",
        bytes=manifest.size,
        cache_room=room,
        # A Reader keeps all of a dataset in the page cache, or none of it.
        uncached=1.0 if not (local and fits) else None if room is None else 0.0,
        reads=reads,
        decoding=decoding,
        recipe=recipe,
        remote=not local,
        is_sorted=extents.by_class and extents.size > extents.window_bytes(BUFFER_BYTES, True),
        epochs=run_cold("epochs", loop, options.ranks) if options.epochs else None,
    )


def measure_decoding(
    dataset: Dataset, work: Workload, runner: ProbeRunner, gpu: bool = False
) -> tuple[dict[str, Measurement], RecipeRates | None]:
    """To the bare crop, by device; and with the recipe, if there is one."""

    def run(name: str, batch_size: int, arguments: dict[str, Any]) -> Measurement:
        probe = partial(decode_in_memory, dataset, batch_size, arguments)
        return runner.run(name, probe, 1, runner.options.brief_seconds)

    cores, recipe = usable_cores(), None
    threads = f"Reader, {counted(cores, 'thread')}"
    if work.recipe:
        runner.notes.extend(_refusals(dataset, work))
        name = threads if work.native else f"Reader, transform in {counted(cores, 'worker')}"
        batch_size = min(max(BATCH_SIZE, 4 * cores), _DECODED_BATCH)  # of floats, and many views
        recipe = RecipeRates(
            work.views, work.native, {"cpu": run(name, batch_size, work.arguments)}
        )
    bare = {"cpu": run(threads, _DECODED_BATCH, {"crop": work.crop})}
    if gpu:
        with runner.optional():
            on_gpu = partial(run, "Reader, one GPU", _DECODED_BATCH)
            bare["gpu"] = on_gpu({"crop": work.crop, "device": "cuda"})
            if recipe and work.native:
                recipe.decoding["gpu"] = on_gpu(work.arguments | {"device": "cuda"})
    return bare, recipe


def _refusals(dataset: Dataset, work: Workload) -> Iterator[str]:
    try:
        if not work.arguments.get("upscale"):
            check_recipe(composition_of(dataset), work.crops, work.arguments.get("transform"))
    except UsageError as error:
        yield f"A Reader would refuse this recipe at the packed size. {error}"


def fetch_as_reader(
    index: Index, extents: Extents, tally: Tally, shuffle: bool | str = True
) -> None:
    """A shuffling Reader's plan and fetcher, without its decoder."""
    setup = Setup(tally.ranks, BATCH_SIZE, max(BUFFER_BYTES, extents.smallest_buffer))
    schedule = Schedule(extents, Order(shuffle, seed=0, drop_last=False), setup, tally.rank)
    slot = WindowSlot(extents.window_bytes(setup.buffer_bytes, shuffle=True))
    slot.reserve(extents.size // tally.ranks)
    meter = _TallyMeter(tally, extents.count / extents.size)
    with contextlib.closing(Fetcher([index], False, meter)) as fetcher:
        fetcher.prepare()
        index.records(extents.count - 1, extents.count)  # waits for the prefetched index
        tally.start()
        for window in schedule.windows(Position()):
            if window.epoch:
                break
            step = len(window.samples) if window.reads else _SCATTERED_AT_ONCE
            for first in range(0, len(window.samples), step):
                fetcher.fetch(window[first : first + step], slot)
        tally.finish()


class _TallyMeter(Meter):
    def __init__(self, tally: Tally, images_per_byte: float) -> None:
        super().__init__()
        self._tally, self._images_per_byte = tally, images_per_byte

    def count_read(self, size: int) -> None:
        self._tally.add(size * self._images_per_byte, size)


def read_pages(index: Index, tally: Tally) -> None:
    """Tiny reads at random places, which cost a seek and little else: as many at once as a
    Reader has under way."""
    store, choose = index.store, random.Random(tally.rank)
    count = index.manifest.size // (16 * PAGE * tally.ranks * store.parallel_reads) + 1

    def read() -> None:
        page = memoryview(bytearray(PAGE))
        for _ in range(count):
            shard = choose.choice(index.manifest.shards)
            offset = choose.randrange(0, shard.size, PAGE)
            out = page[: shard.size - offset]
            store.stream_into(shard.name, offset, out, keep_cached=False)
            tally.add(0, len(out))

    _connect(index)
    tally.start()
    with ThreadPoolExecutor(store.parallel_reads) as pool:
        for reads in [pool.submit(read) for _ in range(store.parallel_reads)]:
            reads.result()


def _connect(index: Index) -> None:
    """A forked process makes a client of its own, which is no part of the storage's speed."""
    index.records(0, 1)


def read_as_webdataset(index: Index, tally: Tally) -> None:
    """The webdataset library's pipeline without decoding: shuffled shards, split among ranks."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # seconds, for nothing
    from webdataset.tariterators import group_by_keys, tar_file_expander

    shards = random.Random(0).sample(index.manifest.shards, len(index.manifest.shards))
    _connect(index)
    tally.start()
    for shard in shards[tally.rank :: tally.ranks]:
        with _open(index.store, shard) as stream:
            done = 0
            for _ in group_by_keys(tar_file_expander([{"url": shard.name, "stream": stream}])):
                position = stream.tell()
                tally.add(1, position - done)
                done = position


def _open(store: Store, shard: Shard) -> Any:
    if isinstance(store, LocalStore):
        return open(store.describe(shard.name), "rb")  # just as the library opens a path
    stream = FileStream(store, shard.name, shard.size)

    def read(size: int) -> bytes:
        return bytes(stream.span(stream.position, min(size, shard.size - stream.position)))

    return contextlib.nullcontext(SimpleNamespace(read=read, tell=lambda: stream.position))


def decode_in_memory(
    dataset: Dataset, batch_size: int, arguments: dict[str, Any], tally: Tally
) -> None:
    """A Reader that goes over the first few megabytes again and again."""
    index = index_of(dataset)
    index.read_through(_Remembering)  # in this process only
    wanted = max(_DECODED_BYTES * index.samples // index.manifest.size, BATCH_SIZE)
    parts = min(max(index.samples // wanted, 1), MAX_WORLD_SIZE)
    with Reader(
        dataset,
        min(batch_size, index.samples // parts),
        seed=0,
        drop_last=not isinstance(arguments.get("crop"), Buckets),  # none might fill a batch
        threads=usable_cores(),
        rank=0,
        world_size=parts,
        **arguments | _ANY_SIZE,
    ) as reader:
        for _ in _finished_batches(reader):
            pass
        tally.start()
        while True:
            for images in _finished_batches(reader):
                tally.add(images)


def _finished_batches(reader: Reader) -> Iterator[int]:
    for batch in reader:
        last = batch.images[-1] if isinstance(batch.images, list) and batch.images else batch.images
        if getattr(last, "is_cuda", False):
            last[-1, -1, -1, -1].item()  # waits for the GPU
        yield len(batch.indices)


class _Remembering(Store):
    """Answers a read that it has seen before from memory."""

    def __init__(self, store: Store) -> None:
        self._store, self.location = store, store.location
        self._reads: dict[tuple[str, int, int], bytearray] = {}

    def size(self, name: str) -> int:
        return self._store.size(name)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        key = name, offset, len(out)
        if key not in self._reads:
            self._reads[key] = self._store.read(*key)
        out[:] = self._reads[key]


def read_epochs(
    dataset: Dataset, work: Workload, epochs: int, page_cache: str, tally: Tally
) -> None:
    """A training loop with no model."""
    index = index_of(dataset)
    with Reader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        seed=0,
        threads=max(usable_cores() // tally.ranks, 1),
        rank=tally.rank,
        world_size=tally.ranks,
        page_cache=page_cache,
        **work.arguments | _ANY_SIZE,
    ) as reader:
        tally.start()
        for _ in range(epochs):
            for images in _finished_batches(reader):
                tally.add(images, images * index.manifest.size // index.samples)
            tally.wait_for_others()
        tally.finish()


def _may_have_gpu() -> bool:
    """Without importing torch, which takes seconds."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    return driver and not hidden and find_spec("torch") is not None
