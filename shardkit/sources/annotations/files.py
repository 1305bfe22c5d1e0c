"""Masks and boxes for a source that has a file for each image: a folder, an archive or a list.

The source is listed without them, and its samples then get them or are skipped.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.sources import names
from shardkit.sources.annotations import boxes
from shardkit.sources.annotations.parts import BOXES_FIELD, MASK_FIELD, annotated_parts, flatten
from shardkit.sources.annotations.places import Place, find_place, path_of_any, without
from shardkit.sources.base import (
    MAX_FILE_BYTES,
    UNUSED_MASK,
    Boxes,
    Detected,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    digest,
    digest_many,
    warn,
)
from shardkit.sources.class_lists import read_classes
from shardkit.sources.files import FileSample, FilesPart, SkipsPart, skip_parts
from shardkit.sources.kinds import Found
from shardkit.sources.paths import size_and_time
from shardkit.sources.rules.pairs import mentions_a_mask, pair
from shardkit.sources.spool import Spool
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import FolderVolume
from shardkit.text import counted

MASK_PATH = "/mask-path"  # among the fields of a list's samples, until the mask is found
_NO_BOXES = Boxes((), ())

FindFiles = Callable[[Sequence[str]], Sequence[Member | Skip]]


class FileAnnotations:
    """`options` and `tree` are what is left for the source itself."""

    def __init__(self, options: SourceOptions, found: Found) -> None:
        tree, self._box_classes = found.tree, found.box_classes
        if not options.boxes and options.labels and _holds_boxes(options.labels, options, tree):
            options = replace(options, labels=None, boxes=options.labels)
        self.options, self.tree = options, tree
        self._masks: Place | None = None
        self._boxes: Place | None = None
        self._spool = Spool()
        if options.masks:
            self._masks = _mask_place(
                find_place(options.masks, "--masks", tree, options.exclude), tree
            )
            self.tree = without(self.tree, self._masks.files)
        if path := options.boxes:
            if os.path.isfile(path) and boxes.is_yolo_config(path, options.encoding):
                self._box_classes = self._box_classes or read_classes(
                    path, options.encoding, of_boxes=True
                )
                path = os.path.dirname(path) or "."
            self._boxes = place = find_place(path, "--boxes", tree, options.exclude)
            used = (m for m in place.files if names.extension(m.name) in boxes.EXTENSIONS)
            self.tree = without(self.tree, used)

    def attach(self, detected: Detected, find_listed: FindFiles | None = None) -> Detected:
        """`find_listed` finds the masks whose paths the samples have as MASK_PATH."""
        if not (self._masks or self._boxes or find_listed):
            return detected
        splits = {name: _Split(name, source) for name, source in detected.splits.items()}
        every = list(splits.values())
        if find_listed:
            for split in every:
                split.take_listed_masks(find_listed)
        if self._masks:
            self._pair_masks(self._masks, every)
        if self._boxes:
            self._pair_boxes(self._boxes, every)
        places = filter(None, (self._masks, self._boxes))
        volumes = {file.volume for place in places for file in place.files}
        archives = {v.path for v in volumes if not isinstance(v, FolderVolume)}
        files = {path: found for path in archives if (found := size_and_time(path))}
        sources = {name: split.annotated(self._spool) for name, split in splits.items()}
        return replace(detected, splits=sources, files={**files, **detected.files})

    def _pair_masks(self, place: Place, splits: list["_Split"]) -> None:
        images = [path for split in splits for path in split.paths]
        photos = set(images)  # a list's may lie among the masks
        place = replace(place, files=[f for f in place.files if path_of_any(f) not in photos])
        pairs = pair(images, [*map(path_of_any, place.files)], "--masks", words=True)
        if not (used := set(pairs.partners) - {None}):
            raise ShardkitError(
                f"No mask in {place.title} is named as an image is, in the same split. Compare "
                f"{' and '.join([*map(path_of_any, place.files[:1]), images[0]])}. Check --masks, "
                "or pack a table with a column for each."
            )
        partners = iter(pairs.partners)
        for split in splits:
            own = [next(partners) for _ in split.paths]
            if split.lacks(own, "masks", place.title):
                continue
            missing = Unreadable(f"it has no mask in {names.base_name(place.title.rstrip('/'))}")
            split.masks = [missing if each is None else place.files[each] for each in own]
            split.source.masks_from = place.title + f", named {pairs.pattern}" * bool(pairs.pattern)
        unused = (file.name for n, file in enumerate(place.files) if n not in used)
        splits[0].skips += (Skip(name, UNUSED_MASK, False) for name in unused)

    def _pair_boxes(self, place: Place, splits: list["_Split"]) -> None:
        images = [path for split in splits for path in split.paths]
        found = boxes.read_boxes(place, images, self._box_classes, self.options.encoding)
        if not any(found.boxes):
            example = f"{found.unused[0]} and {images[0]}" if found.unused else images[0]
            raise ShardkitError(f"{place.title} names none of the images. Compare {example}.")
        rest = iter(found.boxes)
        for split in splits:
            own = [next(rest) for _ in split.paths]
            if split.lacks(own, "boxes", place.title):
                continue
            if (absent := own.count(None)) and not found.missing:
                warn(
                    f"{counted(absent, 'image')}, such as {split.paths[own.index(None)]}, had no "
                    ".txt file, and so no objects, as in YOLO. An empty file says so for certain."
                )
            split.expects_gaps = found.of_a_split and 10 * absent > len(own)
            split.boxes = [each or (None if found.missing else _NO_BOXES) for each in own]
            split.no_boxes = found.missing
            count = sum(len(each.labels) for each in own if isinstance(each, Boxes))
            split.source.boxes_from = f"{found.origin}, {count:,} in all"
            split.source.box_classes = ClassTable(found.classes, of_boxes=True)
        reason = "it has boxes, but no such image is packed"
        splits[0].skips += (Skip(name, reason, error=False) for name in found.unused)


class _Split:
    """The lists have an entry for each sample, in the order of the parts."""

    def __init__(self, name: str, source: Source) -> None:
        if not all(isinstance(part, FilesPart | SkipsPart) for part in source.parts):
            raise UsageError("Masks and boxes cannot be paired with a tar of tars. Unpack it.")
        self.name, self.source = name, source
        self.paths = [path_of_any(sample.image) for sample in self._samples()]
        self.masks: Sequence[Member | Unreadable] = ()
        self.boxes: Sequence[Boxes | Unreadable | None] = ()
        self.no_boxes, self.expects_gaps = "", False
        self.skips: list[Skip] = []

    def lacks(self, partners: Sequence[object], what: str, title: str) -> bool:
        """As a test split does."""
        if none := all(each is None for each in partners):
            warn(f"{title} has no {what} for the split {self.name}, which is packed without them.")
        return none

    def take_listed_masks(self, find: FindFiles) -> None:
        paths = [
            sample.fields[MASK_PATH].decode(errors="surrogateescape") for sample in self._samples()
        ]
        if self.name and self.lacks([path or None for path in paths], "masks", "The table"):
            self.source.masks_from = ""
            return
        found = iter(find([path for path in paths if path]))
        self.masks = [_listed(path, next(found) if path else None) for path in paths]

    def annotated(self, spool: Spool) -> Source:
        source = self.source
        rows = zip(self.masks or repeat(None), self.boxes or repeat(_NO_BOXES), strict=False)
        members = [mask for mask in self.masks if isinstance(mask, Member)]
        # A stream cannot be entered where a worker needs it, so it is read now.
        streamed = [mask for mask in members if mask.volume.sequential]
        held = {
            streamed[number]: data if isinstance(data, Unreadable) else spool.put(data)
            for number, data in boxes.read_all(streamed, MAX_FILE_BYTES)
        }
        parts: list[Part] = []
        counts: Counter[int] = Counter()
        contents: list[str] = []
        for part in source.parts:
            if not isinstance(part, FilesPart):
                parts.append(part)
                continue
            kept, masks = [], {}
            for sample in part.samples():
                mask, found = next(rows)
                if skip := self._skip(sample.name, mask, found):
                    self.skips.append(skip)
                    continue
                fields = {name: data for name, data in sample.fields.items() if name != MASK_PATH}
                if self.boxes and isinstance(found, Boxes):
                    fields[BOXES_FIELD] = flatten(found)
                about = None
                if isinstance(mask, Member):
                    masks[sample.number], about = mask, (names.base_name(mask.name), mask.size)
                    if isinstance(extent := held.get(mask), tuple):
                        fields[MASK_FIELD] = spool.get(extent)
                kept.append(sample._replace(fields=spool.keep(fields)))
                contents.append(digest([sample.number, about, bool(self.boxes) and found]))
                counts[NO_LABEL if sample.label is None else sample.label] += 1
            parts += annotated_parts(kept, masks)
        if not counts:
            first = min(self.skips, key=lambda skip: (not skip.error, skip.name))
            raise ShardkitError(f"No image is left to pack. {first.name}, for one: {first.reason}.")
        return replace(
            source,
            parts=parts + skip_parts(self.skips),
            fingerprint=digest([source.fingerprint, digest_many(sorted(contents))]),
            stamp=digest([source.stamp, digest_many(sorted(mask.detail for mask in members))]),
            label_counts=counts,
        )

    def _skip(
        self, name: str, mask: Member | Unreadable | None, found: Boxes | Unreadable | None
    ) -> Skip | None:
        if found is None:
            return Skip(name, self.no_boxes, error=not self.expects_gaps)
        if isinstance(found, Unreadable):
            return Skip(name, f"its boxes: {found}")
        return Skip(name, str(mask)) if isinstance(mask, Unreadable) else None

    def _samples(self) -> Iterator[FileSample]:
        parts = (part for part in self.source.parts if isinstance(part, FilesPart))
        return (sample for part in parts for sample in part.samples())


def _holds_boxes(path: str, options: SourceOptions, tree: Tree) -> bool:
    """Whether `--labels` gives boxes, and not a table or ImageNet's development kit."""
    if os.path.isfile(path) and not names.is_archive(path):
        if names.extension(path) == "json":
            return boxes.is_coco(path, options.encoding)
        return boxes.is_yolo_config(path, options.encoding)
    if "devkit" in names.base_name(path.rstrip("/")).lower():
        return False
    try:
        files = [file.name for file in find_place(path, "--labels", tree, options.exclude).files]
    except UsageError:
        return False
    if len(files) == 1 and files[0].endswith(names.base_name(path)):  # a table, inside the source
        return names.extension(path) == "json"
    is_kit = any(name.endswith(("meta.mat", "ground_truth.txt")) for name in files)
    return not is_kit and any(names.extension(name) in boxes.EXTENSIONS for name in files)


def _mask_place(place: Place, source: Tree) -> Place:
    """Only its pictures, and where those lie among the images, only the ones named as masks."""
    files = [file for file in place.files if names.is_image(file.name)]
    if not files:
        raise ShardkitError(f"{place.title} holds no masks, which are image files. Check --masks.")
    had_images = any(names.is_sample(member.name) for member in source.members)
    if had_images and not any(names.is_sample(m.name) for m in without(source, files).members):
        files = [file for file in files if mentions_a_mask(names.base_name(file.name))]
        if not files:
            raise UsageError(
                f"{place.title} holds the images themselves. Give --masks the masks' own folder, "
                "or a quoted pattern such as '*.png'."
            )
    return replace(place, files=files)


def _listed(path: str, found: Member | Skip | None) -> Member | Unreadable:
    if isinstance(found, Member):
        return found
    return Unreadable(f"its mask {path}: {found.reason}" if found else "the row names no mask")
