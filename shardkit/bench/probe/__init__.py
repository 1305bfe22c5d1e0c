"""Measures paths: `folder` and `dataset` have the probes, and `runner` runs each of them."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Sequence

from shardkit.bench.findings import BenchOptions, Findings
from shardkit.bench.probe.dataset import measure_dataset
from shardkit.bench.probe.eviction import why_not_cold
from shardkit.bench.probe.folder import measure_folder
from shardkit.bench.probe.listing import FolderListing, list_images
from shardkit.bench.probe.runner import ProbeRunner
from shardkit.bench.recipes.load import load_recipe
from shardkit.bench.recipes.recipe import Workload, workload
from shardkit.errors import ShardkitError
from shardkit.format.manifest import MANIFEST_NAME
from shardkit.format.sections import INDEX_NAME
from shardkit.reading.dataset import Dataset, index_of
from shardkit.storage import LocalStore, StorageOptions
from shardkit.storage.machine import usable_cores
from shardkit.storage.urls import is_url
from shardkit.text import printable

_REMOTE = "The data is remote, and the server's caches cannot be emptied from here."
_ROUGH_SECONDS = 0.2
_FAIR_SHARE, _BUSY_MACHINE_IDLE = 0.7, 0.1  # of all cores' time


def measure(
    paths: Sequence[str],
    options: BenchOptions,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> list[Findings]:
    """One after another, as they may share a disk. A wrong path or recipe fails before that."""
    subjects = [_open(path, options, storage_options) for path in paths]
    sizes = [
        index_of(each).manifest.index if isinstance(each, Dataset) else None for each in subjects
    ]
    recipe = None if options.recipe is None else load_recipe(options.recipe, None in sizes)
    workloads = [workload(recipe, images) for images in sizes]
    results = []
    for path, subject, work in zip(paths, subjects, workloads, strict=True):
        store = index_of(subject).store if isinstance(subject, Dataset) else LocalStore(path)
        local = isinstance(store, LocalStore)
        shown = path if local else store.location  # a URL may hold secrets
        if progress:
            print(f"Measuring {printable(shown)}", file=sys.stderr)
        runner = ProbeRunner(shown, options, progress)
        if isinstance(subject, Dataset):
            found = measure_dataset(subject, work, runner)
        else:
            found = measure_folder(subject, work, runner, estimate=not any(sizes))
        doubt = why_not_cold(found.storage, store.location) if local else _REMOTE
        found.cold = doubt is None
        found.notes = [*filter(None, [doubt]), *runner.notes, *_caveats(found, work)]
        results.append(found)
    return results


def _caveats(found: Findings, work: Workload) -> Iterator[str]:
    if work.not_native:
        yield f"A Reader has to run this recipe as a `transform`, in Python. {work.not_native}"
    if work.needs_crop:
        yield f"The recipe has no crop, so it follows RandomResizedCrop({work.crop.shape[0]})."
    if found.options.recipe and not found.recipe:
        yield (
            "The rates and the verdict of this folder are for a bare crop. To run on a folder, a "
            "recipe must be made of torchvision's, timm's or other steps that take a PIL image, "
            "and a standard one needs torchvision."
        )
    if found.storage.seconds < _ROUGH_SECONDS:
        yield "The reads took only a moment, so their rates are rough."
    decoding = found.decoding["cpu"]
    share, idle = decoding.cpu_seconds / decoding.seconds / usable_cores(), decoding.timeline.idle()
    if share < _FAIR_SHARE and idle is not None and idle < _BUSY_MACHINE_IDLE:
        yield (
            f"Other programs kept the machine busy: decoding had only {share:.0%} of the cores, so "
            "its rate is too low and the verdict may be wrong."
        )


def _open(
    path: str, options: BenchOptions, storage_options: StorageOptions
) -> Dataset | FolderListing:
    folder = os.path.expanduser(path)
    if is_url(path) or _is_dataset(folder):
        return Dataset(path, storage_options=storage_options)
    if not os.path.isdir(folder):
        cause = "it is not a folder" if os.path.exists(folder) else "it does not exist"
        raise ShardkitError(
            f"Cannot measure {path}: {cause}. Give a folder of images or a packed dataset."
        )
    if not os.access(folder, os.R_OK | os.X_OK):
        raise ShardkitError(f"Cannot measure {path}: it cannot be listed. Check its permissions.")
    seconds = math.inf if options.epochs else min(max(options.seconds / 2, 1), 5)
    listing = list_images(folder, seconds)
    if listing.files:
        return listing
    splits = [os.path.join(path, name) for name in sorted(os.listdir(folder))[:100]]
    if splits := [split for split in splits if _is_dataset(os.path.expanduser(split))]:
        raise ShardkitError(f"{path} holds datasets. Name one: {', '.join(splits)}.")
    raise ShardkitError(
        f"Found no images in {path}, and it is not a packed dataset. Give a folder of image "
        "files, or run `shardkit pack` on other sources first."
    )


def _is_dataset(folder: str) -> bool:
    """A folder of images may have a manifest.json of its own."""
    manifest = os.path.join(folder, MANIFEST_NAME)
    if not os.path.isfile(manifest):
        return False
    if os.path.exists(os.path.join(folder, INDEX_NAME)):
        return True
    with contextlib.suppress(OSError), open(manifest, "rb") as file:
        return b'"format": "shardkit"' in file.read(100)
    return False
