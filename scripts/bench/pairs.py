"""Time super-resolution pairs, in `Reader` and in a DataLoader.

    python scripts/bench/pairs.py IMAGES

IMAGES is any folder of photographs. They are laid side by side into PNGs of 2040 x 1356 pixels, as
DIV2K has them, each with a copy of a quarter the size. A sample is a random 48 px crop of the small
one, the same 192 px of the large one, and a flip, as floats. In the case `tiles`, both are first
cut into pieces of 480 and 120 px, which is how BasicSR speeds up its DataLoader. That opens the
files with `decode_image` or OpenCV, which beat Pillow. The loaders run in turn, each in a new
process.
"""

import importlib.util
import itertools
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import argument_parser, in_new_process
from PIL import Image, ImageOps
from racing import LEADS_HEADING, print_leads, time_round

import shardkit

SCALE, CROP, BATCH = 4, 48, 16
SIZES = {"whole": (2040, 1356), "tiles": (480, 480)}
PHOTO = 340  # pixels a side
LOADERS = ["pillow", "decode_image", *["opencv"] * bool(importlib.util.find_spec("cv2"))]


def prepare(images: Path, folder: Path, size: tuple[int, int], pictures: int, samples: int) -> None:
    photos = itertools.cycle(sorted(path for path in images.rglob("*") if path.is_file()))
    for name in ("HR", "LR"):
        (folder / name).mkdir(parents=True)
    for number in range(pictures):
        large = Image.new("RGB", size)
        for corner in itertools.product(*(range(0, side, PHOTO) for side in size)):
            photo = Image.open(next(photos)).convert("RGB")
            large.paste(ImageOps.fit(photo, (PHOTO, PHOTO)), corner)
        small = large.resize((size[0] // SCALE, size[1] // SCALE))
        large.save(folder / f"HR/{number}.png", compress_level=3)  # BasicSR's
        small.save(folder / f"LR/{number}.png", compress_level=3)
    shardkit.pack(folder / "LR", folder / "once", paired={"hr": folder / "HR"}, size=0, workers=0)
    once = list(shardkit.Dataset(folder / "once"))
    shardkit.pack(once * -(-samples // pictures), folder / "packed", size=0, workers=0)


class Files(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path, backend: str) -> None:
        self.folder, self.backend = folder, backend
        self.pictures = len(list(folder.glob("HR/*")))

    def __len__(self) -> int:
        return 1 << 20

    def read(self, path: Path) -> np.ndarray:
        if self.backend == "pillow":
            return np.asarray(Image.open(path))
        if self.backend == "opencv":
            import cv2

            cv2.setNumThreads(0)
            return np.asarray(cv2.imread(str(path)))[..., ::-1]
        from torchvision.io import decode_image

        return np.asarray(decode_image(str(path)).permute(1, 2, 0))

    def __getitem__(self, number: int) -> Any:
        small, large = (
            self.read(self.folder / f"{name}/{number % self.pictures}.png") for name in ("LR", "HR")
        )
        top, left = (random.randint(0, side - CROP) for side in small.shape[:2])
        step, pair = random.choice((1, -1)), []
        for pixels, zoom in ((small, 1), (large, SCALE)):
            part = pixels[zoom * top :, zoom * left :][: zoom * CROP, : zoom * CROP][:, ::step]
            pair.append(torch.from_numpy(part.transpose(2, 0, 1).copy()).float().div_(255))
        return pair


def time_loader(folder: Path, name: str, cores: int, seconds: float) -> tuple[float, float]:
    if name == "shardkit":
        loader: Any = shardkit.Reader(
            folder / "packed",
            BATCH,
            shuffle=True,
            seed=0,
            crop=shardkit.RandomCrop(CROP, flip=True),
            dtype="float32",
            paired=("hr",),
            device="cpu",
            threads=cores,
        )
        for _ in itertools.chain(loader, loader):  # its two buffers are touched for the first time
            pass
    else:
        loader = torch.utils.data.DataLoader(
            Files(folder, name), BATCH, num_workers=cores, multiprocessing_context="fork"
        )
    batches = (len(images) for _ in itertools.count() for images, _ in loader)
    return time_round(seconds, batches, cores)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--cases", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--loaders", nargs="*", choices=LOADERS, default=LOADERS[1:])
    parser.add_argument("--pictures", type=int, default=2, help="different ones, if whole")
    parser.add_argument("--samples", type=int, default=32, help="in the pack, if whole")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    print(LEADS_HEADING)
    for case in args.cases:
        with tempfile.TemporaryDirectory() as scratch:
            more = 12 if case == "tiles" else 1  # for as many pixels
            counts = more * args.pictures, more * args.samples
            prepare(args.images, Path(scratch), SIZES[case], *counts)
            runs: dict[str, list[Any]] = {name: [] for name in ("shardkit", *args.loaders)}
            for _, name in itertools.product(range(args.rounds), runs):
                run = Path(scratch), name, args.cores, args.seconds
                runs[name].append(in_new_process(time_loader, *run))
        print_leads(case, runs)


if __name__ == "__main__":
    main()
