"""From a dataset and a reader's arguments to this rank's schedule, and to its state and back."""

import functools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import InitVar, dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.index import Index
from shardkit.format.record import NO_LABEL
from shardkit.imaging.crops import Buckets
from shardkit.plan import randomness
from shardkit.plan.buckets import Membership, least_buffer, make_schedule
from shardkit.plan.extents import SLOTS
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import FULL, RULES, SAMPLER, Order, Schedule
from shardkit.plan.state import ANY_DATASET, carry_over_append, load_state, order_of, save_state
from shardkit.reading.arguments import whole_number
from shardkit.reading.contents.composition import Composition, by_shard
from shardkit.reading.distributed.ranks import Ranks
from shardkit.reading.options import FetchOptions
from shardkit.storage.waiting import Opening

_SEEDS = 2**53  # which survive any JSON parser


def draw_seed() -> int:
    """So that seeding the program seeds its readers, as it does its DataLoaders."""
    if torch := sys.modules.get("torch"):
        return int(torch.randint(_SEEDS, (), device="cpu"))
    return int(np.random.randint(_SEEDS, dtype=np.int64))


def shuffle_of(value: Any) -> bool | str:
    if isinstance(value, str) and value != FULL:
        raise UsageError(f'`shuffle` must be True, False or "full", not {value!r}.')
    return FULL if isinstance(value, str) else bool(value)


class OrderOptions:
    """The arguments that decide the order, and what a loaded state has added to them."""

    def __init__(
        self,
        source: Composition,
        shuffle: bool | str,
        seed: int | None,
        drop_last: bool,
        drawn: int,
    ) -> None:
        self.shuffle, self.drop_last = shuffle, bool(drop_last)
        self.seed = seed if seed is None else whole_number("seed", seed, -math.inf)
        identity = source.identity, *source.selection.digests.values()
        self._drawn, self._shared = drawn, randomness.key("seed", *identity) % _SEEDS
        self._adopted, self._rules = self.seed, RULES
        self.dataset_changes = False

    def is_drawn(self, ranks: Ranks) -> bool:
        return self._adopted is None and not ranks.must_agree()

    def order(self, ranks: Ranks) -> Order:
        seed = self._adopted
        if seed is None:
            seed = self._shared if ranks.must_agree() else self._drawn
        return Order(self.shuffle, seed, self.drop_last, self._rules)

    def adopt(self, order: Order) -> None:
        self._adopted, self._rules = order.seed, order.rules


@dataclass
class Planner:
    source: Composition
    options: OrderOptions
    ranks: Ranks
    fetch: FetchOptions
    batch_size: int
    buckets: Buckets | None
    opening: InitVar[Opening]

    def __post_init__(self, opening: Opening) -> None:
        source = self.source
        if not source.selection.epoch_length:
            raise UsageError(
                f"An epoch of {source.location} would be empty: no sample is selected, or the "
                "weights add up to less than one."
            )
        read_extents = functools.partial(source.read_extents, self.options.shuffle is True)
        self._extents = opening.step(source.location, read_extents)
        self.membership = self._read_membership(self.buckets) if self.buckets else None
        opening.step(source.location, self._check_buffer)

    @functools.cached_property
    def digest(self) -> tuple[str | None, ...]:
        """A place within an epoch means the same to planners that have the same."""
        buckets = self.membership.digest if self.membership else None
        selection = self.source.selection
        return self.source.identity, *selection.digests.values(), selection.order_digest, buckets

    def schedule(self, position: Position) -> Schedule:
        """Asked afresh each time, as trainers often start their process group after the reader."""
        rank, world_size = self.ranks.find()
        setup = Setup(world_size, self.batch_size, self.fetch.buffer_bytes)
        order, selection = self.options.order(self.ranks), self.source.selection
        order = replace(order, seed=position.order_seed(order.seed))
        return make_schedule(self._extents, order, setup, rank, selection, self.membership)

    def state_of(self, position: Position) -> dict[str, Any]:
        source, order = self.source, self.options.order(self.ranks)
        if self.options.dataset_changes and not position.history:
            return save_state(position, ANY_DATASET, order)
        return save_state(position, source.identity, order, source.selection, self.membership)

    def load(self, state: Mapping[str, Any]) -> Position:
        source, options = self.source, self.options
        state = carry_over_append(state, source.identity, source.earlier_samples)
        order = order_of(state, options.order(self.ranks), adopts_seed=options.seed is None)
        position = load_state(
            state, source.identity, order, self._extents, source.selection, self.membership
        )
        options.adopt(order)
        options.dataset_changes |= state["dataset"].startswith(ANY_DATASET)
        return position

    def census(self, position: Position) -> list[dict[str, Any]]:
        """An entry for each bucket that has samples."""
        shapes = self.buckets.shapes if self.buckets else ()
        counts = self.schedule(position).census(position.epoch)
        return [
            {"shape": shape, "samples": count, "left_out": left}
            for shape, (count, left) in zip(shapes, counts, strict=True)
            if count
        ]

    def concerns(self) -> Iterator[str]:
        """What the user should be warned of."""
        source, extents = self.source, self._extents
        if self.options.shuffle != SAMPLER and not self.schedule(Position()).steps_per_epoch:
            yield (
                f"{source.location} has {source.selection.epoch_length} samples, less than one "
                "batch for each rank, so with drop_last=True every epoch is empty."
            )
        if census := self.census(Position()):
            yield from _bucket_concerns(census, source)
        window = extents.window_bytes(self.fetch.buffer_bytes, shuffle=True)
        if self.options.shuffle is not True or extents.size <= window:
            return
        remedy = f"Pack it with a shuffle, or raise buffer_bytes to {SLOTS * extents.size:,}."
        if extents.by_class:
            yield (
                f"The samples of {source.location} lie sorted by class, so they are shuffled by "
                f"reading each on its own, which is slow on a hard disk or a server. {remedy}"
            )
        elif any(_may_be_sorted(index) for index in source.indexes):
            yield (
                f"{source.location} was not shuffled when it was packed, and has no labels to tell "
                f"whether neighbours are alike. The shuffle window holds "
                f'{window / extents.size:.0%} of it. If they are, pass shuffle="full". {remedy}'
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
        return Membership(np.frombuffer(found, np.uint8), buckets.ratios)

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
        yield (
            f"With drop_last=True, each epoch leaves out {left_out:,} of "
            f"{source.selection.epoch_length:,} samples. stats() counts them by bucket."
        )
    if 2 * source.images.max_pixels < min(math.prod(each["shape"]) for each in census):
        yield (
            f"Every picture of {source.location} has less than half the pixels of its bucket, so "
            "all are enlarged. Pack it with a larger --size."
        )


def _may_be_sorted(index: Index) -> bool:
    return not index.manifest.shuffled and bool(index.labels(0, 1)[0] == NO_LABEL)
