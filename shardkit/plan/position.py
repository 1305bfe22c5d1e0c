"""Where a reader stands, which is the same on all ranks."""

from dataclasses import dataclass, replace

from shardkit.plan import randomness
from shardkit.plan.partition import Setup

History = tuple[tuple[Setup, int], ...]


@dataclass(frozen=True)
class Past:
    """What keeps a pass from replaying an earlier one."""

    spent: range = range(0)  # holds every epoch number that has been read
    repeats: int = 0  # how many passes had a number that was spent already
    aside: int = 0  # not 0 beside another loop, whose order and draws must not come again

    def after(self, epoch: int) -> "Past":
        first = min(self.spent.start, epoch) if self.spent else epoch
        spent = range(first, max(self.spent.stop, epoch + 1))
        return Past(spent, self.repeats + (epoch in self.spent), self.aside)


@dataclass(frozen=True)
class Position:
    """An epoch, and the steps taken in it under each setup."""

    epoch: int = 0
    history: History = ()
    past: Past = Past()

    @property
    def step(self) -> int:
        """The steps taken in the epoch, under all setups."""
        return sum(steps for _, steps in self.history)

    def under(self, setup: Setup) -> tuple[History, int]:
        """The steps taken under earlier setups, and those already taken under `setup`."""
        if self.history and self.history[-1][0] == setup:
            return self.history[:-1], self.history[-1][1]
        return self.history, 0

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, (), self.past.after(self.epoch))

    def start_of(self, epoch: int) -> "Position":
        """In that epoch's own order."""
        past = self.past.after(self.epoch) if self.history else self.past
        return Position(epoch, (), replace(past, aside=0))

    def aside(self) -> "Position":
        """The start of a pass beside a loop that stands here."""
        after = self.next_epoch()
        aside = randomness.key("aside", self.epoch, self.step, self.past.repeats, self.past.aside)
        return replace(after, past=replace(after.past, aside=aside >> 2))

    def redrawn(self, number: int) -> "Position":
        """The same samples, with draws that no other pass has."""
        repeats = randomness.key("redrawn", self.past.repeats, number)
        return replace(self, past=replace(self.past.after(self.epoch), repeats=repeats))

    def order_seed(self, seed: int) -> int:
        return randomness.key("aside", seed, self.past.aside) if self.past.aside else seed

    def draw_seed(self, order_seed: int) -> int:
        """For crops and augmentations."""
        if self.epoch in self.past.spent:
            return randomness.key("repeat", order_seed, self.past.repeats)
        return order_seed
