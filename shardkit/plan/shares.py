"""Dividing samples at random into a share and the rest, for `Dataset.split`."""

import itertools

import numpy as np

from shardkit.plan import randomness
from shardkit.plan.selection import Selection

_AT_ONCE = 1 << 16


def lasting_share(
    selection: Selection, groups: np.ndarray, fraction: float, key: int
) -> np.ndarray:
    """As `random_share`, but no sample changes sides when a dataset grows.

    The first packs are divided as one. Each append is divided on its own, and makes up for the
    rounding of those before it.
    """
    edges = []
    for start, each in zip(selection.starts, selection.choices, strict=False):
        stored = [0, *each.appended_at[each.joined_appends :], each.chosen.limit]
        edges.append(start + each.chosen.count_before(np.array(stored)))
    if all(len(each) == 2 for each in edges):
        return random_share(groups, fraction, key)
    mask, is_first = np.zeros((2, len(groups)), bool)
    for first, end, *_ in edges:
        is_first[first:end] = True
    mask[is_first] = random_share(groups[is_first], fraction, key)
    for part, own in enumerate(edges):
        since = own[0] if len(edges) == 1 else own[1]  # whatever the other datasets' growth
        seen, taken = np.zeros((2, int(groups.max(initial=0)) + 1), np.int64)
        for number, (first, end) in enumerate(itertools.pairwise([since, *own[1:]])):
            some, chosen = groups[first:end].astype(np.int64), mask[first:end]
            members = np.bincount(some, minlength=len(seen))
            seen += members
            if number:
                total = round(fraction * int(seen.sum())) - int(taken.sum())
                counts = _apportion(total, seen * fraction - taken, members)
                chosen[:] = _draw(some, counts, randomness.key(key, part, number))
            taken += np.bincount(some[chosen], minlength=len(seen))
    return mask


def random_share(groups: np.ndarray, fraction: float, key: int) -> np.ndarray:
    """A mask of `round(fraction * len(groups))` samples, with that fraction of each group to within
    a sample. Groups are numbered from 0."""
    members = np.zeros(int(groups.max(initial=0)) + 1, np.int64)
    for at in range(0, len(groups), _AT_ONCE):
        np.add.at(members, groups[at : at + _AT_ONCE], 1)
    counts = np.diff(np.rint(members.cumsum() * fraction).astype(np.int64), prepend=0)
    return _draw(groups, counts, key)


def _apportion(total: int, owed: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Counts as near to what each group is owed as its members allow, which add up to `total`."""
    counts: np.ndarray = np.clip(np.floor(owed), 0, members).astype(np.int64)
    total = min(max(total, 0), int(members.sum()))
    while short := total - int(counts.sum()):
        step = 1 if short > 0 else -1
        able = np.flatnonzero(counts < members if short > 0 else counts > 0)
        counts[able[((counts - owed)[able] * step).argsort(kind="stable")[: abs(short)]]] += step
    return counts


def _draw(groups: np.ndarray, counts: np.ndarray, key: int) -> np.ndarray:
    """A mask of so many samples of each group."""

    def lots(at: int) -> np.ndarray:
        """All different, and sorted by group before chance."""
        some = groups[at : at + _AT_ONCE].astype(np.uint64)
        return some << np.uint64(32) | randomness.short_words(key, np.arange(at, at + len(some)))

    blocks = range(0, len(groups), _AT_ONCE)
    ranked = np.full(len(groups) + 1, np.iinfo(np.uint64).max, np.uint64)
    for at in blocks:
        ranked[:-1][at : at + _AT_ONCE] = lots(at)
    ranked.sort()
    firsts = np.arange(len(counts), dtype=np.uint64) << np.uint64(32)
    bounds = ranked[ranked.searchsorted(firsts) + counts]
    del ranked
    mask = np.empty(len(groups), bool)
    for at in blocks:
        mask[at : at + _AT_ONCE] = lots(at) < bounds[groups[at : at + _AT_ONCE]]
    return mask
