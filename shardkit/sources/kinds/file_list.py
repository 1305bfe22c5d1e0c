"""Images on disk that a table lists, by paths relative to the table."""

import itertools
import os
import re
from collections import Counter, defaultdict
from dataclasses import replace

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.annotations.boxes import is_coco
from shardkit.sources.annotations.files import MASK_PATH, FileAnnotations
from shardkit.sources.base import Detected, Skip, Source, SourceOptions, digest_many
from shardkit.sources.files import FileSample, file_parts, skip_parts
from shardkit.sources.finder import Finder
from shardkit.sources.kinds import Found
from shardkit.sources.name_list import HashIndex, NameList
from shardkit.sources.rules.columns import urls_error
from shardkit.sources.rules.doubts import doubt_overlap
from shardkit.sources.spool import FieldsList
from shardkit.sources.tables import read_table
from shardkit.sources.text import Text
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import FolderVolume, path_of


class _SplitRows:
    """A split's rows, by column: a million rows as objects would take too much memory."""

    def __init__(self) -> None:
        self.paths = NameList()
        self.cells: list[str | None] = []
        self.fields = FieldsList()
        self.skips: list[Skip] = []


def open_files(found: Found, options: SourceOptions) -> Detected:
    path = path_of(found.files[0])
    finder = Finder(FolderVolume(os.path.dirname(path)))
    if names.extension(path) == "json" and is_coco(path, options.encoding):
        raise UsageError(f"{path} is COCO's JSON. Pack the images' folder, with it as --labels.")
    # A bare word is a column, though a folder of masks may well have the same name.
    in_column = bool(options.masks) and not re.search(r"[/*]|\.(zip|tar)", options.masks or "")
    table = read_table(Text.of_file(path, options.encoding), options, finder.exists, in_column)
    splits: dict[str, _SplitRows] = defaultdict(_SplitRows)
    cells: dict[str | None, str | None] = {}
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
        split.fields.append(row.fields)
    filled = [cell for cell in cells if cell is not None]
    classes, numbers = found.classes.number_column(filled, path)
    for first, second in itertools.combinations(names.split_order(splits), 2):
        known = HashIndex(splits[second].paths)
        if shared := min(filter(known.rows, splits[first].paths), default=None):
            doubt_overlap(shared, first, second, path)
    sources = {
        name if len(splits) > 1 else "": _source(splits[name], path, finder, numbers, classes)
        for name in names.split_order(splits)
    }
    for source in sources.values():
        source.labels_from, source.captions_from = table.labels_from, table.captions_from
        source.masks_from = table.masks_from
    labelled = f"labels from column {table.roles.label!r}" if table.roles.label else "no labels"
    detected = Detected("list", f"a {table.form} list with {labelled}", sources)
    annotations = FileAnnotations(
        replace(options, masks=None) if table.mask else options, replace(found, tree=Tree())
    )
    return annotations.attach(detected, finder.find_all if table.mask else None)


def _source(
    split: _SplitRows,
    path: str,
    finder: Finder,
    numbers: dict[str, int],
    classes: ClassTable,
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
    return Source(parts, contents, classes or None, stamp, label_counts=counts)
