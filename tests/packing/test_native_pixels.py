"""`--pixels native`: every band and value is kept, or the pack says why not."""

import importlib.util
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from packing.support import contents
from packing.test_pixels import COLOUR, INFRARED, XRAY, deep_png, source_of
from PIL import Image
from sources.helpers import write_files
from support.pictures import encode, picture

from shardkit import Dataset, Reader, ShardkitError, UsageError, pack
from shardkit.inspection.contact_sheet import contact_sheet
from shardkit.inspection.summary import summarise
from shardkit.inspection.verify import verify
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore

NATIVE = {"pixels": "native", "workers": 0}
TILE = np.random.default_rng(0).integers(0, 2**16, (20, 24, 13), np.uint16)
PLANES, RGB = TILE.transpose(2, 0, 1), picture(24, 20)
DEPTH = np.where(TILE[..., :1] % 9, TILE[..., :1] / np.float32(7), np.float32("nan"))
GREY = {"photometric": "minisblack"}


def tiff(*pages, **options):
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=options.pop("order", "<")) as writer:
        for page in pages:
            writer.write(page, **options)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


PALETTE = Image.fromarray(RGB).quantize(16)
FORMS = {
    "grey PNG": (encode(TILE[..., 0], "PNG"), TILE[..., :1]),
    **{f"PNG of {n}": (deep_png(TILE[..., :n]), TILE[..., :n]) for n in (2, 3, 4)},
    "8-bit PNG": (encode(RGB, "PNG"), RGB),
    "PGM": (b"P5 24 20 4095\n" + (TILE[..., 0] >> 4).astype(">u2").tobytes(), TILE[..., :1] >> 4),
    "PPM": (b"P6 24 20 4095\n" + (TILE[..., :3] >> 4).astype(">u2").tobytes(), TILE[..., :3] >> 4),
    "interleaved": (tiff(TILE, **GREY, planarconfig="contig", compression="zlib"), TILE),
    "planar": (tiff(PLANES, **GREY, planarconfig="separate", order=">"), TILE),
    "pages": (tiff(*PLANES), TILE),
    "untold": (tiff(TILE, **GREY), TILE),
    "overview": (tiff(DEPTH[..., 0], DEPTH[::2, ::2, 0]), DEPTH),
    "turned": (
        tiff(TILE, **GREY, planarconfig="contig", extratags=[(274, 3, 1, 6)]),
        np.rot90(TILE, -1),
    ),
    "palette": (PALETTE, np.asarray(PALETTE.convert("RGB"))),
    "PIL": (Image.fromarray(TILE[..., 0]), TILE[..., :1]),
    "npy": (npy(PLANES.astype(">i2")), TILE.astype("i2")),
    "array": (TILE, TILE),
    "tensor": (
        torch.from_numpy(TILE[:13, :, :5].astype("f4")),
        TILE[:13, :, :5].transpose(1, 2, 0).astype("f4"),
    ),
    "float64": (DEPTH.astype("f8"), DEPTH),
    "int64": (TILE.astype("i8"), TILE.astype("f4")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_band_and_value_is_kept(form, tmp_path):
    image, expected = FORMS[form]
    axis = "first" if form == "npy" else None if form == "tensor" else "last"
    pack([{"image": image}], tmp_path / "out", band_axis=axis, **NATIVE)
    found = Dataset(tmp_path / "out")[0].image()
    np.testing.assert_array_equal(found, expected, strict=True)
    (batch,) = Reader(tmp_path / "out", 1, layout="NHWC")
    np.testing.assert_array_equal(batch.images[0], expected, strict=True)
    with tarfile.open(tmp_path / "out/shard-000000.tar") as shard:
        np.testing.assert_array_equal(
            np.load(io.BytesIO(shard.extractfile(shard.next()).read())), expected
        )


@pytest.mark.parametrize(
    ("form", "values"),
    [
        *[(form, XRAY) for form in ("file", "parquet", "array", "PIL")],
        *[(form, XRAY - np.float32(300)) for form in ("file", "npy", "array")],
        *[(form, TILE) for form in ("npy", "array")],
        ("file", INFRARED),
        ("planes", COLOUR),
        ("planes", TILE),
    ],
)
def test_the_refusals_that_name_it_are_mended_by_it(form, values, tmp_path):
    if form == "planes":
        kind = "rgb" if values.shape[2] == 3 else "minisblack"
        data = tiff(values.transpose(2, 0, 1), photometric=kind, planarconfig="separate")
        write_files(source := tmp_path / "in", {"a.tif": data})
    elif values is TILE:
        np.save(tmp_path / "in.npy", PLANES[None])
        source = tmp_path / "in.npy" if form == "npy" else [{"image": TILE}]
    else:
        source = source_of(form, values, tmp_path)
    with pytest.raises(ShardkitError, match="--pixels native"):
        pack(source, tmp_path / "out", workers=0)
    pack(source, tmp_path / "out", band_axis="first" if form == "npy" else "last", **NATIVE)
    np.testing.assert_array_equal(Dataset(tmp_path / "out")[0].image(), np.atleast_3d(values))


@pytest.mark.parametrize(
    ("form", "shape", "found"),
    [
        (np.asarray, (9, 9, 30), (9, 9, 30)),
        (npy, (30, 9, 9), (9, 9, 30)),
        (npy, (3, 20, 24), (20, 24, 3)),
        (np.asarray, (40, 56, 13), (40, 56, 13)),
        (npy, (13, 20, 24), (20, 24, 13)),
        (npy, (64, 64, 64), None),
        (np.asarray, (11, 15, 48), None),
        (torch.from_numpy, (32, 32, 13), None),
        (lambda values: tiff(values, **GREY), (11, 15, 48), None),
    ],
)
def test_the_band_axis_is_clear_or_asked_for(form, shape, found, tmp_path):
    values, out = np.arange(np.prod(shape), dtype="f4").reshape(shape), tmp_path / "out"
    if found:
        pack([{"image": form(values)}], out, **NATIVE)
        assert Dataset(out)[0].image().shape == found
        return
    with pytest.raises(ShardkitError, match=r"(?i)sample 0 \(of the shape .* --band-axis first"):
        pack([{"image": form(values)}], out, max_errors=5, **NATIVE)
    pack([{"image": form(values)}], out, band_axis="first", **NATIVE)
    pack([{"image": form(values + 1)}], out, append=True, workers=0)
    for number, sample in enumerate(Dataset(out)):
        assert (sample.image() == values.transpose(1, 2, 0) + number).all()


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_the_image_tells_a_twins_band_axis(axes, tmp_path):
    twin = np.arange(20 * 24 * 30, dtype="u2").reshape(20, 24, 30)
    sample = {"image": RGB, "cube": twin.transpose(axes)}
    pack([sample], tmp_path / "out", paired={"cube": "cube"}, workers=0)
    assert (Dataset(tmp_path / "out")[0].paired("cube") == twin).all()


def test_it_resizes_only_if_asked_and_masks_and_boxes_follow(tmp_path):
    large = np.arange(300 * 400 * 2, dtype="f4").reshape(300, 400, 2)
    data = tiff(large, **GREY, planarconfig="contig")
    sample = {
        "mask": np.eye(300, 400, dtype="u1"),
        "boxes": [[40, 30, 200, 150]],
        "box_labels": [0],
    }
    pack([sample | {"image": large}], tmp_path / "whole", masks="mask", **NATIVE)
    assert Dataset(tmp_path / "whole")[0].image().shape == large.shape
    pack(
        [sample | {"image": data}],
        tmp_path / "small",
        masks="mask",
        size=30,
        interpolation="box",
        **NATIVE,
    )
    pack(Dataset(tmp_path / "whole"), tmp_path / "again", size=30, interpolation="box", workers=0)
    for name in ("small", "again"):
        (batch,) = Reader(tmp_path / name, 1, layout="NHWC", masks=True, boxes=True)
        means = large.reshape(30, 10, 40, 10, 2).mean((1, 3))
        np.testing.assert_allclose(batch.images[0], means, 1e-5)
        assert (batch.masks[0] == np.eye(30, 40)).all()
        assert batch.boxes[0].tolist() == [[4, 3, 20, 15]]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (TILE[..., :4], r"sample 2 has 4 bands of uint16, and sample 0 and 1 more have 13 bands"),
        (TILE.astype("i2"), "sample 2 has 13 bands of int16"),
        (TILE / 7, r"sample 2 \(float64, such as .*would change"),
        (TILE + np.int64(2**24), r"sample 2 \(int64, such as .*would change"),
        (np.zeros((70, 70, 65)), "Sample 2 .* up to 64 bands"),
    ],
)
def test_a_picture_that_does_not_fit_stops_the_pack(odd, cause, tmp_path):
    for dry_run in (True, False):
        with pytest.raises(ShardkitError, match=cause):
            pack(
                [{"image": x} for x in (TILE, TILE, odd)],
                tmp_path / "out",
                dry_run=dry_run,
                band_axis="last",
                **NATIVE,
            )
    assert not (tmp_path / "out/manifest.json").exists()


def test_wrong_options_and_a_missing_library_are_named(tmp_path, monkeypatch):
    for option in ({"format": "png"}, {"range": (0, 9)}):
        with pytest.raises(UsageError, match="Choose one"):
            pack([{"image": TILE}], tmp_path / "out", **NATIVE, **option)
    pack([{"image": RGB}], tmp_path / "rgb", pixels="rgb", workers=0)
    assert index_of(Dataset(tmp_path / "rgb")).manifest.version == 1
    with pytest.raises(UsageError, match="--pixels was rgb"):
        pack([{"image": RGB[::-1]}], tmp_path / "rgb", append=True, **NATIVE)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ShardkitError, match=r"shardkit\[tiff\]"):
        pack([{"image": FORMS["planar"][0]}], tmp_path / "out", **NATIVE)


def test_append_repair_and_inspection(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    files = {f"{'ab'[n % 2]}/{n}.tif": tiff(*PLANES + n) for n in range(6)}
    write_files(source, dict(list(files.items())[:4]))
    assert "native: 13 bands of uint16" in str(pack(source, out, dry_run=True, **NATIVE).preview)
    pack(source, out, **NATIVE)
    assert pack(source, out, **NATIVE).datasets[0].status == "already packed"
    write_files(source, dict(list(files.items())[4:]))
    assert pack(source, out, append=True, workers=0).datasets[0].added == 2
    before, shard = contents(out), out / "shard-000000.tar"
    assert not verify(LocalStore(out), decode=True).damaged
    shard.write_bytes(shard.read_bytes()[:999] + b"?" + shard.read_bytes()[1000:])
    with pytest.raises(ShardkitError, match="checksum"):
        list(Reader(out, 2))
    pack(source, out, repair=True, workers=0)
    assert contents(out) == before
    summary = summarise(index_of(Dataset(out)))
    assert (summary["format_version"], summary["pixels"]) == (3, {"type": "uint16", "bands": 13})
    assert len(contact_sheet(Dataset(out)).getcolors(10**6)) > 400
    write_files(source, {"a/odd.png": FORMS["grey PNG"][0]})
    with pytest.raises(ShardkitError, match=r"odd\.png has 1 band of uint16, and the dataset has"):
        pack(source, out, append=True, workers=0)


def test_files_and_members_of_one_array_each_are_pictures(tmp_path):
    write_files(tmp_path / "in", {f"{'ab'[n % 2]}/{n}.npy": npy(PLANES + n) for n in range(4)})
    masks = {f"{'ab'[n % 2]}/{n}.png": encode(np.full((20, 24), n, "u1"), "PNG") for n in range(4)}
    write_files(tmp_path / "masks", masks)
    pack(tmp_path / "in", tmp_path / "out", masks=tmp_path / "masks", band_axis="first", **NATIVE)
    pack(tmp_path / "out", tmp_path / "again", **NATIVE)
    for name in ("out", "again"):
        (batch,) = Reader(tmp_path / name, 4, masks=True)
        assert sorted(numbers := batch.masks[:, 0, 0].tolist()) == [0, 1, 2, 3]
        assert (batch.images == [PLANES + n for n in numbers]).all()
        assert batch.labels.tolist() == [n % 2 for n in numbers]
    with pytest.raises(ShardkitError, match="--pixels native"):
        pack(tmp_path / "out", tmp_path / "rgb", workers=0)


def test_a_stored_picture_is_never_taken_for_planes(tmp_path):
    pack([{"image": torch.zeros(13, 4, 9)}], tmp_path / "out", **NATIVE)
    pack(tmp_path / "out", tmp_path / "shards", **NATIVE)
    pack(Dataset(tmp_path / "out"), tmp_path / "samples", workers=0)
    pack([{"image": torch.ones(13, 4, 9)}], tmp_path / "out", append=True, workers=0)
    assert index_of(Dataset(tmp_path / "out")).manifest.fields == ["npy"]
    for name in ("out", "shards", "samples"):
        assert Dataset(tmp_path / name)[0].image().shape == (4, 9, 13)


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "tiles", {f"{'ab'[n % 2]}/{n}.tif": tiff(*PLANES + n) for n in range(4)})
    pack([{"image": picture(64, 64)}], "packed/train", workers=0)
    page, names = (Path(__file__).parents[2] / "docs/samples.md").read_text(), {}
    for section in re.findall(r"^## (?:16 bits|One channel).*?(?=^## |\Z)", page, re.S | re.M):
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", section, re.S):
            if language == "sh":
                subprocess.run([sys.executable, "-m", *code.split()], check=True, timeout=100)
            else:
                exec(code, names)
    assert (names["images"].shape, names["grey"].shape) == ((4, 13, 56, 56), (1, 1, 56, 56))


def test_a_tiff_that_has_lost_pages_is_a_bad_file(tmp_path):
    whole = tiff(PLANES, **GREY, metadata=None)
    with pytest.raises(ShardkitError, match="truncated"):
        pack([{"image": whole[: len(whole) // 2]}], tmp_path / "out", **NATIVE)


def test_lzw_is_read_or_its_library_is_named(tmp_path):
    samples = [{"image": encode(TILE[..., 0], "TIFF", compression="tiff_lzw")}]
    if importlib.util.find_spec("imagecodecs"):
        pack(samples, tmp_path / "out", **NATIVE)
        assert (Dataset(tmp_path / "out")[0].image() == TILE[..., :1]).all()
    else:
        with pytest.raises(ShardkitError, match=r"needs imagecodecs.*shardkit\[tiff\]"):
            pack(samples, tmp_path / "out", **NATIVE)
