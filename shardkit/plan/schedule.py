"""One rank's endless run of windows and batches, from any position."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from shardkit.plan import randomness
from shardkit.plan.blend import Blend, BlendOrder
from shardkit.plan.extents import Extents
from shardkit.plan.order import EpochOrder, Window
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.selection import Selection
from shardkit.plan.split import Layout, Split

History = tuple[tuple[Layout, int], ...]


@dataclass(frozen=True)
class Position:
    """An epoch, and the steps taken in it under each layout. It is the same on all ranks."""

    epoch: int = 0
    history: History = ()

    def under(self, layout: Layout) -> tuple[History, int]:
        """The steps taken under earlier layouts, and those already taken under `layout`."""
        if self.history and self.history[-1][0] == layout:
            return self.history[:-1], self.history[-1][1]
        return self.history, 0


@dataclass(frozen=True)
class Order:
    """What must stay the same for a position to keep its meaning."""

    shuffle: bool
    seed: int
    drop_last: bool


@dataclass(frozen=True)
class Schedule:
    extents: Extents
    order: Order
    layout: Layout
    rank: int
    selection: Selection | None = None  # by default, every sample once

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_after(0, ())

    @property
    def slot_bytes(self) -> int:
        """The most that a window may take."""
        return self.extents.window_bytes(self.layout.buffer_bytes, self.order.shuffle)

    def steps_left(self, position: Position) -> int:
        over, steps = position.under(self.layout)
        return self.steps_after(position.epoch, over) - steps

    def steps_after(self, epoch: int, over: History) -> int:
        """How many this layout takes for what earlier ones have left of the epoch."""
        return self._split(over).steps if over else self._whole_steps

    def advance(self, position: Position) -> Position:
        """The position one step on. An epoch's last step leads to the next epoch's start."""
        if self.steps_left(position) <= 1:
            return Position(position.epoch + 1)
        over, steps = position.under(self.layout)
        return Position(position.epoch, (*over, (self.layout, steps + 1)))

    def batch_sizes(self, position: Position) -> Iterator[int]:
        for _, over, taken in self._epochs(position, endless=self._split(()).steps > 0):
            split = self._split(over)
            for step in range(taken, split.steps):
                yield split.taken(self.rank, step + 1) - split.taken(self.rank, step)

    def windows(self, position: Position) -> Iterator[Window]:
        has_samples = bool(self._split(()).stretch(self.rank))
        for epoch, over, taken in self._epochs(position, endless=has_samples):
            skipped = self._split(over).taken(self.rank, taken)
            for length, window in self.epoch_order(epoch, over).windows(self.rank):
                if skipped < length:
                    yield window()[skipped:]
                skipped = max(skipped - length, 0)

    def _epochs(self, position: Position, endless: bool) -> Iterator[tuple[int, History, int]]:
        yield position.epoch, *position.under(self.layout)
        if endless:
            for epoch in itertools.count(position.epoch + 1):
                yield epoch, (), 0

    def epoch_order(self, epoch: int, over: History) -> EpochOrder | BlendOrder:
        """The order of what the earlier layouts have left."""
        selection, shuffle, seed = self.selection, self.order.shuffle, self.order.seed
        blend = None
        if selection and selection.needs_blending(shuffle):
            key, first = randomness.key("blend", seed, epoch), over[0][0] if over else self.layout
            blend = Blend(self.extents, selection, first, shuffle, key)
            unread = SampleSet(selection.epoch_length)
        else:
            unread = selection.choices[0].chosen if selection else SampleSet(self.extents.count)

        def order(number: int, unread: SampleSet, layout: Layout) -> EpochOrder | BlendOrder:
            key = randomness.key("order", seed, epoch, number) if shuffle else None
            split = Split(unread.count, layout, self.order.drop_last)
            if blend:
                return BlendOrder(blend, unread, split, epoch, key)
            return EpochOrder(self.extents, unread, split, epoch, key)

        for number, (layout, steps) in enumerate(over):
            unread = order(number, unread, layout).unread_after(steps)
        return order(len(over), unread, self.layout)

    @functools.cached_property
    def _whole_steps(self) -> int:
        return self._split(()).steps

    def _split(self, over: History) -> Split:
        samples = self.selection.epoch_length if self.selection else self.extents.count
        for layout, steps in over:
            samples = Split(samples, layout, self.order.drop_last).left(steps)
        return Split(samples, self.layout, self.order.drop_last)
