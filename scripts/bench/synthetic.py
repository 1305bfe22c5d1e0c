"""Made-up pictures and datasets, for the demo and for benchmarks that do not care what they show.

python scripts/bench/synthetic.py FOLDER    writes a class folder of 1,000 ImageNet-sized JPEGs
"""

import dataclasses
import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from shardkit.format.manifest import MANIFEST_NAME, Manifest
from shardkit.format.sections import INDEX_NAME
from shardkit.format.shard import ShardWriter, write_index
from shardkit.packing.transcode import transcode


def photograph(width: int, height: int, seed: int, tint: int | None = None) -> bytes:
    """A JPEG of smooth colour and grain, about as hard to compress as a photograph.

    Pictures with the same `tint` lean towards one colour, so that a model can tell them apart.
    """
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    if tint is not None:
        coarse = coarse // 2 + np.random.default_rng(tint).integers(0, 128, 3, np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    pixels = (smooth + random.integers(-9, 10, (height, width, 1))).clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_dataset(
    folder: Path,
    shards: int,
    per_shard: int = 8000,
    side: int = 256,
    format: str = "jpeg",
    link: bool = True,
    pictures: Sequence[bytes] = (),
) -> Path:
    """Every shard has the same bytes. With `link` they share one file's disk space and cache.

    It repeats `pictures`, or else some made-up ones.
    """
    folder.mkdir(parents=True)
    options = {"size": side, "format": format, "quality": 90, "interpolation": "bicubic"}
    pictures = pictures or [photograph(side * 4 // 3 + 1, side + 1, seed) for seed in range(32)]
    images = [transcode(picture, **options) for picture in pictures]
    names = [f"shard-{number:06d}.tar" for number in range(shards)]
    with open(folder / names[0], "wb") as file:
        writer = ShardWriter(file, names[0], 0)
        for i in range(per_shard):
            writer.add(f"n{i % 1000:08d}/{i}.JPEG", images[i % len(images)], i % 1000, {})
        shard, part = writer.finish()
    for name in names[1:]:
        (os.link if link else shutil.copyfile)(folder / names[0], folder / name)
    entries = [dataclasses.replace(shard, name=name) for name in names]
    with open(folder / INDEX_NAME, "wb") as file:
        summary = write_index(file, entries, [part] * shards)
    manifest = Manifest(entries, summary, [], [images[0].extension, "cls"], True, 0, {})
    (folder / MANIFEST_NAME).write_bytes(manifest.encode())
    return folder


def write_class_folder(folder: Path, classes: int = 10, per_class: int = 100) -> Path:
    for i in range(classes * per_class):
        path = folder / f"class{i % classes}" / f"{i:04d}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                photograph(*[(500, 375), (375, 500), (500, 333)][i % 3], i, i % classes)
            )
    return folder


if __name__ == "__main__":
    from harness import argument_parser  # here, as check_gpu.py imports this file from above

    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    write_class_folder(parser.parse_args().folder)
