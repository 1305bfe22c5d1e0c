"""Which samples of some stored datasets an epoch delivers, and how often."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from shardkit.plan import weights
from shardkit.plan.sample_set import SampleSet


@dataclass(frozen=True, eq=False)
class Choice:
    """Of one stored dataset."""

    chosen: SampleSet
    weight: float | np.ndarray = 1.0  # for all the chosen samples, or a float64 for each
    appended_at: tuple[int, ...] = ()  # the first stored sample of each append
    joined_appends: int = 0  # the first so many are split as one with the first pack

    @property
    def weights(self) -> weights.Weights:
        if isinstance(self.weight, np.ndarray):
            return self.weight
        return weights.uniform(self.weight, self.chosen.count)

    @functools.cached_property
    def total_weight(self) -> Fraction:
        return weights.total(self.weights)

    @property
    def is_weighted(self) -> bool:
        return isinstance(self.weight, np.ndarray) or self.weight != 1

    def select(self, kept: np.ndarray) -> "Choice":
        weight = _compact(self.weight[kept]) if isinstance(self.weight, np.ndarray) else self.weight
        return replace(self, chosen=self.chosen.subset(kept), weight=weight)

    def times(self, factor: float | np.ndarray) -> "Choice":
        weight = _compact(np.multiply(self.weight, factor, dtype=np.float64))
        return replace(self, weight=weight)


class Selection:
    """The stored datasets lie end to end. A sample has a *stored* number, which counts through all
    their samples, and a *number*, which counts through the chosen ones. `order` lists those numbers
    if the samples were asked for in another order than they are stored in."""

    def __init__(self, choices: Sequence[Choice], order: np.ndarray | None = None) -> None:
        self.choices, self.order = choices, order
        self.stored_starts = np.cumsum([0, *(each.chosen.limit for each in choices)])
        self.starts = np.cumsum([0, *(each.chosen.count for each in choices)])
        self.count = int(self.starts[-1])

    def needs_blending(self, shuffle: bool) -> bool:
        first, *others = self.choices
        return bool(others or first.is_weighted or (shuffle and first.appended_at))

    @functools.cached_property
    def weight(self) -> Fraction:
        return sum((each.total_weight for each in self.choices), Fraction())

    @functools.cached_property
    def epoch_length(self) -> int:
        return weights.epoch_length(self.weight)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Of all that sets it apart from every stored sample once."""
        found = {}
        if self.count < self.stored_starts[-1]:
            found["selection"] = _digest(each.chosen.to_bytes() for each in self.choices)
        if any(each.is_weighted for each in self.choices):
            arrays = (np.atleast_1d(np.asarray(each.weight, "<f8")) for each in self.choices)
            found["weights"] = _digest(array.data for array in arrays)
        return found

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.digests

    @functools.cached_property
    def order_digest(self) -> str | None:
        return None if self.order is None else _digest([self.order.astype("<i8").data])

    def stored(self, numbers: np.ndarray) -> np.ndarray:
        stored = np.empty(len(numbers), np.int64)
        for part, rows in rows_by_part(self.starts, numbers):
            own = self.choices[part].chosen.samples_at(numbers[rows] - self.starts[part])
            stored[rows] = own + self.stored_starts[part]
        return stored

    def numbers(self, stored: np.ndarray) -> np.ndarray:
        numbers = np.empty(len(stored), np.int64)
        for part, rows in rows_by_part(self.stored_starts, stored):
            own = self.choices[part].chosen.count_before(stored[rows] - self.stored_starts[part])
            numbers[rows] = own + self.starts[part]
        return numbers


def rows_by_part(starts: np.ndarray, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each part that holds some of the numbers, with a mask of those. Parts begin at `starts`."""
    parts = starts.searchsorted(numbers, "right") - 1
    return ((part, parts == part) for part in np.flatnonzero(np.bincount(parts)).tolist())


def _compact(weight: np.ndarray) -> float | np.ndarray:
    if not weight.size:
        return 1.0
    return float(weight.flat[0]) if weight.min() == weight.max() else weight


def _digest(pieces: Iterable[bytes | memoryview]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in pieces)).hexdigest()[:16]
