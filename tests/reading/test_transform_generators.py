"""The generators that a `transform` owns are seeded for each sample."""

import functools
import random
import sys
import types
from pathlib import Path
from random import random as bound_to_global

import numpy as np
import pytest
import torch
from reading.transforming import read
from support.pictures import write_dataset

from shardkit.reading.decode.transform import reach

GLOBAL = np.random.default_rng(0)
helpers = types.ModuleType("helpers")


class Slotted:
    __slots__ = ("rng", "unset")
    shared = random.Random(0)

    def draw(self):
        return [self.rng.random(), self.shared.random()]


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        kinds = np.random.PCG64, np.random.PCG64, np.random.MT19937, np.random.Philox
        self.nested = {"steps": [np.random.Generator(kind(0)) for kind in kinds]}
        self.old = np.random.RandomState(0), np.random.RandomState(np.random.SFC64(0))
        self.generator, self.later = torch.Generator(), None
        self.cycle = [self]

    def forward(self):
        self.later = self.later or random.Random(0)
        return [
            *(each.standard_normal() for each in (*self.nested["steps"], *self.old)),
            torch.rand((), dtype=torch.float64, generator=self.generator).item(),
            self.later.gauss(0, 1),
        ]


def make_transform():
    slotted, closed = Slotted(), random.Random(0).random
    slotted.rng = np.random.default_rng(0)
    by_partial = functools.partial(lambda rng: rng.random(), rng=np.random.default_rng(0))
    owner, method, direct = torch.nn.Sequential(Owner()), slotted.draw, bound_to_global

    def transform(image, default=random.Random(0)):  # noqa: B008
        plain = [closed(), by_partial(), default.random(), GLOBAL.random(), direct()]
        return np.array([*owner[0](), *method(), *plain, random.random()])

    return transform


def by_sample(dataset, transform, **options):
    batches = read(dataset, transform, **options)
    order = np.concatenate([batch.indices for batch in batches]).argsort()
    return np.concatenate([batch.images for batch in batches])[order]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("generators"), [40], size=(16, 16))


def test_each_has_draws_of_its_own_for_each_sample(data):
    first = by_sample(data, make_transform(), threads=1)
    again = by_sample(data, make_transform(), threads=3, shuffle=True, batch_size=7)
    assert np.array_equal(first, again)
    values = np.stack([first, by_sample(data, make_transform(), threads=1, seed=1)])
    assert len(np.unique(values)) == values.size == 2 * 40 * 16


@pytest.mark.lengthy
def test_spawned_workers_draw_what_forked_ones_do(data, monkeypatch):
    forked = by_sample(data, make_transform(), threads=1)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # where this module's name starts
    monkeypatch.setenv("SHARDKIT_START_METHOD", "spawn")
    assert np.array_equal(by_sample(data, make_transform(), threads=1), forked)


def test_a_generator_in_another_module_is_found(data, monkeypatch):
    monkeypatch.setattr(helpers, "rng", random.Random(0), raising=False)
    assert len(set(by_sample(data, lambda _: helpers.rng.random(), threads=3))) == 40


def test_one_that_the_transform_seeds_itself_is_left_to_it(data):
    rng = random.Random()

    def fixed(image):
        rng.seed(5)
        return rng.random()

    assert set(by_sample(data, fixed)) == {random.Random(5).random()}


@pytest.mark.lengthy
def test_albumentations_and_opencv(data):
    A, cv2 = pytest.importorskip("albumentations"), sys.modules["cv2"]
    pipeline = A.Compose([A.OneOf([A.GaussNoise(), A.CoarseDropout()], p=1), A.GaussNoise(p=1)])

    def transform(image):
        noisy = pipeline(image=np.full((16, 16, 3), 128, np.uint8))["image"]
        return np.append(noisy, cv2.randu(np.zeros(1), 0, 1))

    first, again = (by_sample(data, transform, threads=threads) for threads in (1, 3))
    assert np.array_equal(first, again)
    assert len(np.unique(first[:, :-1], axis=0)) == len(set(first[:, -1])) == 40


def test_those_among_much_data_are_found(data, monkeypatch):
    monkeypatch.setattr(reach, "_MOST_OBJECTS", 500)
    table = [(str(number), {"label": number}) for number in range(2000)]
    table[1500][1]["owner"] = types.SimpleNamespace(rng=np.random.default_rng(0), table=table)
    hidden = random.Random(0)
    functions = np.array([*range(2000), lambda: hidden.random()], object)
    nested = [[[number] for number in range(40)] for _ in range(30)]
    nested[-1][-1].append([torch.Generator()])

    def transform(image):
        last = torch.rand((), dtype=torch.float64, generator=nested[-1][-1][1][0]).item()
        return np.array([table[1500][1]["owner"].rng.random(), functions[-1](), last])

    draws = by_sample(data, transform, threads=2)
    assert len(np.unique(draws)) == draws.size
