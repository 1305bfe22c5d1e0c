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

from shardkit.errors import UsageError
from shardkit.imaging.augment.programs import Output
from shardkit.imaging.levels import Levels
from shardkit.plan import randomness
from shardkit.reading import threads
from shardkit.reading.decode.interface import BadSample, Encoded, FailedTransform
from shardkit.reading.decode.pool import DecodePool
from shardkit.reading.decode.transform import alignment, wire
from shardkit.reading.decode.transform.generators import Generators
from shardkit.reading.decode.transform.results import Leaf, as_given, take_apart

# A worker's notes outlive it: the sample in hand and a count of calls, then any last traceback.
PROGRESS = struct.Struct("qq")
NO_SAMPLE = -1
DUMP_SIGNAL = signal.SIGUSR2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class TransformOptions:
    function: Callable[[Any], Any]
    levels: Levels  # of the PIL images that it returns
    as_tensors: bool
    has_views: bool
    has_annotations: bool  # masks or boxes, which must still fit its results
    blank_shapes: list[tuple[int, int]]  # for each view
    view_levels: list[Levels]  # of the pictures that it is given


@dataclass(frozen=True)
class WorkerFailure:
    """An exception on its way to the reader."""

    kind: type[BadSample]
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

    def exception(self) -> BadSample:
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


def serve(load: Callable[[], TransformOptions], channel: socket.socket, notes: int) -> None:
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
    def __init__(self, options: TransformOptions, notes: int) -> None:
        self._options, self._transform = options, options.function
        self._notes = mmap.mmap(notes, PROGRESS.size)  # which spares two system calls a sample
        self._pool = DecodePool(1)
        self._calls = itertools.count(1)
        self._generators = Generators(options.function)
        self._first_probes = range(alignment.FIRST_PROBES)

    def answer(self, part: Encoded) -> tuple[bytes, list[np.ndarray]]:
        """Each sample's leaf or its pickled outline and leaves, and arrays; or a WorkerFailure."""
        indices = part.indices.tolist() or [NO_SAMPLE]
        try:
            pictures = self._decode(part)
        except BadSample as error:
            return pickle.dumps(WorkerFailure(BadSample, error.index, error.cause)), []
        header: list[Leaf | bytes] = []
        arrays, options = [], self._options
        draws = indices if part.draws is None else part.draws.tolist()
        for index, draw, *views in zip(indices, draws, *pictures, strict=True):
            self._note(index)
            try:
                results = self._call(views, part.seed, part.epoch, draw)
                result = results if options.has_views else results[0]
                outline, leaves, values = take_apart(result, options.levels, options.as_tensors)
                if options.has_annotations:
                    self._check_alignment(views, results, part.seed, part.epoch, draw)
                lone = isinstance(outline, Leaf)  # and most likely the one object for all samples
                header.append(outline if lone else pickle.dumps((outline, leaves)))
            except BaseException as error:
                return pickle.dumps(WorkerFailure.of_transform(index, error)), []
            finally:
                self._note(NO_SAMPLE)
            arrays += values
        return pickle.dumps(header), arrays

    def _decode(self, part: Encoded) -> list[list[np.ndarray]]:
        """For each view, each sample's picture."""
        levels = self._options.view_levels
        if not len(part):  # an empty batch takes its form from a blank picture's result
            views = zip(self._options.blank_shapes, levels, strict=True)
            return [[np.zeros((*shape, each.channels), each.storage)] for shape, each in views]
        outputs = list(map(Output.in_new_memory, part.programs, levels))
        self._pool.decode_now(part, outputs)
        return [output.pictures() for output in outputs]

    def _call(self, views: list[np.ndarray], *draw: int | str) -> list[Any]:
        """Each view's result."""
        self._generators.seed(*draw)
        levels = self._options.view_levels
        results = list(map(self._transform, map(as_given, views, levels)))
        if self._generators.notice_new():  # which the transform has just drawn from unseeded
            self._generators.seed(*draw)
            results = list(map(self._transform, map(as_given, views, levels)))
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
        forms = zip(views, self._options.view_levels, strict=True)
        views = [
            v.take(range(each.channels), 2, mode="wrap").astype(each.storage) for v, each in forms
        ]
        return self._call(views, *draw)

    def _note(self, index: int) -> None:
        self._index = index
        PROGRESS.pack_into(self._notes, 0, index, next(self._calls))
