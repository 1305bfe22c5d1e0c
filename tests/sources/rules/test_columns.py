import itertools
import json

import pytest
from sources.helpers import images, labels, no_warnings, read, read_splits, write_files

from shardkit.errors import ShardkitError, ShardkitWarning

ROWS = range(12)
PATHS = [f"p{i}.jpg" for i in ROWS]
STEMS = [f"p{i}" for i in ROWS]
NUMBERS = [i % 3 for i in ROWS]
NAMES = [("emu", "fox", "owl")[i % 3] for i in ROWS]
SENTENCES = [f"a kite over roof {i}" for i in ROWS]


@pytest.fixture
def table(tmp_path):
    write_files(tmp_path, images(*PATHS))

    def write(*columns, header="", separator=","):
        rows = (separator.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))
        return write_files(tmp_path, {"list.txt": header + "".join(rows)}) / "list.txt"

    return write


def captions(found):
    return [item.fields["txt"].decode() for item in found.items]


@pytest.mark.parametrize("paths", [PATHS, STEMS])
@pytest.mark.parametrize("values", [NUMBERS, NAMES])
def test_columns_without_a_header_come_in_any_order(table, paths, values):
    for columns in itertools.permutations([paths, values, ROWS, SENTENCES]):
        with no_warnings():
            found = read(table(*columns))
        assert found.labels == list(zip(PATHS, NUMBERS, strict=True))
        assert captions(found) == SENTENCES


@pytest.mark.parametrize("paths", [PATHS, STEMS])
def test_columns_between_spaces_come_in_any_order(table, paths):
    for columns in itertools.permutations([paths, NUMBERS, ROWS]):
        if columns[0] is not PATHS:  # what follows a leading file name is one value
            assert labels(read(table(*columns, separator=" "))) == NUMBERS


def test_row_numbers_and_ids_are_no_labels(table):
    with no_warnings():
        assert labels(read(table(ROWS[:4], PATHS[:4]))) == [None] * 4
        assert labels(read(table(ROWS[:4], PATHS[:4], NUMBERS[:4]))) == NUMBERS[:4]
    path = table(PATHS, [7919 * i for i in ROWS])
    with pytest.warns(ShardkitWarning, match="looks like ids.*--label-column 2"):
        assert labels(read(path)) == [None] * 12
    assert labels(read(path, label_column=2))[2] == 15838


def test_sentences_are_captions_and_long_names_are_classes(table):
    found = read(table(PATHS, SENTENCES, separator="\t"))
    assert (found.classes, captions(found)) == (None, SENTENCES)
    chinese = [f"屋顶上的第{i}只风筝在飞" for i in ROWS]
    assert captions(read(table(PATHS, chinese))) == chinese
    assert labels(read(table(PATHS, [f"Big {name} Sedan 2012" for name in NAMES]))) == NUMBERS


def test_several_columns_that_may_be_labels(table):
    other = [i // 6 for i in ROWS]
    with no_warnings():
        assert labels(read(table(NUMBERS, NAMES, PATHS))) == NUMBERS  # they agree
        assert labels(read(table(PATHS, [640] * 12, [0.5, 0.25] * 6, NAMES))) == NUMBERS
    with pytest.raises(ShardkitError, match="--label-column: 1, 3 or none"):
        read(table(other, PATHS, NAMES))
    with pytest.raises(ShardkitError, match="--label-column: 2, 3 or none"):
        read(table(PATHS, NUMBERS, other))
    assert labels(read(table(PATHS, NUMBERS, other), label_column=2)) == NUMBERS


def test_the_path_is_the_column_whose_files_exist(table):
    texts = ["my holiday.jpg", *SENTENCES[1:]]
    assert captions(read(table(STEMS, texts, header="id,caption\n"))) == texts
    urls = [f"https://pictures.invalid/{path}" for path in PATHS]
    assert labels(read(table(urls, STEMS, NUMBERS, header="url,key,label\n"))) == NUMBERS
    gone = [f"old/{path}" for path in PATHS]
    assert labels(read(table(gone, NAMES, PATHS))) == NUMBERS


def test_a_column_of_splits_needs_no_header(table):
    splits = read_splits(table(["train"] * 9 + ["test_set"] * 3, PATHS, NAMES))
    assert (labels(splits["train"]), labels(splits["test"])) == (NUMBERS[:9], NUMBERS[9:])


def test_no_row_is_taken_for_a_header(table):
    assert len(read(table(STEMS, ["photo", "drawing"] * 6)).items) == 12
    found = read(table(["gone.heic", *PATHS[1:]], NAMES))
    assert (len(found.items), found.errors) == (11, {"gone.heic": "the file is missing"})
    assert len(read(table([*STEMS[:5], *PATHS[5:]], NAMES)).items) == 12


def test_no_header_is_taken_for_a_row(table):
    with pytest.warns(ShardkitWarning, match="one of: tier"):
        assert read(table(STEMS, NAMES, header="bild,tier\n")).errors == {}
    found = read(table(PATHS, NAMES, header="0,1\n"))
    assert (labels(found), found.errors) == (NUMBERS, {})


@pytest.mark.parametrize("paths", [PATHS, STEMS])
@pytest.mark.parametrize("odd", [{3: '"Dawn'}, {11: '"Dawn'}, {3: '"Dawn', 6: 'a 12"'}])
def test_an_unclosed_quote(table, paths, odd):
    texts = [odd.get(i, SENTENCES[i]) for i in ROWS]
    with pytest.raises(ShardkitError, match=f"line {min(odd) + 2}: a double quote is not closed"):
        read(table(paths, texts, header="id,caption\n"))
    assert captions(read(table(paths, texts, header="id\tcaption\n", separator="\t"))) == texts


@pytest.mark.parametrize("paths", [PATHS, STEMS])
@pytest.mark.parametrize("ending", ["see dawn.jpg", "p1.jpg", "nice, see dawn.jpg", "nice,p1.jpg"])
def test_a_caption_of_two_lines_may_end_like_a_file_name(table, paths, ending):
    texts = [*SENTENCES[:3], f"Dawn\n{ending}", *SENTENCES[4:]]
    assert captions(read(table(paths, [f'"{t}"' for t in texts], header="id,caption\n"))) == texts


def test_quotes_in_a_tsv_are_text_unless_all_follow_the_rules(table):
    texts = ['"Stop" on a red sign', '"Go"', *SENTENCES[2:]]
    assert captions(read(table(PATHS, texts, separator="\t"))) == texts
    quoted = ['"say ""go""\nnow"', *SENTENCES[1:]]
    assert captions(read(table(PATHS, quoted, separator="\t")))[0] == 'say "go"\nnow'


@pytest.mark.parametrize("separator", ",;|")
def test_a_csv_never_loses_quotes(table, separator):
    texts = ['"Go"  ', 'a 12" pan', '"Big" dog', '"two\nlines"', '"A" b', *SENTENCES[5:]]
    header = f'"My" pets\npath{separator}caption\n'
    with pytest.raises(ShardkitError, match="line 5: a value goes on after its closing quote"):
        read(table(PATHS, texts, header=header, separator=separator))
    texts[2] = texts[4] = '"""Big"" dog"'
    with no_warnings():
        found = read(table(PATHS, texts, header=header, separator=separator))
    assert captions(found)[:3] == ["Go", 'a 12" pan', '"Big" dog']


def test_lists_of_tags_in_json(table):
    rows = [json.dumps({"path": path, "labels": ["haze", "road"]}) for path in PATHS]
    with pytest.raises(ShardkitError, match=r"list of tags.*--label-column none"):
        read(table(rows))


@pytest.mark.parametrize("ending", [".jpg", "?size=large"])
def test_urls_are_named_as_such(table, tmp_path, ending):
    path = table(SENTENCES, [f"https://pictures.invalid/{i}{ending}" for i in ROWS], separator="\t")
    for source, options in (path, {}), (tmp_path, {"labels": path}):
        with pytest.raises(ShardkitError, match=r"lists URLs, not files\. Download"):
            read(source, **options)
