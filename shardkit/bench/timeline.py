"""Progress, memory and iowait over time."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import psutil

_FIRST_INTERVAL = 0.02
_STEPS = 100
_SHORTEST_STEP = 0.25  # the kernel counts iowait in ticks of 10 ms


class Point(NamedTuple):
    """Totals since the start. NaN stands for what the system does not tell."""

    seconds: float
    images: float
    bytes: float
    process_bytes: float  # of all readers, without files and libraries
    cache_bytes: float  # of the whole machine, as is all that follows
    iowait_s: float
    cpu_s: float
    idle_s: float = 0.0


class Timeline:
    """Holds at most `limit` points: when it is full, it drops every other one and slows down."""

    def __init__(self, points: Iterable[Point] = (), limit: int = 1000) -> None:
        self.points, self._limit = list(points), limit
        self.interval = _FIRST_INTERVAL
        self._started, self.started_at = time.monotonic(), time.time()

    def sample(self, images: float, size: float, readers: Iterable[psutil.Process]) -> None:
        if len(self.points) >= self._limit:
            self.points, self.interval = self.points[::2], self.interval * 2
        seconds, cpu = time.monotonic() - self._started, psutil.cpu_times()
        cached = getattr(psutil.virtual_memory(), "cached", np.nan)
        waited = getattr(cpu, "iowait", np.nan)
        machine = cached, waited, sum(cpu), cpu.idle
        self.points.append(Point(seconds, images, size, _memory(readers), *machine))

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(point, name) for point in self.points], float)

    def time_of(self, images: Any) -> Any:
        """When so many images had been read."""
        seconds, counts = self._advances("images")
        return np.interp(images, counts, seconds)

    def iowait(self) -> float | None:
        """The share of all cores' time that was spent idle, waiting for storage."""
        first, last = self.points[0], self.points[-1]
        return _share(last.iowait_s - first.iowait_s, last.cpu_s - first.cpu_s)

    def idle(self) -> float | None:
        first, last = self.points[0], self.points[-1]
        return _share(last.idle_s - first.idle_s, last.cpu_s - first.cpu_s)

    def steps(self) -> list[dict[str, float | None]]:
        """Rates and levels over even steps of time. `seconds` is a step's end."""
        seconds = self.column("seconds")
        count = int(np.clip(seconds[-1] / _SHORTEST_STEP, 2, _STEPS))
        edges, step = np.linspace(0, seconds[-1], count + 1, retstep=True)
        images, size = (np.diff(np.interp(edges, *self._advances(n))) for n in ("images", "bytes"))
        memory, cached, waited, cpu = (
            np.interp(edges, seconds, self.column(name))
            for name in ("process_bytes", "cache_bytes", "iowait_s", "cpu_s")
        )
        return [
            {
                "seconds": float(edges[at + 1]),
                "images_per_s": float(images[at] / step),
                "mb_per_s": float(size[at] / step / 1e6),
                "iowait": _share(waited[at + 1] - waited[at], cpu[at + 1] - cpu[at]),
                "page_cache_mb": None if np.isnan(cached[at]) else float(cached[at + 1] / 1e6),
                "process_mb": float(memory[at + 1] / 1e6),
            }
            for at in range(count)
        ]

    def _advances(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Work is counted in lumps. Spread each over the time since the one before."""
        counts, firsts = np.unique(self.column(name), return_index=True)
        return self.column("seconds")[firsts], counts


def _memory(readers: Iterable[psutil.Process]) -> int:
    total = 0
    for reader in readers:
        with contextlib.suppress(psutil.Error):
            memory = reader.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _share(part: float, whole: float) -> float | None:
    return float(np.clip(part / whole, 0, 1)) if whole > 0 and not np.isnan(part) else None
