"""torch.cuda on a CPU, as unkind as CUDA may be, for shardkit's own `Gpu` to call.

Queued work runs only when something is entitled to its result, while the CPU threads write at once.
So a wait that is missing gives wrong pixels every time.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections import defaultdict, deque
from unittest import mock

import torch

from shardkit.imaging import native
from shardkit.imaging.cuda import gpu as real
from shardkit.imaging.cuda import runtime

_GARBAGE = 0xA5
_LOST = "CUDA error: unspecified launch failure"
_seeds = itertools.count(1)


class Stream:
    def __init__(self, cuda, priority=0):
        self._cuda, self.index = cuda, cuda.current_device()
        self.cuda_stream = id(self)
        self._queue, self.queued = deque(), 0

    def put(self, work):
        with self._cuda.lock:
            self._queue.append(work)
            self.queued += 1

    def run_until(self, count):
        with self._cuda.lock:
            while self.queued - len(self._queue) < count:
                self._queue.popleft()()

    def synchronize(self):
        self.run_until(self.queued)


class Event:
    def __init__(self, cuda, blocking=False):
        self._cuda = cuda

    def record(self, stream):
        self._cuda.touch()
        self.complete = functools.partial(stream.run_until, stream.queued)

    def synchronize(self):
        self._cuda.touch()
        self.complete()
        if self._cuda.lost:
            raise RuntimeError(_LOST)


class Cuda:
    """Stands in for the module. `contexts` holds every device that any thread has used."""

    def __init__(self, count):
        self.count, self.contexts, self.pinned = count, set(), {}
        self.lock, self._thread = threading.RLock(), threading.local()
        self._loop_streams, self.side_streams = {}, set()
        self.lost, self.can_pin, self.last_error = False, True, 0
        self.made_streams, self.recorded = {}, []  # the last, of Tensor.record_stream
        self.Stream, self.Event = functools.partial(Stream, self), functools.partial(Event, self)

    def device_count(self):
        return self.count

    def is_initialized(self):
        return bool(self.contexts)

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, index):
        self._thread.device = index
        self.touch()

    def touch(self):
        self.contexts.add(self.current_device())

    @contextlib.contextmanager
    def device(self, index):
        before = self.current_device()
        self.set_device(index)
        try:
            yield
        finally:
            self._thread.device = before

    def _device_count_nvml(self):
        return self.count

    def cudaStreamCreateWithPriority(self, handle, flags, priority):
        self.touch()
        stream = self.Stream()
        self.made_streams[stream.cuda_stream], handle._obj.value = stream, stream.cuda_stream
        return 0

    def cudaGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def ExternalStream(self, handle, index):
        assert self.made_streams[handle].index == index
        return self.made_streams[handle]

    @contextlib.contextmanager
    def stream(self, stream):
        self._loop_streams[stream] = self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = None

    def set_stream(self, stream):
        self._thread.stream = stream
        self.side_streams.add(stream.cuda_stream)

    def current_stream(self, index):
        chosen = getattr(self._thread, "stream", None)
        return chosen or self._loop_streams.setdefault(index, self.Stream())

    def synchronize(self, index=None):
        """Finish the training loop's work, as reading a batch on the host would."""
        for stream in list(self._loop_streams.values()):
            stream.synchronize()
        if self.lost:
            raise RuntimeError(_LOST)

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.touch()
        if not self.can_pin:
            self.last_error = 1
            return self.last_error
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        ctypes.memset(address, _GARBAGE, self.pinned.pop(address))
        return 0

    def empty_cache(self):
        self.touch()


class SimulatedGpu(real.Gpu):
    def __init__(self, index):
        super().__init__(index)
        self.device = torch.device("cpu")
        self._last_allocated = None

    def run(self, work, *args):
        real.cuda.touch()
        as_now = torch.inference_mode(torch.is_inference_mode_enabled())
        real.cuda.current_stream(self.index).put(functools.partial(as_now(work), *args))

    def copy(self, target, source):
        """Kernels would follow whatever an overwritten upload holds, so it loses the device."""
        cuda, address = real.cuda, source.data_ptr()
        if any(0 <= address - start < size for start, size in list(cuda.pinned.items())):
            queued = source.clone()
            self.run(lambda: torch.equal(source, queued) or setattr(cuda, "lost", True))
        super().copy(target, source)

    def launch(self, launch, arena, out):
        cuda = real.cuda
        arguments = launch, arena.numpy(), out.numpy(), next(_seeds)
        self.run(lambda: cuda.lost or native.kernel.emulate(*arguments))

    def allocate(self, size):
        """Its last owner has freed it, with work still queued on this stream."""
        memory = super().allocate(size)
        self._last_allocated = memory.untyped_storage().fill_(_GARBAGE)
        self.run(self._last_allocated.fill_, _GARBAGE)
        return memory

    def close(self):
        """A slot's memory is freed though queued work refers to it, and someone else fills it."""
        super().close()
        if self._last_allocated is not None:
            self._last_allocated.fill_(_GARBAGE)


class LaunchingGpu(SimulatedGpu):
    launch = real.Gpu.launch


@contextlib.contextmanager
def simulate(count=1, real_launches=False):
    """Inside, device="cuda" gives CPU tensors: call `synchronize()` before reading them."""
    cuda, gpu = Cuda(count), LaunchingGpu if real_launches else SimulatedGpu
    has_context = cuda.contexts.__contains__

    def record_stream(tensor, stream):
        cuda.recorded.append((tensor.data_ptr(), stream))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a team of threads only slows such small work down
    try:
        with (
            mock.patch.multiple(real, cuda=cuda, Gpu=gpu, _has_context=has_context),
            mock.patch.object(runtime, "_function", lambda name: getattr(cuda, f"cuda{name}")),
            mock.patch.object(runtime, "_idle_streams", defaultdict(list)),
            mock.patch.object(torch.Tensor, "record_stream", record_stream),
        ):
            yield cuda
    finally:
        torch.set_num_threads(threads)
