"""Stopped at any step, a change leaves DEST the whole old dataset or the whole new one."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import tarfile

import pytest
import webdataset
from packing.support import contents, jpeg
from support.servers import Front, files, forward, s3_server

from shardkit import DataError, Dataset, Reader, ShardkitError, pack
from shardkit.format.changing import INCOMPLETE_NAME
from shardkit.format.checking import check_dataset
from shardkit.format.manifest import NoDataset, load_dataset
from shardkit.inspection.export import export
from shardkit.inspection.splits import find_splits
from shardkit.inspection.summary import summarise
from shardkit.inspection.verify import verify
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.packing.publishing import Publisher
from shardkit.progress import Progress
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore, open_store
from shardkit.storage.remote import retries

pytestmark = pytest.mark.filterwarnings("ignore::shardkit.ShardkitWarning", "ignore:.*fork")

OPTIONS = {"shard_size": "10KB", "workers": 0}
SOURCES = {
    "old": {"": ("cat", "dog")},
    "new": {"": ("ant", "bee")},
    "old splits": {"train": ("cat", "dog"), "val": ("cat", "dog"), "test": ("cat",)},
    "new splits": {"train": ("ant", "cat"), "val": ("ant", "cat")},
}


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it is slow, and no power is cut here


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, seeds = tmp_path_factory.mktemp("sources"), itertools.count()
    for name, splits in SOURCES.items():
        for split, classes in splits.items():
            for label in classes * (2 if split in ("", "train") else 1):
                (folder := root / name / split / label).mkdir(parents=True, exist_ok=True)
                (folder / f"{(seed := next(seeds))}.jpg").write_bytes(jpeg(seed))
    (root / "old/cat/notes.pdf").touch()  # so that only the old one has a skipped.jsonl
    return root


def changing(case, sources, dest, **access):
    """Fill `dest`, and return the command that changes it."""

    def packing(source, **options):
        return lambda: pack(sources / source, dest, **OPTIONS, **options, **access)

    def indexing(**options):
        storage = access.get("storage_options")
        return lambda: index_tars(str(dest), PackOptions(**options), Progress(False), None, storage)

    def from_itself():
        pack(Dataset(dest, **access), dest, overwrite=True, shuffle=False, workers=0, **access)

    old, _, new = case.partition(" to ")
    packing(old if new else "old splits" if case == "append" else "old")()
    folder = open_store(dest, access.get("storage_options"))
    if case == "index":
        folder.each(folder.remove, [n for n in folder.entries() if not n.endswith(".tar")])
        indexing()()
    if case == "repair":
        folder.put("shard-000001.tar", b"")
        folder.remove("index.bin")
    return {
        "itself": from_itself,
        "append": packing("new splits", append=True),
        "index": indexing(overwrite=True, label_column="none"),
        "repair": packing("old", repair=True),
    }.get(case) or packing(new, overwrite=True)


def seen(dest, **access):
    """All that a user finds in every split."""
    found = {}
    for split in ("", "train", "val", "test"):
        with contextlib.suppress(NoDataset):
            dataset = Dataset(where := f"{dest}/{split}", **access)
            assert verify(open_store(where, access.get("storage_options"))).ok
            samples = [(each.key, each.label, each.encoded) for each in dataset]
            found[split] = dataset.classes, samples, summarise(index_of(dataset))["shards"]
    assert sorted(find_splits(open_store(dest, access.get("storage_options"))) or [""]) == sorted(
        found or [""]
    )
    return found


@contextlib.contextmanager
def stopping(step, stop):
    """Call `stop` before the `step`-th change to a file, from the start of publishing on."""
    steps = itertools.count()

    def counted(change):
        return lambda *arguments: (stop(next(steps) - step), change(*arguments))[1]

    def watching(method):
        def watched(*arguments):
            if not patched:
                patched.append(True)
                for name in ("transfer", "remove", "remove_all"):
                    patch.setattr(LocalStore, name, counted(getattr(LocalStore, name)))
            return method(*arguments)

        return watched

    with pytest.MonkeyPatch.context() as patch:
        patched = []
        for name in ("commit", "transfer"):
            patch.setattr(Publisher, name, watching(getattr(Publisher, name)))
        yield


def kill(command, step):
    """Whether it was stopped, as for the next two."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    try:
        with stopping(step, lambda past: past or os.kill(os.getpid(), signal.SIGKILL)):
            command()
        os._exit(0)
    finally:
        os._exit(1)


def interrupt(command, step):
    try:
        with stopping(step, lambda past: past or signal.raise_signal(signal.SIGINT)):
            command()
    except KeyboardInterrupt:
        return True
    return False


def fill_the_disk(command, step):
    def stop(past):
        if past >= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with stopping(step, stop):
            command()
    except ShardkitError as error:
        assert "No space left" in str(error)
        return True
    return False


CASES = {
    "old to new": interrupt,
    "old splits to new splits": kill,
    "old splits to new": fill_the_disk,
    "old to new splits": fill_the_disk,
    "itself": kill,
    "append": fill_the_disk,
    "index": kill,
    "repair": kill,
}


@pytest.mark.lengthy
@pytest.mark.parametrize(("case", "stop"), CASES.items())
def test_on_a_disk(sources, tmp_path, case, stop):
    command = changing(case, sources, dest := tmp_path / "dest")
    (dest / "notes.txt").write_text("mine")
    start = shutil.copytree(dest, tmp_path / "start")
    old = None if case == "repair" else seen(dest)
    command()
    new, whole, states = seen(dest), contents(dest), []
    for step in itertools.count():
        shutil.rmtree(dest)
        shutil.copytree(start, dest)
        if not stop(command, step):
            break
        states.append([old, new].index(seen(dest)) if old else step > 0)
        command()
        assert seen(dest) == new, step
        assert contents(dest) == whole or (case == "itself" and states[-1]), step
        assert not (dest / ".packing").exists()
    assert states == sorted(states) and {*states} == {0, 1}


@pytest.mark.lengthy
@pytest.mark.parametrize("case", ["old to new"])
def test_in_a_bucket(sources, monkeypatch, case):
    """It is read before each change, as a kill would leave it. The server fails at some."""
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    with s3_server() as make_bucket, Front(forward((bucket := make_bucket()).port)) as front:
        dest, direct = f"{bucket.url}/out", {"storage_options": bucket.options}
        through = {**bucket.through(front), "max_retries": 1, "parallel_reads": 1}
        command = changing(case, sources, dest, storage_options=through)
        start, old, changes, states = bucket.contents("out"), seen(dest, **direct), [], []

        def is_change(method, target):
            elsewhere = ".packing/" in target and "journal" not in target
            return method in ("PUT", "POST", "DELETE") and not elsewhere

        def identities():
            for split in ("",) if case == "old to new" else ("", "train", "val", "test"):
                with contextlib.suppress(NoDataset):
                    store, manifest, _ = load_dataset(open_store(f"{dest}/{split}", bucket.options))
                    yield manifest.index.sha256, check_dataset(store, manifest).ok

        def watch(*request):
            if is_change(*request):
                changes.append(request)
                states.append(list(identities()))

        front.fault = watch
        command()
        new, whole, last = seen(dest, **direct), bucket.contents("out"), list(identities())
        order = [[states[0], last].index(state) for state in states]
        assert order == sorted(order) and {*order} == {0, 1} and all(ok for _, ok in last)
        for step in (order.index(1) - 1, len(changes) * 2 // 3):
            bucket.fs.rm(f"{bucket.name}/out", recursive=True)
            bucket.fs.pipe({f"{bucket.name}/out/{name}": data for name, data in start.items()})
            steps = itertools.count(-step)
            front.fault = lambda *r, steps=steps: (
                500 if is_change(*r) and next(steps) >= 0 else None
            )
            with pytest.raises(ShardkitError):
                command()
            assert seen(dest, **direct) == [old, new][order[step]]
            front.fault = lambda *_: None
            command()
            assert bucket.contents("out") == whole


def stop_while_moving(command):
    """The new dataset counts, and only some of its files have arrived."""
    transfer, stopped = LocalStore.transfer, []

    def failing(self, file, target, new_name):
        if stopped or (new_name == "shard-000001.tar" and ".packing" not in target.location):
            stopped.append(True)
            raise OSError(errno.EIO, "stopped")
        transfer(self, file, target, new_name)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ShardkitError, match="stopped"):
        patch.setattr(LocalStore, "transfer", failing)
        command()


def test_readers_of_a_half_moved_dataset(sources, tmp_path):
    command = changing("old splits to new splits", sources, dest := tmp_path / "dest")
    before = Dataset(dest / "train")
    stop_while_moving(command)
    (tmp_path / "link").symlink_to(dest / "train")
    with Front(files(tmp_path)) as web:
        places = dest / "train", tmp_path / "link", f"{web.url}/dest/train"
        during = [Dataset(place) for place in places]
        with pytest.raises(DataError, match="replaced since it was opened"):
            list(before)
        for refused in (
            lambda: pack(dest / "train/shard-*.tar", tmp_path / "other"),
            lambda: export(LocalStore(dest), ["dali"], False, Progress(False)),
        ):
            with pytest.raises(ShardkitError, match="still moving"):
                refused()
        for _ in range(2):
            for dataset in during:
                with Reader(dataset, 4) as reader:
                    assert sorted(next(iter(reader)).labels) == [0, 0, 1, 1]
                assert dataset.classes == ["ant", "cat"]
            command()  # it finishes, and then it replaces the dataset by an equal one


def test_a_replacement_that_counts_is_finished_and_not_packed_again(sources, tmp_path):
    stop_while_moving(command := changing("old to new", sources, tmp_path))
    assert command().datasets[0].status == "already packed"


def test_a_pattern_finds_no_old_shard_beside_a_new_one_and_stops_its_reader(sources, tmp_path):
    command = changing("old to new", sources, tmp_path)
    old = contents(tmp_path)
    stop_while_moving(command)
    _, shard = found = sorted(tmp_path.glob("shard-*.tar"))
    with pytest.raises(tarfile.ReadError, match="incomplete"):
        list(webdataset.WebDataset([str(each) for each in found], shardshuffle=False))
    assert contents(tmp_path)[shard.name] != old[shard.name] and tarfile.is_tarfile(shard)


def test_a_copy_that_was_begun_while_shards_moved(sources, tmp_path):
    pack(sources / "new", dest := tmp_path / "dest", **OPTIONS)
    whole = contents(dest)
    (dest / INCOMPLETE_NAME).write_text("Shards are missing here.")
    with pytest.raises(ShardkitError, match="still moving"):
        index_tars(str(dest), PackOptions(max_errors=100), Progress(False), str(tmp_path / "index"))
    pack(sources / "new", dest, repair=True)
    assert contents(dest) == whole


@pytest.mark.parametrize("source", ["new", "new splits"])
def test_some_shards_of_a_first_pack_are_no_source(sources, tmp_path, source):
    def command():
        pack(sources / source, tmp_path / "dest", **OPTIONS)

    def stop(self, *_):
        raise OSError(errno.EIO, "stopped")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Publisher, "_undo", stop)
        stop_while_moving(command)
    with pytest.raises(ShardkitError, match="still moving"):
        pack(tmp_path / "dest", tmp_path / "other")
    command()
    assert (
        pack(tmp_path / "dest", tmp_path / "other").samples == {"new": 4, "new splits": 6}[source]
    )


def test_a_half_moved_dataset_whose_work_was_deleted_is_absent(sources, tmp_path):
    stop_while_moving(command := changing("old to new", sources, tmp_path))
    shutil.rmtree(tmp_path / ".packing")
    assert not seen(tmp_path)
    command()
    assert Dataset(tmp_path).classes == ["ant", "bee"]
    assert all(map(tarfile.is_tarfile, tmp_path.glob("*.tar")))


def test_a_failure_in_the_last_split_leaves_all_as_it_was(sources, tmp_path):
    changing("old splits to new splits", sources, dest := tmp_path / "dest")
    source, before = shutil.copytree(sources / "new splits", tmp_path / "source"), contents(dest)
    next(source.glob("val/*/*.jpg")).write_bytes(b"")
    with pytest.raises(ShardkitError, match=r"skipped\.jsonl lists them"):
        pack(source, dest, overwrite=True, max_errors=0, **OPTIONS)
    assert contents(dest).items() >= before.items() and not (dest / "val/skipped.jsonl").exists()
    pack(sources / "old splits", dest, **OPTIONS)
    assert contents(dest) == before


@pytest.mark.parametrize("dest", [".", "link"])
def test_the_folder_itself_stays(sources, tmp_path, monkeypatch, dest):
    (folder := tmp_path / "folder").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder if dest == "." else tmp_path)
    before = folder.stat()
    changing("old to new", sources, dest)()
    assert Dataset(dest).classes == ["ant", "bee"] and (tmp_path / "link").is_symlink()
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


def test_a_private_dataset_stays_private(sources, tmp_path):
    command = changing("old to new splits", sources, tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    stop_while_moving(command)
    command()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {
        0o600
    }


def test_too_little_room_stops_before_a_shard_is_written(sources, tmp_path, monkeypatch):
    commands = [changing(case, sources, tmp_path / case) for case in ("old to new", "index")]
    before, usage = contents(tmp_path), shutil.disk_usage(tmp_path)._replace(free=100)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        for command in commands:
            with pytest.raises(ShardkitError, match=r"not enough room: about .* 100B is free"):
                command()
    assert contents(tmp_path).items() >= before.items()
    assert not list(tmp_path.glob("*/.packing/**/*.tar"))
    assert commands[0]().datasets[0].resumed == 4


def test_a_mount_that_cannot_rename_is_told_to_use_the_url(sources, tmp_path, monkeypatch):
    def replace(old, new):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), old, None, new)

    commands = [changing(case, sources, tmp_path / case) for case in ("old to new", "index")]
    monkeypatch.setattr(os, "replace", replace)
    for command in commands:
        with pytest.raises(ShardkitError, match="s3://"):
            command()
