"""The GPU path without a GPU, run by installs.sh on an installed shardkit that can import torch."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from shardkit import IMAGENET, RandomResizedCrop, Reader, augment, pack
from shardkit.imaging.cuda import EMULATE, compiler

assert Path(compiler.__file__).is_relative_to(sys.prefix)

with tempfile.TemporaryDirectory() as scratch:
    os.environ |= {"XDG_CACHE_HOME": scratch, EMULATE: "1"}
    assert compiler.device_code(90).startswith(b"\x7fELF")  # from the source in the package

    packed = Path(scratch, "packed")
    pictures = [Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 9 + i) for i in range(8)]
    pack([{"image": each.convert("RGB")} for each in pictures], packed, format="jpeg", workers=0)
    recipe = [RandomResizedCrop(32, flip=True), augment.TrivialAugmentWide()]
    options = {"augment": recipe, "normalize": IMAGENET, "device": "cpu", "seed": 0}
    with Reader(packed, 8, decoder="gpu", **options) as gpu, Reader(packed, 8, **options) as cpu:
        assert torch.equal(next(iter(gpu)).images, next(iter(cpu)).images)
        assert gpu.stats()["gpu_images"] >= 8
