"""`shardkit index`: an index and a manifest beside WebDataset tars, which stay as they are.

The tars are scanned in parallel. An earlier index stays until the new one is whole.
"""

import collections
import contextlib
import fnmatch
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, UsageError, warn
from shardkit.format.changing import INCOMPLETE_NAME
from shardkit.format.checking import raise_if_unavailable
from shardkit.format.classes import ClassTable
from shardkit.format.manifest import (
    MANIFEST_NAME,
    SKIPPED_NAME,
    Manifest,
    NoDataset,
    Shard,
    read_manifest,
    still_moving,
)
from shardkit.format.record import NO_LABEL, RECORD
from shardkit.format.sections import INDEX_NAME
from shardkit.format.shard import ShardIndex, write_index
from shardkit.format.tar import BLOCK
from shardkit.packing.findings import ENOUGH_TO_TELL, stop_if_wrong
from shardkit.packing.index_scan import Scanned, ScanTask
from shardkit.packing.job import pool_for
from shardkit.packing.limits import examples, too_many_errors, write_skips
from shardkit.packing.options import PackOptions
from shardkit.packing.publishing import Publisher, remedy_for
from shardkit.packing.room import Room
from shardkit.packing.runs import Notes
from shardkit.packing.siblings import check_classes, find_siblings
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import Skip, SourceOptions
from shardkit.sources.class_lists import read_classes
from shardkit.sources.names import TAR_SUFFIXES, any_split_in, is_clutter, split_order
from shardkit.sources.rules.sanity import warn_of_odd_labels
from shardkit.sources.volumes.tar import is_compressed
from shardkit.storage import Folder, LocalStore, StorageOptions, open_store
from shardkit.storage.machine import usable_cores
from shardkit.text import lines

_SMALL_JOB = 1 << 30  # one core scans this much in about the time that Ray takes to start twice


def index_tars(
    source: str,
    options: PackOptions,
    progress: Progress,
    output_folder: str | None = None,
    storage: StorageOptions = None,
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    started = time.monotonic()
    try:
        tars = _Tars.find(source, storage)
        output = tars.folder if output_folder is None else open_store(output_folder)
        if output is not tars.folder:
            tars.check_links(output)
        publisher = Publisher(output)
        if not publisher.workspace.exists():  # before making a lock in someone else's folder
            _check_output(output, options.overwrite)
        with publisher.locked(), tempfile.TemporaryDirectory(prefix="shardkit-") as spool:
            _check_output(output, options.overwrite)
            work = publisher.workspace.work_on("", resumable=False)
            job = _Indexing(tars, options, Path(spool))
            job.scan(progress, Room(work.folder, output.location))
            manifest = job.publish(output, publisher, work)
    except OSError as error:
        if isinstance(error, ShardkitError):
            raise
        where = f" ({error.filename})" if error.filename else ""
        remedy = "If the folder is read-only or full, --output puts the index in another."
        raise ShardkitError(
            f"Cannot index {open_store(source).location}: {error.strerror or error}{where}. "
            + (remedy_for(error) or remedy)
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
    def __init__(self, tars: "_Tars", options: PackOptions, spool: Path) -> None:
        self._tars, self._options, self._spool = tars, options, spool
        self._classes = read_classes(options.classes, options.encoding)
        if self._classes.first:
            raise UsageError(
                f"{options.classes} counts from 1, and tars that stay as they are cannot be "
                "renumbered. Use `shardkit pack`, or give --classes a line for the label 0."
            )
        self._shards: dict[str, Shard] = {}
        self._fields: set[str] = set()
        self._skips: dict[str, list[Skip]] = {}
        self._label_names: dict[str, list[str]] = {}  # of each shard
        self._labels: collections.Counter[int] = collections.Counter()
        self._top_label, self._like_neighbours = NO_LABEL, 0

    def scan(self, progress: Progress, room: Room) -> None:
        tars, options = self._tars, self._options
        total, done, good, bad = sum(tars.sizes.values()), 0, 0, list[Skip]()
        size = 0  # of the index so far
        notes = Notes()
        tasks = (
            ScanTask(tars.folder, *each, options, self._classes) for each in tars.sizes.items()
        )
        pool = pool_for(options, min(usable_cores(), len(tars.sizes)) if total >= _SMALL_JOB else 0)
        with contextlib.closing(pool), progress.bar("Indexing", total, "B") as bar:
            for task, scanned in pool.run(tasks):
                self._keep(scanned)
                bar.update(task.size)
                done, good = done + task.size, good + scanned.shard.samples
                bad += scanned.skips
                size += scanned.index.records.nbytes + len(scanned.index.names)
                if room.is_due(share := done / max(total, 1)):
                    room.check(size, share)
                notes.add(scanned.notes)
                stop_if_wrong(
                    notes.warnings, good, unanimous=ENOUGH_TO_TELL if done < total else None
                )
                expected = (good + len(bad)) * max(total, 1) // max(done, 1)
                if problem := too_many_errors(
                    bad, expected, options.max_errors, midway=done < total
                ):
                    raise ShardkitError(lines(*problem, "Nothing was written."))
        if not good:
            problem = [f"There is no good sample in {tars.folder.location}.", *examples(bad)]
            raise ShardkitError(lines(*problem))
        asked = options.label_column
        labelled = self._top_label >= 0 or any(self._label_names.values())
        if asked not in (None, "none") and not labelled:
            raise UsageError(
                f"No sample in {tars.folder.location} has a label in {asked!r}. "
                "Check --label-column."
            )

    def publish(self, output: Folder, publisher: Publisher, work: SplitWork) -> Manifest:
        tars, options = self._tars, self._options
        shards = [self._shards[name] for name in tars.sizes if name in self._shards]
        skips = [skip for name in tars.sizes for skip in self._skips[name]]
        names = set[str]().union(*self._label_names.values())
        classes, labels = self._classes.complete(names, self._top_label)
        siblings = find_siblings(output, [""])
        if names and not self._classes and siblings:
            known = ClassTable(next(iter(siblings.values())).classes)
            classes = known.merge(classes, ignore_case=True)
            labels = classes.match(names, output.location)
        check_classes(output.location, classes, (), siblings)
        old = _check_output(output, options.overwrite)  # hours may have passed
        stale = [SKIPPED_NAME] if old and old.skipped else []
        if skips and not stale and SKIPPED_NAME in output.entries():
            raise _in_the_way(output, SKIPPED_NAME)
        with work.folder.writing(INDEX_NAME) as file:
            summary = write_index(file, shards, (self._part(shard, labels) for shard in shards))
        if skips:
            write_skips(work.folder, skips)
        columns = {"image_column": options.image_column, "label_column": options.label_column}
        fields, shuffled = sorted(self._fields), self._looks_shuffled()
        manifest = Manifest(
            shards, summary, list(classes), fields, shuffled, len(skips), {"indexed": columns}
        )
        for shard in shards if output is not tars.folder else ():
            tars.link(shard.name, output)
        files = [INDEX_NAME, *[SKIPPED_NAME] * bool(skips)]
        publisher.commit([work.change(files, stale, manifest.encode().decode())])
        given = SourceOptions(classes=options.classes)
        warn_of_odd_labels([self._labels], classes, "webdataset", given, tars.folder.location)
        return manifest

    def _keep(self, scanned: Scanned) -> None:
        shard, records = scanned.shard, scanned.index.records
        self._skips[shard.name] = scanned.skips
        self._label_names[shard.name] = list(map(sys.intern, scanned.label_names))
        if scanned.damage:
            problem = f"{self._tars.folder.describe(shard.name)} is damaged: {scanned.damage}."
            if self._options.max_errors is None:  # nothing tells how many samples that is
                raise ShardkitError(
                    f"{problem} Restore it, or pass --max-errors 100 to index what can be read."
                )
            warn(problem)
        if shard.samples:
            self._shards[shard.name] = shard
            self._fields |= scanned.fields
            self._top_label = max(self._top_label, int(records["label"].max()))
            (self._spool / shard.name).write_bytes(records.tobytes() + scanned.index.names)

    def _part(self, shard: Shard, numbers: Mapping[str, int]) -> ShardIndex:
        """With its final labels, which are counted."""
        data = (self._spool / shard.name).read_bytes()
        records = np.frombuffer(data, RECORD, shard.samples).copy()
        labels = records["label"]
        table = np.array([numbers[name] for name in self._label_names[shard.name]], np.int64)
        named = labels < NO_LABEL
        labels[named] = table[NO_LABEL - 1 - labels[named]]
        self._labels.update(labels.tolist())
        self._like_neighbours += int((labels[1:] == labels[:-1]).sum())
        return ShardIndex(records, data[records.nbytes :])

    def _looks_shuffled(self) -> bool:
        """Unless neighbours share a label far more often than chance would have it."""
        samples = self._labels.total()
        chance = sum((count / samples) ** 2 for count in self._labels.values())
        return self._like_neighbours <= (samples - len(self._shards)) * (1 + chance) / 2


def _in_the_way(output: Folder, name: str) -> ShardkitError:
    return ShardkitError(
        f"{output.describe(name)} is in the way. Move it, or give --output another folder."
    )


def _check_output(output: Folder, overwrite: bool) -> Manifest | None:
    """Only what an earlier `shardkit index` wrote is ever replaced. Returns its manifest."""
    elsewhere = "--output puts the index in another folder."
    try:
        manifest = read_manifest(output)
    except NoDataset:
        if found := sorted({INDEX_NAME, SKIPPED_NAME} & output.entries().keys()):
            raise _in_the_way(output, found[0]) from None
        return None
    except DataError as error:
        raise_if_unavailable(error)
        raise ShardkitError(
            f"{output.describe(MANIFEST_NAME)} is not a manifest that shardkit can read. Remove it "
            f"if an earlier `shardkit index` wrote it. Otherwise, {elsewhere}"
        ) from None
    if "indexed" not in manifest.origin:
        raise ShardkitError(f"{output.location} was made by `shardkit pack`, and has its index.")
    if not overwrite:
        raise ShardkitError(
            f"{output.location} is indexed already. --overwrite indexes it anew, and {elsewhere}"
        )
    return manifest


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
        if INCOMPLETE_NAME in (entries := folder.entries()):
            raise still_moving(folder)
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
        splits = split_order({split for name in sizes if (split := any_split_in(name))})
        if pattern == "*" and len(splits) > 1:
            raise ShardkitError(
                f"{folder.location} holds the splits {' and '.join(splits)}. Index each by a "
                f"quoted pattern such as '*{splits[0]}*.tar', into an --output of its own."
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
