"""`shardkit index`: an index and a manifest beside WebDataset tars, which stay as they are.

The tars are scanned in parallel. The manifest is published last, after the index and the skips.
"""

import collections
import contextlib
import fnmatch
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, ShardkitWarning, UsageError
from shardkit.format.index import INDEX_NAME
from shardkit.format.manifest import (
    MANIFEST_NAME,
    SKIPPED_NAME,
    Manifest,
    NoDataset,
    Shard,
    read_manifest,
)
from shardkit.format.record import RECORD
from shardkit.format.shard import ShardIndex, write_index
from shardkit.format.tar import BLOCK
from shardkit.packing.index_scan import Scanned, ScanOptions, ScanTask
from shardkit.packing.limits import allowed_errors, examples, write_skips
from shardkit.progress import Progress
from shardkit.sources.base import Skip
from shardkit.sources.class_lists import read_classes
from shardkit.sources.names import TAR_SUFFIXES, is_clutter
from shardkit.sources.volumes.tar import is_compressed
from shardkit.storage import Folder, LocalStore, StorageOptions, open_store
from shardkit.storage.machine import usable_cores
from shardkit.text import lines
from shardkit.workers.pool import InProcessPool, WorkerPool
from shardkit.workers.ray_pool import RayPool

_SMALL_JOB = 1 << 30  # one core scans this much in about the time that Ray takes to start twice


@dataclass(frozen=True)
class IndexOptions:
    output: str | None = None
    classes: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    max_errors: int | None = None
    workers: int | None = None
    ray_address: str | None = None
    overwrite: bool = False
    storage_options: StorageOptions = None


def index_tars(source: str, options: IndexOptions, progress: Progress) -> dict[str, Any]:
    """Returns what `--json` prints."""
    started = time.monotonic()
    try:
        tars = _Tars.find(source, options.storage_options)
        output = tars.folder if options.output is None else open_store(options.output)
        if options.output is not None:
            tars.check_links(output)
        _check_output(output, options.overwrite)
        with tempfile.TemporaryDirectory(prefix="shardkit-") as spool:
            job = _Indexing(tars, options, Path(spool))
            job.scan(progress)
            manifest = job.publish(output)
    except OSError as error:
        if isinstance(error, ShardkitError):
            raise
        where = f" ({error.filename})" if error.filename else ""
        raise ShardkitError(
            f"Cannot index {open_store(source).location}: {error.strerror or error}{where}. If "
            "the folder is read-only, --output puts the index in another."
        ) from error
    return {
        "path": output.location,
        "samples": manifest.samples,
        "shards": len(manifest.shards),
        "bytes": manifest.size,
        "skipped": manifest.skipped,
        "seconds": round(time.monotonic() - started, 2),
    }


class _Indexing:
    def __init__(self, tars: "_Tars", options: IndexOptions, spool: Path) -> None:
        self._tars, self._options, self._spool = tars, options, spool
        self._classes: list[str] = read_classes(options.classes)
        if getattr(self._classes, "first", 0):
            raise UsageError(
                f"{options.classes} counts from 1, and tars that stay as they are cannot be "
                "renumbered. Use `shardkit pack`, or give --classes a line for the label 0."
            )
        self._shards: dict[str, Shard] = {}
        self._fields: set[str] = set()
        self._skips: dict[str, list[Skip]] = {}
        self._labels: collections.Counter[int] = collections.Counter()
        self._like_neighbours = 0

    def scan(self, progress: Progress) -> None:
        options, sizes = self._options, self._tars.sizes
        labels = {name: label for label, name in enumerate(self._classes)}
        scanning = ScanOptions(
            options.image_column, options.label_column, labels, len(self._classes)
        )
        tasks = (ScanTask(self._tars.folder, name, size, scanning) for name, size in sizes.items())
        total, done = sum(sizes.values()), 0
        with contextlib.closing(self._pool()) as pool, progress.bar("Indexing", total, "B") as bar:
            for task, scanned in pool.run(tasks):
                self._keep(scanned)
                bar.update(task.size)
                done += task.size
                self._check_errors(max(done, 1) / max(total, 1))
        if not self._shards:
            raise ShardkitError(
                lines(
                    f"There is no good sample in {self._tars.folder.location}.", *self._examples()
                )
            )

    def publish(self, output: Folder) -> Manifest:
        shards = [self._shards[name] for name in self._tars.sizes if name in self._shards]
        skips = list(self._in_order())
        _check_output(output, self._options.overwrite)  # hours may have passed
        for name in (MANIFEST_NAME, SKIPPED_NAME):
            output.remove(name)
        if self._options.output is not None:
            for shard in shards:
                self._tars.link(shard.name, output)
        with output.writing(INDEX_NAME) as file:
            summary = write_index(file, shards, map(self._part, shards))
        if skips:
            write_skips(output, skips)
        columns = {name: getattr(self._options, name) for name in ("image_column", "label_column")}
        fields, shuffled = sorted(self._fields), self._looks_shuffled()
        manifest = Manifest(
            shards, summary, self._classes, fields, shuffled, len(skips), {"indexed": columns}
        )
        with output.writing(MANIFEST_NAME) as file:
            file.write(manifest.encode())
        return manifest

    def _pool(self) -> WorkerPool:
        options, sizes = self._options, self._tars.sizes
        if options.workers or options.ray_address:
            return RayPool(options.workers, options.ray_address)
        workers = min(usable_cores(), len(sizes))
        if options.workers == 0 or workers == 1 or sum(sizes.values()) < _SMALL_JOB:
            return InProcessPool()
        return RayPool(workers, None)

    def _keep(self, scanned: Scanned) -> None:
        shard, labels = scanned.shard, scanned.index.records["label"]
        self._skips[shard.name] = scanned.skips
        if scanned.damage:
            where = self._tars.folder.describe(shard.name)
            warnings.warn(f"{where} is damaged: {scanned.damage}.", ShardkitWarning, stacklevel=1)
        if shard.samples:
            self._shards[shard.name] = shard
            self._fields |= scanned.fields
            self._labels.update(labels.tolist())
            self._like_neighbours += int((labels[1:] == labels[:-1]).sum())
            part = scanned.index.records.tobytes() + scanned.index.names
            (self._spool / shard.name).write_bytes(part)

    def _part(self, shard: Shard) -> ShardIndex:
        data = (self._spool / shard.name).read_bytes()
        records = np.frombuffer(data, RECORD, shard.samples)
        return ShardIndex(records, data[records.nbytes :])

    def _check_errors(self, share_done: float) -> None:
        """The default limit is a share of all samples, judged by those met so far."""
        errors = sum(map(len, self._skips.values()))
        met = errors + sum(shard.samples for shard in self._shards.values())
        limit = allowed_errors(self._options.max_errors, int(met / share_done))
        if errors > limit:
            raise ShardkitError(
                lines(
                    f"{errors:,} samples are bad, and --max-errors allows {limit:,}. Nothing was "
                    "written.",
                    *self._examples(),
                )
            )

    def _looks_shuffled(self) -> bool:
        """Unless neighbours share a label far more often than chance would have it."""
        samples = self._labels.total()
        chance = sum((count / samples) ** 2 for count in self._labels.values())
        return self._like_neighbours <= (samples - len(self._shards)) * (1 + chance) / 2

    def _in_order(self) -> Iterator[Skip]:
        for name in self._tars.sizes:
            yield from self._skips.get(name, ())

    def _examples(self) -> list[str]:
        return examples(self._in_order())


def _check_output(output: Folder, overwrite: bool) -> None:
    """Only what an earlier `shardkit index` wrote is ever replaced."""
    elsewhere = "--output puts the index in another folder."
    try:
        manifest = read_manifest(output)
    except NoDataset:
        if found := sorted({INDEX_NAME, SKIPPED_NAME} & output.entries().keys()):
            if overwrite:
                return
            raise ShardkitError(
                f"{output.describe(found[0])} is in the way. If an interrupted `shardkit index` "
                f"left it, add --overwrite. Otherwise, {elsewhere}"
            ) from None
        return
    except DataError as error:
        raise ShardkitError(
            f"{str(error).removesuffix(' Restore it, or pack again.')} Remove it if an earlier "
            f"`shardkit index` wrote it. Otherwise, {elsewhere}"
        ) from None
    if "indexed" not in manifest.origin:
        raise ShardkitError(f"{output.location} was made by `shardkit pack`, and has its index.")
    if not overwrite:
        raise ShardkitError(
            f"{output.location} is indexed already. --overwrite indexes it anew, and {elsewhere}"
        )


@dataclass(frozen=True)
class _Tars:
    folder: Folder
    sizes: dict[str, int]  # by name, in order

    @classmethod
    def find(cls, source: str, storage_options: StorageOptions) -> "_Tars":
        """`source` is a folder, or ends in a tar's name, a glob or braces."""
        folder, pattern = open_store(source, storage_options), "*"
        above, slash, last = source.rpartition("/")
        if not os.path.isdir(source) and (last.endswith(TAR_SUFFIXES) or set(last) & set("*?[{")):
            folder, pattern = open_store(above + slash or ".", storage_options), last
        entries = folder.entries()
        sizes = {
            name: size
            for name in _matching(pattern, sorted(entries), folder)
            if name.lower().endswith(TAR_SUFFIXES) and not is_clutter(name)
            if (size := entries[name]) is not None
        }
        if not sizes:
            inside = [name for name, size in entries.items() if size is None]
            raise ShardkitError(
                f"There is no tar in {folder.location}. Check the path"
                + (", or index each folder in it by itself." if inside else ".")
            )
        tars = cls(folder, sizes)
        tars._check()
        return tars

    def check_links(self, output: Folder) -> None:
        if not (isinstance(self.folder, LocalStore) and isinstance(output, LocalStore)):
            raise UsageError("--output holds links to the tars, so both must be on a local disk.")
        for name in self.sizes:
            link, target = output.describe(name), self.folder.describe(name)
            if os.path.lexists(link) and os.path.realpath(link) != os.path.realpath(target):
                raise ShardkitError(f"{link} is another file. Give --output a new folder.")

    def link(self, name: str, output: Folder) -> None:
        """Relative, so that both folders can move together."""
        os.makedirs(output.location, exist_ok=True)
        if not os.path.lexists(output.describe(name)):
            folders = map(os.path.realpath, (self.folder.location, output.location))
            os.symlink(os.path.join(os.path.relpath(*folders), name), output.describe(name))

    def _check(self) -> None:
        first = next(iter(self.sizes))
        head = bytes(self.folder.read(first, 0, min(BLOCK, self.sizes[first])))
        for name in self.sizes:
            where = self.folder.describe(name)
            if not name.lower().endswith(".tar") or is_compressed(head):
                raise ShardkitError(
                    f"{where} is compressed, so it cannot be read from the middle. Decompress it, "
                    "or use `shardkit pack`."
                )
            if set(name) & set("\\:"):
                raise ShardkitError(f"A shard's name cannot hold : or \\. Rename {where}.")


def _matching(pattern: str, names: list[str], folder: Folder) -> list[str]:
    from braceexpand import braceexpand

    try:
        pieces = list(braceexpand(pattern))
    except ValueError:
        raise UsageError("The braces in the pattern do not match. Correct them.") from None
    known, found = set(names), []
    for piece in pieces:
        matches = [piece] if piece in known else fnmatch.filter(names, piece)
        if not matches and piece != "*":
            raise ShardkitError(f"There is no file {folder.describe(piece)}. Check the pattern.")
        found += matches
    return found
