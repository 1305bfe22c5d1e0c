"""The compact forms of a listing behave as the lists and Counters that they stand for."""

import tracemalloc
from collections import Counter
from operator import attrgetter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.sources import cells, open_source
from shardkit.sources.base import SourceOptions
from shardkit.sources.names import folder_order
from shardkit.sources.volumes import Member, Members, listing
from shardkit.sources.volumes.folder import FolderVolume

WORDS = st.text("a-.é\udcff\U0001f600", min_size=1, max_size=2)
NUMBERS = st.integers(0, 9) | st.sampled_from([-1, 2**63, 2**90])
FILES = st.builds(
    Member,
    st.lists(WORDS, min_size=1, max_size=3).map("/".join),
    NUMBERS,
    st.sampled_from([FolderVolume("a"), FolderVolume("b")]),
    NUMBERS,
    NUMBERS,
)


@given(st.lists(FILES))
def test_members_are_a_list(files):
    members = Members(files)
    assert list(members) == [members[i] for i in range(len(files))] == files
    assert list(members[1:].where(m.size for m in files[1:])) == [m for m in files[1:] if m.size]
    with mock.patch.object(listing, "_SORTED_AT_ONCE", 3):
        assert list(members.in_name_order()) == sorted(files, key=attrgetter("name"))
        assert list(members.in_folder_order("")) == sorted(
            files, key=lambda m: folder_order(m.name)
        )
    for volume, indices in members.storage_order().items():
        own = [member for member in files if member.volume == volume]
        assert list(members.take(indices)) == sorted(own, key=attrgetter("place"))


@given(st.lists(WORDS | st.just("")))
def test_cells_are_a_counter(values):
    column, expected = cells.Cells(), Counter(filter(None, values))
    with mock.patch.object(cells, "_BLOCK_VALUES", 2):
        for value in values:
            column.update([value])
    assert (list(column), column.values()) == (list(expected), list(expected.values()))
    assert (len(column), column.total()) == (len(expected), expected.total())


@pytest.mark.parametrize("source", ["images", "list.csv"])
@pytest.mark.lengthy
def test_listing_takes_under_150_bytes_a_file(tmp_path, source):
    """All in one folder, which is the worst case for a list."""
    (tmp_path / "images").mkdir()

    def peak(files):
        names = [f"images/{number:07d}.jpg" for number in range(files)]
        for name in names:
            (tmp_path / name).touch()
        rows = (f"{name},{number % 3}\n" for number, name in enumerate(names))
        (tmp_path / "list.csv").write_text("path,label\n" + "".join(rows))
        tracemalloc.start()
        try:
            open_source(str(tmp_path / source), SourceOptions())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # libraries load
    few = peak(3000)
    assert (peak(9000) - few) / 6000 < 150
