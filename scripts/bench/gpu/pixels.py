"""Batches against the CPU reader's: as they come, and with each stream held up in turn."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from bench.gpu.bench import Bench
from bench.gpu.report import Result, checked
from torchvision import transforms

from shardkit import (
    IMAGENET,
    Batch,
    Buckets,
    CenterCrop,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    augment,
    bucket_shapes,
)
from shardkit.bench.recipes.standard import STANDARD
from shardkit.imaging.geometry import INTERPOLATIONS

_BATCHES = 12  # of the assorted pictures: enough to use each buffer again several times


def check_pixels(bench: Bench) -> Iterator[Result]:
    side = bench.side
    train = RandomResizedCrop(side, flip=True)
    yield _compare(bench, "as packed", bench.typical, decoder="gpu", crop=train, limit=_BATCHES)
    cases: dict[str, dict[str, Any]] = {
        name: {"crop": RandomResizedCrop(side, flip=True, interpolation=name)}
        for name in INTERPOLATIONS
    }
    for dtype in ("float32", "float16", "bfloat16"):
        cases[dtype] = {"crop": train, "normalize": IMAGENET, "dtype": dtype}
    cases["resized, then cut"] = {"crop": CenterCrop(side, resize=bench.stored)}
    cases["padded"] = {"crop": CenterCrop(side)}
    cases["stored sizes"] = {"gpu_bytes": 1 << 30}
    cases["small budget"] = {"crop": train, "gpu_bytes": bench.small_budget, "least_on_gpu": 0.5}
    for name, options in cases.items():
        yield _compare(bench, name, bench.assorted, decoder="gpu", **options)
    for name, views in STANDARD.items():
        yield _compare(bench, name, bench.typical, decoder="gpu", views=views(transforms), limit=2)
    yield _compare(bench, "PNG", bench.lossless, least_on_gpu=0, decoder="gpu", crop=train)
    cifar = RandomCrop(32, padding=4, padding_mode="reflect", flip=True)
    recipe = [cifar, augment.TrivialAugmentWide(), augment.RandomErasing(value="random")]
    yield _compare(
        bench,
        "small PNGs",
        bench.small,
        decoder="gpu",
        augment=recipe,
        normalize=IMAGENET,
        limit=_BATCHES,
    )
    geometry = {"crop": Buckets(bucket_shapes(side * side, 8)), "masks": True, "boxes": True}
    yield _compare(bench, "buckets, masks and boxes", bench.annotated, decoder="gpu", **geometry)
    for name, options in _cpu_cases().items():
        yield _compare(bench, name, bench.assorted, least_on_gpu=0, crop=train, **options)
    in_use = bench.devices_in_use()
    yield checked("no context on another device", in_use == [bench.index], devices=in_use)


def check_races(bench: Bench) -> Iterator[Result]:
    def hold_loop(reader: Reader) -> None:
        bench.sleep()

    def hold_side(reader: Reader) -> None:
        for slot in reader._engine.running_pipeline().decoder.slots:
            slot.submit(bench.sleep)

    # The small budget mixes pictures from the GPU and the CPU in each batch.
    decoders = {
        "GPU decoder": {"decoder": "gpu", "gpu_bytes": bench.small_budget, "least_on_gpu": 0.5},
        **_cpu_cases(),
    }
    for name, options in decoders.items():
        options = {"crop": RandomResizedCrop(bench.side), "least_on_gpu": 0, **options}
        for held, hold, stream in (
            ("the default stream", hold_loop, contextlib.nullcontext()),
            ("the loop's own stream", hold_loop, bench.other_stream()),
            ("the side streams", hold_side, contextlib.nullcontext()),
        ):
            with stream:
                result = _compare(bench, f"{name}, {held} asleep", bench.assorted, hold, **options)
            yield result


def _cpu_cases() -> dict[str, dict[str, Any]]:
    return {
        "CPU decoder": {"decoder": "cpu", "normalize": IMAGENET},
        "transform": {"decoder": "auto", "transform": transforms.PILToTensor(), "threads": 2},
    }


def _tensors(batch: Batch) -> list[torch.Tensor]:
    parts = batch.images, batch.masks, batch.boxes, batch.box_labels
    return [tensor for part in parts if part is not None for tensor in part]


def _compare(
    bench: Bench,
    name: str,
    dataset: Path,
    disturb: Callable[[Reader], None] = lambda reader: None,
    *,
    decoder: str,
    least_on_gpu: float = 0.9,
    limit: int | None = None,
    **options: Any,
) -> Result:
    batch = max(bench.assorted_count // _BATCHES, 2)
    with bench.reader(dataset, batch, device="cpu", **options) as reader:
        expected = list(itertools.islice(reader, limit))
    found = []
    with bench.reader(dataset, batch, decoder=decoder, **options) as reader:
        # Nothing here waits for the device, as in a training loop.
        for each in itertools.islice(reader, limit):
            found.append(each)
            disturb(reader)
        stats = reader.stats()
    bench.synchronize()

    same_samples, differing = True, 0
    for ours, theirs in zip(found, expected, strict=True):
        same_samples &= torch.equal(ours.indices, theirs.indices)
        same_samples &= torch.equal(ours.labels.cpu(), theirs.labels)
        for mine, other in zip(_tensors(ours), _tensors(theirs), strict=True):
            alike = (mine.device, mine.dtype) == (bench.device, other.dtype)
            differing += not (alike and torch.equal(mine.cpu(), other))
    # A decoder that left everything to the CPU would match it perfectly.
    counts = {key: stats.get(key, 0) for key in ("gpu_images", "cpu_images")}
    on_gpu = counts["gpu_images"] >= least_on_gpu * sum(counts.values())
    passed = same_samples and not differing and on_gpu
    return checked(name, passed, same_samples=same_samples, differing=differing, **counts)
