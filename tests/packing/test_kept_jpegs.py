"""A JPEG that is not resized keeps its very pixels. The sanitizers run these too."""

import io
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing.support import contents, members
from PIL import Image
from support.jpeg_writer import write_jpeg
from support.pictures import encode, picture
from typer.testing import CliRunner

from shardkit import Dataset, pack
from shardkit.cli import app
from shardkit.format.record import Codec
from shardkit.imaging import native
from shardkit.imaging.convert import RESTART_MCUS, BadImage, PixelRules, decode_flawless
from shardkit.packing.transcode import keep_jpeg, transcode

PIXELS = picture(70, 50)
PLAIN, PROGRESSIVE = encode(PIXELS), encode(PIXELS, progressive=True)
SCAN, END = b"\xff\xda", b"\xff\xd9"
SAMPLINGS = [
    [(1, 2), (1, 1), (1, 1)],
    [(4, 1), (1, 1), (1, 1)],
    [(4, 2), (1, 1), (1, 1)],  # ten blocks, more than the kernel's decoder takes
    [(1, 1), (3, 1), (1, 1)],
    [(2, 2), (2, 1), (1, 2)],
]


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def stored(data, **more):
    """The file, and what was noted of it."""
    noted = []
    rules = PixelRules(note=lambda kind, _: noted.append(kind), **more)
    options = {"size": 0, "format": "jpeg", "quality": 20, "interpolation": "bicubic"}
    return transcode(data, rules=rules, **options).data, noted


def interval_of(data):
    return int.from_bytes(data.partition(b"\xff\xdd\0\4")[2][:2])


def in_three_scans(planes, sampling=(0x11, 0x11, 0x11)):
    """A scan for each plane, which gives the number 0 to a quantisation table of its own."""
    height, width = planes[0].shape
    frame = b"\xff\xc0" + struct.pack(">HBHHB", 17, 8, height, width, 3)
    file = b"\xff\xd8" + frame + bytes(b for i in range(3) for b in (i + 1, sampling[i], 0))
    for number, plane in enumerate(planes):
        grey = encode(plane, quality=90 - 20 * number)[20:-2]
        tables, _, rest = grey.partition(b"\xff\xc0")
        file += tables + rest[11:].replace(
            SCAN + b"\0\x08\1\1", SCAN + bytes([0, 8, 1, number + 1])
        )
    return file + END


@st.composite
def jpegs(draw):
    size, seed = (draw(st.integers(1, 90)), draw(st.integers(1, 90))), draw(st.integers(0, 99))
    noise = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    values = draw(st.sampled_from([picture(*size, seed), noise, noise // 128 * 255, noise * 0]))
    kind = draw(st.sampled_from(["4:4:4", "4:2:2", "4:2:0", "grey", "rgb", "rare", "scans"]))
    if kind == "rare":
        return write_jpeg(*size, draw(st.sampled_from(SAMPLINGS)), seed, draw(st.integers(0, 4)))
    if kind == "scans":
        planes = [values[..., 0], values[::2, ::2, 1], values[::2, ::2, 2]]
        return in_three_scans(planes, (0x22, 0x11, 0x11))
    options = {"quality": draw(st.integers(1, 100) | st.just(100))}
    options["restart_marker_blocks"] = draw(st.integers(0, 5))
    if options["quality"] < 80:  # or Pillow lacks room
        options[draw(st.sampled_from(["progressive", "optimize"]))] = True
    if kind == "grey":  # whose sampling means nothing
        return encode(values[..., 0], subsampling=draw(st.sampled_from([0, 2])), **options)
    return encode(
        values, **options, **{"keep_rgb": True} if kind == "rgb" else {"subsampling": kind}
    )


@settings(max_examples=100, derandomize=True)
@given(jpegs(), st.sampled_from([None, 1, RESTART_MCUS, 1000]))
def test_it_becomes_one_scan_with_the_same_pixels(data, interval):
    kept = keep_jpeg(data, interval).data
    assert np.array_equal(pixels(kept), pixels(data))
    assert (kept.count(SCAN), b"\xff\xc0" in kept) == (1, True)
    assert interval_of(kept) == interval if interval else interval_of(kept)

    assert keep_jpeg(kept, interval).data == kept
    try:
        native.kernel.set_simd(0)
        assert keep_jpeg(data, interval).data == kept
    finally:
        native.kernel.set_simd(len(native.INSTRUCTION_SETS))


@pytest.mark.parametrize("interval", [None, RESTART_MCUS])
def test_it_is_what_libjpeg_would_have_written(interval):
    values = picture(640, 480)  # whose rows are long stretches
    markers = {"restart_marker_blocks": interval} if interval else {"restart_marker_rows": 1}
    for options in ({}, {"optimize": True}, {"progressive": True}):
        source = encode(values, quality=93, subsampling=0, **options)
        assert keep_jpeg(source, interval).data == encode(
            values, quality=93, subsampling=0, **markers
        )


@settings(max_examples=100, derandomize=True)
@given(jpegs(), st.lists(st.tuples(st.integers(2, 10**6), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_refused_or_gives_libjpegs_pixels(data, changes):
    size, damaged = Image.open(io.BytesIO(data)).size, bytearray(data)
    first = data.index(SCAN)
    for place, value in changes:
        damaged[first + place % (len(data) - first)] = value
    if kept := keep_jpeg(bytes(damaged), RESTART_MCUS):
        assert (kept.width, kept.height) == size
        assert np.array_equal(pixels(kept.data), pixels(damaged))


def test_only_what_decides_the_colours_is_kept():
    exif = Image.Exif()
    exif[0x013B] = "secret"
    source = encode(PIXELS, exif=exif, comment="secret", icc_profile=b"profile", progressive=True)
    head, _, last = source.rpartition(SCAN)
    late = b"\xff\xee\0\x0eAdobe" + bytes(7)  # which says RGB, too late to count
    source = head[:2] + head[20:] + late + SCAN + last + b"secret"
    kept, noted = stored(source)
    assert (b"secret" in kept, b"profile" in kept, noted) == (False, True, [])
    assert np.array_equal(pixels(kept), pixels(PROGRESSIVE))


@pytest.mark.parametrize(
    "source",
    [encode(PIXELS, qtables=[[3] * 60 + [300] * 4]), PLAIN[:-2] + bytes(20) + END],
    ids=["16-bit quantisers", "spare bytes"],
)
def test_odd_but_whole_files_are_kept(source):
    kept, noted = stored(source)
    assert (interval_of(kept), noted) == (RESTART_MCUS, [])
    assert np.array_equal(decode_flawless(kept), pixels(source))


def cmyk():
    Image.fromarray(PIXELS).convert("CMYK").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 3
    return encode(PIXELS, exif=exif, subsampling=0, quality=95)


UNKEPT = {
    "CMYK": cmyk(),
    "turned": turned(),
    "smoothed for want of scans": SCAN.join(PROGRESSIVE.split(SCAN)[:4]) + END,
    "twelve blocks": in_three_scans([*np.moveaxis(PIXELS, 2, 0)], (0x22, 0x22, 0x22)),
    "stray bytes in the header": PLAIN[:20] + b"xx" + PLAIN[20:],
}


@pytest.mark.parametrize("name", UNKEPT)
def test_what_cannot_be_kept_shows_no_loss_and_is_noted(name):
    file, noted = stored(UNKEPT[name])
    expected = pixels(UNKEPT[name])[::-1, ::-1] if name == "turned" else pixels(UNKEPT[name])
    assert (interval_of(file), noted) == (RESTART_MCUS, ["reencoded"])
    assert np.abs(pixels(file).astype(int) - expected).max() <= 5


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("source", [PLAIN, PROGRESSIVE], ids=["baseline", "progressive"])
def test_with_or_without_the_kernel_pixels_stay_and_cuts_are_found(source, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(native, "kernel", None)
    kept = keep_jpeg(source + b"secret", RESTART_MCUS)
    assert (kept.codec, b"secret" in kept.data) == (Codec.JPEG, False)
    assert np.array_equal(pixels(kept.data), pixels(source))
    for cut in (source[:-200], PLAIN[:-500] + END):
        with pytest.raises(BadImage, match="truncated"):
            stored(cut)


def test_the_releases_bytes_can_be_made_again():
    assert stored(PLAIN, as_version_0_1=True) == (PLAIN, [])
    again = encode(pixels(PROGRESSIVE), quality=20, restart_marker_blocks=RESTART_MCUS)
    assert stored(PROGRESSIVE, as_version_0_1=True) == (again, [])


def test_a_pack_counts_what_it_could_not_keep_through_appends_and_repairs(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, data in {"a": PLAIN, "b": PROGRESSIVE, "c": cmyk()}.items():
        (source / f"{name}.jpg").write_bytes(data)
    command = ["pack", str(source), str(dest := tmp_path / "dest"), "--size=0", "--workers=0"]
    assert "Encoded 1 picture anew" in CliRunner().invoke(app, command).stdout
    (source / "d.jpg").write_bytes(turned())
    for status in ("appended", "nothing new"):
        (result,) = pack(source, dest, append=True, workers=0).datasets
        assert (result.status, result.samples, result.reencoded) == (status, 4, 2)
    assert json.loads((dest / "manifest.json").read_text())["origin"]["reencoded_pictures"] == 2
    assert {interval_of(sample["jpg"]) for sample in members(dest)} == {RESTART_MCUS}
    expected = contents(dest)
    for shard in dest.glob("*.tar"):
        shard.unlink()
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == expected


def test_a_twin_is_kept_likewise(tmp_path):
    rows = [{"image": PLAIN, "clean": twin} for twin in (PROGRESSIVE, cmyk())]
    result = pack(rows, tmp_path / "dest", paired={"clean": "clean"}, shuffle=False, workers=0)
    kept, anew = Dataset(tmp_path / "dest")
    assert interval_of(kept.fields["clean.paired.jpg"]) == RESTART_MCUS
    assert np.array_equal(kept.paired("clean"), pixels(PROGRESSIVE))
    assert np.abs(anew.paired("clean").astype(int) - pixels(cmyk())).max() <= 5
    assert result.datasets[0].reencoded == 1
