"""A validation or test split keeps its pixels."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from packing.support import class_folder, contents, jpeg
from PIL import Image
from support.in_process import shardkit_command
from support.pictures import picture

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.sources.names import purpose_of

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")

SIDE = 272


def photos(folder, count=4):
    return class_folder(folder, count, ("cat", "dog"), (SIDE, SIDE))


@pytest.fixture
def source(tmp_path):
    photos(tmp_path / "source/train")
    for number in range(4):
        (folder := tmp_path / "source/Validation" / ("cat", "dog")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(picture(SIDE, SIDE, 100 + number)).save(folder / f"{number}.png")
    return tmp_path / "source"


def sides(folder):
    return {min(sample.image().shape[:2]) for sample in Dataset(folder)}


def add_photo(folder, seed):
    (folder / "cat").mkdir(parents=True, exist_ok=True)
    (folder / f"cat/new{seed}.jpg").write_bytes(jpeg(seed, SIDE, SIDE))


def test_names():
    evaluation = "val VAL Validation valid val2017 ILSVRC2012_img_val.tar TestImages pets-test dev"
    evaluation += " test-dev2017 COCOValSet minival PublicTest testA eval held-out val-*.tar"
    assert {purpose_of(name) for name in evaluation.split()} == {"evaluation"}
    training = "train Training trainval train_val train_test_split ImageNetTrain"
    assert {purpose_of(name) for name in training.split()} == {"training"}
    others = "out latest contest festival values interval medieval my-dev restval"
    assert {purpose_of(name) for name in others.split()} == {None}


@pytest.mark.parametrize(
    ("given", "train", "val"),
    [
        ({}, 256, SIDE),
        ({"size": 64}, 64, 64),
        ({"size": 256}, 256, 256),
        ({"eval_size": 260}, 256, 260),
        ({"size": 64, "eval_size": 0}, 64, SIDE),
        ({"pixels": "native"}, SIDE, SIDE),
        ({"pixels": "native", "eval_size": 64}, SIDE, 64),
    ],
)
def test_the_sizes(source, tmp_path, given, train, val):
    pack(source, out := tmp_path / "out", **given)
    assert (sides(out / "train"), sides(out / "val")) == ({train}, {val})
    assert {each.status for each in pack(source, out, **given).datasets} == {"already packed"}
    assert {each.status for each in pack(source, out, **given, append=True).datasets} == {
        "nothing new"
    }


def test_the_default_keeps_the_pixels_and_says_so(source, tmp_path):
    train, val = pack(source, out := tmp_path / "out", dry_run=True).preview.splits
    assert "kept up to 1,024 px" in shardkit_command("pack", source, out).err
    for sample in Dataset(out / "val"):  # with the training split's member name
        original = np.asarray(Image.open(source / "Validation" / sample.key), int)
        assert "jpg" in sample.fields and abs(sample.image() - original).max() <= 4
    assert (train.size, val.size) == (256, 1024)
    assert val.estimated_bytes == pytest.approx(
        (out / "val/shard-000000.tar").stat().st_size, rel=0.05
    )
    splits = json.loads(shardkit_command("info", out, "--json").out)["splits"]
    assert [each["training_size"] for each in splits.values()] == [None, 256]
    with pytest.raises(ShardkitError, match="--size was 1024 and is now 256"):
        pack(source, out, size=256)


def test_all_splits_take_the_training_splits_format(tmp_path):
    source = class_folder(tmp_path / "source/val", 4, ("cat", "dog"), (32, 32)).parent
    for number, name in enumerate(("cat", "dog")):
        (source / "train" / name).mkdir(parents=True)
        Image.fromarray(picture(32, 32, 50 + number)).save(source / "train" / name / "0.png")
    pack(source, out := tmp_path / "out")
    assert all("png" in sample.fields for sample in Dataset(out / "val"))


def test_a_copy_of_a_split_knows_the_training_size(source, tmp_path):
    pack(source, out := tmp_path / "out")
    pack(Dataset(out / "val").select([0, 1, 2]), tmp_path / "clean/val")
    assert Dataset(tmp_path / "clean/val").training_size == 256


def test_a_picture_beyond_the_limit_is_shrunk_with_its_mask_and_boxes(tmp_path):
    image, mask = np.zeros((1280, 1280, 3), "u1"), np.zeros((1280, 1280), "u1")
    sample = {"image": image, "mask": mask, "boxes": [[0, 0, 640, 640]], "box_labels": [1]}
    pack([sample], tmp_path / "val")
    (stored,) = Dataset(tmp_path / "val")
    assert stored.image().shape[:2] == stored.mask().shape == (1024, 1024)
    assert stored.boxes()[0].tolist() == [[0, 0, 512, 512]]


@pytest.mark.parametrize(
    ("name", "dest", "side"),
    [
        ("val", "out", SIDE),
        ("valid/images", "out", SIDE),
        ("pets_test.tar", "out", SIDE),
        ("photos", "out/Test", SIDE),
        ("train", "out/val", SIDE),
        ("val", "out/train", 256),
        ("test/photos", "out", 256),
    ],
)
def test_a_split_on_its_own(tmp_path, name, dest, side):
    if name.endswith(".tar"):
        with tarfile.open(tmp_path / name, "w") as archive:
            archive.add(photos(tmp_path / "photos"), ".")
    else:
        photos(tmp_path / name)
    pack(tmp_path / name, tmp_path / dest)
    assert sides(tmp_path / dest) == {side}


def test_samples_that_know_their_split(tmp_path):
    class Samples(list):
        split = "validation"

    pack(Samples([{"image": jpeg(0, SIDE, SIDE)}]), tmp_path / "out")
    assert sides(tmp_path / "out") == {SIDE}


def test_eval_size_without_such_a_split(tmp_path):
    with pytest.warns(ShardkitWarning, match="--eval-size has no effect"):
        pack(photos(tmp_path / "photos"), tmp_path / "out", eval_size=64)


def test_appends_and_repairs_keep_each_splits_size(source, tmp_path):
    pack(source, out := tmp_path / "out")
    whole = contents(out)
    for lost in "val", "train":
        shutil.rmtree(out / lost)
        pack(source, out, repair=True)
        assert contents(out) == whole
    for seed, split in enumerate(("train", "Validation", "test"), 200):
        add_photo(source / split, seed)
    with pytest.raises(UsageError, match="--eval-size was 1024 and is now 512"):
        pack(source, out, append=True, eval_size=512)
    with pytest.raises(UsageError, match="--size was 256 and is now 512"):
        pack(source, out, append=True, size=512)
    pack(source, out, append=True)
    add_photo(tmp_path / "more", 300)
    pack(tmp_path / "more", out / "val", append=True, size=256, eval_size=1024)
    assert [sides(out / split) for split in ("train", "val", "test")] == [{256}, {SIDE}, {SIDE}]
    assert len(Dataset(out / "val")) == 6


def test_an_earlier_versions_dataset_keeps_its_size(source, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("shardkit.packing.origin.RESTART_MCUS", None)
        pack(source, out := tmp_path / "out", size=256)
    with pytest.warns(ShardkitWarning, match="val is from an earlier version"):
        assert {each.status for each in pack(source, out).datasets} == {"already packed"}
    for seed, split in enumerate(("Validation", "test"), 200):
        add_photo(source / split, seed)
    pack(source, out, append=True)
    assert sides(out / "val") == sides(out / "test") == {256}
    pack(source, out, overwrite=True)
    assert sides(out / "val") == {SIDE}
