"""Masks and boxes as a shard holds them: in the pixels of the stored image."""

import io
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import PngImagePlugin

from shardkit.format.png import HEADER, PNG_START, unfiltered_png
from shardkit.format.record import MAX_PIXELS

MASK = "mask.png"
BOXES = "boxes.json"

_DECIMALS = 3  # of a pixel


def encode_mask(mask: np.ndarray, level: int = 6) -> bytes:
    """H,W uint8 or uint16 as a grey PNG. No row is filtered, so decoding is one inflate."""
    return unfiltered_png(mask, lambda rows: zlib.compress(rows, level))


def mask_shape(data: bytes | memoryview) -> tuple[int, int]:
    """Height and width, without decoding. Raises ValueError for all but a plain grey PNG."""
    if not len(data):
        raise ValueError("it has no mask")
    if data[:16] != PNG_START or len(data) < 33:
        raise ValueError("its mask is not a PNG")
    width, height, bits, *others = HEADER.unpack_from(data, 16)
    if bits not in (8, 16) or any(others):
        raise ValueError("its mask is not a plain grey PNG of 8 or 16 bits")
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"its mask has an impossible size, {width} x {height}")
    return height, width


def decode_mask(data: bytes | memoryview, shape: tuple[int, int] | None = None) -> np.ndarray:
    """H,W uint8 or uint16, which may be read-only. `shape` is its image's. Raises ValueError."""
    (height, width), depth = mask_shape(data), data[24] // 8
    if shape not in (None, (height, width)):
        raise ValueError(
            f"its mask has the shape {height, width} and its image {shape}. Pack it again, so "
            "that both are resized"
        )
    stride, packed, at = 1 + width * depth, [], 8
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        packed += [data[at + 8 : at + 8 + size]] * (kind == b"IDAT")
        at += 12 + size
    try:
        inflater = zlib.decompressobj()
        plain = inflater.decompress(b"".join(packed), height * stride + 1)
        if len(plain) != height * stride or not inflater.eof:
            raise ValueError("its mask is cut short or too long")
        rows = np.frombuffer(plain, np.uint8).reshape(height, stride)
        if rows[:, 0].any():  # another program's, with filters
            return np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(data)), f"u{depth}")
    except (zlib.error, OSError, SyntaxError, struct.error) as error:
        raise ValueError(f"its mask is damaged: {error}") from None
    return rows[:, 1:].view(f">u{depth}").astype(f"u{depth}", copy=False)


def encode_boxes(boxes: np.ndarray, labels: Sequence[int | str]) -> bytes:
    """`boxes` is K,4: x1, y1, x2, y2. Labels may be names only until the shards are written."""
    corners = np.round(np.asarray(boxes, np.float64), _DECIMALS) + 0.0  # no -0.0
    return _json({"boxes": corners.tolist(), "labels": list(labels)})


def number_box_labels(data: bytes, numbers: Mapping[str, int]) -> bytes:
    found = json.loads(data)
    return _json(found | {"labels": [numbers.get(each, each) for each in found["labels"]]})


def decode_boxes(data: bytes | memoryview) -> tuple[np.ndarray, np.ndarray]:
    """K,4 float32 as x1, y1, x2, y2, and K int64 labels. Raises ValueError."""
    if not len(data):
        raise ValueError("it has no boxes")
    try:
        found = json.loads(bytes(data))
        corners, labels = np.array(found["boxes"]), np.array(found["labels"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("its boxes are not JSON with lists of 'boxes' and 'labels'") from None
    if corners.shape == labels.shape == (0,):
        return np.zeros((0, 4), np.float32), np.zeros(0, np.int64)
    if labels.ndim != 1 or labels.dtype.kind != "i":
        raise ValueError("its box labels are not whole numbers")
    if corners.shape != (len(labels), 4) or corners.dtype.kind not in "if":
        raise ValueError("its boxes are not four numbers for each label")
    if not (np.abs(corners) < 2**31).all() or (corners[:, 2:] < corners[:, :2]).any():
        raise ValueError("its boxes have impossible corners")
    return corners.astype(np.float32), labels.astype(np.int64)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
