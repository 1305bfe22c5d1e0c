"""Fixed and broad work for the C kernel, with which two builds are compared.

As a script, it prints a digest of the results for each instruction set.
"""

import hashlib
import io
import itertools
import os
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bench.synthetic import photograph
from PIL import Image

import shardkit
from shardkit import IMAGENET, RandomCrop, RandomResizedCrop, Reader, augment
from shardkit.format.record import Codec
from shardkit.imaging import known_answers
from shardkit.imaging.augment.programs import Output, plain_programs
from shardkit.imaging.geometry import INTERPOLATIONS, make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.native import kernel
from shardkit.imaging.tasks import TASK


def digest() -> str:
    results = itertools.chain(_checksums(), _jpegs(), _readers())
    answer = known_answers.answer_of(kernel)  # which has every operation, and native pixels
    return hashlib.sha256(b"".join([b"%d" % answer, *results])).hexdigest()[:12]


def _checksums() -> Iterator[bytes]:
    noise = np.random.default_rng(0).bytes(70_000)
    for size in (*range(330), 1023, 1024, 4097, len(noise)):
        yield b"%d" % kernel.crc32(noise[:size])


def _jpegs() -> Iterator[bytes]:
    """Each sampling, with markers and without: whole, cut, grown and shrunk."""
    width, height = 157, 91
    picture = Image.open(io.BytesIO(photograph(width, height, 0)))
    picture.paste(Image.fromarray(np.random.default_rng(0).integers(0, 2, (40, 50, 3), "u1") * 255))
    views = np.concatenate(
        [
            make_views(1, (0, width, width, 0, width), (0, height, height, 0, height)),
            make_views(1, (33, 61, 61, 0, 61), (49, 42, 42, 0, 42), 1),
            make_views(1, (17, 30, 71, -2, 75), (9, 20, 47, 3, 40)),
            make_views(1, (2, 150, 43, 0, 43), (1, 88, 29, 0, 29), 1),
            make_views(1, (0, width, 5, 0, 5), (0, height, 3, 0, 3)),
        ]
    )
    files = [
        _encoded(source, subsampling=sampling, restart_marker_blocks=markers, quality=quality)
        for source, sampling in [*((picture, each) for each in range(3)), (picture.convert("L"), 0)]
        for markers, quality in ((0, 100), (3, 85), (0, 20))
    ]
    files += [_encoded(picture, progressive=True), _encoded(picture, keep_rgb=True)]
    files += [_with_luma_sampling(sampling, picture.size) for sampling in (0x12, 0x41, 0x14)]
    queue = kernel.Queue()
    for file, interpolation in zip(files, itertools.cycle(INTERPOLATIONS)):
        tasks = np.zeros(len(views), TASK)
        tasks["size"] = tasks["image_size"] = len(file)
        tasks[["width", "height", "codec"]] = width, height, Codec.JPEG.value
        tasks["checksum"] = zlib.crc32(file)
        output = Output.in_new_memory(plain_programs(views, interpolation), Levels())
        output.values[:] = 0
        job = queue.submit(file, tasks.tobytes(), (output.for_kernel(),))
        queue.work(False)
        assert not job.failure(), job.failure()
        yield output.values.tobytes()


def _encoded(picture: Image.Image, **options: int) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def _with_luma_sampling(sampling: int, size: tuple[int, int]) -> bytes:
    """One that Pillow cannot write: a file with as many blocks, under another header."""
    across, down = divmod(sampling, 16)
    columns, rows = -(-size[0] // (8 * across)), -(-size[1] // (8 * down))
    picture = Image.open(io.BytesIO(photograph(16 * columns, 4 * across * down * rows, sampling)))
    file = bytearray(_encoded(picture, subsampling=across * down // 2))
    frame = file.index(b"\xff\xc0")
    file[frame + 5 : frame + 9] = size[1].to_bytes(2) + size[0].to_bytes(2)
    file[frame + 11] = sampling
    return bytes(file)


def _readers() -> Iterator[bytes]:
    """Pack some pictures, and read them with each filter, output type and step."""
    steps = [
        *(
            augment.RandAugment(3, interpolation=name)
            for name in ("nearest", "bilinear", "bicubic")
        ),
        augment.ColorJitter(0.8, 0.8, 0.8, 0.3),
        augment.GaussianBlur(9),
    ]
    types = [{}, {"normalize": IMAGENET}, {"dtype": "float16"}]
    types += [{"channels": 1}, {"channels": 1, "dtype": "float32"}]
    crops = [RandomResizedCrop(67, flip=True, interpolation=name) for name in INTERPOLATIONS]
    with tempfile.TemporaryDirectory() as scratch:
        (images := Path(scratch, "images")).mkdir()
        for i in range(6):
            (images / f"{i}.jpg").write_bytes(photograph(150 + 13 * i, 190 - 9 * i, i))
        shardkit.pack(images, rewritten := Path(scratch, "rewritten"), size=0, workers=0)
        yield (rewritten / "shard-000000.tar").read_bytes()
        for format in ("jpeg", "png"):
            packed = Path(scratch, format)
            shardkit.pack(images, packed, size=90, format=format, workers=0)
            yield (packed / "shard-000000.tar").read_bytes()
            for seed, (crop, options) in enumerate(zip(crops, itertools.cycle(types))):
                with Reader(packed, 6, seed=seed, crop=crop, **options) as reader:
                    yield from (batch.images.tobytes() for batch in reader)
                value = "random" if {"normalize", "dtype"} & set(options) else 9
                views = [
                    [RandomResizedCrop(67), *steps, augment.RandomErasing(value=value)],
                    [RandomCrop(33, 4, padding_mode="reflect", resize=33), *steps],
                ]
                with Reader(packed, 6, seed=seed, views=views, **options) as reader:
                    yield from (view.tobytes() for batch in reader for view in batch.images)


if __name__ == "__main__":
    warnings.simplefilter("error", shardkit.ShardkitWarning)
    if not kernel.__file__.startswith(os.getcwd()):
        sys.exit(f"The kernel is not this folder's: {kernel.__file__}")
    for level in range(kernel.set_simd(2) + 1):
        kernel.set_simd(level)
        print(digest())
