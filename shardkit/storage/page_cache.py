"""Advice to the kernel's page cache, and reads from it or around it, where the system allows."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterable

import numpy as np

from shardkit.storage import machine

CAN_ADVISE = hasattr(os, "posix_fadvise")
_LARGEST_REQUEST = 1 << 20
_LIBC = ctypes.PyDLL(None)  # keeps the GIL, as the calls are brief


def request(fd: int, offset: int, size: int) -> None:
    """Queue the whole range at the disk at once, so that other readers cannot break it up."""
    if CAN_ADVISE:
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead past the range
            # The gaps after cut requests would be read out of order, which on FUSE makes gcsfuse
            # and mountpoint-s3 start their download again.
            step = min(_LARGEST_REQUEST, machine.longest_read_ahead(os.fstat(fd).st_dev))
            first, stop = offset - offset % mmap.PAGESIZE, offset + size  # the limit is in pages
            for start in range(first, stop, step):
                os.posix_fadvise(fd, start, min(step, stop - start), os.POSIX_FADV_WILLNEED)


def read_cached(fd: int, pieces: Iterable[tuple[int, memoryview]]) -> bool:
    """Fill each buffer from its offset, and stop at the first that is not cached.

    It takes two checks. RWF_NOWAIT refuses to wait, but may still send the read to the disk.
    mincore does not, but calls everything cached in a file that this user may not write to.
    """
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    with contextlib.suppress(ValueError):  # an empty file cannot be mapped
        file = np.frombuffer(mmap.mmap(fd, 0, prot=mmap.PROT_READ), np.uint8)  # never touched
        return all(
            _is_resident(file[at - at % mmap.PAGESIZE : at + len(out)])
            and read_without_waiting(fd, at, out)
            for at, out in pieces
        )
    return False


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


def _is_resident(mapped: np.ndarray) -> bool:
    pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
    failed = _LIBC.mincore(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped)), pages)
    return not failed and 0 not in pages.raw
