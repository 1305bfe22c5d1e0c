"""The readers of one hard disk, in any process, queue their chunks at it one after another.

A chunk is many requests, and the disk seeks wherever those of two chunks alternate. A reader's
*ticket* is a shared lock on one byte of a folder, at the offset that is the time of its arrival.
Such a lock needs no right to write, refuses nobody, leaves nothing behind and dies with its holder.
The others merely look for earlier tickets, and heed them only while they are fresh and the disk has
a backlog. So a stopped reader is soon forgotten, and no disk is left idle for a turn's sake.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from shardkit.storage import machine

_FRESH_NS = 1_000_000_000  # in which a hard disk reads a dozen chunks
_BACKLOG = 1 / 4  # of the disk's queue, which is long on a fast disk that calls itself rotational
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # which a Python built for old systems lacks
_LIBC = ctypes.PyDLL(None)  # keeps the GIL: beside a busy thread, each call would wait 5 ms for it


class _Range(ctypes.Structure):
    """Linux's `struct flock`."""

    _fields_ = (
        ("type", ctypes.c_short),
        ("whence", ctypes.c_short),
        ("start", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("pid", ctypes.c_int),
    )


@contextlib.contextmanager
def in_line(path: str, device: int) -> Iterator[Callable[[], bool]]:
    """Take a ticket to read a file. Gives a function that tells whether to let others go first."""
    queue = machine.disk_queue(device) if machine.may_seek(device) else None
    if not queue:
        yield lambda: False
        return
    folders = _meeting_places(os.path.dirname(path), device)
    folders = folders or _meeting_places(os.path.dirname(os.path.realpath(path)), device)
    with contextlib.ExitStack() as undo:
        places = [undo.enter_context(_opened(folder)) for folder in folders]
        arrival = time.monotonic_ns()
        for place in places:
            _lock(place, _F_OFD_SETLK, fcntl.F_RDLCK, arrival, 1)
            # Closing would not free it while a forked child has the descriptor too.
            undo.callback(_lock, place, _F_OFD_SETLK, fcntl.F_UNLCK, arrival, 1)
        yield lambda: any(_has_ticket_before(p, arrival) for p in places) and _has_backlog(queue)


@functools.lru_cache
def _meeting_places(folder: str, device: int) -> frozenset[Path]:
    """The folder, which containers share, and its disk's topmost, which other datasets share."""
    real, found = Path(os.path.realpath(folder)), []
    for each in (real, *real.parents):
        with contextlib.suppress(OSError):
            if each.stat().st_dev != device:
                break
            found += [each] * os.access(each, os.R_OK)
    return frozenset(found[:1] + found[-1:])


def _has_ticket_before(place: int, arrival: int) -> bool:
    oldest = max(time.monotonic_ns() - _FRESH_NS, 0)
    if oldest >= arrival:
        return False
    found = _lock(place, _F_OFD_GETLK, fcntl.F_WRLCK, oldest, arrival - oldest)
    return (found.type, found.length) == (fcntl.F_RDLCK, 1)  # a longer lock is not a ticket


def _has_backlog(queue: machine.DiskQueue) -> bool:
    text = ctypes.create_string_buffer(512)
    with _opened(queue.statistics) as file:
        _LIBC.read(file, text, ctypes.c_size_t(len(text)))
    return any(int(count) >= queue.room * _BACKLOG for count in text.value.split()[8:9])


def _lock(place: int, command: int, kind: int, start: int, length: int) -> _Range:
    """Where the system refuses, the range comes back as it was given, and nobody takes turns."""
    asked = _Range(kind, os.SEEK_SET, start, length)
    _LIBC.fcntl(place, command, ctypes.byref(asked))
    return asked


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """A descriptor, or else -1, on which every call fails."""
    descriptor = _LIBC.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
    try:
        yield descriptor
    finally:
        _LIBC.close(descriptor)
