"""The masks, twins and boxes of samples from Python."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from shardkit.errors import UsageError
from shardkit.format.annotations import BOXES, MASK, encode_mask
from shardkit.format.arrays import encode_array, for_numpy, to_numpy
from shardkit.format.classes import ClassTable
from shardkit.format.index import SIZES_PER_BLOCK, Index
from shardkit.format.paired import noun_of
from shardkit.imaging.bands import is_picture
from shardkit.imaging.convert import BadImage, failures_as_bad_image
from shardkit.imaging.masks import as_numbers
from shardkit.sources import objects, packed
from shardkit.sources.base import Boxes, Item, Overlay, Skip, Source, SourceOptions, Unreadable
from shardkit.sources.class_lists import read_classes


class Annotator:
    """The first sample says which annotations all have."""

    def __init__(self, options: SourceOptions) -> None:
        self._asked = options.overlays
        self._names = {MASK: "mask"} | self._asked | {BOXES: "boxes"}  # the key of each annotation
        self._given = read_classes(options.box_classes, options.encoding, of_boxes=True)
        self._box_classes = ClassTable(self._given, of_boxes=True)  # grows with each packed dataset
        self._datasets: dict[str, packed.Geometry] = {}
        self._expected: set[str] | None = None
        self._sizes = functools.lru_cache(16)(Index.block_of_sizes)

    def describe(self, source: Source) -> None:
        expected = self._expected or ()
        for key in sorted({*expected} - {BOXES}):
            name = self._names.get(key) if not self._datasets else None
            source.overlays_from[key] = f"each sample's {repr(name) if name else 'own'}"
        if BOXES in expected:
            source.boxes_from, source.box_classes = "each sample's 'boxes'", self._box_classes

    def take(self, values: dict[str, Any]) -> dict[str, Any]:
        """Remove from a sample's values those that `add` wants."""
        for key, name in self._asked.items():
            if self._expected is None and name not in values:
                raise UsageError(
                    f"{'masks' if key == MASK else 'paired'}= names a key, and the first sample "
                    f"has: {', '.join(values)}."
                )
        names = [*self._names.values(), "box_labels"]
        return {name: values.pop(name) for name in names if name in values}

    def add(self, item: Item, values: dict[str, Any], where: str) -> Item:
        """Raises Unreadable for a bad picture, and UsageError for a value of the wrong form."""
        names = self._names
        if "box_labels" in values and "boxes" not in values:
            raise UsageError(f"{where} has 'box_labels' without 'boxes'.")
        present = {member for member, name in names.items() if name in values}
        self._expected = present if self._expected is None else self._expected
        if late := present - self._expected:
            raise UsageError(
                f"{where} has {names[min(late)]!r}, and the first sample has not. Give it to every "
                "sample: an image without objects has an empty list of boxes."
            )
        for member in sorted(self._expected):
            noun = "list of boxes" if member == BOXES else noun_of(member)
            if (value := values.get(names.get(member, ""))) is None:
                raise Unreadable(f"it has no {noun}")
            if member != BOXES:
                item = item.annotated(member, _overlay(member, value, where))
        if BOXES in present:
            item = item.annotated(
                BOXES, self._boxes(values["boxes"], values.get("box_labels"), where)
            )
        return item

    def restore(self, item: Item, index: Index, number: int) -> Item | Skip:
        """A packed dataset's sample, with what that dataset knows of it."""
        geometry = packed.Geometry.of(index.manifest)
        if self._datasets.get(index.store.location) != geometry:
            self._datasets[index.store.location] = geometry
            if not self._given:
                self._box_classes.grow(geometry.box_classes)
            named = bool(self._box_classes and not self._given)
            self._expected = set(packed.common_annotations(self._datasets, named))
        if index.manifest.original_sizes:
            block, row = divmod(number, SIZES_PER_BLOCK)
            height, width = self._sizes(index, block)[row].tolist()
            item = replace(item, original_size=(height, width))
        return geometry.restore(item, self._box_classes)

    def _boxes(self, boxes: Any, labels: Any, where: str) -> Boxes:
        try:
            corners = np.array(objects.plain(boxes), np.float64)
        except (TypeError, ValueError, OverflowError):
            corners = np.zeros(1)
        if corners.shape != (0,) and corners.shape[1:] != (4,):
            raise UsageError(f"{where} has boxes that are not K,4 numbers: x1, y1, x2, y2.")
        corners = corners.reshape(-1, 4)
        labels = [] if labels is None else objects.plain(labels)
        if not isinstance(labels, list) or len(labels) != len(corners):
            raise UsageError(
                f"{where} has {len(corners):,} boxes, and needs a list of as many 'box_labels'."
            )
        # torchvision's BoundingBoxes know their form, and the size that they were drawn on.
        form = getattr(getattr(boxes, "format", None), "name", "XYXY")
        if form == "CXCYWH":
            corners[:, :2] -= corners[:, 2:] / 2
        if form != "XYXY":
            corners[:, 2:] += corners[:, :2]
        canvas = getattr(boxes, "canvas_size", None)
        checked = [
            each if each and isinstance(each, str) else self._given.number(each, where)
            for each in labels
        ]
        return Boxes(corners.tolist(), checked, canvas and (canvas[1], canvas[0]))


def _overlay(key: str, value: Any, where: str) -> Overlay:
    noun, name, upright = noun_of(key), objects.file_name(value), bool(objects.orientation(value))
    try:
        if isinstance(value, Image.Image) and key == MASK:
            with failures_as_bad_image():
                value = np.asarray(ImageOps.exif_transpose(value))
        if objects.is_array(value):
            data = _mask_file(value, where) if key == MASK else _array_file(value, noun, where)
            return Overlay(data, upright=upright)
        if objects.is_file_record(value) and not any(value.values()):
            raise Unreadable("it is missing")
        return Overlay(objects.image_bytes(value, where, f"a {noun}"), name, upright)
    except (BadImage, Unreadable) as problem:
        raise Unreadable(f"its {noun} {name}".rstrip() + f": {problem}") from None


def _array_file(array: Any, noun: str, where: str) -> bytes:
    values = for_numpy(to_numpy(array))
    if not is_picture(values):
        raise UsageError(
            f"{where} has a {noun} of {values.dtype} in the shape {values.shape}. Give H,W or "
            "H,W,C or C,H,W numbers."
        )
    return encode_array(values)


def _mask_file(array: Any, where: str) -> bytes:
    is_tensor = hasattr(array, "detach")
    values = np.asarray(array.detach().cpu() if is_tensor else array)
    if values.ndim == 3 and len(values) == 1 and (is_tensor or values.shape[2] > 4):
        values = values[0]
    channels_last = values.ndim == 3 and values.shape[2] <= 4 and not is_tensor
    if (
        not (values.ndim == 2 or channels_last)
        or not values.size
        or values.dtype.kind not in "biuf"
    ):
        raise UsageError(
            f"{where} has a mask of {values.dtype} in the shape {tuple(array.shape)}. Give H,W "
            "whole numbers: one for each pixel's class or instance."
        )
    return encode_mask(as_numbers(values), level=1)
