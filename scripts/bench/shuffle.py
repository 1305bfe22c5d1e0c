"""How well the reader shuffles a class-sorted source, beside a perfect shuffle.

    python scripts/bench/shuffle.py

It runs the real planner on samples of 30 KB, with the default buffer. A packed dataset's stored
order is a uniform permutation, which is drawn here; "unshuffled" is `pack --no-shuffle`.
"""

import itertools

import numpy as np
from harness import argument_parser

from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.selection import Selection

SAMPLE_BYTES, BUFFER_BYTES, CLASSES, BATCH = 30_000, 512 << 20, 1000, 256


def planned(
    count: int, ranks: int, epoch: int, selection: Selection | None = None, by_class: bool = False
) -> np.ndarray:
    """Sample numbers by rank, step and place in the batch."""
    marks = np.arange(count + 1)
    extents = Extents(marks, marks * SAMPLE_BYTES, by_class)
    setup = Setup(ranks, BATCH, BUFFER_BYTES)
    shares = []
    for rank in range(ranks):
        windows = Schedule(extents, Order(True, 0, True), setup, rank, selection).windows
        own = itertools.takewhile(lambda window: window.epoch == epoch, windows(Position(epoch)))
        shares.append(np.concatenate([window.samples for window in own]))
    return np.reshape(shares, (ranks, -1, BATCH))


def perfect(count: int, ranks: int, epoch: int) -> np.ndarray:
    order = np.random.default_rng(epoch).permutation(count)
    return order[: count - count % (ranks * BATCH)].reshape(ranks, -1, BATCH)


def measure(epochs: list[np.ndarray], labels: np.ndarray) -> tuple[float, float, float]:
    """Classes in a batch; batch-mates that meet again next epoch; samples that keep their rank."""
    classes = np.mean([len(set(labels[batch])) for batch in epochs[0].reshape(-1, BATCH)])
    mates, stayed = [], []
    for before, after in itertools.pairwise(epochs):
        batch_of = np.full(len(labels), -1)
        batch_of[after.ravel()] = np.arange(after.size) // BATCH
        for batch in batch_of[before.reshape(-1, BATCH)]:
            together = np.bincount(batch[batch >= 0])
            mates.append((together * (together - 1)).sum() / (BATCH * (BATCH - 1)))
        stayed += [np.isin(old, new).mean() for old, new in zip(before, after, strict=True)]
    return float(classes), float(np.mean(mates)), float(np.mean(stayed))


def main() -> None:
    argument_parser(__doc__).parse_args()
    print("   samples ranks  order        classes  meet again  same rank")
    for count, ranks in [(5000, 2), (20_000, 8), (200_000, 8), (1_280_000, 8)]:
        ours, ideal = ([plan(count, ranks, e) for e in range(6)] for plan in (planned, perfect))
        in_order = np.arange(count) * CLASSES // count
        packed = np.random.default_rng(99).permutation(in_order)
        rows = [
            ("shardkit", ours, packed),
            ("perfect", ideal, in_order),
            ("unshuffled", [planned(count, ranks, e, by_class=True) for e in range(6)], in_order),
        ]
        for name, epochs, labels in rows:
            classes, mates, stayed = measure(epochs, labels)
            print(f"{count:>10,}{ranks:>6}  {name:<12}{classes:>8.1f}{mates:>12.2%}{stayed:>11.1%}")


if __name__ == "__main__":
    main()
