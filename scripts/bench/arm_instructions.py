"""Count the instructions that the kernel executes on Arm under qemu, with NEON and without.

    scripts/arm/install.sh
    python scripts/bench/arm_instructions.py IMAGES [--functions] [--only recipe]

IMAGES is any folder of photographs. They are packed at 256 px. The baseline is the portable C as a
compiler builds it for Arm: it vectorises what it can, and libjpeg-turbo has NEON code of its own.
Libraries' instructions count too. A count is not a time: instructions differ in what they cost.
"""

import bisect
import functools
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import argument_parser

import shardkit
from shardkit import IMAGENET, CenterCrop, RandomResizedCrop, Reader, augment
from shardkit.bench.recipes.standard import NATIVE, STANDARD
from shardkit.imaging.tasks import TASK

sys.path.append(str(Path(__file__).parents[1]))
from arm import emulation

WHOLE: dict[str, dict[str, Any]] = {
    "random crop": {"crop": RandomResizedCrop(224, flip=True)},
    "random crop, normalised": {"crop": RandomResizedCrop(224, flip=True), "normalize": IMAGENET},
    **{
        f"recipe {name}": {"views": STANDARD[name](NATIVE), "normalize": IMAGENET}
        for name in ("trivial_augment", "rand_augment", "simclr", "dino")
    },
}
UNCHANGED = {"crop": CenterCrop(224)}
# Each is counted as what it adds to decoding.
STEPS: dict[str, dict[str, Any]] = {
    "growing": {"crop": CenterCrop(224, resize=300)},
    "shrinking": {"crop": CenterCrop(224, resize=224)},
    "float32": {"normalize": IMAGENET},
    "float16": {"normalize": IMAGENET, "dtype": "float16"},
    "grey": {"channels": 1},
    **{
        name: {"augment": [step]}
        for name, step in {
            "brightness": augment.ColorJitter(brightness=0.5),
            "contrast": augment.ColorJitter(contrast=0.5),
            "saturation": augment.ColorJitter(saturation=0.5),
            "hue": augment.ColorJitter(hue=0.3),
            "sharpness": augment.RandomAdjustSharpness(2, p=1),
            "solarize": augment.RandomSolarize(128, p=1),
            "equalize": augment.RandomEqualize(p=1),
            "autocontrast": augment.RandomAutocontrast(p=1),
            "blur": augment.GaussianBlur(9),
            "warp, nearest": augment.RandomRotation(30),
            "warp, bilinear": augment.RandomRotation(30, interpolation="bilinear"),
            "warp, bicubic": augment.RandomRotation(30, interpolation="bicubic"),
        }.items()
    },
}


def record(dataset: Path, samples: int, options: dict[str, Any]) -> emulation.Call:
    """The first batch."""
    with (
        emulation.recording() as calls,
        Reader(dataset, samples, seed=0, upscale=True, **options) as reader,
    ):
        next(iter(reader))
    return next(call for call in calls if call[0] == "submit")


def namer(built: Path, maps: Path) -> Callable[[int], str]:
    """For an address, the kernel's function or else the library."""
    starts: dict[str, int] = {}
    for line in maps.read_text().splitlines():
        starts.setdefault(Path(line.split()[-1]).name, int(line.split("-")[0], 16))
    names = [(start, name) for name, start in starts.items() if "." in name or "python" in name]
    for line in subprocess.check_output(["nm", "--defined-only", built], text=True).splitlines():
        address, kind, name = line.split()
        if kind in "tT" and not name.startswith("$"):
            names.append((starts[built.name] + int(address, 16), name.split(".")[0]))
    names.sort()
    return functools.cache(lambda address: names[bisect.bisect(names, (address + 1,)) - 1][1])


def count(calls: list[emulation.Call], built: Path, level: int) -> list[Counter[str]]:
    """For each call, the instructions for one picture by function."""
    plugin, counts, maps = (built.with_name(name) for name in ("count.so", "counts", "maps"))
    source = emulation.ROOT / "scripts/arm/count.c"
    command = ["cc", "-shared", "-fPIC", "-O2", f'-DCOUNTS_FILE="{counts}"', source, "-o", plugin]
    subprocess.run(command, check=True)
    emulation.replay(calls, emulation.arm_python("-plugin", str(plugin)), built, level, maps)
    name_of, found = namer(built, maps), []
    for (_, arguments), line in zip(calls, counts.read_text().splitlines()[1::2], strict=True):
        numbers, pictures = list(map(int, line.split())), len(arguments[1]) // TASK.itemsize
        found.append(Counter[str]())
        for address, instructions in zip(numbers[::2], numbers[1::2], strict=True):
            found[-1][name_of(address)] += instructions // pictures
    return found


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--samples", type=int, default=64, help="an eighth of them for a step")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows with one of these in the name"
    )
    parser.add_argument("--functions", action="store_true", help="show where the instructions go")
    parser.add_argument("--compiler", default=emulation.COMPILER)
    args = parser.parse_args()
    work = {name: (args.samples, options) for name, options in WHOLE.items()}
    work |= {name: (args.samples // 8, UNCHANGED | options) for name, options in STEPS.items()}
    work = {name: each for name, each in work.items() if any(part in name for part in args.only)}
    work = {"decoding": (args.samples // 8, UNCHANGED), **work}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        files = sorted(path for path in args.images.rglob("*") if path.is_file())
        (scratch / "images").mkdir()
        for i, file in enumerate(random.Random(0).sample(files, args.samples)):
            (scratch / "images" / f"{i}{file.suffix}").write_bytes(file.read_bytes())
        shardkit.pack(scratch / "images", scratch / "packed", size=256, workers=0)
        calls = [record(scratch / "packed", *each) for each in work.values()]
        built = emulation.build(scratch, args.compiler)
        both = [count(calls, built, level) for level in (emulation.PORTABLE, emulation.NEON)]

    print(f"{'Thousands for a picture':28}{'portable':>10}{'NEON':>10}{'ratio':>8}")
    for i, name in enumerate(work):
        counts = [each[i] - each[0] if name in STEPS else each[i] for each in both]
        portable, neon = (each.total() / 1000 for each in counts)
        print(f"{name:28}{portable:10.0f}{neon:10.0f}{neon / portable:8.2f}")
        for each in counts if args.functions else ():
            largest = [(name, n) for name, n in each.most_common() if n > each.total() / 200]
            print("   ", ", ".join(f"{function} {n / 1000:.0f}" for function, n in largest))


if __name__ == "__main__":
    main()
