"""One source image to the image that is stored: the hot loop of a pack."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ImageFile

from shardkit.format.arrays import encode_array
from shardkit.format.png import PNG_START, bare_png, is_small
from shardkit.format.record import MAX_SIDE, Codec
from shardkit.format.shard import StoredImage
from shardkit.imaging import native, planes
from shardkit.imaging.augment.programs import plain_programs
from shardkit.imaging.bands import decode_native
from shardkit.imaging.convert import (
    LONGEST_SIDE,
    RESTART_MCUS,
    USUAL,
    BadImage,
    IrregularJpeg,
    PixelRules,
    check_size,
    decode_flawless,
    decode_reduced,
    encode,
    failures_as_bad_image,
    is_lossless,
    open_image,
    turbo_library,
)
from shardkit.imaging.geometry import make_views
from shardkit.imaging.headers import UPRIGHT, JpegHeader, jpeg_header, png_orientation
from shardkit.imaging.metadata import jpeg_preamble, without_metadata
from shardkit.imaging.resize import resize, resize_jpeg
from shardkit.packing.findings import NATIVE, REENCODED

EXTENSIONS = {"jpeg": "jpg", "png": "png", "webp": "webp"}
_CODECS = {"jpeg": Codec.JPEG, "png": Codec.PNG, "webp": Codec.OTHER}

# A scaled JPEG decode is a crude filter. With this much left to shrink, the real one hides it.
_SCALING_MARGIN = 2


def transcode(
    data: bytes,
    *,
    size: int,
    format: str,
    quality: int,
    interpolation: str,
    restart_mcus: int | None = RESTART_MCUS,
    rules: PixelRules = USUAL,
    spares_lossless: bool = False,
) -> StoredImage:
    """Bring the short side down to `size` (0 keeps it). Raises BadImage."""
    header, pixels, flaw = jpeg_header(data), None, ""
    keep = False
    if header and _is_plain(header):
        full = header.width, header.height
        check_size(*full)
        if format == "jpeg" and target_size(*full, size) == full:
            if rules.as_version_0_1:
                keep = header.baseline
            elif kept := keep_jpeg(data, restart_mcus):
                return kept
        scalable = size and min(full) >= 2 * _SCALING_MARGIN * size
        if not scalable and not keep:
            pixels = resize_jpeg(data, full, *target_size(*full, size), interpolation)
        if turbo_library() and not scalable and pixels is None:
            try:
                pixels = decode_flawless(data, grey=keep)
            except IrregularJpeg as complaint:
                # Pillow forgives what is harmless, and encoding anew spares the readers.
                keep, flaw = False, str(complaint)
    if pixels is None:
        with strict_and_quiet_pillow():
            pixels, full = decode_reduced(data, _SCALING_MARGIN * size, rules)
        if _ends_early(flaw, pixels):
            raise BadImage("the image is truncated")
    if keep:
        return StoredImage(data, "jpg", *full, Codec.JPEG)

    width, height = target_size(*full, size)
    if max(width, height) > LONGEST_SIDE[format]:
        limit = LONGEST_SIDE[format]
        raise BadImage(f"{width} x {height} pixels is too long: {format} holds {limit:,} a side")
    if pixels.shape[:2] != (height, width):
        pixels = resize(pixels, width, height, interpolation)
    faithful = False
    if format == "jpeg" and (width, height) == full and not rules.as_version_0_1:
        if faithful := data.startswith(b"\xff\xd8"):
            rules.note(REENCODED, "")
        elif faithful := spares_lossless and _is_lossless(data):
            # A PNG would have another member name, which other readers do not expect among JPEGs.
            rules.note("lossless", "")
            quality = 100
    if format == "png" and is_small(width, height) and not rules.as_version_0_1:
        encoded = bare_png(pixels)
    else:
        encoded = encode(pixels, format, quality, restart_mcus, faithful)
    return StoredImage(encoded, EXTENSIONS[format], width, height, _CODECS[format], full[::-1])


def keep_jpeg(data: bytes, restart_mcus: int | None) -> StoredImage | None:
    """An upright grey or colour JPEG's very pixels, less its metadata. Raises BadImage.

    The kernel makes it one scan with restart markers, so that readers can skip to a crop.
    """
    if not ((header := jpeg_header(data)) and _is_plain(header)):
        return None
    check_size(*(size := (header.width, header.height)))
    if native.kernel is None:
        return as_stored(without_metadata(data), "jpg")
    body = native.kernel.rewrite_jpeg(data, *size, restart_mcus or 0)
    return StoredImage(jpeg_preamble(data) + body, "jpg", *size, Codec.JPEG) if body else None


def keep_native(
    data: bytes, arranged: bool, size: int, interpolation: str, rules: PixelRules
) -> StoredImage:
    """With its own bands and type, and its short side down to `size`. Raises BadImage."""
    with strict_and_quiet_pillow():
        pixels = decode_native(data, rules, arranged)
    old_height, old_width, bands = pixels.shape
    width, height = target_size(old_width, old_height, size)
    if max(width, height) > MAX_SIDE:
        raise BadImage(f"{width} x {height} pixels is too long: the limit is {MAX_SIDE:,} a side")
    if (width, height) != (old_width, old_height):
        pixels = resize_native(pixels, width, height, interpolation)
    rules.note(f"{NATIVE} {pixels.dtype} {bands}", "")
    return StoredImage(
        encode_array(pixels), "npy", width, height, Codec.NPY, (old_height, old_width)
    )


def resize_native(pixels: np.ndarray, width: int, height: int, interpolation: str) -> np.ndarray:
    old_height, old_width, bands = pixels.shape
    view = make_views(1, (0, old_width, width, 0, width), (0, old_height, height, 0, height))
    out = np.empty((height, width, bands), pixels.dtype)
    planes.move(pixels, plain_programs(view, interpolation)[0], out)
    return out


def fit_to_store(data: bytes, rules: PixelRules) -> bytes:
    """A picture that is not encoded anew, or any other member, less what may be private."""
    return data if rules.as_version_0_1 else without_metadata(data)


def are_kept_by_png(images: Sequence[bytes], size: int) -> bool:
    """Whether JPEG would harm a lossless source: some of it, or a good part of any, fits `size`."""
    lossless = exact = 0
    for data in images:
        with contextlib.suppress(BadImage), strict_and_quiet_pillow(), failures_as_bad_image():
            if is_lossless(image := open_image(data), data):
                lossless += 1
                exact += target_size(*image.size, size) == image.size
    return exact > 0 and (lossless == len(images) or 4 * exact >= len(images))


def as_stored(data: bytes, extension: str, rules: PixelRules = USUAL) -> StoredImage:
    """An image that stays as it is, once it is seen to decode. Raises BadImage."""
    header, flaw = jpeg_header(data), ""
    plain = header is not None and _is_plain(header) and (header.baseline or _is_progressive(data))
    if header and plain and turbo_library():
        check_size(header.width, header.height)
        try:
            decode_flawless(data, grey=True)
            return StoredImage(data, extension, header.width, header.height, Codec.JPEG)
        except IrregularJpeg as complaint:
            flaw = str(complaint)
    with strict_and_quiet_pillow():
        pixels, (width, height) = decode_reduced(data, 1, rules)
    if _ends_early(flaw, pixels):
        raise BadImage("the image is truncated")
    if max(width, height) > MAX_SIDE:
        raise BadImage(f"{width} x {height} pixels is too long: the limit is {MAX_SIDE:,} a side")
    codec = Codec.JPEG if plain and not flaw else Codec.PNG if _is_plain_png(data) else Codec.OTHER
    return StoredImage(data, extension, width, height, codec)


def target_size(width: int, height: int, size: int) -> tuple[int, int]:
    """As torchvision's `Resize(size)`, but never larger."""
    if not 0 < size < min(width, height):
        return width, height
    if width <= height:
        return size, int(size * height / width)
    return int(size * width / height), size


def is_plain_jpeg(data: bytes) -> bool:
    return bool((header := jpeg_header(data)) and _is_plain(header))


def _is_plain(header: JpegHeader) -> bool:
    return header.precision == 8 and header.components in (1, 3) and header.orientation == UPRIGHT


def _is_lossless(data: bytes) -> bool:
    with strict_and_quiet_pillow(), failures_as_bad_image():
        return not data.startswith(b"\xff\xd8") and is_lossless(open_image(data), data)


def _is_progressive(data: bytes) -> bool:
    """Huffman-coded, in few enough scans for the kernel. A false no only costs speed."""
    return b"\xff\xc2" in data and b"\xff\xca" not in data and data.count(b"\xff\xda") <= 64


def _is_plain_png(data: bytes) -> bool:
    if data[:16] != PNG_START:
        return False
    depth, colour, _, _, interlaced = data[24:29]
    unusual = any(chunk in data for chunk in (b"tRNS", b"eXIf", b"Xtexif"))
    unusual |= png_orientation(data) != UPRIGHT
    return depth == 8 and colour in (0, 2) and not interlaced and not unusual


def _ends_early(flaw: str, pixels: np.ndarray) -> bool:
    """A cut file that was given an end marker: libjpeg only warns, and fills in grey."""
    return "premature end" in flaw.lower() and bool((pixels[-1] == 128).all())


@contextlib.contextmanager
def strict_and_quiet_pillow() -> Iterator[None]:
    """Training scripts often make Pillow accept cut files, and a pack may run inside one."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata that is not used
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient
