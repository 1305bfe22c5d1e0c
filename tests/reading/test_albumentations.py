"""An albumentations pipeline moves masks and boxes with their image."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.annotated import COLOURS, scene
from support.simulated_gpu import simulate

from shardkit import IMAGENET, CenterCrop, Dataset, Reader, ShardkitError, UsageError, augment, pack

BOTH = {"masks": True, "boxes": True}
FLIP = A.HorizontalFlip(p=1)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("albumentations") / "data"
    rows = [scene(number, 60, 90) for number in range(8)]
    pack(rows, folder, workers=0, shuffle=False, format="png")
    return folder


def read(dataset, transform, **options):
    options = {"seed": 0, "threads": 1, **BOTH, **options}
    with Reader(dataset, 8, transform=transform, **options) as reader:
        (batch,) = reader
        return batch


def assert_they_fit(images, masks, boxes, labels):
    for image, mask, own, classes in zip(images, masks, boxes, labels, strict=True):
        assert (np.moveaxis(image, 0, -1) == COLOURS[mask]).all(-1).mean() > 0.8
        assert (own.dtype, classes.dtype) == (np.float32, np.int64)
        assert set(np.unique(mask)) - {0} <= set(classes)
        for box, label in zip(own, classes, strict=True):
            rows, columns = np.nonzero(mask == label)
            if len(rows):
                found = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                np.testing.assert_allclose(box, found, atol=1.5)


@pytest.mark.parametrize(
    "parameters",
    [
        None,
        A.BboxParams("yolo", label_fields=["classes", "ids"]),
        {"format": "coco"},
        A.BboxParams("albumentations", check_each_transform=False),
    ],
)
def test_masks_and_boxes_follow_whatever_its_format(scenes, parameters):
    steps = [A.RandomCrop(40, 40), A.OneOf([A.D4(), A.Transpose()], p=1), A.Resize(48, 56)]
    pipeline = A.Compose(steps, bbox_params=parameters, strict=True)
    before = repr(pipeline)
    batch = read(scenes, pipeline, crop=CenterCrop((56, 80)))
    assert (batch.images.shape, batch.masks.dtype) == ((8, 3, 48, 56), np.int64)
    assert_they_fit(batch.images, batch.masks, batch.boxes, batch.box_labels)
    assert 0 < sum(map(len, batch.boxes)) < 12
    assert repr(pipeline) == before


@pytest.mark.parametrize("pipeline", [FLIP, A.ReplayCompose([A.HorizontalFlip(p=1)])])
def test_a_flip_is_the_native_flip(scenes, pipeline):
    options = {"normalize": IMAGENET, "layout": "NHWC"}
    ours = read(scenes, pipeline, **options)
    native = read(scenes, None, augment=augment.RandomHorizontalFlip(1), **options)
    for name in ("images", "masks", "boxes", "box_labels"):
        torch.testing.assert_close(getattr(ours, name), getattr(native, name))


def test_its_own_rules_drop_boxes(scenes):
    plain = read(scenes, None)
    batch = read(scenes, A.Compose([FLIP], A.BboxParams("coco", min_area=400)))
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in plain.boxes]
    expected = [
        labels[a >= 400].tolist() for labels, a in zip(plain.box_labels, areas, strict=True)
    ]
    assert [labels.tolist() for labels in batch.box_labels] == expected
    assert 0 < sum(map(len, expected)) < 12


def test_tensors_on_a_device_and_an_empty_batch(scenes):
    pipeline = A.Compose([A.Resize(20, 30), A.Normalize(), A.ToTensorV2()])
    dataset = Dataset(scenes).select([3])
    expected = pipeline(image=dataset[0].image())["image"]
    with simulate() as cuda:
        batches = [read(dataset, pipeline, device="cuda", rank=r, world_size=2) for r in range(2)]
        cuda.synchronize()
        empty, full = sorted(batches, key=lambda batch: len(batch.indices))
        torch.testing.assert_close(full.images[0], expected)
    assert isinstance(full.boxes, list) and full.box_labels[0].tolist() == [1, 2, 3]
    assert (empty.images.shape, empty.masks.shape) == ((0, 3, 20, 30), (0, 20, 30))
    assert (empty.masks.dtype, empty.boxes, empty.box_labels) == (torch.int64, [], [])
    with pytest.raises(ShardkitError, match="converted its picture already"):
        read(scenes, pipeline, normalize=IMAGENET)


def test_views_and_sizes_that_differ(scenes):
    views = [[CenterCrop(40)], [CenterCrop(56)]]
    batch = read(scenes, A.RandomScale(0.3, interpolation=0, p=1), views=views)
    assert len(batch.images) == 2 and isinstance(batch.masks[0], list)
    for view in zip(batch.images, batch.masks, batch.boxes, batch.box_labels, strict=True):
        assert_they_fit(*view)


@pytest.mark.parametrize("top, fill", [(40_000, 0), (3, 300), (40_000, -100)])
def test_wide_values_and_fills_survive(tmp_path, top, fill):
    row = scene(3, 60, 90)
    row["mask"] = np.where(row["mask"] == 3, np.uint16(top), row["mask"])
    pack([row], tmp_path / "data", workers=0)
    turn = A.Affine(rotate=(20, 20), fill_mask=fill, p=1)
    batch = read(tmp_path / "data", A.Compose([turn, A.Resize(50, 50), A.ToTensorV2()]))
    assert set(np.unique(batch.masks)) == {0, 1, 2, top, fill}


@pytest.mark.parametrize(
    "step, options, message",
    [
        (A.Resize(9, 9, mask_interpolation=1), {}, "blend"),
        (A.PadIfNeeded(99, 99), {"mask_fill": 7}, "fill_mask=7"),
    ],
)
def test_what_would_spoil_a_mask_is_refused(scenes, step, options, message):
    with pytest.raises(UsageError, match=message):
        read(scenes, A.Compose([step]), **options)


@pytest.mark.lengthy
def test_draws_are_the_same_in_any_worker(scenes, monkeypatch):
    pipeline = A.Compose([A.RandomCrop(30, 30), A.GaussNoise(p=1), A.Resize(600, 600)], seed=1)
    pipeline(image=np.zeros((60, 90, 3), np.uint8))  # OpenCV's threads do not survive a fork
    same = Dataset(scenes).select([3]).weighted(4)
    first, forked = (read(same, pipeline, threads=threads) for threads in (1, 2))
    monkeypatch.setenv("SHARDKIT_START_METHOD", "spawn")
    for other in (forked, read(same, pipeline)):
        assert np.array_equal(first.images, other.images)
        assert np.array_equal(first.masks, other.masks)
    assert len({image.tobytes() for image in first.images}) == 4


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    def row(number):
        own = scene(number, 60, 90)
        large = own["image"].repeat(2, 0).repeat(2, 1)
        depth, grey = 1000.5 + own["mask"].astype(np.float32), own["image"][..., 0]
        return own | {"clean": own["image"], "depth": depth, "grey": grey, "large": large}

    folder = tmp_path_factory.mktemp("twins") / "data"
    paired = {name: name for name in ("clean", "depth", "grey", "large")}
    pack(map(row, range(4)), folder, workers=0, shuffle=False, format="png", paired=paired)
    return folder


def test_twins_move_and_get_no_colour_step(twins):
    turn = A.Affine(rotate=(10, 40), fill=90, fill_mask=255, p=1)
    moving = [A.RandomResizedCrop((40, 50)), A.OneOf([turn], p=1)]
    spoiling = [A.InvertImg(p=1), A.CoarseDropout(p=1), A.Morphological(p=1)]
    paired, end = ("clean", "depth", "grey"), [A.Normalize(), A.ToTensorV2()]
    plain = read(twins, A.Compose([*moving, *end]), paired=paired)
    assert np.array_equal(plain.paired["clean"], plain.images)
    depths = np.where(plain.masks == 255, 0, 1000.5 + plain.masks)
    assert np.array_equal(plain.paired["depth"][:, 0], depths) and not depths.all()
    assert plain.paired["grey"].shape == (4, 1, 40, 50) and 0.9 < plain.paired["grey"].max() < 1
    assert plain.matrices is None
    spoilt = read(twins, A.Compose([*moving, *spoiling, *end]), paired=paired)
    torch.testing.assert_close(spoilt.paired, plain.paired, atol=0, rtol=0)
    assert not np.array_equal(spoilt.images, plain.images)


@pytest.mark.parametrize("rank", [0, 4])
def test_twins_have_the_form_of_a_native_readers(twins, rank):
    options = {"paired": ("clean", "depth", "grey"), "normalize": IMAGENET, "layout": "NHWC"}
    options |= {"rank": rank, "world_size": 5, "device": "cpu", "dtype": "bfloat16"}
    views = [[CenterCrop(40)], [CenterCrop(20)]]
    ours = read(twins, FLIP, views=views, **options)
    flipped = [[*view, augment.RandomHorizontalFlip(1)] for view in views]
    torch.testing.assert_close(ours.paired, read(twins, None, views=flipped, **options).paired)
    assert len(ours.paired["depth"][0]) == (rank == 0)


def test_a_twin_that_the_pipeline_names_gets_all_its_steps(twins):
    def upside_down(image, **_):
        return image[::-1].copy()

    steps = [A.Lambda(upside_down), A.InvertImg(p=1), A.ToTensorV2()]
    pipeline = A.Compose(steps, additional_targets={"clean": "image"})
    batch = read(twins, pipeline, paired="clean")
    assert np.array_equal(batch.paired["clean"], batch.images)


@pytest.mark.parametrize(
    "name, step, message",
    [
        ("large", FLIP, "2 times its image's"),
        ("depth", A.Lambda(), "Cannot tell what Lambda"),
        ("depth", A.Resize(9, 9, mask_interpolation=1), "blend"),
        ("clean", A.Normalize(normalization="min_max"), "Cannot tell what Normalize"),
    ],
)
def test_what_would_spoil_a_twin_is_refused(twins, name, step, message):
    with pytest.raises(UsageError, match=message):
        read(twins, step, paired=name, masks=False)


@pytest.mark.parametrize("dtype, bands", [("uint16", 13), ("int16", 1), ("float32", 3)])
def test_native_pixels_keep_their_type_and_units(tmp_path, dtype, bands):
    tiles = np.random.default_rng(0).integers(0, 9000, (2, 2, 20, 30, bands)).astype(dtype)
    rows = [{"image": image, "later": later} for image, later in tiles]
    options = {"pixels": "native", "paired": {"later": "later"}, "workers": 0, "shuffle": False}
    pack(rows, tmp_path / "data", band_axis="last", **options)
    expected = tiles[:, :, :, ::-1].transpose(1, 0, 4, 2, 3)
    options = {"paired": "later", "masks": False, "boxes": False}
    batch = read(tmp_path / "data", FLIP, **options)
    assert batch.images.dtype == dtype
    assert np.array_equal([batch.images, batch.paired["later"]], expected)
    batch = read(tmp_path / "data", FLIP, normalize=(4000, 2000), **options)
    np.testing.assert_allclose(
        [batch.images, batch.paired["later"]], expected / 2000 - 2, atol=1e-5
    )


def test_one_channel(scenes):
    options = {"channels": 1, "normalize": (0.5, 0.25)}
    ours = read(scenes, A.Compose([FLIP, A.Resize(60, 90)]), **options)
    native = read(scenes, None, augment=augment.RandomHorizontalFlip(1), **options)
    torch.testing.assert_close(ours.images, native.images)
