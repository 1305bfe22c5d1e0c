"""Keeping an open dataset to the index that it was opened with.

The index has every sample's checksum, so nothing else needs pinning: another dataset's shard fails
that check. But another dataset's index is sound in itself, and files are opened by name.
"""

import contextlib
import hashlib
from collections.abc import Sequence

from shardkit.errors import DataError
from shardkit.format.manifest import MANIFEST_NAME, NoDataset, load_dataset
from shardkit.storage.store import ShortRead, Store, Unavailable, Versions

_BYTES_PER_READ = 8 << 20
_MANIFEST_END = 128  # bytes, which hold its checksum


class OtherIndex(OSError):
    def __init__(self) -> None:
        super().__init__("it is not the one that was opened")


class PinnedIndex(Store):
    """A store of one file, whose every read comes from the index with this SHA-256.

    A read tells which version of the file it came from. An unknown version need not be another
    index (it may be a copy, or repaired), so its whole content decides.
    """

    def __init__(self, store: Store, size: int, sha256: str, manifest: bytearray) -> None:
        self._store, self._size, self._sha256 = store, size, sha256
        self.location, self.parallel_reads = store.location, store.parallel_reads
        self._note_manifest(manifest)
        self._accepted: Versions = frozenset()
        self._refused: Versions = frozenset()

    def pin(self, name: str) -> None:
        """A manifest goes before its index does, and comes after it, so it vouches for it."""
        self._accepted = self._store.read_scattered(name, 0, [memoryview(bytearray(1))])
        self._check_manifest()

    def manifest_changed(self) -> bool:
        """One that an append wrote vouches for the earlier indexes too."""
        at, end = self._manifest_end
        with contextlib.suppress(FileNotFoundError, ShortRead):
            if self._store.read(MANIFEST_NAME, at, len(end)) == end:
                return False
        try:
            _, manifest, stored = load_dataset(self._store)
        except (NoDataset, DataError) as error:
            if isinstance(error.__cause__, Unavailable):
                raise error.__cause__ from None
            return True
        if self._sha256 not in (manifest.index.sha256, *manifest.earlier_samples):
            return True
        self._note_manifest(stored)
        return False

    def _note_manifest(self, stored: bytearray) -> None:
        self._manifest_end = max(len(stored) - _MANIFEST_END, 0), stored[-_MANIFEST_END:]

    def size(self, name: str) -> int:
        return self._size

    def prefetch(self, name: str, size: int) -> None:
        self._store.prefetch(name, size)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        self.read_scattered(name, offset, [out])

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        if not any(out.nbytes for out in outs):
            return frozenset()
        versions = self._store.read_scattered(name, offset, outs)
        if not versions:  # the server does not tell
            self._check_manifest()
        elif not versions <= self._accepted:
            if versions <= self._refused or self._store.size(name) != self._size:
                raise OtherIndex
            self._read_whole(name, offset, outs)
        return frozenset([self._sha256])

    def _check_manifest(self) -> None:
        if self.manifest_changed():
            raise OtherIndex

    def _read_whole(self, name: str, offset: int, outs: Sequence[memoryview]) -> None:
        """Fill `outs` from the very bytes that are hashed, as the file may change once more."""
        digest = hashlib.sha256()
        versions: Versions = frozenset()
        for start in range(0, self._size, _BYTES_PER_READ):
            piece = memoryview(bytearray(min(_BYTES_PER_READ, self._size - start)))
            versions |= self._store.read_scattered(name, start, [piece])
            digest.update(piece)
            at = offset - start
            for out in outs:
                part = piece[max(at, 0) : max(at + out.nbytes, 0)]
                out.cast("B")[max(-at, 0) :][: len(part)] = part
                at += out.nbytes
        if len(versions) > 1:
            versions = frozenset()  # the digest speaks for none of them
        if digest.hexdigest() != self._sha256:
            self._refused = versions
            raise OtherIndex
        self._accepted |= versions
