"""Antialiased resizing of decoded pixels."""

import numpy as np
from PIL import Image

INTERPOLATIONS = ("nearest", "box", "bilinear", "bicubic", "lanczos")


def resize(pixels: np.ndarray, width: int, height: int, interpolation: str) -> np.ndarray:
    """Resize an H,W,3 uint8 picture."""
    resample = Image.Resampling[interpolation.upper()]
    return np.asarray(Image.fromarray(pixels).resize((width, height), resample))
