import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.augmenting import draw
from support.pictures import picture
from torchvision import transforms

from shardkit import IMAGENET, CenterCrop, RandomResizedCrop, UsageError
from shardkit.imaging.levels import Levels
from shardkit.imaging.resize import pillow_view

sides = st.integers(1, 90)
sizes = st.one_of(sides, st.tuples(sides, sides))


def views_of(crop, width, height, count=1):
    return crop.views(np.full(count, width, np.uint16), np.full(count, height, np.uint16), draw)


def boxes(views):
    return np.stack([views[axis][name] for name in ("start", "length") for axis in "yx"], axis=1)


@given(sides, sides, sizes, st.none() | sizes)
def test_center_crop_is_torchvisions(width, height, size, resize):
    image = Image.fromarray(picture(width, height))
    theirs = transforms.CenterCrop(size)(transforms.Resize(resize)(image) if resize else image)
    view = views_of(CenterCrop(size, resize), width, height).tobytes()
    np.testing.assert_array_equal(pillow_view(image, view, "bilinear"), theirs)


@pytest.mark.parametrize(("width", "height"), [(341, 256), (256, 700)])
def test_random_crops_are_distributed_as_torchvisions(width, height):
    torch.manual_seed(0)
    crop, image = RandomResizedCrop(224, flip=True), Image.new("L", (width, height))
    get_params = transforms.RandomResizedCrop.get_params
    theirs = np.array([get_params(image, crop.scale, crop.ratio) for _ in range(5000)])
    views = views_of(crop, width, height, 50_000)
    for mine, other in zip(np.sort(boxes(views).T), np.sort(theirs.T), strict=True):
        gap = mine.searchsorted(other) / len(mine) - other.searchsorted(other) / len(other)
        assert np.abs(gap).max() < 0.03  # Kolmogorov-Smirnov, at about one in a thousand
    assert views["flip"].mean() == pytest.approx(0.5, abs=0.01)


@given(st.integers(2, 500), st.integers(2, 500))
def test_a_crop_that_cannot_fit_falls_back_as_torchvisions(width, height):
    crop = RandomResizedCrop(8, scale=(50, 60))
    theirs = transforms.RandomResizedCrop.get_params(
        Image.new("L", (width, height)), crop.scale, crop.ratio
    )
    assert tuple(boxes(views_of(crop, width, height))[0]) == theirs


@given(st.integers(1, 65_535), st.integers(1, 65_535))
def test_random_crops_lie_inside_the_picture(width, height):
    top, left, down, across = boxes(views_of(RandomResizedCrop(8), width, height, 50)).T
    assert min(top.min(), left.min()) >= 0 < min(down.min(), across.min())
    assert (top + down).max() <= height and (left + across).max() <= width


@pytest.mark.parametrize(
    "constant", [transforms.InterpolationMode.BICUBIC, Image.Resampling.BICUBIC, Image.BICUBIC]
)
def test_other_libraries_interpolation_constants(constant):
    assert CenterCrop(8, interpolation=constant).interpolation == "bicubic"


@pytest.mark.parametrize(
    "wrong", [{"size": 0}, {"size": 2.5}, {"scale": (1, 0.5)}, {"ratio": 1}, {"interpolation": "x"}]
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        RandomResizedCrop(**{"size": 8, **wrong})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_torch_does(dtype):
    exact = torch.from_numpy(Levels.choose(IMAGENET, None).table)
    ours = Levels.choose(IMAGENET, dtype).table.view(np.int16)
    np.testing.assert_array_equal(ours, exact.to(dtype).view(torch.int16))
