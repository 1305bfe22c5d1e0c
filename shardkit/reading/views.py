"""The views stage decides which part of each picture is delivered, and how it is augmented.

Every draw is a function of the seed, epoch, sample and view, so no decoder can change it.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.tasks import make_tasks
from shardkit.plan import randomness
from shardkit.plan.order import Window
from shardkit.plan.selection import Selection
from shardkit.reading.composition import Composition
from shardkit.reading.decode.interface import Encoded
from shardkit.reading.fetch import Fetched

_VIEWS_AT_ONCE = 4096  # enough to hide NumPy's cost per call, and quick enough for a first batch
_LEAST_AT_ONCE = 1024


def with_views(
    fetched: Fetched, source: Composition, augmentations: Sequence[Augmentation], seed: int
) -> Iterator[Encoded]:
    """A window's samples, ready to decode, some thousands at a time."""
    epoch, step = fetched.window.epoch, max(_VIEWS_AT_ONCE // len(augmentations), _LEAST_AT_ONCE)
    for first in range(0, len(fetched.records), step):
        rows = slice(first, first + step)
        records = fetched.records[rows]
        numbers, draws = _numbers(fetched.window[rows], source.selection)
        programs = tuple(
            _programs(augmentation, seed, epoch, view, draws, records)
            for view, augmentation in enumerate(augmentations)
        )
        tasks = make_tasks(records, fetched.starts[rows])
        labels = source.renumbered(numbers, records["label"])
        yield Encoded(epoch, fetched.buffer, tasks, numbers, labels, programs, draws=draws)


def _numbers(window: Window, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The samples' numbers in the reader's Dataset, and those they draw by: each copy its own."""
    numbers = selection.numbers(window.samples)
    return numbers, numbers if window.copies is None else numbers + window.copies * selection.count


def _programs(
    augmentation: Augmentation,
    seed: int,
    epoch: int,
    view: int,
    samples: np.ndarray,
    records: np.ndarray,
) -> np.ndarray:
    @functools.cache  # a plain crop never asks
    def keys() -> np.ndarray:
        return randomness.words(randomness.key("augment", seed, epoch, view), samples)

    def draw(rows: np.ndarray, numbers: int | range) -> np.ndarray:
        if isinstance(numbers, range):
            return randomness.uniform(_crop_keys(seed, epoch, view, numbers), samples[rows])
        row: np.ndarray = draw(rows, range(numbers, numbers + 1))[0]
        return row

    crops = augmentation.views(records["width"], records["height"], draw)
    return augmentation.programs(crops, lambda rows, n: randomness.uniform(keys()[rows], n))


@functools.lru_cache(64)
def _crop_keys(seed: int, epoch: int, view: int, numbers: range) -> np.ndarray:
    which = [view] if view else []  # the first view has the crop of a reader without views
    return np.array([[randomness.key("crop", seed, epoch, n, *which)] for n in numbers], np.uint64)
