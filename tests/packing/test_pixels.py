"""Deep pixels, further bands and lossless pictures: stored as they look, or refused."""

import io
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing.support import contents, jpeg, skipped
from PIL import Image
from sources.helpers import no_warnings, write_files
from support.pictures import encode, picture

from shardkit import Dataset, ShardkitError, UsageError, pack
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress

LEVELS = np.arange(256, dtype=np.uint8).repeat(4).reshape(32, 32)
PHOTO = LEVELS.astype(np.uint16) * 257
XRAY = np.rint(LEVELS * (4095 / 255)).astype(np.uint16)
COLOUR = np.dstack([XRAY, XRAY.T, XRAY[::-1]])
INFRARED = np.dstack([picture(32, 32), LEVELS // 2 + 60])
CUT_OUT = np.dstack([picture(32, 32), np.where(LEVELS < 99, 0, 255).astype(np.uint8)])
REFUSAL = r"--range.*--pixels native"


def deep_png(values):
    height, width, bands = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBxxx", width, height, 16, {2: 4, 3: 2, 4: 6}[bands])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def tiff(values, deflated=False, more=None):
    height, width, bands = values.shape
    data = zlib.compress(values.tobytes()) if deflated else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflated else 1}
    tags |= {262: 2 if bands in (3, 4) else 1, 273: 8, 277: bands, 278: height, 279: len(data)}
    tags |= {339: " uif".index(values.dtype.kind)} | (more or {})
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def source_of(form, values, root):
    data = encode(values, "PNG" if values.dtype == np.uint16 else "TIFF")
    if form == "file":
        write_files(root / "in", {"a.png": data})
        return root / "in"
    if form == "npy":
        np.save(root / "in.npy", values[None])
        return root / "in.npy"
    if form == "parquet":
        pq.write_table(pa.table({"image": [data]}), root / "in.parquet")
        return root / "in.parquet"
    if form == "tensor":
        return [{"image": pytest.importorskip("torch").from_numpy(values.astype(np.float32))}]
    return [{"image": Image.open(io.BytesIO(data)) if form == "PIL" else values}]


def grey(folder):
    return [sample.image()[..., 0].tolist() for sample in Dataset(folder)]


@pytest.mark.parametrize("form", ["file", "npy", "parquet", "array", "tensor", "PIL"])
@pytest.mark.parametrize(
    ("values", "range"),
    [(XRAY, "0,4095"), (LEVELS / np.float32(100) - 1, (-1, 1.55))],
    ids=["12 bits", "floats"],
)
def test_deep_pixels_need_a_range(tmp_path, form, values, range):
    source = source_of(form, values, tmp_path)
    with pytest.raises(ShardkitError, match=REFUSAL):
        pack(source, tmp_path / "out", max_errors=9)
    with pytest.raises(ShardkitError, match=REFUSAL):
        pack(source, tmp_path / "out", dry_run=True)
    with no_warnings():
        pack(source, tmp_path / "out", range=range)
    assert grey(tmp_path / "out") == [LEVELS.tolist()]


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (deep_png(COLOUR), COLOUR),
        (deep_png(np.dstack([COLOUR, XRAY | 65_535])), COLOUR),
        (deep_png(np.dstack([XRAY, XRAY | 65_535])), XRAY[..., None]),
        (tiff(COLOUR), COLOUR),
        (tiff(COLOUR, deflated=True), COLOUR),
        (b"P6 32 32 65535\n" + COLOUR.astype(">u2").tobytes(), COLOUR),
        (tiff(XRAY[..., None].astype(np.int16)), XRAY[..., None]),
    ],
    ids=["RGB", "RGBA", "LA", "TIFF", "deflated", "PPM", "signed"],
)
def test_every_deep_file_follows_the_range(tmp_path, data, values):
    with pytest.raises(ShardkitError, match=REFUSAL):
        pack([{"image": data}], tmp_path)
    pack([{"image": data}], tmp_path, range=(0, 4095))
    assert (Dataset(tmp_path)[0].image() == np.rint(values * (255 / 4095))).all()


def test_deep_colour_in_planes_is_never_misread(tmp_path):
    with pytest.raises(ShardkitError, match="separate planes"):
        pack([{"image": tiff(COLOUR, more={284: 2})}], tmp_path)


def test_the_range_is_of_the_files_own_values_and_spares_8_bits(tmp_path):
    images = b"P5 32 32 4095\n" + XRAY.astype(">u2").tobytes(), LEVELS, encode(LEVELS, "PNG")
    pack([{"image": each} for each in images], tmp_path, range=(0, 4095))
    assert grey(tmp_path) == [LEVELS.tolist()] * 3


def test_a_dark_frame_among_photos_is_no_reason_to_stop(tmp_path):
    source, dark = tmp_path / "in", encode(XRAY, "PNG")
    write_files(source, {"a.png": dark, "b.png": encode(PHOTO, "PNG")})
    write_files(source, {"c.png": deep_png(np.dstack([PHOTO] * 3))})
    with no_warnings():
        pack(source, tmp_path / "out", shuffle=False)
        write_files(source, {"d.png": encode(XRAY.T, "PNG")})
        pack(source, tmp_path / "out", append=True)
    assert grey(tmp_path / "out")[1:] == [LEVELS.tolist()] * 2 + [(XRAY.T >> 8).tolist()]
    with pytest.raises(UsageError, match="--range was not given"):
        pack(source, tmp_path / "out", append=True, range="0,4095")


@pytest.mark.parametrize("late", [False, True])
def test_an_append_and_a_repair_use_the_datasets_range(tmp_path, late):
    source, out = tmp_path / "in", tmp_path / "out"
    write_files(source, {"a.png": encode(LEVELS, "PNG")})
    pack(source, out, range=None if late else "0,4095")
    write_files(source, {"b.png": encode(XRAY.T, "PNG")})
    pack(source, out, append=True, range="0,4095" if late else None)
    assert grey(out) == [LEVELS.tolist(), LEVELS.T.tolist()]
    whole = contents(out)
    (out / "shard-000001.tar").unlink()
    pack(source, out, repair=True)
    assert contents(out) == whole
    with pytest.raises(UsageError, match="--range was 0,4095 and is now -1,9"):
        pack(source, out, append=True, range="-1,9")


@pytest.mark.parametrize(
    "config", ["c.yaml:range: [0, 4095]", "c.yaml:range: 0,4095", "c.toml:range = [0, 4095.0]"]
)
def test_a_range_in_a_config(tmp_path, config):
    name, _, text = config.partition(":")
    (tmp_path / name).write_text(text)
    for _ in range(2):
        result = pack(source_of("npy", XRAY, tmp_path), tmp_path / "out", config=tmp_path / name)
    assert (result.datasets[0].status, grey(tmp_path / "out")) == (
        "already packed",
        [LEVELS.tolist()],
    )


@pytest.mark.parametrize("range", ["5", "1,1", "9,0", "0,inf", "nan,1", "0,1,2", 5, "a,b"])
def test_wrong_ranges(tmp_path, range):
    with pytest.raises(UsageError, match="--range must be two numbers"):
        pack([{"image": LEVELS}], tmp_path, range=range)


@pytest.mark.parametrize("form", ["file", "npy", "parquet", "array", "PIL"])
def test_a_fourth_band_is_opacity_only_if_it_looks_so(tmp_path, form):
    with pytest.raises(ShardkitError, match=REFUSAL):
        pack(source_of(form, INFRARED, tmp_path), tmp_path / "out", max_errors=9)
    with no_warnings():
        pack(source_of(form, CUT_OUT, tmp_path), tmp_path / "out")
    on_white = np.where(CUT_OUT[..., 3:], CUT_OUT[..., :3], 255)
    assert np.array_equal(Dataset(tmp_path / "out")[0].image(), on_white)


def test_a_png_says_that_its_band_is_opacity(tmp_path):
    fading = np.dstack([picture(32, 32), LEVELS])
    images = encode(fading, "PNG"), Image.fromarray(fading), encode(INFRARED, "PNG")
    with no_warnings():
        assert pack([{"image": each} for each in images], tmp_path / "a").samples == 3
    for data in encode(INFRARED, "PNG"), tiff(CUT_OUT, more={338: 0}):
        with pytest.raises(ShardkitError, match=REFUSAL):
            pack([{"image": data}] * 2, tmp_path / "b")


def test_a_tiff_that_cannot_be_read_is_not_called_damaged(tmp_path):
    images = LEVELS, tiff(np.zeros((8, 8, 1))), tiff(np.zeros((8, 8, 13), np.uint16))
    pack([{"image": each} for each in images], tmp_path, max_errors=2)
    reasons = [skip["reason"].partition(" is")[0] for skip in skipped(tmp_path)]
    assert reasons == ["a 1-band TIFF of float64", "a 13-band TIFF of uint16"]


@pytest.mark.parametrize("data", [encode(XRAY, "PNG"), encode(INFRARED, "TIFF")], ids=["x", "ir"])
def test_index_refuses_what_a_reader_would_ruin(tmp_path, data):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        (member := tarfile.TarInfo("0.png")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    with pytest.raises(ShardkitError, match=r"a\.tar/0\.png.*" + REFUSAL):
        index_tars(str(tmp_path), PackOptions(), Progress(False))
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


@pytest.mark.parametrize(
    ("options", "jpegs", "stored"),
    [({}, 0, "png"), ({}, 20, "jpg"), ({"size": 16}, 0, "jpg"), ({"format": "jpeg"}, 0, "jpg")],
)
def test_a_lossless_source_that_is_not_resized_stays_lossless(tmp_path, options, jpegs, stored):
    files = {"a.png": encode(picture(32, 32), "PNG"), "b.bmp": encode(picture(32, 32), "BMP")}
    write_files(tmp_path / "in", files | {f"c{n}.jpg": jpeg(n) for n in range(jpegs)})
    pack(tmp_path / "in", tmp_path / "out", **options)
    dataset = Dataset(tmp_path / "out")
    assert {name for sample in dataset for name in sample.fields} == {stored}
    assert stored == "jpg" or all(np.array_equal(s.image(), picture(32, 32)) for s in dataset)


def test_a_few_lossless_files_among_jpegs_lose_next_to_nothing(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    source = write_files(tmp_path / "in", {f"c{n}.jpg": jpeg(n) for n in range(20)})

    def errors(dest):
        found = {each.key: np.asarray(each.image(), int) for each in Dataset(tmp_path / dest)}
        return [abs(found[f"{n}.png"] - noise[n]).max() for n in (0, 1) if f"{n}.png" in found]

    for number, append in enumerate([False, True]):
        write_files(source, {f"{number}.png": encode(noise[number], "PNG")})
        with no_warnings():
            (usual,) = pack(source, tmp_path / "usual", append=append).datasets
            assert usual.reencoded == number + 1
            given = {} if append else {"format": "jpeg"}
            pack(source, tmp_path / "given", append=append, **given)
    assert max(errors("usual")) <= 4 and min(errors("given")) > 50
    for dest in (tmp_path / "usual", tmp_path / "given"):
        whole = contents(dest)
        for shard in dest.glob("*.tar"):
            shard.unlink()
        pack(source, dest, repair=True)
        assert contents(dest) == whole


def test_a_native_dataset_takes_no_range(tmp_path):
    pack([{"image": np.zeros((8, 8, 5), np.uint16)}], tmp_path / "in", pixels="native")
    with pytest.raises(UsageError, match="this dataset's pixels are native"):
        pack(Dataset(tmp_path / "in"), tmp_path / "out", range=(0, 4095))
