"""Finding the stored samples that have an item's picture, under whatever key.

Fingerprints tell without decoding. Where they only suggest it, or are lost, the item is packed
again and compared with the stored samples of the same size.
"""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from shardkit.format.index import Index
from shardkit.imaging.native import crc32
from shardkit.packing.resize import ResizeSettings, convert
from shardkit.packing.runs import Notes, PackedSample
from shardkit.packing.sifting import (
    FINGERPRINTS_NAME,
    KeyTable,
    fingerprint,
    key_checksum,
    read_fingerprints,
)
from shardkit.sources.base import Item

_NAMESAKES_TRIED = 32  # by fingerprint; packing the item again finds any other
_RECORDS_PER_READ = 1 << 16

Numbers = TypeVar("Numbers", int, np.ndarray)
# By label and digest of the fields: a sample's number for each key's rows.
_Matches = dict[tuple[int, bytes], dict[range, int]]


class Match(NamedTuple):
    """A stored sample with an item's picture."""

    number: int
    same_label: bool
    same_fields: bool  # and mask and boxes

    @property
    def same(self) -> bool:
        return self.same_label and self.same_fields


class KnownSamples:
    def __init__(self, index: Index, settings: ResizeSettings) -> None:
        self.index, self._settings = index, settings
        self.fingerprints = read_fingerprints(index.store, index.manifest.file(FINGERPRINTS_NAME))
        self._pictures = np.sort(self.fingerprints.astype("<u4"))  # the lower halves
        self._read: dict[int, dict[bytes, _Matches]] = {}  # by shape and digest of the image
        self.learnt: dict[int, int] = {}  # fingerprints of samples that had none, by number
        self._asked = 0
        self._unconfirmed: set[str] = set()

    @functools.cached_property
    def keys(self) -> KeyTable:
        return KeyTable(self.index)

    def matches(self, item: Item, as_stored: Item, by_key: bool = True) -> list[Match]:
        """`as_stored` has the dataset's labels. With `by_key`, a known key is reason to look."""
        self._asked += 1
        suggested = _has(self._pictures, crc32(item.image))
        found, sure = self._by_fingerprint(item, as_stored.label) if suggested else ([], False)
        untold = len(self.fingerprints) < self.index.samples or item.stored_as
        named = by_key and not item.keyless
        if sure or not (suggested or untold or (named and self.keys.of_tail(item.name))):
            return found
        compared = self._by_packing(as_stored)
        if suggested and compared == found == []:
            self._unconfirmed.add(item.name)
        if compared and compared[0].same and not suggested:  # the next append need not decode it
            rows = self.keys.of_sample(compared[0].number)
            self.learnt[compared[0].number] = fingerprint(item, self.keys.checksum(rows))
        return compared or found

    def is_bad(self, item: Item) -> bool:
        return not convert([item], self._settings, Notes())

    def unconfirmed(self) -> set[str]:
        """Pictures whose checksums are known and whose stored bytes are not, if not by chance.

        Other image libraries give other bytes.
        """
        chance = self._asked * len(self._pictures) / 2**32
        allowed = 0 if chance < 1e-4 else 4 + 2 * chance
        return self._unconfirmed if len(self._unconfirmed) > allowed else set()

    def key(self, number: int) -> str:
        return next(self.index.names(number, self.index.records(number, number + 1)))

    def _by_fingerprint(self, item: Item, label: object) -> tuple[list[Match], bool]:
        """And whether one is the same for sure: a key that repeats may have several labels."""
        table, found = self.keys, []
        for rows, checksum in self._possible_keys(item.name):
            if _has(self.fingerprints, fingerprint(item, checksum)):
                labelled = table.with_label(rows, label)
                found.append(Match(table.number(labelled or rows), bool(labelled), True))
                if labelled:
                    return found[-1:], labelled == rows
        return found, False

    def _possible_keys(self, name: str) -> Iterator[tuple[range, int]]:
        """Each with a checksum that its fingerprints may start from. The likeliest is first."""
        table = self.keys
        if own := table.of_tail(name):
            yield own, key_checksum(name)
            yield own, table.checksum(own)
        for rows in itertools.islice(table.each_key(table.namesakes(name)), _NAMESAKES_TRIED):
            yield rows, table.checksum(rows)

    def _by_packing(self, item: Item) -> list[Match] | None:
        """None if it is bad. The stored sample may have been made in an earlier way."""
        found: list[Match] | None = None
        for settings in self._settings.with_earlier():
            for _, sample in convert([item], settings, Notes()):
                found = [*self._like(item, sample), *(found or ())]
            if found and found[0].same:
                break
        return found

    def _like(self, item: Item, sample: PackedSample) -> list[Match]:
        image, fields = sample.image, _digest_fields(sample.fields)
        shape = _shape(len(image.data), image.width, image.height)
        stored = self._with_shape(shape).get(_digest(image.data), {})
        if isinstance(item.label, int) and (same := stored.get((item.label, fields))):
            return [Match(same.get(self.keys.of_tail(item.name), _first(same)), True, True)]
        return [
            Match(_first(numbers), label == item.label, digest == fields)
            for (label, digest), numbers in stored.items()
        ]

    @functools.cached_property
    def _shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted, with the samples' numbers."""
        blocks = (records for _, records in self.index.blocks(_RECORDS_PER_READ))
        columns = ("image_size", "width", "height")
        shapes = np.concatenate([_shape(*(b[c].astype("<u8") for c in columns)) for b in blocks])
        numbers = shapes.argsort(kind="stable")
        return shapes[numbers], numbers

    def _with_shape(self, shape: int) -> dict[bytes, _Matches]:
        if shape not in self._read:
            (shapes, numbers), wanted = self._shapes, np.uint64(shape)
            found: dict[bytes, _Matches] = defaultdict(lambda: defaultdict(dict))
            for number in numbers[
                shapes.searchsorted(wanted) : shapes.searchsorted(wanted, "right")
            ].tolist():
                image, label, fields = self._stored(number)
                found[image][label, fields][self.keys.of_sample(number)] = number
            self._read[shape] = found
        return self._read[shape]

    def _stored(self, number: int) -> tuple[bytes, int, bytes]:
        label, fields = self.index.labels(number, number + 1)[0], self.index.fields(number)
        image = fields.pop(next(iter(fields)))
        fields.pop("cls", None)
        return _digest(image), int(label), _digest_fields(fields)


def _first(numbers: Mapping[range, int]) -> int:
    return next(iter(numbers.values()))


def _has(table: np.ndarray, value: int) -> bool:
    place = table.searchsorted(table.dtype.type(value))
    return bool(place < len(table) and table[place] == value)


def _shape(size: Numbers, width: Numbers, height: Numbers) -> Numbers:
    return size << 32 | width << 16 | height


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _digest_fields(fields: Mapping[str, bytes]) -> bytes:
    """A field that a sample lacks is stored empty."""
    filled = sorted((name, _digest(data)) for name, data in fields.items() if data)
    return _digest(ascii(filled).encode())
