"""The fetch stage brings a window's samples from storage into memory, with few, large reads.

Several threads read a window that begins in the page cache or on an SSD. From the first read that
might make a disk seek, one thread reads the rest in order: a second would turn streaming into
seeking. If a pass begins on cached samples, its first are read one by one, to be decoded meanwhile.

Scattered samples take a read each, which are made many at once and in the order in which they lie.
"""

import functools
import itertools
import math
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.index import Index
from shardkit.format.manifest import Shard
from shardkit.format.record import RECORD
from shardkit.imaging import native
from shardkit.plan.extents import SEEK_BYTES
from shardkit.plan.order import Window, covering
from shardkit.plan.selection import rows_by_part
from shardkit.reading import memory, threads
from shardkit.reading.contents.composition import by_shard
from shardkit.reading.stats import Meter
from shardkit.storage.scattered import read_pieces
from shardkit.storage.waiting import Waits

_LARGEST_READ = 16 << 20
_SMALLEST_PARALLEL_READ = 4 << 20  # botocore spends as long on a request as on 4 MB of its answer
_SCRATCH_BYTES = 32 << 20  # for all reads under way whose gaps have no room in the slot
_LOCAL_READERS = 4  # of the page cache or an SSD
_SCATTERED_GAP = 128 << 10  # longer ones would multiply what a server sends
_PIECES_AT_ONCE = 256  # which fill an SSD's queue, and take a hard disk two seconds
_PROBE_BYTES = 2 * mmap.PAGESIZE  # the first may be cached for the sake of the samples before
_SHARDS_CHECKED_AT_START = 4096
_LEAST_WINDOW_FOR_EARLY = 3  # times the samples that are read early
_EARLY_SECONDS = 0.2  # beside a busy Python thread, each small read waits 5 ms for the GIL

T = TypeVar("T")


@dataclass(frozen=True)
class Fetched:
    """A window's samples in memory, in the order of delivery."""

    window: Window
    records: np.ndarray
    buffer: np.ndarray
    starts: np.ndarray  # of each sample's bytes in `buffer`


class WindowSlot:
    """The memory of one window. It takes what the windows need, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.buffer = np.empty(0, np.uint8)
        self.used = 0

    def reserve(self, size: int, *, spare: bool = True) -> np.ndarray:
        if size > len(self.buffer):
            # With room to spare, and touched now, so that memory does not creep up over epochs.
            self.buffer = memory.allocate(min(self.limit, size + size // 2 * spare))
            self.buffer[:: mmap.PAGESIZE] = 0
        return self.buffer


@dataclass(frozen=True)
class _File:
    """A shard, or without one the index."""

    index: Index
    shard: Shard | None = None


_Fill = Callable[[_File, int, np.ndarray], bool]  # from an offset on, unless it declines


class _Read(NamedTuple):
    """Some of a shard. `run` gets its bytes with the function given; False if that declines."""

    file: _File
    offset: int
    size: int
    run: Callable[[_Fill], bool]


_Run = tuple[_File, np.ndarray]  # samples that one read of the index covers
_Asked = tuple[list[_Run], list[Callable[[], np.ndarray]], np.ndarray]  # records on their way


class Fetcher:
    """Sample numbers count through all of `indexes`.

    Unless it reads `ahead` of a loop that watches it, it reads a disk on the caller's thread, and
    each store keeps its own timeout.
    """

    def __init__(
        self, indexes: Sequence[Index], keep_cached: bool, meter: Meter, *, ahead: bool = True
    ) -> None:
        self._indexes, self._keep_cached, self._meter = indexes, keep_cached, meter
        self._starts = np.cumsum([0, *(index.samples for index in indexes)])
        self._parallel = max(index.store.parallel_reads for index in indexes)
        readers = self._parallel if self._parallel > 1 else _LOCAL_READERS * ahead
        self._pool = threads.ThreadPool("read", readers)
        self._scratch_size = min(_LARGEST_READ, _SCRATCH_BYTES // self._parallel)
        self._scratch_permits = threading.Semaphore(_SCRATCH_BYTES // self._scratch_size)
        self._under_way: dict[object, tuple[float, _File, int]] = {}
        self._waits, self._ahead = Waits(), ahead
        self._foreseen: deque[tuple[Window, _Asked]] = deque()

    def prepare(self) -> None:
        """On a disk, where it is cheap, find a missing shard now rather than in an hour."""
        for index in filter(_on_disk, self._indexes):
            shards = index.manifest.shards[:_SHARDS_CHECKED_AT_START]
            self._run(
                (_File(index, shard), 0, functools.partial(index.check_shard, shard))
                for shard in shards
            )
            self._run([(_File(index), 0, index.prefetch)])

    def foreseeing(self, windows: Iterator[Window]) -> Iterator[Window]:
        """The same windows. A server is asked for a window's records while the window before is
        fetched, so that each costs one round trip and not two."""
        if self._parallel == 1:
            yield from windows
            return
        for window in windows:
            if not (window.reads or self._foreseen):  # it takes hundreds of requests anyway
                yield window
                continue
            self._foreseen.append((window, self._ask_index(window)))
            if len(self._foreseen) > 1:
                yield self._foreseen[0][0]
                self._foreseen.popleft()
        if self._foreseen:
            yield self._foreseen[0][0]

    def fetch(self, window: Window, slot: WindowSlot, skip: int = 0) -> Fetched:
        """The window, or as much of its beginning as fits: a blend's size is an estimate.

        The slot's first `skip` bytes are left to the caller.
        """
        if not window.reads and (fetched := self._gather(window, slot, skip)):
            return fetched
        limit = slot.limit - skip
        runs, records, rows = self._look_up(window)
        offsets, sizes = records["offset"].astype(np.int64), records["size"].astype(np.int64)
        if sizes.sum() > limit:
            fitting = int(np.cumsum(sizes[rows]).searchsorted(limit, "right"))
            if window.copies is None or not fitting:
                file, samples = runs[0]
                raise file.index.sample_error(int(samples[0]), "the index contradicts itself")
            return self.fetch(window[:fitting], slot, skip)

        # Read through a gap where that is quicker than to seek over it.
        run_of = np.repeat(np.arange(len(runs)), [len(samples) for _, samples in runs])
        gaps = np.append(0, np.diff(offsets) - sizes[:-1])
        begins = (np.diff(run_of, prepend=-1) > 0) | (
            gaps > (SEEK_BYTES if window.reads else _SCATTERED_GAP)
        )
        gaps[begins] = 0
        keeps_gaps = (sizes + gaps).sum() <= limit
        ends = skip + np.cumsum(sizes + gaps * keeps_gaps)
        places, total = ends - sizes, int(ends[-1])
        buffer = slot.reserve(total)
        step = max(total // self._parallel, _SMALLEST_PARALLEL_READ)

        def reads() -> Iterator[_Read]:
            for first, end in itertools.pairwise([*np.flatnonzero(begins).tolist(), len(begins)]):
                file, out = runs[run_of[first]][0], buffer[places[first] : ends[end - 1]]
                if keeps_gaps or not gaps[first:end].any():
                    yield from self._whole(file, int(offsets[first]), out, step)
                else:
                    yield from self._sifted(file, offsets[first:end], sizes[first:end], out)

        self._read_shards(all_reads := list(reads()))
        self._meter.count_seeks(0 if window.reads else len(all_reads))
        self._mend_cached(runs, records, buffer, places)
        slot.used = total
        return Fetched(window, records.take(rows), buffer, places[rows])

    def fetch_early(self, window: Window, count: int, slot: WindowSlot) -> Fetched | None:
        """The window's first `count` samples, each with a read of its own, if all are cached.

        They can then be decoded while the rest is read. Scattered ones need not be cached.
        """
        if not window.reads:
            return self.fetch(window[:count], slot)
        could_be_cached = self._keep_cached and self._parallel == 1
        if not could_be_cached or len(window.samples) < count * _LEAST_WINDOW_FOR_EARLY:
            return None
        # First where the window's reads begin: if asking stirs a cold disk, it goes there anyway.
        cached = self._from_page_cache(window[window.samples.argmin(0, keepdims=True)], slot)
        return cached and self._from_page_cache(window[:count], slot)

    def oldest_read(self) -> tuple[float, str] | None:
        """For how long the oldest unanswered read has waited, and what it is for."""
        reads = list(self._under_way.values())
        if not reads:
            return None
        since, file, offset = min(reads, key=lambda read: read[0])
        where = file.index.store.describe(file.shard.name if file.shard else file.index.name)
        what = f"shard {where}, at byte {offset:,}," if file.shard else where
        return time.monotonic() - since, what

    def close(self) -> None:
        self._waits.cancel()
        self._pool.close()

    def _gather(self, window: Window, slot: WindowSlot, skip: int) -> Fetched | None:
        """Scattered samples from local files. None leaves them, and any fault, to the usual way."""
        wanted, rows = np.unique(window.samples, return_inverse=True)
        records, shards = np.empty(len(wanted), RECORD), np.empty(len(wanted), np.int64)
        parts = list(rows_by_part(self._starts, wanted))
        for part, own in parts:
            index, samples = self._indexes[part], wanted[own] - self._starts[part]
            look_up = functools.partial(index.scattered_records, samples)
            (found,) = self._run([(_File(index), 0, look_up)])
            if found is None:
                return None
            records[own], shards[own] = found, index.shard_numbers(samples)
        sizes = records["size"].astype(np.int64)
        if (total := skip + int(sizes.sum())) > slot.limit:
            fitting = int(np.cumsum(sizes[rows]).searchsorted(slot.limit - skip, "right"))
            return self._gather(window[:fitting], slot, skip) if fitting else None
        places, buffer = skip + np.cumsum(sizes) - sizes, slot.reserve(total)
        table = np.column_stack([shards, records["offset"].astype(np.int64), sizes, places])
        for part, own in parts:
            if not self._read_pieces(self._indexes[part], table[own], buffer):
                return None
        self._meter.count_read(total - skip)
        slot.used = total
        return Fetched(window, records.take(rows), buffer, places[rows])

    def _read_pieces(self, index: Index, table: np.ndarray, buffer: np.ndarray) -> bool:
        """Each row has a shard's number, an offset, a size and a place in the buffer."""
        names, calls = index.manifest.table.names, []
        in_turn = index.store.may_seek(names[table[0, 0]])
        for first in range(0, len(table), _PIECES_AT_ONCE):
            pieces = table[first : first + _PIECES_AT_ONCE]
            shards, pieces[:, 0] = np.unique(pieces[:, 0], return_inverse=True)
            paths = [index.store.path(names[number]) for number in shards.tolist()]
            read = functools.partial(read_pieces, paths, pieces, buffer, self._keep_cached)
            file = _File(index, index.manifest.shards[int(shards[0])])
            call = functools.partial(self._watched, file, int(pieces[0, 1]), read)
            calls.append(call if in_turn else self._pool.submit(call).result)
        with self._meter.reading():
            misses = [call() for call in calls]
        self._meter.count_seeks(sum(filter(None, misses)))
        return None not in misses

    def _from_page_cache(self, window: Window, slot: WindowSlot) -> Fetched | None:
        runs, records, rows = self._look_up(window)
        sizes = records["size"].astype(np.int64)
        places, total = np.cumsum(sizes) - sizes, int(sizes.sum())
        if total > slot.limit:
            return None
        buffer = slot.reserve(total, spare=False)  # a window will outgrow it anyway
        deadline = time.monotonic() + _EARLY_SECONDS
        left = deque(zip(records["offset"].tolist(), places.tolist(), sizes.tolist(), strict=True))

        def pieces(count: int) -> Iterator[tuple[int, memoryview]]:
            while count and time.monotonic() < deadline:
                (offset, place, size), count = left.popleft(), count - 1
                yield offset, buffer.data[place : place + size]

        for file, samples in runs:
            assert file.shard
            offset, store = left[0][0], file.index.store
            read = functools.partial(store.read_cached, file.shard.name, pieces(len(samples)))
            if not all(self._run([(file, offset, read)])) or time.monotonic() >= deadline:
                return None
        self._meter.count_read(total)
        slot.used = total
        return Fetched(window, records.take(rows), buffer, places[rows])

    def _look_up(self, window: Window) -> tuple[list[_Run], np.ndarray, np.ndarray]:
        """Its runs, their records, and the row among those of each sample that it delivers."""
        foreseen = self._foreseen and self._foreseen[0][0] is window
        runs, tables, rows = self._foreseen[0][1] if foreseen else self._ask_index(window)
        with self._meter.reading():
            return runs, np.concatenate([table() for table in tables]), rows

    def _ask_index(self, window: Window) -> _Asked:
        wanted, rows = np.unique(window.samples, return_inverse=True)
        runs = list(self._runs(window.reads or covering(wanted), wanted))
        tables = self._begin((run[0], 0, functools.partial(_records, *run)) for run in runs)
        return runs, tables, rows

    def _runs(self, reads: list[tuple[int, int]], wanted: np.ndarray) -> Iterator[_Run]:
        """The wanted samples of each read and shard, by their numbers in their own dataset."""
        for start, stop in reads:
            for index, shard, first, end in by_shard(self._indexes, start, stop):
                low, high = wanted.searchsorted([start, start + end - first])
                if low < high:
                    yield _File(index, shard), wanted[low:high] - (start - first)
                start += end - first

    def _whole(self, file: _File, offset: int, out: np.ndarray, step: int) -> Iterator[_Read]:
        """Even reads of about `step` bytes, in whole pages."""
        count = max(round(len(out) / step), math.ceil(len(out) / _LARGEST_READ), 1)
        step = max(math.ceil(len(out) / count / mmap.PAGESIZE), 1) * mmap.PAGESIZE

        def read(at: int, fill: _Fill) -> bool:
            return fill(file, offset + at, out[at : at + step])

        for at in range(0, len(out), step):
            yield _Read(file, offset + at, min(step, len(out) - at), functools.partial(read, at))

    def _sifted(
        self, file: _File, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray
    ) -> Iterator[_Read]:
        """Reads through the gaps between some samples, that put only the samples in `out`."""
        pieces = np.flatnonzero(np.diff((offsets - offsets[0]) // self._scratch_size)) + 1
        table = np.column_stack([offsets, sizes, np.cumsum(sizes) - sizes])

        def read(start: int, length: int, samples: list[list[int]], fill: _Fill) -> bool:
            with self._scratch_permits:
                scratch = memory.allocate(length)  # aligned
                if not fill(file, start, scratch):
                    return False
                for offset, size, place in samples:
                    out[place : place + size] = scratch[offset - start : offset - start + size]
                return True

        for piece in np.split(table, pieces):
            samples = piece.tolist()
            span = samples[0][0], samples[-1][0] + samples[-1][1] - samples[0][0]
            yield _Read(file, *span, functools.partial(read, *span, samples))

    def _mend_cached(
        self, runs: list[_Run], records: np.ndarray, buffer: np.ndarray, places: np.ndarray
    ) -> None:
        """Fetch again what a cache had wrong. The decoders report what stays wrong."""

        def mend(index: Index, samples: np.ndarray, rows: slice) -> None:
            entries = records[rows][["size", "checksum"]].tolist()
            spans = zip(samples.tolist(), places[rows].tolist(), entries, strict=True)
            for sample, place, (size, checksum) in spans:
                span = buffer.data[place : place + size]
                if native.crc32(span) != checksum and not index.fetch_again(sample, span):
                    return

        first = 0
        for file, samples in runs:
            rows, first = slice(first, first + len(samples)), first + len(samples)
            if file.index.store.keeps_copies:
                offset = int(records["offset"][rows.start])
                self._watched(file, offset, functools.partial(mend, file.index, samples, rows))

    def _read_shards(self, reads: list[_Read]) -> None:
        """Several at once from a server, the page cache or an SSD; the rest in turn, from here."""
        at_once: dict[Index, bool] = {}

        def attempt(read: _Read) -> bool:
            index = read.file.index
            if at_once[index] and self._read(read, self._fill_without_seeking):
                return True
            at_once[index] = False  # each further miss could cost a seek
            return False

        with self._meter.reading():
            attempts = []
            for read in reads:
                if (index := read.file.index) not in at_once:
                    ask = functools.partial(self._begins_without_seeking, read)
                    at_once[index] = self._watched(read.file, read.offset, ask)
                call = functools.partial(attempt, read)
                attempts.append(self._pool.submit(call).result if at_once[index] else call)
            for read, succeeded in zip(reads, attempts, strict=True):
                if not succeeded():
                    self._read(read, self._fill)

    def _begins_without_seeking(self, read: _Read) -> bool:
        """If asking stirs a cold disk, it goes there anyway."""
        store, shard = read.file.index.store, read.file.shard
        assert shard
        start = read.offset, memoryview(bytearray(min(read.size, _PROBE_BYTES)))
        cached = self._keep_cached and store.read_cached(shard.name, [start])
        return cached or not store.may_seek(shard.name)

    def _read(self, read: _Read, fill: _Fill) -> bool:
        if done := self._watched(read.file, read.offset, functools.partial(read.run, fill)):
            self._meter.count_read(read.size)
        return done

    def _fill(self, file: _File, offset: int, out: np.ndarray) -> bool:
        index, shard = file.index, file.shard
        assert shard
        try:
            index.store.stream_into(shard.name, offset, out.data, keep_cached=self._keep_cached)
        except OSError as error:
            raise index.read_error(shard, offset, error) from error
        return True

    def _fill_without_seeking(self, file: _File, offset: int, out: np.ndarray) -> bool:
        store, shard = file.index.store, file.shard
        assert shard
        cached = self._keep_cached and store.stream_cached(shard.name, offset, out.data)
        return cached or (not store.may_seek(shard.name) and self._fill(file, offset, out))

    def _run(self, reads: Iterable[tuple[_File, int, Callable[[], T]]]) -> list[T]:
        """Those from a server all at once, and those from a disk in turn."""
        with self._meter.reading():
            return [call() for call in self._begin(reads)]

    def _begin(self, reads: Iterable[tuple[_File, int, Callable[[], T]]]) -> list[Callable[[], T]]:
        """For each read, a call that gives its result. A disk is not asked until that call."""
        calls: list[Callable[[], T]] = []
        for read in reads:
            call = functools.partial(self._watched, *read)
            calls.append(call if _on_disk(read[0].index) else self._pool.submit(call).result)
        return calls

    def _watched(self, file: _File, offset: int, read: Callable[[], T]) -> T:
        if self._waits.cancelled.is_set():
            raise ShardkitError("The reader was closed.")
        self._under_way[read] = time.monotonic(), file, offset
        try:
            return self._waits.run(read) if self._ahead else read()
        finally:
            del self._under_way[read]


def _on_disk(index: Index) -> bool:
    return index.store.parallel_reads == 1


def _records(file: _File, samples: np.ndarray) -> np.ndarray:
    if file.shard and _on_disk(file.index):  # a server tells a shard's size with its bytes
        file.index.check_shard(file.shard)
    first = int(samples[0])
    return file.index.records(first, int(samples[-1]) + 1).take(samples - first)
