"""Samples through the kernels, in fixed memory: a round takes as many as fit in the arena."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from shardkit.format.manifest import IndexSummary
from shardkit.imaging import native
from shardkit.imaging.augment.programs import Output
from shardkit.imaging.cuda.gpu import Gpu

_SMALLEST_ARENA = 1 << 18
_ALIGNMENT = 256
_ARENA_PER_VIEW = 1 << 12


def arena_size(
    budget: int, count: int, images: IndexSummary, views: Sequence[tuple[int, int, bool]]
) -> int:
    """The budget, or less if `count` of the largest pictures would surely fit in less.

    Each view has its largest height and width, and whether it has operations.
    """
    padded = images.max_pixels + 16 * (images.max_width + images.max_height + 16)
    each = 16 * padded + (32 << 10)  # encoded bytes and two scratch regions; tables
    for height, width, operates in views:
        # The rows between the resize's passes; taps; two canvases and tallies.
        each += 4 * images.max_height * width + 32 * (height + width)
        each += operates * (11 * height * width + (8 << 10))
    smallest = _SMALLEST_ARENA + (len(views) - 1) * _ARENA_PER_VIEW
    return max(min(budget, count * each), smallest)


class Arena:
    """Working memory that threads share. Rounds run side by side, or in turn if they are large."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._size = memory, len(memory)
        self._lent: set[tuple[int, int]] = set()
        self._queue, self._returned = threading.Lock(), threading.Condition(threading.Lock())

    def __len__(self) -> int:
        return self._size

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[Tensor]:
        """The device must be done with it when the block ends."""
        with self._queue, self._returned:  # in order, or small rounds could starve a large one
            while (start := self._find_gap(size)) is None:
                self._returned.wait()
            self._lent.add((start, size))
        try:
            yield self._memory[start : start + size]
        finally:
            with self._returned:
                self._lent.remove((start, size))
                self._returned.notify()

    def _find_gap(self, size: int) -> int | None:
        free = 0
        for start, length in [*sorted(self._lent), (len(self), 0)]:
            if start - free >= size:
                return free
            free = -(-(start + length) // _ALIGNMENT) * _ALIGNMENT
        return None


class RoundRunner:
    """Use it on its Gpu's thread. `pinned` is free again whenever `decode` returns."""

    def __init__(self, gpu: Gpu, arena: Arena, pinned: Tensor) -> None:
        self._gpu, self._arena, self._pinned = gpu, arena, pinned
        self._upload = pinned.numpy()

    def decode(
        self, encoded: np.ndarray, tasks: np.ndarray, outputs: Sequence[Output], out: Tensor
    ) -> np.ndarray:
        """Write each task's views into the bytes `out`, whose length `outputs` have as `values`.

        Returns which tasks are left for the CPU: those that are damaged, unusual or too large.
        """
        left = self._round(encoded, tasks, outputs, out) if len(tasks) else np.empty(0, bool)
        while (first := len(left)) < len(tasks):
            rest = tasks[first:], [each[first:] for each in outputs]
            left = np.append(left, self._round(encoded, *rest, out))
        return left

    def _round(
        self, encoded: np.ndarray, tasks: np.ndarray, outputs: Sequence[Output], out: Tensor
    ) -> np.ndarray:
        gpu, pinned, upload = self._gpu, self._pinned, self._upload
        parts = tuple(output.for_kernel() for output in outputs)
        count, size, at, launches = native.kernel.stage(
            encoded, tasks.tobytes(), parts, upload, len(self._arena)
        )
        statuses = slice(at, at + 4 * count)
        if launches:
            with self._arena.borrow(int.from_bytes(upload.data[:4], "little")) as arena:
                try:
                    gpu.copy(arena[:size], pinned[:size])
                    for launch in launches:
                        gpu.launch(launch, arena, out)
                    gpu.copy(pinned[statuses], arena[statuses])
                finally:
                    gpu.block_until(gpu.mark())
        return upload[statuses].view(np.uint32).astype(bool)
