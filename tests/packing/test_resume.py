"""A pack may die at any moment. The same command then finishes it, to the same bytes."""

import itertools
import os
import resource
import shutil
import signal
import sys

import pytest
from packing.support import ListPart, class_folder, contents, jpeg, run_pack, use_source

from shardkit import Dataset, ShardkitError, pack
from shardkit.packing import gather, resize, workspace
from shardkit.sources.base import Item

OPTIONS = {"size": 24, "shard_size": "25KB", "workers": 0}
ITEMS = [Item(i, f"{i}.jpg", jpeg(i), f"class{i % 3}") for i in range(20)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(resize, "BATCH_ENTRIES", 4)
    monkeypatch.setattr(gather, "FAN_IN", 3)
    monkeypatch.setattr(gather, "FEW_READS", 1)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it is slow, and no power is cut here


def killed_at(step, *arguments, **options):
    """Pack in a child that is killed just before its `step`-th change to the disk, if any."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    steps = itertools.count()

    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(hook)
        pack(*arguments, **options)
        os._exit(0)
    finally:
        os._exit(1)


def interrupt_after(monkeypatch, images):
    """Ctrl-C, once. Returns a list that grows by one for each image transcoded."""
    calls, transcode = [], resize.transcode

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == images + 1:
            raise KeyboardInterrupt
        return transcode(*arguments, **options)

    monkeypatch.setattr(resize, "transcode", counted)
    return calls


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("case", ["stream", "splits"])
@pytest.mark.lengthy
def test_killed_at_every_step(tmp_path, monkeypatch, case):
    source, start, dest = tmp_path / "source", tmp_path / "start", tmp_path / "dest"
    start.mkdir()
    if case == "stream":
        use_source(monkeypatch, [ListPart("all", ITEMS, streamed=True)])
    else:
        class_folder(source / "train", 12)
        (class_folder(source / "val", 3) / "cat/bad.jpg").touch()
    pack(source, tmp_path / "whole", **OPTIONS)
    expected = contents(tmp_path / "whole")
    for step in itertools.count():
        shutil.copytree(start, dest)
        if not killed_at(step, source, dest, **OPTIONS):
            break
        for manifest in dest.glob("**/manifest.json"):
            dataset = Dataset(manifest.parent)
            assert len([sample.image() for sample in dataset]) == len(dataset), step
        pack(source, dest, **OPTIONS)
        assert contents(dest) == expected, step
        shutil.rmtree(dest)
    assert step > 30


@pytest.mark.parametrize("streamed", [False, True])
def test_finished_work_is_not_done_again(tmp_path, monkeypatch, streamed):
    parts = [ListPart(str(i), ITEMS[i : i + 4]) for i in range(0, 20, 4)]
    use_source(monkeypatch, [ListPart("all", ITEMS, streamed=True)] if streamed else parts)
    calls = interrupt_after(monkeypatch, 12)
    with pytest.raises(KeyboardInterrupt):
        pack("list", tmp_path / "dest", **OPTIONS)
    assert os.listdir(tmp_path / "dest") == [".packing"]
    assert pack("list", tmp_path / "dest", **OPTIONS).datasets[0].resumed == 12
    assert len(calls) == 21


def test_work_is_dropped_if_the_parts_are_now_cut_differently(tmp_path, monkeypatch):
    use_source(monkeypatch, [ListPart("a", ITEMS[:10]), ListPart("b", ITEMS[10:])])
    pack("list", tmp_path / "whole", **OPTIONS)
    interrupt_after(monkeypatch, 12)
    with pytest.raises(KeyboardInterrupt):
        pack("list", tmp_path / "dest", **OPTIONS)
    use_source(monkeypatch, [ListPart("c", ITEMS[5:]), ListPart("d", ITEMS[:5])])
    pack("list", tmp_path / "dest", **OPTIONS)
    assert contents(tmp_path / "dest") == contents(tmp_path / "whole")


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """A source, its whole pack, and a pack that stopped after resizing."""
    source = class_folder(tmp_path / "source")
    pack(source, tmp_path / "whole", **OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(gather.GatherTask, "__call__", sys.exit)
        pack(source, tmp_path / "dest", **OPTIONS)
    return source, tmp_path / "dest", contents(tmp_path / "whole")


def test_unfinished_work_is_not_mixed_with_other_options_and_outlasts_a_touch(unfinished):
    source, dest, expected = unfinished
    with pytest.raises(ShardkitError, match=r"unfinished pack.*--quality was 90 and is now 80"):
        pack(source, dest, **OPTIONS, quality=80)
    os.utime(source / "cat/00000.jpg", (0, 0))
    assert pack(source, dest, **OPTIONS).datasets[0].resumed > 0
    assert contents(dest) == expected


@pytest.mark.parametrize("options", [{}, {"quality": 80}])
def test_the_work_of_another_version_is_done_again(unfinished, tmp_path, monkeypatch, options):
    source, dest, _ = unfinished
    monkeypatch.setattr(workspace, "this_build", lambda: {"shardkit's code": "newer"})
    assert pack(source, dest, **OPTIONS, **options).datasets[0].resumed == 0
    pack(source, tmp_path / "fresh", **OPTIONS, **options)
    assert contents(dest) == contents(tmp_path / "fresh")


def test_a_late_run_of_a_replaced_job_is_not_used(unfinished, tmp_path, monkeypatch):
    """A killed pack's workers may go on writing for some seconds."""
    source, dest, _ = unfinished
    late = {path: path.read_bytes() for path in dest.rglob("*.run")}
    options = {**OPTIONS, "size": 16}
    pack(source, tmp_path / "smaller", **options)
    interrupt_after(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        pack(source, dest, **options, overwrite=True)
    for path, data in late.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert late and pack(source, dest, **options).datasets[0].resumed == 0
    assert contents(dest) == contents(tmp_path / "smaller")


def test_half_written_files_give_their_room_back_before_more_is_written(unfinished, monkeypatch):
    source, dest, _ = unfinished
    folder = next(dest.rglob("*.run")).parent
    left = [folder / ".0123.tar.4567.tmp", folder / "89ab.tar"]  # no note says that it is whole
    for path in left:
        path.write_bytes(bytes(1000))
    monkeypatch.setattr(gather.GatherTask, "__call__", sys.exit)
    with pytest.raises(SystemExit):
        pack(source, dest, **OPTIONS)
    assert any(folder.glob("*.run")) and not any(path.exists() for path in left)


@pytest.mark.parametrize("length", [0, 1000, -1])
def test_a_run_cut_short_by_a_power_cut_is_made_again(unfinished, length):
    source, dest, expected = unfinished
    run = next(dest.rglob("*.run"))
    run.write_bytes(run.read_bytes()[:length])
    pack(source, dest, **OPTIONS)
    assert contents(dest) == expected


def test_a_run_with_a_hole_never_reaches_a_shard(unfinished):
    source, dest, expected = unfinished
    with open(next(dest.rglob("*.run")), "r+b") as run:
        run.write(bytes(512))
    with pytest.raises(ShardkitError, match="power cut"):
        pack(source, dest, **OPTIONS)
    pack(source, dest, **OPTIONS)
    assert contents(dest) == expected


@pytest.mark.parametrize("limit", [100, 20_000, 70_000])  # stops the job's file, a run, a shard
def test_a_write_that_finds_no_room(tmp_path, limit, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a cut .pyc file
    source, dest = class_folder(tmp_path / "source"), tmp_path / "dest"
    done = run_pack(
        source, dest, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert done.returncode == 1 and "Make room" in done.stderr and "Traceback" not in done.stderr
    assert not [*dest.glob("*.json"), *dest.glob("*.tar")]
    pack(source, dest)
    pack(source, tmp_path / "whole")
    assert contents(dest) == contents(tmp_path / "whole")
