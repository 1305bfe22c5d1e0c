"""RGB pixels to the formats that a dataset stores."""

import io
from typing import Any

import numpy as np
from PIL import Image, features

from shardkit.errors import ShardkitError
from shardkit.imaging import turbo

LONGEST_SIDE = {"jpeg": 65_500, "png": 65_535, "webp": 16_383}

# A restart marker after each row of blocks costs 0.2% in size, and lets the kernel skip to a crop.
RESTART_ROWS = 1


def encode(pixels: np.ndarray, format: str, quality: int) -> bytes:
    """`pixels` is H,W,3 uint8, and `format` a key of `LONGEST_SIDE`."""
    if format == "jpeg":
        return _encode_jpeg(pixels, quality)
    if format == "webp":
        if not features.check("webp"):
            raise ShardkitError(
                "This Pillow was built without WebP. Build it with libwebp, or use --format jpeg."
            )
        return _save(pixels, "WEBP", quality=quality)
    return _save(pixels, "PNG")


def _encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Baseline, 4:2:0, standard Huffman tables. Both encoders give the same bytes."""
    if turbojpeg := turbo.library():
        return turbojpeg.compress(
            np.ascontiguousarray(pixels),
            quality,
            turbojpeg.SAMP.Y420,
            restartrows=RESTART_ROWS,
            pixelformat=turbojpeg.PF.RGB,
        )
    return _save(
        pixels, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_rows=RESTART_ROWS
    )


def _save(pixels: np.ndarray, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()
