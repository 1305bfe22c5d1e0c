"""Decoding samples with the Reader's own decoder, to see which ones it refuses."""

from collections import deque
from collections.abc import Callable

import numpy as np

from shardkit.imaging.geometry import whole_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.tasks import TASK
from shardkit.reading.decoders.base import BadSample, Encoded
from shardkit.reading.decoders.painter import Painter, Painting
from shardkit.storage.machine import usable_cores

_COPIED = ["size", "checksum", "image_offset", "image_size", "width", "height", "codec"]
_MOST_PIXEL_BYTES = 512 << 20


def whole_tasks(records: np.ndarray) -> np.ndarray:
    """For samples that each have a buffer of their own."""
    tasks = np.zeros(len(records), TASK)
    tasks[_COPIED] = records[_COPIED]
    tasks["view"] = whole_views(records["width"], records["height"])
    return tasks


class DecodeCheck:
    """A painting names only its first failure, so each sample gets its own."""

    def __init__(self, report: Callable[[int, str], None]) -> None:
        self._report, self._most = report, 8 * usable_cores()
        self._painter = Painter("nearest", Levels(), usable_cores())
        self._under_way: deque[tuple[Painting, int]] = deque()
        self._bytes = 0

    def add(self, number: int, task: np.ndarray, span: memoryview) -> None:
        """`task` has one row."""
        out = np.empty(int(task["width"][0]) * int(task["height"][0]) * 3, np.uint8)
        zero = np.zeros(1, np.int64)
        part = Encoded(0, np.frombuffer(span, np.uint8), task, zero + number, zero)
        self._under_way.append((self._painter.paint(part, out, zero), len(out)))
        self._bytes += len(out)
        while len(self._under_way) > self._most or self._bytes > _MOST_PIXEL_BYTES:
            self._settle()

    def finish(self) -> None:
        while self._under_way:
            self._settle()

    def close(self) -> None:
        while self._under_way:
            self._under_way.pop()[0].cancel()
        self._painter.close()

    def _settle(self) -> None:
        painting, size = self._under_way.popleft()
        self._bytes -= size
        while not painting.wait(0.2):  # in steps, so that Ctrl-C gets through
            pass
        try:
            painting.check()
        except BadSample as error:
            self._report(error.index, f"it does not decode: {error.cause}")
