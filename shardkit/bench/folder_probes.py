"""Ways of reading a folder of images. Each is the `Work` of a trial."""

import contextlib
import io
import itertools
import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardkit.bench.cold import chill
from shardkit.bench.trial import Tally
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.storage import page_cache

CROP = 224

_SWEEP_FILES = 128
_SWEEP_BYTES = 16 << 20


def read_at_random(files: Sequence[str], size: int, tally: Tally) -> None:
    """Open and read one file after another, as ImageFolder does: `size` bytes, or all for -1.

    Evicting takes an open file. Doing it here, and not beforehand, leaves the cost of finding the
    file in the measurement, and leaves the files that are never reached alone.
    """
    tally.start()
    for path in files[tally.rank :: tally.ranks]:
        started = time.perf_counter()
        with contextlib.suppress(FileNotFoundError, PermissionError), io.FileIO(path) as file:
            opening = time.perf_counter() - started
            with tally.untimed():
                chill(file.fileno())
                if size > 0:
                    page_cache.request(file.fileno(), 0, 0)  # turns read-ahead off
            started = time.perf_counter()
            length = len(file.read(size))
            tally.latencies.append(opening + time.perf_counter() - started)
            tally.add(1, length)


def read_in_order(files: Sequence[str], tally: Tally) -> None:
    """Sweep over neighbours, with many reads queued: as near to streaming as a folder comes."""
    tally.start()
    paths = iter(files)
    while True:
        with contextlib.ExitStack() as stack:
            with tally.untimed():
                group = _open_cold(paths, stack)
            if not group:
                return
            for file, size in group:
                page_cache.request(file.fileno(), 0, size)
            tally.add(len(group), sum(len(file.readall()) for file, _ in group))


def _open_cold(paths: Iterator[str], stack: contextlib.ExitStack) -> list[tuple[io.FileIO, int]]:
    group: dict[int, tuple[io.FileIO, int]] = {}  # by inode, as links to one file are one read
    for path in itertools.islice(paths, _SWEEP_FILES):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            file = stack.enter_context(io.FileIO(path))
            chill(file.fileno())
            status = os.fstat(file.fileno())
            group[status.st_ino] = file, status.st_size
        if sum(size for _, size in group.values()) >= _SWEEP_BYTES:
            break
    return list(group.values())


def decode_in_memory(images: Sequence[bytes], tally: Tally) -> None:
    _load(images[0])
    tally.start()
    for data in itertools.islice(itertools.cycle(images), tally.rank, None):
        _load(data)
        tally.add(1)


def read_epochs(files: Sequence[str], epochs: int, cached: float, turn: Any, tally: Tally) -> None:
    """Shuffle, read and decode, as a DataLoader's workers do. `turn` is their shared counter.

    Unless `cached` is infinite, only so many files stay in the page cache.
    """
    orders = (np.random.default_rng(epoch).permutation(len(files)) for epoch in range(epochs))
    cache: OrderedDict[int, None] = OrderedDict()  # every worker works out the same one
    tally.start()
    mine = _take(turn)
    for position, number in enumerate(itertools.chain.from_iterable(orders)):
        oldest = None
        if cached < math.inf:
            cache[number] = None
            cache.move_to_end(number)
            oldest = cache.popitem(last=False)[0] if len(cache) > cached else None
        if position == mine:
            data = b""
            with contextlib.suppress(FileNotFoundError, PermissionError, BadImage):
                with io.FileIO(files[number]) as file:
                    data = file.readall()
                _load(data)
            if oldest is not None:
                with contextlib.suppress(OSError), io.FileIO(files[oldest]) as file:
                    page_cache.evict(file.fileno())
            tally.add(1, len(data))
            mine = _take(turn)


def _take(turn: Any) -> int:
    with turn.get_lock():
        turn.value += 1
        return int(turn.value) - 1


def _load(data: bytes) -> None:
    """ImageFolder's work: Pillow decodes it all, and resizes a crop of the average area."""
    try:
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG")).convert("RGB")
    except Exception:  # another format, or damage, which this raises as BadImage
        image = Image.fromarray(decode_rgb(data))
    side, crop = min(CROP, *image.size), (0, 0, 0.7 * image.width, 0.7 * image.height)
    image.resize((side, side), Image.Resampling.BILINEAR, crop)
