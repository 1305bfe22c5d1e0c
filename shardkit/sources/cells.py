"""A table's column, counted in little memory: most of its paths and captions differ."""

import functools
import itertools
import marshal
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from shardkit.sources.text import trim

_BLOCK_VALUES = 4096


def as_cell(value: object) -> str:
    return "" if value is None else trim(str(value))


class Cells:
    """Reads as a Counter of the cells that are not empty, once all of them have been added.

    Values are kept deflated, a block at a time, and their hashes tell which come again.
    """

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._blocks: list[bytes] = []
        self._hashes, self._counts = array("q"), array("I")

    def update(self, cells: Iterable[str | None]) -> None:
        self._open.update(filter(None, cells))
        if len(self._open) >= _BLOCK_VALUES:
            self._close_block()

    def __len__(self) -> int:
        return int(np.count_nonzero(self._totals))

    def __iter__(self) -> Iterator[str]:
        """Each value once, in order of first appearance."""
        is_first = self._totals.data
        blocks = (marshal.loads(zlib.decompress(block)) for block in self._blocks)
        return itertools.compress(itertools.chain.from_iterable(blocks), is_first)

    def values(self) -> list[int]:
        return self._totals[self._totals > 0].tolist()

    def total(self) -> int:
        return int(self._totals.sum())

    def _close_block(self) -> None:
        self._blocks.append(zlib.compress(marshal.dumps(list(self._open)), 1))
        self._hashes.extend(map(hash, self._open))
        self._counts.extend(self._open.values())
        self._open.clear()

    @functools.cached_property
    def _totals(self) -> np.ndarray:
        """For each value in the blocks, its count in the column, or 0 if it came before."""
        self._close_block()
        hashes, counts = np.asarray(self._hashes), np.asarray(self._counts)
        order = hashes.argsort(kind="stable")
        hashes.sort()
        again = np.flatnonzero(hashes[1:] == hashes[:-1]) + 1
        firsts = hashes.searchsorted(hashes[again])
        np.add.at(counts, order[firsts], counts[order[again]])
        counts[order[again]] = 0
        del self._hashes
        return counts
