import ctypes
import mmap
import os

import numpy as np
import pytest

from shardkit import Reader
from shardkit.reading import ranks
from shardkit.storage import page_cache
from shardkit.storage.machine import memory_for_cache, usable_cores


def cached_share(path):
    pages = np.memmap(path, mode="r")
    flags = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    address, out = ctypes.c_void_p(pages.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), out) == 0
    return (flags & 1).mean()


@pytest.mark.parametrize(
    ("choice", "memory", "kept"),
    [("auto", 10**9, True), ("auto", 10**5, False), ("keep", 10**5, True), ("drop", 10**9, False)],
)
def test_only_a_dataset_that_fits_stays_cached(copy, monkeypatch, choice, memory, kept):
    shard = copy / "shard-000000.tar"
    with open(shard) as file:
        os.fsync(file.fileno())
        page_cache.evict(file.fileno())
    if cached_share(shard):
        pytest.skip("this file system keeps its files in memory")
    monkeypatch.setattr(ranks, "memory_for_cache", lambda: memory)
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
