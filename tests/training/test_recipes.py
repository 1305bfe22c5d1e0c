"""docs/recipes.md, run as it stands."""

import collections
import json

import numpy as np
from support.pictures import encode, picture
from training.launch import ROOT
from training.test_docs import BLOCK, run_commands

from shardkit import CenterCrop, Reader, pack


def write(folder, name, classes):
    for i, label in enumerate(classes):
        path = folder / name / label / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(32, 32, [i, len(name)])))
        path.with_suffix(".json").write_text(json.dumps({"similarity": i % 10 / 10}))


def make(folder, name, classes):
    write(folder, name, classes)
    pack(folder / name, folder / "packed" / name, size=32, workers=0)


def classes_in_an_epoch(dataset):
    with Reader(dataset, 50, shuffle=True, crop=CenterCrop(8)) as reader:
        return collections.Counter(dataset.classes[i] for _, labels in reader for i in labels)


def test_the_recipes_do_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path, "photos", ["cat"] * 200 + ["dog"] * 90 + ["owl"] * 10)
    make(tmp_path, "drawings", ["ant"] * 20 + ["bee"] * 20)
    write(tmp_path, "this-week", ["owl"] * 5 + ["ant"] * 3)
    names = {}
    for language, code in BLOCK.findall((ROOT / "docs/recipes.md").read_text()):
        run_commands(code) if language == "sh" else exec(code, names)

    assert classes_in_an_epoch(names["val"]) == {"cat": 20, "dog": 9, "owl": 1}
    assert not set(names["train"].keys) & set(names["val"].keys)
    assert classes_in_an_epoch(names["few_shot"]) == {"cat": 2, "dog": 1}
    assert len(names["good"]) == 179 and "cat/7.jpg" not in names["good"].keys
    assert classes_in_an_epoch(names["fixed"]) == {"cat": 199, "dog": 91, "owl": 10}
    np.testing.assert_allclose(np.sum(names["smoothed"].targets, axis=1), 1, rtol=1e-6)
    assert names["scored"][names["photos"].index_of("cat/5.jpg")].label == 0.5
    balanced = classes_in_an_epoch(names["balanced"])
    assert balanced.total() == 300 and all(85 <= count <= 115 for count in balanced.values())
    assert names["both"].classes == ["cat", "dog", "owl", "ant", "bee"]
    blend = classes_in_an_epoch(names["blend"])
    assert (blend.total(), blend["ant"] + blend["bee"]) == (1000, 300)
    assert classes_in_an_epoch(names["grown"]) == {"cat": 200, "dog": 90, "owl": 15, "ant": 3}
    assert names["grown"].classes == ["cat", "dog", "owl", "ant"]
    assert names["grown"].keys[:300] == names["photos"].keys
    assert names["more_val"].keys[:30] == names["val"].keys and len(names["more_train"]) == 277
