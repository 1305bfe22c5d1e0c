"""Work of any size in fixed memory: a round at a time, through buffers that take turns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from shardkit.imaging.cuda.gpu import Event, Gpu

Memory = TypeVar("Memory")

ALIGNMENT = 256  # of whatever is placed in device memory


@dataclass
class Turn(Generic[Memory]):
    memory: Memory
    last_use: Event | None = None  # whoever queues work on the memory sets this


class Ring(Generic[Memory]):
    """Buffers in turn, so that the host fills one while the device works on another."""

    def __init__(self, gpu: Gpu, buffers: list[Memory]) -> None:
        self._gpu, self._turns = gpu, [Turn(memory) for memory in buffers]

    def take(self) -> Turn[Memory]:
        """Blocks the host: neither a CPU nor nvJPEG's hardware engine keeps to a stream's order."""
        turn = self._turns.pop(0)
        self._turns.append(turn)
        self._gpu.block_until(turn.last_use)
        return turn


def rounds(sizes: np.ndarray, room: int, most: int | None = None) -> Iterator[slice]:
    """Runs of at most `most` items that fit in `room` together. Each must fit alone."""
    ends, first = np.cumsum(sizes), 0
    while first < len(sizes):
        stop = int(ends.searchsorted(ends[first] - sizes[first] + room, "right"))
        stop = min(stop, first + (most or stop))
        if stop == first:
            raise ValueError(f"{sizes[first]:,} bytes do not fit in {room:,}")
        yield slice(first, stop)
        first = stop


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where items begin that lie end to end."""
    return np.cumsum(sizes) - sizes


def aligned(size: Any) -> Any:
    return -(-size // ALIGNMENT) * ALIGNMENT
