import multiprocessing
import os
import signal
import time
from functools import partial

import psutil
import pytest
from support.pictures import write_dataset, write_folder

from shardkit import Dataset
from shardkit.bench import probe
from shardkit.bench.findings import BenchOptions, Findings
from shardkit.bench.judge import judge_epochs
from shardkit.bench.probe import dataset as dataset_probes
from shardkit.bench.probe import folder as folder_probes
from shardkit.bench.probe import runner
from shardkit.bench.probe.runner import FORK, ProbeFailed, ProbeRunner, TimelineRecorder
from shardkit.plan.extents import Extents
from shardkit.reading.dataset import index_of
from shardkit.storage import Store, page_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
run = partial(ProbeRunner("data", BenchOptions()).run, "probe")


def test_endless_work_is_ended_and_no_process_is_left():
    def work(tally):
        tally.start()
        while True:
            tally.add(1, 10)

    before = multiprocessing.active_children()
    done = run(work, 2, seconds=0.05)
    assert done.seconds >= 0.05 and done.bytes == 10 * done.images > 0
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (lambda: open("/no/such/file").close(), "No such file"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed"),
        (lambda: time.sleep(60), "nothing arrived"),
    ],
)
def test_one_readers_failure_ends_them_all(mishap, words, monkeypatch):
    if words == "nothing arrived":
        monkeypatch.setattr(runner, "_STUCK_SECONDS", 0.3)

    def work(tally):
        if tally.rank:
            mishap()
        tally.start()

    with pytest.raises(ProbeFailed, match=f"data .*{words}"):
        run(work, 2)


def test_a_real_leak_is_seen():
    def work(tally):
        # Growth is judged against the process, which is a copy of one that other tests have grown.
        kept, size = [], max(4_000_000, psutil.Process().memory_info().rss // 150)
        tally.start()
        for _ in range(50):
            kept.append(b"x" * size)
            time.sleep(0.02)
            tally.add(100)
        tally.finish()

    found = Findings("data", "folder", BenchOptions(epochs=2), 2500, "exact", 0, None, None, {}, {})
    found.epochs = run(work, 1)
    assert judge_epochs(found).growing_memory


def test_a_timeline_stays_small():
    recorder = TimelineRecorder([], limit=10)
    for images in range(100):
        recorder.sample(images, 0)
    timeline = recorder.timeline
    assert len(timeline.points) <= 10
    assert (timeline.points[0].images, timeline.points[-1].images) == (0, 99)


def test_ranks_share_the_readers_plan_between_them(tmp_path, monkeypatch):
    index = index_of(Dataset(write_dataset(tmp_path, [70, 90, 40])))
    monkeypatch.setattr(dataset_probes, "BUFFER_BYTES", 200_000)
    extents = Extents(index.marks()["sample"], index.marks()["position"])
    reader = run(partial(dataset_probes.fetch_as_reader, index, extents), 3)
    assert reader.bytes == index.manifest.size - 3 * 1024 and reader.reads > 3
    assert run(partial(dataset_probes.read_as_webdataset, index), 2).images == 200


def test_a_store_that_is_not_a_folder_is_measured_through_its_reads(tmp_path, monkeypatch):
    dataset = Dataset(write_dataset(tmp_path, [7, 9]))
    index = index_of(dataset)
    local = index.store

    class Remote(Store):
        location, parallel_reads = "remote", 4
        size, read_into = local.size, local.read_into

    index.store = Remote()
    monkeypatch.setattr(probe, "_open", lambda *_: dataset)
    (found,) = probe.measure(["remote"], BenchOptions(seconds=0.2))
    assert found.reads["webdataset"].images > 0 and found.storage.images > 15
    assert not found.cold and found.uncached == 1


def test_only_the_files_that_are_read_are_evicted(tmp_path, monkeypatch):
    files = list(map(str, write_folder(tmp_path, 9).glob("*/*")))
    evicted = FORK.Value("q")

    def evict(fd):
        evicted.value += 1

    monkeypatch.setattr(page_cache, "evict", evict)
    done = run(partial(folder_probes.read_at_random, files, -1), 1, seconds=1e-9)
    assert evicted.value == done.images == 1


def test_folder_epochs_read_every_file_once_each(tmp_path):
    paths = list(write_folder(tmp_path, 20).glob("*/*"))
    work = partial(folder_probes.read_epochs, list(map(str, paths)), len, 3, 15, FORK.Value("q"))
    done = run(work, 2)
    assert (done.images, done.bytes) == (60, 3 * sum(path.stat().st_size for path in paths))


def test_links_to_one_file_do_not_inflate_the_streaming_rate(tmp_path):
    (tmp_path / "a.jpg").write_bytes(bytes(5000))
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    done = run(partial(folder_probes.read_in_order, list(map(str, tmp_path.iterdir()))), 1)
    assert done.bytes == 5000
