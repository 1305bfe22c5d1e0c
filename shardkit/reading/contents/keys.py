"""The samples' names, which the index holds."""

import functools
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardkit.format.index import Index
from shardkit.reading.contents.composition import Composition

_NAMES_PER_READ = 512
_READS_KEPT = 512  # enough for the chunks of a reader's window


class Keys(Sequence[str]):
    """Every sample's key, read when it is asked for."""

    def __init__(self, source: Composition) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.selection.count

    def __getitem__(self, which: Any) -> Any:
        numbers = range(len(self))[which if isinstance(which, slice) else operator.index(which)]
        keys = keys_of(self._source, np.array(numbers, np.int64, ndmin=1))
        return keys if isinstance(which, slice) else keys[0]

    def __iter__(self) -> Iterator[str]:
        if self._source.places is None:
            return self._as_stored()
        return iter(self._source.by_number(np.fromiter(self._as_stored(), object, len(self))))

    def _as_stored(self) -> Iterator[str]:
        for component in self._source.components:
            for first, records, rows in component.blocks():
                names = list(component.index.names(first, records))
                yield from (names[row] for row in rows.tolist())

    def __contains__(self, key: object) -> bool:
        return self.find(key) is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Keys | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{len(self):,} keys: {', '.join(map(repr, self[:3]))} ...>"

    def find(self, key: object) -> int | None:
        """The first sample with this key."""
        if not isinstance(key, str):
            return None
        least = zlib.crc32(key.encode(errors="surrogateescape")) << 32
        first, end = self._by_checksum.searchsorted(np.array([least, least | 2**32 - 1], np.uint64))
        numbers = (entry - least for entry in self._by_checksum[first:end].tolist())
        return next((number for number in numbers if self[number] == key), None)

    @functools.cached_property
    def _by_checksum(self) -> np.ndarray:
        """Each name's checksum above its sample's number, sorted."""
        entries = bytearray()
        for component in self._source.components:
            for _, records, rows in component.blocks():
                checksums = records["name_checksum"][rows].astype(np.uint64) << np.uint64(32)
                numbers = self._source.numbers_at(np.arange(len(rows)) + len(entries) // 8)
                entries += (checksums | numbers.astype(np.uint64)).tobytes()
        table = np.frombuffer(entries, np.uint64)
        table.sort()
        return table


def keys_of(source: Composition, numbers: np.ndarray) -> list[str]:
    keys = np.empty(len(numbers), object)
    for index, rows, samples in source.by_component(numbers):
        places = (divmod(sample, _NAMES_PER_READ) for sample in samples.tolist())
        keys[rows] = [_names(index, block)[row] for block, row in places]
    return list(keys)


@functools.lru_cache(_READS_KEPT)
def _names(index: Index, block: int) -> list[str]:
    start = block * _NAMES_PER_READ
    runs = index.by_shard(start, min(start + _NAMES_PER_READ, index.samples))
    return [
        name for _, first, end in runs for name in index.names(first, index.records(first, end))
    ]
