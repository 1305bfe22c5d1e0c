"""Real processes and locks. Only the clock, and what sysfs says of the disk, are made up."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from shardkit.storage import LocalStore, machine, page_cache, turns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes turns")

SIZE = 3 << 20
DATA = bytes(range(256)) * (SIZE // 256)
NOBODY = 65534
SECOND = 1_000_000
HOLD_A_TICKET = """
import os, sys
from shardkit.storage import machine, turns
machine.may_seek = lambda device: True
machine.disk_queue = lambda device: machine.DiskQueue(128, os.devnull)
turns._microseconds = lambda: int(sys.argv[2])
with turns.in_line(sys.argv[1], os.stat(sys.argv[1]).st_dev) as is_behind:
    is_behind()
    print(flush=True)
    input()
print(flush=True)
input()
"""


class Disk:
    """A busy hard disk with a shard on it."""

    def __init__(self, folder, monkeypatch):
        self.shard, self._statistics = folder / "dataset/shard.tar", folder / "stat"
        self.shard.parent.mkdir()
        self.shard.write_bytes(DATA)
        self.device, self._monkeypatch = self.shard.stat().st_dev, monkeypatch
        self.set_backlog(100)
        queue, places = machine.DiskQueue(128, self._statistics), turns._meeting_places
        monkeypatch.setattr(machine, "may_seek", lambda device: True)
        monkeypatch.setattr(machine, "disk_queue", lambda device: queue)
        self._now = 86_400 * SECOND
        monkeypatch.setattr(turns, "_microseconds", self.tick)
        monkeypatch.setattr(  # other tests' readers meet at the top of the real disk
            turns, "_meeting_places", lambda *file: places(*file) & {self.shard.parent.resolve()}
        )

    def tick(self, microseconds=1):
        self._now += microseconds
        return self._now

    def set_backlog(self, requests):
        self._statistics.write_text(f"{'    7000' * 8} {requests:8} {'    7000' * 8}\n")

    def evict(self):
        with open(self.shard) as file:
            os.fsync(file.fileno())
            page_cache.evict(file.fileno())
            if page_cache._is_known_cached(file.fileno(), 0, 1):
                pytest.skip("this file system keeps its files in memory")

    def pauses(self, during=lambda: pytest.fail("it waited"), *, cold=True, size=SIZE):
        """Read the shard, and count the times that it let others go first."""
        pauses, out = [], bytearray(size)
        if cold:
            self.evict()
        clock = SimpleNamespace(sleep=lambda seconds: pauses.append(during()))
        self._monkeypatch.setattr(page_cache, "time", clock)
        store = LocalStore(self.shard.parent)
        store.stream_into(self.shard.name, 0, memoryview(out), keep_cached=True)
        assert out == DATA[:size]
        return len(pauses)

    @contextlib.contextmanager
    def in_line(self):
        with turns.in_line(str(self.shard), self.device) as is_behind:
            is_behind()
            yield is_behind


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


@pytest.fixture
def rank(disk):
    """Another process, which has come first."""
    command = [sys.executable, "-c", HOLD_A_TICKET, disk.shard, str(disk.tick())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def stop(process):
    process.send_signal(signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


@contextlib.contextmanager
def forked(work):
    """Runs `work` in a child, which must return True, and keeps the child alive for the block."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, bytes([work()]))
            signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    try:
        assert os.read(reading, 1) == b"\1"
        yield
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_reader_waits_until_an_earlier_one_has_asked_for_its_chunk(disk, rank):
    def finish():
        os.write(rank.stdin.fileno(), b"\n")
        assert rank.stdout.readline()

    assert disk.pauses(finish) == 1
    assert rank.poll() is None


def test_a_killed_rank_holds_up_nobody(disk, rank):
    assert disk.pauses(lambda: (rank.kill(), rank.wait())) == 1
    assert disk.pauses() == 0


def test_a_stopped_rank_holds_up_the_others_only_once(disk, rank):
    stop(rank)
    assert disk.pauses(lambda: disk.tick(SECOND // 10)) == 10
    for seconds in 0, 1, 60, 600, 86_400:
        disk.tick(seconds * SECOND)
        assert disk.pauses() == 0
    assert psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED


def test_a_disk_is_never_left_idle_for_a_stopped_rank(disk, rank):
    stop(rank)
    assert disk.pauses(lambda: disk.set_backlog(31)) == 1
    assert disk.pauses() == 0


def test_cached_chunks_small_reads_and_ssds_do_not_wait(disk, monkeypatch):
    with disk.in_line():
        assert disk.pauses(cold=False) == 0
        assert disk.pauses(size=4096) == 0
        with disk.in_line() as is_behind:
            assert is_behind()
        monkeypatch.setattr(machine, "may_seek", lambda device: False)
        assert disk.pauses() == 0


def test_the_first_to_come_goes_first(disk):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        line = [first.enter_context(disk.in_line())]
        line += [second.enter_context(disk.in_line()) for _ in range(2)]
        for _ in range(50):  # however long the line takes
            disk.tick(SECOND * 2 // 5)
            assert [is_behind() for is_behind in reversed(line)] == [True, True, False]
        first.close()
        assert [is_behind() for is_behind in line[1:]] == [False, True]


def test_another_programs_lock_is_no_ticket(disk):
    folder = os.open(disk.shard.parent, os.O_RDONLY)
    try:
        turns._lock(folder, turns._F_OFD_SETLK, fcntl.F_RDLCK, 0, 0)  # all of it
        assert disk.pauses() == 0
    finally:
        os.close(folder)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_its_parents_ticket(disk):
    with contextlib.ExitStack() as ticket:
        ticket.enter_context(disk.in_line())
        with forked(lambda: True):
            assert disk.pauses(ticket.close) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second user")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_user_who_may_only_read_takes_turns_too(disk, tmp_path):
    """Linux tells that user that every page is cached."""

    def read_as_nobody():
        os.chdir(tmp_path)  # the folders above are private
        disk._statistics = disk._statistics.relative_to(tmp_path)
        machine.disk_queue = lambda device: machine.DiskQueue(128, disk._statistics)
        turns._meeting_places = lambda *file: {"dataset"}
        os.setuid(NOBODY)
        pauses = []
        page_cache.time.sleep = lambda seconds: pauses.append(disk.set_backlog(0))
        with open("dataset/shard.tar", "rb", buffering=0) as file:
            page_cache.request(file, 0, SIZE)
        return len(pauses) == 1

    assert disk.pauses() == 0
    disk.evict()
    modes = {".": 0o755, "stat": 0o666, "dataset": 0o555, "dataset/shard.tar": 0o444}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    with disk.in_line(), forked(read_as_nobody):
        pass


def test_nothing_is_written_or_left_open_even_after_an_interrupt(disk):
    def traces():
        folder, process = disk.shard.parent, psutil.Process()
        maps = [each for each in process.memory_maps() if each.path == str(disk.shard)]
        return os.listdir(folder), folder.stat().st_ctime_ns, process.num_fds(), maps

    before = traces()
    with disk.in_line(), pytest.raises(KeyboardInterrupt):
        disk.pauses(lambda: signal.default_int_handler(signal.SIGINT, None))
    assert disk.pauses() == 0
    assert traces() == before


def test_a_linked_dataset_meets_at_its_real_folder_and_others_at_the_disks_top(tmp_path):
    for name in "one", "other":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("one")
    one, other, link = (
        turns._meeting_places(str(tmp_path / name), tmp_path.stat().st_dev)
        for name in ("one", "other", "link")
    )
    assert link == one
    assert one - other == {(tmp_path / "one").resolve()}
    (top,) = one & other
    assert top.is_mount()


def test_a_partition_has_its_disks_queue(tmp_path):
    (tmp_path / "hdd/queue").mkdir(parents=True)
    (tmp_path / "hdd/1").mkdir()
    (tmp_path / "hdd/1/partition").write_text("1\n")
    (tmp_path / "hdd/queue/nr_requests").write_text("64\n")
    (tmp_path / "sys/dev/block/253:0").mkdir(parents=True)
    (tmp_path / "sys/dev/block/8:1").symlink_to(tmp_path / "hdd/1")
    partition, volume, network = (
        machine.disk_queue(os.makedev(*number), tmp_path) for number in [(8, 1), (253, 0), (0, 50)]
    )
    assert (partition.room, partition.statistics.resolve()) == (64, tmp_path / "hdd/stat")
    assert (volume.room, network) == (128, None)
