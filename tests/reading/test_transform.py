"""`transform`: its results and its randomness."""

import collections
import itertools
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from reading.transforming import read
from support.pictures import write_dataset
from torchvision import transforms

from shardkit import IMAGENET, CenterCrop, Dataset, RandomResizedCrop, Reader

Views = collections.namedtuple("Views", "plain mirrored")


def draws(image):
    return np.array([random.random(), np.random.rand(), torch.rand(()).item()])


@pytest.mark.parametrize("dtype", [None, "float32", "float16", "bfloat16"])
def test_a_pil_result_is_delivered_as_if_there_were_no_transform(uneven, dtype):
    options = {
        "crop": RandomResizedCrop((20, 28), flip=True),
        "normalize": dtype and IMAGENET,
        "dtype": dtype,
        "shuffle": True,
        "device": "cpu",
        "fields": "txt",
        "buffer_bytes": 100_000,  # batches span windows
    }
    plain, mirrored = read(uneven, None, **options), read(uneven, ImageOps.mirror, **options)
    for expected, batch in zip(plain, mirrored, strict=True):
        assert batch.images.dtype == expected.images.dtype
        assert torch.equal(batch.images, expected.images.flip(-1))
        assert torch.equal(batch.labels, expected.labels)
        assert torch.equal(batch.indices, expected.indices)
        assert batch.fields == expected.fields


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_a_torchvision_pipeline_gives_what_it_gives_by_itself(tmp_path, extension):
    dataset = write_dataset(tmp_path, [9], extension=extension)
    steps = [transforms.Resize((20, 20)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    pipeline = transforms.Compose(steps)
    (batch,) = read(dataset, pipeline, crop=None, device="cpu")
    expected = [pipeline(Image.fromarray(sample.image())) for sample in Dataset(dataset)]
    assert torch.equal(batch.images, torch.stack(expected))


@pytest.mark.parametrize("device, kind", [(None, np.ndarray), ("cpu", torch.Tensor)])
def test_views_are_stacked_one_by_one(uneven, device, kind):
    def views(image):
        pixels = np.asarray(image)
        small = [torch.tensor(pixels[:4, :4]).permute(2, 0, 1), image.convert("L")]
        more = {"sum": int(pixels.sum()), "name": "x", "wide": pixels.astype(np.uint16)}
        return Views(image, ImageOps.mirror(image)), small, more

    expected = read(uneven, None)[-1].images
    pair, small, more = read(uneven, views, device=device)[-1].images
    assert (type(pair), type(small), type(pair.plain), type(more["sum"])) == (
        Views,
        list,
        kind,
        kind,
    )
    assert np.array_equal(pair.plain, expected)
    assert np.array_equal(pair.mirrored, expected[..., ::-1])
    assert np.array_equal(small[0], expected[..., :4, :4])
    assert small[1].shape == expected.shape
    assert more["sum"].tolist() == expected.sum((1, 2, 3)).tolist()
    assert more["name"] == ["x"] * len(expected)
    assert np.array_equal(more["wide"], expected.transpose(0, 2, 3, 1))


def test_results_of_different_sizes_are_a_list(uneven):
    pictures = [each for batch in read(uneven, np.asarray, crop=None) for each in batch.images]
    for picture, sample in zip(pictures, Dataset(uneven), strict=True):
        assert np.array_equal(picture, sample.image())


def test_odd_results_arrive_whole(uneven):
    scratch = np.zeros(1)

    def odd(image):
        scratch[0] = total = int(np.sum(image))
        parts = [("a", np.array(total)), ("b", np.array(-total))]
        halves = torch.full((2,), 0.5, dtype=torch.bfloat16, requires_grad=True)
        return scratch, dict(parts[:: 1 if total % 2 else -1]), np.empty((0, 4)), halves

    totals = read(uneven, None)[0].images.sum((1, 2, 3)).tolist()
    reused, named, nothing, halves = read(uneven, odd, device="cpu")[0].images
    assert reused.flatten().tolist() == named["a"].tolist() == (-named["b"]).tolist() == totals
    assert nothing.shape == (16, 0, 4)
    assert torch.equal(halves, torch.full((16, 2), 0.5, dtype=torch.bfloat16))


def test_an_empty_batch_has_the_others_form(tmp_path):
    dataset = write_dataset(tmp_path, [1])
    (batch,) = read(dataset, lambda image: (image, np.ones(5, "f4"), 1), rank=1, world_size=2)
    assert [view.shape for view in batch.images] == [(0, 3, 16, 16), (0, 5), (0,)]
    assert (batch.labels.shape, batch.labels.dtype) == ((0,), np.int64)


def test_a_batch_is_the_callers(uneven):
    options = {"crop": CenterCrop(96, 96), "batch_size": 4}
    with Reader(uneven, transform=lambda image: image, **options) as reader:
        kept = [batch.images[1:2] for step, batch in enumerate(reader) if step % 3 == 0]
        list(reader)
    for images, expected in zip(kept, read(uneven, None, **options)[::3], strict=True):
        assert np.array_equal(images, expected.images[1:2])


def test_draws_depend_on_seed_epoch_and_sample_alone(uneven):
    def by_sample(epoch=0, batch_size=16, seed=0, **options):
        with Reader(uneven, batch_size, transform=draws, seed=seed, **options) as reader:
            reader.set_epoch(epoch)
            return {
                index: tuple(row)
                for batch in reader
                for index, row in zip(batch.indices.tolist(), batch.images.tolist(), strict=True)
            }

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = by_sample(threads=1)
    assert by_sample(threads=3, batch_size=5, shuffle=True) == first
    assert by_sample(rank=0, world_size=2) | by_sample(rank=1, world_size=2) == first
    values = np.array([list(run.values()) for run in (first, by_sample(1), by_sample(seed=1))])
    assert len(np.unique(values)) == values.size
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_timms_randaugment_resumes_identically(uneven):
    import timm.data

    pipeline = timm.data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel"
    )
    options = {"shuffle": True, "transform": pipeline, "device": "cpu"}
    with Reader(uneven, 16, threads=2, **options) as reader:
        batches = iter(reader)
        next(batches), next(batches)
        state = reader.state_dict()
        expected = [*batches, *reader]
    with Reader(uneven, 16, threads=1, **options) as resumed:
        resumed.load_state_dict(state)
        for batch, other in zip([*resumed, *resumed], expected, strict=True):
            assert torch.equal(batch.images, other.images)


@pytest.mark.parametrize("table", [[0] * 2000, np.zeros(1 << 18)], ids=["list", "array"])
def test_a_change_in_a_large_table_reaches_the_next_epoch(uneven, table):
    with Reader(
        uneven, 64, crop=CenterCrop(16), transform=lambda _: table[-1], threads=1
    ) as reader:
        for epoch in range(2):
            table[-1] = epoch
            assert {int(each) for batch in reader for each in batch.images} == {epoch}


def test_a_change_to_the_transform_reaches_the_next_epoch(uneven):
    resize, scale, offsets = transforms.Resize(4), torch.ones(1), {"by": 0}

    def transform(image):
        return np.array([resize(image).width * scale.item() + offsets["by"], os.getpid()])

    def values_and_workers(batches):
        return [set(each) for each in np.concatenate([batch.images for batch in batches]).T]

    with Reader(uneven, 16, crop=CenterCrop(16), transform=transform, threads=1) as reader:
        first = values_and_workers(reader)
        assert first[0] == {4} and values_and_workers(reader) == first
        resize.size = 6
        assert values_and_workers(reader)[0] == {6}
        scale.mul_(2)
        endless = reader.steps(None)
        assert values_and_workers(itertools.islice(endless, len(reader)))[0] == {12}
        offsets["by"] = 1
        assert values_and_workers(itertools.islice(endless, len(reader)))[0] == {13}
