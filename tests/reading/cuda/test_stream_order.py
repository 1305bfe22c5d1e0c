"""Every wait is needed: with any one taken out, the simulated GPU delivers wrong batches."""

import ast
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.pictures import write_dataset
from support.simulated_gpu import SimulatedGpu

import shardkit
from shardkit import RandomResizedCrop, Reader, ShardkitError
from shardkit.reading.decode.cuda import direct

OPTIONS = {"crop": RandomResizedCrop(16, flip=True), "shuffle": True, "seed": 0, "threads": 1}

# One wait often does another's work by the way, so each is shown in a scene where none can.
SCENES = {
    "rounds": {"decoder": "gpu", "gpu_bytes": 1 << 20},
    "rounds on the CPU": {"decoder": "cpu", "pinned": 4000},
    "nothing ahead": {"decoder": "cpu", "ahead": 1},  # the last batch is small, so it is copied
    "a transform": {"transform": np.array},
}

# The wait, the functions that it is called from (innermost first), and its scene.
WAITS = {
    "a round has run": (["_round"], "rounds"),
    "the self-check's pixels have arrived": (["self_check"], "rounds"),
    "pixels have left pinned memory": (["upload", "_decode_on_cpu"], "rounds on the CPU"),
    "a piece has left pinned memory": (["upload", "send"], "a transform"),
    "the slot's new memory is free": (["claim", "_step"], "rounds"),
    "the slot is copied out": (["claim", "_step"], "a transform"),
    "the last batch is copied out": (["claim", "close"], "nothing ahead"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), [125], size=(80, 72))


def faults(cuda, data, monkeypatch, ahead=3, pinned=1 << 16, **options):
    """What goes wrong in an epoch. The loop's own work is put off to the end."""
    monkeypatch.setattr(direct, "BATCHES_AHEAD", ahead)
    monkeypatch.setattr(direct, "PINNED_BYTES", pinned)
    with Reader(data, 20, device="cpu", transform=options.get("transform"), **OPTIONS) as reader:
        expected = list(reader)
    try:
        with Reader(data, 20, device="cuda", **options, **OPTIONS) as reader:
            batches = list(reader)
    except ShardkitError as error:
        return [str(error)]
    cuda.synchronize()
    return [
        step
        for step, (batch, wanted) in enumerate(zip(batches, expected, strict=True))
        if not all(map(torch.equal, batch, wanted))
    ]


@pytest.mark.parametrize("scene", SCENES)
def test_nothing_goes_wrong_with_every_wait(cuda, data, monkeypatch, scene):
    assert faults(cuda, data, monkeypatch, **SCENES[scene]) == []


@pytest.mark.parametrize("name", WAITS)
def test_something_goes_wrong_without_this_wait(cuda, data, monkeypatch, name):
    callers, scene = WAITS[name]
    wait = SimulatedGpu.block_until

    def wait_elsewhere(self, event):
        stack = [sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name]
        if stack[: len(callers)] != callers:
            wait(self, event)

    monkeypatch.setattr(SimulatedGpu, "block_until", wait_elsewhere)
    assert faults(cuda, data, monkeypatch, **SCENES[scene])


def test_the_list_of_waits_is_complete():
    found = {
        function.name
        for path in Path(shardkit.__file__).parent.glob("**/cuda/*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if getattr(node, "attr", None) == "block_until"
    }
    assert found == {callers[0] for callers, _ in WAITS.values()}


def test_decoding_overlaps_the_training_step(cuda, data):
    """The next batch is decoded while the loop's stream is held up in a step."""
    with Reader(data, 20, device="cuda", decoder="gpu", **OPTIONS) as reader:
        steps = []
        batches = iter(reader)
        next(batches)
        cuda.current_stream(0).put(lambda: steps.append("first"))
        while reader.stats()["gpu_images"] < 5 * 20:  # the fifth reuses the first one's slot
            time.sleep(0.01)
        assert not steps
