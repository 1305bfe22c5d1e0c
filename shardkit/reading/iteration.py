"""One iterator over a reader. All of a reader's iterators take turns at its one pipeline."""

import os
from collections.abc import Iterator

from shardkit.errors import ShardkitError, UsageError
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading.deliver import Batch
from shardkit.reading.distributed.accelerating import AccelerateLoop
from shardkit.reading.distributed.agreement import Watch
from shardkit.reading.engine import Engine, all_planners


class Iteration:
    def __init__(self, engine: Engine, endless: bool) -> None:
        self._engine, self._pass, self._pid = engine, engine.passes.make(endless), os.getpid()
        self._planner, self._began, self._delivered = engine.planner, 0, 0
        self._schedule: Schedule | None = None
        self._watch = Watch(self._pass, all_planners)
        samples = engine.planner.source.selection.epoch_length
        self._accelerate = AccelerateLoop(samples)

    def start(self, count: int | None) -> Iterator[Batch]:
        """Reading begins now, unless a sampler would have to be asked."""
        engine = self._engine
        ranks, sampler = engine.planner.ranks, engine.sampling and engine.sampling.sampler
        if not (sampler and sampler.shows_rank):  # peers need the same crops
            ranks.check_model_is_whole()
        engine.follow_transform()
        if not sampler:
            ranks.check_launch()
            pipeline, start = engine.running_pipeline(), engine.passes.upcoming
            if start and not self._pass.endless:
                with pipeline.turn:
                    pipeline.prefetcher_at(engine.planner.schedule(start), start)
        return self._batches(count)

    def _batches(self, count: int | None) -> Iterator[Batch]:
        try:
            while self._delivered != count and (batches := self._next()):
                self._delivered += 1
                self._pass.is_open = self._delivered != count
                yield batches.pop()  # a waiting iterator keeps no batch alive
        except BaseException as error:
            self._leave(has_failed=isinstance(error, Exception))
            raise
        finally:
            self._pass.is_open = False
            self._accelerate.close()

    def _next(self) -> list[Batch]:
        """The next batch, or none at the end."""
        engine, this = self._engine, self._pass
        engine.check_open()
        if os.getpid() != self._pid:
            raise ShardkitError("An iterator does not survive a fork: call iter() again.")
        if this.endless and self._delivered and not this.position.history:
            engine.follow_transform()
        with engine.running_pipeline().turn:
            engine.position()
            while (position := engine.passes.ask(this)) is not None:
                if (schedule := self._schedule_at(position)).steps_left(position):
                    return [self._deliver(schedule, position)]
                if this.endless and not position.history:
                    raise UsageError("The reader has no batches in an epoch, so it has no steps.")
                engine.passes.delivered(this, position.next_epoch())
        self._watch.at_end()
        return []

    def _deliver(self, schedule: Schedule, position: Position) -> Batch:
        engine = self._engine
        if not engine.sampling:
            self._watch.before_batch(engine.planner, schedule, position)
        elif terms := engine.sampling.sampler.shared_terms:
            self._watch.before_batch(engine.planner, schedule, position, terms)
        prefetcher = engine.running_pipeline().prefetcher_at(schedule, position)
        batch = prefetcher.next_batch()
        engine.passes.delivered(self._pass, prefetcher.position)
        if engine.sampling:
            engine.sampling.keep(engine.passes.position)
        self._accelerate.delivering(schedule, position, engine.length_was_asked)
        return batch

    def _schedule_at(self, position: Position) -> Schedule:
        """It lasts until the pass begins anew or a setting changes."""
        engine, planner = self._engine, self._engine.planner
        goes_on = self._began == self._pass.began
        if goes_on and position.history and planner.digest != self._planner.digest:
            raise UsageError(
                "The reader's dataset or buckets have changed, so this iterator cannot finish its "
                "epoch. Call iter() again."
            )
        if not (self._schedule and goes_on and planner is self._planner):
            self._schedule = planner.schedule(position)
        self._planner, self._began = planner, self._pass.began
        if engine.sampling:
            self._schedule = engine.sampling.schedule_at(position, self._schedule, planner.source)
            engine.make_room(self._schedule.feed.largest_batch)
        return self._schedule

    def _leave(self, has_failed: bool) -> None:
        """Before the end. After a whole epoch or all the steps, the next ones stay under way."""
        engine, this = self._engine, self._pass
        is_cut_short, this.is_open = this.is_open and not this.is_over, False
        if has_failed:
            engine.passes.failed(this)
        elif engine.sampling and self._delivered == 1 and not this.endless:
            passes = engine.passes
            if passes.is_under_way or passes.upcoming == this.start:  # it did not break off
                engine.sampling.undo_look(self._schedule)
        if engine.pipeline and is_cut_short:
            engine.pipeline.stop_if_at(this.position)
