"""One source image to the image that is stored: the hot loop of a pack."""

import contextlib
import dataclasses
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
    header, pixels = jpeg_header(data), None
    keep = is_flawed = False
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
            except IrregularJpeg:
                # Pillow forgives what is harmless, and encoding anew spares the readers.
                keep, is_flawed = False, True
    if pixels is None:
        pixels, full = _decode_whole(data, _SCALING_MARGIN * size, rules, is_flawed)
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
        # A PNG would have another member name, which other readers do not expect among JPEGs.
        if spared := spares_lossless and _is_lossless(data):
            quality = 100
        if faithful := spared or data.startswith(b"\xff\xd8"):
            rules.note(REENCODED, "")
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
    header, is_flawed = jpeg_header(data), False
    plain = header is not None and _is_plain(header) and (header.baseline or _is_progressive(data))
    if header and plain and turbo_library():
        check_size(header.width, header.height)
        try:
            decode_flawless(data, grey=True)
            return StoredImage(data, extension, header.width, header.height, Codec.JPEG)
        except IrregularJpeg:
            is_flawed = True
    _, (width, height) = _decode_whole(data, 1, rules, is_flawed)
    if max(width, height) > MAX_SIDE:
        raise BadImage(f"{width} x {height} pixels is too long: the limit is {MAX_SIDE:,} a side")
    plain = plain and not is_flawed
    codec = Codec.JPEG if plain else Codec.PNG if _is_plain_png(data) else Codec.OTHER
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


def _decode_whole(
    data: bytes, least_side: int, rules: PixelRules, is_flawed: bool
) -> tuple[np.ndarray, tuple[int, int]]:
    """As `decode_reduced`, but it refuses a JPEG that was cut and then given an end marker.

    libjpeg fills the rest of such a file with grey. Its pixels change with any bytes that are put
    before the marker, and those of a whole file do not.
    """
    with strict_and_quiet_pillow():
        pixels, size = decode_reduced(data, least_side, rules)
        if not (header := jpeg_header(data)):
            return pixels, size
        if rules.as_version_0_1:
            may_be_cut = is_flawed and (pixels[-1] == 128).all()
        else:
            corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]  # EXIF may have turned the end to any
            may_be_cut = header.components == 4 or (corners == 128).all(1).any()
        if may_be_cut:
            scans, marker, trailer = data.rpartition(b"\xff\xd9")
            longer = scans + b"\x55" * 256 + marker + trailer
            quiet = dataclasses.replace(rules, note=USUAL.note)
            if marker and not np.array_equal(pixels, decode_reduced(longer, least_side, quiet)[0]):
                raise BadImage("the image is truncated")
    return pixels, size


@contextlib.contextmanager
def strict_and_quiet_pillow() -> Iterator[None]:
    """Training scripts often make Pillow accept cut files, and a pack may run inside one."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata that is not used
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient
