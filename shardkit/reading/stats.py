"""Where the time goes, for `reader.stats()`."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

_NOTICEABLE_WAIT = 0.05  # of the loop's time
_NOTICEABLE_SEEKS = 0.02  # for each image


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_bytes = self._seeks = self._batches = self._images = self._timed_images = 0
        self._reading: tuple[float, float | None] = 0.0, None  # seconds so far, and since when
        self._startup = self._loop = self._disk_wait = self._decode_wait = 0.0

    def count_read(self, size: int) -> None:
        with self._lock:
            self._read_bytes += size

    def count_seeks(self, count: int) -> None:
        """Reads of single samples that went to the disk or the server."""
        self._seeks += count

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self._reading = self.read_seconds(), time.perf_counter()
        try:
            yield
        finally:
            self._reading = self.read_seconds(), None

    def read_seconds(self) -> float:
        seconds, since = self._reading
        return seconds if since is None else seconds + time.perf_counter() - since

    def count_startup(self, images: int, waited: float) -> None:
        self._batches += 1
        self._images += images
        self._startup += waited

    def count_step(self, images: int, away: float, waited: float, on_disk: float) -> None:
        """The caller was `away` since the last batch, then `waited`, partly `on_disk`."""
        self._batches += 1
        self._images += images
        self._timed_images += images
        self._loop += away + waited
        self._disk_wait += on_disk
        self._decode_wait += waited - on_disk

    def summary(self, decode_seconds: float) -> dict[str, Any]:
        waiting = _ratio(self._disk_wait + self._decode_wait, self._loop)
        reading = "seeks" if self._seeks > _NOTICEABLE_SEEKS * self._images else "disk"
        slower = reading if self._disk_wait > self._decode_wait else "decode"
        return {
            "bottleneck": slower if waiting > _NOTICEABLE_WAIT else "none",
            "waiting_fraction": waiting,
            "disk_wait_s": self._disk_wait,
            "decode_wait_s": self._decode_wait,
            "startup_s": self._startup,
            "batches": self._batches,
            "images": self._images,
            "images_per_s": _ratio(self._timed_images, self._loop),
            "read_bytes": self._read_bytes,
            "read_mb_per_s": _ratio(self._read_bytes / 1e6, self.read_seconds()),
            "seeks_per_s": _ratio(self._seeks, self.read_seconds()),
            "decode_images_per_s": _ratio(self._images, decode_seconds),
        }


def _ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0
