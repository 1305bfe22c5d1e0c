"""Sources that change, fail for a moment or never end."""

import errno
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing.support import class_folder, contents
from sources.formats import datum, record, write_lmdb
from sources.helpers import STACK, images, tar_bytes, write_files, zip_bytes

from shardkit import Dataset, ShardkitError, pack
from shardkit.packing import build, resize
from shardkit.sources.volumes import folder
from shardkit.sources.volumes.folder import FolderVolume


def after_listing(monkeypatch, act):
    monkeypatch.setattr(build, "resize", lambda *given: (act(), resize.resize(*given))[1])


@pytest.mark.parametrize(
    "name", ["a.tar", "a.zip", "a.npy", "a.parquet", "a.rec", "db/data.mdb", "cat/0.jpg"]
)
def test_a_source_that_changes_stops_the_pack(tmp_path, monkeypatch, name):
    files, path = images("cat/0.jpg", "dog/1.jpg"), tmp_path / "source" / name

    def write(step):
        ordered = dict(list(files.items())[::step])
        write_files(tmp_path / "source", {"a.tar": tar_bytes(ordered), "a.zip": zip_bytes(ordered)})
        write_files(tmp_path / "source", dict(zip(files, ordered.values(), strict=True)))
        np.save(tmp_path / "source/a.npy", STACK[::step])
        rows = {"image": list(ordered.values()), "label": [0, 1]}
        pq.write_table(pa.table(rows), tmp_path / "source/a.parquet")
        (tmp_path / "source/a.rec").write_bytes(b"".join(map(record, *rows.values())))
        values = [datum(data=image, encoded=True) for image in ordered.values()]
        write_lmdb(tmp_path / "source/db", dict(zip("01", values, strict=True)))

    write(1)
    os.utime(path, (1, 1))
    after_listing(monkeypatch, lambda: write(-1))
    with pytest.raises(ShardkitError, match="changed while the pack ran"):
        pack(path.parents[1] if name.endswith("jpg") else path, tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


def test_a_file_that_fails_for_a_moment_is_tried_again(tmp_path, monkeypatch):
    source = class_folder(tmp_path / "source", 6)
    pack(source, tmp_path / "whole")
    after_listing(monkeypatch, lambda: (source / "dog").rename(tmp_path / "away"))
    with pytest.raises(ShardkitError, match=r"Cannot read .*dog/"):
        pack(source, tmp_path / "dest", max_errors=100)
    monkeypatch.undo()
    (tmp_path / "away").rename(source / "dog")
    pack(source, tmp_path / "dest")
    assert contents(tmp_path / "dest") == contents(tmp_path / "whole")


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_an_error_of_the_moment_is_not_stored_as_a_bad_file(tmp_path, monkeypatch, code):
    def open_some(path, *arguments, **options):
        if "/dog/" in path:
            raise OSError(code, os.strerror(code))
        return open(path, *arguments, **options)

    source = class_folder(tmp_path / "source", 6)
    pack(source, tmp_path / "whole")
    monkeypatch.setattr(folder, "open", open_some, raising=False)
    with pytest.raises(ShardkitError, match=f"dog/.*{os.strerror(code)}"):
        pack(source, tmp_path / "dest", max_errors=100)
    monkeypatch.undo()
    pack(source, tmp_path / "dest")
    assert contents(tmp_path / "dest") == contents(tmp_path / "whole")


def away_for_a_look(monkeypatch, folder, looked_at):
    """`folder` is gone just while `looked_at` is first looked up."""
    stat, away = os.stat, folder.with_name("away")

    def look(path, **options):
        if str(path) != str(looked_at):
            return stat(path, **options)
        monkeypatch.setattr(os, "stat", stat)
        folder.rename(away)
        try:
            return stat(path, **options)
        finally:
            away.rename(folder)

    monkeypatch.setattr(os, "stat", look)


@pytest.mark.parametrize("name", ["dog", "dog/1.jpg"])
def test_what_is_away_while_a_folder_is_listed_is_not_left_out(tmp_path, monkeypatch, name):
    source = write_files(tmp_path / "source", images("cat/0.jpg", "dog/1.jpg", "dog/2.jpg"))
    away_for_a_look(monkeypatch, source, source / name)
    with pytest.raises(ShardkitError, match=f"{name} went away while the source was listed"):
        pack(source, tmp_path / "dest")


def test_a_lists_file_that_is_away_for_a_moment_is_packed(tmp_path, monkeypatch):
    rows = "".join(f"{number}.jpg {number % 2}\n" for number in range(4))
    source = write_files(tmp_path / "source", images(*rows.split()[::2]) | {"list.txt": rows})
    member = FolderVolume.member

    def find(self, name):
        if name == "3.jpg":
            monkeypatch.setattr(FolderVolume, "member", member)
            away_for_a_look(monkeypatch, source, source / name)
        return member(self, name)

    monkeypatch.setattr(FolderVolume, "member", find)
    pack(source / "list.txt", tmp_path / "dest")
    assert FolderVolume.member is member and len(Dataset(tmp_path / "dest")) == 4


def test_an_image_too_large_for_memory_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(resize, "transcode", lambda *_, **__: bytes(1 << 60))
    with pytest.raises(ShardkitError, match="not enough memory to decode cat/00000"):
        pack(class_folder(tmp_path / "source", 1), tmp_path / "dest")


def test_thirty_levels_of_paired_links_are_refused(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    class_folder(tmp_path / "30", 3)
    with pytest.raises(ShardkitError, match="Over 100 paths"):
        pack(tmp_path / "0", tmp_path / "dest")
