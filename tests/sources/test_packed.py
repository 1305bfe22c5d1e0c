import pytest
from sources.helpers import images, read, write_files

import shardkit
from shardkit.errors import ShardkitError, ShardkitWarning

FIRST, SECOND = ("cat/a.jpg", "dog/b.jpg"), ("bird/c.jpg", "cat/d.jpg")


def packed(root, name, files):
    shardkit.pack(write_files(root / "in" / name, images(*files)), root / "all" / name, workers=0)
    return root / "all"


def repacked(source, **options):
    shardkit.pack(source, source.parent / "out", workers=0, overwrite=True, **options)
    dataset = shardkit.Dataset(source.parent / "out")
    assert all(dataset.classes[s.label] == s.key.partition("/")[0] for s in dataset)
    return list(dataset.classes), sorted(sample.key for sample in dataset)


def test_classes_go_by_name_and_keys_are_kept(tmp_path):
    packed(tmp_path, "1", FIRST)
    both = packed(tmp_path, "2", SECOND)
    assert repacked(both) == (["cat", "dog", "bird"], sorted(FIRST + SECOND))
    classes = write_files(tmp_path, {"c.txt": "1 dog\n2 emu\n3 bird\n4 cat\n"}) / "c.txt"
    assert repacked(both, classes=classes)[0] == ["dog", "emu", "bird", "cat"]
    assert repacked(both / "1", classes=classes)[1] == list(FIRST)
    with pytest.raises(ShardkitError, match=r"'cat' .* is not in the class list"):
        repacked(both / "1", classes=write_files(tmp_path, {"c.txt": "x\ny\n"}) / "c.txt")


def test_keys_without_labels_and_without_an_index(tmp_path):
    source = packed(tmp_path, "1", ["a.1.jpg"]) / "1"
    assert read(source).labels == [("a.1.jpg", None)]
    (source / "index.bin").unlink()
    with pytest.raises(ShardkitError, match="--kind webdataset"):
        read(source)
    with pytest.warns(ShardkitWarning, match="keys are lost"):
        assert len(read(source, kind="webdataset").items) == 1


def test_names_beside_bare_numbers(tmp_path):
    both = packed(tmp_path, "1", FIRST)
    write_files(tmp_path, images("x.jpg") | {"list.txt": "x.jpg 1\n"})
    shardkit.pack(tmp_path / "list.txt", both / "2", workers=0)
    with pytest.raises(ShardkitError, match=r"has no class names.*--classes"):
        read(both)
