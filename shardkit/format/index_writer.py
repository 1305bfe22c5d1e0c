"""Joining the shards' indexes into one file, a shard at a time."""

import hashlib
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from shardkit.format.index import MARK
from shardkit.format.manifest import IndexSummary, Shard
from shardkit.format.record import MAX_SIDE, seals
from shardkit.format.shard import ShardIndex

# Small datasets get a mark at every sample, large ones at most one in 4 MiB.
_WANTED_MARKS = 65_536
_WIDEST_SPACING = 4 << 20


def write_index(
    file: BinaryIO, shards: Sequence[Shard], parts: Iterable[ShardIndex]
) -> IndexSummary:
    """Write the records, the marks and the names. `parts` holds one entry for each shard."""
    digest = hashlib.sha256()

    def write(data: bytes) -> None:
        digest.update(data)
        file.write(data)

    spacing = min(_WIDEST_SPACING, sum(shard.size for shard in shards) // _WANTED_MARKS + 1)
    marks, sizes = [], _ImageSizes()
    first = position = 0
    with tempfile.SpooledTemporaryFile(64 << 20) as names:
        for shard, part in zip(shards, parts, strict=True):
            records = part.records.copy()
            records["name_offset"] += names.tell()
            records["seal"] = seals(records, first)
            write(records.tobytes())
            names.write(part.names)
            _, marked = np.unique(records["offset"] // spacing, return_index=True)
            marks.append(_marks(first + marked, position + records["offset"][marked]))
            sizes.add(records, first)
            first += shard.samples
            position += shard.size
        table = np.concatenate([*marks, _marks([first], [position])]).tobytes()
        write(table)
        names_size = names.tell()
        names.seek(0)
        while piece := names.read(1 << 20):
            write(piece)
    count = len(table) // MARK.itemsize
    return IndexSummary(digest.hexdigest(), names_size, count, zlib.crc32(table), **vars(sizes))


def _marks(samples: np.ndarray | list[int], positions: np.ndarray | list[int]) -> np.ndarray:
    marks = np.empty(len(samples), MARK)
    marks["sample"], marks["position"] = samples, positions
    return marks


class _ImageSizes:
    def __init__(self) -> None:
        self.min_width = self.min_height = MAX_SIDE
        self.max_width = self.max_height = self.max_pixels = self.largest_sample = 0

    def add(self, records: np.ndarray, first: int) -> None:
        widths, heights = records["width"], records["height"]
        self.min_width = min(self.min_width, int(widths.min()))
        self.max_width = max(self.max_width, int(widths.max()))
        self.min_height = min(self.min_height, int(heights.min()))
        self.max_height = max(self.max_height, int(heights.max()))
        pixels = widths.astype(np.int64) * heights
        if pixels.max() > self.max_pixels:
            self.max_pixels, self.largest_sample = int(pixels.max()), first + int(pixels.argmax())
