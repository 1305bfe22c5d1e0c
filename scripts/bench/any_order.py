"""How fast samples come in an order of the caller's own, as ratios within one run.

    python scripts/bench/any_order.py [FOLDER] [--only NAME ...] [--workers N]

FOLDER has a folder of photographs for each class; without it, pictures are made up. They are packed
at 256 px, and repeated up to --samples. The two sides of a comparison take turns, and the median of
each one's rounds is reported. CPU time is that of all processes.
"""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import timm.data
import torch
from harness import argument_parser
from racing import stored_bytes, time_round
from synthetic import write_class_folder
from timm.data.distributed_sampler import RepeatAugSampler
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

import shardkit
from shardkit.bench.probe.eviction import evict_files
from shardkit.storage.machine import usable_cores

SIZE, CROP, READER_BATCH = 256, 224, 256
WARM_UP = 6  # batches from each worker, by when its memory has all been touched

# What is compared, the loader to measure, and the one to measure it against.
Race = tuple[str, Iterable[Any], Iterable[Any]]


def plain_recipe() -> Any:
    crop = transforms.RandomResizedCrop(CROP), transforms.RandomHorizontalFlip()
    floats = transforms.ToTensor(), transforms.Normalize(*shardkit.IMAGENET)
    return transforms.Compose([*crop, *floats])


def deit_recipe() -> Any:
    return timm.data.create_transform(
        CROP,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def in_a_dataloader(path: Path, args: argparse.Namespace) -> Iterator[Race]:
    """A DataLoader over Dataset(augment=), against one over Dataset(transform=)."""

    def loader(dataset: Any) -> Iterable[Any]:
        endless = RandomSampler(dataset, num_samples=1 << 40)
        return DataLoader(dataset, args.batch_size, sampler=endless, num_workers=args.workers)

    for name, recipe in {"crop and flip": plain_recipe(), "DeiT": deit_recipe()}.items():
        native, own = shardkit.Dataset(path, augment=recipe), shardkit.Dataset(path, recipe)
        yield f"DataLoader, augment= / transform=, {name}", loader(native), loader(own)


def against_chunks(path: Path, args: argparse.Namespace, cold: bool) -> Iterator[Race]:
    """A reader in a random order, against one with shuffle=True. Cold ones keep nothing cached."""
    crop = shardkit.RandomResizedCrop(CROP, flip=True)
    options = {"crop": crop, "page_cache": "drop" if cold else "keep", "threads": args.workers}
    reader = functools.partial(shardkit.Reader, path, READER_BATCH, seed=0, **options)
    os.sync()
    for shard in path.glob("*.tar"):
        evict_files([str(shard)]) if cold else shard.read_bytes()
    orders = {"sampler": RandomSampler(shardkit.Dataset(path)), "shuffle": "full"}
    for name, order in orders.items():
        with reader(**{name: order}) as ours, reader(shuffle=True) as chunks:
            title = "a random sampler" if name == "sampler" else '"full"'
            yield f"{title} / shuffle=True, {'cold' if cold else 'cached'}", ours, chunks


def with_deits_sampler(path: Path, args: argparse.Namespace) -> Iterator[Race]:
    """DeiT's recipe and its repeated augmentation, against a DataLoader with the same."""
    dataset, size = shardkit.Dataset(path, deit_recipe()), args.batch_size
    samplers = [RepeatAugSampler(dataset, 1, 0) for _ in range(2)]
    stock = DataLoader(dataset, size, sampler=samplers[0], num_workers=args.workers)
    options = {"augment": deit_recipe(), "device": "cpu", "threads": args.workers}
    with shardkit.Reader(path, size, sampler=samplers[1], **options) as ours:
        yield "Reader / DataLoader, DeiT with its sampler", ours, stock


COMPARISONS: dict[str, Callable[[Path, argparse.Namespace], Iterator[Race]]] = {
    "cached": functools.partial(against_chunks, cold=False),
    "cold": functools.partial(against_chunks, cold=True),
    "deit": with_deits_sampler,
    "dataloader": in_a_dataloader,
}


def consumed(loader: Iterable[Any]) -> Iterator[int]:
    """Each batch's length, for ever. Every page is read, as a copy to a GPU would."""
    while True:
        for images, labels in loader:
            torch.as_tensor(images)[:, :, ::4, 0].max()
            yield len(labels)


def measure(loader: Iterable[Any], args: argparse.Namespace) -> tuple[float, float]:
    """Images a second, and CPU milliseconds an image. The workers end with the round."""
    batches = consumed(loader)
    sum(itertools.islice(batches, WARM_UP * args.workers))
    return time_round(args.seconds, batches, args.workers)


def report(race: Race, args: argparse.Namespace) -> None:
    name, *loaders = race
    rounds = [[measure(loader, args) for loader in loaders] for _ in range(args.rounds)]
    (rate, cpu), (other_rate, other_cpu) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
    )
    print(
        f"{name}: {rate:,.0f} / {other_rate:,.0f} images/s = {rate / other_rate:.2f}; "
        f"{cpu:.2f} / {other_cpu:.2f} ms of CPU an image, so {other_cpu / cpu:.2f} by CPU",
        flush=True,
    )


def write_dataset(source: Path | None, folder: Path, samples: int) -> Path:
    if source is None:
        write_class_folder(source := folder / "made", per_class=20)
    contents = stored_bytes(source, folder / "once", "jpg", size=SIZE)
    repeated = itertools.islice(itertools.cycle(contents), samples)
    rows = ({"image": data, "label": number % 10} for number, data in enumerate(repeated))
    shardkit.pack(rows, folder / "packed", size=0, workers=0)
    return folder / "packed"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--samples", type=int, default=40_000)
    parser.add_argument("--batch-size", type=int, default=64, help="against a DataLoader")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each round")
    args = parser.parse_args()
    torch.set_num_threads(1)  # or idle ones would spin
    with tempfile.TemporaryDirectory() as folder:
        path = write_dataset(args.folder, Path(folder), args.samples)
        for name in args.only:
            for race in COMPARISONS[name](path, args):
                report(race, args)


if __name__ == "__main__":
    main()
