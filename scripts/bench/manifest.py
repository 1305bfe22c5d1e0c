"""Open a dataset whose manifest lists a million shards, and report the time and the memory.

Only the manifest is real: the index is a sparse file of the right size, and there are no shards.
Each opening runs in a new process. Linux only.

    python scripts/bench/manifest.py
"""

import tempfile
import time
from pathlib import Path

from harness import argument_parser, in_new_process, megabytes

from shardkit import Dataset
from shardkit.format.manifest import MANIFEST_NAME, IndexSummary, Manifest, Shard
from shardkit.format.sections import INDEX_NAME, section_ends


def write(folder: Path, count: int) -> None:
    shards = [
        Shard(f"shard-{n:06d}.tar", 8000 + n % 999, (256 << 20) + 512 * n, 4_021_661_486)
        for n in range(count)
    ]
    summary = IndexSummary("0" * 64, 0, 2, 0, 256, 256, 256, 256, 256 * 256, 0)
    manifest = Manifest(shards, summary, [], ["jpg"], shuffled=True, skipped=0, origin={})
    (folder / MANIFEST_NAME).write_bytes(manifest.encode())
    with open(folder / INDEX_NAME, "wb") as index:
        index.truncate(section_ends(manifest)[-1])


def measure(folder: Path) -> str:
    before, started, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
    dataset = Dataset(folder)
    return (
        f"{len(dataset):,} samples: {time.perf_counter() - started:.2f} s "
        f"({time.process_time() - cpu:.2f} s of CPU), {megabytes('VmHWM') - before:.0f} MB at the "
        f"peak, {megabytes('VmRSS') - before:.0f} MB afterwards"
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--shards", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write, Path(scratch), args.shards)
        for _ in range(args.runs):
            print(in_new_process(measure, Path(scratch)))


if __name__ == "__main__":
    main()
