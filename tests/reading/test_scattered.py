"""Readers whose samples lie scattered: a perfect shuffle, sorted data, and ordered selections."""

import os
import time

import numpy as np
import pytest
from support.pictures import picture, write_dataset
from support.servers import Front, files

from shardkit import (
    Buckets,
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    ShardkitWarning,
    UsageError,
    pack,
)
from shardkit.reading import fetch, memory
from shardkit.storage import LocalStore, _pieces, scattered


def read(dataset, batch_size=12, **options):
    defaults = {"shuffle": "full", "seed": 0, "crop": RandomResizedCrop(8), "fields": "txt"}
    with Reader(dataset, batch_size, **defaults | options) as reader:
        return [
            list(zip(b.indices.tolist(), b.fields["txt"], map(bytes, b.images), strict=True))
            for b in reader
        ]


def joined(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("buffer_bytes", [40_000, 1 << 26])
@pytest.mark.parametrize("page_cache", ["keep", "drop"])
def test_the_same_samples_and_crops_on_any_number_of_ranks(uneven, buffer_bytes, page_cache):
    options = {"buffer_bytes": buffer_bytes, "page_cache": page_cache, "world_size": 3}
    ranks = [read(uneven, 4, rank=rank, **options) for rank in range(3)]
    assert [joined(step) for step in zip(*ranks, strict=True)] == read(uneven)
    assert sorted(joined(read(uneven))) == joined(read(uneven, shuffle=False))


def test_a_server_and_a_build_without_c_give_the_same(uneven, monkeypatch, tmp_path):
    expected = read(uneven)
    with Front(files(uneven.parent)) as front:
        front.delay = 0.01
        monkeypatch.setattr(fetch, "_SCATTERED_GAP", 0)
        assert read(f"{front.url}/{uneven.name}") == expected and front.most_active > 4
        assert read(f"{front.url}/{uneven.name}", cache_dir=tmp_path) == expected
    monkeypatch.setattr(scattered, "_BUILT", False)
    assert read(uneven) == expected


def test_a_hard_disk_is_read_in_turn_and_in_order_and_the_stats_blame_seeks(uneven, monkeypatch):
    calls = []

    def noting(paths, pieces, *others):
        calls.append([(paths[file], offset) for file, offset, _, _ in pieces.tolist()])
        time.sleep(0.05)
        return scattered.read_pieces(paths, pieces, *others)

    monkeypatch.setattr(fetch, "read_pieces", noting)
    monkeypatch.setattr(LocalStore, "may_seek", lambda self, name: True)
    options = {"buffer_bytes": 200_000, "page_cache": "drop", "crop": RandomResizedCrop(8)}
    with Reader(uneven, 12, shuffle="full", **options) as reader:
        list(reader)
        stats = reader.stats()
    assert stats["bottleneck"] == "seeks" and stats["seeks_per_s"] > 0
    assert len(calls) > 3 and all(each == sorted(each) for each in calls)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        (
            "shard-000001.tar",
            lambda path: path.write_bytes(bytes(path.stat().st_size)),
            "sample 40",
        ),
        ("shard-000002.tar", lambda path: os.truncate(path, 9000), "shard-000002.*cut short"),
        ("shard-000003.tar", os.unlink, "shard-000003.*missing"),
        ("index.bin", lambda path: os.pwrite(os.open(path, os.O_WRONLY), b"x", 570), "sample 10"),
    ],
)
def test_damage_is_named(copy, name, harm, message):
    harm(copy / name)
    with pytest.raises(DataError, match=message):
        read(copy)


def test_another_dataset_in_its_place_is_refused(copy, tmp_path):
    reader = Reader(copy, 8, shuffle="full", crop=RandomResizedCrop(8))
    for path in write_dataset(tmp_path / "other", [40, 1, 37, 25], size=(30, 30)).iterdir():
        path.replace(copy / path.name)
    with reader, pytest.raises(DataError, match="replaced"):
        list(reader)


def test_many_pieces_straight_from_the_disk_also_after_a_fork(uneven):
    paths, out = sorted(uneven.glob("*.tar"))[::2], memory.allocate(300 * 512)
    pieces = np.array([[n // 150, n % 150 * 512, 512, (299 - n) * 512] for n in range(300)])
    blocks = np.concatenate([np.fromfile(path, np.uint8, 150 * 512) for path in paths])

    def is_read():
        misses = scattered.read_pieces(list(map(str, paths)), pieces, out, keep_cached=False)
        return misses == 300 and np.array_equal(out.reshape(300, -1)[::-1].ravel(), blocks)

    assert is_read()
    if not (child := os.fork()):
        os._exit(not is_read())
    assert os.waitpid(child, 0)[1] == 0


def test_pieces_are_checked(uneven):
    path, out = uneven / "shard-000000.tar", np.zeros(9000, np.uint8)

    def call(*piece, keep=True):
        return _pieces.read(
            (bytes(path),), np.array(piece, np.int64).tobytes(), out, keep, not keep
        )

    assert call(0, 700, 8000, 1000, keep=False) == 1
    assert out[1000:].tobytes() == path.read_bytes()[700:8700]
    assert call(0, path.stat().st_size - 5, 6, 0) == -1
    for piece in (1, 0, 1, 0), (0, -1, 1, 0), (0, 0, 0, 0), (0, 0, 2, 8999), (0, 0, 1, -1):
        with pytest.raises(ValueError, match="outside"):
            call(*piece)


@pytest.mark.parametrize("run", [10, 100])
def test_sorted_data_is_mixed_as_by_a_perfect_shuffle(tmp_path, run):
    rows = ((picture(2, 2, i % 7), i // run) for i in range(2000))
    pack(rows, tmp_path / "out", shuffle=False, workers=0)

    def classes(**options):
        with Reader(tmp_path / "out", 64, drop_last=True, seed=0, **options) as reader:
            return np.mean([len(set(batch.labels.tolist())) for batch in reader])

    with pytest.warns(ShardkitWarning, match="sorted by class.*Pack it"):
        found = classes(shuffle=True, buffer_bytes=400_000)
    assert found > 0.95 * classes(shuffle=True)


def test_unshuffled_data_without_labels_is_warned_of(tmp_path):
    pack([{"image": picture(8, 8, i)} for i in range(40)], tmp_path / "a", shuffle=False, workers=0)
    with pytest.warns(ShardkitWarning, match='no labels to tell.*shuffle="full"'):
        Reader(tmp_path / "a", 4, shuffle=True, buffer_bytes=50_000)


@pytest.mark.parametrize("weights", [1, np.arange(60) % 3])
def test_an_unshuffled_selection_comes_in_the_order_asked_for(uneven, weights):
    numbers = np.random.default_rng(0).permutation(103)[:60]
    chosen = Dataset(uneven).select(numbers).weighted(weights)
    ranks = [joined(read(chosen, 7, shuffle=False, rank=r, world_size=2)) for r in range(2)]
    expected = [(i, b"caption %d" % numbers[i]) for i in np.arange(60).repeat(weights)]
    assert [sample[:2] for sample in joined(ranks)] == expected
    other = Dataset(uneven).select(numbers[::-1]).weighted(np.flip(weights))
    with pytest.raises(UsageError, match="another order"):
        Reader(other, 7).load_state_dict(Reader(chosen, 7).state_dict())


def test_buckets_under_a_perfect_shuffle(uneven):
    options = {"crop": Buckets([(8, 8), (6, 10), (10, 6)]), "buffer_bytes": 100_000}
    found = joined(read(uneven, 5, **options))
    assert sorted(found) == sorted(joined(read(uneven, 5, shuffle=True, **options)))


def test_a_shuffle_that_does_not_exist_is_refused(uneven):
    with pytest.raises(UsageError, match='True, False or "full"'):
        Reader(uneven, 4, shuffle="Full")
