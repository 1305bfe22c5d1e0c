"""`pack --append`, and all that must know a dataset that has grown."""

import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from packing.support import class_folder, contents, jpeg, members, run_pack, skipped
from packing.test_resume import interrupt_after, killed_at
from sources.helpers import write_files
from support import servers
from support.in_process import shardkit_command
from support.pictures import encode

from shardkit import DataError, Dataset, Reader, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.format import sections
from shardkit.format.checking import check_dataset
from shardkit.format.index import open_index
from shardkit.format.manifest import load_dataset, read_manifest
from shardkit.packing import resize
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore, cache, open_store
from shardkit.storage.remote import RemoteStore

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")

OPTIONS = {"size": 24, "shard_size": "15KB", "workers": 0}
RELEASED = Path(__file__).parent.parent / "golden/v1"
WEEK = {f"{name}/new-{i}.jpg": jpeg(100 + i) for i, name in enumerate(["ant", "dog", "ant"] * 3)}


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def source(tmp_path):
    return class_folder(tmp_path / "source", 12)


@pytest.fixture
def dest(source, tmp_path):
    pack(source, tmp_path / "dest", **OPTIONS)
    return tmp_path / "dest"


@pytest.fixture
def grown(source, dest):
    append(write_files(source, WEEK), dest)
    return dest


def append(source, dest, **options):
    return pack(source, dest, append=True, workers=0, **options).datasets[0]


def named(dataset):
    dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    return {s.key: (dataset.classes[s.label], s.fields["jpg"]) for s in dataset}


def assert_sound(folder):
    store, manifest, _ = load_dataset(LocalStore(folder))
    assert check_dataset(store, manifest).ok


def test_old_samples_stay_and_new_ones_follow(source, dest, tmp_path):
    before, old = contents(dest), list(Dataset(dest))
    result = append(write_files(source, WEEK), dest)
    assert (result.status, result.added, result.samples, result.classes) == ("appended", 9, 21, 4)
    dataset = Dataset(dest)
    assert (list(dataset)[:12], dataset.classes) == (old, ["cat", "dog", "eel", "ant"])
    rewritten = {name for name, digest in before.items() if contents(dest)[name] != digest}
    assert rewritten == {"manifest.json", "_info.json", ".huggingface.yaml"}
    pack(source, tmp_path / "whole", **OPTIONS)
    assert named(dest) == named(tmp_path / "whole")
    assert [int(each["cls"]) for each in members(dest)] == dataset.targets
    assert open_index(dest).original_sizes(0, 21).tolist() == [[40, 48]] * 21
    timm = json.loads((dest / "_info.json").read_text())["splits"]["train"]
    assert (timm["num_samples"], timm["filenames"]) == (
        21,
        sorted(p.name for p in dest.glob("*.tar")),
    )
    assert_sound(dest)


def test_a_rerun_decodes_and_changes_nothing(source, grown, monkeypatch):
    before = contents(grown)
    monkeypatch.setattr(resize, "transcode", None)
    assert append(source, grown).status == "nothing new"
    assert contents(grown) == before


def test_the_first_append_is_a_pack(source, dest, tmp_path):
    assert pack(source, tmp_path / "new", append=True, **OPTIONS).datasets[0].status == "packed"
    assert contents(tmp_path / "new") == contents(dest)
    assert json.loads((dest / "manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("fingerprints", [True, False])
def test_changed_content_stops_the_append(tmp_path, fingerprints):
    files = {f"{i}.jpg": jpeg(i) for i in range(6)} | {"list.csv": "path,label,caption\n"}
    rows = [f"{i}.jpg,{'ab'[i % 2]},text {i}\n" for i in range(6)]
    listing = write_files(tmp_path / "in", files) / "list.csv"
    listing.write_text(files["list.csv"] + "".join(rows[:5]))
    pack(listing, dest := tmp_path / "out", **OPTIONS)
    old = list(Dataset(dest))
    if not fingerprints:
        (dest / "fingerprints.bin").unlink()
    rows[:2] = "0.jpg,b,text 0\n", "1.jpg,b,text one\n"
    listing.write_text(files["list.csv"] + "".join(rows))
    write_files(tmp_path / "in", {"2.jpg": jpeg(77), "3.jpg": b"broken"})
    with pytest.raises(UsageError, match=r"on 4 samples.\n.*label.*\n.*caption.*\n.*content"):
        append(listing, dest)
    assert list(Dataset(dest)) == old


def test_it_takes_the_datasets_own_options(source, dest):
    write_files(source, WEEK)
    before = contents(dest)
    for other in [{"size": 256}, {"format": "png"}, {"shuffle": False}, {"overwrite": True}]:
        with pytest.raises(UsageError, match=f"--{next(iter(other))}"):
            append(source, dest, **other)
    with pytest.raises(ShardkitError, match="--append adds"):
        pack(source, dest, **OPTIONS)
    assert contents(dest) == before
    append(source, dest, shard_size=15_000)
    assert {min(sample.image().shape[:2]) for sample in Dataset(dest)} == {24}


def test_labels_that_cannot_be_matched_are_refused(dest, tmp_path):
    before, sample = contents(dest), {"image": jpeg(60), "key": "x"}
    with pytest.raises(UsageError, match="bare numbers"):
        append([sample | {"label": 1}], dest)
    with pytest.raises(UsageError, match="the source has none"):
        append([sample], dest)
    assert contents(dest) == before
    append([sample | {"label": 1}], dest, classes=dest)
    append([sample | {"key": "y", "image": jpeg(61)}], dest, label_column="none")
    append([{"image": jpeg(ord(n[0])), "key": n, "label": n} for n in ("Cat", "bee")], dest)
    dataset = Dataset(dest)
    labels = [dataset.targets[dataset.index_of(key)] for key in ("x", "y", "Cat", "bee")]
    assert (labels, dataset.classes) == ([1, -1, 0, 3], ["cat", "dog", "eel", "bee"])
    pack([sample | {"label": 7}], numbered := tmp_path / "numbered", workers=0)
    with pytest.raises(UsageError, match="bare numbers"):
        append([{"image": jpeg(62), "key": "z", "label": "cat"}], numbered)
    append([{"image": jpeg(62), "key": "z", "label": 9}], numbered)
    assert Dataset(numbered).targets == [7, 9]


@pytest.mark.parametrize("listed", [False, True])
def test_a_known_sample_is_compared_by_its_class_name(dest, tmp_path, listed):
    names = write_files(tmp_path, {"names.txt": "eel\ndog\ncat\n"}) / "names.txt"
    samples = [
        {"image": jpeg(0), "key": "cat/00000.jpg", "label": "CAT"},
        {"image": jpeg(1), "key": "dog/00001.jpg", "label": "eel"},
    ]
    with pytest.raises(UsageError, match=r"on 1 sample.\n  dog/00001.jpg: .* another label"):
        append(samples, dest, classes=names if listed else None)


def test_fields_and_columns_are_carried_on(tmp_path, monkeypatch):
    dest = tmp_path / "out"
    pack([{"image": jpeg(0), "key": "a", "text": "one"}], dest, workers=0)
    with pytest.warns(ShardkitWarning, match="have json, which the old ones lack"):
        append([{"image": jpeg(1), "key": "b", "score": 1}], dest)
    (dest / "columns-1.bin").unlink()  # as if the release had packed it
    append([{"image": jpeg(2), "key": "c", "score": 2}], dest)
    append([{"image": jpeg(3), "key": "d", "score": 3}], dest)
    assert [sorted(each) for each in members(dest)[1:]] == [["jpg", "json", "txt"]] * 3
    with Reader(dest, 4, fields=["txt", "json"]) as reader:
        assert next(iter(reader)).fields["txt"] == [b"one", b"", b"", b""]
    assert_sound(dest)
    for shard in dest.glob("*.tar"):
        shard.unlink()
    np.testing.assert_equal(Dataset(dest).column("score"), [np.nan, 1, 2, 3])


def test_a_mask_is_no_longer_left_out_once_its_image_has_come(tmp_path):
    mask = encode(np.zeros((40, 48), np.uint8), "PNG")
    write_files(tmp_path / "masks", {f"{name}.png": mask for name in "abc"})
    options = {"masks": tmp_path / "masks", **OPTIONS}
    for name, left_out in [("a", 2), ("b", 1)]:
        write_files(tmp_path / "photos", {f"{name}.jpg": jpeg(left_out)})
        result = pack(tmp_path / "photos", tmp_path / "data", append=name == "b", **options)
        assert result.datasets[0].left_out == left_out


def test_masks_and_boxes_are_carried_on(tmp_path):
    def sample(key, name):
        mask = np.full((40, 48), len(name), np.uint8)
        return {
            "image": jpeg(1),
            "key": key,
            "mask": mask,
            "boxes": [[0, 0, 24, 20]],
            "box_labels": [name],
        }

    pack([sample("a", "owl")], dest := tmp_path / "out", size=20, workers=0)
    (dest / "fingerprints.bin").unlink()
    with pytest.raises(UsageError, match="new samples have neither"):
        append([{"image": jpeg(1), "key": "b"}], dest)
    assert append([sample("a", "owl"), sample("b", "beetle")], dest).added == 1
    assert read_manifest(LocalStore(dest)).box_classes == ["owl", "beetle"]
    boxes = [json.loads(each["boxes.json"]) for each in members(dest)]
    assert boxes == [{"boxes": [[0, 0, 12, 10]], "labels": [label]} for label in (0, 1)]
    assert all(each["mask.png"] for each in members(dest))


def test_the_list_of_skipped_files_stays_right(source, tmp_path):
    write_files(source, {"cat/bad.jpg": b"x", "cat/mended.jpg": b"x"})
    pack(source, dest := tmp_path / "out", max_errors=2, **OPTIONS)
    week = write_files(tmp_path / "week", {"cat/mended.jpg": jpeg(55), "dog/worse.jpg": b"x"})
    with pytest.raises(ShardkitError, match="Nothing was added"):
        append(week, dest, max_errors=0)
    assert append(week, dest).skipped == 2
    assert [each["name"] for each in skipped(dest)] == ["cat/bad.jpg", "dog/worse.jpg"]
    write_files(source, WEEK | {"cat/mended.jpg": jpeg(55)})
    assert append(source, dest, max_errors=0).added == 9


def test_splits_keep_one_list_of_classes(tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    class_folder(source / "train", 6)
    class_folder(source / "val", 3, size=(50, 40))
    pack(source, dest, **OPTIONS)
    with pytest.raises(UsageError, match="out/train"):
        append(source / "train", dest)
    append(write_files(source / "train", WEEK), dest / "train")
    assert Dataset(dest / "val").classes == ["cat", "dog", "eel", "ant"]
    write_files(source, {"val/ant/v.jpg": jpeg(70), "test/dog/t.jpg": jpeg(71)})
    result = pack(source, dest, append=True, workers=0)
    assert [each.status for each in result.datasets] == ["nothing new", "appended", "packed"]
    assert (Dataset(dest / "val").targets[-1], Dataset(dest / "test").targets) == (3, [1])
    timm = json.loads((dest / "_info.json").read_text())["splits"]
    assert [timm[name]["num_samples"] for name in ("train", "val", "test")] == [15, 4, 1]
    before = contents(dest)
    for name in ("test/index.bin", "test/shard-000000.tar", "train/shard-000000.tar"):
        (dest / name).unlink()
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == before


def test_a_split_that_was_packed_by_itself_grows_with_its_own_options(tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    class_folder(source / "train", 6)
    class_folder(source / "val", 3, size=(50, 40))
    pack(source, dest, **OPTIONS)
    shutil.rmtree(dest / "val")
    pack(source / "val", dest / "val", size=16, workers=0)
    old = list(Dataset(dest / "val"))
    append(write_files(source, {"val/cat/v.jpg": jpeg(70)}), dest)
    *kept, new = Dataset(dest / "val")
    assert (kept, len(new.image())) == (old, 16)


def test_a_dataset_that_the_release_wrote(tmp_path):
    old = list(Dataset(shutil.copytree(RELEASED, dest := tmp_path / "out")))
    files = {each.key: each.fields["jpg"] for each in old[:3]} | {"c/big.jpg": jpeg(1, 600, 400)}
    files |= {each.key.replace("jpg", "txt"): each.fields["txt"] for each in old[:3]}
    result = append(write_files(tmp_path / "in", files), dest)
    assert (result.added, list(Dataset(dest))[:12]) == (1, old)
    stored = list(old[0].image().shape[:2])
    assert open_index(dest).original_sizes(0, 13).tolist() == [stored] * 12 + [[400, 600]]
    assert_sound(dest)


def test_an_open_reader_carries_on_with_its_dataset(source, dest):
    with (
        servers.Front(servers.files(dest)) as web,  # which tells no versions
        Reader(dest, 4, shuffle=True, buffer_bytes=20_000) as local,
        Reader(web.url, 4, shuffle=True, buffer_bytes=20_000) as remote,
    ):
        keys = Dataset(dest).keys[:]
        for week in range(2):
            append(write_files(source, {f"dog/{week}.jpg": jpeg(60 + week)}), dest)
        for reader in (local, remote) * 2:
            assert sorted(key for batch in reader for key in batch.keys) == sorted(keys)
        assert len(Dataset(web.url)) == 14


@pytest.mark.parametrize("place", ["disk", "web", "cached"])
def test_old_indexes_go_and_a_pickled_dataset_outlives_its_own(tmp_path, monkeypatch, place):
    monkeypatch.setattr(sections, "_WANTED_MARKS", 4)  # so that every append moves the marks
    monkeypatch.setattr(cache, "BLOCK_BYTES", 50)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "columns"))
    dest, pickles = tmp_path / "out", []
    options = {"cache_dir": tmp_path / "cache"} if place == "cached" else {}

    def read(dataset):
        with Reader(dataset, 3, shuffle=True, seed=0, buffer_bytes=60_000) as reader:
            keys = [key for batch in reader for key in batch.keys]
        sizes = index_of(dataset).original_sizes(1, len(dataset)).tolist()
        return keys, sizes, list(dataset), dataset.column("n").tolist()

    with servers.Front(servers.files(dest)) as web:
        for week in range(5):
            numbers = range(week * 4, week * 4 + 4)
            append([{"image": jpeg(n), "key": f"k{n}", "n": n} for n in numbers], dest, size=16)
            dataset = Dataset(dest if place == "disk" else web.url, **options)
            pickles.append((pickle.dumps(dataset), read(Dataset(dest))))
        assert (
            sorted(path.name[-5:] for path in dest.glob("*.bin")) == ["3.bin"] * 4 + ["4.bin"] * 4
        )
        for pickled, wanted in pickles:
            assert read(pickle.loads(pickled)) == wanted
        pack([{"image": jpeg(0)}], dest, overwrite=True)
        if place != "cached":
            with pytest.raises(DataError, match="replaced since it was opened"):
                pickle.loads(pickles[1][0])[0]


def test_a_state_from_before_holds_only_between_epochs(source, dest):
    with Reader(dest, 4, shuffle=True) as reader:
        states = [reader.state_dict() for _ in reader]
    append(write_files(source, WEEK), dest)
    with Reader(dest, 4, shuffle=True) as reader:
        with pytest.raises(UsageError, match=r"had 12 samples.*appended.*set_epoch\(0\)"):
            reader.load_state_dict(states[0])
        with pytest.warns(ShardkitWarning, match="Epoch 1 includes them"):
            reader.load_state_dict(states[-1])
        assert reader.state_dict()["epoch"] == 1
        assert sorted(np.concatenate([batch.indices for batch in reader])) == list(range(21))


def test_every_stretch_of_a_shuffled_epoch_has_its_share_of_new_samples(tmp_path):
    for week, count in enumerate([360, 40]):
        samples = [{"image": jpeg(0), "key": f"{week}/{i}"} for i in range(count)]
        append(samples, tmp_path)
    with Reader(tmp_path, 50, shuffle=True, seed=0, buffer_bytes=100_000) as reader:
        epoch = np.stack([batch.indices for batch in reader])
    assert sorted(epoch.ravel()) == list(range(400))
    assert all(3 <= count <= 7 for count in (epoch >= 360).sum(axis=1))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.lengthy
@pytest.mark.slow
def test_killed_at_every_step(source, dest, tmp_path):
    start, before = dest.rename(tmp_path / "start"), contents(tmp_path / "start")
    original = shutil.copytree(source, tmp_path / "original")
    append(write_files(source, WEEK), shutil.copytree(start, tmp_path / "whole"))
    for step in itertools.count():
        shutil.copytree(start, dest)
        if not killed_at(step, source, dest, append=True, workers=0):
            break
        assert named(dest) in (named(start), named(tmp_path / "whole")), step
        assert_sound(dest)
        if len(Dataset(dest)) == 12:  # what it left is cleared away by any other append
            append(original, other := shutil.copytree(dest, tmp_path / f"other-{step}"))
            assert contents(other) == before, step
        append(source, dest)
        assert contents(dest) == contents(tmp_path / "whole"), step
        shutil.rmtree(dest)
    assert step > 15


def test_an_append_carries_on_from_its_finished_work(source, dest, monkeypatch):
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 4)
    calls = interrupt_after(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        append(write_files(source, WEEK), dest)
    result = append(source, dest)
    assert (result.resumed, result.added, len(calls)) == (8, 9, 10)


def test_an_unfinished_append_does_not_hinder_a_repair(source, dest, tmp_path, monkeypatch):
    before = contents(dest)
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 4)
    interrupt_after(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        append(week := write_files(tmp_path / "week", WEEK), dest)
    (dest / "shard-000000.tar").unlink()
    pack(source, dest, repair=True, **OPTIONS)
    assert contents(dest).items() > before.items()
    assert append(week, dest).resumed == 8


@pytest.mark.lengthy
@pytest.mark.slow
def test_a_bucket_is_whole_after_a_stop_while_publishing(source, grown, tmp_path, monkeypatch):
    transfer, old = RemoteStore.transfer, class_folder(tmp_path / "old", 12)
    with servers.s3_server() as make_bucket:
        bucket = make_bucket()
        url, access = f"{bucket.url}/out", {"storage_options": bucket.options}
        pack(old, url, **OPTIONS, **access)
        for last in ("index-1.bin", "fingerprints-1.bin", "manifest.json"):

            def stopping(self, name, target, new_name, last=last):
                if new_name == last:
                    raise KeyboardInterrupt
                transfer(self, name, target, new_name)

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(RemoteStore, "transfer", stopping)
                append(source, url, **access)
            assert len(list(Dataset(url, **access))) == 21  # it counts before its files move
        append(source, url, **access)
        store = open_store(url, bucket.options)
        assert {n: store.get(n) for n in store.entries()} == {
            p.name: p.read_bytes() for p in grown.iterdir()
        }


@pytest.mark.parametrize(
    "lost",
    [
        ["shard-000000.tar", "shard-000003.tar"],
        ["index-1.bin", "shard-000001.tar"],
        ["original-sizes-1.bin"],
    ],
)
def test_repair(source, grown, lost):
    before = contents(grown)
    for name in lost:
        (grown / name).write_bytes((grown / name).read_bytes()[::-1])
    assert sorted(pack(source, grown, repair=True, workers=0).datasets[0].repaired) == lost
    assert contents(grown) == before


def test_repair_from_each_weeks_source(source, dest, tmp_path):
    append(week := write_files(tmp_path / "week", WEEK), dest)
    before, (first, *_, last) = contents(dest), sorted(dest.glob("*.tar"))
    first.unlink()
    last.unlink()
    with pytest.raises(ShardkitError, match=f"{first.name}: the source.*so far: {last.name}"):
        pack(week, dest, repair=True, workers=0)
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == before
    (dest / "index-1.bin").unlink()
    with pytest.raises(ShardkitError, match="the source of the last append"):
        pack(source, dest, repair=True, workers=0)


def test_overwrite_leaves_nothing_of_the_appends(source, grown, tmp_path):
    pack(source, grown, overwrite=True, size=16, workers=0)
    pack(source, tmp_path / "fresh", size=16, workers=0)
    assert contents(grown) == contents(tmp_path / "fresh")


def test_a_file_in_the_way_is_not_replaced(source, dest):
    mine = dest / f"shard-{len(list(dest.glob('*.tar'))):06d}.tar"
    shutil.copy(dest / "shard-000000.tar", mine)
    with pytest.raises(ShardkitError, match="in the way"):
        append(write_files(source, WEEK), dest)
    assert mine.read_bytes() == (dest / "shard-000000.tar").read_bytes()


@pytest.mark.ray
def test_the_commands(source, dest):
    assert shardkit_command("export", dest, "--for", "open_clip").code == 0
    before = contents(dest)
    write_files(source, WEEK)
    dry_run = " ".join(shardkit_command("pack", source, dest, "--append", "--dry-run").out.split())
    assert "New samples 9 There already 12 New classes 1: ant" in dry_run
    assert "3 ant" in dry_run
    assert contents(dest) == before
    done = run_pack(source, dest, "--append", "--workers", "1")
    assert f"Added 9 images to {dest}, which now has 21 images of 4 classes" in done.stdout
    assert "1 Ray worker" in done.stdout
    assert "9 of them came in 1 append" in shardkit_command("info", dest).out
    assert sum(json.loads((dest / "sizes.json").read_text()).values()) == 21
    assert shardkit_command("verify", dest, "--decode").code == 0
    (dest / "index-1.bin").write_bytes(b"")
    assert "index-1.bin: its checksum does not match" in shardkit_command("verify", dest).out
