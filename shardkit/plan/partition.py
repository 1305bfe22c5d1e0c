"""Dividing samples among ranks and steps, by count alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """What may differ between the runs that read one epoch."""

    world_size: int
    batch_size: int
    buffer_bytes: int


@dataclass(frozen=True)
class Partition:
    """Each rank takes a stretch of a sequence of `samples`, in the same number of steps."""

    samples: int
    setup: Setup
    drop_last: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.samples, self.setup.world_size * self.setup.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def stretch(self, rank: int) -> range:
        world_size, batch_size = self.setup.world_size, self.setup.batch_size
        used = self.steps * world_size * batch_size if self.drop_last else self.samples
        each, extra = divmod(used, world_size)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def taken(self, rank: int, steps: int) -> int:
        """How many samples the rank has had after `steps`."""
        count = len(self.stretch(rank))
        if count < self.steps:
            return min(steps, count)
        # Hold one sample back for each later step, so that none is empty.
        return min(steps * self.setup.batch_size, count - (self.steps - steps))

    def left(self, steps: int) -> int:
        """How many samples no rank has had after `steps`."""
        world_size = self.setup.world_size
        longer = self.samples % world_size  # the first ranks may have one sample more
        first, last = self.taken(0, steps), self.taken(world_size - 1, steps)
        return self.samples - longer * first - (world_size - longer) * last
