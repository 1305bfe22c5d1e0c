"""The examples for segmentation, detection, super-resolution and text-to-image, at a tiny size."""

import json
import runpy
import sys

import pytest
import torch
from support.annotated import scene, shape_of
from training.launch import ROOT

import shardkit

NAMES = ["", "red", "green", "blue"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = [scene(number, *shape_of(number)) for number in range(1, 17)]
    for sample in samples:
        sample["box_labels"] = [NAMES[label] for label in sample["box_labels"]]
        sample["hr"] = sample["image"].repeat(2, axis=0).repeat(2, axis=1)
    folder = tmp_path_factory.mktemp("scenes") / "data"
    shardkit.pack(samples, folder, paired={"hr": "hr"}, workers=0)
    return folder


@pytest.fixture
def run(scenes, monkeypatch, capsys):
    def run(script, options):
        monkeypatch.setattr(sys, "argv", [script, str(scenes), *options.split()])
        runpy.run_path(str(ROOT / "scripts/examples" / script), run_name="__main__")
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        losses = [line["loss"] for line in lines if "loss" in line]
        assert min(losses[2:]) < 0.9 * losses[0]
        return lines[-1]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a team of threads only slows such small work down
    yield run
    torch.set_num_threads(threads)


def test_segmentation(run):
    run("train_segmentation.py", "--classes=4 --size=48 --epochs=5 --batch-size=8")


def test_super_resolution(run):
    run("train_super_resolution.py", "--size=16 --epochs=4 --batch-size=4")


def test_detection(run):
    found = run("train_detection.py", "--size=64 --epochs=5 --batch-size=8")
    assert found["class"] in NAMES and len(found["box"]) == 4


def test_text_to_image(run):
    assert run("train_text_to_image.py", "--size=32 --epochs=3 --batch-size=4")["shapes"] > 3
