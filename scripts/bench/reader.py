"""Time `Reader` against other loaders, on the same shards and cores.

    python scripts/bench/reader.py IMAGES [--size 256] [--ffcv-python VENV/bin/python]

IMAGES is any folder of images. They are repeated to `--samples`, packed, and read from memory.
The loaders run in turn, each in a new process that times whole epochs after one to warm up.
Medians are compared. A peer that is not installed is left out, with a note. `--against` names
a built checkout of another version of shardkit, to time as well.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peer_loaders
from harness import argument_parser, images_per_second
from peer_loaders import BATCH, SIDE, Epoch
from repeat import repeat_images

PEERS = ["dali", "ffcv", "webdataset", "decode_only"]
OTHER = "other_"
NOT_INSTALLED = 3


def ours(
    dataset: Path, cores: int, normalize: bool = False, validate: bool = False, avx2: bool = False
) -> Epoch:
    from shardkit import IMAGENET, CenterCrop, RandomResizedCrop, Reader
    from shardkit.imaging import native

    if avx2:
        native.kernel.set_simd(1)
    reader = Reader(
        dataset,
        BATCH,
        shuffle=not validate,
        crop=CenterCrop(SIDE, resize=256) if validate else RandomResizedCrop(SIDE, flip=True),
        normalize=IMAGENET if normalize else None,
        device="cpu",
        threads=cores,
    )
    return lambda: sum(len(images) for images, _ in reader)


LOADERS: dict[str, Any] = {
    "shardkit": ours,
    "shardkit_avx2": functools.partial(ours, avx2=True),
    "shardkit_float32": functools.partial(ours, normalize=True),
    "shardkit_validation": functools.partial(ours, validate=True),
    **{name: getattr(peer_loaders, name) for name in PEERS},
}


def time_loader(name: str, dataset: Path, cores: int, seconds: float) -> float:
    try:
        epoch = LOADERS[name](dataset, cores)
    except ImportError as error:
        print(f"Leaving out {name}: {error}", file=sys.stderr)
        sys.exit(NOT_INSTALLED)
    epoch()
    return images_per_second(epoch, seconds)


def prepare(args: argparse.Namespace, scratch: Path) -> Path:
    import shardkit  # here, as FFCV's Python runs this file too and need not have it

    source, dataset = scratch / "source", scratch / "packed"
    repeat_images(args.images, source, args.samples)
    shard_size = args.samples * args.size**2 // (8 * args.cores)  # several for each worker
    shardkit.pack(source, dataset, size=args.size, shard_size=shard_size)
    return dataset


def compare(args: argparse.Namespace, dataset: Path) -> None:
    rates: dict[str, list[float]] = {name: [] for name in ["shardkit", *args.loaders]}
    if args.against:
        rates |= {OTHER + name: [] for name in ("shardkit", "shardkit_avx2")}
    for _ in range(args.rounds):
        for name in list(rates):
            python = args.ffcv_python if name == "ffcv" else sys.executable
            command = [python, __file__, dataset, f"--run={name.removeprefix(OTHER)}"]
            command += [f"--cores={args.cores}", f"--seconds={args.seconds}"]
            path = {"PYTHONPATH": str(args.against)} if name.startswith(OTHER) else {}
            done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
            if done.returncode == NOT_INSTALLED:
                print(done.stderr, end="", file=sys.stderr)
                del rates[name]
            elif done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr}")
            else:
                rates[name].append(float(done.stdout.split()[-1]))
    base = statistics.median(rates["shardkit"])
    print(f"{args.samples} images at {args.size} px, {args.cores} cores, {args.rounds} rounds")
    print(f"{'loader':<22}{'img/s':>8}{'range':>16}{'shardkit / loader':>20}")
    for name, runs in rates.items():
        median, spread = statistics.median(runs), f"{min(runs):,.0f}-{max(runs):,.0f}"
        print(f"{name:<22}{median:>8,.0f}{spread:>16}{base / median:>20.2f}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--size", type=int, default=256, help="short side of the stored images")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--loaders", nargs="*", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--ffcv-python", default=sys.executable, help="a Python that has FFCV")
    parser.add_argument("--against", type=Path, help="a built checkout of another version")
    parser.add_argument("--run", choices=LOADERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(time_loader(args.run, args.images, args.cores, args.seconds))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args, prepare(args, Path(scratch)))


if __name__ == "__main__":
    main()
