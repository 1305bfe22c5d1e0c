"""Opening a dataset's index, and reading it by ranges, so that memory does not grow with it."""

import bisect
import contextlib
import functools
import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from shardkit.errors import DataError, UsageError, warn
from shardkit.format import tar
from shardkit.format.manifest import Manifest, Shard, load_dataset
from shardkit.format.outgrown import LastingTables
from shardkit.format.pinning import OtherIndex
from shardkit.format.record import ENTRY_BYTES, RECORD, SIZES_NAME, decode_sizes, seals
from shardkit.format.sections import INDEX_NAME, MARK, section_ends
from shardkit.storage import LocalStore, StorageOptions, Store, open_store
from shardkit.storage.cache import BlockCache, CachedStore
from shardkit.storage.scattered import read_pieces
from shardkit.storage.store import ShortRead, Unavailable
from shardkit.storage.stream import FileStream

T = TypeVar("T")
P = ParamSpec("P")

_REMEDY = "`shardkit verify` lists all damage."
_REPLACED = "The dataset has been changed or replaced since it was opened: open it again."
_PREFETCH_LIMIT = 128 << 20
_MARKS_PER_READ = 1 << 20
# A cache repeats the manifest's sizes. Beyond this, only a byte that arrives proves one.
_TRUSTED_BYTES = 16 << 20
_HASHED_AT_OPENING = 8 << 20

CACHE_BYTES = 100 << 30
SIZES_PER_BLOCK = 4096


class DamagedIndex(DataError):
    cause: str  # without the file and the remedy


class _DamagedSizes(DataError):
    pass


def _again_if_cached(
    read: "Callable[Concatenate[Index, P], T]",
) -> "Callable[Concatenate[Index, P], T]":
    """Damage drops the cached copy, which may date from a server's bad moment."""

    @functools.wraps(read)
    def reading(index: "Index", /, *arguments: P.args, **options: P.kwargs) -> T:
        if index.store.keeps_copies:
            with contextlib.suppress(DamagedIndex, _DamagedSizes):
                return read(index, *arguments, **options)
        return read(index, *arguments, **options)

    return reading


class Index:
    """Everything that it returns has been checked; damage raises DataError."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self.name, self.sizes_name = manifest.file(INDEX_NAME), manifest.file(SIZES_NAME)
        self._own_store = store  # for the index itself, and the original sizes
        self._pinned: LastingTables | None = None
        self.samples = manifest.samples
        self._marks_at, self._names_at, expected = section_ends(manifest)
        with self._reading():
            if (size := store.size(self.name)) != expected:
                raise self._damaged(f"it has {size:,} bytes, not {expected:,}")
            if size > _TRUSTED_BYTES:
                store.read(self.name, size - 1, 1)
        self.shard_starts = np.append(0, manifest.table.samples.cumsum())
        self._checked: set[str] = set()

    def pin(self, manifest: bytearray) -> None:
        """Refuse any other index that takes this one's place. `manifest` is as it was read."""
        with self._reading():
            self._own_store = self._pinned = LastingTables(self.store, self.manifest, manifest)

    @_again_if_cached
    def check_identity(self) -> None:
        """Refuse another dataset's index. A large one is read whole only if the original sizes,
        which are sealed for one index, do not vouch for the manifest.

        A damaged one is left to the reads that meet the damage, so that the rest can be rescued.
        """
        digest, size = hashlib.sha256(), section_ends(self.manifest)[-1]
        if size > _HASHED_AT_OPENING:
            with contextlib.suppress(_DamagedSizes):
                self.original_sizes(0, 1)
                return
        with self._reading():
            for at in range(0, size, _TRUSTED_BYTES):
                digest.update(self._own_store.read(self.name, at, min(_TRUSTED_BYTES, size - at)))
        if digest.hexdigest() == self.manifest.index.sha256:
            return
        self._own_store.distrust(self.name)
        if self._is_sound_in_itself():
            where = self.store.describe(self.name)
            raise DamagedIndex(
                f"{where} is not the index that the manifest describes. If a dataset is being "
                f"copied there, let that finish. {_REMEDY}"
            )

    def _is_sound_in_itself(self) -> bool:
        with contextlib.suppress(DamagedIndex):
            for first, records in self.blocks(1 << 16):
                self.names(first, records)
            self.marks()
            return True
        return False

    def read_through(self, wrap: Callable[[Store], Store]) -> None:
        self.store, self._own_store = wrap(self.store), wrap(self._own_store)

    def shard_of(self, sample: int) -> Shard:
        return self.manifest.shards[self._shard_number(sample)]

    def by_shard(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Split a range of samples at the shards' ends."""
        while start < stop:
            number = self._shard_number(start)
            end = min(stop, int(self.shard_starts[number + 1]))
            yield self.manifest.shards[number], start, end
            start = end

    def blocks(self, length: int, begin: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The records from `begin` on, in runs within one shard, with each one's first number."""
        for _, start, stop in self.by_shard(begin, self.samples):
            for first in range(start, stop, length):
                yield first, self.records(first, min(first + length, stop))

    def label_counts(self, begin: int = 0) -> Counter[int]:
        counts: Counter[int] = Counter()
        for _, records in self.blocks(1 << 16, begin):
            counts.update(records["label"].tolist())
        return counts

    def records(self, start: int, stop: int) -> np.ndarray:
        """The records of a range of samples within one shard."""
        return self._checked_records(start, stop, self._possible)

    def scattered_records(self, samples: np.ndarray) -> np.ndarray | None:
        """Of ascending samples, if a local file gives them at once and all are sound."""
        records, size = np.empty(len(samples), RECORD), RECORD.itemsize
        pieces = np.zeros((len(samples), 4), np.int64)
        pieces[:, 1], pieces[:, 2], pieces[:, 3] = (
            samples * size,
            size,
            np.arange(len(samples)) * size,
        )
        if read_pieces([self.store.path(self.name)], pieces, records.view(np.uint8), True) is None:
            return None
        with self._reading():
            self._own_store.read(self.name, 0, 1)  # which fails if the file was another index
        shard_sizes = self.manifest.table.sizes[self.shard_numbers(samples)]
        sound = (records["seal"] == seals(records, samples)) & self._within(records, shard_sizes)
        return records if sound.all() else None

    def shard_numbers(self, samples: np.ndarray) -> np.ndarray:
        return self.shard_starts.searchsorted(samples, "right") - 1

    def labels(self, start: int, stop: int) -> np.ndarray:
        """As `records(...)["label"]`. No read or allocation relies on one, so the seals will do."""
        return self._checked_records(start, stop, lambda *_: True)["label"]

    @_again_if_cached
    def names(self, first: int, records: np.ndarray) -> Iterator[str]:
        """The source's own names for the samples with these records, numbered from `first`."""
        start, size = int(records[0]["name_offset"]), int(records["name_size"].sum())
        data = bytearray()
        if start + size <= self.manifest.index.names_size:
            with self._reading():
                data = self._own_store.read(self.name, self._names_at + start, size)
        entries = records[["name_offset", "name_size", "name_checksum"]].tolist()
        names = []
        for sample, (offset, length, checksum) in enumerate(entries, first):
            name = data[offset - start : offset - start + length]
            if zlib.crc32(name) != checksum:
                shard = self.shard_of(sample)
                raise self._damaged(f"the name of sample {sample} in shard {shard.name} is wrong")
            names.append(name.decode(errors="surrogateescape"))
        return iter(names)

    @_again_if_cached
    def original_sizes(self, start: int, stop: int) -> np.ndarray:
        """N,2 int64: the upright source pictures' heights and widths, for any range of samples.

        A dataset that has no record of them gives the stored sizes.
        """
        if not self.manifest.original_sizes or start >= stop:
            parts = [self.records(first, end) for _, first, end in self.by_shard(start, stop)]
            sizes = [np.stack([each["height"], each["width"]], axis=1) for each in parts]
            return np.concatenate([np.zeros((0, 2), np.int64), *sizes])
        try:
            data = self._own_store.read(
                self.sizes_name, start * ENTRY_BYTES, (stop - start) * ENTRY_BYTES
            )
            return decode_sizes(data, start, self.manifest.index.sha256)
        except (OSError, ValueError) as error:
            where, cause = (
                self.store.describe(self.sizes_name),
                getattr(error, "strerror", "") or error,
            )
            if isinstance(error, Unavailable):
                raise DataError(f"Cannot read {where}: {error}.") from error
            self.store.distrust(self.sizes_name)
            cause = "it is missing" if isinstance(error, FileNotFoundError) else cause
            raise _DamagedSizes(f"Cannot read {where}: {cause}. {self._remedy()}") from error

    def block_of_sizes(self, block: int) -> np.ndarray:
        """`original_sizes` in equal blocks, for callers that keep some and look up single ones."""
        start = block * SIZES_PER_BLOCK
        return self.original_sizes(start, min(start + SIZES_PER_BLOCK, self.samples))

    @_again_if_cached
    def marks(self) -> np.ndarray:
        """Checked piece by piece, so that memory is spent only on marks that are really there."""
        data, step = bytearray(), _MARKS_PER_READ * MARK.itemsize
        for at in range(self._marks_at, self._names_at, step):
            with self._reading():
                piece = self._own_store.read(self.name, at, min(step, self._names_at - at))
            if not self._possible_marks(np.frombuffer(data[-MARK.itemsize :] + piece, MARK)):
                break
            data += piece
        marks, summary = np.frombuffer(data, MARK), self.manifest.index
        if not (
            1 < len(marks) == summary.marks
            and zlib.crc32(data) == summary.marks_checksum
            and marks[0]["sample"] == 0
            and marks[-1].item() == (self.samples, self.manifest.size)
        ):
            raise self._damaged("its table of positions is wrong")
        return marks

    def read_shard(self, shard: Shard, offset: int, size: int) -> bytearray:
        self.check_shard(shard)
        try:
            if size > _TRUSTED_BYTES:
                self.store.read(shard.name, offset + size - 1, 1)
            return self.store.read(shard.name, offset, size)
        except OSError as error:
            raise self.read_error(shard, offset, error) from error

    def scan(
        self,
        start: int,
        stop: int,
        parse: Callable[[memoryview], T],
        progress: Callable[[int], object] = lambda _: None,
    ) -> Iterator[T]:
        """What `parse` makes of each sample's tar members, in one pass through their shard."""
        self.check_shard(shard := self.shard_of(start))
        stream = FileStream(self.store, shard.name, shard.size, progress=progress)
        places = self.records(start, stop)[["offset", "size", "checksum"]]
        for sample, (offset, size, checksum) in enumerate(places.tolist(), start):
            try:
                span = stream.span(offset, size)
            except OSError as error:
                raise self.read_error(shard, offset, error) from error
            yield self.parse_checked(sample, span, checksum, parse)

    def fields(self, sample: int) -> dict[str, bytes]:
        """One sample's members by extension, in their order."""
        (record,) = self.records(sample, sample + 1)
        span = self.read_shard(self.shard_of(sample), int(record["offset"]), int(record["size"]))
        return self.parse_checked(
            sample, memoryview(span), int(record["checksum"]), tar.read_fields
        )

    def parse_checked(
        self, sample: int, span: memoryview, checksum: int, parse: Callable[[memoryview], T]
    ) -> T:
        """What `parse` makes of a sample's tar members, or the error that names their damage."""
        if zlib.crc32(span) != checksum and not self.fetch_again(sample, span):
            raise self.sample_error(sample, "its checksum does not match")
        try:
            return parse(span)
        except ValueError:
            raise self.sample_error(sample, "its tar headers are damaged") from None

    def fetch_again(self, sample: int, span: memoryview) -> bool:
        """Refill a sample's damaged bytes, if they came through a cache. True if that mends it."""
        if not self.store.keeps_copies:
            return False
        shard, (record,) = self.shard_of(sample), self.records(sample, sample + 1)
        for _ in range(2):  # the first from the cache, which a neighbour may have had renewed
            span[:] = self.read_shard(shard, int(record["offset"]), len(span))
            if zlib.crc32(span) == record["checksum"]:
                return True
            self.store.distrust(shard.name)
        return False

    def prefetch(self) -> None:
        """Read a modest index in one sweep, which saves a hard disk a seek for every chunk."""
        if self._marks_at <= _PREFETCH_LIMIT:
            with self._reading():
                self._own_store.prefetch(self.name, self._marks_at)

    def describe(self, sample: int) -> str:
        """Name a sample and its shard in a message."""
        try:
            name = f" ({next(self.names(sample, self.records(sample, sample + 1)))!r})"
        except DataError:
            name = ""
        return f"sample {sample}{name} in shard {self.store.describe(self.shard_of(sample).name)}"

    def sample_error(self, sample: int, cause: str) -> DataError:
        self.store.distrust(self.shard_of(sample).name)
        return DataError(f"Cannot read {self.describe(sample)}: {cause}. {self._remedy()}")

    def read_error(self, shard: Shard, offset: int, error: OSError) -> DataError:
        """Name the first sample that a failed read from `offset` on has cost."""
        if isinstance(error, Unavailable):  # so the index cannot be asked either
            return DataError(f"Cannot read shard {self.store.describe(shard.name)}: {error}.")
        offset = error.end if isinstance(error, ShortRead) else offset
        number = self.manifest.table.names.index(shard.name)
        samples = range(*self.shard_starts[number : number + 2])

        def end_of(sample: int) -> int:
            (record,) = self.records(sample, sample + 1)
            return int(record["offset"]) + int(record["size"])

        sample = samples[bisect.bisect_right(samples[:-1], offset, key=end_of)]
        missing = isinstance(error, FileNotFoundError)
        return self.sample_error(
            sample, "the shard is missing" if missing else error.strerror or str(error)
        )

    def check_shard(self, shard: Shard) -> None:
        """Make sure, once, that the shard is there and has its size."""
        if shard.name in self._checked:
            return
        try:
            size = self.store.size(shard.name)
            if size < shard.size:
                raise ShortRead(size)
            if size > shard.size:
                raise OSError(f"the shard has {size:,} bytes, not {shard.size:,}")
        except OSError as error:
            raise self.read_error(shard, 0, error) from error
        self._checked.add(shard.name)

    @_again_if_cached
    def _checked_records(
        self, start: int, stop: int, possible: Callable[[np.ndarray, Shard], np.ndarray | bool]
    ) -> np.ndarray:
        with self._reading():
            data = self._own_store.read(
                self.name, start * RECORD.itemsize, (stop - start) * RECORD.itemsize
            )
        records = np.frombuffer(data, RECORD)
        shard = self.shard_of(start)
        sound = (records["seal"] == seals(records, start)) & possible(records, shard)
        if not sound.all():
            sample = start + int(sound.argmin())
            raise self._damaged(f"the entry of sample {sample} in shard {shard.name} is wrong")
        return records

    def _shard_number(self, sample: int) -> int:
        return int(self.shard_starts.searchsorted(sample, "right")) - 1

    def _possible(self, records: np.ndarray, shard: Shard) -> np.ndarray:
        possible, offsets = self._within(records, shard.size), records["offset"]
        possible[1:] &= offsets[1:] >= (offsets + records["size"])[:-1]
        return possible

    def _within(self, records: np.ndarray, shard_size: int | np.ndarray) -> np.ndarray:
        """Anyone can forge a seal, so also check what allocations and reads rely on."""
        offsets, width, height = records["offset"], records["width"], records["height"]
        ends = offsets + records["size"]
        images = self.manifest.index
        possible: np.ndarray = (
            (offsets < ends)
            & (ends <= shard_size)
            & (records["image_offset"].astype(np.int64) + records["image_size"] <= records["size"])
            & (width >= images.min_width)
            & (width <= images.max_width)
            & (height >= images.min_height)
            & (height <= images.max_height)
            & (width.astype(np.int64) * height <= images.max_pixels)
        )
        return possible

    def _possible_marks(self, marks: np.ndarray) -> bool:
        """Each lies in its sample's shard, and leaves a tar header's room for every sample before.

        The planner's arrays are thus no larger than a window's bytes allow.
        """
        samples, positions = marks["sample"], marks["position"]
        if not ((samples >= 0) & (samples <= self.samples)).all():
            return False
        edges = np.concatenate([[0], self.manifest.table.sizes, [1]]).cumsum()
        shards, counts = self.shard_starts.searchsorted(samples, "right") - 1, np.diff(samples)
        return bool(
            ((edges[shards] <= positions) & (positions < edges[shards + 1])).all()
            and ((counts > 0) & (np.diff(positions) >= counts * tar.BLOCK)).all()
        )

    def _replaced(self) -> bool:
        with contextlib.suppress(OSError):
            return self._pinned is not None and self._pinned.replaced()
        return False

    def _remedy(self) -> str:
        return _REPLACED if self._replaced() else _REMEDY

    def _damaged(self, cause: str) -> DataError:
        self._own_store.distrust(self.name)
        where = self.store.describe(self.name)
        error = DamagedIndex(f"The index {where} is damaged: {cause}. {_REMEDY}")
        error.cause = cause
        return error

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = self.store.describe(self.name)
            message = f"Cannot read the index {where}: {error.strerror or error}."
            gone = isinstance(error, FileNotFoundError | ShortRead) and self._replaced()
            if gone or isinstance(error, OtherIndex):
                message += f" {_REPLACED}"
            raise DataError(message) from error


def open_index(
    location: str | os.PathLike[str],
    storage_options: StorageOptions = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int = CACHE_BYTES,
) -> Index:
    if isinstance(cache_bytes, bool) or not (
        isinstance(cache_bytes, Real) and 0 < cache_bytes < 2**62
    ):
        raise UsageError(f"`cache_bytes` must be a positive number, not {cache_bytes!r}.")
    store = open_store(location, storage_options)
    if cache_dir is not None and not isinstance(store, LocalStore):
        return index_in(store, BlockCache(cache_dir, int(cache_bytes)))
    index = index_in(store)
    if cache_dir is not None or cache_bytes != CACHE_BYTES:
        unused = "cache_bytes" if cache_dir is None else "cache_dir"
        message = f"`{unused}` has no effect: the cache needs a URL and a `cache_dir`."
        warn(message)
    return index


def index_in(folder: Store, cache: BlockCache | None = None) -> Index:
    """The manifest never comes from the cache, so a dataset that was replaced is seen to be."""
    store, manifest, stored = load_dataset(folder)
    index = Index(store, manifest)
    index.pin(stored)
    if cache:
        sizes = dict(zip(manifest.table.names, manifest.table.sizes.tolist(), strict=True))
        sizes[index.name] = section_ends(manifest)[-1]
        sizes[index.sizes_name] = manifest.samples * ENTRY_BYTES
        index.read_through(lambda remote: CachedStore(remote, cache, bytes(stored), sizes))
    index.check_identity()
    return index
