"""A sample's mask, twins and boxes, moved from the source's picture onto the stored one.

A photo with an EXIF orientation has two frames: its pixels as they lie in the file, and upright.
Where the two differ in size, an annotation's own size tells which it was drawn on.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardkit.format.annotations import BOXES, encode_boxes, encode_mask
from shardkit.format.paired import Paired, members_of, noun_of, twin_name
from shardkit.format.record import Codec
from shardkit.format.shard import StoredImage
from shardkit.format.tiles import encode_tiles
from shardkit.imaging.bands import decode_npy, turn
from shardkit.imaging.convert import LONGEST_SIDE, RESTART_MCUS, BadImage, PixelRules, encode
from shardkit.imaging.headers import TURNS, UPRIGHT
from shardkit.imaging.masks import (
    OtherSize,
    ReadOverlay,
    orientation_of,
    read_mask,
    resize_nearest,
)
from shardkit.imaging.paired import as_tiles, read_twin
from shardkit.imaging.resize import resize
from shardkit.packing.findings import REENCODED
from shardkit.packing.options import EVAL_SIZE, OPTIONS, PackOptions
from shardkit.packing.transcode import (
    as_stored,
    fit_to_store,
    is_plain_jpeg,
    keep_jpeg,
    resize_native,
    strict_and_quiet_pillow,
)
from shardkit.sources.base import Boxes, Item, Overlay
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
    item: Item,
    image: StoredImage,
    options: PackOptions,
    paired: Sequence[Paired],
    rules: PixelRules,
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
        frames = _Frames((width, height), orientation, options.drawn_on, rules)
        members: dict[str, bytes] = {}
        for key, overlay in item.annotations.items():
            if isinstance(overlay, Overlay):
                title = f"its {noun_of(key)} {overlay.name}".rstrip()
                if name := twin_name(key):
                    form = next((each for each in paired if each.name == name), None)
                    members |= _twin(name, form, overlay, title, frames, image, options)
                else:
                    members[key] = _mask(overlay, title, frames, image)
        if item.boxes:  # last, as a picture's size may tell which frame they were drawn on
            members[BOXES] = _boxes(item.boxes, frames, image)
        return members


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


def _upright(
    overlay: Overlay, read: Callable[[bytes], ReadOverlay], title: str, frames: _Frames
) -> tuple[ReadOverlay, int]:
    """It as it lies on the upright image, and its scale against that."""
    try:
        values, turned, lossy = read(overlay.data)
    except OtherSize as error:
        raise frames.other_size(error.args[0], f"{title} is") from None
    except BadImage as error:
        raise BadImage(f"{title}: {error}") from None
    size = values.shape[1], values.shape[0]
    scale, is_known = max(size) // max(frames.upright), turned or overlay.upright
    fitting = [frames.upright] if is_known else [frames.upright, frames.raw]
    if size not in [(scale * width, scale * height) for width, height in fitting]:
        raise frames.other_size(size, f"{title} is")
    if not is_known:
        orientation = frames.turn_for((size[0] // scale, size[1] // scale), f"{title} is")
        values, turned = turn(values, orientation), orientation != UPRIGHT
    return ReadOverlay(values, turned, lossy), scale


def _mask(mask: Overlay, title: str, frames: _Frames, image: StoredImage) -> bytes:
    read = functools.partial(read_mask, sides=frames.upright, rules=frames.rules)
    (values, _, lossy), _ = _upright(mask, read, title, frames)
    if lossy:
        frames.note("lossy")
    return encode_mask(resize_nearest(values, image.width, image.height))


def _twin(
    name: str,
    wanted: Paired | None,
    twin: Overlay,
    title: str,
    frames: _Frames,
    image: StoredImage,
    options: PackOptions,
) -> dict[str, bytes]:
    """Its member. It takes the `wanted` form, if that loses nothing."""
    read = functools.partial(read_twin, sides=frames.upright, rules=frames.rules)
    (values, turned, lossy), scale = _upright(twin, read, title, frames)
    width, height = scale * image.width, scale * image.height
    longest = LONGEST_SIDE["jpeg" if lossy else "png"]
    if max(width, height) > longest:
        raise BadImage(f"{title} is too long to store: the limit is {longest:,} a side")
    own = Paired(name, scale, values.shape[2], values.dtype.name)
    form = wanted or own
    if own not in (form, replace(form, channels=1) if form.channels == 3 else form):
        raise BadImage(f"{title} has {own}, and the others have {form}")
    exact, jpeg = members_of(name)
    if resized := values.shape[:2] != (height, width):
        if scale > 1 and options.size in (OPTIONS["size"].default, EVAL_SIZE):
            frames.note("shrunk")
        if form.is_measured(
            decode_npy(image.data).dtype.name if image.codec == Codec.NPY else None
        ):
            values = resize_nearest(values, width, height)
        else:
            resizer = resize if own.is_rgb and image.codec != Codec.NPY else resize_native
            values = resizer(values, width, height, options.interpolation)
    elif own == form and not turned and is_plain_jpeg(twin.data):
        data = fit_to_store(twin.data, frames.rules)
        kept = keep_jpeg(data, RESTART_MCUS) or as_stored(data, "jpg")
        return {jpeg: bytes(kept.data)}
    elif own == form and not turned and as_tiles(twin.data):  # a packed dataset's
        return {exact: twin.data}
    values = np.broadcast_to(values, (height, width, form.channels))
    if lossy and form.is_rgb and options.format in ("jpeg", "webp"):
        if not resized:
            frames.note(REENCODED)
        return {jpeg: encode(values, "jpeg", options.quality, RESTART_MCUS, faithful=not resized)}
    return {exact: encode_tiles(values)}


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
