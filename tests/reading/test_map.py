"""`map` sees each whole sample in the workers."""

import random

import numpy as np
import pytest
from PIL import Image
from support import servers
from support.annotated import scene, write_scenes
from support.simulated_gpu import simulate

from shardkit import (
    IMAGENET,
    CenterCrop,
    DataError,
    Dataset,
    Reader,
    ShardkitError,
    UsageError,
    pack,
)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("map") / "data", 12)


def read(dataset, function, batch_size=5, **options):
    with Reader(dataset, batch_size, map=function, **{"seed": 0, "threads": 1, **options}) as it:
        return list(it)


def summary(sample):
    values = sample.index, sample.key, np.asarray(sample.label).tolist(), sample.shard
    return repr((*values, sample.fields, sample.encoded, sample.image().sum()))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": "full"}, {"sampler": [3, 0, 3]}], ids=str
)
def test_it_sees_what_the_dataset_gives(tmp_path, options):
    other = [{**scene(n, 40, 40), "label": "dcba"[n]} for n in range(4)]
    pack(other[:2], tmp_path / "first", workers=0)
    pack(other, tmp_path / "second", workers=0)
    joined = Dataset(tmp_path / "first") + Dataset(tmp_path / "second").select([3, 0, 2])
    for dataset in (joined, joined.with_labels(np.arange(10.0).reshape(5, 2))):
        batches = read(dataset, summary, **options)
        assert sum(len(each.images) for each in batches) == len(options.get("sampler", dataset))
        for batch in batches:
            assert batch.images == [summary(dataset[number]) for number in batch.indices]


def test_a_dataset_on_a_server(scenes):
    with servers.Front(servers.files(scenes.parent)) as front:
        dataset = Dataset(f"{front.url}/data")
        (batch,) = read(dataset, lambda sample: sample.key, 12)
    assert batch.images == [f"scene-{number}" for number in range(12)]


def test_results_are_collated_and_nothing_is_decoded_unasked(scenes, monkeypatch):
    monkeypatch.setattr("shardkit.reading.contents.samples.decode_rgb", None)
    monkeypatch.setattr("shardkit.reading.decode.pool.DecodePool.decode", None)
    batch = read(scenes, lambda s: {"n": s.index, "text": np.frombuffer(s.fields["txt"], "u1")})[0]
    assert batch.images["n"].tolist() == batch.indices.tolist() == [0, 1, 2, 3, 4]
    assert bytes(batch.images["text"][3]) == b"scene 3"
    assert batch.labels.tolist() == [0, 1, 2, 3, 0]


def test_normalize_applies_to_its_pil_images(scenes):
    def corner(sample):
        return Image.fromarray(sample.image()[:8, :8])

    plain, normal = (read(scenes, corner, normalize=each)[0].images for each in (None, IMAGENET))
    mean, std = np.reshape(IMAGENET, (2, 3, 1, 1))
    np.testing.assert_allclose(normal, (plain / 255 - mean) / std, atol=1e-5)
    with pytest.raises(ShardkitError, match="apply to PIL images"):
        read(scenes, lambda sample: sample.image(), normalize=IMAGENET)


def test_draws_depend_on_the_sample_alone(scenes, monkeypatch):
    own = np.random.default_rng()

    def draws(**options):
        batches = read(scenes, lambda _: np.array([random.random(), own.random()]), **options)
        return {n: tuple(row) for b in batches for n, row in zip(b.indices, b.images, strict=True)}

    first = draws()
    assert len({value for row in first.values() for value in row}) == 24
    assert first != draws(seed=1)
    assert first == draws(threads=2, shuffle=True, batch_size=3)
    monkeypatch.setenv("SHARDKIT_START_METHOD", "spawn")
    assert first == draws()


def test_an_error_names_the_sample(scenes):
    with pytest.raises(ShardkitError, match=r"`map` failed on sample 7 \('scene-7'\)") as caught:
        read(scenes, lambda sample: 1 / (sample.index - 7))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_damaged_sample_never_reaches_it(tmp_path):
    data = write_scenes(tmp_path / "data", 4)
    (shard,) = data.glob("*.tar")
    shard.write_bytes(shard.read_bytes().replace(b"scene 2", b"scene X"))
    with pytest.raises(DataError, match=r"sample 2 \('scene-2'\).*checksum"):
        read(data, lambda sample: int(sample.fields["txt"][-1:]))


def test_an_empty_batch_has_the_form_of_the_others(scenes):
    def function(sample):
        return {"corner": sample.image()[:4, :4], "key": sample.key}

    with simulate() as cuda:
        dataset = Dataset(scenes).select([3])
        (empty,) = read(dataset, function, rank=1, world_size=2, device="cuda")
        (full,) = read(dataset, function, rank=0, world_size=2, device="cuda")
        cuda.synchronize()
        empty, full = sorted((empty, full), key=lambda batch: len(batch.indices))
        assert (empty.images["corner"].shape, empty.images["key"]) == ((0, 4, 4, 3), [])
        assert np.array_equal(full.images["corner"][0], dataset[0].image()[:4, :4])


def test_arrays_and_given_values_without_images(tmp_path):
    pack(
        ({"latent": np.full((2, 3), n, np.float16)} for n in range(6)),
        tmp_path / "data",
        workers=0,
        shuffle=False,
    )
    dataset = Dataset(tmp_path / "data").with_fields(weight=np.arange(6.0)).select([4, 1, 5])

    def function(sample):
        return sample.array("latent"), sample.array("weight")

    (batch,) = read(dataset, function, fields=("latent",))
    latents, weights = batch.images
    assert latents.dtype == np.float16 and np.array_equal(latents, batch.fields["latent"])
    assert weights.tolist() == latents[:, 0, 0].tolist() == [4, 1, 5]
    with pytest.raises(UsageError, match=r"^Cannot take value 2 of `txt`, for sample 5 "):
        read(dataset.with_fields(txt=["a", "b", object()]), function)


def test_a_new_dataset_reaches_the_workers(scenes):
    with Reader(scenes, 12, map=lambda sample: sample.label, threads=1) as reader:
        assert [batch.images.sum() for batch in reader] == [18]
        reader.dataset = reader.dataset.with_labels(np.full(12, 5))
        assert [batch.images.sum() for batch in reader] == [60]
        with pytest.raises(UsageError, match="`crop` cannot apply"):
            reader.crop = CenterCrop(8)


@pytest.mark.parametrize(
    "option",
    [
        {"crop": CenterCrop(8)},
        {"augment": [CenterCrop(8)]},
        {"views": [[CenterCrop(8)]]},
        {"transform": np.asarray},
        {"masks": True},
        {"boxes": True},
        {"paired": "hr"},
        {"channels": 1},
        {"images": False},
        {"layout": "NHWC"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_apply_is_refused(scenes, option):
    with pytest.raises(UsageError, match=f"`map`.*`{next(iter(option))}`"):
        Reader(scenes, 4, map=summary, **option)
