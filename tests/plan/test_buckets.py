"""The planner's promises, where each batch is of one bucket."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planning import advanced, batches, even_extents, orders, selections, setups

from shardkit import UsageError
from shardkit.plan.buckets import BUFFER_PARTS, Membership, make_schedule
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import Order
from shardkit.plan.state import load_state, save_state

SHARES = [0.6, 0.3, 0.08, 0.02, 0]


def membership(count, shares=SHARES, seed=0):
    buckets = np.random.default_rng(seed).choice(len(shares), count, p=shares)
    return Membership(buckets.astype(np.uint8), range(1, len(shares) + 1))


def all_ranks(extents, order, setup, selection, members):
    ranks = range(setup.world_size)
    return [make_schedule(extents, order, setup, rank, selection, members) for rank in ranks]


def roomy_setups(extents):
    return setups(extents).map(lambda it: replace(it, buffer_bytes=it.buffer_bytes * BUFFER_PARTS))


@settings(max_examples=60)
@given(selections(), orders, st.integers(0, 2), st.data())
def test_exact_counts_in_step_through_changes_of_setup(case, order, changes, data):
    extents, selection, wanted = case
    members, position, seen = membership(extents.count), Position(1), []
    for left_to_make in range(changes, -1, -1):
        setup = data.draw(roomy_setups(extents))
        ranks = all_ranks(extents, order, setup, selection, members)
        sure = np.bincount(members.buckets, np.floor(wanted))  # smaller buckets may join others
        first = position.history[0][0] if position.history else setup
        large = set(np.flatnonzero(sure >= first.batch_size))
        (left,) = {schedule.steps_left(position) for schedule in ranks}
        steps = data.draw(st.integers(0, max(left - 1, 0))) if left_to_make else left
        unread, sizes = selection.epoch_length - len(seen), []
        for batch in itertools.chain(*(batches(each, position, steps) for each in ranks)):
            kinds = {members.buckets[sample] for sample, _ in batch}
            assert len(kinds & large if order.drop_last else kinds) <= 1
            sizes.append(len(batch))
            seen += batch
        assert len(sizes) == steps * setup.world_size
        assert all(size <= setup.batch_size for size in sizes)
        if order.drop_last:
            assert set(sizes) <= {setup.batch_size}
        elif not left_to_make and unread >= len(sizes):
            assert all(sizes)
        position = advanced(ranks[0], position, steps)
    assert len(set(seen)) == len(seen)
    counts = np.bincount([sample for sample, _ in seen], minlength=len(wanted))
    assert (counts <= np.ceil(wanted)).all()
    missing = selection.epoch_length - len(seen)
    if order.drop_last:
        assert missing < setup.batch_size * (len(SHARES) + setup.world_size)
        assert changes or missing == sum(left for _, left in ranks[0].census(1))
    else:
        assert missing == 0 and (counts >= np.floor(wanted)).all()


@settings(max_examples=25)
@given(selections(), orders, st.data())
def test_resuming_gives_the_same_batches(case, order, data):
    extents, selection, _ = case
    setup = data.draw(roomy_setups(extents))
    schedule = data.draw(
        st.sampled_from(all_ranks(extents, order, setup, selection, membership(extents.count)))
    )
    steps = schedule.steps_per_epoch + 2
    stop = data.draw(st.integers(0, schedule.steps_per_epoch))
    whole = batches(schedule, Position(), steps)
    if schedule.steps_per_epoch:
        assert batches(schedule, advanced(schedule, Position(), stop), steps - stop) == whole[stop:]


def large(drop_last=False, world_size=4):
    count = 40_000
    members = membership(count, [0.7, 0.28, 0.019, 0.001])
    setup = Setup(world_size, 16, 256 << 20)
    return members, all_ranks(even_extents(count), Order(True, 0, drop_last), setup, None, members)


def test_nearly_every_sample_is_read_with_its_neighbours():
    _, ranks = large()
    for schedule in ranks:
        windows = itertools.takewhile(lambda w: w.epoch == 0, schedule.windows(Position()))
        kept, announced = set(), 0
        for window in windows:
            kept -= set(window.samples.tolist())
            kept |= set(window.ahead.samples.tolist())
            announced += len(window.ahead.samples)
            assert len(kept) < 8 * 16  # a batch and a loose one for each bucket
        assert announced and not kept


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_rare_bucket_comes_on_any_rank_at_any_time_and_whole(drop_last):
    members, ranks = large(drop_last)
    steps, seen, places = ranks[0].steps_per_epoch, set(), set()
    for epoch, schedule in itertools.product(range(8), ranks):
        assert schedule.steps_left(Position(epoch)) == steps
        for step, batch in enumerate(batches(schedule, Position(epoch), steps)):
            if members.buckets[batch[0][0]] == 3:
                seen |= {sample for sample, _ in batch}
                places.add((schedule.rank, 2 * step // steps))
    assert seen == set(np.flatnonzero(members.buckets == 3).tolist())
    assert len(places) >= 5


def test_other_buckets_are_refused_only_within_an_epoch():
    extents, order = even_extents(100), Order(True, 0, False)
    ours, within = membership(100), Position(1, ((Setup(1, 4, 10**7), 2),))
    for theirs in (membership(100, seed=1), None):
        between = save_state(Position(1), "id", order, None, theirs)
        assert load_state(between, "id", order, extents, None, ours) == Position(1)
        with pytest.raises(UsageError, match="other buckets"):
            load_state(
                save_state(within, "id", order, None, theirs), "id", order, extents, None, ours
            )
