"""A source's files by path, on a disk or on a server.

A kind that can be remote opens its files with `open_file`, and finds their neighbours with
`beside`: the functions of `os.path` would make a plain string of a RemotePath.
"""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any, Self

from shardkit.errors import ShardkitError
from shardkit.storage import LocalStore, Store

# Reads in a row double in size: a glance at a header is cheap, and a sweep takes few requests.
_FIRST_READ, _LARGEST_READ = 64 << 10, 4 << 20


class RemotePath(str):
    """A URL without its secrets, which carries the store that has them. It pickles."""

    store: Store
    name: str  # in the store; "" is its folder
    size: int | None  # if a listing told it

    def __new__(cls, store: Store, name: str = "", size: int | None = None) -> Self:
        path = super().__new__(cls, store.describe(name).rstrip("/"))
        path.store, path.name, path.size = store, name, size
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.name, self.size)


def open_file(path: str, buffering: int = -1) -> Any:
    """As `open(path, "rb")`."""
    if isinstance(path, RemotePath):
        return _RemoteFile(path)
    return open(path, "rb", buffering=buffering)


def beside(path: str, name: str) -> str:
    """Another file in the same folder."""
    if isinstance(path, RemotePath):
        return RemotePath(path.store, os.path.join(os.path.dirname(path.name), name))
    return os.path.join(os.path.dirname(path), name)


def read_if_there(path: str, size: int = -1) -> bytes | None:
    """An error of the moment is raised, as it does not tell whether there is such a file."""
    try:
        with open_file(path) as file:
            return file.read(size)
    except OSError as error:
        # A web server may say "forbidden" of a file that it does not have.
        hidden = isinstance(error, PermissionError) and isinstance(path, RemotePath)
        absent = isinstance(error, FileNotFoundError | IsADirectoryError)
        if absent or hidden or error.errno == errno.ENAMETOOLONG:
            return None
        raise


def size_and_time(path: str) -> tuple[int, int] | None:
    """As a listing gives them, which on a server is without a time. None if it cannot be told."""
    try:
        if isinstance(path, RemotePath):
            return path.store.size(path.name), 0
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, times_of(status)


def times_of(status: os.stat_result) -> int:
    """63 bits: of when it was modified, above when its inode was, which no program can set back."""
    return status.st_mtime_ns % (2**31 - 1) << 32 | status.st_ctime_ns % (2**32 - 5)


def was_modified(then: tuple[int, int], now: tuple[int, int]) -> bool:
    """Of two sizes and times. A new link or mode does not count."""
    return (then[0], then[1] >> 32) != (now[0], now[1] >> 32)


def store_around(path: str) -> Store:
    """The folder that holds a file."""
    if not isinstance(path, RemotePath):
        return LocalStore(os.path.dirname(path))
    store: Any = path.store
    for folder in path.name.split("/")[:-1]:
        store = store.child(folder)
    return store


@contextlib.contextmanager
def stopping_on_failure(path: str, *passed: type[OSError]) -> Iterator[None]:
    """A server's failure must not pass for a damaged or a missing file."""
    try:
        yield
    except passed:
        raise
    except OSError as error:
        raise ShardkitError(
            f"Cannot read {path}: {str(error.strerror or error).rstrip('.')}. The same command "
            "carries on from the finished work."
        ) from error


class SizedFile(io.RawIOBase):
    """A file of a known size. A subclass's `readinto` reads at `_position`, and moves it."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, position + (0, self._position, self._size)[whence])
        return self._position


class _RemoteFile(SizedFile):
    def __init__(self, path: RemotePath) -> None:
        with stopping_on_failure(path, FileNotFoundError, PermissionError):
            super().__init__(path.store.size(path.name) if path.size is None else path.size)
        self._path, self._start, self._held = path, 0, bytearray()

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        done = 0
        while done < len(out):
            if not 0 <= self._position - self._start < len(self._held):
                self._fetch(len(out) - done)
            piece = memoryview(self._held)[self._position - self._start :][: len(out) - done]
            out[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return done

    def _fetch(self, wanted: int) -> None:
        onward = 0 <= self._position - self._start - len(self._held) < _LARGEST_READ
        size = max(wanted, _FIRST_READ, 2 * len(self._held) * onward)
        size = min(size, _LARGEST_READ, self._size - self._position)
        with stopping_on_failure(self._path):
            self._held = self._path.store.read(self._path.name, self._position, size)
        self._start = self._position
