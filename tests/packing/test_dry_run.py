import json

import pytest
from packing.support import run_pack
from sources.helpers import images, jpeg, no_warnings, tar_bytes, write_files

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack

ANIMALS = images(*(f"train/owl/{i}.jpg" for i in range(3)), "train/fox/1.jpg", "val/fox/9.jpg")


def test_a_dry_run_tells_what_the_pack_then_makes(tmp_path):
    source = write_files(tmp_path / "in", ANIMALS | {"val/fox/9.txt": "a fox", "val/a.pdf": "x"})
    with no_warnings():
        preview = pack(source, tmp_path / "out", dry_run=True, workers=2).preview
        assert not (tmp_path / "out").exists()
        result = pack(source, tmp_path / "out")
    train, val = preview.splits
    assert (preview.kind, preview.classes, preview.warnings) == ("folder", ["fox", "owl"], [])
    assert [*train.class_counts.items()] == [("owl", 3), ("fox", 1)]
    assert [vars(each) for each in (*val.examples, *val.left_out)] == [
        {
            "key": "fox/9.jpg",
            "label": 0,
            "class_name": "fox",
            "caption": "a fox",
            "mask_values": None,
            "boxes": None,
            "arrays": {},
        },
        {"reason": "the extension is not an image's", "count": 1, "example": "a.pdf"},
    ]
    for split, dataset in zip(preview.splits, result.datasets, strict=True):
        assert split.samples == dataset.samples
        assert split.estimated_bytes == dataset.bytes - 1024  # a tar's end


def test_the_command_line(tmp_path, capsys):
    source = write_files(tmp_path / "in", images("a\x1b/1.jpg", "a\x1b/2.jpg"))
    text = run_pack(source, tmp_path / "out", "--dry-run").stdout
    assert "Largest   a\\x1b (2)" in text
    assert "Sample    a\\x1b/" in text
    printed = json.loads(run_pack(source, tmp_path / "out", "--dry-run", "--json").stdout)
    assert (printed["dry_run"], printed["splits"][0]["samples"]) == (True, 2)
    assert "one class" in printed["warnings"][0]
    assert not (tmp_path / "out").exists()
    pack(write_files(tmp_path / "two", ANIMALS), tmp_path / "out", progress=True)
    assert (
        "  train: 4 samples, 2 classes, labels from the folders' names" in capsys.readouterr().err
    )


def listed(root, cells):
    rows = "".join(f"a.jpg,{cell}\n" for cell in cells)
    return write_files(root, images("a.jpg") | {"l.csv": f"path,label\n{rows}"}) / "l.csv"


def sharded(root, cells):
    files = {}
    for i, cell in enumerate(cells):
        files |= {f"{i}.jpg": jpeg(), f"{i}.cls": str(cell).encode()}
    return write_files(root, {"a.tar": tar_bytes(files)}) / "a.tar"


@pytest.mark.parametrize("write", [listed, sharded])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["owl"] * 3, "one class, 'owl'"),
        (range(20), "20 classes for 20 samples"),
        ([0, 1, "", "", ""], "Only 2 of the 5 samples"),
        (["haze", "haze road", "road haze"], "lists of tags"),
        (["haze", "road", "haze|road"], "lists of tags"),
        ([f"a kite over a {word} roof" for word in ("red", "flat", "wet")], "like sentences"),
    ],
)
def test_results_that_are_rarely_meant(tmp_path, write, cells, message):
    source = write(tmp_path / "in", cells)
    with pytest.warns(ShardkitWarning, match=f"{message}.*--label-column none"):
        pack(source, tmp_path / "a")
    names = "".join(f"{name}\n" for name in dict.fromkeys(cells) if name != "")
    with no_warnings():
        pack(source, tmp_path / "b", label_column="none")
        pack(source, tmp_path / "c", classes=write_files(tmp_path, {"c.txt": names}) / "c.txt")


@pytest.mark.parametrize("write", [listed, sharded])
@pytest.mark.parametrize(
    "cells", [[0, 1, 2] * 8, ["hot dog", "dog", "red fox", "fox"] * 2, ["owl", "fox", ""], [""] * 3]
)
def test_ordinary_labels_get_no_warning(tmp_path, write, cells):
    with no_warnings():
        assert pack(write(tmp_path / "in", cells), tmp_path / "out").samples == len(cells)


def test_numbered_folders_out_of_order(tmp_path):
    source = write_files(tmp_path / "in", images("1/a.jpg", "2/a.jpg", "10/a.jpg"))
    with pytest.warns(ShardkitWarning, match="'10' gets the label 1. Give .* --classes"):
        pack(source, tmp_path / "out", dry_run=True)


def test_numbers_and_names_do_not_share_labels(tmp_path):
    with pytest.raises(ShardkitError, match="numbers, and some are names such as 'owl'"):
        pack(sharded(tmp_path / "in", [0, "owl"]), tmp_path / "out")


def test_the_encoding(tmp_path):
    source = listed(tmp_path / "in", ["сова", "лиса"])
    source.write_bytes(source.read_text("utf-8").encode("cp1251"))
    with no_warnings():
        pack(source, tmp_path / "out", encoding="cp1251")
    assert list(Dataset(tmp_path / "out").classes) == ["лиса", "сова"]
    with pytest.raises(UsageError, match="--encoding must be"):
        pack(source, tmp_path / "out", encoding="hex")
