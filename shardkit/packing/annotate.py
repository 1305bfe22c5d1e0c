"""A sample's mask and boxes, moved from the source's picture onto the stored one.

A photo with an EXIF orientation has two frames: its pixels as they lie in the file, and upright.
Where the two differ in size, an annotation's own size tells which it was drawn on.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.format.annotations import encode_boxes, encode_mask
from shardkit.format.shard import StoredImage
from shardkit.imaging.convert import BadImage, PixelRules
from shardkit.imaging.headers import TURNS, UPRIGHT
from shardkit.imaging.masks import OtherSize, orientation_of, read_mask, resize_mask, turn
from shardkit.packing.transcode import strict_and_quiet_pillow
from shardkit.sources.base import Boxes, Item, Mask
from shardkit.sources.containers import image_extension
from shardkit.sources.rules.pairs import mentions_a_mask

Size = tuple[int, int]  # width, height

_YOLO_LINE = re.compile(rb"\d{1,5}([ \t]+[01](\.\d+)?){4}\s*(\n|$)")
_GREY_OR_PALETTE = (b"\0", b"\3")  # as a PNG's header has them
_SHAPE = re.compile(
    r"(?i)(.*[\W_])?(b?box(es)?(_?2d)?|bndbox|bounding_?box(es)?|(key)?points(_[xy])?|polygons?|"
    r"segmentation|landmarks)"
)
_EDGE = re.compile(r"(?i)[xy]_?(min|max|[12])")
_MAY_HAVE_A_SHAPE = re.compile(rb"box|point|polygon|segment|landmark|[xy]_?(min|max|[12])")
_NUMBER = re.compile(r"(?<![\w.])\d+(\.\d+)?(e-?\d+)?")  # a table's cell may be text


def annotate(
    item: Item, image: StoredImage, drawn_on: str | None, rules: PixelRules
) -> dict[str, bytes]:
    """The members to store. `rules` is told of `findings`. Raises BadImage."""
    height, width = image.original or (image.height, image.width)
    if item.fields and (height, width) != (image.height, image.width):
        for key in _stale_fields(item.fields, height, width):
            rules.note(key, "")
    if not item.annotations:
        return {}
    with strict_and_quiet_pillow():
        orientation = item.turned_by or orientation_of(item.image, rules)
        frames = _Frames((width, height), orientation, drawn_on, rules)
        return {
            name: move(value, frames, image)
            for kind, move in _MOVES.items()
            for name, value in item.annotations.items()
            if isinstance(value, kind)
        }


@dataclass
class _Frames:
    upright: Size
    orientation: int
    drawn_on: str | None  # "raw" or "upright", once the user or a size has told
    rules: PixelRules
    noted: set[str] = field(default_factory=set)

    def note(self, kind: str) -> None:
        if kind not in self.noted:
            self.noted.add(kind)
            self.rules.note(kind, "")

    @property
    def raw(self) -> Size:
        return self.upright[::-1] if TURNS[self.orientation][0] else self.upright

    def turn_for(self, size: Size | None, what: str, boxes: Boxes | None = None) -> int:
        """The orientation to apply to an annotation that was drawn at this size."""
        if size and size not in (self.raw, self.upright):
            raise self.other_size(size, what)
        if size and self.raw != self.upright:
            self.drawn_on = "raw" if size == self.raw else "upright"
        if self.orientation != UPRIGHT and not (self.drawn_on or (boxes and boxes.upright)):
            self.note("turned")  # only a repair goes on from here
        upright = self.drawn_on == "upright" if self.drawn_on else boxes and boxes.relative
        return UPRIGHT if upright else self.orientation

    def other_size(self, size: Size, what: str) -> BadImage:
        sizes = (f"{width} x {height}" for width, height in (size, self.upright))
        return BadImage("{} {} pixels, and the image is {}".format(what, *sizes))


def _mask(mask: Mask, frames: _Frames, image: StoredImage) -> bytes:
    title = f"its mask {mask.name}".rstrip()
    try:
        values, turned, lossy = read_mask(mask.data, frames.upright, frames.rules)
    except OtherSize as error:
        raise frames.other_size(error.args[0], f"{title} is") from None
    except BadImage as error:
        raise BadImage(f"{title}: {error}") from None
    size = values.shape[1], values.shape[0]
    if not (turned or mask.upright):
        values = turn(values, frames.turn_for(size, f"{title} is"))
    elif size != frames.upright:
        raise frames.other_size(size, f"{title} is")
    if lossy:
        frames.note("lossy")
    return encode_mask(resize_mask(values, image.width, image.height))


def _boxes(boxes: Boxes, frames: _Frames, image: StoredImage) -> bytes:
    corners = np.array(boxes.corners, np.float64).reshape(-1, 2, 2)  # box, corner, axis
    if not len(corners):
        return encode_boxes(corners.reshape(0, 4), [])
    sound = ((np.abs(corners) < 2**31) & (corners[:, :1] <= corners[:, 1:])).all(axis=(1, 2))
    if not sound.all():
        shown = ", ".join(f"{value:g}" for value in corners[sound.argmin()].flat)
        raise BadImage(f"its box ({shown}) is not x1, y1, x2, y2 with x1 <= x2 and y1 <= y2")
    orientation = frames.turn_for(boxes.size, "its boxes are for", boxes)
    if not boxes.relative:
        if 0 < corners.max() <= 1 < min(frames.upright):
            frames.note("tiny")
        corners /= frames.upright if orientation == UPRIGHT else frames.raw
    swap, *mirrored = TURNS[orientation]
    corners = corners[:, :, ::-1] if swap else corners
    corners = np.where(mirrored, 1 - corners[:, ::-1], corners)
    clipped = corners.clip(0, 1)
    area, whole = (np.diff(each, axis=1).prod(axis=(1, 2)) for each in (clipped, corners))
    kept = area > 0
    if not kept.all():
        frames.note("empty")
    if (2 * area < whole)[kept].any():
        frames.note("outside")
    labels = [label for label, keep in zip(boxes.labels, kept, strict=True) if keep]
    return encode_boxes((clipped[kept] * (image.width, image.height)).reshape(-1, 4), labels)


# Masks come first, as their size may tell which frame the boxes were drawn on.
_MOVES: dict[type, Callable[[Any, _Frames, StoredImage], bytes]] = {Mask: _mask, Boxes: _boxes}


def _stale_fields(fields: Mapping[str, bytes], height: int, width: int) -> Iterator[str]:
    """Keys of `WARNINGS` for the fields that look like masks or boxes of a picture of this size."""
    for name, data in fields.items():
        if name == "txt" and _YOLO_LINE.match(data):
            yield f"yolo {name}"
        elif name == "xml" and b"<bndbox>" in data:
            yield f"voc {name}"
        elif name.endswith("json") and _has_pixel_places(data):
            yield f"json {name}"
        elif (mentions_a_mask(name) and image_extension(data)) or (
            data[12:16] == b"IHDR"
            and data[16:24] == width.to_bytes(4) + height.to_bytes(4)
            and data[25:26] in _GREY_OR_PALETTE
        ):
            yield f"mask {name}"


def _has_pixel_places(data: bytes) -> bool:
    """Whether JSON has a shape, as under `bbox`, with a number over 2. Lower ones are relative."""
    try:
        left = [(json.loads(data), "")] if _MAY_HAVE_A_SHAPE.search(data.lower()) else []
    except (ValueError, RecursionError):
        return False
    while left:
        value, key = left.pop()
        if _EDGE.fullmatch(key) or _SHAPE.fullmatch(key):
            numbers = [float(each[0]) for each in _NUMBER.finditer(str(value))]
            if max(numbers, default=0) > 2 and (len(numbers) > 1 or _EDGE.fullmatch(key)):
                return True
        elif isinstance(value, dict):
            left += ((each, name[-40:]) for name, each in value.items())
        elif isinstance(value, list):
            left += ((each, "") for each in value)
    return False
