"""What a packed dataset knows of its shards, when they are a source: classes, keys, geometry."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardkit.errors import DataError, ShardkitError, warn
from shardkit.format.annotations import BOXES, MASK, decode_boxes
from shardkit.format.changing import is_filling
from shardkit.format.classes import ClassTable
from shardkit.format.index import Index
from shardkit.format.manifest import MANIFEST_NAME, Manifest, read_settled_manifest, still_moving
from shardkit.format.paired import members_of, twin_name
from shardkit.sources.base import Boxes, Item, Overlay, Skip
from shardkit.sources.paths import beside, read_if_there, store_around
from shardkit.storage import Folder

_BLOCK = 1 << 16  # records
_OUR_NAME = re.compile(r"/shard-[0-9]{6}\.tar$")


@dataclass(frozen=True)
class Geometry:
    """Which of a dataset's fields fit its images, and so must be resized with them."""

    annotations: Sequence[str] = ()
    box_classes: Sequence[str] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Geometry":
        return cls(manifest.annotations, manifest.box_classes)

    @property
    def overlays(self) -> list[str]:
        return [key for key in self.annotations if key == MASK or twin_name(key)]

    def restore(self, item: Item, box_classes: ClassTable) -> Item | Skip:
        """The item with those fields as its annotations. Box labels suit `box_classes`."""
        fields = dict(item.fields)
        for key in self.overlays:
            members = members_of(name) if (name := twin_name(key)) else [key]
            data = b"".join([fields.pop(member, b"") for member in members])  # one is not empty
            item = item.annotated(key, Overlay(data, upright=True))
        if BOXES in self.annotations:
            try:
                corners, numbers = decode_boxes(fields.pop(BOXES, b""))
            except ValueError as error:
                return Skip(item.title or item.name, str(error))
            own, labels = self.box_classes, numbers.tolist()
            if not box_classes.starts_with(own):  # else a name may stand twice
                labels = [own[label] if 0 <= label < len(own) else label for label in labels]
            item = item.annotated(BOXES, Boxes(corners.tolist(), labels))
        return replace(item, fields=fields)


@dataclass(frozen=True)
class PackedShard:
    classes: list[str]  # its dataset's
    counts: Counter[int] | None  # the samples of each label; None if the index is damaged
    geometry: Geometry = field(default_factory=Geometry)
    main_member: str = ""  # if it has no images


def is_packed(path: str) -> bool:
    """Whether a shard has our manifest beside it. Other tools write a manifest.json too."""
    return b'"shardkit"' in (read_if_there(beside(path, MANIFEST_NAME), 256) or b"")


def describe(paths: Iterable[str], as_tars: bool = False) -> dict[str, PackedShard]:
    """Those of the shards that belong to a packed dataset. `as_tars` goes on without an index."""
    found = {}
    for folder, path in {os.path.dirname(path): path for path in paths}.items():
        if not is_packed(path):
            store = store_around(path)
            if _OUR_NAME.search(path) and isinstance(store, Folder) and is_filling(store):
                raise still_moving(store)
            continue
        manifest = read_settled_manifest(store := store_around(path))
        counts: dict[str, Counter[int]] = {shard.name: Counter() for shard in manifest.shards}
        try:
            index = Index(store, manifest)
            for first, records in index.blocks(_BLOCK):
                counts[index.shard_of(first).name].update(records["label"].tolist())
        except DataError as error:
            if not as_tars:
                remedy = "--kind webdataset packs the shards without their keys."
                raise DataError(f"{error} Otherwise, {remedy}") from None
            warn(f"The samples' keys are lost, and their names in the shards are used. {error}")
            counts = {}
        for shard in manifest.shards:
            about = PackedShard(
                manifest.classes,
                counts.get(shard.name),
                Geometry.of(manifest),
                manifest.main_member,
            )
            found[os.path.join(folder, shard.name)] = about
    return found


def join_classes(shards: Mapping[str, PackedShard | None]) -> ClassTable:
    """The first dataset keeps its numbers, and the new names of the others follow."""
    lists = dict.fromkeys(tuple(each.classes) for each in shards.values() if each and each.classes)
    for path, shard in shards.items():
        if lists and (not shard or (not shard.classes and max(shard.counts or [0]) >= 0)):
            raise ShardkitError(
                f"{path} has no class names, and other shards have. Give --classes the names of "
                "its labels in order, followed by the others' classes."
            )
    return functools.reduce(ClassTable.merge, lists, ClassTable())


def common_annotations(shards: Mapping[str, Geometry], named: bool) -> Sequence[str]:
    """Those that all the shards have, by path. With `named`, their boxes must have class names."""
    first, annotations = next((path, each.annotations) for path, each in shards.items())
    for path, each in shards.items():
        if odd := {*annotations} ^ {*each.annotations}:
            raise ShardkitError(
                f"Only one of {first} and {path} has {min(odd)} members that fit its images. "
                "Pack them apart."
            )
        if named and BOXES in annotations and not each.box_classes:
            raise ShardkitError(
                f"The boxes of {path} have no class names, and others have. Give --box-classes "
                "the names of its labels in order, followed by the others' classes."
            )
    return annotations


def samples_by_offset(path: str) -> dict[int, tuple[str, tuple[int, int] | None]]:
    """Each sample's key and original size, by where its image starts in the shard."""
    name = os.path.basename(path)
    index = Index(store := store_around(path), read_settled_manifest(store))
    number = [shard.name for shard in index.manifest.shards].index(name)
    first, stop = map(int, index.shard_starts[number : number + 2])
    records = index.records(first, stop)
    offsets = np.add(records["offset"], records["image_offset"]).tolist()
    sizes: list[tuple[int, int] | None] = [None] * len(records)
    if index.manifest.original_sizes:
        sizes = [(height, width) for height, width in index.original_sizes(first, stop).tolist()]
    return dict(zip(offsets, zip(index.names(first, records), sizes, strict=True), strict=True))
