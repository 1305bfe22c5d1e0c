"""What a release stored must open in every later one. Never make these files again.

Each folder holds a dataset of that format version, packed from `picture(32, 24, seed=i)` at
`{"ab"[i % 2]}/{i}.jpg` with captions. Beside it are a reader's state and the batches after it.
"""

import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from golden import readers
from packing.support import contents
from support.pictures import picture

from shardkit import Dataset, RandomResizedCrop, Reader, UsageError, pack
from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.inspection.verify import verify
from shardkit.plan import randomness
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.state import STATE_VERSION
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore

HERE = Path(__file__).parent
versions = pytest.mark.parametrize("version", [1, 2])  # test_arrays.py has the third


@versions
def test_a_stored_dataset_opens_whole(version):
    dataset = Dataset(HERE / f"v{version}")
    samples = {sample.key: sample for sample in dataset}
    assert (len(dataset), dataset.classes) == (12, ["a", "b"])
    for i in range(12):
        sample = samples[f"{'ab'[i % 2]}/{i}.jpg"]
        assert (sample.label, sample.fields["txt"]) == (i % 2, b"caption %d" % i)
        assert np.abs(sample.image().astype(int) - picture(32, 24, i)).mean() < 12
    command = [sys.executable, "-m", "shardkit", "verify", "--decode", HERE / f"v{version}"]
    subprocess.run(command, check=True, capture_output=True, timeout=100)


def test_a_released_dataset_is_repaired_to_its_own_bytes(tmp_path):
    """Its pictures needed no resizing, so it holds its source's files."""
    source, dest = tmp_path / "source", shutil.copytree(HERE / "v1", tmp_path / "dest")
    for sample in Dataset(dest):
        (path := source / sample.key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sample.fields["jpg"])
        path.with_suffix(".txt").write_bytes(sample.fields["txt"])
    (dest / "shard-000001.tar").unlink()
    (dest / "index.bin").write_bytes(b"")
    pack(source, dest, shard_size=30_000, repair=True, workers=0)
    assert {path.name: path.read_bytes() for path in dest.iterdir()} == {
        path.name: path.read_bytes() for path in (HERE / "v1").iterdir()
    }


def test_stored_masks_boxes_and_original_sizes():
    """Sample i was 32 + 16i wide and 24 high, and was halved. Its right half has the class 150i."""
    dataset = Dataset(HERE / "geometry")
    assert dataset.box_classes == ["cat", "dog"]
    assert index_of(dataset).original_sizes(0, 3).tolist() == [[24, 32], [24, 48], [24, 64]]
    for i, sample in enumerate(dataset):
        half = 8 + 4 * i
        assert decode_mask(sample.fields[MASK]).tolist() == [[1] * half + [150 * i] * half] * 12
        boxes, labels = decode_boxes(sample.fields[BOXES])
        assert boxes.tolist() == [[0.5, 1, 4, 8], [2, 3, 16, 12]][:i]
        assert labels.tolist() == [1, 0][:i]
    assert verify(LocalStore(HERE / "geometry"), decode=True).ok


def test_stored_twins():
    """Sample i has `picture(16, 12, seed=10 + i)`, and a quarter of one's red as its depth."""
    dataset = Dataset(HERE / "paired")
    with Reader(dataset, 2, paired=("hr", "depth"), layout="NHWC") as reader:
        (batch,) = reader
    for i, sample in enumerate(dataset):
        twins = {"hr": picture(16, 12, 10 + i), "depth": picture(8, 6, 20 + i)[..., :1] / 4}
        for name, twin in twins.items():
            assert np.array_equal(sample.paired(name), twin)
            assert np.array_equal(batch.paired[name][i], twin)
    assert verify(LocalStore(HERE / "paired"), decode=True).ok


def test_stored_splits_with_their_columns_and_skips():
    """Sample i is `picture(16, 12, seed=i)` with {"n": i}. An append brought 6, and `test`."""
    for split, numbers in {"train": [0, 1, 2, 3, 6], "val": [4, 5], "test": [7]}.items():
        dataset = Dataset(HERE / "splits" / split)
        assert dataset.classes == ["a", "b", "c"]
        assert sorted(dataset.column("n")) == numbers
        for sample, i in zip(dataset, dataset.column("n"), strict=True):
            label = i % 2 if i < 6 else 2
            assert (sample.key, sample.label) == (f"{'abc'[label]}/{i}.jpg", label)
            assert np.abs(sample.image().astype(int) - picture(16, 12, i)).mean() < 16
        assert verify(LocalStore(HERE / "splits" / split), decode=True).ok
    assert index_of(Dataset(HERE / "splits/train")).manifest.skipped == 2


def test_stored_splits_are_repaired_and_grow(tmp_path):
    source, dest = tmp_path / "source", shutil.copytree(HERE / "splits", tmp_path / "dest")
    for split in ("train", "val", "test"):
        for sample in Dataset(dest / split):
            (path := source / split / sample.key).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sample.fields["jpg"])
            path.with_suffix(".json").write_bytes(sample.fields["json"])
    for lost in [*dest.glob("*/*.tar"), dest / "train/index-1.bin", dest / "test/index.bin"]:
        lost.unlink()
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == contents(HERE / "splits")
    shutil.move(source / "test/c", source / "val/c")
    (source / "test").rmdir()
    with pytest.raises(UsageError, match=r"c/7\.jpg: it is in .*test"):
        pack(source, dest, append=True, workers=0)
    shutil.rmtree(dest / "test")
    result = pack(source, dest, append=True, workers=0)
    assert [each.added for each in result.datasets] == [0, 1]
    assert Dataset(dest / "val").column("n")[-1] == 7


def test_a_split_of_a_stored_dataset_that_grew_is_the_releases_and_lasts(tmp_path):
    dest = shutil.copytree(HERE / "v2", tmp_path / "dest")
    released = {"a/6.jpg", "b/3.jpg", "b/1.jpg", "b/7.jpg", "b/9.jpg", "a/8.jpg"}
    assert set(Dataset(dest).split(0.5, seed=1)[0].keys) == released
    for first in (20, 24):
        numbers = range(first, first + 4)
        rows = [{"image": picture(32, 24, i), "label": "a", "key": f"new{i}"} for i in numbers]
        pack(rows, dest, append=True, workers=0)
        keys = Dataset(dest).split(0.5, seed=1)[0].keys
        assert {key for key in keys if "new" not in key} == released


def test_stored_index_of_foreign_tars():
    dataset = Dataset(HERE / "indexed")
    assert (len(dataset), dataset.classes) == (4, ["a", "b"])
    for i, sample in enumerate(dataset):
        assert sample.key == f"{'long/' * 25 * (i == 1)}{i}.png"
        assert (sample.label, sample.fields["txt"]) == (i % 2, b"caption %d" % i)
        assert np.abs(sample.image().astype(int) - picture(16, 12, i)).mean() < 1
    assert verify(LocalStore(HERE / "indexed"), decode=True).ok


@versions
def test_a_stored_state_resumes_with_the_same_samples_and_crops(version):
    stored = json.loads((HERE / f"v{version}-reader.json").read_text())
    crop = RandomResizedCrop(2, flip=True)
    with Reader(HERE / f"v{version}", crop=crop, **stored["arguments"]) as reader:
        reader.load_state_dict(stored["state"])
        batches = [*reader, *reader]
    assert [batch.indices.tolist() for batch in batches] == stored["indices"]
    pixels = np.concatenate([batch.images for batch in batches]).ravel().astype(int)
    assert np.abs(pixels - list(bytes.fromhex(stored["pixels"]))).max() <= 1


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_stored_states_resume_by_the_rules_that_they_began_under(version):
    for name, stored in json.loads((HERE / f"states-{version}.json").read_text()).items():
        with readers.reader(name) as first, readers.reader(name) as second:
            first.load_state_dict(stored["state"])
            batches = list(first)
            second.load_state_dict(first.state_dict())
            batches += second
        assert [batch.keys for batch in batches] == stored["keys"], name
        pixels = np.concatenate([batch.images.ravel() for batch in batches]).astype(int)
        assert np.abs(pixels - list(bytes.fromhex(stored["pixels"]))).max() <= 1


def planned_digest(count, shuffle):
    """The stored dataset is too small to show the sizes of chunks and windows; this is not."""
    marks = np.append(np.arange(0, count, 20), count)
    extents = Extents(marks, marks * 30_000)
    position = Position(2, ((Setup(3, 256, 512 << 20), 5),))
    schedule = Schedule(extents, Order(shuffle, 7, False), Setup(8, 128, 256 << 20), 5)
    samples = [window.samples for window in itertools.islice(schedule.windows(position), 9)]
    return hashlib.sha256(np.concatenate(samples).astype("<i8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("count", "shuffle", "digest"),
    [
        (4_000, True, "cb593bc7799ab5cb"),
        (12_000, True, "a7da55dff0acf4d5"),
        (200_000, True, "f57ca774c7e6bb4f"),
        (200_000, False, "5d922265bc73a4f6"),
    ],
)
def test_the_order_that_states_rely_on(count, shuffle, digest):
    assert planned_digest(count, shuffle) == digest


def resumed_digest(seed):
    """Every rank's rest of an epoch, after three changes of setup that `seed` picks."""
    numbers = (int(word) for word in randomness.words(seed, np.arange(100)))
    count = 3000 + next(numbers) % 30_000
    marks = np.append(np.arange(0, count, 1 + next(numbers) % 9), count)
    extents = Extents(marks, marks * 30_000 + marks**2 % 20_000)
    order, position = Order(seed % 4 > 0, seed, seed % 3 == 0), Position(1)
    for _ in range(4):
        setup = Setup(1 + next(numbers) % 9, 8 + next(numbers) % 30, 4 << 20 + next(numbers) % 10)
        stopped, schedule = position, Schedule(extents, order, setup, 0)
        steps = 1 + next(numbers) % (schedule.steps_left(position) // 2)
        position = Position(1, (*position.history, (setup, steps)))
    digest = hashlib.sha256()
    for rank in range(setup.world_size):
        windows = Schedule(extents, order, setup, rank).windows(stopped)
        for window in itertools.takewhile(lambda window: window.epoch == 1, windows):
            digest.update(window.samples.astype("<i8").tobytes() + repr(window.reads).encode())
    return digest.digest()


def test_the_order_after_several_changes_of_setup():
    digest = hashlib.sha256(b"".join(map(resumed_digest, range(40))))
    assert digest.hexdigest()[:16] == "e06cd455a5f4c060"  # from the release
