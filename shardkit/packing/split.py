"""One split, from its source to a published dataset."""

from collections.abc import Sequence
from typing import Any

from shardkit.format.columns import COLUMNS_NAME, FIELD, write_columns
from shardkit.format.index import INDEX_NAME
from shardkit.format.manifest import Manifest
from shardkit.format.original_sizes import SIZES_NAME, write_sizes
from shardkit.format.shard import write_index
from shardkit.packing.annotate import describe_doubts
from shardkit.packing.fingerprints import FINGERPRINTS_NAME, write_fingerprints
from shardkit.packing.gather import plan_shards
from shardkit.packing.limits import ResizeLimits, list_skips
from shardkit.packing.opening import OpenSource
from shardkit.packing.result import PackedDataset, report
from shardkit.packing.stages import Stages
from shardkit.sources.base import warn


def pack_split(
    origin: dict[str, Any],
    opened: OpenSource,
    stages: Stages,
    classes: list[str] | None = None,
    replacing: Sequence[str] = (),
) -> tuple[Manifest, PackedDataset]:
    """`classes` are an earlier split's. The splits `replacing` go once this one is ready."""
    split = origin["split"]
    dest, options, source = stages.dest, stages.options, opened.splits[split]
    work = dest.workspace.work_on(split, resumable=source.repeatable)
    if source.repeatable:
        dest.clear(split)  # an attempt may have died while publishing

    limits = ResizeLimits(dest, work, source, options.max_errors)
    with opened.at_rest(dest.workspace):
        resized = stages.resize(source, origin, work, watch=limits.watch)
    title = opened.title + (split and f"/{split}")
    limits.check_result(resized, title if source.repeatable else "The samples")

    plan = plan_shards(source, resized, classes, options.shard_size)
    shards = stages.gather(resized, plan, range(len(plan.counts)), work)

    notes, members = resized.notes, plan.members
    with work.folder.writing(INDEX_NAME) as file:
        index = write_index(file, shards, work.index_parts(shards))
    with work.folder.writing(SIZES_NAME) as file:
        originals = (part.original_sizes for part in work.index_parts(shards))
        sizes = write_sizes(file, index.sha256, originals)
    write_fingerprints(work.folder, FINGERPRINTS_NAME, notes.fingerprints)
    names = [*(shard.name for shard in shards), INDEX_NAME, *list_skips(notes.skips, work)]
    names += SIZES_NAME, FINGERPRINTS_NAME
    if FIELD in members.fields:
        with work.folder.writing(COLUMNS_NAME) as file:
            write_columns(file, index.sha256, (part.columns for part in work.index_parts(shards)))
        names.append(COLUMNS_NAME)
    origin = origin | {
        "left_out": len(notes.skips) - resized.errors,
        # For --repair. In hexadecimal, as many JSON readers round large numbers.
        "first_keys": [f"{key:x}" for key in plan.first_keys],
    }
    manifest = Manifest(
        shards,
        index,
        members.labelling.classes,
        [*sorted(notes.extensions), *["cls"] * members.labelled, *members.fields],
        options.shuffle,
        len(notes.skips),
        origin,
        sizes,
        sorted(notes.annotations),
        members.box_labelling.classes,
    )

    for old in replacing:
        dest.clear(old)
    dest.publish(work, names, manifest)
    work.discard()
    for message in describe_doubts(notes.doubts):
        warn(message)
    return manifest, report(dest, manifest, "packed", resumed=resized.resumed)
