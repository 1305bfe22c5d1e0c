"""A dataset that is replaced once it is open gives the old data or a DataError, never a mixture."""

import dataclasses
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
from support.pictures import write_folder
from support.servers import Front, files, s3_server

from shardkit import DataError, Dataset, Reader, pack
from shardkit.format import index as index_module
from shardkit.format.manifest import read_manifest
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore, cache

COUNT = 60


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two datasets that differ only in their labels: every size and position is the same."""
    root = tmp_path_factory.mktemp("twins")
    write_folder(root / "source", COUNT, (24, 24))
    for name, order in ("old", "012"), ("new", "120"):
        (root / "classes.txt").write_text("".join(f"class{digit}\n" for digit in order))
        pack(
            root / "source", root / name, classes=root / "classes.txt", shard_size="40KB", workers=0
        )
    return root / "old", root / "new"


@pytest.fixture(scope="module")
def buckets():
    with s3_server() as make:
        yield make


@pytest.fixture(params=["renamed", "rewritten", "s3", "s3 cached", "http", "http cached"])
def place(request, twins, tmp_path, monkeypatch):
    """How to open the old dataset, and a function that puts a folder's files in its place."""
    monkeypatch.setattr(cache, "BLOCK_BYTES", 512)
    options = {"cache_dir": tmp_path / "cache"} if "cached" in request.param else {}
    folder = shutil.copytree(twins[0], tmp_path / "set")

    def put(source):
        if request.param == "renamed":
            shutil.rmtree(folder)
        shutil.copytree(source, folder, dirs_exist_ok=True)  # with the source's times

    if "s3" in request.param:
        bucket = request.getfixturevalue("buckets")()
        url, options["storage_options"] = bucket.upload(folder, "set"), bucket.options
        yield lambda: Dataset(url, **options), lambda source: bucket.upload(source, "set")
    elif "http" in request.param:
        with Front(files(tmp_path)) as front:
            yield lambda: Dataset(f"{front.url}/set", **options), put
    else:
        yield lambda: Dataset(folder), put


@pytest.mark.lengthy
def test_a_running_reader_delivers_no_new_label(twins, place):
    (open_dataset, put), truth = place, Dataset(twins[0]).targets
    with Reader(open_dataset(), 2, buffer_bytes=20_000) as reader:
        batches = iter(reader)
        next(batches)
        put(twins[1])
        with pytest.raises(DataError):  # which one depends on when the reader meets the change
            for batch in batches:
                assert batch.labels.tolist() == [truth[number] for number in batch.indices]


def test_a_dataset_and_its_pickle_refuse_the_new_and_take_the_old_again(twins, place):
    (open_dataset, put), truth = place, list(Dataset(twins[0]))
    dataset = open_dataset()
    pickled = pickle.dumps(dataset)
    put(twins[1])
    for each in dataset, pickle.loads(pickled):
        reads = [lambda d: d[30], list, lambda d: d.targets]
        if index_of(each).store.keeps_copies:  # it has had the whole index since the opening
            assert reads.pop()(each) == [sample.label for sample in truth]
        for read in reads:
            with pytest.raises(DataError, match="replaced since it was opened"):
                read(each)
    assert list(open_dataset()) == list(Dataset(twins[1]))
    put(twins[0])
    assert list(dataset) == list(pickle.loads(pickled)) == list(open_dataset()) == truth


def test_a_buckets_index_is_told_by_its_own_version(twins, buckets):
    """As when a tool that copies in alphabetical order has not reached the manifest yet."""
    bucket = buckets()
    dataset = Dataset(bucket.upload(twins[0], "set"), storage_options=bucket.options)
    bucket.fs.pipe_file(f"{bucket.name}/set/index.bin", (twins[1] / "index.bin").read_bytes())
    with pytest.raises(DataError, match="replaced since it was opened"):
        list(dataset.targets)


def test_a_forked_dataset(twins, tmp_path):
    dataset = Dataset(shutil.copytree(twins[0], tmp_path / "set"))
    shutil.copytree(twins[1], tmp_path / "set", dirs_exist_ok=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            dataset[30]
        except DataError:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_dataset_of_the_release(twins, tmp_path):
    stored = Path(__file__).parents[1] / "golden/v1"
    dataset = Dataset(shutil.copytree(stored, tmp_path / "set"))
    shutil.copytree(twins[1], tmp_path / "set", dirs_exist_ok=True)
    with pytest.raises(DataError, match="replaced since it was opened"):
        dataset[0]


def test_replaced_between_reading_the_manifest_and_the_index(twins, place, monkeypatch):
    (open_dataset, put), load = place, index_module.load_dataset
    monkeypatch.setattr(index_module, "load_dataset", lambda *a: (load(*a), put(twins[1]))[0])
    with pytest.raises(DataError, match="replaced since it was opened"):
        open_dataset()


def test_files_count_one_by_one_so_a_new_manifest_stops_nothing(twins, tmp_path):
    folder = shutil.copytree(twins[0], tmp_path / "set")
    dataset, manifest = Dataset(folder), read_manifest(LocalStore(folder))
    (folder / "manifest.json").write_bytes(dataclasses.replace(manifest, skipped=1).encode())
    (folder / "index.bin").touch()
    assert list(dataset) == list(Dataset(twins[0]))


@pytest.mark.parametrize("is_large", [False, True])
def test_the_old_manifest_with_the_new_index_does_not_open(
    twins, place, tmp_path, monkeypatch, is_large
):
    open_dataset, put = place
    if is_large:
        monkeypatch.setattr(index_module, "_HASHED_AT_OPENING", 0)
    mixed = shutil.copytree(twins[1], tmp_path / "mixed")
    shutil.copy(twins[0] / "manifest.json", mixed)
    put(mixed)
    with pytest.raises(DataError, match="not the index that the manifest describes"):
        open_dataset()
