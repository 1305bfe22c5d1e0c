"""Batches of a transform's results, in host memory."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.imaging.augment.programs import value_counts
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.cpu import BATCHES_HELD
from shardkit.reading.decode.interface import BatchBuilder, Decoder, Encoded, Outputs, hand_over
from shardkit.reading.decode.transform.albumentations import AlbumentationsCalls
from shardkit.reading.decode.transform.calls import Calls, ImageCalls, SampleCalls
from shardkit.reading.decode.transform.pool import ProcessPool, TransformJob
from shardkit.reading.decode.transform.results import Leaf, collate, join_plain
from shardkit.reading.decode.transform.torchvision import TorchvisionCalls
from shardkit.reading.decode.transform.worker import NO_SAMPLE
from shardkit.reading.functions import Takes
from shardkit.reading.memory import Recycler
from shardkit.reading.options import BatchSpec, DecodeOptions

# A job costs as much as decoding a few small pictures, and large ones should stay in the cache.
_SAMPLES_PER_JOB, _PIXELS_PER_JOB = (8, 64), 1 << 20
_SMALLEST_RECYCLED = 1 << 16
_NOTHING = np.empty(0, np.int64)


class TransformDecoder(Decoder):
    def __init__(
        self, spec: BatchSpec, options: DecodeOptions, source: Composition, threads: int
    ) -> None:
        self._spec, self.threads = spec, threads
        self._pool = ProcessPool(_calls(options.function, spec, source), threads, options.timeout)
        self._memory = _Memory(spec.largest_batch)

    def begin(self, count: int) -> BatchBuilder:
        return _Transformed(self._spec, self._pool, self._memory, count)

    def busy_seconds(self) -> float:
        return self._pool.busy_seconds()

    def close(self) -> None:
        self._pool.close()
        self._memory.clear()


def _calls(function: Any, spec: BatchSpec, source: Composition) -> Calls:
    if spec.takes is Takes.SAMPLE:
        return SampleCalls(function, spec, source)
    if spec.takes is Takes.KEYWORDS:
        return AlbumentationsCalls(function, spec)
    if spec.moves_annotations:
        return TorchvisionCalls(function, spec)
    return ImageCalls(function, spec)


class _Memory:
    """A recycler for each of a result's arrays, made once that array's size is known."""

    def __init__(self, batch_size: int) -> None:
        self.lock = threading.Lock()
        self._batch_size = batch_size
        self._recyclers: dict[int, tuple[int, Recycler]] = {}

    def stack_for(self, leaf: Leaf) -> np.ndarray:
        shape = (self._batch_size, *leaf.shape)
        size = math.prod(shape) * np.dtype(leaf.storage).itemsize
        if size < _SMALLEST_RECYCLED:
            return np.empty(shape, leaf.storage)
        known = self._recyclers.get(leaf.number)
        if known is None or known[0] != size:
            known = self._recyclers[leaf.number] = size, Recycler(size, BATCHES_HELD)
        return known[1].take().view(leaf.storage).reshape(shape)

    def clear(self) -> None:
        while self._recyclers:
            self._recyclers.popitem()[1][1].clear()


class _Stacks:
    """One batch's memory. Results are received straight into their rows."""

    def __init__(self, memory: _Memory) -> None:
        self._memory = memory
        self.by_number: dict[int, tuple[Leaf, np.ndarray]] = {}

    def place(self, first: int, samples: list[list[Leaf]]) -> list[list[np.ndarray]]:
        with self._memory.lock:
            for leaf in set(samples[0]).intersection(*samples[1:]):
                if leaf.number not in self.by_number:
                    self.by_number[leaf.number] = leaf, self._memory.stack_for(leaf)
        return [
            [self._row(leaf, row) for leaf in leaves] for row, leaves in enumerate(samples, first)
        ]

    def of(self, leaf: Leaf) -> np.ndarray | None:
        owner, stack = self.by_number.get(leaf.number, (None, None))
        return stack if owner == leaf else None

    def _row(self, leaf: Leaf, row: int) -> np.ndarray:
        stack = self.of(leaf)
        return np.empty(leaf.shape, leaf.storage) if stack is None else stack[row, ...]


class _Transformed(BatchBuilder):
    def __init__(self, spec: BatchSpec, pool: ProcessPool, memory: _Memory, count: int) -> None:
        self._spec, self._pool, self._count = spec, pool, count
        self._stacks = _Stacks(memory)
        self._jobs: list[TransformJob] = []
        self._rows = 0
        if not count:
            self._submit(Encoded(0, _NOTHING, _NOTHING, _NOTHING, _NOTHING))

    def add(self, part: Encoded) -> None:
        share = math.ceil(self._spec.largest_batch / (2 * self._pool.size))
        fewest, most = _SAMPLES_PER_JOB
        values = sum(int(value_counts(programs).max()) for programs in part.programs)
        values = values or 3 * self._spec.stored.max_pixels or 1  # a `map` has no programs
        step = min(share, most, max(fewest, 3 * _PIXELS_PER_JOB // values))
        for first in range(0, len(part), step):
            self._submit(_detached(part[first : first + step]))

    def wait(self, seconds: float) -> bool:
        for job in self._jobs:
            if not self._pool.wait(job, seconds):
                return False
            if job.failure:
                break
        return True

    def result(self) -> Outputs:
        return self.unpack(self.packed())

    def packed(self) -> Outputs:
        for job in self._jobs:
            if job.failure:
                raise job.failure.exception()
        indices = [index for job in self._jobs for index in job.part.indices.tolist()]
        outlines = [outline for job in self._jobs for outline in job.outlines]
        labels = np.concatenate([job.part.labels for job in self._jobs])
        results = collate(outlines, indices or [NO_SAMPLE], self._join)
        outputs = results if self._spec.moves_annotations else {"images": results}
        return outputs | {"labels": hand_over(labels, self._spec.device)}

    def unpack(self, packed: Outputs) -> Outputs:
        """Boxes are a list even where all samples have equally many."""
        for name in packed.keys() & {"boxes", "box_labels"}:
            views = packed[name]
            packed[name] = list(map(list, views)) if self._spec.has_views else list(views)
        return packed

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancelled = True

    def _submit(self, part: Encoded) -> None:
        self._jobs.append(TransformJob(part, functools.partial(self._stacks.place, self._rows)))
        self._rows += len(part)
        self._pool.submit(self._jobs[-1])

    def _join(self, values: Sequence[Any]) -> Any:
        """One place in the result, for all samples: stacked if they agree, else a list."""
        first, device = values[0], self._spec.device
        if not isinstance(first, Leaf):
            return join_plain(values, device)[: self._count]
        stack = self._stacks.of(first)
        if stack is not None and values.count(first) == len(values):
            return first.deliver(stack[: self._count], device)
        rows = [row for job in self._jobs for row in job.arrays]
        arrays = [row[leaf.number] for leaf, row in zip(values, rows, strict=True)]
        if len({(leaf.shape, leaf.storage, leaf.picture) for leaf in values}) == 1:
            return first.deliver(np.stack(arrays), device)  # a dict's keys came in another order
        return [
            leaf.deliver(each.copy(), device) for leaf, each in zip(values, arrays, strict=True)
        ]


def _detached(part: Encoded) -> Encoded:
    """The same samples in a buffer of their own."""
    tasks = part.tasks.copy()
    tasks["start"] = np.cumsum(tasks["size"], dtype=np.uint64) - tasks["size"]
    data, spans = part.buffer.data, part.tasks[["start", "size"]].tolist()
    buffer = np.frombuffer(
        b"".join([data[start : start + size] for start, size in spans]), np.uint8
    )
    return replace(
        part, buffer=buffer, tasks=tasks, indices=part.indices.copy(), labels=part.labels.copy()
    )
