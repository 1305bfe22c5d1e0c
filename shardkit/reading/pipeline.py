"""Two threads that carry out a schedule from a position on, across the ends of epochs.

    fetch: windows -> two slots      dispatch: slots -> decoder      caller: finished batches

Each takes a permit before it produces, which bounds memory. An error travels down the same queues
as the data, so it reaches the caller in its turn.
"""

import contextlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, ShardkitWarning
from shardkit.format import tar
from shardkit.plan.extents import SLOTS
from shardkit.plan.schedule import Position, Schedule
from shardkit.reading import threads
from shardkit.reading.batch import Batch
from shardkit.reading.decoders.base import (
    BATCHES_AHEAD,
    Assembly,
    BadSample,
    Decoder,
    Encoded,
    FailedTransform,
    Wait,
)
from shardkit.reading.decoders.cpu import hand_over
from shardkit.reading.fetcher import Fetcher, Slot
from shardkit.reading.settings import Settings
from shardkit.reading.stats import Meter

_POLL_SECONDS = 0.2  # how soon a wait notices Ctrl-C, a stop or a stuck read
_SLOW_READ_SECONDS = 30.0


@dataclass
class _Pending:
    assembly: Assembly
    indices: np.ndarray
    fields: dict[str, list[bytes]]


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        schedule: Schedule,
        position: Position,
        fetcher: Fetcher,
        decoder: Decoder,
        meter: Meter,
    ) -> None:
        self.schedule, self.position = schedule, position
        self._index, self._fetcher, self._decoder = settings.index, fetcher, decoder
        self._fields, self._timeout, self._meter = settings.fields, settings.timeout, meter
        self._device = settings.device
        self._stopped = False
        self._delivered_at: float | None = None
        self._open_window: tuple[Slot, Encoded, list[Wait]] | None = None
        window_bytes = schedule.extents.window_bytes(
            schedule.layout.buffer_bytes, schedule.order.shuffle
        )
        self._slots = [Slot(window_bytes) for _ in range(SLOTS)]
        # SimpleQueue is the one queue that a finalizer may use from inside any other code.
        self._free_slots: SimpleQueue[Any] = SimpleQueue()
        self._windows: SimpleQueue[Any] = SimpleQueue()
        self._permits: SimpleQueue[Any] = SimpleQueue()
        self._batches: SimpleQueue[Any] = SimpleQueue()
        self._begun: set[Assembly] = set()
        for slot in self._slots:
            self._free_slots.put((slot, []))
        for _ in range(BATCHES_AHEAD):
            self._permits.put(True)
        self._threads = [
            threads.start("fetch", self._guarded, self._fetch, position, self._windows),
            threads.start("dispatch", self._guarded, self._dispatch, position, self._batches),
        ]

    def next_batch(self) -> Batch:
        asked, read_before = time.perf_counter(), self._meter.read_seconds()
        pending = self._next_pending()
        on_disk = self._meter.read_seconds() - read_before
        self._await(pending.assembly.wait)
        try:
            images, labels = pending.assembly.result()
        except FailedTransform as error:
            what = self._index.describe(error.index) if error.index >= 0 else "an empty batch"
            raise ShardkitError(f"`transform` failed on {what}: {error.cause}") from error.__cause__
        except BadSample as error:
            raise self._index.sample_error(error.index, error.cause) from error.__cause__
        self._begun.discard(pending.assembly)
        self._permits.put(True)
        self._count(len(pending.indices), asked, on_disk)
        self.position = self.schedule.advance(self.position)
        return Batch(images, labels, hand_over(pending.indices, self._device), pending.fields)

    def buffered_bytes(self) -> int:
        return sum(slot.used for slot in self._slots)

    def stop(self) -> None:
        self._stopped = True
        for queue in (self._free_slots, self._windows, self._permits, self._batches):
            queue.put(None)
        self._fetcher.close()
        threads.join(self._threads)
        while self._begun:
            self._begun.pop().cancel()
        # A traceback can keep this object alive; it should not keep the buffers too.
        self._slots, self._open_window = [], None
        for queue in (self._free_slots, self._windows, self._batches):
            with contextlib.suppress(Empty):
                while True:
                    queue.get_nowait()
            queue.put(None)

    def _fetch(self, position: Position) -> None:
        self._fetcher.prepare()
        for window in self.schedule.windows(position):
            slot, users = self._take(self._free_slots)
            while users:
                self._await(users.pop())
            slot.used = 0
            self._windows.put((slot, self._fetcher.fetch(window, slot), []))

    def _dispatch(self, position: Position) -> None:
        for size in self.schedule.batch_sizes(position):
            self._take(self._permits)
            self._batches.put(self._assemble(size))

    def _assemble(self, size: int) -> _Pending:
        assembly = self._decoder.begin(size)
        self._begun.add(assembly)
        pending = _Pending(assembly, np.empty(0, np.int64), {name: [] for name in self._fields})
        while missing := size - len(pending.indices):
            slot, samples, users = self._open_window or self._take(self._windows)
            part, rest = samples[:missing], samples[missing:]
            pending.indices = np.concatenate([pending.indices, part.indices])
            if self._fields:
                self._collect_fields(part, pending.fields)
            users[:] = [wait for wait in users if not wait(0)] + [assembly.add(part)]
            self._open_window = (slot, rest, users) if len(rest) else None
            if not len(rest):
                self._free_slots.put((slot, users))
        return pending

    def _collect_fields(self, part: Encoded, fields: dict[str, list[bytes]]) -> None:
        """The decoder checks these bytes before the batch is delivered."""
        for row, index in enumerate(part.indices.tolist()):
            try:
                found = tar.read_fields(part.span(row), fields)
            except ValueError:
                raise self._index.sample_error(index, "its tar headers are damaged") from None
            for name, values in fields.items():
                values.append(found.get(name, b""))

    def _next_pending(self) -> _Pending:
        warned, waited = False, 0.0
        while True:
            with contextlib.suppress(Empty):
                pending: _Pending = self._take(self._batches, _POLL_SECONDS)
                return pending
            waited += _POLL_SECONDS  # counted, not clocked: a suspended job is not a stuck one
            if read := self._fetcher.oldest_read():
                seconds, what = min(read[0], waited), read[1]
                news = f"A read of {what} has been stuck for {seconds:.0f} s"
                if self._timeout is not None and seconds > self._timeout:
                    raise DataError(f"{news}. Check the disk or the network, or raise `timeout`.")
                if seconds > _SLOW_READ_SECONDS and not warned:
                    warnings.warn(f"{news}; still waiting.", ShardkitWarning, stacklevel=4)
                    warned = True

    def _count(self, images: int, asked: float, on_disk: float) -> None:
        now, previous = time.perf_counter(), self._delivered_at
        if previous is None:
            self._meter.count_startup(images, now - asked)
        else:
            # What the caller does between epochs, such as validation, is no part of this loop.
            away = asked - previous if self.position.history else 0.0
            self._meter.count_step(images, away, now - asked, on_disk)
        self._delivered_at = now

    def _take(self, queue: SimpleQueue[Any], seconds: float | None = None) -> Any:
        item = queue.get(timeout=seconds)
        self._check_running()
        if isinstance(item, BaseException):
            raise item
        return item

    def _await(self, wait: Wait) -> None:
        while not wait(_POLL_SECONDS):
            self._check_running()
        self._check_running()

    def _check_running(self) -> None:
        if self._stopped:
            raise ShardkitError("The reader was closed while it was being read.")

    def _guarded(
        self, stage: Callable[[Position], None], position: Position, output: SimpleQueue[Any]
    ) -> None:
        try:
            stage(position)
        except BaseException as error:
            if not self._stopped:
                output.put(error)
