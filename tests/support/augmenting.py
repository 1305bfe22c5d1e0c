"""Runs a pipeline natively on one picture, without a dataset."""

import numpy as np
import timm.data.auto_augment as timm_policies

from shardkit import augment
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.augment.programs import Output
from shardkit.imaging.augment.run import run_programs
from shardkit.plan import randomness

EVERY_OPERATION = [
    augment.RandomApply([augment.ColorJitter(0.5, 0.5, 0.5, 0.5)]),
    augment.RandomApply([augment.GaussianBlur((5, 23), (0.1, 4))]),
    augment.TrivialAugmentWide(fill=(1, 2, 3)),
    timm_policies.rand_augment_transform("rand-m9-mstd3-p0.7"),
    augment.RandomHorizontalFlip(),
    augment.RandomErasing(value=(0, 100, 255)),
]


def draw(rows, numbers):
    if isinstance(numbers, range):
        return np.array([draw(rows, number) for number in numbers])
    return randomness.uniform(randomness.key(numbers), rows)


def draw_programs(augmentation, width, height, count):
    def stream(rows, numbers):
        return randomness.uniform(randomness.key("steps"), rows * 1000 + numbers)

    views = augmentation.views(np.full(count, width), np.full(count, height), draw)
    return augmentation.programs(views, stream)


def each_result(pipeline, pixels, count=1, **arguments):
    """`count` draws, each as H,W,3."""
    height, width, _ = pixels.shape
    augmentation = Augmentation.gather(pipeline, stored_shape=(height, width), **arguments)
    programs, levels = draw_programs(augmentation, width, height, count), augmentation.levels
    for row, view in enumerate(programs["view"]):
        out = np.empty((view["y"]["size"], view["x"]["size"], 3), levels.storage)
        run_programs(
            pixels, [Output(programs[row : row + 1], out.reshape(-1), np.array([0]), levels)]
        )
        yield out


def augmented(pipeline, pixels, count=1, **arguments):
    return np.stack(list(each_result(pipeline, pixels, count, **arguments)))
