"""What a pack does with a destination that is not empty."""

import errno
import fcntl
import json
import os
import shutil

import pytest
from packing.support import class_folder, contents, jpeg, run_pack

from shardkit import DataError, Dataset, ShardkitError, UsageError, pack
from shardkit.packing.destination import Destination


@pytest.fixture
def source(tmp_path):
    return class_folder(tmp_path / "source")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def splits(tmp_path):
    class_folder(tmp_path / "splits/train")
    return class_folder(tmp_path / "splits/val", 6).parent


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "shard-000000.tar", "train/a.jpg"])
def test_someone_elses_folder_is_refused_untouched(source, splits, dest, name, overwrite):
    (dest / name).parent.mkdir(parents=True)
    (dest / name).write_text("{}")
    before = contents(dest)
    for each in (source, splits):
        with pytest.raises(ShardkitError, match="holds something else"):
            pack(each, dest, overwrite=overwrite)
    assert contents(dest) == before


def test_a_file_or_the_source_is_no_destination(source, dest):
    dest.write_text("mine")
    with pytest.raises(ShardkitError, match="is a file"):
        pack(source, dest)
    with pytest.raises(ShardkitError, match="Not a directory"):
        pack(source, dest / "below")
    with pytest.raises(UsageError, match="lies in the destination"):
        pack(source, source, overwrite=True)


def test_a_dataset_is_not_overwritten_from_its_own_shards(source, dest):
    pack(source, dest)
    before = contents(dest)
    for location in (dest, dest / "*.tar", dest / "shard-{000000..000000}.tar"):
        with pytest.raises(UsageError, match="lies in the destination"):
            pack(location, dest, overwrite=True)
    assert contents(dest) == before


@pytest.mark.parametrize("source", ["{dest,extra}/*.tar", "*t*/shard-*.tar", "file", "folder"])
def test_nor_by_a_pattern_or_a_nested_link(dest, tmp_path, source):
    pack([{"image": jpeg(1)}], dest), pack([{"image": jpeg(2)}], tmp_path / "extra")
    for name, target in ("file", dest / "shard-000000.tar"), ("folder", dest):
        shutil.copytree(tmp_path / "extra", tmp_path / name / "a")
        (tmp_path / name / "b").mkdir()
        (tmp_path / name / "b" / target.name).symlink_to(target)
    before = contents(dest)
    with pytest.raises(UsageError, match="lies in the destination"):
        pack(tmp_path / source, dest, overwrite=True)
    assert contents(dest) == before


def test_a_destination_inside_the_source_is_not_packed_into_itself(source):
    assert pack(source, source / "packed").samples == 30
    assert pack(source, source / "packed").datasets[0].status == "already packed"


def test_a_finished_dataset_is_not_written_to(source, dest):
    pack(source, dest)
    os.utime(dest, (0, 0))
    assert pack(source, dest, workers=2).datasets[0].status == "already packed"
    assert dest.stat().st_mtime == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 16}, "--size was 256 and is now 16"),
        ({"seed": 1, "format": "png"}, "--format was jpeg and is now png; --seed was 0"),
        ({"shard_size": "1MB"}, "--shard-size"),
    ],
)
def test_changed_options_are_refused_by_name(source, dest, options, words):
    pack(source, dest)
    with pytest.raises(ShardkitError, match=words):
        pack(source, dest, **options)


def test_a_changed_source_or_class_list_is_refused_by_name(source, splits, dest, tmp_path):
    pack(source, dest)
    before = contents(dest)
    (tmp_path / "names.txt").write_text("eel\ndog\ncat")
    with pytest.raises(ShardkitError, match="--classes"):
        pack(source, dest, classes=tmp_path / "names.txt")
    with pytest.raises(ShardkitError, match="splits differ"):
        pack(splits, dest)
    (source / "cat/new.jpg").write_bytes(jpeg(0))
    with pytest.raises(ShardkitError, match="the source has changed"):
        pack(source, dest)
    assert contents(dest) == before


def test_overwrite_removes_our_files_and_no_others(source, splits, dest, tmp_path):
    (source / "cat/bad.jpg").touch()
    pack(source, dest, shard_size="10KB")
    (source / "cat/bad.jpg").unlink()
    pack(source, dest / "separate")
    (dest / "notes.txt").write_text("mine")
    (dest / "shard-000999.tar").write_text("mine too")
    (dest / "index-7.bin").write_text("and this")
    starts = "no", "sep", "shard-0009", "index-"
    mine = {n: h for n, h in contents(dest).items() if n.startswith(starts)}
    for number, each in enumerate([splits, source]):
        pack(each, dest, overwrite=True)
        pack(each, tmp_path / f"fresh{number}")
        assert contents(dest) == contents(tmp_path / f"fresh{number}") | mine


@pytest.mark.parametrize("damage", ["garbled", "missing", "newer"])
def test_a_dataset_with_an_unusable_manifest_needs_overwrite(source, dest, damage):
    pack(source, dest, shard_size="10KB")
    path = dest / "manifest.json"
    newer = json.dumps({**json.loads(path.read_text()), "version": 99})
    path.unlink() if damage == "missing" else path.write_text(newer if damage == "newer" else "{")
    before = contents(dest)
    with pytest.raises(ShardkitError, match="version 99" if damage == "newer" else "--overwrite"):
        pack(source, dest, shard_size="10KB")
    assert contents(dest) == before
    pack(source, dest, overwrite=True)
    assert len(Dataset(dest)) == 30 and len(contents(dest)) == 7


def test_a_dataset_with_a_missing_shard_is_not_called_finished(source, dest):
    pack(source, dest)
    (dest / "shard-000000.tar").unlink()
    with pytest.raises(DataError, match="--repair"):
        pack(source, dest)


def test_two_packs_cannot_share_a_destination(source, splits, dest):
    first = Destination(str(dest))
    with first.claimed():
        done = run_pack(source, dest, "--overwrite")
        assert done.returncode == 1 and "Another pack is writing" in done.stderr
        assert os.path.exists(first.workspace.scratch.location)
        first.workspace.begin({"train": {}})
        with pytest.raises(ShardkitError, match="unfinished pack"):
            pack(source, dest / "train")
        first.workspace.end()
    refused = pytest.raises(ShardkitError, match="holds something else")
    with Destination(str(dest / "train")).claimed(), refused:
        pack(splits, dest, overwrite=True)


def test_without_flock_the_later_pack_takes_over(source, dest, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    first, second = Destination(dest), Destination(dest)
    with first.workspace.locked():
        first.workspace.check_lock()
        with second.workspace.locked():
            with pytest.raises(ShardkitError, match="taken over"):
                first.workspace.check_lock()
            second.workspace.check_lock()
    assert pack(source, dest).samples == 30 and not (dest / ".packing").exists()


@pytest.mark.parametrize("target", ["train", "train/shard-000000.tar"])
def test_a_dataset_is_not_overwritten_from_links_to_it(splits, dest, tmp_path, target):
    pack(splits, dest)
    before, links = contents(dest), tmp_path / "links"
    links.mkdir()
    (links / (dest / target).name).symlink_to(dest / target)
    with pytest.raises(UsageError, match="lies in the destination"):
        pack(links, dest, overwrite=True)
    assert contents(dest) == before


def test_overwrite_removes_a_linked_split_and_not_what_it_points_to(source, splits, dest, tmp_path):
    shared = tmp_path / "shared"
    pack(splits, shared)
    before = contents(shared)
    for each in (source, splits):
        shutil.rmtree(dest, ignore_errors=True)
        shutil.copytree(shared / "train", dest / "train")
        (dest / "val").symlink_to(shared / "val")
        pack(each, dest, size=16, overwrite=True)
        assert contents(shared) == before and not (dest / "val").is_symlink()


@pytest.mark.parametrize("name", ["manifest.json", "index.bin", "sizes.json", "shard-000000.tar"])
def test_overwrite_spares_files_that_lie_beside_the_splits(source, splits, dest, name):
    pack(splits, dest)
    (dest / name).write_text("mine")
    before = contents(dest)
    with pytest.raises(ShardkitError, match=f"holds something else .{name}"):
        pack(source, dest, overwrite=True)
    assert contents(dest) == before


def test_a_strangers_file_with_a_new_shards_name_is_not_replaced(source, dest):
    pack(source, dest)
    (dest / "shard-000001.tar").write_text("mine")
    with pytest.raises(ShardkitError, match=r"shard-000001.tar is in the way"):
        pack(source, dest, shard_size="10KB", overwrite=True)
    assert (dest / "shard-000001.tar").read_text() == "mine"
    (dest / "shard-000001.tar").unlink()
    assert pack(source, dest, shard_size="10KB", overwrite=True).datasets[0].resumed == 30
