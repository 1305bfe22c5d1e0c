"""Metadata of files whose parts point at each other, overwritten where it lies so that none moves.

A damaged file is cleaned as far as it can be followed.
"""

import contextlib
import io
import struct
from collections.abc import Iterator

from PIL.ExifTags import IFD, Base

# Not the description or GeoTIFF's tags: they tell what a scientific picture's numbers mean.
_PRIVATE_TAGS = {IFD.GPSInfo, Base.XMLPacket, Base.IPTCNAA, Base.ImageResources, Base.Artist}
_PRIVATE_TAGS |= {Base.Copyright, Base.HostComputer, Base.UserComment, Base.CameraOwnerName}
_PRIVATE_TAGS |= {Base.BodySerialNumber, Base.LensSerialNumber, *range(Base.XPTitle, 0x9CA0)}
_TYPE_BYTES = {3: 2, 8: 2, 4: 4, 9: 4, 11: 4, 13: 4} | dict.fromkeys((5, 10, 12, 16, 17, 18), 8)
_EMPTY_EXIF = bytes(4) + b"MM\0*\0\0\0\x08" + bytes(6)
_EMPTY_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"/>'


def tiff(data: bytes) -> bytes:
    """Without the private tags of any page."""
    order, is_big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    count, pointer = (struct.Struct(order + code) for code in ("QQ" if is_big else "HI"))
    entry = struct.Struct(order + ("HHQQ" if is_big else "HHII"))
    out, budget = bytearray(data), 2 * len(data)  # damaged tables may overlap, or form a loop
    with contextlib.suppress(struct.error, OverflowError):
        left = [(pointer.unpack_from(data, pointer.size)[0], False)]
        while left and budget > 0:
            table, is_gps = left.pop()
            if not table:
                continue
            first = table + count.size
            end = first + entry.size * count.unpack_from(data, table)[0]
            (following,), kept = pointer.unpack_from(data, end), []
            rows = {at: entry.unpack_from(data, at) for at in range(first, end, entry.size)}
            budget -= end - table
            # Some writers leave pointers stale, and then pixels may lie here.
            tags = range(32 if is_gps else 1 << 16)
            if not rows or any(row[0] not in tags or not 0 < row[1] < 19 for row in rows.values()):
                continue
            for at, (tag, kind, values, place) in rows.items():
                if tag in (IFD.Exif, IFD.GPSInfo):
                    left.append((place, tag == IFD.GPSInfo))
                if not (is_gps or tag in _PRIVATE_TAGS):
                    kept.append(data[at : at + entry.size])
                elif pointer.size < (size := values * _TYPE_BYTES.get(kind, 1)) <= budget:
                    budget -= _overwrite(out, place, size, b"")
            left.insert(0, (0 if is_gps else following, False))
            rest = b"".join([count.pack(len(kept)), *kept, pointer.pack(following)])
            _overwrite(out, table, end + pointer.size - table, rest)
    return bytes(out)


def heif(data: bytes) -> bytes:
    """An AVIF or a HEIC with empty EXIF and XMP. Its orientation is in neither."""
    meta = next((inside for kind, inside in _boxes(data, range(len(data))) if kind == b"meta"), ())
    boxes = dict(_boxes(data, meta[4:])) if meta else {}
    if not (boxes.get(b"iinf") and b"iloc" in boxes):
        return data
    out, empty, budget = bytearray(data), {}, len(data)
    for _, inside in _boxes(data, boxes[b"iinf"][8 if data[boxes[b"iinf"].start] else 6 :]):
        about = data[inside.start : inside.stop]
        width = 4 if about[:1] == b"\3" else 2
        item, kind = int.from_bytes(about[4 : 4 + width]), about[6 + width : 10 + width]
        if kind == b"Exif":
            empty[item] = _EMPTY_EXIF, b"\0"
        elif kind == b"mime" and b"application/rdf+xml" in about:
            empty[item] = _EMPTY_XMP, b" "
    origins = {0: 0, 1: boxes.get(b"idat", range(len(data), 0)).start}  # by construction method
    with contextlib.suppress(EOFError):
        for item, method, offset, size in _extents(
            data[boxes[b"iloc"].start : boxes[b"iloc"].stop]
        ):
            if item in empty and method in origins and size <= budget:
                head, padding = empty[item]
                budget -= _overwrite(out, origins[method] + offset, size, head, padding)
                empty[item] = head[size:], padding
    return bytes(out)


def _boxes(data: bytes, within: range) -> Iterator[tuple[bytes, range]]:
    """Each one's type, and where its contents lie."""
    at = within.start
    while at + 8 <= within.stop:
        (size, kind), head = struct.unpack_from(">I4s", data, at), 8
        if size == 1:
            size, head = int.from_bytes(data[at + 8 : at + 16]), 16
        stop = min(at + max(size, head), within.stop) if size else within.stop
        yield kind, range(at + head, stop)
        at = stop


def _extents(iloc: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Of all items: the item, the construction method, an offset and a size. Raises EOFError."""
    file = io.BytesIO(iloc)

    def number(size: int) -> int:
        if len(read := file.read(size)) < size:
            raise EOFError
        return int.from_bytes(read)

    version = number(4) >> 24
    offset_bytes, size_bytes = divmod(number(1), 16)
    base_bytes, index_bytes = divmod(number(1), 16)
    for _ in range(number(width := 4 if version == 2 else 2) if size_bytes else 0):
        item, method = number(width), number(2) & 15 if version else 0
        number(2)  # the data reference
        base = number(base_bytes)
        for _ in range(number(2)):
            number(index_bytes if version else 0)
            yield item, method, base + number(offset_bytes), number(size_bytes)


def _overwrite(out: bytearray, start: int, size: int, head: bytes, padding: bytes = b"\0") -> int:
    """As much of it as lies within the file. Returns how much that is."""
    size = max(0, min(size, len(out) - start))
    out[start : start + size] = head[:size].ljust(size, padding)
    return size
