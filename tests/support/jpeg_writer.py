"""Baseline JPEGs of random coefficients, in samplings and codes that no encoder at hand writes."""

import struct

import numpy as np

_DC_SYMBOLS = list(range(12))
_AC_SYMBOLS = [0x01, 0x00, 0x02, 0x03, 0x11, 0x12, 0x13, 0x21, 0x22, 0x23, 0xF1, 0xF0]
# The long codes start with fewer ones than an encoder's do, so a decoder's lookup lacks them.
_LENGTHS = [2, 2, 3, 3, 4, 5, 6, 8, 11, 12, 14, 16]


def write_jpeg(width, height, sampling, seed=0, interval=0, fill=0):
    """`sampling` is each component's blocks across and down. They all have the same codes.

    There is a restart marker every `interval` MCUs, and `fill` bytes before each marker.
    """
    random = np.random.default_rng(seed)
    counts = bytes(_LENGTHS.count(length) for length in range(1, 17))
    frame = b"".join(bytes([i + 1, h << 4 | v, 0]) for i, (h, v) in enumerate(sampling))
    scan = b"".join(bytes([i + 1, 0]) for i in range(len(sampling)))
    file = b"\xff\xd8" + _segment(0xDB, bytes([0, *[6] * 64]))
    file += _segment(0xC0, struct.pack(">BHHB", 8, height, width, len(sampling)) + frame)
    file += _segment(0xC4, bytes([0, *counts, *_DC_SYMBOLS, 0x10, *counts, *_AC_SYMBOLS]))
    file += _segment(0xDD, struct.pack(">H", interval))
    file += _segment(0xDA, bytes([len(sampling), *scan, 0, 63, 0]))

    across, down = np.max(sampling, axis=0).tolist()
    mcus = -(-width // (8 * across)) * -(-height // (8 * down))
    starts = range(0, mcus, interval or mcus)
    for number, first in enumerate(starts):
        bits, last = "", [0] * len(sampling)
        for _ in range(min(starts.step, mcus - first)):
            for component, (h, v) in enumerate(sampling):
                for dc in random.integers(-90, 90, h * v).tolist():
                    bits += _block(dc - last[component], random)
                    last[component] = dc
        bits += "1" * (-len(bits) % 8)
        file += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0") + b"\xff" * fill
        file += bytes([0xFF, 0xD9 if first == starts[-1] else 0xD0 + number % 8])
    return file


def _segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def _code(number):
    before = sum(1 << (_LENGTHS[number] - length) for length in _LENGTHS[:number])
    return f"{before:0{_LENGTHS[number]}b}"


_CODES = [_code(number) for number in range(len(_LENGTHS))]


def _block(difference, random):
    size = abs(difference).bit_length()
    bits, place = _CODES[size] + _value((difference - (difference < 0)) % 4096, size), 1
    for number, value in random.integers(0, len(_AC_SYMBOLS), (63, 2)).tolist():
        run, size = divmod(_AC_SYMBOLS[number], 16)
        if not _AC_SYMBOLS[number] or place + run > 62:
            break
        bits, place = bits + _CODES[number] + _value(value, size), place + run + 1
    return bits + _CODES[_AC_SYMBOLS.index(0)]


def _value(bits, size):
    return f"{bits:012b}"[12 - size :]
