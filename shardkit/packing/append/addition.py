"""One split's append, as files in the workspace."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from shardkit.errors import ShardkitError, UsageError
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
from shardkit.format.manifest import SKIPPED_NAME, Earlier, Manifest, Shard, name_after
from shardkit.format.original_sizes import SIZES_NAME, write_sizes
from shardkit.format.shard import ShardIndex, stored_part, write_index
from shardkit.packing.append.classes import ClassLists, Renumbering
from shardkit.packing.append.recheck import CHANGED, split_fields
from shardkit.packing.append.sifting import KnownSamples, sifted
from shardkit.packing.append.target import GROWN
from shardkit.packing.fingerprints import FINGERPRINTS_NAME, write_fingerprints
from shardkit.packing.gather import ShardPlan, plan_shards
from shardkit.packing.limits import allowed_errors, list_skips
from shardkit.packing.resize import expected_entries
from shardkit.packing.runs import Resized
from shardkit.packing.stages import Stages
from shardkit.packing.workspace import SplitWork
from shardkit.sources.base import UNUSED_MASK, Item, Skip, Source, warn
from shardkit.text import lines


class Addition:
    """`old` is the dataset, or None for a split that DEST does not have yet.

    `origin` is the dataset's own, or the new split's.
    """

    def __init__(
        self,
        source: Source,
        origin: dict[str, Any],
        old: Manifest | None,
        classes: ClassLists,
        work: SplitWork,
        stages: Stages,
    ) -> None:
        self._source, self._old, self._work, self._stages = source, old, work, stages
        self._origin, self._store = origin, stages.dest.folder.child(work.split)
        self._appends = len(old.earlier) + 1 if old else 0
        self._labels = Renumbering(source, classes, self._store.location)
        self._index = Index(self._store, old) if old else None
        self._known = KnownSamples(self._index) if self._index else None
        self._old_images, self._old_fields = (
            split_fields(old.fields, old.origin) if old else ([], [])
        )
        self._old_skips = self._read_skips()
        self._new: list[Shard] = []
        self.resized = Resized()
        self.names: list[str] = []  # of the files to publish

    def resize(self) -> None:
        stages, total = self._stages, expected_entries(self._source)
        with stages.progress.bar(self._work.label("Comparing"), total, " files") as bar:
            source = sifted(self._source, self._sift, bar.update)
            self.resized = stages.resize(source, self._origin, self._work)

    @property
    def changed(self) -> list[str]:
        return sorted({skip.name for skip in self.resized.notes.skips if skip.reason == CHANGED})

    def check_errors(self) -> None:
        """A source that is appended again brings its old bad files again, and those are let be."""
        skips = {*self.resized.notes.skips} - {*self._old_skips}
        bad = sorted(f"  {skip.name}: {skip.reason}" for skip in skips if skip.error)
        limit = allowed_errors(self._stages.options.max_errors, self.resized.samples + len(bad))
        if len(bad) > limit:
            problem = f"{len(bad):,} files could not be packed, and --max-errors allows {limit:,}."
            raise ShardkitError(lines(problem, *bad[:3], "Nothing was added."))
        if bad and not self.resized.samples:
            warn(lines(f"{self._store.location}: no new file could be packed.", *bad[:3]))

    def write_shards(self) -> Manifest:
        """With the index and the original sizes."""
        old, work, notes = self._old, self._work, self.resized.notes
        plan = self._plan()
        before = list(old.shards) if old else []
        new = self._stages.gather(self.resized, plan, range(len(before), len(plan.counts)), work)
        self._new = new
        index_name, sizes_name = (name_after(self._appends, n) for n in (INDEX_NAME, SIZES_NAME))
        with work.folder.writing(index_name) as file:
            parts = itertools.chain(self._old_parts(), work.index_parts(new))
            index = write_index(file, before + new, parts)
        with work.folder.writing(sizes_name) as file:
            stored = (
                self._index.original_sizes(*ends) for ends in self._old_ranges() if self._index
            )
            added = (part.original_sizes for part in work.index_parts(new))
            sizes = write_sizes(file, index.sha256, itertools.chain(stored, added))
        self.names += [*(shard.name for shard in new), index_name, sizes_name]
        members = plan.members
        images = sorted({*notes.extensions, *self._old_images})
        return Manifest(
            before + new,
            index,
            members.labelling.classes,
            [*images, *["cls"] * members.labelled, *members.fields],
            self._stages.options.shuffle,
            0,
            self._origin | {GROWN: True},
            sizes,
            sorted(notes.annotations),
            members.box_labelling.classes,
            [*old.earlier, Earlier(len(before), old.index, old.fields, old.original_sizes)]
            if old
            else [],
        )

    def write_notes(self, manifest: Manifest) -> Manifest:
        """The files that a dataset is whole without."""
        work, notes = self._work, self.resized.notes
        if FIELD in manifest.fields:
            self.names.append(manifest.file(COLUMNS_NAME))
            with work.folder.writing(self.names[-1]) as file:
                added = (part.columns for part in work.index_parts(self._new))
                columns = itertools.chain(self._old_columns(), added)
                write_columns(file, manifest.index.sha256, columns)
        self.names.append(manifest.file(FINGERPRINTS_NAME))
        earlier = [self._known.fingerprints] if self._known else []
        write_fingerprints(work.folder, self.names[-1], notes.fingerprints, earlier)
        skips = self._skips()
        if not list_skips(skips, work) and self._old_skips:
            work.folder.put(SKIPPED_NAME, b"")
        self.names += [SKIPPED_NAME] * bool(skips or self._old_skips)
        origin = manifest.origin | {"left_out": sum(not skip.error for skip in skips)}
        return dataclasses.replace(manifest, skipped=len(skips), origin=origin)

    def _sift(self, item: Item) -> list[Item | Skip]:
        return self._known.sift(item, self._labels) if self._known else [self._labels.item(item)]

    def _plan(self) -> ShardPlan:
        """Of the whole dataset, whose old shards take nothing from the runs."""
        old, notes = self._old, self.resized.notes
        if old and sorted(notes.annotations) != old.annotations:
            had, has = (
                " and ".join(sorted(each)) or "neither"
                for each in (old.annotations, notes.annotations)
            )
            raise UsageError(
                f"Of masks and boxes, {self._store.location} has {had}, and the new samples have "
                f"{has}. Give them the same, or pack them apart."
            )
        classes = self._labels.final(notes.label_names, notes.box_names)
        notes.fields.update(self._old_fields)
        # Names beside bare numbers are for `plan_shards` to refuse.
        bare = notes.top_label >= 0 and not self._source.classes
        bare_boxes = notes.top_box_label >= 0 and not self._source.box_classes
        source = dataclasses.replace(
            self._source,
            classes=None if bare else classes.labels,
            box_classes=None if bare_boxes else classes.boxes,
        )
        plan = plan_shards(source, self.resized, None, self._stages.options.shard_size)
        if not old:
            return plan
        labelled = plan.members.labelled or "cls" in old.fields
        members = dataclasses.replace(plan.members, labelled=labelled)
        counts = old.table.samples.tolist()
        return ShardPlan([0] * len(counts) + plan.first_keys, counts + plan.counts, members)

    def _old_ranges(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self._index.shard_starts.tolist() if self._index else ())

    def _old_parts(self) -> Iterator[ShardIndex]:
        return (stored_part(self._index, *ends) for ends in self._old_ranges() if self._index)

    def _old_columns(self) -> Iterator[ShardColumns]:
        """An earlier version wrote no file of them, so its shards are read once."""
        if not self._index:
            return
        old = self._index.manifest
        if FIELD not in old.fields:
            yield from itertools.repeat({}, len(old.shards))
            return
        try:
            (file := ColumnFile(self._store, old)).check()
        except (FileNotFoundError, DamagedColumns):
            with self._stages.progress.bar("Reading columns", old.size, "B") as bar:
                yield from scan_columns(self._index, bar.update)
        else:
            yield from map(file.stored, range(len(old.shards)))

    def _read_skips(self) -> list[Skip]:
        skips = []
        with contextlib.suppress(FileNotFoundError):
            for line in self._store.get(SKIPPED_NAME).splitlines() if self._old else ():
                with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    skips.append(
                        Skip(str(entry["name"]), str(entry["reason"]), bool(entry["error"]))
                    )
        return skips

    def _skips(self) -> list[Skip]:
        """The new ones, and the old ones that have neither been met again nor been mended."""
        skips = [skip for skip in self.resized.notes.skips if skip.reason != CHANGED]
        # A mask is not named as its sample is. One that is still unused has been met again.
        gone = {skip.name for skip in self._old_skips if skip.reason != UNUSED_MASK}
        left = gone - {skip.name for skip in skips}
        for part in self._work.index_parts(self._new) if left else ():
            places = part.records[["name_offset", "name_size"]].tolist()
            names = (part.names[at : at + size] for at, size in places)
            left.difference_update(name.decode(errors="surrogateescape") for name in names)
        return skips + [skip for skip in self._old_skips if skip.name in left]
