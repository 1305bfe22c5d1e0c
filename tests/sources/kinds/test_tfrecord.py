import gzip
import json

import pytest
from sources.formats import tfrecord
from sources.helpers import jpeg, labels, no_warnings, read, read_splits, write_files
from support.pictures import encode, picture

import shardkit
from shardkit.errors import ShardkitError, ShardkitWarning

SYNSETS = ["n01440764", "n02012849", "n03126707"]
NUMBER = "image/class/label"


def numbered(*numbers):
    return tfrecord(*({"image/encoded": jpeg(), NUMBER: number} for number in numbers))


def classic(*numbers):
    return tfrecord(
        *(
            {
                "image/encoded": jpeg(number),
                "image/filename": f"{number}.JPEG",
                "image/object/bbox/xmin": [0.5],
                "image/class/synset": SYNSETS[number - 1],
                "image/class/text": ["tench", "crane", "crane"][number - 1],
                NUMBER: number,
            }
            for number in numbers
        )
    )


def tfds(root, lengths=("2",)):
    def shard(*numbers):
        return tfrecord(*({"image": jpeg(), "label": n, "id": f"id{n}"} for n in numbers))

    files = {
        "pets-train.tfrecord-00000-of-00001": shard(1, 0),
        "pets-extra.tfrecord-00000-of-00001": shard(-1),
        "label.labels.txt": "label\ncat\n",
        "dataset_info.json": json.dumps({"splits": [{"name": "train", "shardLengths": lengths}]}),
    }
    return write_files(root, files)


def pack(source, dest, **options):
    shardkit.pack(source, dest, workers=0, shuffle=False, **options)


def test_the_imagenet_script_gives_torchvisions_labels(tmp_path):
    files = {
        "train-00000-of-00002": classic(3, 1),
        "train-00001-of-00002": classic(2),
        "validation-00000-of-00001": classic(3, 2),
    }
    with no_warnings():
        pack(write_files(tmp_path / "in", files), tmp_path / "out")
    train, val = (shardkit.Dataset(tmp_path / "out" / split) for split in ("train", "val"))
    assert train.classes == val.classes == SYNSETS
    assert (train.targets, val.targets) == ([2, 0, 1], [2, 1])
    assert (train[0].key, train[0].fields["jpg"]) == ("3.JPEG", jpeg(3))
    kept = {NUMBER: 3, "image/class/text": "crane", "image/object/bbox/xmin": [0.5]}
    assert json.loads(train[0].fields["json"]) == kept
    assert labels(read(tmp_path / "in/train-*", label_column=NUMBER)) == [3, 1, 2]


@pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")
def test_bare_numbers_count_as_the_class_list_does(tmp_path):
    files = {"one.tfrec": numbered(1, 2, 1), "zero.tfrec": numbered(1, 0, 1)}
    write_files(tmp_path, files | {"from1.txt": "1 owl\n2 cat", "from0.txt": "owl\ncat"})
    with pytest.warns(ShardkitWarning, match="may count from 1"):
        pack(tmp_path / "one.tfrec", tmp_path / "a")
    pack(tmp_path / "one.tfrec", tmp_path / "b", classes=tmp_path / "from1.txt")
    pack(tmp_path / "zero.tfrec", tmp_path / "c")
    found = [shardkit.Dataset(tmp_path / name).targets for name in "abc"]
    assert found == [[1, 2, 1], [0, 1, 0], [1, 0, 1]]
    with pytest.raises(ShardkitError, match=r"Record 1 of .* the label 2.* start at 0"):
        read(tmp_path / "one.tfrec", classes=tmp_path / "from0.txt")


def test_tfds(tmp_path):
    with no_warnings():
        splits = read_splits(tfds(tmp_path / "in"))
    assert splits["train"].classes == ["label", "cat"]
    assert splits["train"].labels == [("id1", 1), ("id0", 0)]
    assert splits["extra"].labels == [("id-1", -1)]
    for text, expected in ("cat\nowl\nlabel", [0, 2]), ("1 one\n2 two", [1, 0]):
        classes = write_files(tmp_path, {"names.txt": text}) / "names.txt"
        assert labels(read_splits(tmp_path / "in", classes=classes)["train"]) == expected


def test_tfds_cut_between_records_or_in_two_versions(tmp_path):
    with pytest.raises(ShardkitError, match=r"has 2 records, and dataset_info\.json lists 3"):
        read_splits(tfds(tmp_path / "1.0.0", ["3"]))
    with pytest.raises(ShardkitError, match="versions of one"):
        read_splits(tfds(tmp_path / "2.0.0").parent)


@pytest.mark.parametrize("name", ["a.tfrecords.gz", "a.tfrecord", "unnamed"])
def test_single_files_and_their_other_features(tmp_path, name):
    mask = encode(picture(4, 4, 0), "PNG")
    data = tfrecord({"image": jpeg(), "seg/mask": mask, "caption": "a cat", "at": [1, -2]})
    data = data if name == "unnamed" else gzip.compress(data)
    (item,) = read(write_files(tmp_path, {name: data}) / name).items
    assert (item.name, item.image, item.label) == (f"{name}/0", jpeg(), None)
    assert item.fields == {"seg_mask.png": mask, "txt": b"a cat", "json": b'{"at": [1, -2]}'}


def test_bad_records_are_skipped(tmp_path):
    flipped = bytearray(numbered(0))
    flipped[100] ^= 1
    data = flipped + tfrecord(b"text", {NUMBER: 1}) + numbered(2)
    found = read(write_files(tmp_path, {"a.record": data}))
    assert found.labels == [("a.record/3", 2)]
    assert list(found.errors.values()) == [
        "its checksum is wrong",
        "the record is not a tf.Example",
        "the record has no 'image/encoded'",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (numbered(0, 1)[:-1], "record 1 is damaged"),
        (numbered(0) + b"\1" + numbered(1)[1:], "record 1 is damaged"),
        (gzip.compress(numbered(0, 1), mtime=0)[:-20], "is damaged"),
        (tfrecord(b"text"), "not tf.Example"),
        (tfrecord({"image_raw": bytes(12), "label": 1}), "raw pixels.*image_raw, label"),
        (tfrecord({"left": jpeg(), "right": jpeg()}), "--image-column with one of: left, right"),
        (numbered(0.5), "label 0.5"),
        (numbered(*[0] * 16, [1, 2]), r"Record 16 .* label \[1, 2\]"),
        (classic(1) + numbered(2), "no 'image/class/synset'"),
    ],
    ids=range(9),
)
def test_unusable_files(tmp_path, data, message):
    with pytest.raises(ShardkitError, match=message) as caught:
        read(write_files(tmp_path, {"a.tfrecord": data}))
    assert "a.tfrecord" in str(caught.value)


def test_splits_must_label_alike(tmp_path):
    with pytest.raises(ShardkitError, match="Choose one that both have"):
        read_splits(write_files(tmp_path, {"train.tfrec": classic(1), "val.tfrec": numbered(1)}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tfrec": numbered(0), "labels.txt": "0:owl"}, r"labels\.txt is not used"),
        ({"a.tfrec": tfrecord({"image": jpeg(), "label": [1, 2]})}, "no labels. It has: label"),
    ],
)
def test_warnings(tmp_path, files, message):
    with pytest.warns(ShardkitWarning, match=message):
        read(write_files(tmp_path, files))
