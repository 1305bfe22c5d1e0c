"""What runs inside a worker process."""

import contextlib
import ctypes
import faulthandler
import functools
import itertools
import mmap
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, UsageError
from shardkit.plan import randomness
from shardkit.reading import threads
from shardkit.reading.decode.interface import BadSample, Encoded, FailedTransform
from shardkit.reading.decode.transform import alignment, wire
from shardkit.reading.decode.transform.calls import Calls, ImageCalls
from shardkit.reading.decode.transform.generators import Generators
from shardkit.reading.decode.transform.results import Leaf

# A worker's notes outlive it: the sample in hand and a count of calls, then any last traceback.
PROGRESS = struct.Struct("qq")
NO_SAMPLE = -1
DUMP_SIGNAL = signal.SIGUSR2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class WorkerFailure:
    """An exception on its way to the reader."""

    kind: type[BadSample] | type[ShardkitError]
    index: int
    cause: str
    traceback: str = ""
    original: bytes = b""

    @classmethod
    def of_transform(cls, index: int, error: BaseException) -> "WorkerFailure":
        cause = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        original = b""
        with contextlib.suppress(Exception):
            original = pickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        ours = isinstance(error, UsageError)
        return cls(FailedTransform, index, str(error) if ours else cause, text, original)

    def exception(self) -> BadSample | ShardkitError:
        if issubclass(self.kind, ShardkitError):  # which names its sample already
            return self.kind(self.cause)
        error = self.kind(self.index, self.cause)
        if self.traceback:
            origin: BaseException = WorkerTraceback("\n" + self.traceback.rstrip())
            error.__cause__ = origin
            with contextlib.suppress(Exception):  # not every exception survives pickling
                original = pickle.loads(self.original)
                original.__cause__, error.__cause__ = origin, original
        return error


class WorkerTraceback(Exception):
    """Where in the worker process the exception arose."""


def serve(load: Callable[[], Calls], channel: socket.socket, notes: int) -> None:
    """Answer requests until the reader has gone."""
    faulthandler.enable(notes)
    faulthandler.register(DUMP_SIGNAL, notes)
    _keep_freed_memory()
    answers: SimpleQueue[tuple[bytes, list[np.ndarray]] | None] = SimpleQueue()

    def work() -> None:
        try:
            worker = _Worker(load(), notes)
            while True:
                answers.put(worker.answer(wire.receive(channel)))
                flush_output()
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            os.write(notes, traceback.format_exc().encode(errors="replace"))
        finally:
            answers.put(None)

    # A new thread has none of the forking thread's state: no autocast or inference mode, and no
    # OpenMP pool whose threads stayed behind. This one sends, so that work goes on meanwhile.
    threads.start("transform", work)
    while answer := answers.get():
        wire.send(channel, *answer)


def _keep_freed_memory() -> None:
    """Or glibc returns each job's pictures to the system, and the next job faults them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class _Worker:
    def __init__(self, calls: Calls, notes: int) -> None:
        calls.start()
        self._calls = calls
        self._must_not_move = calls.spec.has_annotations and isinstance(calls, ImageCalls)
        self._notes = mmap.mmap(notes, PROGRESS.size)  # which spares two system calls a sample
        self._count = itertools.count(1)
        self._generators = Generators(calls.function)
        self._first_probes = range(alignment.FIRST_PROBES)

    def answer(self, part: Encoded) -> tuple[bytes, list[np.ndarray]]:
        """Each sample's leaf or its pickled outline and leaves, and arrays; or a WorkerFailure."""
        indices, calls = part.indices.tolist() or [NO_SAMPLE], self._calls
        try:
            inputs = calls.inputs(part)
        except BadSample as error:
            return pickle.dumps(WorkerFailure(BadSample, error.index, error.cause)), []
        except (DataError, UsageError) as error:
            return pickle.dumps(WorkerFailure(type(error), indices[0], str(error))), []
        header: list[Leaf | bytes] = []
        arrays = []
        draws = indices if part.draws is None else part.draws.tolist()
        for index, draw, views in zip(indices, draws, inputs, strict=True):
            self._note(index)
            try:
                results = self._call(views, part.seed, part.epoch, draw)
                outline, leaves, values = calls.take_apart(results)
                if self._must_not_move:
                    self._check_alignment(views, results, part.seed, part.epoch, draw)
                lone = isinstance(outline, Leaf)  # and most likely the one object for all samples
                header.append(outline if lone else pickle.dumps((outline, leaves)))
            except BaseException as error:
                return pickle.dumps(WorkerFailure.of_transform(index, error)), []
            finally:
                self._note(NO_SAMPLE)
            arrays += values
        return pickle.dumps(header), arrays

    def _call(self, views: list[Any], *draw: int | str) -> list[Any]:
        """Each view's result."""
        self._generators.seed(*draw)
        results = [self._calls.call(view) for view in views]
        if self._generators.notice_new():  # which the function has just drawn from unseeded
            self._generators.seed(*draw)
            results = [self._calls.call(view) for view in views]
        return results

    def _check_alignment(self, views: list[np.ndarray], results: list[Any], *draw: int) -> None:
        shapes = [view.shape[:2] for view in views]
        for shape, result in zip(shapes, results, strict=True):
            alignment.check_size(result, shape)
        for number in self._first_probes:
            alignment.probe(functools.partial(self._probe_call, ("probe", number)), shapes, True)
        self._first_probes = range(0)
        if randomness.key("probe", *draw) % alignment.PROBE_EVERY == 0:
            alignment.probe(functools.partial(self._probe_call, draw), shapes, False)

    def _probe_call(self, draw: tuple[int | str, ...], views: list[np.ndarray]) -> list[Any]:
        self._note(self._index)
        forms = zip(views, (each.levels for each in self._calls.spec.augmentations), strict=True)
        views = [
            v.take(range(each.channels), 2, mode="wrap").astype(each.storage) for v, each in forms
        ]
        return self._call(views, *draw)

    def _note(self, index: int) -> None:
        self._index = index
        PROGRESS.pack_into(self._notes, 0, index, next(self._count))
