"""What torch.cuda does not offer, from the CUDA or HIP runtime that PyTorch itself has loaded."""

import ctypes
from collections import defaultdict
from typing import Any

import torch

_NON_BLOCKING = 1  # it does not take turns with the default stream

# None is ever destroyed: PyTorch's allocator may still refer to it.
_idle_streams: defaultdict[int, list[int]] = defaultdict(list)


def take_stream(index: int, priority: int) -> int | None:
    """A stream that nobody else has, on the calling thread's device; None if none can be made."""
    try:
        return _idle_streams[index].pop()
    except IndexError:
        handle, create = ctypes.c_void_p(), _function("StreamCreateWithPriority")
    if create and not create(ctypes.byref(handle), _NON_BLOCKING, priority):
        return handle.value
    clear_error()
    return None


def give_back_stream(index: int, handle: int) -> None:
    _idle_streams[index].append(handle)


def clear_error() -> None:
    """Or PyTorch would blame it on this thread's next kernel."""
    if take_error := _function("GetLastError"):
        take_error()


def has_driver() -> bool:
    """Loading it starts nothing."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _function(name: str) -> Any:
    """A look-up in a library also searches those that it needs. A static build hides them."""
    prefix = "hip" if torch.version.hip else "cuda"
    return getattr(ctypes.CDLL(torch._C.__file__), prefix + name, None)
