"""What selections, weights and mixes cost, and how evenly they are delivered.

    python scripts/bench/choosing.py [scale] [spread]

scale: on 12 million samples, the CPU time and the added peak memory of each operation, and of a
rank's way from there to its first batch. Linux only.
spread: the real planner beside a perfect shuffle, on samples of 30 KB with the default buffer.
For the modelled disk, see the `select` and `mix` cases of disk.py.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import argument_parser, in_new_process, megabytes
from shuffle import BATCH, planned
from synthetic import write_dataset

from shardkit import CenterCrop, Dataset, Reader, mix
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.selection import Choice, Selection

SHARDS, PER_SHARD, RANKS = 1500, 8000, 8

OPERATIONS: dict[str, Callable[[Dataset, np.ndarray, np.ndarray], Dataset]] = {
    "none": lambda dataset, mask, weights: dataset,
    "select": lambda dataset, mask, weights: dataset.select(mask),
    "split": lambda dataset, mask, weights: dataset.split(0.9)[0],
    "split, stratified": lambda dataset, mask, weights: dataset.split(0.9, stratify=True)[0],
    "weighted": lambda dataset, mask, weights: dataset.weighted(weights),
    "mix": lambda dataset, mask, weights: mix([dataset, dataset], [0.7, 0.3]),
}


def cost(folder: Path, operation: str) -> str:
    """The mask and the weights are the caller's, and are not counted."""
    dataset, random = Dataset(folder), np.random.default_rng(0)
    mask, weights = random.random(len(dataset)) < 0.5, random.lognormal(-0.5, 1, len(dataset))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, started, figures = megabytes("VmRSS"), time.process_time(), []

    def note() -> None:
        each = (megabytes("VmHWM") - before) * 1e6 / len(dataset)
        figures.append(f"{time.process_time() - started:>7.2f} s{each:>6.1f} B")

    chosen = OPERATIONS[operation](dataset, mask, weights)
    note()
    options = {"rank": 3, "world_size": RANKS, "buffer_bytes": 16 << 20, "page_cache": "keep"}
    with Reader(chosen, BATCH, shuffle=True, seed=0, crop=CenterCrop(8), **options) as reader:
        next(iter(reader))
        note()
    return "".join(figures)


def scale() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_dataset(Path(scratch, "dataset"), SHARDS, PER_SHARD)
        print(f"{SHARDS * PER_SHARD:,} samples; bytes are per sample")
        print(f"{'':<18}{'the operation':>17}{'to a batch':>17}")
        for operation in OPERATIONS:
            print(f"{operation:<18}{in_new_process(cost, folder, operation)}", flush=True)


def epochs(choices: list[Choice]) -> dict[str, np.ndarray]:
    """Sample numbers by step, rank and place in the batch."""
    selection = Selection(choices)
    ours = planned(selection.count, RANKS, 0, selection).swapaxes(0, 1)
    perfect = np.random.default_rng(0).permutation(ours.ravel()).reshape(ours.shape)
    return {"shardkit": ours, "perfect": perfect}


def deviations(marked: np.ndarray) -> str:
    batches = marked.mean(axis=2)
    stretches = batches[: len(batches) // 20 * 20].reshape(-1, 20, RANKS).mean(axis=1)
    return f"{batches.std():>8.2%}{stretches.std():>8.2%}"


def spread() -> None:
    large, small = 1_000_000, 100_000
    print(
        "A mix: the standard deviation of the smaller side's share, in a batch and in 20 of a rank"
    )
    for share in (0.3, 0.01):
        choices = [Choice(SampleSet(large), 1 - share), Choice(SampleSet(small), share * 10)]
        for name, epoch in epochs(choices).items():
            print(f"{share:>6.0%}  {name:<10}{deviations(epoch >= large)}")
    print("The same for the samples of an append")
    for share in (0.1, 0.001):
        first = round(large * (1 - share))
        for name, epoch in epochs([Choice(SampleSet(large), appended_at=(first,))]).items():
            print(f"{share:>6.1%}  {name:<10}{deviations(epoch >= first)}")
    print("One sample in 1,000 is heavy: its longest absence, and its copies that share a step")
    for weight in (4, 20, 200):
        weights = np.where(np.arange(large) % 1000, 1.0, weight)
        for name, epoch in epochs([Choice(SampleSet(large), weights)]).items():
            steps, heavy = np.nonzero(epoch % 1000 == 0)[0], epoch[epoch % 1000 == 0]
            gaps = [np.diff(steps[heavy == each]) for each in np.unique(heavy)]
            absence = np.mean([max(*each, len(epoch) - each.sum()) for each in gaps]) / len(epoch)
            together = (np.concatenate(gaps) == 0).mean()
            print(f"{weight:>5}x  {name:<10}{absence:>8.1%} of the epoch{together:>8.1%}")


def main() -> None:
    parts = {"scale": scale, "spread": spread}
    parser = argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help="scale, spread, or by default both")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
