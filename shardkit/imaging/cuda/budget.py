"""How a byte budget is spent: half on two arenas, half set aside for nvJPEG's own scratch."""

import math
from dataclasses import dataclass

import numpy as np

from shardkit.format.manifest import IndexSummary
from shardkit.format.record import Codec
from shardkit.imaging.cuda.rounds import aligned

ARENAS = 2
MAX_THREADS = 8  # of nvImageCodec's, which each keep scratch for the largest picture they met

# Coefficients and planes without subsampling, for each thread and the caller.
_SCRATCH_PER_PIXEL = 9 * (MAX_THREADS + 1)
_MIN_ARENA = 1 << 14  # holds a picture of the self-test
_MAX_ARENA = 1 << 30  # offsets within it are 32-bit
_MAX_ROUND = 2048
_MAX_SIDE = 8192  # float32 places a filter well enough up to here
_MAX_REDUCTION = 64  # beyond it, a few GPU threads would each walk a great many pixels


@dataclass(frozen=True)
class Budget:
    arena_bytes: int
    round_size: int  # the most pictures in one round
    max_pixels: int  # a larger picture is left to the CPU
    scratch: tuple[int, int, int]  # count, width and height of the largest pictures to expect

    @classmethod
    def divide(cls, size: int, images: IndexSummary, batch_size: int) -> "Budget":
        half, round_size = size // 2, min(batch_size, _MAX_ROUND)
        pixels = max(min(images.max_pixels, half // _SCRATCH_PER_PIXEL, _MAX_SIDE**2), 1)
        each = aligned(3 * pixels)
        arena = max(min(half // ARENAS, round_size * each, _MAX_ARENA), each, _MIN_ARENA)
        shrink = min(math.sqrt(pixels / (images.max_width * images.max_height)), 1)
        width, height = (
            min(max(int(side * shrink), 1), _MAX_SIDE, pixels)
            for side in (images.max_width, images.max_height)
        )
        return cls(arena, round_size, pixels, (min(arena // each, round_size), width, height))

    def admits(self, tasks: np.ndarray) -> np.ndarray:
        """Which samples the GPU should decode."""
        width, height = tasks["width"].astype(np.int64), tasks["height"]
        admitted: np.ndarray = (tasks["codec"] == Codec.JPEG.value) & (
            width * height <= self.max_pixels
        )
        for side, axis in ((width, tasks["view"]["x"]), (height, tasks["view"]["y"])):
            admitted &= np.maximum(side, axis["scaled"]) <= _MAX_SIDE
            admitted &= axis["length"] // _MAX_REDUCTION <= axis["scaled"]
        return admitted
