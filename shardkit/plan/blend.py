"""The order of an epoch that has weights, several stored datasets, or one that was appended to.

A `Blend` lays the epoch's deliveries out in one sequence. It deals them from *strata*, each a set
of samples that is gone through a number of times, chunk by chunk. So any stretch of the sequence
has every stratum's proportion, takes few large reads, and holds its share of a heavy sample's
copies.
`BlendOrder` deals that sequence to the ranks a window at a time, and shuffles each window.
A *scattered* blend has no regard for where samples lie: it is shuffled perfectly, or in the order
in which they were selected.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shardkit.plan import randomness, weights
from shardkit.plan.extents import Extents
from shardkit.plan.order import LazyWindow, Window
from shardkit.plan.partition import Partition, Setup
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.selection import Selection

_LATEST_APPENDS = 6
_ANY_SETUP = Setup(1, 1, 512 << 20)  # a perfect shuffle must not depend on one


class Stratum:
    """Passes over the samples between some chunks' `edges`. Their numbers count from `first`."""

    def __init__(
        self, samples: SampleSet, first: int, copies: range, edges: np.ndarray, key: int
    ) -> None:
        self._samples, self._first, self._copies, self.key = samples, first, copies, key
        edges = samples.count_before(edges)
        self._count = int(edges[-1] - edges[0])
        self.length = self._count * len(copies)
        edges = edges[np.diff(edges, prepend=-1) > 0]
        order = randomness.permutation(key, len(edges) - 1)
        self._ends = np.cumsum(np.diff(edges)[order])
        self._shifts = edges[order + 1] - self._ends

    def at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sample numbers, and which copy each is."""
        count = self._count
        passes, places = np.divmod(places, count)
        places = (places + self.key % count) % count  # a lone chunk, too, begins anywhere
        places += self._shifts[self._ends.searchsorted(places, "right")]
        return self._first + self._samples.samples_at(places), passes + self._copies.start


class Blend:
    """`setup`, the epoch's first, decides the size of chunks."""

    def __init__(
        self,
        extents: Extents,
        selection: Selection,
        setup: Setup,
        shuffle: bool,
        key: int,
        scattered: bool = False,
    ) -> None:
        self._extents, self._selection, self._shuffle = extents, selection, shuffle
        self._key, self._scattered = key, scattered
        self._order = selection.order if scattered and not shuffle else None
        parts = [choice.weights for choice in selection.choices]
        counts = weights.draw_counts(parts, selection.weight, randomness.key(key, "counts"))
        if shuffle:
            self._strata = list(self._make_strata(counts, _ANY_SETUP if scattered else setup, key))
        else:
            self._before = np.zeros(selection.count + 1, np.uint32)  # deliveries before each sample
            for first, each in zip(selection.starts, counts, strict=False):
                self._before[first + 1 :][: len(each)] = each
            if self._order is not None:
                self._before[1:] = self._before[1:][self._order]
            np.cumsum(self._before, out=self._before)

    def window_length(self, buffer_bytes: int) -> int:
        """By the mean size of a sample, with room for a window whose samples are larger."""
        starts, choices = self._selection.stored_starts, self._selection.choices
        sizes = self._extents.sizes(starts[:-1], starts[1:]).tolist()
        epoch_bytes = sum(
            each.total_weight * size / each.chosen.limit
            for each, size in zip(choices, sizes, strict=True)
        )
        mixes = self._shuffle and not self._scattered  # or else a large window gains nothing
        room = self._extents.window_bytes(buffer_bytes, mixes) * 2 // 3
        return max(room * self._selection.weight // (epoch_bytes or 1), 1)

    def window(self, epoch: int, places: np.ndarray) -> Window:
        return Window.of(epoch, *self._at(places), self._scattered)

    def _at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stored samples at some places of the sequence, and which copy each is."""
        if not self._shuffle:
            numbers = self._before.searchsorted(places.astype(np.uint32), "right") - 1
            ordered = numbers if self._order is None else self._order[numbers]
            return self._selection.stored(ordered), places - self._before[numbers]
        left = self._selection.epoch_length
        if self._scattered:
            places = randomness.permuted(randomness.key(self._key, "scatter"), places, left)
        numbers, copies = np.empty((2, len(places)), np.int64)
        rows, places = np.arange(len(places)), places.astype(np.uint64)
        for stratum in self._strata:  # each takes evenly spaced places of those that are left
            length = np.uint64(stratum.length)
            scaled = places * length + np.uint64(randomness.key(stratum.key, "phase") % left)
            before, rest = np.divmod(scaled, np.uint64(left))
            own = rest + length >= left
            numbers[rows[own]], copies[rows[own]] = stratum.at(before[own].astype(np.int64))
            rows, places, left = rows[~own], (places - before)[~own], left - stratum.length
        return self._selection.stored(numbers), copies

    def _make_strata(
        self, counts: Iterator[np.ndarray], setup: Setup, key: int
    ) -> Iterator[Stratum]:
        selection, extents = self._selection, self._extents
        window_bytes = extents.window_bytes(setup.buffer_bytes, shuffle=True)
        if extents.size <= window_bytes:  # shuffled perfectly
            stored_edges = np.arange(extents.count + 1)
        else:
            stored_edges = extents.chunk_edges(setup, window_bytes, randomness.key(key, "phase"))
        for part, each in enumerate(counts):
            start, stop = selection.stored_starts[part : part + 2]
            choice, first, sections = selection.choices[part], int(selection.starts[part]), []
            for low, high in _sections(choice.appended_at, stop - start):
                inner = stored_edges[slice(*stored_edges.searchsorted([start + low, start + high]))]
                edges = np.concatenate([[low], inner - start, [high]])
                sections.append(choice.chosen.count_before(edges))
            for samples, copies in _sets_by_count(each):
                for number, edges in enumerate(sections if samples.count and copies else ()):
                    own_key = randomness.key(key, "stream", part, copies.start) ^ number
                    if (stratum := Stratum(samples, first, copies, edges, own_key)).length:
                        yield stratum


def _sections(appended_at: Sequence[int], count: int) -> Iterator[tuple[int, int]]:
    """The first pack and each append, which were shuffled apart.

    A stratum costs a seek in every window, so of many the oldest appends share one.
    """
    own = [*appended_at[:1], *appended_at[1:][-_LATEST_APPENDS:]]
    return itertools.pairwise([0, *own, count])


def _sets_by_count(counts: np.ndarray) -> Iterator[tuple[SampleSet, range]]:
    """Few sets, and the copies that each delivers: all samples as often as the rarest one, and then
    a set for each binary digit of what remains."""
    distinct = counts[:1] if counts.strides == (0,) else counts
    least, most = int(distinct.min()), int(distinct.max())
    yield SampleSet(len(counts)), range(least)
    for digit in range((most - least).bit_length()):
        passes, mask = 1 << digit, np.empty(len(counts), bool)
        for at in range(0, len(counts), 1 << 20):
            mask[at : at + (1 << 20)] = counts[at : at + (1 << 20)] - least & passes
        yield SampleSet.from_mask(mask), range(least + passes - 1, least + 2 * passes - 1)


class BlendOrder:
    """For one setup. `unread` holds places in the blend; `key` seeds the shuffle, or is None."""

    def __init__(
        self, blend: Blend, unread: SampleSet, partition: Partition, epoch: int, key: int | None
    ) -> None:
        self._blend, self._unread, self._partition = blend, unread, partition
        self._epoch, self._key = epoch, key
        window_length = blend.window_length(partition.setup.buffer_bytes)
        self._windows = -(-len(partition.stretch(0)) // window_length)

    def windows(self, rank: int) -> Iterator[LazyWindow]:
        for share in self._shares(rank):
            yield len(share), functools.partial(self._window, share)

    def unread_after(self, steps: int) -> SampleSet:
        """What is left when every rank has taken `steps`."""
        ranks = range(self._partition.setup.world_size)
        return self._unread.without(read for rank in ranks for read in self._read(rank, steps))

    def _window(self, share: range) -> Window:
        return self._blend.window(self._epoch, self._in_order(share))

    def _read(self, rank: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        taken, finished = self._partition.taken(rank, steps), []
        for share in self._shares(rank):
            if taken < len(share):
                places = self._in_order(share)[:taken]
                yield places, places + 1
                break
            finished.append(share)
            taken -= len(share)
        yield self._spans(finished)

    def _shares(self, rank: int) -> Iterator[range]:
        """The rank's windows, as ranges of what is unread. Under a shuffle the ranks take turns, so
        that they all go through the blend together."""
        partition, world_size = self._partition, self._partition.setup.world_size
        own, shortest = partition.stretch(rank), partition.stretch(world_size - 1)
        longer = shortest.stop - len(shortest) * world_size  # the first ranks may have one more

        def dealt(ranks: int, windows: int) -> int:
            """To the first ranks, in their first windows."""
            more, fewer = ((len(shortest) + extra) * windows // self._windows for extra in (1, 0))
            return min(ranks, longer) * more + max(ranks - longer, 0) * fewer

        for done, after in itertools.pairwise(range(self._windows + 1) if own else ()):
            first, end = (len(own) * each // self._windows for each in (done, after))
            start = own.start + first
            if self._key is not None:
                start = dealt(world_size, done) + dealt(rank, after) - dealt(rank, done)
            if first < end:
                yield range(start, start + end - first)

    def _spans(self, shares: list[range]) -> tuple[np.ndarray, np.ndarray]:
        ends = np.array([end for share in shares for end in (share[0], share[-1])], np.int64)
        ends = self._unread.samples_at(ends)
        return ends[::2], ends[1::2] + 1

    def _in_order(self, share: range) -> np.ndarray:
        places = self._unread.within(*self._spans([share]))
        if self._key is None:
            return places
        return places[randomness.words(randomness.key(self._key, "samples"), places).argsort()]
