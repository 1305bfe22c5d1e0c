"""What a dataset holds, from its manifest and index, and for arrays from its first sample."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import DataError
from shardkit.format.annotations import BOXES, MASK
from shardkit.format.arrays import is_array_member, name_of, outlines
from shardkit.format.index import Index
from shardkit.format.manifest import SKIPPED_NAME
from shardkit.format.record import MAX_SIDE, NO_LABEL

_RECORDS_PER_READ = 1 << 16
_MOST_RECORDS = 10_000_000  # about a second from memory, and four from a hard disk
_MOST_SKIP_BYTES = 1 << 20
_SKIPS_SHOWN = 10


def summarise(index: Index, exact: bool = False) -> dict[str, Any]:
    """What `info --json` prints. Unless `exact`, a very large index is read in part.

    `id` is the index's SHA-256, `counted` the samples that the class counts cover, and `appends`
    the number of samples that each append added.
    """
    manifest = index.manifest
    labels: Counter[int] = Counter()
    sides = {name: np.zeros(MAX_SIDE + 1, np.int64) for name in ("width", "height")}
    image_bytes = 0
    for records in _records(index, exact):
        found, counts = np.unique(records["label"], return_counts=True)
        labels.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        for name, histogram in sides.items():
            histogram += np.bincount(records[name], minlength=len(histogram))
        image_bytes += int(records["image_size"].sum())
    counted, unlabelled = labels.total(), labels.pop(NO_LABEL, 0)
    names, images = dict(enumerate(manifest.classes)), manifest.index
    return {
        "path": index.store.location,
        "format_version": manifest.version,
        "id": images.sha256,
        "samples": index.samples,
        "counted": counted,
        "bytes": manifest.size,
        "classes": manifest.classes,
        "labels": [
            {"label": label, "name": names.get(label), "samples": labels[label]}
            for label in sorted({*names, *labels})
        ],
        "unlabelled": unlabelled,
        "images": manifest.has_images,
        "arrays": _arrays(index),
        "width": _spread(images.min_width, sides["width"], images.max_width),
        "height": _spread(images.min_height, sides["height"], images.max_height),
        "pixels": vars(pixels) if (pixels := manifest.native_pixels) else None,
        "mean_image_bytes": image_bytes / counted,
        "shards": [
            {"name": shard.name, "samples": shard.samples, "bytes": shard.size}
            for shard in manifest.shards
        ],
        "appends": np.diff([*manifest.earlier_samples.values(), index.samples]).tolist(),
        "fields": manifest.fields,
        "masks": MASK in manifest.annotations,
        "paired": [dataclasses.asdict(each) for each in manifest.paired],
        "boxes": BOXES in manifest.annotations,
        "box_classes": manifest.box_classes,
        "original_sizes": bool(manifest.original_sizes),
        "training_size": manifest.training_size or None,
        "shuffled": manifest.shuffled,
        "options": manifest.options,
        "skipped": manifest.skipped,
        "skipped_examples": _skips(index) if manifest.skipped else [],
    }


def _arrays(index: Index) -> dict[str, str | None]:
    """By name: the type and shape in the first sample, if that has it and can be read."""
    members = index.manifest.fields[bool(index.manifest.native_pixels) :]  # less the image
    names = [name_of(member) for member in members if is_array_member(member)]
    try:
        first = outlines(index.fields(0)) if names else {}
    except DataError:
        first = {}
    return {name: first.get(name) for name in names}


def _records(index: Index, exact: bool) -> Iterator[np.ndarray]:
    stride = 1 if exact else -(-index.samples // _MOST_RECORDS)
    for block in range(0, index.samples, _RECORDS_PER_READ * stride):
        for _, start, stop in index.by_shard(block, min(block + _RECORDS_PER_READ, index.samples)):
            yield index.records(start, stop)


def _spread(least: int, histogram: np.ndarray, most: int) -> dict[str, int]:
    below = np.cumsum(histogram)
    return {"min": least, "median": int(below.searchsorted(below[-1] / 2)), "max": most}


def _skips(index: Index) -> list[dict[str, str]]:
    """The list is only a note for people, so a dataset is whole without it."""
    try:
        size = min(index.store.size(SKIPPED_NAME), _MOST_SKIP_BYTES)
        lines = index.store.read(SKIPPED_NAME, 0, size).splitlines()[:_SKIPS_SHOWN]
        entries = [json.loads(line) for line in lines]
        return [{key: str(entry[key]) for key in ("name", "reason")} for entry in entries]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
