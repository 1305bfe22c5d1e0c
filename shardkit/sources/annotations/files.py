"""Annotations for a source that has a file for each image: a folder, an archive or a list.

The source is listed without them. Before it is cut into parts, each sample gets its own or is
skipped.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.annotations import BOXES, MASK
from shardkit.format.classes import ClassTable
from shardkit.format.paired import noun_of, twin_name
from shardkit.format.record import NO_LABEL
from shardkit.sources import names
from shardkit.sources.annotations import boxes, yolo_config
from shardkit.sources.annotations.places import Place, find_place, path_of_any, without
from shardkit.sources.base import (
    MAX_FILE_BYTES,
    UNUSED_OVERLAY,
    Boxes,
    Overlay,
    Skip,
    SourceOptions,
    Unreadable,
    digest,
    digest_many,
    flag_of,
    plural_of,
)
from shardkit.sources.class_lists import read_classes
from shardkit.sources.files import FileSample, FileSplit, SkipsPart, skip_parts
from shardkit.sources.paths import size_and_time
from shardkit.sources.rules.pairs import MASK_PREFIX, TWIN_PREFIX, mentions_a_mask, pair
from shardkit.sources.rules.sanity import warn_of_overlap
from shardkit.sources.spool import Spool, SpooledOverlay
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import FolderVolume, file_member
from shardkit.sources.volumes.listing import row_numbers
from shardkit.text import counted

_NO_BOXES = Boxes((), ())


class FileAnnotations:
    """`options` and `tree` are what is left for the source itself. A table names those `listed`."""

    def __init__(
        self,
        options: SourceOptions,
        tree: Tree,
        box_classes: ClassTable,
        listed: Collection[str] = (),
    ) -> None:
        if not options.boxes and options.labels and _holds_boxes(options.labels, options, tree):
            options = replace(options, labels=None, boxes=options.labels)
        self.options, self.tree, self._box_classes = options, tree, box_classes
        self._overlays: dict[str, Place] = {}
        self._boxes: Place | None = None
        self._config: yolo_config.YoloConfig | None = None
        self._whole = tree
        for key, where in options.overlays.items():
            if key not in listed:
                place = find_place(where, flag_of(key), tree, options.exclude, options.encoding)
                self._overlays[key] = _overlay_place(place, key, tree)
                self.tree = without(self.tree, self._overlays[key].files)
        if path := options.boxes:
            configs = []
            if os.path.isfile(path) and boxes.is_yolo_config(path, options.encoding):
                self._box_classes = self._box_classes or read_classes(
                    path, options.encoding, of_boxes=True
                )
                configs, path = [file_member(path)], os.path.dirname(path) or "."
            self._boxes = place = find_place(
                path, "--boxes", tree, options.exclude, options.encoding
            )
            if any(names.extension(file.name) == "txt" for file in place.files):
                near = configs or _given_config(options) or [*place.files, *place.around]
                self._config = yolo_config.find_config(near, options.encoding)
            used = (m for m in place.files if names.extension(m.name) in boxes.EXTENSIONS)
            self.tree = without(self.tree, used)

    @property
    def archives(self) -> dict[str, tuple[int, int]]:
        """For `Detected.files`."""
        places = filter(None, (*self._overlays.values(), self._boxes))
        volumes = {file.volume for place in places for file in place.files}
        paths = {volume.path for volume in volumes if not isinstance(volume, FolderVolume)}
        return {path: found for path in paths if (found := size_and_time(path))}

    def stated_splits(self, folders: Collection[str]) -> dict[str, Tree]:
        """The files of each split that YOLO's config states, unless these `folders` are those."""
        if not (config := self._config) or self.options.split_column == "none":
            return {}
        finder = yolo_config.SplitFinder(config, self._whole, self.options.encoding)
        images = set(filter(names.is_image, self.tree.members.names()))
        in_folders = [{name for name in images if name.startswith(each)} for each in folders]
        stated = {split: own & images for split, own in finder.splits().items()}
        if all(own in in_folders for own in stated.values()):
            if len(folders) == 1 and not stated:
                finder.stop_if_lost()
            return {}
        every = set().union(*stated.values())
        if rest := sorted(images - every):
            finder.stop_if_lost()
            warn(
                f"{config.path} puts {counted(len(rest), 'image')}, such as {rest[0]}, in none of "
                "its splits. They are left out."
            )
        for first, second in itertools.combinations(stated, 2):
            if shared := stated[first] & stated[second]:
                warn_of_overlap(min(shared), first, second, config.path)
        skips = [Skip(name, "it is in none of the splits", error=False) for name in rest]
        trees, others = dict[str, Tree](), _stems(every)
        for split, own in stated.items():
            stems, is_first = _stems(own), not trees  # which takes the files of no image
            wanted = (
                name in own
                if name in images
                else (stem := name.rpartition(".")[0]) in stems or (is_first and stem not in others)
                for name in self.tree.members.names()
            )
            left_out = [*self.tree.skips, *skips] if is_first else []
            trees[split] = replace(
                self.tree, members=self.tree.members.where(wanted), skips=left_out
            )
        return trees

    def attach(
        self,
        splits: Mapping[str, FileSplit],
        listed: Mapping[str, Mapping[str, Sequence[Member | Skip]]] = {},
    ) -> None:
        """`listed` has the files that a table names, by split and annotation."""
        if not (self._overlays or self._boxes or listed):
            return
        pairings = [_Pairing(name, split) for name, split in splits.items()]
        for each in pairings:
            each.columns.update(listed.get(each.name, {}))
        for key, place in self._overlays.items():
            self._pair_overlays(key, place, pairings)
        if self._boxes:
            self._pair_boxes(self._boxes, pairings)
        for each in pairings:
            each.apply()

    def _pair_overlays(self, key: str, place: Place, splits: list["_Pairing"]) -> None:
        noun, flag, prefix = noun_of(key), flag_of(key), MASK_PREFIX if key == MASK else TWIN_PREFIX
        images = [path for split in splits for path in split.paths]
        photos = set(images)  # a list's may lie among the masks
        place = replace(place, files=[f for f in place.files if path_of_any(f) not in photos])
        pairs = pair(images, [*map(path_of_any, place.files)], flag, prefix)
        if not (used := set(pairs.partners) - {None}):
            raise ShardkitError(
                f"No {noun} in {place.title} is named as an image is, in the same split. Compare "
                f"{' and '.join([*map(path_of_any, place.files[:1]), images[0]])}. Check {flag}, "
                "or pack a table with a column for each."
            )
        partners = iter(pairs.partners)
        unused = [file.name for n, file in enumerate(place.files) if n not in used]
        for split in splits:
            own = [next(partners) for _ in split.paths]
            if split.lacks(own, plural_of(key), place.title, unused):
                continue
            missing = Skip("", f"it has no {noun} in {names.base_name(place.title.rstrip('/'))}")
            split.columns[key] = [missing if each is None else place.files[each] for each in own]
            named = f", named {pairs.pattern}" * bool(pairs.pattern)
            split.source.overlays_from[key] = place.title + named
        splits[0].skips += (Skip(name, UNUSED_OVERLAY + noun, False) for name in unused)

    def _pair_boxes(self, place: Place, splits: list["_Pairing"]) -> None:
        images = [path for split in splits for path in split.paths]
        found = boxes.read_boxes(
            place, images, self._box_classes, self._config, self.options.encoding
        )
        if not any(found.boxes):
            example = f"{found.unused[0]} and {images[0]}" if found.unused else images[0]
            raise ShardkitError(f"{place.title} names none of the images. Compare {example}.")
        rest = iter(found.boxes)
        for split in splits:
            own = [next(rest) for _ in split.paths]
            if split.lacks(own, "boxes", place.title, found.unused):
                continue
            if (absent := own.count(None)) and not found.missing:
                warn(
                    f"{counted(absent, 'image')}, such as {split.paths[own.index(None)]}, had no "
                    ".txt file, and so no objects, as in YOLO. An empty file says so for certain."
                )
            expected = found.of_a_split and 10 * absent > len(own)
            missing = Skip("", found.missing, error=not expected) if found.missing else _NO_BOXES
            split.columns[BOXES] = [
                Skip("", f"its boxes: {each}") if isinstance(each, Unreadable) else each or missing
                for each in own
            ]
            count = sum(len(each.labels) for each in own if isinstance(each, Boxes))
            split.source.boxes_from = f"{found.origin}, {count:,} in all"
            split.source.box_classes = ClassTable(found.classes, of_boxes=True)
        reason = "it has boxes, but no such image is packed"
        splits[0].skips += (Skip(name, reason, error=False) for name in found.unused)


class _Pairing:
    """A split's annotations by name. A column has a value for each image, or why it is skipped."""

    def __init__(self, name: str, split: FileSplit) -> None:
        if not all(isinstance(part, SkipsPart) for part in split.source.parts):
            raise UsageError(
                "Masks, twins and boxes cannot be paired with a tar of tars. Unpack it."
            )
        self.name, self.source, self._split = name, split.source, split
        self.paths = [path_of_any(image) for image in split.images]
        self.columns: dict[str, Sequence[Member | Boxes | Skip]] = {}
        self.skips: list[Skip] = []

    def lacks(self, partners: Sequence[object], what: str, title: str, unused: list[str]) -> bool:
        """As a test split does. Not so if the `unused` files have some that are meant for it."""
        if any(each is not None for each in partners):
            return False
        own = names.split_in(self.name)
        if meant := [name for name in unused if own and names.split_in(name) == own]:
            raise ShardkitError(
                f"{title} has {what} for the split {self.name}, and none is named as its image is. "
                f"Compare {meant[0]} and {self.paths[0]}. Rename them, or pack that split by a "
                "command of its own."
            )
        warn(f"{title} has no {what} for the split {self.name}, which is packed without them.")
        return True

    def apply(self) -> None:
        """Give the split's samples their annotations, and its source what follows from them."""
        files: list[Member] = []
        self._early: dict[Member, SpooledOverlay | Skip] = {}
        for key, column in self.columns.items():
            files += (own := [each for each in column if isinstance(each, Member)])
            self._early |= _read_early(own, noun_of(key))
        counts: Counter[int] = Counter()
        contents: list[str] = []
        plain, kept = self._split.sample, bytearray(len(self.paths))
        for row, sample in enumerate(map(plain, itertools.count(), self._split.images)):
            if skips := [each for each in self._values(row).values() if isinstance(each, Skip)]:
                self.skips.append(replace(skips[0], name=sample.name, label=sample.label))
                continue
            kept[row] = True
            counts[NO_LABEL if sample.label is None else sample.label] += 1
            contents.append(digest([sample.number, *self._describe(row)]))
        if not counts:
            first = min(self.skips, key=lambda skip: (not skip.error, skip.name))
            raise ShardkitError(f"No image is left to pack. {first.name}, for one: {first.reason}.")
        rows, source = row_numbers(itertools.compress(itertools.count(), kept)), self.source

        def annotated(i: int, image: Member) -> FileSample:
            return plain(rows[i], image)._replace(annotations=self._values(rows[i]))

        self._split.images, self._split.sample = self._split.images.where(kept), annotated
        source.parts, source.label_counts = [*source.parts, *skip_parts(self.skips)], counts
        source.fingerprint = digest([source.fingerprint, digest_many(sorted(contents))])
        source.stamp = digest([source.stamp, digest_many(sorted(file.detail for file in files))])

    def _values(self, row: int) -> dict[str, Any]:
        own = ((name, self.columns[name][row]) for name in sorted(self.columns))
        return {k: self._early.get(v, v) if isinstance(v, Member) else v for k, v in own}

    def _describe(self, row: int) -> Iterator[object]:
        """For the fingerprint, so without a file's folder or time."""
        own = {name: column[row] for name, column in self.columns.items()}
        for value in ({MASK: None, BOXES: False} | own).values():
            yield (names.base_name(value.name), value.size) if isinstance(value, Member) else value


def _given_config(options: SourceOptions) -> list[Member]:
    path = options.box_classes
    if isinstance(path, str) and os.path.isfile(path):
        return [file_member(path)] if boxes.is_yolo_config(path, options.encoding) else []
    return []


def _stems(images: set[str]) -> set[str]:
    """What their sidecars may be called, less the extension."""
    return images | {name.rpartition(".")[0] for name in images}


def _read_early(files: Sequence[Member], noun: str) -> dict[Member, SpooledOverlay | Skip]:
    """Those that a worker cannot read: too large, or in a stream, which is read now."""
    files = [file for file in files if file.volume.sequential or file.size > MAX_FILE_BYTES]
    spool = Spool()
    early: dict[Member, SpooledOverlay | Skip] = {}
    for number, data in boxes.read_all(files, MAX_FILE_BYTES):
        file = files[number]
        if isinstance(data, Unreadable):
            early[file] = Skip("", f"its {noun} {file.name}: {data}")
        else:
            early[file] = SpooledOverlay(spool, Overlay(data, file.name))
    return early


def _holds_boxes(path: str, options: SourceOptions, tree: Tree) -> bool:
    """Whether `--labels` gives boxes, and not a table or ImageNet's development kit."""
    if os.path.isfile(path) and not names.is_archive(path):
        if names.extension(path) == "json":
            return boxes.is_coco(path, options.encoding)
        return boxes.is_yolo_config(path, options.encoding)
    if "devkit" in names.base_name(path.rstrip("/")).lower():
        return False
    try:
        files = [
            file.name
            for file in find_place(path, "--labels", tree, options.exclude, options.encoding).files
        ]
    except UsageError:
        return False
    if len(files) == 1 and files[0].endswith(names.base_name(path)):  # a table, inside the source
        return names.extension(path) == "json"
    is_kit = any(name.endswith(("meta.mat", "ground_truth.txt")) for name in files)
    return not is_kit and any(names.extension(name) in boxes.EXTENSIONS for name in files)


def _overlay_place(place: Place, key: str, source: Tree) -> Place:
    """Only its pictures, and where those lie among the images, only the ones that are named so."""
    twin, what, flag = twin_name(key), plural_of(key), flag_of(key)
    files = [
        file
        for file in place.files
        if names.is_image(file.name) or (twin and names.extension(file.name) == "npy")
    ]
    if not files:
        raise ShardkitError(f"{place.title} holds no {what}, which are image files. Check {flag}.")
    had_images = any(names.is_sample(member.name) for member in source.members)
    if had_images and not any(names.is_sample(m.name) for m in without(source, files).members):
        is_named = re.compile(rf"(?i)(?<![a-z]){twin}(?![a-z])").search if twin else mentions_a_mask
        files = [file for file in files if is_named(names.base_name(file.name))]
        if not files:
            raise UsageError(
                f"{place.title} holds the images themselves. Give {flag} the "
                f"{'twins' if twin else 'masks'}' own folder, or a quoted pattern such as '*.png'."
            )
    return replace(place, files=files)
