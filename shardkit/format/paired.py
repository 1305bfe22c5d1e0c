"""Paired pictures, or twins, as a dataset holds them: each lies on its sample's stored image.

The twin `hr` is the member `hr.paired.tif`, or `hr.paired.jpg` if its source was a JPEG. The
manifest lists `hr.paired` among its `annotations`, and its form under `paired`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from shardkit.format.record import MAX_BANDS, MAX_SIDE, PIXEL_TYPES

NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_SUFFIX = ".paired"

Data = TypeVar("Data", bytes, memoryview)


@dataclass(frozen=True)
class Paired:
    """What all the twins of one name have in common."""

    name: str
    scale: int  # times the stored image's width and height
    channels: int
    dtype: str

    def __post_init__(self) -> None:
        fits = 0 < self.scale <= MAX_SIDE and 0 < self.channels <= MAX_BANDS
        if not (fits and NAME.fullmatch(self.name) and self.dtype in PIXEL_TYPES):
            raise ValueError(f"the paired picture {self.name!r} has an impossible form")

    def __str__(self) -> str:
        channels = f"{self.channels} channel{'s' * (self.channels > 1)} of {self.dtype}"
        return f"{channels}, at {f'{self.scale} times ' * (self.scale > 1)}the image's size"

    @property
    def is_rgb(self) -> bool:
        return (self.channels, self.dtype) == (3, "uint8")

    def is_measured(self, native: str | None) -> bool:
        """Whether it holds depths or the like, which a filter would blend into false ones. Not so
        if it has the type of the images, which is `native` or else uint8."""
        return self.channels == 1 and self.dtype not in ("uint8", native)


def annotation_of(name: str) -> str:
    return name + _SUFFIX


def twin_name(annotation: str) -> str | None:
    """None for a mask or boxes."""
    return annotation.removesuffix(_SUFFIX) if annotation.endswith(_SUFFIX) else None


def noun_of(annotation: str) -> str:
    """For messages about a mask or a twin."""
    return f"paired picture {name!r}" if (name := twin_name(annotation)) else "mask"


def members_of(name: str) -> tuple[str, str]:
    """Without loss, and as a JPEG. A sample has one of them, and the other may be there, empty."""
    return f"{name}{_SUFFIX}.tif", f"{name}{_SUFFIX}.jpg"


def stored_twin(fields: Mapping[str, Data], name: str) -> Data:
    """Raises ValueError."""
    for member in members_of(name):
        if data := fields.get(member):
            return data
    raise ValueError(f"it has no paired picture {name!r}")
