"""What YOLO's longer lines hold, and the splits of its data.yaml."""

import json

import numpy as np
import pytest
from packing.support import skipped
from sources.annotations.test_boxes import HALVED, OBJECTS, as_coco, run
from sources.helpers import jpeg, no_warnings, write_files, zip_bytes

from shardkit import Dataset, ShardkitError, ShardkitWarning, pack
from shardkit.sources.annotations.boxes import MAX_TEXT_BYTES

BOX = "1 .375 .5 .5 .5"  # the first of HALVED
NAMES = "names: [cat, dog]\n"


def first_box(root, line, config=None):
    files = {f"boxes/{name}.txt": line for name in "ab"}
    with no_warnings():
        return run(root, files | ({"data.yaml": config} if config else {}))["a.jpg"][0][0]


@pytest.mark.parametrize("points", [".3 .4 .5 .6", ".3 .4 2 0 0 0", ".3 .4 2", "0 0 .3 .4"])
def test_keypoints_are_never_taken_for_a_polygon(tmp_path, points):
    with pytest.raises(ShardkitError, match=r"boxes has.*kpt_shape.*task: segment"):
        first_box(tmp_path, f"{BOX} {points}")
    assert first_box(tmp_path, f"{BOX} {points}", NAMES + "kpt_shape: [2, 3]") == HALVED[0][0]


@pytest.mark.parametrize(
    ("line", "config", "box"),
    [
        ("1 .125 .25 .625 .5 .25 .75", None, HALVED[0][0]),
        ("1 .75 .25 1.25 .5 .75 .75 .5 .5", None, [4, 1.5, 8, 4.5]),
        ("1 .875 .5 .5 1.25", None, [5, 0, 8, 6]),
        (f"{BOX} .25 .25", NAMES + "task: segment", [2, 1.5, 4, 3]),
    ],
)
def test_shapes_give_their_clipped_bounds(tmp_path, line, config, box):
    assert first_box(tmp_path, line, config) == box


@pytest.mark.parametrize(("corners", "config"), [([4], None), ([4], NAMES), ([3, 9], None)])
def test_many_small_shapes_are_not_taken_for_keypoints(tmp_path, corners, config):
    random, lines = np.random.default_rng(0), []
    for count in corners * 50:
        points = random.uniform(0.15, 0.8, 2) + random.uniform(-0.1, 0.1, (count, 2))
        lines.append(" ".join(map(str, [1, *points.flat])))
    assert len(first_box(tmp_path, "\n".join(lines), config)) == 4


def test_a_huge_file_is_a_bad_one(tmp_path):
    assert run(
        tmp_path, {"boxes/a.txt": BOX, "boxes/b.txt": " " * (MAX_TEXT_BYTES + 1)}
    ).keys() == {"a.jpg"}
    assert "over the limit" in skipped(tmp_path / "out")[0]["reason"]


def test_panoptic_coco_gives_its_segments_boxes(tmp_path):
    whole = json.loads(as_coco({"a.jpg": OBJECTS, "b.jpg": []}))
    whole["annotations"] = [{"image_id": 10, "segments_info": whole["annotations"]}]
    assert run(tmp_path, {"boxes/a.json": json.dumps(whole)})["a.jpg"] == HALVED


def farm(config):
    files = {"data.yaml": NAMES + config}
    for name in "barn/1", "barn/2", "field/3", "pond/4":
        files |= {f"images/{name}.jpg": jpeg(), f"labels/{name}.txt": BOX}
    files["lists/a.txt"] = "./images/barn/1.jpg\r\n\r\nimages\\barn\\2.jpg\r\nimages/field/3.jpg"
    return files | {"lists/b.txt": "/home/someone/farm/images/pond/4.jpg\n"}


def keys(result):
    return {each.split: sorted(s.key for s in Dataset(each.path)) for each in result.datasets}


SPLITS = {
    "train": ["images/barn/1.jpg", "images/barn/2.jpg", "images/field/3.jpg"],
    "val": ["images/pond/4.jpg"],
}


@pytest.mark.parametrize("boxes", ["data.yaml", "labels"])
@pytest.mark.parametrize(
    "config",
    [
        "train: [images/barn, images/field]\nval: images/pond\ntest:",
        "path: ../datasets/farm\ntrain: lists/a.txt\nval: [lists/b.txt]\ntest: gone",
        "path: images\ntrain:\n  - barn\n  - field/\nval: pond",
        "train: [../images/barn, ../images/field]\nval: ../images/pond",
    ],
)
def test_the_configs_splits_stay_apart(tmp_path, config, boxes):
    write_files(tmp_path / "farm", farm(config))
    with no_warnings():
        result = pack(tmp_path / "farm", tmp_path / "out", boxes=tmp_path / "farm" / boxes)
    assert keys(result) == SPLITS
    assert [each.classes for each in result.datasets] == [0, 0]


def test_they_can_be_packed_together(tmp_path):
    write_files(source := tmp_path / "farm", farm("train: lists/a.txt\nval: lists/b.txt"))
    result = pack(source, tmp_path / "out", boxes=source / "data.yaml", split_column="none")
    assert [(each.split, each.samples) for each in result.datasets] == [("", 4)]


def test_a_config_in_an_archive(tmp_path):
    files = farm("train: lists/a.txt\nval: lists/b.txt").items()
    inside = {name: data if name.endswith("jpg") else data.encode() for name, data in files}
    write_files(tmp_path, {"farm.zip": zip_bytes(inside)})
    assert keys(pack(tmp_path / "farm.zip", tmp_path / "out", boxes="labels")) == SPLITS


def test_images_in_no_split(tmp_path):
    source, options = tmp_path / "farm", {"boxes": tmp_path / "farm/data.yaml"}
    write_files(source, farm("train: images/barn\nval: images/lake"))
    with pytest.raises(ShardkitError, match="val: images/lake"):
        pack(source, tmp_path / "out", **options)
    write_files(source, farm("train: images/barn\nval: images/pond"))
    with pytest.warns(ShardkitWarning, match="field/3.jpg, in none of its splits"):
        assert pack(source, tmp_path / "out", **options).samples == 3


def test_a_split_whose_boxes_are_misnamed_is_not_packed_without_them(tmp_path):
    files = {"images/train/1.jpg": jpeg(), "images/val/2.jpg": jpeg()}
    write_files(tmp_path, files | {"labels/train/1.txt": BOX, "labels/val/02.txt": BOX})
    with pytest.raises(ShardkitError, match=r"val/02\.txt and .*val/2\.jpg"):
        pack(tmp_path / "images", tmp_path / "out", boxes=tmp_path / "labels")
