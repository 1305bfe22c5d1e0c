"""A listed file, and a list of millions of them."""

import copy
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from shardkit.sources.base import check_file_size
from shardkit.sources.name_list import NameList, row_numbers, sorted_rows
from shardkit.sources.names import folder_order

if TYPE_CHECKING:
    from shardkit.sources.volumes import Volume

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
