"""From a batch's values back to pictures, whatever a `transform` or `map` has made of them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardkit.imaging.depth import scaled
from shardkit.imaging.drawing import visible
from shardkit.imaging.levels import IMAGENET, Levels
from shardkit.reading.containers import parts_of
from shardkit.reading.decode.transform.reach import reach

Statistics = tuple[Any, Any]  # a mean and a std, on the 0-1 scale

_LEAST_SIDE = 8  # which tells a picture from a list of boxes or points
_USUAL: list[Statistics] = [(0.5, 0.5), IMAGENET, (0, 1 / 255)]
_ROUNDING = 0.02
_MOST_ERASED = 0.2  # of the values, which noise may have put out of range


def as_array(value: Any) -> Any:
    """A tensor as an array. Anything else stays as it is."""
    if not hasattr(value, "is_floating_point"):
        return value
    return (value.float() if value.is_floating_point() else value).numpy()


def by_sample(results: Any, count: int, name: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """Each place in a function's collated results, with every sample's value there."""
    parts = parts_of(results)
    if parts is None:
        if isinstance(results, np.ndarray) and results.ndim == 5:  # crops, as of FiveCrop
            yield from by_sample(tuple(results.swapaxes(0, 1)), count, name)
        else:
            yield name, results
    elif isinstance(results, list) and len(results) == count and not _are_stacks(results, count):
        yield name, results
    else:
        for key, part in parts.items():
            own = key if isinstance(results, Mapping) else f"[{key}]"
            yield from by_sample(part, count, f"{name} {own}".strip())


def as_pictures(values: Sequence[Any], bands: int) -> list[np.ndarray] | None:
    """As H,W,C, if they are pictures. `bands` is how many the stored ones have."""
    if not all(isinstance(each, np.ndarray) and each.ndim in (2, 3) for each in values):
        return None
    arrays = [np.atleast_3d(each) for each in values]
    firsts, lasts = ({each.shape[axis] for each in arrays} for axis in (0, 2))

    def doubt(lengths: set[int]) -> tuple[bool, bool, int]:
        """That this axis is the channels'."""
        return len(lengths) > 1, not lengths <= {1, 3, bands}, max(lengths)

    if values[0].ndim == 3 and doubt(firsts) <= doubt(lasts):
        arrays = [np.moveaxis(each, 0, 2) for each in arrays]
    is_large = max(min(each.shape[:2]) for each in arrays) >= _LEAST_SIDE
    are_alike = len({each.shape[2] for each in arrays}) == 1
    are_real = all(each.size and each.dtype.kind in "biuf" for each in arrays)
    return arrays if is_large and are_alike and are_real else None


def statistics_in(function: Any) -> list[Statistics]:
    """Of the steps in it that normalise, as torchvision's, timm's and albumentations' do."""
    found: list[Statistics] = []
    for _, step in reach(function, enters=lambda _: False):
        for names in ("mean", "std"), ("image_mean", "image_std"):
            with contextlib.suppress(TypeError, KeyError, ValueError):
                mean, std = (np.array(as_array(vars(step)[name]), float).ravel() for name in names)
                found += [(mean, std), (mean / 255, std / 255)]
    return found


def restored(
    pictures: list[np.ndarray], levels: Levels, is_eight_bit: bool, tried: Sequence[Statistics]
) -> tuple[list[np.ndarray], bool]:
    """As RGB, and whether their contrast had to be stretched.

    `levels` is what shardkit did to them, and `tried` what a function may have done instead.
    """
    are_floats = pictures[0].dtype.kind == "f"
    if are_floats and levels.converts and levels.channels == pictures[0].shape[2]:
        scale, bias = np.array([levels.scale, levels.bias], np.float32)
        pictures = [(each - bias) / scale for each in pictures]
        if is_eight_bit:
            return visible([scaled(each, (0, 255)) for each in pictures]), False
    elif are_floats and is_eight_bit and (found := _fitting(pictures, tried)):
        mean, std = found
        return visible([scaled(each * std + mean, (0, 1)) for each in pictures]), False
    return visible(pictures), pictures[0].dtype != np.uint8


def _fitting(pictures: list[np.ndarray], tried: Sequence[Statistics]) -> Statistics | None:
    """The first that brings them back between 0 and 1."""
    values = np.concatenate([each.reshape(-1, each.shape[2]) for each in pictures])
    candidates = [((0, 1), 0.0), *((each, _MOST_ERASED) for each in tried)]
    for statistics, outside in [*candidates, *((each, 0.0) for each in _USUAL)]:
        mean, std = (np.array(each, np.float32) for each in statistics)
        if {mean.size, std.size} <= {1, values.shape[1]}:
            inside = np.abs(values * std + mean - 0.5) <= 0.5 + _ROUNDING
            if 1 - inside.mean() <= outside:
                return mean, std
    return None


def _are_stacks(values: list[Any], count: int) -> bool:
    """Whether these are a result's parts, and only happen to be as many as the samples."""
    first = values[0]
    return parts_of(first) is not None or (np.ndim(first) == 4 and len(first) == count)
