"""From a dataset and a reader's arguments to this rank's schedule, and to its state and back."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import InitVar, dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.crops import Buckets
from shardkit.plan.buckets import Membership, least_buffer, make_schedule
from shardkit.plan.extents import SLOTS
from shardkit.plan.partition import Setup
from shardkit.plan.schedule import Order, Position, Schedule
from shardkit.plan.state import load_state, save_state
from shardkit.reading.arguments import whole_number
from shardkit.reading.composition import Composition, by_shard
from shardkit.reading.options import FetchOptions
from shardkit.reading.ranks import find_rank
from shardkit.storage.waiting import Opening


@dataclass
class Planner:
    source: Composition
    order: Order
    rank: int | None
    world_size: int | None
    fetch: FetchOptions
    batch_size: int
    buckets: Buckets | None
    opening: InitVar[Opening]

    def __post_init__(self, opening: Opening) -> None:
        source = self.source
        if self.rank is not None:
            self.rank = whole_number("rank", self.rank, 0)
        if self.world_size is not None:
            self.world_size = whole_number("world_size", self.world_size)
        if not source.selection.epoch_length:
            raise UsageError(
                f"An epoch of {source.location} would be empty: no sample is selected, or the "
                "weights add up to less than one."
            )
        self._extents = opening.step(source.location, source.read_extents)
        self.membership = self._read_membership(self.buckets) if self.buckets else None
        opening.step(source.location, self._check_buffer)

    def schedule(self) -> Schedule:
        """Asked afresh each time, as trainers often start their process group after the reader."""
        rank, world_size = find_rank(self.rank, self.world_size)
        setup = Setup(world_size, self.batch_size, self.fetch.buffer_bytes)
        selection = self.source.selection
        return make_schedule(self._extents, self.order, setup, rank, selection, self.membership)

    def state_of(self, position: Position) -> dict[str, Any]:
        source = self.source
        return save_state(position, source.identity, self.order, source.selection, self.membership)

    def position_of(self, state: Mapping[str, Any]) -> Position:
        identity, selection = self.source.identity, self.source.selection
        return load_state(state, identity, self.order, self._extents, selection, self.membership)

    def census(self, epoch: int) -> list[dict[str, Any]]:
        """An entry for each bucket that has samples."""
        shapes = self.buckets.shapes if self.buckets else ()
        return [
            {"shape": shape, "samples": count, "left_out": left}
            for shape, (count, left) in zip(shapes, self.schedule().census(epoch), strict=True)
            if count
        ]

    def concerns(self) -> Iterator[str]:
        """What the user should be warned of."""
        source, extents = self.source, self._extents
        if not self.schedule().steps_per_epoch:
            yield (
                f"{source.location} has {source.selection.epoch_length} samples, less than one "
                "batch for each rank, so with drop_last=True every epoch is empty."
            )
        if census := self.census(0):
            yield from _bucket_concerns(census, source)
        window = extents.window_bytes(self.fetch.buffer_bytes, shuffle=True)
        shuffled = all(index.manifest.shuffled for index in source.indexes)
        if self.order.shuffle and not shuffled and extents.size > window:
            yield (
                f"{source.location} was not shuffled when it was packed, and the shuffle window "
                f"holds only {window / extents.size:.0%} of it, so batches may hold few classes. "
                f"Pack it without --no-shuffle, or raise buffer_bytes to {SLOTS * extents.size:,}."
            )

    def _read_membership(self, buckets: Buckets) -> Membership:
        """One pass over the index. The time limit is for each of its reads."""
        found, first = bytearray(), 0  # it grows as records arrive, since a count can be forged
        for component in self.source.components:
            read = functools.partial(next, component.blocks(), None)
            while block := Opening(self.fetch.timeout).step(self.source.location, read):
                start, records, _ = block
                found += bytes(first + start - len(found))  # for samples that are not chosen
                nearest = buckets.nearest(records["width"], records["height"])
                found += nearest.astype(np.uint8).tobytes()
            first += component.index.samples
        return Membership(np.frombuffer(found, np.uint8), len(buckets.shapes))

    def _check_buffer(self) -> None:
        """Do not tell the user to allocate much on the word of the index alone."""
        source, least = self.source, least_buffer(self._extents, self.membership)
        if self.fetch.buffer_bytes < least:
            for index, shard, _, _ in by_shard(source.indexes, *self._extents.around_widest_gap()):
                index.read_shard(shard, shard.size - 1, 1)
            raise UsageError(
                f"buffer_bytes={self.fetch.buffer_bytes:,} is too small for the samples of "
                f"{source.location}: the least is {least:,}."
            )


def _bucket_concerns(census: list[dict[str, Any]], source: Composition) -> Iterator[str]:
    if left_out := sum(each["left_out"] for each in census):
        news = (
            f"With drop_last=True, each epoch leaves out {left_out:,} of "
            f"{source.selection.epoch_length:,} samples. stats() counts them by bucket."
        )
        if never := [each for each in census if each["left_out"] == each["samples"]]:
            listed = ", ".join(f"{each['samples']} of {each['shape']}" for each in never)
            news += (
                f" Some never come, as their bucket has too few for a step: {listed}. Leave those "
                "shapes out of `Buckets`, so that they go to the next nearest."
            )
        yield news
    if 2 * source.images.max_pixels < min(math.prod(each["shape"]) for each in census):
        yield (
            f"Every picture of {source.location} has less than half the pixels of its bucket, so "
            "all are enlarged. Pack it with a larger --size."
        )
