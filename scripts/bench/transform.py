"""Race Reader's `transform` against a DataLoader with as many workers, on timm's RandAugment.

    python scripts/bench/transform.py [FOLDER] [--workers N]

FOLDER has a folder of photographs for each class; without it, pictures are made up. It is packed,
and the DataLoader reads files with the very bytes that the shards hold. All is in the page cache.
The loaders take turns at an epoch each, and the median of each one's rounds is reported.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm.data
import torch
from harness import argument_parser
from racing import cpu_seconds, print_against_dataloader, stored_bytes, write_both_ways
from synthetic import write_class_folder
from torchvision.datasets import ImageFolder

import shardkit
from shardkit.storage.machine import usable_cores

POLICY = "rand-m9-mstd0.5-inc1"


def loaders(folder: Path, workers: int, batch: int) -> dict[str, Callable[[], Any]]:
    files, shards = folder / "files", folder / "shards"
    pipeline = timm.data.create_transform(
        224, is_training=True, auto_augment=POLICY, interpolation="bicubic"
    )
    ours = {"shuffle": True, "seed": 0, "device": "cpu", "threads": workers}
    return {
        "DataLoader": lambda: torch.utils.data.DataLoader(
            ImageFolder(files, pipeline), batch, shuffle=True, num_workers=workers
        ),
        "Reader": lambda: shardkit.Reader(shards, batch, transform=pipeline, **ours),
        # The same augmentation, with the crop and the normalisation left to the kernel.
        "Reader with crop and normalize": lambda: shardkit.Reader(
            shards,
            batch,
            crop=shardkit.RandomResizedCrop(224, flip=True, interpolation="bicubic"),
            transform=next(t for t in pipeline.transforms if isinstance(t, timm.data.RandAugment)),
            normalize=shardkit.IMAGENET,
            **ours,
        ),
    }


def epoch(make: Callable[[], Any]) -> tuple[float, float]:
    """Images a second, and CPU milliseconds an image, from a new loader to its workers' end."""
    loader = make()
    started, cpu = time.perf_counter(), cpu_seconds()
    images = sum(len(labels) for _, labels in loader)
    if isinstance(loader, shardkit.Reader):
        loader.close()
    return images / (time.perf_counter() - started), 1000 * (cpu_seconds() - cpu) / images


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = args.folder or write_class_folder(Path(scratch, "source"), per_class=20)
        jpegs = stored_bytes(source, Path(scratch, "resized"), "jpg")
        write_both_ways(Path(scratch), jpegs, "jpg", args.images)
        racers = loaders(Path(scratch), args.workers, args.batch_size)
        rounds = [{name: epoch(make) for name, make in racers.items()} for _ in range(args.rounds)]
    print_against_dataloader(rounds, args.workers)


if __name__ == "__main__":
    main()
