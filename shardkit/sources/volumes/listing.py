"""A listed file, and a listing of millions of them in little memory."""

import bisect
import copy
import heapq
import itertools
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableSequence,
    Sequence,
)
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from shardkit.sources.base import Skip, Unreadable, check_file_size
from shardkit.sources.names import folder_order, is_clutter
from shardkit.sources.paths import RemotePath

_SORTED_AT_ONCE = 1 << 15
_SIZE, _PLACE, _DETAIL = range(3)
_TYPES = "qQq"  # of those columns


class Member(NamedTuple):
    name: str
    size: int
    volume: "Volume"
    place: int  # ascending in storage order: an inode or an offset
    detail: int = 0  # the volume's own; it changes when the file is edited

    def read(self) -> bytes:
        check_file_size(self.size)
        with self.volume.open() as read:
            return read(self)


class Volume(ABC):
    """Where members are kept. It is hashable and pickles small."""

    path: str  # of the folder or the outermost archive

    @property
    def sequential(self) -> bool:
        """Whether members can be reached only by reading from the start."""
        return False

    @abstractmethod
    def open(self) -> AbstractContextManager[Callable[[Member], bytes]]:
        """Give a function that reads a member, or raises Unreadable."""

    def open_for(
        self, members: Iterable[Member]
    ) -> AbstractContextManager[Callable[[Member], bytes]]:
        """As `open`, for a part's members, which a server sends faster all at once."""
        return self.open()

    def prefetch(self, members: Iterable[Member]) -> None:
        """Pull the members into the page cache."""
        with self.open() as read:
            for member in members:
                with suppress(Unreadable):
                    read(member)


def prefetch_range(path: str, offset: int, size: int) -> None:
    """Pull stored bytes into the page cache without parsing them. Errors wait for the reader."""
    if isinstance(path, RemotePath):
        return
    buffer = memoryview(bytearray(min(size, 1 << 20)))
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while size > 0 and (count := file.readinto(buffer[:size])):
            size -= count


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
    """Each folder is kept once, with its slash, and the base names as one run of bytes.

    As strings in a list, each name would take 60 bytes more.
    """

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


class Members(Sequence[Member]):
    """Held by column, in 50 bytes and a base name each. As objects, each would take 300.

    A selection shares the columns, and takes 4 bytes a member. Going through one column is
    faster than going through the members.
    """

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._rows = row_numbers()
        self._names = NameList()
        self._volumes: list[Volume] = []
        self._numbers: list[MutableSequence[int]] = [array(code) for code in _TYPES]
        self.extend(members)

    @classmethod
    def among(cls, names: NameList, volume: "Volume", found: Iterable[tuple[int, Member]]) -> Self:
        """Members whose names are not stored again. Each comes with its name's row in `names`."""
        members = cls()
        members._names, members._volumes = names, [volume] * len(names)
        members._numbers = [array(code, [0]) * len(names) for code in _TYPES]
        for row, (_, size, _, place, detail) in found:
            members._describe(row, size, place, detail)
        return members

    def append(self, member: Member) -> None:
        self.add(*member)

    def extend(self, members: Iterable[Member]) -> None:
        for member in members:
            self.add(*member)

    def add(self, name: str, size: int, volume: "Volume", place: int, detail: int = 0) -> None:
        self._names.append(name)
        self._volumes.append(volume)
        for column in self._numbers:
            column.append(0)
        self._describe(len(self._volumes) - 1, size, place, detail)

    def _describe(self, row: int, *numbers: int) -> None:
        self._rows.append(row)
        sizes, places, details = self._numbers
        try:
            sizes[row], places[row], details[row] = numbers
        except OverflowError:  # an archive may state any number
            self._numbers[:] = map(list, self._numbers)
            self._describe(self._rows.pop(), *numbers)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._select(self._rows[index])
        row = self._rows[index]
        size, place, detail = (column[row] for column in self._numbers)
        return Member(self._names[row], size, self._volumes[row], place, detail)

    def __iter__(self) -> Iterator[Member]:
        sizes, places, details = map(self._column, self._numbers)
        return map(Member, self.names(), sizes, self._column(self._volumes), places, details)

    def names(self) -> Iterator[str]:
        return self._names.at(self._rows)

    def folders(self) -> Iterator[str]:
        """Each one's folder with its slash, or ""."""
        return self._names.folders(self._rows)

    def sizes(self) -> Iterator[int]:
        return self._column(self._numbers[_SIZE])

    def details(self) -> Iterator[int]:
        return self._column(self._numbers[_DETAIL])

    def take(self, indices: Iterable[int]) -> Self:
        return self._select(map(self._rows.__getitem__, indices))

    def where(self, wanted: Iterable[object]) -> Self:
        """`wanted` has a truth value for each member."""
        return self._select(itertools.compress(self._rows, wanted))

    def named(self, test: Callable[[str], object]) -> Self:
        return self.where(map(test, self.names()))

    def in_name_order(self) -> Self:
        return self._select(sorted_rows(self._rows, self._names.__getitem__))

    def in_folder_order(self, prefix: str) -> Self:
        """As ImageFolder sorts the names below `prefix`."""
        groups = self._names.by_folder(self._rows)
        folders = sorted(groups, key=lambda folder: folder_order(folder[len(prefix) :]))
        ordered = (sorted_rows(groups.pop(folder), self._names.base_bytes) for folder in folders)
        return self._select(itertools.chain.from_iterable(ordered))

    def storage_order(self) -> Mapping["Volume", Sequence[int]]:
        """Each volume, with the indices of its members by rising place."""
        groups: dict[Volume, array[int]] = defaultdict(row_numbers)
        for volume, run in itertools.groupby(range(len(self)), self._volume_at):
            groups[volume].extend(run)
        places = np.asarray(self._numbers[_PLACE])[self._rows]
        for group in groups.values():
            indices = np.asarray(group)  # sorted where they lie
            indices[:] = indices[places[indices].argsort(kind="stable")]
        return groups

    def _volume_at(self, index: int) -> "Volume":
        return self._volumes[self._rows[index]]

    def _column(self, values: Sequence[Any]) -> Iterator[Any]:
        return map(values.__getitem__, self._rows)

    def _select(self, rows: Iterable[int]) -> Self:
        selection = copy.copy(self)
        selection._rows = row_numbers(rows)
        return selection


@dataclass
class Tree:
    members: Members = field(default_factory=Members)
    folders: set[str] = field(default_factory=set)  # at least the empty ones
    skips: list[Skip] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the archives on disk that hold the members
    inner: dict[str, "Tree"] = field(default_factory=dict)  # tars listed in passing, by name

    def admit(self, raw_name: str) -> str | None:
        """An archive member's name in plain form, or None if it is to be passed over."""
        components = [part for part in raw_name.split("/") if part not in ("", ".")]
        if ".." in components or "\0" in raw_name:
            self.skips.append(Skip(raw_name, "the name is not a path inside the archive"))
        elif components and not any(map(is_clutter, components)):
            return "/".join(components)
        return None
