"""For `shuffle="full"`: each step deals the next samples of one sequence to all the ranks.

So a step's global batch depends on the product of the world size and the batch size alone.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardkit.plan.blend import Blend
from shardkit.plan.order import LazyWindow, Window
from shardkit.plan.partition import Partition
from shardkit.plan.sample_set import expand


@dataclass(frozen=True)
class Deal(Partition):
    def before(self, step: int) -> int:
        """How many samples all ranks have had. A small last batch evens out with the one before,
        so that it has a sample for every rank, however many share it."""
        size = self.setup.world_size * self.setup.batch_size
        rest = 0 if self.drop_last else self.samples % size
        if 0 < step == self.steps - 1 and 0 < 2 * rest < size:
            return self.samples - (size + rest) // 2
        return min(step * size, self.samples)

    def share(self, rank: int, step: int) -> range:
        first = self.before(step)
        each, extra = divmod(self.before(step + 1) - first, self.setup.world_size)
        start = first + rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def taken(self, rank: int, steps: int) -> int:
        full = min(steps, max(self.steps - 2, 0))
        last = sum(len(self.share(rank, step)) for step in range(full, steps))
        return full * self.setup.batch_size + last

    def left(self, steps: int) -> int:
        return self.samples - self.before(steps)


class DealOrder:
    """For one setup, which begins after the first `done` places of the blend."""

    def __init__(self, blend: Blend, done: int, deal: Deal, epoch: int) -> None:
        self._blend, self._done, self._deal, self._epoch = blend, done, deal, epoch

    def windows(self, rank: int) -> Iterator[LazyWindow]:
        deal = self._deal
        length = max(self._blend.window_length(deal.setup.buffer_bytes) // deal.setup.batch_size, 1)
        for first in range(0, deal.steps, length):
            steps = range(first, min(first + length, deal.steps))
            if count := deal.taken(rank, steps.stop) - deal.taken(rank, first):
                yield count, functools.partial(self._window, rank, steps)

    def _window(self, rank: int, steps: range) -> Window:
        deal, size = self._deal, self._deal.setup.batch_size
        full = np.arange(steps.start, min(steps.stop, deal.steps - 2))
        starts = (full * deal.setup.world_size + rank) * size
        last = [np.array(deal.share(rank, step), np.int64) for step in steps[len(full) :]]
        places = np.concatenate([expand(starts, starts + size), *last])
        return self._blend.window(self._epoch, self._done + places)
