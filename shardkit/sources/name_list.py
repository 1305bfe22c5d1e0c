"""Millions of paths in little memory. As strings in a list, each would take 60 bytes more."""

import bisect
import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_SORTED_AT_ONCE = 1 << 15


def row_numbers(values: Iterable[int] = ()) -> "array[int]":
    return array("I", values)


def sorted_rows(rows: Sequence[int], key: Callable[[int], Any]) -> Iterator[int]:
    """As `sorted`, but in pieces, so that not all the keys are held at once."""
    pieces = (rows[at : at + _SORTED_AT_ONCE] for at in range(0, len(rows), _SORTED_AT_ONCE))
    return heapq.merge(*(row_numbers(sorted(piece, key=key)) for piece in pieces), key=key)


class HashIndex:
    """Finds the rows that have a key by its 64-bit hash, and holds no key."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        hashes = np.fromiter(map(hash, keys), np.int64)
        self._rows = hashes.argsort(kind="stable").astype(np.uint32).data
        hashes.sort()
        self._hashes = hashes.data
        self.has_repeats = bool((hashes[1:] == hashes[:-1]).any())

    def rows(self, key: Hashable) -> Sequence[int]:
        first = bisect.bisect_left(self._hashes, wanted := hash(key))
        return self._rows[first : bisect.bisect_right(self._hashes, wanted, first)]


class NameList:
    """Each folder is kept once, with its slash, and the base names as one run of bytes."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._folders: list[str] = []
        self._folder_numbers: dict[str, int] = {}
        self._folder_of = row_numbers()
        self._bases, self._edges = bytearray(), array("Q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        cut = name.rfind("/") + 1
        folder = name[:cut]
        if (number := self._folder_numbers.get(folder)) is None:
            number = self._folder_numbers[folder] = len(self._folders)
            self._folders.append(folder)
        self._folder_of.append(number)
        self._bases += name[cut:].encode("utf-8", "surrogatepass")
        self._edges.append(len(self._bases))

    def __len__(self) -> int:
        return len(self._folder_of)

    def __getitem__(self, row: int) -> str:
        base = self.base_bytes(row).decode("utf-8", "surrogatepass")
        return self._folders[self._folder_of[row]] + base

    def __iter__(self) -> Iterator[str]:
        return self.at(range(len(self)))

    def at(self, rows: Iterable[int]) -> Iterator[str]:
        folders, folder_of, bases, edges = self._folders, self._folder_of, self._bases, self._edges
        for row in rows:
            base = bases[edges[row] : edges[row + 1]].decode("utf-8", "surrogatepass")
            yield folders[folder_of[row]] + base

    def folders(self, rows: Iterable[int]) -> Iterator[str]:
        return map(self._folders.__getitem__, map(self._folder_of.__getitem__, rows))

    def by_folder(self, rows: Sequence[int]) -> dict[str, "array[int]"]:
        groups: dict[str, array[int]] = defaultdict(row_numbers)
        for folder, row in zip(self.folders(rows), rows, strict=True):
            groups[folder].append(row)
        return groups

    def base_bytes(self, row: int) -> bytearray:
        """A quick sort key within a folder: UTF-8 sorts as its text does."""
        return self._bases[self._edges[row] : self._edges[row + 1]]
