"""Samples do not vanish from a pack that succeeds."""

import errno
import itertools
import warnings

import pytest
from packing.support import class_folder, jpeg
from sources.helpers import tar_bytes, write_files
from tqdm import tqdm

import shardkit
from shardkit import ShardkitError, ShardkitWarning, UsageError
from shardkit.packing.limits import too_many_errors
from shardkit.sources import iterables, objects
from shardkit.sources.base import Skip

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(iterables, "PART_ENTRIES", 8)


def pack(source, dest="out", **options):
    return shardkit.pack(source, dest, workers=0, **options)


def pairs(count=20):
    return ((jpeg(n), n % 2) for n in range(count))


class Wrapper:
    def __init__(self, samples):
        self._samples = samples

    def __iter__(self):
        yield from self._samples


@pytest.mark.parametrize("count", [5, 20])
@pytest.mark.parametrize("wrap", [iter, lambda each: map(tuple, each), tqdm, Wrapper])
def test_an_iterator_is_whole_after_a_dry_run_and_a_refusal(wrap, count):
    pack(pairs(2))
    pack(samples := wrap(pairs(count)), dry_run=True)
    with pytest.raises(ShardkitError, match="overwrite=True"):
        pack(samples)
    assert pack(samples, overwrite=True).samples == count


def test_a_refusal_takes_nothing_from_an_iterator():
    pack(pairs(2))
    with pytest.raises(ShardkitError, match="overwrite=True"):
        pack(samples := pairs())
    assert len(list(samples)) == 20


@pytest.mark.parametrize("count", [9, 40])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda each: (pair for pair in each),
        lambda each: (pair for _, pair in zip(itertools.count(), map(tuple, each))),
        lambda each: iter(Wrapper(each)),
    ],
)
def test_a_new_wrapper_does_not_hide_what_a_dry_run_took(wrap, count):
    pack(first := wrap(samples := pairs(count)), dry_run=True)
    for again in wrap(samples), first:
        with pytest.raises(UsageError, match="Make it anew"):
            pack(again)


def test_an_iterator_may_be_packed_in_pieces():
    samples = pairs(25)
    assert [pack(itertools.islice(samples, 10), f"out{n}").samples for n in range(3)] == [10, 10, 5]


def test_a_refusal_of_one_split_publishes_none(tmp_path):
    folders = itertools.product(("train", "val"), ("cat", "dog", "owl"))
    files = {f"{split}/{name}/{n}.jpg": jpeg(n) for n, (split, name) in enumerate(folders)}
    write_files(tmp_path / "in", files | {"val/cat/x.jpg": b"", "val/cat/y.jpg": b""})
    with pytest.raises(ShardkitError, match="--max-errors"):
        pack("in")
    assert not (tmp_path / "out/train").exists()
    assert [each.resumed for each in pack("in", max_errors=2).datasets] == [3, 3]


def test_an_iterator_that_has_lost_samples_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="nope"):
        pack(samples := pairs(), label_column="nope")
    with pytest.raises(UsageError, match="Make it anew"):
        pack(samples)

    def interrupting(pair):
        if pair[0] == jpeg(12):
            raise KeyboardInterrupt
        return pair

    with pytest.raises(KeyboardInterrupt):
        pack(stopped := map(interrupting, pairs()))
    with pytest.raises(UsageError, match="Make it anew"):
        pack(stopped)


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "I/O"), PermissionError(), TimeoutError(), OSError("it is away")]
)
def test_an_error_of_the_moment_stops_the_pack(error, monkeypatch):
    def fail(*_):
        raise error

    class Flaky:
        def __len__(self):
            return 40

        def __getitem__(self, number):
            return fail() if number == 30 else (jpeg(number), 0)

    with pytest.raises(ShardkitError, match="failed at sample 30"):
        pack(Flaky(), max_errors=9)
    monkeypatch.setattr(objects, "_read_file", fail)
    with pytest.raises(ShardkitError, match="Sample 20 cannot be read"):
        pack([*pairs(), ("a.jpg", 0)], max_errors=9)


@pytest.mark.parametrize(("files", "allowed"), [(10, 1), (110, 5), (5000, 100), (1281167, 12811)])
def test_the_default_limit(files, allowed):
    bad = [Skip("a", "bad")]
    assert not too_many_errors(bad * allowed, files, None)
    assert too_many_errors(bad * (allowed + 1), files, None)


@pytest.mark.parametrize("extension", ["HEIC", "jxl", "CR2", "avif"])
def test_a_picture_that_is_not_read_is_a_bad_file(tmp_path, extension):
    source = class_folder(tmp_path / "in", 12)
    write_files(source, {f"cat/{n}.{extension}": b"picture" for n in range(3)})
    with pytest.raises(ShardkitError, match="3 files or samples are bad"):
        pack(source)
    assert pack(source, max_errors=3).samples == 12


def test_a_split_of_pictures_that_are_not_read_counts(tmp_path):
    class_folder(tmp_path / "in/train", 12)
    write_files(tmp_path / "in", {f"val/cat/{n}.heic": b"picture" for n in range(3)})
    with pytest.raises(ShardkitError, match="heic"):
        pack("in")


def test_a_raw_file_beside_its_jpeg_is_no_loss(tmp_path):
    source = class_folder(tmp_path / "in", 6)
    write_files(source, {str(p.with_suffix(".NEF")): b"raw" for p in source.glob("*/*")})
    assert pack(source).datasets[0].left_out == 6


@pytest.mark.parametrize("form", ["damaged", "unread", "list", "tar", "python"])
def test_a_class_that_loses_all_its_samples_stops_the_pack(tmp_path, form):
    source = class_folder(tmp_path / "in", 30)
    rows = [(p.relative_to(source), p.parent.name) for p in source.glob("*/*")]
    rows.append(("owl/a.jpg", "owl"))
    if form == "list":
        text = "".join(f"{path},{label}\n" for path, label in [("path", "label"), *rows])
        source = write_files(source, {"list.csv": text}) / "list.csv"
    else:
        write_files(source, {"owl/a.heic" if form == "unread" else "owl/a.jpg": b"x"})
        warnings.filterwarnings("ignore", ".*hold no images")
    if form == "tar":
        members = {}
        for n, (path, label) in enumerate(rows):
            members |= {f"{n}.jpg": (source / path).read_bytes(), f"{n}.cls": label.encode()}
        source = write_files(tmp_path, {"a.tar": tar_bytes(members)}) / "a.tar"
    elif form == "python":
        source = [(source / path, label) for path, label in rows]
    with pytest.raises(ShardkitError, match=r"class 'owl' is bad(.|\n)*--max-errors 1 "):
        pack(source)
    with pytest.warns(ShardkitWarning) as caught:
        assert pack(source, max_errors=1).samples == 30
    assert "class 'owl' is bad" in str(caught[-1].message)
