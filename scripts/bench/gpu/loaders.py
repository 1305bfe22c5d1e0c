"""Loaders that do the same work: random resized crop, flip and normalisation, to float32."""

import itertools
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from bench.gpu.bench import Bench
from torch import Tensor

from shardkit import IMAGENET, Dataset, RandomResizedCrop

Batches = Generator[Tensor, None, None]  # without end


def shardkit_gpu(bench: Bench, batch: int, dataset: Path | None = None, **options: Any) -> Batches:
    if "views" not in options:
        options |= {"crop": RandomResizedCrop(bench.side, flip=True), "normalize": IMAGENET}
    options = {"decoder": "gpu", "drop_last": True} | options
    with bench.reader(dataset or bench.typical, batch, **options) as reader:
        while True:
            for images, _ in reader:
                yield images


def shardkit_cpu(bench: Bench, batch: int) -> Batches:
    return shardkit_gpu(bench, batch, decoder="cpu")


def dali(bench: Bench, batch: int) -> Batches:
    """Its GPU pipeline on the same shards, with a thread for each core, up to 16."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu = bench.device.type == "cuda"
    mean, std = ([255 * value for value in values] for values in IMAGENET)

    @pipeline_def(
        batch_size=batch,
        num_threads=min(len(os.sched_getaffinity(0)), 16),
        device_id=bench.index if on_gpu else None,
    )
    def graph() -> object:
        shards = sorted(map(str, bench.typical.glob("*.tar")))
        jpegs = fn.readers.webdataset(paths=shards, ext=["jpg"], random_shuffle=True)
        crops = fn.decoders.image_random_crop(jpegs, device="mixed" if on_gpu else "cpu")
        images = fn.resize(crops, size=[bench.side] * 2, interp_type=types.INTERP_LINEAR)
        flip = fn.random.coin_flip()
        return fn.crop_mirror_normalize(
            images, dtype=types.FLOAT, output_layout="HWC", mean=mean, std=std, mirror=flip
        )

    for (outputs,) in DALIGenericIterator(graph(), ["images"]):
        yield outputs["images"].permute(0, 3, 1, 2)


def torchvision_cuda(bench: Bench, batch: int) -> Batches:
    """Its CUDA decoder in the loop's thread, on JPEGs that are already in memory."""
    from torchvision.io import ImageReadMode, decode_jpeg
    from torchvision.transforms import v2

    samples = itertools.islice(Dataset(bench.typical), batch)
    jpegs = [torch.frombuffer(bytearray(each.fields["jpg"]), dtype=torch.uint8) for each in samples]
    crop = v2.Compose([v2.RandomResizedCrop(bench.side), v2.RandomHorizontalFlip()])
    finish = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(*IMAGENET)])
    while True:
        pictures = decode_jpeg(jpegs, ImageReadMode.RGB, device=bench.device)
        images = finish(torch.stack([crop(picture) for picture in pictures]))
        yield images.contiguous(memory_format=torch.channels_last)
