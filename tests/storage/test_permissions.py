"""Caches are their owner's alone, and a dataset's new files are as private as its old ones."""

import os
import struct

import pytest
from support.in_process import shardkit_command as run
from support.pictures import write_dataset, write_folder
from support.servers import Front, files

from shardkit import Dataset, pack
from shardkit.packing.destination import Destination
from shardkit.storage.cache import cache_folder
from shardkit.storage.permissions import Permissions


@pytest.fixture(autouse=True)
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_cache_is_private_and_the_users_folder_is_left_alone(tmp_path):
    write_dataset(tmp_path / "set", [4])
    (old := tmp_path / "cache/shardkit-blocks").mkdir(parents=True)
    (old.parent / f"{'0' * 32}.columns").touch()
    with Front(files(tmp_path)) as web:
        list(Dataset(f"{web.url}/set", cache_dir=old.parent))
    assert {mode(path) for path in old.parent.rglob("*")} == {0o600, 0o700}
    assert mode(old.parent) == 0o755


def test_users_who_share_a_cache_dir_get_a_folder_each(tmp_path, monkeypatch):
    first, other = cache_folder(tmp_path), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert cache_folder(tmp_path) != first == tmp_path / "shardkit-blocks"


def test_the_usual_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "shardkit").mkdir()
    assert mode(cache_folder()) == 0o700


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o664, 0o400])
def test_an_append_a_repair_and_an_export_follow_the_dataset(tmp_path, wanted):
    source, out = tmp_path / "source", tmp_path / "out"
    write_folder(source, 6, (16, 16))
    pack(source, out, workers=0)
    group = max(os.getgroups() or [os.getegid()]) if os.geteuid() else 4711
    for path in out.iterdir():
        os.chown(path, -1, group)
        path.chmod(wanted)
    (out / "shard-000000.tar").unlink()
    pack(source, out, workers=0, repair=True)
    write_folder(source, 9, (16, 16))
    pack(source, out, workers=0, append=True)
    assert run("export", out).code == 0
    assert {"shard-000001.tar", "wids.json"} < set(os.listdir(out))
    assert {(mode(path), path.stat().st_gid) for path in out.iterdir()} == {(wanted, group)}
    with Destination(out).claimed():
        assert mode(out / ".packing") == {0o640: 0o750, 0o664: 0o755}.get(wanted, 0o700)


def test_an_access_list_is_copied_with_the_mode_that_is_its_mask(tmp_path):
    (old := tmp_path / "old").touch()
    (new := tmp_path / "new").touch()
    # The owner may write, user 4711 may read, and the group and all others may not.
    entries = (1, 6, -1), (2, 4, 4711), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(old, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access lists")
    Permissions.of(old).give_to(new)
    assert os.getxattr(new, "system.posix_acl_access") == acl


def test_a_replacement_opens_no_split_that_was_closed(tmp_path):
    source, out, linked = tmp_path / "source", tmp_path / "out", tmp_path / "linked"
    for split, side in ("train", 16), ("val", 24):
        write_folder(source / split, 6, (side, side))
    pack(source, out, workers=0)
    (out / "val").rename(linked).chmod(0o700)
    (out / "val").symlink_to(linked)
    for path in linked.iterdir():
        path.chmod(0o600)
    pack(source, out, workers=0, overwrite=True)
    assert (mode(out / "train"), mode(out / "val")) == (0o755, 0o700)
    assert mode(out / "val/shard-000000.tar") == mode(out / "val/index.bin") == 0o600
    (source / "val").rename(source / "test")
    pack(source, out, workers=0, overwrite=True)
    assert mode(out / "test") == 0o700
