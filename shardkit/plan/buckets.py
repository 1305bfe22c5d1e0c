"""An epoch whose every batch comes from one bucket.

The epoch's samples are laid out in one sequence of windows, as for a single rank. Each bucket's
members are cut into batches in that order, and a batch is *due* in the window that completes it.
Each rank takes a stretch of the batches, so it reads a stretch of the windows and little else.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardkit.plan import randomness
from shardkit.plan.extents import Extents
from shardkit.plan.order import Window
from shardkit.plan.partition import Partition, Setup
from shardkit.plan.position import History, Position
from shardkit.plan.sample_set import SampleSet, expand
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.selection import Selection

# A window is planned as a quarter of the buffer, and another quarter is for samples that wait for
# their batch. The two slots share what is left, as they take in those samples too.
BUFFER_PARTS = 4


class Membership:
    """The bucket of every stored sample, as uint8, and the buckets' ascending aspect ratios."""

    def __init__(self, buckets: np.ndarray, ratios: Sequence[float]) -> None:
        self.buckets, self.ratios = buckets, ratios

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.buckets.data).hexdigest()[:16]

    @functools.cached_property
    def batches(self) -> Callable[["BucketSchedule", int, History], "_Batches"]:
        """Each stage and each step asks for them, and they take a pass over all samples."""
        return functools.lru_cache(4)(_plan_batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return Membership, (self.buckets, self.ratios)


@dataclass(frozen=True)
class BucketSchedule(Schedule):
    membership: Membership = field(kw_only=True)

    @property
    def slot_bytes(self) -> int:
        return (self.setup.buffer_bytes - self.waiting_bytes) // 2

    @property
    def waiting_bytes(self) -> int:
        return self.setup.buffer_bytes // BUFFER_PARTS

    def steps_after(self, epoch: int, over: History) -> int:
        return self._batches(epoch, over).steps

    def batch_sizes(self, position: Position) -> Iterator[int]:
        for start, over, taken in self._epochs(position, endless=True):
            batches = self._batches(start.epoch, over)
            if not (batches.steps or over):
                return
            sizes = batches.sizes(self.rank)
            yield from (int(size) for size in sizes[taken:])

    def windows(self, position: Position) -> Iterator[Window]:
        for start, over, taken in self._epochs(position, endless=True):
            batches = self._batches(start.epoch, over)
            if not (batches.stretch(self.rank) or over):
                return
            yield from (self._seeded(each, start) for each in batches.windows(self.rank, taken))

    def census(self, epoch: int) -> list[tuple[int, int]]:
        batches = self._batches(epoch, ())
        return list(zip(batches.members.tolist(), batches.left_out.tolist(), strict=True))

    def _batches(self, epoch: int, over: History) -> "_Batches":
        return self.membership.batches(replace(self, rank=0), epoch, over)


def least_buffer(extents: Extents, membership: Membership | None) -> int:
    return extents.smallest_buffer * (BUFFER_PARTS if membership else 1)


def make_schedule(
    extents: Extents,
    order: Order,
    setup: Setup,
    rank: int,
    selection: Selection | None,
    membership: Membership | None,
) -> Schedule:
    if membership is None:
        return Schedule(extents, order, setup, rank, selection)
    return BucketSchedule(extents, order, setup, rank, selection, membership=membership)


def _plan_batches(schedule: BucketSchedule, epoch: int, over: History) -> "_Batches":
    order, first = schedule.order, over[0][0] if over else schedule.setup
    alone = Setup(1, 1, 2 * first.buffer_bytes // BUFFER_PARTS)
    plain = Schedule(
        schedule.extents, replace(order, drop_last=False), alone, 0, schedule.selection
    )
    windows = [window for _, window in plain.epoch_order(epoch, ()).windows(0)]
    fair = order.drop_last and order.rules >= 2  # no picture may be left out of every epoch
    sequence = _Sequence(epoch, windows, schedule.membership, first.batch_size if fair else 0)

    def cut(number: int, unread: SampleSet, setup: Setup) -> _Batches:
        key = randomness.key("buckets", order.seed, epoch, number) if order.shuffle else None
        return _Batches(sequence, unread, setup, order.drop_last, key, fair)

    unread = SampleSet(int(sequence.bucket_edges[-1]))
    for number, (setup, steps) in enumerate(over):
        unread = cut(number, unread, setup).unread_after(steps)
    return cut(len(over), unread, schedule.setup)


class _Sequence:
    """Gives each delivery a *ticket*: numbered by bucket, then by window, then as in the window."""

    def __init__(
        self, epoch: int, windows: list[Callable[[], Window]], membership: Membership, least: int
    ) -> None:
        """A bucket with fewer than `least` members joins another."""
        self._epoch, self._windows, self._buckets = epoch, windows, membership.buckets
        count = len(membership.ratios)
        counts = np.array([np.bincount(self._buckets[w().samples], None, count) for w in windows])
        self._joins = _joins(counts.sum(axis=0), np.log(membership.ratios), least)
        self._counts = np.zeros_like(counts)
        np.add.at(self._counts.T, self._joins, counts.T)
        self._edges = np.append(0, self._counts.T.cumsum())
        self.bucket_edges = self._edges[:: len(windows)]

    def window_of(self, tickets: np.ndarray) -> np.ndarray:
        return (self._edges.searchsorted(tickets, "right") - 1) % len(self._windows)

    def tickets_in(self, window: int) -> np.ndarray:
        starts = self._edges[window : -1 : len(self._windows)]
        return expand(starts, starts + self._counts[window])

    def at(self, tickets: np.ndarray) -> Window:
        samples, copies = np.zeros((2, len(tickets)), np.int64)
        numbers, scattered = self.window_of(tickets), False
        for number in np.unique(numbers).tolist():
            window, wanted = self._windows[number](), numbers == number
            by_ticket = self._joins[self._buckets[window.samples]].argsort(kind="stable")
            found = window[by_ticket[self.tickets_in(number).searchsorted(tickets[wanted])]]
            samples[wanted], scattered = found.samples, not window.reads
            copies[wanted] = 0 if found.copies is None else found.copies
        window = Window.of(self._epoch, samples, copies, scattered)
        return replace(window, joins=tuple(self._joins.tolist()))


class _Batches:
    """For one setup. A batch is a range of places in `unread`; `key` is None for stored order."""

    def __init__(
        self,
        sequence: _Sequence,
        unread: SampleSet,
        setup: Setup,
        drop_last: bool,
        key: int | None,
        fair: bool,
    ) -> None:
        self._sequence, self._unread = sequence, unread
        firsts = unread.count_before(sequence.bucket_edges)
        self.members, size = np.diff(firsts), setup.batch_size
        counts = _batch_counts(self.members, setup, drop_last, key if fair else None)
        self.left_out = np.maximum(self.members - counts * size, 0)
        cuts = map(_cuts, self.members - self.left_out, counts, itertools.repeat(size))
        edges = [first + each for first, each in zip(firsts, cuts, strict=False)]
        self._starts = np.concatenate([each[:-1] for each in edges])
        self._stops = np.concatenate([each[1:] for each in edges])

        lasts, numbers = self._stops - 1, np.arange(len(self._stops))
        if key is None:
            ties = (self._stops - firsts[:-1].repeat(counts)) / self.members.repeat(counts)
        else:
            ties = randomness.words(key, numbers)
            # Left where they are, rare buckets and short batches would all come at the very end.
            loose = self._stops - self._starts < size
            loose[counts.cumsum()[counts > 0] - 1] = True
            anywhere = randomness.uniform(randomness.key(key, "loose"), numbers[loose])
            lasts[loose] = anywhere * unread.count
        self._due = sequence.window_of(unread.samples_at(lasts))
        self._order = np.lexsort((ties, self._due))
        self._turns = self._order.argsort()
        self._partition = Partition(len(numbers), replace(setup, batch_size=1), drop_last=False)
        self.steps, self.stretch = self._partition.steps, self._partition.stretch

    def sizes(self, rank: int) -> np.ndarray:
        own = self._of(rank)
        return np.pad(self._stops[own] - self._starts[own], (0, self.steps - len(own)))

    def windows(self, rank: int, steps: int) -> Iterator[Window]:
        """What the rank has yet to read after `steps`."""
        own, stretch = self._of(rank)[steps:], self.stretch(rank)
        turn = stretch.start + steps
        for group in np.split(own, np.flatnonzero(np.diff(self._due[own])) + 1) if len(own) else ():
            turn += len(group)
            tickets = self._unread.samples_at(expand(self._starts[group], self._stops[group]))
            ahead = self._wanted_in(int(self._due[group[0]]), range(turn, stretch.stop))
            yield replace(self._sequence.at(tickets), ahead=self._sequence.at(ahead))

    def unread_after(self, steps: int) -> SampleSet:
        """What is left when every rank has taken `steps`."""
        ranks = range(self._partition.setup.world_size)
        read = np.concatenate([self._of(rank)[:steps] for rank in ranks])
        starts, lasts = map(self._unread.samples_at, (self._starts[read], self._stops[read] - 1))
        return self._unread.without([(starts, lasts + 1)])

    def _of(self, rank: int) -> np.ndarray:
        stretch = self.stretch(rank)
        return self._order[stretch.start : stretch.stop]

    def _wanted_in(self, window: int, turns: range) -> np.ndarray:
        """The window's tickets whose batches have those turns."""
        tickets = self._sequence.tickets_in(window)
        places = self._unread.count_before(tickets)
        batches = self._starts.searchsorted(places, "right") - 1
        wanted = self._unread.count_before(tickets + 1) > places
        wanted &= (batches >= 0) & (places < self._stops[batches])
        wanted &= (self._turns[batches] >= turns.start) & (self._turns[batches] < turns.stop)
        return tickets.compress(wanted)


def _joins(members: np.ndarray, log_ratios: np.ndarray, least: int) -> np.ndarray:
    """The bucket that each ends up in, when the smallest goes to its nearest until all suffice."""
    joins, members = np.arange(len(members), dtype=np.uint8), members.copy()
    while len(used := np.flatnonzero(members)) > 1 and members[used].min() < least:
        small = used[members[used].argmin()]
        others = used[used != small]
        nearest = others[np.abs(log_ratios[others] - log_ratios[small]).round(9).argmin()]
        members[nearest], members[small] = members[nearest] + members[small], 0
        joins[joins == small] = nearest
    return joins


def _batch_counts(
    members: np.ndarray, setup: Setup, drop_last: bool, key: int | None
) -> np.ndarray:
    """For each bucket, so that all ranks get as many. The largest buckets make up for the rest,
    and `key` draws lots among those that would lose their only batch."""
    if drop_last:
        counts, numbers = members // setup.batch_size, np.arange(len(members))
        lots = 0 if key is None else randomness.uniform(randomness.key(key, "lots"), numbers)
        for _ in range(counts.sum() % setup.world_size):
            counts[(counts + lots * (counts == 1)).argmax()] -= 1
        return counts
    counts = -(-members // setup.batch_size)
    for _ in range(min(-counts.sum() % setup.world_size, (members - counts).sum())):
        counts[(members / (counts + 1)).argmax()] += 1
    return counts


def _cuts(members: int, count: int, size: int) -> np.ndarray:
    """The edges of `count` batches: full ones, and then as few others as can be half full."""
    spare = count - -(-members // size)
    short = min(2 * spare + 1, count)
    full = (count - short) * size
    tail = full + (members - full) * np.arange(short + 1) // max(short, 1)
    return np.concatenate([np.arange(0, full, size), tail])
