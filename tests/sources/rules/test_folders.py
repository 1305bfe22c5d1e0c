import pytest
from sources.helpers import (
    class_names,
    images,
    jpeg,
    labels,
    no_warnings,
    read,
    read_splits,
    write_files,
    zip_bytes,
)

from shardkit.errors import ShardkitError, ShardkitWarning


@pytest.fixture(params=["folder", "zip"])
def source(request, tmp_path):
    def write(files):
        if request.param == "zip":
            return write_files(tmp_path, {"a.zip": zip_bytes(files)}) / "a.zip"
        return write_files(tmp_path / "a", files)

    return write


def animals(*prefixes):
    return images(*(f"{prefix}{name}/1.jpg" for prefix in prefixes for name in ("fox", "owl")))


@pytest.mark.parametrize(
    ("first", "second", "split"),
    [
        ("training_set/", "test_set/", "test"),
        ("training_set/training_set/", "test_set/test_set/", "test"),
        ("seg_train/seg_train/", "seg_test/seg_test/", "test"),
        ("Train Images/", "ValidationSet/", "val"),
        ("train2017/", "val2017/", "val"),
        ("pets/pets/train/", "pets/pets/dev/", "dev"),
        ("train/", "holdout/", "holdout"),
        ("train/pets/", "val/pets/", "val"),
    ],
)
def test_splits_under_other_names(source, first, second, split):
    with no_warnings():
        splits = read_splits(source(animals(first, second)))
    assert list(splits) == ["train", split]
    for found in splits.values():
        assert class_names(found) == {"fox/1.jpg": "fox", "owl/1.jpg": "owl"}


@pytest.mark.parametrize(
    "classes", [("bullet_train", "test_tube"), ("car", "train"), ("class1", "class2"), ("a", "b")]
)
def test_classes_that_only_resemble_splits_or_parts(source, classes):
    with no_warnings():
        assert read(source(images(*(f"{name}/1.jpg" for name in classes)))).classes == [*classes]


@pytest.mark.parametrize("wrapper", ["pets/", "pets/pets/", "archive (1)/pets/"])
def test_wrapping_folders(source, wrapper):
    with no_warnings():
        assert read(source(animals(wrapper))).labels == [("fox/1.jpg", 0), ("owl/1.jpg", 1)]


def test_parts_of_a_download(source):
    path = source(
        images("part1/fox/1.jpg", "part1/owl/1.jpg", "part2/owl/1.jpg", "part2/emu/1.jpg")
    )
    with pytest.warns(ShardkitWarning, match="taken for parts.*--kind classes"):
        found = read(path)
    assert [*class_names(found).values()] == ["fox", "owl", "emu", "owl"]
    assert read(path, kind="classes").classes == ["part1", "part2"]


def test_parts_without_classes(source, tmp_path):
    with pytest.warns(ShardkitWarning, match="taken for parts"):
        found = read(source(images("images_001/images/a.jpg", "images_002/images/b.jpg")))
    assert labels(found) == [None, None]
    pieces = {f"photos-{n}.zip": zip_bytes(images(f"{n}.jpg")) for n in (1, 2)}
    assert labels(read(write_files(tmp_path / "pieces", pieces))) == [None, None]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (animals("", "again/"), "holds its folders again in 'again'"),
        (images("images/a.jpg", "masks/a.png"), "its images in 'images', which is no class"),
        (animals("photo/", "sketch/"), "each holds the same folders"),
        (animals("train/") | {"predict/1.jpg": jpeg()}, "'train' may be a split"),
        (images("train/a.jpg", "test/a.jpg", "extra/a.jpg"), "'test' may be a split"),
        (images("a/a1/a.jpg", "b/b1/a.jpg"), "by their first letter"),
        (images("box_train/a.jpg", "box_test/a.jpg", "query/a.jpg"), "'box_test' may be a split"),
        (images("fox/train/a.jpg", "fox/test/a.jpg", "owl/b.jpg"), "the splits train and test"),
    ],
)
def test_folders_that_cannot_be_classes(source, files, message):
    with pytest.raises(ShardkitError, match=f"{message}.*--kind classes"):
        read(source(files))
    assert len(read(source(files), kind="classes").items) == len(files)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (animals("") | {"labels.csv": "id,label"}, "labels.csv in .* is not used"),
        (animals("") | {"train.txt": "fox/1"}, "train.txt in .* is not used"),
    ],
)
def test_doubtful_folders(source, files, message):
    with pytest.warns(ShardkitWarning, match=f"{message}.*--kind classes"):
        read(source(files))
    with no_warnings():
        read(source(files), kind="classes")


@pytest.mark.parametrize(("splits", "outside"), [(("train/", "test/"), "extra/"), (("",), "")])
@pytest.mark.parametrize("count", [8, 9])
def test_more_than_a_few_images_outside_are_bad_files(source, splits, outside, count):
    files = animals(*splits) | images(*(f"{splits[0]}fox/{i}.png" for i in range(9)))
    files |= images(*(f"{outside}{i}.jpg" for i in range(count)))
    first, *_ = read_splits(source(files)).values()
    assert (len(first.left_out), len(first.errors)) == ((8, 0) if count == 8 else (0, 9))


def test_a_file_in_two_splits(source):
    files = animals("train/", "val/")
    with no_warnings():
        read_splits(source(files))
    with pytest.warns(ShardkitWarning, match="'owl/1.jpg' of .* is in both train and val"):
        read_splits(source(files | {"val/owl/1.jpg": files["train/owl/1.jpg"]}))


def test_metadata_does_not_overrule_class_folders(source):
    rows = "file_name,label\nfox/1.jpg,7\nowl/1.jpg,3\n"
    with pytest.warns(ShardkitWarning, match="metadata.csv in .* is not used"):
        assert labels(read(source(animals("") | {"metadata.csv": rows}))) == [0, 1]
    found = read(source(animals("") | {"metadata.csv": rows.replace("label", "text")}))
    assert (labels(found), found.items[0].fields) == ([0, 1], {"txt": b"7"})


def test_metadata_does_not_reach_namesakes_in_the_splits(source):
    files = images("train/a.jpg", "test/a.jpg") | {"metadata.csv": "file_name,label\na.jpg,1\n"}
    with pytest.warns(ShardkitWarning, match=r"metadata\.csv in .* is not used"):
        assert [labels(found) for found in read_splits(source(files)).values()] == [[None]] * 2


def test_the_flag_that_is_named_keeps_the_splits(source, tmp_path):
    path = source(animals("train/photo/", "train/sketch/", "val/photo/", "val/sketch/"))
    with pytest.raises(ShardkitError, match="Pass --classes with their names"):
        read_splits(path)
    with no_warnings():
        classes = write_files(tmp_path, {"c.txt": "photo\nsketch\n"}) / "c.txt"
        assert labels(read_splits(path, classes=classes)["val"]) == [0, 0, 1, 1]
