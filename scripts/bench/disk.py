"""Shuffled epochs on the modelled hard disk: share of its sequential rate, and stalls.

    sudo python scripts/bench/disk.py [--shards 8] [--cases ...] [--runs 1]
    sudo python scripts/bench/disk.py IMAGES [--files 8000]

Without IMAGES the dataset is synthetic. IMAGES is a folder of real images, which are repeated to
make `--files` files. Those are read packed with `size=0`, and loose in random order. Rates are per
second that the disk was busy.

Ranks are processes with the real `Reader`, and a small crop so that few cores can keep up with the
disk. See slowdisk.py for what is modelled and what is needed.
"""

import argparse
import dataclasses
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import slowdisk
from harness import argument_parser
from repeat import repeat_images
from slowdisk import MB_PER_S
from synthetic import write_dataset

from shardkit import CenterCrop, Dataset, Reader, mix, pack
from shardkit.plan.schedule import Schedule
from shardkit.reading.dataset import composition_of

BATCH = 256
LOOSE_READS = 1500  # at about a hundred a second


def open_reader(dataset: Path | Dataset, buffer_mib: int, **options: Any) -> Reader:
    options["buffer_bytes"] = buffer_mib << 20
    return Reader(dataset, BATCH, shuffle=True, seed=0, crop=CenterCrop(8), **options)


def one_epoch(dataset: Path | Dataset, rank: int, ranks: int, buffer_mib: int, cache: str) -> int:
    """Returns the bytes that the rank read. Reading ahead into the next epoch would be counted
    against this one, so the plan is made to end here."""
    plan_epochs = Schedule._epochs
    Schedule._epochs = lambda self, position, endless: plan_epochs(self, position, False)
    with open_reader(dataset, buffer_mib, rank=rank, world_size=ranks, page_cache=cache) as reader:
        for _ in reader:
            pass
        return reader.stats()["read_bytes"]


def epoch(dataset: Path | Dataset, ranks: int, buffer_mib: int, cache: str) -> dict[str, Any]:
    jobs = [(dataset, rank, ranks, buffer_mib, cache) for rank in range(ranks)]
    with multiprocessing.Pool(ranks) as pool:
        return {"asked": sum(pool.starmap(one_epoch, jobs, chunksize=1))}


def selection(dataset: Path, share: float, ranks: int) -> dict[str, Any]:
    return epoch(Dataset(dataset).split(share)[0], ranks, 512, "drop")


def blend(dataset: Path, long_tail: bool) -> dict[str, Any]:
    """An epoch of the dataset's own length, with some samples repeated and some left out."""
    whole = Dataset(dataset)
    if long_tail:  # a hundredth of the samples make a tenth of the epoch
        rare = np.random.default_rng(0).random(len(whole)) < 0.01
        return epoch(whole.weighted(np.where(rare, 10, 0.91)), 1, 512, "drop")
    half = len(whole) // 2
    halves = [whole.select(slice(half)), whole.select(slice(half, None))]
    return epoch(mix(halves, [0.7, 0.3]), 1, 512, "drop")


def grown(dataset: Path, appends: int) -> dict[str, Any]:
    """The order that it would have if its last hundredths had each come in an append."""
    whole = Dataset(dataset)
    source, step = composition_of(whole), len(whole) // 100
    appended_at = tuple(range(len(whole) - appends * step, len(whole), step))
    choice = dataclasses.replace(source.components[0].choice, appended_at=appended_at)
    return epoch(whole._with(source.with_choices([choice])), 1, 512, "drop")


def webdataset(dataset: Path, workers: int) -> dict[str, Any]:
    import torch
    import webdataset as wds

    samples = wds.WebDataset(sorted(map(str, dataset.glob("*.tar"))), shardshuffle=100)
    sizes = samples.map(lambda sample: len(sample["jpg"])).batched(BATCH, collation_fn=sum)
    sum(torch.utils.data.DataLoader(sizes, None, num_workers=workers))
    return {}


def scattered(dataset: Path) -> dict[str, Any]:
    """Some steps of a perfect shuffle."""
    with Reader(dataset, BATCH, shuffle="full", seed=0, crop=CenterCrop(8)) as reader:
        started = time.perf_counter()
        images = sum(len(batch.indices) for batch in reader.steps(5))
        rate = images / (time.perf_counter() - started)
        return {"note": f"{rate:.0f} images/s; the bottleneck is {reader.stats()['bottleneck']}"}


def paced(dataset: Path, buffer_mib: int) -> dict[str, Any]:
    """Three epochs, with a consumer at half the disk's rate and nothing left in the cache."""
    waits = []
    with open_reader(dataset, buffer_mib, page_cache="drop", drop_last=True) as reader:
        step = BATCH * size_of(dataset) / len(reader.dataset) / (MB_PER_S * 1e6 / 2)
        asked = time.perf_counter()
        for _ in range(3):
            for _ in reader:
                waits.append(time.perf_counter() - asked)
                time.sleep(step)
                asked = time.perf_counter()
    return {
        "note": f"start-up {waits[0]:.1f} s; longest later wait {max(waits[1:]) / step:.2f} steps"
    }


def loose(folder: Path) -> dict[str, Any]:
    """The beginning of a shuffled epoch over a class folder, without decoding."""
    files = sorted(folder.glob("*/*"))
    chosen = random.Random(0).sample(files, min(LOOSE_READS, len(files)))
    return {"images": len(chosen), "bytes": sum(len(file.read_bytes()) for file in chosen)}


CASES: dict[str, tuple[Any, ...]] = {
    "1-rank": (epoch, 1, 512, "keep"),
    "1-rank-drop": (epoch, 1, 512, "drop"),
    "8-ranks": (epoch, 8, 512, "keep"),
    "8-ranks-drop": (epoch, 8, 512, "drop"),
    "8-ranks-64MiB-drop": (epoch, 8, 64, "drop"),
    **{f"select-{share:g}": (selection, share, 1) for share in (0.99, 0.5, 0.1, 0.05, 0.02, 0.001)},
    "select-0.5-8-ranks": (selection, 0.5, 8),
    "mix": (blend, False),
    "long-tail": (blend, True),
    **{f"appends-{count}": (grown, count) for count in (1, 20)},
    "webdataset-8": (webdataset, 8),
    "full": (scattered,),
    "paced": (paced, 512),
    "paced-64MiB": (paced, 64),
}


def size_of(dataset: Path) -> int:
    return sum(path.stat().st_size for path in dataset.glob("*.tar"))


def run_case(case: str, folder: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """Its result, and the disk's totals."""
    mount = folder.with_name("mount")
    output, disk = slowdisk.run(folder, mount, [sys.executable, __file__, "--run", case, mount])
    return json.loads(output), disk


def on_modelled_disk(case: str, dataset: Path) -> str:
    result, disk = run_case(case, dataset)
    if "note" in result:
        return result["note"]
    megabytes = size_of(dataset) / 1e6
    share = min(megabytes, disk["mb"]) / disk["busy_s"] / MB_PER_S
    line = f"{disk['busy_s']:.1f} s, {disk['seeks']} seeks; moved {disk['mb'] / megabytes:.3f}x"
    line += f" at {share:.1%} of sequential"
    return line + (f", ranks asked for {result['asked'] / 1e6 / megabytes:.3f}x" if result else "")


def compare_originals(images: Path, files: int, scratch: Path) -> None:
    source, packed = scratch / "source", scratch / "packed"
    repeat_images(images, source, files, shutil.copyfile)
    pack(source, packed, size=0, workers=0)
    whole = {"images": len(Dataset(packed)), "bytes": size_of(packed)}
    print(f"{files:,} originals, {whole['bytes'] / 1e6:,.0f} MB packed, on a modelled disk")
    print(f"{'':<20}{'images':>8}{'seeks':>8}{'images/s':>10}{'of sequential':>15}")
    for case, folder in ("1-rank", packed), ("8-ranks", packed), ("loose", source):
        result, disk = run_case(case, folder)
        read = whole if folder == packed else result
        rate = read["images"] / disk["busy_s"]
        share = read["bytes"] / 1e6 / disk["busy_s"] / MB_PER_S
        line = f"{case:<20}{read['images']:>8,}{disk['seeks']:>8,}{rate:>10,.0f}{share:>15.1%}"
        print(line, flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path, nargs="?", metavar="IMAGES")
    parser.add_argument("--files", type=int, default=8000, help="made from IMAGES")
    parser.add_argument("--shards", type=int, default=8, help="of about 250 MB each")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=1, help="of each case")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        function, *arguments = {**CASES, "loose": (loose,)}[args.run[0]]
        print(json.dumps(function(Path(args.run[1]), *arguments)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        if args.images:
            compare_originals(args.images, args.files, Path(scratch))
            return
        dataset = write_dataset(Path(scratch, "dataset"), args.shards, link=False)
        print(f"{size_of(dataset) / 1e6:,.0f} MB on a modelled disk of {MB_PER_S} MB/s")
        for case in args.cases:
            for _ in range(args.runs):
                print(f"{case:<20}{on_modelled_disk(case, dataset)}", flush=True)


if __name__ == "__main__":
    main()
