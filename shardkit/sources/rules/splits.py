"""Which split a file of many samples belongs to, and which a row of a table."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.cells import Cells
from shardkit.sources.rules.folders import are_parts
from shardkit.text import fold

COLUMN_NAMES = ("split", "subset", "set")
RARE_COLUMN_NAMES = ("splits", "datasplit", "dataset", "partition", "phase", "stage", "usage")

# train-00000-of-00004, or TFDS's cifar10-train.tfrecord-00000-of-00004
_HUB_SHARD = re.compile(
    r"(?:\w+-([\w-]+)\.tfrecord|([A-Za-z][\w.]*?)(?:\.tfrecord)?)-\d{5}-of-\d{5}"
)
_NUMBERED = re.compile(r"(.*)\d{5}-of-(\d{5})(?:-[0-9a-f]{16})?(.*)")
_PARTITION = re.compile(r"(?:^|/)split=([^/]+)/")
_ANY_SHARD = ("data", "part", "shard", "chunk")  # the names of shards that are no split's
# In a column of splits, these are no slips. In a folder's name, they could be classes.
_RARE_SPLIT = re.compile(r"(public|private)test|restval|query|gallery|extra|unlabell?ed")


class _SplitPlace(NamedTuple):
    split: str = ""
    owner: str = ""  # the folder above the name that tells it
    folder: str = ""  # that name, if it is a folder's


def of_files(files: Sequence[str], location: str, apart: bool) -> list[str]:
    """Each file's split, by its path. With `apart`, the files must belong to one dataset."""
    places = _by_folders(list(map(_place, files)), files)
    homes = defaultdict(set)
    for split, owner, _ in places:
        homes[split].add(owner)
    for split, folders in homes.items():
        if (
            apart
            and split
            and len(folders) > 1
            and not are_parts(list(map(names.base_name, folders)))
        ):
            raise ShardkitError(
                f"{location} holds several datasets, each with its own {split}: "
                f"{', '.join(sorted(folder or '.' for folder in folders))}. Pack one of these "
                "folders, or join them by a quoted pattern."
            )
    spelled = [place.split for place in places]
    if "" in homes and len(homes) > 1:
        other = next(file for file, split in zip(files, spelled, strict=True) if split)
        raise ShardkitError(
            f"{files[spelled.index('')]} in {location} is not named for a split, as {other} is. "
            "Pack the files that belong together by a quoted pattern, such as 'train-*'."
        )
    return spelled


def _place(file: str) -> _SplitPlace:
    if partition := _PARTITION.search(file):
        return _SplitPlace(partition[1], file[: partition.start()])
    *folders, base = pieces = file.split("/")
    found = [names.any_split_in(piece) for piece in pieces]
    place = _SplitPlace()
    if split := next(filter(None, reversed(found)), None):
        depth = found.index(split)
        place = _SplitPlace(split, "/".join(folders[:depth]), "".join(folders[depth : depth + 1]))
    hub = _HUB_SHARD.match(base)
    name = (hub[1] or hub[2]) if hub else ""
    if name and name.lower() not in _ANY_SHARD and (found[-1] or not split):
        return _SplitPlace(name, place.owner if split else "/".join(folders))
    return place


def _by_folders(places: list[_SplitPlace], files: Sequence[str]) -> list[_SplitPlace]:
    """Beside `train/`, `later/` is a split too, and `test_a/` and `test_b/` are two."""
    owners = {place.owner for place in places if place.folder}
    if len(owners) != 1:
        return places
    (owner,) = owners
    start = f"{owner}/" if owner else ""
    named = {place.folder: place.split for place in places if place.folder}
    uses = Counter(named.values())

    def own(place: _SplitPlace, file: str) -> _SplitPlace:
        folder, slash, _ = file.removeprefix(start).partition("/")
        shared = (
            place.folder and uses[place.split] > 1 and not (len(uses) == 1 and are_parts(named))
        )
        is_split = slash and file.startswith(start) and (shared or not place.split)
        return _SplitPlace(folder, owner, folder) if is_split else place

    return list(map(own, places, files))


def check_complete(files: Sequence[str], location: str) -> None:
    """Names such as `train-00000-of-00004` say how many files there are."""
    sets = Counter(match.groups() for file in files if (match := _NUMBERED.fullmatch(file)))
    for (stem, total, end), count in sets.items():
        if count < int(total):
            raise ShardkitError(
                f"{location} has only {count:,} of the {int(total):,} files "
                f"{stem}*-of-{total}{end}. Add the others, or to pack a part, give it by a quoted "
                f"pattern such as '{location.rstrip('/')}/{stem}*'."
            )


def find_column(
    columns: Sequence[str], cells_of: Callable[[str], Cells | Counter[str]]
) -> str | None:
    """The one that is named for splits, or else one that mostly holds the names of several."""
    for name in COLUMN_NAMES:
        for column in (column for column in columns if fold(column) == name):
            cells = cells_of(column)
            named = set(map(names.split_named, cells)) - {None}
            rows = zip(cells, cells.values(), strict=True)
            # One `test` among sets such as `birds` and `cars` makes no splits.
            mostly = named and 2 * sum(n for cell, n in rows if _is_split(cell)) >= cells.total()
            if mostly or len(named) > 1 or (name == "split" and len(cells) > 1):
                return column
    return next((column for column in columns if _holds_splits(cells_of(column))), None)


def _holds_splits(cells: Cells | Counter[str]) -> bool:
    if len(cells) > 64:
        return False
    named = {
        cell: rows
        for cell, rows in zip(cells, cells.values(), strict=True)
        if names.split_named(cell)
    }
    return (
        len({*map(names.split_named, named)}) > 1 and 10 * sum(named.values()) >= 8 * cells.total()
    )


def _is_split(cell: str) -> bool:
    """`val`, `Test Set`, `test_a`. Not a sentence or a path that has such a word."""
    cell = fold(cell)
    short = re.fullmatch(r"\w[\w-]{0,63}", cell) and names.any_split_in(cell)
    return bool(short or names.split_named(cell) or _RARE_SPLIT.fullmatch(cell))


class CellSplits:
    """The split that each cell of a column means. With `asked`, any name is a split's."""

    def __init__(self, column: str, cells: Collection[str], asked: bool) -> None:
        self._column = column
        fitting = {cell: fold(cell) for cell in cells if cell and (asked or _is_split(cell))}
        folders = folder_names(set(fitting.values()))
        self.by_cell: Mapping[str, str] = {cell: folders[name] for cell, name in fitting.items()}

    def of(self, cell: str, where: str) -> str:
        if cell in self.by_cell:
            return self.by_cell[cell]
        odd = f"{cell[:60]!r} is not train, val, test or the like" if cell else "it names no split"
        any_name = f", pass --split-column {self._column!r} to make a split of every value" * bool(
            cell
        )
        raise ShardkitError(
            f"{where}: {odd}, in the column {self._column!r}. Correct it{any_name}, or pass "
            "--split-column none to pack all rows together."
        )


def folder_names(
    splits: Collection[str], usual: Callable[[str], str | None] = names.split_named
) -> dict[str, str]:
    """Each split's folder in DEST: its usual name, unless two share that, as val1 and val2 do."""
    uses = Counter(map(usual, splits))
    folders: dict[str, str] = {}
    for split in sorted(splits):
        own = re.sub(r"[^\w.-]|^\.", "_", split)[:64]
        folder = (uses[usual(split)] == 1 and usual(split)) or own
        while folder in folders.values():
            folder += "_"
        folders[split] = folder
    return folders
