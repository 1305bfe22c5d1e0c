"""Keys and fingerprints, by which an append or a repair sifts a source as the driver reads it.

Fingerprints only save work: a sample without one is packed again, and compared by its bytes.
"""

import bisect
import dataclasses
import functools
import hashlib
import io
import itertools
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardkit.format.index import Index
from shardkit.format.paired import twin_name
from shardkit.format.shard import ShardWriter
from shardkit.imaging.native import crc32
from shardkit.packing.gather import Schema, schemas_of
from shardkit.packing.runs import PackedSample
from shardkit.sources import keys
from shardkit.sources.base import Item, Overlay, Part, Skip, entry_size
from shardkit.storage import Folder, Store

FINGERPRINTS_NAME = "fingerprints.bin"

_RECORDS_PER_READ = 1 << 16
_LOWER_HALF = 2**32 - 1
_ENTRY = np.dtype([("label", "<i8"), ("image_size", "<u4"), ("checksum", "<u4")])


@dataclass(frozen=True)
class KnownSample:
    number: int
    label: int
    checksum: int
    schema: Schema

    def equals(self, sample: PackedSample) -> bool:
        writer = ShardWriter(io.BytesIO(), "", self.number)
        self.schema.write(writer, sample._replace(label=self.label))
        return int(writer.finish()[1].records["checksum"][0]) == self.checksum


@dataclass(frozen=True, slots=True)
class KnownItem(Item):
    """It is to be packed in the place of each of the lost `candidates` that it gives."""

    candidates: Mapping[int, Sequence[KnownSample]] = field(default_factory=dict)  # by image size

    @classmethod
    def of(cls, item: Item, candidates: Mapping[int, Sequence[KnownSample]]) -> "KnownItem":
        values = {each.name: getattr(item, each.name) for each in dataclasses.fields(Item)}
        values["label"] = None  # each candidate has its own
        return cls(**values, candidates=candidates)


class KeyTable:
    """A dataset's samples in rows of 40 bytes, sorted so that a range of rows has those of a key.

    Keys that end in the same step are neighbours. `wanted` says of each sample whether to find it.
    """

    def __init__(self, index: Index, wanted: np.ndarray | None = None) -> None:
        hashes, entries = array("Q"), bytearray()
        for first, records in index.blocks(_RECORDS_PER_READ):
            hashes.extend(map(_hash, index.names(first, records)))
            entries += records[["label", "image_size", "checksum"]].astype(_ENTRY).tobytes()
        self._hash_of, self._entries = np.frombuffer(hashes, "<u8"), np.frombuffer(entries, _ENTRY)
        numbers = np.lexsort([self._entries["label"], self._hash_of])
        self._numbers = numbers if wanted is None else numbers[wanted[numbers]]
        self._hashes = self._hash_of[self._numbers].data
        # Neighbours with one key then share its samples, in memory and on the way to a worker.
        self.samples = functools.lru_cache(1)(self._samples)
        self._ends = list(index.manifest.earlier_samples.values())
        self._schemas = schemas_of(index.manifest)

    def schema(self, sample: int) -> Schema:
        return self._schemas[bisect.bisect(self._ends, sample)]

    def of(self, key: str) -> range:
        return self._between(wanted := _hash(key), wanted)

    def of_sample(self, number: int) -> range:
        return self._between(wanted := int(self._hash_of[number]), wanted)

    def of_tail(self, name: str) -> range:
        """Of the longest key that the name ends in."""
        return self.of(name) or next(filter(None, map(self.of, keys.tails(name)[1:])), range(0))

    def namesakes(self, name: str) -> range:
        """Of all keys with the name's last step."""
        wanted = _hash(name)
        return self._between(wanted & ~_LOWER_HALF, wanted | _LOWER_HALF)

    def each_key(self, rows: range) -> Iterator[range]:
        start = rows.start
        while start < rows.stop:
            yield (key := self._between(self._hashes[start], self._hashes[start]))
            start = key.stop

    def with_label(self, key: range, label: object) -> range:
        if not isinstance(label, int):
            return range(0)
        labels, numbers = self._entries["label"], self._numbers
        first, end = (
            find(key, label, key=lambda row: int(labels[numbers[row]]))
            for find in (bisect.bisect_left, bisect.bisect_right)
        )
        return key[first:end]

    def number(self, rows: range) -> int:
        return int(self._numbers[rows.start])

    def checksum(self, key: range) -> int:
        return self._hashes[key.start] & _LOWER_HALF

    def _between(self, low: int, high: int) -> range:
        first = bisect.bisect_left(self._hashes, low)
        return range(first, bisect.bisect_right(self._hashes, high, first))

    def _samples(self, *ranges: range) -> dict[int, list[KnownSample]]:
        """By the size of their images."""
        found = defaultdict(list)
        for rows in ranges:
            numbers = self._numbers[rows.start : rows.stop]
            entries = zip(numbers.tolist(), self._entries[numbers].tolist(), strict=True)
            for number, (label, size, checksum) in entries:
                found[size].append(KnownSample(number, label, checksum, self.schema(number)))
        return dict(found)


@dataclass
class ItemFilter:
    """Replaces each item with what `select` makes of it, and counts those that it drops."""

    select: Callable[[Item], Item | None]
    relabel: Callable[[Skip], Skip] = lambda skip: skip
    dropped: int = 0
    dropped_bytes: int = 0

    def entries(self, part: Part, progress: Callable[[], object]) -> Iterator[Item | Skip]:
        for entry in part.read():
            progress()
            if kept := self.select(entry) if isinstance(entry, Item) else self.relabel(entry):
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


def appended_key(position: str, append: int) -> str:
    """For a sample without a name, whose position is the key of an older one."""
    return f"append-{append}/{position}"


def key_checksum(name: str) -> int:
    """Of an absolute name only the last step counts, as its key is not known yet."""
    return zlib.crc32(keys.key_of(name, None).encode(errors="surrogatepass"))


def fingerprint(item: Item, key: int | None = None) -> int:
    """64 bits. They leave out the label, whose number shifts as a source gains classes.

    `key` is the checksum of a key to take in place of its own.
    """
    rest = key_checksum(item.name) if key is None else key
    for name, data in sorted(item.fields.items()):
        rest = zlib.crc32(data, zlib.crc32(ascii([name, len(data)]).encode(), rest))
    for name, each in sorted(item.annotations.items()):
        if isinstance(each, Overlay):
            rest = zlib.crc32(each.data, zlib.crc32((twin_name(name) or "").encode(), rest))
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
    """Sorted. There are none if their order shows that the file is damaged."""
    try:
        table = np.frombuffer(store.read(name, 0, store.size(name) // 8 * 8), "<u8")
    except FileNotFoundError:
        return np.zeros(0, "<u8")
    sound = (table[:-1] <= table[1:]).all() and table.all()
    return table if sound else table[:0]


def _hash(key: str) -> int:
    """A hash of its last step, above its checksum."""
    step = keys.last_step(key).encode(errors="surrogatepass")
    upper = int.from_bytes(hashlib.blake2b(step, digest_size=4).digest())
    return upper << 32 | zlib.crc32(key.encode(errors="surrogatepass"))
