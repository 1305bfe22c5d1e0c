import io
import sys
import types

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, features
from support.pictures import encode, picture

from shardkit.errors import ShardkitError
from shardkit.format.record import Codec
from shardkit.imaging.convert import (
    BadImage,
    decode_rgb,
    turbo_library,
)
from shardkit.packing.transcode import target_size, transcode

PIXELS = picture(96, 64)
JPEG = encode(PIXELS, quality=95)


@pytest.fixture(autouse=True, params=["installed", "namesake"])
def decoder(request, monkeypatch):
    """Every test runs with `turbojpeg`, and with a module of that name that is not it."""
    if request.param == "namesake":
        monkeypatch.setitem(sys.modules, "turbojpeg", types.SimpleNamespace(TurboJPEG=object))
    turbo_library.cache_clear()
    yield
    turbo_library.cache_clear()


def run(data, size=0, format="jpeg", quality=90):
    return transcode(data, size=size, format=format, quality=quality, interpolation="bicubic")


def error(stored, expected):
    return np.abs(decode_rgb(stored.data).astype(int) - expected).mean()


def test_sizes_are_torchvisions_but_never_larger():
    from torchvision.transforms import Resize

    for size in [(500, 375), (333, 500), (257, 1001), (300, 300), (641, 427)]:
        assert target_size(*size, 256) == Resize(256)(Image.new("1", size)).size
    assert target_size(100, 900, 256) == target_size(100, 900, 0) == (100, 900)


@pytest.mark.parametrize(
    ("format", "extension", "codec"),
    [("jpeg", "jpg", Codec.JPEG), ("png", "png", Codec.PNG), ("webp", "webp", Codec.OTHER)],
)
def test_formats(format, extension, codec):
    if format == "webp" and not features.check("webp"):
        with pytest.raises(ShardkitError, match="without WebP"):
            run(JPEG, 48, format)
        return
    stored = run(JPEG, 48, format)
    image = Image.open(io.BytesIO(stored.data))
    assert (stored.extension, stored.codec, image.format) == (extension, codec, format.upper())
    assert (stored.width, stored.height) == image.size == (72, 48)
    expected = Image.open(io.BytesIO(JPEG)).resize(image.size, Image.Resampling.BICUBIC)
    assert error(stored, expected) < (0.5 if format == "png" else 12)


def test_jpeg_output_is_baseline_420():
    stored = run(encode(PIXELS, subsampling=0, progressive=True), 48)
    image = Image.open(io.BytesIO(stored.data))
    assert (JpegImagePlugin.get_sampling(image), "progressive" in image.info) == (2, False)


def test_both_encoders_give_the_same_bytes(monkeypatch):
    first = run(JPEG, 48).data
    monkeypatch.setitem(sys.modules, "turbojpeg", None)
    turbo_library.cache_clear()
    assert run(JPEG, 48).data == first


@pytest.mark.parametrize("size", [0, 64, 256])
def test_a_jpeg_that_is_not_resized_keeps_its_pixels(size):
    for data in (JPEG, encode(PIXELS[..., 0]), encode(PIXELS, subsampling=0, icc_profile=b"x")):
        stored = run(data, size, quality=10)
        assert (error(stored, decode_rgb(data)), stored.width, stored.height) == (0, 96, 64)


def test_rotation_and_cmyk_are_changes():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = run(encode(PIXELS, exif=exif, quality=95))
    assert (turned.width, turned.height) == (64, 96)
    assert error(turned, np.rot90(decode_rgb(JPEG), -1)) < 1
    assert not Image.open(io.BytesIO(turned.data)).getexif()
    Image.fromarray(PIXELS).convert("CMYK").save(cmyk := io.BytesIO(), "JPEG")
    assert Image.open(io.BytesIO(run(cmyk.getvalue()).data)).mode == "RGB"


@pytest.mark.parametrize("size", [0, 48, 8])
def test_truncated_files_are_refused_whatever_pillow_was_told(size, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with_warning = JPEG[:20] + b"xx" + JPEG[20:]  # libjpeg reports only its first complaint
    for data in (JPEG, with_warning, encode(PIXELS, progressive=True), encode(PIXELS, "PNG")):
        with pytest.raises(BadImage, match="truncated"):
            run(data[: len(data) * 3 // 4], size)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("size", [0, 32, 8], ids=["kept", "resized", "decoded small"])
@pytest.mark.parametrize("kind", ["plain", "markers", "turned", "CMYK"])
def test_a_cut_file_with_an_end_marker_is_refused(kind, size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    options = {"markers": {"restart_marker_rows": 1}, "turned": {"exif": exif}}.get(kind, {})

    def saved(pixels):
        image = Image.fromarray(pixels).convert("CMYK" if kind == "CMYK" else "RGB")
        image.save(file := io.BytesIO(), "JPEG", quality=95, **options)
        return file.getvalue()

    whole = saved(PIXELS)
    with pytest.raises(BadImage, match="truncated"):
        run(whole[: len(whole) // 2] + b"\xff\xd9", size)
    truly_grey = saved(np.full_like(PIXELS, 128))
    assert error(run(truly_grey[:-2] + b"xx" + truly_grey[-2:], size), 128) < 1


@pytest.mark.parametrize(
    "data",
    [JPEG[:20] + b"xx" + JPEG[20:], JPEG[:-2] + b"extraneous bytes" + JPEG[-2:], JPEG + b"trailer"],
    ids=["in the header", "before the end", "after the end"],
)
def test_harmless_flaws_lose_nothing(data):
    assert run(data, format="png").data == run(JPEG, format="png").data
    assert error(run(data), decode_rgb(JPEG)) < 1


def test_large_jpegs_are_decoded_small_but_never_too_small(monkeypatch):
    smooth = Image.fromarray(PIXELS).resize((1203, 801), Image.Resampling.BICUBIC)
    data, decoded = encode(np.asarray(smooth), quality=95), []
    draft = JpegImagePlugin.JpegImageFile.draft

    def noting_draft(image, *arguments):
        draft(image, *arguments)
        decoded.append(image.height)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "draft", noting_draft)
    for size in (50, 100, 200):
        stored = run(data, size, "png")
        assert (stored.width, stored.height) == target_size(1203, 801, size)
        exact = smooth.resize((stored.width, size), Image.Resampling.BICUBIC)
        assert error(stored, exact) < 6
    assert decoded == [101, 201, 401]


def test_limits():
    with pytest.raises(BadImage, match="too long"):
        run(encode(np.zeros((1, 20_000), np.uint8), "PNG"), format="webp")
    frame = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(BadImage, match="over the limit"):
        run(JPEG[:frame] + b"\xf0\0\xf0\0" + JPEG[frame + 4 :])
