"""Read a dataset that is twice the size of memory, and see what that does to the page cache.

    systemd-run --user --scope -p MemoryMax=1G python scripts/bench/page_cache.py

Run it under a memory limit, as above. Another file is cached first, and stands for everything else
on the machine. TMPDIR must be on a disk. Linux only.
"""

import ctypes
import mmap
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import argument_parser
from synthetic import write_dataset

from shardkit import CenterCrop, Reader
from shardkit.bench.probe.eviction import evict_files
from shardkit.storage.machine import memory_for_cache

SHARD_BYTES = 240_000_000


def cached_share(path: Path) -> float:
    pages = np.memmap(path, mode="r")
    flags = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    address, out = ctypes.c_void_p(pages.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
    ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), out)
    return float((flags & 1).mean())


def trial(dataset: Path, other: Path, choice: str) -> str:
    evict_files(map(str, [*dataset.iterdir(), other]))
    with open(other, "rb") as file:
        while file.read(1 << 20):
            pass
    options = {"crop": CenterCrop(224), "buffer_bytes": 128 << 20, "page_cache": choice}
    with Reader(dataset, 256, shuffle=True, seed=0, **options) as reader:
        times = [time.perf_counter() for _ in reader]
        chosen = reader.stats()["page_cache"]
    rates = [256 * (len(part) - 1) / np.ptp(part) for part in np.array_split(times, 4)]
    return (
        f"{choice} ({chosen}): {cached_share(other):.0%} of the other file is still cached; "
        f"img/s by quarter of the epoch: {', '.join(f'{rate:,.0f}' for rate in rates)}"
    )


def main() -> None:
    argument_parser(__doc__).parse_args()
    memory = memory_for_cache() or 0
    if not 0 < memory < 8 << 30:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = write_dataset(Path(scratch, "dataset"), 2 * memory // SHARD_BYTES + 1, link=False)
        other = Path(scratch, "other")
        other.write_bytes(bytes(memory // 4))
        for choice in ("auto", "keep"):
            print(trial(dataset, other, choice), flush=True)


if __name__ == "__main__":
    main()
