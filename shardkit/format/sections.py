"""The three sections of an index: records, marks and names."""

from collections.abc import Sequence

import numpy as np

from shardkit.format.manifest import Manifest, Shard
from shardkit.format.record import RECORD

INDEX_NAME = "index.bin"

# Where a sample starts, counting bytes through all shards. The last mark is the dataset's end.
MARK = np.dtype([("sample", "<i8"), ("position", "<i8")])

# Small datasets get a mark at every sample, large ones at most one in 4 MiB.
_WANTED_MARKS = 65_536
_WIDEST_SPACING = 4 << 20


def section_ends(manifest: Manifest) -> tuple[int, int, int]:
    """Where the records, the marks and the names end."""
    records = manifest.samples * RECORD.itemsize
    marks = records + manifest.index.marks * MARK.itemsize
    return records, marks, marks + manifest.index.names_size


class MarksBuilder:
    """Takes the records of each of `shards` in turn."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        total = sum(shard.size for shard in shards)
        self._spacing = min(_WIDEST_SPACING, total // _WANTED_MARKS + 1)
        self._marks: list[np.ndarray] = []
        self._first = self._position = 0

    def add(self, shard: Shard, records: np.ndarray) -> None:
        _, marked = np.unique(records["offset"] // self._spacing, return_index=True)
        marks = np.empty(len(marked), MARK)
        marks["sample"] = self._first + marked
        marks["position"] = self._position + records["offset"][marked]
        self._marks.append(marks)
        self._first += shard.samples
        self._position += shard.size

    def finish(self) -> bytes:
        end = np.array([(self._first, self._position)], MARK)
        return np.concatenate([*self._marks, end]).tobytes()
