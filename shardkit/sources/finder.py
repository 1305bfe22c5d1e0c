"""Finding the files that a list names, though it may spell them otherwise than the disk does."""

import contextlib
import functools
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.base import Skip, Unreadable
from shardkit.sources.volumes import Member, Members
from shardkit.sources.volumes.folder import FolderVolume
from shardkit.sources.volumes.listing import HashIndex, NameList, row_numbers
from shardkit.text import fold


class Finder:
    """Finds listed files folder by folder, and looks at them in inode order, to spare the disk."""

    def __init__(self, folder: FolderVolume, encoding: str | None) -> None:
        """`encoding` is the list's."""
        self._folder, self._encoding = folder, encoding
        self._entries = functools.lru_cache(64)(
            lambda name: _Entries(os.path.join(folder.path, name))
        )

    def exists(self, path: str) -> bool:
        if "\0" in path or not 0 < len(path) <= MAX_NAME_BYTES:
            return False
        return os.path.isfile(os.path.join(self._folder.path, self._locate(path)[1]))

    def find(self, paths: NameList) -> tuple[Members, Sequence[int], dict[int, Skip]]:
        """The files that are there with their rows, and the other rows. All are in row order.

        `paths` gains the disk's spelling of those that it spells otherwise.
        """
        order, spelled_at = self._locate_all(paths)
        rows, missing = row_numbers(), dict[int, Skip]()

        def look_at(wanted: Iterable[int]) -> Iterator[tuple[int, Member]]:
            for row in wanted:
                name = paths[spelled_at[row]]
                try:
                    yield spelled_at[row], self._folder.member(name)
                    rows.append(row)
                    missing.pop(row, None)
                except Unreadable as problem:
                    reason = "it is a URL: download it first" if names.is_url(name) else problem
                    missing[row] = Skip(name, str(reason))

        def found() -> Iterator[tuple[int, Member]]:
            yield from look_at(order)
            yield from look_at(sorted(missing))  # a mount may have been away for a moment

        files = Members.among(paths, self._folder, found())
        order = np.asarray(rows).argsort().data
        skips = dict(sorted(missing.items()))
        return files.take(order), row_numbers(map(rows.__getitem__, order)), skips

    def find_all(self, paths: Sequence[str]) -> list[Member | Skip]:
        files, _, missing = self.find(NameList(paths))
        found = iter(files)
        return [missing.get(row) or next(found) for row in range(len(paths))]

    def _locate_all(self, paths: NameList) -> tuple[Sequence[int], Sequence[int]]:
        """The rows in inode order, and for each row, where `paths` has the disk's spelling."""
        inodes, spelled_at = np.zeros(len(paths), np.uint64), row_numbers(range(len(paths)))
        for _, rows in sorted(paths.by_folder(range(len(paths))).items()):
            for row, path in zip(rows, paths.at(rows), strict=True):
                inodes[row], spelled = self._locate(path)
                if spelled != path:
                    spelled_at[row] = len(paths)
                    paths.append(spelled)
        return inodes.argsort(kind="stable").astype(np.uint32).data, spelled_at

    def _locate(self, path: str) -> tuple[int, str]:
        """The inode, or 0 if it is not known, and the path as the disk spells it."""
        while path.startswith("./"):
            path = path[2:]
        folder, slash, base = path.rpartition("/")
        if (inode := self._entries(folder + slash).inode(base)) is not None:
            return inode, path
        # Some lists start relative paths with a slash.
        for start in ["/", ""] if path.startswith("/") else [""]:
            if (spelled := self._respell(start, path)) is not None:
                folder, slash, base = spelled.rpartition("/")
                return self._entries(folder + slash).inode(base) or 0, spelled
        return 0, path

    def _respell(self, found: str, path: str) -> str | None:
        """Forgive what Windows and macOS forgive, and a missing extension, if one file fits."""
        for component in filter(None, path.split("/")):
            if component not in (".", "..") and self._entries(found).inode(component) is None:
                fits = self._entries(found).like(_spellings(component, self._encoding))
                if len(fits) != 1:
                    return None
                component = fits[0]
            found += component + "/"
        return found[:-1]


class _Entries:
    """Of one folder, which may hold every file of the list."""

    def __init__(self, path: str) -> None:
        self._names, self._inodes = NameList(), array("Q")
        with contextlib.suppress(OSError, ValueError), os.scandir(path) as entries:
            for entry in entries:
                self._inodes.append(entry.inode())
                self._names.append(entry.name)
        self._exact = HashIndex(self._names)

    def inode(self, name: str) -> int | None:
        rows = self._exact.rows(name)
        return self._inodes[rows[0]] if rows else None

    def like(self, spellings: Iterable[str]) -> list[str]:
        """The names that the first fitting spelling fits."""
        found = (self._loose.rows(spelling) for spelling in spellings)
        return [self._names[row // 2] for row in next(filter(None, found), ())]

    @functools.cached_property
    def _loose(self) -> HashIndex:
        """Two keys for each entry: its name, and its stem if it is an image."""
        return HashIndex(
            key
            for name in self._names
            for key in (fold(name), names.is_image(name) and fold(name.rpartition(".")[0]) + "/")
        )


def _spellings(component: str, listed_in: str | None) -> Iterator[str]:
    yield fold(component)
    yield fold(component) + "/"  # a stem
    for encoding in ("utf-8", listed_in or "cp1252"):  # names on disk need not be in the locale's
        with contextlib.suppress(UnicodeError):
            yield fold(os.fsdecode(component.encode(encoding, "surrogateescape")))
