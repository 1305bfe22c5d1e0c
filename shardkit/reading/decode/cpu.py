"""Batches in host memory, as NumPy arrays or torch tensors."""

import math
from typing import Any

import numpy as np

from shardkit.imaging.augment.programs import Output, shape_of
from shardkit.imaging.levels import Levels
from shardkit.reading.decode.interface import (
    BATCHES_AHEAD,
    BatchBuilder,
    Decoder,
    Encoded,
    Outputs,
    Wait,
    hand_over,
)
from shardkit.reading.decode.pool import DecodeJob, DecodePool
from shardkit.reading.memory import Recycler
from shardkit.reading.options import BatchSpec

# A `for` loop still holds the last batch while it is handed the next.
BATCHES_HELD = BATCHES_AHEAD + 2


class CpuDecoder(Decoder):
    def __init__(self, spec: BatchSpec, threads: int) -> None:
        self._spec, self.threads = spec, threads
        self._pool = DecodePool(self.threads)
        self._views = [
            _ViewMemory(spec.largest_batch, shape, augmentation.levels)
            for shape, augmentation in zip(spec.shapes, spec.augmentations, strict=True)
        ]

    def begin(self, count: int) -> BatchBuilder:
        return _CpuBuilder(self._spec, self._pool, [each.take(count) for each in self._views])

    def busy_seconds(self) -> float:
        return self._pool.busy_seconds()

    def close(self) -> None:
        self._pool.close()
        for each in self._views:
            each.recycler.clear()


class _ViewMemory:
    """Where one view's batches come from."""

    def __init__(self, batch_size: int, shape: tuple[int, int] | None, levels: Levels) -> None:
        self._shape, self._levels = shape, levels
        values = levels.channels * batch_size * math.prod(shape) if shape else 0
        self.recycler = Recycler(values * levels.storage.itemsize, BATCHES_HELD)

    def take(self, count: int) -> "_Stacked | _Listed":
        if self._shape is None:
            return _Listed(self._levels)
        values = self.recycler.take().view(self._levels.storage)
        return _Stacked(self._levels, values, (count, *self._shape, self._levels.channels))


class _Stacked:
    def __init__(self, levels: Levels, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self._levels, self._values, self._shape = levels, values, shape

    def output(self, programs: np.ndarray, first: int) -> Output:
        self._shape = self._shape[0], *shape_of(programs[0]), self._shape[3]  # its bucket's
        places = (first + np.arange(len(programs))) * math.prod(self._shape[1:])
        return Output(programs, self._values, places, self._levels)

    def images(self, device: Any) -> Any:
        stack = self._values[: math.prod(self._shape)].reshape(self._shape)
        return channels_first(stack, self._levels, device)


class _Listed:
    def __init__(self, levels: Levels) -> None:
        self._levels = levels
        self._pictures: list[np.ndarray] = []

    def output(self, programs: np.ndarray, first: int) -> Output:
        output = Output.in_new_memory(programs, self._levels)
        self._pictures += output.pictures()
        return output

    def images(self, device: Any) -> Any:
        return [channels_first(each, self._levels, device) for each in self._pictures]


class _CpuBuilder(BatchBuilder):
    def __init__(self, spec: BatchSpec, pool: DecodePool, views: list[_Stacked | _Listed]) -> None:
        self._spec, self._pool, self._views = spec, pool, views
        self._jobs: list[DecodeJob] = []
        self._labels = np.empty(0, np.int64)

    def add(self, part: Encoded) -> Wait:
        pairs = zip(self._views, part.programs, strict=True)
        outputs = [view.output(programs, len(self._labels)) for view, programs in pairs]
        self._labels = np.concatenate([self._labels, part.labels])
        self._jobs.append(self._pool.decode(part, outputs))
        return self._jobs[-1].wait

    def wait(self, seconds: float) -> bool:
        return all(job.wait(seconds) for job in self._jobs)

    def result(self) -> Outputs:
        for job in self._jobs:
            job.check()
        device = self._spec.device
        images = [view.images(device) for view in self._views]
        labels = hand_over(self._labels, device)
        return {"images": images if self._spec.has_views else images[0], "labels": labels}

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancel()


def channels_first(values: np.ndarray, levels: Levels, device: Any) -> Any:
    moved = values.swapaxes(-1, -2).swapaxes(-2, -3)
    return hand_over(moved, device, bfloat16=levels.dtype == "bfloat16")
