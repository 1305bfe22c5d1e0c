"""One split, from its source to a published dataset: sift, resize, plan, gather, write, publish.

A first pack has no base, and so nothing to sift. A dry run stops after sifting. An append changes
no file that its base relies on, so it happens at the moment when the manifest is replaced, and a
reader that is open notices nothing.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
from shardkit.format.index import INDEX_NAME, Index
from shardkit.format.manifest import (
    SKIPPED_NAME,
    TYPED_FIELDS,
    Earlier,
    Manifest,
    Shard,
    name_after,
)
from shardkit.format.record import SIZES_NAME, write_sizes
from shardkit.format.shard import stored_part, write_index
from shardkit.packing.destination import Destination
from shardkit.packing.fields import check_field_names, check_one_split, padded_fields, with_padding
from shardkit.packing.findings import (
    ENOUGH_TO_TELL,
    deep_pictures,
    describe_warnings,
    stop_if_wrong,
)
from shardkit.packing.gather import PlannedShard, Schema, gather, plan_shards, split_fields
from shardkit.packing.labels import Relabelling
from shardkit.packing.limits import (
    examples,
    in_order,
    read_skips,
    too_many_errors,
    warn_if_short_of_room,
    write_skips,
)
from shardkit.packing.opening import OpenSource
from shardkit.packing.options import (
    DEEP_PICTURES,
    PackOptions,
    deep_pictures_of,
    restart_mcus_of,
    with_options_of,
)
from shardkit.packing.resize import ResizeSettings, expected_entries, resize
from shardkit.packing.runs import Notes, Resized
from shardkit.packing.sifting import (
    FINGERPRINTS_NAME,
    FilteredPart,
    ItemFilter,
    KeyTable,
    KnownItem,
    fingerprint,
    read_fingerprints,
    write_fingerprints,
)
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import UNUSED_MASK, Item, Skip, Source
from shardkit.text import counted, lines
from shardkit.workers.pool import WorkerPool

_KEYED_BY_POSITION = ("arrays", "python")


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
    """

    def __init__(
        self,
        context: BuildContext,
        source: Source,
        origin: Mapping[str, Any],
        base: Manifest | None = None,
        splits: Collection[Manifest] = (),
    ) -> None:
        self._context, self._source, self._origin, self._base = context, source, origin, base
        self._options, self._is_first = with_options_of(origin, context.options), not splits
        self.store = context.dest.folder.child(origin["split"])
        self.labels = Relabelling(source, base, splits, self.store.location)
        self.settings = ResizeSettings(
            self._options, context.opened.landmark, restart_mcus_of(origin), TYPED_FIELDS in origin
        )
        self._index = Index(self.store, base) if base else None
        self._keys = KeyTable(self._index) if self._index else None
        self._fingerprints = np.zeros(0, "<u8")
        self._old_skips = read_skips(self.store) if base else []
        if base:
            self._fingerprints = read_fingerprints(self.store, base.file(FINGERPRINTS_NAME))
        # Without a filter, the workers can read the source themselves.
        self.filter = ItemFilter(self._sift) if base or not self.labels.keeps_numbers else None
        self.resized = Resized(excused=frozenset(self._old_skips))
        self._deep_before = deep_pictures_of(origin)  # these vouch for a dark one
        self._expected = expected_entries(source)
        self._room_checked = not context.dest.path  # a bucket does not fill

    def run(self, replacing: Sequence[str] = ()) -> Manifest:
        """Returns the base if nothing is new. The splits `replacing` go once this one is ready."""
        dest, resized = self._context.dest, self.resized
        work = dest.workspace.work_on(self._origin["split"], resumable=self._source.repeatable)
        if self._source.repeatable and not self._base:
            dest.clear(work.split)  # an attempt may have died while publishing
        self.resize(work, watch=lambda: self._watch(work))
        self._check_result(work)
        if self._base and not resized.samples:
            work.discard()
            return self._base
        manifest, names = self._write_side_files(work, *self.write_shards(work))
        for split in replacing:
            dest.clear(split)
        dest.publish(work, names, manifest)
        work.discard()
        self._warn_of(manifest)
        return manifest

    @property
    def changed(self) -> list[str]:
        """The keys that the base has with other content."""
        return sorted(set(self.resized.notes.changed))

    @contextlib.contextmanager
    def sifted(self) -> Iterator[Source]:
        """The source, as `filter` leaves it."""
        if not self.filter:
            yield self._source
            return
        label = f"Comparing {self._origin['split']}".rstrip()
        with self._context.progress.bar(label, self._expected, " files") as bar:
            parts = [FilteredPart(part, self.filter, bar.update) for part in self._source.parts]
            yield dataclasses.replace(self._source, parts=parts)

    def resize(self, work: SplitWork, watch: Callable[[], None] = lambda: None) -> None:
        context = self._context
        with context.opened.at_rest(context.dest.workspace), self.sifted() as source:
            resize(source, self.settings, self.resized, work, context.pool, context.progress, watch)

    def gather(self, work: SplitWork, plan: Sequence[PlannedShard]) -> list[Shard]:
        context, parallel = self._context, self._options.workers_read
        return gather(self.resized.runs, plan, work, context.pool, context.progress, parallel)

    def write_shards(self, work: SplitWork) -> tuple[Manifest, list[Shard]]:
        """The new shards, the index and the original sizes: all that the manifest vouches for."""
        base, notes = self._base, self.resized.notes
        self._check_annotations(notes)
        classes, labels = self.labels.labels.finish(notes.label_names, notes.top_label)
        box_classes, box_labels = self.labels.boxes.finish(notes.box_names, notes.top_box_label)
        images, fields = split_fields(base.fields, base.origin) if base else ([], [])
        labelled = bool(classes or notes.top_label >= 0 or (base and "cls" in base.fields))
        fields, origin = sorted({*fields, *notes.fields}), dict(self._origin)
        appends = len(base.earlier) + 1 if base else 0
        if TYPED_FIELDS in origin or not self._options.repair:  # else it is padded as it was
            origin = with_padding(origin, appends, fields, notes.fields, self.resized.samples)
        schema = Schema(padded_fields(origin, appends, fields), labelled, labels, box_labels)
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
            box_classes=list(box_classes) if BOXES in notes.annotations else [],
            earlier=earlier,
        )
        return manifest, new

    def _write_side_files(
        self, work: SplitWork, manifest: Manifest, new: list[Shard]
    ) -> tuple[Manifest, list[str]]:
        """Those that a dataset is whole without. Returns the names of all files to publish."""
        tables = [INDEX_NAME, SIZES_NAME, FINGERPRINTS_NAME]
        noted = self.resized.notes.fingerprints
        write_fingerprints(work.folder, manifest.file(FINGERPRINTS_NAME), noted, self._fingerprints)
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
        if deep := self._deep_before + deep_pictures(self.resized.notes.warnings):
            origin[DEEP_PICTURES] = deep
        return dataclasses.replace(manifest, skipped=len(skips), origin=origin), names

    def _sift(self, item: Item) -> Item | None:
        """None for a sample that is there, and a KnownItem unless its fingerprint tells."""
        item = self.labels.item(item)
        if not (stored := self._keys and self._keys.with_key(item.name)):
            return item
        mark, known = fingerprint(item), self.labels.as_stored(item)
        candidates = [each for each in stored if each.label == known.label]
        place = self._fingerprints.searchsorted(np.uint64(mark))
        if candidates and self._fingerprints[place : place + 1].tolist() == [mark]:
            return None
        return KnownItem.of(known, candidates, mark)

    def _watch(self, work: SplitWork) -> None:
        """After each run. The room is judged once, by the first results."""
        resized, expected = self.resized, self._expected
        self._check_findings(unanimous=ENOUGH_TO_TELL)
        if expected is not None or self._options.max_errors is not None:
            self._check_errors(work, expected or 0)
        if resized.samples and not self._room_checked:
            self._room_checked, filter = True, self.filter
            if expected:
                share = (resized.entries + (filter.dropped if filter else 0)) / expected
            else:
                read = resized.notes.source_bytes + (filter.dropped_bytes if filter else 0)
                share = read / max(1, sum(part.size for part in self._source.parts))
            warn_if_short_of_room(resized, share, work.folder, self._context.dest.location)

    def _check_findings(self, unanimous: int | None) -> None:
        found, samples = self.resized.notes.warnings, self.resized.samples
        samples += self._base.samples if self._base else 0
        stop_if_wrong(found, samples, unanimous=unanimous, sound_deep=self._deep_before)
        check_field_names(self.resized.notes.fields)
        # Where the source has splits of its own, the key tells where a sample once came from.
        if not self._origin["split"] and self._options.split_column != "none":
            check_one_split(self.resized.notes.splits)

    def _check_errors(self, work: SplitWork, files: int) -> None:
        if not (problem := too_many_errors(self.resized.bad, files, self._options.max_errors)):
            return
        outcome = "Nothing was added."
        if self._is_first and self._source.repeatable:  # otherwise, a dataset may lie there
            write_skips(work.folder, in_order(self.resized.notes.skips))
            self._context.dest.publish(work, [SKIPPED_NAME])
            outcome = (
                f"{self.store.describe(SKIPPED_NAME)} lists them. With a higher --max-errors, the "
                "same command carries on from the finished work."
            )
        raise ShardkitError(lines(*problem, outcome))

    def _check_result(self, work: SplitWork) -> None:
        resized, base, where, changed = self.resized, self._base, self.store.location, self.changed
        if not (resized.samples or base):
            self._context.dest.workspace.end()  # there is nothing to carry on from
            title = self._context.opened.title + (work.split and f"/{work.split}")
            title = title if self._source.repeatable else "The samples"
            problem = f"{title}: There is no readable image to pack."
            raise ShardkitError(lines(problem, *examples(resized.notes.skips)))
        self._check_findings(unanimous=None)
        self._check_errors(work, resized.samples + len(resized.bad))
        if resized.bad and not resized.samples:
            warn(lines(f"{where}: no new file could be packed.", *examples(resized.bad)))
        # Of a second collection whose keys also count from 0, only a tail would be added.
        by_position = self._context.opened.kind in _KEYED_BY_POSITION
        if base and by_position and len(changed) == base.samples and all(map(str.isdigit, changed)):
            raise UsageError(
                f"The samples' keys are their positions, and {where} has others under all of them, "
                "so nothing was added. Pack them from Python with a `key` each, or give the old "
                "samples followed by the new."
            )
        if changed:
            warn(
                f"{where} has {counted(len(changed), 'key')} with other content than the source's, "
                f"such as {changed[0]!r}, and keeps what it has. New samples need names of their "
                "own. To replace old ones, pack again with --overwrite."
            )

    def _check_annotations(self, notes: Notes) -> None:
        if self._base and sorted(notes.annotations) != self._base.annotations:
            had, has = (
                " and ".join(sorted(each)) or "neither"
                for each in (self._base.annotations, notes.annotations)
            )
            raise UsageError(
                f"Of masks and boxes, {self.store.location} has {had}, and the new samples have "
                f"{has}. Give them the same, or pack them apart."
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
        skips = self.resized.notes.skips
        # A mask is not named as its sample is. One that is still unused has been met again.
        left = {skip.name for skip in self._old_skips if skip.reason != UNUSED_MASK}
        left.difference_update(skip.name for skip in skips)
        for part in work.index_parts(new) if left else ():
            places = part.records[["name_offset", "name_size"]].tolist()
            names = (part.names[at : at + size] for at, size in places)
            left.difference_update(name.decode(errors="surrogateescape") for name in names)
        return skips + [skip for skip in self._old_skips if skip.name in left]
