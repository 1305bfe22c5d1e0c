import os
import shutil

import pytest
from sources.helpers import images, jpeg, no_warnings, read, read_splits, write_files

from shardkit.errors import ShardkitError, ShardkitWarning, UsageError
from shardkit.sources import files
from shardkit.sources.base import MAX_FILE_BYTES


def test_order_and_labels_are_those_of_image_folder(tmp_path):
    from torchvision.datasets import ImageFolder

    names = "b/z.jpg", "b/a/1.jpg", "b/a b/1.jpg", "b/a/c/1.jpg", "b-c/1.JPEG", "B/1.png"
    write_files(tmp_path, images(*names, "10/1.jpg", "9/1.jpg", "b/a.jpg", "b/a/z.jpg"))
    expected, found = ImageFolder(tmp_path), read(tmp_path)
    assert found.classes == expected.classes
    assert found.labels == [(os.path.relpath(p, tmp_path), n) for p, n in expected.samples]
    assert all(item.image == (tmp_path / item.name).read_bytes() for item in found.items)


def test_parts_follow_the_inodes_and_the_order_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_ENTRIES", 4)
    first = write_files(tmp_path / "a", {f"c{i % 3}/{99 - i}.jpg": jpeg(i) for i in range(20)})
    found, copy = read(first), read(shutil.copytree(first, tmp_path / "b"))
    inodes = [(first / e.name).stat().st_ino for part in found.source.parts for e in part.read()]
    assert len(found.source.parts) == 5
    assert inodes == sorted(inodes)
    assert (found.items, found.source.fingerprint) == (copy.items, copy.source.fingerprint)


def test_edits_show_in_the_fingerprint_or_the_stamp(tmp_path):
    before = read(write_files(tmp_path, images("a/1.jpg", "b/2.jpg"))).source
    os.utime(tmp_path / "a/1.jpg", (1, 1))
    touched = read(tmp_path).source
    assert touched.fingerprint == before.fingerprint
    assert touched.stamp != before.stamp
    assert read(write_files(tmp_path, {"a/1.txt": "new"})).source.fingerprint != before.fingerprint


def test_odd_names(tmp_path):
    names = ["a.1.jpg", "a.1.png", "two words.jpg", "猫.jpg", os.fsdecode(b"\xff\xe9.jpg")]
    names = [f"é c.d/{name}" for name in (*names, "x" * 150 + ".jpg")]
    assert {item.name for item in read(write_files(tmp_path, images(*names))).items} == {*names}


def test_clutter_is_ignored_and_other_files_are_counted(tmp_path):
    clutter = ".git/1.jpg", "__MACOSX/a/1.jpg", "lost+found/1.jpg", "a/._1.jpg", "a/Thumbs.db"
    write_files(tmp_path, images("a/1.jpg", "b/1.jpg", "a/x.pdf", "b/2.txt", "top.jpg", *clutter))
    found = read(tmp_path)
    assert (found.classes, found.errors) == (["a", "b"], {})
    assert found.labels == [("a/1.jpg", 0), ("b/1.jpg", 1)]
    assert found.left_out == ["a/x.pdf", "b/2.txt", "top.jpg"]


def test_flat_folder_with_sidecars(tmp_path):
    sidecars = {"a.1.txt": "one", "a.1.png.json": "{}", "b.TXT": "two"}
    found = read(write_files(tmp_path, images("a.1.jpg", "a.1.png", "b.jpg", "c.jpg") | sidecars))
    assert found.classes is None
    assert [(item.label, item.fields) for item in found.items] == [
        (None, {"txt": b"one"}),
        (None, {"txt": b"one", "json": b"{}"}),
        (None, {"txt": b"two"}),
        (None, {}),
    ]


def test_mostly_loose_images_are_ambiguous(tmp_path):
    write_files(tmp_path, images("1.jpg", "2.jpg", "old/3.jpg"))
    with pytest.raises(ShardkitError, match="--kind flat"):
        read(tmp_path)
    assert [label for _, label in read(tmp_path, kind="flat").labels] == [None] * 3
    assert read(tmp_path, kind="classes").labels == [("old/3.jpg", 0)]


def test_links_are_followed_without_looping(tmp_path):
    root = write_files(tmp_path / "root", images("a/1.jpg"))
    write_files(tmp_path / "elsewhere", images("2.jpg"))
    links = {"b": "../elsewhere", "a/up": "..", "a/top": "../..", "a/3.jpg": "1.jpg"}
    for name, target in (links | {"a/gone.jpg": "nowhere", "a/self.jpg": "self.jpg"}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "a/pipe.jpg")
    found = read(root)
    assert found.labels == [("a/1.jpg", 0), ("a/3.jpg", 0), ("b/2.jpg", 1)]
    assert found.errors.keys() == {"a/gone.jpg", "a/self.jpg", "a/pipe.jpg"}
    assert found.left_out == ["a/top", "a/up"]


@pytest.mark.parametrize("pattern", ["**/*.jpg", "**", "**/**/?.jpg", "../r*/**/[ab]/*.jpg"])
def test_a_pattern_follows_links_and_finds_no_file_twice(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(root := write_files(tmp_path / "root[1]", images("a/1.jpg", "a/.old/3.jpg")))
    write_files(tmp_path / "elsewhere", images("2.jpg"))
    for name, target in {"b": "../elsewhere", "a/up": "..", "a/top": "../.."}.items():
        (root / name).symlink_to(target)
    assert read(pattern).labels == [("a/1.jpg", 0), ("b/2.jpg", 1)]


def test_destination_inside_the_source(tmp_path):
    write_files(tmp_path, images("a/1.jpg", "b/1.jpg", "packed/out/shard.tar"))
    found = read(tmp_path, exclude=(tmp_path / "packed/out").resolve())
    assert (found.classes, found.left_out) == (["a", "b"], [])


def test_empty_class_keeps_its_label(tmp_path):
    (write_files(tmp_path, images("a/1.jpg", "c/1.jpg")) / "b").mkdir()
    with pytest.warns(ShardkitWarning, match="'b'"):
        assert read(tmp_path).labels == [("a/1.jpg", 0), ("c/1.jpg", 2)]


def test_splits_share_one_class_list(tmp_path):
    names = "train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "validation/c/1.jpg", "test/1.jpg"
    splits = read_splits(write_files(tmp_path, images(*names, "docs/figure.png")))
    assert list(splits) == ["train", "val", "test"]
    assert all(split.classes == ["a", "b", "c"] for split in splits.values())
    assert splits["val"].labels == [("c/1.jpg", 2)]
    assert splits["test"].labels == [("1.jpg", None)]
    assert splits["train"].left_out == ["docs/figure.png"]
    with pytest.raises(ShardkitError, match="validation: the class 'zebra'"):
        read_splits(write_files(tmp_path, images("validation/zebra/1.jpg")))


def test_a_class_may_be_called_train(tmp_path):
    write_files(tmp_path, images("train/1.jpg", "test/1.jpg", "car/1.jpg"))
    with no_warnings():
        assert read(tmp_path).classes == ["car", "test", "train"]
    write_files(tmp_path, images("train/2.jpg", "train/3.jpg"))
    with pytest.raises(ShardkitError, match="--kind classes"):
        read(tmp_path)
    write_files(tmp_path, images(*(f"{name}/1.jpg" for name in "abcdefgh")))
    assert len(read(tmp_path).classes) == 11


def test_kinds_of_trains_are_classes(tmp_path):
    write_files(tmp_path, images("train/1.jpg", "bullet_train/1.jpg", "train_station/1.jpg"))
    assert read(tmp_path).classes == ["bullet_train", "train", "train_station"]


def test_class_list_sets_the_order(tmp_path):
    root = write_files(tmp_path / "root", images("a/1.jpg", "b/1.jpg"))
    write_files(tmp_path, {"classes.txt": "b\nunused\na\n"})
    found = read(root, classes=tmp_path / "classes.txt")
    assert found.labels == [("a/1.jpg", 2), ("b/1.jpg", 0)]


def test_a_huge_file_is_skipped_and_one_that_vanishes_stops_the_pack(tmp_path):
    write_files(tmp_path, images("a/1.jpg", "a/2.jpg", "a/huge.jpg"))
    os.truncate(tmp_path / "a/huge.jpg", MAX_FILE_BYTES + 1)
    found = read(tmp_path)
    assert "over the limit" in found.errors["a/huge.jpg"]
    (tmp_path / "a/2.jpg").unlink()
    with pytest.raises(ShardkitError, match=r"Cannot read .*a/2.jpg: No such file"):
        list(found.source.parts[0].read())


@pytest.mark.parametrize(
    ("contents", "location", "message"),
    [
        ({}, "missing", "does not exist"),
        ({}, ".", "holds no images"),
        ({"a/1.heic": "x"}, ".", "1 files with heic"),
        ({"1.jpg": jpeg()}, "1.jpg", "single image"),
        ({"a.zip": ""}, "a.zip", "is empty"),
        ({"a.pkl": b"\x80\x04K\x01."}, "a.pkl", "pickle"),
        ({"data_batch_1": b"\x80\x02"}, ".", "binary version"),
        ({"a.dat": b"\1\2\3\0\4\5"}, "a.dat", "not a text file"),
        ({"a.parquet": "version https://git-lfs.github.com/spec/v1"}, "a.parquet", "git lfs pull"),
    ],
)
def test_unusable_sources(tmp_path, contents, location, message):
    with pytest.raises(ShardkitError, match=message):
        read(write_files(tmp_path, contents) / location)


def test_unknown_kind(tmp_path):
    with pytest.raises(UsageError, match="webdataset"):
        read(tmp_path, kind="beton")
