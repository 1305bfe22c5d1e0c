"""`pack`, `pack --append` and `index` give one verdict on the same tar."""

import os
import shutil

import pytest
from packing.support import class_folder, jpeg
from sources.helpers import tar_bytes, write_files
from support.in_process import shardkit_command

from shardkit import Dataset, ShardkitWarning, pack

pytestmark = pytest.mark.filterwarnings("always::shardkit.ShardkitWarning")

WARNINGS = ["like ids", "have one class", "have a label", "lists of tags", "sorted as text"]
ERRORS = ["not one whole number", "some are names", "has 2 names", "not in the class list"]
ERRORS += ["are bad, and --max-errors", "start at 0", "not text"]
NAMES = ["--classes", "names.txt"]  # owl and fox

# Each sample's `cls`, the flags, and the labels or the error that result, and the warning.
AWKWARD = {
    "whole floats": (["0.0", "1.0", "1e0"], [], [0, 1, 1], None),
    "white space and a BOM": ([" 1\r\n", "\ufeff0"], [], [1, 0], None),
    "full-width digits": (["\uff11", "0"], [], [1, 0], None),
    "missing labels": (["0", "1", "1", "-1", "", None], [], [0, 1, 1, -1, -1, -1], None),
    "names": (["owl", "fox", "owl"], [], ["owl", "fox", "owl"], None),
    "names in another case": (["OWL", "fox"], NAMES, ["owl", "fox"], None),
    "names and places": (["owl", "1"], NAMES, ["owl", "fox"], None),
    "ids": ([f"id{i:02d}" for i in range(25)], [], [f"id{i:02d}" for i in range(25)], "like ids"),
    "one class": (["3", "3"], [], [3, 3], "have one class"),
    "few labels": (["0", "1", "", "", ""], [], [0, 1, -1, -1, -1], "have a label"),
    "tags": (["a", "b", "a b"], [], ["a", "b", "a b"], "lists of tags"),
    "numbered names": (["c2", "c10"], [], ["c2", "c10"], "sorted as text"),
    "a fraction": (["0", "1.5"], [], "not one whole number", None),
    "a negative label": (["0", "-2"], [], "start at 0", None),
    "a binary label": (["0", b"\xff\xfe\xfd"], [], "not text", None),
    "names among numbers": (["0", "owl"], [], "some are names", None),
    "a label past the list": (["0", "2"], NAMES, "has 2 names", None),
    "a name not in the list": (["owl", "bee"], NAMES, "not in the class list", None),
    "bad images within the limit": (["0", "bad", "1"], ["--max-errors", 1], [0, 1], None),
    "too many": (["0", "bad", "bad"], ["--max-errors", 1], "are bad, and --max-errors", None),
    "too many by default": (["0", *["bad"] * 101], [], "are bad, and --max-errors", None),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.chdir(tmp_path)


def verdict(command, folder):
    outcome = shardkit_command(*command, "--workers", 0, "--quiet")
    if outcome.code:
        return next((error for error in ERRORS if error in outcome.err), outcome.err), None
    dataset = Dataset(folder)
    samples = sorted((each for each in dataset if each.key != "seed"), key=lambda each: each.key)
    labels = [dataset.classes[s.label] if dataset.classes else s.label for s in samples]
    return labels, next((warning for warning in WARNINGS if warning in outcome.err), None)


@pytest.mark.parametrize("case", AWKWARD)
def test_all_three_agree(tmp_path, case):
    cells, flags, result, warning = AWKWARD[case]
    members = {}
    for i, cell in enumerate(cells):
        members[f"{i:03d}.jpg"] = b"no image" if cell == "bad" else jpeg(0)
        if cell is not None:
            text = "0" if cell == "bad" else cell
            members[f"{i:03d}.cls"] = text.encode() if isinstance(text, str) else text
    write_files(tmp_path, {"tars/0.tar": tar_bytes(members), "names.txt": "owl\nfox\n"})
    pack([{"image": jpeg(1), "key": "seed"}], "grown", workers=0)
    verdicts = {
        "pack": verdict(["pack", "tars/0.tar", "packed", *flags], "packed"),
        "append": verdict(["pack", "tars/0.tar", "grown", "--append", *flags], "grown"),
        "index": verdict(["index", "tars", *flags], "tars"),
    }
    assert verdicts == dict.fromkeys(verdicts, (result, warning))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_dataset_vouches_only_for_its_own_classes(tmp_path, recwarn, dry_run):
    def append(classes):
        rows = "".join(f"{classes[-1]}/{i}.jpg,{name}\n" for i, name in enumerate(classes))
        files = {row.partition(",")[0]: jpeg(next(seeds)) for row in rows.split()}
        source = write_files(tmp_path, files | {"list.csv": f"path,label\n{rows}"}) / "list.csv"
        pack(source, "grown", append=True, dry_run=dry_run, workers=0)

    seeds, many = iter(range(50, 200)), [f"id{i:02d}" for i in range(50)]
    pack(class_folder(tmp_path / "first", 50, many[:25]), "grown", workers=0)
    append([*many[2:25], "bee", "ant"])
    append(["eel"] * 3)
    assert not recwarn
    with pytest.warns(ShardkitWarning, match="25 classes for 25 samples, like ids"):
        append(many[25:])


def test_an_append_judges_the_room_by_what_is_new(tmp_path, monkeypatch, recwarn):
    size = pack(class_folder(tmp_path / "source", 60), "grown", workers=0).datasets[0].bytes
    usage = shutil.disk_usage(tmp_path)._replace(free=size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    new = [(f"cat/new-{i}.jpg", jpeg(i)) for i in range(60, 120)]
    pack(write_files(tmp_path / "source", dict(new[:3])), "grown", append=True, workers=0)
    assert not recwarn
    with pytest.warns(ShardkitWarning, match="Space looks short"):
        pack(write_files(tmp_path / "source", dict(new)), "grown", append=True, workers=0)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_packed_labels_past_the_class_list_are_explained(tmp_path, flags):
    pack([(jpeg(i), i) for i in range(3)], "first", workers=0)
    write_files(tmp_path, {"names.txt": "owl\nfox\n"})
    assert verdict(["pack", "first", "second", *NAMES, *flags], "second") == ("has 2 names", None)
