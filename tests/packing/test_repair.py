import shutil

import pytest
from packing.support import class_folder, contents, jpeg, run_pack
from sources.helpers import tar_bytes, write_files

from shardkit import ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.format.shard import ShardWriter
from shardkit.packing import resize, sifting
from shardkit.storage import LocalStore
from shardkit.storage.store import Unavailable

OPTIONS = {"size": 24, "shard_size": "40KB"}
SHARD = "shard-000001.tar"


@pytest.fixture
def packed(tmp_path):
    source, dest = class_folder(tmp_path / "source", 50), tmp_path / "dest"
    (source / "cat/00000.txt").write_text("the only caption")
    (source / "cat/bad.jpg").touch()
    pack(source, dest, **OPTIONS)
    return source, dest, contents(dest)


def damage(path, how):
    data = bytearray(path.read_bytes())
    if isinstance(how, int):
        data[how] ^= 1
    path.write_bytes({"cut": data[: len(data) // 2], "longer": data + b"x"}.get(how, data))
    if how == "missing":
        path.unlink()


@pytest.mark.parametrize(
    "damages",
    [
        *({SHARD: how} for how in (0, 700, -1, "cut", "longer", "missing")),
        *({"index.bin": how} for how in (8, 50 * 56 + 3, -1, "cut", "longer", "missing")),
        {"shard-000000.tar": "missing", SHARD: 700, "shard-000003.tar": "cut"},
        {SHARD: 700, "index.bin": "missing"},
    ],
    ids=str,
)
def test_only_the_damaged_files_are_replaced(packed, damages):
    source, dest, expected = packed
    inodes = {path: path.stat().st_ino for path in dest.iterdir() if path.name not in damages}
    for name, how in damages.items():
        damage(dest / name, how)
    (dataset,) = pack(source, dest, **OPTIONS, repair=True).datasets
    assert (dataset.status, dataset.repaired) == ("repaired", tuple(damages))
    assert contents(dest) == expected
    assert inodes == {path: path.stat().st_ino for path in inodes}


def test_only_the_damaged_shards_images_are_resized(packed, monkeypatch):
    source, dest, _ = packed
    calls, transcode = [], resize.transcode
    monkeypatch.setattr(
        resize, "transcode", lambda *a, **k: calls.append(None) or transcode(*a, **k)
    )
    assert pack(source, dest, **OPTIONS, repair=True).datasets[0].status == "sound"
    assert not calls
    damage(dest / SHARD, 700)
    pack(source, dest, **OPTIONS, repair=True)
    assert 0 < len(calls) < 15


def test_a_source_that_gives_other_bytes_replaces_nothing(packed):
    source, dest, _ = packed
    for path in source.glob("*/0*.jpg"):
        path.write_bytes(jpeg(0, 30, 30).ljust(path.stat().st_size, b"\0"))
    damage(dest / SHARD, 700)
    before = contents(dest)
    with pytest.raises(ShardkitError, match="no longer gives the bytes"):
        pack(source, dest, **OPTIONS, repair=True)
    assert contents(dest) == before


@pytest.mark.parametrize("lost", ["*.tar", "index.bin"])
def test_samples_that_share_a_key_are_told_apart(tmp_path, lost):
    """The last two differ only in bytes that resizing drops."""
    images = [jpeg(0), jpeg(0), jpeg(0), jpeg(1), jpeg(2), jpeg(2) + b"\0"]
    for i, image in enumerate(images):
        members = {"0.jpg": image, "0.cls": b"%d" % (i == 2)}
        write_files(tmp_path, {f"source/{i}.tar": tar_bytes(members)})
    pack(tmp_path / "source", dest := tmp_path / "dest", size=24, shard_size="8KB")
    expected = contents(dest)
    for path in dest.glob(lost):
        path.unlink()
    pack(tmp_path / "source", dest, repair=True)
    assert contents(dest) == expected


def test_samples_that_share_a_key_are_not_each_compared_with_all(tmp_path, monkeypatch):
    """As in a parquet file whose images all have the path "image.jpg"."""
    for i in range(40):
        members = {"0.jpg": jpeg(i), "0.cls": b"%d" % (i % 2)}
        write_files(tmp_path, {f"source/{i:02d}.tar": tar_bytes(members)})
    pack(tmp_path / "source", dest := tmp_path / "dest", **OPTIONS)
    expected, written, known = contents(dest), [], []
    (dest / SHARD).unlink()
    sample = sifting.KnownSample
    monkeypatch.setattr(sifting, "ShardWriter", lambda *a: written.append(a) or ShardWriter(*a))
    monkeypatch.setattr(sifting, "KnownSample", lambda *a: known.append(a) or sample(*a))
    pack(tmp_path / "source", dest, repair=True)
    assert contents(dest) == expected
    assert 0 < len(known) <= 40 and 0 < len(written) <= 80


def labelled_tar(*labels):
    members = {}
    for i, label in enumerate(labels):
        members |= {f"{i}.jpg": jpeg(i), f"{i}.cls": label.encode()}
    return tar_bytes(members)


BOXED = {
    "source/train/0.jpg": jpeg(0),
    "source/val/1.jpg": jpeg(1),
    "boxes/0.txt": "0 .5 .5 .2 .2",
    "boxes/classes.txt": "owl\nfox\n",
}


@pytest.mark.filterwarnings("ignore::shardkit.ShardkitWarning")
@pytest.mark.parametrize("lost", ["train", "val"])
@pytest.mark.parametrize("val", [("1", "0"), ("dog", "DOG"), "no boxes"], ids=str)
def test_a_lost_split_comes_back_as_it_was(tmp_path, monkeypatch, val, lost):
    source, dest, more = tmp_path / "source", tmp_path / "dest", {}
    if val == "no boxes":
        more = {"boxes": write_files(tmp_path, BOXED) / "boxes"}
    else:
        tars = {"train/0.tar": labelled_tar("dog", "cat"), "val/0.tar": labelled_tar(*val)}
        write_files(source, tars)
    with monkeypatch.context() as patch:
        patch.setattr("shardkit.packing.origin.RESTART_MCUS", 1)
        pack(source, dest, **OPTIONS, **more)
    expected = contents(dest)
    shutil.rmtree(dest / lost)
    pack(source, dest, repair=True, **more)
    assert contents(dest) == expected


def test_a_lost_split_is_packed_again_but_a_new_one_is_not(tmp_path):
    source, dest = class_folder(tmp_path / "source/train", 6).parent, tmp_path / "dest"
    class_folder(source / "val", 3, size=(50, 40))
    pack(source, dest, **OPTIONS)
    expected = contents(dest)
    (dest / "val/manifest.json").unlink()
    with pytest.raises(ShardkitError, match="without a manifest"):
        pack(source, dest, repair=True)
    shutil.rmtree(dest / "val")
    pack(source, dest, repair=True)
    assert contents(dest) == expected
    class_folder(source / "train", 9)
    class_folder(source / "test", 3, size=(52, 40))
    with pytest.warns(ShardkitWarning, match="no split 'test' to repair"):
        assert [each.status for each in pack(source, dest, repair=True).datasets] == ["sound"] * 2
    class_folder(tmp_path / "other/test")
    with pytest.raises(UsageError, match="none of the source's splits"):
        pack(tmp_path / "other", dest, repair=True)


def test_the_command_repairs_one_split(tmp_path):
    source, dest = class_folder(tmp_path / "source/train").parent, tmp_path / "dest"
    class_folder(source / "val", 4, classes=("eel",))
    pack(source, dest)
    expected = contents(dest)
    damage(dest / "val/shard-000000.tar", 700)
    output = run_pack(source, dest, "--repair").stdout
    assert "train is sound" in output and "val: rebuilt shard-000000.tar" in output
    assert contents(dest) == expected


@pytest.mark.parametrize(("first", "then"), [("", "train"), ("train", "")])
def test_a_split_is_repaired_where_it_lies_however_it_was_packed(tmp_path, first, then):
    source, dest = class_folder(tmp_path / "source/train").parent, tmp_path / "dest"
    class_folder(source / "val", 4)
    pack(source / first, dest / first)
    assert pack(source / then, dest / then).datasets[0].status == "already packed"
    expected = contents(dest)
    damage(dest / "train/shard-000000.tar", 700)
    assert pack(source / then, dest / then, repair=True).datasets[0].status == "repaired"
    assert contents(dest) == expected


@pytest.mark.parametrize("lost", [SHARD, "index.bin"])
def test_a_server_that_is_down_is_not_taken_for_damage(packed, monkeypatch, lost):
    source, dest, _ = packed
    size = LocalStore.size

    def failing(self, name):
        if name == lost:
            raise Unavailable("no answer")
        return size(self, name)

    monkeypatch.setattr(LocalStore, "size", failing)
    with pytest.raises(ShardkitError, match="no answer"):
        pack(source, dest, **OPTIONS, repair=True)
