"""The cores, memory and disks that this process may use, inside a container too."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class DiskQueue(NamedTuple):
    room: int  # in requests
    statistics: Path  # whose ninth number counts the requests under way


def usable_cores(root: Path = Path("/"), pid: int = 0) -> int:
    """With `pid`, as if this process had that one's affinity."""
    cores = len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits)


def memory_for_cache(root: Path = Path("/")) -> int | None:
    """The bytes that the page cache could hold for this process, or None where that is unknown."""
    kilobytes = _entry(root / "proc/meminfo", "MemAvailable:")
    if not kilobytes:
        return None
    limits = [kilobytes * 1024]
    for group in _cgroups(root, "memory"):
        used = sum(_entry(group / "memory.stat", name) for name in _UNRECLAIMABLE)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [int(word) - used for word in _words(group / name) if word.isdigit()]
    return max(min(limits), 0)


@functools.cache
def may_seek(device: int, root: Path = Path("/")) -> bool:
    """False if a file system's device is known to be an SSD or memory."""
    if _file_system(device, root) in _IN_MEMORY:
        return False
    disk = _disk(device, root)
    # A loop device calls itself solid whenever it cannot see what its file lies on.
    return not disk or _words(disk / "queue/rotational") != ["0"] or os.path.exists(disk / "loop")


@functools.cache
def is_local_disk(device: int, root: Path = Path("/")) -> bool:
    """Whether the kernel reads this file system straight from a block device."""
    return _disk(device, root) is not None and _file_system(device, root) != "fuseblk"


@functools.cache
def longest_read_ahead(device: int, root: Path = Path("/")) -> int:
    """In bytes. Linux quietly cuts a longer request short."""
    limits = _words(root / "sys/class/bdi" / _number(device) / "read_ahead_kb")
    if disk := _disk(device, root):
        limits += _words(disk / "queue/read_ahead_kb") + _words(disk / "queue/max_sectors_kb")
    return (max(map(int, limits), default=0) or _USUAL_READ_AHEAD_KB) << 10


@functools.cache
def disk_queue(device: int, root: Path = Path("/")) -> DiskQueue | None:
    if not (disk := _disk(device, root)):
        return None
    room = _words(disk / "queue/nr_requests")  # which LVM and RAID devices may lack
    return DiskQueue(int(room[0]) if room else _USUAL_QUEUE_ROOM, disk / "stat")


def _disk(device: int, root: Path) -> Path | None:
    """Its folder in sysfs. A number alone proves none: Lustre and GPFS make theirs up."""
    disk = root / "sys/dev/block" / _number(device)
    if not os.path.exists(disk) or _file_system(device, root) in _CLUSTERED:
        return None
    return disk / ".." if os.path.exists(disk / "partition") else disk


def _file_system(device: int, root: Path) -> str:
    for mount in _text(root / "proc/self/mountinfo").splitlines():
        if mount.split()[2] == _number(device):
            return mount.partition(" - ")[2].partition(" ")[0]
    return ""


def _number(device: int) -> str:
    return f"{os.major(device)}:{os.minor(device)}"


_USUAL_READ_AHEAD_KB = 128
_USUAL_QUEUE_ROOM = 128
_CLUSTERED = ("lustre", "gpfs")
_IN_MEMORY = ("tmpfs", "ramfs")
_UNRECLAIMABLE = ("anon", "total_rss")  # as cgroups 2 and 1 call it


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits all apply."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _entry(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
