"""Masks and boxes beside a `transform` fit their image, or there is an error."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import ImageChops, ImageFilter, ImageOps
from reading.transforming import read
from support.annotated import scene
from torchvision.transforms import v2

from shardkit import IMAGENET, CenterCrop, ShardkitError, pack

pytestmark = pytest.mark.filterwarnings("ignore:This `transform` can run natively")

TENSOR = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*IMAGENET)]
STILL = {
    "array": np.asarray,
    "grey": lambda image: np.asarray(image.convert("L")),
    "pair": lambda image: {"views": (image, ImageOps.invert(image)), "number": 1},
    "erasing": v2.Compose([*TENSOR, v2.RandomErasing(1, value="random")]),
    "dino": v2.Compose(
        [v2.ColorJitter(0.8, 0.8, 0.8, 0.2), v2.GaussianBlur(7), v2.RandomSolarize(128)]
    ),
    "histogram": v2.RandomChoice([v2.RandomEqualize(1), v2.RandomAutocontrast(1)]),
    "box blur": lambda image: image.filter(ImageFilter.BoxBlur(2)),
    "jpeg": v2.JPEG((30, 90)),
    "unseeded noise": lambda image: np.random.default_rng().normal(np.asarray(image), 10),
}
MOVING = {
    "mirror": ImageOps.mirror,
    "seldom": v2.RandomVerticalFlip(0.1),
    "resize": v2.Resize(20),
    "crop": v2.RandomResizedCrop((48, 64), scale=(0.8, 1)),
    "turn": v2.Compose([v2.RandomRotation(5), *TENSOR]),
    "one pixel": lambda image: ImageChops.offset(image, 1, 0),
    "second view": lambda image: (image, ImageOps.flip(image)),
    "hidden": lambda image: iter([image]),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alignment") / "data"
    pack([scene(number, 80, 80) for number in range(1, 5)], folder, workers=0)
    return folder


OPTIONS = {"crop": CenterCrop((48, 64)), "threads": 1}


@pytest.mark.parametrize("name", STILL)
def test_a_transform_that_moves_no_pixel_keeps_its_masks(scenes, name):
    (plain,), (batch,) = (read(scenes, t, masks=True, **OPTIONS) for t in (None, STILL[name]))
    assert np.array_equal(batch.masks, plain.masks)


@pytest.mark.parametrize("name", MOVING)
def test_one_that_does_is_refused(scenes, name):
    with pytest.raises(ShardkitError, match=r"do not follow a `transform`.*`augment=`"):
        read(scenes, lambda image: MOVING[name](image), boxes=True, **OPTIONS)


@pytest.mark.parametrize("end", [[], TENSOR], ids=["PIL", "tensor"])
def test_a_pipeline_of_v2_steps_moves_them(scenes, end):
    steps = [v2.RandomVerticalFlip(1), v2.CenterCrop((40, 30)), v2.SanitizeBoundingBoxes(), *end]
    options = {"masks": True, "boxes": True, **OPTIONS}
    (plain,), (batch,) = (read(scenes, each, **options) for each in (None, v2.Compose(steps)))
    assert batch.images.shape == (4, 3, 40, 30)
    assert np.array_equal(batch.masks, plain.masks[:, ::-1][:, 4:44, 17:47])
    for mask, boxes, labels in zip(batch.masks, batch.boxes, batch.box_labels, strict=True):
        assert labels.tolist() == np.unique(mask)[1:].tolist()
        for (left, top, right, bottom), label in zip(boxes.astype(int), labels, strict=True):
            assert (mask[top:bottom, left:right] == label).all()


def test_the_remedy_works(scenes):
    flip = v2.RandomHorizontalFlip(1)
    (plain,) = read(scenes, None, masks=True, **OPTIONS)
    (batch,) = read(scenes, np.asarray, masks=True, augment=flip, **OPTIONS)
    assert np.array_equal(batch.masks, plain.masks[..., ::-1])


def test_probes_change_no_draw_and_no_result(scenes):
    scratch = np.zeros((48, 64))

    def transform(image):
        scratch[:] = np.asarray(image)[..., 0] + random.random()
        return scratch

    (alone,), (beside,) = (read(scenes, transform, masks=each, **OPTIONS) for each in (False, True))
    assert np.array_equal(alone.images, beside.images)


def test_a_move_that_the_first_probes_miss_is_found_later(tmp_path):
    pack([scene(1, 80, 80)] * 400, tmp_path / "data", workers=0)
    calls = itertools.count()

    def late(image):
        return ImageOps.mirror(image) if next(calls) > 110 else image

    with pytest.raises(ShardkitError, match="moves pixels"):
        read(tmp_path / "data", late, masks=True, **OPTIONS)
