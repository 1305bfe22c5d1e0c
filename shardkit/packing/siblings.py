"""Splits that are packed by commands of their own, as out/train and out/val, share their labels."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from shardkit.errors import DataError, ShardkitError, warn
from shardkit.format.checking import raise_if_unavailable
from shardkit.format.index import Index
from shardkit.format.manifest import Manifest, NoDataset, read_manifest
from shardkit.sources.names import split_in, split_named, without_split
from shardkit.storage import Folder

Siblings = Mapping[str, Manifest]  # by location, those with most classes first


def find_siblings(dest: Folder, splits: Collection[str]) -> Siblings:
    """The other splits beside `splits` of `dest`, or beside `dest` itself if that is ""."""
    folder, own = dest.parent(), dest.location.rstrip("/").rpartition("/")[2]
    if any(splits):
        folder, own = dest, ""
    elif not _split_of(own):
        return {}
    found = {}
    with contextlib.suppress(PermissionError):  # a grant may cover only DEST
        for name, size in sorted(folder.entries().items()) if folder else ():
            is_sibling = _are_siblings(own, name) if own else split_named(name)
            if folder and size is None and is_sibling and name not in splits:
                try:
                    found[folder.describe(name)] = read_manifest(folder.child(name))
                except (NoDataset, DataError) as error:
                    raise_if_unavailable(error)
    return dict(sorted(found.items(), key=lambda e: (-len(e[1].classes), -len(e[1].box_classes))))


def agreeing(siblings: Siblings, manifest: Manifest) -> Siblings:
    return {
        where: each
        for where, each in siblings.items()
        if _clash(each.classes, manifest.classes) is None
        and _clash(each.box_classes, manifest.box_classes) is None
    }


def check_classes(
    where: str, classes: Sequence[str], box_classes: Sequence[str], siblings: Siblings
) -> None:
    """Raises unless each label that both have is the same class in both."""
    for other, manifest in siblings.items():
        for noun, flag, ours, theirs in (
            ("label", "--classes", classes, manifest.classes),
            ("box label", "--box-classes", box_classes, manifest.box_classes),
        ):
            if (label := _clash(ours, theirs)) is not None:
                raise ShardkitError(
                    f"The {noun} {label} is {ours[label]!r} in {where} and {theirs[label]!r} in "
                    f"{other}. Splits must agree: run this again without {flag}, and with "
                    f"--overwrite if {where} is packed already, and it takes the other's classes. "
                    "If the two do not belong together, or both are to change, move that one away."
                )


def check_names_are_vouched_for(where: str, classes: Sequence[str], siblings: Siblings) -> None:
    """For `classes` that the user did not list: nothing tells what bare numbers stand for."""
    if classes and not any(each.classes for each in siblings.values()):
        for other in [other for other, each in siblings.items() if "cls" in each.fields]:
            raise ShardkitError(
                f"The labels of {other} are bare numbers, and those of {where} are names such as "
                f"{classes[0]!r}. Give --classes the names in the order of those numbers."
            )


def warn_of_untrained_classes(index: Index, own: Sequence[str], siblings: Siblings) -> None:
    """They may be left from a dataset whose splits are being replaced one by one."""
    where, classes = index.store.location, index.manifest.classes
    if _split_of(where.rpartition("/")[2]) != "train":
        return
    used = {*own, *(classes[label] for label in index.label_counts() if 0 <= label < len(classes))}
    for other, manifest in siblings.items():
        if unused := [name for name in manifest.classes if name in classes and name not in used]:
            warn(
                f"{where} takes classes from {other} that it has no sample of, such as "
                f"{unused[0]!r}. If that split is out of date, remove it and pack this one again."
            )
            return


def _clash(ours: Sequence[str], theirs: Sequence[str]) -> int | None:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((label for label, (one, other) in pairs if one != other), None)


def _split_of(name: str) -> str | None:
    return split_named(name) or split_in(name)


def _are_siblings(one: str, other: str) -> bool:
    """As train2017 and val2017 are, or pets-train and pets-val, but not pets-train and cars-val."""
    if _split_of(other) in (None, _split_of(one)):
        return False
    plain = split_named(one) and split_named(other)
    return bool(plain) or without_split(one) == without_split(other)
