"""What a pack writes. These run in-process; test_ray.py shows that Ray gives the same bytes."""

import io
import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from packing.support import (
    ListPart,
    class_folder,
    contents,
    jpeg,
    members,
    run_pack,
    skipped,
    stored_jpeg,
    use_source,
)
from PIL import Image

from shardkit import Dataset, ShardkitError, ShardkitWarning, pack
from shardkit.format.classes import ClassTable
from shardkit.packing import gather, resize
from shardkit.packing.gather import cut_shards
from shardkit.packing.resize import SortKeys
from shardkit.sources.base import Item, Skip
from shardkit.storage import LocalStore


@pytest.fixture
def source(tmp_path):
    return class_folder(tmp_path / "source", 60)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def test_every_image_is_resized_and_labelled_once(source, dest):
    result = pack(source, dest, size=20, format="png", shard_size="40KB")
    dataset = Dataset(dest)
    assert list(dataset.classes) == ["cat", "dog", "eel"]
    assert sorted(s.key for s in dataset) == sorted(n for n in contents(source) if "/" in n)
    for sample in dataset:
        assert dataset.classes[sample.label] == sample.key.partition("/")[0]
        expected = Image.open(source / sample.key).resize((24, 20), Image.Resampling.BICUBIC)
        assert np.abs(sample.image().astype(int) - np.asarray(expected)).mean() < 1
    assert (result.samples, result.skipped, result.workers) == (60, 0, 0)
    shards = [f"shard-{number:06d}.tar" for number in range(result.datasets[0].shards)]
    assert sorted(contents(dest)) == [
        *(".huggingface.yaml", "_info.json", "fingerprints.bin", "index.bin", "manifest.json"),
        "original-sizes.bin",
        *shards,
    ]


def test_webdataset_reads_the_shards_and_small_jpegs_keep_their_pixels(source, dest):
    pack(source, dest, shard_size="40KB")
    shards = sorted(map(str, dest.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=False)
    for theirs, ours in zip(samples, Dataset(dest), strict=True):
        assert np.array_equal(Image.open(io.BytesIO(theirs["jpg"])), Image.open(source / ours.key))
        assert int(theirs["cls"]) == ours.label


def test_shards_are_even_and_each_has_every_class(tmp_path, dest):
    pack(class_folder(tmp_path / "source", 400), dest, shard_size="300KB")
    sizes = [path.stat().st_size for path in dest.glob("*.tar")]
    assert len(sizes) == -(-sum(sizes) // 300_000) > 3
    assert max(sizes) - min(sizes) <= 2 * 4096
    labels = [sample.label for sample in Dataset(dest)]
    assert all(len(set(labels[start : start + 40])) == 3 for start in range(0, 400, 40))


def test_the_order_follows_the_seed_or_the_source(source, tmp_path):
    def order(name, **options):
        pack(source, tmp_path / name, **options)
        return [sample.key for sample in Dataset(tmp_path / name)]

    plain, first, second = order("a", shuffle=False), order("b"), order("c", seed=1)
    assert plain == sorted(plain) == sorted(first) == sorted(second)
    assert len({tuple(plain), tuple(first), tuple(second)}) == 3


def test_the_shuffle_never_changes():
    """Repairing an old dataset's index depends on it."""
    assert sorted(range(10), key=SortKeys.of(True, 0).key) == [3, 8, 2, 5, 1, 0, 4, 7, 9, 6]


def test_the_shuffle_leaves_no_trace_of_the_source_order():
    order = np.argsort(np.array([SortKeys.of(True, 3).key(i) for i in range(20_000)], np.uint64))
    assert abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=60), st.integers(1, 20_000))
def test_cuts_leave_no_empty_or_overfull_shard(sizes, shard_size):
    keys = np.arange(len(sizes), dtype=np.uint64) + np.uint64(2**63)
    first_keys, counts = cut_shards(keys[::-1], np.array(sizes[::-1]), shard_size)
    starts = np.cumsum([0, *counts])
    assert min(counts) > 0 and starts[-1] == len(sizes)
    assert first_keys == keys[starts[:-1]].tolist()
    for start, count in zip(starts, counts, strict=False):
        assert sum(sizes[start + 1 : start + count]) <= shard_size


def test_a_copy_of_the_source_with_other_inodes_gives_the_same_files(source, tmp_path, monkeypatch):
    pack(source, tmp_path / "a", shard_size="40KB")
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 1)
    pack(class_folder(tmp_path / "copy", 60, backwards=True), tmp_path / "b", shard_size="40KB")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert str(tmp_path) not in (tmp_path / "a/manifest.json").read_text()


def test_merging_keeps_the_reads_from_growing_with_shards_times_runs(tmp_path, monkeypatch):
    items = [Item(i, f"{i}.jpg", jpeg(i % 50), i % 7) for i in range(1500)]
    use_source(monkeypatch, [ListPart("all", items, streamed=True)])
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 30)
    reads, stream_into = [], LocalStore.stream_into
    monkeypatch.setattr(
        LocalStore, "stream_into", lambda *a, **k: (reads.append(a[1]), stream_into(*a, **k))
    )
    shards = pack("list", tmp_path / "direct", shard_size="250KB").datasets[0].shards
    assert len(reads) > 30 * shards
    reads.clear()
    monkeypatch.setattr(gather, "FEW_READS", 100)
    pack("list", tmp_path / "merged", shard_size="250KB")
    assert len(reads) <= 51 + 2 * shards
    assert contents(tmp_path / "direct") == contents(tmp_path / "merged")


def test_a_stream_names_its_classes_late_and_all_samples_get_the_same_members(dest, monkeypatch):
    entries = [
        Item(0, "same.jpg", jpeg(0), "zebra", {"txt": b"stripes", "cls": b"theirs"}),
        Item(1, "same.jpg", jpeg(1), "ant", {"json": b"{}"}),
        Item(2, "caf\udce9.jpg", jpeg(2), None),
        Item(3, "bad.jpg", b"", "moth"),
        Item(4, "odd.jpg", jpeg(4), -7),
        Skip("notes.pdf", "not an image", error=False),
    ]
    use_source(monkeypatch, [ListPart("all", entries, streamed=True)])
    with pytest.warns(ShardkitWarning, match="class 'moth'"):
        pack("list", dest, shuffle=False, max_errors=2)
    assert list(Dataset(dest).classes) == ["ant", "moth", "zebra"]
    assert [sample.key for sample in Dataset(dest)] == ["same.jpg", "same.jpg", "caf\udce9.jpg"]
    blank = {"json": b"", "source.cls": b"", "txt": b""}
    assert members(dest) == [
        {**blank, "jpg": stored_jpeg(0), "cls": b"2", "txt": b"stripes", "source.cls": b"theirs"},
        {**blank, "jpg": stored_jpeg(1), "cls": b"0", "json": b"{}"},
        {**blank, "jpg": stored_jpeg(2), "cls": b"-1"},
    ]
    assert [line["name"] for line in skipped(dest)] == ["bad.jpg", "odd.jpg", "notes.pdf"]


def test_raw_pixels_are_kept_lossless_and_no_labels_means_no_cls(dest, monkeypatch):
    ppm = b"P6 2 1 255\n" + bytes([1, 2, 3, 250, 9, 99])
    use_source(monkeypatch, [ListPart("all", [Item(0, "0", ppm)])], default_format="png")
    pack("list", dest)
    (sample,) = members(dest)
    assert list(sample) == ["png"]
    assert Image.open(io.BytesIO(sample["png"])).tobytes() == ppm[-6:]


def test_a_label_beyond_the_class_list_is_refused(dest, monkeypatch):
    use_source(monkeypatch, [ListPart("all", [Item(0, "a", jpeg(0), 2)])], classes=ClassTable("xy"))
    with pytest.raises(ShardkitError, match=r"label 2.*only 2 names"):
        pack("list", dest)


def test_splits_share_one_class_list(tmp_path, dest):
    class_folder(tmp_path / "source/train")
    class_folder(tmp_path / "source/val", 4, classes=("eel",))
    result = pack(tmp_path / "source", dest)
    assert [(each.split, each.samples) for each in result.datasets] == [("train", 30), ("val", 4)]
    assert {sample.label for sample in Dataset(dest / "val")} == {2}


def test_bad_files_are_listed_with_reasons(source, dest):
    (source / "cat/empty.jpg").touch()
    (source / "cat/cut.jpg").write_bytes(jpeg(0)[:-400])
    (source / "dog/page.jpg").write_text("<html>404</html>")
    (source / "dog/notes.pdf").write_text("not counted as an error")
    done = run_pack(source, dest, "--max-errors=3")
    assert "60 images of 3 classes in 1 shard," in done.stdout
    assert "Skipped 3 bad files and left out 1 other file" in done.stdout
    assert "Detected" in done.stderr and "100%" in done.stderr
    reasons = {line["name"]: line["reason"] for line in skipped(dest)}
    assert list(reasons) == ["cat/cut.jpg", "cat/empty.jpg", "dog/page.jpg", "dog/notes.pdf"]
    assert "empty" in reasons["cat/empty.jpg"] and "truncated" in reasons["cat/cut.jpg"]


def test_too_many_bad_files_fail_and_a_higher_limit_carries_on(source, dest):
    for i in range(101):
        (source / f"cat/empty{i}.jpg").touch()
    with pytest.raises(ShardkitError, match=r"101 files .* allows 100"):
        pack(source, dest)
    assert len(skipped(dest)) == 101 and not (dest / "manifest.json").exists()
    (dataset,) = pack(source, dest, max_errors=101).datasets
    assert (dataset.samples, dataset.resumed, dataset.skipped) == (60, 60, 101)


def test_one_percent_of_a_large_source_may_be_bad(tmp_path, monkeypatch):
    def attempt(bad):
        entries = [Skip(f"{i}", "bad") for i in range(bad)]
        entries += [Item(i, "a", jpeg(0, 8, 8)) for i in range(10_200 - bad)]
        use_source(monkeypatch, [ListPart("all", entries, streamed=True)])
        return pack("list", tmp_path / str(bad))

    assert attempt(102).skipped == 102
    with pytest.raises(ShardkitError, match="allows 102"):
        attempt(103)


def test_a_source_without_a_readable_image_leaves_nothing(tmp_path, dest):
    (tmp_path / "source/cat").mkdir(parents=True)
    (tmp_path / "source/cat/a.jpg").write_text("nonsense")
    with pytest.raises(ShardkitError, match=r"no readable image(.|\n)*cat/a.jpg"):
        pack(tmp_path / "source", dest)
    assert not dest.exists()


def test_space_that_may_be_short_is_warned_of(source, tmp_path, monkeypatch):
    items = [Item(i, f"{i}.jpg", jpeg(i), i % 2) for i in range(30)]
    use_source(monkeypatch, [ListPart(str(i), items[i : i + 2]) for i in range(0, 30, 2)])
    with warnings.catch_warnings(action="error"):
        size = pack(source, tmp_path / "roomy").datasets[0].bytes
    usage = shutil.disk_usage(tmp_path)._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 2)
    with pytest.warns(ShardkitWarning, match="Space looks short"):
        pack(source, tmp_path / "tight")
    usage = usage._replace(free=size // 2)
    with pytest.raises(ShardkitError, match="not enough room"):
        pack(source, tmp_path / "short")
    assert len(list(tmp_path.glob("short/**/*.run"))) == 1


def test_json_and_exit_codes(source, dest, tmp_path):
    done = run_pack(source, dest, "--json", "--no-shuffle", "--quiet")
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr, result["samples"]) == (0, "", 60)
    assert result["datasets"][0]["status"] == "packed"
    assert "already packed" in run_pack(source, dest, "--no-shuffle").stdout
    for arguments, code, words in [
        ([tmp_path / "nowhere", tmp_path / "x"], 1, "nowhere"),
        ([source, tmp_path / "x", "--quality=101"], 2, "--quality"),
        ([source, dest], 1, "--shuffle was off and is now on"),
    ]:
        done = run_pack(*arguments)
        assert done.returncode == code and words in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "x").exists()


def test_without_workers_ray_is_not_imported(source, dest):
    code = "import sys, shardkit; shardkit.pack(*sys.argv[1:], workers=0); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, source, dest], text=True)
    assert "PIL" in output.split() and not {"ray", "torch"} & set(output.split())
