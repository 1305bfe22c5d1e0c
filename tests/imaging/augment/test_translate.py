"""Whole pipelines translate as they stand, and what cannot is refused by name."""

import subprocess
import sys

import numpy as np
import pytest
import timm.data
import torch
import torchvision
from PIL import Image
from scipy import stats
from support import recipes
from support.augmenting import augmented
from support.pictures import picture
from torchvision import transforms as v1
from torchvision.transforms import v2

from shardkit import (
    IMAGENET,
    CenterCrop,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    UsageError,
    augment,
)
from shardkit.imaging.augment.augmentation import Augmentation

PICTURE = picture(90, 70)
LEVEL = 1 / 255 / min(IMAGENET[1])


class ClassificationPresetEval:
    """The form of the presets in torchvision's training scripts."""

    def __init__(self, *steps):
        self.transforms = v2.Compose(steps)

    def __call__(self, image):
        return self.transforms(image)


class Brighter(v2.ColorJitter):
    pass


@pytest.mark.parametrize(
    "pipeline",
    [
        torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms(),
        ClassificationPresetEval(
            v2.Resize(40), v2.CenterCrop(32), *recipes.finish(v2), v2.ToPureTensor()
        ),
        ClassificationPresetEval(
            v2.PILToTensor(), v2.Resize(40), v2.CenterCrop(32), *recipes.finish(v2)
        ),
        v1.Compose([v1.Resize((30, 50)), v1.ToTensor(), v1.Normalize((0.5,), (0.5,))]),
        v1.Compose([v1.ToTensor(), v1.CenterCrop((80, 40)), v1.RandomHorizontalFlip(1)]),
        torch.nn.Sequential(
            v2.ToImage(), v2.ToDtype(torch.uint8), v2.ToDtype(torch.float16, scale=True)
        ),
        timm.data.create_transform(32, interpolation="bicubic"),
        timm.data.create_transform((32, 48), crop_mode="squash"),
        timm.data.create_transform(32, is_training=True, no_aug=True),
    ],
    ids=lambda pipeline: type(pipeline).__name__,
)
def test_a_pipeline_without_randomness_gives_the_librarys_values(pipeline):
    theirs = pipeline(Image.fromarray(PICTURE)).permute(1, 2, 0).numpy()
    (ours,) = augmented(pipeline, PICTURE)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert np.abs(ours - theirs).mean() < 0.2 * LEVEL


@pytest.mark.parametrize(
    "pipeline",
    [
        *[make(T) for T in (v1, v2) for make in (recipes.trivial_augment, recipes.contrastive)],
        recipes.cifar(v1),
        recipes.cifar(v2, mode="reflect"),
        *[recipes.deit(re_mode=mode, re_prob=0.5) for mode in ("const", "rand", "pixel")],
        recipes.deit(auto_augment="3a", color_jitter=0.3, vflip=0.5),
        recipes.deit(
            auto_augment=None, color_jitter_prob=0.8, grayscale_prob=0.2, gaussian_blur_prob=0.5
        ),
    ],
)
def test_a_recipe_gives_pictures_like_the_librarys(pipeline):
    def features(values):
        return [*values.mean((0, 1)), values.std(), np.abs(np.diff(values, axis=0)).mean()]

    torch.manual_seed(0)
    theirs = np.stack([pipeline(Image.fromarray(PICTURE)).permute(1, 2, 0) for _ in range(400)])
    ours = augmented(pipeline, PICTURE, 400)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    found = stats.ks_2samp(list(map(features, ours)), list(map(features, theirs)))
    assert found.pvalue.min() > 1e-6


@pytest.mark.parametrize(
    ("pipeline", "crop"),
    [
        ([v1.Resize(40), v1.RandomCrop(32, 2)], RandomCrop(32, 2, resize=40)),
        (
            [v2.Pad(3, padding_mode="edge"), v2.RandomCrop(32)],
            RandomCrop(32, 3, padding_mode="edge"),
        ),
        ([v2.Resize(40), v2.Pad(3), v2.RandomCrop(32)], RandomCrop(32, 3, resize=40)),
        ([v1.RandomHorizontalFlip(), v1.RandomCrop(32, 4)], RandomCrop(32, 4)),
        ([Resize((9, 8)), v2.CenterCrop(4)], CenterCrop((4, 4), (9, 8))),
        (recipes.deit(), RandomResizedCrop(32, interpolation="random")),
    ],
)
def test_resizing_padding_and_cropping_become_one_crop(pipeline, crop):
    found = Augmentation.gather(pipeline).crop
    assert {**vars(found), "size": found.shape} == {**vars(crop), "size": crop.shape}


def test_our_steps_and_theirs_mix():
    mixed = [augment.RandomApply([v1.RandomInvert(1)], 1), v2.Compose([v2.RandomVerticalFlip(1)])]
    np.testing.assert_array_equal(augmented(mixed, PICTURE)[0], 255 - PICTURE[::-1])


@pytest.mark.parametrize(
    ("steps", "erased"),
    [
        ([augment.RandomErasing(1)], 0),
        ([v2.ToImage(), v2.RandomErasing(1, value=255)], 3),
        ([v1.ToTensor(), v1.RandomErasing(1)], -1),
    ],
)
def test_an_erased_value_means_what_it_does_at_its_place(steps, erased):
    (values,) = augmented(steps, np.full((20, 20, 3), 51, np.uint8), normalize=(0.25, 0.25))
    np.testing.assert_allclose(np.unique(values), sorted([-0.2, erased]), atol=1e-6)


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        ([v2.RandomPerspective()], "RandomPerspective has no native form"),
        ([v1.Lambda(abs)], "Lambda"),
        ([np.asarray], "asarray"),
        ([Brighter()], "Brighter"),
        ([v2.RandomApply([v2.AugMix()])], "AugMix"),
        ([v2.RandomApply([v2.RandomCrop(8)])], "RandomCrop inside RandomApply"),
        ([v1.RandomRotation(9, expand=True)], "RandomRotation.*expand"),
        (
            [v2.RandomAffine(9, fill={torchvision.tv_tensors.Image: 3, torch.Tensor: 4})],
            "Affine.*`fill`",
        ),
        ([v2.Resize(30, max_size=40)], "max_size"),
        ([v2.Resize(30)], "differ in size"),
        ([v2.Resize(30), v2.RandomResizedCrop(8)], "Resize before RandomResizedCrop"),
        ([v2.Pad(2)], "Pad without a RandomCrop"),
        ([v2.Pad(2), v2.RandomCrop(8, 1)], "Pad before RandomCrop"),
        ([v2.Grayscale(2)], "num_output_channels"),
        ([v2.ColorJitter(1), v2.CenterCrop(8)], "CenterCrop after ColorJitter"),
        ([v2.RandomHorizontalFlip(), v2.CenterCrop(8)], "RandomHorizontalFlip before"),
        ([v1.ToTensor(), v1.Normalize(0, 1), v1.CenterCrop(8)], "CenterCrop after Normalize"),
        ([v1.ToTensor(), v1.RandomSolarize(0.5)], "RandomSolarize on floats"),
        ([v1.ToTensor(), v1.RandomCrop(8, 2, fill=1)], "`fill` after ToTensor"),
        ([v2.ToImage(), v2.Resize((8, 8), antialias=False)], "antialias=False"),
        ([v2.ToImage(), v2.ToDtype(torch.float32)], "scale=False"),
        ([v2.ToDtype(torch.float64, scale=True)], "float64"),
        ([v1.ToTensor(), v1.ConvertImageDtype(torch.uint8)], "back to uint8"),
        ([v2.RandomErasing(), v2.RandomVerticalFlip()], "erasing must come last"),
        (recipes.deit(auto_augment="augmix-m5"), "AugMixAugment"),
        (recipes.deit(re_num_splits=2), "num_splits"),
        (recipes.deit(train_crop_mode="rkrc"), "ResizeKeepRatio"),
    ],
)
def test_what_has_no_native_form_is_named(pipeline, words):
    with pytest.raises(UsageError, match=f"{words}.*`transform=`"):
        Augmentation.gather(pipeline)


@pytest.mark.parametrize(
    ("pipeline", "arguments", "words"),
    [
        (recipes.deit(), {"crop": CenterCrop(8)}, "crop is given twice, by `crop` and by Random"),
        ([v2.CenterCrop(9), v2.CenterCrop(8)], {}, "crop is given twice"),
        ([v2.CenterCrop(9)], {"crop": Resize((9, 9))}, "crop is given twice"),
        (
            [v2.RandomHorizontalFlip()],
            {"crop": RandomResizedCrop(8, flip=True)},
            "flip is given twice",
        ),
        (recipes.deit(), {"normalize": IMAGENET}, "twice, by Normalize and by `normalize`"),
        (recipes.finish(v2), {"dtype": "float16"}, "twice, by ToDtype and by `dtype`"),
        ([v1.ToTensor(), v1.ToTensor()], {}, "floats is given twice"),
        ([v1.ToTensor()], {"dtype": "uint8"}, "ToTensor gives floats"),
        ([augment.RandomErasing(value="random")], {}, "acts on uint8"),
        ([augment.RandAugment], {}, "is a class"),
    ],
)
def test_arguments_that_contradict_the_pipeline_are_refused(pipeline, arguments, words):
    with pytest.raises(UsageError, match=words):
        Augmentation.gather(pipeline, **arguments)


def test_our_steps_need_no_torch():
    code = "import sys, shardkit; shardkit.augment.RandAugment(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
