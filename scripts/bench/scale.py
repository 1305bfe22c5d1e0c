"""Pack 128,000 and 1.28 million small files, and read three shuffled epochs as eight ranks.

    python scripts/bench/scale.py [--files 128000 1280000]

The files are packed as class folders and again as a CSV list, and the driver's memory for each
file is the growth of its peak from the fewest files to the most.

The ranks get a buffer of 16 MiB, which the smaller dataset fills too, so that any growth in their
memory is due to the dataset's size and not to a fuller buffer. Linux only.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import argument_parser, megabytes
from repeat import repeat_images
from synthetic import photograph

from shardkit import RandomResizedCrop, Reader, pack

RANKS, EPOCHS, BUFFER_BYTES = 8, 3, 16 << 20


def drive(source: Path, dest: Path, workers: int) -> float:
    pack(source, dest, size=32, workers=workers)
    return megabytes("VmHWM")


def pack_apart(source: Path, dest: Path, workers: int) -> tuple[float, str]:
    """The peak of a fresh driver in megabytes, and a line about its pack."""
    started, everything = time.perf_counter(), 0.0
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        driver = pool.apply_async(drive, (source, dest, workers))
        while not driver.ready():
            with contextlib.suppress(psutil.Error):  # one may just have ended
                family = psutil.Process().children(recursive=True)
                everything = max(everything, sum(p.memory_full_info().pss for p in family) / 1e6)
            driver.wait(0.5)
    peak, seconds = driver.get(), time.perf_counter() - started
    return peak, f"{seconds:.0f} s; driver's peak {peak:.0f} MB, {everything:.0f} MB with Ray"


def write_list(folder: Path, path: Path) -> None:
    with path.open("w") as table:
        table.write("path,label\n")
        for label in sorted(folder.iterdir()):
            names = sorted(file.relative_to(path.parent) for file in label.iterdir())
            table.writelines(f"{name},{label.name}\n" for name in names)


def read_rank(dataset: Path, rank: int) -> tuple[float, list[tuple[int, int]]]:
    """Peak private memory, and each epoch's count and sum of squares of the sample numbers."""
    options = {"rank": rank, "world_size": RANKS, "seed": 0, "buffer_bytes": BUFFER_BYTES}
    peak, epochs = 0.0, []
    with Reader(dataset, 256, shuffle=True, crop=RandomResizedCrop(32), **options) as reader:
        for _ in range(EPOCHS):
            count = squares = 0
            for batch in reader:
                count, squares = count + len(batch.indices), squares + int((batch.indices**2).sum())
                peak = max(peak, megabytes("RssAnon"))
            epochs.append((count, squares))
    return peak, epochs


def read(dataset: Path, files: int) -> str:
    started = time.perf_counter()
    with multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        ranks = pool.starmap(read_rank, [(dataset, rank) for rank in range(RANKS)], chunksize=1)
    seconds = time.perf_counter() - started
    totals = np.sum([epochs for _, epochs in ranks], axis=0)
    if (totals != (files, sum(i * i for i in range(files)))).any():
        sys.exit("An epoch did not hold each sample once.")
    return f"{seconds:.0f} s; a rank's peak private memory {max(peak for peak, _ in ranks):.1f} MB"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[128_000, 1_280_000])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    counts = sorted(set(args.files))
    peaks: dict[str, list[float]] = {"folder": [], "list": []}
    for files in counts:
        with tempfile.TemporaryDirectory() as scratch:
            images, folder, table, dest = (
                Path(scratch, name) for name in ("images", "source", "list.csv", "packed")
            )
            images.mkdir()
            for seed in range(200):
                (images / f"{seed}.jpg").write_bytes(photograph(64, 48, seed))
            repeat_images(images, folder, files)
            write_list(folder, table)
            for kind, source in ("folder", folder), ("list", table):
                shutil.rmtree(dest, ignore_errors=True)
                peak, line = pack_apart(source, dest, args.workers)
                peaks[kind].append(peak)
                print(f"{files:,} files, pack of a {kind}: {line}", flush=True)
            print(f"{files:,} files, read: {read(dest, files)}", flush=True)
    for kind, peak_at in peaks.items() if len(counts) > 1 else ():
        growth = (peak_at[-1] - peak_at[0]) * 1e6 / (counts[-1] - counts[0])
        print(f"The driver's peak grows by {growth:.0f} bytes for each file of a {kind}.")


if __name__ == "__main__":
    main()
