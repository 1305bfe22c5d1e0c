"""A stand-in for a device, which runs the real kernels on the CPU, at once and slowly."""

import contextlib
import itertools
import os
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardkit.imaging import native
from shardkit.imaging.cuda import EMULATE
from shardkit.imaging.cuda.gpu import Event, Gpu, Launch, Stream


class EmulatedGpu(Gpu):
    def __init__(self) -> None:
        self.name, self.device = "emulated", torch.device("cpu")
        self._reserved, self._pinned = [], []
        shuffled = os.environ.get(EMULATE) == "shuffled"
        self._seeds = itertools.count(1) if shuffled else itertools.repeat(0)

    def selected(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def launch(self, launch: Launch, arena: Tensor, out: Tensor) -> None:
        seed = next(self._seeds)
        native.kernel.emulate(launch, arena.numpy(), out.numpy(), seed)

    def current_stream(self) -> Stream | None:
        return None

    def mark(self) -> Event | None:
        return None

    def pin(self, size: int) -> Tensor:
        self._pinned.append(torch.empty(size, dtype=torch.uint8))
        return self._pinned[-1]

    def close(self) -> None:
        self._pinned.clear()
