"""Batches in host memory, as NumPy arrays or torch tensors."""

import math
from typing import Any

import numpy as np

from shardkit.reading.decoders.base import BATCHES_AHEAD, Assembly, Decoder, Encoded, Recipe, Wait
from shardkit.reading.decoders.painter import Painter, Painting
from shardkit.reading.memory import Recycler

# A `for` loop still holds the last batch while it is handed the next.
BATCHES_HELD = BATCHES_AHEAD + 2


class CpuDecoder(Decoder):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._painter = Painter(recipe.interpolation, recipe.levels, recipe.threads)
        values = recipe.batch_size * math.prod(recipe.shape) * 3 if recipe.shape else 0
        self._recycler = Recycler(values * recipe.levels.storage.itemsize, BATCHES_HELD)

    def begin(self, count: int) -> Assembly:
        recipe = self._recipe
        if recipe.shape is None:
            return _Listed(recipe, self._painter)
        values = self._recycler.take().view(recipe.levels.storage)
        stack = values.reshape(recipe.batch_size, *recipe.shape, 3)[:count]
        return _Stacked(recipe, self._painter, stack)

    def busy_seconds(self) -> float:
        return self._painter.busy_seconds()

    def close(self) -> None:
        self._painter.close()
        self._recycler.clear()


class _CpuAssembly(Assembly):
    def __init__(self, recipe: Recipe, painter: Painter) -> None:
        self._recipe, self._painter = recipe, painter
        self._paintings: list[Painting] = []
        self._labels = np.empty(0, np.int64)

    def wait(self, seconds: float) -> bool:
        return all(painting.wait(seconds) for painting in self._paintings)

    def cancel(self) -> None:
        for painting in self._paintings:
            painting.cancel()

    def _paint(self, part: Encoded, out: np.ndarray, places: np.ndarray) -> Wait:
        self._labels = np.concatenate([self._labels, part.labels])
        self._paintings.append(self._painter.paint(part, out, places))
        return self._paintings[-1].wait

    def _checked_labels(self) -> Any:
        for painting in self._paintings:
            painting.check()
        return hand_over(self._labels, self._recipe.device)


class _Stacked(_CpuAssembly):
    def __init__(self, recipe: Recipe, painter: Painter, stack: np.ndarray) -> None:
        super().__init__(recipe, painter)
        self._stack = stack

    def add(self, part: Encoded) -> Wait:
        rows = len(self._labels) + np.arange(len(part))
        return self._paint(part, self._stack.reshape(-1), rows * self._stack[0].size)

    def result(self) -> tuple[Any, Any]:
        return hand_over(
            self._stack.transpose(0, 3, 1, 2), self._recipe.device
        ), self._checked_labels()


class _Listed(_CpuAssembly):
    def __init__(self, recipe: Recipe, painter: Painter) -> None:
        super().__init__(recipe, painter)
        self._pictures: list[np.ndarray] = []

    def add(self, part: Encoded) -> Wait:
        heights, widths = (part.tasks["view"][axis]["size"].astype(np.int64) for axis in "yx")
        sizes = heights * widths * 3
        places = np.cumsum(sizes) - sizes
        out = np.empty(sizes.sum(), self._recipe.levels.storage)
        for values, height, width in zip(np.split(out, places[1:]), heights, widths, strict=True):
            self._pictures.append(values.reshape(height, width, 3).transpose(2, 0, 1))
        return self._paint(part, out, places)

    def result(self) -> tuple[Any, Any]:
        return [
            hand_over(each, self._recipe.device) for each in self._pictures
        ], self._checked_labels()


def hand_over(array: np.ndarray, device: Any) -> Any:
    """The array itself for no device, else a CPU tensor that shares its memory."""
    if device is None:
        return array
    import torch

    if array.dtype == np.uint16:  # how `Levels` stores bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
