"""What a reader and its iterators share: the settings, the passes, and the running pipeline."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.plan.passes import Passes
from shardkit.plan.position import Position
from shardkit.reading.arguments import same
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode import open_decoders
from shardkit.reading.decode.transform.reach import fingerprint
from shardkit.reading.options import BatchSpec, DecodeOptions, FieldOptions
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.planner import Planner
from shardkit.reading.sampling.resuming import Sampling
from shardkit.reading.threads import deferring_interrupts
from shardkit.storage.waiting import Opening

_ALL: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def all_planners() -> list[Planner]:
    """Of this process's readers."""
    return [each.planner for each in list(_ALL.values())]


@dataclass(eq=False)
class Engine:
    planner: Planner
    spec: BatchSpec
    decode: DecodeOptions
    fields: FieldOptions
    sampling: Sampling | None
    pipeline: Pipeline | None = None
    is_closed: bool = False
    length_was_asked: bool = False

    def __post_init__(self) -> None:
        self.passes = Passes(Position(self.sampling.sampler.first_epoch if self.sampling else 0))
        self._transform_print = fingerprint(self.decode.function)
        _ALL[id(self)] = self
        idle = *self.spec.idle_arguments(), *self.fields.idle_arguments()
        for concern in (*idle, *self._concerns(self.spec, self.planner)):
            warn(concern)

    def __getstate__(self) -> dict[str, Any]:
        sampling = self.sampling and self.sampling.copy_at(self.position())
        return {**vars(self), "pipeline": None, "sampling": sampling}

    def position(self) -> Position:
        """A caller may have given the epoch to a sampler of their own, and not to the reader."""
        if self.sampling:
            if (epoch := self.sampling.sampler.epoch_from_caller) is not None:
                self.passes.set_epoch(epoch)
            self.sampling.sampler.take_note()
        return self.passes.position

    def steps_in(self, position: Position) -> int | None:
        """Of its whole epoch. None for a sampler that does not tell."""
        schedule = self.planner.schedule(position)
        if self.sampling:
            return self.sampling.sampler.steps(schedule.setup.batch_size, schedule.order.drop_last)
        return schedule.steps_after(position.epoch, ())

    def change(self, name: str, source: Composition | None = None, **arguments: Any) -> None:
        """Set the reader's attribute `name`, which is its `source` or one of the spec's."""
        old, before, opening = self.spec, self.planner, Opening(self.planner.fetch.timeout)
        source = source or before.source
        spec = self._spec_with(source, opening, **arguments)
        shapes = ((each.augmentations, each.has_views, each.size) for each in (old, spec))
        if source is not before.source or not same(*shapes):
            fields, batches = replace(self.fields, source=source), spec.planned_size
            planner = replace(
                before, source=source, batch_size=batches, buckets=spec.buckets, opening=opening
            )
            position, upcoming = self.position(), self.passes.upcoming
            reorders = planner.digest != before.digest
            if self.passes.is_under_way or (reorders and upcoming and upcoming.history):
                raise UsageError(
                    f"`{name}` can be set between epochs, and epoch {position.epoch} is under way. "
                    "Finish it, or call set_epoch() with another."
                )
            known = self._concerns(old, before)
            for concern in self._concerns(spec, planner):
                if concern not in known:
                    warn(concern)
            if reorders and upcoming and position.history:  # where a loop broke off
                self.passes.set_epoch(upcoming.epoch)
            self._drop_pipeline()
            self.planner, self.fields = planner, fields
        self.spec = spec

    def make_room(self, samples: int) -> None:
        """For a batch sampler's batch, and some to spare, as the decoders must open anew."""
        if samples > self.spec.size:
            size, opening = max(samples, self.spec.size * 3 // 2), Opening(self.decode.timeout)
            self.spec = self._spec_with(self.planner.source, opening, batch_size=size)
            self._drop_pipeline()

    def follow_transform(self) -> None:
        """Workers have copies of it, so a change needs new ones, as a DataLoader would start."""
        if (now := fingerprint(self.decode.function)) == self._transform_print:
            return
        self._spec_with(self.planner.source, Opening(self.decode.timeout))  # which checks it
        self._transform_print = now
        if self.pipeline:
            with self.pipeline.turn:
                self._drop_pipeline()

    def running_pipeline(self) -> Pipeline:
        """Started on first use, so that a reader can be made before ranks and devices are set."""
        if self.pipeline is None or self.pipeline.inherited:
            self.check_open()
            with deferring_interrupts():
                planner, (_, world_size) = self.planner, self.planner.ranks.find()
                decoders = open_decoders(
                    planner.source, self.spec, self.decode, self.fields, world_size
                )
                self.pipeline = Pipeline(planner.source, planner.fetch, self.spec, decoders)
                self.pipeline.close_with(self)
        return self.pipeline

    def check_open(self) -> None:
        if self.is_closed:
            raise ShardkitError("The reader is closed. Make a new one.")

    def close(self) -> None:
        self.is_closed = True
        if self.pipeline:
            self.pipeline.close()

    def _spec_with(self, source: Composition, opening: Opening, **arguments: Any) -> BatchSpec:
        transform = self.decode.transform
        return replace(self.spec, source=source, opening=opening, transform=transform, **arguments)

    def _concerns(self, spec: BatchSpec, planner: Planner) -> list[str]:
        return [*planner.concerns(), *self.decode.concerns(spec)]

    def _drop_pipeline(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline:
            pipeline.close()
