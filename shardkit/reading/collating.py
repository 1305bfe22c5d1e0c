"""How a Dataset's items leave a DataLoader's worker: stacked in shared memory that is used again.

torch stacks each batch in fresh shared memory, whose page faults cost several times as much as the
decoding. So in a worker the items are `_Pair`s, which torch's `default_collate` hands to this
module. Any other `collate_fn` sees tuples, and the loop gets a list of plain tensors.

A batch travels as a locked file. The system keeps that lock for as long as any process maps the
file, so nothing is overwritten that someone can still reach.
"""

import fcntl
import mmap
import os
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

_SMALLEST_SHARED = 1 << 20
_LONGEST_IDLE = 64  # stacks, after which a file that none of them used is given up
_OPEN_FILES = "/proc/self/fd"


def pair_type() -> type[tuple[Any, ...]]:
    """Whoever shares tensors by another strategy has too few file descriptors for this one."""
    possible = hasattr(os, "memfd_create") and os.path.isdir(_OPEN_FILES)
    by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    return _Pair if get_worker_info() and possible and by_descriptor else tuple


class _Pair(tuple[Any, ...]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self[:],)


class _SharedFile:
    def __init__(self, size: int) -> None:
        self.size, self.pid, self.last_use = size, os.getpid(), 0
        self._descriptor = os.memfd_create("shardkit-batch")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, size)
        self._memory = mmap.mmap(self._descriptor, size)
        self._root: weakref.ref[np.ndarray] | None = None

    def lend(self, size: int) -> np.ndarray:
        root = np.frombuffer(self._memory, np.uint8, size)  # the base of every tensor in it
        self._root = weakref.ref(root)
        return root

    def is_free(self) -> bool:
        """Here first: what is still here can yet be sent."""
        if self._root and self._root() is not None:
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
        self._uses = 0

    def take(self, size: int) -> _SharedFile:
        self._uses += 1
        oldest, pid = self._uses - _LONGEST_IDLE, os.getpid()
        files = [each for each in self._files if each.last_use >= oldest and each.pid == pid]
        free = (each for each in files if size <= each.size and each.is_free())
        file = next(free, None) or _SharedFile(size)
        file.last_use = self._uses
        self._files = [file, *(each for each in files if each is not file)]
        return file


_FILES = _SharedFiles()


class _Collated(list[Any]):
    """What `default_collate` returns in a worker. It arrives as a list."""

    def __init__(self) -> None:
        self._lent: dict[int, tuple[_SharedFile, np.ndarray]] = {}  # by address

    def stack(self, tensors: Sequence[torch.Tensor], *, collate_fn_map: Any) -> Any:
        first = tensors[0]
        alike = all(
            _is_plain(t) and (t.shape, t.dtype) == (first.shape, first.dtype) for t in tensors
        )
        if not alike or (size := first.nbytes * len(tensors)) < _SMALLEST_SHARED:
            return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
        file = _FILES.take(size)
        root = file.lend(size)
        self._lent[root.ctypes.data] = file, root
        out = torch.from_numpy(root).view(first.dtype).view(len(tensors), *first.shape)
        return torch.stack(list(tensors), out=out)

    def for_sending(self) -> tuple[Any, ...]:
        """As it is by now, since a `collate_fn` may have changed it."""
        return list, (self._packed(self[:]),)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _packed(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._packed, value))
        lent = _is_plain(value) and self._lent.get(value.untyped_storage().data_ptr())
        return _Sent(lent[0], value) if lent else value


class _Sent:
    """Unpickles as the tensor."""

    def __init__(self, file: _SharedFile, tensor: torch.Tensor) -> None:
        self._file, self._tensor = file, tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor, size = self._tensor, self._tensor.untyped_storage().nbytes()
        form = tensor.storage_offset(), tensor.shape, tensor.stride()
        return _receive, (self._file.for_sending(), size, tensor.dtype, form)


def _receive(sent: Any, size: int, dtype: torch.dtype, form: tuple[Any, ...]) -> torch.Tensor:
    with open(sent.detach(), "r+b", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), size)
    storage = torch.frombuffer(memory, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *form)


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.is_cpu and value.layout == torch.strided and not value.requires_grad


def _collate_pairs(batch: Sequence[Any], *, collate_fn_map: Any) -> Any:
    collated, rules = _Collated(), dict(collate_fn_map)
    del rules[_Pair]
    if rules.get(torch.Tensor) is collate_tensor_fn:  # and not the caller's own
        rules[torch.Tensor] = collated.stack
    collated += collate(batch, collate_fn_map=rules)
    return collated


default_collate_fn_map[_Pair] = _collate_pairs  # the way that torch documents to extend it
reduction.register(_Collated, _Collated.for_sending)
