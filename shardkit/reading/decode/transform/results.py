"""What a transform returns: taken apart in the worker, and stacked in the reader.

A result travels as an *outline*, which is the result with a `Leaf` in place of each array.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import UsageError
from shardkit.imaging.geometry import make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.resize import render
from shardkit.reading.containers import map_leaves, parts_of, rebuilt
from shardkit.reading.decode.interface import FailedTransform, hand_over


@dataclass(frozen=True)
class Leaf:
    number: int  # among its result's arrays
    shape: tuple[int, ...]
    storage: str
    picture: bool = False  # travels as H,W,C and is delivered as C,H,W
    bfloat16: bool = False  # travels as its bits

    def deliver(self, values: np.ndarray, device: Any) -> Any:
        """One sample's values or a stack of them, as the caller gets them."""
        if self.picture:
            values = np.moveaxis(values, -1, -3)
        return hand_over(values, device, bfloat16=self.bfloat16)


@dataclass(frozen=True)
class Picture:
    """H,W,C values that have their levels."""

    values: np.ndarray
    bfloat16: bool


# A result's outline, its leaves and their contiguous arrays.
Parts = tuple[Any, list[Leaf], list[np.ndarray]]

_leaf = functools.lru_cache(256)(Leaf)  # equal leaves as one object pickle and compare quickly


def as_given(pixels: np.ndarray, levels: Levels) -> Image.Image | np.ndarray:
    """A transform's own copy of an H,W,C picture: a PIL image, or an array of native pixels."""
    if levels.native:
        return pixels.copy()
    mode = "L" if levels.channels == 1 else "RGB"
    image = Image.new(mode, (pixels.shape[1], pixels.shape[0]), None)  # `fromarray` would fill it
    image.frombytes(pixels.data)
    return image


def as_picture(image: Any, levels: Levels) -> Any:
    """Of a PIL image or an H,W,C array. A tensor has its channels first, and stays as it is."""
    if isinstance(image, Image.Image):
        return Picture(_values_of(image, levels), levels.dtype == "bfloat16")
    if not (isinstance(image, np.ndarray) or levels.converts):
        return image
    pixels = np.array(np.atleast_3d(image), order="C")
    is_plain = (pixels.dtype, pixels.shape[2]) == (levels.plain.storage, levels.channels)
    if levels.converts and not (isinstance(image, np.ndarray) and is_plain):
        raise UsageError(
            "it has converted its picture already, so `normalize` and `dtype` cannot. Leave them "
            "out, or leave out its own steps that make floats or tensors, or change the channels"
        )
    return Picture(_with_levels(pixels, levels), levels.dtype == "bfloat16")


def take_apart(result: Any, levels: Levels, as_tensors: bool) -> Parts:
    leaves: list[Leaf] = []
    arrays: list[np.ndarray] = []

    def outline(value: Any) -> Any:
        if (found := _array_of(value, levels)) is None:
            return value
        array, picture, bfloat16 = found
        if bfloat16 and not as_tensors:
            raise UsageError('NumPy has no bfloat16: pass device="cpu" or "cuda" for tensors')
        leaves.append(_leaf(len(leaves), array.shape, array.dtype.str, picture, bfloat16))
        arrays.append(array)
        return leaves[-1]

    if result is None:
        raise UsageError("it returned None. Return the image, or a tensor or an array")
    shape = map_leaves(outline, result)
    if levels.dtype != "uint8" and {leaf.picture for leaf in leaves} != {True}:
        raise UsageError(
            "`normalize` and `dtype` apply to PIL images, and it returned something else. "
            "Leave them out, or let the transform end with a PIL image"
        )
    return shape, leaves, arrays


def collate(
    outlines: Sequence[Any], indices: Sequence[int], join: Callable[[Sequence[Any]], Any]
) -> Any:
    """One result of the samples' common form, with `join` of their values at each place."""
    first, form = outlines[0], _form(outlines[0])
    for other, index in zip(outlines, indices, strict=True):
        if other is not first and _form(other) != form:
            raise FailedTransform(
                index,
                f"it returned {_form(other)} where sample {indices[0]} gave {form}. "
                "Return the same views for every sample",
            )
    if (parts := parts_of(first)) is None:
        return join(outlines)
    columns = {key: collate([each[key] for each in outlines], indices, join) for key in parts}
    return rebuilt(first, columns)


def join_plain(values: Sequence[Any], device: Any) -> Any:
    """Numbers become an array; anything else stays a list."""
    if all(isinstance(value, Number | np.bool_) for value in values):
        array = np.array(values)
        if array.dtype.kind in "biufc":
            return hand_over(array, device)
    return list(values)


def _array_of(value: Any, levels: Levels) -> tuple[np.ndarray, bool, bool] | None:
    """A copy of an array's values, whether it is a picture, and whether it holds bfloat16.

    A copy, because a transform may return the same scratch memory for the next sample.
    """
    if isinstance(value, Image.Image):
        return _values_of(value, levels), True, levels.dtype == "bfloat16"
    if isinstance(value, Picture):
        return value.values, True, value.bfloat16
    torch, bfloat16 = sys.modules.get("torch"), False
    if torch and isinstance(value, torch.Tensor):
        if bfloat16 := value.dtype == torch.bfloat16:
            value = value.detach().view(torch.uint16)
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return np.array(value, value.dtype.newbyteorder("="), order="C"), False, bfloat16
    return None


def _values_of(image: Image.Image, levels: Levels) -> np.ndarray:
    width, height = image.size
    if levels.channels == 1:
        return levels.table[0].take(np.asarray(image.convert("L"))[..., None])
    data = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return _with_levels(np.ndarray((height, width, 3), np.uint8, data), levels)


def _with_levels(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    if not levels.converts:
        return pixels
    height, width, channels = pixels.shape
    if channels != 3 or levels.native:
        scale, bias = np.array([levels.scale, levels.bias], np.float32)
        return levels.stored(pixels * scale + bias)
    whole = make_views(1, (0, width, width, 0, width), (0, height, height, 0, height))
    values = np.empty(pixels.shape, levels.storage)
    render(pixels, whole.tobytes(), "bilinear", levels, values)
    return values


def _form(outline: Any) -> str:
    if isinstance(outline, dict):
        return f"the keys {sorted(outline, key=str)}"
    if isinstance(outline, tuple | list):
        return f"a sequence of {len(outline)}"
    return "an array" if isinstance(outline, Leaf) else "a plain value"
