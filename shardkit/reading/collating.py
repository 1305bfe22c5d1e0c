"""How a Dataset's items leave a DataLoader's worker: stacked in shared memory that is used again.

torch stacks each batch in fresh shared memory, whose page faults cost several times as much as the
decoding. So in such a worker, and only there, this module is the rule by which `default_collate`
stacks tensors and by which they are sent. They stay plain tensors throughout.

A batch travels as a locked file. The system keeps that lock for as long as any process maps the
file, so nothing is overwritten that someone can still reach.
"""

import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

_SMALLEST_SHARED = 1 << 20
_LONGEST_IDLE = 64  # stacks, after which a file that none of them used is given up
_OPEN_FILES = "/proc/self/fd"


def recycle_if_in_worker() -> None:
    """Not in place of the caller's own rule, nor of a strategy that spares file descriptors."""
    if (
        get_worker_info()
        and default_collate_fn_map[torch.Tensor] is collate_tensor_fn
        and torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
        and hasattr(os, "memfd_create")
        and os.path.isdir(_OPEN_FILES)
    ):
        files = _SharedFiles()
        default_collate_fn_map[torch.Tensor] = files.stack  # as torch's docs say to extend it
        reduction.register(torch.Tensor, files.send)


class _SharedFile:
    def __init__(self, size: int) -> None:
        self._descriptor = os.memfd_create("shardkit-batch")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, size)
        self._memory = mmap.mmap(self._descriptor, size)
        self.size, self.address, self.last_use = size, self.lend(size).ctypes.data, 0

    def lend(self, size: int) -> np.ndarray:
        root = np.frombuffer(self._memory, np.uint8, size)  # the base of every tensor in it
        self._root = weakref.ref(root)
        return root

    def is_free(self) -> bool:
        if self._root() is not None:  # asked first, as what is still here can yet be sent
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True

    def for_sending(self) -> Any:
        """Opened anew, as a duplicate would share its lock with this process."""
        with open(f"{_OPEN_FILES}/{self._descriptor}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return reduction.DupFd(file.fileno())


class _SharedFiles:
    def __init__(self) -> None:
        self._files: list[_SharedFile] = []  # the last used first
        self._uses, self._lock = 0, threading.Lock()

    def stack(self, tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        alike = all(_is_plain(each) and each.dtype == first.dtype for each in tensors)
        if not alike or (size := first.nbytes * len(tensors)) < _SMALLEST_SHARED:
            return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
        out = torch.from_numpy(self._take(size)).view(first.dtype).view(-1, *first.shape)
        return torch.stack(list(tensors), out=out)

    def send(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage() if _is_plain(tensor) else None
        for file in self._files:
            if storage is not None and storage.data_ptr() == file.address:
                form = tensor.storage_offset(), tensor.shape, tensor.stride()
                return _receive, (file.for_sending(), storage.nbytes(), tensor.dtype, form)
        return reduce_tensor(tensor)

    def _take(self, size: int) -> np.ndarray:
        with self._lock:
            self._uses += 1
            files = [each for each in self._files if self._uses - each.last_use <= _LONGEST_IDLE]
            free = (each for each in files if size <= each.size and each.is_free())
            file = next(free, None) or _SharedFile(size)
            file.last_use = self._uses
            self._files = [file, *(each for each in files if each is not file)]
            return file.lend(size)


def _receive(sent: Any, size: int, dtype: torch.dtype, form: tuple[Any, ...]) -> torch.Tensor:
    with open(sent.detach(), "r+b", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), size)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *form)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
