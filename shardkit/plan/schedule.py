"""One rank's endless run of windows and batches, from any position."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardkit.plan import randomness
from shardkit.plan.blend import Blend, BlendOrder
from shardkit.plan.deal import Deal, DealOrder
from shardkit.plan.extents import Extents
from shardkit.plan.order import EpochOrder, Window
from shardkit.plan.partition import Partition, Setup
from shardkit.plan.position import History, Position
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.selection import Choice, Selection

# A run keeps the rules that it began under, so that its state resumes to the same batches. Under
# the first, no bucket joins another, only chunks are shuffled however the samples lie, and an
# unshuffled epoch is in stored order and draws its fractional weights anew.
RULES = 2
FULL, SAMPLER = "full", "sampler"  # values of `shuffle`, besides True and False


@dataclass(frozen=True)
class Order:
    """What must stay the same for a position to keep its meaning."""

    shuffle: bool | str
    seed: int
    drop_last: bool
    rules: int = RULES


@dataclass(frozen=True)
class Schedule:
    extents: Extents
    order: Order
    setup: Setup
    rank: int
    selection: Selection | None = None  # by default, every sample once

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_after(0, ())

    @property
    def slot_bytes(self) -> int:
        """The most that a window may take."""
        return self.extents.window_bytes(self.setup.buffer_bytes, self.order.shuffle is True)

    @property
    def waiting_bytes(self) -> int:
        """The buffer's share for samples that are read before their batch is due."""
        return 0

    def census(self, epoch: int) -> list[tuple[int, int]]:
        """For each bucket, if any: its samples in that epoch, and those `drop_last` leaves out."""
        return []

    def steps_left(self, position: Position) -> int:
        over, steps = position.under(self.setup)
        return self.steps_after(position.epoch, over) - steps

    def steps_after(self, epoch: int, over: History) -> int:
        """How many this setup takes for what earlier ones have left of the epoch."""
        return self._partition(over).steps if over else self._whole_steps

    def advance(self, position: Position) -> Position:
        """The position one step on. An epoch's last step leads to the next epoch's start."""
        if self.steps_left(position) <= 1:
            return position.next_epoch()
        over, steps = position.under(self.setup)
        return Position(position.epoch, (*over, (self.setup, steps + 1)), position.past)

    def batch_sizes(self, position: Position) -> Iterator[int]:
        for _, over, taken in self._epochs(position, endless=self._partition(()).steps > 0):
            partition = self._partition(over)
            for step in range(taken, partition.steps):
                yield partition.taken(self.rank, step + 1) - partition.taken(self.rank, step)

    def windows(self, position: Position) -> Iterator[Window]:
        has_samples = bool(self._partition(()).taken(self.rank, self._whole_steps))
        for start, over, taken in self._epochs(position, endless=has_samples):
            skipped = self._partition(over).taken(self.rank, taken)
            for length, window in self.epoch_order(start.epoch, over).windows(self.rank):
                if skipped < length:
                    yield self._seeded(window()[skipped:], start)
                skipped = max(skipped - length, 0)

    def hang_up(self) -> None:
        """Nobody wants the windows and batch sizes any more that were asked for."""

    def _epochs(self, position: Position, endless: bool) -> Iterator[tuple[Position, History, int]]:
        yield position, *position.under(self.setup)
        while endless:
            yield (position := position.next_epoch()), (), 0

    def _seeded(self, window: Window, position: Position) -> Window:
        return replace(window, seed=position.draw_seed(self.order.seed))

    def is_scattered(self, first: Setup) -> bool:
        """Whether samples are read one by one, in an epoch that begins under that setup."""
        shuffle, extents = self.order.shuffle, self.extents
        if shuffle == FULL or self.order.rules < 2:
            return shuffle == FULL
        if not shuffle:
            return self.selection is not None and self.selection.order is not None
        return extents.by_class and extents.size > extents.window_bytes(first.buffer_bytes, True)

    def epoch_order(self, epoch: int, over: History) -> EpochOrder | BlendOrder | DealOrder:
        """The order of what the earlier setups have left."""
        selection = self.selection or Selection([Choice(SampleSet(self.extents.count))])
        shuffle, seed = bool(self.order.shuffle), self.order.seed
        first = over[0][0] if over else self.setup
        blend, scattered, unread = None, self.is_scattered(first), selection.choices[0].chosen
        if scattered or selection.needs_blending(shuffle):
            varies = shuffle or self.order.rules < 2
            key = randomness.key("blend", *((seed, epoch) if varies else (0, 0)))
            blend = Blend(self.extents, selection, first, shuffle, key, scattered)
            unread = SampleSet(selection.epoch_length)
            if isinstance(deal := self._partition(over), Deal):
                return DealOrder(blend, unread.count - deal.samples, deal, epoch)

        def order(number: int, unread: SampleSet, setup: Setup) -> EpochOrder | BlendOrder:
            key = randomness.key("order", seed, epoch, number) if shuffle else None
            partition = Partition(unread.count, setup, self.order.drop_last)
            if blend:
                return BlendOrder(blend, unread, partition, epoch, key)
            return EpochOrder(self.extents, unread, partition, epoch, key)

        for number, (setup, steps) in enumerate(over):
            unread = order(number, unread, setup).unread_after(steps)
        return order(len(over), unread, self.setup)

    @functools.cached_property
    def _whole_steps(self) -> int:
        return self._partition(()).steps

    def _partition(self, over: History) -> Partition:
        samples = self.selection.epoch_length if self.selection else self.extents.count
        kind = Deal if self.order.shuffle == FULL else Partition
        for setup, steps in over:
            samples = kind(samples, setup, self.order.drop_last).left(steps)
        return kind(samples, self.setup, self.order.drop_last)
