"""Going through a stored file once, from start to end."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Self

from shardkit.storage.store import Store

BLOCK_BYTES = 8 << 20


def block_spans(size: int) -> Iterator[range]:
    for start in range(0, size, BLOCK_BYTES):
        yield range(start, min(start + BLOCK_BYTES, size))


class Stream:
    """Turns large reads into the small spans that an index speaks of. It never goes back."""

    def __init__(self, blocks: Iterator[memoryview]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")
        self.position = 0
        self.gap_checksum = 0  # CRC-32 of all that was skipped

    @classmethod
    def of(cls, store: Store, name: str, size: int) -> Self:
        """The file's first `size` bytes, which are not kept in the page cache."""

        def read(span: range) -> memoryview:
            block = memoryview(bytearray(len(span)))
            store.stream_into(name, span.start, block, keep_cached=False)
            return block

        return cls(map(read, block_spans(size)))

    def span(self, offset: int, size: int) -> memoryview:
        self.skip_to(offset)
        pieces = list(self._pieces(size))
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def skip_to(self, offset: int) -> None:
        for piece in self._pieces(offset - self.position):
            self.gap_checksum = zlib.crc32(piece, self.gap_checksum)

    def sha256(self, size: int) -> str:
        """Of the next `size` bytes."""
        digest = hashlib.sha256()
        for piece in self._pieces(size):
            digest.update(piece)
        return digest.hexdigest()

    def _pieces(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            self._rest = self._rest or next(self._blocks)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            self.position += len(piece)
            yield piece
