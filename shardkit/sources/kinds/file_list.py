"""Images on disk that a table lists, by paths relative to the table."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.classes import ClassTable
from shardkit.format.paired import noun_of
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.annotations.boxes import is_coco
from shardkit.sources.annotations.files import FileAnnotations
from shardkit.sources.base import Detected, Skip, Source, SourceOptions, digest_many, plural_of
from shardkit.sources.files import FileSample, FileSplit, skip_parts
from shardkit.sources.finder import Finder
from shardkit.sources.kinds import Found
from shardkit.sources.rules.columns import urls_error
from shardkit.sources.rules.sanity import warn_of_overlap
from shardkit.sources.spool import FieldsList
from shardkit.sources.tables import read_table
from shardkit.sources.text import Text
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import FolderVolume, path_of
from shardkit.sources.volumes.listing import HashIndex, NameList


class _SplitRows:
    """A split's rows, by column: a million rows as objects would take too much memory."""

    def __init__(self) -> None:
        self.paths, self.overlays = NameList(), defaultdict[str, NameList](NameList)
        self.cells: list[str | None] = []
        self.fields = FieldsList()
        self.skips: list[Skip] = []


def open_files(found: Found, options: SourceOptions) -> Detected:
    path = path_of(found.files[0])
    finder = Finder(FolderVolume(os.path.dirname(path)), options.encoding)
    if names.extension(path) == "json" and is_coco(path, options.encoding):
        raise UsageError(f"{path} is COCO's JSON. Pack the images' folder, with it as --labels.")
    # A bare word is a column, though a folder of masks may well have the same name.
    words = {k: v for k, v in options.overlays.items() if not re.search(r"[/*]|\.(zip|tar)", v)}
    table = read_table(Text.of_file(path, options.encoding), options, finder.exists, words)
    splits: dict[str, _SplitRows] = defaultdict(_SplitRows)
    cells: dict[str | None, str | None] = {}
    for row in table.rows:
        split = splits[row.split]
        if not row.path or "\0" in row.path or len(row.path) > MAX_NAME_BYTES:
            split.skips.append(Skip(f"line {row.line}", "the row names no file"))
            continue
        split.paths.append(row.path)
        split.cells.append(cells.setdefault(row.label, row.label))
        for key, file in row.overlays.items():
            split.overlays[key].append(file * ("\0" not in file and len(file) <= MAX_NAME_BYTES))
        split.fields.append(row.fields)
    filled = [cell for cell in cells if cell is not None]
    classes, numbers = found.classes.number_column(filled, path)
    for first, second in itertools.combinations(names.split_order(splits), 2):
        known = HashIndex(splits[second].paths)
        if shared := min(filter(known.rows, splits[first].paths), default=None):
            warn_of_overlap(shared, first, second, path)
    listed, named = {}, defaultdict[str, dict[str, list[Member | Skip]]](dict)
    for split_name in names.split_order(splits):
        name, split = split_name if len(splits) > 1 else "", splits[split_name]
        listed[name], rows = _samples(split, path, finder, numbers, classes)
        source = listed[name].source
        source.labels_from, source.captions_from = table.labels_from, table.captions_from
        for key, column in split.overlays.items():
            paths, what = list(column.at(rows)), plural_of(key)
            if name and not any(paths):  # as in a test split
                warn(f"The table has no {what} for the split {name}, which is packed without them.")
            else:
                named[name][key] = _find_overlays(paths, noun_of(key), finder)
                source.overlays_from[key] = table.overlays_from[key]
    annotations = FileAnnotations(options, Tree(), found.box_classes, table.overlays)
    annotations.attach(listed, named)
    sources = {name: each.cut() for name, each in listed.items()}
    labelled = f"labels from column {table.roles.label!r}" if table.roles.label else "no labels"
    return Detected("list", f"a {table.form} list with {labelled}", sources, annotations.archives)


def _find_overlays(paths: Sequence[str], noun: str, finder: Finder) -> list[Member | Skip]:
    found = iter(finder.find_all([path for path in paths if path]))

    def overlay(path: str) -> Member | Skip:
        if not path:
            return Skip("", f"the row names no {noun}")
        file = next(found)
        return file if isinstance(file, Member) else Skip("", f"its {noun} {path}: {file.reason}")

    return list(map(overlay, paths))


def _samples(
    split: _SplitRows,
    path: str,
    finder: Finder,
    numbers: dict[str, int],
    classes: ClassTable,
) -> tuple[FileSplit, Sequence[int]]:
    """With the row of each image."""
    images, rows, missing = finder.find(split.paths)
    skips = split.skips + [
        replace(skip, label=numbers.get(split.cells[row] or "")) for row, skip in missing.items()
    ]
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
    counts = Counter(numbers.get(split.cells[row] or "", NO_LABEL) for row in rows)
    stamp = digest_many(images.details())
    source = Source(skip_parts(skips), contents, classes or None, stamp, label_counts=counts)
    return FileSplit(source, images, sample), rows
