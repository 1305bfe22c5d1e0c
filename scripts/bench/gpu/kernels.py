"""Each kernel's time for a batch."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from bench.gpu import loaders
from bench.gpu.bench import Bench
from bench.gpu.report import Result
from torchvision import transforms

from shardkit.bench.recipes.standard import deit
from shardkit.imaging.cuda import gpu
from shardkit.imaging.cuda.rounds import RoundRunner
from shardkit.imaging.native import kernel

_BATCHES = 10


def time_kernels(bench: Bench) -> Iterator[Result]:
    def cases() -> Iterator[tuple[str, loaders.Batches]]:
        for side, dataset in ((bench.stored, bench.typical), (2 * bench.stored, bench.doubled)):
            yield f"{side} px shards", loaders.shardkit_gpu(bench, bench.batch, dataset=dataset)
        yield "DeiT's recipe", loaders.shardkit_gpu(bench, bench.batch, views=deit(transforms))

    for name, batches in cases():
        times = _milliseconds(bench, batches)
        figures = {
            name: round(ms, 3) for name, ms in (times | {"all": sum(times.values())}).items()
        }
        yield Result(f"{name}, ms for {bench.batch} images", "-", figures)


def _milliseconds(bench: Bench, batches: loaders.Batches) -> dict[str, float]:
    """The mean for a batch, with one batch on the device at a time."""
    launch, decode, alone = gpu.Gpu.launch, RoundRunner.decode, threading.Lock()
    marks: list[tuple[str, Any, Any]] = []
    counts: list[int] = []

    def timed_launch(device: gpu.Gpu, what: gpu.Launch, *memory: Any) -> None:
        bench.sleep(0.01)  # lets the host get ahead, or its own time would be measured
        before = bench.timestamp()
        launch(device, what, *memory)
        marks.append((kernel.GPU_KERNELS[what[0]][0], before, bench.timestamp()))

    def decode_alone(runner: RoundRunner, encoded: Any, tasks: Any, *rest: Any) -> Any:
        with alone:
            counts.append(len(tasks))
            return decode(runner, encoded, tasks, *rest)

    with (
        mock.patch.object(gpu.Gpu, "launch", timed_launch),
        mock.patch.object(RoundRunner, "decode", decode_alone),
        contextlib.closing(batches),
    ):
        next(batches)
        with alone:
            marks.clear()
            counts.clear()
        for _ in itertools.islice(batches, _BATCHES):
            pass
    bench.synchronize()
    times = {name: 0.0 for name, _ in kernel.GPU_KERNELS}
    for name, before, after in marks:
        times[name] += before.elapsed_time(after) * bench.batch / sum(counts)
    return times
