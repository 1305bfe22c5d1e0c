"""A host decoder's batches, sent to the device through pinned memory.

Only a transform knows how large its results are, so the slots grow to fit the largest so far.
Masks and boxes have slots and pinned buffers of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardkit.imaging.cuda.gpu import Gpu
from shardkit.reading.containers import map_leaves
from shardkit.reading.decode.cuda.slots import (
    PINNED_BYTES,
    DeviceSlot,
    DeviceSlots,
    SlotBuilder,
    aligned,
)
from shardkit.reading.decode.interface import BatchBuilder, Decoder, Encoded, Outputs, Wait

_POLL_SECONDS = 0.2  # how soon a wait for the host notices that it was cancelled


class Uploader(Decoder):
    """With `widen`, int32 arrives as int64, so that only half the bytes are sent."""

    def __init__(self, host: Decoder, open_gpu: Callable[[], Gpu], widen: bool = False) -> None:
        self._host, self.threads, self._widen = host, host.threads, widen
        self.members = host.members
        try:  # a slot's first batch sizes it
            self.slots = DeviceSlots(open_gpu, self.batches_ahead, PINNED_BYTES)
        except BaseException:
            host.close()
            raise

    def begin(self, count: int) -> BatchBuilder:
        return _Upload(self.slots.take(), self._host.begin(count), count, self._widen)

    def busy_seconds(self) -> float:
        return self._host.busy_seconds()

    def stats(self) -> dict[str, Any]:
        return self._host.stats() | self.slots.stats()

    def close(self) -> None:
        self.slots.close()
        self._host.close()


@dataclass(frozen=True)
class _Placed:
    """A tensor in a slot, with its dimensions in the order in which they lie in memory."""

    start: int
    dtype: torch.dtype
    shape: torch.Size
    order: list[int]


class _Upload(SlotBuilder):
    def __init__(self, slot: DeviceSlot, host: BatchBuilder, count: int, widen: bool) -> None:
        super().__init__(slot)
        self._host, self._missing, self._widen = host, count, widen
        self._outline: Any = None
        if not count:
            self._then(self._upload)

    def add(self, part: Encoded) -> Wait | None:
        decoded = self._host.add(part)
        self._missing -= len(part)
        if not self._missing:
            self._then(self._upload)
        return decoded

    def cancel(self) -> None:
        super().cancel()
        self._host.cancel()

    def _upload(self) -> None:
        while not self._host.wait(_POLL_SECONDS):
            if self._cancelled:
                return
        pieces: list[tuple[int, np.ndarray]] = []
        end = 0

        def place(tensor: Any) -> Any:
            nonlocal end
            if not isinstance(tensor, Tensor):
                return tensor
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            dense = tensor.detach().permute(order).contiguous()
            start, end = end, end + aligned(dense.nbytes)
            if dense.numel():
                flat = dense.as_strided((dense.numel(),), (1,))
                pieces.append((start, flat.view(torch.uint8).numpy()))
            return _Placed(start, dense.dtype, dense.shape, order)

        self._outline = map_leaves(place, self._host.packed())
        slot = self._slot
        if end > slot.size:  # only the transform knows the size of its results
            slot.renew(aligned(max(end, slot.size * 3 // 2)))
        for start, piece in pieces:
            slot.send(start, piece)

    def _take_out(self) -> Outputs:
        with self._slot.copying_out():  # as a loop may keep one small result of many
            packed = map_leaves(self._tensor, self._outline)
        return self._host.unpack(packed)

    def _tensor(self, placed: Any) -> Any:
        if not isinstance(placed, _Placed):
            return placed
        wider = torch.int64 if self._widen and placed.dtype == torch.int32 else None
        values = self._slot.copy_out(placed.start, placed.shape.numel(), placed.dtype, wider)
        return values.view(placed.shape).permute(np.argsort(placed.order).tolist())
