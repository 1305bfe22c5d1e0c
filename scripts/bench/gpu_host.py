"""The host's share of GPU decoding, and how many pictures the kernels take. It needs no GPU.

    python scripts/bench/gpu_host.py IMAGES [--size 256] [--against CHECKOUT]

IMAGES is packed and read through the emulated kernels into a training step, and must give the CPU
decoder's batches. The pictures are then repeated to `--samples` and read from the page cache, with
launches and device copies left out. The figures are processor time, as medians of the rounds.
`--against` names a built checkout of another version, which packs its own dataset and takes turns
with this one. Needs Linux and a C compiler.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import argument_parser
from racing import stored_bytes, write_both_ways

from shardkit import IMAGENET, Batch, RandomResizedCrop, Reader, pack
from shardkit.imaging.cuda import EMULATE
from shardkit.imaging.cuda.emulated import EmulatedGpu

OPTIONS: dict[str, Any] = {
    "crop": RandomResizedCrop(224, flip=True),
    "upscale": True,  # at any --size
    "normalize": IMAGENET,
    "shuffle": True,
    "seed": 0,
    "device": "cpu",
}
BUSIEST, GIL, WHOLE = "the busiest thread", "under the GIL", "the whole process"

Figures = dict[str, float]  # microseconds an image


def train(dataset: Path, steps: int) -> None:
    from torchvision.models import get_model

    with (
        Reader(dataset, 16, decoder="gpu", **OPTIONS) as emulated,
        Reader(dataset, 16, **OPTIONS) as on_cpu,
    ):
        model = get_model("resnet18", num_classes=len(emulated.dataset.classes))
        optimizer, differing = torch.optim.SGD(model.parameters(), lr=0.01), 0
        for step, ((images, labels), expected) in enumerate(zip(emulated, on_cpu, strict=True)):
            differing += int((images != expected.images).flatten(1).any(1).sum())
            if step < steps:
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                print(f"step {step}: loss {loss.item():.3f}")
        stats = emulated.stats()
    taken, decoded = stats["gpu_images"], stats["gpu_images"] + stats["cpu_images"]
    print(f"the kernels took {taken} of {decoded}, read-ahead included: {taken / decoded:.1%}")
    print(f"{differing} of {stats['images']} differ from the CPU decoder's")
    if differing:
        raise SystemExit(1)


def repeated(args: argparse.Namespace, folder: Path) -> Path:
    contents = stored_bytes(args.images, folder / "once", "jpg", size=args.size)
    write_both_ways(folder, contents, "jpg", args.samples)
    return folder / "shards"


def serve(dataset: Path, batch_size: int, epochs: int) -> None:
    """Answers each line of input with a round."""
    with Reader(dataset, batch_size, decoder="gpu", drop_last=True, **OPTIONS) as reader:
        reader.stats()  # the self-check needs the kernels
        batches = itertools.chain.from_iterable(itertools.repeat(reader))
        with (
            mock.patch.object(EmulatedGpu, "launch", lambda *arguments: None),
            mock.patch.object(EmulatedGpu, "copy", lambda *arguments: None),
        ):
            for _ in sys.stdin:
                figures = time_batches(itertools.islice(batches, epochs * len(reader)))
                print(json.dumps(figures), flush=True)


def time_batches(batches: Iterator[Batch]) -> Figures:
    before, images = clocks(), sum(len(batch.indices) for batch in batches)
    spent = {key: 1e6 * (now - before.get(key, 0)) / images for key, now in clocks().items()}
    figures = {BUSIEST: 0.0, GIL: spent.pop(GIL), WHOLE: spent.pop(WHOLE)}
    for thread, micros in spent.items():
        name = f"  {thread.name.removeprefix('shardkit-')}"
        figures[name] = max(figures.get(name, 0), micros)
    return figures | {BUSIEST: max(spent.values())}


def clocks() -> dict[Any, float]:
    gil_seconds = ctypes.PYFUNCTYPE(ctypes.c_double)(("gil_seconds", ctypes.pythonapi))
    threads = {
        thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
    }
    return {GIL: gil_seconds(), WHOLE: time.process_time(), **threads}


def time_round(process: subprocess.Popen[str]) -> Figures:
    """Between its rounds it is suspended."""
    process.send_signal(signal.SIGCONT)
    print(file=process.stdin, flush=True)
    figures = json.loads(process.stdout.readline() or sys.exit("A timed process failed."))
    process.send_signal(signal.SIGSTOP)
    return figures


def compare(args: argparse.Namespace, scratch: Path) -> None:
    clock, source = scratch / "gil_clock.so", Path(__file__).with_name("gil_clock.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", clock, "-ldl"], check=True)
    paths = [{}, {"PYTHONPATH": str(args.against)}] if args.against else [{}]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, path in enumerate(paths):
            command = [sys.executable, *sys.argv, f"--run={scratch / str(number)}"]
            environment = os.environ | path | {"LD_PRELOAD": str(clock)}
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(command, env=environment, text=True, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        rounds = [list(map(time_round, processes)) for _ in range(args.rounds + 1)]
    print(f"{args.samples} images at {args.size} px, batches of {args.batch}, {args.rounds} rounds")
    report(*zip(*rounds[1:], strict=True))  # the first touched its memory


def report(ours: tuple[Figures, ...], theirs: tuple[Figures, ...] = ()) -> None:
    """Of several threads with one name, it shows the busiest."""
    print(f"{'us an image':<20}{'this':>8}" + f"{'other':>8}{'this / other':>14}" * bool(theirs))
    for name in ours[-1]:
        line = f"{name:<20}{statistics.median(each[name] for each in ours):>8.2f}"
        if theirs and all(each.get(name) for each in theirs):
            line += f"{statistics.median(each[name] for each in theirs):>8.2f}"
            ratios = [a[name] / b[name] for a, b in zip(ours, theirs, strict=True)]
            line += f"{statistics.median(ratios):>14.2f}  ({min(ratios):.2f}-{max(ratios):.2f})"
        print(line)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--size", type=int, default=256, help="short side of the stored images")
    parser.add_argument("--samples", type=int, default=16384)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--epochs", type=int, default=4, help="in each round")
    parser.add_argument("--train-steps", type=int, default=2)
    parser.add_argument("--against", type=Path, help="a built checkout of another version")
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ[EMULATE] = "1"
    if args.run:
        serve(repeated(args, args.run), args.batch, args.epochs)
        return
    with tempfile.TemporaryDirectory() as scratch:
        pack(args.images, Path(scratch, "packed"), size=args.size, workers=0)
        train(Path(scratch, "packed"), args.train_steps)
        compare(args, Path(scratch))


if __name__ == "__main__":
    main()
