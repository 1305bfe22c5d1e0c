"""A rank's time and memory to plan its first window, after changes of setup within one epoch.

    python scripts/bench/resume.py [--samples 100000000] [--ranks 1024] [--sample-bytes 30000]

It runs the real planner on a dataset's marks, with no files. Every setup stops about half-way
through a window, which leaves the most scattered remainder. With PYTHONPATH set to another version
of shardkit, equal digests show an equal order. Linux only.
"""

import hashlib
import itertools
import time

import numpy as np
from harness import argument_parser, in_new_process, megabytes

from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import Order, Schedule

BUFFER_BYTES, MARK_BYTES = 512 << 20, 4 << 20
STOPS = [(256, 47), (128, 94), (192, 63)]  # batch size and steps: a window and a half


def resume(samples: int, ranks: int, sample_bytes: int, changes: int) -> str:
    marks = np.append(np.arange(0, samples, MARK_BYTES // sample_bytes), samples)
    extents = Extents(marks, marks * sample_bytes)
    history = tuple((Setup(ranks, batch, BUFFER_BYTES), steps) for batch, steps in STOPS[:changes])
    schedule = Schedule(extents, Order(True, 0, False), Setup(ranks, 64, BUFFER_BYTES), ranks // 3)
    started = time.process_time()
    windows = schedule.windows(Position(0, history))
    first = next(windows)
    seconds, peak = time.process_time() - started, megabytes("VmHWM")
    order = np.concatenate([window.samples for window in [first, *itertools.islice(windows, 5)]])
    digest = hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16]
    return f"{seconds:.1f} s of CPU, the process's peak {peak:.0f} MB, order {digest}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--sample-bytes", type=int, default=30_000)
    args = parser.parse_args()
    for changes in (0, 1, 3):
        result = in_new_process(resume, args.samples, args.ranks, args.sample_bytes, changes)
        print(f"{changes} changes: {result}", flush=True)


if __name__ == "__main__":
    main()
