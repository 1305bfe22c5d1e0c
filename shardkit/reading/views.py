"""The views stage decides which part of each picture is delivered, and how it is augmented.

Every draw is a function of a seed, the epoch, sample and view, so no decoder can change it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.crops import Buckets, JoinedBuckets
from shardkit.imaging.tasks import make_tasks
from shardkit.plan import randomness
from shardkit.plan.order import Window
from shardkit.plan.selection import Selection
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.interface import Encoded
from shardkit.reading.fetch import Fetched

_VIEWS_AT_ONCE = 4096  # enough to hide NumPy's cost per call, and quick enough for a first batch
_LEAST_AT_ONCE = 1024


def with_views(
    fetched: Fetched, source: Composition, augmentations: Sequence[Augmentation]
) -> Iterator[Encoded]:
    """A window's samples, ready to decode, some thousands at a time."""
    window, step = fetched.window, max(_VIEWS_AT_ONCE // (len(augmentations) or 1), _LEAST_AT_ONCE)
    epoch, seed = window.epoch, window.seed
    augmentations = [_with_joins(each, window.joins) for each in augmentations]
    for first in range(0, len(fetched.records), step):
        rows = slice(first, first + step)
        records = fetched.records[rows]
        places, draws = _places(window[rows], source.selection)
        programs = tuple(
            _programs(augmentation, seed, epoch, view, draws, records)
            for view, augmentation in enumerate(augmentations)
        )
        tasks = make_tasks(records, fetched.starts[rows])
        numbers, labels = source.numbers_at(places), source.renumbered(places, records["label"])
        yield Encoded(
            epoch, fetched.buffer, tasks, numbers, labels, programs, seed=seed, draws=draws
        )


def _with_joins(augmentation: Augmentation, joins: tuple[int, ...]) -> Augmentation:
    if not (isinstance(crop := augmentation.crop, Buckets) and joins):
        return augmentation
    return dataclasses.replace(augmentation, crop=JoinedBuckets(**vars(crop), joins=joins))


def _places(window: Window, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The samples' places among the chosen ones, and the numbers that they draw by."""
    places = selection.numbers(window.samples)
    return places, places if window.copies is None else places + window.copies * selection.count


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
