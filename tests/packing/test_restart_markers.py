"""Each dataset keeps the interval that it was packed with. tests/golden has the release's."""

import dataclasses

import pytest
from packing.support import class_folder, contents, members

from shardkit import DataError, pack
from shardkit.format.manifest import MANIFEST_NAME, read_manifest
from shardkit.imaging.convert import RESTART_MCUS
from shardkit.storage import LocalStore

OPTIONS = {"size": 32, "workers": 0}
OTHER = RESTART_MCUS + 1


def intervals(folder):
    """Those that the stored JPEGs state."""
    files = [sample["jpg"] for sample in members(folder)]
    return {int.from_bytes(file.partition(b"\xff\xdd\0\4")[2][:2]) for file in files}


def pack_with_other_interval(*arguments, **more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardkit.packing.origin.RESTART_MCUS", OTHER)
        pack(*arguments, **OPTIONS, **more)


def test_a_new_dataset_has_the_interval_that_it_notes(tmp_path):
    pack(class_folder(tmp_path / "source", 3), dest := tmp_path / "dest", **OPTIONS)
    assert intervals(dest) == {RESTART_MCUS}
    assert read_manifest(LocalStore(dest)).origin["restart_mcus"] == RESTART_MCUS


@pytest.mark.filterwarnings("ignore:.*is in both")
def test_each_split_grows_and_is_repaired_with_its_own(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    class_folder(source / "train", 3)
    class_folder(source / "val", 3)
    pack_with_other_interval(source, dest)
    class_folder(source / "train", 6)
    class_folder(source / "test", 3, size=(50, 40))
    pack(source, dest, append=True, workers=0)
    assert (intervals(dest / "train"), intervals(dest / "test")) == ({OTHER}, {RESTART_MCUS})
    expected = contents(dest)
    for shard in dest.glob("*/*.tar"):
        shard.unlink()
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == expected


@pytest.mark.parametrize("noted", [0, 2**16, "4"])
def test_an_impossible_one_is_refused(tmp_path, noted):
    pack(source := class_folder(tmp_path / "source", 3), dest := tmp_path / "dest", **OPTIONS)
    manifest = read_manifest(LocalStore(dest))
    forged = dataclasses.replace(manifest, origin=manifest.origin | {"restart_mcus": noted})
    (dest / MANIFEST_NAME).write_bytes(forged.encode())
    with pytest.raises(DataError, match="'restart_mcus' is impossible"):
        pack(source, dest, append=True, workers=0)
