"""Ways of reading a packed dataset. Each is the `Work` of a trial."""

import contextlib
import inspect
import io
import os
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from shardkit.bench.epochs import BATCH_SIZE
from shardkit.bench.folder_probes import CROP
from shardkit.bench.trial import Tally
from shardkit.format.index import Index
from shardkit.format.manifest import Shard
from shardkit.imaging.crops import RandomResizedCrop
from shardkit.plan.extents import Extents
from shardkit.plan.schedule import Order, Position, Schedule
from shardkit.plan.split import Layout
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.reading.dataset import Dataset, index_of
from shardkit.reading.fetcher import Fetcher, Slot
from shardkit.reading.reader import Reader
from shardkit.reading.stats import Meter
from shardkit.storage import LocalStore, Store
from shardkit.storage.machine import usable_cores

BUFFER_BYTES: int = inspect.signature(Reader).parameters["buffer_bytes"].default
PAGE = 4096

_DECODED_BYTES = 32 << 20
_DECODED_BATCH = 256
_REMOTE_READ_BYTES = 8 << 20


def fetch_as_reader(index: Index, extents: Extents, tally: Tally) -> None:
    """A shuffling Reader's plan and fetcher, without its decoder."""
    layout = Layout(tally.ranks, BATCH_SIZE, max(BUFFER_BYTES, extents.smallest_buffer))
    schedule = Schedule(extents, Order(shuffle=True, seed=0, drop_last=False), layout, tally.rank)
    slot = Slot(extents.window_bytes(layout.buffer_bytes, shuffle=True))
    slot.reserve(extents.size // tally.ranks)
    meter = _TallyMeter(tally, extents.count / extents.size)
    with contextlib.closing(Fetcher(index, None, 0, False, meter)) as fetcher:
        fetcher.prepare()
        index.records(extents.count - 1, extents.count)  # waits for the prefetched index
        tally.start()
        for window in schedule.windows(Position()):
            if window.epoch:
                break
            fetcher.fetch(window, slot)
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


def _open(store: Store, shard: Shard) -> io.BufferedReader:
    if isinstance(store, LocalStore):
        return open(store.describe(shard.name), "rb")  # just as the library opens a path
    return io.BufferedReader(_StoredFile(store, shard), _REMOTE_READ_BYTES)


class _StoredFile(io.RawIOBase):
    def __init__(self, store: Store, shard: Shard) -> None:
        self._store, self._shard, self._position = store, shard, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: self._shard.size - self._position]
        if out:
            self._store.read_into(self._shard.name, self._position, out)
        self._position += len(out)
        return len(out)


def decode_in_memory(dataset: Dataset, device: str | None, tally: Tally) -> None:
    """A Reader that goes over the first few megabytes again and again."""
    index = index_of(dataset)
    index.store = _Remembering(index.store)  # in this process only
    wanted = max(_DECODED_BYTES * index.samples // index.manifest.size, BATCH_SIZE)
    parts = min(max(index.samples // wanted, 1), MAX_WORLD_SIZE)
    with Reader(
        dataset,
        min(_DECODED_BATCH, index.samples // parts),
        drop_last=True,
        crop=training_crop(index),
        device=device,
        threads=usable_cores(),
        rank=0,
        world_size=parts,
    ) as reader:
        for _ in _finished_batches(reader, device):
            pass
        tally.start()
        while True:
            for images in _finished_batches(reader, device):
                tally.add(images)


def _finished_batches(reader: Reader, device: str | None) -> Iterator[int]:
    for batch in reader:
        if device:
            batch.images[-1, -1, -1, -1].item()  # waits for the GPU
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


def read_epochs(dataset: Dataset, epochs: int, page_cache: str, tally: Tally) -> None:
    """A training loop with no model."""
    index = index_of(dataset)
    with Reader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        crop=training_crop(index),
        threads=max(usable_cores() // tally.ranks, 1),
        rank=tally.rank,
        world_size=tally.ranks,
        page_cache=page_cache,
    ) as reader:
        tally.start()
        for _ in range(epochs):
            for images in _finished_batches(reader, None):
                tally.add(images, images * index.manifest.size // index.samples)
            tally.meet()
        tally.finish()


def training_crop(index: Index) -> RandomResizedCrop:
    images = index.manifest.index
    return RandomResizedCrop(min(CROP, images.max_width, images.max_height), flip=True)


def may_have_gpu() -> bool:
    """Without importing torch, which takes seconds."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    return driver and not hidden and find_spec("torch") is not None
