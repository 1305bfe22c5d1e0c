import ctypes
import itertools
import mmap
import os
import threading

import numpy as np
import psutil
import pytest

from shardkit import RandomResizedCrop, Reader
from shardkit.reading import fetch, memory, pipeline, ranks
from shardkit.storage import LocalStore, page_cache
from shardkit.storage.machine import memory_for_cache, usable_cores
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
    with Reader(copy, 8, shuffle=True, page_cache=choice, buffer_bytes=99_000) as reader:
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
    with Reader(folder, 4, shuffle=True, crop=RandomResizedCrop(8), **options) as reader:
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
    monkeypatch.setattr(LocalStore, "stream_into", lambda *args, **options: released.wait(60))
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


@pytest.mark.parametrize(("offset", "place"), [(4096, 0), (512, 1024), (100, 0), (4096, 3)])
def test_a_read_around_the_cache_takes_any_alignment(copy, offset, place):
    store, name, out = LocalStore(copy), "shard-000000.tar", memory.allocate(20_000)[place:][:8192]
    data = (copy / name).read_bytes()
    store.stream_into(name, offset, out.data, keep_cached=False)
    assert out.tobytes() == data[offset:][:8192]
    os.truncate(copy / name, offset + 4096)
    with pytest.raises(ShortRead, match=f"{offset + 4096:,}"):
        store.stream_into(name, offset, out.data, keep_cached=False)
