"""The work that a batch gives the GPU, counted in the kernels' host build. It needs no GPU.

    python scripts/bench/gpu_work.py PACKED [--batch 256] [--deit]

It reads one batch of samples four times, each to other random 224 px crops, and prints the largest
of each count. They do not depend on the machine. A kernel that reads Huffman symbols lasts as long
as its slowest thread; the others' time follows their items.
"""

import functools
import operator
import os
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import argument_parser

from shardkit import IMAGENET, Dataset, RandomResizedCrop, Reader
from shardkit.imaging.cuda import EMULATE
from shardkit.imaging.cuda.rounds import RoundRunner
from shardkit.imaging.native import kernel
from shardkit.reading.decode.cuda.direct import GPU_BATCHES_AHEAD

Counts = Counter[str]  # such as "rounds", "idct items" and "entropy slowest"
OF_A_BATCH = "pictures", "rounds", "fallbacks"
OF_A_KERNEL = "items", "symbols", "slowest"
CROP: dict[str, Any] = {"crop": RandomResizedCrop(224, flip=True), "normalize": IMAGENET}


def count_work(dataset: Dataset, **options: Any) -> Counts:
    """With the whole dataset as a batch. Each slot has a thread, whose first batch is counted."""
    run_round, emulate = RoundRunner._round, kernel.emulate
    batches: defaultdict[int, Counts] = defaultdict(Counts)

    def counted_round(runner: RoundRunner, encoded: Any, tasks: Any, *rest: Any) -> np.ndarray:
        counts = batches[threading.get_ident()]
        if counts["pictures"] == len(dataset):  # it is only reading ahead
            return np.zeros(len(tasks))
        statuses = run_round(runner, encoded, tasks, *rest)
        counts.update(pictures=len(statuses), rounds=1, fallbacks=np.count_nonzero(statuses))
        return statuses

    def counted_launch(launch: tuple[int, ...], *rest: Any) -> None:
        name, counts = kernel.GPU_KERNELS[launch[0]][0], batches[threading.get_ident()]
        for what, count in zip(OF_A_KERNEL, emulate(launch, *rest), strict=True):
            counts[f"{name} {what}"] += count

    with (
        mock.patch.dict(os.environ, {EMULATE: "1"}),
        Reader(dataset, len(dataset), seed=0, device="cpu", decoder="gpu", **options) as reader,
    ):
        reader.stats()  # the self-check is not counted
        with (
            mock.patch.object(RoundRunner, "_round", counted_round),
            mock.patch.object(kernel, "emulate", counted_launch),
        ):
            for _ in range(GPU_BATCHES_AHEAD):
                list(reader)
    return functools.reduce(operator.or_, batches.values())


def deit() -> dict[str, Any]:
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return {"augment": create_transform(224, is_training=True, interpolation="bicubic", **options)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--deit", action="store_true", help="DeiT's recipe, and not the crop alone")
    args = parser.parse_args()
    dataset = Dataset(args.dataset)
    chosen = np.sort(np.random.default_rng(0).permutation(len(dataset))[: args.batch])
    counts = count_work(dataset.select(chosen), **(deit() if args.deit else CROP))

    print(", ".join(f"{what}: {counts[what]}" for what in OF_A_BATCH))
    names = [name for name, _ in kernel.GPU_KERNELS if counts[f"{name} items"]]
    rows = {name: [counts[f"{name} {what}"] for what in OF_A_KERNEL] for name in names}
    print(f"{'':<10}" + "".join(f"{what:>14}" for what in OF_A_KERNEL))
    for name, row in [*rows.items(), ("all", np.sum(list(rows.values()), 0))]:
        print(f"{name:<10}" + "".join(f"{count:>14,}" for count in row))


if __name__ == "__main__":
    main()
