"""Files that were forged to agree with each other give DataError, and cost little memory."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.forging import Forgery
from support.fuzz_targets import CHOICE_BYTES, Targets
from support.fuzzing import EXAMPLES
from support.in_process import shardkit_command
from support.pictures import encode, write_dataset
from support.servers import Front, files

from shardkit import CenterCrop, DataError, Dataset, Reader, ShardkitError, UsageError
from shardkit.format import index, record, tar
from shardkit.reading import memory
from shardkit.reading.dataset import index_of


@pytest.fixture
def forgery(uneven):
    return Forgery(uneven)


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 << 20


@pytest.fixture
def cached(tmp_path):
    """Opens `tmp_path` through a cache, which takes the files' sizes from the manifest."""
    with Front(files(tmp_path)) as server:
        yield lambda: Dataset(server.url, cache_dir=tmp_path / "cache")


def test_a_newer_format_asks_for_an_upgrade(forgery, tmp_path):
    forgery.manifest["version"] = 4
    with pytest.raises(DataError, match=r"format version 4.*Upgrade shardkit"):
        Dataset(forgery.write(tmp_path))


@pytest.mark.parametrize("name", ["../x.tar", "/x.tar", "..", "a\\b.tar", "s3://b/x.tar"])
def test_a_manifest_names_only_files_in_its_folder(forgery, tmp_path, name):
    forgery.shards[0]["name"] = name
    with pytest.raises(DataError, match="not a file in the dataset's folder"):
        Dataset(forgery.write(tmp_path))


def test_a_shard_cannot_borrow_the_checked_size_of_a_namesake(forgery, tmp_path):
    forgery.shards[3].update(name=forgery.shards[0]["name"], size=2**40)
    with pytest.raises(DataError, match="lists a shard twice"):
        Dataset(forgery.write(tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        {"min_width": 0, "max_width": 0, "min_height": 1, "max_height": 1, "max_pixels": 0},
        {"max_width": 65_535, "max_height": 65_535, "max_pixels": 65_535**2},
        dict.fromkeys(["min_width", "max_width", "min_height", "max_height"], 16_384),
        {"max_width": 2**40},
        {"largest_sample": 103},
    ],
)
def test_impossible_image_sizes(forgery, tmp_path, change):
    forgery.summary.update(change)
    with pytest.raises(DataError, match=r"manifest\.json is damaged: its image sizes"):
        Dataset(forgery.write(tmp_path))


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
@pytest.mark.parametrize("samples", [slice(None), slice(1, None)], ids=["stacked", "listed"])
@pytest.mark.parametrize("max_pixels", [None, 10**6])
def test_small_pictures_that_claim_to_be_huge(tmp_path, extension, samples, max_pixels):
    forgery = Forgery(write_dataset(tmp_path, [4], extension=extension))
    forgery.claim_picture(samples, 16_384, 16_384)
    with pytest.raises(DataError, match=r"sample [01] .*size differs"):
        Reader(forgery.seal().write(tmp_path), 4, max_pixels=max_pixels)


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_verify_spends_no_memory_on_a_false_size(tmp_path, little_memory, extension):
    forgery = Forgery(write_dataset(tmp_path, [4], extension=extension))
    forgery.claim_picture(slice(1, None), 16_384, 16_384)
    done = shardkit_command("verify", forgery.seal().write(tmp_path), "--decode", "--json")
    assert (done.code, done.out.count("size differs")) == (1, 3)


def test_a_huge_claim_cannot_hide_behind_a_true_one(forgery, tmp_path):
    forgery.claim_picture(slice(1, None), 16_384, 16_384)
    forgery.summary["largest_sample"] = 0
    with pytest.raises(DataError, match=r"sample 0 .*size differs"):
        Reader(forgery.seal().write(tmp_path), 64)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_large_blank_pictures_are_accepted(tmp_path, monkeypatch, format, orientation):
    monkeypatch.setattr("shardkit.reading.options._TRUSTED_PIXELS", 0)
    exif = Image.Exif()
    exif[0x0112] = orientation
    blank = encode(np.zeros((600, 900), np.uint8), format, exif=exif)
    (tmp_path / "a.tar").write_bytes(tar.header("0.jpg", len(blank)) + blank + bytes(2048))
    assert shardkit_command("index", tmp_path, "--workers=0").code == 0
    with Reader(tmp_path, 1) as reader:
        (batch,) = reader
    assert batch.images.shape[2:] == ((600, 900) if orientation == 1 else (900, 600))
    assert shardkit_command("verify", tmp_path, "--decode").code == 0


def test_a_batch_that_the_system_refuses_is_explained():
    with pytest.raises(ShardkitError, match="Lower `batch_size`"):
        memory.Recycler(2**60, 1).take()


def test_more_samples_than_a_shard_has_room_for(forgery, tmp_path):
    forgery.claim_more(3, samples=10**6)
    with pytest.raises(DataError, match="too small for its samples"):
        Dataset(forgery.seal().write(tmp_path, hole=10**6 * record.RECORD.itemsize))


def test_marks_that_crowd_many_samples_into_few_bytes(forgery, tmp_path):
    forgery.marks["position"][1:40] = np.arange(1, 40)
    with pytest.raises(DataError, match="table of positions"):
        Reader(forgery.seal().write(tmp_path), 4)


def test_marks_outside_their_shard(forgery, tmp_path):
    forgery.claim_more(3, size=2**40)
    forgery.marks["position"][5:-1] += 2**40
    with pytest.raises(DataError, match="table of positions"):
        Reader(forgery.seal().write(tmp_path), 4)


def test_marks_are_read_in_pieces(uneven, forgery, monkeypatch):
    monkeypatch.setattr(index, "_MARKS_PER_READ", 10)
    np.testing.assert_array_equal(index_of(Dataset(uneven)).marks(), forgery.marks)


def test_a_sparse_index_with_countless_marks(forgery, tmp_path, little_memory):
    forgery.summary["marks"] += 1 << 26
    with pytest.raises(DataError, match="table of positions"):
        Reader(forgery.write(tmp_path, hole=index.MARK.itemsize << 26), 4)


def test_a_sparse_index_with_countless_records(forgery, tmp_path, little_memory):
    forgery.claim_more(0, samples=1 << 24, size=1 << 40)
    dataset = Dataset(forgery.seal().write(tmp_path, hole=record.RECORD.itemsize << 24))
    with pytest.raises(DataError, match="entry of sample"):
        len(dataset.targets)


def test_a_false_shard_size_does_not_ask_for_a_larger_buffer(forgery, tmp_path, cached):
    forgery.claim_more(2, size=2**40)
    for dataset in (forgery.seal().write(tmp_path), cached()):
        with pytest.raises(DataError, match=r"shard-000002\.tar.*cut short"):
            Reader(dataset, 4, crop=CenterCrop(8))


def test_a_true_gap_does(forgery, tmp_path):
    forgery.claim_more(2, size=2**30)
    os.truncate(forgery.seal().write(tmp_path) / "shard-000002.tar", forgery.shards[2]["size"])
    with pytest.raises(UsageError, match="the least is 2,147,"):
        Reader(tmp_path, 4)


def test_a_cache_does_not_vouch_for_the_size_of_the_index(forgery, tmp_path, cached):
    forgery.claim_more(3, samples=2**40, size=2**60)
    forgery.seal().write(tmp_path)
    with pytest.raises(DataError, match=r"index\.bin is damaged: it has [\d,]+ bytes, not 61,"):
        cached()


def test_a_cache_does_not_vouch_for_the_size_of_a_sample(forgery, tmp_path, cached, little_memory):
    forgery.records["size"][102] = 2**29
    forgery.claim_more(3, size=2**29)
    forgery.seal().write(tmp_path)
    with pytest.raises(DataError, match=r"sample 102 .*cut short"):
        cached()[102]


def test_a_deeply_nested_origin(forgery, tmp_path, cached):
    forgery.manifest["origin"]["options"] = json.loads("[" * 600 + "]" * 600)
    forgery.write(tmp_path)
    with pytest.raises(DataError, match="nested too deeply"):
        cached()


def test_a_split_name_that_is_no_text(forgery, tmp_path):
    forgery.manifest["origin"]["split"] = ["val"]
    assert shardkit_command("export", forgery.write(tmp_path), "--for=timm").code == 0


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    with Front(files(folder)) as server:
        yield Targets(folder, server.url)


@pytest.mark.fuzz
@pytest.mark.parametrize("parser", ["index", "manifest", "state", "tar"])
@settings(max_examples=EXAMPLES // 3)
@given(st.binary(min_size=CHOICE_BYTES, max_size=CHOICE_BYTES))
def test_mutated_input_is_read_or_refused(targets, parser, choices):
    getattr(targets, parser)(choices)
