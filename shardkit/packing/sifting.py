"""Telling which of a source's samples a dataset has. The driver does it, as it reads.

A sample is known by its key, and is the same if its fingerprint is. Fingerprints only save work: a
sample without one is packed again, and compared by its checksum.
"""

import bisect
import dataclasses
import functools
import hashlib
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardkit.format.index import Index
from shardkit.format.shard import ShardWriter
from shardkit.imaging.native import crc32
from shardkit.packing.gather import Schema, schemas_of
from shardkit.packing.runs import PackedSample
from shardkit.sources.base import Item, Part, Skip, entry_size
from shardkit.storage import Folder, Store

FINGERPRINTS_NAME = "fingerprints.bin"

_RECORDS_PER_READ = 1 << 16
_ENTRY = np.dtype([("label", "<i8"), ("image_size", "<u4"), ("checksum", "<u4")])


@dataclass(frozen=True)
class KnownSample:
    number: int
    label: int
    image_size: int
    checksum: int
    schema: Schema

    def equals(self, sample: PackedSample) -> bool:
        if len(sample.image.data) != self.image_size:  # thousands may share a key
            return False
        writer = ShardWriter(io.BytesIO(), "", self.number)
        self.schema.write(writer, sample._replace(label=self.label))
        return int(writer.finish()[1].records["checksum"][0]) == self.checksum


@dataclass(frozen=True, slots=True)
class KnownItem(Item):
    """Its key is in the dataset. Unless packing it gives one of `candidates`, it has changed."""

    candidates: tuple[KnownSample, ...] = ()
    fingerprint: int = 0
    restores: bool = False  # whether to pack it in the place of each candidate that it gives

    @classmethod
    def of(
        cls, item: Item, candidates: Iterable[KnownSample], mark: int, restores: bool = False
    ) -> "KnownItem":
        values = {each.name: getattr(item, each.name) for each in dataclasses.fields(Item)}
        values["label"] = None  # each candidate has its own
        return cls(**values, candidates=tuple(candidates), fingerprint=mark, restores=restores)


class KeyTable:
    """A dataset's samples by key, in 32 bytes each. `wanted` says of each whether to find it."""

    def __init__(self, index: Index, wanted: np.ndarray | None = None) -> None:
        hashes, entries = bytearray(), bytearray()
        for first, records in index.blocks(_RECORDS_PER_READ):
            hashes += b"".join(map(_hash, index.names(first, records)))
            entries += records[["label", "image_size", "checksum"]].astype(_ENTRY).tobytes()
        self._hashes, self._entries = np.frombuffer(hashes, "<u8"), np.frombuffer(entries, _ENTRY)
        self._numbers = self._hashes.argsort(kind="stable")
        self._hashes.sort()
        if wanted is not None:
            kept = wanted[self._numbers]
            self._hashes, self._numbers = self._hashes[kept], self._numbers[kept]
        # Neighbours with one key then share its samples, in memory and on the way to a worker.
        self.with_key = functools.lru_cache(1)(self._with_key)
        self._ends = list(index.manifest.earlier_samples.values())
        self._schemas = schemas_of(index.manifest)

    def schema(self, sample: int) -> Schema:
        return self._schemas[bisect.bisect(self._ends, sample)]

    def _with_key(self, key: str) -> tuple[KnownSample, ...]:
        """Several, where a source gave them one name."""
        wanted = np.frombuffer(_hash(key), "<u8")[0]
        first, end = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        numbers = self._numbers[first:end]
        rows = zip(numbers.tolist(), self._entries[numbers].tolist(), strict=True)
        return tuple(
            KnownSample(number, label, size, checksum, self.schema(number))
            for number, (label, size, checksum) in rows
        )


@dataclass
class ItemFilter:
    """Replaces each item with what `select` makes of it, and counts those that it drops."""

    select: Callable[[Item], Item | None]
    dropped: int = 0
    dropped_bytes: int = 0

    def entries(self, part: Part, progress: Callable[[], object]) -> Iterator[Item | Skip]:
        for entry in part.read():
            progress()
            if kept := self.select(entry) if isinstance(entry, Item) else entry:
                yield kept
            else:
                self.dropped += 1
                self.dropped_bytes += entry_size(entry)


class FilteredPart(Part):
    """`progress` is called for each entry that is read."""

    count, portable = None, False

    def __init__(self, part: Part, filter: ItemFilter, progress: Callable[[], object]) -> None:
        self._part, self._filter, self._progress = part, filter, progress
        self.identity, self.size = part.identity, part.size

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        return itertools.islice(self._filter.entries(self._part, self._progress), start, None)


def fingerprint(item: Item) -> int:
    """64 bits. They leave out the label, whose number shifts as a source gains classes."""
    rest = zlib.crc32(item.name.encode(errors="surrogatepass"))
    for name, data in sorted(item.fields.items()):
        rest = zlib.crc32(data, zlib.crc32(ascii([name, len(data)]).encode(), rest))
    if item.mask:
        rest = zlib.crc32(item.mask.data, rest)
    if boxes := item.boxes:
        rest = zlib.crc32(np.asarray(boxes.corners, "<f8").tobytes(), rest)
        rest = zlib.crc32(ascii([list(boxes.labels), boxes.size]).encode(), rest)
    return rest << 32 | crc32(item.image)


def write_fingerprints(
    folder: Folder, name: str, noted: Iterable[str], earlier: np.ndarray
) -> None:
    """`noted` are in hexadecimal, as runs keep them."""
    pieces = [np.frombuffer(bytes.fromhex(text), ">u8") for text in noted]
    table = np.concatenate([earlier, *pieces], dtype="<u8")
    table.sort()
    with folder.writing(name) as file:
        file.write(table.data)


def read_fingerprints(store: Store, name: str) -> np.ndarray:
    """Sorted. Damage needs no check, as a damaged one matches no sample."""
    try:
        table = np.frombuffer(store.read(name, 0, store.size(name) // 8 * 8), "<u8")
    except FileNotFoundError:
        return np.zeros(0, "<u8")
    table.sort()
    return table


def _hash(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
