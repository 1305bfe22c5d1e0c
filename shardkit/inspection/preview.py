"""A contact sheet: samples from all over a dataset, with labels, captions, masks and boxes."""

import colorsys
import functools
import math
import os
from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.format.arrays import holds_numbers, is_array_member, outlines
from shardkit.format.paired import Paired
from shardkit.format.record import NO_LABEL
from shardkit.imaging.depth import scaled
from shardkit.imaging.masks import resize_nearest
from shardkit.reading.dataset import Dataset, Sample, index_of
from shardkit.text import printable

_PLAIN, _ANNOTATED = (8, 5, 160), (6, 4, 256)  # columns, rows and a tile's side
_MARGIN, _LINE = 8, 16
_CAPTION_LINES = 3
_OPACITY = 0.5  # of a mask
_IGNORED = 255  # the usual value for "no class", which is drawn white


def contact_sheet(dataset: Dataset) -> Image.Image:
    index = index_of(dataset)
    annotations = index.manifest.annotations
    columns, rows, side = _ANNOTATED if annotations else _PLAIN
    paired = index.manifest.paired
    in_a_row = max(columns // (1 + len(paired)), 1)  # samples, each followed by its twins
    columns = in_a_row * (1 + len(paired))
    numbers = np.linspace(0, len(dataset) - 1, min(len(dataset), in_a_row * rows)).round()
    tiles = []
    for number in numbers.astype(int).tolist():
        sample = dataset[number]
        try:
            picture, notes = _picture(sample, side, annotations, dataset.box_classes)
        except ValueError as error:
            raise index.sample_error(number, str(error)) from None
        caption = sample.fields.get("txt", sample.fields.get("caption", b""))
        lines = [_label(sample, dataset.classes)] * (sample.label != NO_LABEL) + notes
        lines += [f"{name}: {each}" for name, each in outlines(sample.fields).items()][:3]
        lines += _wrapped(caption[:600].decode(errors="replace"), side)
        name = sample.key.rpartition("/")[2]
        tiles.append((picture, lines or ["no label"], name))
        tiles += [(*_twin(sample, form, picture.size), name) for form in paired]

    columns, rows = min(len(tiles), columns), -(-len(tiles) // columns)
    text_lines = 1 + max(len(lines) for _, lines, _ in tiles)
    width, height = side + _MARGIN, side + text_lines * _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (columns * width + _MARGIN, rows * height + _MARGIN), "white")
    pen = ImageDraw.Draw(sheet)
    for place, (picture, lines, name) in enumerate(tiles):
        left, top = place % columns * width + _MARGIN, place // columns * height + _MARGIN
        pen.rectangle((left, top, left + side - 1, top + side - 1), "whitesmoke")
        sheet.paste(
            picture, (left + (side - picture.width) // 2, top + (side - picture.height) // 2)
        )
        for row, text in enumerate([*lines, name]):
            colour = "black" if row < len(lines) else "grey"
            pen.text((left, top + side + 3 + row * _LINE), _fitted(text, side), colour, _font())
    return sheet


def _label(sample: Sample, classes: Sequence[str]) -> str:
    named = 0 <= sample.label < len(classes)
    return f"{sample.label}: {classes[sample.label]}" if named else str(sample.label)


def _picture(
    sample: Sample, side: int, annotations: Sequence[str], box_classes: Sequence[str]
) -> tuple[Image.Image, list[str]]:
    """The whole picture with its annotations, and a line on each. Raises ValueError."""
    stored = Image.fromarray(_visible(sample.image()) if sample.has_image else _first_array(sample))
    scale = side / max(stored.size)
    size = max(round(stored.width * scale), 1), max(round(stored.height * scale), 1)
    # A small one is enlarged without smoothing, to show its true pixels.
    image = stored.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)
    notes = []
    if MASK in annotations:
        mask = decode_mask(sample.fields.get(MASK, b""))
        image = _with_mask(image, resize_nearest(mask, *size))
        notes.append(f"mask: {' '.join(map(str, np.unique(mask)[:40]))}")
    if BOXES in annotations:
        boxes, labels = decode_boxes(sample.fields.get(BOXES, b""))
        _draw_boxes(image, boxes * np.tile(np.divide(size, stored.size), 2), labels, box_classes)
        notes.append(f"boxes: {len(labels):,}")
    return image, notes


def _twin(sample: Sample, form: Paired, size: tuple[int, int]) -> tuple[Image.Image, list[str]]:
    values = sample.paired(form.name)
    note = f"{form.name}: {values.shape[1]} x {len(values)}, {form.dtype}"
    return Image.fromarray(_visible(values)).resize(size, Image.Resampling.BOX), [note]


def _visible(pixels: np.ndarray) -> np.ndarray:
    """Of native pixels the first three bands or else the first, with most of their values shown."""
    bands = pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]]
    if bands.dtype == np.uint8:
        return bands
    known = bands[np.isfinite(bands)].astype(np.float64)
    low, high = np.percentile(known, (1, 99)) if known.size else (0, 1)
    return scaled(bands, (low, high))


def _first_array(sample: Sample) -> np.ndarray:
    """In grey, from its lowest value to its highest. Of several planes, it is the first."""
    member = next(
        (name for name, data in sample.fields.items() if data and is_array_member(name)), ""
    )
    values = sample.array(member) if member else np.empty(0)
    if not (values.size and holds_numbers(values.dtype)):
        return np.full((1, 1, 3), 245, np.uint8)
    while values.ndim > 2:
        values = np.moveaxis(values, int(np.argmin(values.shape)), 0)[0]
    if values.ndim < 2:
        values = np.resize(values, [math.isqrt(values.size)] * 2)
    plane = np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0) / 2
    levels = (plane - plane.min()) / (np.ptp(plane) or 1) * 255
    return np.dstack([levels.astype(np.uint8)] * 3)


def _with_mask(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Each value but 0 in a colour of its own, and solid along its edges."""
    values, places = np.unique(mask, return_inverse=True)
    palette = [(255, 255, 255) if each == _IGNORED else _colour(each) for each in values.tolist()]
    around = np.pad(mask, 1, "edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    opacity = (np.where((mask != neighbours).any(axis=0), 1, _OPACITY) * (mask > 0))[..., None]
    colours = np.array(palette)[places.reshape(mask.shape)]
    return Image.fromarray((np.asarray(image) * (1 - opacity) + colours * opacity).astype(np.uint8))


def _draw_boxes(
    image: Image.Image, boxes: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> None:
    pen, font = ImageDraw.Draw(image), _font(10)
    pairs = list(zip(boxes.round().tolist(), labels.tolist(), strict=True))
    for (x1, y1, x2, y2), label in pairs:
        pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), None, _colour(label + 1), 2)
    for (x, y, _, _), label in pairs:
        text = _fitted(classes[label] if 0 <= label < len(classes) else str(label), 120)
        length = font.getlength(text) + 3
        x, y = max(0, min(x, image.width - length)), max(0, y - 12)
        pen.rectangle((x, y, x + length, y + 12), _colour(label + 1))
        pen.text((x + 2, y), text, "black", font)


def _colour(number: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep near numbers far apart."""
    channels = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.85 - 0.15 * (number % 3), 1)
    return tuple(round(255 * each) for each in channels)


@functools.cache
def _font(size: int = 12) -> ImageFont.FreeTypeFont:
    """Pillow's own font has little beyond ASCII."""
    path = os.path.join(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(path, size)


def _wrapped(text: str, width: int) -> list[str]:
    """The last line takes all that is left, for `_fitted` to cut."""
    lines: list[str] = []
    for word in text.split():
        longer = " ".join([*lines[-1:], word])
        if lines and (
            len(lines) == _CAPTION_LINES or _font().getlength(printable(longer)) <= width
        ):
            lines[-1] = longer
        else:
            lines.append(word)
    return lines


def _fitted(text: str, width: int) -> str:
    text = printable(text[:100])
    while _font().getlength(text) > width:
        text = text[:-2] + "…"
    return text
