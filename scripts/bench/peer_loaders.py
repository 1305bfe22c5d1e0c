"""The loaders that reader.py compares, each set up as its own documentation advises.

Each takes a folder of tar shards and returns a function that runs an epoch and counts the images.
All but `decode_only` shuffle, take a random resized crop with a flip, and yield uint8 batches,
except that TurboLoader can only yield float32.
"""

import io
import itertools
import os
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

BATCH, SIDE = 256, 224
Epoch = Callable[[], int]


def shards(dataset: Path) -> list[str]:
    return sorted(map(str, dataset.glob("*.tar")))


def members(dataset: Path, extension: str) -> list[bytes]:
    found = []
    for shard in shards(dataset):
        with tarfile.open(shard) as archive:
            found += [archive.extractfile(m).read() for m in archive if m.name.endswith(extension)]
    return found


def dali(dataset: Path, cores: int) -> Epoch:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=cores, device_id=None, prefetch_queue_depth=2)
    def graph() -> Any:
        jpegs, labels = fn.readers.webdataset(
            paths=shards(dataset), ext=["jpg", "cls"], random_shuffle=True, name="reader"
        )
        crops = fn.decoders.image_random_crop(  # decodes the region alone
            jpegs, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        width = SIDE * fn.random.uniform(values=[-1.0, 1.0])  # a negative size flips for free
        images = fn.resize(crops, resize_x=width, resize_y=SIDE, interp_type=types.INTERP_LINEAR)
        return images, labels

    pipeline = graph()
    pipeline.build()
    steps = pipeline.epoch_size("reader") // BATCH
    return lambda: sum(len(pipeline.run()[0]) for _ in range(steps))


def webdataset(dataset: Path, cores: int) -> Epoch:
    import torch
    import webdataset as wds
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

    def load(jpeg: bytes) -> Any:  # tensors all the way, which is faster than through PIL
        encoded = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
        return augment(decode_image(encoded, ImageReadMode.RGB))

    samples = wds.WebDataset(shards(dataset), shardshuffle=100).shuffle(1000)
    batches = samples.to_tuple("jpg", "cls").map_tuple(load, int).batched(BATCH)
    loader = torch.utils.data.DataLoader(batches, None, num_workers=cores, persistent_workers=True)
    return lambda: sum(len(images) for images, _ in loader)


def ffcv(dataset: Path, cores: int) -> Epoch:
    """FFCV reads only its own format, whose writer encodes each picture again.

    It gets the same pictures at the same size, as 4:2:0 JPEGs of quality 90, which is its default
    and shardkit's. That favours it on originals, which are mostly larger files.
    """
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter
    from PIL import Image

    beton = dataset.with_suffix(".beton")
    if not beton.exists():
        jpegs, labels = members(dataset, "jpg"), members(dataset, "cls")

        class Source:
            def __len__(self) -> int:
                return len(jpegs)

            def __getitem__(self, i: int) -> tuple[Any, int]:
                return Image.open(io.BytesIO(jpegs[i])).convert("RGB"), int(labels[i])

        image = fields.RGBImageField(write_mode="jpg", jpeg_quality=90)
        columns = {"image": image, "label": fields.IntField()}
        DatasetWriter(str(beton), columns, num_workers=cores).from_indexed_dataset(Source())
    crop = decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE))
    pipelines = {
        "image": [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    loader = Loader(str(beton), BATCH, cores, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: sum(len(images) for images, _ in loader)


def turboloader(dataset: Path, cores: int) -> Epoch:
    """TurboLoader reads one tar, so the shards' JPEGs are copied into one.

    Its batches are normalised float32, like `shardkit_float32`'s. It does less than torchvision: it
    crops a large picture after decoding it at a reduced scale, and resizes without antialiasing.
    """
    import turboloader as tl

    joined = dataset.with_suffix(".tar")
    with tarfile.open(joined, "w") as archive:
        for number, jpeg in enumerate(members(dataset, "jpg")):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(jpeg)
            archive.addfile(member, io.BytesIO(jpeg))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # it has no count of threads
    loader = tl.DataLoader(
        str(joined),
        BATCH,
        shuffle=True,
        image_size=SIDE,
        output_format="pytorch",
        transform=tl.ImageNetNormalize(),
        train_aug=True,  # a random resized crop and a flip, which decodes the region alone
        pin_memory=True,  # reuses its batches' memory, with or without a GPU
    )
    epochs = itertools.count()

    def epoch() -> int:
        loader.set_epoch(next(epochs))
        return sum(len(images) for images, _ in loader)

    return epoch


def decode_only(dataset: Path, cores: int) -> Epoch:
    """libjpeg-turbo decodes whole images from memory into a reused buffer, and nothing else."""
    import simplejpeg

    jpegs = members(dataset, "jpg")
    largest = max(h * w for h, w, *_ in map(simplejpeg.decode_jpeg_header, jpegs))

    def decode(first: int) -> int:
        buffer = bytearray(3 * largest)
        for jpeg in jpegs[first::cores]:
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)
        return len(jpegs[first::cores])

    pool = ThreadPoolExecutor(cores)
    return lambda: sum(pool.map(decode, range(cores)))
