"""Images on disk that a table lists, by paths relative to the table."""

import contextlib
import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.annotations.boxes import is_coco
from shardkit.sources.annotations.files import MASK_PATH, FileAnnotations
from shardkit.sources.base import Detected, Skip, Source, SourceOptions, Unreadable, digest_many
from shardkit.sources.class_lists import read_classes
from shardkit.sources.files import FileSample, file_parts, skip_parts
from shardkit.sources.kinds import Found
from shardkit.sources.labels import number_cells
from shardkit.sources.name_list import NameList, row_numbers
from shardkit.sources.rules.columns import urls_error
from shardkit.sources.rules.doubts import doubt_overlap
from shardkit.sources.spool import Spool
from shardkit.sources.tables import read_table
from shardkit.sources.text import Text, fold
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import FolderVolume, path_of


class _SplitRows:
    """A split's rows, by column: a million rows as objects would take too much memory."""

    def __init__(self) -> None:
        self.paths = NameList()
        self.cells: list[str | None] = []
        self.fields: list[Mapping[str, bytes] | None] = []
        self.skips: list[Skip] = []


def open_files(found: Found, options: SourceOptions) -> Detected:
    path = path_of(found.files[0])
    finder = _Finder(FolderVolume(os.path.dirname(path)))
    if names.extension(path) == "json" and is_coco(path, options.encoding):
        raise UsageError(f"{path} is COCO's JSON. Pack the images' folder, with it as --labels.")
    # A bare word is a column, though a folder of masks may well have the same name.
    in_column = bool(options.masks) and not re.search(r"[/*]|\.(zip|tar)", options.masks or "")
    table = read_table(Text.of_file(path, options.encoding), options, finder.exists, in_column)
    splits: dict[str, _SplitRows] = defaultdict(_SplitRows)
    cells: dict[str | None, str | None] = {}
    spool = Spool()
    for row in table.rows:
        split = splits[row.split]
        if not row.path or "\0" in row.path or len(row.path) > MAX_NAME_BYTES:
            split.skips.append(Skip(f"line {row.line}", "the row names no file"))
            continue
        split.paths.append(row.path)
        split.cells.append(cells.setdefault(row.label, row.label))
        if table.mask:
            usable = "\0" not in row.mask and len(row.mask) <= MAX_NAME_BYTES
            row.fields[MASK_PATH] = (row.mask * usable).encode(errors="surrogateescape")
        split.fields.append(spool.keep(row.fields) or None)
    filled = [cell for cell in cells if cell is not None]
    classes, numbers = number_cells(filled, read_classes(options.classes, options.encoding), path)
    sources = {
        name if len(splits) > 1 else "": _source(splits[name], path, finder, numbers, classes)
        for name in names.split_order(splits)
    }
    for source in sources.values():
        source.labels_from, source.captions_from = table.labels_from, table.captions_from
        source.masks_from = table.masks_from
    for first, second in itertools.combinations(names.split_order(splits), 2):
        if shared := set(splits[second].paths).intersection(splits[first].paths):
            doubt_overlap(min(shared), first, second, path)
    labelled = f"labels from column {table.roles.label!r}" if table.roles.label else "no labels"
    detected = Detected("list", f"a {table.form} list with {labelled}", sources)
    annotations = FileAnnotations(replace(options, masks=None) if table.mask else options, Tree())
    return annotations.attach(detected, finder.find_all if table.mask else None)


def _source(
    split: _SplitRows,
    path: str,
    finder: "_Finder",
    numbers: dict[str, int],
    classes: list[str] | None,
) -> Source:
    images, rows, missing = finder.find(split.paths)
    skips = split.skips + list(missing.values())
    if not images and names.is_url(skips[0].name):
        raise urls_error(path)
    if not images:
        raise ShardkitError(
            f"None of the files that {path} lists is there, such as {skips[0].name!r}. Paths start "
            f"at {os.path.dirname(path)}. For images elsewhere, pack their folder or archive with "
            "--labels. For names in a code page, pass --encoding."
        )

    def sample(i: int, image: Member) -> FileSample:
        cell, fields = split.cells[rows[i]], split.fields[rows[i]] or {}
        label = None if cell is None else numbers[cell]
        return FileSample(rows[i], image.name, label, image, {}, fields)

    contents = digest_many(images.names(), images.sizes(), rows, split.cells, split.fields)
    parts = file_parts(images, sample) + skip_parts(skips)
    counts = Counter(numbers.get(split.cells[row] or "", NO_LABEL) for row in rows)
    stamp = digest_many(images.details())
    return Source(parts, contents, classes, stamp, label_counts=counts)


class _Finder:
    """Finds listed files folder by folder, and looks at them in inode order, to spare the disk."""

    def __init__(self, folder: FolderVolume) -> None:
        self._folder = folder
        self._entries = functools.lru_cache(64)(self._list)
        self._loose_names = functools.lru_cache(64)(self._index_loosely)

    def exists(self, path: str) -> bool:
        if "\0" in path or not 0 < len(path) <= MAX_NAME_BYTES:
            return False
        return os.path.isfile(os.path.join(self._folder.path, self._locate(path)[1]))

    def find(self, paths: NameList) -> tuple[Members, Sequence[int], dict[int, Skip]]:
        """The files that are there with their rows, and the other rows. All are in row order."""
        files, rows, missing = Members(), row_numbers(), {}

        def look_at(wanted: Iterable[tuple[int, str]]) -> None:
            for row, name in wanted:
                try:
                    files.append(self._folder.member(name))
                    rows.append(row)
                except Unreadable as problem:
                    reason = "it is a URL: download it first" if names.is_url(name) else problem
                    missing[row] = Skip(name, str(reason))

        look_at(self._in_inode_order(paths))
        # A mount may have been away for a moment.
        look_at([(row, missing.pop(row).name) for row in sorted(missing)])
        order = np.asarray(rows).argsort().data
        return files.take(order), row_numbers(map(rows.__getitem__, order)), missing

    def find_all(self, paths: Sequence[str]) -> list[Member | Skip]:
        files, _, missing = self.find(NameList(paths))
        found = iter(files)
        return [missing.get(row) or next(found) for row in range(len(paths))]

    def _in_inode_order(self, paths: NameList) -> Iterator[tuple[int, str]]:
        """Each row, with its path as the disk spells it."""
        inodes, respelled = np.zeros(len(paths), np.uint64), {}
        for _, rows in sorted(paths.by_folder(range(len(paths))).items()):
            for row, path in zip(rows, paths.at(rows), strict=True):
                inodes[row], spelled = self._locate(path)
                if spelled != path:
                    respelled[row] = spelled
        order = inodes.argsort(kind="stable").data
        for row, path in zip(order, paths.at(order), strict=True):
            yield row, respelled.pop(row, path)

    def _locate(self, path: str) -> tuple[int, str]:
        """The inode, or 0 if it is not known, and the path as the disk spells it."""
        while path.startswith("./"):
            path = path[2:]
        folder, slash, base = path.rpartition("/")
        if (inode := self._entries(folder + slash).get(base)) is not None:
            return inode, path
        # Some lists start relative paths with a slash.
        for start in ["/", ""] if path.startswith("/") else [""]:
            if (spelled := self._respell(start, path)) is not None:
                folder, slash, base = spelled.rpartition("/")
                return self._entries(folder + slash).get(base, 0), spelled
        return 0, path

    def _respell(self, found: str, path: str) -> str | None:
        """Forgive what Windows and macOS forgive, and a missing extension, if one file fits."""
        for component in filter(None, path.split("/")):
            if component not in (".", "..") and component not in self._entries(found):
                loose = self._loose_names(found)
                fits = next(filter(None, map(loose.get, _spellings(component))), [])
                if len(fits) != 1:
                    return None
                component = fits[0]
            found += component + "/"
        return found[:-1]

    def _list(self, folder: str) -> dict[str, int]:
        try:
            with os.scandir(os.path.join(self._folder.path, folder)) as entries:
                return {entry.name: entry.inode() for entry in entries}
        except (OSError, ValueError):
            return {}

    def _index_loosely(self, folder: str) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._entries(folder):
            index[fold(name)].append(name)
            if names.is_image(name):
                index[fold(name.rpartition(".")[0]) + "/"].append(name)
        return index


def _spellings(component: str) -> Iterator[str]:
    yield fold(component)
    yield fold(component) + "/"  # a stem
    for encoding in ("utf-8", "cp1252"):  # names on disk need not be in the locale's encoding
        with contextlib.suppress(UnicodeError):
            yield fold(os.fsdecode(component.encode(encoding, "surrogateescape")))
