"""Time real training recipes in `Reader` and in other loaders, on the same pictures and cores.

    python scripts/bench/augment.py IMAGES

IMAGES is any folder of photographs. They are stored as JPEGs at 256 px and, for CIFAR's recipe, as
PNGs at 32 px. The DataLoader runs the very pipelines that the reader is given, on files with the
bytes that the shards hold. All is in the page cache. The loaders are timed in turn, each in a
warm process of its own. Medians are compared. A peer that is not installed is left out.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from harness import argument_parser
from PIL import Image, ImageOps
from racing import stored_bytes, take_for, time_round, write_both_ways, write_files
from recipe_loaders import LOADERS, RACES, SMALL

SAMPLES, SMALL_SAMPLES = 4096, 16384


def small_png(jpeg: bytes) -> bytes:
    ImageOps.fit(Image.open(io.BytesIO(jpeg)), (32, 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def prepare(images: Path, scratch: Path) -> None:
    """For each extension, the same pictures as `files` and as `shards`."""
    jpegs = stored_bytes(images, scratch / "resized", "jpg")
    small = write_files(scratch / "small", map(small_png, jpegs), "png")
    pngs = stored_bytes(small, scratch / "small-packed", "png", size=0)
    write_both_ways(scratch / "jpg", jpegs, "jpg", SAMPLES)
    write_both_ways(scratch / "png", pngs, "png", SMALL_SAMPLES)


def time_loader(
    args: argparse.Namespace, recipe: str, name: str, scratch: Path, pipe: Connection
) -> None:
    """Says whether the loader is installed, and then answers each request with a round."""
    try:
        batches = LOADERS[name](recipe, scratch / ("png" if recipe in SMALL else "jpg"), args.cores)
    except ImportError as error:
        print(f"Leaving out {name}: {error}", file=sys.stderr)
        pipe.send(False)
        return
    take_for(1e-3, batches, args.cores)  # starts workers and compiles
    take_for(args.seconds, batches, args.cores)
    pipe.send(True)
    while pipe.recv():
        pipe.send(time_round(args.seconds, batches, args.cores))


class Runner:
    """A loader in a process of its own. With its workers, it is suspended between its rounds."""

    def __init__(self, args: argparse.Namespace, recipe: str, name: str, scratch: Path) -> None:
        self.name, context = name, multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        with theirs:
            arguments = args, recipe, name, scratch, theirs
            self._process = context.Process(target=time_loader, args=arguments)
            self._process.start()

    def answer(self) -> Any:
        answer = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        return answer

    def time(self) -> Any:
        self._signal(signal.SIGCONT)
        self._pipe.send(True)
        return self.answer()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.join()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            first = psutil.Process(self._process.pid)
            for process in [first, *first.children(recursive=True)]:
                process.send_signal(number)


def race(args: argparse.Namespace, recipe: str, scratch: Path) -> None:
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(contextlib.closing(Runner(args, recipe, name, scratch)))
            for name in ["shardkit", *RACES[recipe]]
        ]
        runners = [runner for runner in runners if runner.answer()]
        rounds = [[runner.time() for runner in runners] for _ in range(args.rounds)]
    runs = {runner.name: [each[place] for each in rounds] for place, runner in enumerate(runners)}
    our_rate, our_cost = map(statistics.median, zip(*runs["shardkit"], strict=True))
    for name, results in runs.items():
        rates, costs = zip(*results, strict=True)
        rate, cost = statistics.median(rates), statistics.median(costs)
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        ratios = f"{our_rate / rate:>10.2f}{cost / our_cost:>10.2f}" * (name != "shardkit")
        print(f"{recipe:<19}{name:<16}{rate:>9,.0f}{spread:>18}{cost:>9.4f}{ratios}", flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--recipes", nargs="*", choices=RACES, default=list(RACES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder for the stored pictures, to reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = args.keep or Path(temporary)
        if not (scratch / "png" / "shards").exists():
            prepare(args.images, scratch)
        print(
            f"{args.cores} cores, {args.rounds} rounds. The last two columns are shardkit's lead."
        )
        print(f"{'recipe':<19}{'loader':<16}{'img/s':>9}{'range':>18}{'CPU ms':>9}", end="")
        print(f"{'by clock':>10}{'by CPU':>10}")
        for recipe in args.recipes:
            race(args, recipe, scratch)


if __name__ == "__main__":
    main()
