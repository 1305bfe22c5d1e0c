"""Sets of sample numbers: at two bits for each number that one could hold, or as ranges."""

from collections.abc import Iterable

import numpy as np

_BELOW = np.array([(1 << bits) - 1 for bits in range(65)], "<u8")  # masks of the lowest bits
_AT_ONCE = 1 << 14  # bounds the temporary arrays


class SampleSet:
    """Some of the numbers below `limit`. A member's *place* is its rank within the set.

    Without `words` it holds them all, and takes no memory.
    """

    def __init__(self, limit: int, words: np.ndarray | None = None) -> None:
        self.limit = self.count = limit
        self._words = words  # a bit for each number, and at least one to spare
        if words is not None:
            self._before = np.zeros(len(words) + 1, np.int64)  # the members before each word
            for at in range(0, len(words), _AT_ONCE):
                self._before[1:][at : at + _AT_ONCE] = _count_bits(words[at : at + _AT_ONCE])
            self.count = int(np.cumsum(self._before, out=self._before)[-1])

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "SampleSet":
        if mask.all():
            return cls(len(mask))
        words, packed = np.zeros(len(mask) // 64 + 1, "<u8"), np.packbits(mask, bitorder="little")
        words.view(np.uint8)[: len(packed)] = packed
        return cls(len(mask), words)

    def subset(self, kept: np.ndarray) -> "SampleSet":
        """The members at the places where the mask `kept` is true."""
        if self._words is None:
            return SampleSet.from_mask(kept)
        mask = _bits(self._words)[: self.limit]
        np.place(mask, mask.copy(), kept)
        return SampleSet.from_mask(mask)

    def to_bytes(self) -> bytes:
        return b"" if self._words is None else self._words.tobytes()

    def samples_at(self, places: np.ndarray) -> np.ndarray:
        if self._words is None:
            return places
        samples = np.empty(len(places), np.int64)
        for at in range(0, len(places), _AT_ONCE):
            some = places[at : at + _AT_ONCE]
            word = self._before.searchsorted(some, "right") - 1
            samples[at : at + _AT_ONCE] = word * 64 + _nth_bit(
                self._words[word], some - self._before[word]
            )
        return samples

    def count_before(self, samples: np.ndarray) -> np.ndarray:
        """For a member, that is its place."""
        if self._words is None:
            return samples
        word = samples >> 6
        return self._before[word] + _count_bits(self._words[word] & _BELOW[samples & 63])

    def within(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The members in some ranges of numbers, in the ranges' order."""
        if self._words is None:
            return expand(starts, stops)
        word, masks = _masks(starts, stops)
        found = np.flatnonzero(_bits(self._words[word] & masks))
        return (word * 64)[found >> 6] + (found & 63)

    def without(self, ranges: Iterable[tuple[np.ndarray, np.ndarray]]) -> "SampleSet":
        """This set less some disjoint ranges of numbers, which come as (starts, stops)."""
        if self._words is None:
            words = np.full(self.limit // 64 + 1, _BELOW[64])
            words[-1] = _BELOW[self.limit % 64]
        else:
            words = self._words.copy()
        for starts, stops in ranges:
            word, masks = _masks(starts, stops)
            np.subtract.at(words, word, words[word] & masks)  # ranges may share a word
        return SampleSet(self.limit, words)


def _masks(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The words that each range touches, and its bits in them. No range may be empty."""
    first, last = starts >> 6, (stops - 1) >> 6
    heads, tails = ~_BELOW[starts & 63], _BELOW[stops - last * 64]
    if (first == last).all():
        return first, heads & tails
    ends = np.cumsum(last - first + 1)
    masks = np.full(ends[-1], _BELOW[64])
    masks[ends - 1 - (last - first)] = heads
    masks[ends - 1] &= tails
    return expand(first, last + 1), masks


def _bits(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


_BYTE_BITS = _bits(np.arange(256, dtype=np.uint8)).reshape(256, 8)
_COUNT_IN_BYTE = _BYTE_BITS.sum(axis=1, dtype=np.uint8)
_NTH_IN_BYTE = np.argsort(~_BYTE_BITS, axis=1, kind="stable")


def _running_counts(words: np.ndarray) -> np.ndarray:
    """Words whose byte i counts the bits in bytes 0 to i. NumPy 1 has no `bitwise_count`."""
    return _COUNT_IN_BYTE.take(words.view(np.uint8)).view("<u8") * np.uint64(0x0101010101010101)


def _count_bits(words: np.ndarray) -> np.ndarray:
    return (_running_counts(words) >> np.uint64(56)).astype(np.int64)


def _nth_bit(words: np.ndarray, nth: np.ndarray) -> np.ndarray:
    running = _running_counts(words).view(np.uint8)
    byte = (running.reshape(-1, 8) > nth[:, None]).argmax(axis=1)
    at = np.arange(len(words)) * 8 + byte
    value = words.view(np.uint8)[at]
    bit: np.ndarray = byte * 8 + _NTH_IN_BYTE[value, nth - (running[at] - _COUNT_IN_BYTE[value])]
    return bit


def expand(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Every number of every range, in the ranges' order."""
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def cover(numbers: np.ndarray, widest_gap: int) -> list[tuple[int, int]]:
    """The fewest ascending ranges that hold all the numbers, and span no wider gap between two."""
    numbers = np.sort(numbers)
    apart = np.diff(numbers) > widest_gap + 1
    starts, lasts = numbers[np.append(True, apart)], numbers[np.append(apart, True)]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))
