import pytest
from sources.helpers import (
    class_names,
    images,
    labels,
    no_warnings,
    read,
    read_splits,
    write_files,
    zip_bytes,
)

from shardkit.errors import ShardkitError

TWINS = images("train/0.jpg", "train/1.jpg", "test/0.jpg", "test/1.jpg")


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "data", TWINS)


def table(root, text, name="labels.csv"):
    return write_files(root.parent, {name: text}) / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "path,label\ntrain/0.jpg,owl\ntrain/1.jpg,fox\n"),
        ("labels.csv", "path,label\n/mnt/Train/0.JPG,owl\n/mnt/Train/1.JPG,fox\n"),
        ("train.csv", "id,label\n0,owl\n1,fox\n"),
        ("labels.csv", "path,label,split\n0.jpg,owl,train\n1.jpg,fox,train\n"),
    ],
)
def test_labels_stay_in_their_split(data, name, text):
    with no_warnings():
        splits = read_splits(data, labels=table(data, text, name))
    assert class_names(splits["train"]) == {"0.jpg": "owl", "1.jpg": "fox"}
    assert labels(splits["test"]) == [None, None]


def test_namesakes_in_two_splits(data):
    with pytest.raises(ShardkitError, match="both train and test have such an image"):
        read_splits(data, labels=table(data, "0.jpg,owl\n1.jpg,fox\n"))
    rows = "id,label,split\n0,1,train\n1,1,train\n0,0,test\n1,0,test\n"
    splits = read_splits(data, labels=table(data, rows))
    assert (labels(splits["train"]), labels(splits["test"])) == ([1, 1], [0, 0])


def test_one_split_by_itself(data):
    rows = "train/0.jpg,1\ntrain/1.jpg,1\n"
    with pytest.raises(ShardkitError, match="names none of the images"):
        read(data / "test", labels=table(data, rows))
    assert labels(read(data / "test", labels=table(data, rows + "test/0.jpg,0\ntest/1.jpg,0"))) == [
        0,
        0,
    ]
    with pytest.raises(
        ShardkitError, match=r"named for train, and .* for test.*--split-column none"
    ):
        read(data / "test", labels=(path := table(data, "0.jpg,1\n1.jpg,1\n", "train.csv")))
    assert labels(read(data / "test", labels=path, split_column="none")) == [1, 1]


def test_images_moved_to_another_split_keep_their_rows(tmp_path):
    data = write_files(tmp_path / "data", images("train/a.jpg", "val/b.jpg"))
    splits = read_splits(data, labels=table(data, "train/a.jpg,1\ntrain/b.jpg,0\n"))
    assert (labels(splits["train"]), labels(splits["val"])) == ([1], [0])


def test_a_row_that_names_two_files_or_none(tmp_path):
    data = write_files(tmp_path / "data", images("images/a.jpg", "masks/a.png"))
    path = table(data, "id,label\na,1\ngone,1\n")
    with pytest.raises(ShardkitError, match=r"names both 'images/a.jpg' and 'masks/a.png'"):
        read(data, labels=path)
    assert read(data / "images", labels=path).left_out == ["gone"]


def test_captions_for_an_archive(tmp_path):
    source = write_files(tmp_path, {"a.zip": zip_bytes(images("a.jpg", "b.jpg"))}) / "a.zip"
    rows = "image,caption\na.jpg,a rope\nb.jpg,a sail\nb.jpg,a mast\n"
    found = read(source, labels=table(source, rows))
    assert [item.fields for item in found.items] == [{"txt": b"a rope"}, {"txt": b"a sail\na mast"}]
    edited = read(source, labels=table(source, rows.replace("rope", "knot")))
    assert edited.source.fingerprint != found.source.fingerprint
