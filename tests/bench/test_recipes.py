import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.pictures import picture, write_dataset, write_folder

from shardkit import CenterCrop, RandomResizedCrop, Reader, UsageError, pack
from shardkit.bench import report
from shardkit.bench.findings import BenchOptions
from shardkit.bench.probe import measure
from shardkit.bench.probe.runner import ProbeFailed
from shardkit.bench.recipes.load import load_recipe
from shardkit.bench.recipes.recipe import workload
from shardkit.bench.recipes.standard import STANDARD

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

TRAINING_SCRIPT = """
import argparse
import timm.data
from torchvision import transforms as T
from torchvision.transforms import v2
from shardkit import Buckets, CenterCrop, RandomResizedCrop, augment
from sizes import SIDE

argparse.ArgumentParser().parse_args()
v1 = T.Compose([T.RandomResizedCrop(SIDE), T.ColorJitter(0.4), T.ToTensor()])
steps = [v2.Resize((30, 30)), v2.CenterCrop(SIDE)]
ours = [RandomResizedCrop(SIDE), augment.RandAugment()]
views = [v1, T.Compose([T.RandomResizedCrop(8)]), [RandomResizedCrop(8)]]
no_crop = T.Compose([T.RandomHorizontalFlip(), T.ColorJitter(0.4)])
arguments = {"crop": CenterCrop(SIDE), "augment": augment.ColorJitter(0.4), "dtype": "bfloat16"}
buckets = {"crop": Buckets([(16, 32), (32, 16)])}
python = T.Compose([T.RandomResizedCrop(SIDE), T.RandomPerspective(), T.ToTensor()])

def made():
    return timm.data.create_transform(SIDE, is_training=True, auto_augment="rand-m9-mstd0.5-inc1")

def needs_size(size):
    return v1

def fails(image):
    return 1 / 0

def broken():
    raise KeyError("size")

nothing, number, a_class = None, 7, T.RandomResizedCrop
parts = [T.Compose([T.RandomResizedCrop(SIDE)]), T.Compose([T.ToTensor()])]
mixed = [augment.RandAugment(), T.RandomPerspective()]
twice = [RandomResizedCrop(SIDE, flip=True), augment.RandomHorizontalFlip()]
misspelt = {"augmnt": v1}

if __name__ == "__main__":
    raise SystemError("it began to train")
"""


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    Path("my code").mkdir()
    Path("my code/train.py").write_text(TRAINING_SCRIPT)
    Path("my code/sizes.py").write_text("SIDE = 24")
    Path("exits.py").write_text("import sys; sys.exit(3)")
    Path("typo.py").write_text("\nimport torchvisio")
    yield
    sys.modules.pop("sizes", None)


def work_of(text, for_folders=False):
    return workload(load_recipe(text, for_folders))


@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_recipe_is_the_same_with_and_without_torchvision(name, tmp_path):
    dataset = write_dataset(tmp_path / "packed", [3])
    works = work_of(name), work_of(name.upper().replace("_", "-"), for_folders=True)
    ours, theirs = (
        next(iter(Reader(dataset, 3, seed=0, **work.arguments))).images for work in works
    )
    assert all(np.array_equal(*pair) for pair in zip(ours, theirs, strict=True))
    on_pil = works[1].on_pil(Image.fromarray(picture(64, 48, 0)))
    shapes = [view.shape for view in ([on_pil] if torch.is_tensor(on_pil) else on_pil)]
    assert shapes == [view.shape[1:] for view in ours]


@pytest.mark.parametrize(
    ("name", "views", "native", "on_pil", "crop"),
    [
        ("v1", 1, True, True, RandomResizedCrop((24, 24))),
        ("steps", 1, True, True, CenterCrop((24, 24), (30, 30))),
        ("ours", 1, True, False, RandomResizedCrop(24)),
        ("views", 3, True, False, RandomResizedCrop((24, 24))),
        ("made", 1, True, True, RandomResizedCrop((24, 24))),
        ("no_crop", 1, True, True, RandomResizedCrop(224, flip=True)),
        ("arguments", 1, True, False, CenterCrop(24)),
        ("python", 1, False, True, RandomResizedCrop(224, flip=True)),
    ],
)
def test_the_forms_of_a_users_recipe(name, views, native, on_pil, crop):
    work = work_of(f"my code/train.py:{name}")
    assert (work.views, work.native, bool(work.on_pil), work.crop) == (views, native, on_pil, crop)


def test_a_recipe_in_a_module():
    work = work_of("torchvision.models:ResNet50_Weights.IMAGENET1K_V2.transforms")
    assert work.crop == CenterCrop(224, 232) and work.native


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fast", "choose one of trivial_augment, deit"),
        ("", "choose one of"),
        ("my code/train.py", "FILE.py:NAME"),
        ("my code/train.py:", "FILE.py:NAME"),
        ("train.py:v1", "no Python file train.py"),
        ("no_such_module:v1", "No module named 'no_such_module'"),
        ("typo.py:v1", "line 2 of .*typo.py: ModuleNotFoundError"),
        ("exits.py:v1", "ended the program"),
        ("my code/train.py:v3", "has no v3"),
        ("my code/train.py:broken", r"calling broken\(\) failed at line .*KeyError"),
        ("my code/train.py:nothing", "is None"),
        ("my code/train.py:number", "7 has no native form"),
        ("my code/train.py:a_class", "is a class"),
        ("my code/train.py:parts", "only some of these crop"),
        ("my code/train.py:mixed", "RandomPerspective has no native form"),
        ("my code/train.py:twice", "flip is given twice"),
        ("my code/train.py:misspelt", "not 'augmnt'"),
    ],
)
def test_a_bad_recipe_is_refused(text, words):
    with pytest.raises(UsageError, match=f"^--recipe {text}: .*{words}"):
        work_of(text)


def measured(path, name, **options):
    options = BenchOptions(seconds=0.05, recipe=f"my code/train.py:{name}", **options)
    return report.as_dict(measure([str(path)], options))["results"][0]


@pytest.mark.parametrize("name", ["made", "arguments", "buckets", "python"])
def test_a_dataset_is_measured_with_the_recipe(name, tmp_path):
    result = measured(write_dataset(tmp_path / "packed", [12]), name, epochs=1)
    assert result["recipe"]["images_per_s"]["cpu"] > 0 and len(result["epochs"]["each"]) == 1
    assert result["recipe"]["native"] == (name != "python")
    assert ("RandomPerspective" in "".join(result["notes"])) == (name == "python")


def test_a_folder_runs_the_library_and_its_estimate_the_native_form(tmp_path):
    result = measured(write_folder(tmp_path / "folder", 6), "no_crop", epochs=1)
    assert result["recipe"]["images_per_s"]["cpu"] > 0 and not result["recipe"]["native"]
    estimate = result["packed_estimate"]
    assert estimate["images_per_s"] <= estimate["recipe_images_per_s"]
    assert "The recipe has no crop" in "".join(result["notes"])


@pytest.mark.parametrize(
    ("name", "words"), [("fails", "ZeroDivisionError"), ("needs_size", "must need no arguments")]
)
def test_a_recipe_that_fails_on_a_picture_is_told(name, words, tmp_path):
    for path in write_folder(tmp_path / "folder", 3), write_dataset(tmp_path / "packed", [3]):
        with pytest.raises(ProbeFailed, match=words):
            measured(path, name)


def test_a_recipe_that_needs_more_pixels_is_measured_with_a_note(tmp_path):
    pack(write_folder(tmp_path / "folder", 6), tmp_path / "packed", size=16)
    result = measured(tmp_path / "packed", "arguments")
    assert result["recipe"]["images_per_s"]["cpu"] > 0 and "--size 24" in "".join(result["notes"])
