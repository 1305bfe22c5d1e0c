"""The wait for the first batch of a cached dataset, and the time of a first short epoch.

    python scripts/bench/first_batch.py [--release CHECKOUT] [--dataset PACKED]

Each trial is a new process that makes a shuffled `Reader` with the default buffer, and reads two
epochs of 224-pixel random crops. The clock starts before the reader is made. CHECKOUT is another
version of shardkit, built in place; the two take turns, and their medians are shown.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import argument_parser

from shardkit import RandomResizedCrop, Reader


def trial(dataset: Path) -> list[float]:
    """The seconds until the first batch, and those of each epoch."""
    crop, started = RandomResizedCrop(224, flip=True), time.perf_counter()
    with Reader(dataset, 256, shuffle=True, seed=0, crop=crop) as reader:
        first, second = ([time.perf_counter() for _ in reader] for _ in range(2))
    return [first[0] - started, first[-1] - started, second[-1] - first[-1]]


def trial_of(checkout: Path, dataset: Path) -> list[float]:
    command = [sys.executable, __file__, "--run", dataset]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT")
    parser.add_argument("--dataset", type=Path, help="by default, 16,000 synthetic images")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(json.dumps(trial(args.run)))
        return
    from synthetic import write_dataset  # here, as it needs this version

    versions = {"this tree": Path(__file__).resolve().parents[2]}
    if args.release:
        if not (args.release / "shardkit/__init__.py").exists():
            parser.error(f"{args.release} is not a checkout of shardkit")
        versions["release"] = args.release
    with tempfile.TemporaryDirectory() as scratch:
        dataset = args.dataset or write_dataset(Path(scratch, "dataset"), 2, link=False)
        trial(dataset)  # fills the page cache
        rounds = [[trial_of(v, dataset) for v in versions.values()] for _ in range(args.repeats)]
    for name, trials in zip(versions, zip(*rounds, strict=True), strict=True):
        waits, firsts, seconds = zip(*trials, strict=True)
        ratio = statistics.median(a / b for a, b in zip(firsts, seconds, strict=True))
        print(
            f"{name:10} first batch {statistics.median(waits):.3f} s "
            f"({min(waits):.3f} to {max(waits):.3f})  first epoch "
            f"{statistics.median(firsts):.2f} s, {ratio:.2f} times the second"
        )


if __name__ == "__main__":
    main()
