"""Class lists as they are published, and how a source's own labels are numbered by one.

A list has a name a line, with or without a number, or is JSON or YAML.
"""

import ast
import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.format.classes import ClassTable
from shardkit.format.manifest import MANIFEST_NAME, read_manifest
from shardkit.format.record import NO_LABEL
from shardkit.sources.names import WORDNET_ID
from shardkit.sources.text import Text, is_remark, trim
from shardkit.storage import LocalStore
from shardkit.text import fold

_HEADING = re.compile(r"(class|label|category)?[ _]?(names?)?|classes|labels|categories|#.*|.*:")
_ID = re.compile(r"(class|label|category)?[ _]?(id|idx|index|number|no)")
_NAME = re.compile(r"(class|label|category|display)?[ _]?name|class|label|category")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NUMBERED = (
    re.compile(
        r'("?)(?P<number>[0-9]{1,9})(?:\.0)?\1(?:\s*[,;:|=]\s*|[.)]?\s+(?:- )?)(?P<name>.+)'
    ),
    re.compile(r'(?P<name>.*?[^\s,;:|=])[\s,;:|=]+("?)(?P<number>[0-9]{1,9})(?:\.0)?\2'),
)
_KEYS = ("id2label", "label2id", "names", "classes", "labels", "categories")
_LONGEST_NAME = 2000
_ROW_RULE = "Give each class a number and a name on one line, with no line break in the name."


@dataclass(frozen=True)
class Numbering:
    """From a source's raw values to labels. Names are left for `ClassTable.complete`."""

    classes: ClassTable
    places: Mapping[int, int] | None = None  # in `classes`, of the source's own labels

    @classmethod
    def of(cls, own: Sequence[str] | None, classes: ClassTable, where: str) -> "Numbering":
        """A list from the user that shares no name with the source's only renames the labels."""
        if not own:
            return cls(classes)
        if not classes or classes == own or (classes.given and {*own}.isdisjoint(classes)):
            # The source counts from 0, however the list does.
            return cls(ClassTable(classes or own))
        return cls(classes, classes.renumbering(own, where))

    def label(self, value: object, where: str) -> int | str:
        if isinstance(value, str):
            return value or NO_LABEL
        if self.places is None or value == NO_LABEL or not isinstance(value, int | float):
            return self.classes.number(value, where)
        if value not in self.places:
            raise ShardkitError(f"{where} has the label {value}, which the source gives no name.")
        return self.places[int(value)]


def read_classes(
    given: str | Sequence[str] | None, encoding: str | None = None, of_boxes: bool = False
) -> ClassTable:
    """The names in a text file or a packed dataset, or the names themselves. Empty for None."""
    if not isinstance(given, str):
        return ClassTable(given or (), of_boxes=of_boxes, given=bool(given))
    path = os.path.dirname(given) if os.path.basename(given) == MANIFEST_NAME else given
    if os.path.isdir(path):
        classes = ClassTable(_packed_classes(path, of_boxes), of_boxes=of_boxes, given=True)
    else:
        classes = parse_classes(Text.of_file(path, encoding), of_boxes)
    if not classes:
        raise ShardkitError(
            f"{path} names no classes. Give {classes.flag} a text file with a name a line, or a "
            f"packed dataset whose {'boxes' if of_boxes else 'labels'} have class names."
        )
    return classes


def _packed_classes(folder: str, of_boxes: bool) -> list[str]:
    for place in (folder, os.path.join(folder, "train")):
        if os.path.isfile(os.path.join(place, MANIFEST_NAME)):
            manifest = read_manifest(LocalStore(place))
            return manifest.box_classes if of_boxes else manifest.classes
    return []


def parse_classes(text: Text, of_boxes: bool = False) -> ClassTable:
    classes = _parse(text)
    classes.of_boxes, classes.given = of_boxes, True
    return classes


def _parse(text: Text) -> ClassTable:
    # A spreadsheet pads a one-column sheet with separators.
    lines = [trim(trim(line).strip(",;\t")) for line in text.lines()]
    lines = ["" if line.lower().startswith(("sep=", "```")) else line for line in lines]
    if (value := _structure(text, lines)) is not None:
        return _from_structure(value, text.title)
    filled = [number for number, line in enumerate(lines) if line]
    if not filled:
        return ClassTable()
    gaps = [number for number in filled[1:] if not lines[number - 1]]
    set_apart = len(filled) > 2 and (gaps == [filled[1]] or lines[filled[1]] == '""')
    rows = [lines[number] for number in filled]
    if numbered := _from_columns(rows, text.title) or _numbered(rows, text.title):
        return numbered
    # One line too many at the top would shift every label, unless the others have numbers.
    headings = [number for number, row in enumerate(rows[:5]) if _is_heading(row)]
    above = max(headings, default=0 if set_apart else -1) + 1
    if above and (numbered := _numbered(rows[above:], text.title)):
        return numbered
    if not _QUOTED.fullmatch(rows[0]):
        _check_first_row(rows, set_apart, f"{text.title}, line {filled[0] + 1}")
    if len(rows) > 2 and (numbered := _numbered(rows[1:], text.title)) and not numbered.first:
        return numbered
    names = _by_wordnet_id([_unquote(row) for row in rows])
    return ClassTable(names, may_have_title=" " in names[0] and not _QUOTED.fullmatch(rows[0]))


def _check_first_row(rows: Sequence[str], set_apart: bool, where: str) -> None:
    """Of rows without numbers. Alone, "id" or "no" may be a class, unless ids follow."""
    first, *rest = rows
    cells, is_heading = _cells(first), _is_heading(first)
    has_ids = any(map(_ID.fullmatch, cells))
    if has_ids and (is_heading or (rest and all(map(_is_number, rest)))):
        raise ShardkitError(f"{where}: {first!r} heads a table. {_ROW_RULE}")
    if set_apart or is_heading or (has_ids and rest and all(map(WORDNET_ID.match, rest))):
        raise ShardkitError(
            f"{where}: {first!r} may be a heading or the first class. Delete the line, or put it "
            "in double quotes if it is a class."
        )


def _from_columns(rows: Sequence[str], title: str) -> ClassTable | None:
    """A table whose header names a column of numbers and one of names, among any others."""
    for top, separator in itertools.product(range(min(5, len(rows) - 1)), ",;\t|"):
        header = [fold(_unquote(trim(cell))) for cell in rows[top].split(separator)]
        numbers = [place for place, cell in enumerate(header) if _ID.fullmatch(cell)]
        names = [place for place, cell in enumerate(header) if _NAME.fullmatch(cell)]
        if len(header) > 2 and len(numbers) == len(names) == 1:
            body = (f"{row}\n" for row in rows[top + 1 :])
            table = csv.reader(body, delimiter=separator, skipinitialspace=True)
            cells = [[*map(trim, row), *[""] * len(header)] for row in table]
            if broken := [row[names[0]] for row in cells if "\n" in row[names[0]]]:
                raise ShardkitError(f"{title} has the class {broken[0][:60]!r}. {_ROW_RULE}")
            pairs = [{"id": row[numbers[0]], "name": row[names[0]] or None} for row in cells]
            return _from_structure(pairs, title)
    return None


def _numbered(rows: Sequence[str], title: str) -> ClassTable | None:
    """None unless each row has a number of its own, and a name that differs without it."""
    if len(rows) < 2 or max(map(len, rows)) > _LONGEST_NAME or all(map(WORDNET_ID.match, rows)):
        return None
    for pattern in _NUMBERED:
        matches = [match for row in rows if (match := pattern.fullmatch(row))]
        names = {int(match["number"]): _unquote(match["name"]) for match in matches}
        distinct = len(set(names.values()))  # "stage 1", "stage 2" are whole names
        if len(names) == len(rows) and min(names) <= 1 and 2 * distinct > len(rows):
            classes = _in_order(names, title)
            classes.as_written = [_unquote(row) for row in rows]
            return classes
    return None


def _in_order(names: dict[int, str], title: str) -> ClassTable:
    first = 1 if min(names) else 0
    numbers = range(first, first + len(names))
    if missing := [number for number in numbers if number not in names]:
        raise ShardkitError(
            f"{title} numbers its classes, but none has the number {missing[0]}. Add a name for "
            "each number, or put the lines in double quotes if the numbers belong to the names."
        )
    return ClassTable(_by_wordnet_id([names[number] for number in numbers]), first=first)


def _structure(text: Text, lines: Iterable[str]) -> Any:
    """The value of JSON, of YAML, or of a list or a dict as Python prints it. Else None."""
    import yaml

    content = "".join(line for line in text.lines() if not is_remark(line))
    start = next((line for line in lines if line and not is_remark(line)), "")
    try:
        if text.title.lower().endswith((".yaml", ".yml")):
            value = yaml.load(content, yaml.BaseLoader)  # all strings, so `no` stays a name
            return value if isinstance(value, list | dict) else None
        if not re.match(r"""[\[{]\s*($|["'{\[\]}]|[0-9]+\s*[:,])""", start):
            return None
        try:
            return json.loads(trim(content))
        except ValueError:
            return ast.literal_eval(trim(content))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, yaml.YAMLError):
        raise ShardkitError(
            f"{text.title} is not one valid JSON or YAML list or map. Correct it, or give a "
            "text file with a name a line."
        ) from None


def _from_structure(value: Any, title: str) -> ClassTable:
    if isinstance(value, dict):
        inner = (value[key] for key in _KEYS if isinstance(value.get(key), list | dict))
        value = next(inner, value)
    if not value:
        return ClassTable()
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        pairs = [(each.get("id"), each.get("name")) for each in value]
    elif isinstance(value, dict):
        pairs = list(value.items())
    else:
        pairs = list(enumerate(value)) if isinstance(value, list) else [(None, None)]
    if all(WORDNET_ID.fullmatch(str(key)) and not _is_number(name) for key, name in pairs):
        return ClassTable(key for key, _ in pairs)
    if not all(_is_number(key) for key, _ in pairs) or (
        isinstance(value, dict) and all(type(number) is int for _, number in pairs)
    ):
        pairs = [(number, name) for name, number in pairs]
    # ["n01440764", "tench"] counts by its first name.
    pairs = [(key, name[0] if name and isinstance(name, list) else name) for key, name in pairs]
    names = {
        int(key): trim(str(name))
        for key, name in pairs
        if _is_number(key) and isinstance(name, str | int)
    }
    if len(names) < len(pairs):
        raise ShardkitError(
            f"{title} does not give each class one name and a number of its own. Write a "
            "list of names, or a map between names and numbers."
        )
    return _in_order(names, title)


def _is_number(value: Any) -> bool:
    return isinstance(value, str | int) and bool(re.fullmatch("[0-9]{1,9}", str(value)))


def _by_wordnet_id(names: list[str]) -> list[str]:
    if all(WORDNET_ID.match(name) and name[9:10] in " \t,:" for name in names):
        return [name[:9] for name in names]  # "n01440764 tench, Tinca tinca"
    return names


def _is_heading(line: str) -> bool:
    """Of one column, as `Class name`, or of several, as `id,name`."""
    cells = _cells(line)
    several = len(cells) > 1 and all(_HEADING.fullmatch(c) or _ID.fullmatch(c) for c in cells[:2])
    return several or bool(_HEADING.fullmatch(fold(line)))


def _cells(line: str) -> list[str]:
    return [fold(_unquote(cell)) for cell in re.split("[,;\t|]", line)]


def _unquote(line: str) -> str:
    return trim(match[1].replace('""', '"')) if (match := _QUOTED.fullmatch(line)) else line
