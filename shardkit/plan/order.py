"""The order of an epoch's unread samples, for one setup.

Cut them into chunks, permute the chunks, give each rank a stretch of that sequence, and shuffle
the samples of each window of chunks. An epoch has one such order, and one more each time that it
is resumed with another setup.

A selection is planned as if the other samples had been read already. So it has the whole dataset's
chunks, and needs no more reads.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from shardkit.plan import randomness
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Partition
from shardkit.plan.sample_set import SampleSet, cover

_WIDEST_GAP = 1024  # samples within one read of the index


@dataclass(frozen=True)
class Window:
    epoch: int
    samples: np.ndarray  # in the order of delivery
    reads: list[tuple[int, int]]  # ascending ranges that cover them; none if they lie scattered
    copies: np.ndarray | None = None  # in a blend: tells the deliveries of one sample apart
    ahead: "Window | None" = None  # with buckets: their neighbours that later windows deliver
    joins: tuple[int, ...] = ()  # with buckets: the one that each has joined, if any has
    seed: int = 0  # of their crops and augmentations

    @classmethod
    def of(cls, epoch: int, samples: np.ndarray, copies: np.ndarray, scattered: bool) -> "Window":
        return cls(epoch, samples, [] if scattered else covering(samples), copies)

    def __getitem__(self, rows: slice | np.ndarray) -> "Window":
        copies = None if self.copies is None else self.copies[rows]
        return replace(self, samples=self.samples[rows], copies=copies)

    def followed_by(self, other: "Window") -> "Window":
        assert self.copies is not None and other.copies is not None
        samples, copies = np.append(self.samples, other.samples), (self.copies, other.copies)
        scattered = not (self.reads or other.reads)
        return Window.of(self.epoch, samples, np.concatenate(copies), scattered)


def covering(samples: np.ndarray) -> list[tuple[int, int]]:
    return cover(samples, _WIDEST_GAP) if len(samples) else []


# A window's length, and a function that works it out. Most are only skipped or counted.
LazyWindow = tuple[int, Callable[[], Window]]


class EpochOrder:
    """`key` seeds the shuffle; None keeps the stored order."""

    def __init__(
        self, extents: Extents, unread: SampleSet, partition: Partition, epoch: int, key: int | None
    ) -> None:
        self._extents, self._unread, self._partition = extents, unread, partition
        self._epoch, self._key = epoch, key
        self._window_bytes = extents.window_bytes(partition.setup.buffer_bytes, key is not None)
        # A dataset that fits in one window is shuffled perfectly: every rank reads all of it.
        self._whole = key is not None and extents.size <= self._window_bytes
        if self._whole:
            edges = np.arange(unread.count + 1)
        else:
            phase = 0 if key is None else randomness.key(key, "phase")
            samples = extents.chunk_edges(partition.setup, self._window_bytes, phase)
            edges = unread.count_before(samples)
            edges = edges[np.diff(edges, prepend=-1) > 0]
        order = np.arange(len(edges) - 1)
        if key is not None:
            order = randomness.permutation(randomness.key(key, "chunks"), len(order))
        self._order, self._edges = order, edges  # the edges are places in `unread`
        self._ends = np.cumsum(np.diff(edges)[order])  # in the sequence
        # For all chunks at once: look-ups in ascending order are several times as fast.
        self._spans = self._spans_of(edges[:-1], edges[1:])

    def windows(self, rank: int) -> Iterator[LazyWindow]:
        for starts, stops, count in self._window_chunks(rank):
            yield count, functools.partial(self._window, starts, stops)

    def unread_after(self, steps: int) -> SampleSet:
        """What is left when every rank has taken `steps`."""
        ranks = range(self._partition.setup.world_size)
        return self._unread.without(read for rank in ranks for read in self._read(rank, steps))

    def _window(self, starts: np.ndarray, stops: np.ndarray) -> Window:
        samples = self._unread.within(starts, stops)
        samples = samples[self._sort_keys(samples).argsort()]
        return Window(self._epoch, samples, self._reads(starts, stops))

    def _read(self, rank: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ranges that hold what the rank has had after `steps`, and no other unread sample."""
        taken, finished = self._partition.taken(rank, steps), []
        for starts, stops, count in self._window_chunks(rank):
            if taken < count:
                samples = self._unread.within(starts, stops)
                keys = self._sort_keys(samples)
                samples = samples.compress(keys < np.partition(keys, taken)[taken])
                yield samples, samples + 1
                break
            finished.append((starts, stops))
            taken -= count
        if finished:
            starts, stops = np.concatenate(finished, axis=1)
            yield starts, stops

    def _window_chunks(self, rank: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """For each window, its chunks as ranges of samples, and how many of those are unread."""
        if not (stretch := self._partition.stretch(rank)):
            return
        counts, (starts, stops, sizes) = self._chunks(stretch)
        cuts = [0, len(starts)]
        if not self._whole:
            # Even windows, so that each lasts long enough for the next to arrive.
            total, room = int(sizes.sum()), max(self._window_bytes - int(sizes.max()), 1)
            windows = 1 if total <= self._window_bytes else -(-total // room)
            numbers = (np.cumsum(sizes) - sizes) // -(-total // windows)
            cuts[1:1] = (np.flatnonzero(np.diff(numbers)) + 1).tolist()
        totals = np.add.reduceat(counts, cuts[:-1]).tolist()
        for (first, end), count in zip(itertools.pairwise(cuts), totals, strict=True):
            yield starts[first:end], stops[first:end], count

    def _chunks(self, stretch: range) -> tuple[np.ndarray, np.ndarray]:
        """The counts and spans of the chunks that a stretch of the sequence touches, cut to it."""
        first = int(self._ends.searchsorted(stretch.start, "right"))
        last = int(self._ends.searchsorted(stretch.stop))
        chunks = self._order[first : last + 1]
        starts, stops, spans = self._edges[chunks], self._edges[chunks + 1], self._spans[chunks]
        starts[0] = stops[0] - (self._ends[first] - stretch.start)
        stops[-1] -= self._ends[last] - stretch.stop
        spans[[0, -1]] = self._spans_of(starts[[0, -1]], stops[[0, -1]])
        return stops - starts, spans.T

    def _spans_of(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """For each range of places: the range of samples that it spans, and the most bytes."""
        starts, stops = self._unread.samples_at(starts), self._unread.samples_at(stops - 1) + 1
        return np.column_stack([starts, stops, self._extents.sizes(starts, stops)])

    def _sort_keys(self, samples: np.ndarray) -> np.ndarray:
        """A window is delivered in the order of these, which are all different."""
        if self._key is None:
            return samples
        return randomness.words(randomness.key(self._key, "samples"), samples)

    def _reads(self, starts: np.ndarray, stops: np.ndarray) -> list[tuple[int, int]]:
        if self._whole:
            return [(int(starts.min()), int(stops.max()))]
        starts, stops = np.sort(starts), np.sort(stops)
        apart = starts[1:] > stops[:-1]
        starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
        return list(zip(starts.tolist(), stops.tolist(), strict=True))
