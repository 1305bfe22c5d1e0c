"""Paired pictures in a batch, and the matrices that move points as pictures were."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.annotated import pair
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from shardkit import (
    IMAGENET,
    Buckets,
    CenterCrop,
    DataError,
    Dataset,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    ScaleJitter,
    ShardkitError,
    UsageError,
    augment,
    pack,
)
from shardkit.imaging import native

BOTH = {"hr": "hr", "depth": "depth"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs") / "data"
    pack(map(pair, range(7)), folder, paired=BOTH, shuffle=False, workers=0)
    return folder


def samples(data, **options):
    with Reader(data, 3, **{"seed": 0, "paired": tuple(BOTH), **options}) as reader:
        for batch in reader:
            for row, key in enumerate(batch.keys):
                yield pair(int(key.removeprefix("pair-"))), batch, row


def tensor(pixels):
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def test_a_crop_is_the_same_part_at_the_twins_scale_whatever_the_colours(data):
    steps = [augment.ColorJitter(0.5, 0.5), augment.GaussianBlur(3), augment.RandomErasing(1)]
    flips = set()
    for given, batch, row in samples(data, crop=RandomCrop((12, 20), flip=True), augment=steps):
        flips.add(flipped := bool(batch.flipped[row]))
        for name, scale in (("hr", 4), ("depth", 2)):
            top, left, height, width = scale * batch.crop_boxes[row].astype(int)
            part = given[name][top : top + height, left : left + width][:, :: 1 - 2 * flipped]
            assert np.array_equal(batch.paired[name][row], tensor(part.copy()))
    assert flips == {False, True}


def test_a_resized_crop_is_torchvisions(data):
    options = {"crop": RandomResizedCrop(16), "paired": {"hr": None, "depth": "bilinear"}}
    for given, batch, row in samples(data, **options):
        box = batch.crop_boxes[row].astype(int)
        for name, scale, error in (("hr", 4, 2), ("depth", 2, 1e-3)):
            expected = functional.resized_crop(
                tensor(given[name]), *(scale * box).tolist(), [16 * scale] * 2
            )
            np.testing.assert_allclose(batch.paired[name][row] * 1.0, expected, atol=error)


def test_depths_are_not_blended_unless_that_is_asked_for(data):
    steps = [ScaleJitter(20), augment.RandomRotation(30, "bilinear", fill=99)]
    for given, batch, row in samples(data, augment=steps):
        assert np.isin(batch.paired["depth"][row], [0, *given["depth"].flat]).all()


@pytest.mark.parametrize(
    ("steps", "differing"),
    [
        (lambda k: [v2.CenterCrop(20 * k), v2.RandomVerticalFlip(1)], 0),
        (lambda k: [v2.CenterCrop(20 * k), v2.RandomRotation((90, 90))], 0),
        (
            lambda k: [
                v2.CenterCrop(20 * k),
                v2.RandomHorizontalFlip(1),
                v2.RandomRotation((25, 25)),
            ],
            0.01,
        ),
        (
            lambda k: [v2.CenterCrop(20 * k), v2.RandomAffine((9, 9), None, (1.6, 1.6), (8, 8))],
            0.01,
        ),
        (lambda k: [v2.RandomCrop((28 * k, 40 * k), (3 * k, 2 * k), padding_mode="symmetric")], 0),
        (lambda k: [v2.CenterCrop((30 * k, 40 * k))], 0),
    ],
)
def test_steps_move_twins_as_torchvision_does_at_their_scale(tmp_path, steps, differing):
    pack([pair(6)], tmp_path, paired=BOTH)  # 24 by 34, so that centres and paddings agree
    for given, batch, row in samples(tmp_path, augment=v2.Compose(steps(1))):
        for name, scale in (("hr", 4), ("depth", 2)):
            expected = v2.Compose(steps(scale))(tensor(given[name])).numpy()
            assert (batch.paired[name][row] != expected).mean() <= differing


def test_a_twin_like_the_image_is_in_its_units_and_depths_keep_theirs(data):
    plain = next(samples(data, crop=CenterCrop(16)))[1]
    options = {"normalize": IMAGENET, "dtype": "float16", "layout": "NHWC", "device": "cpu"}
    batch = next(samples(data, crop=CenterCrop(16), **options))[1]
    assert plain.paired["hr"].dtype == np.uint8 and plain.paired["depth"].shape == (3, 1, 32, 32)
    expected = functional.normalize(torch.from_numpy(plain.paired["hr"]) / 255, *IMAGENET)
    torch.testing.assert_close(batch.paired["hr"], expected.permute(0, 2, 3, 1).half())
    assert np.array_equal(batch.paired["depth"][..., 0], plain.paired["depth"][:, 0])
    assert "paired={'hr': float16[3, 64, 64, 3]" in repr(batch)
    assert torch.equal(plain.to("cpu").paired["depth"], torch.from_numpy(plain.paired["depth"]))


def test_grey_twins_and_jpegs(tmp_path):
    given = pair(0)
    Image.fromarray(given["hr"]).save(tmp_path / "colour.jpg")
    Image.fromarray(given["hr"][..., 0]).save(tmp_path / "grey.jpg")
    deep = (given["depth"] * 800).astype(np.uint16)
    twins = {"colour": tmp_path / "colour.jpg", "grey": tmp_path / "grey.jpg", "deep": deep}
    pack([{"image": given["image"], **twins}], tmp_path / "out", paired={k: k for k in twins})
    with Reader(
        tmp_path / "out", 1, crop=RandomCrop(9), dtype="float32", paired=twins.keys()
    ) as reader:
        (batch,) = reader
    top, left, _, _ = batch.crop_boxes[0].astype(int)
    for name in ("colour", "grey"):
        part = np.array(Image.open(twins[name]))[4 * top :, 4 * left :][:36, :36]
        np.testing.assert_allclose(batch.paired[name][0], tensor(part) / 255, atol=1e-6)
    assert np.array_equal(batch.paired["deep"][0, 0], deep[2 * top :, 2 * left :][:18, :18])


def test_views_buckets_and_stored_sizes(data):
    for given, batch, row in samples(data, views=[[RandomCrop(8)], [RandomCrop(12)], []]):
        for view, boxes in enumerate(batch.crop_boxes):
            part = functional.crop(tensor(given["hr"]), *(4 * boxes[row].astype(int)).tolist())
            assert np.array_equal(batch.paired["hr"][view][row], part)
    shapes = set()
    for _, batch, _ in samples(data, crop=Buckets([(16, 21), (16, 25)])):
        shapes.add(shape := batch.images.shape[2:])
        assert batch.paired["hr"].shape[2:] == (4 * shape[0], 4 * shape[1])
    assert len(shapes) == 2


def test_a_rank_without_samples_gets_empty_ones(data):
    options = {"crop": CenterCrop(8), "paired": "hr", "rank": 1, "world_size": 2}
    with Reader(Dataset(data).select([0]), 2, **options) as reader:
        (batch,) = reader
    assert batch.paired["hr"].shape == (0, 3, 32, 32)
    assert batch.matrices.shape == (0, 3, 3) and batch.source_indices.shape == (0,)


def test_a_transform_may_not_move_the_image_away_from_its_twin(data):
    options = {"crop": CenterCrop(20), "paired": "hr", "threads": 1}
    with (
        Reader(data, 7, transform=functional.hflip, **options) as reader,
        pytest.raises(ShardkitError, match="it moves pixels"),
    ):
        list(reader)


def test_a_damaged_twin_names_its_sample(data, tmp_path):
    shard = shutil.copytree(data, tmp_path / "data") / "shard-000000.tar"
    stored = bytearray(shard.read_bytes())
    stored[stored.index(b"0000000002.hr.paired.tif") + 2000] ^= 1
    shard.write_bytes(stored)
    with pytest.raises(DataError, match="pair-2"):
        list(samples(shard.parent))


def test_what_cannot_be_delivered_is_refused(data, tmp_path):
    pack([pair(0)], tmp_path / "other", paired={"hr": "depth"})
    with pytest.raises(UsageError, match=r"no paired pictures 'lr'\. It has: depth, hr"):
        Reader(data, 2, paired=("lr",))
    with pytest.raises(UsageError, match="cannot be in one batch"):
        Reader(Dataset(data) + Dataset(tmp_path / "other"), 2, paired=("hr",))
    with pytest.raises(UsageError, match="must be names"):
        Reader(data, 2, paired=True)
    with pytest.raises(UsageError, match="no mask in sample 0"):
        Dataset(data)[0].mask()


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Red and green are twice each pixel's x and y. They are stored at half the size."""
    y, x = np.mgrid[:100, :120]
    image = np.dstack([2 * x + 1, 2 * y + 1, 0 * x + 255]).astype(np.uint8)
    folder = tmp_path_factory.mktemp("ramps") / "data"
    pack([{"image": image}] * 12, folder, size=50, workers=0)
    return folder


RECIPES = [
    [RandomResizedCrop(40, flip=True), augment.RandomVerticalFlip()],
    [RandomCrop(56, padding=9, flip=True), augment.RandomRotation(40, "bilinear")],
    [
        Letterbox((40, 64), fill=0),
        v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.3), 10, 2),
        v2.RandomHorizontalFlip(),
    ],
    [],
]


def test_matrices_move_points_to_where_the_pictures_show_them(ramps):
    points = np.random.default_rng(0).uniform((15, 15, 1), (105, 85, 1), (200, 3))
    with Reader(ramps, 12, seed=0, views=RECIPES, upscale=True) as reader:
        (batch,) = reader
    for images, matrices in zip(
        batch.images, pickle.loads(pickle.dumps(batch)).matrices, strict=True
    ):
        assert matrices.shape == (12, 3, 3) and (matrices[:, 2] == (0, 0, 1)).all()
        errors = []
        for image, matrix in zip(torch.from_numpy(images).float(), matrices, strict=True):
            places = (points @ matrix.T)[:, :2] / image.shape[:0:-1] * 2 - 1
            grid = torch.tensor(places, dtype=torch.float32)[None, None]
            shown = torch.nn.functional.grid_sample(image[None], grid, align_corners=False)[0, :, 0]
            inside = (shown[2] > 254.9).numpy()
            errors += (shown[:2].T.numpy() / 2 - points[:, :2])[inside].tolist()
        assert len(errors) > 500 and np.abs(errors).max() < 1.5 and np.abs(errors).mean() < 0.35


def test_source_indices_are_the_stored_numbers(data):
    dataset = Dataset(data).select([1, 5, 6]) + Dataset(data).select([4, 2])
    with Reader(dataset, 5, shuffle=True, crop=CenterCrop(8)) as reader:
        (batch,) = reader
    assert np.array_equal(batch.source_indices, np.array([1, 5, 6, 4, 2])[batch.indices])


def test_a_twin_like_native_or_grey_images_is_treated_as_they_are(tmp_path):
    deep = (pair(0)["depth"] * 800).astype(np.uint16)
    grey, paired = pair(0)["hr"][..., 0], {"same": "same"}
    pack([{"image": deep, "same": deep}], tmp_path / "a", paired=paired, pixels="native", size=30)
    pack([{"image": grey, "same": grey}], tmp_path / "b", paired=paired)
    steps = [RandomResizedCrop(20), augment.RandomRotation(30, "bilinear")]
    for name, normalize, error in ("a", (3e4, 1e4), 0), ("b", (0.5, 0.25), 0.04):
        options = {"augment": steps, "normalize": normalize, "channels": 1, "paired": "same"}
        with Reader(tmp_path / name, 1, seed=0, **options) as reader:
            (batch,) = reader
        np.testing.assert_allclose(batch.paired["same"], batch.images, atol=error)


def test_lossy_and_lossless_twins_mix_in_any_order_and_without_the_kernel(tmp_path, monkeypatch):
    given = [pair(number) for number in range(3)]
    Image.fromarray(given[1]["hr"]).save(tmp_path / "hr.jpg")
    given[1]["hr"] = tmp_path / "hr.jpg"
    pack(given, tmp_path / "out", paired=BOTH, shuffle=False)
    dataset, order = Dataset(tmp_path / "out"), [2, 1, 1, 0]
    for kernel in (native.kernel, None):
        monkeypatch.setattr(native, "kernel", kernel)
        monkeypatch.setattr(native, "warn_if_slow", lambda: None)
        with Reader(dataset, 4, sampler=order, crop=RandomCrop(9), paired=BOTH.keys()) as reader:
            (batch,) = reader
        for number, box, twin in zip(order, batch.crop_boxes, batch.paired["hr"], strict=True):
            whole = tensor(dataset[number].paired("hr"))
            assert np.array_equal(twin, functional.crop(whole, *(4 * box.astype(int)).tolist()))
