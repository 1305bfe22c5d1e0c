"""Time 16-bit pictures and 13-band tiles in `Reader` and in a DataLoader, and grey against RGB.

    python scripts/bench/native_pixels.py

The pictures are smooth shapes under sensor noise: 512 px radiographs as 16-bit PNG, and 120 px
tiles as uncompressed TIFF. Each loader crops, resizes, flips and normalises them to float32. The
DataLoader does so with torchvision v2, on the source's files and on `.npy` copies of them, which
cost it no decoding at all. The loaders run in turn.
"""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from harness import argument_parser
from PIL import Image
from racing import LEADS_HEADING, print_leads, time_round
from torchvision.io import decode_image
from torchvision.transforms import v2

import shardkit

BATCH, DISTINCT = 32, 16
WARM_UP = 8  # batches, by when each loader has touched the memory that it reuses
# The stored side, the bands, the source's extension and the delivered side.
CASES = {"16-bit": (512, 1, "png", 224), "13 bands": (120, 13, "tif", 112)}


def picture(side: int, bands: int, seed: int) -> np.ndarray:
    random = torch.Generator().manual_seed(seed)
    shapes = v2.Resize(side)(torch.rand(bands, 12, 12, generator=random))
    values = 3500 * shapes + 60 * torch.rand(shapes.shape, generator=random)
    return np.ascontiguousarray(values.permute(1, 2, 0).numpy(), np.uint16)


def prepare(folder: Path, case: str, samples: int) -> None:
    side, bands, extension, _ = CASES[case]
    folder.mkdir()
    pictures = [picture(side, bands, seed) for seed in range(DISTINCT)]
    for number in range(samples):
        pixels, path = pictures[number % DISTINCT], folder / f"{number}.{extension}"
        np.save(folder / f"{number}.npy", pixels)
        if number >= DISTINCT:
            path.write_bytes((folder / f"{number % DISTINCT}.{extension}").read_bytes())
        elif extension == "png":
            Image.fromarray(pixels[..., 0]).save(path)
        else:
            tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    rows = ({"image": pictures[number % DISTINCT]} for number in range(samples))
    shardkit.pack(rows, folder / "packed", pixels="native", workers=0, progress=False)


def steps(case: str) -> list[Any]:
    """torchvision resizes uint16 as floats, so converting first spares it a way back."""
    _, bands, _, side = CASES[case]
    crop = v2.RandomResizedCrop(side, scale=(0.5, 1))
    normalize = v2.Normalize([1800] * bands, [700] * bands, inplace=True)
    return [v2.ToDtype(torch.float32), crop, v2.RandomHorizontalFlip(), normalize]


class Files(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path, case: str, extension: str, samples: int) -> None:
        self.paths = [str(folder / f"{number}.{extension}") for number in range(samples)]
        self.pipeline = v2.Compose(steps(case))

    def __getitem__(self, number: int) -> Any:
        if (path := self.paths[number % len(self.paths)]).endswith("png"):
            return self.pipeline(decode_image(path)), 0
        pixels = np.load(path) if path.endswith("npy") else tifffile.imread(path)
        return self.pipeline(torch.from_numpy(pixels).permute(2, 0, 1)), 0


def race(title: str, loaders: dict[str, Any], rounds: int, seconds: float, cores: int) -> None:
    """`loaders` make each loader. The first is compared with the others."""
    runs: dict[str, list[Any]] = {name: [] for name in loaders}
    for _, name in itertools.product(range(rounds), loaders):
        loader = loaders[name]()
        batches = (len(images) for _ in itertools.count() for images, _ in loader)
        sum(itertools.islice(batches, WARM_UP))
        runs[name].append(time_round(seconds, batches, cores))
        del batches, loader
    print_leads(title, runs)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    torch.set_num_threads(1)
    timing = args.rounds, args.seconds, args.cores
    reader = partial(
        shardkit.Reader, batch_size=BATCH, shuffle=True, device="cpu", threads=args.cores
    )

    def files(folder: Path, case: str, extension: str) -> Any:
        dataset = Files(folder, case, extension, args.samples)
        return torch.utils.data.DataLoader(
            dataset,
            BATCH,
            sampler=itertools.count(),
            num_workers=args.cores,
            multiprocessing_context="fork",
        )

    print(LEADS_HEADING)
    for case, (_, _, extension, _) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            prepare(folder := Path(scratch) / "files", case, args.samples)
            loaders = {"shardkit": partial(reader, folder / "packed", augment=steps(case))}
            for each in (extension, "npy"):
                loaders[f"DataLoader, {each}"] = partial(files, folder, case, each)
            race(case, loaders, *timing)
    with tempfile.TemporaryDirectory() as scratch:
        photos = [(picture(256, 3, seed) >> 4).astype(np.uint8) for seed in range(DISTINCT)]
        rows = ({"image": photos[number % DISTINCT]} for number in range(args.samples))
        shardkit.pack(
            rows, packed := Path(scratch) / "rgb", format="jpeg", workers=0, progress=False
        )
        for dtype in ("uint8", "float32"):
            photo = partial(reader, packed, crop=shardkit.RandomResizedCrop(224), dtype=dtype)
            race(
                f"JPEG {dtype}",
                {f"channels={n}": partial(photo, channels=n) for n in (1, 3)},
                *timing,
            )


if __name__ == "__main__":
    main()
