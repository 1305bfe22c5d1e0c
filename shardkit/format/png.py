"""The PNGs that shardkit writes itself. No row is filtered, so they are quick to read.

A *bare* PNG is not compressed either: its RGB rows lie in one stored deflate block, where the
decoders read them in place (kernel/png.c).
"""

import struct
import zlib
from collections.abc import Callable

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_START = SIGNATURE + b"\0\0\0\rIHDR"  # all that comes before the header's fields
HEADER = struct.Struct(">IIBBBBB")  # width, height, bits, colour, compression, filter, interlace

# About what a photograph takes in a default pack, so a disk that keeps up with one keeps up with
# the other. That is 104 px square. Compression would save under a third, at many times the CPU.
_MOST_BARE_BYTES = 32 << 10
_GREY, _RGB = 0, 2


def is_small(width: int, height: int) -> bool:
    """Whether a picture is worth storing bare."""
    return height * (1 + 3 * width) <= _MOST_BARE_BYTES


def bare_png(pixels: np.ndarray) -> bytes:
    """Of H,W,3 uint8, whose rows take under 64 KiB."""
    return unfiltered_png(pixels, _stored_block)


def unfiltered_png(pixels: np.ndarray, deflate: Callable[[bytes], bytes]) -> bytes:
    """Of H,W or H,W,3, in uint8 or uint16. `deflate` makes a zlib stream."""
    (height, width), depth = pixels.shape[:2], pixels.itemsize
    rows = np.zeros((height, 1 + pixels[0].nbytes), np.uint8)
    rows[:, 1:] = pixels.astype(f">u{depth}", order="C").reshape(height, -1).view(np.uint8)
    header = HEADER.pack(width, height, 8 * depth, _RGB if pixels.ndim == 3 else _GREY, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + deflate(rows.tobytes()), b"IEND"
    return SIGNATURE + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def _stored_block(data: bytes) -> bytes:
    """Not by zlib's level 0, whose blocks end wherever its buffers do."""
    lengths = struct.pack("<HH", len(data), len(data) ^ 0xFFFF)
    return b"\x78\x01\x01" + lengths + data + zlib.adler32(data).to_bytes(4)
