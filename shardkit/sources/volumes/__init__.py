"""Where a source's files are kept: a folder, a bucket, a tar or a zip.

Listing any of them gives a Tree of Members, so one rule can find the classes in all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from shardkit.sources.base import Skip, Unreadable
from shardkit.sources.names import is_clutter
from shardkit.sources.paths import RemotePath
from shardkit.sources.volumes.listing import Member, Members

__all__ = ["Member", "Members", "Tree", "Volume", "prefetch_range"]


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
