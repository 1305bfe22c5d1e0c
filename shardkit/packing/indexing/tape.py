"""A tar read once, from front to back, in large pieces."""

import zlib

from shardkit.storage import Store

_READ_BYTES = 16 << 20


class Tape:
    """A file for the tar parser. It holds the bytes from `settled` on, until they are either
    taken as a sample or passed over as a gap."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size = store, name, size
        self._held, self._position = bytearray(), 0
        self.settled = self.gap_checksum = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        start, self._position = self._position, min(self._position + size, self._size)
        return self.look(start, self._position)

    def look(self, start: int, stop: int) -> bytes:
        while self.settled + len(self._held) < stop:
            self._load()
        return bytes(self._held[start - self.settled : stop - self.settled])

    def take(self, start: int, stop: int) -> None:
        """That range, which is held, is a sample. What lies before it is a gap."""
        self.pass_over(start)
        self._settle(stop - start)

    def pass_over(self, stop: int) -> None:
        while self.settled < stop:
            if not self._held:
                self._load()
            gap = self._held[: stop - self.settled]
            self.gap_checksum = zlib.crc32(gap, self.gap_checksum)
            self._settle(len(gap))

    def _settle(self, count: int) -> None:
        del self._held[:count]
        self.settled += count

    def _load(self) -> None:
        start = self.settled + len(self._held)
        piece = bytearray(min(_READ_BYTES, self._size - start))
        if not piece:
            raise EOFError
        self._store.stream_into(self._name, start, memoryview(piece), keep_cached=False)
        self._held += piece
