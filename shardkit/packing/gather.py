"""The second stage: the shards are planned, and each takes its slice of every run."""

import itertools
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format import tar
from shardkit.format.annotations import BOXES, number_box_labels
from shardkit.format.manifest import Shard
from shardkit.format.original_sizes import SIZES_NAME
from shardkit.format.record import NO_LABEL
from shardkit.format.shard import ShardIndex, ShardWriter
from shardkit.packing.destination import shard_name
from shardkit.packing.runs import (
    DamagedRun,
    Notes,
    Resized,
    Run,
    Slice,
    decode_sample,
    merged,
    write_run,
)
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import Source, digest
from shardkit.sources.labels import Labelling, number_box_names, number_seen
from shardkit.storage import Folder, page_cache
from shardkit.workers.pool import WorkerPool

FAN_IN = 32  # runs in one merge
FEW_READS = 4096  # half a minute of seeking
_WORTHWHILE_READ = 1 << 20  # about as long as a seek
_FLUSH_BYTES = 32 << 20
_TASKS_ON_ONE_DISK = 4
LABEL_BYTES = 2 * tar.BLOCK


@dataclass(frozen=True)
class Members:
    """What every sample of the dataset has besides its image."""

    labelling: Labelling
    labelled: bool
    fields: list[str]
    box_labelling: Labelling


@dataclass(frozen=True)
class ShardPlan:
    """All that decides the shards' contents, besides the runs."""

    first_keys: list[int]
    counts: list[int]
    members: Members

    def digest(self) -> str:
        labels = [self.members.labelled, *sorted(self.members.labelling.labels.items())]
        labels += sorted(self.members.box_labelling.labels.items())
        # Shards that an earlier version left unfinished come without their original sizes.
        return digest([*self.first_keys, *self.counts, *self.members.fields, *labels, SIZES_NAME])


def plan_shards(
    source: Source, resized: Resized, earlier_classes: list[str] | None, shard_size: int
) -> ShardPlan:
    """`earlier_classes` are those of an earlier split."""
    notes = resized.notes
    classes = earlier_classes if source.classes is None else source.classes
    if notes.label_names and notes.top_label >= 0 and classes is None:
        raise ShardkitError(
            f"Some labels are numbers, and some are names such as {min(notes.label_names)!r}. "
            "Give --classes a list in which the numbers are places."
        )
    labelling = number_seen(notes.label_names, classes)
    if labelling.classes and notes.top_label >= len(labelling.classes):
        raise ShardkitError(
            f"The source has the label {notes.top_label}, but the class list has only "
            f"{len(labelling.classes):,} names, which count from 0. Give --classes a full list."
        )
    labelled = max([notes.top_label, *labelling.labels.values()]) >= 0
    for member, count in notes.annotations.items():
        if count < resized.samples:
            raise ShardkitError(
                f"Only {count:,} of the {resized.samples:,} samples have a {member}. Pack those "
                "with one and those without apart."
            )
    members = Members(labelling, labelled, sorted(notes.fields), number_boxes(source, notes))
    keys = np.concatenate([run.table["key"] for run in resized.runs])
    sizes = np.concatenate([run.table["payload"] for run in resized.runs], dtype=np.int64)
    sizes += tar.BLOCK * (1 + len(members.fields)) + LABEL_BYTES * labelled
    return ShardPlan(*cut_shards(keys, sizes, shard_size), members)


def number_boxes(source: Source, notes: Notes) -> Labelling:
    """The box classes, and the labels of the names that are still to be numbered."""
    classes, names = list(source.box_classes or sorted(notes.box_names)), notes.box_names
    if names and notes.top_box_label >= 0 and not source.box_classes:
        raise ShardkitError(
            f"Some box labels are numbers, and some are names such as {min(names)!r}. Give "
            "--box-classes a list in which the numbers are places."
        )
    if classes and notes.top_box_label >= len(classes):
        raise ShardkitError(
            f"A box has the label {notes.top_box_label}, but there are only {len(classes):,} box "
            "classes, which count from 0. Give --box-classes a full list."
        )
    return Labelling(classes, number_box_names(names, classes, "The source"))


def cut_shards(keys: np.ndarray, sizes: np.ndarray, shard_size: int) -> tuple[list[int], list[int]]:
    """The first key and the sample count of each shard: the fewest even ones that will do."""
    order = keys.argsort()
    ends = sizes[order].astype(np.int64, copy=False)
    ends.cumsum(out=ends)
    total = int(ends[-1])
    count = -(-total // shard_size)
    goals = np.array([total * shard // count for shard in range(count)], np.int64)
    firsts = np.unique(ends.searchsorted(goals, "right"))  # a huge sample can span two goals
    return keys[order[firsts]].tolist(), np.diff(firsts, append=len(keys)).tolist()


def gather(
    runs: list[Run],
    plan: ShardPlan,
    wanted: Sequence[int],
    work: SplitWork,
    pool: WorkerPool,
    progress: Progress,
    parallel_reads: bool,
) -> list[Shard]:
    """Have the shards with these numbers in `work`. `runs` is updated as they are merged."""
    found = work.shards(plan_digest := plan.digest())
    missing = [number for number in wanted if shard_name(number) not in found]
    at_once = None if parallel_reads else _TASKS_ON_ONE_DISK
    try:
        while _too_scattered(runs, len(missing)):
            runs[:] = _merge(runs, work, pool, progress, at_once)
        tasks, done = _gather_tasks(runs, plan, missing, work.folder), len(wanted) - len(missing)
        with progress.bar(work.label("Writing"), len(wanted), " shards", done) as bar:
            for _, (file_name, shard, index) in pool.run(tasks, at_once=at_once):
                work.keep_shard(file_name, shard, index, plan_digest)
                found[shard.name] = shard
                bar.update()
    except DamagedRun as error:
        (name,) = error.args
        work.folder.remove(name)
        raise ShardkitError(
            f"The temporary file {work.folder.describe(name)} was damaged, perhaps by a power cut, "
            "and is now removed. The same command makes it again and carries on."
        ) from None
    return [found[shard_name(number)] for number in wanted]


@dataclass(frozen=True)
class GatherTask:
    """Slices of runs to one shard."""

    name: str
    first: int  # the number of its first sample
    slices: list[Slice]
    members: Members
    folder: Folder

    def __call__(self) -> tuple[str, Shard, ShardIndex]:
        labelling, blanks = self.members.labelling, dict.fromkeys(self.members.fields, b"")
        file_name = f"{secrets.token_hex(8)}.tar"  # another attempt at this task may still be alive
        with self.folder.writing(file_name) as file:
            writer, flushed = ShardWriter(file, self.name, self.first), 0
            for _, _, data in merged(self.folder, self.slices):
                if file.tell() > flushed + _FLUSH_BYTES:
                    # This sets the disk writing, so that little is left to wait for at the end,
                    # and frees what is written, which would push the runs out of the cache.
                    flushed += _FLUSH_BYTES
                    page_cache.evict(file.fileno(), 0, flushed)
                name, label, image, fields = decode_sample(data)
                if isinstance(label, str):
                    label = labelling.labels[label]
                if box_labels := self.members.box_labelling.labels:
                    fields[BOXES] = number_box_labels(fields[BOXES], box_labels)
                number = NO_LABEL if label is None else label
                writer.add(name, image, number if self.members.labelled else None, blanks | fields)
            shard, index = writer.finish()
        return file_name, shard, index


@dataclass(frozen=True)
class MergeTask:
    """Several runs to one."""

    runs: list[Run]
    folder: Folder

    def __call__(self) -> Run:
        notes = Notes()
        for run in self.runs:
            notes.add(run.notes)
        rows = merged(self.folder, [Slice(run.name, 0, run.table) for run in self.runs])
        # Durable, as its inputs are about to go.
        return write_run(self.folder, rows, notes, durable=True)


def _too_scattered(runs: Sequence[Run], shards: int) -> bool:
    """Whether gathering would take so many small reads that merging runs first is cheaper."""
    size = sum(int(run.table["size"].sum()) for run in runs)
    return len(runs) > FAN_IN and len(runs) * shards > max(FEW_READS, size // _WORTHWHILE_READ)


def _merge(
    runs: list[Run], work: SplitWork, pool: WorkerPool, progress: Progress, at_once: int | None
) -> list[Run]:
    """One pass, which leaves a 32nd as many runs."""
    groups, fewer = -(-len(runs) // FAN_IN), []
    tasks = (MergeTask(runs[group::groups], work.folder) for group in range(groups))
    with progress.bar(work.label("Merging"), sum(len(run.table) for run in runs), " images") as bar:
        for task, run in pool.run(tasks, at_once=at_once):
            work.check_lock()
            work.folder.each(work.folder.remove, [old.name for old in task.runs])
            fewer.append(run)
            bar.update(len(run.table))
    return fewer


def _gather_tasks(
    runs: Sequence[Run], plan: ShardPlan, wanted: Collection[int], folder: Folder
) -> Iterator[GatherTask]:
    first_keys = np.array(plan.first_keys, np.uint64)
    cuts, offsets = [], []
    for run in runs:
        cut = np.append(run.table["key"].searchsorted(first_keys), len(run.table))
        cuts.append(cut)
        offsets.append(np.append(0, run.table["size"].cumsum(dtype=np.int64))[cut])
    firsts = [0, *itertools.accumulate(plan.counts)]
    for shard in sorted(wanted):
        slices = [
            Slice(run.name, int(offset[shard]), run.table[cut[shard] : cut[shard + 1]])
            for run, cut, offset in zip(runs, cuts, offsets, strict=True)
            if cut[shard] < cut[shard + 1]
        ]
        yield GatherTask(shard_name(shard), firsts[shard], slices, plan.members, folder)
