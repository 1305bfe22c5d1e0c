"""The planner's promises, for selections, weights and several datasets."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planning import (
    advanced,
    batches,
    even_extents,
    orders,
    selections,
    setups,
)

from shardkit import UsageError
from shardkit.plan import weights
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.sample_set import SampleSet
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.selection import Choice, Selection
from shardkit.plan.shares import random_share
from shardkit.plan.state import load_state, save_state

SHUFFLED = Order(True, 0, False)


@settings(max_examples=120)
@given(selections(), orders, st.integers(0, 3), st.data())
def test_exact_counts_in_step_through_changes_of_setup(case, order, changes, data):
    extents, selection, wanted = case
    position, seen = Position(1), []
    for left_to_make in range(changes, -1, -1):
        setup = data.draw(setups(extents))
        ranks = [Schedule(extents, order, setup, r, selection) for r in range(setup.world_size)]
        (left,) = {schedule.steps_left(position) for schedule in ranks}
        steps = data.draw(st.integers(0, max(left - 1, 0))) if left_to_make else left
        for schedule in ranks:
            seen += itertools.chain(*batches(schedule, position, steps))
        position = advanced(ranks[0], position, steps)
    assert len(set(seen)) == len(seen)
    counts = np.bincount([sample for sample, _ in seen], minlength=len(wanted))
    assert (counts <= np.ceil(wanted)).all()
    missing = round(round(wanted.sum(), 6)) - len(seen)
    if order.drop_last:
        assert 0 <= missing < setup.world_size * setup.batch_size
    else:
        assert missing == 0 and (counts >= np.floor(wanted)).all()
    if not (order.shuffle or changes):
        assert seen == sorted(seen)


@settings(max_examples=40)
@given(selections(), orders, st.data())
def test_resuming_gives_the_identical_rest_of_the_run(case, order, data):
    extents, selection, _ = case
    setup = data.draw(setups(extents))
    rank = data.draw(st.integers(0, setup.world_size - 1))
    schedule = Schedule(extents, order, setup, rank, selection)
    total = 2 * schedule.steps_per_epoch
    stop = data.draw(st.integers(0, total))
    rest = batches(schedule, advanced(schedule, Position(), stop), total - stop)
    assert rest == batches(schedule, Position(), total)[stop:]


def test_a_fraction_is_delivered_in_that_share_of_the_epochs():
    each = np.resize([2.25, 0.5, 0.1, 1], 1001)
    total = weights.total(each)
    counts = np.array([next(weights.draw_counts([each], total, key)) for key in range(400)])
    assert set(counts.sum(axis=1).tolist()) == {round(each.sum())}
    assert np.abs(counts.mean(axis=0) - each).max() < 0.11  # 4.4 standard errors at 0.5
    assert len({row.tobytes() for row in counts}) == 400


def test_counts_are_exact_across_blocks_and_parts():
    parts = [weights.uniform(70_000 / 150_001, 150_001), weights.uniform(30_000 / 7, 7)]
    counts = weights.draw_counts(parts, sum(map(weights.total, parts)), 5)
    assert [int(each.sum()) for each in counts] == [70_000, 30_000]


def whole_epoch(choices, ranks):
    """Each rank's windows."""
    extents = Extents.end_to_end([even_extents(each.chosen.limit) for each in choices])
    setup, selection = Setup(ranks, 32, 64 << 20), Selection(choices)
    for rank in range(ranks):
        windows = Schedule(extents, SHUFFLED, setup, rank, selection).windows(Position())
        yield [each.samples for each in itertools.takewhile(lambda w: w.epoch == 0, windows)]


def test_every_window_of_a_mix_has_its_proportions():
    choices = [Choice(SampleSet(40_000), 0.99), Choice(SampleSet(400))]
    for windows in whole_epoch(choices, 3):
        assert len(windows) > 10
        assert max(abs((each >= 40_000).sum() - len(each) / 100) for each in windows) < 3


def test_the_copies_of_a_heavy_sample_are_spread_over_the_epoch():
    each = np.ones(40_000)
    each[123] = 65
    ranks = [
        np.array_split(np.concatenate(w), 4)
        for w in whole_epoch([Choice(SampleSet(40_000), each)], 3)
    ]
    quarters = np.sum([[(quarter == 123).sum() for quarter in rank] for rank in ranks], axis=0)
    assert quarters.sum() == 65 and np.abs(quarters - 65 / 4).max() < 3


@given(st.lists(st.integers(0, 6), max_size=200), st.floats(0.01, 0.99), st.integers(0, 2**64 - 1))
def test_a_random_share_is_exact_and_even_among_groups(groups, fraction, key):
    groups = np.array(groups, np.uint8)
    mask = random_share(groups, fraction, key)
    assert mask.sum() == round(fraction * len(groups))
    shares = np.bincount(groups[mask], minlength=7) - fraction * np.bincount(groups, minlength=7)
    assert np.abs(shares).max() <= 1


def test_a_state_of_another_selection_or_other_weights_is_refused_by_name():
    extents, whole, mask = even_extents(100), SampleSet(100), np.arange(100) < 50
    kinds = {
        "selection": [Choice(SampleSet.from_mask(each)) for each in (mask, ~mask, mask | True)],
        "weights": [Choice(whole, weight) for weight in (1.0, 2.0, mask + 1.0, ~mask + 1.0)],
    }
    for name, choices in kinds.items():
        for saved, loaded in itertools.permutations(choices, 2):
            state = save_state(Position(), "id", SHUFFLED, Selection([saved]))
            with pytest.raises(UsageError, match=f"other {name}"):
                load_state(state, "id", SHUFFLED, extents, Selection([loaded]))
