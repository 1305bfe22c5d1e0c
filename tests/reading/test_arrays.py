"""Batches of arrays, batches without images, `with_fields` and `split(groups=)`."""

import datetime
import pickle
import shutil

import numpy as np
import pytest
from support.pictures import picture

from shardkit import CenterCrop, DataError, Dataset, Reader, UsageError, mix, pack
from shardkit.plan.groups import group_share

COUNT = 40


def latent(i):
    return np.full((4, 32, 32), i, np.float32)


def rows(numbers):
    for i in numbers:
        values = {"latent": latent(i), "tokens": np.arange(i % 3), "caption": str(i)}
        yield values | {"key": f"k{i}", "label": i % 2, "patient": i // 3}


@pytest.fixture(scope="module")
def latents(tmp_path_factory):
    pack(rows(range(COUNT)), path := tmp_path_factory.mktemp("latents"), workers=0, shuffle=False)
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    samples = ({"image": picture(8, 8, i), "caption": "old", "key": f"p{i}"} for i in range(COUNT))
    pack(samples, path := tmp_path_factory.mktemp("photos"), workers=0, shuffle=False)
    return path


def numbers_in(batch):
    """As its latents say, which must be what its captions say."""
    found = batch.fields["latent"].reshape(-1, 4 * 32 * 32)[:, -1].tolist()
    assert found == list(map(int, batch.fields["txt"]))
    return found


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_ranks_get_each_array_once_and_keep_their_batches(latents, shuffle):
    options = {"fields": ("latent", "txt"), "shuffle": shuffle, "buffer_bytes": 200_000, "seed": 1}
    batches = [b for rank in (0, 1) for b in Reader(latents, 9, rank=rank, world_size=2, **options)]
    assert sorted(n for batch in batches for n in numbers_in(batch)) == list(range(COUNT))
    for batch in batches:
        assert batch.images is batch.crop_boxes is batch.original_sizes is None
        assert batch.labels.tolist() == [n % 2 for n in numbers_in(batch)]
        assert batch.keys == [f"k{n:.0f}" for n in numbers_in(batch)]
    first, second = Reader(latents, 9, **options), Reader(latents, 9, **options)
    next(iterator := iter(first))
    second.load_state_dict(first.state_dict())
    assert list(map(numbers_in, second)) == list(map(numbers_in, iterator))


def test_shapes_that_differ_make_a_list_and_no_samples_an_empty_stack(latents):
    chosen = [[2, 5], [], [1, 2, 3]]
    alike, empty, ragged = Reader(latents, batch_sampler=chosen, fields=("tokens", "latent"))
    assert alike.fields["tokens"].tolist() == [[0, 1], [0, 1]]
    assert [each.tolist() for each in ragged.fields["tokens"]] == [[0], [0, 1], []]
    assert (empty.fields["latent"].shape, empty.fields["latent"].dtype) == ((0, 4, 32, 32), "f4")


def test_a_function_gets_the_arrays(latents):
    batch = next(iter(Reader(latents, 3, fields={"tokens": np.concatenate, "latent": None})))
    assert (batch.fields["tokens"].tolist(), batch.fields["latent"].ndim) == ([0, 0, 1], 4)


def test_arrays_and_labels_reach_a_cuda_device(latents):
    import torch
    from support.simulated_gpu import simulate

    fields = "latent", "tokens", "txt"
    with simulate() as cuda, Reader(latents, 16, fields=fields, device="cuda") as reader:
        batches = list(reader)
        cuda.synchronize()
        assert reader.stats()["device_bytes"] >= 16 * latent(0).nbytes
    assert [n for batch in batches for n in numbers_in(batch)] == list(range(COUNT))
    assert torch.cat([batch.labels for batch in batches]).tolist() == [0, 1] * (COUNT // 2)
    assert [each.tolist() for each in batches[0].fields["tokens"][:3]] == [[], [0], [0, 1]]


@pytest.mark.parametrize(("name", "at"), [("latents", 520), ("latents", 900), ("photos", 600)])
def test_without_images_damage_is_still_found(request, tmp_path, name, at):
    shutil.copytree(request.getfixturevalue(name), tmp_path, dirs_exist_ok=True)
    data = bytearray((tmp_path / "shard-000000.tar").read_bytes())
    data[at] ^= 1
    (tmp_path / "shard-000000.tar").write_bytes(data)
    with pytest.raises(DataError, match=r"sample 0 \('[kp]0'\).*checksum does not match"):
        list(Reader(tmp_path, 4, images=False, fields=("txt",)))


def test_what_needs_images_is_refused(latents, photos):
    both = Dataset(latents) + Dataset(photos)
    (batch,) = Reader(both, 2 * COUNT, images=False, fields=("txt",))
    assert batch.images is None and batch.fields["txt"][COUNT - 1 : COUNT + 1] == [b"39", b"old"]
    for dataset, options, message in [
        (both, {}, "has no images. Pass images=False"),
        (latents, {"images": True}, "has no images"),
        (latents, {"crop": CenterCrop(4)}, "`crop` applies to images"),
        (photos, {"images": False, "transform": abs}, "`transform` applies to images"),
        (latents, {"fields": ("lat",)}, "one of latent, tokens"),
    ]:
        with pytest.raises(UsageError, match=message):
            Reader(dataset, 4, **options)
    with pytest.raises(DataError, match=r"'p0'.*array 'latent' is missing"):
        list(Reader(both, 64, images=False, fields=("latent",)))
    doubles = Dataset(photos).with_fields(latent=np.zeros((COUNT, 4, 32, 32)))
    with pytest.raises(DataError, match=r"'p0'.*is float64, and those before it float32"):
        list(Reader(Dataset(latents) + doubles, COUNT, images=False, fields=("latent",)))


@pytest.fixture
def mapped(tmp_path):
    np.save(tmp_path / "z.npy", np.stack([latent(i) for i in range(-2, COUNT)]))
    return np.load(tmp_path / "z.npy", mmap_mode="r")[2:]


def test_given_fields_follow_their_samples(photos, latents, mapped, tmp_path):
    order = np.random.permutation(COUNT)
    backwards = Dataset(photos).select(slice(None, None, -1))
    given = backwards.with_fields(txt=[str(n) for n in range(COUNT)][::-1], latent=mapped[::-1])
    first, rest = given.select(order).split(0.5)
    reader = Reader(given, 7, fields=("latent", "txt"), images=False, shuffle=True)
    for dataset, count in [
        (given.select(order[:9]).with_labels(np.arange(9)), 9),
        (rest + first, COUNT),
        (first.weighted(2), COUNT),
        (mix([rest, Dataset(latents)], [1, 1], samples=30), 30),
        (pickle.loads(pickle.dumps(rest + first)), COUNT),
    ]:
        reader.dataset = dataset
        pairs = [pair for b in reader for pair in zip(b.keys, numbers_in(b), strict=True)]
        assert len(pairs) == count and all(int(key[1:]) == number for key, number in pairs)
    pack(first, tmp_path / "out", workers=0)
    for sample in (*first, first[3], *Dataset(tmp_path / "out")):
        assert sample.array("latent").max() == int(sample.fields["txt"]) == int(sample.key[1:])
    assert Dataset(photos)[0].fields["txt"] == b"old"


def test_a_given_array_replaces_a_column_in_a_pack_too(latents, tmp_path):
    pack(Dataset(latents).with_fields(patient=range(COUNT)), tmp_path, workers=0, shuffle=False)
    assert Dataset(tmp_path).column("patient").tolist() == list(range(COUNT))
    assert Dataset(tmp_path).column("tokens")[2] == [0, 1]


def test_given_fields_are_not_copied(photos, mapped):
    captions, scores = ["a"] * COUNT, np.zeros(COUNT)
    dataset = Dataset(photos).with_fields(txt=captions, score=scores, latent=mapped).select([5, 1])
    captions[5], scores[1] = "b", 0.5
    assert (dataset[0].fields["txt"], dataset.column("score").tolist()) == (b"b", [0, 0.5])
    assert len(pickle.dumps(pickle.loads(pickle.dumps(dataset)))) < latent(0).nbytes
    changed = np.load(mapped.filename, mmap_mode="c")[2:]
    changed[0] = 99  # which its file does not have
    copy = pickle.loads(pickle.dumps(Dataset(photos).with_fields(latent=changed)))
    assert copy[0].array("latent").min() == 99


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"txt": ["a"]}, "1 values, for 40 samples"),
        ({"txt": "a" * COUNT}, "must be a list"),
        ({"txt": np.zeros(COUNT)}, "has bytes already"),
        ({"png": [b""] * COUNT}, "cannot replace 'png'"),
        ({"x": [{}] * COUNT}, "a value is a dict"),
        ({"x": ["a", 1] * (COUNT // 2)}, r"value 1 of `x`, for sample 1 \('p1'\)"),
    ],
)
def test_wrong_given_fields(photos, fields, message):
    with pytest.raises(UsageError, match=message):
        list(Reader(Dataset(photos).with_fields(**fields), 4, fields=fields.keys()))


def test_a_group_keeps_its_side(latents, tmp_path):
    def sides(dataset):
        halves = dataset.split(0.6, groups=dataset.column("patient"))
        assert sum(map(len, halves)) == len(dataset)
        return [set(half.column("patient").tolist()) for half in halves]

    train, val = sides(Dataset(latents))
    assert train and val and not train & val
    shutil.copytree(latents, tmp_path, dirs_exist_ok=True)
    pack(rows(range(COUNT, 2 * COUNT)), tmp_path, workers=0, append=True)
    for later in Dataset(tmp_path), Dataset(tmp_path).select(np.arange(70, 0, -3)):
        later_train, later_val = sides(later)
        assert not (later_train & val or later_val & train or later_train & later_val)


def test_a_groups_lot_is_fixed_by_its_value():
    def lots(values):
        return group_share(values, 0.5, 7).tolist()

    assert abs(np.mean(group_share(range(4000), 0.9, 1)) - 0.9) < 0.02
    assert lots(range(32)) == lots(np.arange(32.0)) == lots(np.arange(32, dtype=np.uint8))
    pairs = [(i, i + 1) for i in range(32)]
    assert lots(pairs) == lots(np.array(pairs)) != lots(range(32))
    days = [datetime.date(2020, 1, day) for day in range(1, 30)]
    assert lots(days) == lots(np.array(days, "M8[ns]"))
    values = [0, 1, 2, 2.5, "a", "é", b"a", ("a", 1), frozenset("abc"), days[0], -7, "7"]
    assert "".join(map(str, map(int, lots(values)))) == "101000010110"


@pytest.mark.parametrize("missing", [None, np.nan, "", object(), ("a", None)])
def test_a_sample_needs_a_group(latents, missing):
    with pytest.raises(UsageError, match=r"for sample 2 \('k2'\)"):
        Dataset(latents).split(0.5, groups=["a", "b", missing] + ["c"] * (COUNT - 3))


def test_groups_that_cannot_do(latents):
    with pytest.raises(UsageError, match="exclude each other"):
        Dataset(latents).split(0.5, groups=range(COUNT), stratify=True)
    with pytest.raises(UsageError, match="a value for each of the 40"):
        Dataset(latents).split(0.5, groups="patient")
    with pytest.warns(match="one side"):
        Dataset(latents).split(0.5, groups=[1] * COUNT)
