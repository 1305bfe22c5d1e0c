"""Going through a stored file once, from start to end, in large reads."""

import functools
import hashlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from shardkit.storage.store import ShortRead, Store, Unavailable

BLOCK_BYTES = 8 << 20


class PendingRead(Protocol):
    def result(self) -> memoryview: ...


Submit = Callable[[Callable[[], memoryview]], PendingRead]


class FileStream:
    """A file's first `size` bytes. It never goes back behind `position`.

    `submit` runs a call on another thread, and makes the stream read ahead. `progress` is told
    each block's size. With `keep_going`, a block that cannot be read comes as zeros and is noted
    in `failures`, so that the rest can be checked.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        size: int,
        *,
        submit: Submit | None = None,
        progress: Callable[[int], object] = lambda _: None,
        keep_going: bool = False,
        keep_cached: bool = False,
    ) -> None:
        self._store, self._name, self._size = store, name, size
        self._progress, self._keep_going, self._keep_cached = progress, keep_going, keep_cached
        starts = range(0, size, BLOCK_BYTES)
        self._blocks = self._read_ahead(starts, submit) if submit else map(self._read, starts)
        self._held: deque[memoryview] = deque()  # the block at `position`, and those peeked into
        self.position = 0
        self.gap_checksum = 0  # CRC-32 of all that was skipped
        self.failures: list[tuple[range, str]] = []

    def span(self, offset: int, size: int) -> memoryview:
        """Skip to `offset`, and take the bytes there."""
        if offset > self.position:
            self.skip_to(offset)
        at = self.position % BLOCK_BYTES
        if self._held and at + size < len(self._held[0]):  # as nearly all do, it lies in one block
            self.position += size
            return self._held[0][at : at + size]
        return memoryview(bytearray().join(self._take(size)))

    def peek(self, offset: int, size: int) -> bytes:
        """Bytes further on, without moving. Everything up to them is held in memory."""
        return b"".join(self._pieces(offset, offset + size))

    def skip_to(self, offset: int) -> None:
        for piece in self._take(offset - self.position):
            self.gap_checksum = zlib.crc32(piece, self.gap_checksum)

    def sha256(self, size: int) -> str:
        """Of the next `size` bytes."""
        digest = hashlib.sha256()
        for piece in self._take(size):
            digest.update(piece)
        return digest.hexdigest()

    def failure_in(self, start: int, stop: int) -> str | None:
        failed = (why for span, why in self.failures if span.start < stop and start < span.stop)
        return next(failed, None)

    def _take(self, size: int) -> Iterator[memoryview]:
        for piece in self._pieces(self.position, self.position + size):
            self.position += len(piece)
            if self.position % BLOCK_BYTES == 0:
                self._held.popleft()
            yield piece

    def _pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        if stop > self._size:
            raise ShortRead(self._size)
        while start < stop:
            block = start // BLOCK_BYTES - self.position // BLOCK_BYTES
            while len(self._held) <= block:
                self._held.append(next(self._blocks))
                self._progress(len(self._held[-1]))
            at = start % BLOCK_BYTES
            piece = self._held[block][at : at + stop - start]
            start += len(piece)
            yield piece

    def _read_ahead(self, starts: range, submit: Submit) -> Iterator[memoryview]:
        ahead: deque[PendingRead] = deque()
        for start in starts:
            ahead.append(submit(functools.partial(self._read, start)))
            if len(ahead) > self._store.parallel_reads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _read(self, start: int) -> memoryview:
        block = np.zeros(min(BLOCK_BYTES, self._size - start), np.uint8).data
        try:
            self._store.stream_into(self._name, start, block, keep_cached=self._keep_cached)
        except OSError as error:
            if isinstance(error, Unavailable) or not self._keep_going:
                raise
            self.failures.append((range(start, start + len(block)), error.strerror or str(error)))
        return block
