import json
import os
import subprocess
import sys

import numpy as np
from training.launch import ROOT

import shardkit


def stripes(number):
    """Across, down, both or neither: what crops and changes of colour leave as it is."""
    wave = np.sin(np.arange(48) * 0.8 + number)
    levels = 128 + 60 * (number % 2 * wave + number // 2 % 2 * wave[:, None])
    return levels.astype(np.uint8)


def losses_of(script, samples, options, tmp_path):
    shardkit.pack(samples, tmp_path / "data", workers=0)
    command = [sys.executable, ROOT / "scripts/examples" / script, tmp_path / "data"]
    command += f"--model=resnet18 --size=32 --epochs=3 {options}".split()
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    return [json.loads(line)["loss"] for line in output.splitlines()]


def test_simclrs_loss_falls(tmp_path):
    samples = [{"image": stripes(number)} for number in range(96)]
    losses = losses_of("train_simclr.py", samples, "--batch-size=16", tmp_path)
    assert len(losses) == 3 and losses[-1] < np.log(31) - 0.25  # chance, among 31 other views


def test_the_triplet_loss_falls(tmp_path):
    samples = [(stripes(number), number % 4) for number in range(96)]
    losses = losses_of("train_metric_learning.py", samples, "--classes=4", tmp_path)
    assert len(losses) == 3 and losses[-1] < 0.1  # half of what equal embeddings would give
