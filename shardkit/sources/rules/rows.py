"""Which image a row of a separate table means.

A row's path and an image's path must end alike, and the longest match wins. A row never reaches
into a split other than its own.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.text import fold

RowKey = tuple[str, str]  # the value in the split column or "", and the path
Images = tuple[str, Sequence[str]]  # a split's prefix, and the names of its images


def tails(path: str) -> Iterator[str]:
    """`a/b/c`, `b/c`, `c`."""
    while path:
        yield path
        path = path.partition("/")[2]


def match(
    rows: Collection[RowKey],
    splits: Mapping[str, Images],
    title: str,
    location: str,
    named_for: str | None,
) -> dict[str, list[RowKey | None]]:
    """The row of each image of each split. `named_for` is the split in the table's name."""
    index = _RowFinder(rows, names.archive_stem(os.path.abspath(location)))
    found = {}
    for split, (prefix, images) in splits.items():
        folders = [names.base_name(index.root), *prefix.split("/")]
        named = split or next(filter(None, map(names.split_named, reversed(folders))), "")
        found[split] = [index.row_of(image, len(prefix), named) for image in images]
        if not split and named_for and named not in ("", named_for) and any(found[split]):
            raise ShardkitError(
                f"{title} is named for {named_for}, and {location} for {named}, whose images may "
                "only have the same names. Check --labels, or pass --split-column none if it is "
                "right."
            )
        if not named:
            refuse_two_splits(rows, found[split], title)

    claimed = {split: {*filter(None, keys)} for split, keys in found.items()}
    for split, (prefix, images) in splits.items():
        others = [other for other in found if other != split]
        # The split column says whose row it is, and failing that the table's name.
        theirs = {key for other in others for key in claimed[other] if key[0] == other}
        found[split] = [None if key in theirs else key for key in found[split]]
        ours = {key for key in claimed[split] - theirs if key[0] != split}
        if rivals := [other for other in others if ours & claimed[other]]:
            if named_for not in (split, *rivals):
                raise ShardkitError(
                    f"{title} lists {min(ours & claimed[rivals[0]])[1]!r}, and both {split} and "
                    f"{rivals[0]} have such an image. Start its paths with their split's folder, "
                    "or pack one split's folder with --labels."
                )
            found[split] = found[split] if split == named_for else [None] * len(images)
        elif others and not claimed[split]:
            # Images that were moved here from another split have left their rows free.
            moved = [index.row_of(image, len(prefix), "") for image in images]
            taken = set().union(*claimed.values())
            if taken and all(moved) and taken.isdisjoint(moved):
                found[split] = moved
        _refuse_namesakes(images, found[split], title)
    return found


class _RowFinder:
    def __init__(self, rows: Collection[RowKey], root: str) -> None:
        self._rows, self.root = rows, root
        self._splits = sorted({split for split, _ in rows})

    def row_of(self, image: str, cut: int, split: str) -> RowKey | None:
        splits = [split, *self._splits] if split in self._splits[1:] else self._splits
        for tail in tails(f"{self.root}/{image}".lstrip("/")):
            for path in (tail, tail.rpartition(".")[0]):
                for each in splits:
                    if (each, path) in self._rows:
                        return each, path
        # The table's paths may differ in letter case, or start at a folder that is not there.
        for tail in (fold(image[cut:]), fold(image[cut:].rpartition(".")[0])):
            fits = [
                key
                for key in self._by_tail.get(tail, ())
                if not split or names.split_in(key[1][: -len(tail)]) in (None, split)
            ]
            if len(fits) == 1:
                return fits[0]
        return None

    @functools.cached_property
    def _by_tail(self) -> dict[str, list[RowKey]]:
        by_tail = defaultdict(list)
        for key in self._rows:
            for tail in tails(fold(key[1])):
                by_tail[tail].append(key)
        return by_tail


def refuse_two_splits(rows: Collection[RowKey], used: Sequence[RowKey | None], title: str) -> None:
    splits = {row[1]: row[0] for row in used if row and row[0]}
    for split, path in rows if splits else ():
        if splits.get(path, split) != split:
            raise ShardkitError(
                f"{title} puts {path!r} in both {splits[path]} and {split}. Keep one of its rows."
            )


def _refuse_namesakes(images: Sequence[str], rows: Sequence[RowKey | None], title: str) -> None:
    first: dict[RowKey, str] = {}
    for image, row in zip(images, rows, strict=True):
        other = first.setdefault(row, image) if row else image
        if other is not image and other.rpartition("/")[0] != image.rpartition("/")[0]:
            raise ShardkitError(
                f"One row of {title} names both {other!r} and {image!r}. Start its paths with "
                "their folders, or pack one folder with --labels."
            )
