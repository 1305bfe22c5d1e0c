"""Batches are made in a few slots of device memory. The caller takes a slot's memory, or a copy.

    a slot's thread and stream:   wait for `vacant`, fill the slot, wait until that is done
    the caller's stream:          give the slot other memory, or copy from it; record `vacant`

A slot's work never queues behind the model's, and one slot is prepared while another's kernels run.

Its stream has a high priority, and is not from PyTorch's pool, which collectives use too.

The caller gets the slot's own memory, which all views share, so a batch needs no `record_stream`.
It gets a copy if the batch fills at most half of that memory or its views differ in type. Masks,
boxes and a transform's results are always copied, so that keeping one does not keep them all.
"""

import contextlib
import functools
import itertools
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardkit.errors import ShardkitError, warn
from shardkit.imaging.cuda.gpu import Event, Gpu, Stream
from shardkit.imaging.cuda.rounds import RoundRunner
from shardkit.reading import threads
from shardkit.reading.decode.interface import BatchBuilder, Outputs, Wait

PINNED_BYTES = 32 << 20  # for each slot

_NOT_PINNED = "CUDA will not pin host memory here, so uploads to the device are slower."
_ALIGNMENT = 256
_CLOSE_SECONDS = 30.0  # a device that hangs should not hold up the process's exit too


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class DeviceSlot:
    """All that touches its stream goes through `submit`, and ends with the device idle."""

    gpu: Gpu

    def __init__(self) -> None:
        self._drop_memory()
        self.vacant: Event | None = None
        self._allocated_on: Stream | None = None
        self.busy_seconds, self.gpu_images, self.cpu_images = 0.0, 0, 0
        self.thread: threading.Thread | None = None
        self.pool = threads.ThreadPool("gpu", 1)

    def submit(self, work: Callable[..., Any], *args: Any) -> threads.Call[Any]:
        return self.pool.submit(functools.partial(work, *args))

    def open(self, open_gpu: Callable[[], Gpu], pinned_size: int) -> None:
        self.thread, self.gpu = threading.current_thread(), open_gpu()
        self.pinned = self.gpu.pin(aligned(pinned_size))

    def renew(self, size: int) -> None:
        """Take other memory from the calling thread's stream, to which it will return when freed.

        So in a loop that drops its batches, the same few blocks go round.
        """
        memory, self._allocated_on = self.gpu.allocate(size), self.gpu.current_stream()
        self.vacant, self.memory, self.size = self.gpu.mark(), memory, size

    def give_away(self) -> torch.UntypedStorage:
        """The filled memory, for use on the calling thread's stream."""
        memory, allocated_on = self.memory, self._allocated_on
        self.renew(self.size)
        if self._allocated_on is not None and self._allocated_on != allocated_on:
            memory.record_stream(self._allocated_on)
        return memory.untyped_storage()

    def copy_out(
        self, start: int, count: int, dtype: torch.dtype, into: torch.dtype | None = None
    ) -> Tensor:
        """Values from a byte on, in a tensor that belongs to the calling thread's stream."""
        copy = torch.empty(count, dtype=into or dtype, device=self.gpu.device)
        self.gpu.copy(copy, self.memory[start : start + count * dtype.itemsize].view(dtype))
        return copy

    @contextlib.contextmanager
    def copying_out(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.vacant = self.gpu.mark()

    def send(self, start: int, source: np.ndarray) -> None:
        """Copy host bytes of any size into the slot."""
        for first in range(0, len(source), len(self.pinned)):
            piece = source[first : first + len(self.pinned)]
            np.copyto(self.pinned.numpy()[: len(piece)], piece)
            self.upload([(start + first, 0, len(piece))])

    def upload(self, copies: list[tuple[int, int, int]]) -> None:
        """Each copy is a place in the slot, a place in pinned memory and a size, in bytes."""
        for target, source, size in copies:
            self.gpu.copy(self.memory[target : target + size], self.pinned[source : source + size])
        self.gpu.block_until(self.gpu.mark())

    def claim(self) -> None:
        self.gpu.block_until(self.vacant)

    def close(self) -> None:
        try:
            with contextlib.suppress(RuntimeError):  # a lost device has nothing left to wait for
                self.claim()
            self._drop_memory()  # a traceback may keep the slot alive
            self.gpu.close()
        finally:
            self.pool.close()

    def _drop_memory(self) -> None:
        self.memory = self.pinned = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.size = 0  # of `memory`
        self.rounds: RoundRunner | None = None  # if the GPU decodes


class DeviceSlots:
    def __init__(self, open_gpu: Callable[[], Gpu], count: int, pinned_size: int) -> None:
        self._slots = [DeviceSlot() for _ in range(count)]
        self._turns = itertools.cycle(self._slots)
        try:
            self.on_each(lambda slot: slot.open(open_gpu, pinned_size))
            if not all(slot.gpu.pinned_bytes() for slot in self):
                warn(_NOT_PINNED)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[DeviceSlot]:
        return iter(self._slots)

    def on_each(self, work: Callable[[DeviceSlot], None]) -> None:
        for slot in self._slots:
            slot.submit(work, slot).result()

    def take(self) -> DeviceSlot:
        """Batches leave in order, so the batch that had it has been delivered or cancelled."""
        return next(self._turns)

    def stats(self) -> dict[str, Any]:
        return {
            "device": self._slots[0].gpu.name,
            "device_bytes": sum(slot.gpu.device_bytes() + slot.size for slot in self),
            "pinned_bytes": sum(slot.gpu.pinned_bytes() for slot in self),
        }

    def close(self) -> None:
        """Each slot frees its memory once the work before that is done."""
        closing = [slot.submit(slot.close) for slot in self]
        # A finalizer can run on any thread.
        if threading.current_thread() not in [slot.thread for slot in self]:
            threads.wait_for(closing, _CLOSE_SECONDS)
            for slot in self:
                slot.pool.close()


class SlotBuilder(BatchBuilder):
    """A batch that is made in a slot, by one or more steps on the slot's thread."""

    def __init__(self, slot: DeviceSlot) -> None:
        self._slot, self._cancelled = slot, False
        self._steps: list[threads.Call[None]] = []

    def wait(self, seconds: float) -> bool:
        return self._steps[-1].wait(seconds)

    def result(self) -> Outputs:
        gpu = self._slot.gpu
        try:
            for step in self._steps:
                step.result()
            with gpu.selected():
                return self._take_out()
        except torch.cuda.OutOfMemoryError:  # the loop's own tensors: it may want to catch this
            raise
        except (RuntimeError, ShardkitError) as error:  # from PyTorch, and from a launch
            raise ShardkitError(f"Cannot make a batch on {gpu.name}: {error}") from error

    def cancel(self) -> None:
        self._cancelled = True

    @abstractmethod
    def _take_out(self) -> Outputs:
        """In memory that the slot will not touch again."""

    def _then(self, work: Callable[..., None], *args: Any) -> Wait:
        step = self._slot.submit(self._step, work, args)
        self._steps.append(step)
        return step.wait

    def _step(self, work: Callable[..., None], args: tuple[Any, ...]) -> None:
        if not self._cancelled:
            self._slot.claim()
            started = time.perf_counter()
            work(*args)
            self._slot.busy_seconds += time.perf_counter() - started
