import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import EXAMPLES
from support.planning import advanced, datasets, even_extents, orders, setups

from shardkit import DataError, ShardkitError
from shardkit.plan import randomness
from shardkit.plan.extents import SLOTS
from shardkit.plan.partition import Setup
from shardkit.plan.position import Position
from shardkit.plan.sample_set import expand
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.state import load_state, save_state


def batches(schedule, position, steps=None):
    """A rank's next batches; by default the rest of the epoch."""
    steps = schedule.steps_left(position) if steps is None else steps
    samples = itertools.chain.from_iterable(w.samples.tolist() for w in schedule.windows(position))
    sizes = itertools.islice(schedule.batch_sizes(position), steps)
    return [list(itertools.islice(samples, size)) for size in sizes]


def all_ranks(extents, order, setup):
    return [Schedule(extents, order, setup, rank) for rank in range(setup.world_size)]


def flat(ranks):
    return [sample for rank in ranks for batch in rank for sample in batch]


@settings(max_examples=300)
@given(datasets(), orders, st.data())
def test_exactly_once_and_in_step(dataset, order, data):
    extents, _ = dataset
    setup = data.draw(setups(extents))
    schedules = all_ranks(extents, order, setup)
    ranks = [batches(schedule, Position(3)) for schedule in schedules]
    steps, seen = schedules[0].steps_per_epoch, flat(ranks)
    assert {len(rank) for rank in ranks} == {steps}
    assert len(set(seen)) == len(seen)
    if order.drop_last:
        assert {len(batch) for rank in ranks for batch in rank} <= {setup.batch_size}
        assert extents.count - len(seen) < setup.world_size * setup.batch_size
    else:
        assert sorted(seen) == list(range(extents.count))
    for rank in ranks:
        sizes = [len(batch) for batch in rank]
        assert set(sizes[:-2]) <= {setup.batch_size} >= {max([*sizes, setup.batch_size])}
        assert sizes.count(0) == max(steps - sum(sizes), 0)
    if not order.shuffle:
        assert seen == sorted(seen)


@settings(max_examples=200)
@given(datasets(), orders, st.data())
def test_windows_fit_their_slots_and_their_reads_cover_them(dataset, order, data):
    extents, positions = dataset
    position = Position()
    for _ in range(2):  # the second setup reads what the first left
        for schedule in all_ranks(extents, order, data.draw(setups(extents))):
            for window in itertools.islice(schedule.windows(position), 8):
                starts, stops = np.array(window.reads).T
                size = (positions[stops] - positions[starts]).sum()
                assert size <= schedule.setup.buffer_bytes // SLOTS
                assert (starts[1:] > stops[:-1]).all()
                assert np.isin(window.samples, expand(starts, stops)).all()
        position = advanced(schedule, position, schedule.steps_left(position) // 2)


@given(datasets(), orders, st.data())
def test_resuming_gives_the_identical_rest_of_the_run(dataset, order, data):
    extents, _ = dataset
    schedule = data.draw(st.sampled_from(all_ranks(extents, order, data.draw(setups(extents)))))
    total = 2 * schedule.steps_per_epoch
    unbroken, position = batches(schedule, Position(), total), Position()
    for step in range(total):
        assert batches(schedule, position, min(3, total - step)) == unbroken[step : step + 3]
        position = advanced(schedule, position, 1)
    assert (position.epoch, position.history) == (2 if total else 0, ())


@settings(max_examples=300)
@given(datasets(), orders, st.data())
@pytest.mark.lengthy
def test_changing_the_setup_again_and_again_gives_each_sample_once(dataset, order, data):
    extents, _ = dataset
    position, seen = Position(1), []
    for leg in range(5):
        setup = data.draw(setups(extents))
        schedules = all_ranks(extents, order, setup)
        left = schedules[0].steps_left(position)
        steps = left if leg == 4 else data.draw(st.integers(0, max(left - 1, 0)))
        seen += flat(batches(schedule, position, steps) for schedule in schedules)
        position = advanced(schedules[0], position, steps)
    assert len(set(seen)) == len(seen)
    allowed = setup.world_size * setup.batch_size - 1 if order.drop_last else 0
    assert extents.count - len(seen) <= allowed


@pytest.mark.parametrize("count", [1003, 40_003])
def test_shares_mates_and_dropped_samples_change_every_epoch(count):
    setup = Setup(4, 32, 512 << 20)
    schedules = all_ranks(even_extents(count), Order(True, 0, True), setup)
    epochs = [[batches(schedule, Position(epoch)) for schedule in schedules] for epoch in range(4)]
    for before, after in itertools.pairwise(epochs):
        assert len(set(flat(before[:1])) & set(flat(after[:1]))) < 0.5 * count / 4
        assert set(flat(before)) != set(flat(after))
        batch_of = np.arange(-count, 0)
        for number, batch in enumerate(itertools.chain(*after)):
            batch_of[batch] = number
        homes = batch_of[np.array(list(itertools.chain(*before)))]
        met_again = ((homes[:, :, None] == homes[:, None]).sum() - homes.size) / (homes.size * 31)
        assert met_again < 2.5 * 31 / count  # 31 / count under a perfect shuffle


def test_seeds_and_epochs_do_not_alias():
    extents, setup = even_extents(100), Setup(1, 100, 10**9)
    runs = [
        batches(Schedule(extents, Order(True, seed, False), setup, 0), Position(epoch))[0]
        for seed, epoch in [(0, 1), (1, 0)]
    ]
    assert runs[0] != runs[1]


def test_random_words_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert randomness.words(1234567, np.arange(1, 4)).tolist() == published


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    st.lists,
    max_leaves=3,
)


@pytest.mark.fuzz
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_a_mutated_state_is_refused_or_usable(data):
    extents, order = even_extents(100), Order(True, 0, False)
    schedule = Schedule(extents, order, Setup(2, 5, 10**6), 1)
    state = save_state(Position(1, ((Setup(3, 4, 10**6), 2),)), "id", order)
    target = data.draw(st.sampled_from([state, state["history"][0]]))
    name = data.draw(st.sampled_from(sorted(state) if target is state else range(4)))
    if data.draw(st.booleans()):
        del target[name]
    else:
        target[name] = data.draw(json_values)
    try:
        position = load_state(state, "id", order, extents)
    except ShardkitError:
        return
    seen = flat([batches(schedule, position)])
    assert len(set(seen)) == len(seen) and set(seen) <= set(range(100))


def test_a_newer_state_asks_for_an_upgrade():
    with pytest.raises(DataError, match=r"version 2.*Upgrade"):
        load_state({"version": 3}, "id", Order(True, 0, False), even_extents(1))
