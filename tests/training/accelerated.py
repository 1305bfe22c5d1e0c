"""Accelerate's recipes, with a reader or a DataLoader, on any number of ranks."""

import math

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils.operations import DistributedOperationException
from torch.optim import lr_scheduler as schedulers

from shardkit import Dataset, Reader, UsageError


def linear(optimizer, total):
    return schedulers.LambdaLR(optimizer, lambda step: max(1 - step / total, 0))


def cosine_by_hand(optimizer, total):
    return schedulers.LambdaLR(optimizer, lambda step: 1.1 + math.cos(math.pi * step / total))


def one_cycle(optimizer, total):
    return schedulers.OneCycleLR(optimizer, 0.1, total_steps=total)


def warm_cosine(optimizer, total):
    stages = [
        schedulers.LinearLR(optimizer, total_iters=2),
        schedulers.CosineAnnealingLR(optimizer, total - 2),
    ]
    return schedulers.SequentialLR(optimizer, stages, [2])


def early_floor(optimizer, total):
    return schedulers.LinearLR(optimizer, 1, 0.1, total // 4)


# A rank's epoch has five steps.
RIGHT = {
    "linear": {},
    "accumulated": {"accumulated": 2},
    "rounded down": {"accumulated": 3, "rounded": True},
    "one cycle": {"make": one_cycle},
    "one cycle, rounded down": {"make": one_cycle, "accumulated": 3, "rounded": True},
    "warm cosine": {"make": warm_cosine},
    "early floor": {"make": early_floor},
    "two phases": {"phases": 2},
    "two cycles": {"make": one_cycle, "phases": 2},
    "not prepared": {"prepared": False, "scaled": False},
}
MISTAKEN = {  # and how many batches pass before the error
    "odd length": (3, {"epochs": 3}),
    "even length": (12, {}),
    "accumulating": (16, {"accumulated": 2}),
    "cosine": (12, {"make": schedulers.CosineAnnealingLR}),
    "cosine by hand": (12, {"make": cosine_by_hand}),
    "warmed up": (12, {"make": warm_cosine}),
    "cycle": (12, {"make": one_cycle}),
}


def train(
    path, kind, make=linear, epochs=4, accumulated=1, phases=1, scaled=True, prepared=True,
    rounded=False,
):  # fmt: skip
    """Each batch's rate, and whether it made an update."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulated)
    size, layer = 10 // accelerator.num_processes, torch.nn.Linear(1, 1)
    if kind is Reader:
        loader = Reader(path, size, shuffle=True)
    else:
        loader = kind(range(45), size, shuffle=True)
    layer, optimizer, loader = accelerator.prepare(
        layer, torch.optim.SGD(layer.parameters(), 0.1), loader
    )
    steps = len(loader) * (accelerator.num_processes if scaled else 1)
    total = steps // len(loader) * math.ceil(len(loader) / accumulated) * epochs
    seen = []
    try:
        for _ in range(phases):
            scheduler = make(optimizer, steps * epochs // accumulated if rounded else total)
            scheduler = accelerator.prepare(scheduler) if prepared else scheduler
            for _ in range(epochs):
                for _ in loader:
                    with accelerator.accumulate(layer):
                        accelerator.backward(layer(torch.ones(1)).sum())
                        optimizer.step()
                        scheduler.step()
                    seen.append([optimizer.param_groups[0]["lr"], accelerator.sync_gradients])
        list(loader)  # which trains no more
    except UsageError as error:
        return {"error": str(error), "batches": len(seen)}
    return seen


def gathered(path):
    accelerator, found = Accelerator(cpu=True), {}
    for name, count in {"objects": 45, "even": 44, "uneven": 45}.items():
        numbers = []
        try:
            for batch in Reader(Dataset(path).select(range(count)), 5, device="cpu"):
                values = batch.indices.tolist() if name == "objects" else batch.indices
                numbers += accelerator.gather_for_metrics(values, name == "objects")
            found[name] = sorted(map(int, numbers))
        except DistributedOperationException as error:
            found[name] = str(error)
    return found | {"debug": PartialState().debug}


def all_recipes(path):
    found = {"gathered": gathered(path)}
    for name, options in RIGHT.items():
        found[name] = train(path, Reader, **options)
        found[f"{name}, DataLoader"] = train(path, torch.utils.data.DataLoader, **options)
    for name, (_, options) in MISTAKEN.items():
        found[name] = train(path, Reader, scaled=False, **options)
    return found
