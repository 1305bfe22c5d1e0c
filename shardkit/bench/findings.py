"""What was asked for, and what the probes measured."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError

BATCH_SIZE = 64  # of the probes that run a Reader

_MAX_RANKS = 256
_BRIEF_SECONDS = 2.0
_STEPS = 100
_SHORTEST_STEP = 0.25  # the kernel counts iowait in ticks of 10 ms


@dataclass(frozen=True)
class BenchOptions:
    seconds: float = 10.0  # for each of the main probes
    ranks: int = 1
    epochs: int = 0
    target: float | None = None  # images/s
    memory: int | None = None  # stands in for the room that the page cache really has
    recipe: str | None = None  # a standard one's name, FILE.py:NAME or MODULE:NAME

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


class TimelinePoint(NamedTuple):
    """Totals since the start. NaN stands for what the system does not tell."""

    seconds: float
    images: float
    bytes: float
    process_bytes: float  # of all readers, without files and libraries
    cache_bytes: float  # of the whole machine, as is all that follows
    iowait_s: float
    cpu_s: float
    idle_s: float = 0.0


@dataclass(frozen=True)
class Timeline:
    """Progress, memory and iowait over time."""

    points: list[TimelinePoint]
    started_at: float = 0.0  # Unix time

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


def _share(part: float, whole: float) -> float | None:
    return float(np.clip(part / whole, 0, 1)) if whole > 0 and not np.isnan(part) else None


@dataclass(frozen=True)
class Measurement:
    """What one probe gave, over all its readers."""

    name: str
    readers: int
    images: float
    bytes: float
    reads: float
    seconds: float
    fetched: int  # bytes that the kernel says came from storage
    latencies: list[float]
    timeline: Timeline
    cpu_seconds: float = 0.0

    @property
    def images_per_s(self) -> float:
        return self.images / self.seconds

    @property
    def mb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e6

    @property
    def reads_per_s(self) -> float:
        return self.reads / self.seconds

    def latency_ms(self) -> dict[str, float] | None:
        if not self.latencies:
            return None
        values = np.percentile(self.latencies, [50, 90, 99, 100]) * 1e3
        return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))


@dataclass(frozen=True)
class PackedEstimate:
    """What a folder would be after `shardkit pack` with the default options."""

    sample: int  # images that were packed to find out
    bytes: int
    read_images_per_s: float
    decode_images_per_s: float
    recipe_images_per_s: float | None = None

    @property
    def images_per_s(self) -> float:
        return min(self.read_images_per_s, self.recipe_images_per_s or self.decode_images_per_s)


@dataclass(frozen=True)
class RecipeRates:
    """Decoding from memory again, with the whole recipe in place of the bare crop."""

    views: int
    native: bool  # whether shardkit's decoder ran all of it, and no Python code
    decoding: dict[str, Measurement]  # by device, as in `Findings`


@dataclass
class Findings:
    """Everything that was measured on one path."""

    path: str
    kind: str  # "folder" or "dataset"
    options: BenchOptions
    images: int
    count: str  # what `images` is: "exact", "estimate" or "at least"
    bytes: int
    cache_room: int | None
    uncached: float | None  # the share that cannot stay in the page cache
    reads: dict[str, Measurement]  # every probe of the storage, by its key in the JSON
    decoding: dict[str, Measurement]  # to a bare crop: "cpu", and "gpu" where there is one
    cold: bool = False
    remote: bool = False
    is_sorted: bool = False  # by class, so that a shuffling Reader reads each sample on its own
    notes: list[str] = field(default_factory=list)
    recipe: RecipeRates | None = None
    packed: PackedEstimate | None = None
    epochs: Measurement | None = None  # all of them, in one run

    @property
    def storage(self) -> Measurement:
        """Cold reads, in the way that training would make them."""
        return self.reads["random" if self.kind == "folder" else "reader"]

    @property
    def fastest_images_per_s(self) -> float:
        """Of those, with as many readers as training would have."""
        return max(self.storage.images_per_s, self.reads.get("workers", self.storage).images_per_s)

    @property
    def seek_share(self) -> float:
        """Of the storage's time."""
        reads = self.storage.images_per_s if self.is_sorted else self.storage.reads_per_s
        return min(reads / self.reads["seeks"].reads_per_s, 1)

    @property
    def decode_images_per_s(self) -> float:
        """With the recipe if there is one, on the faster device."""
        return (self.recipe or self).decoding[self._device].images_per_s

    @property
    def crop_images_per_s(self) -> float:
        """With the bare crop, on the same device."""
        return self.decoding[self._device].images_per_s

    @property
    def augmentation_share(self) -> float:
        """Of the time that decoding with the recipe takes."""
        return max(1 - self.decode_images_per_s / self.crop_images_per_s, 0)

    @property
    def _device(self) -> str:
        rates = (self.recipe or self).decoding
        return max(rates, key=lambda device: rates[device].images_per_s)
