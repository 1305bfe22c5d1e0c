"""Antialiased resizing: by the kernel, or by Pillow where that is missing."""

import struct

import numpy as np
from PIL import Image

from shardkit.imaging import native
from shardkit.imaging.geometry import INTERPOLATIONS
from shardkit.imaging.levels import Levels

_BYTES = Levels()
_VIEW = struct.Struct("11i")
_KERNEL_MAX_SIDE = 65_535


def resize(pixels: np.ndarray, width: int, height: int, interpolation: str) -> np.ndarray:
    """Resize a whole H,W,3 uint8 picture."""
    old_height, old_width, _ = pixels.shape
    out = np.empty((height, width, 3), np.uint8)
    render(pixels, _whole_view(old_width, old_height, width, height), interpolation, _BYTES, out)
    return out


def resize_jpeg(
    data: bytes, old_size: tuple[int, int], width: int, height: int, interpolation: str
) -> np.ndarray | None:
    """The same in one pass from a file, or None unless it is a flawless JPEG of the usual kind."""
    if native.kernel is None or not all(old_size):
        return None
    out, view = np.empty((height, width, 3), np.uint8), _whole_view(*old_size, width, height)
    kind = INTERPOLATIONS.index(interpolation)
    return out if native.kernel.resize_jpeg(data, *old_size, view, out, kind) else None


def _whole_view(old_width: int, old_height: int, width: int, height: int) -> bytes:
    return _VIEW.pack(0, old_width, width, 0, width, 0, old_height, height, 0, height, 0)


def render(
    pixels: np.ndarray, view: bytes, interpolation: str, levels: Levels, out: np.ndarray
) -> None:
    """Write a view (the bytes of one VIEW) of an H,W,3 uint8 picture into `out`."""
    height, width, _ = pixels.shape
    if native.kernel is None or max(*pixels.shape, *out.shape) > _KERNEL_MAX_SIDE:
        levels.store(np.asarray(pillow_view(Image.fromarray(pixels), view, interpolation)), out)
    else:
        pixels, kind = np.ascontiguousarray(pixels), INTERPOLATIONS.index(interpolation)
        native.kernel.resize(pixels, width, height, view, out, kind, levels.for_kernel)


def pillow_view(image: Image.Image, view: bytes, interpolation: str) -> Image.Image:
    left, width, scaled_x, shift_x, size_x, *rest = _VIEW.unpack(view)
    top, height, scaled_y, shift_y, size_y, flip = rest
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    if (scaled_x, scaled_y) != image.size:
        image = image.resize((scaled_x, scaled_y), Image.Resampling[interpolation.upper()])
    if (shift_x, shift_y, size_x, size_y) != (0, 0, *image.size):
        image = image.crop((shift_x, shift_y, shift_x + size_x, shift_y + size_y))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image
