import pickle

import pytest

from shardkit.errors import ShardkitError
from shardkit.format.classes import ClassTable

PETS = ClassTable(["cat", "dog"])


def test_merging_keeps_labels_and_adds_the_new_names():
    merged = PETS.merge(["ant", "dog", "Cat"])
    assert merged == ["cat", "dog", "ant", "Cat"]
    assert merged.renumbering(["ant", "dog", "Cat"], "x") == {0: 2, 1: 1, 2: 3}


def test_letter_case_is_ignored_unless_the_other_list_makes_it_matter():
    assert PETS.merge(["Cat"], ignore_case=True) == PETS
    assert PETS.merge(["Cat", "cat"], ignore_case=True) == ["cat", "dog", "Cat"]


def test_a_name_may_stand_twice_only_where_it_need_not_be_matched():
    cranes = ["cat", "dog", "crane", "crane"]
    merged = PETS.merge(cranes)
    assert merged == merged.merge(PETS) == merged.merge(cranes) == cranes
    assert merged.renumbering(cranes, "x") == {0: 0, 1: 1, 2: 2, 3: 3}
    with pytest.raises(ShardkitError, match="twice, as labels 2 and 3"):
        merged.renumbering(["crane"], "x")


def test_only_the_labels_in_use_must_be_known():
    assert PETS.renumbering(["ant", "dog"], "x", used=[1, -1]) == {1: 1}
    with pytest.raises(ShardkitError, match="x: the class 'ant' is not in the class list"):
        PETS.renumbering(["ant", "dog"], "x")


def test_numbers_count_as_the_list_does():
    table = pickle.loads(pickle.dumps(ClassTable(PETS, first=1)))
    assert [table.number(value, "x") for value in (1, 2.0, -1, "DOG")] == [0, 1, -1, 1]
    for value in (0, 3, -2, 1.5, float("nan"), float("inf"), [1]):
        with pytest.raises(ShardkitError, match="x has the label"):
            table.number(value, "x")


def test_a_box_always_has_a_label_and_errors_name_its_flag():
    table = ClassTable(PETS, of_boxes=True).merge(["ant"])
    with pytest.raises(ShardkitError, match="box label -1"):
        table.number(-1, "x")
    with pytest.raises(ShardkitError, match="give --box-classes a list"):
        table.number("bee", "x")


def test_names_that_only_reading_tells_are_sorted_or_looked_up():
    assert ClassTable().complete({"b", "a"}) == (["a", "b"], {"a": 0, "b": 1})
    assert ClassTable(PETS, given=True).complete({"1"}) == (PETS, {"1": 1})
    with pytest.raises(ShardkitError, match="Some labels are numbers"):
        ClassTable().complete({"a"}, highest=0)
    with pytest.raises(ShardkitError, match="only 2 names"):
        PETS.complete((), highest=2)
