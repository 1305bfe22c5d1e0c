"""Whatever a source calls a split or a configuration stays apart."""

import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from sources.formats import tfrecord
from sources.helpers import (
    STACK,
    class_names,
    images,
    jpeg,
    labels,
    no_warnings,
    read,
    read_splits,
    tar_bytes,
    write_files,
    zip_bytes,
)

from shardkit.errors import ShardkitError


def parquet(rows=1, **columns):
    table = pyarrow.table({"image": [jpeg()] * rows, "label": range(rows), **columns})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def container(name):
    if ".tfrecord" in name:
        return tfrecord({"image": jpeg(), "label": 0})
    if name.endswith(".zip"):
        return zip_bytes({f"fox/{name}.jpg": jpeg(), f"owl/{name}.jpg": jpeg()})
    return tar_bytes({"a.jpg": jpeg(), "a.cls": b"0"}) if name.endswith(".tar") else parquet()


def sizes(location, **options):
    with no_warnings():
        return {name: len(each.items) for name, each in read_splits(location, **options).items()}


@pytest.mark.parametrize(
    ("pattern", "spelled", "expected"),
    [
        ("data/{}-00000-of-00001.parquet", "val2017 train2017", "train2017 val2017"),
        ("data/{}-00000-of-00001.parquet", "dev eval", "dev eval"),
        ("data/{}-00000-of-00001.parquet", "test.hard gallery", "gallery test.hard"),
        ("{}-00000-of-00001.parquet", "train val validation", "train val validation"),
        ("{}/part-00000-of-00001.parquet", "train validation", "train val"),
        ("default/{}/0000.parquet", "train later test_a test_b", "train later test_a test_b"),
        ("split={}/0.parquet", "seen unseen", "seen unseen"),
        ("{}.parquet", "dev eval", "dev eval"),
        ("pets-{}.tfrecord-00000-of-00001", "extra test-dev", "extra test-dev"),
        ("pets-{}-000.tar", "train dev holdout", "train dev holdout"),
        ("{}.zip", "train dev", "train dev"),
        ("{}.zip", "train public", "train public"),
        ("{}.zip", "train test_a test_b", "train test_a test_b"),
    ],
)
def test_splits_by_the_names_of_files(tmp_path, pattern, spelled, expected):
    files = {name: container(name) for name in map(pattern.format, spelled.split())}
    each = 2 if pattern.endswith(".zip") else 1
    found = sizes(write_files(tmp_path, files))
    assert list(found.items()) == [(split, each) for split in expected.split()]


@pytest.mark.parametrize("name", ["test-00000-of-00001.parquet", "train/0.parquet", "train-0.tar"])
def test_configurations_in_folders(tmp_path, name):
    write_files(tmp_path, {f"{config}/{name}": container(name) for config in ("en", "fr")})
    with pytest.raises(ShardkitError, match=r"several datasets.*en, fr.*quoted pattern"):
        read_splits(tmp_path)
    assert (sizes(tmp_path / "en"), sizes(tmp_path / "*" / name)) == ({"": 1}, {"": 2})


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: "small/a*"}
  - {split: unseen, path: [small/b.parquet]}
"""


def test_splits_and_configurations_of_a_readme(tmp_path):
    files = {f"small/{name}.parquet": parquet() for name in ("a0", "a1", "b")}
    write_files(tmp_path, files | {"README.md": CARD + "---\n# Pets"})
    assert sizes(tmp_path) == {"train": 2, "unseen": 1}
    write_files(tmp_path, {"large/c.parquet": parquet()})
    with pytest.raises(ShardkitError, match=r"puts large/c\.parquet in no split"):
        read_splits(tmp_path)
    write_files(tmp_path, {"README.md": CARD + "- {config_name: large, data_files: large/*}\n---"})
    with pytest.raises(ShardkitError, match="several configurations: small, large"):
        read_splits(tmp_path)
    assert sizes(tmp_path / "small") == sizes(tmp_path / "small/*") == {"train": 2, "unseen": 1}


def test_a_readme_that_divides_a_folder_of_images(tmp_path):
    card = CARD.replace("small/a*", "a/**").replace("small/b.parquet", "b/*") + "---"
    write_files(tmp_path, images("a/1.jpg", "b/2.jpg") | {"README.md": card})
    with pytest.raises(ShardkitError, match="small has train, unseen"):
        read(tmp_path)
    assert (sizes(tmp_path / "a"), sizes(tmp_path, split_column="none")) == ({"": 1}, {"": 2})


@pytest.mark.parametrize("name", ["train-00001-of-00003.parquet", "a.tfrecord-00001-of-00003"])
def test_a_numbered_set_must_be_whole_unless_a_part_is_chosen(tmp_path, name):
    with pytest.raises(ShardkitError, match=r"only 1 of the 3 files.*quoted pattern"):
        read(write_files(tmp_path, {name: container(name)}))
    assert sizes(tmp_path / "*") == {"": 1}


@pytest.fixture(params=["csv", "jsonl", "labels", "zip", "metadata", "parquet"])
def with_column(request, tmp_path):
    """Writes a source with such a column, whose rows have the labels 0, 1, 2 and so on."""

    def write(cells, column="split"):
        files = images(*(f"{i}.jpg" for i in range(len(cells))))
        rows = "".join(f"{i}.jpg,{i},{cell}\n" for i, cell in enumerate(cells))
        table = f"file_name,label,{column}\n{rows}"
        lines = (
            f'{{"path": "{i}.jpg", "label": {i}, "{column}": "{c}"}}\n' for i, c in enumerate(cells)
        )
        others = {
            "l.csv": table,
            "a.zip": zip_bytes(files),
            "a.parquet": parquet(len(cells), **{column: cells}),
        }
        write_files(tmp_path, files | others | {"l.jsonl": "".join(lines)})
        write_files(tmp_path / "plain", files)
        write_files(tmp_path / "hub", files | {"metadata.csv": table})
        name, options = {
            "csv": ("l.csv", {}),
            "jsonl": ("l.jsonl", {}),
            "labels": ("plain", {"labels": tmp_path / "l.csv"}),
            "zip": ("a.zip", {"labels": tmp_path / "l.csv"}),
            "metadata": ("hub", {}),
            "parquet": ("a.parquet", {}),
        }[request.param]

        def split_labels(**more):
            with no_warnings():
                splits = read_splits(tmp_path / name, **options, **more)
            return {split: labels(found) for split, found in splits.items()}

        return split_labels

    return write


@pytest.mark.parametrize("column", ["split", "Subset", "partition"])
def test_a_split_column(with_column, column):
    found = with_column(["Valid", "train", " TRAIN ", "test1", "test2", "train"], column)()
    assert list(found.items()) == [
        ("train", [1, 2, 5]),
        ("val", [0]),
        ("test1", [3]),
        ("test2", [4]),
    ]


@pytest.mark.parametrize("odd", ["trian", ""])
def test_an_odd_cell_is_an_error_with_its_row(with_column, odd):
    split_labels = with_column(["train", "val", "train", "val", odd])
    with pytest.raises(ShardkitError, match=r"(line [56]|Row 4 of .*): .*--split-column none"):
        split_labels()
    assert split_labels(split_column="none") == {"": [0, 1, 2, 3, 4]}


def test_other_values_make_splits_when_asked(with_column):
    with pytest.raises(ShardkitError, match="--split-column 'split'"):
        with_column(["0", "1", "0"])()
    assert with_column(["0", "1", "0"])(split_column="split") == {"0": [0, 2], "1": [1]}
    assert with_column(["red", "blue", "red"], "set")() == {"": [0, 1, 2]}


def test_an_odd_cell_far_down(tmp_path):
    rows = "path,split\n" + "a.jpg,train\n" * 300 + "a.jpg,trian\n"
    with pytest.raises(ShardkitError, match="line 302: 'trian'"):
        read_splits(write_files(tmp_path, images("a.jpg") | {"l.csv": rows}) / "l.csv")


def test_a_table_divides_class_folders_with_their_captions(tmp_path):
    files = images("fox/a.jpg", "owl/b.jpg", "owl/c.jpg") | {"fox/a.txt": "A", "owl/c.txt": "C"}
    rows = "path,split\na.jpg,train\nb.jpg,train\nc.jpg,val\n"
    data, table = (
        write_files(tmp_path / "d", files),
        write_files(tmp_path, {"l.csv": rows}) / "l.csv",
    )
    train, val = read_splits(data, labels=table).values()
    assert (class_names(val), val.items[0].fields) == ({"owl/c.jpg": "owl"}, {"txt": b"C"})
    assert (labels(train), train.left_out, val.left_out) == ([0, 1], [], [])
    table.write_text(rows + "c.jpg,train\n")
    with pytest.raises(ShardkitError, match=r"puts 'c\.jpg' in both train and val"):
        read_splits(data, labels=table)


def test_splits_inside_class_folders(tmp_path):
    files = images(
        *(f"{name}/{split}/a.jpg" for name in ("fox", "owl") for split in ("train", "val"))
    )
    with pytest.raises(ShardkitError, match=r"\*/train/\*\*"):
        read(write_files(tmp_path, files))
    assert [*class_names(read(tmp_path / "*/train/**")).values()] == ["fox", "owl"]


def test_flat_folders_of_rarer_splits(tmp_path):
    files = images("train/a.jpg", "test_a/b.jpg", "test_b/c.jpg", "holdout/d.jpg")
    assert list(sizes(write_files(tmp_path, files))) == ["train", "holdout", "test_a", "test_b"]


def test_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=STACK, y_train=range(6), dev=STACK[:2], y_dev=[1, 0])
    assert sizes(tmp_path / "a.npz") == {"train": 6, "dev": 2}
    np.savez(tmp_path / "b.npz", x=STACK, split=["train", "val"] * 3)
    with pytest.raises(ShardkitError, match="--split-column none"):
        read(tmp_path / "b.npz")
    assert labels(read(tmp_path / "b.npz", split_column="none")) == [None] * 6


PETS = images("fox/a.jpg", "fox/b.jpg", "owl/c.jpg")


@pytest.mark.parametrize(
    "tables",
    [
        {"splits.csv": "path,split\nfox/a.jpg,train\nfox/b.jpg,val\nowl/c.jpg,train\n"},
        {"metadata.csv": "file_name,label,split\na.jpg,1,train\nb.jpg,1,val\nc.jpg,0,train"},
        {"split.txt": "a train\nb val\nc train\n"},
        {"train.txt": "a\nc\n", "val.txt": "b\n", "trainval.txt": "a\nb\nc\n"},
    ],
)
def test_a_table_beside_class_folders_divides_them(tmp_path, tables):
    train, val = read_splits(write_files(tmp_path, PETS | tables)).values()
    assert (train.labels, val.labels) == ([("fox/a.jpg", 0), ("owl/c.jpg", 1)], [("fox/b.jpg", 0)])


@pytest.mark.parametrize(
    "tables",
    [
        {"splits.csv": "split,images\ntrain,80\ntest,20\n"},
        {"train.txt": "epoch one went well\n", "test.txt": "to do\n"},
        {"README.md": "---\nconfigs:\n- data_files: '**/*.jpg'\n---\n"},
    ],
)
def test_a_stray_file_divides_nothing(tmp_path, tables):
    assert labels(read(write_files(tmp_path, PETS | tables))) == [0, 0, 1]


@pytest.mark.parametrize(
    "tables",
    [
        {"train.txt": "fox\n", "test.txt": "owl\n"},
        {"train1.txt": "a\nb\n", "test1.txt": "c\n", "train2.txt": "c\n", "test2.txt": "a\nb\n"},
        {"train_test_split.txt": "a 0\nb 1\nc 1\n"},
    ],
)
def test_tables_of_splits_that_are_not_plain(tmp_path, tables):
    with pytest.raises(ShardkitError, match=r"has its splits in .*--split-column none"):
        read_splits(write_files(tmp_path, PETS | tables))
    assert len(read(tmp_path, split_column="none").items) == 3


def test_an_image_that_no_list_has_is_a_bad_file(tmp_path):
    train, _ = read_splits(
        write_files(tmp_path, PETS | {"train.txt": "a", "val.txt": "b"})
    ).values()
    assert list(train.errors) == ["owl/c.jpg"]


@pytest.mark.parametrize("column", ["set", "subset", "fold"])
def test_a_column_that_is_no_split(with_column, column):
    assert with_column(["birds", "test", "cars", "cars"], column)() == {"": [0, 1, 2, 3]}


def test_a_column_that_tells_where_a_splits_images_came_from(tmp_path):
    rows = "file_name,text,original_split\na.jpg,A,train\nb.jpg,B,test\n"
    for split in ("train", "test"):
        write_files(tmp_path / split, images("a.jpg", "b.jpg") | {"metadata.csv": rows})
    assert [len(each.items) for each in read_splits(tmp_path).values()] == [2, 2]


@pytest.mark.parametrize("files", ["data/*", "data/train-*"])
def test_a_readme_with_fewer_splits_than_the_names(tmp_path, files):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---\n"
    tables = {f"data/{split}-0.parquet": parquet() for split in ("train", "test")}
    assert sizes(write_files(tmp_path, tables | {"README.md": card})) == {"train": 1, "test": 1}
