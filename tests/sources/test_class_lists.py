import pytest
from sources.helpers import class_names, images, read, tar_bytes, write_files

from shardkit.errors import ShardkitError
from shardkit.sources.class_lists import parse_classes
from shardkit.sources.text import Text

NAMES = ["owl", "red fox", "emu"]


def parsed(text, title="classes.txt"):
    return parse_classes(Text(text.encode(), title))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "line", ["{0} {1}", "{0}: {1}", "{0}. {1}", '{0},"{1}"', "{0}\t{1}", "{1} {0}", "{1};{0}"]
)
@pytest.mark.parametrize("heading", ["", "id,name\n", "Our animals\n\nID;Name\n"])
def test_numbered_lines(line, first, heading):
    lines = [line.format(number, name) for number, name in enumerate(NAMES, first)]
    classes = parsed(heading + "\n".join(reversed(lines)))
    assert (classes, classes.first) == (NAMES, first)


@pytest.mark.parametrize(
    "text",
    [
        '[\n "owl",\n "red fox",\n "emu"\n]',
        '{"red fox": 1, "owl": 0, "emu": 2}',
        '{"3": "emu", "1": "owl", "2": "red fox"}',
        '{"0": ["owl", "x"], "1": ["red fox", "y"], "2": ["emu", "z"]}',
        '{"model": "m", "id2label": {"0": "owl", "1": "red fox", "2": "emu"}}',
        '[{"id": 2, "name": "red fox"}, {"id": 1, "name": "owl"}, {"id": 3, "name": "emu"}]',
        '// exported today\n["owl", "red fox", "emu"]',
        'Name;Remarks;ID\nemu;;3\nowl;"old; keep";1\nred fox;;2',
        "1.0,owl\n2.0,red fox\n3.0,emu",
        "{0: 'owl',\n 1: 'red fox',\n 2: 'emu'}",
    ],
)
def test_lists_maps_and_tables(text):
    assert parsed(text) == NAMES


def test_yaml():
    assert parsed("path: ../x\nnames:\n  0: no\n  1: yes\n", "data.yaml") == ["no", "yes"]


@pytest.mark.parametrize(
    "names", [["stage 1", "stage 2"], ["Boeing 737", "Airbus 320"], ["001.Owl", "002.Fox"]]
)
def test_numbers_that_belong_to_the_names(names):
    assert parsed("\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 owl\n2 fox\n4 emu", "none has the number 3"),
        ('{"owl": 0, "fox": 0}', "a number of its own"),
        ('{"owl": "bird"}', "a number of its own"),
        ('["owl", "fox"', "not one valid JSON"),
    ],
)
def test_lists_that_cannot_be_trusted(text, message):
    with pytest.raises(ShardkitError, match=message):
        parsed(text)


def test_the_source_counts_as_its_class_list_does(tmp_path):
    files = images("data/1/a.jpg", "data/2/b.jpg", "named/1 owl/a.jpg", "named/2 fox/b.jpg")
    files["0.tar"] = tar_bytes(images("a.jpg") | {"a.cls": b"2"})
    files |= {"c.txt": "1 owl\n2 fox\n", "a.csv": "data/1/a.jpg,1\n", "b.csv": "data/1/a.jpg,0\n"}
    classes = write_files(tmp_path, files) / "c.txt"
    for source, expected in {
        "data": ["owl", "fox"],
        "named": ["1 owl", "2 fox"],
        "a.csv": ["owl"],
        "0.tar": ["fox"],
    }.items():
        assert [*class_names(read(tmp_path / source, classes=classes)).values()] == expected
    with pytest.raises(ShardkitError, match=r"label 0, .* labels start at 1"):
        read(tmp_path / "b.csv", classes=classes)


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n0,"hot\ndog"\n1,owl\n',
        'id,name,remarks\n0,"hot\ndog",\n1,owl,\n',
        "id,name\n0,\n1,\n",
        "id,name\n",
        "id\n0\n1\n",
        "Class ID\n1\n2\n3\n",
    ],
)
def test_a_table_needs_a_name_on_each_line(text):
    with pytest.raises(ShardkitError, match="a number and a name on one line"):
        parsed(text)


def test_a_word_for_a_number_may_be_a_class():
    assert parsed("no\nyes\n") == ["no", "yes"]
    assert parsed('"id"\n0\n1\n') == ["id", "0", "1"]
    assert parsed('id,name,remarks\n0,owl,"two\nlines"\n1,fox,\n') == ["owl", "fox"]
    with pytest.raises(ShardkitError, match="may be a heading"):
        parsed("id\nn01440764\nn01443537\n")
