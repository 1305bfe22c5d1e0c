"""RGB pixels to the formats that a dataset stores."""

import io
from typing import Any

import numpy as np
from PIL import Image, features

from shardkit.errors import ShardkitError
from shardkit.imaging import turbo

LONGEST_SIDE = {"jpeg": 65_500, "png": 65_535, "webp": 16_383}

# MCUs between restart markers. Decoders skip to a crop by them, and a GPU has a thread for each.
# With more, a GPU must search the detailed parts for places to start; fewer cost bytes.
RESTART_MCUS = 3
_MCU_SIDE = 16  # pixels, in 4:2:0


def encode(pixels: np.ndarray, format: str, quality: int, restart_mcus: int | None) -> bytes:
    """`pixels` is H,W,3 uint8, and `format` a key of `LONGEST_SIDE`.

    A JPEG has a restart marker every `restart_mcus` MCUs, or with None, after each row of them.
    """
    if format == "jpeg":
        return _encode_jpeg(pixels, quality, restart_mcus or -(-pixels.shape[1] // _MCU_SIDE))
    if format == "webp":
        if not features.check("webp"):
            raise ShardkitError(
                "This Pillow was built without WebP. Build it with libwebp, or use --format jpeg."
            )
        return _save(pixels, "WEBP", quality=quality)
    return _save(pixels, "PNG")


def _encode_jpeg(pixels: np.ndarray, quality: int, restart_mcus: int) -> bytes:
    """Baseline, 4:2:0, standard Huffman tables. Both encoders give the same bytes."""
    if turbojpeg := turbo.library():
        return turbojpeg.compress(
            np.ascontiguousarray(pixels),
            quality,
            turbojpeg.SAMP.Y420,
            restartblocks=restart_mcus,
            pixelformat=turbojpeg.PF.RGB,
        )
    return _save(
        pixels, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=restart_mcus
    )


def _save(pixels: np.ndarray, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()
