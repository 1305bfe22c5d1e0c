"""`Dataset(augment=)`: its items, wherever they are made. tests/training has the DataLoader."""

import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import recipes
from support.pictures import write_dataset
from support.servers import Front, files
from torchvision import transforms as T

import shardkit
from shardkit import (
    IMAGENET,
    Buckets,
    CenterCrop,
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    UsageError,
)
from shardkit.imaging import native

FIXED = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor(), T.Normalize(*IMAGENET)])


def mirrored(image):
    return T.functional.hflip(image)


def read(dataset, **options):
    """A Reader's pictures and labels."""
    with Reader(dataset, 64, device="cpu", threads=1, **options) as reader:
        return [pair for images, labels in reader for pair in zip(images, labels, strict=True)]


def assert_same(items, expected):
    for (image, label), (wanted, its_label) in zip(items, expected, strict=True):
        assert image.is_contiguous() and image.dtype == wanted.dtype
        assert torch.equal(image, wanted) and np.array_equal(label, its_label)


@pytest.mark.filterwarnings("ignore:This `transform` can run natively")
@pytest.mark.parametrize(
    "options",
    [
        {"augment": FIXED},
        {"crop": CenterCrop(16)},
        {"normalize": IMAGENET},
        {"dtype": "uint8"},
        {"crop": CenterCrop(16), "dtype": torch.bfloat16, "normalize": IMAGENET},
        {"crop": CenterCrop(16), "dtype": "float16"},
        {"crop": CenterCrop(16), "transform": mirrored, "normalize": IMAGENET},
        {"crop": CenterCrop(16), "transform": mirrored},
        {"crop": CenterCrop(16), "transform": np.array},
    ],
)
def test_the_pixels_are_a_readers(uneven, options):
    dataset, expected = Dataset(uneven, **options), read(uneven, **options)
    assert_same(dataset, expected)
    numbers = [102, 0, 40, 7, 7, -2]
    assert_same(dataset.__getitems__(numbers), [expected[n] for n in numbers])
    assert_same([dataset[n] for n in torch.tensor(numbers)], [expected[n] for n in numbers])
    assert type(dataset[0]) is tuple and type(dataset[0][1]) is int
    assert dataset.__getitems__([]) == []


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_pillow_does_the_same_work_on_the_same_thread(tmp_path, monkeypatch, extension):
    path = write_dataset(tmp_path, [5, 6], extension=extension)
    if extension == "png":
        monkeypatch.setattr(native, "kernel", None)
    expected = read(path, crop=CenterCrop(16))
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    assert_same(Dataset(path, crop=CenterCrop(16)), expected)


def test_views_and_buckets(uneven):
    dataset = Dataset(uneven, views=[FIXED, [CenterCrop(8)]])
    for view, options in enumerate([{"augment": FIXED}, {"crop": CenterCrop(8)}]):
        assert_same([(views[view], label) for views, label in dataset], read(uneven, **options))
    shapes = {image.shape[1:] for image, _ in Dataset(uneven, crop=Buckets([(8, 16), (16, 8)]))}
    assert shapes == {(8, 16), (16, 8)}


@pytest.mark.parametrize(
    "derive",
    [
        lambda ds: ds.select([90, 3, 41, 40]),
        lambda ds: ds.split(0.3)[1],
        lambda ds: ds.select(slice(None, None, -3)).with_labels(np.arange(70.0).reshape(35, 2)),
        lambda ds: ds.select([50, 2]) + ds.with_labels(np.arange(103) % 10).select([9, 8]),
        lambda ds: pickle.loads(pickle.dumps(ds)),
        copy.deepcopy,
    ],
)
def test_a_derived_dataset_keeps_the_pipeline(uneven, derive):
    dataset = Dataset(uneven, augment=FIXED)
    dataset[0]
    assert_same(derive(dataset), read(derive(Dataset(uneven)), augment=FIXED))


def test_weights_and_a_target_transform(uneven):
    dataset = Dataset(uneven, target_transform=str, crop=CenterCrop(8)).weighted(0.001)
    assert [label for _, label in dataset] == [str(n % 10) for n in range(103)]


def test_joined_datasets_have_one_pipeline(uneven):
    assert len(Dataset(uneven, crop=CenterCrop(8)) + Dataset(uneven, crop=CenterCrop(8))) == 206
    with pytest.raises(UsageError, match="same `augment`"):
        Dataset(uneven) + Dataset(uneven, augment=FIXED)


def test_it_draws_from_torchs_generator(uneven):
    dataset, numbers = Dataset(uneven, augment=recipes.deit(16)), [5, 5, 80, 5]
    torch.manual_seed(1)
    first, second = dataset.__getitems__(numbers), dataset.__getitems__(numbers)
    assert len({image.numpy().tobytes() for image, _ in first + second}) == 8
    torch.manual_seed(1)
    assert_same([dataset[n] for n in numbers * 2], first + second)


def test_the_draws_are_distributed_as_a_readers(uneven):
    recipe, count = recipes.trivial_augment(T, 8), 3000
    items = Dataset(uneven, augment=recipe).__getitems__([7] * count)
    delivered = read(Dataset(uneven).select([7]).weighted(count), augment=recipe, seed=0)

    def traits(pairs):
        """Moved by the crop's place, the flip, the policy and the erasing."""
        x = torch.stack([image for image, _ in pairs])
        left, top = x[..., :4] - x[..., 4:], x[:, :, :4] - x[:, :, 4:]
        return [each.float().flatten(1).mean(1).numpy() for each in (x, x**2, left, top, x == 0)]

    for ours, theirs in zip(traits(items), traits(delivered), strict=True):
        both = np.concatenate([ours, theirs])
        below = [np.sort(each).searchsorted(both, "right") / count for each in (ours, theirs)]
        assert np.abs(below[0] - below[1]).max() < 0.055  # Kolmogorov-Smirnov, at p = 0.0002


def test_a_pipeline_can_be_set_or_changed_in_place(uneven):
    train, val = Dataset(uneven, augment=(own := copy.deepcopy(FIXED))).split(0.5)
    val.augment, val.crop = None, CenterCrop(4)
    own.transforms[1] = T.CenterCrop(12)
    assert (train[0][0].shape, val[0][0].shape) == ((3, 12, 12), (3, 4, 4))
    val.crop = None
    assert isinstance(val[0], shardkit.Sample)


def test_items_are_never_overwritten(uneven):
    dataset = Dataset(uneven, crop=CenterCrop(160, resize=160), normalize=IMAGENET)
    expected = [image.clone() for image, _ in dataset.__getitems__(range(16))]

    def second_of(first):
        return dataset.__getitems__(range(first, first + 4))[1][0].numpy()[1:]

    with ThreadPoolExecutor(3) as pool:
        for kept in list(map(second_of, range(12))), list(pool.map(second_of, range(12))):
            assert all(map(np.array_equal, kept, (image[1:] for image in expected[1:])))


def test_errors_name_the_sample(tmp_path):
    path = write_dataset(tmp_path, [4, 4], size=(16, 16))
    dataset = Dataset(path, crop=CenterCrop(8)).select([6, 1])
    with pytest.raises(IndexError, match="sample 2 is outside a dataset of 2"):
        dataset.__getitems__([0, 2])
    failing = Dataset(path, target_transform=lambda label: 1 / (label - 6), crop=CenterCrop(8))
    with pytest.raises(ZeroDivisionError, match="failed on sample 6 "):
        failing.__getitems__([0, 6])
    shard, encoded = path / "shard-000001.tar", Dataset(path)[6].encoded
    shard.write_bytes(shard.read_bytes().replace(encoded, encoded[:-9] + bytes(9)))
    with pytest.raises(DataError, match=r"sample 6 .*shard-000001.tar: its checksum"):
        dataset.__getitems__([1, 0])
    shard.unlink()
    with pytest.raises(DataError, match=r"sample \d .*shard-000001.tar: the shard is missing"):
        dataset[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": [mirrored]}, "no native form"),
        ({"crop": 224}, "`crop` must be"),
        ({"augment": FIXED, "normalize": IMAGENET}, "given twice"),
        ({"augment": FIXED, "transform": mirrored}, "cannot make floats"),
    ],
)
def test_wrong_arguments_are_refused_at_once(uneven, options, message):
    with pytest.raises(UsageError, match=message):
        Dataset(uneven, **options)


def test_a_reader_does_not_ignore_the_pipeline(uneven):
    dataset = Dataset(uneven, crop=RandomResizedCrop(8), normalize=IMAGENET)
    with pytest.raises(UsageError, match="Give `crop`, `normalize` to the Reader"):
        Reader(dataset, 4)
    with pytest.raises(UsageError, match="Give `crop`, `normalize` to the Reader"):
        Reader(uneven, 4).dataset = dataset


def test_pack_stores_the_items(uneven, tmp_path):
    shardkit.pack(Dataset(uneven, crop=CenterCrop(16)), tmp_path / "a", workers=0, shuffle=False)
    assert_same(Dataset(tmp_path / "a", dtype="uint8"), read(uneven, crop=CenterCrop(16)))
    with pytest.raises(shardkit.ShardkitError, match="float"):
        shardkit.pack(Dataset(uneven, augment=FIXED), tmp_path / "b", workers=0)


def test_a_url_is_read_many_at_once_within_the_timeout(uneven):
    with Front(files(uneven)) as server:
        dataset, numbers = Dataset(server.url, augment=FIXED, timeout=1), [100, 3, 40, 60]
        expected, server.delay = read(uneven, augment=FIXED), 0.05
        assert_same(dataset.__getitems__(numbers), [expected[n] for n in numbers])
        assert server.most_active > 1
        assert not [each for each in threading.enumerate() if each.name == "shardkit-read"]
        server.fault = lambda method, target: time.sleep(2)
        with pytest.raises(DataError, match="stuck for 1 s"):
            dataset.__getitems__(numbers)
