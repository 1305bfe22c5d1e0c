"""What the interval between restart markers costs in bytes, and in the CPU decoder's time.

    python scripts/bench/restart.py IMAGES [--size 256] [--against CHECKOUT]

IMAGES is any folder of images. Each is scaled to a short side of `--size`, up if need be, and
encoded as `pack` does. One thread checks, decodes and resizes it to a crop of 224 px. The intervals
take turns every few images, and each turn counts with its least processor time of all rounds.
`--against` names a built checkout of another version, whose kernel is timed as well. Ratios are to
the first line of the table. Linux only.
"""

import importlib.util
import threading
import time
import zlib
from pathlib import Path
from types import ModuleType

import numpy as np
from harness import argument_parser
from PIL import Image
from repeat import find_images

from shardkit import CenterCrop, RandomResizedCrop
from shardkit.format.record import Codec
from shardkit.imaging import native
from shardkit.imaging.augment.programs import Output, plain_programs
from shardkit.imaging.convert import encode
from shardkit.imaging.levels import Levels
from shardkit.imaging.tasks import TASK

CROPS = {"random": RandomResizedCrop(224, flip=True), "centre": CenterCrop(224, resize=256)}
TURN = 8  # images


class Worker:
    """A kernel's thread, which keeps its tables and memory from turn to turn as a reader's does."""

    def __init__(self, kernel: ModuleType) -> None:
        self.queue = kernel.Queue()
        (thread := threading.Thread(target=self.queue.work, daemon=True)).start()
        self.clock = time.pthread_getcpuclockid(thread.ident)


class Decoding:
    """One kernel, on the pictures with one interval."""

    def __init__(self, worker: Worker, pictures: list[np.ndarray], mcus: int | None) -> None:
        self._worker = worker
        files = [encode(picture, "jpeg", 90, mcus) for picture in pictures]
        self.data = np.frombuffer(b"".join(files), np.uint8)
        self._tasks = tasks = np.zeros(len(files), TASK)
        tasks["size"] = tasks["image_size"] = [len(file) for file in files]
        tasks["start"] = tasks["size"].cumsum() - tasks["size"]
        tasks["checksum"], tasks["codec"] = [zlib.crc32(file) for file in files], Codec.JPEG
        tasks["height"], tasks["width"] = np.array([each.shape[:2] for each in pictures]).T

    def seconds(self, rows: slice, output: Output) -> float:
        worker, started = self._worker, time.clock_gettime(self._worker.clock)
        job = worker.queue.submit(self.data, self._tasks[rows].tobytes(), (output.for_kernel(),))
        assert job.wait(60) and not job.failure()
        return time.clock_gettime(worker.clock) - started


def scaled(path: Path, size: int) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    sides = [side * size // min(image.size) for side in image.size]
    return np.asarray(image.resize(sides, Image.Resampling.BICUBIC))


def kernel_of(checkout: Path) -> ModuleType:
    name = Path(native.kernel.__file__).name
    spec = importlib.util.spec_from_file_location("_kernel", checkout / "shardkit/imaging" / name)
    return importlib.util.module_from_spec(spec)


def microseconds(
    decodings: list[Decoding], pictures: list[np.ndarray], crop: str, rounds: int
) -> np.ndarray:
    """For an image, by each of `decodings`. All must give the same pixels."""
    heights, widths = np.array([each.shape[:2] for each in pictures]).T
    random = np.random.default_rng(0)
    views = CROPS[crop].views(
        widths, heights, lambda rows, n: random.random((*np.shape(n), len(rows)))
    )
    programs, starts = plain_programs(views, "bilinear"), range(0, len(pictures), TURN)
    seconds = np.zeros((rounds, len(starts), len(decodings)))
    for each_round in seconds:
        for turn, start in zip(each_round, starts, strict=True):
            rows, checksums = slice(start, start + TURN), set()
            output = Output.in_new_memory(programs[rows], Levels())
            for number in random.permutation(len(decodings)):
                output.values[:] = 0
                turn[number] = decodings[number].seconds(rows, output)
                checksums.add(native.crc32(output.values.data))
            assert len(checksums) == 1, "the pixels differ"
    return seconds.min(0).sum(0) * 1e6 / len(pictures)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--size", type=int, default=256, help="short side of the stored images")
    parser.add_argument("--mcus", type=int, nargs="*", default=[8, 4, 3, 2], help="the intervals")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--against", type=Path, help="a built checkout of another version")
    args = parser.parse_args()
    pictures = [scaled(path, args.size) for path in find_images(args.images)]
    workers = {"other": Worker(kernel_of(args.against))} if args.against else {}
    decodings = {
        f"{name}, {mcus or 'a row'}": Decoding(worker, pictures, mcus)
        for name, worker in (workers | {"this": Worker(native.kernel)}).items()
        for mcus in [None, *args.mcus]
    }
    columns = {"bytes": [len(each.data) / len(pictures) for each in decodings.values()]}
    for crop in CROPS:
        columns[f"µs, {crop}"] = microseconds([*decodings.values()], pictures, crop, args.rounds)
    print(f"{len(pictures)} images at {args.size} px, {args.rounds} rounds")
    print(f"{'version, MCUs':<14}" + "".join(f"{title:>18}" for title in columns))
    for row, name in enumerate(decodings):
        cells = (f"{each[row]:>11,.0f}{each[row] / each[0]:>7.3f}" for each in columns.values())
        print(f"{name:<14}" + "".join(cells))


if __name__ == "__main__":
    main()
