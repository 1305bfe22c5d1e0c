"""Damage reaches the loop as a DataError that names the shard and the sample."""

import errno
import json
import os
import threading

import numpy as np
import pytest
from fuzzing import EXAMPLES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pictures import write_dataset

from shardkit import CenterCrop, DataError, Dataset, Reader, ShardkitWarning
from shardkit.format import manifest
from shardkit.format.record import RECORD, seals
from shardkit.reading import pipeline
from shardkit.storage import LocalStore

SHARD = "shard-000002.tar"  # samples 41 to 77
FIXTURE_IS_RESTORED = [HealthCheck.function_scoped_fixture]


def read_all(folder):
    with Reader(
        folder, 8, shuffle=True, crop=CenterCrop(8), fields=["cls"], buffer_bytes=99_000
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
    os.truncate(copy / SHARD, records(copy)[60]["offset"] + 100)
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

    reader = Reader(uneven, 8)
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
        list(Reader(uneven, 8, timeout=2))
    released.set()


def test_a_stuck_read_of_the_index_fails_too(uneven, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(LocalStore, "prefetch", lambda *args: released.wait(60))
    with pytest.raises(DataError, match=r"index\.bin has been stuck"):
        list(Reader(uneven, 8, timeout=1))
    released.set()


def rewrite_manifest(folder, change):
    """As a forger would: with a checksum that matches."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    change(body)
    (folder / "manifest.json").write_text(
        json.dumps({**body, "checksum": manifest._checksum(body)})
    )


def test_a_newer_format_asks_for_an_upgrade(copy):
    rewrite_manifest(copy, lambda body: body.update(version=2))
    with pytest.raises(DataError, match=r"format version 2.*Upgrade shardkit"):
        Dataset(copy)


@pytest.mark.parametrize("name", ["../x.tar", "/x.tar", "..", "a\\b.tar", "s3://b/x.tar"])
def test_a_manifest_names_only_files_in_its_folder(copy, name):
    rewrite_manifest(copy, lambda body: body["shards"][0].update(name=name))
    with pytest.raises(DataError, match="not a file in the dataset's folder"):
        Dataset(copy)


def test_an_edited_class_name(copy):
    path = copy / "manifest.json"
    path.write_text(path.read_text().replace("class3", "class4"))
    with pytest.raises(DataError, match=r"manifest\.json is damaged: its checksum"):
        Dataset(copy)


def reads_or_raises_data_error(folder):
    for read in (
        read_all,
        lambda f: list(Reader(f, 64)),
        lambda f: [s.image() for s in Dataset(f)],
    ):
        try:
            assert len(read(folder)) in (13, 2, 103)
        except DataError as error:
            assert str(folder) in str(error)


numbers = st.integers(0, 70_000) | st.sampled_from([-1, 2**31, 2**32 - 1, 2**40, 2**61, 2**64 - 1])


@pytest.mark.fuzz
@settings(max_examples=EXAMPLES, suppress_health_check=FIXTURE_IS_RESTORED)
@given(st.data())
def test_forged_manifests(uneven, copy, data):
    def change(body):
        target = data.draw(st.sampled_from([body, body["index"], body["shards"][2]]))
        name = data.draw(st.sampled_from(sorted(set(target) - {"fields"})))
        target[name] = data.draw(
            numbers | st.sampled_from([None, "x", "\ud800", [], {}, 0.5, True])
        )

    (copy / "manifest.json").write_bytes((uneven / "manifest.json").read_bytes())
    rewrite_manifest(copy, change)
    reads_or_raises_data_error(copy)


@pytest.mark.fuzz
@settings(max_examples=EXAMPLES, suppress_health_check=FIXTURE_IS_RESTORED)
@given(st.sampled_from([0, 40, 50, 77, 102]), st.sampled_from(RECORD.names), numbers)
def test_forged_index_entries(uneven, copy, sample, column, value):
    forged = records(uneven)
    forged[column][sample] = np.array(value % 2**64, np.uint64).astype(RECORD[column])
    forged["seal"] = seals(forged, 0)
    with open(copy / "index.bin", "r+b") as file:
        file.write(forged.tobytes())
    reads_or_raises_data_error(copy)
