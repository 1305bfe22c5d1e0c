"""A recipe must suit the size that its dataset was packed at."""

import numpy as np
import pytest
from support.pictures import encode
from torchvision import transforms as T

from shardkit import (
    Buckets,
    CenterCrop,
    Dataset,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    Reader,
    Resize,
    ScaleJitter,
    ShardkitWarning,
    UsageError,
    bucket_shapes,
    pack,
)
from shardkit.format.index import Index

pytestmark = pytest.mark.filterwarnings(
    "error::shardkit.ShardkitWarning", "ignore:This `transform` can run natively"
)

SHAPES = (300, 400), (400, 300), (320, 320), (300, 345), (32, 32)  # the last is not shrunk


def packed(dest, shapes=SHAPES, **options):
    samples = [{"image": encode(np.zeros((*shape, 3), "u1"))} for shape in shapes]
    pack(samples, dest, shuffle=False, **options)
    return dest


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("splits") / "train")


@pytest.fixture(scope="module")
def val(train):
    return packed(train.parent / "val")


@pytest.mark.parametrize(
    "recipe",
    [
        RandomResizedCrop(224),
        RandomResizedCrop(256),
        RandomResizedCrop(96, (0.05, 0.14)),
        CenterCrop(224),
        CenterCrop(224, resize=256),
        CenterCrop(224, resize=224),
        CenterCrop(300, resize=256),
        RandomCrop(288, padding=16, pad_if_needed=True),
        Resize((256, 256)),
        ScaleJitter(256, (0.5, 2)),
        Letterbox(256),
        Buckets(bucket_shapes(256 * 256, 32)),
    ],
    ids=str,
)
def test_usual_recipes_pass(train, recipe):
    assert sum(len(batch.images) for batch in Reader(train, 1, crop=recipe)) == len(SHAPES)


@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        (RandomResizedCrop(288), 288),
        (RandomResizedCrop(224, (0.1, 0.25)), 448),
        (CenterCrop(257), 257),
        (CenterCrop(224, resize=288), 288),
        (RandomCrop(320, pad_if_needed=True), 320),
        (Resize((200, 300)), 300),
        (ScaleJitter(512), 512),
        (Letterbox(320), 320),
        (Buckets([(320, 320)]), 320),
    ],
    ids=str,
)
def test_a_larger_one_is_refused(train, recipe, size):
    for make in (
        lambda **given: Reader(train, 1, **given),
        lambda **given: Dataset(train, **given),
    ):
        with pytest.raises(UsageError, match=f"shrunk to 256 .* --size {size} .* upscale=True"):
            make(crop=recipe)
        assert len(list(make(crop=recipe, upscale=True))) == len(SHAPES)


def test_only_what_the_source_had_counts(train, tmp_path):
    crop, small = RandomResizedCrop(288), Dataset(packed(tmp_path / "small", [(32, 32)]))
    for dataset in small, Dataset(train).select([4]), small + Dataset(train).select([4]):
        assert next(iter(Reader(dataset, 1, crop=crop))).images.shape == (1, 3, 288, 288)
    pack(Dataset(train), tmp_path / "again", size=512)
    for dataset in small + Dataset(train), Dataset(train).select([3, 4]), tmp_path / "again":
        with pytest.raises(UsageError, match="--size 288"):
            Reader(dataset, 1, views=[RandomResizedCrop(96), crop])


def test_changes_between_epochs(train, val):
    reader = Reader(train, 5, crop=RandomResizedCrop(224))
    with pytest.raises(UsageError, match="--size"):
        reader.crop = RandomResizedCrop(288)
    reader.dataset, reader.crop = val, RandomResizedCrop(288)
    with pytest.raises(UsageError, match="--size"):
        reader.dataset = train
    assert next(iter(reader)).images.shape == (5, 3, 288, 288)


def test_transforms_that_can_be_seen_into(train, val):
    import albumentations as A

    large = T.Compose([T.RandomHorizontalFlip(), resize := T.Resize(384), T.AugMix()])
    for transform in large, A.Compose([A.HorizontalFlip(), A.Resize(384, 384)]):
        with pytest.raises(UsageError, match="--size 384"):
            Reader(train, 1, transform=transform)
    with pytest.raises(UsageError, match="--size 384"):
        Dataset(train).transform = large
    with pytest.raises(UsageError, match="resize=256"):
        Dataset(val, T.CenterCrop(224))
    Reader(val, 1, transform=T.Compose([lambda image: image, T.CenterCrop(224)]))  # it may resize
    resize.size = 224
    reader = Reader(train, 1, transform=large)
    resize.size = 384
    with pytest.raises(UsageError, match="--size 384"):
        next(iter(reader))


def test_a_split_that_was_kept_larger_needs_a_resize(train, val, tmp_path):
    with pytest.raises(UsageError, match="resize=256"):
        Reader(val, 1, crop=CenterCrop(224))
    with pytest.warns(ShardkitWarning, match="resize=256"):
        Reader(val, 1)
    Reader(val, 1, crop=CenterCrop(224, resize=256))
    Reader(val, 1, crop=CenterCrop(224), upscale=True)
    Reader(Dataset(val).select([4]), 1, crop=CenterCrop(32))
    Reader(packed(tmp_path / "cifar/test", [(32, 32)]), 1, crop=CenterCrop(32))


@pytest.mark.parametrize(("train_size", "val_size"), [(0, None), (128, 128), (128, 0), (128, None)])
def test_splits_that_are_packed_apart(tmp_path, train_size, val_size):
    packed(tmp_path / "train", size=train_size)
    val = packed(tmp_path / "val", size=val_size)
    if train_size in (0, val_size):
        assert next(iter(Reader(val, 1, crop=CenterCrop(64)))).images.shape == (1, 3, 64, 64)
    else:
        with pytest.raises(UsageError, match="resize=128"):
            Reader(val, 1, crop=CenterCrop(64))


def test_a_large_index_is_only_probed(tmp_path, monkeypatch):
    monkeypatch.setattr("shardkit.reading.contents.composition._SIZES_PER_PROBE", 2)
    dataset, counts = Dataset(packed(tmp_path / "out", [(16, 16)] * 100, size=8)), []
    read = Index.original_sizes
    monkeypatch.setattr(
        Index, "original_sizes", lambda it, a, b: counts.append(b - a) or read(it, a, b)
    )
    with pytest.raises(UsageError, match="--size 16"):
        Reader(dataset, 1, crop=RandomResizedCrop(16))
    assert counts == [2] * 8
