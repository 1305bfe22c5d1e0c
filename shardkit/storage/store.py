"""A folder of files, on a disk or on a server: `Store` reads it, and `Folder` also writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, Protocol, Self, TypeVar

T = TypeVar("T")

# Each stands for one content of a file, as an ETag does.
Versions = frozenset[Hashable]


class Store(ABC):
    """A folder of files to read. It pickles, survives a fork and is safe in threads.

    A failed read raises OSError: FileNotFoundError for a missing file, `ShortRead` for a cut one.
    """

    location: str  # for messages, so free of secrets
    parallel_reads = 1  # a second reader turns a hard disk's streaming into seeking
    keeps_copies = False  # so damaged bytes may be sound if they are fetched again

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        """Fill `out` with the file's bytes from `offset` on."""

    def stream_into(self, name: str, offset: int, out: memoryview, *, keep_cached: bool) -> None:
        """As `read_into`, for a chunk of many megabytes that will not be needed again soon."""
        self.read_into(name, offset, out)

    def path(self, name: str) -> str | None:
        """Where the file is mounted, if reading it there is all that this store would do."""
        return None

    def may_seek(self, name: str) -> bool:
        """Whether the file may lie on a hard disk, which several readers at once slow down."""
        return self.parallel_reads == 1

    def stream_cached(self, name: str, offset: int, out: memoryview) -> bool:
        """Fill `out` if the page cache has it all. Unlike `read_cached`, a miss may cost a seek."""
        return False

    def read_cached(self, name: str, pieces: Iterable[tuple[int, memoryview]]) -> bool:
        """Fill each buffer from its offset. Gives up at the first that the page cache lacks."""
        return False

    def prefetch(self, name: str, size: int) -> None:  # noqa: B027
        """Hint that many small reads of the file's first `size` bytes will follow."""

    def distrust(self, name: str) -> None:  # noqa: B027
        """Bytes of this file were found damaged: drop any copy."""

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        """Fill several buffers with consecutive bytes. Gives the versions read, if it can tell."""
        for out in outs:
            self.read_into(name, offset, out)
            offset += out.nbytes
        return frozenset()

    def read(self, name: str, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(name, offset, memoryview(data))
        return data

    def describe(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"


class Lock(Protocol):
    """The right to be a folder's only writer."""

    lost: bool  # to another writer, who took this one for dead

    def acquire(self) -> None:
        """Raises Taken."""

    def check(self) -> None:
        """Bring `lost` up to date. Raises Taken if it is."""

    def release(self) -> None: ...


class Folder(Store):
    """A store that can also be listed and written to."""

    @abstractmethod
    def child(self, name: str) -> Self:
        """A folder inside this one, which need not exist. "" is this one."""

    @abstractmethod
    def parent(self) -> Self | None: ...

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """Each file's size, and None for each folder. A missing folder is empty."""

    @abstractmethod
    def writing(self, name: str, *, durable: bool = True) -> AbstractContextManager[BinaryIO]:
        """A file that appears, whole, if the block ends well. `durable` outlasts a power cut."""

    @abstractmethod
    def transfer(self, name: str, target: Self, new_name: str) -> None:
        """Have a file appear in `target`, without reading it. It may or may not stay here too."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_all(self) -> None:
        """Remove the folder, with all that is in it."""

    @abstractmethod
    def lock(self) -> Lock: ...

    def make(self) -> None:
        """Create the folder, before writing to it. A bucket has no need."""

    def sync(self) -> None:
        """Have the transfers and removals so far outlast a power cut."""

    def get(self, name: str) -> bytes:
        return bytes(self.read(name, 0, self.size(name)))

    def put(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def each(self, work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`map`, as many at once as this storage serves well."""
        return list(map(work, items))


class Taken(Exception):
    """Someone else has the lock."""


class Unavailable(OSError):
    """A server kept failing until the retries ran out. Nothing is known to be damaged."""


class ShortRead(OSError):
    """The file ends at byte `end`, before the range that was asked for does."""

    def __init__(self, end: int) -> None:
        super().__init__(f"the file is cut short: nothing at byte {end:,}")
        self.end = end
