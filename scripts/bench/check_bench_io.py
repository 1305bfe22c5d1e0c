"""Check `shardkit bench-io` against what the modelled hard disk (slowdisk.py) really did.

    sudo python scripts/bench/check_bench_io.py IMAGES [--files 4000] [--cases seeks bandwidth ...]

IMAGES is any folder of photographs; they are copied over and over. The disk's head keeps a log,
and the truth for a probe is the bytes that it served while the probe ran. "Busy" is the share of
that time for which the head worked. For a recipe, the truth is a plain loop over a Reader.
Exits 1 if a rate is more than 20% off or a verdict is wrong.
"""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import slowdisk
from harness import argument_parser, in_new_process
from repeat import repeat_images

import shardkit
from shardkit.bench.recipes.standard import NATIVE, STANDARD

TOLERANCE = 0.2


class Case(NamedTuple):
    pack: dict[str, Any] | None  # None measures the folder itself
    mb_per_s: int
    ranks: int
    verdict: str | None  # None where it depends on the processors
    recipe: str | None = None


CASES = {
    "seeks": Case(None, 160, 1, "seeks"),
    "bandwidth": Case({"size": 0}, 40, 1, "bandwidth"),
    "decoding": Case({"format": "webp"}, 160, 1, "decoding"),
    "augmentation": Case({"size": 256}, 160, 1, "augmentation", "dino"),
    "1-rank": Case({"size": 0, "shard_size": "50MB"}, 160, 1, None),
    "8-ranks": Case({"size": 0, "shard_size": "50MB"}, 160, 8, None),
}


def on_modelled_disk(data: Path, case: Case, seconds: float) -> tuple[Any, list[Any]]:
    """bench-io's result, and the time, bytes and cost of each request to the disk."""
    log = []

    class LoggingHead(slowdisk.Head):
        def serve(self, offset: int, size: int) -> None:
            before = self.busy_s
            super().serve(offset, size)
            log.append((time.time(), size, self.busy_s - before))

    mount = data.with_name("mount")
    bench = [sys.executable, "-m", "shardkit", "bench-io", mount, "--json"]
    bench += [f"--ranks={case.ranks}", f"--seconds={seconds}"]
    bench += ["--recipe", case.recipe] if case.recipe else []
    with slowdisk.mounted(data, mount, LoggingHead(slowdisk.SEEK_MS, case.mb_per_s)):
        output = subprocess.check_output(bench)
    return json.loads(output)["results"][0], log


def read_from_memory(data: Path, recipe: str) -> float:
    """The images/s of a plain training loop over the cached dataset."""
    views = STANDARD[recipe](NATIVE)
    with shardkit.Reader(data, 64, seed=0, views=views, normalize=shardkit.IMAGENET) as reader:
        arrivals = [time.perf_counter() for _ in itertools.islice(reader, 40)][8:]
    return 64 * (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def check(name: str, data: Path, images: int, seconds: float) -> bool:
    case = CASES[name]
    result, log = in_new_process(on_modelled_disk, data, case, seconds)
    files = data.glob("*.tar") if case.pack else data.glob("*/*")
    image_mb = sum(file.stat().st_size for file in files) / images / 1e6
    good = case.verdict in (None, result["verdict"]["bottleneck"])
    for key in ("reader", "webdataset") if case.pack else ("random",):
        probe = result["reads"][key]
        # The probe's clock is read within one sampling interval before its start.
        start, length = probe["started_at"], probe["seconds"]
        served = [each for each in log if start <= each[0] <= start + length + 0.02]
        mb_per_s = sum(size for _, size, _ in served) / length / 1e6
        busy = sum(cost for *_, cost in served) / length
        errors = probe["mb_per_s"] / mb_per_s - 1, probe["images_per_s"] * image_mb / mb_per_s - 1
        good &= max(map(abs, errors)) <= TOLERANCE
        print(
            f"{name:<12} {key:<11} {probe['mb_per_s']:>6.1f} {mb_per_s:>6.1f} {errors[0]:>+5.0%} "
            f"{probe['images_per_s']:>9,.0f} {mb_per_s / image_mb:>6,.0f} {errors[1]:>+5.0%} "
            f"{busy:>5.0%}  {result['verdict']['bottleneck'] if key != 'webdataset' else ''}",
            flush=True,
        )
    if recipe := result["recipe"]:
        bare, whole = result["decode_images_per_s"]["cpu"], recipe["images_per_s"]["cpu"]
        truth = in_new_process(read_from_memory, data, case.recipe)
        good &= abs(whole / truth - 1) <= TOLERANCE
        print(
            f"{name:<12} {case.recipe:<32} {whole:>9,.0f} {truth:>6,.0f} {whole / truth - 1:>+5.0%}"
            f"        {bare:,.0f} with a bare crop"
        )
    return good


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--files", type=int, default=4000)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    failed = []
    print(f"{'On a modelled disk':<24}   MB/s  truth   off  images/s  truth   off  busy  verdict")
    with tempfile.TemporaryDirectory() as scratch:
        folder, packed = Path(scratch, "folder"), Path(scratch, "packed")
        repeat_images(args.images, folder, args.files, shutil.copyfile)
        last = None
        for name in args.cases:
            options = CASES[name].pack
            if options and options != last:
                shardkit.pack(folder, packed, overwrite=True, progress=False, workers=0, **options)
                last = options
            if not check(name, packed if options else folder, args.files, args.seconds):
                failed.append(name)
    sys.exit(f"Wrong: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
