"""The views stage decides which part of each picture is delivered, and how it is augmented.

Every draw is a function of the seed, epoch, sample and view, so no decoder can change it.
"""

import functools
from collections.abc import Iterator

import numpy as np

from shardkit.imaging.tasks import make_tasks
from shardkit.plan import randomness
from shardkit.plan.order import Window
from shardkit.reading.decode.interface import Encoded
from shardkit.reading.fetch import Fetched
from shardkit.reading.options import ReaderOptions

_VIEWS_AT_ONCE = 4096  # enough to hide NumPy's cost per call, and quick enough for a first batch
_LEAST_AT_ONCE = 1024


def with_views(fetched: Fetched, options: ReaderOptions) -> Iterator[Encoded]:
    """A window's samples, ready to decode, some thousands at a time."""
    epoch, views = fetched.window.epoch, range(len(options.augmentations))
    step = max(_VIEWS_AT_ONCE // len(views), _LEAST_AT_ONCE)
    for first in range(0, len(fetched.records), step):
        rows = slice(first, first + step)
        records, (numbers, draws) = fetched.records[rows], _numbers(fetched.window[rows], options)
        programs = tuple(_programs(options, epoch, view, draws, records) for view in views)
        tasks = make_tasks(records, fetched.starts[rows])
        labels = options.source.renumbered(numbers, records["label"])
        yield Encoded(epoch, fetched.buffer, tasks, numbers, labels, programs, draws=draws)


def _numbers(window: Window, options: ReaderOptions) -> tuple[np.ndarray, np.ndarray]:
    """The samples' numbers in the reader's Dataset, and those they draw by: each copy its own."""
    selection = options.source.selection
    numbers = selection.numbers(window.samples)
    return numbers, numbers if window.copies is None else numbers + window.copies * selection.count


def _programs(
    options: ReaderOptions, epoch: int, view: int, samples: np.ndarray, records: np.ndarray
) -> np.ndarray:
    augmentation, seed = options.augmentations[view], options.order.seed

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
