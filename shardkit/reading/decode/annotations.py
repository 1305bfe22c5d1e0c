"""Members that follow their picture's geometry, made on CPU threads from the same programs."""

import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkit.format import tar
from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask, mask_shape
from shardkit.imaging.annotations import move_boxes, move_mask
from shardkit.imaging.augment.programs import shape_of, value_counts
from shardkit.reading import threads
from shardkit.reading.decode.cpu import BATCHES_HELD
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Decoder,
    Encoded,
    Outputs,
    hand_over,
)
from shardkit.reading.memory import Recycler
from shardkit.reading.options import BatchSpec

_PIXELS_PER_CALL = 1 << 19


class AnnotationDecoder(Decoder):
    def __init__(self, spec: BatchSpec, thread_count: int, mask_type: type = np.int64) -> None:
        self.spec, self.threads = spec, thread_count
        self.pool, self.seconds = threads.ThreadPool("annotate", thread_count), 0.0
        self._mask_type: np.dtype = np.dtype(mask_type)
        each_pixel = spec.largest_batch * self._mask_type.itemsize
        self._recyclers = [
            Recycler(each_pixel * math.prod(shape or ()), BATCHES_HELD) for shape in spec.shapes
        ]

    def begin(self, count: int) -> BatchBuilder:
        tracks: list[_Track] = []
        if self.spec.masks:
            tracks.append(_MaskTrack(self.spec, count, self._mask_type, self._recyclers))
        if self.spec.boxes:
            tracks.append(_BoxTrack(self.spec, count))
        return _AnnotationBuilder(self, tracks)

    def busy_seconds(self) -> float:
        return self.seconds / self.threads

    def close(self) -> None:
        self.pool.close()
        for each in self._recyclers:
            each.clear()


class _Annotated(NamedTuple):
    row: int  # in its batch
    number: int
    size: tuple[int, int]  # of its stored picture
    members: dict[str, bytes]
    programs: list[np.void]  # for each view


class _Ragged(NamedTuple):
    """All samples' rows in one array, so that they upload as one."""

    values: Any
    edges: np.ndarray

    def by_sample(self) -> list[Any]:
        return [self.values[start:stop] for start, stop in itertools.pairwise(self.edges.tolist())]


class _Track(ABC):
    """One member of all of a batch's samples, and the outputs that are made of it."""

    member: str

    def expect(self, part: Encoded) -> int:
        """Make room for the next samples. Says how many are worth one call on a thread."""
        return len(part)

    @abstractmethod
    def move(self, sample: _Annotated, data: bytes) -> None:
        """Runs on any thread. Raises ValueError for a bad member."""

    @abstractmethod
    def outputs(self, view: int) -> Outputs: ...


class _AnnotationBuilder(BatchBuilder):
    def __init__(self, decoder: AnnotationDecoder, tracks: list[_Track]) -> None:
        self._decoder, self._tracks, self._added = decoder, tracks, 0
        self._calls: list[threads.Call[None]] = []

    def add(self, part: Encoded) -> None:
        wanted, samples = [track.member for track in self._tracks], []
        for row, size in enumerate(part.tasks[["height", "width"]].tolist()):
            try:
                members = tar.read_fields(part.span(row), wanted)
            except ValueError:  # the picture's decoder says so, by the checksum
                members = {}
            number, programs = int(part.indices[row]), [each[row] for each in part.programs]
            samples.append(_Annotated(self._added + row, number, size, members, programs))
        self._added += len(samples)
        step = min(track.expect(part) for track in self._tracks)
        for first in range(0, len(samples), step):
            call = functools.partial(self._work, samples[first : first + step])
            self._calls.append(self._decoder.pool.submit(call))

    def wait(self, seconds: float) -> bool:
        return threads.wait_for(self._calls, seconds)

    def result(self) -> Outputs:
        return self.unpack(self.packed())

    def packed(self) -> Outputs:
        for call in self._calls:
            call.result()
        found: Outputs = {}
        for view, track in itertools.product(range(len(self._decoder.spec.shapes)), self._tracks):
            for name, value in track.outputs(view).items():
                found.setdefault(name, []).append(value)
        return found

    def unpack(self, packed: Outputs) -> Outputs:
        found = {}
        for name, views in packed.items():
            views = [each.by_sample() if isinstance(each, _Ragged) else each for each in views]
            found[name] = views if self._decoder.spec.has_views else views[0]
        return found

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    def _work(self, samples: list[_Annotated]) -> None:
        started = time.perf_counter()
        for sample in samples:
            try:
                for track in self._tracks:
                    track.move(sample, sample.members.pop(track.member, b""))
            except ValueError as error:
                raise BadSample(sample.number, str(error)) from error
        self._decoder.seconds += time.perf_counter() - started


class _MaskTrack(_Track):
    member = MASK

    def __init__(
        self, spec: BatchSpec, count: int, dtype: np.dtype, recyclers: Sequence[Recycler]
    ) -> None:
        self._spec, self._count, self._dtype, self._recyclers = spec, count, dtype, recyclers
        # For each view: a list where sizes differ, else a stack, once its bucket is known.
        self._masks: list[Any] = [None if shape else [] for shape in spec.shapes]

    def expect(self, part: Encoded) -> int:
        for view, programs in enumerate(part.programs):
            if self._masks[view] is None:
                self._masks[view] = self._stack(view, shape_of(programs[0]))
            elif not self._spec.shapes[view]:
                self._masks[view] += [np.empty(shape_of(each), self._dtype) for each in programs]
        pixels = sum(int(value_counts(each).max()) // 3 for each in part.programs)
        return max(_PIXELS_PER_CALL // pixels, 1)

    def move(self, sample: _Annotated, data: bytes) -> None:
        if (shape := mask_shape(data)) != sample.size:
            raise ValueError(
                f"its mask has the shape {shape} and its image {sample.size}. Pack it again, so "
                "that both are resized"
            )
        mask = decode_mask(data)
        for program, masks in zip(sample.programs, self._masks, strict=True):
            move_mask(mask, program, self._spec.mask_fill, masks[sample.row])

    def outputs(self, view: int) -> Outputs:
        masks, shape, device = self._masks[view], self._spec.shapes[view], self._spec.device
        if shape is None:
            return {"masks": [hand_over(each, device) for each in masks]}
        return {"masks": hand_over(masks if self._count else self._stack(view, shape), device)}

    def _stack(self, view: int, shape: tuple[int, int]) -> np.ndarray:
        values = self._recyclers[view].take().view(self._dtype)
        return values[: self._count * math.prod(shape)].reshape(-1, *shape)


class _BoxTrack(_Track):
    member = BOXES

    def __init__(self, spec: BatchSpec, count: int) -> None:
        self._spec = spec
        # For each view and sample: the boxes that are kept, and their labels.
        self._kept: list[list[Any]] = [[None] * count for _ in spec.shapes]

    def move(self, sample: _Annotated, data: bytes) -> None:
        boxes, labels = decode_boxes(data)
        views = zip(sample.programs, self._spec.augmentations, self._kept, strict=True)
        for program, augmentation, kept in views:
            moved = move_boxes(boxes, program)
            rows = augmentation.least_box.keeps(moved)
            kept[sample.row] = moved[rows], labels[rows]

    def outputs(self, view: int) -> Outputs:
        nothing = np.empty((0, 4), np.float32), np.empty(0, np.int64)
        boxes, labels = zip(nothing, *self._kept[view], strict=True)
        edges = np.cumsum(list(map(len, labels)))
        return {
            name: _Ragged(hand_over(np.concatenate(rows), self._spec.device), edges)
            for name, rows in (("boxes", boxes), ("box_labels", labels))
        }
