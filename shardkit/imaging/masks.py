"""A source's mask as numbers, and turning and resizing it as its image is."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from shardkit.imaging.bands import TIFF_MAGIC, is_npy, tiff_orientation, turn
from shardkit.imaging.convert import (
    USUAL,
    BadImage,
    PixelRules,
    check_size,
    failures_as_bad_image,
    open_image,
    orientation_in,
)
from shardkit.imaging.depth import unscaled_top
from shardkit.imaging.headers import UPRIGHT, jpeg_header

_JPEG_BLOCK = 8
_PNG_BITS = 24  # where its header has them


class ReadOverlay(NamedTuple):
    values: np.ndarray  # a mask's H,W uint8 or uint16, or a twin's H,W,C
    turned: bool  # by an EXIF orientation of its own
    lossy: bool  # so that its true values are lost


class OtherSize(BadImage):
    """Its argument is the picture's width and height."""


def read_mask(data: bytes, sides: Collection[int], rules: PixelRules = USUAL) -> ReadOverlay:
    """Palette indices and grey values stay the numbers that the file holds. Raises BadImage.

    It is decoded only if it has its image's `sides`, in either order.
    """
    with failures_as_bad_image():
        image = open_image(data)
        check_size(*image.size)
        if sorted(image.size) != sorted(sides):
            raise OtherSize(image.size)
        top = unscaled_top(image)
        orientation = orientation_in(image, data, rules)
        values = np.asarray(image)
    if image.mode not in ("1", "L", "P", "F", "LA", "RGB", "RGBA") and image.mode[0] != "I":
        raise BadImage(f"it is in colour ({image.mode})")
    if image.format == "PNG" and data[_PNG_BITS] == 16 and values.ndim == 3:
        raise BadImage("it has several channels of 16 bits, and a mask has one")
    if top:
        values = np.rint(values * (top / (255 if top < 256 else 65_535)))
    values = as_numbers(values)
    lossy = image.format in ("JPEG", "MPO")
    if lossy and not rules.as_version_0_1 and _was_black_and_white(values):
        values, lossy = np.where(values < 128, np.uint8(0), np.uint8(255)), False
    if image.format != "TIFF":  # which Pillow has turned already
        values = turn(values, orientation)
    return ReadOverlay(values, orientation != UPRIGHT, lossy)


def _was_black_and_white(values: np.ndarray) -> bool:
    """Whether each of a JPEG's blocks is all black, all white, or has an edge between the two."""
    rows, columns = (np.arange(0, side, _JPEG_BLOCK) for side in values.shape)
    low, high = (
        extreme.reduceat(extreme.reduceat(values, rows), columns, axis=1)
        for extreme in (np.minimum, np.maximum)
    )
    black, white, edge = high < 4, low > 251, (low < 64) & (high > 191)
    is_one_black = len({*low[black].tolist(), *high[black].tolist()}) < 2  # and no low classes
    return bool((black | white | edge).all()) and is_one_black


def as_numbers(values: np.ndarray) -> np.ndarray:
    """H,W or H,W,C of any type as H,W in the narrower of uint8 and uint16. Raises BadImage."""
    if values.ndim == 3:
        if values.shape[2] in (2, 4):
            if (values[..., -1] != 255).any():
                raise BadImage("it is partly transparent, and a mask has one number a pixel")
            values = values[..., :-1]
        if (values != values[..., :1]).any():
            raise BadImage("it is in colour, and a mask has one number a pixel")
        values = values[..., 0]
    if values.dtype.kind == "b":
        return (values != 0).astype(np.uint8)
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise BadImage("its values are not whole numbers")
    low, high = values.min(), values.max()
    if low < 0 or high > 65_535:
        raise BadImage(f"it has the value {low if low < 0 else high}, outside 0 to 65,535")
    return values.astype(np.uint8 if high < 256 else np.uint16, copy=False)


def orientation_of(data: bytes, rules: PixelRules = USUAL) -> int:
    """The EXIF orientation that decoding this image applies. Raises BadImage."""
    if header := jpeg_header(data):
        return header.orientation
    if is_npy(data):
        return UPRIGHT
    if data.startswith(TIFF_MAGIC):
        with failures_as_bad_image():
            return tiff_orientation(data)
    with failures_as_bad_image():
        return orientation_in(open_image(data), data, rules)


def resize_nearest(values: np.ndarray, width: int, height: int) -> np.ndarray:
    """Each new pixel takes the value that lies under its centre."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(values.shape[:2], (height, width), strict=True)
    )
    return values.take(rows, axis=0).take(columns, axis=1)
