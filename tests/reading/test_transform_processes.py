"""The processes that run a `transform`: how they start, what they hold and how they end."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from reading.transforming import children, read

from shardkit import UsageError

pytestmark = pytest.mark.lengthy


def test_the_callers_modes_and_threads_stay_out_of_the_worker(uneven):
    def multiply(image):
        return (torch.ones(300, 300) @ torch.ones(300, 300)).sum(0)

    expected = multiply(None)  # starts an OpenMP pool, which does not survive a fork
    with torch.inference_mode(), torch.autocast("cpu"):
        images = read(uneven, multiply, device="cpu", timeout=30)[0].images
    assert torch.equal(images[0], expected)


def test_spawned_workers_give_the_same_batches(uneven, monkeypatch):
    shift = 3

    def transform(image):
        return np.asarray(image) + (shift + random.random() + np.random.rand())

    expected, before = read(uneven, transform), children()
    monkeypatch.setenv("SHARDKIT_START_METHOD", "spawn")
    for batch, other in zip(read(uneven, transform, threads=2), expected, strict=True):
        assert np.array_equal(batch.images, other.images)
    assert children() <= before
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent"):
        read(uneven, lambda image: lock and image)


def script(dataset, body):
    """A fresh interpreter, with no `__main__` guard."""
    head = f"""
import gc, os, signal, sys, threading, time, numpy as np, psutil, shardkit
def make(transform=lambda image: np.asarray(image, "f4"), **options):
    options = dict(crop=shardkit.CenterCrop(128, 128), threads=2, transform=transform, **options)
    return shardkit.Reader({str(dataset)!r}, 8, **options)
me = psutil.Process()
"""
    return [sys.executable, "-c", head + textwrap.dedent(body)]


def run(dataset, body):
    done = subprocess.run(script(dataset, body), capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_it_needs_no_torch_and_no_shared_memory_and_prints_once(uneven):
    body = """
        sys.modules["torch"] = None
        print("before")
        reader = make()
        assert sum(len(batch.images) for batch in reader) == 103
        assert len(me.children()) == 2
        for process in (me, *me.children()):
            shared = [line for line in open(f"/proc/{process.pid}/maps") if "rw-s" in line]
            assert all("memfd:shardkit-notes" in line for line in shared)  # a page, of no mount
            assert not [file for file in process.open_files() if "/dev/shm" in file.path]
        """
    assert run(uneven, body) == "before\n"


def test_torch_is_seeded_when_the_transform_is_first_to_import_it(uneven):
    body = """
        def draw(image):
            import torch
            return torch.rand(1)
        reader = make(draw)
        assert np.array_equal(next(iter(reader)).images, next(iter(reader)).images)
        assert "torch" not in sys.modules
        """
    run(uneven, body)


def test_a_daemonic_parent_and_a_passing_thread_may_start_workers(uneven):
    body = """
        import multiprocessing
        def count():
            reader = make()
            thread = threading.Thread(target=lambda: next(iter(reader)))
            thread.start(), thread.join()
            print(sum(len(batch.images) for batch in reader), flush=True)
        child = multiprocessing.get_context("fork").Process(target=count, daemon=True)
        child.start(), child.join()
        """
    assert run(uneven, body) == "103\n"


def test_abandoned_readers_and_iterators_leave_nothing(uneven):
    body = """
        def usage():
            return threading.active_count(), me.num_fds(), me.children()
        before = usage()
        for _ in range(20):
            next(iter(make()))
        assert usage() == before
        reader = make()
        for _ in range(100):
            next(iter(reader))
        stuck = make(lambda image: time.sleep(1000))
        batches = iter(stuck)
        time.sleep(0.3)
        reader.close(), stuck.close()
        assert usage() == before
        """
    run(uneven, body)


def test_memory_does_not_grow(uneven):
    body = """
        reader = make()
        def after_an_epoch():
            for batch in reader:
                pass
            return sum(each.memory_info().rss for each in (me, *me.children()))
        sizes = [after_an_epoch() for _ in range(80)]  # 1.6 GB of results
        # A worker's size swings by 15 MB with the results that it has waiting.
        early, late = np.median(sizes[10:35]), np.median(sizes[-25:])
        assert late - early < 12e6, (early, late)
        """
    run(uneven, body)


def test_a_signal_that_the_parent_handles_does_not_end_the_workers(uneven):
    body = """
        os.setsid()
        signal.signal(signal.SIGTERM, lambda *_: print("warned", flush=True))
        reader = make()
        list(reader)
        os.killpg(0, signal.SIGTERM)
        assert len(list(reader)) == 13
        """
    assert run(uneven, body) == "warned\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_no_worker_outlives_its_parent(uneven, ending, method):
    body = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hold_the_gil(image):
            os.write(1, b"stuck\\n")
            sum(range(10**15))
        batches = iter(make(hold_the_gil))
        input() if {ending == "exit"} else next(batches)
        """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "SHARDKIT_START_METHOD": method}
    with subprocess.Popen(
        script(uneven, body), text=True, start_new_session=True, env=environment, **pipes
    ) as parent:
        try:
            assert parent.stdout.readline() == parent.stdout.readline() == "stuck\n"
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
            elif ending == "kill":
                parent.kill()
            # The workers hold the pipes too, so these end only once all of them are gone.
            _, errors = parent.communicate("\n" if ending == "exit" else None, timeout=30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode == {"exit": 0, "ctrl-c": -2, "kill": -9}[ending]
    assert errors.count("Traceback") == (ending == "ctrl-c")
