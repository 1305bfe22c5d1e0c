"""Finding a stall or growing memory in the timeline of whole epochs."""

from dataclasses import dataclass

import numpy as np

from shardkit.bench.timeline import Timeline

BATCH_SIZE = 64

_STALL_RATIO = 0.5
_STALL_SECONDS = 0.5  # anything shorter is noise, and costs nothing
_GROWTH_BYTES, _GROWTH_SHARE = 32e6, 0.05
_WARM_UP_BATCHES = 8  # a reader's buffers fill during the first few


@dataclass(frozen=True)
class Epoch:
    seconds: float
    images_per_s: float
    start_images_per_s: float  # over the first half of the images
    end_images_per_s: float  # over the last tenth
    process_mb: float  # at the end
    stall: bool


@dataclass(frozen=True)
class EpochRun:
    timeline: Timeline
    epochs: list[Epoch]
    memory_growth_mb: float | None  # over the second half; None if the run was too short to tell
    growing_memory: bool

    @property
    def stall(self) -> bool:
        return any(epoch.stall for epoch in self.epochs)


def timeline_points(epochs: int) -> int:
    return 1000 + 200 * epochs


def analyse(timeline: Timeline, images: int, epochs: int, readers: int) -> EpochRun:
    """`images` is the length of an epoch."""
    found = [_epoch(timeline, number * images, images) for number in range(epochs)]
    done, memory = timeline.column("images") / (images * epochs), timeline.column("process_bytes")
    if images * epochs / 2 < _WARM_UP_BATCHES * BATCH_SIZE * readers:
        return EpochRun(timeline, found, None, False)
    level = memory[: done.searchsorted(0.5) + 1].max()
    growth = float(np.median(memory[done >= 0.9]) - level)
    growing = growth > max(_GROWTH_BYTES, _GROWTH_SHARE * level)
    return EpochRun(timeline, found, max(growth, 0) / 1e6, bool(growing))


def _epoch(timeline: Timeline, first: int, images: int) -> Epoch:
    start, half, tail, end = timeline.time_of(first + images * np.array([0, 0.5, 0.9, 1])).tolist()
    whole, early, late = (max(each, 1e-6) for each in (end - start, half - start, end - tail))
    early_rate, late_rate = 0.5 * images / early, 0.1 * images / late
    lost = late - 0.1 * images / early_rate
    stall = late_rate < _STALL_RATIO * early_rate and lost > _STALL_SECONDS
    memory = np.interp(end, timeline.column("seconds"), timeline.column("process_bytes"))
    return Epoch(whole, images / whole, early_rate, late_rate, float(memory) / 1e6, stall)
