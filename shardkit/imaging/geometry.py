"""Views: which part of a picture goes where. Every decoder follows the same ones."""

import numpy as np
from PIL import Image

from shardkit.errors import UsageError

INTERPOLATIONS = ("nearest", "box", "bilinear", "bicubic", "lanczos")  # in the kernel's order

# Cut `length` pixels from `start`, resize them to `scaled`, and keep `size` of those from `shift`.
# The filter sees nothing outside the cut. What is kept outside the resized pixels is black.
AXIS = np.dtype([(name, "i4") for name in ("start", "length", "scaled", "shift", "size")])
VIEW = np.dtype([("x", AXIS), ("y", AXIS), ("flip", "i4")])

Column = np.ndarray | int
Axis = tuple[Column, Column, Column, Column, Column]


def make_views(count: int, x: Axis, y: Axis, flip: Column = 0) -> np.ndarray:
    table = np.empty((count, VIEW.itemsize // 4), np.int32)
    for number, column in enumerate((*x, *y, flip)):
        table[:, number] = column
    return table.view(VIEW)[:, 0]


def whole_views(widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    return make_views(
        len(widths), (0, widths, widths, 0, widths), (0, heights, heights, 0, heights)
    )


def interpolation_name(interpolation: object) -> str:
    """Accept a name, or torchvision's or Pillow's constant."""
    if type(interpolation) is int and interpolation in tuple(Image.Resampling):
        interpolation = Image.Resampling(interpolation)
    name = str(getattr(interpolation, "name", interpolation)).lower()
    name = name.replace("-", "_").removesuffix("_exact")
    if name not in INTERPOLATIONS:
        choices = ", ".join(INTERPOLATIONS)
        raise UsageError(f"Unknown interpolation {interpolation!r}: choose one of {choices}.")
    return name
