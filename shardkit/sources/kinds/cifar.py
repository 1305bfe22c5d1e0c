"""The binary version of CIFAR-10 and CIFAR-100, unpacked or in its archive."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.classes import ClassTable
from shardkit.sources import names
from shardkit.sources.base import (
    Detected,
    Item,
    Part,
    Source,
    SourceOptions,
    Unreadable,
    digest,
    fingerprint_of,
    stamp_of,
)
from shardkit.sources.class_lists import parse_classes
from shardkit.sources.containers import ROW_BITS, wrap_pixels
from shardkit.sources.kinds import Found, files_of_kind
from shardkit.sources.text import Text
from shardkit.sources.volumes import Member
from shardkit.sources.volumes.folder import FolderVolume, file_member, path_of
from shardkit.sources.volumes.nested import list_archive

_SHAPE = 3, 32, 32
_PIXELS = 3 * 32 * 32


def open_files(found: Found, options: SourceOptions) -> Detected:
    tree, files = found.tree, found.files
    if names.is_archive(files[0].name):
        tree = list_archive(files[0], options.encoding)
        if not (files := files_of_kind(tree.members, "cifar")):
            raise ShardkitError(f"{found.location} holds no files of the kind cifar. Check --kind.")
    files = sorted(files, key=lambda file: (len(file.name), file.name))
    label_bytes = _label_bytes(files)
    column = (options.label_column or "fine").removesuffix("_label")
    if column not in ("fine", "coarse")[:label_bytes]:
        raise UsageError("For CIFAR, --label-column is fine or, with CIFAR-100, coarse.")
    names_file = "batches.meta.txt" if label_bytes == 1 else f"{column}_label_names.txt"
    listed = next((m for m in tree.members if names.base_name(m.name) == names_file), None)
    beside = os.path.join(os.path.dirname(found.location), names_file)
    if not tree.files and os.path.isfile(found.location) and os.path.lexists(beside):
        listed = file_member(beside)
    classes = found.classes
    if listed and not classes:
        classes = parse_classes(Text(_read(listed), _title(listed), options.encoding).checked())
    label_at = 0 if column == "coarse" else label_bytes - 1

    groups: dict[str, list[Member]] = {}
    for file in files:
        split = names.split_in(names.base_name(file.name)) or "train"
        groups.setdefault(split, []).append(file)
    splits = {}
    for split in names.split_order(groups):
        batches = groups[split]
        parts = [
            CifarPart(file, number << ROW_BITS, label_bytes, label_at, classes)
            for number, file in enumerate(batches)
        ]
        paths = tree.files or [path_of(file) for file in batches]
        splits[split if len(groups) > 1 else ""] = Source(
            parts,
            fingerprint_of(paths),
            classes or None,
            stamp_of(paths),
            "png",
            labels_from="each record",
        )
    return Detected("cifar", f"CIFAR-{10**label_bytes} binary", splits)


@dataclass
class CifarPart(Part):
    file: Member
    base: int
    label_bytes: int
    label_at: int
    classes: ClassTable

    def __post_init__(self) -> None:
        self.identity, self.size = digest(["batch", self.base]), self.file.size
        self.count = self.file.size // (self.label_bytes + _PIXELS)

    def read(self, start: int = 0) -> Iterator[Item]:
        records = np.frombuffer(_read(self.file), np.uint8).reshape(-1, self.label_bytes + _PIXELS)
        stem = names.base_name(self.file.name).removesuffix(".bin")
        title = _title(self.file)
        for row, record in enumerate(records[start:], start):
            pixels = record[self.label_bytes :].reshape(_SHAPE).transpose(1, 2, 0)
            label = self.classes.number(int(record[self.label_at]), f"Row {row} of {title}")
            yield Item(self.base + row, f"{stem}/{row}", wrap_pixels(pixels), label, keyless=True)


def _label_bytes(files: Sequence[Member]) -> int:
    """One for CIFAR-10; two, coarse then fine, for CIFAR-100."""
    for count in (1, 2) if "batch" in names.base_name(files[0].name) else (2, 1):
        if all(file.size and file.size % (count + _PIXELS) == 0 for file in files):
            return count
    odd = next((f for f in files if f.size % (1 + _PIXELS) and f.size % (2 + _PIXELS)), files[0])
    raise ShardkitError(
        f"{_title(odd)} is not a whole CIFAR file: its {odd.size:,} bytes are not records of "
        "3,073 or 3,074 like the others'. Download or copy it again."
    )


def _read(file: Member) -> bytes:
    try:
        return file.read()
    except Unreadable as problem:
        raise ShardkitError(f"Cannot use {_title(file)}: {problem}.") from None


def _title(file: Member) -> str:
    on_disk = isinstance(file.volume, FolderVolume)
    return path_of(file) if on_disk else f"{file.name} in {file.volume.path}"
