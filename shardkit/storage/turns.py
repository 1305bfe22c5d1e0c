"""The readers of one hard disk, in any process, queue their chunks at it one after another.

A chunk is many requests, and the disk seeks wherever those of two chunks alternate. A reader's
*ticket* is a shared lock on one byte of a folder. Such a lock needs no right to write, refuses
nobody, leaves nothing behind and dies with its holder. Its offset tells when the reader came, and
for which half second the ticket is good. The others merely look for earlier tickets, and heed them
only while the disk has a backlog. So a stopped reader, which cannot renew its ticket, is forgotten
within a second, and no disk is left idle for a turn's sake.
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

_PERIOD_MICROSECONDS = 500_000
_PERIOD_BYTES = 1 << 30  # of offsets, one for each microsecond at which a reader may have come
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
    """Gives a function that takes or renews a ticket, and tells whether to let others go first."""
    queue = machine.disk_queue(device) if machine.may_seek(device) else None
    if not queue:
        yield lambda: False
        return
    folders = _meeting_places(os.path.dirname(path), device)
    folders = folders or _meeting_places(os.path.dirname(os.path.realpath(path)), device)
    arrival, ticket = _microseconds(), 0

    def is_behind() -> bool:
        nonlocal ticket
        held, ticket = ticket, _microseconds() // _PERIOD_MICROSECONDS * _PERIOD_BYTES + arrival
        if ticket != held:
            for place in places:
                for offset in ticket, ticket + _PERIOD_BYTES:  # this period's, and the next one's
                    _lock(place, _F_OFD_SETLK, fcntl.F_RDLCK, offset, 1)
        return any(_has_ticket_before(place, ticket) for place in places) and _has_backlog(queue)

    with contextlib.ExitStack() as undo:
        places = [undo.enter_context(_opened(folder)) for folder in folders]
        for place in places:  # closing frees no lock while a forked child has the descriptor too
            undo.callback(_lock, place, _F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
        yield is_behind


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


def _has_ticket_before(place: int, ticket: int) -> bool:
    reach = _PERIOD_BYTES // 2  # short of the period before
    found = _lock(place, _F_OFD_GETLK, fcntl.F_WRLCK, ticket - reach, reach)
    return (found.type, found.length) == (fcntl.F_RDLCK, 1)  # a longer lock is not a ticket


def _has_backlog(queue: machine.DiskQueue) -> bool:
    text = ctypes.create_string_buffer(512)
    with _opened(queue.statistics) as file:
        _LIBC.read(file, text, ctypes.c_size_t(len(text)))
    return any(int(count) >= queue.room * _BACKLOG for count in text.value.split()[8:9])


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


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
