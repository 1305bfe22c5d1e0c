"""Checks and decodes samples into given memory, on CPU threads."""

import concurrent.futures
import functools
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.format.record import Codec
from shardkit.imaging import native
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.imaging.geometry import INTERPOLATIONS
from shardkit.imaging.levels import Levels
from shardkit.imaging.resize import render
from shardkit.reading import threads
from shardkit.reading.decoders.base import BadSample, Encoded

_SAMPLES_PER_CALL = 8  # on the Pillow path


@dataclass
class Painting:
    """Work in progress on some samples."""

    job: Any = None  # the kernel's
    job_indices: np.ndarray | None = None
    calls: list[concurrent.futures.Future[None]] = field(default_factory=list)  # Pillow's

    def wait(self, seconds: float) -> bool:
        job = self.job
        if job is not None and not job.wait(seconds):
            return False
        return not self.calls or not concurrent.futures.wait(self.calls, seconds).not_done

    def check(self) -> None:
        """Once finished: raise BadSample if a sample failed."""
        if self.job_indices is not None and (failure := self.job.failure()):
            row, cause = failure
            raise BadSample(int(self.job_indices[row]), cause)
        for call in self.calls:
            call.result()

    def cancel(self) -> None:
        self.job = None  # dropping it withdraws it
        for call in self.calls:
            call.cancel()


class Painter:
    """The kernel takes plain JPEG and PNG, and Pillow takes the rest."""

    def __init__(self, interpolation: str, levels: Levels, thread_count: int) -> None:
        native.warn_if_missing()
        self._interpolation, self._levels, self._count = interpolation, levels, thread_count
        self._pool = threads.Pool("pillow", thread_count)
        self._pillow_seconds = 0.0
        self._queue = native.kernel.Queue() if native.kernel else None
        self._threads = [
            threads.start("decode", self._queue.work) for _ in range(thread_count) if self._queue
        ]

    def paint(self, part: Encoded, out: np.ndarray, places: np.ndarray) -> Painting:
        """Write each sample's view as H,W,3 into the flat array `out`, from its place on."""
        painting = Painting()
        if self._queue:
            codecs = part.tasks["codec"]
            plain = (codecs == Codec.JPEG.value) | (codecs == Codec.PNG.value)
            rows = slice(None) if plain.all() else plain
            painting.job_indices = part.indices[rows]
            painting.job = self._queue.submit(
                part.buffer,
                part.tasks[rows].tobytes(),
                out,
                places[rows].astype(np.int64).tobytes(),
                INTERPOLATIONS.index(self._interpolation),
                self._levels.for_kernel,
            )
            part, places = part[~plain], places[~plain]
        for first in range(0, len(part), _SAMPLES_PER_CALL):
            rows = slice(first, first + _SAMPLES_PER_CALL)
            call = functools.partial(self._paint_with_pillow, part[rows], out, places[rows])
            painting.calls.append(self._pool.submit(call))
        return painting

    def busy_seconds(self) -> float:
        kernel_seconds = self._queue.busy_seconds() if self._queue else 0.0
        return (kernel_seconds + self._pillow_seconds) / self._count

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._pool.close()
        threads.join(self._threads)

    def _paint_with_pillow(self, part: Encoded, out: np.ndarray, places: np.ndarray) -> None:
        started = time.perf_counter()
        for row, place in enumerate(places.tolist()):
            view = part.tasks[row]["view"]
            height, width = int(view["y"]["size"]), int(view["x"]["size"])
            target = out[place : place + height * width * 3].reshape(height, width, 3)
            pixels = decode_with_pillow(part, row)
            render(pixels, view.tobytes(), self._interpolation, self._levels, target)
        self._pillow_seconds += time.perf_counter() - started


def checked_image(part: Encoded, row: int) -> memoryview:
    """A sample's encoded picture, once its checksum is seen to match."""
    task, span = part.tasks[row], part.span(row)
    if native.crc32(span) != task["checksum"]:
        raise BadSample(int(part.indices[row]), "its checksum does not match")
    return span[int(task["image_offset"]) :][: int(task["image_size"])]


def intact(part: Encoded) -> np.ndarray:
    """Which samples match their checksums. zlib would drop the GIL for each; the kernel, once."""
    if native.kernel:
        return np.frombuffer(native.kernel.intact(part.buffer, part.tasks.tobytes()), bool)
    found = np.array([native.crc32(part.span(row)) for row in range(len(part))], np.uint32)
    return np.equal(found, part.tasks["checksum"])


def decode_with_pillow(part: Encoded, row: int) -> np.ndarray:
    task, index = part.tasks[row], int(part.indices[row])
    try:
        pixels = decode_rgb(checked_image(part, row))
    except BadImage as error:
        raise BadSample(index, str(error)) from error
    if pixels.shape != (task["height"], task["width"], 3):
        raise BadSample(index, "the image's size differs from the index's")
    return pixels
