"""Nothing is left behind, and nothing hangs."""

import gc
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from shardkit import CenterCrop, Reader
from shardkit.reading.decode.pool import DecodeJob
from shardkit.storage import LocalStore

pytestmark = pytest.mark.lengthy


def script(dataset, body):
    """A fresh interpreter, where no other test's threads or memory count."""
    head = f"""
import gc, os, sys, threading, time, psutil, shardkit
def make(**options):
    return shardkit.Reader({str(dataset)!r}, 8, crop=shardkit.CenterCrop(128, 128), **options)
def usage():
    gc.collect()
    me = psutil.Process()
    return threading.active_count(), me.num_fds(), me.memory_info().rss
"""
    return [sys.executable, "-c", head + textwrap.dedent(body)]


def run(dataset, body):
    done = subprocess.run(script(dataset, body), capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("source", ["reader", "make()"])
def test_a_thousand_abandoned_iterators_leave_nothing(uneven, source):
    run(
        uneven,
        f"""
        reader = make()
        for _ in range(50):
            next(iter({source}))
        before = usage()
        for _ in range(1000):
            next(iter({source}))
        after = usage()
        assert after[:2] == before[:2] and after[2] - before[2] < 8e6, (before, after)
        reader.close()
        assert threading.active_count() == 1
        """,
    )


def test_no_shared_memory(uneven):
    run(
        uneven,
        """
        batches = iter(make())
        next(batches)
        shared = [line for line in open("/proc/self/maps") if line.split()[1] == "rw-s"]
        assert not shared, shared
        """,
    )


def test_exit_in_mid_epoch_without_close(uneven):
    run(uneven, "batches = iter(make()); next(batches)")


def test_a_forked_child_reads_on_its_own_and_exits(uneven):
    run(
        uneven,
        """
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        reader = make()
        batches = iter(reader)
        next(batches)
        for use in (False, True) * 5:
            if not os.fork():
                sys.exit(use and sum(len(labels) for _, labels in reader) != 103)
            assert os.wait()[1] == 0
        assert len(list(batches)) == 12
        """,
    )


@pytest.mark.parametrize("stuck", [False, True])
def test_ctrl_c_ends_the_process(uneven, stuck):
    body = f"""
        import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
        if {stuck}:
            store = shardkit.storage.LocalStore
            store.stream_into = store.stream_cached = lambda *args, **options: time.sleep(999)
        reader = make()
        batches = iter(reader)
        print(flush=True)
        while True:
            list(batches)
            batches = iter(reader)
        """
    with subprocess.Popen(
        script(uneven, body), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        time.sleep(0.3)
        child.send_signal(signal.SIGINT)
        try:
            assert child.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            child.kill()


def test_the_next_epoch_is_read_before_it_is_asked_for(uneven):
    size = sum(path.stat().st_size - 1024 for path in uneven.glob("*.tar"))
    with Reader(uneven, 8, shuffle=True) as reader:
        list(reader)
        while reader.stats()["read_bytes"] < 2 * size:  # the test's time-out ends a failure
            time.sleep(0.01)
        assert reader.stats()["buffer_used_bytes"] <= 2 * size


@pytest.mark.parametrize("slow", ["disk", "decode", "none"])
def test_stats_name_what_the_loop_waits_for(uneven, monkeypatch, slow):
    def delay(owner, name):
        original = getattr(owner, name)

        def delayed(*args, **options):
            time.sleep(0.1)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, delayed)

    gc.collect()  # so that no earlier reader is slowed as well
    if slow != "none":
        delay(*{"disk": (LocalStore, "stream_into"), "decode": (DecodeJob, "check")}[slow])
    buffer_bytes = 100_000 if slow == "disk" else 10**8
    options = {"crop": CenterCrop(8), "buffer_bytes": buffer_bytes, "page_cache": "drop"}
    with Reader(uneven, 16, **options) as reader:
        for _ in reader:
            time.sleep(0.3 * (slow == "none"))
        stats = reader.stats()
    assert (stats["bottleneck"], stats["images"], stats["batches"]) == (slow, 103, 7)
    assert min(stats["images_per_s"], stats["read_mb_per_s"], stats["decode_images_per_s"]) > 0
    assert stats["buffer_used_bytes"] <= stats["buffer_bytes"] == buffer_bytes


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dropped_owner_frees_the_reader_whose_transform_refers_to_it(uneven, method):
    run(
        uneven,
        f"""
        os.environ["SHARDKIT_START_METHOD"] = {method!r}
        class Owner:
            def __init__(self):
                self.reader = make(transform=self.augment, threads=1)
            def augment(self, image):
                return image
        before = usage()
        owner = Owner()
        next(iter(owner.reader))
        gc.collect()
        assert len(list(owner.reader)) == 13 and psutil.Process().children()
        del owner
        assert usage()[:2] == before[:2] and not psutil.Process().children()
        """,
    )


@pytest.mark.parametrize(("options", "stride"), [("", 7), ("transform=lambda x: x", 29)])
def test_ctrl_c_at_any_moment_leaves_nothing(uneven, options, stride):
    """The signal comes at every `stride`-th call or return, until a reader's life is over first."""
    run(
        uneven,
        f"""
        import itertools, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python drops a Ctrl-C that lands in a finalizer
        next(iter(make({options})))
        gc.freeze()
        def count(*_):
            global left
            left -= 1
            if not left:
                signal.raise_signal(signal.SIGINT)
        for moment in itertools.count(1, {stride}):
            reader, left = make(threads=1, {options}), moment
            try:
                sys.setprofile(count)
                next(iter(reader))
                if moment % 2:
                    reader.close()
                del reader
                sys.setprofile(None)
            except KeyboardInterrupt:
                sys.setprofile(None)
            reader = None
            assert usage()[0] == 1, (moment, threading.enumerate())
            assert not open(f"/proc/self/task/{{os.getpid()}}/children").read(), moment
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, moment
            if left > 0:
                break
        assert moment > 200
        """,
    )
