"""Worker processes, each with a thread that feeds it jobs and takes in its answers."""

import contextlib
import dataclasses
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import ShardkitError
from shardkit.reading import threads
from shardkit.reading.decode.interface import Encoded, FailedTransform
from shardkit.reading.decode.transform import wire
from shardkit.reading.decode.transform.calls import Calls
from shardkit.reading.decode.transform.process import Process, pickled_for_spawning
from shardkit.reading.decode.transform.results import Leaf
from shardkit.reading.decode.transform.worker import NO_SAMPLE, WorkerFailure

_JOBS_IN_FLIGHT = 2  # a worker goes on to the next while its answer is being taken


@dataclass(eq=False)
class TransformJob:
    """A few samples of one batch. Once it is done it has results, or a failure."""

    part: Encoded
    place: Callable[[list[list[Leaf]]], list[list[np.ndarray]]]  # memory for each sample's leaves
    outlines: list[Any] = field(default_factory=list)
    arrays: list[list[np.ndarray]] = field(default_factory=list)
    failure: WorkerFailure | None = None
    cancelled: bool = False
    done: threads.Latch = field(default_factory=threads.Latch)


class ProcessPool:
    """It does not keep `calls`, as the caller's function may refer to the reader."""

    def __init__(self, calls: Calls, size: int, timeout: float | None) -> None:
        self.size, self._timeout = size, timeout
        self._jobs: SimpleQueue[TransformJob | None] = SimpleQueue()
        self._feeders: list[_Feeder] = []
        self._threads: list[threading.Thread] = []
        pickled = pickled_for_spawning(calls)
        Image.init()  # an import that another thread is in the middle of never ends in a fork
        try:
            try:
                for _ in range(size):
                    self._feeders.append(_Feeder(Process(calls, pickled), self._jobs))
            finally:  # only now, so that these threads are not there at any fork
                self._threads += [threads.start("feed", each.run) for each in self._feeders]
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise ShardkitError(
                    f"Cannot start {size} processes for `{calls.spec.function_name}`: {error}. "
                    "Lower `threads`, or raise the limit on processes, files or memory."
                ) from error
            raise

    def submit(self, job: TransformJob) -> None:
        self._jobs.put(job)

    def wait(self, job: TransformJob, seconds: float) -> bool:
        if job.done.wait(seconds):
            return True
        if self._timeout is not None:
            for feeder in self._feeders:
                feeder.count_wait(seconds, self._timeout)
        return False

    def busy_seconds(self) -> float:
        return sum(feeder.busy_seconds for feeder in self._feeders) / len(self._feeders)

    def close(self) -> None:
        for feeder in self._feeders:
            feeder.closed = True
            feeder.process.hang_up()
            self._jobs.put(None)
        threads.join(self._threads)


class _Feeder:
    """Only its own thread signals and reaps the process, so its id cannot have been reused."""

    def __init__(self, process: Process, jobs: SimpleQueue[TransformJob | None]) -> None:
        self.process, self._jobs = process, jobs
        self.closed = False
        self.busy_seconds = 0.0
        self._sent: deque[TransformJob] = deque()
        self._progress, self._stalled_seconds, self._stuck = (NO_SAMPLE, 0), 0.0, False

    def run(self) -> None:
        try:
            self.process.introduce()
            while self._feed():
                started = time.perf_counter()
                self._take_answer(self._sent[0])
                self.busy_seconds += time.perf_counter() - started
                self._sent.popleft().done.set()
        except BaseException as error:
            failure = self._diagnose(error)
            while self._sent:
                _fail(self._sent.popleft(), failure)
            while not self.closed and (job := self._jobs.get()):
                _fail(job, failure)
        else:
            self.process.end()

    def count_wait(self, seconds: float, timeout: float) -> None:
        """Counted rather than clocked, so that a job that was suspended is not taken for stuck."""
        with contextlib.suppress(OSError, ValueError):  # it has ended
            progress = self.process.progress()
            stalled = self._sent and progress == self._progress
            self._stalled_seconds = self._stalled_seconds + seconds if stalled else 0.0
            self._progress = progress
            if self._stalled_seconds > timeout:
                self._stuck = True
                self.process.hang_up()

    def _feed(self) -> bool:
        """Send what there is, and wait for a job if none is in flight. False once closed."""
        with contextlib.suppress(Empty):
            while len(self._sent) < _JOBS_IN_FLIGHT:
                if (job := self._jobs.get(block=not self._sent)) is None:
                    return False
                if not job.cancelled:
                    self._sent.append(job)
                    wire.send(self.process.channel, pickle.dumps(job.part))
                del job  # or an idle thread would keep a batch alive
        return True

    def _take_answer(self, job: TransformJob) -> None:
        answer = wire.receive(self.process.channel)
        if isinstance(answer, WorkerFailure):
            job.failure = answer
            return
        pairs = [
            (each, [each]) if isinstance(each, Leaf) else pickle.loads(each) for each in answer
        ]
        job.outlines, leaves = map(list, zip(*pairs, strict=True))
        job.arrays = job.place(leaves)
        wire.receive_into(self.process.channel, (each for row in job.arrays for each in row))

    def _diagnose(self, error: BaseException) -> WorkerFailure:
        stuck = self._stuck
        if stuck:
            self.process.ask_for_traceback()
        code, index, last_output = self.process.end()
        if stuck:
            cause = (
                f"it has not returned after {self._stalled_seconds:.0f} s. "
                "See where it is stuck above, or raise `timeout`"
            )
        elif isinstance(error, EOFError | ConnectionError):
            cause = f"its worker process {_fate(code)}. This reader cannot go on: make a new one"
        else:
            return WorkerFailure.of_transform(NO_SAMPLE, error)
        return WorkerFailure(FailedTransform, index, cause, last_output)


def _fail(job: TransformJob, failure: WorkerFailure) -> None:
    if failure.index == NO_SAMPLE and len(job.part):
        failure = dataclasses.replace(failure, index=int(job.part.indices[0]))
    job.failure = failure
    job.done.set()


def _fate(code: int | None) -> str:
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"died of signal {-code} ({signal.strsignal(-code)}){hint}"
