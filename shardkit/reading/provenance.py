"""Where a batch's pictures come from. Few loops ask, so nothing is worked out until one does."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkit.format.index import SIZES_PER_BLOCK, Index
from shardkit.imaging.annotations import are_flipped, crop_boxes, matrices
from shardkit.reading.contents.composition import Composition
from shardkit.reading.contents.keys import keys_of
from shardkit.reading.decode.interface import Encoded, hand_over
from shardkit.reading.options import BatchSpec

_READS_KEPT = 256  # enough for the chunks of a reader's window
_NO_NUMBERS = np.empty(0, np.int64)
_NAMES = ("keys", "original_sizes", "crop_boxes", "flipped", "matrices", "source_indices")

_block = functools.lru_cache(_READS_KEPT)(Index.block_of_sizes)


class Provenance:
    """A copy or a pickle holds the answers themselves."""

    def __init__(self, source: Composition, spec: BatchSpec) -> None:
        self._source, self._device = source, spec.device
        self._views = len(spec.augmentations) if spec.has_views else None
        self._moved_unseen = spec.moves_annotations  # by the caller's pipeline
        self._numbers, self._has_images = [_NO_NUMBERS], spec.has_images
        self._has_sizes = all(index.manifest.has_images for index in source.indexes)
        self._parts: list[tuple[np.ndarray, tuple[np.ndarray, ...]]] = []

    def add(self, part: Encoded) -> None:
        self._numbers.append(part.indices)
        self._parts.append((part.tasks, part.programs))

    def numbers(self) -> np.ndarray:
        """In a new array."""
        return np.concatenate(self._numbers)

    @functools.cached_property
    def keys(self) -> list[str]:
        return keys_of(self._source, self.numbers())

    @functools.cached_property
    def original_sizes(self) -> Any:
        return hand_over(self._originals.copy(), self._device) if self._has_sizes else None

    @functools.cached_property
    def source_indices(self) -> Any:
        numbers = self.numbers()
        for _, rows, samples in self._source.by_component(self.numbers()):
            numbers[rows] = samples
        return hand_over(numbers, self._device)

    @functools.cached_property
    def crop_boxes(self) -> Any:
        return self._in_originals(crop_boxes, (4,))

    @functools.cached_property
    def matrices(self) -> Any:
        return None if self._moved_unseen else self._in_originals(matrices, (3, 3))

    @functools.cached_property
    def flipped(self) -> Any:
        def of_view(view: int) -> np.ndarray:
            flips = [are_flipped(programs[view]) for _, programs in self._parts]
            return np.concatenate([np.empty(0, bool), *flips])

        return self._by_view(of_view)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _NAMES}

    @functools.cached_property
    def _originals(self) -> np.ndarray:
        return _original_sizes(self._source, self.numbers())

    def _in_originals(self, function: Callable[..., np.ndarray], shape: tuple[int, ...]) -> Any:
        """`function` takes programs, and their pictures' stored and original sizes."""

        def of_view(view: int) -> np.ndarray:
            found, first = [np.empty((0, *shape), np.float32)], 0
            for tasks, programs in self._parts:
                stored = np.column_stack([tasks["height"], tasks["width"]])
                originals = self._originals[first : first + len(tasks)]
                found.append(function(programs[view], stored, originals))
                first += len(tasks)
            return np.concatenate(found)

        return self._by_view(of_view)

    def _by_view(self, of_view: Any) -> Any:
        if not self._has_images:
            return None
        found = [hand_over(of_view(view), self._device) for view in range(self._views or 1)]
        return found if self._views else found[0]


def _original_sizes(source: Composition, numbers: np.ndarray) -> np.ndarray:
    sizes = np.empty((len(numbers), 2), np.int64)
    for index, rows, samples in source.by_component(numbers):
        places = (divmod(sample, SIZES_PER_BLOCK) for sample in samples.tolist())
        sizes[rows] = [_block(index, block)[row] for block, row in places]
    return sizes
