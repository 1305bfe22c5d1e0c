"""Race an albumentations pipeline in a Reader against the same in a DataLoader, with masks.

    python scripts/bench/mapping.py [--workers N]

The DataLoader reads loose files with the very bytes that the shards hold, decodes them with OpenCV,
and keeps its workers. All is in the page cache. The loaders take turns, and the median of each
one's rounds is reported.
"""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import argument_parser
from PIL import Image
from racing import print_against_dataloader, time_round
from synthetic import photograph

import shardkit
from shardkit.storage.machine import usable_cores

SIDE = 256


def write(folder: Path, count: int) -> None:
    def row(number: int) -> dict[str, Any]:
        coarse = np.random.default_rng(number).integers(0, 21, (5, 5), np.uint8)
        mask = coarse.repeat(75, 0).repeat(100, 1)
        return {"image": Image.open(io.BytesIO(photograph(500, 375, number))), "mask": mask}

    shardkit.pack(map(row, range(count)), folder / "shards", workers=0, size=375, format="jpeg")
    for sample in shardkit.Dataset(folder / "shards"):
        (folder / f"{sample.index}.jpg").write_bytes(sample.encoded)
        (folder / f"{sample.index}.png").write_bytes(sample.fields["mask.png"])


def loaders(folder: Path, count: int, workers: int, batch: int) -> dict[str, Iterable[Any]]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the internet for a newer version
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    crop = [A.RandomResizedCrop((SIDE, SIDE)), A.HorizontalFlip()]
    others = [A.GridDistortion(p=0.3), A.RandomBrightnessContrast()]
    pipeline = A.Compose([*crop, *others, A.Normalize(), A.ToTensorV2()])

    def moved(image: np.ndarray, mask: np.ndarray) -> tuple[Any, Any]:
        targets = pipeline(image=image, mask=mask)
        return targets["image"], targets["mask"].long()

    class Files(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return count * 100

        def __getitem__(self, number: int) -> tuple[Any, Any]:
            stem = folder / str(number % count)
            mask = cv2.imread(f"{stem}.png", cv2.IMREAD_UNCHANGED)
            return moved(cv2.imread(f"{stem}.jpg", cv2.IMREAD_COLOR_RGB), mask)

    def reader(**options: Any) -> shardkit.Reader:
        dataset = shardkit.Dataset(folder / "shards").weighted(100)
        return shardkit.Reader(
            dataset, batch, shuffle=True, device="cpu", threads=workers, **options
        )

    return {
        "DataLoader": torch.utils.data.DataLoader(
            Files(), batch, shuffle=True, num_workers=workers, persistent_workers=True
        ),
        "map": reader(map=lambda sample: moved(sample.image(), sample.mask())),
        "transform": reader(transform=pipeline, masks=True),
        # The same augmentation, with the crop and the normalisation left to the kernel.
        "transform with crop and normalize": reader(
            crop=shardkit.RandomResizedCrop(SIDE, flip=True),
            transform=A.Compose(others),
            normalize=shardkit.IMAGENET,
            masks=True,
        ),
    }


def sizes(loader: Iterable[Any]) -> Iterator[int]:
    while True:
        yield from (len(second) for _, second in loader)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), args.images)
        made = loaders(Path(scratch), args.images, args.workers, args.batch_size)
        racers = {name: sizes(loader) for name, loader in made.items()}
        rounds = [
            {name: time_round(args.seconds, each, args.workers) for name, each in racers.items()}
            for _ in range(args.rounds)
        ]
        for loader in made.values():
            if isinstance(loader, shardkit.Reader):
                loader.close()
    print_against_dataloader(rounds, args.workers)


if __name__ == "__main__":
    main()
