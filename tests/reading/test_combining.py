import collections
import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from support.pictures import picture, write_dataset

from shardkit import (
    CenterCrop,
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    UsageError,
    augment,
    mix,
    pack,
)
from shardkit.imaging.cuda import EMULATE

CROP = CenterCrop(8)


@pytest.fixture
def whole(uneven):
    return Dataset(uneven)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """30 PNGs without captions."""
    return Dataset(write_dataset(tmp_path_factory.mktemp("other"), [9, 21], extension="png"))


def read(dataset, batch_size=7, **options):
    with Reader(
        dataset, batch_size, **{"crop": CROP, "threads": 1, "seed": 0, **options}
    ) as reader:
        return list(reader)


def column(batches, name):
    return np.concatenate([getattr(batch, name) for batch in batches])


def test_keys_and_their_numbers(whole, other):
    some = whole.select([90, 3, 41]) + other
    keys = ["class0/90.jpg", "class3/3.jpg", "class1/41.jpg", *(each.key for each in other)]
    assert list(some.keys) == keys == some.keys[:] == [some.keys[i] for i in range(-33, 0)]
    assert [some.index_of(key) for key in keys] == list(range(33))
    assert "class4/4.jpg" in whole.keys and "class4/4.jpg" not in some.keys
    assert (whole + whole).index_of("class1/41.jpg") == 41
    with pytest.raises(KeyError):
        some.index_of("class4/4.jpg")
    with pytest.raises(IndexError):
        some.keys[33]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("buffer_bytes", [40_000, 1 << 20])
def test_a_composition_delivers_its_own_samples(whole, other, shuffle, buffer_bytes):
    joined = (whole.select(np.arange(103) % 3 > 0) + other).select(slice(5, -5))
    weights = np.arange(len(joined)) % 4
    dataset = pickle.loads(pickle.dumps(joined.weighted(weights)))
    truth = {b.keys[0]: b.images[0] for each in (whole, other) for b in read(each, 1)}
    samples = list(dataset)
    assert samples == [dataset[i] for i in range(len(joined))]
    options = {"shuffle": shuffle, "buffer_bytes": buffer_bytes, "world_size": 3, "fields": "txt"}
    ranks = [read(dataset, rank=rank, **options) for rank in range(3)]
    assert len({len(rank) for rank in ranks}) == 1
    batches = list(itertools.chain(*ranks))
    assert np.bincount(column(batches, "indices")).tolist() == np.trim_zeros(weights, "b").tolist()
    for batch in batches:
        own = [samples[i] for i in batch.indices]
        assert batch.keys == [each.key for each in own]
        assert batch.labels.tolist() == [each.label for each in own]
        assert batch.fields["txt"] == [each.fields.get("txt", b"") for each in own]
        np.testing.assert_array_equal(batch.images, [truth[key] for key in batch.keys])


def test_samples_much_larger_than_the_mean_stay_within_the_buffer(tmp_path):
    dataset = Dataset(write_dataset(tmp_path, [200], lambda i: (8, 8) if i % 10 else (200, 200)))
    large = dataset.select(slice(0, None, 10)).weighted(2)
    with Reader(large, 4, crop=CROP, shuffle=True, buffer_bytes=100_000) as reader:
        seen = [(batch.indices, reader.stats()["buffer_used_bytes"]) for batch in reader]
    indices, used = zip(*seen, strict=True)
    assert np.bincount(np.concatenate(indices)).tolist() == [2] * 20 and max(used) <= 100_000


def test_short_gaps_are_read_through_and_long_ones_are_not(tmp_path, monkeypatch):
    dataset = Dataset(write_dataset(tmp_path, [800], size=(8, 8)))
    store, reads = type(dataset._index.store), set()
    stream = store.stream_into

    def noting(self, name, offset, out, **options):
        reads.add((offset // 2560, len(out) // 2560))  # in samples
        stream(self, name, offset, out, **options)

    monkeypatch.setattr(store, "stream_into", noting)
    read(dataset.select([1, 5, 100, 790, 799]), page_cache="drop")
    assert reads == {(1, 100), (790, 10)}


def noise(image):
    return np.random.random(1)


JITTER = {"augment": [augment.ColorJitter(0.5, 0.5, 0.5)]}


@pytest.mark.parametrize(
    "options",
    [
        {"crop": RandomResizedCrop(8)},
        {"transform": noise},
        JITTER,
        JITTER | {"device": "cpu", "decoder": "gpu"},
    ],
)
def test_copies_draw_for_themselves(whole, options, monkeypatch):
    monkeypatch.setenv(EMULATE, "1")
    batches = read(whole.select([40]).weighted(6), **options)
    assert len({image.tobytes() for image in column(batches, "images")}) == 6


def test_resuming_on_another_world_size(whole, other):
    blend = mix([whole, other], [0.25, 0.75], samples=200)
    options, seen = {"crop": CROP, "shuffle": True, "buffer_bytes": 60_000}, []
    for rank in range(3):
        with Reader(blend, 5, rank=rank, world_size=3, **options) as reader:
            batches = iter(reader)
            seen += itertools.islice(batches, 4)
            state = reader.state_dict()
    for rank in range(2):
        with Reader(blend, 9, rank=rank, world_size=2, **options) as reader:
            reader.load_state_dict(state)
            seen += reader
    counts = np.bincount(column(seen, "indices"), minlength=133)
    assert (counts[:103].sum(), counts[:103].max(), set(counts[103:])) == (50, 1, {5})
    with pytest.raises(UsageError, match="other weights"):
        Reader(whole + other, 5, **options).load_state_dict(state)


def test_what_changes_no_delivery_keeps_the_order_and_the_state(whole):
    same = whole.select(np.ones(103, bool)).weighted(np.ones(103)).with_labels(whole.targets)
    options = {"shuffle": True, "crop": RandomResizedCrop(8), "buffer_bytes": 60_000}
    np.testing.assert_array_equal(*(column(read(d, **options), "images") for d in (whole, same)))
    assert Reader(same, 4, seed=0).state_dict() == Reader(whole, 4, seed=0).state_dict()


def test_a_split_is_exact_repeatable_and_stratified(whole):
    train, val = whole.split(0.8, stratify=True)
    assert (len(train), sorted([*train.keys, *val.keys])) == (82, sorted(whole.keys))
    assert set(collections.Counter(val.targets).values()) <= {2, 3}
    assert val.keys == whole.split(0.8, stratify=True)[1].keys
    assert whole.split(0.8)[1].keys != whole.split(0.8, seed=1)[1].keys


@pytest.mark.parametrize("shuffle", [False, True])
def test_numbers_keep_their_given_order_through_every_operation(whole, other, shuffle):
    random, keys = np.random.default_rng(0), np.array([*whole.keys, *other.keys])
    first, second = random.permutation(103)[:60], random.permutation(90)[:40]
    chosen = (whole.select(first) + other).select(second).select(slice(None, None, -1))
    numbers = np.append(first, 103 + np.arange(30))[second][::-1]
    assert chosen.targets == [(whole + other).targets[number] for number in numbers]
    dataset = chosen.with_labels(numbers).weighted(numbers % 3).select(numbers % 5 > 0)
    numbers = numbers[numbers % 5 > 0]
    assert list(dataset.keys) == [each.key for each in dataset] == keys[numbers].tolist()
    assert [dataset[i].label for i in range(len(dataset))] == numbers.tolist()
    batches = read(dataset, shuffle=shuffle)
    assert np.array_equal(np.bincount(column(batches, "indices"), None, len(numbers)), numbers % 3)
    assert np.array_equal(column(batches, "labels"), numbers[column(batches, "indices")])
    assert np.array_equal(column(batches, "keys"), keys[column(batches, "labels")])
    for part in dataset.split(0.5):
        assert list(part.keys) == keys[part.targets].tolist()


@pytest.mark.parametrize("stratify", [False, True])
def test_no_sample_changes_sides_when_its_dataset_grows(other, tmp_path, stratify):
    sides, first = [], 0
    for count in (200, 1, 1, 1, 1, 1, 1, 1, 93):
        numbers, first = range(first, first + count), first + count
        rows = [{"image": picture(4, 4, i), "label": "abcd"[i % 4], "key": str(i)} for i in numbers]
        pack(rows, tmp_path / "out", append=bool(sides), workers=0)
        grown = Dataset(tmp_path / "out")
        both = [each.split(0.8, stratify=stratify) for each in (grown, other + grown)]
        assert len(both[0][0]) == round(0.8 * first)
        sides.append([set(part.keys) for parts in both for part in parts])
    for earlier, later in itertools.pairwise(sides):
        assert all(old <= new for old, new in zip(earlier, later, strict=True))
    if stratify:
        assert np.bincount(both[0][1].targets).tolist() == [15] * 4


def test_an_unshuffled_mix_delivers_the_same_samples_in_every_pass(whole, other):
    blend = mix([whole, other], [0.5, 0.5], samples=20)
    readers = [Reader(blend, 8, crop=CROP) for _ in range(2)]
    assert len({tuple(column(list(each), "indices")) for each in readers * 2}) == 1


@pytest.mark.parametrize("decoder", ["cpu", "gpu"])
@pytest.mark.parametrize(("shape", "dtype"), [((103, 4), bool), ((103, 10), "f2"), (103, ">f8")])
def test_labels_of_any_kind_reach_the_batch(whole, monkeypatch, decoder, shape, dtype):
    monkeypatch.setenv(EMULATE, "1")
    labels = (np.random.default_rng(0).random(shape) * 2 // 0.5).astype(dtype)
    dataset = whole.with_labels(labels).select(slice(1, None, 2)).weighted(1.5)
    batches = read(dataset, shuffle=True, device="cpu", decoder=decoder)
    assert isinstance(batches[0].labels, torch.Tensor)
    found = column(batches, "labels")
    assert found.dtype.name == labels.dtype.name
    np.testing.assert_array_equal(found, labels[1::2][column(batches, "indices")])
    np.testing.assert_array_equal(dataset[2].label, labels[5])
    assert bool(dataset.classes) == (shape == (103, 10))


def test_classes_are_matched_by_name(whole, other):
    named = other.select([0, 1, 2]).with_labels([0, 1, -1], classes=["new", "class7"])
    assert ((whole + named).classes[9:], (whole + named).targets[-3:]) == (
        ["class9", "new"],
        [10, 7, -1],
    )
    # With nothing selected, the left side gives only its classes.
    none = other.select([]).with_labels(np.empty(0, int), classes=["new", "class7"])
    for joined in named + whole, none + whole:
        assert joined.classes[:3] == ["new", "class7", "class0"]
        names = [joined.classes[label] for label in column(read(joined), "labels")[-103:]]
        assert names == [key.split("/")[0] for key in whole.keys]
    hot = [other.select([0]).with_labels([[1, 2]], classes=list(names)) for names in ("ab", "ca")]
    assert (hot[0] + hot[1]).targets == [[1, 2, 0], [2, 0, 1]]


def test_a_name_that_stands_twice_is_kept_but_never_matched(whole, tmp_path):
    samples = [(np.zeros((8, 8, 3), np.uint8), label) for label in range(3)]
    (names := tmp_path / "classes.txt").write_text("crane\ncat\ncrane\n")
    pack(samples, tmp_path / "out", classes=names, workers=0, shuffle=False)
    twice = Dataset(tmp_path / "out")
    assert (twice + twice).targets == [0, 1, 2] * 2
    assert (twice + whole).classes[:4] == ["crane", "cat", "crane", "class0"]
    with pytest.raises(UsageError, match=r"'crane' is in the class list twice.*with_labels"):
        whole + twice


def test_a_batch_keeps_its_keys_when_it_is_copied(whole):
    batch = read(whole.select([7, 9]))[0]
    for twin in copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch.to("cpu"):
        assert twin.keys == ["class7/7.jpg", "class9/9.jpg"]


def test_damage_is_named_in_its_own_dataset(other, copy):
    with open(copy / "shard-000001.tar", "r+b") as file:
        file.seek(900)
        file.write(b"damage")
    with pytest.raises(DataError, match=r"sample 40 \('class0/40.jpg'\).*copy/shard-000001"):
        read(other + Dataset(copy).select([3, 40]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.select([True] * 5), "mask of 103"),
        (lambda d: d.select([0.5]), "whole sample numbers"),
        (lambda d: d.select([103]), "sample 103"),
        (lambda d: d.select([1, 1]), "twice"),
        (lambda d: d.split(1.5), "between 0 and 1"),
        (lambda d: d.with_labels(np.ones(103)).split(0.5, stratify=True), "stratify"),
        (lambda d: d.with_labels([1]), "shape"),
        (lambda d: d.with_labels(["a"] * 103), "numbers"),
        (lambda d: d.with_labels(d.targets, classes=["a"]), "do not fit"),
        (lambda d: d.with_labels(d.targets, classes=["a"] * 10), "different"),
        (lambda d: d.weighted([1, 2]), "each of the 103"),
        (lambda d: d.weighted(np.nan), "one is nan"),
        (lambda d: d.weighted(-np.ones(103)), "one is -1"),
        (lambda d: d.weighted(1e9), "at most"),
        (lambda d: d + d.with_labels(d.targets, classes=[]), "no class names"),
        (lambda d: d + d.with_labels(np.ones((103, 10))), "Cannot join"),
        (lambda d: mix([d, d], [1]), "proportions"),
        (lambda d: mix([d, d.weighted(0)], [1, 1]), "none of its samples"),
        (lambda d: mix(d, [1]), "list"),
        (lambda d: Reader(d.select([]), 1), "empty"),
    ],
)
def test_wrong_usage_is_explained(whole, call, message):
    with pytest.raises(UsageError, match=message):
        call(whole)
