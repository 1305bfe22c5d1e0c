"""What is in a batch."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support.pictures import write_dataset
from torchvision import transforms

from shardkit import IMAGENET, CenterCrop, Dataset, RandomResizedCrop, Reader, UsageError
from shardkit.imaging import native

TRAIN = {"shuffle": True, "seed": 0, "crop": RandomResizedCrop(16, flip=True)}


def by_index(reader):
    with reader:
        return {
            int(i): image
            for batch in reader
            for i, image in zip(batch.indices, batch.images, strict=True)
        }


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
@pytest.mark.parametrize("buffer_bytes", [40_000, 10**8])
def test_without_a_crop_the_stored_pictures_come_as_a_list(tmp_path, extension, buffer_bytes):
    dataset = Dataset(write_dataset(tmp_path, [9, 14], extension=extension, captions=True))
    with Reader(dataset, 10, shuffle=True, fields=["txt"], buffer_bytes=buffer_bytes) as reader:
        batches = list(reader)
    assert [len(batch.images) for batch in batches] == [10, 10, 3]
    for batch in batches:
        images, labels = batch
        assert isinstance(images, list) and labels.dtype == batch.indices.dtype == np.int64
        assert labels.tolist() == (batch.indices % 10).tolist()
        assert batch.fields == {"txt": [b"caption %d" % i for i in batch.indices]}
        for index, image in zip(batch.indices, images, strict=True):
            np.testing.assert_array_equal(image.transpose(1, 2, 0), dataset[index].image())


def test_pictures_of_one_size_are_stacked(tmp_path):
    images, _ = next(iter(Reader(write_dataset(tmp_path, [5], size=(12, 7)), 4)))
    assert (images.shape, images.dtype) == ((4, 3, 7, 12), np.uint8)


def test_validation_matches_torchvision(uneven):
    dataset = Dataset(uneven)
    steps = transforms.Resize(30), transforms.CenterCrop(28), transforms.ToTensor()
    theirs = transforms.Compose([*steps, transforms.Normalize(*IMAGENET)])
    reader = Reader(dataset, 16, crop=CenterCrop(28, resize=30), normalize=IMAGENET, device="cpu")
    for index, image in by_index(reader).items():
        difference = (image - theirs(Image.fromarray(dataset[index].image()))).abs()
        assert difference.max() < 1.01 / 255 / min(IMAGENET[1])  # one level


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tensors(uneven, dtype):
    options = {**TRAIN, "normalize": IMAGENET, "device": "cpu"}
    full, half = (next(iter(Reader(uneven, 8, dtype=d, **options))) for d in (None, dtype))
    assert torch.equal(half.images, full.images.to(dtype))
    assert half.images.is_contiguous(memory_format=torch.channels_last)
    assert half.labels.dtype == half.indices.dtype == torch.int64


def test_floats_without_normalize_run_from_zero_to_one(uneven):
    plain, floats = (next(iter(Reader(uneven, 8, dtype=d, **TRAIN))) for d in (None, np.float32))
    np.testing.assert_allclose(floats.images, plain.images / 255, atol=1e-6)


def test_crops_depend_on_seed_epoch_and_sample_alone(uneven, copy):
    expected = by_index(Reader(uneven, 8, threads=1, **TRAIN))
    np.testing.assert_equal(
        by_index(Reader(copy, 5, threads=3, buffer_bytes=30_000, **TRAIN)), expected
    )
    later = Reader(uneven, 8, **TRAIN)
    later.set_epoch(1)
    for other in (by_index(later), by_index(Reader(uneven, 8, **TRAIN | {"seed": 1}))):
        assert sum(np.array_equal(other[i], expected[i]) for i in expected) < 4  # by chance


def test_pillow_alone_gives_the_same_batches(uneven, monkeypatch):
    expected = by_index(Reader(uneven, 8, **TRAIN))
    monkeypatch.setattr(native, "kernel", None)
    monkeypatch.setattr(native, "warn_if_slow", lambda: None)
    found = by_index(Reader(uneven, 8, **TRAIN))
    assert list(found) == list(expected)
    assert max(np.abs(found[i].astype(int) - expected[i]).max() for i in found) <= 1


@pytest.mark.parametrize("device", [None, "cpu"])
def test_any_view_of_a_batch_keeps_it_from_being_overwritten(uneven, device):
    reader = Reader(uneven, 4, device=device, **TRAIN)
    kept = [(row := images[0, 1, ::2], row.tolist()) for images, _ in reader]
    for _ in reader:
        gc.collect(0)
    reader.close()
    assert all(row.tolist() == values for row, values in kept)


def test_max_pixels_lowers_the_batch_size_once(tmp_path):
    write_dataset(tmp_path, [20], size=lambda i: (50, 40) if i == 13 else (10, 10))
    reader = Reader(tmp_path, 16, max_pixels=7000)
    assert (reader.batch_size, len(reader)) == (3, 7)
    assert [len(labels) for _, labels in reader] == [3] * 6 + [2]
    assert Reader(tmp_path, 16, max_pixels=7000, crop=CenterCrop(8)).batch_size == 16
    with pytest.raises(UsageError, match=r"sample 13 \('class3/13.jpg'\).*2,000"):
        Reader(tmp_path, 16, max_pixels=1999)


@pytest.mark.parametrize(
    "wrong",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"crop": 224},
        {"normalize": True},
        {"normalize": ((123, 116, 103), (58, 57, 57))},
        {"dtype": "int8"},
        {"dtype": "uint8", "normalize": IMAGENET},
        {"transform": "flip"},
        {"fields": ["json"]},
        {"device": "tpu"},
        {"decoder": "gpu"},
        {"threads": 0},
        {"buffer_bytes": 100},
        {"rank": 2, "world_size": 2},
        {"world_size": 2},
        {"page_cache": True},
        {"timeout": 0},
    ],
)
def test_a_wrong_argument_is_named(uneven, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Reader(uneven, **{"batch_size": 4, **wrong})


def test_reading_imports_neither_torch_nor_ray(uneven):
    code = (
        f"import sys, shardkit; assert len(list(shardkit.Reader({str(uneven)!r}, 50))) == 3;"
        "assert not {'torch', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
