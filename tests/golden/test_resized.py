"""The release's datasets of resized pictures, which a later pack must make again to the byte.

`packed` came from `source.tar.gz`, and `grown` is that with `more` appended. `unfinished` is the
first pack, stopped after four pictures. Source i is `picture(132, 30, seed=i)`, and is stored with
a restart marker after each row of 7 MCUs. Never make these files again.
"""

import dataclasses
import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from shardkit import Dataset, ShardkitError, pack
from shardkit.format.manifest import read_manifest
from shardkit.storage import LocalStore

HERE = Path(__file__).parent / "resized"
OPTIONS = {"size": 24, "shard_size": 12_000, "workers": 0}


@pytest.fixture(autouse=True)
def same_libraries():
    """`by-pillow.jpg` was made beside the datasets, without shardkit."""
    resized = Image.open(HERE / "more/a/6.jpg").resize((105, 24), Image.Resampling.BICUBIC)
    resized.save(file := io.BytesIO(), "JPEG", quality=90)
    if file.getvalue() != (HERE / "by-pillow.jpg").read_bytes():
        pytest.skip("these image libraries give other bytes than those that made the datasets")


@pytest.fixture
def source(tmp_path):
    os.utime(path := shutil.copy(HERE / "source.tar.gz", tmp_path), (0, 0))  # as it was then
    return path


def copy_of(name, tmp_path):
    return shutil.copytree(HERE / name, tmp_path / "dest")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_is_packed_already(source, tmp_path):
    dest = copy_of("packed", tmp_path)
    assert pack(source, dest, **OPTIONS).datasets[0].status == "already packed"
    assert files(dest) == files(HERE / "packed")


def test_a_refusal_says_that_the_upgrade_may_be_its_cause(source, tmp_path):
    """Version 0.1 chose JPEG for some sources that are PNG now."""
    with pytest.raises(ShardkitError, match=r"--format was jpeg.*shardkit 0\.1 packed it"):
        pack(source, copy_of("packed", tmp_path), format="png", **OPTIONS)
    pack(source, tmp_path / "new", **OPTIONS)
    with pytest.raises(ShardkitError, match=r"--format was jpeg.*to replace it\.$"):
        pack(source, tmp_path / "new", format="png", **OPTIONS)


@pytest.mark.parametrize("lost", ["shard-000001.tar", "index.bin"])
def test_it_is_repaired(source, tmp_path, lost):
    dest = copy_of("packed", tmp_path)
    (dest / lost).unlink()
    pack(source, dest, repair=True, **OPTIONS)
    assert files(dest) == files(HERE / "packed")


def test_an_unfinished_pack_starts_again(source, tmp_path):
    dest = copy_of("unfinished", tmp_path)
    assert pack(source, dest, **OPTIONS).datasets[0].resumed == 0
    pack(source, tmp_path / "fresh", **OPTIONS)
    assert files(dest) == files(tmp_path / "fresh")


def test_it_grows_as_it_did(tmp_path):
    dest = copy_of("packed", tmp_path)
    pack(HERE / "more", dest, append=True, workers=0)
    ours, stored = (read_manifest(LocalStore(each)) for each in (dest, HERE / "grown"))
    assert ours.origin.pop("joined_appends") == 0
    assert dataclasses.replace(ours, origin=ours.origin | {"grown": True}) == stored
    assert files(dest) | {"manifest.json": b""} == files(HERE / "grown") | {"manifest.json": b""}


def test_both_old_and_new_shards_are_repaired(source, tmp_path):
    dest = copy_of("grown", tmp_path)
    for lost, origin in [
        ("shard-000000.tar", source),
        ("shard-000002.tar", HERE / "more"),
        ("index-1.bin", HERE / "more"),
    ]:
        (dest / lost).unlink()
        pack(origin, dest, repair=True, workers=0)
        assert files(dest) == files(HERE / "grown")


def test_an_append_knows_its_samples_without_their_fingerprints(source, tmp_path):
    dest = copy_of("packed", tmp_path)
    (dest / "fingerprints.bin").unlink()
    (result,) = pack(source, dest, append=True, workers=0).datasets
    assert (result.status, result.changed) == ("nothing new", ())


def test_a_new_pack_has_the_same_pixels(source, tmp_path):
    pack(source, tmp_path / "dest", **OPTIONS)
    old, new = (
        {s.key: s.image() for s in Dataset(each)} for each in (HERE / "packed", tmp_path / "dest")
    )
    assert len(old) == 6
    assert all((old[key] == new[key]).all() for key in old)
