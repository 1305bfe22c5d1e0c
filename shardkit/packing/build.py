"""One split, from its source to a dataset in the workspace: sift, resize, plan, gather, write.

A first pack has no base, and so nothing to sift. A dry run stops after sifting. A build changes
nothing in DEST: the job publishes what it has staged.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format import companions
from shardkit.format.annotations import BOXES
from shardkit.format.columns import (
    COLUMNS_NAME,
    FIELD,
    ColumnFile,
    DamagedColumns,
    ShardColumns,
    scan_columns,
    write_columns,
)
from shardkit.format.index import Index
from shardkit.format.manifest import (
    NO_IMAGES,
    SKIPPED_NAME,
    TYPED_FIELDS,
    Earlier,
    Manifest,
    Pixels,
    Shard,
    name_after,
)
from shardkit.format.paired import Paired, twin_name
from shardkit.format.record import SIZES_NAME, write_sizes
from shardkit.format.sections import INDEX_NAME
from shardkit.format.shard import stored_part, write_index
from shardkit.imaging.convert import BadImage
from shardkit.packing.comparing import Comparison, first_difference, refusal
from shardkit.packing.destination import Destination, Staged
from shardkit.packing.fields import (
    array_types,
    check_array_types,
    check_field_names,
    check_one_split,
    padded_fields,
    with_padding,
)
from shardkit.packing.findings import (
    ENOUGH_TO_TELL,
    deep_pictures,
    describe_warnings,
    native_pixels,
    reencoded_pictures,
    stop_if_wrong,
)
from shardkit.packing.gather import PlannedShard, Schema, gather, plan_shards, split_fields
from shardkit.packing.known import KnownSamples
from shardkit.packing.labels import Relabelling
from shardkit.packing.limits import (
    as_listed,
    examples,
    in_order,
    lost_classes,
    read_skips,
    too_many_errors,
    write_skips,
)
from shardkit.packing.opening import OpenSource, examples_of
from shardkit.packing.options import PackOptions
from shardkit.packing.origin import (
    DEEP_PICTURES,
    LABELS_GIVEN,
    REENCODED_PICTURES,
    count_in,
    restart_mcus_of,
    spares_lossless,
    with_options_of,
)
from shardkit.packing.resize import ResizeSettings, expected_entries, resize
from shardkit.packing.room import Room, peak_bytes
from shardkit.packing.runs import Notes, Resized
from shardkit.packing.sifting import (
    FINGERPRINTS_NAME,
    FilteredPart,
    ItemFilter,
    write_fingerprints,
)
from shardkit.packing.twins import usual_forms
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources import keys
from shardkit.sources.base import UNUSED_OVERLAY, Item, Skip, Source
from shardkit.text import counted, lines
from shardkit.workers.pool import WorkerPool

# How skipped.jsonl tells of an image that a table did not choose.
_NOT_CHOSEN = re.compile(r"it has no label in .+|.+ does not list it")
FOLDER_KINDS = ("folder", "archive", "classes", "flat")  # of source: they give every image


@dataclass(frozen=True)
class BuildContext:
    """What the builds of all splits share."""

    opened: OpenSource
    dest: Destination
    options: PackOptions
    pool: WorkerPool
    progress: Progress


class Build:
    """A dataset of `base`'s samples, if there is one, and those of `source` that it lacks.

    Args:
        origin: The base's, or the new dataset's. It names the split, and decides how to resize.
        splits: The datasets whose classes it shares. A first pack has none.
        siblings: Splits that were packed apart, whose classes it takes.
        others: The other splits, whose pictures it must not take in.
        places: The names of a source's bare numbers.
    """

    def __init__(
        self,
        context: BuildContext,
        source: Source,
        origin: Mapping[str, Any],
        base: Manifest | None = None,
        splits: Collection[Manifest] = (),
        others: Iterable[Index] = (),
        places: Sequence[str] = (),
        siblings: Collection[Manifest] = (),
    ) -> None:
        self._context, self._source, self._origin, self._base = context, source, origin, base
        self._options, self._is_first = with_options_of(origin, context.options), not splits
        self.store = context.dest.folder.child(origin["split"])
        self.labels = Relabelling(source, base, splits, self.store.location, places, siblings)
        paired = base.paired if base else source.paired
        if not (base or paired) and any(map(twin_name, source.overlays_from)):
            paired = usual_forms(examples_of(source), self._settings(origin, ()))
        self.settings = self._settings(origin, paired)
        self._index = Index(self.store, base) if base else None
        self._known = KnownSamples(self._index, self.settings) if self._index else None
        self._others = [
            KnownSamples(each, self._settings(each.manifest.origin, each.manifest.paired))
            for each in others
        ]
        self._comparison = Comparison(self.labels, self._known, self._others)
        self._old_skips = read_skips(self.store) if base else []
        self._not_chosen = {
            skip.name: skip.reason
            for skip in self._old_skips
            if _NOT_CHOSEN.fullmatch(skip.reason)
            and not (self._options.labels or self._options.boxes)
        }
        # Without a filter, the workers can read the source themselves.
        compares = base or self._others or not self.labels.keeps_numbers
        self.filter = ItemFilter(self._sift, self.labels.skip) if compares else None
        self.resized = Resized()
        self.resized.excuse(self._old_skips)
        self._keeps_names = False
        self._check_images()
        self._deep_before = count_in(origin, DEEP_PICTURES)  # these vouch for a dark one
        self._expected = expected_entries(source)
        self._source_bytes = sum(part.size for part in source.parts)

    def run(self) -> Staged | None:
        """None if the base has all that the source has."""
        dest, resized = self._context.dest, self.resized
        work = dest.workspace.work_on(self._origin["split"], resumable=self._source.repeatable)
        room = Room(work.folder, dest.location)
        self.resize(work, watch=lambda: self._watch(work, room))
        self._check_result(work)
        if self._base and not resized.samples:
            work.discard()
            return None
        if room.is_due(1):
            room.check(peak_bytes(resized), 1)
        manifest, names = self._write_side_files(work, *self.write_shards(work))
        self._warn_of(manifest)
        return Staged(manifest, work, names)

    def go_by_names(self) -> None:
        """Make a build again that took names for keys as they were, and added each new one."""
        self._keeps_names = True
        if known := self._known:
            relabel = self.labels.item
            self.filter = ItemFilter(lambda it: None if known.keys.of(it.name) else relabel(it))

    def difference(self) -> str | None:
        """How the source differs from what the base was packed from. It reads all of it."""
        assert self._known
        with self._comparing() as bar:
            entries = (each for part in self._source.parts for each in part.read())
            return first_difference(entries, self.labels, self._known, bar.update)

    def conflicts(self) -> dict[str, str]:
        """Once all of the source is sifted."""
        return self._comparison.conflicts()

    @contextlib.contextmanager
    def sifted(self) -> Iterator[Source]:
        """The source, as `filter` leaves it."""
        if not self.filter:
            yield self._source
            return
        with self._comparing() as bar:
            parts = [FilteredPart(part, self.filter, bar.update) for part in self._source.parts]
            yield dataclasses.replace(self._source, parts=parts)

    def resize(self, work: SplitWork, watch: Callable[[], None] = lambda: None) -> None:
        context = self._context
        with context.opened.at_rest(context.dest.workspace), self.sifted() as source:
            resumed = resize(
                source, self.settings, self.resized, work, context.pool, context.progress, watch
            )
            if resumed and (self._known or self._others):  # it saw some twice, and some not at all
                self._comparison = Comparison(self.labels, self._known, self._others)
                collections.deque((each for part in source.parts for each in part.read()), 0)

    def gather(self, work: SplitWork, plan: Sequence[PlannedShard]) -> list[Shard]:
        context, parallel = self._context, self._options.workers_read
        return gather(self.resized.runs, plan, work, context.pool, context.progress, parallel)

    def write_shards(self, work: SplitWork) -> tuple[Manifest, list[Shard]]:
        """The new shards, the index and the original sizes: all that the manifest vouches for."""
        base, notes = self._base, self.resized.notes
        self._check_annotations(notes)
        classes, labels = self.labels.labels.finish(notes.label_names, notes.top_label)
        box_classes, box_labels = self.labels.boxes.finish(notes.box_names, notes.top_box_label)
        images, fields = split_fields(base.fields, base) if base else ([], [])
        labelled = bool(classes or notes.top_label >= 0 or (base and "cls" in base.fields))
        fields, origin = sorted({*fields, *notes.fields}), dict(self._origin)
        appends = len(base.earlier) + 1 if base else 0
        if TYPED_FIELDS in origin or not self._options.repair:  # else it is padded as it was
            origin = with_padding(origin, appends, fields, notes.fields, self.resized.samples)
        padded = padded_fields(origin, appends, fields)
        schema = Schema(padded, labelled, labels, box_labels, self._folder)
        old, earlier = list(base.shards) if base else [], list[Earlier]()
        if base:
            earlier = [
                *base.earlier,
                Earlier(len(old), base.index, base.fields, base.original_sizes),
            ]
        new = self.gather(work, plan_shards(self.resized, schema, self._options.shard_size, old))

        with work.folder.writing(name_after(len(earlier), INDEX_NAME)) as file:
            kept = (stored_part(index, start, stop) for index, start, stop in self._old_ranges())
            summary = write_index(file, old + new, itertools.chain(kept, work.index_parts(new)))
        with work.folder.writing(name_after(len(earlier), SIZES_NAME)) as file:
            sizes = itertools.chain(
                (index.original_sizes(start, stop) for index, start, stop in self._old_ranges()),
                (part.original_sizes for part in work.index_parts(new)),
            )
            sizes_digest = write_sizes(file, summary.sha256, sizes)
        manifest = Manifest(
            shards=old + new,
            index=summary,
            classes=list(classes),
            fields=[*sorted({*images, *notes.extensions}), *["cls"] * labelled, *fields],
            shuffled=self._options.shuffle,
            skipped=0,
            origin=origin,
            original_sizes=sizes_digest,
            annotations=sorted(notes.annotations),
            paired=list(self.settings.paired),
            box_classes=list(box_classes) if BOXES in notes.annotations else [],
            earlier=earlier,
            pixels=NO_IMAGES if notes.imageless else self._native_pixels(),
        )
        return manifest, new

    def _write_side_files(
        self, work: SplitWork, manifest: Manifest, new: list[Shard]
    ) -> tuple[Manifest, list[str]]:
        """Those that a dataset is whole without. Returns the names of all files to publish."""
        tables = [INDEX_NAME, SIZES_NAME, FINGERPRINTS_NAME]
        noted, known, earlier = self.resized.notes.fingerprints, self._known, np.zeros(0, "<u8")
        if known:
            earlier = np.append(known.fingerprints, np.fromiter(known.learnt.values(), "<u8"))
        write_fingerprints(work.folder, manifest.file(FINGERPRINTS_NAME), noted, earlier)
        if FIELD in manifest.fields:
            tables.append(COLUMNS_NAME)
            with work.folder.writing(manifest.file(COLUMNS_NAME)) as file:
                added = (part.columns for part in work.index_parts(new))
                columns = itertools.chain(self._old_columns(), added)
                write_columns(file, manifest.index.sha256, columns)
        names = [*(shard.name for shard in new), *map(manifest.file, tables)]
        skips = self._skips(work, new)
        if skips or self._old_skips:
            write_skips(work.folder, in_order(skips))
            names.append(SKIPPED_NAME)
        origin = manifest.origin | {"left_out": sum(not skip.error for skip in skips)}
        origin |= {LABELS_GIVEN: True} if self._options.labels else {}
        if deep := self._deep_before + deep_pictures(self.resized.notes.warnings):
            origin[DEEP_PICTURES] = deep
        if reencoded := reencoded_pictures(self.resized.notes.warnings):
            origin[REENCODED_PICTURES] = count_in(origin, REENCODED_PICTURES) + reencoded
        return dataclasses.replace(manifest, skipped=len(skips), origin=origin), names

    def _settings(self, origin: Mapping[str, Any], paired: Sequence[Paired]) -> ResizeSettings:
        options = with_options_of(origin, self._context.options)
        landmark = self._context.opened.landmark
        return ResizeSettings(
            options,
            landmark,
            restart_mcus_of(origin),
            TYPED_FIELDS in origin,
            paired=paired,
            spares_lossless=spares_lossless(origin),
        )

    def _comparing(self) -> Any:
        label = f"Comparing {self._origin['split']}".rstrip()
        return self._context.progress.bar(label, self._expected, " files")

    @property
    def _folder(self) -> keys.CommonFolder:
        """That of the known samples too, so that keys stay alike as a source grows."""
        folder = keys.shared(self.resized.notes.folder, self._comparison.folder)
        return None if self._keeps_names else folder

    def _sift(self, item: Item) -> Item | None:
        kept = self._comparison.select(item)
        if kept and (reason := self._not_chosen.get(item.name)):
            raise UsageError(
                f"{item.name} was left out of {self.store.location}, as {reason}. Give that table "
                "as --labels again, with rows for the images to add."
            )
        return kept

    def _lost_classes(self) -> list[str]:
        if not self.resized.bad:
            return []
        packed = [*self.resized.notes.labels, *(self._index.label_counts() if self._index else ())]
        return lost_classes(self.resized.bad, packed, self.labels.labels.classes)

    def _watch(self, work: SplitWork, room: Room) -> None:
        """After each run."""
        resized, expected = self.resized, self._expected
        self._check_findings(unanimous=ENOUGH_TO_TELL)
        if expected is not None or self._options.max_errors is not None:
            self._check_errors(work, expected or 0, midway=True)
        filter = self.filter
        if expected:
            share = (resized.entries + (filter.dropped if filter else 0)) / expected
        else:
            read = resized.notes.source_bytes + (filter.dropped_bytes if filter else 0)
            share = read / self._source_bytes if self._source_bytes else 0
        if resized.samples and room.is_due(share):
            room.check(peak_bytes(resized), share)

    def _native_pixels(self) -> Pixels | None:
        """Raises WouldBeWrong if the pictures differ."""
        stored = self._base.native_pixels if self._base else None
        return native_pixels(self.resized.notes.warnings, stored)

    def _check_findings(self, unanimous: int | None) -> None:
        found, samples = self.resized.notes.warnings, self.resized.samples
        samples += self._base.samples if self._base else 0
        stop_if_wrong(found, samples, unanimous=unanimous, sound_deep=self._deep_before)
        self._native_pixels()
        check_field_names(self.resized.notes.fields)
        if types := self.resized.notes.array_types:
            check_array_types(types, self._stored_array_types)
        # Where the source has splits of its own, the key tells where a sample once came from.
        if not self._origin["split"] and self._options.split_column != "none":
            check_one_split(self.resized.notes.splits)

    def _check_errors(self, work: SplitWork, files: int, *, midway: bool = False) -> None:
        limit, lost = self._options.max_errors, [] if midway else self._lost_classes()
        problem = too_many_errors(self.resized.bad, files, limit, midway=midway)
        if lost and not problem and limit is not None:
            warn(lines(*lost))
        elif lost and not problem:
            count = len(self.resized.bad)
            problem = [*lost, f"Mend them, or pass --max-errors {count} to pack without them."]
        if not problem:
            return
        outcome = "Nothing was added."
        if self._is_first and self._source.repeatable:
            write_skips(listed := work.folder, in_order(self._new_skips()))
            if not self._context.dest.workspace.is_replacing():  # else the old dataset has its own
                self._context.dest.publish_files(work, [SKIPPED_NAME])
                listed = self.store
            outcome = (
                f"{listed.describe(SKIPPED_NAME)} lists them. With a higher --max-errors, the "
                "same command carries on from the finished work."
            )
        raise ShardkitError(lines(*problem, outcome))

    def _check_result(self, work: SplitWork) -> None:
        resized, base, where = self.resized, self._base, self.store.location
        if conflicts := self.conflicts():
            raise UsageError(refusal(conflicts, where))
        if base and resized.samples:
            self._check_list_is_heeded(base)
        if not (resized.samples or base):
            self._context.dest.workspace.end()  # there is nothing to carry on from
            title = self._context.opened.title + (work.split and f"/{work.split}")
            title = title if self._source.repeatable else "The samples"
            what = "sample" if self._source.main_member else "image"
            problem = f"{title}: There is no readable {what} to pack."
            raise ShardkitError(lines(problem, *examples(resized.notes.skips)))
        self._check_findings(unanimous=None)
        self._check_errors(work, resized.samples + len(resized.bad))
        if copies := self._comparison.copies:
            warn(
                f"{where} has {counted(copies, 'sample')} of the source under other names, such as "
                f"{self._comparison.first_copy!r}. None is added twice."
            )
        if resized.bad and not resized.samples:
            problem = lines(f"{where}: no new file could be packed.", *examples(resized.bad))
            if self._options.max_errors is None:
                raise ShardkitError(f"{problem}\nMend them, or allow them with --max-errors.")
            warn(problem)

    def _check_images(self) -> None:
        if self._base and self._base.has_images == bool(self._source.main_member):
            had, has = ("images", "none") if self._base.has_images else ("no images", "some")
            raise UsageError(
                f"{self.store.location} has {had}, and the new samples have {has}. Check "
                "--image-column, or pack them apart."
            )
        if self._base and self._base.main_member != self._source.main_member:
            raise UsageError(
                f"{self.store.location} knows its samples by their {self._base.main_member}, and "
                "another split does not. Give this split's own source, and name it as DEST."
            )

    @functools.cached_property
    def _stored_array_types(self) -> dict[str, dict[str, str]]:
        """Those of the base's last sample."""
        if not self._index or self._options.repair:
            return {}
        try:
            types = array_types(self._index.fields(self._index.samples - 1))
        except BadImage:  # version 0.1 stored them unchecked
            return {}
        return {member: {kind: self.store.location} for member, kind in types.items()}

    def _check_list_is_heeded(self, base: Manifest) -> None:
        """A folder that has the samples of a list also has those that the list left out."""
        options, met = self._options, self._comparison.lowest_met
        listed = min(base.earlier_samples.values(), default=base.samples)
        takes_all = self._context.opened.kind in FOLDER_KINDS and not options.labels
        has_listed = met is not None and met < listed
        if base.options.get("kind") == "list" and takes_all and has_listed:
            raise UsageError(
                f"{self.store.location} was packed from a list, and this source may have images "
                "that the list left out, such as a test set. Give the list as the source, with "
                "rows for the images to add, or a folder of new images only."
            )

    def _check_annotations(self, notes: Notes) -> None:
        if self._base and sorted(notes.annotations) != self._base.annotations:
            had, has = (
                " and ".join(sorted(each)) or "neither"
                for each in (self._base.annotations, notes.annotations)
            )
            raise UsageError(
                f"Of masks, twins and boxes, {self.store.location} has {had}, and the new samples "
                f"have {has}. Give them the same, or pack them apart."
            )
        for member, count in notes.annotations.items():
            if count < self.resized.samples:
                raise ShardkitError(
                    f"Only {count:,} of the {self.resized.samples:,} samples have a {member}. Pack "
                    "those with one and those without apart."
                )

    def _warn_of(self, manifest: Manifest) -> None:
        base, where = self._base, self.store.location
        if base and (gained := sorted({*manifest.fields} - {*base.fields})):
            warn(
                f"The new samples of {where} have {', '.join(gained)}, which the old ones lack. "
                "Other libraries may expect every sample to have the same members."
            )
        if base and companions.dali_name(base.shards[0].name) in self.store.entries():
            warn(f"The new shards of {where} have no index for DALI yet: run `shardkit export`.")
        for message in describe_warnings(self.resized.notes.warnings):
            warn(message)

    def _old_ranges(self) -> Iterator[tuple[Index, int, int]]:
        """The samples of each of the base's shards."""
        if index := self._index:
            yield from ((index, start, stop) for _, start, stop in index.by_shard(0, index.samples))

    def _old_columns(self) -> Iterator[ShardColumns]:
        """Without a sound file of them, the base's shards are read."""
        if not self._index:
            return
        base = self._index.manifest
        if FIELD not in base.fields:
            yield from itertools.repeat({}, len(base.shards))
            return
        try:
            (file := ColumnFile(self.store, base)).check()
        except (FileNotFoundError, DamagedColumns):
            with self._context.progress.bar("Reading columns", base.size, "B") as bar:
                yield from scan_columns(self._index, bar.update)
        else:
            yield from map(file.stored, range(len(base.shards)))

    def _skips(self, work: SplitWork, new: list[Shard]) -> list[Skip]:
        """The new ones, and the old ones that have neither been met again nor been mended."""
        skips = self._new_skips()
        old = [as_listed(skip, self._folder) for skip in self._old_skips]
        # A mask or twin is not named as its sample is. One that is still unused has been met again.
        left = {skip.name for skip in old if not skip.reason.startswith(UNUSED_OVERLAY)}
        left.difference_update(skip.name for skip in skips)
        for part in work.index_parts(new) if left else ():
            places = part.records[["name_offset", "name_size"]].tolist()
            names = (part.names[at : at + size] for at, size in places)
            left.difference_update(name.decode(errors="surrogateescape") for name in names)
        return skips + [skip for skip in old if skip.name in left]

    def _new_skips(self) -> list[Skip]:
        return [as_listed(skip, self._folder) for skip in self.resized.notes.skips]
