"""A picture's file without what may be private: places, names, remarks, thumbnails and trailers.

Only what decides how it looks is kept, so the pixels are the very same. Nothing is decoded.
"""

import itertools
import re
import struct
import zlib
from collections.abc import Iterator

from shardkit.format.png import PNG_START
from shardkit.imaging import blanking
from shardkit.imaging.headers import UPRIGHT, exif_orientation, png_chunks, png_orientation

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but for those that lie within a scan
_END, _START_OF_SCAN, _APP0, _APP1, _APP2, _APP14 = 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xEE
_PNG_KEPT = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"acTL", b"fcTL", b"fdAT"}
_PNG_KEPT |= {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT", b"bKGD", b"pHYs"}
_WEBP_KEPT = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP"}
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 8, 4
_GIF_KEPT = (b"NETSCAPE2.0", b"ANIMEXTS1.0", b"ICCRGBG1012")


def without_metadata(data: bytes) -> bytes:
    """Of a JPEG, PNG, WebP, GIF, TIFF, AVIF or HEIC. Any other bytes return as they are."""
    if data[:3] == b"\xff\xd8\xff":
        return b"".join(_jpeg(data))
    if data[:16] == PNG_START:
        return b"".join(_png(data))
    if data[:4] == b"RIFF" and data[8:15] == b"WEBPVP8" and len(data) > 20:
        return _webp(data)
    if data[:6] in (b"GIF87a", b"GIF89a") and len(data) > 13:
        return b"".join(_gif(data))
    if data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return blanking.tiff(data)
    if data[4:8] == b"ftyp":
        return blanking.heif(data)
    return data


def jpeg_preamble(data: bytes) -> bytes:
    """A JPEG's start, and the segments before its first scan that tell what its colours mean."""
    pieces = itertools.takewhile(lambda piece: piece[1] != _START_OF_SCAN, _jpeg(data))
    return data[:2] + b"".join(piece for piece in pieces if piece[1] >= _APP0)


def _jpeg(data: bytes) -> Iterator[bytes]:
    yield data[:2]
    position, in_scan, exif_counts = 2, False, True
    while found := _MARKER.search(data, position):
        start, marker = found.start(), found[0][1]
        if in_scan:
            yield data[position:start]
        if marker == _END:
            yield found[0]
            return
        position = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        body, in_scan = data[start + 4 : position], marker == _START_OF_SCAN
        if marker < _APP0 or (marker == _APP2 and body.startswith(b"ICC_PROFILE\0")):
            yield data[start:position]
        elif marker == _APP0 and body.startswith(b"JFIF\0") and len(body) >= 14:
            yield _segment(marker, body[:12] + b"\0\0")  # less its thumbnail
        elif marker == _APP14 and body.startswith(b"Adobe"):
            yield _segment(marker, body[:12])
        elif marker == _APP1 and exif_counts and body.startswith(b"Exif\0\0"):
            exif_counts = False
            if (orientation := exif_orientation(body)) != UPRIGHT:
                yield _segment(marker, body[:6] + _exif(orientation))
        exif_counts &= not in_scan
    if in_scan:
        yield data[position:]


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    for kind, start, end in png_chunks(data):
        if kind in _PNG_KEPT:
            yield data[start:end]
        if start == 8 and (orientation := png_orientation(data)) != UPRIGHT:
            chunk = b"eXIf" + _exif(orientation)
            yield (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


def _webp(data: bytes) -> bytes:
    kept, orientation = bytearray(), UPRIGHT
    position, end = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while position + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, position)
        start, position = position, position + 8 + size + size % 2
        if kind in _WEBP_KEPT:
            kept += data[start:position]
        elif kind == b"EXIF":
            orientation = exif_orientation(data[start + 8 : position])
    if kept[:4] == b"VP8X" and len(kept) > 8:
        kept[8] &= ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP)
        if orientation != UPRIGHT:
            kept[8] |= _WEBP_HAS_EXIF
            kept += b"EXIF" + len(exif := _exif(orientation)).to_bytes(4, "little") + exif
    return b"RIFF" + (4 + len(kept)).to_bytes(4, "little") + b"WEBP" + kept


def _gif(data: bytes) -> Iterator[bytes]:
    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    yield data[: (position := 13 + palette(data[10:11]))]
    while (kind := data[position : position + 2])[:1] in (b"!", b","):
        start = position
        position += 2 if kind[:1] == b"!" else 11 + palette(data[start + 9 : start + 10])
        while position < len(data) and data[position]:
            position += 1 + data[position]
        position += 1
        is_remark = kind in (b"!\xfe", b"!\xff")
        if not is_remark or data[start + 3 : start + 14] in _GIF_KEPT:
            yield data[start:position]
    yield kind[:1] if kind[:1] == b";" else data[position:]


def _exif(orientation: int) -> bytes:
    """A block with that one tag."""
    return b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, orientation, 0, 0)
