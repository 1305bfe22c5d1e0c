"""The beginning of a reader's next batch. Of the reader, nothing is changed or used up."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.drawing import CAPTIONS
from shardkit.plan.order import Window
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading.decode import open_decoders
from shardkit.reading.deliver import Batch
from shardkit.reading.engine import Engine
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.sampling.feed import window_of
from shardkit.reading.threads import deferring_interrupts
from shardkit.storage.waiting import Opening

_THREADS = 2  # or processes, for a `transform`


@dataclass(frozen=True)
class Peek(Schedule):
    """A schedule of one batch."""

    position: Position = field(kw_only=True)
    parts: list[Window] = field(kw_only=True)
    size: int | None = field(kw_only=True)  # of the whole batch. None if these only stand in for it

    @property
    def count(self) -> int:
        return sum(len(part.samples) for part in self.parts)

    def batch_sizes(self, position: Position) -> Iterator[int]:
        yield self.count

    def windows(self, position: Position) -> Iterator[Window]:
        yield from self.parts


def plan_peek(engine: Engine, most: int) -> Peek:
    """At the first `most` samples."""
    sampler = engine.sampling and engine.sampling.sampler
    position = engine.passes.foresee(sampler.epoch_from_caller if sampler else None)
    for each in position, position.next_epoch():
        if peek := _plan_at(engine, each, most):
            return peek
    raise UsageError("The reader has no batches in an epoch, so there is nothing to draw.")


def read_peek(engine: Engine, peek: Peek) -> Batch:
    """In host memory and NCHW, as every decoder makes the same pixels. Its fields are bytes."""
    source, fetch, own = engine.planner.source, engine.planner.fetch, engine.spec
    spec = replace(
        own,
        source=source,
        opening=Opening(fetch.timeout),
        batch_size=peek.count,
        max_pixels=None,
        layout="NCHW",
        device=own.device and "cpu",
    )
    decode = replace(engine.decode, spec=spec, decoder="cpu", threads=_THREADS)
    # Not the caller's functions of them, which may be at work on another thread.
    texts = [name for name in (*CAPTIONS, *engine.fields.names) if name in source.fields]
    fields = replace(engine.fields, fields=tuple(dict.fromkeys(texts)))
    with contextlib.ExitStack() as stack:
        with deferring_interrupts():
            pipeline = Pipeline(source, fetch, spec, open_decoders(source, spec, decode, fields, 1))
            stack.callback(pipeline.close)
        return pipeline.prefetcher_at(peek, peek.position).next_batch()


def _plan_at(engine: Engine, position: Position, most: int) -> Peek | None:
    """None at the end of an epoch."""
    schedule, source = engine.planner.schedule(position), engine.planner.source
    is_stand_in = False
    if sampling := engine.sampling:
        schedule = replace(schedule, rank=sampling.sampler.rank(schedule.rank))
        group = sampling.foresee(position, schedule, source.selection.count)
        is_stand_in = group is None
        _, batches = group = group or (0, [_from_all_over(source.selection.count, most)])
        if not batches:
            return None
        size, windows = len(batches[0]), iter([window_of(schedule, source, position, group)])
    elif schedule.steps_left(position):
        size, windows = next(schedule.batch_sizes(position)), schedule.windows(position)
    else:
        return None
    parts, wanted = [], min(size, most)
    while wanted:
        part = next(windows)[:wanted]
        parts.append(replace(part, reads=[], ahead=None))  # each sample is read on its own
        wanted -= len(part.samples)
    plan = schedule.extents, schedule.order, schedule.setup, schedule.rank, schedule.selection
    return Peek(*plan, position=position, parts=parts, size=None if is_stand_in else size)


def _from_all_over(samples: int, most: int) -> np.ndarray:
    return np.linspace(0, samples - 1, min(samples, most)).round().astype(np.int64)
