import json
import time

import psutil
import pytest
import safetensors.torch
import torch
from training.launch import ROOT, kill, run_to_end, torchrun

EPOCHS = 7


def position(checkpoint):
    """The epoch, and the steps taken in it."""
    if not checkpoint.exists():
        return 0, 0
    with open(checkpoint, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    state = json.loads(header["__metadata__"]["run"])["reader"]
    return state["epoch"], sum(steps for *_, steps in state["history"])


def kill_in_mid_epoch(job, checkpoint):
    while True:
        assert job.poll() is None
        time.sleep(0.05)
        if position(checkpoint) > (1, 0):
            ranks = psutil.Process(job.pid).children()
            for rank in ranks:  # or the epoch could end between the look and the kill
                rank.suspend()
            time.sleep(0.05)
            if position(checkpoint)[1]:
                return kill(job)
            for rank in ranks:
                rank.resume()


@pytest.mark.slow
def test_it_learns_and_a_killed_run_ends_with_the_same_weights(packed, tmp_path):
    def command(checkpoint):
        options = f"--model=shufflenet_v2_x0_5 --size=32 --batch-size=8 --epochs={EPOCHS} --lr=0.3"
        options += " --repeats=2 --precision=fp32"
        saving = ["--checkpoint", checkpoint, "--checkpoint-every=4"]
        return [ROOT / "scripts/examples/train_imagenet.py", packed, *options.split(), *saving]

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    scores = [json.loads(line) for line in run_to_end(*command(whole)).splitlines()]
    assert [score["val_samples"] for score in scores] == [33] * EPOCHS  # odd, and not padded
    assert max(score["top1"] for score in scores) > 66  # twice chance; so short a run is noisy

    with torchrun(*command(broken)) as job:
        kill_in_mid_epoch(job, broken)
    epoch, steps = position(broken)
    assert steps > 0

    resumed = [json.loads(line) for line in run_to_end(*command(broken)).splitlines()]
    assert resumed == scores[epoch:]
    expected, found = map(safetensors.torch.load_file, (whole, broken))
    assert expected.keys() == found.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
