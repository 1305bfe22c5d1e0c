"""A batch as MixUp, CutMix and JAX take it."""

import subprocess
import sys

import numpy as np
import pytest
import timm.data
import torch
from torchvision.transforms import v2

from shardkit import IMAGENET, CenterCrop, Reader, UsageError

MIXERS = [
    v2.MixUp(alpha=9.0, num_classes=3),
    v2.CutMix(alpha=9.0, num_classes=3),
    timm.data.Mixup(9, label_smoothing=0, num_classes=3),
    timm.data.Mixup(0, 9, mode="elem", label_smoothing=0, num_classes=3),
]


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_batch_is_a_pair_to_mix(packed, mixer):
    options = {"crop": CenterCrop(32), "normalize": IMAGENET, "device": "cpu"}
    with Reader(packed / "train", 16, **options) as reader:
        batch = next(iter(reader))
    results = []
    for pair in [(batch.images.contiguous(), batch.labels), batch]:
        torch.manual_seed(0)
        np.random.seed(0)
        results.append(mixer(*pair))
    torch.testing.assert_close(*results)
    assert len(batch) == 2 and 0 < results[0][1].max(dim=1).values.min() < 1


@pytest.mark.parametrize("views", [None, [[CenterCrop(8)], [CenterCrop((4, 6))]]])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_nhwc_is_the_same_values_in_contiguous_memory(packed, views, device):
    first, last = (
        next(iter(Reader(packed / "train", 4, views=views, device=device, layout=layout))).images
        for layout in ("NCHW", "NHWC")
    )
    for theirs, ours in zip(first, last, strict=True):
        assert np.array_equal(np.moveaxis(np.asarray(theirs), -3, -1), ours)
        assert np.asarray(ours).flags.c_contiguous


def test_a_layout_that_would_be_ignored_is_refused(packed):
    for options in [{"layout": "HWC"}, {"layout": "NHWC", "transform": np.asarray}]:
        with pytest.raises(UsageError, match="layout"):
            Reader(packed / "train", 4, **options)


JAX = """
import sys
sys.modules["torch"] = None
import jax, numpy as np
from shardkit import IMAGENET, RandomResizedCrop, Reader, augment

@jax.jit
def step(weights, images, labels):
    def loss(weights):
        scores = jax.nn.log_softmax(images.mean((1, 2)) @ weights)
        return -(scores * jax.nn.one_hot(labels, 3)).sum(1).mean()
    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - gradient, value

reader = Reader(sys.argv[1], 8, shuffle=True, crop=RandomResizedCrop(32), normalize=IMAGENET,
                augment=[augment.RandomErasing()], layout="NHWC")
weights, losses, kept = np.zeros((3, 3), "f4"), [], []
for images, labels in reader:
    weights, loss = step(weights, images, labels)
    losses.append(loss)
    kept.append((jax.device_put(images), images.copy()))  # which may share the batch's memory
assert losses[-1] < losses[0] / 2, losses
assert all(np.array_equal(*pair) for pair in kept)
"""


def test_jax_trains_without_torch(packed, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # or it would look for a TPU's metadata server
    subprocess.run([sys.executable, "-c", JAX, packed / "train"], check=True, timeout=200)


def test_any_torch_device_gets_the_batch(packed):
    options = {"views": [[CenterCrop(8)]] * 2, "transform": lambda image: (image, "text")}
    with Reader(packed / "train", 4, device="meta", **options) as reader:
        batch = next(iter(reader))
    images, texts = batch.images[1]
    assert (images.shape, texts) == ((4, 3, 8, 8), ["text"] * 4)
    assert images.is_meta and batch.labels.is_meta and batch.indices.tolist() == [0, 1, 2, 3]


def test_nearest_exact_by_name(packed):
    named, constant = (
        next(iter(Reader(packed / "train", 4, augment=v2.Resize((9, 9), each)))).images
        for each in ("nearest-exact", v2.InterpolationMode.NEAREST_EXACT)
    )
    assert np.array_equal(named, constant)


ENDLESS = """
import sys, accelerate, shardkit
accelerate.Accelerator(cpu=True)
def cycle(reader):
    while True:
        yield from reader
plain = cycle(shardkit.Reader(sys.argv[1], 8))
shardkit.kept = cycle(shardkit.Reader(sys.argv[1], 8, transform=lambda image: image, threads=1))
for _ in range(15):
    next(plain), next(shardkit.kept)
"""


def test_an_endless_loop_ends_quietly_at_exit(packed):
    command = [sys.executable, "-c", ENDLESS, packed / "train"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
