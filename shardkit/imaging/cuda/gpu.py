"""Every call of torch.cuda. The rest of the CUDA path also runs on a CPU, against a simulation."""

import functools
import mmap
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, cuda

from shardkit.errors import UsageError
from shardkit.imaging.cuda import runtime

if TYPE_CHECKING:
    from shardkit.imaging.cuda.driver import Launcher

Event = cuda.Event
Stream = cuda.Stream
Launch = tuple[int, int, int, int]  # the kernel, the blocks in a row, the rows, and the step

_PORTABLE = 1  # cudaHostRegisterPortable
_PRIORITY = -1  # high: a side stream's short kernels should not queue behind the model's


def count_devices() -> int | None:
    """None if to count them would start CUDA, after which a process cannot fork or choose one."""
    if not cuda.is_initialized() and torch.version.cuda and runtime.has_driver():
        ask = getattr(cuda, "_device_count_nvml", None)  # private, so it may go
        if not ask or ask() < 0:  # as with MIG ids
            return None
    return cuda.device_count()


def require_device(device: torch.device, count: int | None) -> None:
    if count is None:
        return
    if not count:
        built = torch.version.cuda or torch.version.hip
        cause = "PyTorch finds none" if built else "this PyTorch was built without CUDA"
        raise UsageError(
            f'device="{device}" needs a CUDA device, and {cause}. Check `nvidia-smi`, '
            'CUDA_VISIBLE_DEVICES and the build of PyTorch, or pass device="cpu".'
        )
    if (device.index or 0) >= count:
        raise UsageError(f'device="{device}" does not exist: the last is cuda:{count - 1}.')


def own_index(device: torch.device, local_rank: int | None) -> int:
    """The device named, else the calling thread's if the user chose one, else the rank's."""
    require_device(device, count := cuda.device_count())
    if device.index is not None:
        return device.index
    own = (local_rank or 0) % count  # some launchers show each rank one device
    if not cuda.is_initialized():
        return own
    # Device 0 is also current where nobody chose, so it counts only if it alone is in use.
    current = cuda.current_device()
    return current if current or (_has_context(0) and not _has_context(own)) else own


def is_lost(index: int) -> bool:
    """Whether a fault has ruined the device's context, which lasts until the process ends."""
    if not (cuda.is_initialized() and _has_context(index)):
        return False
    try:
        cuda.synchronize(index)
    except RuntimeError:
        return True
    return False


def _has_context(index: int) -> bool:
    ask = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # private, so it may go
    return bool(ask and ask(index))


class Gpu:
    """A device and a side stream, which stay current on the thread that makes this.

    Work goes to the calling thread's current stream. Other threads must be inside `selected()`:
    on a thread that has chosen no device, even a query of an event makes a context on device 0.
    """

    def __init__(self, index: int) -> None:
        cuda.set_device(index)
        # PyTorch hands out a few streams in turn, so one of those may also carry collectives.
        own = self._own_stream = runtime.take_stream(index, _PRIORITY)
        side = cuda.ExternalStream(own, index) if own else cuda.Stream(priority=_PRIORITY)
        cuda.set_stream(side)
        self.index, self.device = index, torch.device("cuda", index)
        self.name, self._stream_handle = f"cuda:{index}", side.cuda_stream
        self._reserved: list[weakref.ref[Tensor]] = []
        self._pinned: list[Tensor] = []

    def selected(self) -> AbstractContextManager[Any]:
        return cuda.device(self.index)

    def run(self, work: Callable[..., Any], *args: Any) -> None:
        """Queue work on the device. Its arguments must keep their contents until it is done."""
        work(*args)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.run(target.copy_, source, True)  # non-blocking

    def launch(self, launch: Launch, arena: Tensor, out: Tensor) -> None:
        """Queue one of GPU_KERNELS on the side stream."""
        self.run(self._launcher.launch, *launch, arena.data_ptr(), out.data_ptr())

    @functools.cached_property
    def _launcher(self) -> "Launcher":
        from shardkit.imaging.cuda.driver import Launcher  # decoder="cpu" needs no cuda.bindings

        return Launcher(self.index, self._stream_handle)

    def current_stream(self) -> Stream | None:
        return cuda.current_stream(self.index)

    def mark(self) -> Event | None:
        """An event that completes with the work queued so far."""
        event = cuda.Event(blocking=True)  # a thread that waits for it sleeps, and does not spin
        event.record(cuda.current_stream(self.index))
        return event

    def block_until(self, event: Event | None) -> None:
        if event is not None:
            event.synchronize()

    def allocate(self, size: int) -> Tensor:
        """Device bytes. Work that is queued on the current stream may still be using them."""
        if torch.is_inference_mode_enabled():  # no thread outside that mode could write to them
            with torch.inference_mode(False):
                return self.allocate(size)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def reserve(self, size: int) -> Tensor:
        """As `allocate`, and they count as held while the tensor lives."""
        memory = self.allocate(size)
        self._reserved.append(weakref.ref(memory))
        return memory

    def pin(self, size: int) -> Tensor:
        """Host bytes, pinned if possible. PyTorch's would be rounded to a power of 2, and kept."""
        # A shared mapping, so that a fork cannot move this process off the pinned pages.
        memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        if int(cuda.cudart().cudaHostRegister(memory.data_ptr(), size, _PORTABLE)):
            runtime.clear_error()
        else:
            self._pinned.append(memory)
        return memory

    def device_bytes(self) -> int:
        return sum(len(memory) for held in self._reserved if (memory := held()) is not None)

    def pinned_bytes(self) -> int:
        return sum(map(len, self._pinned))

    def close(self) -> None:
        """Once all work is done and the tensors are dropped: give their memory back."""
        while self._pinned:
            memory = self._pinned.pop()
            cuda.cudart().cudaHostUnregister(memory.data_ptr())
        if self._own_stream:
            runtime.give_back_stream(self.index, self._own_stream)
            self._own_stream = None
        cuda.empty_cache()  # no other stream could use what is cached for the side stream
