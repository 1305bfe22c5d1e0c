"""Time `Reader` against other loaders, on the same images and cores.

    python scripts/bench/reader.py IMAGES [--size 256] [--ffcv-python VENV/bin/python]

IMAGES is a folder of photographs. They are repeated to `--samples`, packed, and read from memory.
`--size 0` keeps them at their own size, and takes up to four times their bytes in scratch space.
The peers get shards of their own, with the same images as plain JPEGs, because the restart markers
that `pack` writes would slow them down. A JPEG that needs no resizing is there as it came.

The loaders take turns, each in a process of its own that times whole epochs after one to warm up.
Medians are compared. A peer that is not installed is left out, with a note. `--against` names
a built checkout of another version of shardkit, to time as well.

The `bench` extra has the peers, but for FFCV, which is compiled against OpenCV. On Debian:

    apt install g++ pkg-config libopencv-dev libturbojpeg0-dev
    python -m venv VENV
    VENV/bin/pip install torch torchvision setuptools wheel
    VENV/bin/pip install --no-build-isolation ffcv==1.0.2

augment.py runs all its loaders in one Python, so for that install shardkit in VENV too.
"""

from __future__ import annotations  # FFCV runs on older Pythons

import argparse
import contextlib
import functools
import io
import os
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Any

import peer_loaders
from harness import argument_parser, images_per_second
from peer_loaders import BATCH, SIDE, Epoch
from PIL import Image, ImageOps
from repeat import repeat_images

PEERS = ["dali", "ffcv", "turboloader", "webdataset", "decode_only"]
OTHER, RATE, PLAIN = "other_", "images/s: ", "plain"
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
        seed=0,
        crop=CenterCrop(SIDE, resize=256) if validate else RandomResizedCrop(SIDE, flip=True),
        upscale=True,  # as the peers do, at any --size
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


def serve(name: str, dataset: Path, cores: int, seconds: float) -> None:
    """Answers each line of input with a round."""
    try:
        epoch = LOADERS[name](dataset, cores)
    except ImportError as error:
        print(f"Leaving out {name}: {error}", file=sys.stderr)
        sys.exit(NOT_INSTALLED)
    for _ in sys.stdin:
        epoch()  # to warm up, and to use what the loader had made ahead
        print(f"\n{RATE}{images_per_second(epoch, seconds)}", flush=True)


def start(args: argparse.Namespace, name: str, dataset: Path) -> subprocess.Popen[str]:
    python = args.ffcv_python if name == "ffcv" else sys.executable
    dataset = dataset.with_name(PLAIN) if name in PEERS else dataset
    command = [python, __file__, dataset, f"--run={name.removeprefix(OTHER)}"]
    command += [f"--cores={args.cores}", f"--seconds={args.seconds}"]
    path = {"PYTHONPATH": str(args.against)} if name.startswith(OTHER) else {}
    return subprocess.Popen(command, env=os.environ | path, stdin=PIPE, stdout=PIPE, text=True)


def time_round(name: str, process: subprocess.Popen[str]) -> float | None:
    """None if the loader is not installed. Between its rounds it is suspended."""
    process.send_signal(signal.SIGCONT)
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(RATE):
            process.send_signal(signal.SIGSTOP)
            return float(line.removeprefix(RATE))
    if process.wait() != NOT_INSTALLED:
        sys.exit(f"{name} failed.")
    return None


def prepare(args: argparse.Namespace, scratch: Path) -> Path:
    import shardkit  # here, as FFCV's Python runs this file too and need not have it

    source, dataset = scratch / "source", scratch / "packed"
    repeat_images(args.images, source, args.samples)
    original_bytes = sum(path.stat().st_size for path in source.glob("*/*"))
    packed_bytes = args.samples * args.size**2 // 2 if args.size else original_bytes  # roughly
    shard_size = packed_bytes // (4 * args.cores)  # several for each worker
    shardkit.pack(source, dataset, size=args.size, shard_size=shard_size)
    if set(args.loaders) & set(PEERS):
        write_plain_shards(source, shardkit.Dataset(dataset), scratch / PLAIN, 4 * args.cores)
    return dataset


def write_plain_shards(source: Path, dataset: Any, folder: Path, count: int) -> None:
    @functools.cache
    def plain(data: bytes, size: tuple[int, int]) -> bytes:
        image = ImageOps.exif_transpose(original := Image.open(io.BytesIO(data)))
        if (original.format, original.size) == ("JPEG", size) and original.mode != "CMYK":
            return data
        resized = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
        resized.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    folder.mkdir()
    for shard in range(count):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(shard, len(dataset), count):
                sample = dataset[number]
                jpeg = plain((source / sample.key).read_bytes(), sample.image().shape[1::-1])
                for extension, data in ("jpg", jpeg), ("cls", b"%d" % sample.label):
                    member = tarfile.TarInfo(f"{number:010d}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def compare(args: argparse.Namespace, dataset: Path) -> None:
    names = ["shardkit", *args.loaders]
    if args.against:
        names += [OTHER + name for name in ("shardkit", "shardkit_avx2")]
    processes, rates = {}, {}
    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys(names):
            process = stack.enter_context(start(args, name, dataset))
            stack.callback(process.kill)
            if time_round(name, process):  # not counted: it is the first to touch its memory
                processes[name], rates[name] = process, []
        for _ in range(args.rounds):
            for name, process in processes.items():
                rates[name].append(time_round(name, process))
    base = statistics.median(rates["shardkit"])
    stored = f"{args.size} px" if args.size else "their own size"
    print(f"{args.samples} images at {stored}, {args.cores} cores, {args.rounds} rounds")
    print(f"{'loader':<22}{'img/s':>8}{'range':>16}{'shardkit / loader':>20}")
    for name, runs in rates.items():
        median, spread = statistics.median(runs), f"{min(runs):,.0f}-{max(runs):,.0f}"
        print(f"{name:<22}{median:>8,.0f}{spread:>16}{base / median:>20.2f}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--size", type=int, default=256, help="the stored short side; 0 keeps it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="the least time for each run")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--loaders", nargs="*", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--ffcv-python", default=sys.executable, help="a Python that has FFCV")
    parser.add_argument("--against", type=Path, help="a built checkout of another version")
    parser.add_argument("--run", choices=LOADERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        serve(args.run, args.images, args.cores, args.seconds)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args, prepare(args, Path(scratch)))


if __name__ == "__main__":
    main()
