"""shuffle="full", and the other orders that pay no heed to where samples lie."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support.planning import advanced, batches, even_extents, selections, setups

from shardkit.plan import randomness
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.schedule import FULL, Order, Schedule


def global_batches(extents, order, setup, selection, position, steps):
    schedules = [Schedule(extents, order, setup, r, selection) for r in range(setup.world_size)]
    own = [batches(each, position, steps) for each in schedules]
    return list(zip(*own, strict=True)), advanced(schedules[0], position, steps)


@settings(max_examples=60)
@given(selections(), st.sampled_from([FULL, True]), st.booleans(), st.integers(0, 2), st.data())
def test_exact_counts_in_step_through_changes_of_setup(case, shuffle, drop_last, changes, data):
    extents, selection, wanted = case
    extents = Extents(extents.samples, extents.positions, by_class=True)
    order, position, seen = Order(shuffle, 3, drop_last), Position(1), []
    for left_to_make in range(changes, -1, -1):
        setup = data.draw(setups(extents))
        left = Schedule(extents, order, setup, 0, selection).steps_left(position)
        count = data.draw(st.integers(0, max(left - 1, 0))) if left_to_make else left
        steps, position = global_batches(extents, order, setup, selection, position, count)
        sizes = [len(batch) for step in steps for batch in step]
        assert len(steps) == count and max(sizes, default=0) <= setup.batch_size
        assert not drop_last or set(sizes) <= {setup.batch_size}
        assert count < 2 or setup.batch_size < 2 or all(sizes)
        seen += [each for step in steps for batch in step for each in batch]
    assert len(set(seen)) == len(seen)
    counts = np.bincount([sample for sample, _ in seen], minlength=len(wanted))
    missing = selection.epoch_length - len(seen)
    assert (counts <= np.ceil(wanted)).all()
    assert missing < setup.world_size * setup.batch_size if drop_last else not missing
    assert drop_last or (counts >= np.floor(wanted)).all()


@settings(max_examples=40)
@given(selections(), st.booleans(), st.data())
def test_global_batches_depend_on_their_size_alone(case, drop_last, data):
    extents, selection, _ = case
    order, found, position = Order(FULL, 0, drop_last), [], Position()
    alone = Setup(1, 12, 10**9)
    total = 2 * Schedule(extents, order, alone, 0, selection).steps_per_epoch
    whole, _ = global_batches(extents, order, alone, selection, position, total)
    while len(found) < total:
        ranks, count = data.draw(st.sampled_from([2, 3, 4, 12])), data.draw(st.integers(1, total))
        setup = Setup(ranks, 12 // ranks, data.draw(setups(extents)).buffer_bytes)
        steps, position = global_batches(extents, order, setup, selection, position, count)
        found += [([*itertools.chain(*step)],) for step in steps]
    assert found[:total] == whole


@pytest.mark.parametrize("count", [1, 5, 65_536, 65_537, 300_000])
def test_a_permutation_holds_each_number_once(count):
    found = randomness.permuted(9, np.arange(count), count)
    assert np.array_equal(np.sort(found), np.arange(count))


def test_neighbours_land_independently_and_anywhere():
    count, cells = 100_003, 16
    for key in range(4):
        cell = randomness.permuted(key, np.arange(count), count) * cells // count
        for other in np.roll(cell, 1), np.roll(cell, 256), np.arange(count) * cells // count:
            table = np.bincount(cell * cells + other).reshape(cells, cells)
            assert stats.chi2_contingency(table).pvalue > 1e-3
    firsts = [randomness.permuted(key, np.zeros(1, int), count)[0] for key in range(400)]
    assert stats.kstest(np.array(firsts) / count, "uniform").pvalue > 1e-3


def test_a_billion_samples_take_little_memory():
    marks = np.arange(0, 10**9 + 1, 100_000)
    extents = Extents(marks, marks * 1024)
    schedule = Schedule(extents, Order(FULL, 0, False), Setup(8, 256, 512 << 20), 3)
    tracemalloc.start()
    window = next(schedule.windows(Position()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20 and np.ptp(window.samples) > 0.99 * 10**9


def test_the_order_that_states_rely_on():
    schedule = Schedule(even_extents(70_000), Order(FULL, 7, False), Setup(2, 3, 1 << 29), 1)
    samples = next(schedule.windows(Position(2))).samples
    assert samples[:6].tolist() == [48743, 63100, 29260, 40468, 287, 45011]
