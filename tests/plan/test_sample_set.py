import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardkit.plan.sample_set import SampleSet, expand


def disjoint_ranges(limit):
    def ranges(edges):
        edges = np.array(sorted(edges), np.int64)[: len(edges) // 2 * 2]
        return edges[::2][::-1], edges[1::2][::-1]

    return st.sets(st.integers(0, limit), max_size=30).map(ranges)


@given(st.sampled_from([1, 40, 63, 64, 65, 128, 500]), st.data())
def test_it_behaves_as_a_set(limit, data):
    samples, members = SampleSet(limit), np.arange(limit)
    for removed in data.draw(st.lists(disjoint_ranges(limit), max_size=3)):
        samples, members = samples.without([removed]), np.setdiff1d(members, expand(*removed))
    assert samples.samples_at(np.arange(samples.count)).tolist() == members.tolist()
    bounds = np.arange(limit + 1)
    assert samples.count_before(bounds).tolist() == members.searchsorted(bounds).tolist()
    asked = data.draw(disjoint_ranges(limit))
    assert samples.within(*asked).tolist() == [each for each in expand(*asked) if each in members]
