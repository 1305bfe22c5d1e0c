"""What to measure, and for how long."""

import math
from dataclasses import dataclass

from shardkit.errors import UsageError
from shardkit.storage.machine import memory_for_cache

_MAX_RANKS = 256
_BRIEF_SECONDS = 2.0


@dataclass(frozen=True)
class BenchOptions:
    seconds: float = 10.0  # for each of the main probes
    ranks: int = 1
    epochs: int = 0
    target: float | None = None  # images/s
    memory: int | None = None  # stands in for the room that the page cache really has

    def __post_init__(self) -> None:
        for name in ("seconds", "target", "memory"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"--{name} must be more than 0, not {value}.")
        if not 1 <= self.ranks <= _MAX_RANKS:
            raise UsageError(f"--ranks must be from 1 to {_MAX_RANKS}, not {self.ranks}.")
        if self.epochs < 0:
            raise UsageError(f"--epochs must be 0 or more, not {self.epochs}.")

    @property
    def brief_seconds(self) -> float:
        """For each of the supporting probes."""
        return min(self.seconds / 2, _BRIEF_SECONDS)

    def cache_room(self) -> int | None:
        return self.memory or memory_for_cache()
