"""A sample's mask and boxes, moved from the source's picture onto the stored one.

A photo with an EXIF orientation has two frames: its pixels as they lie in the file, and upright.
Where the two differ in size, an annotation's own size tells which it was drawn on.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.format.annotations import encode_boxes, encode_mask
from shardkit.format.shard import StoredImage
from shardkit.imaging.convert import BadImage
from shardkit.imaging.headers import UPRIGHT
from shardkit.imaging.masks import TURNS, orientation_of, read_mask, resize_mask, turn
from shardkit.packing.transcode import strict_and_quiet_pillow
from shardkit.sources.base import Boxes, Item, Mask
from shardkit.sources.containers import image_extension
from shardkit.sources.rules.pairs import mentions_a_mask

Size = tuple[int, int]  # width, height

_YOLO_LINE = re.compile(rb"\d{1,5}([ \t]+[01](\.\d+)?){4}\s*(\n|$)")
_GREY_OR_PALETTE = (b"\0", b"\3")  # as a PNG's header has them

# What may be wrong and yet is packed. Each is a warning, of so many {samples}. A key may be
# followed by a space and a {field}.
WARNINGS = {
    "turned": "{samples} an EXIF orientation, and no size tells whether the annotations were drawn "
    "before or after it was applied. They are turned with the image. Look at `shardkit info "
    "--preview`, and pass --drawn-on raw if they fit, or else --drawn-on upright.",
    "upright": "{samples} an EXIF orientation, and YOLO's files state no size. The boxes are taken "
    "as drawn on the upright picture, as Ultralytics takes them. Look at `shardkit info "
    "--preview`, and pass --drawn-on upright if they fit, or else --drawn-on raw.",
    "lossy": "{samples} a JPEG as the mask, whose compression makes up values along every edge. "
    "They are stored as they decode.",
    "empty": "{samples} a box that covers nothing of the image. Such boxes are left out.",
    "outside": "{samples} a box that lies more outside the image than inside, and is clipped. "
    "Check that the boxes belong to these images, at this size.",
    "tiny": "{samples} boxes only within the first pixel. Boxes count in pixels, not from 0 to 1.",
    "mask": "{samples} a field {field} that looks like a mask. It is stored at its old size, and "
    "no longer fits the image. To resize it too, name its column or member with --masks.",
    "voc": "{samples} Pascal VOC's boxes in a field {field}, which no longer fit the image. "
    "To move them with it, give their folder as --boxes.",
    "yolo": "{samples} YOLO's boxes in a field {field}, which is stored as a caption. To pack them "
    "as boxes, give their folder as --boxes.",
}


def annotate(
    item: Item, image: StoredImage, drawn_on: str | None, note: Callable[[str], None]
) -> dict[str, bytes]:
    """The members to store. `note` is told keys of `WARNINGS`. Raises BadImage."""
    height, width = image.original or (image.height, image.width)
    if item.fields and (height, width) != (image.height, image.width):
        for key in _stale_fields(item.fields, height, width):
            note(key)
    if not item.annotations:
        return {}
    with strict_and_quiet_pillow():
        orientation = item.turned_by or orientation_of(item.image)
        frames = _Frames((width, height), orientation, drawn_on, note)
        return {
            name: move(value, frames, image)
            for kind, move in _MOVES.items()
            for name, value in item.annotations.items()
            if isinstance(value, kind)
        }


def describe_warnings(warnings: Mapping[str, tuple[int, str]]) -> list[str]:
    """`warnings` has the number of samples for each kind, and the name of one."""
    messages = []
    for key, (count, name) in sorted(warnings.items()):
        kind, _, field = key.partition(" ")
        samples = f"{name} and {count - 1:,} more have" if count > 1 else f"{name} has"
        messages.append(WARNINGS[kind].format(samples=samples, field=repr(field)))
    return messages


@dataclass
class _Frames:
    upright: Size
    orientation: int
    drawn_on: str | None  # "raw" or "upright", once the user or a size has told
    note: Callable[[str], None]

    @property
    def raw(self) -> Size:
        return self.upright[::-1] if TURNS[self.orientation][0] else self.upright

    def turn_for(self, size: Size | None, what: str, usually_upright: bool = False) -> int:
        """The orientation to apply to an annotation that was drawn at this size."""
        if size and size not in (self.raw, self.upright):
            raise self.other_size(size, what)
        if size and self.raw != self.upright:
            self.drawn_on = "raw" if size == self.raw else "upright"
        if self.orientation != UPRIGHT and not self.drawn_on:
            self.note("upright" if usually_upright else "turned")
        upright = self.drawn_on == "upright" if self.drawn_on else usually_upright
        return UPRIGHT if upright else self.orientation

    def other_size(self, size: Size, what: str) -> BadImage:
        sizes = (f"{width} x {height}" for width, height in (size, self.upright))
        return BadImage("{} {} pixels, and the image is {}".format(what, *sizes))


def _mask(mask: Mask, frames: _Frames, image: StoredImage) -> bytes:
    title = f"its mask {mask.name}".rstrip()
    try:
        values, turned, lossy = read_mask(mask.data)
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
    orientation = frames.turn_for(boxes.size, "its boxes are for", boxes.relative)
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
        elif (mentions_a_mask(name) and image_extension(data)) or (
            data[12:16] == b"IHDR"
            and data[16:24] == width.to_bytes(4) + height.to_bytes(4)
            and data[25:26] in _GREY_OR_PALETTE
        ):
            yield f"mask {name}"
