"""What the pipeline asks of a decoder.

A batch's samples may lie in several windows, which need not fit in the buffer together. So a batch
is built from parts, and each part's bytes are given up as soon as they are decoded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

BATCHES_AHEAD = 3  # unless a decoder says otherwise

# Waits for up to so many seconds, and says whether something has finished, well or badly.
Wait = Callable[[float], bool]
# Some of a `Batch`'s attributes, by name.
Outputs = dict[str, Any]


@dataclass(frozen=True)
class Encoded:
    """Samples as stored. Nobody has checked their checksums yet: that is the decoder's job."""

    epoch: int
    buffer: np.ndarray  # uint8; overwritten once the parts that use it have finished
    tasks: np.ndarray  # TASK
    indices: np.ndarray
    labels: np.ndarray
    programs: tuple[np.ndarray, ...] = ()  # for each view, one for each sample
    # What seeds a `transform`, with the epoch: a number for each sample, and for each copy of one.
    seed: int = field(default=0, kw_only=True)
    draws: np.ndarray | None = field(default=None, kw_only=True)
    # Where the decoders' `members` lie, as `tar.locate` gives it.
    places: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoded":
        columns = self.tasks[rows], self.indices[rows], self.labels[rows]
        programs = tuple(each[rows] for each in self.programs)
        draws = None if self.draws is None else self.draws[rows]
        places = {member: each[:, rows] for member, each in self.places.items()}
        return Encoded(
            self.epoch, self.buffer, *columns, programs, seed=self.seed, draws=draws, places=places
        )

    def span(self, row: int) -> memoryview:
        """All of one sample's bytes."""
        task = self.tasks[row]
        return self.buffer.data[int(task["start"]) :][: int(task["size"])]


class BadSample(Exception):
    """Sample `index` cannot be decoded. The reader turns this into a DataError that names it."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause


class FailedTransform(BadSample):
    """The caller's `transform` failed on a sample that may well be sound. Index -1 is no sample."""


class BatchBuilder(ABC):
    """Some of a batch's outputs. The pipeline adds the parts; the loop takes the result."""

    @abstractmethod
    def add(self, part: Encoded) -> Wait | None:
        """Start on the next samples. If their bytes are still needed, the answer says how long."""

    @abstractmethod
    def wait(self, seconds: float) -> bool:
        """After the last part: whether `result` can answer without blocking."""

    @abstractmethod
    def result(self) -> Outputs:
        """As the caller gets them. Raises BadSample."""

    def packed(self) -> Outputs:
        """The result in few arrays, for a copy to a device. `unpack` makes the result of that."""
        return self.result()

    def unpack(self, packed: Outputs) -> Outputs:
        return packed

    @abstractmethod
    def cancel(self) -> None:
        """Nobody will ask for the result. Must not block for long: a finalizer may call it."""


class Decoder(ABC):
    """Lives as long as its reader, through any number of restarted passes."""

    name = "cpu"  # for `reader.decoder`
    threads: int
    members: tuple[str, ...] = ()  # those that it needs the `places` of
    batches_ahead = BATCHES_AHEAD  # the most that have begun, and are not delivered or cancelled

    @abstractmethod
    def begin(self, count: int) -> BatchBuilder:
        """A batch of `count` samples, which may be 0."""

    @abstractmethod
    def busy_seconds(self) -> float:
        """Time spent decoding, divided by the number of threads that share the work."""

    @abstractmethod
    def close(self) -> None: ...

    def stats(self) -> dict[str, Any]:
        """More entries for `reader.stats()`."""
        return {}


def hand_over(array: np.ndarray, device: Any, *, bfloat16: bool = False) -> Any:
    """The array itself for no device, else a CPU tensor that shares its memory.

    NumPy has no bfloat16, so such an array holds the values' bits.
    """
    if device is None:
        return array
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if bfloat16 else tensor
