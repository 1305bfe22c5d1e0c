"""What the reader costs besides decoding: the GIL, a busy main thread, and tiny images.

    python scripts/bench/overhead.py

The datasets are synthetic. One decode thread is used, so that two cores are enough. Linux only.
"""

import io
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
from harness import argument_parser, images_per_second
from PIL import Image
from synthetic import write_dataset

from shardkit import Dataset, RandomResizedCrop, Reader

BATCH, ROUNDS = 256, 5


def rate(reader: Reader, seconds: float = 5) -> float:
    return images_per_second(lambda: sum(len(labels) for _, labels in reader), seconds)


def beside_python(reader: Reader) -> float:
    def spin() -> None:
        while running:
            pass

    running = True
    spinner = threading.Thread(target=spin)
    spinner.start()
    try:
        return rate(reader)
    finally:
        running = False
        spinner.join()


def python_seconds() -> float:
    """User time of every thread that runs Python: no less than the time that they hold the GIL."""
    ours = {t.native_id for t in threading.enumerate() if t.name != "shardkit-decode"}
    return sum(thread.user_time for thread in psutil.Process().threads() if thread.id in ours)


def gil_microseconds(reader: Reader) -> float:
    seconds, images = python_seconds(), reader.stats()["images"]
    rate(reader, 15)
    return (python_seconds() - seconds) / (reader.stats()["images"] - images) * 1e6


def pillow_rate(files: list[bytes]) -> float:
    started = time.perf_counter()
    for data in files:
        Image.open(io.BytesIO(data)).load()
    return len(files) / (time.perf_counter() - started)


def main() -> None:
    argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos, crop = write_dataset(Path(scratch, "photos"), 3), RandomResizedCrop(224, flip=True)
        options = {"shuffle": True, "seed": 0, "threads": 1}
        with Reader(photos, BATCH, crop=crop, device="cpu", **options) as reader:
            rate(reader, 1)
            print(f"GIL held: at most {gil_microseconds(reader):.1f} µs a sample", flush=True)
            shares = [beside_python(reader) / rate(reader) for _ in range(ROUNDS)]
            print(f"Beside a pure-Python thread: {statistics.median(shares):.0%} of the rate alone")

        tiny = Dataset(write_dataset(Path(scratch, "tiny"), 6, side=32, format="png"))
        with Reader(tiny, BATCH, **options) as reader:
            ours = rate(reader)
        pillow = pillow_rate([tiny[i].fields["png"] for i in range(5000)])
        print(f"32 px PNG: {ours:,.0f} img/s a thread, {ours / pillow:.1f} times Pillow's decoding")


if __name__ == "__main__":
    main()
