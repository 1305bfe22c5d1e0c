"""Damage reaches the loop as a DataError that names the shard and the sample."""

import errno
import os
import threading

import numpy as np
import pytest
from support.pictures import write_dataset

from shardkit import CenterCrop, DataError, Dataset, Reader, ShardkitWarning
from shardkit.format.record import RECORD
from shardkit.reading import pipeline
from shardkit.storage import LocalStore

SHARD = "shard-000002.tar"  # samples 41 to 77


def read_all(folder):
    with Reader(
        folder, 8, shuffle=True, seed=0, crop=CenterCrop(8), fields=["cls"], buffer_bytes=99_000
    ) as reader:
        return list(reader)


both_ways = pytest.mark.parametrize("read", [read_all, lambda folder: list(Dataset(folder))])


def records(folder):
    return np.fromfile(folder / "index.bin", RECORD, 103)


def flip(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


@both_ways
@pytest.mark.parametrize(
    "within", [3, 130, 600, -1536, -1], ids=["name", "size", "image", "label", "padding"]
)
def test_a_flipped_byte_in_a_sample(copy, read, within):
    record = records(copy)[50]
    flip(copy / SHARD, int(record["offset"]) + within % int(record["size"]))
    with pytest.raises(DataError, match=rf"sample 50 \('class0/50.jpg'\) in shard .*{SHARD}"):
        read(copy)


def test_a_flipped_byte_on_the_pillow_path(tmp_path):
    flip(write_dataset(tmp_path, [4], extension="webp") / "shard-000000.tar", 550)
    with pytest.raises(DataError, match=r"sample 0 .*shard-000000.tar.*checksum"):
        read_all(tmp_path)


@both_ways
def test_every_flipped_byte_of_an_index_entry(copy, read):
    for offset in range(50 * RECORD.itemsize, 51 * RECORD.itemsize):
        flip(copy / "index.bin", offset, 0x80)
        with pytest.raises(DataError, match=f"index.bin is damaged.*sample 50 in shard {SHARD}"):
            read(copy)
        flip(copy / "index.bin", offset, 0x80)


def test_damaged_marks_names_and_length_of_the_index(copy):
    flip(copy / "index.bin", -1)
    with pytest.raises(DataError, match="name of sample 102"):
        Dataset(copy)[102]
    flip(copy / "index.bin", 103 * RECORD.itemsize + 40)
    with pytest.raises(DataError, match="table of positions"):
        Reader(copy, 4)
    os.truncate(copy / "index.bin", 1000)
    with pytest.raises(DataError, match="it has 1,000 bytes"):
        Dataset(copy)


@both_ways
def test_a_shard_cut_between_samples(copy, read):
    os.truncate(copy / SHARD, records(copy)[60]["offset"])
    with pytest.raises(DataError, match=f"sample 60 .*{SHARD}.*cut short"):
        read(copy)


def test_a_shard_cut_while_it_is_being_read(copy):
    batches = iter(Reader(copy, 1, buffer_bytes=20_000))
    next(batches)
    os.truncate(copy / SHARD, int(records(copy)[60]["offset"]) + 100)
    with pytest.raises(DataError, match=f"sample 60 .*{SHARD}.*cut short"):
        list(batches)


def test_a_missing_shard_fails_the_first_step(copy):
    (copy / SHARD).unlink()
    with pytest.raises(DataError, match=f"sample 41 .*{SHARD}.*missing"):
        next(iter(Reader(copy, 1, buffer_bytes=20_000)))


@both_ways
def test_swapped_shards_of_one_size(tmp_path, read):
    first, second = sorted(write_dataset(tmp_path, [4, 4], size=(8, 8)).glob("*.tar"))
    contents = first.read_bytes(), second.read_bytes()
    assert len(contents[0]) == len(contents[1])
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    with pytest.raises(DataError, match=r"sample \d .*shard-00000\d.tar.*checksum"):
        read(tmp_path)


def test_a_read_error_is_reported_and_the_pass_can_be_tried_again(uneven, monkeypatch):
    stream_into = LocalStore.stream_into

    def failing(self, name, *args, **options):
        if name == SHARD:
            raise OSError(errno.EIO, "Input/output error")
        stream_into(self, name, *args, **options)

    reader = Reader(uneven, 8, page_cache="drop")
    with (
        monkeypatch.context() as patch,
        pytest.raises(DataError, match=f"sample 41 .*{SHARD}: Input/output"),
    ):
        patch.setattr(LocalStore, "stream_into", failing)
        list(reader)
    assert len(list(reader)) == 13


def test_a_stuck_read_says_so_and_then_fails(uneven, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(LocalStore, "stream_into", lambda *args, **options: released.wait(60))
    monkeypatch.setattr(pipeline, "_SLOW_READ_SECONDS", 1)
    with (
        pytest.warns(ShardkitWarning, match="shard-000000.tar.*still waiting"),
        pytest.raises(DataError, match=r"shard-000000\.tar.*stuck"),
    ):
        list(Reader(uneven, 8, timeout=2, page_cache="drop"))
    released.set()


def test_a_stuck_read_of_the_index_fails_too(uneven, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(LocalStore, "prefetch", lambda *args: released.wait(60))
    with pytest.raises(DataError, match=r"index\.bin has been stuck"):
        list(Reader(uneven, 8, timeout=1))
    released.set()


def test_an_edited_class_name(copy):
    path = copy / "manifest.json"
    path.write_text(path.read_text().replace("class3", "class4"))
    with pytest.raises(DataError, match=r"manifest\.json is damaged: its checksum"):
        Dataset(copy)
