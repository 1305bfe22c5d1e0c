"""Python's values as the bytes of a sample: pictures in any form, and the other fields."""

import io
import os
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.arrays import encode_array, for_numpy, holds_numbers, to_numpy
from shardkit.format.record import MAX_BANDS
from shardkit.imaging.bands import EITHER_END, bands_last, is_picture
from shardkit.imaging.depth import Findings, Range, array_to_eight_bits
from shardkit.sources import names
from shardkit.sources.array_values import take_arrays
from shardkit.sources.base import MAX_FIELD_BYTES, SourceOptions, Unreadable, check_file_size
from shardkit.sources.containers import field_name, image_extension, wrap_pixels
from shardkit.sources.tables import as_fields
from shardkit.sources.volumes.folder import NO_SUCH_FILE

_BINARY = bytes | bytearray | memoryview
_ABSENT = FileNotFoundError | IsADirectoryError | NotADirectoryError
_CHANNELS = (1, 3, 4)
_NO_IMAGE = "If it is no picture, --image-column none keeps it as an array."


def picture(image: Any, where: str, options: SourceOptions) -> tuple[bytes, Findings]:
    """As `image_bytes`, for a sample's own image, which may be an array of deep pixels."""
    if not is_array(image):
        return image_bytes(image, where), []
    if options.pixels == "native":
        return _as_it_is(image, where, options.band_axis), []
    return _from_array(image, where, options.range)


def image_bytes(image: Any, where: str, what: str = "an image") -> bytes:
    """Raises Unreadable for a bad picture, and UsageError for a value that is none."""
    if is_file_record(image):
        image = image["path"] if image["bytes"] is None else image["bytes"]
    if image is None:
        raise Unreadable("it has no image")
    if isinstance(image, _BINARY):
        check_file_size(len(image))
        return bytes(image)
    try:
        if isinstance(image, str | os.PathLike):
            return _read_file(os.fsdecode(image))
        if isinstance(image, Image.Image):
            return _from_pillow(image)
    except (OSError, ValueError, SyntaxError) as error:  # Pillow reads only when it must
        raise failure(error, where) from error
    raise UsageError(
        f"{where} has {what} of the type {type(image).__name__}. Give bytes, a path, a PIL image "
        "or an array."
    )


def failure(error: Exception, where: str) -> Exception:
    """Unreadable for a missing or damaged file. Any other error says nothing about the file."""
    if isinstance(error, UnidentifiedImageError):  # its text has the path
        return Unreadable("it cannot be read: it is not an image")
    if not isinstance(error, OSError):
        return Unreadable(f"it cannot be read: {error}")
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    by_pillow = frame.f_globals.get("__package__") == "PIL" and error.errno is None
    if by_pillow or isinstance(error, _ABSENT) or error.errno in NO_SUCH_FILE:
        return Unreadable(f"it cannot be read: {error.strerror or error}")
    return ShardkitError(f"{where} cannot be read: {error}. Put that right, and pack again.")


def file_name(image: Any) -> str:
    """Empty if it has none."""
    path = image["path"] if is_file_record(image) else image
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""


def orientation(image: Any) -> int:
    """The EXIF orientation that `image_bytes` applies itself, which it does only to PIL images."""
    try:
        found = (
            image.getexif().get(ExifTags.Base.Orientation) if isinstance(image, Image.Image) else 0
        )
    except (OSError, ValueError, SyntaxError):  # `image_bytes` will say so
        return 0
    return int(found) if found and found in range(2, 9) else 0


def fields_of(
    values: Mapping[str, Any], caption: str | None, where: str, with_arrays: bool
) -> dict[str, bytes]:
    """Pictures, bytes and arrays are members of their own, and the rest is `txt` and `json`."""
    values = dict(values)
    fields = take_arrays(values, _arrays_among(values, where) if with_arrays else {}, where)
    others: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Image.Image):
            value = _saved(value, "PNG" if value.mode not in ("CMYK", "F", "I") else "TIFF")
        elif is_file_record(value):
            value = image_bytes(value, where) if any(value.values()) else None
        if isinstance(value, _BINARY):
            extension = image_extension(data := bytes(value))
            member = field_name(name, extension) if extension and "." not in name else name.lower()
            fields[member] = data
        elif name == "json" and isinstance(value, Mapping):
            others |= plain(value)
        else:
            others[name] = plain(value)
    joined = as_fields(others, caption)
    if twice := fields.keys() & joined.keys():
        raise UsageError(
            f"{where} has bytes as {min(twice)!r}, where its other values are kept. Rename it."
        )
    for data in (fields := fields | joined).values():
        check_file_size(len(data), MAX_FIELD_BYTES)
    return fields


def _arrays_among(values: Mapping[str, Any], where: str) -> dict[str, np.ndarray]:
    """Those of numbers. NumPy's scalars and arrays of text are plain values."""
    arrays = {}
    for name, value in values.items():
        if not is_array(value) or isinstance(value, np.generic):
            continue
        try:
            array = to_numpy(value)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"{where} has a {name!r} that cannot be stored: {error}.") from None
        if holds_numbers(array.dtype):
            arrays[name] = array
        elif array.dtype.kind == "V" or (
            array.dtype.hasobject and not all(isinstance(each, str | None) for each in array.flat)
        ):
            raise UsageError(
                f"{where} has {name!r} as an array of {array.dtype}, and nothing is pickled. Give "
                "an array of numbers, or a list."
            )
    return arrays


def plain(value: Any) -> Any:
    """With lists and numbers in place of arrays and tensors, at any depth."""
    if isinstance(value, Mapping):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_file_record(value: Any) -> bool:
    """How `datasets` holds an image that it has not decoded."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _read_file(path: str) -> bytes:
    if names.is_url(path):
        raise Unreadable("it is a URL: download it first")
    with open(os.path.expanduser(path), "rb") as file:
        check_file_size(os.fstat(file.fileno()).st_size)
        return file.read()


def _from_pillow(image: Image.Image) -> bytes:
    # In a TIFF, a last band need not be opacity.
    has_alpha = image.mode in ("RGBA", "LA") and image.format != "TIFF"
    image = ImageOps.exif_transpose(image)
    if image.mode in ("RGB", "L") and "transparency" not in image.info:
        return wrap_pixels(np.atleast_3d(np.asarray(image)))
    return _saved(image, "PNG" if has_alpha or "transparency" in image.info else "TIFF")


def _saved(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format, compression="raw", compress_level=1)
    return file.getvalue()


def _as_it_is(array: Any, where: str, band_axis: str | None) -> bytes:
    try:
        pixels = for_numpy(to_numpy(array))
    except TypeError as error:
        raise UsageError(f"{where} has an image that cannot be stored: {error}.") from None
    if not is_picture(pixels):
        raise UsageError(
            f"{where} has an image of {pixels.dtype} in the shape {pixels.shape}. Give numbers as "
            f"H,W or H,W,C or C,H,W, with up to {MAX_BANDS} bands."
        )
    if (arranged := bands_last(pixels, band_axis, is_tensor=hasattr(array, "detach"))) is None:
        raise UsageError(f"{where} (of the shape {pixels.shape}) has {EITHER_END}")
    return encode_array(arranged)


def _from_array(array: Any, where: str, range: Range | None) -> tuple[bytes, Findings]:
    is_tensor = hasattr(array, "detach")
    pixels = np.asarray(array.detach().cpu() if is_tensor else array)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and len(pixels) in _CHANNELS:
        # If both ends may be the channels, each library has its habit.
        planes = is_tensor or pixels.shape[2] not in _CHANNELS
        pixels = pixels.transpose(1, 2, 0) if planes else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise UsageError(
            f"{where} has an image of the shape {tuple(array.shape)}. Give H,W or H,W,C or C,H,W, "
            "with 1, 3 or 4 channels. For other bands pass --pixels native. " + _NO_IMAGE
        )
    # By type alone: a range guessed from one picture would brighten the dark ones.
    top = 65535 if pixels.dtype == np.uint16 else 255 if pixels.dtype.kind in "iu" else 1
    known = range or pixels.dtype == np.uint8
    if pixels.dtype.kind not in "biuf" or not (known or _lies_within(pixels, top)):
        raise UsageError(
            f"{where} has an image of {pixels.dtype} whose values do not run from 0 to {top}. Give "
            "the values that become black and white in all images as range=(LOW, HIGH), which is "
            "--range. Or pass --pixels native, which keeps them as they are. " + _NO_IMAGE
        )
    levels, findings = array_to_eight_bits(pixels, top, range)
    return wrap_pixels(levels), findings


def _lies_within(pixels: np.ndarray, top: int) -> bool:
    return bool(0 <= pixels.min() <= pixels.max() <= top * 1.001)
