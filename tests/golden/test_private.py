"""A dataset in which the release kept a JPEG's metadata. Never make these files again."""

import shutil
from pathlib import Path

import pytest
from packing.support import contents

from shardkit import Dataset, pack

HERE = Path(__file__).parent / "private"


@pytest.mark.parametrize("lost", ["shard-000000.tar", "index.bin"])
def test_it_is_repaired(tmp_path, lost):
    dest = shutil.copytree(HERE / "packed", tmp_path / "dest")
    (dest / lost).unlink()
    pack(HERE / "source", dest, repair=True)
    assert contents(dest) == contents(HERE / "packed")


def test_it_knows_its_sample_and_takes_new_ones_without_metadata(tmp_path):
    dest = shutil.copytree(HERE / "packed", tmp_path / "dest")
    source = shutil.copytree(HERE / "source", tmp_path / "source")
    (source / "b.jpg").write_bytes((source / "a.jpg").read_bytes().replace(b"OWNER", b"OWNED"))
    (dest / "fingerprints.bin").unlink()
    assert not pack(source, dest, append=True).datasets[0].changed
    assert [b"OWNE" in sample.encoded for sample in Dataset(dest)] == [True, False]
