"""Reading native pixels, and one channel of RGB, against torchvision."""

from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support.pictures import encode, picture
from support.simulated_gpu import simulate
from torchvision.transforms import v2

from shardkit import (
    IMAGENET,
    CenterCrop,
    Dataset,
    Letterbox,
    RandomResizedCrop,
    Reader,
    UsageError,
    pack,
)
from shardkit.imaging import native
from shardkit.imaging.cuda import EMULATE, emulated  # noqa: F401 (before `simulate` is on)

TILES = np.random.default_rng(0).integers(0, 10_000, (5, 20, 24, 13), np.uint16)
TENSORS = torch.from_numpy(TILES.astype("f4")).permute(0, 3, 1, 2)
MEAN, STD = np.linspace(900, 3000, 13).tolist(), np.linspace(200, 900, 13).tolist()
FLOATS = v2.ToDtype(torch.float32, scale=True)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    samples = [{"image": tile, "mask": tile[..., 0] % 7} for tile in TILES]
    out = tmp_path_factory.mktemp("tiles") / "out"
    pack(samples, out, pixels="native", masks="mask", shuffle=False, workers=0)
    return out


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    samples = [{"image": encode(picture(50, 44, seed))} for seed in range(5)]
    pack(samples, out := tmp_path_factory.mktemp("photos") / "out", shuffle=False, workers=0)
    return out


def first(path, **arguments):
    with Reader(path, 5, **{"device": "cpu", "seed": 0} | arguments) as reader:
        return next(iter(reader)).images


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(15), v2.CenterCrop(12), v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)],
        [v2.Resize((31, 31), v2.InterpolationMode.BICUBIC), v2.RandomRotation((90, 90))],
        [v2.RandomCrop((24, 28), 2, padding_mode="reflect")],
        [v2.RandomCrop((24, 28), 2, fill=9)],
    ],
)
def test_geometry_and_normalising_are_torchvisions(tiles, steps, has_kernel):
    pipeline = v2.Compose([v2.ToDtype(torch.float32), *steps, v2.Normalize(MEAN, STD)])
    with mock.patch.object(native, "kernel", native.kernel if has_kernel else None):
        found = first(tiles, augment=pipeline)
        assert torch.equal(found, first(tiles, augment=steps, normalize=(MEAN, STD)))
    torch.testing.assert_close(found, pipeline(TENSORS), atol=1e-3, rtol=0)
    torch.testing.assert_close(Dataset(tiles, augment=pipeline)[3][0], found[3], atol=1e-4, rtol=0)


def test_types_and_units(tiles):
    assert first(tiles).dtype == torch.uint16
    assert torch.equal(first(tiles, dtype="float32"), TENSORS)
    assert torch.equal(first(tiles, dtype="bfloat16"), TENSORS.bfloat16())
    scaled = v2.Compose([FLOATS, v2.Normalize([0.1], [0.2])])
    torch.testing.assert_close(first(tiles, augment=scaled), scaled(TENSORS.to(torch.uint16)))


def test_views_on_a_cuda_device_are_the_cpus(tiles):
    views = [[RandomResizedCrop(9, flip=True), v2.RandomRotation(30)], [CenterCrop(8)]]
    for arguments in ({}, {"normalize": (MEAN, STD), "dtype": "float16"}):
        expected = first(tiles, views=views, **arguments)
        with (
            simulate() as cuda,
            Reader(tiles, 5, views=views, device="cuda", seed=0, **arguments) as reader,
        ):
            found = next(iter(reader)).images
            cuda.current_stream(0).synchronize()
            assert reader.decoder == "cpu" and all(map(torch.equal, found, expected))


def test_pictures_of_many_sizes_and_an_empty_batch(tmp_path):
    samples = [{"image": tile[: 16 + n]} for n, tile in enumerate(TILES[:3])]
    pack(samples, tmp_path / "out", pixels="native", band_axis="last", shuffle=False, workers=0)
    with simulate() as cuda, Reader(tmp_path / "out", 3, device="cuda", layout="NHWC") as reader:
        found = next(iter(reader)).images
        cuda.current_stream(0).synchronize()
        assert [each.tolist() for each in found] == [each["image"].tolist() for each in samples]
    for more in ({}, {"transform": np.asarray, "threads": 1}):
        (batch,) = Reader(tmp_path / "out", 1, crop=CenterCrop(13), rank=3, world_size=4, **more)
        assert (batch.images.shape, batch.images.dtype) == ((0, 13, 13, 13), np.uint16)


def last_bands(pixels):
    return pixels[..., -2:]


def test_a_transform_gets_an_array(tiles):
    found = first(tiles, crop=CenterCrop(10), transform=last_bands, masks=True, threads=1)
    assert (found.numpy() == TILES[:, 5:15, 7:17, -2:]).all()
    assert (Dataset(tiles, last_bands)[1][0] == TILES[1, ..., -2:]).all()
    assert torch.equal(Dataset(tiles, last_bands, crop=CenterCrop(10))[1][0], found[1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"augment": [v2.RandomApply([v2.ColorJitter(0.1)])]}, "8-bit colours"),
        ({"augment": [v2.Grayscale(1)]}, "8-bit colours"),
        ({"augment": [v2.ToDtype(torch.uint8, scale=True)]}, "8-bit colours"),
        ({"augment": [v2.RandomRotation(9, fill=(1, 2, 3))]}, "one `fill`"),
        ({"augment": [v2.RandomRotation(9, fill=0.5)]}, "no whole number"),
        ({"augment": [v2.Normalize(MEAN, STD), v2.RandomRotation(9)]}, "move it first"),
        ({"normalize": IMAGENET}, "1 or 13 numbers"),
        ({"normalize": (0.5, 0.5)}, "own units"),
        ({"dtype": "uint8"}, "one of uint16"),
        ({"channels": 1}, "keep their bands"),
        ({"transform": last_bands, "dtype": "float32"}, "as an array"),
    ],
)
def test_what_native_pixels_cannot_do_is_refused(tiles, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Reader(tiles, 2, **arguments)


def test_floats_are_not_padded_with_the_grey_of_8_bits(tmp_path):
    pack([{"image": np.ones((4, 8), "f4")}], out := tmp_path / "out", pixels="native", workers=0)
    with pytest.raises(UsageError, match="Give it a `fill`"):
        Reader(out, 1, crop=Letterbox(8))
    assert first(out, crop=Letterbox(8, fill=0)).mean() == 0.5


def test_only_like_datasets_are_joined(tiles, photos):
    assert first(Dataset(tiles).select([4]) + Dataset(tiles), dtype="float32")[0].equal(TENSORS[4])
    with pytest.raises(UsageError, match="13 bands of uint16"):
        Dataset(photos) + Dataset(tiles)


@pytest.mark.parametrize(
    ("steps", "levels"),
    [
        ([v2.CenterCrop(37), v2.Grayscale()], 0),
        (
            [v2.Grayscale(), v2.CenterCrop(37), v2.RandomAutocontrast(1), v2.RandomSolarize(99, 1)],
            0,
        ),
        ([v2.RandomAutocontrast(1), v2.Grayscale(), v2.RandomVerticalFlip(1)], 0),
        ([v2.Grayscale(), v2.Resize(36), v2.CenterCrop(34)], 2),
    ],
)
def test_grayscale_gives_one_channel(photos, steps, levels):
    pipeline = v2.Compose([*steps, v2.ToImage(), FLOATS, v2.Normalize([0.4], [0.5])])
    expected = torch.stack([pipeline(Image.fromarray(each.image())) for each in Dataset(photos)])
    found = first(photos, augment=pipeline)
    torch.testing.assert_close(found, expected, atol=levels * 2 / 255 + 1e-5, rtol=0)
    assert torch.equal(Dataset(photos, augment=pipeline)[2][0], found[2])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float16"])
def test_one_channel_is_the_same_on_both_decoders(photos, dtype, monkeypatch):
    monkeypatch.setenv(EMULATE, "1")
    erasing = v2.RandomErasing(1, value=9 if dtype == "uint8" else "random")
    views = [[RandomResizedCrop(33)], [RandomResizedCrop(16), v2.ColorJitter(0.4), erasing]]
    cpu, gpu = (
        first(photos, views=views, channels=1, dtype=dtype, decoder=d) for d in ("cpu", "gpu")
    )
    assert cpu[0].shape == (5, 1, 33, 33) and all(map(torch.equal, cpu, gpu))


def test_a_transform_gets_a_grey_image_and_rgb_figures_are_refused(photos):
    grey = {"channels": 1, "normalize": (0.5, 0.25)}
    found = first(photos, transform=lambda image: image.point(range(256)), threads=1, **grey)
    assert torch.equal(found, first(photos, **grey))
    with pytest.raises(UsageError, match="one number"):
        Reader(photos, 2, channels=1, normalize=IMAGENET)
    with pytest.raises(UsageError, match="after Grayscale"):
        Reader(photos, 2, augment=[v2.Grayscale(), v2.RGB()])
