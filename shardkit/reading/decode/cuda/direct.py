"""Pictures straight into a slot. The GPU decodes those that it can, and the CPU the rest."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardkit.imaging.augment.programs import Output, value_counts
from shardkit.imaging.cuda.gpu import Gpu
from shardkit.imaging.cuda.rounds import Arena, RoundRunner, arena_size
from shardkit.imaging.levels import Levels
from shardkit.reading.decode.cuda.self_check import SELF_CHECK_BYTES, self_check
from shardkit.reading.decode.cuda.slots import (
    PINNED_BYTES,
    DeviceSlot,
    DeviceSlots,
    SlotBuilder,
    aligned,
)
from shardkit.reading.decode.interface import (
    BATCHES_AHEAD,
    BatchBuilder,
    Decoder,
    Encoded,
    Wait,
    hand_over,
)
from shardkit.reading.decode.pool import DecodePool
from shardkit.reading.options import ReaderOptions

_VALUE_ALIGNMENT = 4  # suits values of any type


class DirectDecoder(Decoder):
    def __init__(self, options: ReaderOptions, open_gpu: Callable[[], Gpu], on_gpu: bool) -> None:
        self.name = "gpu" if on_gpu else "cpu"
        self._options, self.threads = options, options.thread_count()
        count, budget = options.largest_batch, options.gpu_bytes // BATCHES_AHEAD
        images, views = (
            options.images,
            list(zip(options.shapes, options.augmentations, strict=True)),
        )
        self._rooms, sample = [], 0  # in bytes: each view's batch, and all views of one sample
        for shape, augmentation in views:
            pixels = math.prod(shape) if shape else images.max_pixels
            largest = 3 * pixels * augmentation.levels.storage.itemsize
            # Where sizes differ, a batch of nothing but the largest picture is most unlikely.
            room = count * largest if shape else min(count * largest, budget // len(views))
            self._rooms.append(room)
            sample += min(largest, room) + _VALUE_ALIGNMENT
        stored = images.max_height, images.max_width
        sides = [(*(shape or stored), augmentation.operates) for shape, augmentation in views]
        arena = arena_size(options.gpu_bytes, BATCHES_AHEAD * count, images, sides) if on_gpu else 0
        batch = sum(map(aligned, self._rooms))
        pinned = max(min(max(batch, arena // BATCHES_AHEAD), PINNED_BYTES), sample)
        size = aligned(8 * count) + max(batch, SELF_CHECK_BYTES)
        self.slots, self._pool = DeviceSlots(open_gpu, size, pinned), DecodePool(self.threads)
        try:
            if on_gpu:
                self._prepare_rounds(arena)
        except BaseException:
            self.close()
            raise

    def begin(self, count: int) -> BatchBuilder:
        return _Pictures(self.slots.take(), self._pool, self._options, count, self._rooms)

    def busy_seconds(self) -> float:
        in_slots = sum(slot.busy_seconds for slot in self.slots) / BATCHES_AHEAD
        return max(in_slots, self._pool.busy_seconds())

    def stats(self) -> dict[str, Any]:
        return {
            **self.slots.stats(),
            "gpu_images": sum(slot.gpu_images for slot in self.slots),
            "cpu_images": sum(slot.cpu_images for slot in self.slots),
            **({"resize": "cuda"} if self.name == "gpu" else {}),
        }

    def close(self) -> None:
        self.slots.close()
        self._pool.close()

    def _prepare_rounds(self, size: int) -> None:
        owner = next(iter(self.slots))
        arena = Arena(owner.submit(owner.gpu.reserve, size).result())

        def prepare(slot: DeviceSlot) -> None:
            slot.rounds = RoundRunner(slot.gpu, arena, slot.pinned)
            self_check(slot, self._pool, self._options.augmentations[0])

        self.slots.on_each(prepare)


class _Region:
    """One view's part of a slot: its pictures end to end. Places count from the slot's start."""

    def __init__(
        self, start: int, room: int, shape: tuple[int, int] | None, levels: Levels
    ) -> None:
        self.start, self.shape, self.levels = start, shape, levels
        self.item_size = levels.storage.itemsize
        self.end, self.limit = start // self.item_size, (start + room) // self.item_size
        self.shapes: list[np.ndarray] = []
        self.overflow: list[np.ndarray] = []  # the last pictures, if the slot is too small for all

    def fitting(self, programs: np.ndarray) -> int:
        return int(np.cumsum(value_counts(programs)).searchsorted(self.limit - self.end, "right"))

    def take(self, programs: np.ndarray) -> np.ndarray:
        sizes, views = value_counts(programs), programs["view"]
        places = self.end + np.cumsum(sizes) - sizes
        self.end += int(sizes.sum())
        self.shapes.append(np.stack([views["y"]["size"], views["x"]["size"]], 1))
        return places


class _Pictures(SlotBuilder):
    """The slot holds the labels, and then a region for each view."""

    def __init__(
        self,
        slot: DeviceSlot,
        pool: DecodePool,
        options: ReaderOptions,
        count: int,
        rooms: list[int],
    ) -> None:
        super().__init__(slot)
        self._pool, self._has_views, self._count = pool, options.has_views, count
        self._labels = np.empty(0, np.int64)
        self._overflows = False
        self._regions: list[_Region] = []
        start = aligned(8 * count)
        for room, shape, view in zip(rooms, options.shapes, options.augmentations, strict=True):
            self._regions.append(_Region(start, room, shape, view.levels))
            start += aligned(room)

    def add(self, part: Encoded) -> Wait:
        views = list(zip(self._regions, part.programs, strict=True))
        fitting = 0 if self._overflows else min(region.fitting(each) for region, each in views)
        self._overflows = fitting < len(part)
        # A view of one shape always has room, even for a sample whose other views have none.
        places = [region.take(each if region.shape else each[:fitting]) for region, each in views]
        self._labels = np.concatenate([self._labels, part.labels])
        decoded = self._then(self._decode, part, places, fitting)
        if len(self._labels) == self._count:
            self._then(self._slot.send, 0, self._labels.view(np.uint8))
        return decoded

    def _decode(self, part: Encoded, places: list[np.ndarray], fitting: int) -> None:
        slot, total = self._slot, len(part)
        part, overflow = part[:fitting], part[fitting:]
        outputs = [
            Output(programs, len(slot.memory), each[:fitting], region.levels)
            for region, programs, each in zip(self._regions, part.programs, places, strict=True)
        ]
        if slot.rounds:
            # The CPU finds out again what is wrong with a damaged sample, and says so.
            left = slot.rounds.decode(part.buffer, part.tasks, outputs, slot.memory)
            part, outputs = part[left], [output[left] for output in outputs]
        self._decode_on_cpu(part, outputs)
        if len(overflow):
            self._decode_overflow(overflow, [each[fitting:] for each in places])
        slot.cpu_images += len(part) + len(overflow)
        slot.gpu_images += total - len(part) - len(overflow)

    def _decode_on_cpu(self, part: Encoded, outputs: list[Output]) -> None:
        """Through pinned memory, as many at a time as fit in it."""
        pinned = self._slot.pinned.numpy()
        room = len(pinned) - _VALUE_ALIGNMENT * len(outputs)
        while len(part):
            sizes = [value_counts(each.programs) * each.levels.storage.itemsize for each in outputs]
            count = int(np.cumsum(np.sum(sizes, axis=0)).searchsorted(room, "right"))
            staged, copies, start = [], [], 0
            for output, size in zip(outputs, sizes, strict=True):
                output, size, storage = output[:count], size[:count], output.levels.storage
                sources, targets = start + np.cumsum(size) - size, output.places * storage.itemsize
                places = sources // storage.itemsize
                staged.append(Output(output.programs, pinned.view(storage), places, output.levels))
                runs = np.flatnonzero(np.diff(targets - sources, prepend=np.nan))  # of neighbours
                columns = targets[runs], sources[runs], np.add.reduceat(size, runs)
                copies += np.stack(columns, 1).tolist()
                start += -(-int(size.sum()) // _VALUE_ALIGNMENT) * _VALUE_ALIGNMENT
            self._pool.decode_now(part[:count], staged)
            self._slot.upload(copies)
            part, outputs = part[count:], [output[count:] for output in outputs]

    def _decode_overflow(self, part: Encoded, places: list[np.ndarray]) -> None:
        views = zip(self._regions, part.programs, strict=True)
        outputs = [Output.in_new_memory(programs, region.levels) for region, programs in views]
        self._pool.decode_now(part, outputs)
        for region, output, each in zip(self._regions, outputs, places, strict=True):
            if region.shape:
                self._slot.send(int(each[0]) * region.item_size, output.values.view(np.uint8))
            else:
                region.overflow += output.pictures()

    def _copy_out(self) -> tuple[Any, Any]:
        images = [self._copy_view(region) for region in self._regions]
        return images if self._has_views else images[0], self._own_copy(0, self._count, torch.int64)

    def _copy_view(self, region: _Region) -> Any:
        device, dtype = self._slot.gpu.device, getattr(torch, region.levels.dtype)
        values = self._own_copy(region.start, region.end - region.start // region.item_size, dtype)
        if region.shape:
            shape = region.shapes[0][0].tolist() if region.shapes else region.shape  # its bucket's
            return values.view(self._count, *shape, 3).permute(0, 3, 1, 2)
        shapes = [shape for part in region.shapes for shape in part.tolist()]
        pieces = values.split_with_sizes([3 * math.prod(shape) for shape in shapes])
        pictures = [each.view(*shape, 3) for each, shape in zip(pieces, shapes, strict=True)]
        for array in region.overflow:
            pictures.append(hand_over(array, device, bfloat16=dtype == torch.bfloat16).to(device))
        return [each.permute(2, 0, 1) for each in pictures]
