"""Pictures straight into a slot. The GPU decodes those that it can, and the CPU the rest.

Each batch borrows what it needs of `gpu_bytes`, so large ones take turns. One that needs more, or
uploads more than the pinned buffer holds, takes several rounds. The CPU gets a picture that does
not fit alone (up to about 10 bytes a pixel of its crop), and any that is damaged or irregular.

With mixed sizes and no crop, a slot has at most its share of `gpu_bytes`. Pictures beyond that are
decoded on the CPU and copied by `next()`, which is slower.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from shardkit.imaging.augment.programs import Output, shape_of, value_counts
from shardkit.imaging.cuda.gpu import Gpu
from shardkit.imaging.cuda.rounds import Arena, RoundRunner, arena_size
from shardkit.imaging.levels import Levels
from shardkit.reading.decode.cuda.self_check import self_check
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
    Outputs,
    Wait,
    hand_over,
)
from shardkit.reading.decode.pool import DecodePool
from shardkit.reading.options import BatchSpec

GPU_BATCHES_AHEAD = 4  # each has a thread that stages it, which is most of the host's work

_VALUE_ALIGNMENT = 4  # suits values of any type


class DirectDecoder(Decoder):
    def __init__(
        self,
        spec: BatchSpec,
        threads: int,
        gpu_bytes: int,
        open_gpu: Callable[[], Gpu],
        on_gpu: bool,
    ) -> None:
        self.name = "gpu" if on_gpu else "cpu"
        self._spec, self.threads = spec, threads
        ahead = self.batches_ahead = GPU_BATCHES_AHEAD if on_gpu else BATCHES_AHEAD
        count, budget = spec.largest_batch, gpu_bytes // ahead
        images, views = spec.stored, list(zip(spec.shapes, spec.augmentations, strict=True))
        self._regions: list[_Region] = []
        batch = sample = 0  # in bytes, for all views
        for shape, augmentation in views:
            pixels = math.prod(shape) if shape else images.max_pixels
            largest = augmentation.levels.channels * pixels * augmentation.levels.storage.itemsize
            # Where sizes differ, a batch of nothing but the largest picture is most unlikely.
            room = count * largest if shape else min(count * largest, budget // len(views))
            self._regions.append(_Region.of(batch, room, shape, augmentation.levels))
            batch += aligned(room)
            sample += min(largest, room) + _VALUE_ALIGNMENT
        stored = images.max_height, images.max_width
        sides = [(*(shape or stored), augmentation.operates) for shape, augmentation in views]
        arena = arena_size(gpu_bytes, ahead * count, images, sides) if on_gpu else 0
        pinned = max(min(max(batch, arena // ahead), PINNED_BYTES), sample)
        self.slots, self._pool = DeviceSlots(open_gpu, ahead, pinned), DecodePool(self.threads)
        try:
            if on_gpu:
                self._prepare_rounds(arena)
            for slot in self.slots:
                with slot.gpu.selected():
                    slot.renew(batch)
        except BaseException:
            self.close()
            raise

    def begin(self, count: int) -> BatchBuilder:
        return _Pictures(self.slots.take(), self._pool, self._regions, self._spec.has_views, count)

    def busy_seconds(self) -> float:
        in_slots = sum(slot.busy_seconds for slot in self.slots) / self.batches_ahead
        return max(in_slots, self._pool.busy_seconds())

    def stats(self) -> dict[str, Any]:
        return {
            **self.slots.stats(),
            "gpu_images": sum(slot.gpu_images for slot in self.slots),
            "cpu_images": sum(slot.cpu_images for slot in self.slots),
        }

    def close(self) -> None:
        self.slots.close()
        self._pool.close()

    def _prepare_rounds(self, size: int) -> None:
        owner = next(iter(self.slots))
        arena = Arena(owner.submit(owner.gpu.reserve, size).result())

        def prepare(slot: DeviceSlot) -> None:
            slot.rounds = RoundRunner(slot.gpu, arena, slot.pinned)
            self_check(slot, self._pool, self._spec.augmentations[0])

        self.slots.on_each(prepare)


class _Region(NamedTuple):
    """One view's part of a slot. Places count values, from the slot's start."""

    start: int
    limit: int
    shape: tuple[int, int] | None
    levels: Levels
    dtype: torch.dtype

    @classmethod
    def of(cls, byte: int, room: int, shape: tuple[int, int] | None, levels: Levels) -> Self:
        dtype = getattr(torch, levels.dtype)
        return cls(byte // dtype.itemsize, (byte + room) // dtype.itemsize, shape, levels, dtype)


class _StackedInSlot:
    """Pictures of one shape, end to end in a region that has room for all."""

    def __init__(self, region: _Region, shape: tuple[int, int]) -> None:
        self.region, self.end, self._shape = region, region.start, shape

    def fitting(self, programs: np.ndarray) -> int:
        return len(programs)

    def take(self, programs: np.ndarray, fitting: int) -> np.ndarray:
        height, width = self._shape = shape_of(programs[0])  # its bucket's
        first, size = self.end, self.region.levels.channels * height * width
        self.end += size * len(programs)
        return np.arange(first, self.end, size)

    def images(self, values: Tensor) -> Tensor:
        (height, width), channels = self._shape, self.region.levels.channels
        size = channels * height * width
        return values.as_strided(
            (values.numel() // size, channels, height, width), (size, 1, channels * width, channels)
        )


class _ListedInSlot:
    """Pictures of any shapes, end to end in a region as far as they fit."""

    def __init__(self, region: _Region) -> None:
        self.region, self.end = region, region.start
        self.overflow: list[np.ndarray] = []  # the rest
        self._shapes: list[tuple[int, int]] = []
        self._channels = region.levels.channels

    def fitting(self, programs: np.ndarray) -> int:
        room = self.region.limit - self.end
        return int(np.cumsum(value_counts(programs, self._channels)).searchsorted(room, "right"))

    def take(self, programs: np.ndarray, fitting: int) -> np.ndarray:
        sizes, views = value_counts(programs[:fitting], self._channels), programs["view"][:fitting]
        places = self.end + np.cumsum(sizes) - sizes
        self.end += int(sizes.sum())
        self._shapes += zip(views["y"]["size"].tolist(), views["x"]["size"].tolist(), strict=True)
        return places

    def images(self, values: Tensor) -> list[Tensor]:
        shapes = [(*shape, self._channels) for shape in self._shapes]
        pieces = values.split_with_sizes(list(map(math.prod, shapes)))
        pictures = [each.view(shape) for each, shape in zip(pieces, shapes, strict=True)]
        device, bfloat16 = values.device, values.dtype == torch.bfloat16
        for array in self.overflow:
            pictures.append(hand_over(array, device, bfloat16=bfloat16).to(device))
        return [each.permute(2, 0, 1) for each in pictures]


class _Pictures(SlotBuilder):
    def __init__(
        self,
        slot: DeviceSlot,
        pool: DecodePool,
        regions: list[_Region],
        has_views: bool,
        count: int,
    ) -> None:
        super().__init__(slot)
        self._pool, self._has_views = pool, has_views
        self._views = [
            _StackedInSlot(each, each.shape) if each.shape else _ListedInSlot(each)
            for each in regions
        ]
        self._labels, self._added = np.empty(count, np.int64), 0
        self._overflows = False
        if not count:
            self._then(lambda: None)

    def add(self, part: Encoded) -> Wait:
        views, count = list(zip(self._views, part.programs, strict=True)), len(part)
        fitting = 0 if self._overflows else min(view.fitting(each) for view, each in views)
        self._overflows = fitting < count
        places = [view.take(each, fitting) for view, each in views]
        self._labels[self._added : self._added + count] = part.labels
        self._added += count
        if not self._overflows:
            return self._then(self._decode, part, places)
        self._then(self._decode, part[:fitting], [each[:fitting] for each in places])
        return self._then(self._decode_overflow, part[fitting:], [at[fitting:] for at in places])

    def _decode(self, part: Encoded, places: list[np.ndarray]) -> None:
        slot, total = self._slot, len(part)
        outputs = [
            Output(programs, slot.size, each, view.region.levels)
            for view, programs, each in zip(self._views, part.programs, places, strict=True)
        ]
        on_cpu = total
        if slot.rounds:
            # The CPU finds out again what is wrong with a damaged sample, and says so.
            left = slot.rounds.decode(part.buffer, part.tasks, outputs, slot.memory)
            if on_cpu := int(np.count_nonzero(left)):
                part, outputs = part[left], [output[left] for output in outputs]
        if on_cpu:
            self._decode_on_cpu(part, outputs)
        slot.cpu_images += on_cpu
        slot.gpu_images += total - on_cpu

    def _decode_on_cpu(self, part: Encoded, outputs: list[Output]) -> None:
        """Through pinned memory, as many at a time as fit in it."""
        pinned = self._slot.pinned.numpy()
        room = len(pinned) - _VALUE_ALIGNMENT * len(outputs)
        while len(part):
            sizes = [
                value_counts(each.programs, each.levels.channels) * each.levels.storage.itemsize
                for each in outputs
            ]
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
        views = zip(self._views, part.programs, strict=True)
        outputs = [Output.in_new_memory(programs, view.region.levels) for view, programs in views]
        self._pool.decode_now(part, outputs)
        for view, output, each in zip(self._views, outputs, places, strict=True):
            if isinstance(view, _ListedInSlot):
                view.overflow += output.pictures()
            else:
                self._slot.send(int(each[0]) * output.values.itemsize, output.values.view(np.uint8))
        self._slot.cpu_images += len(part)

    def _take_out(self) -> Outputs:
        images = [view.images(each) for view, each in zip(self._views, self._values(), strict=True)]
        labels = torch.from_numpy(self._labels).to(self._slot.gpu.device, non_blocking=True)
        return {"images": images if self._has_views else images[0], "labels": labels}

    def _values(self) -> list[Tensor]:
        """Each view's, in the slot's own memory if they make good use of it."""
        slot, dtype = self._slot, self._views[0].region.dtype
        spans = [(view.region, view.end - view.region.start) for view in self._views]
        used = sum(count for _, count in spans) * dtype.itemsize
        # torch.save refuses one storage under two types.
        if 2 * used > slot.size and all(each.dtype == dtype for each, _ in spans):
            # Not views of one tensor: to change one would spoil the others for autograd.
            storage, device = slot.give_away(), slot.gpu.device
            return [
                torch.empty(0, dtype=dtype, device=device).set_(storage, each.start, [count], [1])
                for each, count in spans
            ]
        with slot.copying_out():
            return [
                slot.copy_out(region.start * region.dtype.itemsize, count, region.dtype)
                for region, count in spans
            ]
