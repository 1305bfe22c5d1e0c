"""Lists of files with labels: CSV, TSV, JSON Lines, and Caffe's `path label`.

A table is read twice: once for `rules.columns` to see whole columns, and once for its rows.
"""

import csv
import itertools
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources.base import SourceOptions, flag_of
from shardkit.sources.cells import Cells, as_cell
from shardkit.sources.names import IMAGE_EXTENSIONS, base_name, is_image
from shardkit.sources.rules import columns
from shardkit.sources.rules.columns import Exists, Roles
from shardkit.sources.rules.splits import CellSplits
from shardkit.sources.text import Text, is_remark, trim
from shardkit.text import as_number, fold

_Record = tuple[int, dict[str, Any]]  # a line's number, and its values by column
_Line = tuple[int, list[str]]

_HEAD_ROWS = 200  # the rows by which a table's shape is judged
_HEAD_BYTES = 1 << 20  # past this, fewer of them are tried with every separator
_SEPARATORS = "\t,;| "  # a space stands for Caffe's form
_PATH_AND_REST = re.compile(rf'"?(.*\.(?:{"|".join(IMAGE_EXTENSIONS)}))"?(?:\s+(.*))?', re.I)
_LONGEST_CELL = 1 << 24
_LONGEST_COUNTED = 256  # characters of a cell that are kept to judge its column
_END = "\0"  # a last line, which an unclosed quote swallows


class Row(NamedTuple):
    line: int
    path: str
    label: str | None  # None without a label column, empty for an empty cell
    split: str
    fields: dict[str, bytes]
    overlays: Mapping[str, str] = {}  # a path for each annotation


@dataclass(frozen=True)
class Table:
    form: str  # "CSV"
    title: str
    roles: Roles
    rows: Iterator[Row]
    overlays: Mapping[str, str]  # the column of each annotation

    @property
    def labels_from(self) -> str:
        return self._place(self.roles.label)

    @property
    def overlays_from(self) -> dict[str, str]:
        return {key: self._place(column) for key, column in self.overlays.items()}

    @property
    def captions_from(self) -> str:
        return self._place(self.roles.caption)

    def _place(self, column: str | None) -> str:
        return f"column {column!r} of {base_name(self.title)}" if column else ""


def read_table(
    text: Text, options: SourceOptions, exists: Exists, overlays: Mapping[str, str] = {}
) -> Table:
    """`exists` says whether a path names an image. `overlays` are those that may name columns."""
    lines = (trim(line) for line in text.lines() if not is_remark(line))
    start = "".join(itertools.islice(filter(None, lines), 2))
    reader: _JsonLines | _Delimited
    if re.match(r"\{|\[\s*\{", start):
        reader = _JsonLines(text, is_array=start[0] == "[")
    else:
        reader = _Delimited(text, options, exists)
    table = reader.columns(lambda cell: _abridged(cell, exists))
    if not table:
        raise ShardkitError(f"{text.title} lists no files.")
    taken = {}
    for key, where in overlays.items():
        if column := _overlay_column(list(table), where, flag_of(key), text.title):
            taken[key] = column
            del table[column]
    roles = columns.assign(
        table, reader.headed, text.title, options, lambda cell: exists(_path(cell))
    )
    asked = bool(options.split_column)
    splits = CellSplits(roles.split, list(table[roles.split]), asked) if roles.split else None
    records = reader.records()
    if options.typed_cells and isinstance(reader, _Delimited):
        others = {column: table[column] for column in table if column not in roles}
        numeric = columns.of_numbers(
            others, reader.has_decimal_commas, text.title, options.stored_columns
        )
        records = _with_numbers(records, numeric)
    return Table(
        reader.form, text.title, roles, _rows(records, text.title, roles, splits, taken), taken
    )


def _overlay_column(names: list[str], asked: str, flag: str, title: str) -> str | None:
    """None if there is no such column, but a folder of that name."""
    try:
        return columns.choose(names, asked, (), flag, title)
    except UsageError:
        if os.path.isdir(asked):
            return None
        raise


def _with_numbers(records: Iterable[_Record], numeric: list[str]) -> Iterator[_Record]:
    for line, values in records:
        yield line, values | {column: as_number(values[column]) for column in numeric}


def _rows(
    records: Iterable[_Record],
    title: str,
    roles: Roles,
    splits: CellSplits | None,
    overlays: Mapping[str, str],
) -> Iterator[Row]:
    image, label, caption, split = roles
    first_word = columns.simplify(label or "") == "predictionstring"  # Kaggle's boxes follow
    for line, values in records:
        path = _path(as_cell(values.pop(image, None)))
        cell = unicodedata.normalize("NFC", as_cell(values.pop(label, None))) if label else None
        part = (
            splits.of(as_cell(values.pop(split or "", None)), f"{title}, line {line}")
            if splits
            else ""
        )
        cell = cell.partition(" ")[0] if cell and first_word else cell
        paths = {key: _path(as_cell(values.pop(name, None))) for key, name in overlays.items()}
        yield Row(line, path, cell, part, as_fields(values, caption), paths)


def _path(cell: str) -> str:
    return cell.replace("\\", "/")


def _abridged(cell: str, exists: Exists) -> str:
    """A long cell that is no path, as its two ends and a hash that tells it from others."""
    if len(cell) <= MAX_NAME_BYTES and (is_image(cell) or exists(_path(cell))):
        return cell
    return f"{cell[: _LONGEST_COUNTED - 32]}…{hash(cell)}{cell[-8:]}"


def as_fields(values: Mapping[str, Any], caption: str | None) -> dict[str, bytes]:
    """A row's remaining columns: the caption as `txt`, and the others together as `json`."""
    fields, others = {}, dict(values)
    if caption and isinstance(others.get(caption), str | None):
        fields["txt"] = (others.pop(caption, None) or "").encode(errors="surrogatepass")
    if others:
        fields["json"] = json.dumps(others, sort_keys=True, default=str).encode()
    return fields


@dataclass
class _JsonLines:
    text: Text
    is_array: bool
    form = "JSON Lines"
    headed = True

    def columns(self, abridge: Callable[[str], str]) -> dict[str, Cells]:
        table: dict[str, Cells] = defaultdict(Cells)
        for _, values in self.records():
            for column, value in values.items():
                cell = as_cell(value)
                table[column].update([abridge(cell) if len(cell) > _LONGEST_COUNTED else cell])
        return dict(table)

    def records(self) -> Iterator[_Record]:
        lines, number = self.text.lines(), 0
        try:
            for number, line in enumerate([lines.read()] if self.is_array else lines, 1):
                parsed = [] if is_remark(line) else json.loads(trim(line) or "[]")
                for values in parsed if isinstance(parsed, list) else [parsed]:
                    if not isinstance(values, dict):
                        raise ValueError("it is not an object")
                    yield number, {fold(key): value for key, value in values.items()}
        except (ValueError, RecursionError) as error:
            line_number = getattr(error, "lineno", 1) if self.is_array else number
            raise ShardkitError(
                f"{self.text.title}, line {line_number}: not valid JSON Lines "
                f"({getattr(error, 'msg', error)}). Write one object a line."
            ) from None


class _Delimited:
    def __init__(self, text: Text, options: SourceOptions, exists: Exists) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._text, self._exists = text, lambda cell: exists(_path(cell))
        lines = list(itertools.islice(text.lines(), _HEAD_ROWS))
        self._plain: Callable[[str], list[str]] = _split_plain
        self._quoted = True
        few = lines if sum(map(len, lines)) <= _HEAD_BYTES else lines[:20]
        self._separator = max(_SEPARATORS, key=lambda each: self._fit(few, each, options))
        # Most writers of TSV know no quotes, so one that breaks their rules is plain text.
        self._quoted = self._separator != "\t" or not any(self._misquoted_lines())
        if self._separator == " ":
            self._plain = max(_PLAIN_FORMS, key=lambda form: self._files_found(lines, form))
        head = list(self._split(lines, self._separator))
        self._first, header = columns.find_header(head, options, self._exists)
        self._header = _names(header)
        width = max((len(cells) for line, cells in head if line >= self._first), default=0)
        self._names = self._header or [str(number + 1) for number in range(width)]
        self.form = {"\t": "TSV", " ": "plain"}.get(self._separator, "CSV")
        self.headed, self.has_decimal_commas = bool(header), self._separator == ";"
        if twice := [name for name, count in Counter(self._header).items() if name and count > 1]:
            raise ShardkitError(f"{text.title} has two columns named {twice[0]!r}. Rename one.")

    def columns(self, abridge: Callable[[str], str]) -> dict[str, Cells]:
        table = [Cells() for _ in self._names]
        rows = (
            [abridge(cell) if len(cell) > _LONGEST_COUNTED else cell for cell in cells]
            for _, cells in self._data()
        )
        empty = True
        while block := list(itertools.islice(rows, 4096)):
            empty = False
            for cells, values in zip(table, itertools.zip_longest(*block), strict=False):
                cells.update(values)
        self._refuse_stray_quotes()
        pairs = zip(self._names, table, strict=True)
        return {} if empty else {name: cells for name, cells in pairs if name}

    def records(self) -> Iterator[_Record]:
        for line, cells in self._data():
            pairs = itertools.zip_longest(self._names, cells, fillvalue="")
            yield line, {column: cell for column, cell in pairs if column}

    def _data(self) -> Iterator[_Line]:
        header, last = self._header, self._header[-1:]
        for line, cells in self._split(self._text.lines(), self._separator, strict=True):
            may_be_header = len(cells[-1]) <= _LONGEST_COUNTED and [fold(cells[-1])] == last
            if line < self._first or (may_be_header and _names(cells) == header):
                continue
            if len(cells) > len(self._names):
                raise ShardkitError(
                    f"{self._text.title}, line {line}: {len(cells)} values for "
                    f"{len(self._names)} columns. Put values that contain {self._separator!r} in "
                    "double quotes, or name every column."
                )
            yield line, cells

    def _split(self, lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[_Line]:
        """The rows that are not empty, with their line numbers, less any empty cells at the end."""
        ended = itertools.chain(lines, [_END] * (strict and separator != " "))
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, quoting=quoting)
        line = 1
        try:
            for row in map(self._plain, lines) if separator == " " else reader:
                if row == [_END]:
                    return
                if strict and reader.line_num > line and self._swallows_rows(row):
                    raise csv.Error("a double quote is not closed")
                cells = [trim(cell) for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (len(cells) == 1 and is_remark(row[0]) and not is_image(row[0])):
                    yield line, cells
                line = max(line, reader.line_num) + 1
        except csv.Error as error:
            if strict:
                raise ShardkitError(
                    f"{self._text.title}, line {line}: {error}. Correct its quotes."
                ) from None

    def _swallows_rows(self, row: list[str]) -> bool:
        """Whether a value of several lines runs to the file's end, or holds rows of the table."""
        lines = [line for cell in row for line in cell.split("\n")[1:]]
        if not lines or _END in lines:
            return bool(lines)
        # A row names a file that exists, in the column where this one does.
        places = [place for place, cell in enumerate(row) if self._exists(trim(cell))]
        for line in lines:
            pieces = [trim(piece).strip('"') for piece in line.split(self._separator)]
            paths = (piece for place, piece in enumerate(pieces) if not places or place in places)
            if (len(pieces) > 1 or not places) and any(map(self._exists, paths)):
                return True
        return False

    def _misquoted_lines(self) -> Iterator[int]:
        """Where the rows start that break CSV's rules for quotes."""
        if not any('"' in line for line in self._text.lines()):
            return
        padding = re.compile(rf'" +(?={re.escape(self._separator)}|$)')
        lines = (padding.sub('"', line) for line in self._text.lines())
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                if self._swallows_rows(next(reader)):
                    yield start
            except csv.Error:
                yield start
            except StopIteration:
                return

    def _refuse_stray_quotes(self) -> None:
        lines = self._misquoted_lines() if self.form == "CSV" else ()
        if line := next((line for line in lines if line >= self._first), None):
            raise ShardkitError(
                f"{self._text.title}, line {line}: a value goes on after its closing quote. Remove "
                'the quotes, or keep them by writing """Big"" dog" for "Big" dog.'
            )

    def _files_found(self, lines: list[str], form: Callable[[str], list[str]]) -> int:
        """A label may name a file by chance, so each name counts once."""
        rows = (form(line)[: 1 if form is _split_plain else None] for line in lines[:40])
        return len({cell for row in rows for cell in row if self._exists(cell)})

    def _fit(self, lines: list[str], separator: str, options: SourceOptions) -> tuple[int, ...]:
        """How well a separator explains the lines: by image names set free, then by even rows."""
        # Line by line, so that an unclosed quote does not hide the rows after it.
        rows = [cells for line in lines for _, cells in self._split([line], separator)]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        even = max(widths.values(), default=0)
        images = sum(any(map(is_image, cells)) or any(map(self._exists, cells)) for cells in rows)
        if not even:  # one column: only the plain form leaves commas in names alone
            return images, 0, separator == " "
        named = any(columns.has_known_name(cells, options) for cells in rows[:20] if len(cells) > 1)
        if separator == " ":  # it finds a path at the end of any line, so it must lose a tie
            return images, named, even - 1
        return images, named, even if 2 * even >= len(rows) or named else -1


def _split_plain(line: str) -> list[str]:
    """A path may hold spaces, so it ends at its extension, or else at the last space."""
    line = trim(line)
    if is_remark(line) and not _PATH_AND_REST.fullmatch(line):
        return []
    if match := _PATH_AND_REST.fullmatch(line):
        return [match[1], match[2] or ""]
    return line.rsplit(None, 1)


def _split_words(line: str) -> list[str]:
    return [] if is_remark(line) else line.split()


def _split_first(line: str) -> list[str]:
    return [] if is_remark(line) else trim(line).split(None, 1)


# `a b.jpg 1`; `7 a.jpg 1` or `a 1 1 1`; `1 a b.jpg`. The one that finds the most files is taken.
_PLAIN_FORMS = (_split_plain, _split_words, _split_first)


def _names(cells: list[str]) -> list[str]:
    """Lower case. A column without a name, such as pandas's row numbers, is dropped."""
    return ["" if re.fullmatch(r"Unnamed: \d+", cell) else fold(cell) for cell in cells]
