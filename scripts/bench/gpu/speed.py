"""Images a second from each loader, alone and feeding ResNet-50."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from bench.gpu import loaders
from bench.gpu.bench import Bench, Result
from torch import Tensor
from torchvision import transforms
from torchvision.models import get_model

from shardkit.bench.recipes.standard import STANDARD
from shardkit.imaging.cuda import gpu
from shardkit.imaging.cuda.rounds import RoundRunner
from shardkit.imaging.native import kernel

_MOST_WAITING, _IMAGES_PER_S_ON_AN_H100, _TIMES_DALI = 0.01, 100_000, 2


def time_kernels(bench: Bench) -> Iterator[Result]:
    """Each kernel's time for a batch, with one round on the device at a time."""
    launch, decode, alone = gpu.Gpu.launch, RoundRunner.decode, threading.Lock()
    marks: list[tuple[int, int, Any, Any]] = []

    def timed_launch(device: gpu.Gpu, what: gpu.Launch, *memory: Any) -> None:
        number, _, count, _ = what
        if not number:  # a round's first: let the host get ahead, or its launches would be timed
            bench.sleep(0.01)
        before = bench.timestamp()
        launch(device, what, *memory)
        marks.append((number, count, before, bench.timestamp()))

    def decode_alone(*arguments: Any) -> Any:
        with alone:
            return decode(*arguments)

    with (
        mock.patch.object(gpu.Gpu, "launch", timed_launch),
        mock.patch.object(RoundRunner, "decode", decode_alone),
        contextlib.closing(loaders.shardkit_gpu(bench, bench.batch)) as batches,
    ):
        next(batches)
        with alone:
            marks.clear()
        for _ in itertools.islice(batches, 20):
            pass
    bench.synchronize()
    images = sum(count for number, count, _, _ in marks if not number)
    times = {name: 0.0 for name, _ in kernel.GPU_KERNELS}
    for number, _, before, after in marks:
        times[kernel.GPU_KERNELS[number][0]] += before.elapsed_time(after) * bench.batch / images
    times["all"] = sum(times.values())
    yield Result(f"ms for {bench.batch} images", "-", {k: round(ms, 3) for k, ms in times.items()})


def time_recipes(bench: Bench) -> Iterator[Result]:
    """Whole training recipes, from stored JPEGs to normalised views on the device."""
    for name, views in STANDARD.items():
        figures = {}
        for decoder in ("gpu", "cpu"):
            options = {"decoder": decoder, "drop_last": True, "views": views(transforms)}
            with bench.reader(bench.typical, bench.training_batch, **options) as reader:
                batches = (images[0] for _ in itertools.count() for images, _ in reader)
                figures[f"{decoder}_images_per_s"] = round(_rate(bench, batches, lambda _: None))
                figures[f"{decoder}_device_mb"] = reader.stats()["device_bytes"] >> 20
        yield Result(name, "-", figures)


def check_speed(bench: Bench) -> Iterator[Result]:
    step = _training_step(bench)
    shape = bench.training_batch, bench.side, bench.side, 3
    resident = itertools.repeat(torch.randn(shape, device=bench.device).permute(0, 3, 1, 2))
    _rate(bench, resident, step)  # cuDNN chooses its kernels, and the clocks settle
    rates = {}
    for name, load in loaders.available().items():
        try:
            with contextlib.closing(load(bench, bench.batch)) as batches:
                rates[name] = _rate(bench, batches, lambda images: None)
            unfed = _rate(bench, resident, step)  # each time, as a GPU slows when it warms
            with contextlib.closing(load(bench, bench.training_batch)) as batches:
                fed = _rate(bench, batches, step)
                waiting = _waiting(bench, batches, step)
        except Exception as error:
            if name.startswith("shardkit"):
                raise
            yield Result(name, "-", {"error": repr(error)})
            continue
        figures = {
            "images_per_s": round(rates[name]),
            "with_resnet50": round(fed),
            "resnet50_without_a_loader": round(unfed),
            "slowdown": round(1 - fed / unfed, 4),  # waiting, and sharing the GPU with decoding
            "waiting": round(waiting, 4),
        }
        yield Result(name, "-", figures)
        if name == "shardkit":
            share = rates[name] / _IMAGES_PER_S_ON_AN_H100
            yield _aim("100,000 images/s, on an H100", share >= 1, share)
            yield _aim("the step waits under 1%", waiting < _MOST_WAITING, waiting)
    if "DALI" in rates:
        ratio = rates["shardkit"] / rates["DALI"]
        yield _aim("twice DALI", ratio >= _TIMES_DALI, ratio)


def _aim(name: str, met: bool, ratio: float) -> Result:
    return Result(name, "met" if met else "missed", {"ratio": round(ratio, 4)})


def _rate(bench: Bench, batches: Iterator[Tensor], use: Callable[[Tensor], None]) -> float:
    def run(seconds: float) -> float:
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            use(images := next(batches))
            count += len(images)
        bench.synchronize()
        return count / (time.perf_counter() - started)

    use(next(batches))
    run(bench.seconds / 5)  # uses up what was loaded ahead
    return run(bench.seconds)


def _waiting(bench: Bench, batches: Iterator[Tensor], step: Callable[[Tensor], None]) -> float:
    """The share of time, on the training stream's own clock, that lies between steps."""
    marks, started = [], time.perf_counter()
    while time.perf_counter() - started < bench.seconds / 2:
        asked = bench.timestamp()
        images = next(batches)
        marks.append((asked, bench.timestamp()))
        step(images)
    end = bench.timestamp()
    bench.synchronize()
    between: float = sum(asked.elapsed_time(got) for asked, got in marks)
    return between / marks[0][0].elapsed_time(end)


def _training_step(bench: Bench) -> Callable[[Tensor], None]:
    torch.backends.cudnn.benchmark = True
    model = get_model(bench.model).to(bench.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    labels = torch.arange(bench.training_batch, device=bench.device)

    def step(images: Tensor) -> None:
        bench.before_step()
        with torch.autocast(bench.device.type, torch.float16, bench.device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step
