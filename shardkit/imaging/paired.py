"""A twin's pixels: from a source's file, and as a dataset stores them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from PIL import ExifTags, Image

from shardkit.format.paired import Paired, stored_twin
from shardkit.format.record import Codec
from shardkit.format.tiles import Tiles, is_tiled
from shardkit.imaging import native
from shardkit.imaging.augment.programs import Output, plain_programs
from shardkit.imaging.bands import TIFF_MAGIC, decode_native, is_npy, read_npy
from shardkit.imaging.convert import (
    BadImage,
    PixelRules,
    check_size,
    decode_rgb,
    failures_as_bad_image,
    is_lossless,
    open_image,
)
from shardkit.imaging.geometry import make_views
from shardkit.imaging.headers import UPRIGHT, jpeg_header
from shardkit.imaging.levels import Levels
from shardkit.imaging.masks import ReadOverlay, orientation_of
from shardkit.imaging.tasks import TASK

_PLAIN_TIFFS = {("L", (8,)), ("RGB", (8, 8, 8)), ("I;16", (16,)), ("I;16B", (16,)), ("F", (32,))}


def read_twin(data: bytes, sides: tuple[int, int], rules: PixelRules) -> ReadOverlay:
    """H,W,C of a native type, as the file has them, for an image with `sides`. Raises BadImage."""
    with failures_as_bad_image():
        if tiles := as_tiles(data):
            return ReadOverlay(tiles.read(), False, False)
        if is_npy(data):
            axis = _band_axis(read_npy(data).shape, sides) or rules.band_axis
            rules = dataclasses.replace(rules, band_axis=axis)
            return ReadOverlay(decode_native(data, rules), False, False)
        is_tiff = data.startswith(TIFF_MAGIC)
        image = _plain_tiff(data) if is_tiff else open_image(data)
        if image and image.mode == "CMYK":
            values = decode_rgb(data)
        elif image and is_tiff:
            values = np.atleast_3d(np.asarray(image))
            values = values.astype(values.dtype.name, copy=False)  # in this machine's byte order
        else:
            values = decode_native(data, rules)
        has_alpha = values.shape[2] in (2, 4) and values.dtype.kind == "u"
        if has_alpha and (values[..., -1] == np.iinfo(values.dtype).max).all():
            values = values[..., :-1]
        lossy = bool(image and not is_lossless(image, data))
    return ReadOverlay(values, orientation_of(data, rules) != UPRIGHT, lossy)


def _band_axis(shape: tuple[int, ...], sides: tuple[int, int]) -> str | None:
    """The end that leaves a multiple of the image's `sides`. None if both do, or neither."""
    first, last = (
        sorted(rest) == [max(rest, default=0) // max(sides) * side for side in sorted(sides)]
        for rest in (shape[1:], shape[:-1])
    )
    return None if first == last else "first" if first else "last"


def _plain_tiff(data: bytes) -> Image.Image | None:
    """If Pillow reads it in full, as it does photos and depth maps, tifffile need not be there."""
    try:
        image = open_image(data)
    except (BadImage, SyntaxError):
        return None
    check_size(*image.size)
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
    is_plain = (image.mode, bits) in _PLAIN_TIFFS and not getattr(image, "is_animated", False)
    return image if is_plain else None


def as_tiles(data: bytes) -> Tiles | None:
    try:
        return Tiles(data) if is_tiled(data) else None
    except ValueError:  # another program's TIFF
        return None


def stored_form(name: str, data: bytes | memoryview, height: int, width: int) -> Paired:
    """Of a stored twin whose image has this size, without decoding. Raises ValueError."""
    if is_tiled(data):
        tiles = Tiles(data)
        (*size, channels), dtype = tiles.shape, tiles.dtype.name
    elif header := jpeg_header(data):
        size, channels, dtype = [header.height, header.width], header.components, "uint8"
    else:
        raise ValueError("it is neither a TIFF nor a JPEG")
    scale = size[0] // height
    if size != [scale * height, scale * width]:
        raise ValueError("its size is no multiple of its image's")
    return Paired(name, scale, channels, dtype)


def decode_twin(fields: Mapping[str, bytes], name: str) -> np.ndarray:
    """H,W,C, which may be read-only. Raises ValueError."""
    data = stored_twin(fields, name)
    with _named(name):
        return Tiles(data).read() if is_tiled(data) else _decode_jpeg(data)


def decode_part(
    form: Paired,
    data: bytes | memoryview,
    size: tuple[int, int],
    rows: range | None = None,
    columns: range | None = None,
) -> np.ndarray:
    """H,W,C: some or all of a twin whose image has this height and width. Raises ValueError."""
    with _named(form.name):
        if (found := stored_form(form.name, data, *size)) != form:
            raise ValueError(f"it has {found}, and not {form}")
        return (
            Tiles(data).read(rows, columns) if is_tiled(data) else _decode_jpeg(data, rows, columns)
        )


def _decode_jpeg(
    data: bytes | memoryview, rows: range | None = None, columns: range | None = None
) -> np.ndarray:
    if not (header := jpeg_header(data)):
        raise ValueError("it is neither a TIFF nor a JPEG")
    check_size(header.width, header.height)
    rows, columns = rows or range(header.height), columns or range(header.width)
    if native.kernel is None:
        pixels = decode_rgb(data)[rows.start : rows.stop, columns.start : columns.stop]
        return pixels[..., : header.components]
    x, y = ((each.start, len(each), len(each), 0, len(each)) for each in (columns, rows))
    output = Output.in_new_memory(plain_programs(make_views(1, x, y), "nearest"), Levels())
    task = np.zeros(1, TASK)
    task["size"] = task["image_size"] = len(data)
    task[["checksum", "codec"]] = native.crc32(data), Codec.JPEG.value
    task[["width", "height"]] = header.width, header.height
    queue = native.kernel.Queue()  # of its own, which decodes only that part, without the GIL
    job = queue.submit(np.frombuffer(data, np.uint8), task.tobytes(), (output.for_kernel(),))
    queue.work(False)
    if failure := job.failure():
        raise ValueError(failure[1])
    return output.pictures()[0][..., : header.components]


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, BadImage) as error:
        raise ValueError(f"its paired picture {name!r}: {error}") from None
