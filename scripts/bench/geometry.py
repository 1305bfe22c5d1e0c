"""Time segmentation and aspect buckets at 512 px, in `Reader` and in a DataLoader.

    python scripts/bench/geometry.py IMAGES

IMAGES is any folder of photographs. Each is resized to a short side of 512, and given a mask of
up to six classes by rounding a blurred copy of it. The DataLoader runs the same
torchvision v2 pipeline on files with the bytes that the shards hold, opened by Pillow and, as
torchvision advises for speed, by `decode_image`. The loaders run in turn, each in a new process.
"""

import io
import itertools
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import argument_parser, in_new_process
from PIL import Image, ImageFilter, ImageOps
from racing import LEADS_HEADING, print_leads, time_round
from torchvision import tv_tensors
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import shardkit

SIDE, BATCH, SAMPLES = 512, 16, 2048
BUCKETS = shardkit.Buckets(shardkit.bucket_shapes(SIDE * SIDE, 64), random=True)
TYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
LAST_STEPS = [
    v2.RandomHorizontalFlip(),
    v2.ToImage(),
    v2.ToDtype(TYPES, scale=True),
    v2.Normalize(*shardkit.IMAGENET),
]
# As in torchvision's own script for segmentation.
SEGMENTATION = [
    v2.RandomResize(SIDE // 2, 2 * SIDE),
    v2.RandomCrop(SIDE, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
]


def prepare(images: Path, scratch: Path) -> None:
    shardkit.pack(images, scratch / "upright", workers=0, size=0, kind="flat")
    made = []
    for sample in shardkit.Dataset(scratch / "upright"):
        image = ImageOps.cover(Image.fromarray(sample.image()), (SIDE + 1, SIDE + 1))
        mask = np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(12))) // 48
        made.append({"image": image, "mask": mask})
    shardkit.pack(made, scratch / "resized", workers=0, size=SIDE, format="jpeg")
    stored = itertools.cycle(shardkit.Dataset(scratch / "resized"))
    samples = [sample.fields for sample in itertools.islice(stored, SAMPLES)]
    for number, fields in enumerate(samples):
        for name in ("jpg", "mask.png"):
            (scratch / f"{number}.{name}").write_bytes(fields[name])
    again = [{"image": fields["jpg"], "mask": fields["mask.png"]} for fields in samples]
    shardkit.pack(again, scratch / "segmentation", workers=0, size=0)
    shardkit.pack(
        [{"image": each["jpg"]} for each in samples], scratch / "buckets", workers=0, size=0
    )


class Files(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path, recipe: str, backend: str) -> None:
        self.folder, self.recipe, self.backend = folder, recipe, backend
        sizes = [Image.open(folder / f"{number}.jpg").size for number in range(SAMPLES)]
        self.sides = np.array(sizes)[:, ::-1]
        self.buckets = BUCKETS.nearest(self.sides[:, 1], self.sides[:, 0])

    def __getitem__(self, number: int) -> Any:
        path, mask = (self.folder / f"{number}.{name}" for name in ("jpg", "mask.png"))
        if self.backend == "pillow":
            image: Any = Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
        else:
            image = tv_tensors.Image(decode_image(str(path), ImageReadMode.RGB))
        if self.recipe == "segmentation":
            pipeline = v2.Compose([*SEGMENTATION, *LAST_STEPS])
            return pipeline(image, tv_tensors.Mask(decode_image(str(mask))[0]))
        shape, sides = BUCKETS.shapes[self.buckets[number]], self.sides[number]
        cover = np.rint(sides * (shape / sides).max()).astype(int).tolist()
        return v2.Compose([v2.Resize(cover), v2.RandomCrop(shape), *LAST_STEPS])(image), 0

    def batches(self) -> Iterator[list[int]]:
        while True:
            same = np.ones(SAMPLES, bool)
            if self.recipe == "buckets":
                same = self.buckets == random.choice(self.buckets)
            yield random.choices(np.flatnonzero(same).tolist(), k=BATCH)


def time_loader(
    scratch: Path, recipe: str, name: str, cores: int, seconds: float
) -> tuple[float, float]:
    if name == "shardkit":
        masks = recipe == "segmentation"
        steps = [*(SEGMENTATION if masks else [BUCKETS]), *LAST_STEPS]
        options = {"shuffle": True, "seed": 0, "device": "cpu", "threads": cores, "masks": masks}
        loader: Any = shardkit.Reader(scratch / recipe, BATCH, augment=steps, **options)
    else:
        files = Files(scratch, recipe, name)
        loader = torch.utils.data.DataLoader(
            files, batch_sampler=files.batches(), num_workers=cores, multiprocessing_context="fork"
        )
    batches = (len(images) for _ in itertools.count() for images, _ in loader)
    return time_round(seconds, batches, cores)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(args.images, Path(scratch))
        print(LEADS_HEADING)
        for recipe in ("segmentation", "buckets"):
            runs: dict[str, list[Any]] = {"shardkit": [], "pillow": [], "decode_image": []}
            for _, name in itertools.product(range(args.rounds), runs):
                run = Path(scratch), recipe, name, args.cores, args.seconds
                runs[name].append(in_new_process(time_loader, *run))
            print_leads(recipe, runs)


if __name__ == "__main__":
    main()
