"""Checks and decodes samples into given memory, on CPU threads."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.format.record import Codec
from shardkit.imaging import native
from shardkit.imaging.augment.programs import Output
from shardkit.imaging.augment.run import run_programs
from shardkit.imaging.bands import decode_npy
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.imaging.levels import Levels
from shardkit.reading import threads
from shardkit.reading.decode.interface import BadSample, Encoded

_SAMPLES_PER_CALL = 8  # on the Pillow path
_RGB = Levels()


@dataclass
class DecodeJob:
    """Work in progress on some samples."""

    native: Any = None  # the kernel's job
    native_indices: np.ndarray | None = None
    calls: list[threads.Call[None]] = field(default_factory=list)  # Pillow's

    def wait(self, seconds: float) -> bool:
        native = self.native
        if native is not None and not native.wait(seconds):
            return False
        return not self.calls or threads.wait_for(self.calls, seconds)

    def finish(self) -> None:
        """Wait until it has finished, well or badly."""
        while not self.wait(0.2):  # in steps, so that Ctrl-C gets through
            pass

    def check(self) -> None:
        """Once finished: raise BadSample if a sample failed."""
        if self.native_indices is not None and (failure := self.native.failure()):
            row, cause = failure
            raise BadSample(int(self.native_indices[row]), cause)
        for call in self.calls:
            call.result()

    def cancel(self) -> None:
        self.native = None  # dropping it withdraws it
        for call in self.calls:
            call.cancel()


class DecodePool:
    """The kernel takes plain JPEG, plain PNG and native pixels, and Pillow takes the rest.

    With no threads, `decode` does the work itself.
    """

    def __init__(self, thread_count: int) -> None:
        native.warn_if_slow()
        self._count = thread_count
        self._pillow = threads.ThreadPool("pillow", thread_count)
        self._pillow_seconds = 0.0
        self._queue = native.kernel.Queue() if native.kernel else None
        self._threads = [
            threads.start("decode", self._queue.work) for _ in range(thread_count) if self._queue
        ]

    def decode(self, part: Encoded, outputs: Sequence[Output]) -> DecodeJob:
        """Decode each sample once, and run its program for each of `outputs`."""
        job, for_pillow = DecodeJob(), np.arange(len(part))
        if self._queue:
            codecs = part.tasks["codec"]
            plain = (codecs == Codec.JPEG.value) | (codecs == Codec.PNG.value)
            plain |= codecs == Codec.NPY.value
            rows = slice(None) if plain.all() else plain
            job.native_indices, for_pillow = part.indices[rows], for_pillow[~plain]
            parts = tuple(output[rows].for_kernel() for output in outputs)
            job.native = self._queue.submit(part.buffer, part.tasks[rows].tobytes(), parts)
            if not self._count:
                self._queue.work(False)
        for first in range(0, len(for_pillow), _SAMPLES_PER_CALL):
            some = for_pillow[first : first + _SAMPLES_PER_CALL].tolist()
            call = functools.partial(self._decode_with_pillow, part, outputs, some)
            job.calls.append(self._pillow.submit(call))
        return job

    def decode_now(self, part: Encoded, outputs: Sequence[Output]) -> None:
        """As `decode`, and wait for it. Raises BadSample."""
        job = self.decode(part, outputs)
        job.finish()
        job.check()

    def busy_seconds(self) -> float:
        kernel_seconds = self._queue.busy_seconds() if self._queue else 0.0
        return (kernel_seconds + self._pillow_seconds) / self._count

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._pillow.close()
        threads.join(self._threads)

    def _decode_with_pillow(
        self, part: Encoded, outputs: Sequence[Output], rows: list[int]
    ) -> None:
        started = time.perf_counter()
        for row in rows:
            pixels = decode_with_pillow(part, row, outputs[0].levels)
            run_programs(pixels, [each[row : row + 1] for each in outputs])
        self._pillow_seconds += time.perf_counter() - started


def check_checksum(part: Encoded, row: int) -> None:
    if native.crc32(part.span(row)) != part.tasks[row]["checksum"]:
        raise BadSample(int(part.indices[row]), "its checksum does not match")


def checked_image(part: Encoded, row: int) -> memoryview:
    """A sample's encoded picture, once its checksum is seen to match."""
    check_checksum(part, row)
    task, span = part.tasks[row], part.span(row)
    return span[int(task["image_offset"]) :][: int(task["image_size"])]


def decode_with_pillow(part: Encoded, row: int, levels: Levels = _RGB) -> np.ndarray:
    """The picture that `levels` are made of: RGB, or native pixels."""
    task, index = part.tasks[row], int(part.indices[row])
    try:
        pixels = (decode_npy if levels.native else decode_rgb)(checked_image(part, row))
    except BadImage as error:
        raise BadSample(index, str(error)) from error
    if levels.native and (pixels.dtype, pixels.shape[2]) != (levels.native, levels.channels):
        raise BadSample(index, "its pixels are not of the dataset's type and bands")
    if pixels.shape[:2] != (task["height"], task["width"]):
        raise BadSample(index, "the image's size differs from the index's")
    return pixels
