"""What the races against a DataLoader share: the same bytes for both sides, and a timed round."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

import shardkit

FORMATS = {"jpg": "jpeg", "png": "png"}
LEADS_HEADING = f"{'case':<14}{'loader':<18}{'img/s':>8}{'CPU ms':>8}{'lead':>7}{'by CPU':>8}"

Round = tuple[float, float]  # images a second, and CPU milliseconds an image


def write_files(folder: Path, contents: Iterable[bytes], extension: str) -> Path:
    for number, data in enumerate(contents):
        path = folder / str(number % 10) / f"{number}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder


def stored_bytes(source: Path, dataset: Path, extension: str, **options: Any) -> list[bytes]:
    shardkit.pack(source, dataset, workers=0, format=FORMATS[extension], **options)
    return [sample.fields[extension] for sample in shardkit.Dataset(dataset)]


def write_both_ways(folder: Path, contents: list[bytes], extension: str, count: int) -> None:
    """`count` pictures, with the same bytes in `files` and in `shards`."""
    repeated = itertools.islice(itertools.cycle(contents), count)
    files = write_files(folder / "files", repeated, extension)
    if {*stored_bytes(files, folder / "shards", extension, size=0)} - {*contents}:
        sys.exit("Packing changed the resized files, so the race would not be fair.")


def cpu_seconds() -> float:
    """Of this process and its workers, with those that have ended."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(each.cpu_times()[:4]) for each in processes)


def take_for(seconds: float, batches: Iterator[int], cores: int) -> int:
    """Whole turns of the workers, as their batches arrive together."""
    images, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        images += sum(itertools.islice(batches, cores))
    return images


def time_round(seconds: float, batches: Iterator[int], cores: int) -> Round:
    take_for(seconds / 3, batches, cores)  # what the loader had made ahead
    started, cpu = time.perf_counter(), cpu_seconds()
    images = take_for(seconds, batches, cores)
    return images / (time.perf_counter() - started), 1000 * (cpu_seconds() - cpu) / images


def print_leads(title: str, runs: dict[str, list[Round]]) -> None:
    """Each loader's medians, and the first one's lead over it by the clock and by CPU time."""
    medians = {name: list(map(statistics.median, zip(*runs[name], strict=True))) for name in runs}
    our_rate, our_cost = next(iter(medians.values()))
    for name, (rate, cost) in medians.items():
        lead = f"{our_rate / rate:>7.2f}{cost / our_cost:>8.2f}"
        print(f"{title:<14}{name:<18}{rate:>8,.0f}{cost:>8.3f}{lead}", flush=True)


def print_against_dataloader(rounds: list[dict[str, Round]], workers: int) -> None:
    """A line of JSON for each loader, which is compared with "DataLoader" round by round."""
    for name in rounds[0]:
        ratios = [each[name][0] / each["DataLoader"][0] for each in rounds]
        result = {
            "loader": name,
            "workers": workers,
            "images_per_second": round(statistics.median(each[name][0] for each in rounds)),
            "cpu_ms_per_image": round(statistics.median(each[name][1] for each in rounds), 2),
            "against_dataloader": round(statistics.median(ratios), 2),
            "each_round": [round(ratio, 2) for ratio in ratios],
        }
        print(json.dumps(result))
