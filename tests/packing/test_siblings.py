"""Splits that are packed by commands of their own agree on their labels."""

import itertools
import json
import shutil

import pytest
from packing.support import contents, jpeg
from support.servers import s3_server

from shardkit import Dataset, ShardkitError, ShardkitWarning, pack
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore::shardkit.ShardkitWarning")

SEEDS = itertools.count()
ALL, SOME = ["ant", "bee", "cat"], ["bee", "cat"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples(labels):
    seeds = zip(labels, SEEDS, strict=False)
    return [{"image": jpeg(n), "label": label, "key": f"{label}/{n}.jpg"} for label, n in seeds]


@pytest.fixture
def folder(tmp_path):
    def write(labels, below=""):
        root = tmp_path / f"source{next(SEEDS)}"
        for split in below.split() or [""]:
            for sample in samples(labels):
                (path := root / split / sample["key"]).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(sample["image"])
        return root

    return write


def classes(where, **access):
    dataset = Dataset(where, **access)
    assert all(each.key.startswith(dataset.classes[each.label]) for each in dataset)
    return dataset.classes


@pytest.mark.parametrize(
    "names", [("train", "val"), ("val2017", "train2017"), ("a-test", "a-train")]
)
@pytest.mark.parametrize("from_python", [False, True])
def test_whichever_comes_first_keeps_its_labels(folder, names, from_python):
    source = samples if from_python else folder
    for out, first, second, wanted in [("a", ALL, SOME, ALL), ("b", SOME, ALL, [*SOME, "ant"])]:
        pack(source(first), f"{out}/{names[0]}")
        pack(source(second), f"{out}/{names[1]}")
        assert [classes(f"{out}/{name}") for name in names] == [first, wanted]


@pytest.mark.parametrize("names", [("a-train", "b-val"), ("train", "other"), ("train1", "train2")])
def test_other_neighbours_are_no_siblings(names):
    pack(samples(ALL), names[0])
    pack(samples(SOME), names[1])
    assert classes(names[1]) == SOME


def test_only_a_training_split_that_lacks_classes_is_worth_a_warning(recwarn):
    pack(samples(SOME * 9), "val")
    pack(samples(ALL * 9), "train")
    pack(samples(SOME * 9), "test")
    assert not recwarn
    with pytest.warns(ShardkitWarning, match="no sample of, such as 'bee'"):
        pack(samples(["eel", "fox"] * 9), "train", overwrite=True)


def test_in_a_bucket(folder):
    with s3_server() as make:
        access = {"storage_options": (bucket := make()).options}
        pack(folder(ALL), f"{bucket.url}/train", **access)
        pack(folder(SOME), f"{bucket.url}/val", **access)
        assert classes(f"{bucket.url}/val", **access) == ALL


def test_box_classes():
    for split, names in ("train", ALL), ("val", SOME):
        boxes = [{"boxes": [[1, 1, 9, 9]], "box_labels": [name]} for name in names]
        pack([{"image": jpeg(next(SEEDS)), **each} for each in boxes], split, shuffle=False)
    assert Dataset("val").box_classes == ALL
    assert [json.loads(s.fields["boxes.json"])["labels"] for s in Dataset("val")] == [[1], [2]]


def test_a_class_list_that_disagrees_stops_and_the_remedy_works(folder, tmp_path):
    pack(folder(ALL), "train")
    (tmp_path / "names.txt").write_text("cat\nbee\n")
    for source in samples(SOME), folder(SOME):
        with pytest.raises(ShardkitError, match=r"label 0 is 'cat' in .*val and 'ant' in .*train"):
            pack(source, "val", classes="names.txt")
        assert not (tmp_path / "val").exists()
    pack(source, "elsewhere")
    shutil.move("elsewhere", "val")
    with pytest.raises(ShardkitError, match="--overwrite"):
        pack(source, "val")
    pack(source, "val", overwrite=True)
    assert classes("val") == ALL


def test_numbers_and_names(tmp_path):
    pack(samples(ALL), "a/train")
    pack(samples([2, 1]), "a/val")
    pack([{"image": jpeg(1)}], "a/test")
    assert (Dataset("a/val").classes, Dataset("a/test").classes) == (ALL, [])
    with pytest.raises(ShardkitError, match="label 3"):
        pack(samples([3]), "a/val", overwrite=True)
    pack(samples([2, 1]), "b/val")
    with pytest.raises(ShardkitError, match=r"bare numbers.*--classes"):
        pack(samples(ALL), "b/train")
    pack(samples(ALL), "b/train", classes="a/train")


def test_appends_do_not_give_one_label_to_two_classes(folder):
    pack(folder(SOME), "train")
    pack(folder(SOME), "val")
    pack(folder(["eel"]), "val", append=True)
    pack(folder(["fox"]), "train", append=True)
    assert classes("train") == [*SOME, "eel", "fox"]


def test_an_append_does_not_take_in_a_siblings_pictures(folder):
    pack(folder(SOME), "train")
    pack(held_out := folder(SOME), "val")
    with pytest.raises(ShardkitError, match=r"it is in .*val"):
        pack(held_out, "train", append=True)


def test_a_source_with_splits_heeds_one_that_stays(folder):
    pack(folder(SOME, "train val"), "out")
    pack(folder(["cat"]), "out/test")
    pack(folder(ALL, "train val"), "out", overwrite=True)
    assert classes("out/train") == classes("out/val") == [*SOME, "ant"]


def test_one_split_is_replaced_and_the_folder_describes_it(folder, tmp_path):
    pack(folder(ALL, "train val"), "out")
    pack(source := folder(SOME * 3), "out/val", overwrite=True, shard_size="10KB")
    assert classes("out/val") == ALL
    described = json.loads((tmp_path / "out/_info.json").read_text())["splits"]
    shards = sorted(f"val/{path.name}" for path in tmp_path.glob("out/val/*.tar"))
    assert (described["val"]["filenames"], described["train"]["num_samples"]) == (shards, 3)
    before = contents(tmp_path / "out")
    (tmp_path / "out/val/index.bin").unlink()
    pack(source, "out/val", repair=True)
    assert contents(tmp_path / "out") == before


def test_indexed_tars(tmp_path):
    pack(samples(ALL), "train")
    pack([{"image": jpeg(n), "txt": name} for n, name in enumerate(SOME)], "tars", shuffle=False)
    (tmp_path / "val").mkdir()
    shutil.copy("tars/shard-000000.tar", "val")
    index_tars("val", PackOptions(label_column="txt"), Progress(False))
    assert (Dataset("val").classes, list(Dataset("val").targets)) == (ALL, [1, 2])
