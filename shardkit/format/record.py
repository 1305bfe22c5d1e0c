"""A sample's fixed-size entry in the index."""

import enum

import numpy as np

MAX_SIDE = 65_535
MAX_PIXELS = 2**28  # 16,384 squared; a phone's 200 megapixels fit
NO_LABEL = -1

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


def seals(records: np.ndarray, first: int) -> np.ndarray:
    """The seal of each record, numbered from `first`: a damaged or displaced one will not match."""
    words = records.view("<u4").reshape(len(records), RECORD.itemsize // 4)[:, :-1]
    numbers = np.arange(first + 1, first + 1 + len(records), dtype=np.uint64).astype(np.uint32)
    return words @ _WEIGHTS + numbers


# Odd weights are invertible modulo 2**32, so any change within one word changes the sum.
_WEIGHTS = np.array([pow(0x9E3779B1, power, 2**32) for power in range(1, 14)], np.uint32)
