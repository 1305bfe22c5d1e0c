"""Time `Reader` against a server on loopback, with and without a delay before each answer.

    python scripts/bench/remote.py [--scheme s3] [--delay-ms 50] [--buffer-mib 512] [--ordered]

The server is the tests' file server, in a process of its own on the same cores; it answers S3's
ranged reads too. Each trial is a new process that reads one epoch of 224-pixel random crops. The
trials take turns, and their medians are compared.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import synthetic
from harness import argument_parser, in_new_process

from shardkit import RandomResizedCrop, Reader

sys.path.append(str(Path(__file__).parents[2] / "tests"))


def trial(location: str, options: dict[str, Any]) -> tuple[float, float, float]:
    """Images a second after the first batch, the seconds until that batch, and the peak MiB."""
    started = time.perf_counter()
    with Reader(location, 256, crop=RandomResizedCrop(224, flip=True), **options) as reader:
        batches = iter(reader)
        next(batches)
        first = time.perf_counter()
        rate = sum(len(batch.labels) for batch in batches) / (time.perf_counter() - first)
    return rate, first - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    from support.servers import Front, files

    parser = argument_parser(__doc__)
    parser.add_argument("--scheme", choices=["s3", "http"], default="s3")
    parser.add_argument("--delay-ms", type=float, default=50)
    parser.add_argument("--buffer-mib", type=int, default=512)
    parser.add_argument("--ordered", action="store_true", help="do not shuffle")
    parser.add_argument("--shards", type=int, default=4, help="of 6,000 images each")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    with tempfile.TemporaryDirectory() as root, Front(files(Path(root))) as server:
        folder = synthetic.write_dataset(Path(root, "bucket/set"), args.shards, 6000)
        local = {"shuffle": not args.ordered, "seed": 0, "buffer_bytes": args.buffer_mib << 20}
        url, remote = f"{server.url}/bucket/set", dict(local)
        if args.scheme == "s3":
            url = "s3://bucket/set"
            remote["storage_options"] = {"endpoint_url": server.url, "key": "a", "secret": "b"}
        cases = {
            "local files": (0.0, str(folder), local),
            "no delay": (0.0, url, remote),
            f"{args.delay_ms:g} ms": (args.delay_ms / 1000, url, remote),
        }
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
        for _ in range(args.repeats):
            for name, (server.delay, *arguments) in cases.items():
                results[name].append(in_new_process(trial, *arguments))

    medians = {
        name: list(map(statistics.median, zip(*r, strict=True))) for name, r in results.items()
    }
    for name, (rate, first, peak) in medians.items():
        rates = ", ".join(f"{each[0]:,.0f}" for each in results[name])
        print(
            f"{name:12} {rate / medians['local files'][0]:4.0%} of local  {rate:7,.0f} images/s "
            f"({rates})  first batch {first:.2f} s  peak {peak:,.0f} MiB"
        )


if __name__ == "__main__":
    main()
