"""A sample's sealed entries: its record in the index, and its original size in a file beside it."""

import enum
import hashlib
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

MAX_SIDE = 65_535
MAX_PIXELS = 2**28  # 16,384 squared; a phone's 200 megapixels fit
MAX_BANDS = 64
PIXEL_TYPES = ("uint8", "uint16", "int16", "float32")  # of native pixels and twins
NO_LABEL = -1

SIZES_NAME = "original-sizes.bin"
ENTRY_BYTES = 12  # in that file: height, width and seal

RECORD = np.dtype(
    [
        ("offset", "<u8"),  # of the sample's first tar header, in its shard
        ("label", "<i8"),
        ("name_offset", "<u8"),  # in the index's names
        ("size", "<u4"),  # of all the sample's members, with headers and padding
        ("checksum", "<u4"),  # CRC-32 of those bytes
        ("image_offset", "<u4"),  # from `offset`
        ("image_size", "<u4"),
        ("width", "<u2"),  # of the upright picture
        ("height", "<u2"),
        ("codec", "<u2"),
        ("name_size", "<u2"),
        ("name_checksum", "<u4"),
        ("seal", "<u4"),  # of everything above and the sample's number
    ]
)


class Codec(enum.IntEnum):
    """What a decoder may assume about a stored image."""

    OTHER = 0  # anything that Pillow reads; may need rotating or converting
    JPEG = 1  # upright, 8-bit, Huffman-coded; grey or three components
    PNG = 2  # upright, 8-bit RGB or grey; not interlaced, no transparency
    NPY = 4  # native pixels: H,W,C in C order, of the manifest's type and bands


def seals(records: np.ndarray, first: int | np.ndarray) -> np.ndarray:
    """The seal of each record, numbered from `first` or each by its own number. A damaged or
    displaced one will not match."""
    words = records.view("<u4").reshape(len(records), RECORD.itemsize // 4)[:, :-1]
    numbers = first if isinstance(first, np.ndarray) else np.arange(first, first + len(records))
    return words @ _WEIGHTS + (numbers + 1).astype(np.uint32)


# Odd weights are invertible modulo 2**32, so any change within one word changes the sum.
_WEIGHTS = np.array([pow(0x9E3779B1, power, 2**32) for power in range(1, 14)], np.uint32)


def write_sizes(file: BinaryIO, index_sha256: str, parts: Iterable[np.ndarray]) -> str:
    """`parts` are N,2 heights and widths, in sample order. Returns the file's SHA-256."""
    digest, first = hashlib.sha256(), 0
    for sizes in parts:
        entries = np.empty((len(sizes), 3), "<u4")
        entries[:, :2] = sizes
        entries[:, 2] = _size_seals(entries[:, :2], first, index_sha256)
        digest.update(entries.data)
        file.write(entries.tobytes())
        first += len(sizes)
    return digest.hexdigest()


def decode_sizes(data: bytearray, first: int, index_sha256: str) -> np.ndarray:
    """N,2 int64, from the entries of the samples from `first` on. Raises ValueError."""
    entries = np.frombuffer(data, "<u4").reshape(-1, 3)
    pixels = entries[:, :2].prod(axis=1, dtype=np.uint64)
    sealed = entries[:, 2] == _size_seals(entries[:, :2], first, index_sha256)
    sound = sealed & (pixels > 0) & (pixels <= MAX_PIXELS)
    if not sound.all():
        raise ValueError(f"the entry of sample {first + int(sound.argmin())} is wrong")
    return entries[:, :2].astype(np.int64)


def reseal_sizes(
    read: Callable[[int, int], bytearray], start: int, stop: int, theirs: str, ours: str
) -> bytes:
    """A range of the bytes that `read` gives for one index, as they are for another.

    `theirs` and `ours` are the indexes' SHA-256. A wrong seal stays wrong.
    """
    first, end = start - start % ENTRY_BYTES, stop + -stop % ENTRY_BYTES
    entries = np.frombuffer(read(first, end - first), "<u4").reshape(-1, 3)
    entries[:, 2] += np.uint32((_key(ours) - _key(theirs)) % 2**32)
    return entries.tobytes()[start - first : stop - first]


def _key(index_sha256: str) -> int:
    return int.from_bytes(hashlib.sha256(index_sha256.encode()).digest()[:4], "little")


def _size_seals(sizes: np.ndarray, first: int, index_sha256: str) -> np.ndarray:
    """A damaged or displaced entry will not match, nor will one of another dataset."""
    start = _key(index_sha256) + first
    numbers = np.arange(start, start + len(sizes), dtype=np.uint64).astype(np.uint32)
    seals: np.ndarray = sizes @ _WEIGHTS[:2] + numbers
    return seals
