"""Reader(crop=Buckets(...))."""

import itertools
import json
import math
import pickle

import numpy as np
import pytest
from support.pictures import write_dataset

from shardkit import Buckets, Dataset, Reader, ShardkitWarning, UsageError, bucket_shapes
from shardkit.reading.fetch import Fetcher

SHAPES = [(32, 32), (24, 40), (40, 24), (16, 64)]
COUNT = 400


def size(number):
    """Width and height. Two samples are very wide."""
    return (160, 40) if number in (7, 333) else (40 + number * 7 % 41, 40 + number * 11 % 37)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), [150, 250], size, captions=True)


def nearest(number):
    width, height = size(number)
    return min(SHAPES, key=lambda shape: abs(math.log(shape[1] / shape[0] * height / width)))


def read(data, batch_size=8, **options):
    crop = Buckets(SHAPES, flip=True, random=True)
    defaults = {"crop": crop, "shuffle": True, "seed": 0, "fields": "txt"}
    return Reader(data, batch_size, **defaults | options)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("buffer_bytes", [60_000, 400_000, 1 << 26])
def test_each_sample_comes_once_in_its_nearest_shape(data, shuffle, buffer_bytes):
    with read(data, 500) as whole:
        pictures = {i: image for b in whole for i, image in zip(b.indices, b.images, strict=True)}
    seen = []
    for rank in range(3):
        with read(data, shuffle=shuffle, buffer_bytes=buffer_bytes, rank=rank, world_size=3) as it:
            steps, batches = len(it), []
            for batch in it:
                batches.append(batch)
                assert it.stats()["buffer_used_bytes"] <= buffer_bytes
        assert len(batches) == steps == 18
        for batch in batches:
            assert {nearest(number) for number in batch.indices} == {batch.images.shape[2:]}
            assert batch.fields["txt"] == [b"caption %d" % number for number in batch.indices]
            assert np.array_equal(batch.images, [pictures[number] for number in batch.indices])
            seen += batch.indices.tolist()
    assert sorted(seen) == list(range(COUNT))


def test_samples_that_wait_for_their_batch_are_not_read_again(data, monkeypatch):
    fetch, windows = Fetcher.fetch, []

    def noting(self, window, *others, **options):
        windows.append(window)
        return fetch(self, window, *others, **options)

    monkeypatch.setattr(Fetcher, "fetch", noting)
    with read(data, 4, buffer_bytes=400_000, page_cache="drop") as reader:  # none come early
        list(reader)
    reads = [window.samples.tolist() for window in windows if window.epoch == 0]
    assert len(reads) > 10 and sorted(itertools.chain(*reads)) == list(range(COUNT))
    # Apart from those of each bucket's last batch, samples are read with their neighbours.
    alone = [n for each in reads for n in each if n - 1 not in each and n + 1 not in each]
    assert len(alone) < 40


@pytest.mark.parametrize("random", [False, True])
def test_nothing_is_stretched(data, random):
    with read(data, crop=Buckets(SHAPES, random=random)) as reader:
        shifts = []
        for batch in reader:
            boxes, shape = batch.crop_boxes, np.array(batch.images.shape[2:])
            spare = batch.original_sizes - boxes[:, 2:]
            assert (spare > -1e-3).all() and (spare.min(axis=1) < 1e-3).all()
            zoom = shape / boxes[:, 2:]
            stretch = (zoom - zoom[:, ::-1]) * batch.original_sizes  # in delivered pixels
            assert (abs(stretch).min(axis=1) <= 0.501).all() and (abs(stretch) < 2).all()
            shifts += (abs(boxes[:, :2] - spare / 2) * zoom).max(axis=1).tolist()
    assert (max(shifts) > 0.51) == random


def test_resuming_on_the_same_and_on_other_ranks(data):
    blend = (Dataset(data) + Dataset(data).select(slice(50))).weighted(1.5)
    seen, rest = [], []
    for rank in range(2):
        with read(blend, rank=rank, world_size=2, buffer_bytes=300_000) as reader:
            batches = iter(reader)
            seen += [next(batches).indices for _ in range(11)]
            state = json.loads(json.dumps(reader.state_dict()))
            again = pickle.loads(pickle.dumps(reader))
            again.load_state_dict(state)
            for ours, theirs in zip(again, batches, strict=True):
                assert np.array_equal(ours.images, theirs.images)
    for rank in range(3):
        with read(blend, 5, rank=rank, world_size=3) as reader:
            reader.load_state_dict(state)
            rest.append([batch.indices for batch in reader])
    assert len({len(each) for each in rest}) == 1
    counts = np.bincount(np.concatenate([*seen, *itertools.chain(*rest)]))
    assert counts.sum() == 675 and set(counts) == {1, 2}
    with pytest.raises(UsageError, match="other buckets"):
        read(blend, crop=Buckets(SHAPES[:2])).load_state_dict(state)


def test_drop_last_says_what_it_leaves_out(data):
    with pytest.warns(ShardkitWarning, match="each epoch leaves out") as warned:
        reader = read(data, drop_last=True)
    with reader:
        census = {each["shape"]: each for each in reader.stats()["buckets"]}
        seen = [number for batch in reader for number in batch.indices]
    assert len(seen) == 8 * len(reader)
    assert f"leaves out {COUNT - len(seen)} of {COUNT}" in str(warned[0].message)
    for shape, each in census.items():
        joined = {shape, (16, 64)} if shape == (24, 40) else {shape}
        members = {number for number in range(COUNT) if nearest(number) in joined}
        assert (each["samples"], each["left_out"]) == (len(members), len(members - set(seen)))


@pytest.mark.filterwarnings("ignore:With drop_last")
@pytest.mark.parametrize(("batch_size", "world_size"), [(8, 1), (100, 2), (150, 1)])
def test_with_drop_last_every_picture_can_come(data, batch_size, world_size):
    seen, options = set(), {"drop_last": True, "world_size": world_size, "fields": ()}
    for rank in range(world_size):
        with read(data, batch_size, rank=rank, **options) as reader:
            for batch in reader.steps(max(len(reader) * 3, 30)):
                seen.update(batch.indices.tolist())
                zoom = batch.images.shape[2:] / batch.crop_boxes[:, 2:]
                assert np.allclose(zoom[:, 0], zoom[:, 1], rtol=0.05)
    assert len(seen) == COUNT


def test_a_transform_gets_batches_of_one_shape(data):
    with read(data, 64, transform=np.array, threads=1) as reader:
        assert {batch.images.shape[1:3] for batch in reader} == set(SHAPES)


def test_the_usual_list():
    shapes = bucket_shapes(1024 * 1024, 64)
    usual = {(1024, 1024), (896, 1152), (832, 1216), (768, 1344), (640, 1536), (512, 2048)}
    assert usual <= set(shapes) == {shape[::-1] for shape in shapes}
    assert all(h % 64 == w % 64 == 0 and 0.85 < h * w / 2**20 <= 1 for h, w in shapes)
    assert Buckets(shapes).shapes == tuple(shapes)
    assert bucket_shapes(1024 * 1024, 64, max_ratio=1) == [(1024, 1024)]


def test_mistakes_are_named(data):
    for make, message in [
        (lambda: Buckets((512, 512)), "pairs of height and width"),
        (lambda: Buckets([(512, 512), (1024, 1024)]), "one aspect ratio"),
        (lambda: bucket_shapes(1024, 64), "number of pixels"),
        (lambda: read(data, buffer_bytes=20_000), "too small"),
        (
            lambda: read(data, crop=None, views=[Buckets(SHAPES), Buckets(SHAPES[:2])]),
            "same shapes",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            make()
    with pytest.warns(ShardkitWarning, match="larger --size"):
        read(data, crop=Buckets([(512, 512)]))
