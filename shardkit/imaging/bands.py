"""Native pixels: picture files to H,W,C arrays of their own bands and type."""

import importlib
import importlib.util
import io
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy
from PIL import ExifTags, Image, TiffImagePlugin

from shardkit.errors import ShardkitError
from shardkit.format.arrays import for_numpy, view_array
from shardkit.format.record import MAX_BANDS, PIXEL_TYPES
from shardkit.imaging import depth
from shardkit.imaging.convert import (
    USUAL,
    BadImage,
    PixelRules,
    check_size,
    failures_as_bad_image,
    open_image,
    orientation_in,
)
from shardkit.imaging.headers import TURNS, UPRIGHT

TIFF_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
EITHER_END = (
    "an array whose bands may be at either end. Pass --band-axis first for C,H,W, or --band-axis "
    "last for H,W,C."
)

_FEW_BANDS = 4  # hardly a picture's side
_MAX_BYTES = 1 << 30
_WIDER = {"bool": "uint8", "int8": "int16"}  # any other type becomes float32
_INSTALL = "Install it with: pip install 'shardkit[tiff]'"


def is_npy(data: bytes | memoryview) -> bool:
    return data[: len(npy.MAGIC_PREFIX)] == npy.MAGIC_PREFIX


def decode_npy(data: bytes | memoryview) -> np.ndarray:
    """A stored picture, which shares `data`. Raises BadImage."""
    pixels = read_npy(data)
    if pixels.ndim != 3 or pixels.dtype.name not in PIXEL_TYPES:
        raise BadImage(f"an array of {pixels.dtype} in the shape {pixels.shape} is no picture")
    return pixels


def decode_native(data: bytes, rules: PixelRules = USUAL, arranged: bool = False) -> np.ndarray:
    """A source's picture, upright, as H,W,C of one of `PIXEL_TYPES`. Raises BadImage.

    An array that is `arranged` is known to be H,W,C.
    """
    with failures_as_bad_image():
        if is_npy(data):
            pixels = read_npy(data)
            pixels = pixels if arranged and pixels.ndim == 3 else _as_picture(pixels, rules)
        elif data.startswith(TIFF_MAGIC):
            pixels = turn(_read_tiff(data, rules), tiff_orientation(data))
        else:
            pixels = turn(_read_with_pillow(data), orientation_in(open_image(data), data, rules))
    _check_shape(pixels.shape, pixels.dtype)
    return _in_a_native_type(pixels, rules)


def is_picture(array: np.ndarray) -> bool:
    """Whether it is numbers as H,W or H,W,C or C,H,W."""
    if array.dtype.kind not in "biuf" or not array.size:
        return False
    return array.ndim == 2 or (array.ndim == 3 and min(array.shape[::2]) <= MAX_BANDS)


def bands_last(picture: np.ndarray, told: str | None, is_tensor: bool = False) -> np.ndarray | None:
    """As H,W,C. None if the bands can be at either end, no axis is `told`, and no sign is clear."""
    if picture.ndim == 2:
        return picture[..., None]
    first, middle, last = picture.shape
    if max(first, last) > MAX_BANDS:
        planar = first < last
    elif told:
        planar = told == "first"
    else:
        planar = is_tensor or first != middle == last or first <= _FEW_BANDS < last
        interleaved = first == middle != last or last <= _FEW_BANDS < first
        if not (planar or interleaved):
            planar, interleaved = _is_thin(first, middle, last), _is_thin(last, middle, first)
        if planar == interleaved:
            return None
    return picture.transpose(1, 2, 0) if planar else picture


def _is_thin(end: int, *sides: int) -> bool:
    """Whether it is the shortest, and leaves a picture of an ordinary shape."""
    return end < min(sides) <= max(sides) <= 2 * min(sides)


def turn(values: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = TURNS[orientation]
    values = values.swapaxes(0, 1) if swap else values
    return values[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def tiff_orientation(data: bytes) -> int:
    """From its tags alone, as Pillow does not open every TIFF."""
    file = io.BytesIO(data)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if data[2] == 43 else 8))
    file.seek(tags.next)
    tags.load(file)
    found = tags.get(ExifTags.Base.Orientation)
    return found if found in TURNS else UPRIGHT


def read_npy(data: bytes | memoryview) -> np.ndarray:
    try:
        return for_numpy(view_array(data))
    except ValueError as error:
        raise BadImage(f"its array {error}") from None


def _as_picture(array: np.ndarray, rules: PixelRules) -> np.ndarray:
    if not is_picture(array):
        raise BadImage(
            f"an array of {array.dtype} in the shape {array.shape} is no picture of up to "
            f"{MAX_BANDS} bands"
        )
    if (pixels := bands_last(array, rules.band_axis)) is None:
        rules.note("axis", f"of the shape {array.shape}")
        raise BadImage(f"it has {EITHER_END}")
    return pixels


def _read_tiff(data: bytes, rules: PixelRules) -> np.ndarray:
    """Bands may be interleaved, in planes or on pages. Overviews and masks are passed over."""
    tifffile = _tifffile()
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        check_size(page.imagewidth, page.imagelength)
        # tifffile only logs that the chain of pages breaks off, and gives the bands before that.
        end, size = file.pages.next_page_offset, file.tiff.offsetsize
        if data[end : end + size] != bytes(size):
            raise BadImage("the image is truncated")
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            colours = page.colormap.T  # of 16 bits, though some programs write 8
            return (colours >> 8 * int(colours.max() > 255)).astype(np.uint8)[page.asarray()]
        known = page.compression in tifffile.TIFF.DECOMPRESSORS
        known &= page.predictor in tifffile.TIFF.UNPREDICTORS and page.bitspersample in (
            1,
            8,
            16,
            32,
            64,
        )
        if not known and importlib.util.find_spec("imagecodecs") is None:
            raise ShardkitError(f"Reading a TIFF that is encoded so needs imagecodecs. {_INSTALL}")
        stacks = [
            each
            for each in file.series
            if each.keyframe.shaped[2:4] == page.shaped[2:4] and not each.keyframe.is_mask
        ]
        if sum(each.nbytes for each in stacks) > _MAX_BYTES:
            raise BadImage(f"its pixels are over the limit of {_MAX_BYTES:,} bytes")
        if len({each.dtype for each in stacks}) > 1:
            raise BadImage("its pages are of different types")
        return np.concatenate([_tiff_bands(each, rules) for each in stacks], axis=2)


def _tiff_bands(series: Any, rules: PixelRules) -> np.ndarray:
    if any(page is None for page in series):  # which tifffile would fill with zeros
        raise BadImage("some of its pages are missing, or are in other files")
    values, axes = series.asarray(maxworkers=1), series.axes
    for axis in reversed(range(len(axes))):
        if axes[axis] not in "YX" and values.shape[axis] == 1:
            values, axes = values.squeeze(axis), axes[:axis] + axes[axis + 1 :]
    if len(axes) > 3:
        raise BadImage(f"it is a stack of pictures, in the shape {values.shape}")
    if axes == "QYX":  # an array that tifffile was told nothing about
        return _as_picture(values, rules)
    return np.atleast_3d(np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1)))


def _read_with_pillow(data: bytes) -> np.ndarray:
    image: Image.Image = open_image(data)
    check_size(*image.size)
    top, bits = depth.unscaled_top(image), depth.jpeg2000_bits(image, data)
    if image.mode[0] not in "IF" and (top > 255 or depth.has_deep_colour(image, data)):
        if image.format != "PNG" and data[:2] != b"P6":
            raise BadImage("its deep colour cannot be read in full: save it as PNG or TIFF")
        return depth.deep_bands(lambda: open_image(data))
    if image.format == "AVIF" and data[data.find(b"av1C") + 6] & 0x40:
        raise BadImage("its deep colour cannot be read in full: save it as PNG or TIFF")
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    if top:  # Pillow has stretched them
        full = 255 if top < 256 else 65_535
        return np.rint(values * (top / full)).astype(np.min_scalar_type(full))
    if image.mode[0] == "I":  # no format but TIFF has more than 16 bits
        return (values >> (16 - bits if 0 < bits < 16 else 0)).astype(np.uint16)
    return values


def _check_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    height, width, bands = shape
    check_size(width, height)
    if bands > MAX_BANDS:
        raise BadImage(f"it has {bands:,} bands, and the limit is {MAX_BANDS}")
    if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
        raise BadImage(f"its pixels are over the limit of {_MAX_BYTES:,} bytes")


def _in_a_native_type(pixels: np.ndarray, rules: PixelRules) -> np.ndarray:
    """The type alone decides, so that a dark picture and a bright one get the same."""
    name = pixels.dtype.name
    if pixels.dtype.kind not in "biuf":
        raise BadImage(f"its pixels are {name}")
    if name in PIXEL_TYPES:
        return pixels.astype(name, copy=False)
    with np.errstate(all="ignore"):
        narrow = pixels.astype(_WIDER.get(name, "float32"))
        changed = (narrow.astype(name) != pixels) | (narrow != pixels)
    if (changed := changed & ~np.isnan(pixels)).any():
        rules.note("inexact", f"{name}, such as {pixels[changed][0]}")
        raise BadImage(f"its {name} values do not fit in float32: convert them to that first")
    return narrow


def _tifffile() -> Any:
    try:
        return importlib.import_module("tifffile")
    except ImportError:
        raise ShardkitError(f"Keeping a TIFF's bands and type needs tifffile. {_INSTALL}") from None
