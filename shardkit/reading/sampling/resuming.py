"""Which feed belongs to a position, and what a reader's state holds of a sampler.

An epoch is resumed by drawing it again from its start, which reads no image. The sampler then gets
the state that it had when the run stopped.
"""

import copy
import dataclasses
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkit.errors import DataError, UsageError, warn
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading.containers import map_leaves
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.transform.generators import keeping_generators
from shardkit.reading.sampling.feed import Feed, Group, SampledSchedule
from shardkit.reading.sampling.samplers import CallersSampler


@dataclass(frozen=True)
class SamplerRecord:
    """The state's "sampler"."""

    state: Any = None
    at_start: Any = None  # of the epoch
    drawn: int = 0
    checksum: int | None = None  # of what was drawn. Several ranks leave it out, to save the same.
    owner: list[int] | None = None  # of a state: its rank, and a digest of how it began


class Sampling:
    _resting: Feed | None

    def __init__(self, sampler: CallersSampler) -> None:
        self.sampler = sampler
        plain = map_leaves(lambda v: v.tolist() if hasattr(v, "tolist") else v, sampler.state())
        self._beginning = zlib.crc32(repr(plain).encode())
        self._forget(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feeds": None, "_resting": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _feeds=weakref.WeakSet())

    def copy_at(self, position: Position) -> "Sampling":
        """A copy has no feeds, so it is like one that loaded the state of that position."""
        copied = copy.copy(self)
        if position.history and (feed := self._feed_at(position)):
            copied._forget((position, self._record_of(feed)))
        return copied

    def schedule_at(
        self, position: Position, schedule: Schedule, source: Composition
    ) -> SampledSchedule:
        """With batches drawn ahead. `schedule` is this pass's last one, or else a plain one."""
        if not (isinstance(schedule, SampledSchedule) and schedule.feed.holds(position)):
            feed = self._feed_at(position) if position.history else None
            if not (feed and feed.setup == schedule.setup):
                feed = self._new_feed(position, schedule, source.selection.count)
            plan = (
                schedule.extents,
                schedule.order,
                schedule.setup,
                self.sampler.rank(schedule.rank),
            )
            schedule = SampledSchedule(*plan, feed=feed, source=source)
        schedule.feed.move_to(position)
        return schedule

    def foresee(self, position: Position, schedule: Schedule, count: int) -> Group | None:
        """The batch at that position, with no change to the sampler. None if that cannot be had."""
        feed = self._feed_at(position) if position.history else None
        if not (feed and feed.setup == schedule.setup):
            if not (sampler := self.sampler.spare_copy()):
                return None
            spare = self.copy_at(position)
            spare.sampler = sampler
            with keeping_generators(sampler.source):  # a copy shares those of its module
                feed = spare._new_feed(position, schedule, count)
                feed.move_to(position)
        return feed.batch_at(position)

    def keep(self, position: Position) -> None:
        """The reader stands there, so its feed must outlive the iterator."""
        self._resting = self._feed_at(position) or self._resting

    def undo_look(self, schedule: Schedule | None) -> None:
        if isinstance(schedule, SampledSchedule) and not schedule.feed.position.history:
            self.sampler.restore(schedule.feed.start_state)
            self._feeds.discard(schedule.feed)  # or it would pass for the next loop's

    def record(self, position: Position, schedule: Schedule) -> dict[str, Any]:
        state = self.sampler.state()
        owner = None if state is None else [self.sampler.rank(schedule.rank), self._beginning]
        record = SamplerRecord(state, state, owner=owner)
        if position.history and (feed := self._feed_at(position)):
            checksum = feed.checksum if schedule.setup.world_size == 1 else None
            record = dataclasses.replace(self._record_of(feed), checksum=checksum, owner=owner)
        elif position.history and self._loaded and self._loaded[0] == position:
            record = self._loaded[1]
        # torch.distributed.checkpoint loads into a state in place, so its parts share nothing.
        return {name: copy.deepcopy(value) for name, value in vars(record).items()}

    def load(self, position: Position, schedule: Schedule, saved: Any) -> None:
        """`saved` is None for a trainer that kept only its counts."""
        record = SamplerRecord() if saved is None else _checked(saved)
        if any(each.world_size != schedule.setup.world_size for each, _ in position.history):
            raise UsageError(
                f"The reader state is from within an epoch on {position.history[0][0].world_size} "
                f"ranks, and a `{self.sampler.name}` gives each rank its own samples. Resume on as "
                f"many, or call set_epoch({position.epoch + 1}) instead of loading it."
            )
        rank, beginning = record.owner or (None, self._beginning)
        if rank != self.sampler.rank(schedule.rank) and beginning != self._beginning:
            raise UsageError(
                f"The reader state holds the `{self.sampler.name}` of rank {rank}, which would "
                "give this rank the same samples. Save each rank's state, and load it there."
            )
        self.sampler.set_epoch(position.epoch)
        self.sampler.restore(record.state)
        self._forget((position, record))

    def _forget(self, loaded: tuple[Position, SamplerRecord] | None) -> None:
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._resting = None
        self._loaded, self._is_resuming = loaded, loaded is not None

    def _record_of(self, feed: Feed) -> SamplerRecord:
        return SamplerRecord(self.sampler.state(), feed.start_state, feed.drawn, feed.checksum)

    def _feed_at(self, position: Position) -> Feed | None:
        found = [feed for feed in self._feeds if feed.holds(position)]
        return self._resting if self._resting in found else next(iter(found), None)

    def _new_feed(self, position: Position, schedule: Schedule, count: int) -> Feed:
        sampler, record = self.sampler, SamplerRecord()
        if position.history and (known := self._feed_at(position)):  # under another batch size
            record = self._record_of(known)
        elif position.history and self._loaded and self._loaded[0] == position:
            record = self._loaded[1]
        if not position.past.aside:  # the loop that it runs beside may still need its epoch
            sampler.follow(position.epoch)
        sampler.restore(record.at_start)
        exact = True
        if (position.history or (self._is_resuming and position.epoch)) and record.checksum is None:
            exact = not sampler.is_spent_by_use
            exact = exact and sampler.repeats_itself(position.epoch, sampler.state())
        self._is_resuming = False
        self._feeds.add(feed := Feed(sampler, schedule, count, position))
        if position.history:
            delivered = sum(setup.batch_size * steps for setup, steps in position.history)
            feed.skip(delivered, record.drawn)
            sampler.restore(record.state)
        elif self._resting:
            feed.take_over(self._resting)
        if not exact or record.checksum not in (None, feed.checksum):
            warn(
                f"The `{sampler.name}` does not repeat itself, so this may not be the order that "
                f"the stopped run would have gone on in. Epoch {position.epoch} keeps its length. "
                "To resume exactly, seed it in set_epoch(), or give it a state_dict()."
            )
        return feed


def _checked(saved: Any) -> SamplerRecord:
    names = {each.name for each in dataclasses.fields(SamplerRecord)}
    if isinstance(saved, Mapping) and saved.keys() == names:
        match record := SamplerRecord(**saved):
            case SamplerRecord(drawn=int(), checksum=int() | None, owner=[int(), int()] | None):
                return record
    raise DataError("The reader state is damaged: 'sampler' is. Pass what state_dict() returned.")
