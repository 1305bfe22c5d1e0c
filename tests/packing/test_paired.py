"""`--paired`: finding twins, storing them, and what the other commands make of them."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image
from support.annotated import pair
from support.in_process import shardkit_command as run

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.format.record import PIXEL_TYPES
from shardkit.format.tiles import Tiles, encode_tiles


def encoded(pixels, format="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def npy(values, **options):
    np.save(file := io.BytesIO(), values, **options)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def pairs(small="LR/{:04}x4.png", large="HR/{:04}.png", numbers=range(4)):
    names = {"image": small, "hr": large}
    return {v.format(n): encoded(pair(n)[k]) for n in numbers for k, v in names.items()}


def assert_paired(folder, numbers=range(4)):
    expected = {pair(n)["image"].tobytes(): pair(n)["hr"].tobytes() for n in numbers}
    dataset = Dataset(folder)
    assert {s.image().tobytes(): s.paired("hr").tobytes() for s in dataset} == expected
    assert len(dataset) == len(expected) and not dataset.classes


def reasons(folder):
    lines = (folder / "skipped.jsonl").read_text().splitlines()
    return {each["name"]: each["reason"] for each in map(json.loads, lines)}


@pytest.mark.parametrize(
    ("small", "large", "source", "where"),
    [
        ("LR/X4/{:04}x4.png", "HR/{:04}.png", "in/LR/X4", "in/HR"),
        ("LR/{}.png", "HR/{}.png", "in", "HR"),
        ("noisy/noisy_{}.png", "clean/clean_{}.png", "in/noisy", "in/clean"),
        ("img_{}_SRF_4_LR.png", "img_{}_SRF_4_HR.png", "in", "in/*_HR.png"),
        ("{}_LR.png", "{}_HR.png", "in", "in"),
    ],
)
def test_twins_are_found_by_name(tmp_path, monkeypatch, small, large, source, where):
    monkeypatch.chdir(write(tmp_path / "in", pairs(small, large)).parent)
    pack(source, "out", paired={"hr": where})
    assert_paired(tmp_path / "out")


def test_splits_in_an_archive(tmp_path):
    files = pairs("LR/DIV2K_train_LR/{:04}x4.png", "HR/DIV2K_train_HR/{:04}.png")
    files |= pairs("LR/DIV2K_valid_LR/{:04}x4.png", "HR/DIV2K_valid_HR/{:04}.png", (4, 5))
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    pack(tmp_path / "in.zip", tmp_path / "out", paired=["hr=HR"])
    assert_paired(tmp_path / "out/train")
    assert_paired(tmp_path / "out/val", (4, 5))


def test_columns_members_and_packed_datasets(tmp_path):
    files = pairs("{}.png", "{}.big.png")
    rows = [{"image": f"{n}.png", "big": f"{n}.big.png"} for n in range(4)]
    write(tmp_path, files | {"list.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    table = pyarrow.Table.from_pylist([{k: files[v] for k, v in row.items()} for row in rows])
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    with tarfile.open(tmp_path / "in.tar", "w") as archive:
        for name in files:
            archive.add(tmp_path / name, name)
    for name, kind in [("list.jsonl", None), ("in.parquet", None), ("in.tar", "webdataset")]:
        pack(tmp_path / name, out := tmp_path / f"out-{name[-3:]}", paired={"hr": "big"}, kind=kind)
        assert_paired(out)
    for number, source in enumerate([out, Dataset(out)]):
        pack(source, again := tmp_path / f"again{number}")
        assert_paired(again)
        assert Dataset(again)[0].fields.keys() == {"png", "hr.paired.tif"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'paired = {hr = "HR"}'),
        ("a.yaml", "paired:\n  hr: HR"),
        ("a.yaml", "paired: [hr=HR]"),
        ("a.json", '{"paired": {"hr": "HR"}}'),
    ],
)
def test_a_config_names_them_from_its_own_folder(tmp_path, name, text):
    write(tmp_path, pairs(numbers=[0]) | {name: text.encode()})
    pack(tmp_path / "LR", tmp_path / "out", config=tmp_path / name)
    assert_paired(tmp_path / "out", [0])


@pytest.mark.parametrize("value", ["HR", {"H R": "HR"}, {"hr": ""}, ["a=A", "a=B"], {1: "A"}, 5])
def test_a_wrong_option_is_refused(tmp_path, value):
    with pytest.raises(UsageError, match="--paired must be NAME=WHERE"):
        pack([pair(0)], tmp_path / "out", paired=value)


def test_every_form_is_stored_without_loss_or_metadata_in_a_file_that_pillow_opens(tmp_path):
    given, exif = pair(0), Image.Exif()
    exif[ExifTags.Base.Artist] = "a secret name"
    depth, deep = given["depth"], (given["depth"] * 800).astype(np.uint16)
    depth[0, 0] = np.nan
    twins = {
        "colour": (given["hr"], encoded(given["hr"], exif=exif)),
        "opaque": (given["hr"], encoded(np.dstack([given["hr"], 0 * given["hr"][..., 0] + 255]))),
        "grey": (given["hr"][..., 0], encoded(given["hr"][..., 0])),
        "deep": (deep, encoded(deep)),
        "pgm": (deep, encoded(deep, "PPM")),
        "tiff": (depth, encoded(depth, "TIFF")),
        "array": (depth, npy(depth[None].astype(">f8"))),
    }
    jpeg = encoded(given["hr"], "JPEG", exif=exif)
    twins["photo"] = np.asarray(Image.open(io.BytesIO(jpeg))), jpeg
    sample = {"image": given["image"]} | {name: data for name, (_, data) in twins.items()}
    pack([sample], tmp_path / "out", paired={name: name for name in twins})
    (stored,) = Dataset(tmp_path / "out")
    for name, (expected, _) in twins.items():
        np.testing.assert_array_equal(stored.paired(name), np.atleast_3d(expected), strict=True)
        data = stored.fields[f"{name}.paired.{'jpg' if name == 'photo' else 'tif'}"]
        np.testing.assert_array_equal(Image.open(io.BytesIO(data)), expected)
        assert b"secret" not in data
    assert json.loads((tmp_path / "out/manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("dtype", PIXEL_TYPES)
def test_tiles_give_any_part_and_refuse_damage(dtype):
    pixels = np.random.default_rng(0).integers(2**15, size=(70, 130, 3)).astype(dtype)
    data = encode_tiles(pixels)
    assert np.array_equal(Tiles(data).read(range(60, 70), range(64, 129)), pixels[60:, 64:129])
    for place in [*range(0, 260, 3), len(data) - 9]:
        damaged = data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :]
        try:
            found = Tiles(damaged).read()
        except ValueError:
            continue
        assert np.array_equal(found[:70, :130], pixels[: len(found), : found.shape[1]])


def test_a_twin_keeps_its_scale_when_it_is_turned_and_resized(tmp_path):
    given, exif = pair(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    given["image"] = encoded(given["image"], exif=exif)
    pack([given], tmp_path / "out", paired={"hr": "hr", "depth": "depth"}, size=17)
    (sample,) = Dataset(tmp_path / "out")
    assert sample.image().shape == (23, 17, 3)
    expected = Image.fromarray(np.rot90(given["hr"], -1)).resize((68, 92))
    np.testing.assert_allclose(sample.paired("hr") * 1.0, expected, atol=1)
    expected = Image.fromarray(np.rot90(given["depth"], -1)).resize((34, 46), Image.NEAREST)
    assert (sample.paired("depth")[..., 0] == expected).mean() > 0.9


def test_resizing_for_super_resolution_is_mentioned(tmp_path):
    sample = {"image": np.zeros((258, 258), np.uint8), "hr": np.full((516, 516), 0.5)}
    with pytest.warns(ShardkitWarning, match="--size 0"):
        pack([sample], tmp_path / "out", paired={"hr": "hr"})


@pytest.mark.parametrize("inexact", [1, 30])
def test_a_twin_is_never_rounded(tmp_path, inexact):
    depths = [np.full((8, 8), 0.1 if i < inexact else 0.5) for i in range(30)]
    rows = [{"image": np.zeros((8, 8), np.uint8), "depth": depth} for depth in depths]
    with pytest.raises(ShardkitError, match=r"(?s)sample 0.*float32.*convert"):
        pack(rows, tmp_path / "out", paired={"depth": "depth"}, workers=0)
    rows = [row | {"depth": row["depth"].astype("f4")} for row in rows]
    pack(rows, tmp_path / "out", paired={"depth": "depth"}, shuffle=False, workers=0)
    assert (Dataset(tmp_path / "out")[0].paired("depth") == np.float32(0.1)).all()


def test_a_missing_or_odd_twin_is_a_bad_file(tmp_path):
    files, large = pairs(numbers=range(9)), [pair(n)["hr"] for n in range(9)]
    files["HR/0000.png"] = encoded(large[0][::2, ::2])
    files["HR/0001.png"] = encoded(large[1][1:])
    files["HR/0002.png"] = encoded(large[2][..., 0].astype(np.uint16))
    files["HR/0003.npy"] = npy(np.array([{}]), allow_pickle=True)
    files["HR/0005.png"] = encoded(large[5][..., 0])  # a grey photo is no odd one
    del files["HR/0003.png"], files["HR/0004.png"]
    write(tmp_path, files)
    pack(tmp_path / "LR", out := tmp_path / "out", paired={"hr": tmp_path / "HR"}, max_errors=5)
    causes = "at 2 times", "136 x 99 pixels", "1 channel of uint16", "pickle", "it has no"
    for (_, reason), cause in zip(sorted(reasons(out).items()), causes, strict=True):
        assert cause in reason and "paired picture 'hr'" in reason
    dataset = Dataset(out)
    assert (dataset[dataset.index_of("0005x4.png")].paired("hr") == large[5][..., :1]).all()


def test_the_larger_one_as_the_source_is_explained(tmp_path):
    write(tmp_path, pairs())
    with pytest.raises(ShardkitError, match="the smaller is SOURCE"):
        pack(tmp_path / "HR", tmp_path / "out", paired={"lr": tmp_path / "LR"})


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("LR/X4/{:04}x4.png", "HR/{:04}.png"),
        ("train/noisy/{}.png", "train/clean/{}.png"),
        ("input/{}.png", "target/{}.png"),
        ("low_res/{}.png", "high_res/{}.png"),
        ("A/{}.png", "B/{}.png"),
        ("fog/{:c}.png", "sun/{:c}.png"),
    ],
)
def test_folders_of_twins_are_not_taken_for_classes(tmp_path, small, large):
    source = write(tmp_path / "in", pairs(small, large, range(97, 105)))
    with pytest.raises(ShardkitError, match=r"pairs and not classes.* --paired"):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "out", kind="classes").samples == 16


@pytest.mark.parametrize(
    "names", ["0 1", "cat dog", "a b", "A B C", "low medium high", "low_risk high_risk"]
)
def test_classes_that_count_their_files_are_classes(tmp_path, names):
    data = encoded(pair(0)["image"])
    write(tmp_path / "in", {f"{name}/{n}.png": data for name in names.split() for n in range(9)})
    pack(tmp_path / "in", tmp_path / "out")
    assert Dataset(tmp_path / "out").classes == sorted(names.split())


def test_the_commands_know_them(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, pairs()))
    write(tmp_path, {f"D/{n:04}.npy": npy(pair(n)["depth"]) for n in range(6)})
    command = "pack", "LR", "out", "--paired", "hr=HR", "--paired", "depth=D"
    assert "hr from HR: 3 channels of uint8, at 4 times" in run(*command, "--dry-run").out
    run(*command)
    assert "already packed" in run(*command).out
    assert "depth: 1 channel of float32, at 2 times" in run("info", "out", "--preview", "a.png").out
    assert Image.open("a.png").width == 6 * 264 + 8 + 16  # with a gap between the two samples

    write(tmp_path, pairs(numbers=(4, 5)))
    assert "Added 2 images" in run(*command, "--append").out
    assert_paired("out", range(6))
    shard = shutil.copy("out/shard-000000.tar", "sound.tar")
    (tmp_path / "out/shard-000000.tar").unlink()
    run(*command, "--repair")
    assert (tmp_path / "out/shard-000000.tar").read_bytes() == (tmp_path / shard).read_bytes()
    assert run("verify", "out", "--decode").code == 0

    write(tmp_path, {"HR/0000.png": encoded(pair(0)["hr"] ^ 1)})
    assert "0000x4.png" in run(*command, "--append").err
