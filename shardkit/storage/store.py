"""What reading needs from a dataset's folder, wherever it is."""

from abc import ABC, abstractmethod


class Store(ABC):
    """A folder of files that never change. It pickles, survives a fork and is safe in threads.

    A failed read raises OSError: FileNotFoundError for a missing file, `ShortRead` for a cut one.
    """

    location: str  # for messages, so free of secrets
    parallel_reads = 1  # a second reader turns a hard disk's streaming into seeking

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        """Fill `out` with the file's bytes from `offset` on."""

    def stream_into(self, name: str, offset: int, out: memoryview, *, keep_cached: bool) -> None:
        """As `read_into`, for a chunk of many megabytes that will not be needed again soon."""
        self.read_into(name, offset, out)

    def prefetch(self, name: str, size: int) -> None:  # noqa: B027
        """Hint that many small reads of the file's first `size` bytes will follow."""

    def read(self, name: str, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(name, offset, memoryview(data))
        return data

    def describe(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"


class ShortRead(OSError):
    """The file ends at byte `end`, before the range that was asked for does."""

    def __init__(self, end: int) -> None:
        super().__init__(f"the file is cut short: nothing at byte {end:,}")
        self.end = end
