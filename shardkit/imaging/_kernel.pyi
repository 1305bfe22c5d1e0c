import numpy as np

class Job:
    def wait(self, seconds: float, /) -> bool:
        """Whether it has finished. Once it has, it lets go of its buffers."""

    def failure(self) -> tuple[int, str] | None:
        """The first task that failed, and why."""

class Queue:
    def submit(
        self,
        encoded: np.ndarray,
        tasks: bytes,
        out: np.ndarray,
        places: bytes,
        filter: int,
        levels: bytes,
        /,
    ) -> Job:
        """Check and decode each of `tasks` (TASK) to its place (int64, in items) in `out`."""

    def work(self) -> None:
        """Lend this thread until the queue is closed."""

    def close(self) -> None: ...
    def busy_seconds(self) -> float: ...

def resize(
    pixels: np.ndarray,
    width: int,
    height: int,
    view: bytes,
    out: np.ndarray,
    filter: int,
    levels: bytes,
    /,
) -> None: ...
def intact(encoded: np.ndarray, tasks: bytes, /) -> bytes:
    """For each of `tasks` (TASK), 1 if it lies within `encoded` and matches its checksum."""

def crc32(data: bytes | bytearray | memoryview, /) -> int:
    """zlib's, many times faster. It keeps the GIL."""

def set_simd(wanted: int, /) -> int:
    """While nothing is decoding, choose portable C (0), AVX2 or AVX-512 (2). Returns what is on."""
