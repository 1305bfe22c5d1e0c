"""What a JPEG's markers, a PNG's chunks and an EXIF block say, read without a decoder."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

UPRIGHT = 1
# What makes a picture of each EXIF orientation upright: swap the axes, then mirror x, mirror y.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}

_BASELINE, _START_OF_SCAN, _APP1 = 0xC0, 0xDA, 0xE1
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_ORIENTATION_TAG = 0x0112
_EXIF_PREFIX = b"Exif\0\0"
_PNG_TEXTS, _EXIF_AS_TEXT = (b"tEXt", b"zTXt", b"iTXt"), b"Raw profile type exif\0"
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


class JpegHeader(NamedTuple):
    width: int  # as stored, before any rotation
    height: int
    precision: int
    components: int
    baseline: bool
    orientation: int


def jpeg_header(data: bytes | memoryview) -> JpegHeader | None:
    """None for anything but a JPEG whose markers are in good order up to its first scan."""
    if data[:2] != b"\xff\xd8":
        return None
    position, frame, baseline, orientation = 2, None, False, None
    try:
        while data[position] == 0xFF:
            marker = data[position + 1]
            if marker == 0xFF:  # padding
                position += 1
                continue
            if marker == _START_OF_SCAN and frame:
                precision, height, width, components = frame
                turn = orientation or UPRIGHT
                return JpegHeader(width, height, precision, components, baseline, turn)
            start = position + 4
            position += 2 + (data[position + 2] << 8 | data[position + 3])
            if marker in _FRAMES:
                if frame:
                    return None
                frame, baseline = struct.unpack_from(">BHHB", data, start), marker == _BASELINE
            elif marker == _APP1 and not orientation and data[start : start + 6] == _EXIF_PREFIX:
                orientation = exif_orientation(data[start:position])
    except (IndexError, struct.error):
        pass
    return None


def png_chunks(data: bytes | memoryview) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and end of each. The last may be cut short."""
    position, kind = 8, b""
    while position + 8 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, position)
        yield kind, position, (position := position + 12 + size)


def without_png_metadata(data: bytes | memoryview) -> bytes | memoryview:
    """Less its colour profile, compressed text and any huge text. Other PNGs are not copied."""
    kept, first = [], 0
    for kind, start, end in png_chunks(data):
        unused = kind in (b"iCCP", b"zTXt", b"iTXt") or (kind == b"tEXt" and end - start > 1 << 20)
        if unused and end <= len(data):
            kept.append(data[first:start])
            first = end
    return b"".join([*kept, data[first:]]) if kept else data


def png_orientation(data: bytes | memoryview) -> int:
    """By its EXIF chunk, or else by the text in which ImageMagick keeps that block."""
    view, text = memoryview(data), None
    for kind, start, end in png_chunks(data):
        body = view[start + 8 : end - 4]
        if kind == b"eXIf" or (kind == b"tEXt" and body[:5] == b"exif\0"):
            return exif_orientation(body if kind == b"eXIf" else body[5:])
        if kind in _PNG_TEXTS and body[: len(_EXIF_AS_TEXT)] == _EXIF_AS_TEXT:
            text = kind, bytes(body[len(_EXIF_AS_TEXT) :])
    with contextlib.suppress(zlib.error, ValueError):
        return exif_orientation(_from_text(*text)) if text else UPRIGHT
    return UPRIGHT


def _from_text(kind: bytes, text: bytes) -> bytes:
    """After a blank line, a name and a length comes the block in hexadecimal."""
    deflated = kind == b"zTXt" or (kind == b"iTXt" and text[:1] == b"\1")
    text = text[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else text[deflated:]
    text = zlib.decompressobj().decompress(text, 1 << 20) if deflated else text
    digits = b"".join(text.split()[2:])
    return bytes.fromhex(digits[: len(digits) // 2 * 2].decode())


def exif_orientation(exif: bytes | memoryview) -> int:
    """From 1 to 8. A damaged block counts as upright, as it does in a browser."""
    while exif[:6] == _EXIF_PREFIX:
        exif = memoryview(exif)[6:]
    order = "<" if exif[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + _INTEGER_TYPES[kind], exif, entry + 8)
                return value if 1 <= value <= 8 else UPRIGHT
    except (KeyError, struct.error):
        pass
    return UPRIGHT
