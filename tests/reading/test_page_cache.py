import ctypes
import itertools
import mmap
import os
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from shardkit import RandomResizedCrop, Reader
from shardkit.plan.schedule import Schedule
from shardkit.reading import fetch, memory, pipeline
from shardkit.reading.distributed import ranks
from shardkit.storage import LocalStore, machine, page_cache
from shardkit.storage.machine import may_seek, memory_for_cache, usable_cores
from shardkit.storage.store import ShortRead


def cached_share(path):
    pages = np.memmap(path, mode="r")
    flags = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    address, out = ctypes.c_void_p(pages.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), out) == 0
    return (flags & 1).mean()


def evict(path):
    with open(path) as file:
        os.fsync(file.fileno())
        page_cache.evict(file.fileno())
    if cached_share(path):
        pytest.skip("this file system keeps its files in memory")


@pytest.mark.parametrize(
    ("choice", "room", "kept"),
    [("auto", 10**9, True), ("auto", 10**5, False), ("keep", 10**5, True), ("drop", 10**9, False)],
)
def test_only_a_dataset_that_fits_stays_cached(copy, monkeypatch, choice, room, kept):
    shard = copy / "shard-000000.tar"
    evict(shard)
    monkeypatch.setattr(ranks, "memory_for_cache", lambda: room)
    with Reader(copy, 8, shuffle=True, seed=0, page_cache=choice, buffer_bytes=99_000) as reader:
        list(reader)
        assert reader.stats()["page_cache"] == ("keep" if kept else "drop")
    assert cached_share(shard) == pytest.approx(float(kept), abs=0.05)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "5000",
            "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/hidden\n2:cpu,cpuacct:/docker/hidden",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_container_limits_count(tmp_path, files):
    for name, text in {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (memory_for_cache(tmp_path), usable_cores(tmp_path)) == (4000, 1)
    (tmp_path / "proc/self/cgroup").unlink()
    assert memory_for_cache(tmp_path) == 800 * 1024


def read_cached(path, offset, size):
    out = bytearray(size)
    found = LocalStore(path.parent).read_cached(path.name, [(offset, memoryview(out))])
    return out if found else None


@pytest.fixture
def shard(copy):
    path = copy / "shard-000000.tar"
    path.read_bytes()
    if not read_cached(path, 0, 1):
        pytest.skip("this file system cannot tell what is cached")
    return path


def epoch(folder, **options):
    with Reader(folder, 4, shuffle=True, seed=0, crop=RandomResizedCrop(8), **options) as reader:
        return [(batch.indices.tolist(), batch.images.tobytes()) for batch in reader]


def test_a_cached_read_gives_all_or_nothing_and_leaves_the_disk_alone(shard):
    size = shard.stat().st_size
    assert read_cached(shard, 5000, 9000) == shard.read_bytes()[5000:14000]
    assert not read_cached(shard, size - 10, 20) and not read_cached(shard, size + 9000, 20)
    evict(shard)
    before = psutil.Process().io_counters().read_bytes
    assert not read_cached(shard, 5000, 9000)
    assert psutil.Process().io_counters().read_bytes == before
    shard.write_bytes(b"")
    assert not read_cached(shard, 0, 1)


def test_cached_batches_do_not_wait_for_their_window(shard, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(fetch, "_EARLY_SECONDS", 60)
    monkeypatch.setattr(pipeline, "_EARLY_SAMPLES", 10)
    monkeypatch.setattr(LocalStore, "stream_cached", lambda *args: released.wait(60))
    with Reader(shard.parent, 4, shuffle=True, page_cache="keep", timeout=5) as reader:
        batches = iter(reader)
        assert len(list(itertools.islice(batches, 3))) == 3
        released.set()
        batches.close()


@pytest.mark.parametrize("cached", ["all", "some", "too slow"])
def test_early_samples_change_no_batch(shard, monkeypatch, cached):
    monkeypatch.setattr(pipeline, "_EARLY_SAMPLES", 10)
    monkeypatch.setattr(fetch, "_EARLY_SECONDS", 0 if cached == "too slow" else 60)
    if cached == "some":
        evict(shard.with_name("shard-000002.tar"))
    assert epoch(shard.parent, page_cache="keep") == epoch(shard.parent, page_cache="drop")


@pytest.fixture
def reads(monkeypatch):
    """Notes the reads of shards. With `meet`, the first two wait until they run side by side."""
    noted = SimpleNamespace(disk=[], cache=[], meet=False)
    meeting, numbers = threading.Barrier(2), itertools.count()

    def note(method, into):
        original = getattr(LocalStore, method)

        def noting(self, name, offset, out, **options):
            into.append((threading.current_thread().name, name, offset))
            if noted.meet and next(numbers) < 2:
                meeting.wait(20)
            return original(self, name, offset, out, **options)

        monkeypatch.setattr(LocalStore, method, noting)

    note("stream_into", noted.disk)
    note("stream_cached", noted.cache)
    monkeypatch.setattr(
        Schedule, "windows", lambda *a, f=Schedule.windows: itertools.islice(f(*a), 1)
    )
    monkeypatch.setattr(fetch, "_EARLY_SECONDS", 0)
    return noted


@pytest.mark.parametrize(("choice", "seeks"), [("keep", True), ("drop", False)])
def test_the_cache_and_an_ssd_are_read_on_several_threads(shard, monkeypatch, reads, choice, seeks):
    expected = epoch(shard.parent)
    monkeypatch.setattr(LocalStore, "may_seek", lambda *arguments: seeks)
    reads.meet, reads.disk[:], reads.cache[:] = True, [], []
    assert epoch(shard.parent, page_cache=choice) == expected
    used, unused = (reads.cache, reads.disk) if seeks else (reads.disk, reads.cache)
    assert {thread for thread, *_ in used} == {"shardkit-read"} and not unused


@pytest.mark.parametrize(("choice", "cold"), [("drop", []), ("keep", [0, 2]), ("keep", [2])])
def test_a_hard_disk_keeps_one_stream_in_order(shard, monkeypatch, reads, choice, cold):
    expected, shards = epoch(shard.parent), sorted(shard.parent.glob("*.tar"))
    monkeypatch.setattr(LocalStore, "may_seek", lambda *arguments: True)
    for number in cold:
        evict(shards[number])
    reads.disk[:], reads.cache[:] = [], []
    assert epoch(shard.parent, page_cache=choice) == expected
    assert {thread for thread, *_ in reads.disk} == {"shardkit-fetch"}
    assert reads.disk == sorted(reads.disk)
    assert {shards[number].name for number in cold} <= {name for _, name, _ in reads.disk}
    assert bool(reads.cache) == (cold == [2])  # a cold start is not asked about any further


@pytest.mark.parametrize(
    ("number", "seeks"),
    [
        ((8, 0), True),
        ((8, 1), True),
        ((259, 0), False),
        ((259, 1), False),
        ((7, 0), True),
        ((0, 30), False),
        ((0, 31), True),
    ],
    ids=["hard disk", "its partition", "SSD", "an SSD's partition", "loop", "tmpfs", "NFS"],
)
def test_only_an_ssd_or_memory_is_known_not_to_seek(tmp_path, number, seeks):
    files = {
        "proc/self/mountinfo": "25 1 0:30 / /dev/shm rw shared:4 - tmpfs tmpfs rw\n"
        "26 1 0:31 / /data rw - nfs4 server:/data rw",
        "hdd/queue/rotational": "1\n",
        "hdd/1/partition": "1\n",
        "ssd/queue/rotational": "0\n",
        "ssd/1/partition": "1\n",
        "loop0/queue/rotational": "0\n",
        "loop0/loop/backing_file": "/image\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (block := tmp_path / "sys/dev/block").mkdir(parents=True)
    links = {"8:0": "hdd", "8:1": "hdd/1", "259:0": "ssd", "259:1": "ssd/1", "7:0": "loop0"}
    for name, device in links.items():
        (block / name).symlink_to(tmp_path / device)
    assert may_seek(os.makedev(*number), tmp_path) == seeks


@pytest.mark.parametrize(("offset", "place"), [(4096, 0), (512, 1024), (100, 0), (4096, 3)])
def test_a_read_around_the_cache_takes_any_alignment(copy, offset, place):
    store, name, out = LocalStore(copy), "shard-000000.tar", memory.allocate(20_000)[place:][:8192]
    data = (copy / name).read_bytes()
    store.stream_into(name, offset, out.data, keep_cached=False)
    assert out.tobytes() == data[offset:][:8192]
    os.truncate(copy / name, offset + 4096)
    with pytest.raises(ShortRead, match=f"{offset + 4096:,}"):
        store.stream_into(name, offset, out.data, keep_cached=False)


def test_network_and_fuse_mounts_are_no_disks_and_have_their_own_read_ahead(tmp_path):
    files = {
        "proc/self/mountinfo": "1 1 1273:181606 / /scratch rw - lustre mds:/scratch rw\n"
        "2 1 0:50 / /bucket rw - fuse.gcsfuse bucket rw\n3 1 8:0 / / rw - ext4 /dev/sda rw",
        "sys/class/bdi/0:50/read_ahead_kb": "256\n",
        "sys/dev/block/8:0/queue/max_sectors_kb": "1280\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    devices = os.makedev(1273, 181606), os.makedev(0, 50), os.makedev(8, 0)
    assert [machine.is_local_disk(each, tmp_path) for each in devices] == [False, False, True]
    assert [machine.longest_read_ahead(each, tmp_path) >> 10 for each in devices] == [
        128,
        256,
        1280,
    ]


def test_a_range_is_requested_in_pieces_that_linux_does_not_cut(copy, monkeypatch):
    asked = []
    monkeypatch.setattr(machine, "longest_read_ahead", lambda device: 1 << 17)
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: asked.append(call[1:3]))
    with open(copy / "index.bin", "rb", buffering=0) as file:
        page_cache.request(file, 100, 1 << 18)
    assert asked[1:] == [(0, 1 << 17), (1 << 17, 1 << 17), (1 << 18, 100)]
