"""SHARDKIT_EMULATE_GPU, on datasets as `pack` and `index` make them."""

import io
import subprocess
import sys
import tarfile

import pytest
import torch
from support import recipes
from support.pictures import encode, picture, write_dataset
from torchvision.transforms import v2

import shardkit
from shardkit import (
    IMAGENET,
    CenterCrop,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    UsageError,
    augment,
)

# Small files are stored as they came. The last three are not for the GPU.
FILES = {
    "420.jpg": encode(picture(200, 150), optimize=True, quality=90),
    "422.jpg": encode(picture(201, 99), subsampling="4:2:2"),
    "444.jpg": encode(picture(120, 151), subsampling="4:4:4", optimize=True),
    "grey.jpg": encode(picture(150, 150)[..., 0]),
    "large.jpg": encode(picture(800, 600)),
    "progressive.jpg": encode(picture(90, 90), progressive=True),
    "lossless.png": encode(picture(60, 70), "PNG"),
    "web.webp": encode(picture(70, 60), "WEBP"),
}


def share_on_gpu(data, **options):
    options |= {"device": "cpu", "shuffle": True, "seed": 0}
    with Reader(data, 3, **options) as cpu, Reader(data, 3, decoder="gpu", **options) as gpu:
        for ours, theirs in zip(gpu, cpu, strict=True):
            assert torch.equal(ours.labels, theirs.labels)
            assert all(map(torch.equal, ours.images, theirs.images))
        stats = gpu.stats()
    assert (stats["decoder"], stats["device"]) == ("gpu", "emulated")
    return stats["gpu_images"] / (stats["gpu_images"] + stats["cpu_images"])


@pytest.mark.parametrize("mode", ["1", "shuffled"])
@pytest.mark.parametrize("size", [256, 512])
def test_a_packed_folder(tmp_path, monkeypatch, mode, size):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", mode)
    for number, (name, file) in enumerate(list(FILES.items())[:5]):
        (tmp_path / "source" / str(number)).mkdir(parents=True)
        (tmp_path / "source" / str(number) / name).write_bytes(file)
    shardkit.pack(tmp_path / "source", tmp_path / "data", size=size, workers=0)
    crop = RandomResizedCrop(64, flip=True)
    assert share_on_gpu(tmp_path / "data", crop=crop, normalize=IMAGENET) == 1
    assert share_on_gpu(tmp_path / "data") == 1


def test_all_of_cifars_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", "shuffled")
    shardkit.pack(((picture(32, 32, i), i % 3) for i in range(60)), tmp_path / "data", workers=0)
    recipe = [
        RandomCrop(32, padding=4, padding_mode="reflect", flip=True),
        augment.TrivialAugmentWide(),
        augment.RandomErasing(value="random"),
    ]
    assert share_on_gpu(tmp_path / "data", augment=recipe, normalize=IMAGENET) == 1
    views = [RandomCrop(32, padding=4, flip=True), RandomResizedCrop(40)]
    assert share_on_gpu(tmp_path / "data", views=views, channels=1, dtype="float16") == 1


def test_tars_from_another_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", "shuffled")
    with tarfile.open(tmp_path / "part.tar", "w") as tar:
        for number, (name, file) in enumerate(FILES.items()):
            member = tarfile.TarInfo(f"{number}.{name.split('.')[1]}")
            member.size = len(file)
            tar.addfile(member, io.BytesIO(file))
    subprocess.run([sys.executable, "-m", "shardkit", "index", tmp_path], check=True, timeout=100)
    share = share_on_gpu(tmp_path, crop=CenterCrop(48, resize=56, interpolation="bicubic"))
    assert 5 / 11 <= share <= 10 / 13  # five of eight, and part of the next epoch


@pytest.mark.parametrize(("value", "device"), [("", "cpu"), ("0", "cpu"), ("1", None)])
def test_it_must_be_asked_for(uneven, monkeypatch, value, device):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", value)
    with pytest.raises(UsageError, match="SHARDKIT_EMULATE_GPU=1"):
        Reader(uneven, 3, device=device, decoder="gpu")


@pytest.mark.parametrize(
    "views",
    [[recipes.trivial_augment(v2)], [recipes.deit()], recipes.dino(v2), [recipes.cifar(v2)]],
    ids=["TrivialAugment", "DeiT", "DINO", "CIFAR"],
)
def test_whole_recipes_run_in_the_kernels(tmp_path, monkeypatch, views):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", "shuffled")
    assert share_on_gpu(write_dataset(tmp_path, [60]), views=views) == 1
