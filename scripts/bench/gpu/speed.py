"""Images a second from each loader, alone and feeding ResNet-50."""

import contextlib
import importlib
import itertools
import time
from collections.abc import Callable, Iterator

import torch
from bench.gpu import loaders
from bench.gpu.bench import Bench
from bench.gpu.report import Result
from torch import Tensor
from torchvision import transforms
from torchvision.models import get_model

from shardkit.bench.recipes.standard import STANDARD

Loader = Callable[[Bench, int], loaders.Batches]

_MOST_WAITING, _IMAGES_PER_S_ON_AN_H100, _TIMES_DALI = 0.01, 100_000, 2


def time_gpu_decoder(bench: Bench) -> Iterator[Result]:
    yield (alone := _alone(bench, "shardkit", loaders.shardkit_gpu))
    share = alone.figures["images_per_s"] / _IMAGES_PER_S_ON_AN_H100
    yield _aim("100,000 images/s, on an H100", share >= 1, share)
    yield (training := _training(bench, "shardkit", loaders.shardkit_gpu))
    waiting = training.figures["waiting"]
    yield _aim("the step waits under 1%", waiting < _MOST_WAITING, waiting)


def compare_with_dali(bench: Bench) -> Iterator[Result]:
    try:
        importlib.import_module("nvidia.dali")
    except ImportError as error:
        yield Result("DALI", "skip", {"because": repr(error)})
        return
    ours = _alone(bench, "shardkit", loaders.shardkit_gpu)  # again, to be measured side by side
    for result in _peer(bench, "DALI", loaders.dali):
        yield result
        if theirs := result.figures.get("images_per_s"):
            ratio = ours.figures["images_per_s"] / theirs
            yield _aim("twice DALI", ratio >= _TIMES_DALI, ratio)


def time_other_loaders(bench: Bench) -> Iterator[Result]:
    for measure in (_alone, _training):
        yield measure(bench, "shardkit on the CPU", loaders.shardkit_cpu)
    yield from _peer(bench, "torchvision", loaders.torchvision_cuda)


def time_recipes(bench: Bench) -> Iterator[Result]:
    """Whole training recipes, from stored pictures to normalised views on the device."""
    for name, views in STANDARD.items():
        figures, dataset = {}, bench.small if name == "cifar" else bench.typical
        for decoder in ("gpu", "cpu"):
            options = {"decoder": decoder, "drop_last": True, "views": views(transforms)}
            with bench.reader(dataset, bench.training_batch, **options) as reader:
                batches = (images[0] for _ in itertools.count() for images, _ in reader)
                rate = _rate(bench, batches, lambda images: None, 0.5)
                figures[f"{decoder}_images_per_s"] = round(rate)
                figures[f"{decoder}_device_mb"] = reader.stats()["device_bytes"] >> 20
        yield Result(name, "-", figures)


def _peer(bench: Bench, name: str, load: Loader) -> Iterator[Result]:
    try:
        for measure in (_alone, _training):
            yield measure(bench, name, load)
    except Exception as error:  # no fault of shardkit's
        yield Result(name, "skip", {"because": repr(error)})


def _alone(bench: Bench, name: str, load: Loader) -> Result:
    with contextlib.closing(load(bench, bench.batch)) as batches:
        rate = _rate(bench, batches, lambda images: None)
    return Result(f"{name}, alone", "-", {"images_per_s": round(rate)})


def _training(bench: Bench, name: str, load: Loader) -> Result:
    step = _training_step(bench)
    shape = bench.training_batch, bench.side, bench.side, 3
    resident = itertools.repeat(torch.randn(shape, device=bench.device).permute(0, 3, 1, 2))
    _rate(bench, resident, step, 0.5)  # cuDNN chooses its kernels, and the clocks settle
    unfed = _rate(bench, resident, step)  # each time, as a GPU slows when it warms
    with contextlib.closing(load(bench, bench.training_batch)) as batches:
        fed = _rate(bench, batches, step)
        waiting = _waiting(bench, batches, step)
    figures = {
        "with_resnet50": round(fed),
        "resnet50_without_a_loader": round(unfed),
        "slowdown": round(1 - fed / unfed, 4),  # waiting, and sharing the GPU with decoding
        "waiting": round(waiting, 4),
    }
    return Result(f"{name}, feeding ResNet-50", "-", figures)


def _aim(name: str, met: bool, ratio: float) -> Result:
    return Result(name, "met" if met else "missed", {"ratio": round(ratio, 4)})


def _rate(
    bench: Bench, batches: Iterator[Tensor], use: Callable[[Tensor], None], length: float = 1
) -> float:
    """Images a second, over `length` times the usual time."""

    def run(seconds: float) -> float:
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            use(images := next(batches))
            count += len(images)
        bench.synchronize()
        return count / (time.perf_counter() - started)

    use(next(batches))
    run(length * bench.seconds / 5)  # uses up what was loaded ahead
    return run(length * bench.seconds)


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
