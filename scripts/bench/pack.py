"""Time `shardkit pack` against a multiprocessing Pillow script, on the same files and cores.

    python scripts/bench/pack.py IMAGES [--files 40000] [--simd-python VENV/bin/python]

IMAGES is any folder of images. They are repeated, as links, to a class folder of `--files` files,
so the source is in memory and the processors set the pace. Each packer is timed as a whole
command, start-up included. They run in turn, and the medians are compared. `--size 0`, which
writes each JPEG again from its coefficients, runs beside them.
"""

import argparse
import io
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness import argument_parser
from PIL import Image
from repeat import repeat_images

SIZE, QUALITY = 256, 90


def pillow_shard(job: tuple[Path, list[tuple[int, Path, int]]]) -> None:
    shard, samples = job
    with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, path, label in samples:
            image: Image.Image = Image.open(path)
            scale = SIZE / min(image.size)
            size = round(image.width * scale), round(image.height * scale)
            image.draft("RGB", (2 * size[0], 2 * size[1]))  # large JPEGs decode scaled, as ours do
            if image.mode != "RGB":
                image = image.convert("RGB")
            if scale < 1:
                image = image.resize(size, Image.Resampling.BICUBIC)
            encoded = io.BytesIO()
            image.save(encoded, "JPEG", quality=QUALITY)
            for extension, data in (("jpg", encoded.getvalue()), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{number:010d}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def pillow_pack(source: Path, dest: Path, workers: int) -> None:
    """The peer: shuffle the names, and let each process write whole shards in a single pass."""
    folders = sorted(source.iterdir())
    files = [(path, label) for label, folder in enumerate(folders) for path in folder.iterdir()]
    random.Random(0).shuffle(files)
    samples = [(number, path, label) for number, (path, label) in enumerate(files)]
    shards = 8 * workers
    dest.mkdir()
    jobs = [(dest / f"{shard:06d}.tar", samples[shard::shards]) for shard in range(shards)]
    with multiprocessing.Pool(workers) as pool:
        pool.map(pillow_shard, jobs, chunksize=1)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--files", type=int, default=40_000)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--simd-python", help="the Python of a venv that has pillow-simd")
    parser.add_argument("--scratch", type=Path, help="where to write; the temporary folder if not")
    parser.add_argument("--peer-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer_into:
        pillow_pack(args.images, args.peer_into, args.workers)
        return

    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source, dest = Path(scratch, "source"), Path(scratch, "dest")
        repeat_images(args.images, source, args.files)
        peer = [__file__, source, "--peer-into", dest]
        ours = ["-m", "shardkit", "pack", source, dest, "--quiet"]
        commands = {
            "shardkit": [sys.executable, *ours, f"--size={SIZE}"],
            "--size 0": [sys.executable, *ours, "--size=0"],
            "Pillow": [sys.executable, *peer],
        }
        if args.simd_python:
            commands["pillow-simd"] = [args.simd_python, *peer]
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(args.rounds):
            for name, command in commands.items():
                os.sync()  # nobody pays for the writes of the one before
                start = time.perf_counter()
                workers = f"--workers={args.workers}"
                subprocess.run([*command, workers], check=True, stdout=subprocess.DEVNULL)
                times[name].append(time.perf_counter() - start)
                print(f"{name}: {times[name][-1]:.1f} s", file=sys.stderr)
                shutil.rmtree(dest)

    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"{args.files:,} files to {SIZE} px, {args.workers} workers, median of {args.rounds}")
    print(f"{'packer':<12} {'seconds':>8} {'images/s':>9}  shardkit is")
    for name, seconds in medians.items():
        ratio = "" if name == "shardkit" else f"{seconds / medians['shardkit']:.2f} times as fast"
        print(f"{name:<12} {seconds:>8.1f} {args.files / seconds:>9,.0f}  {ratio}")


if __name__ == "__main__":
    main()
