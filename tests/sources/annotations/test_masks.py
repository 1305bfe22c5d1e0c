"""`--masks`, on miniatures of published layouts. Each mask holds a number that says whose it is."""

import io
import json
import shutil

import numpy as np
import pytest
from packing.support import contents, skipped
from PIL import Image
from sources.formats import example, tfrecord
from sources.helpers import jpeg, no_warnings, read_splits, tar_bytes, write_files, zip_bytes

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.format.annotations import MASK, decode_mask, encode_mask
from shardkit.imaging.convert import open_image
from shardkit.imaging.masks import read_mask


def mask(value, format="PNG", size=(16, 12)):
    image = Image.new("P", size, value)
    image.putpalette(np.random.default_rng(0).bytes(768))
    image.save(file := io.BytesIO(), format, optimize=False)
    return file.getvalue()


def made(files):
    """A number stands for a mask of that value, and None for a photo."""
    return {
        name: jpeg() if each is None else mask(each) if isinstance(each, int) else each
        for name, each in files.items()
    }


def paired(source, **options):
    return {
        f"{split}:{item.name}": item.mask
        and int(read_mask(item.mask.data, open_image(item.mask.data).size).values[0, 0])
        for split, found in read_splits(source, **options).items()
        for item in found.items
    }


def stored(folder):
    masks = {sample.key: decode_mask(sample.fields[MASK]) for sample in Dataset(folder)}
    assert {each.shape for each in masks.values()} == {(6, 8)}
    return {key: int(each.max()) for key, each in masks.items()}


CITY = {
    f"{kind}/{split}/{city}/{city}_000000_000019_{ending}.png": value and value + shift
    for split, city, shift in [("train", "ulm", 0), ("train", "jena", 1), ("val", "lindau", 2)]
    for kind, ending, value in [
        ("leftImg8bit", "leftImg8bit", None),
        ("gtFine", "gtFine_color", 10),
        ("gtFine", "gtFine_instanceIds", 20),
        ("gtFine", "gtFine_labelIds", 30),
    ]
}
ADE = {
    "ADE/images/training/ADE_train_01.jpg": None,
    "ADE/images/validation/ADE_val_01.jpg": None,
    "ADE/annotations/training/ADE_train_01.png": 1,
    "ADE/annotations/validation/ADE_val_01.png": 2,
    "ADE/objectInfo150.txt": b"wall",
}
ADE_PAIRS = {"train:ADE_train_01.jpg": 1, "val:ADE_val_01.jpg": 2}
LAYOUTS = {
    "ade20k": (ADE, "ADE", "ADE/annotations", ADE_PAIRS),
    "cityscapes": (
        CITY,
        "leftImg8bit",
        "gtFine/**/*_labelIds.png",
        {
            "train:ulm/ulm_000000_000019_leftImg8bit.png": 30,
            "train:jena/jena_000000_000019_leftImg8bit.png": 31,
            "val:lindau/lindau_000000_000019_leftImg8bit.png": 32,
        },
    ),
    "carvana": (
        {"train/0c_01.jpg": None, "train/0c_02.jpg": None}
        | {f"train_masks/0c_0{i}_mask.gif": mask(i, "GIF") for i in (1, 2)},
        "train",
        "train_masks",
        {":0c_01.jpg": 1, ":0c_02.jpg": 2},
    ),
    "drive": (
        {"i/21_training.tif": None, "m/21_manual1.gif": 1, "m/22_manual1.gif": 2},
        "i",
        "m",
        {":21_training.tif": 1},
    ),
    "prefixes": ({"i/img_7.jpg": None, "m/mask_7.png": 7}, "i", "m", {":img_7.jpg": 7}),
    "case and two extensions": ({"i/A.JPG": None, "m/a.jpg.png": 1}, "i", "m", {":A.JPG": 1}),
    "a name within a name": (
        {"i/cat.jpg": None, "i/cat_big.jpg": None, "m/cat.png": 1, "m/cat_big.png": 2},
        "i",
        "m",
        {":cat.jpg": 1, ":cat_big.jpg": 2},
    ),
    "side by side": ({"d/1.png": None, "d/1_mask.png": 1}, "d", "d", {":1.png": 1}),
    "a list of images among their masks": (
        {"d/1.png": None, "d/1_mask.png": 1, "t.txt": "d/1.png"},
        "t.txt",
        "d",
        {":d/1.png": 1},
    ),
    "videos": (
        {"i/bear/0.jpg": None, "i/bus/0.jpg": None, "m/480p/bear/0.png": 1, "m/480p/bus/0.png": 2},
        "i",
        "m",
        {":bear/0.jpg": 1, ":bus/0.jpg": 2},
    ),
    "masks inside each split": (
        {"d/train/images/1.jpg": None, "d/valid/images/1.jpg": jpeg(1)}
        | {"d/train/masks/1.png": 1, "d/valid/masks/1.png": 2},
        "d",
        "d/*/masks/*",
        {"train:1.jpg": 1, "val:1.jpg": 2},
    ),
    "one split of several": (
        {"i/val/1.jpg": None, "m/train/1.png": 1, "m/validation/1.png": 2},
        "i/val",
        "m",
        {":1.jpg": 2},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts(tmp_path, name):
    files, source, masks, expected = LAYOUTS[name]
    write_files(tmp_path, made(files))
    with no_warnings():
        assert paired(tmp_path / source, masks=tmp_path / masks) == expected


@pytest.mark.parametrize("archive", ["a.zip", "a.tar", "a.tar.gz"])
def test_masks_in_the_sources_archive_or_in_their_own(tmp_path, archive):
    def archived(files):
        mode = "w:gz" if archive.endswith("gz") else "w"
        return zip_bytes(made(files)) if "zip" in archive else tar_bytes(made(files), mode)

    write_files(tmp_path, made(ADE) | {archive: archived(ADE)})
    assert paired(tmp_path / archive, masks="annotations") == ADE_PAIRS
    assert paired(tmp_path / archive, masks=tmp_path / archive / "ADE/annotations") == ADE_PAIRS
    (tmp_path / archive).write_bytes(archived({k: v for k, v in ADE.items() if "/anno" in k}))
    assert paired(tmp_path / "ADE/images", masks=tmp_path / archive) == ADE_PAIRS


@pytest.mark.parametrize(
    ("files", "source", "masks", "message"),
    [
        (CITY, "leftImg8bit", "gtFine", r"fits 3 files.*'FOLDER/\*\*/\*_labelIds.png'"),
        ({"i/1.jpg": None, "m/1.png": 1, "m/1.bmp": 2}, "i", "m", "fits 2 files"),
        ({"i/a/1.jpg": None, "i/b/1.jpg": None, "m/1.png": 1}, "i", "m", "fits both"),
        ({"i/train/1.jpg": None, "m/val/1.png": 1}, "i/train", "m/val", "No mask in"),
        ({"i/1_train.jpg": None, "m/1_val.png": 1}, "i", "m", "No mask in"),
        ({"i/1.jpg": None, "m/1_2.png": 1}, "i", "m", "No mask in"),
        ({"i/1.jpg": None, "i/1.png": 1}, "i", "i", "holds the images themselves"),
        ({"i/1.jpg": None, "m/1.npy": b""}, "i", "m", "holds no masks"),
        ({"i/1.jpg": None}, "i", "m", "There is no .*m for --masks"),
    ],
)
def test_no_pair_is_guessed(tmp_path, files, source, masks, message):
    write_files(tmp_path, made(files))
    with pytest.raises(ShardkitError, match=message):
        paired(tmp_path / source, masks=tmp_path / masks)


def test_a_mask_of_another_folder_does_not_stand_in(tmp_path):
    images = dict.fromkeys(["i/a/1.jpg", "i/a/2.jpg", "i/b/1.jpg", "i/b/2.jpg"])
    write_files(tmp_path, made(images | {"m/a/1.png": 1, "m/b/1.png": 2, "m/b/2.png": 3}))
    found = read_splits(tmp_path / "i", masks=tmp_path / "m")[""]
    assert found.errors == {"a/2.jpg": "it has no mask in m"}
    assert found.labels == [("a/1.jpg", 0), ("b/1.jpg", 1), ("b/2.jpg", 1)]


def test_a_split_without_masks_is_packed_without_them(tmp_path):
    write_files(tmp_path, made(ADE | {"ADE/images/testing/ADE_test_01.jpg": None}))
    with pytest.warns(ShardkitWarning, match="no masks for the split test"):
        found = paired(tmp_path / "ADE", masks=tmp_path / "ADE/annotations")
    assert found == ADE_PAIRS | {"test:ADE_test_01.jpg": None}


def test_voc_from_listing_to_repair(tmp_path):
    files = {f"voc/JPEGImages/{i}.jpg": None for i in "abcdef"} | {
        "voc/SegmentationClass/a.png": 1,
        "voc/SegmentationClass/b.png": 255,
        "voc/SegmentationClass/c.png": mask(1, size=(12, 16)),
        "voc/SegmentationClass/d.png": jpeg(),
        "voc/SegmentationClass/f.png": 1,
        "voc/train.txt": b"a\nb\nc\nd\ne\n",
    }
    voc, out = write_files(tmp_path, made(files)) / "voc", tmp_path / "out"

    def run(root=voc, dest=out, **more):
        options = {"labels": root / "train.txt", "masks": root / "SegmentationClass"}
        return pack(root / "JPEGImages", dest, size=6, max_errors=3, **options | more)

    text = str(run(dry_run=True).preview)
    assert "Masks" in text and "mask values: 1" in text and "no mask in SegmentationClass" in text
    run()
    assert stored(out) == {"a.jpg": 1, "b.jpg": 255}
    assert {each["name"]: each["reason"] for each in skipped(out) if each["error"]} == {
        "c.jpg": "its mask c.png is 12 x 16 pixels, and the image is 16 x 12",
        "d.jpg": "its mask d.png: it is in colour, and a mask has one number a pixel",
        "e.jpg": "it has no mask in SegmentationClass",
    }
    run(shutil.copytree(voc, tmp_path / "copy"), tmp_path / "again")
    (out / "shard-000000.tar").unlink()
    run(repair=True)
    assert contents(out) == contents(tmp_path / "again")
    with pytest.raises(ShardkitError, match="made differently"):
        run(masks=None)


def test_a_tables_column(tmp_path):
    table = "image_path;Mask\ni/1.jpg;m\\x.png\ni/2.jpg;m/gone.png\ni/3.jpg;\n"
    files = dict.fromkeys(["i/1.jpg", "i/2.jpg", "i/3.jpg"]) | {"m/x.png": 5, "t.csv": table}
    write_files(tmp_path, made(files))
    with no_warnings():
        pack(tmp_path / "t.csv", tmp_path / "out", masks="mask", size=6, max_errors=2)
    assert stored(tmp_path / "out") == {"i/1.jpg": 5}
    assert set(Dataset(tmp_path / "out")[0].fields) == {"jpg", MASK}
    assert [each["reason"] for each in skipped(tmp_path / "out")] == [
        "its mask m/gone.png: the file is missing",
        "the row names no mask",
    ]
    with pytest.warns(ShardkitWarning, match="--masks mask"):
        read_splits(tmp_path / "t.csv", label_column="none")


def container(folder, kind):
    """Three samples, of which the last has no mask."""
    if kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        rows = [
            {
                "image": {"bytes": jpeg(), "path": f"{i}.jpg"},
                "seg": {"bytes": mask(i), "path": "x.png"} if i < 3 else None,
            }
            for i in (1, 2, 3)
        ]
        parquet.write_table(arrow.Table.from_pylist(rows), folder / "a.parquet")
        return folder / "a.parquet"
    if kind == "tfrecord":
        pytest.importorskip("google_crc32c")
        masks = {1: {"seg": mask(1)}, 2: {"seg": mask(2)}, 3: {}}
        records = [example({"image": jpeg(), "id": f"{i}.jpg"} | masks[i]) for i in masks]
        return write_files(folder, {"a.tfrecord": tfrecord(*records)}) / "a.tfrecord"
    files = {"1.jpg": None, "1.seg.png": 1, "2.jpg": None, "2.seg.png": 2, "3.jpg": None}
    return write_files(folder, {"a.tar": tar_bytes(made(files))}) / "a.tar"


@pytest.mark.parametrize("kind", ["parquet", "webdataset", "tfrecord"])
def test_a_field_is_a_mask_when_asked_and_else_gets_a_warning(tmp_path, kind):
    source = container(tmp_path, kind)
    with no_warnings():
        pack(source, tmp_path / "masks", masks="seg", size=6)
        pack(source, tmp_path / "same", label_column="none")
    assert stored(tmp_path / "masks") == {"1.jpg": 1, "2.jpg": 2}
    assert [each["name"] for each in skipped(tmp_path / "masks")] == ["3.jpg"]
    with pytest.warns(ShardkitWarning, match=r"1.jpg and 1 more have a field 'seg.png'.*old size"):
        pack(source, tmp_path / "old", size=6, label_column="none", shuffle=False)
    assert Dataset(tmp_path / "old")[0].fields["seg.png"] == mask(1)
    with pytest.raises(UsageError, match=r"no 'sg' for --masks.*seg"):
        pack(source, tmp_path / "typo", masks="sg")


def test_a_parquet_split_without_masks(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    table = parquet.read_table(container(tmp_path, "parquet"))
    (tmp_path / "hub").mkdir()
    parquet.write_table(table[:2], tmp_path / "hub/train.parquet")
    parquet.write_table(table[2:], tmp_path / "hub/test.parquet")
    with pytest.warns(ShardkitWarning, match=r"test.parquet starts without masks"):
        found = paired(tmp_path / "hub", masks="seg", label_column="none")
    assert found == {"train:1.jpg": 1, "train:2.jpg": 2, "test:3.jpg": None}


def test_a_config_names_a_folder_or_a_column(tmp_path):
    write_files(tmp_path, made({"i/1.jpg": None, "m/1.png": 4}))
    for number, (source, masks) in enumerate([("i", "m"), (container(tmp_path, "tar"), "seg")]):
        (tmp_path / "c.json").write_text(json.dumps({"masks": masks, "size": 6}))
        pack(tmp_path / source, tmp_path / f"out{number}", config=tmp_path / "c.json")
        assert stored(tmp_path / f"out{number}")["1.jpg"] == [4, 1][number]


def test_masks_that_start_late_are_not_lost(tmp_path):
    mask = encode_mask(np.zeros((12, 16), np.uint8))
    late = {f"{n:02}.jpg": jpeg() for n in range(20)} | {"19.seg.png": mask}
    shards = {"train-0.tar": {"a.jpg": jpeg(), "a.seg.png": mask}, "val-0.tar": late}
    write_files(tmp_path / "in", {name: tar_bytes(files) for name, files in shards.items()})
    with pytest.warns(ShardkitWarning), pytest.raises(ShardkitError, match=r"19.* has a mask"):
        pack(tmp_path / "in", tmp_path / "out", masks="seg.png", kind="webdataset")
