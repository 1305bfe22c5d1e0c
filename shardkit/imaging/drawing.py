"""A sheet of pictures with their masks, boxes and text, for a person to look at."""

import colorsys
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shardkit.imaging.depth import scaled
from shardkit.imaging.masks import resize_nearest
from shardkit.text import printable

SHEET_SUFFIXES = ".png", ".jpg", ".jpeg", ".webp"
CAPTIONS = "txt", "caption"  # the fields that hold one
_MARGIN, _LINE = 8, 16
_WRAPPED_LINES = 3
_OPACITY = 0.5  # of a mask


@dataclass
class Tile:
    pixels: np.ndarray  # H,W,3 uint8
    texts: list[str] = field(default_factory=list)  # each begins a line, and may take a few
    name: str = ""  # last, in grey
    mask: np.ndarray | None = None
    boxes: tuple[np.ndarray, np.ndarray] | None = None  # K,4 corners, and K labels


@dataclass
class Sheet:
    columns: int
    side: int  # the longer one, of each picture
    box_classes: Sequence[str] = ()
    ignored: int = 255  # a mask's value for "no class", which is drawn white

    def draw(self, samples: Iterable[Sequence[Tile]], heading: Sequence[str] = ()) -> Image.Image:
        """Each sample has equally many tiles, which stand side by side."""
        pictures, texts, names, each, side = [], [], [], 1, self.side
        for tiles in samples:  # one at a time, as they may be large
            pictures += [self._picture(tile) for tile in tiles]
            texts += [self._lines(tile) for tile in tiles]
            names += [tile.name for tile in tiles]
            each = len(tiles)
        places = list(self._places(len(pictures), each))
        tallest = max((picture.height for picture in pictures), default=0)
        pitch = tallest + (1 + max(map(len, texts), default=0)) * _LINE + 2 * _MARGIN
        start = _MARGIN + len(heading) * _LINE + _MARGIN * bool(heading)
        ends = [left + side for left, _ in places]
        ends += [_MARGIN + round(_font().getlength(printable(line))) for line in heading]
        rows = places[-1][1] + 1 if places else 0
        sheet = Image.new("RGB", (max(ends, default=0) + _MARGIN, start + rows * pitch), "white")
        pen = ImageDraw.Draw(sheet)
        for row, line in enumerate(heading):
            pen.text((_MARGIN, _MARGIN + row * _LINE), printable(line), "black", _font())
        for name, picture, lines, (left, row) in zip(names, pictures, texts, places, strict=True):
            top = start + row * pitch
            pen.rectangle((left, top, left + side - 1, top + tallest - 1), "whitesmoke")
            corner = left + (side - picture.width) // 2, top + (tallest - picture.height) // 2
            sheet.paste(picture, corner)
            for number, line in enumerate([*lines, name]):
                where = left, top + tallest + 3 + number * _LINE
                colour = "black" if number < len(lines) else "grey"
                pen.text(where, _fitted(line, side), colour, _font())
        return sheet

    def _places(self, tiles: int, each: int) -> Iterator[tuple[int, int]]:
        """Each tile's left edge and row. A gap parts samples that have several."""
        in_a_row, rows = max(self.columns // each, 1), -(-each // self.columns)
        across, pitch = -(-each // rows), self.side + _MARGIN
        width = across * pitch + 2 * _MARGIN * (each > 1)
        for sample, tile in (divmod(number, each) for number in range(tiles)):
            left = _MARGIN + sample % in_a_row * width + tile % across * pitch
            yield left, sample // in_a_row * rows + tile // across

    def _lines(self, tile: Tile) -> list[str]:
        return [line for text in tile.texts for line in _wrapped(text[:600], self.side)]

    def _picture(self, tile: Tile) -> Image.Image:
        whole = Image.fromarray(tile.pixels)
        scale = self.side / max(whole.size)
        size = max(round(whole.width * scale), 1), max(round(whole.height * scale), 1)
        # A small one is enlarged without smoothing, to show its true pixels.
        filter = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
        image = whole.resize(size, filter)
        if tile.mask is not None:
            image = _with_mask(image, resize_nearest(tile.mask, *size), self.ignored)
        if tile.boxes is not None:
            boxes, labels = tile.boxes
            corners = boxes * np.tile(np.divide(size, whole.size), 2)
            _draw_boxes(image, corners, labels, self.box_classes)
        return image


def visible(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    """H,W,C values as RGB: the first three bands, or else the first.

    Any but uint8 get one scale for all, which shows most of their values.
    """
    bands = [each[..., [0, 1, 2] if each.shape[2] >= 3 else [0, 0, 0]] for each in pictures]
    if all(each.dtype == np.uint8 for each in bands):
        return bands
    known = np.concatenate([each[np.isfinite(each)].astype(np.float64) for each in bands])
    low, high = np.percentile(known, (1, 99)) if known.size else (0, 1)
    if low == high:  # a few specks on a plain ground
        low, high = known.min(), known.max()
    return [scaled(each, (low, high)) for each in bands]


def label_text(label: int, classes: Sequence[str]) -> str:
    return f"{label}: {classes[label]}" if 0 <= label < len(classes) else str(label)


def mask_text(mask: np.ndarray) -> str:
    values = np.unique(mask).tolist()
    return f"mask: {' '.join(map(str, values[:12]))}{' …' * (len(values) > 12)}"


def _with_mask(image: Image.Image, mask: np.ndarray, ignored: int) -> Image.Image:
    """Each value but 0 in a colour of its own, and solid along its edges."""
    values, places = np.unique(mask, return_inverse=True)
    palette = [(255, 255, 255) if each == ignored else _colour(each) for each in values.tolist()]
    around = np.pad(mask, 1, "edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    opacity = (np.where((mask != neighbours).any(axis=0), 1, _OPACITY) * (mask != 0))[..., None]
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
    channels = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7 - 0.12 * (number % 3), 1)
    return tuple(round(255 * each) for each in channels)


@functools.cache
def _font(size: int = 12) -> ImageFont.FreeTypeFont:
    """Pillow's own font has little beyond ASCII."""
    import matplotlib

    path = os.path.join(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(path, size)


def _wrapped(text: str, width: int) -> list[str]:
    """The last line takes all that is left, for `_fitted` to cut."""
    lines: list[str] = []
    for word in text.split():
        longer = " ".join([*lines[-1:], word])
        if lines and (
            len(lines) == _WRAPPED_LINES or _font().getlength(printable(longer)) <= width
        ):
            lines[-1] = longer
        else:
            lines.append(word)
    return lines


def _fitted(text: str, width: int) -> str:
    text = printable(text[: width // 3])  # few letters are narrower than 3 pixels
    while _font().getlength(text) > width:
        text = text[:-2] + "…"
    return text
