"""The kinds of function that a reader's workers call, told apart by what they take."""

import enum
import sys
from typing import Any

from shardkit.errors import UsageError


class Takes(enum.Enum):
    IMAGE = enum.auto()  # any other `transform`
    KEYWORDS = enum.auto()  # albumentations': an array for each target
    TV_TENSORS = enum.auto()  # torchvision's v2: an image, and a dict of any mask and boxes
    SAMPLE = enum.auto()  # a `map`


def what_it_takes(transform: Any, map: Any) -> Takes | None:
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
    return Takes.TV_TENSORS if _is_all_v2(transform) else Takes.IMAGE


def _is_all_v2(step: Any) -> bool:
    """Whether each step is sure to know a mask from an image, and to leave boxes their format."""
    v2 = sys.modules.get("torchvision.transforms.v2")
    if not (v2 and type(step).__module__.startswith(v2.__name__)):
        return False
    if isinstance(step, v2.Lambda | v2.ConvertBoundingBoxFormat):
        return False
    return all(_is_all_v2(each) for each in getattr(step, "transforms", ()))
