"""Masks and boxes, made on CPU threads beside the pictures, from the same programs."""

import functools
import math
import time
from dataclasses import dataclass
from typing import Any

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
    Wait,
    hand_over,
)
from shardkit.reading.memory import Recycler
from shardkit.reading.options import ReaderOptions

_PIXELS_PER_CALL = 1 << 19


class AnnotationDecoder(Decoder):
    """In place of images it makes a dict for each view, which `unpack` turns into a batch's."""

    def __init__(self, options: ReaderOptions, mask_type: type = np.int64) -> None:
        self.options, self.threads = options, options.thread_count()
        self.pool, self.seconds = threads.ThreadPool("annotate", self.threads), 0.0
        self.mask_type: np.dtype = np.dtype(mask_type)
        each_pixel = options.masks * options.largest_batch * self.mask_type.itemsize
        self.recyclers = [
            Recycler(each_pixel * math.prod(shape or ()), BATCHES_HELD) for shape in options.shapes
        ]

    def begin(self, count: int) -> BatchBuilder:
        return _Annotations(self, count)

    def busy_seconds(self) -> float:
        return self.seconds / self.threads

    def close(self) -> None:
        self.pool.close()
        for each in self.recyclers:
            each.clear()


def unpack(views: list[dict[str, Any]], has_views: bool) -> dict[str, Any]:
    """`Batch`'s attributes. All samples' boxes travel in one array, so that they upload as one."""
    found: dict[str, list[Any]] = {}
    for view in views:
        if "masks" in view:
            found.setdefault("masks", []).append(view["masks"])
        for name in ("boxes", "box_labels") if "boxes" in view else ():
            spans = zip(view["edges"], view["edges"][1:], strict=False)
            found.setdefault(name, []).append([view[name][start:stop] for start, stop in spans])
    return {name: each if has_views else each[0] for name, each in found.items()}


@dataclass
class _Sample:
    number: int
    size: tuple[int, int]
    members: dict[str, bytes]
    programs: list[np.void]  # this and the rest, for each view
    masks: list[np.ndarray]
    boxes: list[tuple[np.ndarray, np.ndarray]]


class _Annotations(BatchBuilder):
    def __init__(self, decoder: AnnotationDecoder, count: int) -> None:
        self._decoder, self._options, self._count = decoder, decoder.options, count
        self._samples: list[_Sample] = []
        self._calls: list[threads.Call[None]] = []
        self._stacks: dict[int, np.ndarray] = {}

    def add(self, part: Encoded) -> Wait:
        options, first = self._options, len(self._samples)
        wanted = [MASK] * options.masks + [BOXES] * options.boxes
        for row, (height, width) in enumerate(part.tasks[["height", "width"]].tolist()):
            try:
                members = tar.read_fields(part.span(row), wanted)
            except ValueError:  # the picture's decoder says so, by the checksum
                members = {}
            programs = [each[row] for each in part.programs]
            masks = [self._room(*each) for each in enumerate(programs) if options.masks]
            number = int(part.indices[row])
            self._samples.append(_Sample(number, (height, width), members, programs, masks, []))
        pixels = sum(int(value_counts(each).max()) // 3 for each in part.programs)
        step = max(_PIXELS_PER_CALL // pixels, 1) if options.masks else len(part)
        for at in range(first, len(self._samples), step):
            call = functools.partial(self._work, self._samples[at : at + step])
            self._calls.append(self._decoder.pool.submit(call))
        return lambda seconds: True

    def wait(self, seconds: float) -> bool:
        return threads.wait_for(self._calls, seconds)

    def result(self) -> tuple[Any, Any]:
        for call in self._calls:
            call.result()
        return [self._view(view) for view in range(len(self._options.shapes))], None

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    def _room(self, view: int, program: np.void) -> np.ndarray:
        """For the next sample's mask."""
        shape = shape_of(program)
        if self._options.shapes[view] is None:
            return np.empty(shape, self._decoder.mask_type)
        room: np.ndarray = self._stack(view, shape)[len(self._samples)]
        return room

    def _stack(self, view: int, shape: tuple[int, int]) -> np.ndarray:
        if view not in self._stacks:
            values = self._decoder.recyclers[view].take().view(self._decoder.mask_type)
            self._stacks[view] = values[: self._count * math.prod(shape)].reshape(-1, *shape)
        return self._stacks[view]

    def _work(self, samples: list[_Sample]) -> None:
        started = time.perf_counter()
        for sample in samples:
            try:
                if self._options.masks:
                    self._move_mask(sample)
                if self._options.boxes:
                    self._move_boxes(sample)
            except ValueError as error:
                raise BadSample(sample.number, str(error)) from error
        self._decoder.seconds += time.perf_counter() - started

    def _move_mask(self, sample: _Sample) -> None:
        data = sample.members.pop(MASK, b"")
        if (shape := mask_shape(data)) != sample.size:
            raise ValueError(
                f"its mask has the shape {shape} and its image {sample.size}. Pack it again, so "
                "that both are resized"
            )
        mask = decode_mask(data)
        for program, out in zip(sample.programs, sample.masks, strict=True):
            move_mask(mask, program, self._options.mask_fill, out)

    def _move_boxes(self, sample: _Sample) -> None:
        boxes, labels = decode_boxes(sample.members.pop(BOXES, b""))
        for program, view in zip(sample.programs, self._options.augmentations, strict=True):
            moved = move_boxes(boxes, program)
            kept = view.least_box.keeps(moved)
            sample.boxes.append((moved[kept], labels[kept]))

    def _view(self, view: int) -> dict[str, Any]:
        options, found = self._options, dict[str, Any]()
        tensor = functools.partial(hand_over, device=options.device)
        if options.masks and (shape := options.shapes[view]):
            found["masks"] = tensor(self._stack(view, shape))
        elif options.masks:
            found["masks"] = [tensor(sample.masks[view]) for sample in self._samples]
        if options.boxes:
            nothing = np.empty((0, 4), np.float32), np.empty(0, np.int64)
            boxes, labels = zip(nothing, *(s.boxes[view] for s in self._samples), strict=True)
            found["boxes"], found["box_labels"] = map(tensor, map(np.concatenate, (boxes, labels)))
            found["edges"] = np.cumsum(list(map(len, labels))).tolist()
        return found
