"""Race a Reader against a DataLoader on latents with captions, as a diffusion model trains on.

    python scripts/bench/latents.py [--samples N] [--shape 4 32 32] [--dtype float16]

The DataLoader reads an .npy and a .txt file for each sample, with each of several counts of
persistent workers, and the Reader is compared with the fastest. Both shuffle and give tensors, and
all is in the page cache. The loaders take turns at an epoch each, and medians are reported.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import argument_parser

import shardkit
from shardkit.storage.machine import usable_cores


class LooseFiles(torch.utils.data.Dataset):
    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count = str(folder), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> dict[str, Any]:
        with open(f"{self.folder}/{number}.txt", "rb") as file:
            caption = file.read()
        return {"array": torch.from_numpy(np.load(f"{self.folder}/{number}.npy")), "txt": caption}


def write_files(folder: Path, count: int, shape: list[int], dtype: str) -> None:
    folder.mkdir()
    noise = np.random.default_rng(0).standard_normal(shape)
    for number in range(count):
        np.save(folder / f"{number}.npy", (noise + number / count).astype(dtype))
        (folder / f"{number}.txt").write_text(f"a photograph of thing {number} on a table")


def epoch(loader: Any) -> float:
    """Samples a second."""
    started = time.perf_counter()
    samples = sum(len(getattr(batch, "fields", batch)["array"]) for batch in loader)
    return samples / (time.perf_counter() - started)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--samples", type=int, default=16_384)
    parser.add_argument("--shape", nargs="+", type=int, default=[4, 32, 32])
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files, shards = Path(scratch, "files"), Path(scratch, "shards")
        write_files(files, args.samples, args.shape, args.dtype)
        shardkit.pack(files, shards, image_column="none", workers=0, progress=False)
        racers: dict[str, Any] = {
            f"DataLoader with {workers} workers": torch.utils.data.DataLoader(
                LooseFiles(files, args.samples),
                args.batch_size,
                shuffle=True,
                num_workers=workers,
                persistent_workers=workers > 0,
            )
            for workers in (0, usable_cores(), 2 * usable_cores())
        }
        peers = list(racers)
        racers["Reader"] = shardkit.Reader(
            shards, args.batch_size, shuffle=True, fields=("array", "txt"), device="cpu"
        )
        # Several epochs, or the work that a Reader does ahead between its turns would count.
        repeats = dict.fromkeys(peers, 1) | {"Reader": 8}
        for loader in racers.values():  # workers start, and the files come into the cache
            epoch(loader)
        rounds = [
            {
                name: statistics.harmonic_mean(epoch(loader) for _ in range(repeats[name]))
                for name, loader in racers.items()
            }
            for _ in range(args.rounds)
        ]
        racers["Reader"].close()
    speeds = {name: statistics.median(each[name] for each in rounds) for name in racers}
    best = max(peers, key=speeds.__getitem__)
    for name, speed in speeds.items():
        ratios = [round(each[name] / each[best], 2) for each in rounds]
        result = {"loader": name, "samples_per_second": round(speed), "each_round": ratios}
        print(json.dumps(result | {"against_dataloader": statistics.median(ratios)}))


if __name__ == "__main__":
    main()
