"""Made-up datasets and setups for the planner's tests."""

import itertools
import json

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.sample_set import SampleSet, expand
from shardkit.plan.schedule import Order
from shardkit.plan.selection import Choice, Selection
from shardkit.plan.state import load_state, save_state

orders = st.builds(Order, st.booleans(), st.integers(0, 9), st.booleans())


@st.composite
def datasets(draw):
    """Extents with a mark at every few samples, and every sample's true position."""
    count, every = draw(st.integers(1, 300)), draw(st.sampled_from([1, 1, 3, 20]))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    sizes = random.choice([1024, 2048, 3072, 30_000], count, p=[0.4, 0.3, 0.29, 0.01])
    positions = np.append(0, sizes.cumsum())
    marked = np.append(np.arange(0, count, every), count)
    return Extents(marked, positions[marked]), positions


def setups(extents):
    spare = st.sampled_from([0, 5000, 50_000, 300_000, 10**9])
    buffers = spare.map(lambda extra: extents.smallest_buffer + extra)
    return st.builds(Setup, st.integers(1, 9), st.integers(1, 20), buffers)


def even_extents(count, size=30_000):
    return Extents(np.arange(count + 1), np.arange(count + 1) * size)


def advanced(schedule, position, steps):
    for _ in range(steps):
        position = schedule.advance(position)
    chosen = schedule.selection, getattr(schedule, "membership", None)
    state = json.loads(json.dumps(save_state(position, "id", schedule.order, *chosen)))
    return load_state(state, "id", schedule.order, schedule.extents, *chosen)


@st.composite
def selections(draw):
    """Extents, a selection of them, and every stored sample's weight."""
    parts = [each for each, _ in draw(st.lists(datasets(), min_size=1, max_size=3))]
    random, choices, wanted = np.random.default_rng(draw(st.integers(0, 99))), [], []
    for extents in parts:
        mask = random.random(extents.count) < draw(st.sampled_from([1, 0.5, 0.05]))
        mask[random.integers(extents.count)] = True
        each = random.choice([0, 0.1, 1, 2.25, 9], mask.sum(), p=[0.2, 0.4, 0.3, 0.08, 0.02])
        weight = draw(st.sampled_from([1.0, 1.0, 0.3, 2.0, each]))
        appends = draw(st.sampled_from([0, 0, 1, 10]))
        appended_at = {*random.integers(extents.count, size=appends).tolist()} - {0}
        choices.append(Choice(SampleSet.from_mask(mask), weight, tuple(sorted(appended_at))))
        wanted.append(np.zeros(extents.count))
        wanted[-1][mask] = weight
    selection = Selection(choices)
    assume(selection.epoch_length)
    return Extents.end_to_end(parts), selection, np.concatenate(wanted)


def deliveries(schedule, position):
    for window in schedule.windows(position):
        if window.reads:
            assert np.isin(window.samples, expand(*np.array(window.reads).T)).all()
        copies = np.zeros_like(window.samples) if window.copies is None else window.copies
        yield from zip(window.samples.tolist(), copies.tolist(), strict=True)


def batches(schedule, position, steps):
    found, sizes = deliveries(schedule, position), schedule.batch_sizes(position)
    return [list(itertools.islice(found, size)) for size in itertools.islice(sizes, steps)]
