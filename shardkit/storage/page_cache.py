"""Advice to the kernel's page cache. It does nothing where the system takes no advice."""

import contextlib
import mmap
import os
from collections.abc import Iterable

CAN_ADVISE = hasattr(os, "posix_fadvise")
_LARGEST_REQUEST = 1 << 20  # Linux quietly shortens a larger one to the device's limit


def request(fd: int, offset: int, size: int) -> None:
    """Queue the whole range at the disk at once, so that other readers cannot break it up."""
    if CAN_ADVISE:
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead past the range
            for start in range(offset, offset + size, _LARGEST_REQUEST):
                length = min(_LARGEST_REQUEST, offset + size - start)
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)


def read(fd: int, pieces: Iterable[tuple[int, memoryview]]) -> bool:
    """Fill each buffer from its offset, and stop at the first that would have to wait.

    Newer kernels do send that one to the disk. Raises OSError where a file system cannot tell.
    """
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    with contextlib.suppress(BlockingIOError):
        return all(os.preadv(fd, [out], at, os.RWF_NOWAIT) == len(out) for at, out in pieces)
    return False


def evict(fd: int, offset: int = 0, size: int = 0) -> None:
    """Drop a range, by default the whole file. Pages not yet written to disk stay."""
    if CAN_ADVISE:
        # The kernel keeps partly covered pages, which would pile up over an epoch.
        start = offset - offset % mmap.PAGESIZE
        length = size and size + (offset - start) + -(offset + size) % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)
