"""A twin's pixels: from a source's file, and as a dataset stores them."""

import contextlib
import io
from collections.abc import Iterator, Mapping

import numpy as np
from PIL import ExifTags

from shardkit.format.paired import Paired, stored_twin
from shardkit.format.tiles import MOST_BANDS, TYPES, Tiles, is_tiled
from shardkit.imaging import depth, planes
from shardkit.imaging.augment.programs import plain_programs
from shardkit.imaging.convert import (
    BadImage,
    PixelRules,
    check_size,
    failures_as_bad_image,
    is_lossless,
    open_image,
    orientation_in,
)
from shardkit.imaging.geometry import make_views
from shardkit.imaging.headers import UPRIGHT, jpeg_header
from shardkit.imaging.masks import ReadOverlay, turn
from shardkit.imaging.resize import crop_jpeg, resize

_USUAL_BANDS = (1, 3, 4)


def read_twin(data: bytes, rules: PixelRules) -> ReadOverlay:
    """Its values are H,W,C of one of `TYPES`, as the file has them. Raises BadImage."""
    orientation, lossy = UPRIGHT, False
    with failures_as_bad_image():
        if data.startswith(b"\x93NUMPY"):
            values = _channels_last(np.load(io.BytesIO(data), allow_pickle=False))
        elif tiles := _as_tiles(data):
            values = tiles.read()
        else:
            image = open_image(data)
            check_size(*image.size)
            orientation, lossy = orientation_in(image, data, rules), not is_lossless(image, data)
            tags = getattr(image, "tag_v2", {})
            if tags.get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands()):
                raise BadImage("it has a band that cannot be read: save it as an .npy")
            if depth.has_deep_colour(image, data):
                if (
                    image.mode != "RGB"
                    or image.format == "JPEG2000"
                    or depth.has_deep_planes(image)
                ):
                    raise BadImage("its deep channels cannot be read in full: save it as an .npy")
                values = depth.deep_colours(lambda: open_image(data))
            elif image.mode[0] in "IF":
                values = np.atleast_3d(np.asarray(image))
                if image.mode == "I" and tags.get(ExifTags.Base.BitsPerSample) != (32,):
                    values = values.astype(np.int16 if tags else np.uint16)  # Pillow widened them
            else:
                mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
                mode += "A" * image.has_transparency_data
                values = np.atleast_3d(np.asarray(image.convert(mode)))
                if image.has_transparency_data and (values[..., -1] == 255).all():
                    values = values[..., :-1]
            if image.format != "TIFF":  # which Pillow has turned already
                values = turn(values, orientation)
    return ReadOverlay(_storable(values, rules), orientation != UPRIGHT, lossy)


def _as_tiles(data: bytes) -> Tiles | None:
    try:
        return Tiles(data) if is_tiled(data) else None
    except ValueError:  # another program's TIFF
        return None


def _channels_last(values: np.ndarray) -> np.ndarray:
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise BadImage(f"it is {values.dtype} in the shape {values.shape}, and no picture")
    values = np.atleast_3d(values)
    if values.shape[2] not in _USUAL_BANDS and len(values) < min(values.shape[1:]):
        values = values.transpose(1, 2, 0) if len(values) <= MOST_BANDS else values
    if not 0 < values.shape[2] <= MOST_BANDS:
        raise BadImage(f"it has {values.shape[2]:,} channels, and the limit is {MOST_BANDS}")
    check_size(values.shape[1], len(values))
    return values


def _storable(values: np.ndarray, rules: PixelRules) -> np.ndarray:
    if values.dtype.name in TYPES:
        return values.astype(values.dtype.name, copy=False)  # in this machine's byte order
    if values.dtype == bool:
        return values * np.uint8(255)
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
    if not np.array_equal(floats, values, equal_nan=True):
        if values.dtype.kind != "f" or (np.isinf(floats) & np.isfinite(values)).any():
            raise BadImage(f"its {values.dtype} values are too large for float32")
        rules.note("rounded", "")
    return floats


def resize_any(values: np.ndarray, width: int, height: int, interpolation: str) -> np.ndarray:
    """A whole H,W,C picture. RGB is resized just as an image is."""
    (old_height, old_width, channels), dtype = values.shape, values.dtype
    if (channels, dtype) == (3, "uint8"):
        return resize(values, width, height, interpolation)
    views = make_views(1, (0, old_width, width, 0, width), (0, old_height, height, 0, height))
    out = np.empty((height, width, channels), dtype)
    planes.move(values, plain_programs(views, interpolation)[0], out)
    return out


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
    return crop_jpeg(data, (header.width, header.height), rows, columns)[..., : header.components]


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, BadImage) as error:
        raise ValueError(f"its paired picture {name!r}: {error}") from None
