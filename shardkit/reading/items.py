"""A Dataset's (tensor, label) items, which the reader's stages make on the caller's own thread.

Nothing but spare memory lasts from one call to the next. So there is no thread or file to survive a
fork, and a pipeline that is changed in place takes effect at once, as a torchvision transform does.
"""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.augment.programs import Output, value_counts
from shardkit.imaging.levels import Levels
from shardkit.plan.order import Window
from shardkit.reading.containers import map_leaves
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.interface import BadSample, Encoded, hand_over
from shardkit.reading.decode.pool import DecodePool
from shardkit.reading.decode.transform.results import Leaf, as_given, take_apart
from shardkit.reading.fetch import Fetcher, WindowSlot
from shardkit.reading.functions import Takes
from shardkit.reading.memory import Recycler
from shardkit.reading.options import MASK_FILL, BatchSpec
from shardkit.reading.stats import Meter
from shardkit.reading.views import with_views
from shardkit.storage.waiting import Opening

NATIVE_ARGUMENTS = ("crop", "augment", "views", "normalize", "dtype", "channels")
_SMALLEST_RECYCLED = 1 << 20


class ItemMemory(threading.local):
    """For each view, the last call's memory, which is used again once its items are gone."""

    def __init__(self) -> None:
        self._recyclers: dict[int, tuple[int, Recycler]] = {}

    def take(self, view: int, size: int) -> np.ndarray:
        if size < _SMALLEST_RECYCLED:
            return np.empty(size, np.uint8)
        known = self._recyclers.get(view)
        if known is None or not size <= known[0] <= 2 * size:
            known = self._recyclers[view] = size, Recycler(size, keep=1)
        return known[1].take()[:size]

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemMemory, ()


@dataclass
class ItemMaker:
    """It checks its arguments when it is made."""

    source: Composition
    arguments: dict[str, Any]  # by the names in NATIVE_ARGUMENTS
    transform: Callable[[Any], Any] | None
    target_transform: Callable[[Any], Any] | None
    memory: ItemMemory
    upscale: bool

    def __post_init__(self) -> None:
        if importlib.util.find_spec("torch") is None:
            raise UsageError(
                "With `crop`, `augment`, `views`, `normalize`, `dtype` or `channels`, a Dataset "
                "gives tensors, so it needs PyTorch. Install it, or use a Reader for NumPy arrays."
            )
        self._spec = BatchSpec(
            self.source,
            Opening(None),
            batch_size=1,
            max_pixels=None,
            layout="NCHW",
            masks=False,
            mask_fill=MASK_FILL,
            boxes=False,
            device="cpu",
            takes=None if self.transform is None else Takes.IMAGE,
            upscale=self.upscale,
            transform=self.transform,
            **self.arguments,
        )

    def items(self, numbers: list[int]) -> list[tuple[Any, Any]]:
        from shardkit.reading.collating import recycle_if_in_worker

        recycle_if_in_worker()
        found = []
        for part in self._fetch(numbers) if numbers else ():
            views = self._decode(part)
            for number, label, *pictures in zip(
                part.indices.tolist(), part.labels.tolist(), *views, strict=True
            ):
                try:
                    found.append((self._image(pictures), self._label(number, label)))
                except Exception as error:  # which keeps its type, as with ImageFolder
                    error.add_note(f"A transform failed on {self.source.describe(number)}.")
                    raise
        return found

    def _fetch(self, numbers: list[int]) -> list[Encoded]:
        import torch

        source, selection = self.source, self.source.selection
        # Each copy of a sample has draws of its own, so a random copy is a fresh draw.
        copies = torch.randint(2**62 // selection.count, (len(numbers),), device="cpu").numpy()
        stored = selection.stored(source.places_of(np.array(numbers)))
        window = Window.of(0, stored, copies, scattered=True)
        with contextlib.closing(Fetcher(source.indexes, True, Meter(), ahead=False)) as fetcher:
            fetched = fetcher.fetch(window, WindowSlot(sys.maxsize))
        return list(with_views(fetched, source, self._spec.augmentations))

    def _decode(self, part: Encoded) -> list[list[Any]]:
        """For each view, each sample's tensor; or what a transform is given."""
        outputs = [self._output(view, programs) for view, programs in enumerate(part.programs)]
        try:
            DecodePool(0).decode_now(part, outputs)
        except BadSample as error:
            raise self.source.sample_error(error.index, error.cause) from error.__cause__
        if self.transform is None:
            return [_channels_first(output) for output in outputs]
        return [[as_given(each, out.levels) for each in out.pictures()] for out in outputs]

    def _output(self, view: int, programs: np.ndarray) -> Output:
        """With room for one more picture before the first."""
        levels = self._spec.augmentations[view].levels
        sizes = value_counts(programs, levels.channels)
        ends = sizes.max() + np.cumsum(sizes)
        values = self.memory.take(view, int(ends[-1]) * levels.storage.itemsize)
        return Output(programs, values.view(levels.storage), ends - sizes, levels)

    def _image(self, views: list[Any]) -> Any:
        if self.transform is not None:
            views = [_as_tensors(self.transform(v), self._spec.transform_levels) for v in views]
        return views if self._spec.has_views else views[0]

    def _label(self, number: int, label: int) -> Any:
        own = label if self.source.given_labels is None else self.source.given_label(number)
        return own if self.target_transform is None else self.target_transform(own)


def _channels_first(output: Output) -> list[Any]:
    """Contiguous tensors. Each moves into the room before it, which is still in the cache."""
    pictures, values, tensors, start = output.pictures(), output.values, [], 0
    if len(pictures) == 1:  # it would keep twice its size alive
        values = np.empty(pictures[0].size, values.dtype)
    for pixels in pictures:
        planes = values[start : start + pixels.size].reshape(-1, *pixels.shape[:2])
        planes[...] = pixels.transpose(2, 0, 1)
        tensors.append(hand_over(planes, "cpu", bfloat16=output.levels.dtype == "bfloat16"))
        start += pixels.size
    return tensors


def _as_tensors(result: Any, levels: Levels) -> Any:
    """A transform's result as a Reader would deliver it."""
    outline, _, arrays = take_apart(result, levels, as_tensors=True)

    def tensor(leaf: Any) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        values = np.require(arrays[leaf.number], requirements="W")
        return leaf.deliver(values, "cpu").contiguous()

    return map_leaves(tensor, outline)
