"""The main job, run by installs.sh on an installed shardkit that has no test libraries."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import shardkit

parser = argparse.ArgumentParser()
parser.add_argument("--kernel", action="store_true", help="whether the C kernel should be there")
parser.add_argument("--workers", default="0")
args = parser.parse_args()
assert Path(shardkit.__file__).is_relative_to(sys.prefix)
assert bool(importlib.util.find_spec("shardkit.storage._pieces")) == args.kernel

with tempfile.TemporaryDirectory() as scratch:
    source, packed = Path(scratch, "source"), Path(scratch, "packed")
    for i in range(24):
        path = source / f"class{i % 3}" / f"{i}.{('jpg', 'png', 'bmp', 'tiff')[i % 4]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(i).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(coarse).resize((200, 150), Image.Resampling.BICUBIC).save(path)

    command = [Path(sys.executable).with_name("shardkit"), "pack", source, packed, "--size", "96"]
    done = subprocess.run([*command, "--workers", args.workers], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("For full speed") == (not args.kernel), done.stderr
    assert ("its build failed" in done.stderr) == (not args.kernel), done.stderr

    dataset, crop = shardkit.Dataset(packed), shardkit.CenterCrop(48, resize=48)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [
            b
            for _ in range(2)
            for b in shardkit.Reader(dataset, 24, shuffle=True, seed=0, crop=crop)
        ]
    assert ["For full speed" in str(warning.message) for warning in caught] == [True] * (
        not args.kernel
    )

    assert sorted(batches[0].indices) == list(range(24))
    for index, image, label in zip(batches[0].indices, *batches[0], strict=True):
        key = dataset[index].key
        expected = np.asarray(Image.open(source / key).resize((64, 48), Image.Resampling.BILINEAR))
        assert key.startswith(f"class{label}/")
        assert np.abs(image.transpose(1, 2, 0).astype(int) - expected[:, 8:56]).mean() < 2
