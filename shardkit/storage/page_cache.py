"""Advice to the kernel's page cache, and reads from it or around it, where the system allows."""

import contextlib
import ctypes
import errno
import fcntl
import io
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator

from shardkit.storage import machine, turns

CAN_ADVISE = hasattr(os, "posix_fadvise")
_LARGEST_REQUEST = 1 << 20
_POLL_SECONDS = 0.002
_PAST_ANY_HUGE_PAGE = 1 << 30
_LIBC = ctypes.PyDLL(None)  # keeps the GIL, as the calls are brief
_LIBC.mmap.restype = ctypes.c_void_p
_MAP_FAILED = ctypes.c_void_p(-1).value


def request(file: io.FileIO, offset: int, size: int) -> None:
    """Queue the whole range at the disk in one turn, so that other readers cannot break it up."""
    if not CAN_ADVISE:
        return
    with contextlib.suppress(OSError):
        fd = file.fileno()
        device = os.fstat(fd).st_dev
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead past the range
        # The gaps after cut requests would be read out of order, which on FUSE makes gcsfuse
        # and mountpoint-s3 start their download again.
        step = min(_LARGEST_REQUEST, machine.longest_read_ahead(device))
        first, stop = offset - offset % mmap.PAGESIZE, offset + size  # the limit is in pages
        in_one_piece = contextlib.nullcontext(lambda: False)
        line = turns.in_line(str(file.name), device) if stop - first > step else in_one_piece
        with line as is_behind:
            for start in range(first, stop, step):
                length = min(step, stop - start)
                while is_behind() and not _is_known_cached(fd, start, length):
                    time.sleep(_POLL_SECONDS)
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)


def read_cached(fd: int, pieces: Iterable[tuple[int, memoryview]]) -> bool:
    """Fill each buffer from its offset, and stop at the first that is not cached.

    It takes two checks. RWF_NOWAIT refuses to wait, but may still send the read to the disk.
    mincore does not, but calls everything cached in a file that this user may not write to.
    """
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    with _mincore(fd, os.fstat(fd).st_size) as seems_cached:
        return all(
            seems_cached(at, len(out)) and read_without_waiting(fd, at, out) for at, out in pieces
        )


def read_without_waiting(fd: int, offset: int, out: memoryview) -> bool:
    """Fill `out` if all of it is cached. If not, the disk may be asked for some of the rest."""
    with contextlib.suppress(OSError, AttributeError):  # it would wait, or the system cannot tell
        return os.preadv(fd, [out], offset, os.RWF_NOWAIT) == len(out)
    return False


def read_around(fd: int, offset: int, out: memoryview) -> bool:
    """Fill `out` straight from a local disk. False if the file or the alignment forbids it.

    A request to a disk has room for 128 or so pieces of memory. The cache's scattered pages make
    small requests, so that a few ranks overflow the disk's queue and are let in by turns, with a
    seek each. Huge pages in `out` make large ones.
    """
    if not (hasattr(os, "O_DIRECT") and machine.is_local_disk(os.fstat(fd).st_dev)):
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        return os.preadv(fd, [out], offset) == len(out)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # a failing disk is not asked twice
            raise
        return False
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def evict(fd: int, offset: int = 0, size: int = 0) -> None:
    """Drop a range, by default the whole file. Pages not yet written to disk stay."""
    if CAN_ADVISE:
        # The kernel keeps partly covered pages, which would pile up over an epoch.
        start = offset - offset % mmap.PAGESIZE
        length = size and size + (offset - start) + -(offset + size) % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def _is_known_cached(fd: int, offset: int, size: int) -> bool:
    """Where mincore calls everything cached, it says so of a page past the file's end too."""
    nowhere = os.fstat(fd).st_size + _PAST_ANY_HUGE_PAGE
    with _mincore(fd, nowhere + 1) as seems_cached:
        return seems_cached(offset, size) and not seems_cached(nowhere, 1)


@contextlib.contextmanager
def _mincore(fd: int, length: int) -> Iterator[Callable[[int, int], bool]]:
    """Asks about an offset and a size, in a map of `length` bytes that is never touched."""
    mapped, origin = ctypes.c_size_t(length), ctypes.c_long(0)
    address = _LIBC.mmap(None, mapped, mmap.PROT_READ, mmap.MAP_SHARED, fd, origin)

    def seems_cached(offset: int, size: int) -> bool:
        if address == _MAP_FAILED or offset + size > length:
            return False
        before = offset % mmap.PAGESIZE
        pages = ctypes.create_string_buffer(-(-(before + size) // mmap.PAGESIZE))
        start = ctypes.c_void_p(address + offset - before)
        return not _LIBC.mincore(start, ctypes.c_size_t(before + size), pages) and all(pages.raw)

    try:
        yield seems_cached
    finally:
        if address != _MAP_FAILED:
            _LIBC.munmap(ctypes.c_void_p(address), mapped)
