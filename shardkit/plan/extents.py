"""How many bytes lie between samples, and so how large chunks and windows may be."""

from collections.abc import Sequence

import numpy as np

from shardkit.plan import randomness
from shardkit.plan.partition import Setup

SLOTS = 2  # the buffer holds the window in use, and the next one arriving

SEEK_BYTES = 1_280_000  # what a hard disk reads in the time of a seek
_CHUNK_BYTES = 12 << 20  # which keeps 90% of its speed
_CHUNKS_PER_WINDOW = 4  # at least
_CHUNKS_PER_RANK = 6  # at least, so that a rank's share is a new mix each epoch
_MIXED_ENOUGH = 0.75  # mixing chunks makes up for the rest
_ORDERED_WINDOW_BYTES = 64 << 20  # without shuffling, a larger window only delays the first batch


class Extents:
    """The index's marks: sample `samples[i]` starts `positions[i]` bytes into the dataset."""

    def __init__(self, samples: np.ndarray, positions: np.ndarray, by_class: bool = False) -> None:
        self.by_class = by_class  # whether neighbours have few classes, so that chunks mix poorly
        self.samples, self.positions = map(np.ascontiguousarray, (samples, positions))
        self.count, self.size = int(samples[-1]), int(positions[-1])
        self.widest_gap = int(np.diff(positions).max())

    @classmethod
    def end_to_end(cls, datasets: Sequence["Extents"]) -> "Extents":
        samples, positions = [datasets[0].samples], [datasets[0].positions]
        for each in datasets[1:]:
            samples.append(each.samples[1:] + samples[-1][-1])
            positions.append(each.positions[1:] + positions[-1][-1])
        by_class = any(each.by_class for each in datasets)
        return cls(np.concatenate(samples), np.concatenate(positions), by_class)

    @property
    def smallest_buffer(self) -> int:
        return SLOTS * (self.widest_gap + 1)

    def around_widest_gap(self) -> tuple[int, int]:
        """The range of samples from the mark before it to the mark after it, both included."""
        mark = int(np.diff(self.positions).argmax())
        return int(self.samples[mark]), min(int(self.samples[mark + 1]) + 1, self.count)

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """An upper bound on the bytes of each range of samples."""
        first = self.samples.searchsorted(starts, "right") - 1
        return self.positions[self.samples.searchsorted(stops)] - self.positions[first]

    def window_bytes(self, buffer_bytes: int, shuffle: bool) -> int:
        slot = buffer_bytes // SLOTS
        return slot if shuffle else min(slot, _ORDERED_WINDOW_BYTES + self.widest_gap)

    def chunk_edges(self, setup: Setup, window_bytes: int, phase: int) -> np.ndarray:
        """The samples at which chunks start, and the count. Each chunk is smaller than a window."""
        chunk_bytes = min(
            _CHUNK_BYTES,
            (window_bytes - self.widest_gap) // _CHUNKS_PER_WINDOW,
            self.size // (setup.world_size * _CHUNKS_PER_RANK),
        )
        chunk_bytes = max(chunk_bytes, 1)
        chunks = (self.positions + phase % chunk_bytes) // chunk_bytes
        is_edge = np.diff(chunks, prepend=-1) > 0
        is_edge[-1] = True
        return self.samples[is_edge]


def lie_by_class(blocks: np.ndarray) -> bool:
    """Whether rows of neighbours' labels hold clearly fewer classes than mixed rows would."""
    mixed = blocks.ravel()[randomness.permutation(0, blocks.size)].reshape(blocks.shape)
    found, possible = (sum(len(np.unique(row)) for row in each) for each in (blocks, mixed))
    return found < _MIXED_ENOUGH * possible
