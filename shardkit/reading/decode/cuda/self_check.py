"""At start-up: a few pictures through every kernel, which must give the CPU decoder's bytes."""

import dataclasses
import functools
import io
import zlib
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import ShardkitError
from shardkit.format.png import bare_png
from shardkit.format.record import Codec
from shardkit.imaging.augment import steps
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.augment.programs import Output
from shardkit.imaging.geometry import Axis, make_views
from shardkit.imaging.tasks import TASK
from shardkit.plan import randomness
from shardkit.reading.decode.cuda.slots import DeviceSlot
from shardkit.reading.decode.interface import Encoded
from shardkit.reading.decode.pool import DecodePool

_WIDTH, _HEIGHT = 75, 58  # no whole number of blocks
_SIDE = 24
_BARE = "bare PNG"  # the other cases are JPEGs, in one of Pillow's modes
_WHOLE = (0, _WIDTH, _SIDE, 0, _SIDE), (0, _HEIGHT, _SIDE, 0, _SIDE)
_CASES: list[tuple[str, dict[str, Any], tuple[Axis, Axis], int]] = [  # with the view and its flip
    ("RGB", {"restart_marker_rows": 1}, ((21, 41, _SIDE, 0, _SIDE), (19, 17, 30, 3, _SIDE)), 1),
    ("RGB", {"subsampling": "4:4:4", "optimize": True}, _WHOLE, 0),  # long enough to be split
    ("RGB", {"subsampling": "4:2:2"}, _WHOLE, 1),
    ("L", {}, ((60, 11, _SIDE, 0, _SIDE), (3, 12, 12, -2, _SIDE)), 0),
    (_BARE, {}, ((5, 21, 21, -2, _SIDE), (30, 28, 28, 7, _SIDE)), 1),
]
_OPERATIONS = [
    steps.RandomPosterize(7, p=1),
    steps.RandomSolarize(200, p=1),
    *[steps.RandomRotation(20, name, fill=99) for name in ("nearest", "bilinear", "bicubic")],
    steps.GaussianBlur(5, sigma=0.8),
    steps.RandomAdjustSharpness(1.7, p=1),
    steps.RandomAutocontrast(p=1),
    steps.ColorJitter(0.3, 0.3, 0.3, 0.3),
    steps.RandomEqualize(p=1),
]


def self_check(slot: DeviceSlot, pool: DecodePool, like: Augmentation) -> None:
    """With the filter and levels of `like`. Call on the slot's thread. Raises ShardkitError."""
    assert slot.rounds
    samples, gpu = _samples(), slot.gpu
    views = np.concatenate([make_views(1, *axes, flip) for *_, axes, flip in _CASES])
    erasing = steps.RandomErasing(1, value="random" if like.levels.converts else 9)
    programs = [
        dataclasses.replace(like, steps=tuple((step, like.levels) for step in each)).programs(
            views, lambda rows, numbers: randomness.uniform(0, rows << 16 | numbers)
        )
        for each in ([], [*_OPERATIONS, erasing])
    ]
    on_cpu = [Output.in_new_memory(each, like.levels) for each in programs]
    pool.decode_now(samples, on_cpu)
    expected = np.concatenate([output.values for output in on_cpu])
    out = gpu.allocate(expected.nbytes)
    on_gpu = [
        dataclasses.replace(output, values=len(out), places=output.places + first)
        for output, first in zip(on_cpu, (0, len(on_cpu[0].values)), strict=True)
    ]
    if slot.rounds.decode(samples.buffer, samples.tasks, on_gpu, out).any():
        raise ShardkitError("its kernels reject their test pictures")
    found = slot.pinned[: expected.nbytes]
    gpu.copy(found, out)
    gpu.block_until(gpu.mark())
    if found.numpy().tobytes() != expected.tobytes():
        raise ShardkitError("its test pictures differ from the CPU's")


@functools.cache
def _samples() -> Encoded:
    noise = randomness.uniform(0, np.arange(_HEIGHT * _WIDTH * 3)).reshape(_HEIGHT, _WIDTH, 3)
    pixels = (256 * noise).astype(np.uint8)
    tasks, data = np.zeros(len(_CASES), TASK), b""
    tasks[["width", "height"]] = _WIDTH, _HEIGHT
    for task, (mode, options, *_) in zip(tasks, _CASES, strict=True):
        file = bare_png(pixels) if mode == _BARE else _jpeg(pixels, mode, options)
        task["codec"] = Codec.PNG if mode == _BARE else Codec.JPEG
        task["start"], task["checksum"] = len(data), zlib.crc32(file)
        task["size"] = task["image_size"] = len(file)
        data += file
    numbers = np.arange(len(tasks))
    return Encoded(0, np.frombuffer(data, np.uint8), tasks, numbers, numbers)


def _jpeg(pixels: np.ndarray, mode: str, options: dict[str, Any]) -> bytes:
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", quality=85, **options)
    return file.getvalue()
