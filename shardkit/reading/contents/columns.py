"""One key of every sample's `json` field, as an array. Arrays fill in where that lacks them."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.arrays import find_member, for_numpy
from shardkit.format.columns import FIELD, ColumnFile, DamagedColumns, scan_columns, write_columns
from shardkit.format.manifest import TYPED_FIELDS, Manifest
from shardkit.progress import Progress
from shardkit.reading.contents.composition import Component, Composition
from shardkit.reading.contents.samples import chosen_samples
from shardkit.storage import LocalStore
from shardkit.storage.cache import cache_folder
from shardkit.text import EXACT_IN_FLOATS, are_numbers, as_number, fold

_KINDS_WITH_TABLES = ("list", "folder", "archive", "classes", "flat")


def read_column(source: Composition, name: str) -> np.ndarray:
    pieces: list[np.ndarray] = []
    names: set[str] = set()
    for component in source.components:
        found, own = set[str](), [np.full(component.choice.chosen.count, None)]
        if FIELD in component.index.manifest.fields:
            found, own = _read(component, name)
        if member := find_member(name, [*component.index.manifest.fields, *component.given]):
            found, own = found | {name}, _with_arrays(component, member, own)
        pieces += own
        names |= found
    if name not in names:
        listed = ", ".join(map(repr, sorted(names)[:30])) or f"none, as it has no `{FIELD}` objects"
        raise UsageError(f"{source.location} has no column {name!r}. Its columns are: {listed}.")
    if len({piece.dtype for piece in pieces}) == 1 and pieces[0].dtype != object:
        return source.by_number(np.concatenate(pieces))
    values = [value for piece in pieces for value in piece.tolist()]
    return source.by_number(_array(values, final=True))


def _with_arrays(component: Component, member: str, pieces: list[np.ndarray]) -> list[np.ndarray]:
    """As lists, like the small arrays that `json` has too. The others are read from the shards."""
    values = [value for piece in pieces for value in piece.tolist()]
    if member in component.given:
        given = component.given_values(member, component.chosen_within(0, component.index.samples))
        values = [
            for_numpy(each).tolist() if isinstance(each, np.ndarray) else None for each in given
        ]
    elif None in values:
        for row, sample in enumerate(chosen_samples(component)):
            if values[row] is None and sample.fields.get(member):
                values[row] = sample.array(member).tolist()
    return [_array(values, final=False)]


def _read(component: Component, name: str) -> tuple[set[str], list[np.ndarray]]:
    """All columns' names, and this one's values: from the dataset's file, or from one made here."""
    index = component.index
    try:
        return _pieces(component, ColumnFile(index.store, index.manifest), name)
    except FileNotFoundError:
        pass
    except DamagedColumns as error:
        remedy = "The shards are read instead; `shardkit pack --repair` rebuilds it."
        warn(f"{error} {remedy}")
    file_name = f"{hashlib.sha256(index.manifest.encode()).hexdigest()[:32]}.columns"
    try:
        cache = LocalStore(cache_folder(component.cache_dir))
        with contextlib.suppress(FileNotFoundError, DamagedColumns):
            return _pieces(component, ColumnFile(cache, index.manifest, file_name), name)
        with (
            cache.writing(file_name) as file,
            Progress(True).bar("Reading columns", index.manifest.size, "B") as bar,
        ):
            os.fchmod(file.fileno(), 0o600)
            write_columns(file, index.manifest.index.sha256, scan_columns(index, bar.update))
    except OSError as error:
        raise ShardkitError(
            f"Cannot keep the columns of {index.store.location} in "
            f"{component.cache_dir or '~/.cache'}: {error.strerror or error}. Set `cache_dir` or "
            "XDG_CACHE_HOME to a folder that can be written to."
        ) from error
    return _pieces(component, ColumnFile(cache, index.manifest, file_name), name)


def _pieces(component: Component, file: ColumnFile, name: str) -> tuple[set[str], list[np.ndarray]]:
    as_text = _has_numbers_as_text(component.index.manifest, file, name)

    def shards() -> Iterator[np.ndarray]:
        runs = component.index.by_shard(0, component.index.samples)
        for shard, (_, start, stop) in enumerate(runs):
            if len(rows := component.chosen_within(start, stop) - start):
                values = file.values(shard, name)
                chosen = [values[row] for row in rows.tolist()]
                yield _array([as_number(v or "") for v in chosen] if as_text else chosen, False)

    return file.names, list(shards())


def _has_numbers_as_text(manifest: Manifest, file: ColumnFile, name: str) -> bool:
    """Without TYPED_FIELDS, all of a CSV's cells are strings. The whole column decides."""
    if TYPED_FIELDS in manifest.origin or manifest.options.get("kind") not in _KINDS_WITH_TABLES:
        return False
    values = (v for shard in range(len(manifest.shards)) for v in file.values(shard, name))
    cells = (v if isinstance(v, str) else "x" for v in values if v is not None)
    return are_numbers(cells) and _came_from_a_csv(file)


def _came_from_a_csv(file: ColumnFile) -> bool:
    """The manifest does not say. A CSV gave every row the same keys, folded and sorted, with text.

    JSON that has types of its own, gaps or other keys was written so by its source.
    """
    last, rows = "", None
    for column, values in file.filled(0):
        rows = rows or values.keys()
        is_text = all(isinstance(value, str) for value in values.values())
        if not (is_text and values.keys() == rows and last < column == fold(column)):
            return False
        last = column
    return True


def _array(values: list[Any], final: bool) -> np.ndarray:
    """Numbers where nothing is lost by it. Only the `final` array turns gaps into NaN."""
    kinds = set(map(type, values))
    if kinds in ({bool}, {int}, {float}):
        with contextlib.suppress(OverflowError):
            return np.array(values, {bool: bool, int: np.int64, float: np.float64}[kinds.pop()])
    elif (
        final
        and kinds <= {int, float, type(None)}
        and all(abs(value) <= EXACT_IN_FLOATS for value in values if type(value) is int)
    ):
        return np.array(values, np.float64)
    return np.fromiter(values, object, len(values))
