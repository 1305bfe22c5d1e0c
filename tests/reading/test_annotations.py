"""Masks and boxes follow their pictures, and a batch tells where its crops came from."""

import collections
import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from support.annotated import COLOURS, scene, shape_of, write_scenes
from support.pictures import picture
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import shardkit
from shardkit import (
    Buckets,
    CenterCrop,
    DataError,
    Dataset,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    Resize,
    ScaleJitter,
    ShardkitWarning,
    UsageError,
    augment,
)

BOTH = {"masks": True, "boxes": True}
EXACT = v2.InterpolationMode.NEAREST_EXACT
FILL = {tv_tensors.Mask: 255, "others": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "data")


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    """Stored at about half their size."""
    return write_scenes(tmp_path_factory.mktemp("halved") / "data", size=40)


def samples(reader):
    for batch in reader:
        for row, number in enumerate(batch.indices.tolist()):
            yield number, batch, row


def as_tv_tensors(number):
    given = scene(number, *shape_of(number))
    boxes = torch.tensor(given["boxes"], dtype=torch.float32)
    return {
        "image": tv_tensors.Image(given["image"].transpose(2, 0, 1)),
        "mask": tv_tensors.Mask(given["mask"]),
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=shape_of(number)),
        "labels": torch.tensor(given["box_labels"], dtype=torch.int64),
    }


def without_flat_boxes(sample):
    boxes = sample["boxes"]
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    boxes = tv_tensors.wrap(boxes[kept], like=boxes)
    return sample | {"boxes": boxes, "labels": sample["labels"][kept]}


def assert_as_torchvision(batch, row, expected, differing=0.0):
    assert (batch.masks[row] != expected["mask"].numpy()).mean() <= differing
    expected = without_flat_boxes(expected)
    np.testing.assert_allclose(batch.boxes[row], expected["boxes"].numpy(), atol=0.01)
    assert batch.box_labels[row].tolist() == expected["labels"].tolist()


def rotation(**options):
    return v2.RandomRotation((25, 25), fill=FILL, **options)


SAME_FOR_ALL = {  # and the share of a mask's pixels that may fall the other way
    "nothing": ([v2.ColorJitter(0.4, 0.4), v2.GaussianBlur(3), v2.RandomGrayscale(1)], 0),
    "resize": ([v2.Resize((47, 83), EXACT), v2.RandomHorizontalFlip(1)], 0.01),
    "centre": ([v2.Resize(70, EXACT), v2.CenterCrop(56), v2.RandomVerticalFlip(1)], 0.01),
    "rotation": ([v2.CenterCrop(56), rotation(), v2.RandomHorizontalFlip(1)], 0.002),
    "off centre": ([v2.RandomHorizontalFlip(1), rotation(center=[10, 20])], 0.002),
    "affine": ([v2.RandomAffine((9, 9), None, (1.6, 1.6), (8, 8, -5, -5), fill=FILL)], 0.002),
    "twice": ([rotation(), rotation(), v2.SanitizeBoundingBoxes(min_size=20)], 0.004),
}


@pytest.mark.parametrize("name", SAME_FOR_ALL)
def test_steps_move_them_as_torchvision_does(data, name):
    steps, differing = SAME_FOR_ALL[name]
    # torchvision keeps a box that a crop has flattened, and a later rotation gives it an area.
    pipeline = v2.Compose([each for step in steps for each in (step, without_flat_boxes)])
    with Reader(data, 5, augment=v2.Compose(steps), **BOTH) as reader:
        for number, batch, row in samples(reader):
            assert_as_torchvision(batch, row, pipeline(as_tv_tensors(number)), differing)


def test_a_random_crop_is_the_one_that_the_batch_reports(data):
    flips, crop = set(), RandomResizedCrop((48, 64), flip=True)
    with Reader(data, 5, seed=0, crop=crop, **BOTH) as reader:
        for number, batch, row in samples(reader):
            expected, box = as_tv_tensors(number), batch.crop_boxes[row].astype(int).tolist()
            for name in ("mask", "boxes"):
                cut = functional.crop(expected[name], *box)
                expected[name] = functional.resize(cut, [48, 64], EXACT)
                if batch.flipped[row]:
                    expected[name] = functional.horizontal_flip(expected[name])
            assert_as_torchvision(batch, row, expected, 0.02)
            flips.add(bool(batch.flipped[row]))
    assert flips == {False, True}


NEAREST = {"interpolation": "nearest", "flip": True}
CROPS = [
    RandomResizedCrop(50, **NEAREST),
    CenterCrop(100, interpolation="nearest"),
    RandomCrop(64, padding=9, pad_if_needed=True, resize=55, **NEAREST),
    RandomCrop(50, padding=20, padding_mode="reflect", **NEAREST),
    RandomCrop(50, padding=(3, 20), padding_mode="edge", **NEAREST),
    Resize((33, 150), **NEAREST),
    ScaleJitter(80, **NEAREST),
    Letterbox((70, 90), fill=0, **NEAREST),
    Buckets([(64, 64), (48, 80), (80, 48)], random=True, **NEAREST),
]


@pytest.mark.parametrize("crop", CROPS, ids=repr)
@pytest.mark.parametrize("fill", [255, -100])
def test_a_mask_shows_exactly_what_its_picture_does(data, crop, fill):
    warps = [augment.RandomRotation(40), augment.RandomAffine(0, (0.2, 0.2), (0.7, 1.3), 10)]
    steps = [augment.RandomApply([each]) for each in warps] + [augment.RandomVerticalFlip()]
    with Reader(data, 5, seed=0, crop=crop, augment=steps, masks=True, mask_fill=fill) as reader:
        for batch in reader:
            assert batch.masks.dtype == np.int64
            outside = batch.masks == fill
            shown = np.where(outside[..., None], 0, COLOURS[np.where(outside, 0, batch.masks)])
            assert np.array_equal(batch.images.transpose(0, 2, 3, 1), shown)


@pytest.mark.parametrize("crop", CROPS[:3] + CROPS[5:], ids=repr)
def test_boxes_hold_their_objects_and_are_dropped_with_them(data, crop):
    with Reader(data, 5, seed=0, crop=crop, **BOTH) as reader:
        for _, batch, row in samples(reader):
            boxes = dict(zip(batch.box_labels[row].tolist(), batch.boxes[row], strict=True))
            for label in (1, 2, 3):
                rows, columns = np.nonzero(batch.masks[row] == label)
                if len(rows):
                    around = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                    np.testing.assert_allclose(boxes[label], around, atol=0.501)
                elif label in boxes:  # it lies between the centres of two pixels
                    assert (boxes[label][2:] - boxes[label][:2]).min() < 1


def test_a_policy_moves_them_by_its_geometric_operations_alone(data):
    policy = v2.TrivialAugmentWide()
    with Reader(data, 24, crop=CenterCrop(60), masks=True) as plain:
        (before,) = plain
    with Reader(data, 24, seed=0, crop=CenterCrop(60), augment=policy, masks=True) as reader:
        (after,) = reader
    moved = (before.masks != after.masks).any(axis=(1, 2))
    assert 0 < moved.sum() < 20
    for image, mask in zip(after.images[moved], after.masks[moved], strict=True):
        assert np.array_equal(image.transpose(1, 2, 0)[mask != 255], COLOURS[mask[mask != 255]])


@pytest.mark.parametrize(
    "resize", [v2.ScaleJitter((90, 70), (0.3, 1.5)), v2.RandomResize(30, 110)], ids=repr
)
def test_random_sizes_are_drawn_as_torchvision_draws_them(data, resize):
    dtype = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    crop = v2.RandomCrop(64, pad_if_needed=True, fill=FILL)
    pipeline = v2.Compose([resize, crop, v2.ToDtype(dtype, scale=True)])
    one = Dataset(data).select([3]).weighted(600)
    with Reader(one, 600, seed=0, augment=pipeline, masks=True) as reader:
        (batch,) = reader
    torch.manual_seed(0)
    given = {name: as_tv_tensors(3)[name] for name in ("image", "mask")}
    theirs = np.stack([pipeline(given)["mask"] for _ in range(600)])
    assert batch.images.dtype == np.float32
    for value in (255, 2):
        ours, expected = ((each == value).mean(axis=(1, 2)) for each in (batch.masks, theirs))
        assert ours.mean() == pytest.approx(expected.mean(), abs=4 * expected.std() / 17)


@pytest.mark.parametrize(
    ("fill", "colour"),
    [
        ({tv_tensors.Image: (123, 117, 104), "others": 255}, (123, 117, 104)),
        ({tv_tensors.Mask: 255}, (0, 0, 0)),
        (collections.defaultdict(lambda: 9, {tv_tensors.Mask: 255}), (9, 9, 9)),
    ],
)
def test_settings_by_type_in_the_forms_that_torchvision_takes(data, fill, colour):
    steps = [v2.ToImage(), v2.RandomCrop(150, pad_if_needed=True, fill=fill)]
    types = [v2.ToDtype(torch.float32, scale=True), v2.ToDtype({"others": None})]
    with Reader(data, 24, seed=0, augment=steps + types, masks=True) as reader:
        (batch,) = reader
    padding = batch.images.transpose(0, 2, 3, 1)[batch.masks == 255]
    assert len(padding) and np.allclose(255 * padding, colour, atol=1e-3)


def test_a_letterbox_keeps_the_whole_picture_and_its_shape(data):
    with Reader(data, 24, crop=Letterbox(64), masks=True) as reader:
        (batch,) = reader
    for number, (image, mask) in enumerate(zip(batch.images, batch.masks, strict=True)):
        inside, shape = mask != 255, np.array(shape_of(number))
        sides = inside.any(axis=1).sum(), inside.any(axis=0).sum()
        np.testing.assert_allclose(sides, shape * 64 / shape.max(), atol=0.5)
        assert (image[:, ~inside] == 114).all()


def test_sizes_and_crops_are_in_the_original_pixels(halved):
    """So that a prediction can be put back on the source picture."""
    crop = Letterbox(96, flip=True)
    with Reader(halved, 5, seed=0, crop=crop, upscale=True, boxes=True) as reader:
        for number, batch, row in samples(reader):
            assert tuple(batch.original_sizes[row]) == shape_of(number)
            boxes, (top, left, height, width) = batch.boxes[row], batch.crop_boxes[row]
            if batch.flipped[row]:
                boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [96, 0, 96, 0]
            back = boxes / 96 * [width, height, width, height] + [left, top, left, top]
            np.testing.assert_allclose(back, scene(number, *shape_of(number))["boxes"], atol=0.01)


def test_a_dataset_without_a_record_gives_its_stored_sizes(uneven):
    with Reader(uneven, 50) as reader:
        for batch in reader:
            sizes = [list(image.shape[1:]) for image in batch.images]
            assert batch.original_sizes.tolist() == sizes
            assert batch.crop_boxes.tolist() == [[0, 0, *size] for size in sizes]
            assert not batch.flipped.any() and batch.masks is batch.boxes is None


def test_a_flip_after_a_warp_is_reported(data):
    steps = [augment.RandomRotation((0, 0)), augment.RandomHorizontalFlip()]
    with Reader(data, 24, seed=0, augment=steps, masks=True) as reader:
        (batch,) = reader
    for number, (mask, flipped) in enumerate(zip(batch.masks, batch.flipped, strict=True)):
        assert np.array_equal(mask[:, :: -1 if flipped else 1], as_tv_tensors(number)["mask"])
    assert 0 < batch.flipped.sum() < 24


def test_views_give_lists_and_a_batch_survives_copying(halved):
    views = [[RandomResizedCrop(32, flip=True)], [CenterCrop(20)]]
    chosen = Dataset(halved).select(slice(5, None)) + Dataset(halved)
    with Reader(chosen, 7, views=views, device="cpu", shuffle=True, **BOTH) as reader:
        batch = next(iter(reader))
    for each in (batch, copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
        assert [tuple(masks.shape) for masks in each.masks] == [(7, 32, 32), (7, 20, 20)]
        assert [len(boxes) for boxes in each.boxes + each.box_labels] == [7] * 4
        assert [tuple(boxes.shape) for boxes in each.crop_boxes] == [(7, 4)] * 2
        assert not each.flipped[1].any()
        numbers = [int(key.removeprefix("scene-")) for key in each.keys]
        assert each.original_sizes.tolist() == [list(shape_of(number)) for number in numbers]


def test_sixteen_bit_values_are_kept(tmp_path):
    mask = np.arange(40 * 50, dtype=np.uint16).reshape(40, 50) * 32
    shardkit.pack([{"image": picture(50, 40), "mask": mask}], tmp_path / "data", workers=0)
    with Reader(
        tmp_path / "data", 1, augment=[augment.RandomVerticalFlip(1)], masks=True
    ) as reader:
        assert np.array_equal(next(iter(reader)).masks[0], mask[::-1])


def test_a_rank_without_samples_gets_empty_ones(data):
    one = Dataset(data).select([1])
    with Reader(one, 2, crop=CenterCrop(8), rank=1, world_size=2, **BOTH) as reader:
        (batch,) = reader
    assert (batch.masks.shape, batch.boxes, batch.crop_boxes.shape) == ((0, 8, 8), [], (0, 4))
    assert batch.original_sizes.shape == (0, 2) and batch.flipped.shape == (0,)


@pytest.mark.parametrize("crop", [None, ScaleJitter(48, flip=True), CROPS[-1]], ids=repr)
def test_the_gpu_decoder_gives_the_same(tmp_path, monkeypatch, crop):
    monkeypatch.setenv("SHARDKIT_EMULATE_GPU", "1")
    data = write_scenes(tmp_path / "data", 12, format="jpeg")
    options = {"crop": crop, "augment": [augment.RandomRotation(30)], "device": "cpu", **BOTH}
    with (
        Reader(data, 5, seed=0, **options) as cpu,
        Reader(data, 5, seed=0, decoder="gpu", **options) as gpu,
    ):
        for ours, theirs in zip(gpu, cpu, strict=True):
            for name in ("images", "masks", "boxes", "box_labels", "crop_boxes"):
                torch.testing.assert_close(
                    getattr(ours, name), getattr(theirs, name), atol=0, rtol=0
                )
        assert gpu.stats()["gpu_images"] >= 12


def test_a_damaged_mask_names_its_sample(data, tmp_path):
    shard = shutil.copytree(data, tmp_path / "data") / "shard-000000.tar"
    stored = bytearray(shard.read_bytes())
    stored[stored.index(b"IDAT", stored.index(b"0000000002.mask.png")) + 9] ^= 1
    shard.write_bytes(stored)
    with Reader(shard.parent, 5, masks=True) as reader, pytest.raises(DataError, match="scene-2"):
        list(reader)


def test_what_cannot_be_right_is_refused(data, uneven):
    for dataset, options, message in [
        (uneven, {"masks": True}, "has no masks"),
        (uneven, {"boxes": True}, "has no boxes"),
        (data, {"boxes": True, "crop": CROPS[3]}, "objects that have no box"),
        (data, {"masks": True, "mask_fill": 0, "augment": v2.RandomApply([rotation()])}, "255"),
        (data, {"augment": [v2.SanitizeBoundingBoxes(), rotation()]}, "sifted last"),
        (data, {"augment": v2.RandomResize(9, 20)}, "no RandomCrop after it"),
    ]:
        with pytest.raises(UsageError, match=message):
            Reader(dataset, 2, **options)
    with pytest.warns(ShardkitWarning, match="`mask_fill` has no effect"):
        Reader(data, 2, mask_fill=0)
