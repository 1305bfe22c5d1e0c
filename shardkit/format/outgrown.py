"""An open dataset outlives its index and original sizes, which later appends remove.

A grown dataset's files begin with the same samples, so the old bytes are made from those.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardkit.errors import DataError
from shardkit.format.manifest import Manifest, NoDataset, load_dataset
from shardkit.format.pinning import PinnedIndex
from shardkit.format.record import RECORD, SIZES_NAME, reseal_sizes
from shardkit.format.sections import INDEX_NAME, MarksBuilder, section_ends
from shardkit.storage.store import Store, Unavailable, Versions


@dataclass(frozen=True)
class _Generation:
    store: Store
    manifest: Manifest
    index: PinnedIndex

    @classmethod
    def of(cls, store: Store, manifest: Manifest, stored: bytearray) -> "_Generation":
        size, sha256 = section_ends(manifest)[-1], manifest.index.sha256
        (index := PinnedIndex(store, size, sha256, stored)).pin(manifest.file(INDEX_NAME))
        return cls(store, manifest, index)


class LastingTables(Store):
    """The index and the original sizes of this manifest, for as long as its dataset only grows."""

    def __init__(self, store: Store, manifest: Manifest, stored: bytearray) -> None:
        self.location, self.parallel_reads = store.location, store.parallel_reads
        self._own = self._latest = _Generation.of(store, manifest, stored)
        self._index_name, self._marks = manifest.file(INDEX_NAME), b""

    def replaced(self) -> bool:
        return self._own.index.manifest_changed()

    def size(self, name: str) -> int:
        own = self._own
        return (own.index if name == self._index_name else own.store).size(name)

    def prefetch(self, name: str, size: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # the next read finds the file that is left
            self._latest.index.prefetch(self._latest.manifest.file(INDEX_NAME), size)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        self.read_scattered(name, offset, [out])

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        while True:
            latest = self._latest
            try:
                return self._read_from(latest, name, offset, outs)
            except (FileNotFoundError, PermissionError):  # a bucket may say either
                if not self._catch_up(latest):
                    raise

    def _read_from(
        self, latest: _Generation, name: str, offset: int, outs: Sequence[memoryview]
    ) -> Versions:
        is_index = name == self._index_name
        if latest is self._own:
            return (latest.index if is_index else latest.store).read_scattered(name, offset, outs)
        for out in outs:
            read = self._index_bytes if is_index else self._sizes_bytes
            out.cast("B")[:] = read(latest, offset, offset + out.nbytes)
            offset += out.nbytes
        return frozenset([self._own.manifest.index.sha256])

    def _catch_up(self, tried: _Generation) -> bool:
        """False unless the dataset has grown since."""
        try:
            store, manifest, stored = load_dataset(self._own.store)
        except (NoDataset, DataError) as error:
            if isinstance(error.__cause__, Unavailable):
                raise error.__cause__ from None
            return False
        if grown := tried.manifest.index.sha256 in manifest.earlier_samples:
            self._latest = _Generation.of(store, manifest, stored)
        return grown

    def _index_bytes(self, latest: _Generation, start: int, stop: int) -> bytes:
        """Records and names are the same in both. Marks lie further apart in a larger dataset."""
        marks_at, names_at, _ = section_ends(self._own.manifest)
        name, data = latest.manifest.file(INDEX_NAME), b""
        if start < marks_at:
            data += latest.index.read(name, start, min(stop, marks_at) - start)
        if start < names_at and stop > marks_at:
            data += self._own_marks(latest)[max(start - marks_at, 0) : stop - marks_at]
        if stop > names_at:
            first, shift = max(start, names_at), section_ends(latest.manifest)[1] - names_at
            data += latest.index.read(name, first + shift, stop - first)
        return data

    def _own_marks(self, latest: _Generation) -> bytes:
        if not self._marks:
            manifest, name, at = self._own.manifest, latest.manifest.file(INDEX_NAME), 0
            marks = MarksBuilder(manifest.shards)
            for shard in manifest.shards:
                data = latest.index.read(name, at, shard.samples * RECORD.itemsize)
                marks.add(shard, np.frombuffer(data, RECORD))
                at += len(data)
            marks_at, names_at, _ = section_ends(manifest)
            if len(table := marks.finish()) != names_at - marks_at:
                raise OSError("the grown dataset's index does not begin with its samples")
            self._marks = table
        return self._marks

    def _sizes_bytes(self, latest: _Generation, start: int, stop: int) -> bytes:
        name = latest.manifest.file(SIZES_NAME)
        keys = latest.manifest.index.sha256, self._own.manifest.index.sha256
        return reseal_sizes(lambda at, size: latest.store.read(name, at, size), start, stop, *keys)
