"""What is drawn of a batch: for each sample its views and twins, with labels and texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import UsageError
from shardkit.format.record import NO_LABEL
from shardkit.imaging.drawing import CAPTIONS, Sheet, Tile, label_text, mask_text
from shardkit.imaging.levels import Levels
from shardkit.reading.containers import map_leaves
from shardkit.reading.deliver import Batch
from shardkit.reading.engine import Engine
from shardkit.reading.overlays import is_like
from shardkit.reading.preview.peek import Peek, plan_peek, read_peek
from shardkit.reading.preview.pictures import (
    as_array,
    as_pictures,
    by_sample,
    restored,
    statistics_in,
)
from shardkit.text import byte_size, counted

_TILES, _LEAST_SAMPLES = 32, 4  # by default
_LEAST_SIDE, _MOST_SIDE = 128, 256  # of a picture as it is drawn
_MOST_LABELS = 8


def draw_next_batch(engine: Engine, count: int | None) -> Image.Image:
    spec = engine.spec
    if not (spec.has_images or spec.has_transform):
        raise UsageError(
            "The reader delivers no images, so there is nothing to draw. To see what a dataset "
            "holds, run `shardkit info DATASET --preview sheet.png`."
        )
    peek = plan_peek(engine, count or _TILES)
    if not peek.count:
        return Sheet(1, _LEAST_SIDE).draw([], [_heading(peek, 0)])
    tiles = _BatchTiles(engine, read_peek(engine, peek))
    samples = tiles.samples[: count or max(_TILES // len(tiles.samples[0]), _LEAST_SAMPLES)]
    longest = max(max(tile.pixels.shape[:2]) for sample in samples for tile in sample)
    least = _MOST_SIDE if spec.masks or spec.boxes else _LEAST_SIDE
    side = min(longest * -(-least // longest), _MOST_SIDE)  # a whole multiple keeps pixels even
    columns = 8 if side < _MOST_SIDE else 6
    sheet = Sheet(columns, side, engine.planner.source.box_classes, spec.mask_fill)
    return sheet.draw(samples, [_heading(peek, len(samples)), *tiles.remarks])


def _heading(peek: Peek, shown: int) -> str:
    if peek.size is None:
        return "Not the next batch: the sampler cannot be asked for it without being moved."
    step = peek.position.step
    rank = f", rank {peek.rank}" * (peek.setup.world_size > 1)
    part = f"the first {shown:,} of " * (shown < peek.size)
    return f"Epoch {peek.position.epoch}, step {step:,}{rank}: {part}{counted(peek.size, 'sample')}"


class _BatchTiles:
    def __init__(self, engine: Engine, batch: Batch) -> None:
        self._spec, self._batch, source = engine.spec, batch, engine.planner.source
        self._statistics = statistics_in(engine.decode.function)
        self.samples: list[list[Tile]] = [[] for _ in batch.indices]
        self.remarks: dict[str, None] = {}
        self._texts = [_label_texts(each, source.classes) for each in as_array(batch.labels)]
        for name, values in batch.fields.items():
            self._add_texts(name, values)
        for view in range(len(self._spec.augmentations)):
            self._add_view(view)
        if not self.samples[0]:
            raise UsageError(
                f"`{self._spec.function_name}` returns no picture, so there is nothing to draw: "
                f"{batch}."
            )
        for (first, *_), texts, key in zip(self.samples, self._texts, batch.keys, strict=True):
            first.texts = [*texts, *first.texts]
            first.name += f", {key.rpartition('/')[2]}"

    def _add_view(self, view: int) -> None:
        spec, batch, start = self._spec, self._batch, len(self.samples[0])
        title = f"view {view}" * spec.has_views

        def of_view(values: Any) -> Any:
            return map_leaves(as_array, values[view] if spec.has_views else values)

        stored = Levels.of(spec.native_pixels)
        levels = spec.transform_levels if spec.has_transform else spec.augmentations[view].levels
        is_eight_bit = stored.dtype == "uint8"
        if spec.takes is None:
            self._add_pictures(title, _channels_last(of_view(batch.images)), levels, is_eight_bit)
        else:
            for name, values in by_sample(of_view(batch.images), len(self.samples), title):
                pictures = as_pictures(values, stored.channels)
                if pictures and self.samples[0][start:] and _are_classes(pictures):
                    self._add_masks(name, pictures)
                elif pictures:
                    self._add_pictures(name, pictures, levels, is_eight_bit)
                elif not view:
                    self._add_texts(name, values)
        firsts = [tile for each in self.samples for tile in each[start:][:1]]
        if spec.masks:
            for tile, mask in zip(firsts, of_view(batch.masks), strict=False):
                tile.mask, tile.texts = mask, [mask_text(mask)]
        if spec.boxes:
            boxes = zip(of_view(batch.boxes), of_view(batch.box_labels), strict=True)
            for tile, own_boxes in zip(firsts, boxes, strict=False):
                tile.boxes = own_boxes
        for twin in spec.twins:
            assert twin.form
            name, is_eight_bit = twin.form.name, twin.form.dtype == "uint8"
            pictures = _channels_last(of_view(batch.paired[name]))
            like_image = spec.has_transform and is_like(twin.form, levels)
            own = levels if like_image else twin.levels[view]
            self._add_pictures(f"{title} {name}".strip(), pictures, own, is_eight_bit)

    def _add_pictures(
        self, name: str, pictures: list[np.ndarray], levels: Levels, is_eight_bit: bool
    ) -> None:
        bands, of = pictures[0].shape[2], f" of {name}" * bool(name)
        shown, is_stretched = restored(pictures, levels, is_eight_bit, self._statistics)
        if bands not in (1, 3):
            which = "first three" if bands > 3 else "first"
            self.remarks[f"Shown{of}: the {which} of {bands} bands."] = None
        if is_stretched:
            self.remarks[f"The contrast{of} is stretched, alike for all samples."] = None
        for sample, pixels in zip(self.samples, shown, strict=True):
            size = f"{pixels.shape[1]} x {len(pixels)}"
            sample.append(Tile(pixels, name=f"{name}, {size}" if name else size))

    def _add_masks(self, name: str, masks: list[np.ndarray]) -> None:
        """A function's own, over the picture before them if that has their size."""
        for sample, mask in zip(self.samples, masks, strict=True):
            ground, shape = sample[-1].pixels, (*mask.shape[:2], 3)
            ground = ground if ground.shape == shape else np.zeros(shape, np.uint8)
            sample.append(Tile(ground, [mask_text(mask)], name, mask[..., 0].astype(np.int64)))

    def _add_texts(self, name: str, values: Sequence[Any]) -> None:
        for texts, value in zip(self._texts, values, strict=True):
            if text := _text_of(value):
                line = text if name in CAPTIONS else f"{name}: {text}"
                texts += [line] * (line not in texts)


def _channels_last(pictures: Any) -> list[np.ndarray]:
    return [np.moveaxis(each, 0, 2) for each in pictures]


def _are_classes(pictures: list[np.ndarray]) -> bool:
    """Whole numbers in one plane, too few to be shades of grey."""
    return all(
        each.dtype.kind != "f" and each.shape[2] == 1 and len(np.unique(each)) <= 32
        for each in pictures
    )


def _label_texts(label: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Of a class, a number, several of either, or a weight for each class."""
    if label.ndim and len(label) == len(classes) and np.all((label >= 0) & (label <= 1)):
        heaviest = np.argsort(-label.astype(float), kind="stable")[: np.count_nonzero(label)]
        is_hard = np.all(label[heaviest] == 1)
        parts = [label_text(k, classes) + f" ({label[k]:.2g})" * (not is_hard) for k in heaviest]
    elif label.dtype.kind == "f":
        parts = [f"{each:.4g}" for each in label.ravel()]
    else:
        parts = [label_text(int(each), classes) for each in label.ravel() if each != NO_LABEL]
    return [", ".join(parts[:_MOST_LABELS] + ["…"] * (len(parts) > _MOST_LABELS))] * bool(parts)


def _text_of(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return byte_size(len(value))
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"{value:.4g}" if isinstance(value, np.floating) else str(value)
