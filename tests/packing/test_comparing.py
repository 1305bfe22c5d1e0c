"""A source against what is stored: an append drops and doubles nothing, and a rerun sees edits."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing.support import class_folder, contents, jpeg, skipped
from packing.test_resume import interrupt_after
from sources.helpers import tar_bytes, write_files
from support import servers
from support.pictures import encode

import shardkit
from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError
from shardkit.format.index import Index
from shardkit.packing import resize
from shardkit.packing.build import Build
from shardkit.sources import keys
from shardkit.storage import open_store

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def pack(source, dest="out", **options):
    return shardkit.pack(source, dest, workers=0, **options).datasets[-1]


def append(source, dest="out", **options):
    return pack(source, dest, append=True, **options)


def photos(folder, seeds):
    """Each class has the same file names."""
    names = (f"{('cat', 'dog')[i % 2]}/{i // 2}.jpg" for i in range(len(seeds)))
    return write_files(folder, dict(zip(names, map(jpeg, seeds), strict=True)))


def paths_in(folder, form):
    rows = [(str(path), path.parent.name) for path in sorted(folder.rglob("*.jpg"))]
    if form == "python":
        return iter(rows)
    if form == "parquet":
        images = [{"bytes": Path(path).read_bytes(), "path": path} for path, _ in rows]
        pq.write_table(pa.table({"image": images, "label": [b for _, b in rows]}), "a.parquet")
        return "a.parquet"
    with open("list.csv", "w") as file:
        file.writelines(f"{path},{label}\n" for path, label in [("path", "label"), *rows])
    return "list.csv"


@pytest.mark.parametrize("form", ["list", "python", "parquet"])
def test_absolute_paths_that_move_grow_or_are_given_in_part(tmp_path, form, monkeypatch):
    pack(paths_in(photos(tmp_path / "private/week1", range(4)), form), size=24)
    assert sorted(Dataset("out").keys) == ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg", "dog/1.jpg"]
    root = (tmp_path / "private").rename(tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setattr(resize, "transcode", None)
        assert append(paths_in(root, form)).status == "nothing new"
    assert append(paths_in(root / "week1/dog", form)).status == "nothing new"
    photos(root / "week2", range(4, 6))
    with pytest.raises(UsageError, match=r"cat/0\.jpg: its key is stored with other content"):
        append(paths_in(root / "week2", form))
    assert [append(paths_in(root, form)).added for _ in range(2)] == [2, 0]
    assert sorted(Dataset("out").keys[4:]) == ["week2/cat/0.jpg", "week2/dog/0.jpg"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert b"private" not in stored and b"moved" not in stored
    write_files(root, {"week1/dog/1.jpg": jpeg(9)})
    with pytest.raises(UsageError, match=r"week1/dog/1\.jpg: its key"):
        append(paths_in(root, form))
    os.remove(root / "week1/dog/0.jpg")
    with pytest.raises(UsageError, match=r" 1\.jpg: its key"):
        append(paths_in(root / "week1/dog", form))


def test_a_list_of_absolute_paths_is_repaired_and_leaks_none(tmp_path):
    table = paths_in(photos(tmp_path / "private", range(4)), "list")
    with open(table, "a") as file:
        file.write(f"{tmp_path}/private/cat/gone.jpg,cat\nhttps://me:pw@host/a.jpg?sig=key,dog\n")
    pack(table, max_errors=2)
    assert [each["name"] for each in skipped(tmp_path / "out")] == ["a.jpg", "cat/gone.jpg"]
    before = contents(tmp_path / "out")
    for name in ("index.bin", "shard-000000.tar"):
        os.remove(f"out/{name}")
        pack(table, repair=True)
        assert contents(tmp_path / "out") == before
    assert append(table).status == "nothing new"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["/home/ann/a/1.jpg", "/mnt/b/2.jpg"], ["a/1.jpg", "mnt/b/2.jpg"]),
        (["C:\\Users\\ann\\a\\1.jpg", "C:\\Users\\ann\\b\\2.jpg"], ["a/1.jpg", "b/2.jpg"]),
        (["https://u:p@host/a/1.jpg?sig=s", "https://host/b/2.jpg"], ["a/1.jpg", "b/2.jpg"]),
        (["~/a/1.jpg", "rel/2.jpg"], ["1.jpg", "rel/2.jpg"]),
    ],
)
def test_keys_tell_of_no_user_or_secret(names, expected):
    pack([{"image": {"bytes": jpeg(n), "path": p}} for n, p in enumerate(names)], shuffle=False)
    assert list(Dataset("out").keys) == expected
    assert keys.without_places(f"its mask {names[0]}: it is bad") == "its mask 1.jpg: it is bad"


def test_samples_without_keys_go_by_content(tmp_path):
    pairs = [(jpeg(i), i % 2) for i in range(8)]
    added = [append(each).samples for each in (pairs[:3], pairs[3:5], pairs[::-1], pairs)]
    assert added == [3, 5, 8, 8]
    assert len(set(Dataset("out").keys)) == 8
    with pytest.raises(UsageError, match="another label"):
        append([(jpeg(0), 1)])
    with pytest.raises(UsageError, match="another caption"):
        append([{"image": jpeg(0), "label": 0, "caption": "new"}])


def test_shards_that_are_renamed_or_cut_anew(tmp_path):
    def shard(name, seeds):
        rows = {"image": list(map(jpeg, seeds)), "label": [seed % 2 for seed in seeds]}
        pq.write_table(pa.table(rows), tmp_path / name)
        return name

    pack(shard("a.parquet", range(4)))
    assert append(shard("b.parquet", range(4))).added == 0
    assert append(shard("a.parquet", [5, 3, 4, 0])).added == 2
    before = contents(tmp_path / "out")
    os.remove("out/shard-000001.tar")
    pack("a.parquet", repair=True)
    assert contents(tmp_path / "out") == before


def test_a_renamed_file_is_not_doubled(tmp_path):
    pack(source := photos(tmp_path / "in", range(4)))
    (source / "cat/0.jpg").rename(source / "cat/tom.jpg")
    with pytest.warns(ShardkitWarning, match=r"under other names, such as 'cat/tom\.jpg'"):
        assert append(source).added == 0


@pytest.mark.parametrize(
    ("target", "cause"),
    [("train/dog/x.jpg", "another label"), ("val/cat/x.jpg", "train"), ("test/cat/x.jpg", "train")],
)
def test_a_picture_under_another_label_or_split_stops_every_split(tmp_path, target, cause):
    photos(tmp_path / "in/train", range(4))
    photos(tmp_path / "in/val", range(4, 6))
    pack("in", size=24)
    before = contents(tmp_path / "out")
    os.remove("in/train/cat/0.jpg")
    write_files(tmp_path / "in", {target: jpeg(0), "train/cat/new.jpg": jpeg(9)})
    with pytest.raises(UsageError, match=rf"x\.jpg: .*{cause}(.|\n)*--overwrite"):
        append("in")
    assert contents(tmp_path / "out") == before
    with pytest.warns(ShardkitWarning, match="disagree on 1 sample"):
        shardkit.pack("in", "out", append=True, dry_run=True)
    assert shardkit.pack("in", "out", overwrite=True, workers=0).samples == 7


def test_other_image_libraries_double_nothing(tmp_path, monkeypatch):
    pack(source := photos(tmp_path / "in", range(4)), size=24)
    transcode = resize.transcode
    monkeypatch.setattr(resize, "transcode", lambda *a, **k: transcode(*a, **k | {"quality": 50}))
    assert append(source).added == 0
    (source / "cat/0.jpg").rename(source / "cat/tom.jpg")
    with pytest.raises(UsageError, match="seems to be in"):
        append(source)


def test_a_resumed_append_still_sees_a_conflict(tmp_path, monkeypatch):
    pack(source := photos(tmp_path / "in", range(4)))
    photos(source, [20, *range(1, 12)])
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 2)
    interrupt_after(monkeypatch, 6)
    with pytest.raises(KeyboardInterrupt):
        append(source)
    with pytest.raises(UsageError, match="disagree on 1 sample"):
        append(source)


def test_a_table_that_chose_the_samples_is_asked_for_again(tmp_path):
    write_files(tmp_path, {"train.txt": "cat/0\ndog/0\n"})
    pack(photos(tmp_path / "in", range(4)), labels="train.txt")
    with pytest.raises(UsageError, match="packed with --labels"):
        append("in")
    write_files(tmp_path, {"train.txt": "cat/0\ndog/0\ndog/1\n"})
    assert append("in", labels="train.txt").added == 1


def test_so_is_a_list_that_was_the_source(tmp_path):
    photos(tmp_path / "in", range(4))
    write_files(tmp_path, {"in/train.csv": "file,label\ncat/0.jpg,cat\ndog/1.jpg,dog\n"})
    pack("in/train.csv")
    (tmp_path / "in/train.csv").unlink()
    with pytest.raises(UsageError, match="packed from a list"):
        append("in")
    for n in 10, 11:
        files = {f"cat/{n}.jpg": jpeg(n), f"dog/{n}.jpg": jpeg(n + 10)}
        assert append(write_files(tmp_path / "new", files)).added == 2


def test_an_unlabelled_split_beside_labelled_ones(tmp_path):
    photos(tmp_path / "in/train", range(4))
    pack(write_files(tmp_path / "in", {"test/a.jpg": jpeg(7)}))
    assert pack("in").status == "already packed"
    assert append(write_files(tmp_path / "in", {"test/b.jpg": jpeg(8)})).added == 1
    assert Dataset("out/test").targets == [-1, -1]


def test_a_split_of_numbers_beside_one_of_names(tmp_path):
    def write(split, labels, first):
        members = {}
        for n, label in enumerate(labels, first):
            members |= {f"{n}.jpg": jpeg(n), f"{n}.cls": label.encode()}
        write_files(tmp_path / "in", {f"{split}-0.tar": tar_bytes(members)})

    write("train", ["cat", "dog"], 0)
    write("val", "1", 10)
    pack("in")
    assert pack("in").status == "already packed"
    write("val", "10", 10)
    assert (append("in").added, Dataset("out/val").targets) == (1, [1, 0])


def test_samples_that_share_a_key_are_not_compared_each_with_each(monkeypatch):
    samples = [{"image": jpeg(n % 50), "key": "k", "label": n % 3, "n": n} for n in range(300)]
    pack(samples[:299])
    reads, read = [], Index.read_shard
    monkeypatch.setattr(Index, "read_shard", lambda *given: reads.append(1) or read(*given))
    assert append(samples).added == 1
    assert len(reads) <= 299


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def edited(kind, value):
    """Sources that differ in no name or size, and only far from a large file's ends."""
    images = {f"in/{n}.jpg": jpeg(n) for n in range(3)}
    masks = {f"m/{n}.bmp": encode(np.full((40, 48), value, np.uint8), "BMP") for n in range(3)}
    members = {}
    for n in range(120):
        members |= {f"{n}.jpg": jpeg(n % 50), f"{n}.cls": b"%d" % (value if n == 60 else n % 3)}
    stack = np.zeros((9, 100, 100, 3), np.uint8)
    stack[4] = value
    flat = encode(stack[4], "BMP")
    return {
        "caption": (images | {"in/1.txt": f"a {value}"}, "in", {}),
        "pixels": (images | {"in/3.bmp": flat}, "in", {}),
        "mended": (images | {"in/3.bmp": flat if value > 1 else bytes(len(flat))}, "in", {}),
        "mask": (images | masks, "in", {"masks": "m"}),
        "tar": ({"a.tar": tar_bytes(members)}, "a.tar", {}),
        "array": ({"a.npy": npy(stack)}, "a.npy", {}),
    }[kind]


@pytest.mark.parametrize("kind", ["caption", "pixels", "mended", "mask", "tar", "array"])
def test_already_packed_is_said_only_if_it_is_true(tmp_path, kind):
    def run(value, **more):
        written, source, options = edited(kind, value)
        write_files(tmp_path, written)
        for name in written:
            os.utime(name, (1, 1))
        return pack(source, format="jpeg", **options, **more).status

    assert [run(1), run(1)] == ["packed", "already packed"]
    with pytest.raises(ShardkitError, match=r"the source has changed.*--overwrite"):
        run(2)
    assert [run(2, overwrite=True), run(2)] == ["packed", "already packed"]


def test_times_spare_the_reading(tmp_path, monkeypatch):
    pack(source := photos(tmp_path / "in", range(4)))
    try:
        os.setxattr(source, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(Build, "difference", None)
            assert pack(source).status == "already packed"
        os.utime(source / "cat/0.jpg")
        assert pack(source).status == "already packed"


def test_a_copy_is_still_packed_and_swapped_files_are_not(tmp_path):
    one, two = (encode(np.full((8, 8), value, np.uint8), "BMP") for value in (1, 2))
    pack(write_files(tmp_path / "in", {"a.bmp": one, "b.bmp": two}))
    assert pack(shutil.copytree("in", "copy", copy_function=shutil.copy)).status == "already packed"
    with pytest.raises(ShardkitError, match="differs"):
        pack(write_files(tmp_path / "in", {"a.bmp": two, "b.bmp": one}))


def test_unfinished_work_is_made_again_where_the_source_was_edited(tmp_path, monkeypatch):
    source = class_folder(tmp_path / "in", 12)
    captions = [f"{path.with_suffix('.txt').relative_to(source)}" for path in source.glob("*/*")]
    write_files(source, dict.fromkeys(captions, "old"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shardkit.packing.build, "write_index", interrupt)
        pack(source)
    pack(write_files(source, dict.fromkeys(captions, "new")))
    assert {sample.fields["txt"] for sample in Dataset("out")} == {b"new"}


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.lengthy
def test_an_edit_in_a_bucket_is_seen():
    with servers.s3_server() as make_bucket:
        bucket = make_bucket()
        url, access = f"{bucket.url}/in", {"storage_options": bucket.options}
        store = open_store(url, bucket.options)
        store.put("a.jpg", jpeg(0))
        store.put("a.txt", b"old")
        assert [pack(url, **access).status for _ in "12"] == ["packed", "already packed"]
        store.put("a.txt", b"new")
        with pytest.raises(ShardkitError, match="differs"):
            pack(url, **access)
