"""Runs the four stages on threads, from a position on and across the ends of epochs.

    fetch thread      dispatch thread      decoder's threads      caller
    fetch         ->  views            ->  decode             ->  deliver

Each thread takes a permit before it produces, which bounds memory. An error travels down the same
queues as the data, so it reaches the caller in its turn.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from shardkit.errors import DataError, ShardkitError, warn
from shardkit.plan.extents import SLOTS
from shardkit.plan.order import Window
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading import threads
from shardkit.reading.carry import CarryingFetcher
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.interface import Decoder, Encoded, Wait
from shardkit.reading.decode.members import with_places
from shardkit.reading.deliver import Batch, PendingBatch
from shardkit.reading.distributed.ranks import fits_in_cache
from shardkit.reading.fetch import Fetcher, WindowSlot
from shardkit.reading.options import BatchSpec, FetchOptions
from shardkit.reading.stats import Meter
from shardkit.reading.views import with_views

_POLL_SECONDS = 0.2  # how soon a wait notices Ctrl-C, a stop or a stuck read
_SLOW_READ_SECONDS = 30.0
_EARLY_SAMPLES = 1024  # after the first batch: work for the decoder while the first window is read


class Pipeline:
    """All of a reader that runs or holds memory.

    It never refers to the reader, so dropping the reader can close it. The caller's functions may,
    so no decoder holds one strongly.
    """

    def __init__(
        self, source: Composition, fetch: FetchOptions, spec: BatchSpec, decoders: list[Decoder]
    ) -> None:
        self.source, self.fetch, self.spec, self.decoders = source, fetch, spec, decoders
        self.decoder = decoders[0]  # the images'
        self.meter, self._pid = Meter(), os.getpid()
        self._closed = False
        self.turn = threading.RLock()  # iterators on several threads share the one prefetcher
        self._finalizers: list[weakref.finalize[[], object]] = []
        self._keep_cached: bool | None = None
        self._prefetcher: Prefetcher | None = None

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy, which has none of the threads."""
        return os.getpid() != self._pid

    def close_with(self, owner: object) -> None:
        # Two, as Ctrl-C can end a finalizer before its first line.
        self._finalizers = [weakref.finalize(owner, self.close) for _ in range(2)]

    def prefetcher_at(self, schedule: Schedule, position: Position) -> "Prefetcher":
        """The running one, if it is about to deliver that very batch; else a new one."""
        prefetcher = self._prefetcher
        if not (prefetcher and prefetcher.is_at(schedule, position)):
            self.stop()
            if self._keep_cached is None:
                self._keep_cached = _keeps_cached(self.fetch.page_cache, schedule)
            fetcher = Fetcher(self.source.indexes, self._keep_cached, self.meter)
            prefetcher = self._prefetcher = Prefetcher(self, fetcher, schedule, position)
            with threads.deferring_interrupts():
                prefetcher.start()
        return prefetcher

    def stop_if_at(self, position: Position) -> None:
        """For an iterator that was dropped, which can happen on any thread and at exit."""
        prefetcher = self._prefetcher
        if prefetcher and prefetcher.position == position and self.turn.acquire(blocking=False):
            try:
                self.stop()
            finally:
                self.turn.release()

    def stop(self) -> None:
        with threads.deferring_interrupts():
            prefetcher, self._prefetcher = self._prefetcher, None
            if prefetcher and not self.inherited:
                prefetcher.stop()

    def stats(self) -> dict[str, Any]:
        page_cache = {None: self.fetch.page_cache, True: "keep", False: "drop"}
        memory = self.decoder.stats()
        for name in {"device_bytes", "pinned_bytes"} & memory.keys():
            memory[name] += sum(each.stats().get(name, 0) for each in self.decoders[1:])
        return {
            **self.meter.summary(sum(each.busy_seconds() for each in self.decoders)),
            "buffer_bytes": self.fetch.buffer_bytes,
            "buffer_used_bytes": self._prefetcher.buffered_bytes() if self._prefetcher else 0,
            "page_cache": page_cache[self._keep_cached],
            "decoder": self.decoder.name,
            "threads": self.decoder.threads,
            **memory,
        }

    def close(self) -> None:
        with threads.deferring_interrupts():
            self.stop()
            if not (self.inherited or self._closed):
                self._closed = True
                for each in self.decoders:
                    each.close()
                for finalizer in self._finalizers:
                    finalizer.detach()


def _keeps_cached(page_cache: str, schedule: Schedule) -> bool:
    if page_cache != "auto":
        return page_cache == "keep"
    setup = schedule.setup
    return fits_in_cache(schedule.extents.size, setup.world_size, setup.buffer_bytes)


class Prefetcher:
    """The stages at work ahead of the loop, from one position on."""

    def __init__(
        self, pipeline: Pipeline, fetcher: Fetcher, schedule: Schedule, position: Position
    ) -> None:
        self.schedule, self.position = schedule, position
        self._source, self._spec, self._decoders = pipeline.source, pipeline.spec, pipeline.decoders
        self._timeout = pipeline.fetch.timeout
        self._fetcher, self._meter = fetcher, pipeline.meter
        self._stopped = False
        self._delivered_at: float | None = None
        self._carrier = None
        if schedule.waiting_bytes:
            self._carrier = CarryingFetcher(fetcher, schedule.waiting_bytes)
        self._slots = [WindowSlot(schedule.slot_bytes) for _ in range(SLOTS)]
        # SimpleQueue is the one queue that a finalizer may use from inside any other code.
        self._free_slots: SimpleQueue[Any] = SimpleQueue()
        self._windows: SimpleQueue[Any] = SimpleQueue()
        self._permits: SimpleQueue[Any] = SimpleQueue()
        self._batches: SimpleQueue[Any] = SimpleQueue()
        self._begun: set[PendingBatch] = set()
        for slot in self._slots:
            self._free_slots.put((slot, []))
        for _ in range(min(each.batches_ahead for each in self._decoders)):
            self._permits.put(True)
        self._threads: list[threading.Thread] = []
        self._started = False

    def start(self) -> None:
        """Only once someone holds this object, who will stop it."""
        schedule, position = self.schedule, self.position
        for name, stage, plan, output in [
            ("fetch", self._fetch, schedule.windows(position), self._windows),
            ("dispatch", self._dispatch, schedule.batch_sizes(position), self._batches),
        ]:
            self._threads.append(threads.start(name, self._guarded, stage, plan, output))
        self._started = True

    def is_at(self, schedule: Schedule, position: Position) -> bool:
        return self._started and (self.schedule, self.position) == (schedule, position)

    def next_batch(self) -> Batch:
        asked, read_before = time.perf_counter(), self._meter.read_seconds()
        pending = self._next_pending()
        on_disk = self._meter.read_seconds() - read_before
        self._await(pending.wait)
        batch = pending.deliver()
        self._begun.discard(pending)
        self._permits.put(True)
        self._count(len(pending), asked, on_disk)
        self.position = self.schedule.advance(self.position)
        return batch

    def buffered_bytes(self) -> int:
        return sum(each.used for each in (*self._slots, self._carrier) if each)

    def stop(self) -> None:
        self._stopped = True
        for queue in (self._free_slots, self._windows, self._permits, self._batches):
            queue.put(None)
        self.schedule.hang_up()
        self._fetcher.close()
        threads.join(self._threads)
        while self._begun:
            self._begun.pop().cancel()
        # A traceback can keep this object alive; it should not keep the buffers too.
        self._slots, self._carrier = [], None
        for queue in (self._free_slots, self._windows, self._batches):
            with contextlib.suppress(Empty):
                while True:
                    queue.get_nowait()
            queue.put(None)

    def _fetch(self, windows: Iterator[Window]) -> None:
        fetch = (self._carrier or self._fetcher).fetch
        self._fetcher.prepare()
        early = [self.schedule.setup.batch_size, _EARLY_SAMPLES]
        # While one slot is held back, the first batch has the cores to itself.
        held_back = [self._take(self._free_slots)]
        for window in windows if self._carrier else self._fetcher.foreseeing(windows):
            while len(window.samples):
                slot, users = self._take(self._free_slots)
                while users:
                    self._await(users.pop())
                slot.used = 0
                fetched = self._fetcher.fetch_early(window, early.pop(0), slot) if early else None
                if not fetched:
                    fetched, early = fetch(window, slot), []
                if held_back and not early:
                    self._free_slots.put(held_back.pop())
                window = window[len(fetched.records) :]
                self._windows.put((slot, fetched))
                del fetched  # or a waiting thread would keep it alive

    def _dispatch(self, sizes: Iterator[int]) -> None:
        groups, taken, count = self._samples(), 0, 0
        for size in sizes:
            self._take(self._permits)
            builders = [decoder.begin(size) for decoder in self._decoders]
            pending = PendingBatch(builders, self._source, self._spec)
            self._begun.add(pending)
            while missing := size - len(pending):
                if taken >= count:
                    samples, users, slot_to_free = next(groups)
                    taken, count = 0, len(samples)
                part, taken = samples[taken : taken + missing], taken + missing
                users[:] = [wait for wait in users if not wait(0)] + pending.add(part)
                if taken >= count and slot_to_free:
                    self._free_slots.put((slot_to_free, users))
            self._batches.put(pending)
            del pending, builders  # or a waiting thread would keep a batch alive

    def _samples(self) -> Iterator[tuple[Encoded, list[Wait], WindowSlot | None]]:
        """Samples with views, who is decoding from their slot, and that slot if they end it."""
        members = {member for each in self._decoders for member in each.members}
        while True:
            slot, fetched = self._take(self._windows)
            users: list[Wait] = []
            left = len(fetched.records)
            augmentations = self._spec.augmentations if self._spec.has_images else ()
            for samples in with_views(fetched, self._source, augmentations):
                left -= len(samples)
                yield with_places(samples, members), users, None if left else slot

    def _next_pending(self) -> PendingBatch:
        timeout, warned, waited = self._timeout, False, 0.0
        while True:
            with contextlib.suppress(Empty):
                pending: PendingBatch = self._take(self._batches, _POLL_SECONDS)
                return pending
            waited += _POLL_SECONDS  # counted, not clocked: a suspended job is not a stuck one
            if read := self._fetcher.oldest_read():
                seconds, what = min(read[0], waited), read[1]
                news = f"A read of {what} has been stuck for {seconds:.0f} s"
                if timeout is not None and seconds > timeout:
                    raise DataError(f"{news}. Check the disk or the network, or raise `timeout`.")
                if seconds > _SLOW_READ_SECONDS and not warned:
                    warn(f"{news}; still waiting.")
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
        done = False
        while not done:
            done = wait(_POLL_SECONDS)
            self._check_running()

    def _check_running(self) -> None:
        if self._stopped:
            raise ShardkitError("The reader was closed while it was being read.")

    def _guarded(self, stage: Callable[[Any], None], plan: Any, output: SimpleQueue[Any]) -> None:
        try:
            stage(plan)
        except BaseException as error:
            if not self._stopped:
                output.put(error)
