"""The second stage: the shards are planned, and each takes its slice of every run.

Many small slices are avoided by merging runs first, so the reads grow with the dataset's size, and
not with shards times runs.
"""

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format import tar
from shardkit.format.annotations import BOXES, number_box_labels
from shardkit.format.manifest import Manifest, Shard
from shardkit.format.record import NO_LABEL
from shardkit.format.shard import ShardIndex, ShardWriter
from shardkit.imaging.native import crc32
from shardkit.packing.fields import padded_fields
from shardkit.packing.runs import (
    DamagedRun,
    Notes,
    PackedSample,
    Resized,
    Run,
    Slice,
    decode_sample,
    merged,
    write_run,
)
from shardkit.packing.transcode import EXTENSIONS
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import digest
from shardkit.sources.keys import CommonFolder, key_of
from shardkit.storage import Folder, page_cache
from shardkit.workers.pool import WorkerPool

FAN_IN = 32  # runs in one merge
FEW_READS = 4096  # half a minute of seeking
_WORTHWHILE_READ = 1 << 20  # about as long as a seek
_FLUSH_BYTES = 32 << 20
_TASKS_ON_ONE_DISK = 4
LABEL_BYTES = 2 * tar.BLOCK


@dataclass(frozen=True)
class Schema:
    """What every sample of a shard has besides its image."""

    fields: list[str]
    labelled: bool
    labels: Mapping[str, int] = field(default_factory=dict)  # for those that are still names
    box_labels: Mapping[str, int] = field(default_factory=dict)
    folder: CommonFolder = None  # where the keys of absolute names start

    def write(self, writer: ShardWriter, sample: PackedSample) -> None:
        name, label, image, own = sample
        fields = {**dict.fromkeys(self.fields, b""), **own}
        if self.box_labels:
            fields[BOXES] = number_box_labels(fields[BOXES], self.box_labels)
        label = self.labels[label] if isinstance(label, str) else label
        number = NO_LABEL if label is None else label
        key = name if self.folder is None else key_of(name, self.folder)
        writer.add(key, image, number if self.labelled else None, fields)


@dataclass(frozen=True)
class PlannedShard:
    """All that decides a shard's contents, besides the runs."""

    name: str
    first: int  # the number of its first sample
    first_key: int
    last_key: int
    schema: Schema


def schemas_of(manifest: Manifest) -> list[Schema]:
    """Of the first pack and of each append, which may bring fields that those before it lack."""
    origin = manifest.origin
    return [
        Schema(padded_fields(origin, appends, split_fields(fields, manifest)[1]), "cls" in fields)
        for appends, fields in enumerate([*(e.fields for e in manifest.earlier), manifest.fields])
    ]


def split_fields(fields: list[str], manifest: Manifest) -> tuple[list[str], list[str]]:
    """A manifest's fields: the images' extensions, and those besides the label."""
    count = 1
    if "cls" in fields:
        count = fields.index("cls")
    elif not manifest.pixels and manifest.options.get("kind") == "python":
        # Only joined datasets bring several formats.
        count = len(list(itertools.takewhile(lambda name: name in EXTENSIONS.values(), fields)))
    return fields[:count], [name for name in fields[count:] if name != "cls"]


def plan_shards(
    resized: Resized, schema: Schema, shard_size: int, after: Sequence[Shard]
) -> list[PlannedShard]:
    """The shards that follow those of the base."""
    keys = np.concatenate([run.table["key"] for run in resized.runs])
    sizes = np.concatenate([run.table["payload"] for run in resized.runs], dtype=np.int64)
    sizes += tar.BLOCK * (1 + len(schema.fields)) + LABEL_BYTES * schema.labelled
    padded = set(schema.fields)
    rare = sum(count for name, count in resized.notes.fields.items() if name not in padded)
    sizes += tar.BLOCK * rare // len(sizes)  # their headers, as if evenly spread
    first_keys, counts = cut_shards(keys, sizes, shard_size)
    firsts = itertools.accumulate(counts[:-1], initial=sum(shard.samples for shard in after))
    rows = zip(firsts, first_keys, [*first_keys[1:], 2**64], strict=True)
    return [
        PlannedShard(shard_name(number), first, key, next_key - 1, schema)
        for number, (first, key, next_key) in enumerate(rows, len(after))
    ]


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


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
    plan: Sequence[PlannedShard],
    work: SplitWork,
    pool: WorkerPool,
    progress: Progress,
    parallel_reads: bool,
) -> list[Shard]:
    """Have the planned shards in `work`. `runs` is updated as they are merged."""
    contents = sum(total for run in runs for total in run.notes.contents.values()) % 2**64
    found = work.shards(plan_digest := digest([_digest(plan), contents]))
    missing = [shard for shard in plan if shard.name not in found]
    at_once = None if parallel_reads else _TASKS_ON_ONE_DISK
    try:
        while _too_scattered(runs, len(missing)):
            runs[:] = _merge(runs, work, pool, progress, at_once)
        tasks, done = _gather_tasks(runs, missing, work.folder), len(plan) - len(missing)
        with progress.bar(work.label("Writing"), len(plan), " shards", done) as bar:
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
    return [found[shard.name] for shard in plan]


@dataclass(frozen=True)
class GatherTask:
    """Slices of runs to one shard."""

    shard: PlannedShard
    slices: list[Slice]
    folder: Folder

    def __call__(self) -> tuple[str, Shard, ShardIndex]:
        file_name = f"{secrets.token_hex(8)}.tar"  # another attempt at this task may still be alive
        with self.folder.writing(file_name) as file:
            writer, flushed = ShardWriter(file, self.shard.name, self.shard.first, crc32), 0
            for _, _, data in merged(self.folder, self.slices):
                if file.tell() > flushed + _FLUSH_BYTES:
                    # This sets the disk writing, so that little is left to wait for at the end,
                    # and frees what is written, which would push the runs out of the cache.
                    flushed += _FLUSH_BYTES
                    page_cache.evict(file.fileno(), 0, flushed)
                self.shard.schema.write(writer, decode_sample(data))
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
    runs: Sequence[Run], plan: Sequence[PlannedShard], folder: Folder
) -> Iterator[GatherTask]:
    first_keys = np.array([shard.first_key for shard in plan], np.uint64)
    last_keys = np.array([shard.last_key for shard in plan], np.uint64)
    cuts = []
    for run in runs:
        keys, sizes = run.table["key"], run.table["size"]
        starts, stops = keys.searchsorted(first_keys), keys.searchsorted(last_keys, "right")
        cuts.append((run, starts, stops, np.append(0, sizes.cumsum(dtype=np.int64))[starts]))
    for n, shard in enumerate(plan):
        slices = [
            Slice(run.name, int(offsets[n]), run.table[starts[n] : stops[n]])
            for run, starts, stops, offsets in cuts
            if starts[n] < stops[n]
        ]
        yield GatherTask(shard, slices, folder)


def _digest(plan: Sequence[PlannedShard]) -> str:
    schemas = {id(shard.schema): shard.schema for shard in plan}  # each once, as it may be large
    return digest([*((each.name, each.first, each.first_key) for each in plan), *schemas.values()])
