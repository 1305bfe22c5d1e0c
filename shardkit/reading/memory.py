"""Large buffers that bypass malloc, so that freeing one always returns it to the system."""

import contextlib
import mmap
import sys
import weakref

import numpy as np

from shardkit.errors import ShardkitError

_MADV_WIPEONFORK = 18


class OutOfMemory(ShardkitError, OSError):
    """The system refused a batch or a window."""


def allocate(size: int) -> np.ndarray:
    """Bytes that a forked child sees as zeros, so that it cannot keep a copy of them alive."""
    memory = _map(size)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
    return np.frombuffer(memory, np.uint8)


class Recycler:
    """Lends out buffers of one size, and takes each back once nothing can reach it.

    Fresh memory costs a page fault for every page, which for float batches rivals decoding.
    """

    def __init__(self, size: int, keep: int) -> None:
        self._size, self._keep = size, keep
        # Polled, as a finalizer would run in the caller's thread and could swallow its Ctrl-C.
        self._lent: list[tuple[mmap.mmap, weakref.ref[np.ndarray]]] = []

    def take(self) -> np.ndarray:
        lent, memory = self._lent, None
        # All are used in turn, so that resident memory reaches its level in the first few batches.
        if len(lent) >= self._keep:
            free = [place for place, (_, root) in enumerate(lent) if root() is None]
            oldest, _ = lent.pop(free[0] if free else 0)  # if still in use, it is left to its user
            memory = oldest if free else None
        if memory is None:
            memory = _map(self._size)
        root = np.frombuffer(memory, np.uint8)  # the base of every view and tensor made from it
        lent.append((memory, weakref.ref(root)))
        return root

    def clear(self) -> None:
        """Free the buffers; those still in use, when their users let go."""
        self._lent = []


def _map(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)  # private: no shared memory
    except OSError as error:
        raise OutOfMemory(
            f"Cannot allocate {size:,} bytes: {error.strerror}. Lower `batch_size` or "
            "`buffer_bytes`, or pass a `crop` or `max_pixels` if the images are large."
        ) from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
