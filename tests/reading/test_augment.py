"""`augment=` and `views=` through a reader. tests/imaging/augment checks the steps themselves."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import ImageOps
from support import recipes
from support.pictures import write_dataset
from torchvision.transforms import v2

from shardkit import (
    IMAGENET,
    CenterCrop,
    DataError,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    Resize,
    ShardkitWarning,
    UsageError,
    augment,
)
from shardkit.imaging import native

CROP = RandomResizedCrop(20, flip=True)
INVERT = augment.RandomInvert(1)


def by_sample(reader):
    """Each sample's views, from one epoch, in the order of the samples' numbers."""
    found = {}
    with reader:
        for batch in reader:
            listed = isinstance(batch.images, list) and len(batch.images[0].shape) == 4
            views = batch.images if listed else [batch.images]
            found |= {int(i): each for i, *each in zip(batch.indices, *views, strict=True)}
    return [found[number] for number in sorted(found)]


def same(a, b):
    return [
        [np.array_equal(x, y) for x, y in zip(*each, strict=True)]
        for each in zip(a, b, strict=True)
    ]


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
@pytest.mark.parametrize("crop", [CROP, None])
def test_steps_act_on_the_crop_that_the_reader_gives_without_them(tmp_path, extension, crop):
    path = write_dataset(tmp_path, [12], extension=extension)
    plain = by_sample(Reader(path, 5, seed=0, crop=crop))
    inverted = by_sample(Reader(path, 5, seed=0, crop=crop, augment=INVERT))
    assert np.all(same(inverted, [[255 - picture] for (picture,) in plain]))


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_a_view_is_what_its_pipeline_gives_alone(tmp_path, extension):
    path = write_dataset(tmp_path, [12], (70, 50), extension)
    pipelines = [
        recipes.deit(),
        [CenterCrop(9), INVERT],
        [CenterCrop(64, resize=40), v2.Normalize(*IMAGENET)],
        [Resize((5, 7)), v2.ToDtype(torch.float16, scale=True)],
    ]
    for views in (pipelines, [pipelines[0], pipelines[1]]):  # the second decodes less
        alone = [by_sample(Reader(path, 5, seed=0, augment=each)) for each in views]
        expected = [[picture for (picture,) in each] for each in zip(*alone, strict=True)]
        found = by_sample(Reader(path, 5, seed=0, views=views))
        assert np.all(same(found, expected))
        assert [each.dtype for each in found[0]] == [each.dtype for each in expected[0]]


def test_draws_depend_on_the_seed_epoch_sample_and_view_alone(uneven):
    def epoch(number=0, batch_size=16, seed=0, **options):
        reader = Reader(uneven, batch_size, seed=seed, views=recipes.dino(v2), **options)
        reader.set_epoch(number)
        return by_sample(reader)

    first = epoch()
    assert np.all(same(first, epoch(batch_size=7, threads=3, shuffle=True, buffer_bytes=1 << 17)))
    assert np.all(same(first[:52], epoch(rank=0, world_size=2)))
    for other in (epoch(1), epoch(seed=1)):
        assert np.mean(same(first, other)) < 0.02
    assert np.mean(same([each[2:3] for each in first], [each[3:4] for each in first])) < 0.02


def test_steps_draw_anew_for_each_sample_view_epoch_and_seed(tmp_path):
    path = write_dataset(tmp_path, [40], (8, 8))
    noise = [augment.RandomErasing(1, (0.77, 0.77), (1, 1), "random")]
    values = []
    for seed in (0, 1):
        with Reader(path, 40, seed=seed, views=[noise, noise], dtype="float32") as reader:
            values += [view[:, 0, 4, 4] for _ in range(2) for views, _ in reader for view in views]
    assert len(np.unique(values)) == 2 * 2 * 2 * 40


def test_resuming_gives_identical_batches(uneven):
    reader = Reader(uneven, 16, shuffle=True, views=[recipes.deit(), recipes.cifar(v2)])
    resumed = pickle.loads(pickle.dumps(reader))
    batches = iter(reader)
    next(batches), next(batches)
    resumed.load_state_dict(reader.state_dict())
    rest = list(zip(batches, resumed, strict=True))
    assert len(rest) == 5 and all(np.all(same(a.images, b.images)) for a, b in rest)


def test_pillow_gives_the_kernels_pictures(uneven, monkeypatch):
    views = [recipes.trivial_augment(v2), recipes.contrastive(v2), recipes.cifar(v2, mode="edge")]
    by_kernel = by_sample(Reader(uneven, 16, seed=0, views=views))
    monkeypatch.setattr(native, "kernel", None)
    with warnings.catch_warnings(action="ignore", category=ShardkitWarning):
        monkeypatch.setattr(native, "warn_if_slow", lambda: None)
        by_pillow = by_sample(Reader(uneven, 16, seed=0, views=views))
    for view in range(len(views)):
        gaps = [np.abs(a[view] - b[view]).mean() for a, b in zip(by_kernel, by_pillow, strict=True)]
        assert np.mean(gaps) * 255 * max(IMAGENET[1]) < 0.5


def test_the_readers_arguments_apply_to_every_view(uneven):
    options = {"crop": CROP, "normalize": IMAGENET, "dtype": "bfloat16", "device": "cpu"}
    with Reader(uneven, 8, views=[[], [INVERT]], **options) as reader:
        views, _ = next(iter(reader))
    assert [(each.shape, each.dtype) for each in views] == [((8, 3, 20, 20), torch.bfloat16)] * 2
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in views)


@pytest.mark.parametrize("transform", [None, ImageOps.invert])
def test_an_empty_batch_has_its_views(tmp_path, transform):
    path = write_dataset(tmp_path, [1])
    views = [[CenterCrop(4)], [CenterCrop(6), INVERT]]
    with Reader(path, 2, views=views, rank=1, world_size=2, transform=transform) as reader:
        ((images, _),) = reader
    assert [each.shape for each in images] == [(0, 3, 4, 4), (0, 3, 6, 6)]


@pytest.mark.parametrize("given", [{"augment": INVERT}, {"views": [INVERT, INVERT]}])
def test_a_transform_follows_the_steps_and_precedes_normalize(uneven, given):
    options = {"crop": CROP, "normalize": IMAGENET, "seed": 0}
    plain = by_sample(Reader(uneven, 16, views=[[]] * len(given.get("views", "1")), **options))
    twice = by_sample(Reader(uneven, 16, transform=ImageOps.invert, threads=1, **given, **options))
    assert np.all(same(twice, plain))


def test_a_transform_that_could_run_natively_is_pointed_out_once(uneven):
    with pytest.warns(ShardkitWarning, match="`augment=`") as caught:
        by_sample(Reader(uneven, 64, transform=recipes.cifar(v2), threads=1))
    assert len([each for each in caught if each.category is ShardkitWarning]) == 1
    with warnings.catch_warnings(action="error"):
        Reader(uneven, 8, transform=v2.RandomPerspective())
        Reader(uneven, 8, transform=recipes.cifar(v2), crop=CenterCrop(24))


def test_a_damaged_sample_is_named_with_views(copy):
    shard = copy / "shard-000001.tar"
    data = bytearray(shard.read_bytes())
    data[data.index(b"\xff\xda") + 30] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DataError, match=r"shard-000001\.tar.*checksum"):
        by_sample(Reader(copy, 16, views=recipes.dino(v2)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"augment": INVERT, "views": [INVERT]}, "not both"),
        ({"views": []}, "1 to 256"),
        ({"views": recipes.cifar(v2)}, "a list"),
        ({"augment": abs}, "abs has no native form"),
        ({"augment": recipes.cifar(v2), "transform": abs}, "cannot make floats"),
        ({"crop": RandomCrop(25)}, "least height is 24.*pad_if_needed"),
        ({"crop": RandomCrop(40, 4, resize=30)}, "pad_if_needed"),
        ({"views": [[], v2.ToDtype(torch.bfloat16, scale=True)]}, "NumPy has no bfloat16"),
    ],
)
def test_wrong_arguments_are_refused_at_once(uneven, options, words):
    with pytest.raises(UsageError, match=words):
        Reader(uneven, 8, **options)
