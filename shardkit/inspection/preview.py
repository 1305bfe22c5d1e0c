"""A contact sheet: samples from all over a dataset, with their labels."""

import os

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from shardkit.format.record import NO_LABEL
from shardkit.reading.dataset import Dataset
from shardkit.text import printable

_COLUMNS, _ROWS = 8, 5
_SIDE, _MARGIN, _LINE = 160, 8, 16


def contact_sheet(dataset: Dataset) -> Image.Image:
    numbers = np.linspace(0, len(dataset) - 1, min(len(dataset), _COLUMNS * _ROWS)).round()
    columns, rows = min(len(numbers), _COLUMNS), -(-len(numbers) // _COLUMNS)
    width, height = _SIDE + _MARGIN, _SIDE + 2 * _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (columns * width + _MARGIN, rows * height + _MARGIN), "white")
    pen, names = ImageDraw.Draw(sheet), dataset.classes
    # Pillow's own font has little beyond ASCII.
    font = ImageFont.truetype(
        os.path.join(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12
    )
    for place, number in enumerate(numbers.astype(int).tolist()):
        sample = dataset[number]
        left, top = place % columns * width + _MARGIN, place // columns * height + _MARGIN
        sheet.paste(_tile(Image.fromarray(sample.image())), (left, top))
        label = "no label" if sample.label == NO_LABEL else str(sample.label)
        if 0 <= sample.label < len(names):
            label += f": {names[sample.label]}"
        elif sample.label == NO_LABEL and "txt" in sample.fields:
            label = sample.fields["txt"][:200].decode(errors="replace").strip()
        lines = (label, "black"), (sample.key.rpartition("/")[2], "grey")
        for row, (text, colour) in enumerate(lines):
            pen.text((left, top + _SIDE + 3 + row * _LINE), _fitted(text, font), colour, font)
    return sheet


def _tile(image: Image.Image) -> Image.Image:
    """The whole picture. A small one is enlarged without smoothing, to show its true pixels."""
    scale = _SIDE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
    tile = Image.new("RGB", (_SIDE, _SIDE), "whitesmoke")
    tile.paste(image.resize(size, method), ((_SIDE - size[0]) // 2, (_SIDE - size[1]) // 2))
    return tile


def _fitted(text: str, font: ImageFont.FreeTypeFont) -> str:
    text = printable(text[:80])
    while font.getlength(text) > _SIDE:
        text = text[:-2] + "…"
    return text
