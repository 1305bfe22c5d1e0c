"""A whole pack: choose the workers, open the source, and give each split what DEST still needs."""

import contextlib
import dataclasses
import time
import warnings

from shardkit.errors import DataError, ShardkitWarning
from shardkit.format.index import Index
from shardkit.format.manifest import Manifest
from shardkit.format.original_sizes import ENTRY_BYTES, SIZES_NAME
from shardkit.packing.append import Target, grow, rehearse
from shardkit.packing.destination import Destination
from shardkit.packing.opening import AnySource, OpenSource
from shardkit.packing.options import PackOptions, with_markers_of
from shardkit.packing.preview import AdditionPreview, PackPreview, preview, summary
from shardkit.packing.repair import repair_split
from shardkit.packing.result import PackedDataset, PackResult, report
from shardkit.packing.split import pack_split
from shardkit.packing.stages import Stages
from shardkit.packing.workspace import Job
from shardkit.progress import Progress
from shardkit.sources.base import Detected
from shardkit.storage import StorageOptions
from shardkit.storage.machine import usable_cores
from shardkit.text import lines
from shardkit.workers.pool import InProcessPool, WorkerPool
from shardkit.workers.ray_pool import RayPool

# Work, in bytes of source, that one core does in about the time that Ray takes to start twice.
_SMALL_JOB = 400 << 20
_BYTES_PER_ENTRY = 16 << 10  # what a file costs however small it is


def run_job(
    source: AnySource,
    dest: Destination,
    options: PackOptions,
    progress: Progress,
    storage: StorageOptions,
    target: Target | None,
) -> PackResult:
    """`target` is given for an append, and for the repair of datasets that have had one."""
    started = time.monotonic()
    if options.dry_run:
        found = _dry_run(source, dest, options, progress, storage, target)
        return PackResult(found.kind, [], 0, round(time.monotonic() - started, 2), found)
    pool: WorkerPool = InProcessPool()
    try:
        if options.workers or options.ray_address:
            pool = ray = RayPool(options.workers, options.ray_address)
            if not options.ray_address:
                ray.launch()  # listing the source leaves the other cores idle
        opened = OpenSource(source, dest, options, storage)
        if options.workers is None and not options.ray_address and _is_worth_ray(opened.detected):
            pool = RayPool(usable_cores(), None)
        progress.say(lines(*summary(opened.detected).split("\n")))
        stages = Stages(target.dest if target else dest, options, pool, progress, opened.landmark)
        datasets = grow(target, opened, stages) if target else _pack_all(opened, stages)
    finally:
        pool.close()
    workers = pool.workers if pool.used and pool.is_parallel else 0
    return PackResult(opened.kind, datasets, workers, round(time.monotonic() - started, 2))


def _pack_all(opened: OpenSource, stages: Stages) -> list[PackedDataset]:
    dest, options = stages.dest, stages.options
    doubted = opened.doubt_listing()
    job = {name: opened.origins[name] | {"stamp": s.stamp} for name, s in opened.splits.items()}
    dest.occupied(job)  # refuse someone else's folder before making a lock in it
    if not all(source.repeatable for source in opened.splits.values()):
        return [_pack_once(job, opened, stages)]
    if not (options.overwrite or options.repair or dest.workspace.exists()):
        finished = dest.finished(job)
        if len(finished) == len(job):  # DEST may well be read-only by now
            return [_as_it_is(dest, manifest) for manifest in finished.values()]
    with dest.claimed(), contextlib.closing(stages.pool):
        job = _as_begun(job, dest.workspace.job() or {})
        finished = dest.begin(job, options.overwrite)
        datasets, classes = [], None
        for split, source in opened.splits.items():
            if not (manifest := finished.get(split)):
                origin = with_markers_of(job[split], opened.origins[split])
                manifest, dataset = pack_split(origin, opened, stages, classes)
            elif options.repair:
                dataset = repair_split(source, manifest, stages)
            else:
                dataset = _as_it_is(dest, manifest)
            classes = classes or manifest.classes or None
            datasets.append(dataset)
        dest.workspace.end()
    if not doubted:
        opened.doubt_packed()
    return datasets


def _as_begun(job: Job, unfinished: Job) -> Job:
    """Work that differs only in its restart markers is finished as it was begun."""
    alike = {split: with_markers_of(unfinished.get(split, {}), job[split]) for split in job}
    return unfinished if alike == unfinished else job


def _pack_once(job: Job, opened: OpenSource, stages: Stages) -> PackedDataset:
    """Nothing is kept to carry on from, and an old dataset stays until the new one is ready."""
    dest = stages.dest
    with dest.claimed(), contextlib.closing(stages.pool):
        old = dest.begin_once(job, stages.options.overwrite)
        try:
            _, dataset = pack_split(opened.origins[""], opened, stages, replacing=old)
        finally:
            dest.workspace.end()
    opened.doubt_packed()
    return dataset


def _dry_run(
    source: AnySource,
    dest: Destination,
    options: PackOptions,
    progress: Progress,
    storage: StorageOptions,
    target: Target | None,
) -> PackPreview:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardkitWarning)
        opened = OpenSource(source, dest, options, storage)
        detected, additions = opened.detected, list[AdditionPreview]()
        if target and options.append:
            detected, additions = rehearse(target, detected, options, progress)
        else:
            opened.doubt_listing()
    for each in caught:
        warnings.warn(each.message, stacklevel=1)
    found = preview(detected, options, [str(each.message) for each in caught])
    return dataclasses.replace(found, additions=additions)


def _as_it_is(dest: Destination, manifest: Manifest) -> PackedDataset:
    """A finished dataset, if its files are all there. `--repair` reads them too."""
    store = dest.folder.child(manifest.origin["split"])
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
    return report(dest, manifest, "already packed")


def _is_worth_ray(detected: Detected) -> bool:
    parts = [part for source in detected.splits.values() for part in source.parts]
    work = sum(part.size + (part.count or 0) * _BYTES_PER_ENTRY for part in parts)
    open_ended = any(part.count is None and not part.portable for part in parts)
    return (work >= _SMALL_JOB or open_ended) and usable_cores() > 1
