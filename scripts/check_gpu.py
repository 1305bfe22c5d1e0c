"""Check shardkit on a GPU: pixels, kernels, speed, races and memory. Offline, without Ray.

    pip install -e '.[cuda13]' torchvision timm nvidia-ml-py    # and DALI, to compare with it
    python scripts/check_gpu.py [--device N] [--only PART ...] [--json FILE] [--time-limit SECONDS]

For a machine that cannot install or compile anything, see scripts/bundle_gpu_check.py.

    pixels   every filter, type, crop and recipe equals the CPU's; no other device has a context
    kernels  each kernel's time for a batch
    speed    the GPU decoder's images/s, alone and feeding ResNet-50
    races    as `pixels`, with each stream asleep in turn
    dali     as `speed`, for DALI with its defaults, which do not interpolate chroma
    memory   the reader's, PyTorch's and NVML's figures stay flat, and fall after close()
    recipes  images/s and device memory for common training recipes, with each decoder
    others   as `speed`, for the CPU decoder and torchvision's CUDA decoder

The aims for speed are 100,000 images/s on an H100, twice DALI, and a training step that waits under
1% of the time. The JSON is replaced after each result, so a kill leaves it whole. Its `verdict` is
`passed`, `failed` or `incomplete`.

The most important parts run first, and one that fails, crashes or hangs does not stop the others.
It exits with 1 if a part fails or the time runs out. The aims for speed are reported as met or
missed, and do not fail. `--rehearse` runs the same code briefly on a simulated GPU, and its figures
mean nothing.
"""

import argparse
import contextlib
import math
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from bench.gpu.report import Report
from bench.gpu.supervisor import CannotRun, Part, supervise

if TYPE_CHECKING:
    from bench.gpu.bench import Bench

# The most important first. Each is a function that takes the `Bench` and yields `Result`s, and it
# counts as hung after `--patience` without one. bundle_gpu_check.py must list what it imports.
PARTS = [
    Part("pixels", "bench.gpu.pixels:check_pixels"),
    Part("kernels", "bench.gpu.kernels:time_kernels"),
    Part("speed", "bench.gpu.speed:time_gpu_decoder"),
    Part("races", "bench.gpu.pixels:check_races"),
    Part("dali", "bench.gpu.speed:compare_with_dali", runs_peers=True),
    Part("memory", "bench.gpu.memory:check_memory"),
    Part("recipes", "bench.gpu.speed:time_recipes"),
    Part("others", "bench.gpu.speed:time_other_loaders", runs_peers=True),
]


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, names = parser.add_argument, [part.name for part in PARTS]
    add("--device", type=int, help="by default the last, to see that 0 is spared")
    add("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    add("--images", type=Path, help="a folder of your own, for made-up ones")
    add("--json", type=Path, help="also write the results to this file, as they come")
    add("--time-limit", type=seconds, default=math.inf, help="stop after so many seconds")
    add(
        "--patience", type=seconds, default=120, help="a part has hung after so many silent seconds"
    )
    add("--rehearse", action="store_true")
    return parser


def main() -> int:
    parser = argument_parser()
    options = parser.parse_args()
    path = options.json
    if path and path.exists() and not path.is_file():
        parser.error(f"--json replaces its file again and again, and {path} is not a plain file.")
    parts = [part for part in PARTS if part.name in options.only]
    try:
        report = Report([part.name for part in parts], path and path.resolve())
    except OSError as error:
        parser.error(f"Cannot write {path}: {error.strerror}.")

    def open_bench() -> "Bench":
        from bench.gpu.bench import Bench, Rehearsal

        kind = Rehearsal if options.rehearse else Bench
        # A folder for each worker: the one before may have died while it wrote a dataset.
        return kind(Path(tempfile.mkdtemp(dir=scratch)), options.device, options.images)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.suppress(KeyboardInterrupt),
    ):
        try:
            supervise(parts, open_bench, report, options.time_limit, options.patience)
        except CannotRun as error:
            parser.error(str(error))
    print(report.summary())
    return 0 if report.verdict == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
