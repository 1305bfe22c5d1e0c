"""No stored picture tells where or by whom it was taken, and its pixels stay the very same."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin, features
from support.pictures import encode, picture

from shardkit import Dataset, pack
from shardkit.imaging.convert import decode_rgb
from shardkit.imaging.metadata import without_metadata

PIXELS = picture(40, 24)
SECRET = b"SECRET"


def exif(orientation=1):
    tags = Image.Exif()
    tags[0x013B], tags[0x0112] = SECRET.decode(), orientation
    tags.get_ifd(0x8825).update({1: "N", 2: (48.0, 51.0, 29.0)})
    return tags.tobytes()


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def private(form, orientation=1):
    options = {"exif": exif(orientation), "xmp": SECRET, "comment": SECRET}
    if form == "PNG":
        options["pnginfo"] = texts = PngImagePlugin.PngInfo()
        texts.add_text("Author", SECRET)
        texts.add(b"prVt", SECRET, after_idat=True)
    if form in ("PNG", "WEBP"):
        return encode(PIXELS, form, **options) + SECRET
    options |= {"progressive": {"progressive": True}, "RGB": {"keep_rgb": True}}.get(form, {})
    if form == "MPO":
        options |= {"save_all": True, "append_images": [Image.fromarray(PIXELS)]}
    data = encode(PIXELS, "MPO" if form == "MPO" else "JPEG", restart_marker_blocks=1, **options)
    thumbnail = segment(0xE0, b"JFXX\0\x10" + encode(PIXELS[:8, :8], comment=SECRET))
    last = data.rindex(b"\xff\xda") if form == "progressive" else 2
    data = data[:last] + thumbnail + segment(0xED, b"Photoshop 3.0\0" + SECRET) + data[last:]
    return data[:-2] + segment(0xFE, SECRET) + data[-2:] + b"ftypmp42\xff\xd9" + SECRET


FORMS = ["baseline", "progressive", "RGB", "MPO", "PNG", *["WEBP"] * features.check("webp")]


@pytest.mark.filterwarnings("ignore:Image appears to be a malformed MPO")
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("form", FORMS)
def test_only_the_picture_is_left(form, orientation):
    bare = without_metadata(data := private(form, orientation))
    assert SECRET not in bare
    assert bare.count(b"\xff\xd8\xff") <= 1
    assert dict(Image.open(io.BytesIO(bare)).getexif()) == {0x0112: 6} or orientation == 1
    assert not Image.open(io.BytesIO(bare)).getexif().get_ifd(0x8825)
    assert np.array_equal(decode_rgb(bare), decode_rgb(data))
    assert without_metadata(bare) == bare


def private_field(form):
    options = {"save_all": True, "append_images": [Image.fromarray(PIXELS[::-1])]}
    if form == "GIF":
        return encode(PIXELS, form, comment=SECRET, loop=2, **options) + SECRET
    if form == "pages":
        return encode(PIXELS, "TIFF", artist=SECRET.decode(), **options)
    (tags := Image.Exif()).load(exif(6))
    tags.get_ifd(0x8825)[27] = SECRET * 2
    tags.get_ifd(0x8769).update({0x9286: SECRET * 2, 0x8827: 400})
    if form == "AVIF":
        return encode(PIXELS, form, exif=tags.tobytes(), xmp=SECRET * 9)
    tags[700] = SECRET * 2
    return encode(PIXELS, "TIFF", exif=tags.tobytes(), big_tiff=form == "BigTIFF")


FIELD_FORMS = ["GIF", "TIFF", "BigTIFF", "pages", *["AVIF"] * ("avif" in features.get_supported())]


@pytest.mark.parametrize("form", FIELD_FORMS)
def test_a_field_in_another_format_keeps_only_its_picture(form, tmp_path):
    data = private_field(form)
    pack([{"image": PIXELS, "twin.bin": data}], tmp_path)
    bare = Dataset(tmp_path)[0].fields["twin.bin"]
    assert SECRET in data and SECRET not in bare
    before, after = (Image.open(io.BytesIO(each)) for each in (data, bare))
    assert not after.getexif().get_ifd(0x8825) and after.info.get("loop") == before.info.get("loop")
    assert np.array_equal(decode_rgb(bare), decode_rgb(data))
    for each in before, after:
        each.seek(before.n_frames - 1)
    assert np.array_equal(after, before)


def test_images_and_pictures_in_fields_are_stored_so(tmp_path):
    samples = [{"image": private(form), "twin": private("PNG")} for form in FORMS]
    pack(samples, tmp_path, format="jpeg", shuffle=False)
    assert SECRET not in (tmp_path / "shard-000000.tar").read_bytes()
    assert np.array_equal(Dataset(tmp_path)[0].image(), decode_rgb(private("baseline")))


@settings(max_examples=100)
@given(st.sampled_from(FORMS), st.integers(0, 700), st.binary(max_size=2), st.booleans())
def test_damage_is_no_error(form, at, piece, cut):
    data = private(form, 6)
    data = data[:at] + piece + (b"" if cut else data[at + 1 :])
    assert len(without_metadata(data)) <= len(data) + 38


@pytest.mark.parametrize("form", FIELD_FORMS)
def test_nor_is_damage_to_a_field(form):
    data = private_field(form)
    for at in range(min(len(data), 500)):
        for damaged in data[:at], *(data[:at] + bytes([n]) + data[at + 1 :] for n in (0, 8, 255)):
            assert len(without_metadata(damaged)) <= len(damaged)


@pytest.mark.parametrize("zip", [False, True])
@pytest.mark.parametrize("add", ["add_text", "add_itxt"])
def test_exif_in_a_pngs_text_turns_it(add, zip):
    block, texts = exif(6), PngImagePlugin.PngInfo()
    getattr(texts, add)(
        "Raw profile type exif", f"\nexif\n{len(block):8}\n{block.hex()}\n", zip=zip
    )
    data = encode(PIXELS, "PNG", pnginfo=texts)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == (24, 40)
    assert np.array_equal(decode_rgb(data), upright)
    assert np.array_equal(decode_rgb(without_metadata(data)), upright)
