"""A stored file from start to end, read ahead on threads."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from shardkit.format.index import INDEX_NAME
from shardkit.reading.threads import Pool
from shardkit.storage import Store
from shardkit.storage.store import Unavailable
from shardkit.storage.stream import Stream, block_spans


class FileStream(Stream):
    """A block that cannot be read comes as zeros and is noted, so that the rest can be checked."""

    def __init__(
        self, store: Store, name: str, size: int, pool: Pool, advance: Callable[[int], object]
    ) -> None:
        self._store, self._name, self._pool, self._advance = store, name, pool, advance
        self.failures: list[tuple[range, str]] = []
        super().__init__(self._read_ahead(size))

    def failure_in(self, start: int, stop: int) -> str | None:
        failed = (why for span, why in self.failures if span.start < stop and start < span.stop)
        return next(failed, None)

    def _read_ahead(self, size: int) -> Iterator[memoryview]:
        ahead: deque[Future[memoryview]] = deque()
        for span in block_spans(size):
            ahead.append(self._pool.submit(functools.partial(self._read, span)))
            if len(ahead) > self._store.parallel_reads:
                yield self._arrived(ahead.popleft())
        while ahead:
            yield self._arrived(ahead.popleft())

    def _arrived(self, read: Future[memoryview]) -> memoryview:
        block = read.result()
        self._advance(len(block))
        return block

    def _read(self, span: range) -> memoryview:
        block = np.zeros(len(span), np.uint8).data
        try:
            # The index is read again in pieces. Shards would only push other data out of memory.
            keep = self._name == INDEX_NAME
            self._store.stream_into(self._name, span.start, block, keep_cached=keep)
        except Unavailable:
            raise
        except OSError as error:
            self.failures.append((span, error.strerror or str(error)))
        return block
