"""WebDataset shards: tars in which the files that share a key are one sample."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardkit.errors import UsageError, warn
from shardkit.format.annotations import BOXES
from shardkit.format.arrays import is_array_member
from shardkit.format.classes import ClassTable
from shardkit.format.columns import json_object
from shardkit.sources import imageless, packed
from shardkit.sources.annotations.members import field_named
from shardkit.sources.base import Detected, Item, Skip, Source, SourceOptions, digest, spread
from shardkit.sources.containers import ROW_BITS, TarPart, open_splits
from shardkit.sources.files import FileSample
from shardkit.sources.keys import looks_like_a_position
from shardkit.sources.kinds import Found
from shardkit.sources.rules import members
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import path_of
from shardkit.sources.volumes.tar import GLANCE, TarVolume

_MANY = 8


def open_files(found: Found, options: SourceOptions) -> Detected:
    paths = [path_of(file) for file in found.files]
    ours = packed.describe(paths, as_tars=options.kind == "webdataset")
    # A dataset's class names belong to its own labels only.
    own_labels = options.label_column in (None, "cls")
    classes = found.classes
    if own_labels and not classes:
        classes = packed.join_classes({path: ours.get(path) for path in paths})
    box_lists = (ours[path].geometry.box_classes for path in paths if path in ours)
    box_classes = found.box_classes or functools.reduce(
        ClassTable.merge, box_lists, found.box_classes
    )

    def open_split(shards: list[Member]) -> Source:
        # A part with a count goes to one worker whole, which pays only if there are several.
        tar = tar_of(max(shards, key=lambda shard: shard.size))
        guess = len(shards) >= _MANY and tar.guess_count(lambda files: len(members.group(files)))
        rate = (guess or 0) / max(1, tar.size)
        parts, counts = [], Counter[int]()
        main = _main_member(shards, [ours.get(path_of(shard)) for shard in shards], options)
        for number, shard in enumerate(shards):
            part = ShardPart(
                tar_of(shard),
                round(rate * shard.size) or None,
                number,
                options,
                classes,
                box_classes,
            )
            part.main_member = main
            if about := ours.get(part.tar.path):
                part.geometry, part.has_keys = about.geometry, about.counts is not None
                if own_labels:
                    part.renumbering = classes.renumbering(
                        about.classes, part.tar.path, about.counts
                    )
                for label, count in (about.counts or {}).items():
                    counts[part.renumbering.get(label, label)] += count
            parts.append(part)
        source = Source(parts, "", classes or None)
        source.main_member, source.is_packed = main, all(p.tar.path in ours for p in parts)
        own = {part.tar.path: part.geometry for part in parts}
        annotations = packed.common_annotations(
            own, named=bool(box_classes and not found.box_classes)
        )
        source.overlays_from = dict.fromkeys(parts[0].geometry.overlays, "each sample's own")
        if BOXES in annotations:
            source.boxes_from, source.box_classes = "each sample's own", box_classes
        if own_labels and all(part.has_keys for part in parts):
            source.label_counts = counts
        _describe_members(source, shards, options)
        return source

    description = "packed datasets' shards" if ours else "WebDataset shards"
    return Detected("webdataset", description, open_splits(found, open_split))


def tar_of(file: Member) -> TarVolume:
    return TarVolume.at(path_of(file), 0, file.size, path_of(file))


def glances(shards: Sequence[Member]) -> Iterator[Sequence[Member]]:
    """The first files of a few shards from end to end, and of the largest: some may be empty."""
    for shard in dict.fromkeys([*spread(shards, _MANY), max(shards, key=lambda each: each.size)]):
        yield tar_of(shard).list(GLANCE).members


def _main_member(
    shards: Sequence[Member], ours: Sequence[packed.PackedShard | None], options: SourceOptions
) -> str:
    """Empty if the samples have images."""
    if not imageless.is_asked(options):
        stored = {each.main_member for each in ours if each}
        if options.image_column or stored == {""}:
            return ""
        if "" in stored:
            raise UsageError(
                "Only some of the datasets have images. Pack them apart, or pass --image-column "
                "none to keep their images as plain fields."
            )
        if stored:
            return options.main_member or min(stored)
    sizes: Counter[str] = Counter()
    for files in glances(shards):
        for _, fields in members.group(files):
            sizes.update({name: file.size for name, file in fields.items()})
    if imageless.is_asked(options) or (
        any(map(is_array_member, sizes)) and not members.image_field(sizes, None)
    ):
        label = {*members.LABEL_FIELDS, options.label_column}
        return imageless.main_member({n: sizes[n] for n in sizes.keys() - label}, options)
    return ""


def _describe_members(source: Source, shards: Sequence[Member], options: SourceOptions) -> None:
    """Say where labels and captions come from, and refuse a misspelt flag before packing."""
    title, asked = path_of(shards[0]), options.label_column
    known, keys = set[str](), set[str]()
    for files in glances(shards):
        samples = [fields for _, fields in members.group(files)]
        known.update(*samples)
        described = [fields["json"] for fields in samples if "json" in fields]
        for file in described if asked else described[:1]:
            keys.update(json_object(file.read()))
    for flag, name, offered in (
        ("--image-column", options.image_column, known | {"none"}),
        ("--label-column", asked, known | keys | {"none"}),
    ):
        if (
            name
            and name not in offered
            and name.lower() not in known
            and not _is_later(name, shards)
        ):
            raise UsageError(
                f"{title} has no {name!r} for {flag}. It has: {', '.join(sorted(offered))}."
            )
    label = asked or next((field for field in members.LABEL_FIELDS if field in known), None)
    if label and label != "none":
        source.labels_from = f"{label!r} of each sample"
    elif not label and not options.overlays and (unused := members.like_labels(known | keys)):
        warn(
            f"The samples of {title} have no cls member, so they get no labels. Pass "
            f"--label-column {unused[0]} if that holds them, or else --label-column none."
        )
    source.captions_from = "'txt' of each sample" if "txt" in known else ""


def _is_later(field: str, shards: Sequence[Member]) -> bool:
    """A shard may hold all its images first, and their labels after them."""
    files = tar_of(max(shards, key=lambda shard: shard.size)).list().members
    return any(field.lower() in fields for _, fields in members.group(files))


@dataclass
class ShardPart(TarPart):
    number: int
    options: SourceOptions  # `label_column` is a member's extension, or a key of the `json` member
    classes: ClassTable
    box_classes: ClassTable
    has_keys: bool = False  # whether a packed dataset's index names the samples
    # From that dataset's labels to places in `classes`.
    renumbering: dict[int, int] = dataclasses.field(default_factory=dict)
    geometry: packed.Geometry = packed.Geometry()  # noqa: RUF009
    main_member: str = ""

    def __post_init__(self) -> None:
        self.identity, self.size = digest(["shard", self.number]), self.tar.size
        self._sizes: dict[int, tuple[int, int] | None] = {}  # by number, while it is read

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in super().read(start):
            if isinstance(entry, Item):
                size = self._sizes.get(entry.number)  # which only a stored image has
                item = replace(self._labelled(entry), original_size=size, arranged=bool(size))
                if self.has_keys and looks_like_a_position(item.name):
                    item = replace(item, keyless=True)
                yield self.geometry.restore(item, self.box_classes)
            else:
                yield entry
        self._sizes = {}

    def select(self, tree: Tree) -> tuple[list[FileSample], list[Skip]]:
        samples, skips = [], tree.skips
        keys = packed.samples_by_offset(self.tar.path) if self.has_keys else {}
        for row, (key, fields) in enumerate(members.group(tree.members)):
            stored = next((field for field in fields if fields[field].place in keys), None)
            overlays = {field_named(asked, fields) for asked in self.options.overlays.values()}
            chosen = self.main_member or members.image_field(
                fields.keys() - overlays, self.options.image_column or stored
            )
            if chosen in fields:
                name, size = keys[fields[stored].place] if stored else (fields[chosen].name, None)
                image, number = fields.pop(chosen), self.number << ROW_BITS | row
                self._sizes[number] = size if chosen == stored and not self.main_member else None
                samples.append(FileSample(number, name, None, image, fields, {}))
            else:
                skips.append(Skip(key, f"the sample has no {chosen or 'image'}"))
        return samples, skips

    def _labelled(self, item: Item) -> Item:
        fields, where = dict(item.fields), f"{item.name} in {self.tar.title}"
        options = self.options
        field, label = members.find_label(fields, options.label_column, options.encoding, where)
        fields.pop(field, None)
        if "cls" in fields:  # the name now belongs to the label
            fields["source.cls"] = fields.pop("cls")
        if isinstance(label, int):
            known = label in self.renumbering
            label = self.renumbering[label] if known else self.classes.number(label, where)
        return replace(item, label=label, fields=fields)
