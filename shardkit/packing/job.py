"""A whole pack: choose the workers, open the source, and give each split what DEST still needs."""

import contextlib
import dataclasses
import itertools
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkit.errors import DataError, ShardkitError, ShardkitWarning, UsageError, warn
from shardkit.format.index import Index
from shardkit.format.manifest import JOINED_APPENDS, TYPED_FIELDS, Manifest
from shardkit.format.record import ENTRY_BYTES, SIZES_NAME
from shardkit.packing import stamps
from shardkit.packing.build import FOLDER_KINDS, Build, BuildContext
from shardkit.packing.destination import Destination, Staged, Target
from shardkit.packing.dry_run import DryRun, foresee, foresee_addition, summary
from shardkit.packing.findings import WouldBeWrong
from shardkit.packing.labels import shared_classes, with_classes_of
from shardkit.packing.opening import AnySource, OpenSource
from shardkit.packing.options import PackOptions
from shardkit.packing.origin import (
    JPEG_GIVEN,
    LABELS_GIVEN,
    REENCODED_PICTURES,
    count_in,
    note_on_version,
    origin_of,
    with_late_options,
    with_markers_of,
)
from shardkit.packing.repair import Repair
from shardkit.packing.siblings import (
    Siblings,
    agreeing,
    check_classes,
    check_names_are_vouched_for,
    find_siblings,
    warn_of_untrained_classes,
)
from shardkit.packing.sizing import Sizing
from shardkit.packing.workspace import APPENDED_TO
from shardkit.progress import Progress
from shardkit.sources.base import Detected, Source, digest
from shardkit.sources.rules.sanity import warn_of_odd_labels
from shardkit.storage import Folder, StorageOptions
from shardkit.storage.machine import usable_cores
from shardkit.text import lines
from shardkit.workers.pool import InProcessPool, WorkerPool
from shardkit.workers.ray_pool import RayPool

# Work, in bytes of source, that one core does in about the time that Ray takes to start twice.
_SMALL_JOB = 400 << 20
_BYTES_PER_ENTRY = 16 << 10  # what a file costs however small it is
_TAKE_LABELS = (*FOLDER_KINDS, "arrays")  # kinds of source


@dataclass(frozen=True)
class PackedDataset:
    """What became of one split.

    Attributes:
        split: Its name, or "" for a source without splits.
        status: "packed", "already packed", "appended", "nothing new", "repaired" or "sound".
        skipped: The number of lines in skipped.jsonl.
        left_out: How many of those are not bad files, such as files that are not images.
        resumed: How many samples an earlier attempt had finished.
        repaired: The files that were rebuilt.
        added: How many samples an append added.
        changed: Always empty, as a changed sample stops an append.
        reencoded: How many unresized pictures a JPEG could not keep exactly: CMYK or PNG, say.
    """

    path: str
    split: str
    status: str
    samples: int
    classes: int
    shards: int
    bytes: int
    skipped: int
    left_out: int
    resumed: int = 0
    repaired: tuple[str, ...] = ()
    added: int = 0
    changed: tuple[str, ...] = ()
    reencoded: int = 0
    has_images: bool = True


@dataclass(frozen=True)
class PackResult:
    """What `pack` made or found.

    Example:
        result = shardkit.pack("photos", "out")
        print(result.samples, [dataset.path for dataset in result.datasets])
    """

    kind: str  # of the source
    datasets: list[PackedDataset]  # one for each split
    workers: int  # Ray's; 0 if it did not run
    seconds: float
    preview: DryRun | None = None  # of a dry run, which has no `datasets`

    @property
    def samples(self) -> int:
        return sum(dataset.samples for dataset in self.datasets)

    @property
    def skipped(self) -> int:
        return sum(dataset.skipped for dataset in self.datasets)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        summed = ("samples", "shards", "bytes", "skipped", "left_out")
        totals = {name: sum(getattr(each, name) for each in self.datasets) for name in summed}
        whole = {**totals, **dataclasses.asdict(self)}
        preview = whole.pop("preview")
        return {"dry_run": True, **preview} if preview else whole


def run_job(
    source: AnySource,
    dest: Destination,
    options: PackOptions,
    sizing: Sizing,
    progress: Progress,
    storage: StorageOptions,
    target: Target | None,
) -> PackResult:
    """`target` is given for an append or a repair that finds datasets in DEST."""
    started = time.monotonic()
    replaces = target or options.overwrite or options.repair or options.dry_run
    if not (replaces or isinstance(source, str | os.PathLike)):
        dest.check_free()  # before a sample is taken, which may not come again

    def open_job(pool: WorkerPool) -> _PackJob:
        opened = OpenSource(source, dest, options, sizing, storage, target)
        if not (pool.is_parallel or options.dry_run) and _is_worth_ray(opened.detected):
            pool = pool_for(options, usable_cores())
        root = target.dest if target else dest
        return _PackJob(BuildContext(opened, root, options, pool, progress), target)

    if options.dry_run:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ShardkitWarning)
            found = open_job(InProcessPool()).dry_run()
        for each in caught:
            warnings.warn(each.message, stacklevel=1)
        found = dataclasses.replace(found, warnings=[str(each.message) for each in caught])
        return PackResult(found.kind, [], 0, round(time.monotonic() - started, 2), found)
    with contextlib.closing(pool_for(options, 0)) as pool:
        if isinstance(pool, RayPool) and not options.ray_address:
            pool.launch()  # listing the source leaves the other cores idle
        job = open_job(pool)
        datasets, opened, pool = job.run(), job.context.opened, job.context.pool
    workers = pool.workers if pool.used and pool.is_parallel else 0
    return PackResult(opened.kind, datasets, workers, round(time.monotonic() - started, 2))


def pool_for(options: PackOptions, useful_workers: int) -> WorkerPool:
    """The pool that the options ask for, or else one of so many workers."""
    if options.workers or options.ray_address:
        return RayPool(options.workers, options.ray_address)
    if options.workers is None and useful_workers > 1:
        return RayPool(useful_workers, None)
    return InProcessPool()


class _PackJob:
    def __init__(self, context: BuildContext, target: Target | None) -> None:
        self.context, self._target = context, target
        self._dest, self._options, opened = context.dest, context.options, context.opened
        self._sources = target.sources(opened.detected) if target else dict(opened.detected.splits)
        notes = {TYPED_FIELDS: True} if opened.options.typed_cells else {}
        if JPEG_GIVEN in target.model.origin if target else self._options.format == "jpeg":
            notes[JPEG_GIVEN] = True
        self._sizing = opened.sizing
        self._origins = {
            split: origin_of(split, source, opened.kind, self._sizing.options_for(split)) | notes
            for split, source in self._sources.items()
        }
        self._datasets: dict[str, Manifest] = {}  # those that are whole, by split
        self._staged: dict[str, Staged] = {}  # those of them that are not published yet
        self._replaced: list[str] = []  # the splits that go when those are
        self._before: dict[str, Manifest] = {}  # those that an append found
        self._siblings: Siblings = {}
        self._appending = bool(target and self._options.append)
        self._resumable = all(source.repeatable for source in self._sources.values())

    def dry_run(self) -> DryRun:
        if self._target and self._appending:
            self._find_datasets(self._target)
        self._warn_of_listed_labels()
        self._siblings = self._find_siblings()
        builds = {split: self._build(split) for split in self._sources}
        sources, additions = dict(self._sources), []
        for split, build in builds.items() if self._datasets else ():
            sources[split], addition = foresee_addition(build)
            additions.append(addition)
        detected = dataclasses.replace(self.context.opened.detected, splits=sources)
        settings = {split: build.settings for split, build in builds.items()}
        return foresee(detected, settings, additions)

    def run(self) -> list[PackedDataset]:
        dest, options = self._dest, self._options
        told = summary(self.context.opened.detected, self._sizing)
        self.context.progress.say(lines(*told.split("\n")))
        listed = self._warn_of_listed_labels()
        dest.occupied(self._sources)  # refuse someone else's folder before making a lock in it
        self._siblings = self._find_siblings()
        changing = self._target or options.overwrite or options.repair or dest.workspace.exists()
        if self._resumable and not changing:
            finished = dest.finished(self._description())
            if len(finished) == len(self._sources):  # DEST may well be read-only by now
                self._datasets = finished
                return [self._finish(split) for split in finished]
        with dest.claimed(), contextlib.closing(self.context.pool):
            if self._target:
                self._find_datasets(self._target)
            if options.repair and self._sources.keys() <= self._datasets.keys():
                return [self._finish(split) for split in self._sources]  # unfinished work can stay
            self._begin()
            try:
                results = [self._finish(split) for split in self._sources]
                if self._appending:
                    self._share_classes()
                self._publish()
            except BaseException as error:
                useless = (WouldBeWrong, UsageError) if self._appending else WouldBeWrong
                if not self._resumable or isinstance(error, useless):
                    dest.workspace.end()  # there is nothing to carry on from
                raise
            if "" in self._sources:
                dest.update_folder_above()
            dest.workspace.end()
        for result in results if not self._target else ():
            stamps.keep(*self._stamp(result.split))
        if not listed:
            self._warn_of_packed_labels(results)
        # A split may have gained classes from a later one.
        classes = {split: len(manifest.classes) for split, manifest in self._datasets.items()}
        return [dataclasses.replace(each, classes=classes[each.split]) for each in results]

    def _description(self) -> dict[str, dict]:
        """What unfinished work depends on, besides the contents, which it notes itself."""
        job = {split: self._origins[split] for split in self._sources}
        if self._siblings:  # runs hold the labels that these gave them
            lists = digest((each.classes, each.box_classes) for each in self._siblings.values())
            job = {split: origin | {"siblings": lists} for split, origin in job.items()}
        if self._appending:
            # What is new, and how it is labelled, depends on every dataset here.
            onto = [[each.index.sha256, len(each.classes)] for each in self._datasets.values()]
            return {split: origin | {APPENDED_TO: onto} for split, origin in job.items()}
        return job

    def _begin(self) -> None:
        """Carry on with unfinished work, or begin."""
        dest, job, overwrite = self._dest, self._description(), self._options.overwrite
        if self._target:
            if dest.workspace.job() != job or not self._resumable:
                dest.workspace.begin(job)
        elif self._resumable:
            self._datasets, self._replaced = dest.begin(job, overwrite)
            if overwrite and any(map(self._difference, self._datasets)):
                self._datasets, self._replaced = {}, dest.begin_replacing(job)
        else:
            self._replaced = dest.begin_once(job, overwrite)

    def _publish(self) -> None:
        """All splits together, so that a refusal of one leaves none in DEST."""
        if not (staged := list(self._staged.values())):
            return
        self._siblings = self._find_siblings()  # one may have been packed meanwhile
        for each in staged:
            manifest = each.manifest
            self._check_siblings(each.work.split, manifest.classes, manifest.box_classes)
        self._dest.publish(staged, self._replaced)
        for each in staged:
            each.work.discard()
            if self._siblings and not self._target:
                index = Index(self._dest.folder.child(split := each.work.split), each.manifest)
                warn_of_untrained_classes(index, self._sources[split].classes or (), self._siblings)

    def _find_siblings(self) -> Siblings:
        """Those that will stay. Splits that already disagree do not hinder an append."""
        own = [*self._sources, *(self._target.manifests if self._target else ())]
        if self._options.overwrite and not self._options.dry_run and any(own):
            own += self._dest.occupied(own)
        found = find_siblings(self._dest.folder, own)
        for manifest in self._target.manifests.values() if self._target else ():
            found = agreeing(found, manifest)
        return found

    def _check_siblings(self, split: str, classes: Sequence[str], boxes: Sequence[str]) -> None:
        where = self._dest.folder.child(split).location
        check_classes(where, classes, boxes, self._siblings)
        if not (self._target or self._options.classes):
            check_names_are_vouched_for(where, classes, self._siblings)

    def _find_datasets(self, target: Target) -> None:
        """Those to append to or to repair. Another pack may have finished since they were seen."""
        dest, options, found = self._dest, self._options, self._dest.datasets()
        if not found or ("" in found) != ("" in target.manifests):
            raise ShardkitError(f"{dest.location} has just been replaced. Run the command again.")
        for split in [split for split in self._sources if split not in found]:
            # It may have been packed by a command of its own.
            if manifest := dest.packed(split, resuming=options.append or dest.workspace.has(split)):
                found[split] = manifest
        self._datasets = found
        there = {split: source for split, source in self._sources.items() if split in found}
        if options.append:
            self._before = dict(found)
            for split, source in there.items():
                _check_labels(self.context, source, found[split])
        elif not there:
            raise UsageError(f"{dest.location} has none of the source's splits. Check SOURCE.")
        elif any(found[s].origin.get("source") != each.fingerprint for s, each in there.items()):
            # The source has changed, so its other splits may be new rather than lost.
            for split in sorted(self._sources.keys() - there):
                warn(f"{dest.location} has no split {split!r} to repair. --append packs it.")
            self._sources = there
        else:  # a lost split is to have the bytes that it had
            model = found[next(iter(there))].origin
            self._origins = {s: with_markers_of(model, each) for s, each in self._origins.items()}

    def _finish(self, split: str) -> PackedDataset:
        old = self._datasets.get(split)
        if old and self._options.repair:
            names = tuple(Repair(self.context, self._sources[split], old).run())
            return self._report(old, "repaired" if names else "sound", repaired=names)
        if old and not self._target:
            result = self._as_it_is(old)
            if not self._options.overwrite and (difference := self._difference(split)):
                raise ShardkitError(
                    f"{result.path} holds a dataset that was made differently: the source has "
                    f"changed ({difference}). Undo that, choose another destination, or add "
                    f"--overwrite to replace it.{note_on_version(old.origin)}"
                )
            return result
        build = self._build(split)
        if staged := build.run():
            self._staged[split], self._datasets[split] = staged, staged.manifest
        manifest = self._datasets[split]
        resized, status = build.resized, "packed"
        if old:
            status = "appended" if resized.samples else "nothing new"
        added = resized.samples if self._appending else 0
        return self._report(manifest, status, added=added, resumed=resized.resumed)

    def _build(self, split: str) -> Build:
        source, datasets = self._sources[split], self._datasets
        before = itertools.takewhile(split.__ne__, self._sources)
        named = (name for name in before if name in datasets and datasets[name].classes)
        places: Sequence[str] = ()
        if (first := next(named, None)) is not None and self._appending:
            places = self._sources[first].classes or datasets[first].classes
        elif first is not None:
            source = with_classes_of(datasets[first], source)
        base, splits = datasets.get(split), datasets.values() if self._target else ()
        if base:
            origin = with_late_options(base.origin, self._options)
            origin[JOINED_APPENDS] = base.joined_appends
        else:
            origin = self._origins[split] | self._sizing.notes(split, self._siblings)
        others, siblings = self._others(split), self._siblings.values()
        build = Build(self.context, source, origin, base, splits, others, places, siblings)
        if not base:
            self._check_siblings(split, build.labels.labels.classes, build.labels.boxes.classes)
        return build

    def _others(self, split: str) -> Iterator[Index]:
        """The splits whose pictures an append must not take in, however they were packed."""
        dest = self._dest.folder
        yield from (Index(dest.child(s), each) for s, each in self._before.items() if s != split)
        for where, each in self._siblings.items() if self._appending else ():
            if "options" in each.origin and (above := dest if split else dest.parent()):
                yield Index(above.child(where.rpartition("/")[2]), each)

    def _stamp(self, split: str) -> tuple[Folder, bytes]:
        stamp = stamps.stamp_for(self.context.opened, self._sources[split], self._datasets[split])
        return self._dest.folder.child(split), stamp

    def _difference(self, split: str) -> str | None:
        """How the source differs from the finished dataset, though its listing does not."""
        if stamps.has(*self._stamp(split)):
            return None
        if not (difference := self._build(split).difference()):
            stamps.keep(*self._stamp(split))
        return difference

    def _share_classes(self) -> None:
        """A split that gained no sample gains the others' new classes all the same."""
        for split, old in self._datasets.items():
            classes, box_classes = shared_classes(old, self._datasets.values())
            classes, box_classes = old.classes and classes, old.box_classes and box_classes
            if (classes, box_classes) != (old.classes, old.box_classes):
                new = dataclasses.replace(old, classes=classes, box_classes=box_classes)
                staged = self._staged.get(split) or Staged(
                    old, self._dest.workspace.work_on(split, resumable=False)
                )
                self._staged[split] = dataclasses.replace(staged, manifest=new)
                self._datasets[split] = new

    def _as_it_is(self, manifest: Manifest) -> PackedDataset:
        """A finished dataset, if its files are all there. `--repair` reads them too."""
        store = self._dest.folder.child(manifest.origin["split"])
        try:
            Index(store, manifest)
            whole = all(store.size(shard.name) == shard.size for shard in manifest.shards)
            if manifest.original_sizes:
                whole &= store.size(manifest.file(SIZES_NAME)) == manifest.samples * ENTRY_BYTES
        except (OSError, DataError):
            whole = False
        if not whole:
            raise DataError(
                f"{store.location} was packed already, but files of it are missing or cut short. "
                "Add --repair to rebuild them."
            )
        check_classes(store.location, manifest.classes, manifest.box_classes, self._siblings)
        return self._report(manifest, "already packed")

    def _report(self, manifest: Manifest, status: str, **more: Any) -> PackedDataset:
        split = manifest.origin["split"]
        path = self._dest.folder.child(split).location
        counts = manifest.samples, len(manifest.classes), len(manifest.shards), manifest.size
        skips = manifest.skipped, manifest.origin.get("left_out", 0)
        reencoded = count_in(manifest.origin, REENCODED_PICTURES)
        more |= {"reencoded": reencoded, "has_images": manifest.has_images}
        return PackedDataset(path, split, status, *counts, *skips, **more)

    def _warn_of_listed_labels(self) -> bool:
        """Warn of labels that are rarely meant. False if only reading tells them."""
        sources = self._sources.values()
        counts = [source.label_counts for source in sources if source.label_counts is not None]
        if listed := len(counts) == len(sources):
            self._warn_of_labels(
                counts, next((each.classes for each in sources if each.classes), ())
            )
        return listed

    def _warn_of_packed_labels(self, results: Iterable[PackedDataset]) -> None:
        """The same warnings, from the samples that are new in DEST."""
        counts, classes = [], list[str]()
        for result in results:
            index = Index(self._dest.folder.child(result.split), self._datasets[result.split])
            counts.append(index.label_counts(result.samples - result.added if self._target else 0))
            classes = max(classes, index.manifest.classes, key=len)
        self._warn_of_labels(counts, classes)

    def _warn_of_labels(self, counts: Sequence[Mapping[int, int]], classes: Sequence[str]) -> None:
        """A dataset vouches for a source that has mostly its classes, or only one more."""
        known: set[int | str] = set()
        for split, each in self._target.manifests.items() if self._target else ():
            numbered = self._appending and "cls" in each.fields and not each.classes
            store = self._dest.folder.child(split)
            known.update(Index(store, each).label_counts() if numbered else each.classes)
        labels = {label for each in counts for label in each if label >= 0}
        used = {classes[label] if label < len(classes) else label for label in labels}
        vouched = known and len(used - known) <= max(1, len(used & known))
        if not (vouched or self._options.repair):
            opened = self.context.opened
            warn_of_odd_labels(counts, classes, opened.kind, opened.options, opened.title)


def _check_labels(context: BuildContext, source: Source, base: Manifest) -> None:
    """Before any work, as an append cannot be taken back."""
    options, store = context.options, context.dest.folder.child(base.origin["split"])
    given = options.labels or options.boxes  # COCO's JSON may be either
    if base.origin.get(LABELS_GIVEN) and context.opened.kind in _TAKE_LABELS and not given:
        raise UsageError(
            f"{store.location} was packed with --labels, which chose its samples. Give it again, "
            "with rows for the images to add."
        )
    unlabelled = not source.labels_from and options.label_column != "none"
    if unlabelled and max(Index(store, base).label_counts()) >= 0:  # a test split may have none
        raise UsageError(
            "The dataset has labels, and the source has none. Give the folder that holds the class "
            "folders, or pass --label-column none to add samples without labels."
        )


def _is_worth_ray(detected: Detected) -> bool:
    parts = [part for source in detected.splits.values() for part in source.parts]
    work = sum(part.size + (part.count or 0) * _BYTES_PER_ENTRY for part in parts)
    return work >= _SMALL_JOB or any(part.count is None and not part.portable for part in parts)
