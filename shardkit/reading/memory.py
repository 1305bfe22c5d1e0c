"""Large buffers that bypass malloc, so that freeing one always returns it to the system."""

import contextlib
import mmap
import sys
import weakref
from collections import deque

import numpy as np

_MADV_WIPEONFORK = 18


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
        self._size = size
        # Used in turn, so that resident memory reaches its level in the first few batches.
        self._free = deque((_map(size) for _ in range(keep)), maxlen=keep)

    def take(self) -> np.ndarray:
        memory = self._free.popleft() if self._free else _map(self._size)
        root = np.frombuffer(memory, np.uint8)  # the base of every view and tensor made from it
        weakref.finalize(root, self._give_back, memory).atexit = False
        return root

    def clear(self) -> None:
        """Free the buffers, and those still lent out as they come back."""
        self._free = deque(maxlen=0)

    def _give_back(self, memory: mmap.mmap) -> None:
        self._free.append(memory)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)  # private: no shared memory
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
