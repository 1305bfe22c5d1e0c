"""What a `Dataset` consists of: samples chosen from stored datasets, with weights and labels."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.format.arrays import encode_array
from shardkit.format.index import Index
from shardkit.format.manifest import IndexSummary, Pixels, Shard
from shardkit.plan.extents import Extents, lie_by_class
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.selection import Choice, Selection, rows_by_part
from shardkit.reading.contents.given import GivenField, Value

_RECORDS_PER_READ = 1 << 13
_PROBES, _LABELS_PER_PROBE = 16, 256
_SIZE_PROBES, _SIZES_PER_PROBE = 8, 512


@dataclass(frozen=True, eq=False)
class Component:
    """One stored dataset's share."""

    index: Index
    choice: Choice
    cache_dir: str | os.PathLike[str] | None = None
    renumbering: np.ndarray | None = None  # the label for each stored label, if they differ
    given: Mapping[str, GivenField] = field(default_factory=dict)  # by member, over stored ones

    def given_values(self, member: str, samples: np.ndarray) -> Iterator[Value]:
        given = self.given[member]
        for sample, row in zip(samples.tolist(), given.rows(samples).tolist(), strict=True):
            try:
                yield given.values[row]
            except Exception as error:  # it is the caller's sequence
                raise UsageError(
                    f"Cannot take value {row} of `{given.values.name}`, for "
                    f"{self.index.describe(sample)}: {type(error).__name__}: {error}"
                ) from error

    def given_fields(self, sample: int) -> dict[str, bytes]:
        """As they would be stored."""
        values = {m: v for m in self.given for v in self.given_values(m, np.array([sample]))}
        return {
            member: encode_array(value) if isinstance(value, np.ndarray) else value or b""
            for member, value in values.items()
        }

    def blocks(
        self, length: int = _RECORDS_PER_READ
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Runs of records in one shard: the first's number, the records, and the chosen rows."""
        for low, high, rows in self.runs(length):
            yield low, self.index.records(low, high), rows

    def runs(self, length: int = _RECORDS_PER_READ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Ranges of samples in one shard, each with its chosen rows."""
        for _, start, stop in self.index.by_shard(0, self.index.samples):
            for first in range(start, stop, length):
                if len(chosen := self.chosen_within(first, min(first + length, stop))):
                    low = int(chosen[0])
                    yield low, int(chosen[-1]) + 1, chosen - low

    @functools.cached_property
    def some_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The N,2 stored and original heights and widths of the chosen samples, or of some."""
        index, chosen = self.index, self.choice.chosen
        places = np.arange(min(_SIZE_PROBES, chosen.count)) * chosen.count
        found, stop = [np.zeros((0, 4), np.int64)], 0
        for start in chosen.samples_at(places // max(len(places), 1)).tolist():
            if start + _SIZES_PER_PROBE <= stop or stop == index.samples:
                continue
            start, stop = max(start, stop), min(start + _SIZES_PER_PROBE, index.samples)
            runs = (index.records(first, end) for _, first, end in index.by_shard(start, stop))
            records = np.concatenate(list(runs))
            columns = records["height"], records["width"], index.original_sizes(start, stop)
            found.append(np.column_stack(columns)[self.chosen_within(start, stop) - start])
        sizes = np.unique(np.concatenate(found), axis=0)
        return sizes[:, :2], sizes[:, 2:]

    def chosen_within(self, start: int, stop: int) -> np.ndarray:
        return self.choice.chosen.within(np.array([start]), np.array([stop]))

    def labels(self, stored: np.ndarray) -> np.ndarray:
        if self.renumbering is None:
            return stored
        named = (stored >= 0) & (stored < len(self.renumbering))
        return np.where(named, self.renumbering.take(stored, mode="clip"), stored)


@dataclass(frozen=True, eq=False)
class Composition:
    """A sample's *place* counts through the chosen samples as they are stored. Its *number* is what
    the caller knows it by, and differs only if samples were selected in another order."""

    components: tuple[Component, ...]
    classes: Sequence[str]
    given_labels: np.ndarray | None = None  # in place of the stored ones, by number
    places: np.ndarray | None = None  # of each number, if they differ

    @classmethod
    def of(cls, index: Index, cache_dir: str | os.PathLike[str] | None) -> "Composition":
        appended_at = tuple(index.manifest.earlier_samples.values())
        everything = Choice(
            SampleSet(index.samples), 1.0, appended_at, index.manifest.joined_appends
        )
        return cls((Component(index, everything, cache_dir),), index.manifest.classes)

    @functools.cached_property
    def selection(self) -> Selection:
        return Selection([each.choice for each in self.components], self.places)

    @property
    def indexes(self) -> list[Index]:
        return [each.index for each in self.components]

    @property
    def location(self) -> str:
        return " + ".join(index.store.location for index in self.indexes)

    @property
    def identity(self) -> str:
        """The stored datasets' contents, wherever they are."""
        digests = [index.manifest.index.sha256 for index in self.indexes]
        return hashlib.sha256("+".join(digests).encode()).hexdigest() if digests[1:] else digests[0]

    @property
    def earlier_samples(self) -> dict[str, int]:
        """The count before each append, by the identity of that time. Not for joined datasets."""
        return {} if self.components[1:] else self.indexes[0].manifest.earlier_samples

    @property
    def fields(self) -> list[str]:
        own = ((*each.index.manifest.fields, *each.given) for each in self.components)
        return list(dict.fromkeys(name for names in own for name in names))

    @property
    def box_classes(self) -> list[str]:
        """`+` has seen to it that each dataset's list is the start of the longest."""
        return max((each.manifest.box_classes for each in self.indexes), key=len)

    @property
    def native_pixels(self) -> Pixels | None:
        """`+` has seen to it that all datasets have the same."""
        return self.indexes[0].manifest.native_pixels

    @property
    def with_largest_picture(self) -> Index:
        return max(self.indexes, key=lambda index: index.manifest.index.max_pixels)

    @functools.cached_property
    def images(self) -> IndexSummary:
        """Bounds on the sizes of all stored pictures, chosen or not."""
        summaries = [index.manifest.index for index in self.indexes]
        return dataclasses.replace(
            self.with_largest_picture.manifest.index,
            min_width=min(each.min_width for each in summaries),
            max_width=max(each.max_width for each in summaries),
            min_height=min(each.min_height for each in summaries),
            max_height=max(each.max_height for each in summaries),
        )

    def places_of(self, numbers: np.ndarray) -> np.ndarray:
        return numbers if self.places is None else self.places[numbers]

    def numbers_at(self, places: np.ndarray) -> np.ndarray:
        return places if self.numbers is None else self.numbers[places]

    def by_number(self, by_place: np.ndarray) -> np.ndarray:
        return by_place if self.places is None else by_place[self.places]

    def by_place(self, by_number: np.ndarray) -> np.ndarray:
        return by_number if self.numbers is None else by_number[self.numbers]

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """Of each place, if they differ."""
        return None if self.places is None else self.places.argsort()

    def read_extents(self, shuffled: bool = False) -> Extents:
        """Only for a reader that is `shuffled` does it matter whether samples lie by class."""
        tables = [(index.marks(), shuffled and _lies_by_class(index)) for index in self.indexes]
        return Extents.end_to_end([Extents(t["sample"], t["position"], by) for t, by in tables])

    def read_labels(self) -> np.ndarray:
        if self.given_labels is not None:
            return self.given_labels
        labels = bytearray()  # it grows as they arrive, since a count can be forged
        for each in self.components:
            for low, high, rows in each.runs():
                stored = each.index.labels(low, high)
                chosen = stored if len(rows) == len(stored) else stored[rows]
                labels += np.ascontiguousarray(each.labels(chosen), np.int64).data
        return self.by_number(np.frombuffer(labels, np.int64))

    def given_label(self, number: int) -> Any:
        """A Python number, or a row of the caller's own."""
        assert self.given_labels is not None
        label = self.given_labels[number]
        return label.copy() if label.ndim else label.item()

    def renumbered(self, places: np.ndarray, stored_labels: np.ndarray) -> np.ndarray:
        labels = stored_labels.copy()
        for part, rows in rows_by_part(self.selection.starts, places):
            labels[rows] = self.components[part].labels(labels[rows])
        return labels

    def by_component(self, numbers: np.ndarray) -> Iterator[tuple[Index, np.ndarray, np.ndarray]]:
        """Each stored dataset that has some of the samples, a mask of those, and their numbers."""
        return ((each.index, rows, samples) for each, rows, samples in self.divided(numbers))

    def given_values(
        self, members: Collection[str], numbers: np.ndarray
    ) -> Iterator[tuple[int, Value]]:
        """The rows of the samples that were given any of these members, each with its value."""
        if any(each.given for each in self.components):
            for each, rows, samples in self.divided(numbers):
                for member in each.given.keys() & members:
                    values = each.given_values(member, samples)
                    yield from zip(np.flatnonzero(rows).tolist(), values, strict=True)

    def divided(self, numbers: np.ndarray) -> Iterator[tuple[Component, np.ndarray, np.ndarray]]:
        starts, places = self.selection.starts, self.places_of(numbers)
        for part, rows in rows_by_part(starts, places):
            each = self.components[part]
            yield each, rows, each.choice.chosen.samples_at(places[rows] - starts[part])

    def locate(self, number: int) -> tuple[Component, int]:
        """A sample's stored dataset, and its number there."""
        starts, places = self.selection.starts, self.places_of(np.array([number]))
        part = int(starts.searchsorted(places[0], "right")) - 1
        component = self.components[part]
        return component, int(component.choice.chosen.samples_at(places - starts[part])[0])

    def describe(self, number: int) -> str:
        component, sample = self.locate(number)
        return component.index.describe(sample)

    def sample_error(self, number: int, cause: str) -> DataError:
        """It gives the number in the stored dataset, as `shardkit verify` does."""
        component, sample = self.locate(number)
        return component.index.sample_error(sample, cause)

    def with_choices(self, choices: Sequence[Choice]) -> "Composition":
        pairs = zip(self.components, choices, strict=True)
        components = [dataclasses.replace(each, choice=choice) for each, choice in pairs]
        return dataclasses.replace(self, components=without_empty(components))


def by_shard(
    indexes: Sequence[Index], start: int, stop: int
) -> Iterator[tuple[Index, Shard, int, int]]:
    """Split a range of samples of datasets that lie end to end. Numbers come back as each one's."""
    for index in indexes:
        for shard, first, end in index.by_shard(max(start, 0), min(stop, index.samples)):
            yield index, shard, first, end
        start, stop = start - index.samples, stop - index.samples


def _lies_by_class(index: Index) -> bool:
    """By some runs of labels from one end to the other, unless `pack` has shuffled them."""
    length = min(_LABELS_PER_PROBE, index.samples // _PROBES)
    if index.manifest.shuffled or not length:
        return False
    starts = [(index.samples - length) * probe // (_PROBES - 1) for probe in range(_PROBES)]
    runs = (run for start in starts for run in index.by_shard(start, start + length))
    labels = np.concatenate([index.labels(first, end) for _, first, end in runs])
    return lie_by_class(labels.reshape(_PROBES, length))


def without_empty(components: Sequence[Component]) -> tuple[Component, ...]:
    """But never none."""
    return tuple([each for each in components if each.choice.chosen.count] or components[:1])
