"""A stored twin's pixels."""

from collections.abc import Mapping

import numpy as np

from shardkit.format.paired import stored_twin
from shardkit.format.tiles import Tiles, is_tiled
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.imaging.headers import jpeg_header


def decode_twin(fields: Mapping[str, bytes], name: str) -> np.ndarray:
    """H,W,C, which may be read-only. Raises ValueError."""
    data = stored_twin(fields, name)
    try:
        if is_tiled(data):
            return Tiles(data).read()
        if not (header := jpeg_header(data)):
            raise ValueError("it is neither a TIFF nor a JPEG")
        return decode_rgb(data)[..., : header.components]
    except (ValueError, BadImage) as error:
        raise ValueError(f"its paired picture {name!r}: {error}") from None
