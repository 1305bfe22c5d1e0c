"""The `turbojpeg` package, where it is installed. It holds the GIL, so only packing uses it."""

import functools
from typing import Any

import numpy as np


class Irregular(Exception):
    """libjpeg-turbo refused the file or warned about it. The text is its first complaint."""


@functools.cache
def library() -> Any:
    """The module, or None. PyTurboJPEG has the same import name and another interface."""
    try:
        import turbojpeg
    except (ImportError, OSError):
        return None
    return turbojpeg if hasattr(turbojpeg, "decompress_header") else None


def decode(data: bytes, *, grey: bool = False) -> np.ndarray:
    """A flawless JPEG's pixels. `grey` reads every byte too, and skips the colour work."""
    turbojpeg = library()
    layout = turbojpeg.PF.GRAY if grey else turbojpeg.PF.RGB
    try:
        return np.asarray(turbojpeg.decompress(data, layout, raise_on_warnings=True))
    except (RuntimeError, ValueError) as error:
        raise Irregular(str(error)) from None
