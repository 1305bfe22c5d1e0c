"""Miniatures of well-known downloads. Each is read rightly, or says what it cannot tell."""

import json

import pytest
from sources.helpers import (
    class_names,
    images,
    jpeg,
    labels,
    no_warnings,
    read,
    read_splits,
    tar_bytes,
    write_files,
)

from shardkit import Dataset, pack
from shardkit.errors import ShardkitError, ShardkitWarning

MATLAB = b"MATLAB 5.0 MAT-file".ljust(128, b"\0")


def test_food_101(tmp_path):
    files = images("images/pie/1.jpg", "images/soup/2.jpg", "images/soup/3.jpg")
    write_files(
        tmp_path, files | {"meta/train.txt": "soup/3\n", "meta/test.txt": "pie/1\nsoup/2\n"}
    )
    with no_warnings():
        splits = read_splits(tmp_path)
    assert {name: class_names(each) for name, each in splits.items()} == {
        "train": {"soup/3.jpg": "soup"},
        "test": {"pie/1.jpg": "pie", "soup/2.jpg": "soup"},
    }
    for source in (tmp_path, tmp_path / "images"):
        with no_warnings():
            assert read(source, labels=tmp_path / "meta/train.txt").labels == [("soup/3.jpg", 1)]
    found = read(tmp_path / "images", labels=tmp_path / "meta/test.txt")
    assert (labels(found), found.left_out, found.errors) == ([0, 1], ["soup/3.jpg"], {})


def test_cub_200(tmp_path):
    birds = "001.Gull/Gull_1.jpg", "001.Gull/Gull_2.jpg", "002.Tern/Tern_1.jpg"
    tables = {
        "images.txt": "".join(f"{i} {name}\n" for i, name in enumerate(birds, 1)),
        "classes.txt": "1 001.Gull\n2 002.Tern\n",
        "train_test_split.txt": "1 0\n2 1\n3 1\n",
    }
    write_files(tmp_path, images(*(f"images/{name}" for name in birds)) | tables)
    with no_warnings():
        splits = read_splits(tmp_path)
    assert {name: each.labels for name, each in splits.items()} == {
        "train": [(birds[1], 0), (birds[2], 1)],
        "test": [(birds[0], 0)],
    }
    with pytest.warns(ShardkitWarning, match="train_test_split.txt"):
        assert labels(read(tmp_path, split_column="none")) == [0, 0, 1]
    found = read(tmp_path, labels=tmp_path / "images.txt", classes=tmp_path / "classes.txt")
    assert (labels(found), found.classes) == ([0, 0, 1], ["001.Gull", "002.Tern"])


def test_places_365(tmp_path):
    scenes = "a/abbey/1.jpg", "a/arena/hockey/1.jpg", "b/barn/1.jpg"
    tables = {
        "categories.txt": "/a/abbey 0\n/a/arena/hockey 1\n/b/barn 2\n",
        "places_train.txt": "".join(f"/{name} {i}\n" for i, name in enumerate(scenes)),
    }
    data = write_files(tmp_path / "data_256", images(*scenes))
    write_files(tmp_path, tables)
    with no_warnings():
        assert [*class_names(read(data)).values()] == ["abbey", "arena/hockey", "barn"]
        assert labels(read(data, classes=tmp_path / "categories.txt")) == [0, 1, 2]
        found = read(
            data, labels=tmp_path / "places_train.txt", classes=tmp_path / "categories.txt"
        )
    assert [*class_names(found).values()] == ["/a/abbey", "/a/arena/hockey", "/b/barn"]


def test_stanford_cars(tmp_path):
    files = images("cars_train/00001.jpg", "cars_test/00001.jpg")
    write_files(tmp_path, files | {"devkit/cars_train_annos.mat": MATLAB})
    with pytest.warns(ShardkitWarning, match="cars_train_annos.mat"):
        splits = read_splits(tmp_path)
    assert {name: labels(each) for name, each in splits.items()} == {
        "train": [None],
        "test": [None],
    }
    with pytest.raises(ShardkitError, match=r"a MATLAB file\. Save .* as CSV"):
        read_splits(tmp_path, labels=tmp_path / "devkit/cars_train_annos.mat")


def test_oxford_pets(tmp_path):
    pets = "Bengal_1", "Bengal_2", "pug_1", "Sphynx_1", "beagle_1"
    files = images(*(f"images/{p}.jpg" for p in pets), "annotations/trimaps/pug_1.png")
    rows = "#Image CLASS-ID SPECIES BREED\nBengal_1 1 1 1\nBengal_2 1 1 1\n"
    rows += "pug_1 2 2 1\nSphynx_1 3 1 2\n"
    write_files(tmp_path, files | {"annotations/trainval.txt": rows})
    with pytest.raises(ShardkitError, match="its images in 'images'"):
        read(tmp_path)
    with no_warnings():
        found = read(tmp_path / "images", labels=tmp_path / "annotations/trainval.txt")
    assert (labels(found), found.left_out) == ([1, 1, 3, 2], ["beagle_1.jpg"])


def test_flowers(tmp_path):
    write_files(tmp_path / "a", images("jpg/image_1.jpg") | {"imagelabels.mat": MATLAB})
    with pytest.warns(ShardkitWarning, match="imagelabels.mat"):
        assert labels(read(tmp_path / "a")) == [None]
    names = json.dumps({str(n): f"flower {chr(96 + n)}" for n in range(10, 0, -1)})
    write_files(tmp_path / "b", images("train/2/1.jpg", "train/10/2.jpg", "valid/10/3.jpg"))
    write_files(tmp_path, {"cat_to_name.json": names})
    splits = read_splits(tmp_path / "b", classes=tmp_path / "cat_to_name.json")
    assert class_names(splits["train"]) == {"10/2.jpg": "flower j", "2/1.jpg": "flower b"}


def test_imagenet_v2(tmp_path):
    files = images(*(f"imagenetv2-format-val/{n}/a.jpeg" for n in (0, 2, 10)))
    index = {str(n): [f"n{n:08}", "name"] for n in range(11)}
    write_files(tmp_path, {"v2.tar.gz": tar_bytes(files, "w:gz"), "index.json": json.dumps(index)})
    found = read(tmp_path / "v2.tar.gz", classes=tmp_path / "index.json")
    assert found.labels == [("0/a.jpeg", 0), ("10/a.jpeg", 10), ("2/a.jpeg", 2)]


def test_a_kaggle_competition(tmp_path):
    files = images("train_images/1.png", "train_images/2.png", "test_images/1.png")
    tables = {"train.csv": "id,label\n1,4\n2,0\n", "sample_submission.csv": "id,label\n1,0\n"}
    write_files(tmp_path, files | tables)
    for options in ({}, {"labels": tmp_path / "train.csv"}):
        with no_warnings():
            splits = read_splits(tmp_path, **options)
        assert (labels(splits["train"]), labels(splits["test"])) == ([4, 0], [None])


@pytest.mark.parametrize(
    ("name", "text"),
    [("txt", "1.jpg 0\n2.jpg 2\n3.jpg 1\n"), ("csv", "id,partition\n1.jpg,0\n2.jpg,2\n3.jpg,1\n")],
)
def test_celeba(tmp_path, name, text):
    files = images(*(f"img/{i}.jpg" for i in "123")) | {f"list_eval_partition.{name}": text}
    splits = read_splits(write_files(tmp_path, files))
    assert {split: [item.name for item in each.items] for split, each in splits.items()} == {
        "train": ["1.jpg"],
        "val": ["3.jpg"],
        "test": ["2.jpg"],
    }


def test_a_hugging_face_image_folder(tmp_path):
    files = images("train/a.jpg", "test/a.jpg")
    row = json.dumps({"file_name": "a.jpg", "text": "an owl", "label": "owl", "w": 1})
    write_files(tmp_path, {"train/a.jpg": files["train/a.jpg"], "train/metadata.jsonl": row})
    with no_warnings():
        assert read(tmp_path).items[0].fields == {"txt": b"an owl", "json": b'{"w": 1}'}
        write_files(tmp_path, files | {"test/metadata.csv": "file_name,text\na.jpg,other\n"})
        splits = read_splits(tmp_path)
    assert class_names(splits["train"]) == {"a.jpg": "owl"}
    assert (labels(splits["test"]), splits["test"].items[0].fields) == ([None], {"txt": b"other"})


@pytest.mark.parametrize("form", ["files", "webdataset"])
def test_the_output_of_img2dataset(tmp_path, form):
    for part in ("00000", "00001"):
        files = {}
        for key in (f"{part}0000", f"{part}0001"):
            files |= images(f"{key}.jpg") | {f"{key}.txt": b"a kite", f"{key}.json": b'{"url": ""}'}
        write_files(tmp_path, {f"{part}.parquet": "PAR1", f"{part}_stats.json": "{}"})
        if form == "files":
            write_files(tmp_path / part, files)
        else:
            write_files(tmp_path, {f"{part}.tar": tar_bytes(files)})
    with no_warnings():
        found = read(tmp_path)
    assert [(item.label, item.fields["txt"]) for item in found.items] == [(None, b"a kite")] * 4


def test_a_small_sample_of_imagenet_is_quiet(tmp_path):
    write_files(tmp_path / "in", {f"n{i:08d}/{i}.JPEG": jpeg(i) for i in range(25)})
    with no_warnings():
        pack(tmp_path / "in", tmp_path / "out", workers=0)
    assert len(Dataset(tmp_path / "out").classes) == 25
