"""Parquet tables that hold images, as Hugging Face's `datasets` writes them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.format.annotations import MASK
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.base import (
    PART_BYTES,
    Detected,
    Item,
    Mask,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    check_file_size,
    digest,
)
from shardkit.sources.class_lists import Numbering
from shardkit.sources.containers import ROW_BITS, field_name, open_splits, require
from shardkit.sources.kinds import Found
from shardkit.sources.paths import RemotePath, open_file
from shardkit.sources.rules.columns import (
    IMAGE_NAMES,
    LABEL_NAMES,
    caption_column,
    choose,
    simplify,
    urls_error,
)
from shardkit.sources.tables import as_fields
from shardkit.sources.volumes import Member, prefetch_range
from shardkit.sources.volumes.folder import FolderVolume, path_of


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    caption: str | None
    numbering: Numbering
    mask: str | None = None


def open_files(found: Found, options: SourceOptions) -> Detected:
    _refuse_mixed_configurations(found.files)
    classes, label = found.classes, None

    def open_split(tables: list[Member]) -> Source:
        nonlocal classes, label
        parts: list[Part] = []
        unmasked = False  # as a test split is
        for number, table in enumerate(tables):
            with _open(path_of(table)) as file:
                columns = _columns(
                    file.schema_arrow, path_of(table), options, found.classes or classes
                )
                if columns.mask and not number:
                    unmasked = len(tables) < len(found.files) and _starts_empty(file, columns.mask)
                columns = replace(columns, mask=None) if unmasked else columns
                if not number and not label:
                    _mention_columns(file.schema_arrow.names, columns, path_of(table), options)
                classes, label, first = columns.numbering.classes, columns.label or label, 0
                for group in range(file.num_row_groups):
                    about = file.metadata.row_group(group)
                    place = path_of(table), table.name, group, number << ROW_BITS, first
                    parts.append(
                        RowGroupPart(*place, columns, about.num_rows, about.total_byte_size)
                    )
                    first += about.num_rows
        source = Source(parts, "", classes or None)
        source.labels_from = f"column {columns.label!r}" if columns.label else ""
        if unmasked:
            warn(f"{path_of(tables[0])} starts without masks, so its split is packed without them.")
        if columns.mask:
            source.masks_from = f"column {columns.mask!r}"
            source.fingerprint = columns.mask
        source.captions_from = f"column {columns.caption!r}" if columns.caption else ""
        return source

    splits = open_splits(found.files, open_split)
    labelled = f"labels from column {label!r}" if label else "no labels"
    return Detected("parquet", f"parquet with {labelled}", splits)


@dataclass
class RowGroupPart(Part):
    path: str
    name: str
    group: int
    base: int  # the number of the file's first row
    first: int  # the group's first row
    columns: Columns
    count: int
    size: int

    def __post_init__(self) -> None:
        self.identity = digest(["rows", self.base, self.first])

    def prefetch(self) -> None:
        if isinstance(self.path, RemotePath):
            return
        with _open(self.path) as file:
            group = file.metadata.row_group(self.group)
            for chunk in map(group.column, range(group.num_columns)):
                offset = chunk.dictionary_page_offset or chunk.data_page_offset
                prefetch_range(self.path, offset, chunk.total_compressed_size)

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        batch_size = min(1024, max(1, PART_BYTES * self.count // max(1, self.size)))
        row = 0
        with _open(self.path) as file:
            for batch in file.iter_batches(batch_size, [self.group], use_threads=False):
                passed = min(len(batch), max(0, start - row))
                for offset, values in enumerate(batch.slice(passed).to_pylist(), row + passed):
                    yield self._entry(self.first + offset, values)
                row += len(batch)

    def _entry(self, row: int, values: dict[str, Any]) -> Item | Skip:
        data, path = _bytes_and_path(values.pop(self.columns.image))
        name = path if path and len(path) <= MAX_NAME_BYTES else f"{self.name}/{row}"
        try:
            data = self._file(data, path and name, "image")
            mask = self.columns.mask
            annotations = {MASK: self._mask(values.pop(mask))} if mask else {}
        except Unreadable as problem:
            return Skip(name, str(problem))
        label = self._label(values.pop(self.columns.label), row) if self.columns.label else None
        fields = {}
        for column in list(values):  # further images, such as masks
            if (binary := _bytes_and_path(values[column]))[0] is not None:
                kind = names.extension(binary[1]) if names.is_image(binary[1]) else "bin"
                fields[field_name(column, kind)] = binary[0]
                del values[column]
        fields |= as_fields(values, self.columns.caption)
        number, keyless = self.base + row, name != path
        return Item(number, name, data, label, fields, annotations=annotations, keyless=keyless)

    def _file(self, data: bytes | None, path: str, what: str) -> bytes:
        if data is None and not path:
            raise Unreadable(f"the row has no {what}")
        if data is None and names.is_url(path):
            raise Unreadable("it is a URL: download it first")
        if data is None:
            data = _folder_around(self.path).member(path.replace("\0", "")).read()
        check_file_size(len(data))
        return data

    def _mask(self, value: Any) -> Mask:
        data, path = _bytes_and_path(value)
        try:
            return Mask(self._file(data, path, "mask"), path[:200])
        except Unreadable as problem:
            raise Unreadable(f"its mask {path[:200]}: {problem}" if path else problem) from None

    def _label(self, value: Any, row: int) -> int | str:
        if value is None or value != value:
            return NO_LABEL
        return self.columns.numbering.label(value, f"Row {row} of {self.path}")


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    parquet, arrow = (require(name, "parquet", path) for name in ("pyarrow.parquet", "pyarrow"))
    try:
        # An open file, so that the path cannot be taken for a URL.
        with open_file(path) as file:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, arrow.ArrowException, UnicodeError, OverflowError) as error:
        raise ShardkitError(
            f"{path} is not a whole parquet file ({str(error).strip()}). Download it again; in a "
            "Git clone, run `git lfs pull`."
        ) from None


def _folder_around(path: str) -> FolderVolume:
    if not isinstance(path, RemotePath):
        return FolderVolume(os.path.dirname(path))
    from shardkit.sources.volumes.bucket import volume_around  # asyncio and ssl are slow to import

    return volume_around(path)


def _columns(schema: Any, path: str, options: SourceOptions, classes: ClassTable) -> Columns:
    kinds = {field.name: str(field.type).replace("large_", "") for field in schema}
    binary = [
        name for name, kind in kinds.items() if re.match(r"binary|struct<.*\bbytes: binary", kind)
    ]
    textual = [name for name, kind in kinds.items() if kind == "string"]
    mask = choose(binary + textual, options.masks, (), "--masks", path)
    binary, textual = ([name for name in each if name != mask] for each in (binary, textual))
    kinds.pop(mask or "", None)
    candidates = binary + textual if options.image_column else binary or textual
    image = choose(candidates, options.image_column, IMAGE_NAMES[:2], "--image-column", path)
    if not image and not binary and any("url" in name.lower() for name in textual):
        raise urls_error(path)
    if not image and len(binary) != 1:
        raise ShardkitError(
            f"Cannot tell which column of {path} holds the images, as bytes or as paths. Pass "
            f"--image-column with one of: {', '.join(candidates) or 'it has none'}."
        )
    image = image or binary[0]
    named = _class_names(schema)
    single = r"u?int|string|bool|float|double|dictionary<values=string"
    scalars = [name for name, kind in kinds.items() if re.match(single, kind) and name != image]
    label = choose(scalars, options.label_column, LABEL_NAMES, "--label-column", path)
    if not label and not options.label_column and len(named.keys() & scalars) == 1:
        (label,) = named.keys() & scalars
    caption = caption_column([name for name in textual if name not in (image, label)])
    return Columns(image, label, caption, Numbering.of(named.get(label or ""), classes, path), mask)


def _mention_columns(every: list[str], used: Columns, path: str, options: SourceOptions) -> None:
    unused = [name for name in every if name not in (used.image, used.caption)]
    if used.label or used.mask or options.label_column:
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


def _starts_empty(file: Any, column: str) -> bool:
    batch = next(file.iter_batches(64, columns=[column], use_threads=False), None)
    values = batch.column(0).to_pylist() if batch else []
    return not any(any(_bytes_and_path(value)) for value in values)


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


def _refuse_mixed_configurations(files: Sequence[Member]) -> None:
    """A repository may hold several datasets, each in a folder with its own train-00000-of-N."""
    first = {f.name.rpartition("/")[0] for f in files if re.search(r"/train-0+-of-", f.name)}
    if len(first) > 1:
        raise ShardkitError(
            f"{os.path.dirname(path_of(files[0]))} is one of several datasets there: "
            f"{', '.join(sorted(first))}. Pack one of these folders."
        )
