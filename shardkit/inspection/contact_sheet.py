"""A contact sheet: samples from all over a dataset, with labels, captions, masks and boxes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.format.arrays import holds_numbers, is_array_member, outlines
from shardkit.format.manifest import Manifest
from shardkit.format.record import NO_LABEL
from shardkit.imaging.drawing import CAPTIONS, Sheet, Tile, label_text, mask_text, visible
from shardkit.reading.dataset import Dataset, Sample, index_of

_PLAIN, _ANNOTATED = (8, 5, 160), (6, 4, 256)  # columns, rows and a tile's side


def contact_sheet(dataset: Dataset) -> Image.Image:
    index = index_of(dataset)
    manifest = index.manifest
    columns, rows, side = _ANNOTATED if manifest.annotations else _PLAIN
    count = min(len(dataset), max(columns // (1 + len(manifest.paired)), 1) * rows)
    numbers = np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist()

    def tiles(number: int) -> list[Tile]:
        try:
            return list(_tiles(dataset[number], manifest, dataset.classes))
        except ValueError as error:
            raise index.sample_error(number, str(error)) from None

    return Sheet(columns, side, dataset.box_classes).draw(map(tiles, numbers))


def _tiles(sample: Sample, manifest: Manifest, classes: Sequence[str]) -> Iterator[Tile]:
    """The whole picture with its annotations, and then its twins. Raises ValueError."""
    pixels = visible([sample.image()])[0] if sample.has_image else _first_array(sample)
    texts = [label_text(sample.label, classes)] * (sample.label != NO_LABEL)
    tile = Tile(pixels, texts, sample.key.rpartition("/")[2])
    if MASK in manifest.annotations:
        tile.mask = decode_mask(sample.fields.get(MASK, b""))
        texts.append(mask_text(tile.mask))
    if BOXES in manifest.annotations:
        tile.boxes = decode_boxes(sample.fields.get(BOXES, b""))
        texts.append(f"boxes: {len(tile.boxes[1]):,}")
    texts += [f"{name}: {each}" for name, each in outlines(sample.fields).items()][:3]
    texts += [text.decode(errors="replace") for text in map(sample.fields.get, CAPTIONS) if text]
    tile.texts = texts or ["no label"]
    yield tile
    for form in manifest.paired:
        values = sample.paired(form.name)
        note = f"{form.name}: {values.shape[1]} x {len(values)}, {form.dtype}"
        yield Tile(visible([values])[0], [note], tile.name)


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
