"""Pictures and datasets that the tests make for themselves."""

import io

import numpy as np
from PIL import Image

from shardkit.format.manifest import MANIFEST_NAME, Manifest
from shardkit.format.record import Codec
from shardkit.format.sections import INDEX_NAME
from shardkit.format.shard import ShardWriter, StoredImage, write_index

KINDS = {"jpg": ("JPEG", Codec.JPEG), "png": ("PNG", Codec.PNG), "webp": ("WEBP", Codec.OTHER)}


def picture(width, height, seed=0):
    """Smooth colour with grain: H,W,3 uint8, different for each seed."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + random.integers(-12, 13, smooth.shape)).clip(0, 255).astype(np.uint8)


def encode(pixels, format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def write_dataset(folder, shard_lengths, size=None, extension="jpg", captions=False, shuffled=True):
    """Write a dataset without the packer. Sample i is `picture(..., seed=i)` with label i % 10.

    `size` is (width, height), a function from i to that, or None for assorted small sizes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    size = size or (lambda i: (24 + i * 7 % 41, 24 + i * 11 % 37))
    format, codec = KINDS[extension]
    shards, parts, first = [], [], 0
    for number, length in enumerate(shard_lengths):
        name = f"shard-{number:06d}.tar"
        with open(folder / name, "wb") as file:
            writer = ShardWriter(file, name, first)
            for i in range(first, first + length):
                width, height = size(i) if callable(size) else size
                data = encode(picture(width, height, i), format)
                image = StoredImage(data, extension, width, height, codec)
                fields = {"txt": b"caption %d" % i} if captions else {}
                writer.add(f"class{i % 10}/{i}.{extension}", image, i % 10, fields)
            shard, part = writer.finish()
        shards.append(shard)
        parts.append(part)
        first += length
    with open(folder / INDEX_NAME, "wb") as file:
        summary = write_index(file, shards, parts)
    classes = [f"class{label}" for label in range(10)]
    fields = [extension, "cls", *["txt"] * captions]
    manifest = Manifest(shards, summary, classes, fields, shuffled, skipped=0, origin={})
    (folder / MANIFEST_NAME).write_bytes(manifest.encode())
    return folder


def write_folder(folder, count, size=(96, 80)):
    """Image files in three class folders."""
    for i in range(count):
        path = folder / f"class{i % 3}" / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(*size, i)))
    return folder
