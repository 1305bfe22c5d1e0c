"""Parquet tables that hold images, as Hugging Face's `datasets` writes them. Arrow's too."""

import itertools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, warn
from shardkit.format.annotations import MASK
from shardkit.format.arrays import encode_array, member_for
from shardkit.format.classes import ClassTable
from shardkit.format.paired import noun_of
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.imaging.depth import Findings
from shardkit.sources import imageless, names, objects
from shardkit.sources.annotations.members import without_overlay
from shardkit.sources.array_values import ArrowArrays, array_columns, take_arrays
from shardkit.sources.arrow_files import TableFile, open_table
from shardkit.sources.base import (
    EXAMPLES,
    PART_BYTES,
    Detected,
    Item,
    Overlay,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    check_file_size,
    digest,
    flag_of,
    plural_of,
)
from shardkit.sources.cells import as_cell
from shardkit.sources.class_lists import Numbering
from shardkit.sources.containers import ROW_BITS, field_name, open_splits
from shardkit.sources.kinds import Found
from shardkit.sources.paths import RemotePath
from shardkit.sources.rules.columns import (
    IMAGE_NAMES,
    LABEL_NAMES,
    caption_column,
    choose,
    simplify,
    split_column,
    urls_error,
)
from shardkit.sources.rules.splits import COLUMN_NAMES, RARE_COLUMN_NAMES, CellSplits
from shardkit.sources.tables import as_fields
from shardkit.sources.volumes import Member
from shardkit.sources.volumes.folder import FolderVolume, path_of


@dataclass(frozen=True)
class Columns:
    image: str | None
    label: str | None
    caption: str | None
    numbering: Numbering
    overlays: Mapping[str, str] = field(default_factory=dict)  # by annotation
    scalars: tuple[str, ...] = ()  # the others with one value a row
    arrays: Mapping[str, ArrowArrays] = field(default_factory=dict)
    options: SourceOptions = field(default_factory=SourceOptions)  # for an image column of arrays


def open_files(found: Found, options: SourceOptions, kind: str = "parquet") -> Detected:
    classes, label = found.classes, None

    def open_split(tables: list[Member]) -> Source:
        nonlocal classes, label
        parts: list[RowGroupPart] = []
        lacking: list[str] = []  # as a test split does its masks
        for number, table in enumerate(tables):
            with open_table(path_of(table), kind) as file:
                columns = _columns(file.schema, path_of(table), options, found.classes or classes)
                overlays = columns.overlays.items()
                if not number and len(tables) < len(found.files):
                    lacking = [key for key, column in overlays if _starts_empty(file, column)]
                columns = replace(columns, overlays={k: v for k, v in overlays if k not in lacking})
                if not number and not label:
                    _mention_columns(file.schema.names, columns, path_of(table), options)
                classes, label, first = columns.numbering.classes, columns.label or label, 0
                for group, (rows, size) in enumerate(file.groups()):
                    place = path_of(table), kind, table.name, group, number << ROW_BITS, first
                    parts.append(RowGroupPart(*place, columns, rows, size))
                    first += rows
        source = Source(parts, "", classes or None)
        source.main_member = _main_member(parts, options)
        source.default_format = "png" if columns.image in columns.arrays else "jpeg"
        source.labels_from = f"column {columns.label!r}" if columns.label else ""
        for what in map(plural_of, lacking):
            where = path_of(tables[0])
            warn(f"{where} starts without {what}, so its split is packed without them.")
        source.overlays_from = {key: f"column {name!r}" for key, name in columns.overlays.items()}
        source.fingerprint = " ".join(columns.overlays.values())
        source.captions_from = f"column {columns.caption!r}" if columns.caption else ""
        return source

    splits: dict[str, Source] = {}
    by_file = open_splits(found, open_split)
    for name, source in by_file.items():
        for split, each in (_by_column(source, options) or {name: source}).items():
            taken = split != name and (split in by_file or split in splits)
            for key, asked in options.overlays.items():
                each = each if key in each.overlays_from else without_overlay(each, key, asked)
            splits[f"{name}-{split}" if taken else split] = each
    labelled = f"labels from column {label!r}" if label else "no labels"
    ordered = {split: splits[split] for split in names.split_order(splits)}
    return Detected(kind, f"{kind} with {labelled}", ordered)


def _main_member(parts: Sequence["RowGroupPart"], options: SourceOptions) -> str:
    """Empty if the rows have images."""
    if not (bare := [part for part in parts if not part.columns.image]):
        return ""
    if len(bare) < len(parts):
        raise ShardkitError(f"{bare[0].path} has no images, and other files have. Pack it apart.")
    sizes: Counter[str] = Counter()
    for entry in itertools.islice((each for part in parts for each in part.read()), EXAMPLES):
        if isinstance(entry, Item):
            sizes.update({name: len(data) for name, data in entry.fields.items()})
    return imageless.main_member(sizes, options) or member_for(
        min(bare[0].columns.arrays, default="")
    )


def _by_column(source: Source, options: SourceOptions) -> dict[str, Source]:
    """The splits that a column makes of a source's rows. Empty unless there are several."""
    parts = [part for part in source.parts if isinstance(part, RowGroupPart) and part.count]
    if not parts:
        return {}
    first, asked = parts[0], bool(options.split_column)

    def cells_of(column: str) -> Counter[str]:
        """Only its name makes a column worth reading, as the table may lie on a server."""
        probed = parts if simplify(column) in (*COLUMN_NAMES, *RARE_COLUMN_NAMES) else []
        return Counter(cell for _, cells in _cells(probed, column) for cell in cells if cell)

    if not (column := split_column(first.columns.scalars, cells_of, options, first.path)):
        return {}
    counts = [(part, Counter(cells)) for part, cells in _cells(parts, column)]
    splits = CellSplits(column, set().union(*(cells for _, cells in counts)), asked)
    chosen: dict[str, list[Part]] = defaultdict(list)
    for part, cells in counts:
        if not cells.keys() <= splits.by_cell.keys():
            for row, cell in enumerate(next(_cells([part], column))[1], part.first):
                splits.of(cell, f"Row {row} of {part.path}")
        for split in {splits.by_cell[cell] for cell in cells}:
            own = {cell: rows for cell, rows in cells.items() if splits.by_cell[cell] == split}
            chosen[split].append(replace(part, wanted=(column, own)))
    return {
        split: replace(source, parts=own_parts, fingerprint=digest([source.fingerprint, split]))
        for split, own_parts in chosen.items()
        if len(chosen) > 1
    }


def _cells(parts: list["RowGroupPart"], column: str) -> Iterator[tuple["RowGroupPart", list[str]]]:
    """Each part's values in a column, as text."""
    for (path, kind), own in itertools.groupby(parts, lambda part: (part.path, part.kind)):
        with open_table(path, kind) as file:
            if column not in file.schema.names:
                raise ShardkitError(
                    f"{path} has no column {column!r}, as other files have. Pack it apart, or pass "
                    "--split-column none."
                )
            for part in own:
                batches = file.batches(part.group, 4096, [column])
                yield part, [as_cell(cell) for each in batches for cell in each[0].to_pylist()]


@dataclass
class RowGroupPart(Part):
    path: str
    kind: str
    name: str
    group: int
    base: int  # the number of the file's first row
    first: int  # the group's first row
    columns: Columns
    rows: int
    size: int
    wanted: tuple[str, Mapping[str, int]] | None = None  # a column, and the rows with each value

    def __post_init__(self) -> None:
        self.identity = digest(["rows", self.base, self.first])
        self.count = sum(self.wanted[1].values()) if self.wanted else self.rows

    def prefetch(self) -> None:
        if not isinstance(self.path, RemotePath):
            with open_table(self.path, self.kind) as file:
                file.prefetch(self.group)

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        batch_size = min(1024, max(1, PART_BYTES * self.rows // max(1, self.size)))
        with open_table(self.path, self.kind) as file:
            batches = file.batches(self.group, batch_size)
            rows: Iterator[tuple[int, dict[str, Any]]] = enumerate(
                (row for batch in batches for row in self._rows(batch)), self.first
            )
            if self.wanted:
                column, cells = self.wanted
                rows = (each for each in rows if as_cell(each[1].pop(column)) in cells)
            yield from itertools.starmap(self._entry, itertools.islice(rows, start, None))

    def _rows(self, batch: Any) -> Iterator[dict[str, Any]]:
        """A cell that makes an array is never made a list, which takes far longer."""
        arrays = self.columns.arrays
        others = [name for name in batch.schema.names if name not in arrays]
        rows = (batch.select(others) if arrays else batch).to_pylist() if others else []
        for row, values in itertools.zip_longest(range(len(batch)), rows):
            values = values or {}
            for name, column in arrays.items():
                array = column.array(cell := batch.column(name).slice(row, 1))
                values[name] = cell.to_pylist()[0] if array is None else array
            yield values

    def _entry(self, row: int, values: dict[str, Any]) -> Item | Skip:
        image = values.pop(self.columns.image) if self.columns.image else b""
        findings: Findings = []
        if arranged := isinstance(image, np.ndarray):
            image, findings = objects.picture(
                image, f"Row {row} of {self.path}", self.columns.options
            )
        data, path = _bytes_and_path(image)
        name = path if path and len(path) <= MAX_NAME_BYTES else f"{self.name}/{row}"
        try:
            data = self._file(data, path and name, "image")
            cells = {key: values.pop(column) for key, column in self.columns.overlays.items()}
            annotations = {key: self._overlay(noun_of(key), cell) for key, cell in cells.items()}
        except Unreadable as problem:
            return Skip(name, str(problem))
        label = self._label(values.pop(self.columns.label), row) if self.columns.label else None
        arrays = {column: v for column, v in values.items() if isinstance(v, np.ndarray)}
        fields = take_arrays(values, arrays, self.path)
        for column in list(values):  # further images, such as masks
            if (binary := _bytes_and_path(values[column]))[0] is not None:
                kind = names.extension(binary[1]) if names.is_image(binary[1]) else "bin"
                fields[field_name(column, kind)] = binary[0]
                del values[column]
        fields |= as_fields(values, self.columns.caption)
        number, keyless = self.base + row, name != path
        return Item(
            number,
            name,
            data,
            label,
            fields,
            annotations=annotations,
            findings=findings,
            arranged=arranged,
            keyless=keyless,
        )

    def _file(self, data: bytes | None, path: str, what: str) -> bytes:
        if data is None and not path:
            raise Unreadable(f"the row has no {what}")
        if data is None and names.is_url(path):
            raise Unreadable("it is a URL: download it first")
        if data is None:
            data = _folder_around(self.path).member(path.replace("\0", "")).read()
        check_file_size(len(data))
        return data

    def _overlay(self, noun: str, value: Any) -> Overlay:
        if isinstance(value, np.ndarray):
            return Overlay(encode_array(value))
        data, path = _bytes_and_path(value)
        try:
            return Overlay(self._file(data, path, noun), path[:200])
        except Unreadable as problem:
            raise Unreadable(f"its {noun} {path[:200]}: {problem}" if path else problem) from None

    def _label(self, value: Any, row: int) -> int | str:
        if value is None or value != value:
            return NO_LABEL
        return self.columns.numbering.label(value, f"Row {row} of {self.path}")


def _folder_around(path: str) -> FolderVolume:
    if not isinstance(path, RemotePath):
        return FolderVolume(os.path.dirname(path))
    from shardkit.sources.volumes.bucket import volume_around  # asyncio and ssl are slow to import

    return volume_around(path)


def _columns(schema: Any, path: str, options: SourceOptions, classes: ClassTable) -> Columns:
    kinds = {each.name: _plain_type(each.type) for each in schema}
    binary = [
        name for name, kind in kinds.items() if re.match(r"binary|struct<.*\bbytes: binary", kind)
    ]
    textual = [name for name, kind in kinds.items() if kind == "string"]
    arrays, overlays = array_columns(schema) if options.typed_cells else {}, {}
    for key, asked in options.overlays.items():
        offered = binary + textual + [name for name in arrays if key != MASK]
        if column := choose(offered, asked, (), flag_of(key), path):
            binary, textual = ([n for n in each if n != column] for each in (binary, textual))
            overlays[key] = column
            del kinds[column]
    image = _image_column(
        binary, textual, [name for name in arrays if name in kinds], path, options
    )
    named = _class_names(schema)
    single = r"u?int|string|bool|float|double"
    scalars = [name for name, kind in kinds.items() if re.match(single, kind) and name != image]
    label = choose(scalars, options.label_column, LABEL_NAMES, "--label-column", path)
    if not label and not options.label_column and len(named.keys() & scalars) == 1:
        (label,) = named.keys() & scalars
    caption = caption_column([name for name in textual if name not in (image, label)])
    numbering = Numbering.of(named.get(label or ""), classes, path)
    others = tuple(name for name in scalars if name not in (label, caption))
    return Columns(image, label, caption, numbering, overlays, others, arrays, options)


def _image_column(
    binary: list[str], textual: list[str], arrays: list[str], path: str, options: SourceOptions
) -> str | None:
    """None for a table of arrays, if none of its other columns may hold the images."""
    if imageless.is_asked(options):
        return None
    candidates = binary + textual + arrays if options.image_column else binary or textual
    if image := choose(candidates, options.image_column, IMAGE_NAMES[:2], "--image-column", path):
        return image
    if len(binary) == 1:
        return binary[0]
    besides_labels = [name for name in arrays if all(simplify(name) not in r for r in LABEL_NAMES)]
    has_urls = any("url" in name.lower() for name in textual)
    if has_urls and not (binary or besides_labels):
        raise urls_error(path)
    if besides_labels and not (binary or has_urls):
        return None
    raise ShardkitError(
        f"Cannot tell which column of {path} holds the images, as bytes or as paths. Pass "
        f"--image-column with one of: {', '.join(candidates) or 'it has none'}. To pack it "
        "without images, pass --image-column none."
    )


def _plain_type(kind: Any) -> str:
    """Without what only says how the values are laid out."""
    plain = re.sub(r"dictionary<values=(\w+)[^>]*>", r"\1", str(kind))
    return re.sub(r"large_|_view|fixed_size_", "", plain)


def _mention_columns(every: list[str], used: Columns, path: str, options: SourceOptions) -> None:
    unused = [name for name in every if name not in (used.image, used.caption)]
    unused = [name for name in unused if used.image or name not in used.arrays]
    if used.label or used.overlays or options.label_column:
        return
    if tags := [name for name in unused if any(simplify(name) in rank for rank in LABEL_NAMES)]:
        warn(
            f"Column {tags[0]!r} of {path} holds lists, such as tags, so the images get no labels. "
            "It is kept as metadata. Confirm that with --label-column none."
        )
    elif unused and not used.caption:
        warn(
            f"{path} has no column with a label's usual name, so the images get no labels. "
            f"--label-column can name one of: {', '.join(unused)}; or none."
        )


def _starts_empty(file: TableFile, column: str) -> bool:
    batches = (file.batches(group, 64, [column]) for group in range(len(file.groups())))
    batch = next(itertools.chain.from_iterable(batches), None)
    values = batch.column(0).to_pylist() if batch else []
    return not any(isinstance(value, list) or any(_bytes_and_path(value)) for value in values)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names that `datasets` notes for each of its ClassLabel columns."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _bytes_and_path(value: Any) -> tuple[bytes | None, str]:
    if isinstance(value, dict):
        data, path = value.get("bytes"), value.get("path")
    else:
        data = path = value
    return (data if isinstance(data, bytes) else None), (path if isinstance(path, str) else "")
