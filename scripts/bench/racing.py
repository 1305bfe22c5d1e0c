"""What the races against a DataLoader share: the same bytes for both sides, and a timed round."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

import shardkit

FORMATS = {"jpg": "jpeg", "png": "png"}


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


def time_round(seconds: float, batches: Iterator[int], cores: int) -> tuple[float, float]:
    """Images a second, and CPU milliseconds an image."""
    take_for(seconds / 3, batches, cores)  # what the loader had made ahead
    started, cpu = time.perf_counter(), cpu_seconds()
    images = take_for(seconds, batches, cores)
    return images / (time.perf_counter() - started), 1000 * (cpu_seconds() - cpu) / images
