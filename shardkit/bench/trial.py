"""Runs one piece of work in several processes at once, as ranks do, and watches them.

Processes rather than threads, so that Python's lock is not what gets measured, and so that a probe
leaves nothing behind: no memory, no imports and no CUDA context.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import psutil
from tqdm import tqdm

from shardkit.bench.timeline import Timeline
from shardkit.errors import ShardkitError

FORK = multiprocessing.get_context("fork")

_STUCK_SECONDS = 300.0
_IMAGES, _BYTES, _READS, _SECONDS = range(4)


class _TimeIsUp(BaseException):
    """Ends the work from inside `Tally.add`."""


class Tally:
    """One reader's account. The work prepares, calls `start`, and then `add`s until it ends."""

    def __init__(
        self, rank: int, rows: np.ndarray, seconds: float, meeting: Any, pipe: Connection
    ) -> None:
        self.rank, self.ranks = rank, len(rows)
        self.latencies: list[float] = []
        self._row, self._seconds, self._meeting, self._pipe = rows[rank], seconds, meeting, pipe
        self._lock = threading.Lock()
        self._deadline = self._origin = math.inf
        self._fetched_before, self._cpu_before = 0, 0.0

    def start(self) -> None:
        self.meet()
        self._fetched_before, self._cpu_before = _fetched_from_storage(), time.process_time()
        self._origin = time.monotonic()
        self._deadline = self._origin + self._seconds
        self._row[_SECONDS] = 1e-9  # tells the parent that the clock runs

    def meet(self) -> None:
        """Wait for the other readers."""
        self._meeting.wait()

    def add(self, images: float, size: int = 0) -> None:
        """Count finished work. When the time is up, this does not return."""
        with self._lock:
            now, row = time.monotonic(), self._row
            row[_IMAGES] += images
            row[_BYTES] += size
            row[_READS] += 1
            row[_SECONDS] = now - self._origin
        if now >= self._deadline:
            raise _TimeIsUp

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        since = time.monotonic()
        try:
            yield
        finally:
            self._origin += time.monotonic() - since

    def finish(self, error: str | None = None) -> None:
        """Report, and stay until killed, so that the last sample of memory is a true one."""
        fetched = _fetched_from_storage() - self._fetched_before
        self._pipe.send(error or (self.latencies, fetched, time.process_time() - self._cpu_before))
        threading.Event().wait()


Work = Callable[[Tally], None]


@dataclass(frozen=True)
class Trial:
    """All readers together."""

    name: str
    readers: int
    images: float
    bytes: float
    reads: float
    seconds: float
    fetched: int  # bytes that the kernel says came from storage
    latencies: list[float]
    timeline: Timeline
    cpu_seconds: float = 0.0

    @property
    def images_per_s(self) -> float:
        return self.images / self.seconds

    @property
    def mb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e6

    @property
    def reads_per_s(self) -> float:
        return self.reads / self.seconds

    def latency_ms(self) -> dict[str, float] | None:
        if not self.latencies:
            return None
        values = np.percentile(self.latencies, [50, 90, 99, 100]) * 1e3
        return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))


@dataclass(frozen=True)
class Runner:
    path: str
    progress: bool

    def run(
        self, name: str, work: Work, readers: int, seconds: float = math.inf, points: int = 1000
    ) -> Trial:
        """Each reader stops by itself, or after the read that it is in when the time is up."""
        rows = np.frombuffer(FORK.RawArray("d", readers * 4)).reshape(readers, 4)
        meeting, processes, pipes = FORK.Barrier(readers), [], []
        try:
            for rank in range(readers):
                ours, theirs = FORK.Pipe()
                tally = Tally(rank, rows, seconds, meeting, theirs)
                process = FORK.Process(target=_serve, args=(work, tally), daemon=True)
                process.start()
                processes.append(process)
                pipes.append(ours)
                theirs.close()
            watched = [psutil.Process(process.pid) for process in processes]
            timeline, reports = self._watch(name, rows, pipes, watched, points)
        finally:
            for process, pipe in zip(processes, pipes, strict=False):
                process.kill()
                process.join(1)
                pipe.close()
        images, size, reads, _ = rows.sum(axis=0).tolist()
        elapsed = max(float(rows[:, _SECONDS].max()), 1e-6)
        times, fetched, cpu = zip(*reports, strict=True)
        latencies = [latency for each in times for latency in each]
        return Trial(
            name, readers, images, size, reads, elapsed, sum(fetched), latencies, timeline, sum(cpu)
        )

    def _watch(
        self,
        name: str,
        rows: np.ndarray,
        pipes: list[Any],
        readers: list[psutil.Process],
        points: int,
    ) -> tuple[Timeline, list[Any]]:
        timeline, running = Timeline(limit=points), list(pipes)
        reports: list[Any] = []
        timeline.sample(0, 0, readers)
        seen, seen_at = 0.0, time.monotonic()
        with self._counter(name) as counter:
            while True:
                images, size, reads, _ = rows.sum(axis=0).tolist()
                if not (rows[:, _SECONDS].any() or reports):  # the readers are still preparing
                    timeline = Timeline(limit=points)
                timeline.sample(images, size, readers)
                counter.update(int(images) - counter.n)
                if not running:
                    return timeline, reports
                if reads > seen:
                    seen, seen_at = reads, time.monotonic()
                elif time.monotonic() - seen_at > _STUCK_SECONDS:
                    raise self._failed(name, f"nothing arrived for {_STUCK_SECONDS:.0f} s")
                for pipe in wait(running, timeline.interval):
                    running.remove(pipe)
                    reports.append(self._receive(name, pipe))

    def _receive(self, name: str, pipe: Any) -> Any:
        try:
            report = pipe.recv()
        except (EOFError, OSError):
            raise self._failed(name, "a reader was killed, perhaps for lack of memory") from None
        if isinstance(report, str):
            raise self._failed(name, report)
        return report

    def _counter(self, name: str) -> tqdm:
        shown = None if self.progress else True  # None: on a terminal only
        line = "{desc}: {n:,} images, {elapsed}"
        return _Counter(desc=name, bar_format=line, leave=False, disable=shown, miniters=0)

    def _failed(self, name: str, cause: str) -> "ProbeFailed":
        return ProbeFailed(f"Cannot measure {self.path} ({name}): {cause.rstrip('.')}.")


class ProbeFailed(ShardkitError):
    """A reader met an error, died or got stuck."""


class _Counter(tqdm):
    monitor_interval = 0  # no thread, as this process forks


def _serve(work: Work, tally: Tally) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        work(tally)
    except _TimeIsUp:
        tally.finish()  # while the work still holds its memory
    except Exception as error:
        expected = isinstance(error, ShardkitError | OSError)
        tally.finish(str(error) if expected else f"{type(error).__name__}: {error}")
    tally.finish()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _fetched_from_storage() -> int:
    try:
        return int(psutil.Process().io_counters().read_bytes)
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):
        return 0
