import numpy as np

# One view of each sample: the array, the places in it (int64, in items), the programs, the
# operations in each program, the levels, the format, the channels, and the format of native pixels
# or -1. Device memory is given by its size. The levels of native pixels are float32: each band's
# scale, each band's bias, and perhaps each band's fill.
_Output = tuple[np.ndarray | int, bytes, bytes, int, bytes, int, int, int]

class Job:
    def wait(self, seconds: float, /) -> bool:
        """Whether it has finished. Once it has, it lets go of its buffers."""

    def failure(self) -> tuple[int, str] | None:
        """The first task that failed, and why."""

class Queue:
    def submit(self, encoded: np.ndarray, tasks: bytes, outputs: tuple[_Output, ...], /) -> Job:
        """Check and decode each of `tasks` (TASK) once, and run its program for each output."""

    def work(self, until_closed: bool = True, /) -> None:
        """Lend this thread until the queue is closed, or else until it is empty."""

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
def resize_jpeg(
    file: bytes, width: int, height: int, view: bytes, out: np.ndarray, filter: int, /
) -> bool:
    """As `resize`, if the file is a flawless JPEG of one sequential scan. It keeps the GIL."""

def rewrite_jpeg(file: bytes, width: int, height: int, interval: int, /) -> bytes | None:
    """The same coefficients as one sequential scan, from the tables on. It keeps the GIL.

    A restart marker follows every `interval` MCUs, or with 0, each row of them. None if the file
    is damaged, or if such a scan cannot give its pixels.
    """

def run_programs(
    pixels: np.ndarray, width: int, height: int, outputs: tuple[_Output, ...], /
) -> None:
    """As `Queue.submit`, for one decoded picture and in this thread."""

GPU_KERNELS: tuple[tuple[str, int], ...]  # each one's name, and its threads in a block

def stage(
    encoded: np.ndarray,
    tasks: bytes,
    outputs: tuple[_Output, ...],
    upload: np.ndarray,
    arena_size: int,
    /,
) -> tuple[int, int, int, list[tuple[int, int, int, int]]]:
    """Write a round for the GPU into `upload`, with as many of `tasks` as fit, and at least one.

    Returns how many it took, the bytes to upload, where in them the pictures' statuses (uint32)
    lie, and the launches: each a kernel, the blocks in a row of its grid, the rows, and the step.
    The upload starts with the size of the arena that the round needs (uint32).
    """

def emulate(
    launch: tuple[int, int, int, int], arena: np.ndarray, out: np.ndarray, seed: int, /
) -> tuple[int, int, int]:
    """Run one launch on the CPU; in shuffled order unless `seed` is 0. It trusts the arena.

    Returns its items of work, the Huffman symbols that it read, and the most that one thread did.
    """

def crc32(data: bytes | bytearray | memoryview, /) -> int:
    """zlib's, many times faster. It keeps the GIL."""

def set_simd(wanted: int, /) -> int:
    """While nothing is decoding, choose portable C (0), AVX2 or NEON (1), or AVX-512 (2).

    Returns what is on.
    """
