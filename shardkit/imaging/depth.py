"""Deep pixels to 8 bits, and what that or laying a fourth band on white would ruin.

One picture seldom tells, as a dark photo looks like 12 bits in 16. So each only notes what it is
like, and `packing/findings.py` judges them together.
"""

import re
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

Range = tuple[float, float]  # the values that become 0 and 255
Note = Callable[[str, str], object]  # is told a kind of finding, and details for the user
Findings = list[tuple[str, str]]  # what a Note was told

_FEW_LEVELS = 65  # those of 14 bits in 16, and one for "no data"
_SIXTEEN_BITS = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_JPEG2000_SIZE = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # ends in the bits, less 1


def unheard(kind: str, details: str) -> None:
    """A `Note` for pictures that are not judged."""


def scaled(values: np.ndarray, range: Range) -> np.ndarray:
    """As uint8. What lies outside the range is clipped, and NaN becomes 0."""
    low, high = range
    with np.errstate(all="ignore"):
        levels = np.rint((values.astype(np.float64) - low) * (255 / ((high - low) or 1)))
    return np.nan_to_num(levels, copy=False).clip(0, 255).astype(np.uint8)


def array_to_eight_bits(
    values: np.ndarray, top: float, range: Range | None
) -> tuple[np.ndarray, Findings]:
    """Raw pixels, which run from 0 to `top` unless there is a `range`."""
    findings: Findings = []
    if values.dtype == np.uint8:
        return values, findings
    if range and values.dtype != bool:
        return scaled(values, range), findings
    levels = np.rint(values * (255 / top)).clip(0, 255).astype(np.uint8)
    note_levels(levels, lambda: values, lambda *finding: findings.append(finding))
    return levels, findings


def note_levels(levels: np.ndarray, values: Callable[[], np.ndarray], note: Note) -> None:
    """Whether the 8-bit `levels` do justice to the deep `values` that they were made of."""
    kept = _count_levels(levels)
    if kept <= _FEW_LEVELS and len(distinct := np.unique(values())) >= 2 * kept:
        note("narrow", _span(distinct))
    elif kept > 1:  # a blank picture tells nothing
        note("deep", "")


def _count_levels(levels: np.ndarray) -> int:
    return 256 - Image.fromarray(levels.reshape(len(levels), -1)).histogram().count(0)


def note_opacity(alpha: Image.Image, is_declared: bool, note: Note) -> None:
    """Whether a last band is opacity. In a TIFF or an array it is as often infrared or depth."""
    counts = alpha.histogram()
    clear, opaque, pixels = counts[0], counts[255], alpha.width * alpha.height
    if is_declared:
        if not (clear or opaque or pixels in counts):
            note("veiled", "")
    elif clear == pixels or 2 * (clear + opaque) < pixels:
        note("band", "")


def grey_to_eight_bits(
    image: Image.Image, data: bytes | memoryview, range: Range | None, note: Note
) -> Image.Image:
    """Deep grey, which Pillow's own conversion would clip to white."""
    top, bits = unscaled_top(image), jpeg2000_bits(image, data)
    values = np.asarray(image)
    if range:  # which is of the file's own values, and Pillow stretches some to 16 bits
        stretch = 65_535 / top if top else 2 ** (16 - bits) if bits else 1
        grey = scaled(values, (range[0] * stretch, range[1] * stretch))
    elif values.dtype.kind != "f" and values.min() >= 0 and values.max() < 2**16:
        twelve = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,)
        grey = (values >> (4 if twelve else 8)).astype(np.uint8)
        note_levels(grey, lambda: values, note)
    else:
        grey = _without_a_range(values, note)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _without_a_range(values: np.ndarray, note: Note) -> np.ndarray:
    """Floats run from 0 to 1. No new dataset takes others, but stored ones have them stretched."""
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(values.astype(np.float64), copy=False, posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1:
        note_levels(grey := scaled(values, (0, 1)), lambda: values, note)
        return grey
    note("unscaled", _span(values))
    return scaled(values, (0, 255) if low >= 0 and high <= 255 else (low, high))


def has_deep_colour(image: Image.Image, data: bytes | memoryview) -> bool:
    """Whether Pillow is about to keep only the high byte of each value of the file `data`."""
    if image.format == "PPM":
        return image.mode == "RGB" and unscaled_top(image) == 65_535
    is_deep = _has_deep_planes(image) or jpeg2000_bits(image, data) > 8
    return is_deep or bool(_SIXTEEN_BITS.fullmatch(_raw_mode(image)))


def jpeg2000_bits(image: Image.Image, data: bytes | memoryview) -> int:
    size = _JPEG2000_SIZE.search(data) if image.format == "JPEG2000" else None
    return (size[1][0] & 0x7F) + 1 if size else 0


def _has_deep_planes(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    deep = tags.get(ExifTags.Base.BitsPerSample, (1,))[0] > 8
    return deep and tags.get(ExifTags.Base.PlanarConfiguration) == 2


def colour_to_eight_bits(
    image: Image.Image, reopen: Callable[[], ImageFile], range: Range | None, note: Note
) -> Image.Image:
    """`image` has deep colour. Its opacity stays as it is."""
    is_misread = _raw_mode(image) == "R"  # uncompressed planes, whose bytes Pillow takes for values
    pixels = np.array(image)
    colours = pixels[..., :3]
    if image.format == "JPEG2000" or _has_deep_planes(image):
        if range or is_misread or 1 < _count_levels(colours) <= _FEW_LEVELS:
            note("unreadable", "")
    elif range:
        colours[...] = scaled(_deep_colours(reopen), range)
        return Image.fromarray(pixels)
    else:
        note_levels(colours, lambda: _deep_colours(reopen), note)
    return image


def _deep_colours(reopen: Callable[[], ImageFile]) -> np.ndarray:
    values = deep_bands(reopen)
    return values[..., [0, 0, 0]] if values.shape[2] == 2 else values[..., :3]


def deep_bands(reopen: Callable[[], ImageFile]) -> np.ndarray:
    """H,W,C uint16. Pillow gives the other byte of each value if told the other byte order."""

    def decoded(order: str) -> np.ndarray:
        image = reopen()
        if image.format == "PPM":
            image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
        bands, _, own = _raw_mode(image).partition(";16")
        swapped = (order == "low") != (own == "B")
        mode = "RGBA" if bands == "LA" else f"{bands};16{'B' if swapped else 'L'}"
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
            for tile in image.tile
        ]
        pixels = np.asarray(image)
        return pixels[..., int(order == "low") :: 2] if bands == "LA" else pixels

    return decoded("high").astype(np.uint16) << 8 | decoded("low")


def unscaled_top(image: Image.Image) -> int:
    """The highest value of a file whose range Pillow is about to stretch, or else 0."""
    arguments = image.tile[0].args if isinstance(image, ImageFile) and image.tile else None
    if image.format == "PPM" and isinstance(arguments, tuple) and image.mode in ("L", "I", "RGB"):
        return int(arguments[-1]) if len(arguments) == 2 else 0
    return {"L;2": 3, "L;4": 15}.get(_raw_mode(image)[:3], 0)


def _raw_mode(image: Image.Image) -> str:
    arguments = image.tile[0].args if isinstance(image, ImageFile) and image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _span(values: np.ndarray) -> str:
    return f"values from {np.nanmin(values):g} to {np.nanmax(values):g}"
