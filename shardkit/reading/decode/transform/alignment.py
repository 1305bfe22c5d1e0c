"""Whether a transform leaves each pixel in its place, so that masks and boxes still fit.

A probe gives it two flat pictures with the same draws. They have the same histogram and differ in
four squares, so whatever it does to colours, its results differ most where those squares went.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import UsageError
from shardkit.reading.containers import map_leaves

FIRST_PROBES = 48  # in each worker, before its first result
PROBE_EVERY = 128  # samples after that, for what a transform seldom does
_CORNERS = (0.08, 0.15), (0.22, 0.74), (0.68, 0.05), (0.8, 0.58)  # which no flip or turn matches
_GROUND, _MARK = (48, 56, 40), (150, 176, 136)
_STRONG = 0.75  # of the largest difference: a blur spreads only weaker ones
_REMEDY = (
    "Masks, boxes and pairs do not follow a `transform` like this one. Put steps that crop, "
    "resize, flip or warp in `crop=` or `augment=`, or use an albumentations pipeline"
)

Shape = tuple[int, ...]


def check_size(result: Any, shape: Shape) -> None:
    pictures = _pictures_in(result)
    if not pictures:
        raise UsageError(f"it returned no image, array or tensor to check. {_REMEDY}")
    for picture in pictures:
        if _axis_of(shape, found := _shape_of(picture)) is None:
            raise UsageError(f"it made the shape {found} of a picture of {shape}. {_REMEDY}")


def probe(
    call: Callable[[list[np.ndarray]], list[Any]], shapes: Sequence[Shape], closely: bool
) -> None:
    """`call` gives a result for each view, and draws the same each time.

    Only the first probes look `closely`, so that no odd draw stops a run that is well under way.
    """
    marks, pair = [_marks(shape) for shape in shapes], []
    for half in (slice(0, None, 2), slice(1, None, 2)):
        try:
            results = call([_painted(each[half].max(0)) for each in marks])
        except Exception:  # it may need a real picture, and then only sizes tell
            return
        for result, shape in zip(results, shapes, strict=True):
            check_size(result, shape)
        pair.append([[_values_of(each) for each in _pictures_in(result)] for result in results])
    for own, firsts, seconds in zip(marks, *pair, strict=True):
        for first, second in zip(firsts, seconds, strict=False):
            if first.shape == second.shape and _has_moved(
                np.abs(first - second), own.max(0), closely
            ):
                raise UsageError(f"it moves pixels, as a test picture showed. {_REMEDY}")


def _has_moved(difference: np.ndarray, marks: np.ndarray, closely: bool) -> bool:
    axis = _axis_of(marks.shape, difference.shape)
    assert axis is not None
    planes = np.moveaxis(difference, (axis, axis + 1), (-2, -1)).reshape(-1, *marks.shape)
    plane = np.ascontiguousarray(planes).max(0)
    strong = plane > _STRONG * plane.max()
    if not closely:
        return bool(_beyond(strong, marks, min(marks.shape) // 12) > 0.3)
    # Marks that are as sharp and as large as before were not blurred, so any step aside is a move.
    areas = np.array([strong.sum(), (plane > 0.05 * plane.max()).sum()]) / marks.sum()
    if (abs(areas - 1) < 0.03).all():
        return bool((strong & ~marks).any())
    return bool(_beyond(strong, marks, min(marks.shape) // 64) > 0.05)


def _beyond(strong: np.ndarray, marks: np.ndarray, margin: int) -> float:
    """The share of the strong differences that lies further than that from the marks."""
    for along in (0, 1) * max(margin, 1):
        marks = marks | np.roll(marks, 1, along) | np.roll(marks, -1, along)
    return int((strong & ~marks).sum()) / max(int(strong.sum()), 1)


def _marks(shape: Shape) -> np.ndarray:
    marks, (height, width) = np.zeros((len(_CORNERS), *shape), bool), shape
    for mark, (top, left) in zip(marks, _CORNERS, strict=True):
        mark[int(top * height) :, int(left * width) :][: height // 8 or 1, : width // 8 or 1] = True
    return marks


def _painted(where: np.ndarray) -> np.ndarray:
    return np.array([_GROUND, _MARK], np.uint8).take(where.view(np.uint8), axis=0)


def _pictures_in(result: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, result)
    return [each for each in leaves if len(_shape_of(each)) >= 2]


def _shape_of(value: Any) -> Shape:
    return (
        value.size[::-1] if isinstance(value, Image.Image) else tuple(getattr(value, "shape", ()))
    )


def _axis_of(shape: Shape, found: Shape) -> int | None:
    """Where the picture's height is, with channels before or after."""
    return next((len(found) - n for n in (2, 3) if found[-n:][:2] == shape), None)


def _values_of(picture: Any) -> np.ndarray:
    if (torch := sys.modules.get("torch")) and isinstance(picture, torch.Tensor):
        picture = picture.float().numpy(force=True)
    return np.array(picture.convert("RGB") if isinstance(picture, Image.Image) else picture, "f4")
