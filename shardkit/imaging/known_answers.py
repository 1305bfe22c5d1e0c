"""Fixed work for the C kernel, whose right result is known. Compilers have got SIMD code wrong."""

import base64
import functools
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.format.manifest import Pixels
from shardkit.format.record import Codec
from shardkit.imaging.augment import operations
from shardkit.imaging.augment.programs import Code, Draft, Output, plain_programs
from shardkit.imaging.geometry import INTERPOLATIONS, make_views
from shardkit.imaging.levels import IMAGENET, Levels
from shardkit.imaging.tasks import TASK

ANSWER = 0x148CCD0B  # the CRC-32 of all results

_WIDTH, _HEIGHT = 20, 18
_JPEG = base64.b64decode(  # of that size, in 4:2:0 with restart markers
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAA0JCgsKCA0LCgsODg0PEyAVExISEyccHhcgLikxMC4pLSwzOko+MzZGNywt"
    "QFdBRkxOUlNSMj5aYVpQYEpRUk//2wBDAQ4ODhMREyYVFSZPNS01T09PT09PT09PT09PT09PT09PT09PT09PT09PT09P"
    "T09PT09PT09PT09PT09PT09PT0//wAARCAASABQDASIAAhEBAxEB/8QAFwABAQEBAAAAAAAAAAAAAAAAAAUGA//EACYQ"
    "AAECBQMDBQAAAAAAAAAAAAEAAgMEESExBRIiE2GRFCMyQXH/xAAXAQEBAQEAAAAAAAAAAAAAAAAGAwIF/8QAJxEAAQMB"
    "BAsAAAAAAAAAAAAAAQACBAMFERJhITEyNEFRU3KB0fD/3QAEAAL/2gAMAwEAAhEDEQA/AMhLacYJ3PFQbWVKDpxc4RgO"
    "Oe9lXlpFzjSM3j3FLqjAkXBwa1vt/lqfd1mrMZgAF+C/QOIPM5Kdnz81IZAZt+LvCLUM02Btw3yimZ0zqM+8JK2e25f/"
    "0K5A6YsMqlKgemwMFEXOr75U7PSOWfshdmAbcBERDylbdS//2Q=="
)
# Enlarged, shrunk by less and by more, and copied: the loops differ by the number of weights.
_VIEWS = np.concatenate(
    [
        make_views(1, (1, 18, 27, -1, 27), (2, 15, 19, 5, 6), 1),
        *(
            make_views(1, (0, 20, x, 0, 16), (0, 18, y, 0, 4))
            for x, y in [(16, 13), (9, 7), (2, 4)]
        ),
        make_views(1, (3, 16, 16, 0, 16), (15, 3, 3, 0, 3)),
    ]
)


def answer_of(kernel: Any) -> int:
    """What the kernel makes of the work, with the instruction set that it is set to."""
    return zlib.crc32(b"".join(_results(kernel)))


def _results(kernel: Any) -> Iterator[bytes]:
    yield from (struct.pack("<I", kernel.crc32(_JPEG[:size])) for size in (63, 64, 131, 300))
    copy = np.zeros((3, 16, 3), np.uint8)
    kernel.resize_jpeg(_JPEG, _WIDTH, _HEIGHT, _VIEWS[-1].tobytes(), copy, 0)
    yield copy.tobytes()
    floats = [Levels.choose(IMAGENET, dtype) for dtype in ("float32", "float16", "bfloat16")]
    styles = itertools.cycle([*floats, Levels()])
    # An odd number, so that the second file has the operations in the other two styles.
    crops = [plain_programs(_VIEWS, name) for name in INTERPOLATIONS]
    work = [_with_operations(), crops[0], _with_operations(), *crops[1:]]
    yield from _other_channels(kernel, crops[3])
    queue = kernel.Queue()
    rewritten = _JPEG[:2] + (kernel.rewrite_jpeg(_JPEG, _WIDTH, _HEIGHT, 2) or b"")
    padded = rewritten + bytes(4096)  # only a long file is decoded two symbols at a time
    for codec, file in ((Codec.JPEG, padded), (Codec.PNG, _png())):
        tasks = np.zeros(len(_VIEWS), TASK)
        tasks["size"] = tasks["image_size"] = len(file)
        tasks[["width", "height", "codec"]] = _WIDTH, _HEIGHT, codec.value
        tasks["checksum"] = zlib.crc32(file)
        for programs in work:
            output = Output.in_new_memory(programs, next(styles))
            out = output.values
            out[:] = 0
            job = queue.submit(file, tasks.tobytes(), (output.for_kernel(),))
            queue.work(False)
            yield repr(job.failure()).encode() + out.astype(out.dtype.newbyteorder("<")).tobytes()


def _other_channels(kernel: Any, bicubic: np.ndarray) -> Iterator[bytes]:
    """Grey, and native pixels of one band and of many."""
    noise = np.frombuffer(_JPEG[-211:], np.uint8)
    wide = plain_programs(make_views(1, (0, 20, 37, 0, 37), (0, 18, 2, 0, 2)), "bilinear")
    for pixels, dtype, programs in (
        (None, "float32", wide),
        (Pixels("uint16", 1), "uint16", _with_operations()[:1]),
        (Pixels("int16", 11), "float16", bicubic[1:2]),
    ):
        levels = Levels.of(pixels, None if pixels else 1).converted(None, dtype)
        source = np.resize(noise, (_HEIGHT, _WIDTH, pixels.bands if pixels else 3))
        output = Output.in_new_memory(programs, levels)
        source = source.astype(levels.plain.storage)
        kernel.run_programs(source, _WIDTH, _HEIGHT, (output.for_kernel(),))
        yield output.values.astype(output.values.dtype.newbyteorder("<")).tobytes()


@functools.cache
def _with_operations() -> np.ndarray:
    """Every operation."""
    draft = Draft(_VIEWS, lambda rows, numbers: np.full(len(rows), 0.5))
    samples = draft.everything()
    samples[1:2].add(Code.EQUALIZE)
    samples[2:3].add(Code.AUTOCONTRAST)
    samples[3:4].add(Code.PAD, left=2, top=1, right=13, bottom=3, edge=2)
    operations.posterize(samples, 7)
    operations.solarize(samples, 200)
    samples.add(Code.LIGHTEN, amount=9)
    for taps in (1, 2, 4):
        operations.warp(samples, (1, 0.125, -0.25, -0.0625, 1, 0.5), taps, 99)
    operations.box_blur(samples[:1], 0.5)
    operations.turn_hue(samples, 0.25)
    samples.add(Code.BRIGHTNESS, factor=0.875)
    for code in (Code.SHARPNESS, Code.SATURATION, Code.CONTRAST):
        samples.add(code, factor=1.375)
    samples.add(Code.ERASE, left=1, right=16, bottom=1, value=50, spread=20)
    return draft.finish(INTERPOLATIONS.index("bilinear"))


def _png() -> bytes:
    """Noise, under each of the five row filters in turn."""
    rows = np.resize(np.frombuffer(_JPEG[-211:], np.uint8), (_HEIGHT, 1 + 3 * _WIDTH))
    rows[:, 0] = np.arange(_HEIGHT) % 5
    header, data = struct.pack(">IIBBxxx", _WIDTH, _HEIGHT, 8, 2), zlib.compress(rows.tobytes())
    chunks = (
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in ((b"IHDR", header), (b"IDAT", data))
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
