"""JPEGs to finished pixels in fixed device memory: decode into an arena, then resize out of it."""

import importlib
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shardkit.errors import ShardkitError
from shardkit.imaging.cuda import resize_torch
from shardkit.imaging.cuda.budget import ARENAS, MAX_THREADS, Budget
from shardkit.imaging.cuda.gpu import Gpu
from shardkit.imaging.cuda.jpeg import REQUEST, JpegDecoder
from shardkit.imaging.cuda.rounds import Ring, aligned, rounds, starts
from shardkit.imaging.levels import Levels

_AXIS = ("length", "scaled", "shift", "size")
# A view's cut in the arena (bytes) and its place in the output (values), in the kernel's order.
PLACEMENT = np.dtype(
    [(name, "i8") for name in ("source", "stride", "target", "flip")]
    + [(f"{axis}_{name}", "i8") for axis in "xy" for name in _AXIS]
)

_MARGIN = 2  # chroma upsampling looks at neighbours, so a region's edge differs
_BLOCK = 16  # regions start on whole blocks, whatever the subsampling
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # values are looked up, never computed


class _Arena(NamedTuple):
    pixels: Tensor
    table: Tensor
    pinned_table: Tensor


class Renderer:
    def __init__(
        self, gpu: Gpu, budget: Budget, interpolation: str, levels: Levels, threads: int
    ) -> None:
        self.gpu, self.budget, self.interpolation, self.levels = gpu, budget, interpolation, levels
        self.without_triton = ""  # why, if so
        threads = min(threads, MAX_THREADS)
        self._jpegs = JpegDecoder(gpu, threads, budget.round_size, budget.scratch)
        try:
            self._bits = _BITS[levels.storage.itemsize]
            self._levels = gpu.reserve(levels.table.nbytes)
            self._levels.copy_(torch.from_numpy(levels.table.view(np.uint8).reshape(-1)))
            table = budget.round_size * PLACEMENT.itemsize
            arenas = [
                _Arena(gpu.reserve(budget.arena_bytes), gpu.reserve(table), gpu.pin(table))
                for _ in range(ARENAS)
            ]
            self._arenas = Ring(gpu, arenas)
            self._resize = self._choose_resize()
            self._warm_up(threads)
        except BaseException:
            self.close()
            raise

    def render(
        self, buffer: np.ndarray, tasks: np.ndarray, out: Tensor, places: np.ndarray
    ) -> np.ndarray:
        """Queue each view of admitted, checked samples as H,W,3 into the bytes `out`, at its place
        (in values). Returns which were decoded; the others' places are left as they were."""
        decoded = np.zeros(len(tasks), bool)
        # Whole pictures are counted, not regions, which also bounds nvJPEG's scratch for a round.
        sizes = aligned(3 * tasks["width"].astype(np.int64) * tasks["height"])
        for rows in rounds(sizes, self.budget.arena_bytes, self.budget.round_size):
            decoded[rows] = self._render_round(buffer, tasks[rows], out, places[rows])
        return decoded

    def close(self) -> None:
        self.gpu.block_until(self.gpu.mark())
        self._jpegs.close()

    def _render_round(
        self, buffer: np.ndarray, tasks: np.ndarray, out: Tensor, places: np.ndarray
    ) -> np.ndarray:
        requests, placements, used = _lay_out(tasks, places)
        turn = self._arenas.take()
        arena = turn.memory
        requests["data"] += buffer.ctypes.data
        requests["target"] += arena.pixels.data_ptr()
        try:
            decoded = self._jpegs.decode(requests)
            self._queue_resize(self._resize, arena, placements[decoded], out)
        finally:
            # Should the decoder ever skip a picture and report success, it is black, not another's.
            self.gpu.run(arena.pixels[:used].zero_)
            turn.last_use = self.gpu.mark()
        return decoded

    def _queue_resize(
        self, resize: Callable[..., None], arena: _Arena, placements: np.ndarray, out: Tensor
    ) -> None:
        if len(placements):
            arena.pinned_table.numpy()[: placements.nbytes] = placements.view(np.uint8)
            self.gpu.copy(arena.table, arena.pinned_table)
            table, levels = arena.table.view(torch.int64), self._levels.view(self._bits)
            out = out.view(self._bits)
            self.gpu.run(resize, arena.pixels, table, placements, out, levels, self.interpolation)

    def _choose_resize(self) -> Callable[..., None]:
        """Triton compiles on first use, which can fail in many ways: try it on one pixel."""
        turn = self._arenas.take()
        pixel = np.array([(0, 3, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1)], PLACEMENT)
        try:
            resize = importlib.import_module("shardkit.imaging.cuda.resize_triton").resize
            self._queue_resize(resize, turn.memory, pixel, self.gpu.reserve(aligned(1)))
        except Exception as error:
            self.without_triton = f"{type(error).__name__}: {error}"
            if self.interpolation not in resize_torch.INTERPOLATIONS:
                raise ShardkitError(
                    f"{self.interpolation} resizing needs Triton ({self.without_triton})"
                ) from error
            resize = resize_torch.resize
        turn.last_use = self.gpu.mark()
        return resize

    def _warm_up(self, threads: int) -> None:
        """Bring nvJPEG's scratch to its full size, and leave the arenas black.

        The round is a full one, as nvImageCodec sizes the hardware's share by the first for good.
        """
        count, width, height = self.budget.scratch
        sizes = (width, height), (min(width, 64), min(height, 64))
        blanks = [_blank_jpeg(size) for size in sizes]
        large, small = (
            (blank.ctypes.data, len(blank), *size, 0, 0, *size, 0)
            for blank, size in zip(blanks, sizes, strict=True)
        )
        requests = np.array([small] * self.budget.round_size, REQUEST)
        requests[: max(count, 2 * threads)] = large
        for _ in range(ARENAS):
            turn = self._arenas.take()
            requests["target"] = turn.memory.pixels.data_ptr()  # nobody reads them
            self._jpegs.decode(requests)
            self.gpu.run(turn.memory.pixels.zero_)
            turn.last_use = self.gpu.mark()


def _lay_out(tasks: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """What to decode and how to resize it, by offsets, and the arena bytes that this takes."""
    requests, placements = np.empty(len(tasks), REQUEST), np.empty(len(tasks), PLACEMENT)
    views = tasks["view"]
    requests["data"], requests["size"] = tasks["start"] + tasks["image_offset"], tasks["image_size"]
    for axis, side, low, high in (
        ("x", "width", "left", "right"),
        ("y", "height", "top", "bottom"),
    ):
        cut = views[axis]
        requests[side] = tasks[side]
        requests[low] = np.maximum(cut["start"] - _MARGIN, 0) // _BLOCK * _BLOCK
        requests[high] = np.minimum(cut["start"] + cut["length"] + _MARGIN, tasks[side])
        for name in _AXIS:
            placements[f"{axis}_{name}"] = cut[name]
    strides = 3 * (requests["right"] - requests["left"])
    sizes = aligned(strides * (requests["bottom"] - requests["top"]))
    requests["target"] = starts(sizes)
    rows, columns = views["y"]["start"] - requests["top"], views["x"]["start"] - requests["left"]
    placements["source"] = requests["target"] + rows * strides + columns * 3
    placements["stride"], placements["target"], placements["flip"] = strides, places, views["flip"]
    return requests, placements, int(sizes.sum())


def _blank_jpeg(size: tuple[int, int]) -> np.ndarray:
    file = io.BytesIO()
    Image.new("RGB", size).save(file, "JPEG", subsampling="4:4:4")
    return np.frombuffer(file.getvalue(), np.uint8)
