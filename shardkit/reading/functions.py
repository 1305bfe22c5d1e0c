"""The kinds of function that a reader's workers call, told apart by what they take."""

import enum
import sys
from typing import Any

from shardkit.errors import UsageError


class Takes(enum.Enum):
    IMAGE = enum.auto()  # any other `transform`
    KEYWORDS = enum.auto()  # albumentations': an array for each target
    SAMPLE = enum.auto()  # a `map`


def what_it_takes(transform: Any, map: Any = None) -> Takes | None:
    """None if there is no function."""
    if map is not None:
        if transform is not None:
            raise UsageError("Give `map` or `transform`, not both: call the one inside the other.")
        return Takes.SAMPLE
    if transform is None:
        return None
    library = sys.modules.get("albumentations")
    if library and isinstance(transform, library.BasicTransform | library.BaseCompose):
        return Takes.KEYWORDS
    return Takes.IMAGE
