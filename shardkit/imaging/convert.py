"""Image files to upright 8-bit RGB and back, through Pillow and `turbojpeg`.

It is thread-safe, and changes no Pillow setting.
"""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, features

from shardkit.errors import ShardkitError
from shardkit.format.record import MAX_PIXELS, MAX_SIDE
from shardkit.imaging import depth
from shardkit.imaging.headers import (
    UPRIGHT,
    exif_orientation,
    jpeg_header,
    png_orientation,
    without_png_metadata,
)

LONGEST_SIDE = {"jpeg": 65_500, "png": 65_535, "webp": 16_383}

# MCUs between restart markers. Decoders skip to a crop by them, and a GPU has a thread for each.
# With more, a GPU must search the detailed parts for places to start; fewer cost bytes.
RESTART_MCUS = 3
# With full chroma, photographs then change by 6 levels or less, at a PSNR of about 50 dB.
FAITHFUL_QUALITY = 99

# Pillow's other plug-ins read things that are not photographs, and some run programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "QOI")
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Within MAX_PIXELS, a longer picture is still over MAX_SIDE when it is one pixel thin.
_LONGEST_SOURCE_SIDE = math.isqrt(MAX_PIXELS * (MAX_SIDE + 1))


class BadImage(Exception):
    """The bytes are not a whole picture. The text is the reason."""


class IrregularJpeg(Exception):
    """libjpeg-turbo refused the file or warned about it. The text is its first complaint."""


@dataclass(frozen=True)
class PixelRules:
    """How a source's picture becomes pixels."""

    range: depth.Range | None = None  # of deep pixels, if not their type's
    note: depth.Note = depth.unheard
    # To make again what version 0.1 stored, which kept metadata and JPEG masks' ringing,
    # compressed small PNGs, and did not heed EXIF in a PNG's text.
    as_version_0_1: bool = False
    band_axis: str | None = None  # "first" or "last", for an array whose shape allows both


USUAL = PixelRules()


def decode_rgb(data: bytes | memoryview) -> np.ndarray:
    """The first frame, upright and laid on white: H,W,3 uint8. The array may be read-only."""
    return decode_reduced(data, 0)[0]


def decode_reduced(
    data: bytes | memoryview, side: int, rules: PixelRules = USUAL
) -> tuple[np.ndarray, tuple[int, int]]:
    """Like `decode_rgb`, with the full upright width and height.

    Unless `side` is 0, a JPEG is decoded at 1/2, 1/4 or 1/8 scale if no side falls below it.
    """
    with failures_as_bad_image():
        file = open_image(data)
        check_size(*file.size)
        size = file.size
        if side and file.format in ("JPEG", "MPO"):
            file.draft(None, (side, side))
        image = _to_rgb(file, data, rules)
        if file.format == "TIFF":  # Pillow has turned it already
            return np.asarray(image), image.size
        orientation = orientation_in(file, data, rules)
        if orientation != UPRIGHT:
            image = image.transpose(_TRANSPOSITIONS[orientation])
        return np.asarray(image), (size[::-1] if orientation >= 5 else size)


def orientation_in(image: Image.Image, data: bytes | memoryview, rules: PixelRules) -> int:
    """The EXIF orientation of the file `data`, which is open as `image`."""
    if image.format == "TIFF":
        found = image.getexif().get(ExifTags.Base.Orientation)
        return found if found in _TRANSPOSITIONS else UPRIGHT
    if image.format == "PNG":
        if not rules.as_version_0_1:
            return png_orientation(data)
        image.load()  # it may follow the pixels
    return exif_orientation(image.info.get("exif") or b"")


def is_lossless(image: Image.Image, data: bytes) -> bool:
    """Whether the file `data`, which is open as `image`, has the pixels that it was given."""
    if image.format == "WEBP":
        return b"VP8L" in data and b"VP8 " not in data
    lossy = image.format in ("JPEG", "MPO", "AVIF", "JPEG2000")
    return not lossy and "jpeg" not in str(image.info.get("compression"))


@functools.cache
def turbo_library() -> Any:
    """The `turbojpeg` package, or None. It holds the GIL, so only packing uses it."""
    try:
        import turbojpeg
    except (ImportError, OSError):
        return None
    # PyTurboJPEG has the same import name and another interface.
    return turbojpeg if hasattr(turbojpeg, "decompress_header") else None


def decode_flawless(data: bytes, *, grey: bool = False) -> np.ndarray:
    """A flawless JPEG's pixels. `grey` reads every byte too, and skips the colour work."""
    turbojpeg = turbo_library()
    layout = turbojpeg.PF.GRAY if grey else turbojpeg.PF.RGB
    try:
        return np.asarray(turbojpeg.decompress(data, layout, raise_on_warnings=True))
    except (RuntimeError, ValueError) as error:
        raise IrregularJpeg(str(error)) from None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"{width} x {height} pixels is over the limit of {MAX_PIXELS:,}")
    if max(width, height) > _LONGEST_SOURCE_SIDE:
        raise BadImage(f"{width} x {height} pixels is too long to store at any size")
    if width <= 0 or height <= 0:
        raise BadImage("the image has no pixels")


def open_image(data: bytes | memoryview) -> ImageFile.ImageFile:
    """`Image.open`, less its pixel limit, which is lower than ours and a global setting."""
    prefix = bytes(data[:16])
    if not prefix:
        raise BadImage("the file is empty")
    for register_plugins in (Image.preinit, Image.init):
        register_plugins()
        for name in _FORMATS:
            factory, accepts = Image.OPEN.get(name, (None, None))
            if factory and accepts and accepts(prefix) is True:
                if name == "JPEG" and (header := jpeg_header(data)) and header.precision != 8:
                    raise BadImage(f"{header.precision}-bit JPEG is not supported")
                if name == "PNG":  # Pillow refuses large metadata, which is never used
                    data = without_png_metadata(data)
                try:
                    return factory(io.BytesIO(data), "")
                except SyntaxError:
                    if name == "TIFF":
                        _refuse_tiff_pixels(data)
                    raise
    raise BadImage(_what_else(prefix))


def _refuse_tiff_pixels(data: bytes | memoryview) -> None:
    """Pillow takes a TIFF for damaged if it has no mode for its bands and their type."""
    file = io.BytesIO(data)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if data[2] == 43 else 8))
    file.seek(tags.next)
    tags.load(file)
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    bits = tags.get(ExifTags.Base.BitsPerSample, (1,))[0]
    kind = {1: "uint", 2: "int", 3: "float"}.get(tags.get(ExifTags.Base.SampleFormat, (1,))[0])
    if bands > 1 or bits > 8:
        raise BadImage(
            f"a {bands}-band TIFF of {kind or 'complex'}{bits} is not supported: "
            "save it as RGB of 8 or 16 bits, or as one band of up to 32. --pixels native reads it"
        )


def _what_else(prefix: bytes) -> str:
    if prefix[4:8] == b"ftyp":
        return "a HEIC image or a video, or AVIF that this Pillow cannot read"
    if prefix[8:12] == b"WEBP":
        return "WebP that this Pillow cannot read: it may have been built without libwebp"
    if prefix.startswith(b"\x93NUMPY"):
        return "a NumPy array, which --pixels native reads"
    if prefix.startswith(b"version https://"):
        return "a Git LFS pointer, not the image: run `git lfs pull`"
    if prefix.lstrip().startswith(b"<"):
        return "not an image: it looks like HTML or XML"
    return "not an image in a supported format"


@contextlib.contextmanager
def failures_as_bad_image() -> Iterator[None]:
    try:
        yield
    except (BadImage, ShardkitError):
        raise
    except MemoryError:  # it says nothing about the file, so the file must not be dropped
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(f"too many pixels: {error}") from error
    except Exception as error:  # Pillow's plug-ins raise all kinds on damaged input
        if "truncated" in str(error).lower():
            raise BadImage("the image is truncated") from error
        raise BadImage(f"the image is damaged: {error or type(error).__name__}") from error


def _to_rgb(image: Image.Image, data: bytes | memoryview, rules: PixelRules) -> Image.Image:
    """`image` is the file `data`, and is not loaded yet."""
    note, is_tiff = rules.note, image.format == "TIFF"
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands()):
        note("band", "")
    if image.mode[0] in "IF":
        image = depth.grey_to_eight_bits(image, data, rules.range, note)
    elif depth.has_deep_colour(image, data):
        image = depth.colour_to_eight_bits(image, lambda: open_image(data), rules.range, note)
    image.load()
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        depth.note_opacity(layer.getchannel("A"), not is_tiff, note)
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def encode(
    pixels: np.ndarray, format: str, quality: int, restart_mcus: int | None, faithful: bool = False
) -> bytes:
    """`pixels` is H,W,3 uint8, and `format` a key of `LONGEST_SIDE`.

    A JPEG has a restart marker every `restart_mcus` MCUs, or with None, after each row of them.
    A `faithful` one shows no loss, whatever the `quality`.
    """
    if format == "jpeg":
        quality = max(quality, FAITHFUL_QUALITY) if faithful else quality
        across = -(-pixels.shape[1] // (8 if faithful else 16))
        return _encode_jpeg(pixels, quality, restart_mcus or across, full_chroma=faithful)
    if format == "webp":
        if not features.check("webp"):
            raise ShardkitError(
                "This Pillow was built without WebP. Build it with libwebp, or use --format jpeg."
            )
        return _save(pixels, "WEBP", quality=quality)
    return _save(pixels, "PNG")


def _encode_jpeg(pixels: np.ndarray, quality: int, restart_mcus: int, full_chroma: bool) -> bytes:
    """Baseline, 4:2:0 or 4:4:4, standard Huffman tables. Both encoders give the same bytes."""
    if turbojpeg := turbo_library():
        return turbojpeg.compress(
            np.ascontiguousarray(pixels),
            quality,
            turbojpeg.SAMP.Y444 if full_chroma else turbojpeg.SAMP.Y420,
            restartblocks=restart_mcus,
            pixelformat=turbojpeg.PF.RGB,
        )
    sampling = "4:4:4" if full_chroma else "4:2:0"
    return _save(
        pixels, "JPEG", quality=quality, subsampling=sampling, restart_marker_blocks=restart_mcus
    )


def _save(pixels: np.ndarray, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()
