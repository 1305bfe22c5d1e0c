"""Members that follow their picture's geometry, made on CPU threads from the same programs."""

import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from shardkit.format import tar
from shardkit.format.annotations import BOXES, decode_boxes, decode_mask
from shardkit.format.paired import twin_name
from shardkit.imaging import planes
from shardkit.imaging.annotations import cut_to_fit, move_boxes, only_geometry
from shardkit.imaging.augment.programs import Output, shape_of, value_counts
from shardkit.imaging.augment.run import run_programs
from shardkit.imaging.levels import Levels
from shardkit.imaging.paired import decode_part
from shardkit.reading import threads
from shardkit.reading.decode.cpu import BATCHES_HELD, channels_first
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Decoder,
    Encoded,
    Outputs,
    Wait,
    hand_over,
)
from shardkit.reading.memory import Recycler
from shardkit.reading.options import BatchSpec
from shardkit.reading.overlays import OverlaySpec

_PIXELS_PER_CALL = 1 << 19
_FIRST = np.zeros(1, np.int64)


class AnnotationDecoder(Decoder):
    def __init__(self, spec: BatchSpec, thread_count: int, mask_type: type = np.int64) -> None:
        self.spec, self.threads = spec, thread_count
        self.pool, self.seconds = threads.ThreadPool("annotate", thread_count), 0.0
        self._memory = [
            [_OverlayMemory(spec, overlay, view, mask_type) for view in range(len(spec.shapes))]
            for overlay in [OverlaySpec.of_mask(spec.mask_fill)] * spec.masks + spec.twins
        ]

    def begin(self, count: int) -> BatchBuilder:
        tracks: list[_Track] = [_OverlayTrack(each, count) for each in self._memory]
        if self.spec.boxes:
            tracks.append(_BoxTrack(self.spec, count))
        return _AnnotationBuilder(self, tracks)

    def busy_seconds(self) -> float:
        return self.seconds / self.threads

    def close(self) -> None:
        self.pool.close()
        for each in itertools.chain(*self._memory):
            each.recycler.clear()


class _Annotated(NamedTuple):
    row: int  # in its batch
    number: int
    size: tuple[int, int]  # of its stored picture
    span: memoryview  # the picture's decoder checks it before the batch is delivered
    programs: list[np.void]  # for each view

    def member(self, *names: str) -> memoryview:
        """The one of these that is not empty, or an empty one. Raises ValueError."""
        for name, start, size in tar.members(self.span):
            if size and tar.split_name(name)[1] in names:
                return self.span[start : start + size]
        return self.span[:0]


class _Ragged(NamedTuple):
    """All samples' rows in one array, so that they upload as one."""

    values: Any
    edges: np.ndarray

    def by_sample(self) -> list[Any]:
        return [self.values[start:stop] for start, stop in itertools.pairwise(self.edges.tolist())]


class _Track(ABC):
    """One member of all of a batch's samples, and the outputs that are made of it."""

    def expect(self, part: Encoded) -> int:
        """Make room for the next samples. Says how many are worth one call on a thread."""
        return len(part)

    @abstractmethod
    def move(self, sample: _Annotated) -> None:
        """Runs on any thread. Raises ValueError for a bad member."""

    @abstractmethod
    def outputs(self, view: int) -> Outputs: ...


class _AnnotationBuilder(BatchBuilder):
    def __init__(self, decoder: AnnotationDecoder, tracks: list[_Track]) -> None:
        self._decoder, self._tracks, self._added = decoder, tracks, 0
        self._calls: list[threads.Call[None]] = []

    def add(self, part: Encoded) -> Wait:
        samples = []
        for row, size in enumerate(part.tasks[["height", "width"]].tolist()):
            number, programs = int(part.indices[row]), [each[row] for each in part.programs]
            samples.append(_Annotated(self._added + row, number, size, part.span(row), programs))
        self._added += len(samples)
        step, calls = min(track.expect(part) for track in self._tracks), []
        for first in range(0, len(samples), step):
            call = functools.partial(self._work, samples[first : first + step])
            calls.append(self._decoder.pool.submit(call))
        self._calls += calls
        return functools.partial(threads.wait_for, calls)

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
        found: Outputs = {"paired": {}}
        for name, views in packed.items():
            views = [each.by_sample() if isinstance(each, _Ragged) else each for each in views]
            into, key = (found["paired"], twin) if (twin := twin_name(name)) else (found, name)
            into[key] = views if self._decoder.spec.has_views else views[0]
        return found

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    def _work(self, samples: list[_Annotated]) -> None:
        started = time.perf_counter()
        for sample in samples:
            try:
                for track in self._tracks:
                    track.move(sample)
            except ValueError as error:
                raise BadSample(sample.number, str(error)) from error
        self._decoder.seconds += time.perf_counter() - started


class _OverlayMemory:
    """Where one view's batches of an overlay come from."""

    def __init__(self, spec: BatchSpec, overlay: OverlaySpec, view: int, mask_type: type) -> None:
        self.overlay, self.shape, self._device = overlay, spec.shapes[view], spec.device
        self.levels = overlay.levels[view] if overlay.levels else None
        self.dtype = self.levels.storage if self.levels else np.dtype(mask_type)
        values = spec.largest_batch * math.prod(overlay.shape(*self.shape or (0, 0)))
        self.recycler = Recycler(values * self.dtype.itemsize, BATCHES_HELD)

    def take(self, count: int, size: tuple[int, int]) -> np.ndarray:
        values, shape = self.recycler.take().view(self.dtype), self.overlay.shape(*size)
        return values[: count * math.prod(shape)].reshape(-1, *shape)

    def hand_over(self, values: np.ndarray) -> Any:
        if self.levels:
            return channels_first(values, self.levels, self._device)
        return hand_over(values, self._device)


class _OverlayTrack(_Track):
    def __init__(self, views: list[_OverlayMemory], count: int) -> None:
        self._views, self._count, self._overlay = views, count, views[0].overlay
        self._scale = self._overlay.shape(1, 1)[0]
        # For each view: a list where sizes differ, else a stack, once its bucket is known.
        self._pictures: list[Any] = [None if view.shape else [] for view in views]
        # For each sample: the rows and columns that it needs, and each view's program for those.
        self._plans: list[tuple[list[list[int]], list[np.ndarray]]] = []

    def expect(self, part: Encoded) -> int:
        overlay = self._overlay
        for number, (view, programs) in enumerate(zip(self._views, part.programs, strict=True)):
            if self._pictures[number] is None:
                self._pictures[number] = view.take(self._count, shape_of(programs[0]))
            elif not view.shape:
                shapes = (overlay.shape(*shape_of(each)) for each in programs)
                self._pictures[number] += [np.empty(shape, view.dtype) for shape in shapes]
        views = [planes.zoomed(only_geometry(each), self._scale) for each in part.programs]
        if overlay.interpolation:
            views = [planes.filtered_by(each, overlay.interpolation) for each in views]
        for row, needed in enumerate(cut_to_fit(views).tolist()):
            self._plans.append((needed, [each[row : row + 1] for each in views]))
        pixels = sum(int(value_counts(each).max()) // 3 for each in views)
        return max(_PIXELS_PER_CALL // pixels, 1)

    def move(self, sample: _Annotated) -> None:
        form, data = self._overlay.form, sample.member(*self._overlay.members)
        ((top, bottom), (left, right)), programs = self._plans[sample.row]
        outs = [pictures[sample.row] for pictures in self._pictures]
        if form:
            pixels = decode_part(form, data, sample.size, range(top, bottom), range(left, right))
        else:
            pixels = decode_mask(data, sample.size)[top:bottom, left:right]
        views = zip(programs, outs, (view.levels for view in self._views), strict=True)
        if form and form.is_rgb:
            outputs = [
                Output(p, out.reshape(-1), _FIRST, levels or Levels()) for p, out, levels in views
            ]
            run_programs(pixels, outputs)
        else:
            for (program,), out, levels in views:
                planes.move(pixels, program, out, fill=self._overlay.fill, levels=levels)

    def outputs(self, view: int) -> Outputs:
        memory, pictures = self._views[view], self._pictures[view]
        if memory.shape is None:
            return {self._overlay.output: list(map(memory.hand_over, pictures))}
        stack = pictures if self._count else memory.take(0, memory.shape)
        return {self._overlay.output: memory.hand_over(stack)}


class _BoxTrack(_Track):
    def __init__(self, spec: BatchSpec, count: int) -> None:
        self._spec = spec
        # For each view and sample: the boxes that are kept, and their labels.
        self._kept: list[list[Any]] = [[None] * count for _ in spec.shapes]

    def move(self, sample: _Annotated) -> None:
        boxes, labels = decode_boxes(sample.member(BOXES))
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
