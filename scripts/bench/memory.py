"""The reader's memory: against its bound, over 50 epochs, and as the dataset grows.

    python scripts/bench/memory.py [--cases ...]

Each measurement runs in a new process, on a synthetic dataset. Linux only.
"""

import itertools
import tempfile
import time
from pathlib import Path

from harness import argument_parser, in_new_process, megabytes
from synthetic import write_dataset

from shardkit import CenterCrop, RandomResizedCrop, Reader
from shardkit.reading.decode.cpu import BATCHES_HELD

BATCH, SIDE = 256, 224
TRAIN = {"shuffle": True, "seed": 0, "crop": RandomResizedCrop(SIDE, flip=True)}
BATCHES_MB = BATCHES_HELD * BATCH * SIDE * SIDE * 3 / 1e6


def against_bound(before: float, buffers: int, readers: int = 1) -> str:
    peak, budget = megabytes("VmHWM") - before, buffers / 1e6 + readers * BATCHES_MB
    return (
        f"peak {peak:.0f} MB; buffers and batches are {budget:.0f} MB, so {peak - budget:+.0f} MB"
    )


def soak(dataset: Path, buffer_bytes: int) -> str:
    before, levels = megabytes("VmRSS"), []
    reader = Reader(dataset, BATCH, buffer_bytes=buffer_bytes, **TRAIN)
    for _ in range(50):
        levels.append(max(megabytes("VmRSS") for _batch in reader))
    growth = levels[-1] / levels[1] - 1
    return f"{against_bound(before, buffer_bytes)}; epoch 2 to 50: {growth:+.2%}"


def side_by_side(small: Path, large: Path) -> str:
    before, buffer_bytes = megabytes("VmRSS"), 128 << 20
    train = Reader(small, BATCH, buffer_bytes=buffer_bytes, **TRAIN)
    validation = Reader(large, BATCH, buffer_bytes=buffer_bytes, crop=CenterCrop(SIDE, resize=256))
    for _ in itertools.chain(train, validation, train, validation):
        pass
    return against_bound(before, 2 * buffer_bytes, readers=2)


def start_up(dataset: Path) -> str:
    started = time.perf_counter()
    batches = iter(Reader(dataset, BATCH, rank=0, world_size=8, threads=2, **TRAIN))
    next(batches)
    seconds = time.perf_counter() - started
    private = max(megabytes("RssAnon") for _ in itertools.islice(batches, 50))
    return f"first batch in {seconds:.2f} s; private memory {private:.0f} MB"


def main() -> None:
    parser = argument_parser(__doc__)
    cases = ["soak", "side-by-side", "growth"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        photos = write_dataset(scratch / "photos", 3, 4000)
        if "soak" in args.cases:
            print("256 px, 128 MiB buffer:", in_new_process(soak, photos, 128 << 20), flush=True)
            tiny = write_dataset(scratch / "tiny", 5, side=32)
            print("32 px, 64 MiB buffer:", in_new_process(soak, tiny, 64 << 20), flush=True)
        if "side-by-side" in args.cases:
            large = write_dataset(scratch / "large", 3, 200, side=2048)
            print(
                "256 px beside 2,048 px:", in_new_process(side_by_side, photos, large), flush=True
            )
        if "growth" in args.cases:
            for shards in (15, 1500):
                dataset = write_dataset(scratch / str(shards), shards)
                print(f"{shards * 8000:,} samples:", in_new_process(start_up, dataset), flush=True)


if __name__ == "__main__":
    main()
