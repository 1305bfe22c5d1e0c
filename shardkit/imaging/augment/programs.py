"""Programs: for one view of a sample, its crop and the operations that follow it.

The types mirror kernel/operations.h, which says what the operations and their arguments mean.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from shardkit.imaging.geometry import INTERPOLATIONS, VIEW
from shardkit.imaging.levels import FORMATS, Levels

T = TypeVar("T")

# stream(rows, n): the n-th uniform number in [0, 1) of each of those samples, with an n for each.
RandomStream = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Code(enum.IntEnum):
    END = 0
    BRIGHTNESS = enum.auto()
    CONTRAST = enum.auto()
    SATURATION = enum.auto()
    SHARPNESS = enum.auto()
    HUE = enum.auto()
    POSTERIZE = enum.auto()
    SOLARIZE = enum.auto()
    LIGHTEN = enum.auto()
    AUTOCONTRAST = enum.auto()
    EQUALIZE = enum.auto()
    WARP = enum.auto()
    BLUR = enum.auto()
    PAD = enum.auto()
    ERASE = enum.auto()


OPERATION = np.dtype([("code", "i4"), ("arguments", "i4", 13)])


def _operation(*arguments: Any) -> np.dtype:
    packed = np.dtype([("code", "i4"), ("unused", "i4"), *arguments])
    return np.dtype([*packed.descr, ("rest", "u1", (OPERATION.itemsize - packed.itemsize,))])


_BOX = [(side, "i4") for side in ("left", "top", "right", "bottom")]
_FILL = [("fill", "u1", 3), ("alpha", "u1")]
_FACTOR, _AMOUNT = _operation(("factor", "f4")), _operation(("amount", "i4"))
LAYOUTS = {
    **dict.fromkeys([Code.BRIGHTNESS, Code.CONTRAST, Code.SATURATION, Code.SHARPNESS], _FACTOR),
    **dict.fromkeys([Code.HUE, Code.POSTERIZE, Code.SOLARIZE, Code.LIGHTEN], _AMOUNT),
    **dict.fromkeys([Code.END, Code.AUTOCONTRAST, Code.EQUALIZE], OPERATION),
    Code.WARP: _operation(
        ("taps", "i4"),
        *_FILL,
        *[(name, "i4") for name in ("xx", "xy", "yx", "yy")],
        *[(name, "i8") for name in ("x0", "y0")],
    ),
    Code.BLUR: _operation(
        ("vertical", "i4"), ("edge", "i4"), ("radius", "i4"), ("decay", "f4"), ("rim", "f4")
    ),
    Code.PAD: _operation(*_BOX, ("edge", "i4"), *_FILL),
    Code.ERASE: _operation(*_BOX, ("seed", "u4"), ("value", "f4", 3), ("spread", "f4", 3)),
}


def program_type(length: int) -> np.dtype:
    """With room for `length` operations. Those after the last are zeros, which is END."""
    return np.dtype([("view", VIEW), ("filter", "i4"), ("operations", OPERATION, (length,))])


def plain_programs(views: np.ndarray, interpolation: str) -> np.ndarray:
    """Programs that only crop."""
    programs = np.zeros(len(views), program_type(0))
    programs["view"], programs["filter"] = views, INTERPOLATIONS.index(interpolation)
    return programs


def value_counts(programs: np.ndarray, channels: int = 3) -> np.ndarray:
    """How many values each program's view has."""
    views = programs["view"]
    return channels * views["y"]["size"].astype(np.int64) * views["x"]["size"]


def shape_of(program: np.void) -> tuple[int, int]:
    """The height and width of its view."""
    return int(program["view"]["y"]["size"]), int(program["view"]["x"]["size"])


def operations_of(program: np.void) -> list[np.void]:
    """One program's operations, with their arguments by name."""
    rows = program["operations"]
    return [np.frombuffer(row.tobytes(), LAYOUTS[row["code"]])[0] for row in rows if row["code"]]


@dataclass(frozen=True)
class Output:
    """One view of some samples: each program writes H,W,C into flat `values`, from its place on."""

    programs: np.ndarray
    values: Any  # a NumPy array; for the GPU, the size in bytes of its memory
    places: np.ndarray
    levels: Levels

    @classmethod
    def in_new_memory(cls, programs: np.ndarray, levels: Levels) -> "Output":
        sizes = value_counts(programs, levels.channels)
        return cls(
            programs, np.empty(sizes.sum(), levels.storage), np.cumsum(sizes) - sizes, levels
        )

    def pictures(self) -> list[np.ndarray]:
        """Where each program writes, as H,W,C."""
        heights, widths = (self.programs["view"][axis]["size"].tolist() for axis in "yx")
        channels = self.levels.channels
        return [
            self.values[place : place + channels * height * width].reshape(height, width, channels)
            for place, height, width in zip(self.places.tolist(), heights, widths, strict=True)
        ]

    def __getitem__(self, rows: slice | np.ndarray) -> "Output":
        return Output(self.programs[rows], self.values, self.places[rows], self.levels)

    def for_kernel(self) -> tuple[Any, bytes, bytes, int, bytes, int, int, int]:
        places, length = self.places.astype(np.int64), self.programs["operations"].shape[1]
        source = FORMATS.index(self.levels.native) if self.levels.native else -1
        levels = self.levels.for_kernel, self.levels.format, self.levels.channels, source
        return self.values, places.tobytes(), self.programs.tobytes(), length, *levels


class Draft:
    """The programs of many samples, while steps add to them."""

    def __init__(self, views: np.ndarray, stream: RandomStream) -> None:
        self.views, self._stream = views, stream
        self.warped = np.zeros(len(views), bool)
        self.additions: list[tuple[np.ndarray, np.ndarray]] = []  # rows, and an operation for each
        # Counted by sample, so that its numbers do not depend on the samples beside it.
        self._drawn = np.zeros(len(views), np.int64)

    def everything(self) -> "Subset":
        return Subset(self, np.arange(len(self.views)))

    def uniform(self, rows: np.ndarray) -> np.ndarray:
        self._drawn[rows] = numbers = self._drawn[rows] + 1
        return self._stream(rows, numbers)

    def finish(self, filters: np.ndarray | int) -> np.ndarray:
        count, words = len(self.views), OPERATION.itemsize // 4
        lengths, places = np.zeros(count, np.intp), []
        for rows, _ in self.additions:
            places.append(lengths[rows])
            lengths[rows] += 1
        programs = np.zeros(count, program_type(int(lengths.max(initial=0))))
        programs["view"], programs["filter"] = self.views, filters
        table = programs["operations"].view(np.dtype((np.int32, words)))  # words copy faster
        for (rows, operations), place in zip(self.additions, places, strict=True):
            table[rows, place] = operations.view(np.int32).reshape(-1, words)
        return programs


@dataclass(frozen=True)
class Subset:
    """The samples that a step applies to. Each draw gives a number for each of them."""

    draft: Draft
    rows: np.ndarray
    # From an erased value, as the pipeline gives it, to a delivered one: by channel.
    value_scale: Any = 1.0
    value_bias: Any = 0.0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, mask: Any) -> Self:
        return dataclasses.replace(self, rows=self.rows[mask])

    @property
    def widths(self) -> np.ndarray:
        return self.draft.views["x"]["size"][self.rows].astype(np.int64)

    @property
    def heights(self) -> np.ndarray:
        return self.draft.views["y"]["size"][self.rows].astype(np.int64)

    def uniform(self, low: Any = 0.0, high: Any = 1.0) -> np.ndarray:
        return low + (high - low) * self.draft.uniform(self.rows)

    def integers(self, count: Any) -> np.ndarray:
        """From 0 to `count` - 1."""
        return self.uniform(0, count).astype(np.int64)

    def signs(self) -> np.ndarray:
        return 2 * self.integers(2) - 1

    def normal(self) -> np.ndarray:
        return np.sqrt(-2 * np.log(1 - self.uniform())) * np.cos(self.uniform(0, 2 * np.pi))

    def with_chance(self, probability: float) -> Self:
        return self[self.uniform() < probability]

    def choose(
        self, options: Sequence[T], weights: Sequence[float] | None = None
    ) -> Iterator[tuple[T, Self]]:
        """Each option that any sample drew, with those samples."""
        limits = np.cumsum(np.ones(len(options)) if weights is None else weights)
        return self._groups(options, limits.searchsorted(self.uniform(0, limits[-1]), "right"))

    def shuffled(
        self, options: Sequence[T], weights: Sequence[float] | None = None, count: int | None = None
    ) -> Iterator[tuple[T, Self]]:
        """As `choose`, `count` times or for all options, and no sample draws an option twice."""
        if not options:
            return
        # In a race of exponential times, each wins in proportion to its rate.
        times = np.array([-np.log(1 - self.uniform()) for _ in options])
        if weights is not None:
            with np.errstate(divide="ignore"):
                times /= np.array(weights)[:, None]
        for drawn in times.argsort(axis=0, kind="stable")[:count]:
            yield from self._groups(options, drawn)

    def add(self, code: Code, **arguments: Any) -> None:
        """Append an operation to each sample's program."""
        operations = np.zeros(len(self), LAYOUTS[code])
        for name, value in {"code": code, **arguments}.items():
            operations[name] = value
        self.draft.additions.append((self.rows, operations))

    def _groups(self, options: Sequence[T], drawn: np.ndarray) -> Iterator[tuple[T, Self]]:
        for number, option in enumerate(options):
            if group := self[drawn == number]:
                yield option, group
