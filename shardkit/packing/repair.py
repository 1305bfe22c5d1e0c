"""`--repair`: a file is replaced only by one that has the manifest's checksums.

The index says which samples a shard had, so those are found in the source by their keys. A damaged
index has lost them, and is made by doing the last build again.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError
from shardkit.format.changing import INCOMPLETE_NAME
from shardkit.format.checking import check_dataset, raise_if_unavailable
from shardkit.format.classes import ClassTable
from shardkit.format.columns import COLUMNS_NAME, scan_columns, write_columns
from shardkit.format.index import Index
from shardkit.format.manifest import Manifest
from shardkit.format.record import SIZES_NAME
from shardkit.format.sections import INDEX_NAME
from shardkit.packing.build import Build, BuildContext
from shardkit.packing.gather import PlannedShard
from shardkit.packing.labels import with_classes_of
from shardkit.packing.sifting import ItemFilter, KeyTable, KnownItem, appended_key, fingerprint
from shardkit.packing.workspace import SplitWork
from shardkit.sources.base import Item, Source
from shardkit.sources.keys import tails

_LIBRARIES = "the same versions of shardkit, Pillow and turbojpeg"


class Repair:
    def __init__(self, context: BuildContext, source: Source, manifest: Manifest) -> None:
        boxes = source.box_classes or ClassTable(manifest.box_classes, of_boxes=True)
        source = with_classes_of(manifest, source)
        self._source = dataclasses.replace(source, box_classes=boxes, paired=manifest.paired)
        self._context, self._manifest, self._dest = context, manifest, context.dest
        self._store = self._dest.folder.child(manifest.origin["split"])
        self._rebuilt: list[str] = []

    def run(self) -> list[str]:
        """Returns the names of the files that were rebuilt."""
        manifest, damaged = self._manifest, self._damaged()
        tables = [manifest.file(name) for name in (INDEX_NAME, SIZES_NAME, COLUMNS_NAME)]
        if lost := [name for name in tables[:2] if name in damaged]:
            damaged = self._redo_last_build(lost)
        damaged.difference_update(self._rebuilt)
        if shards := [n for n, name in enumerate(manifest.table.names) if name in damaged]:
            with self._work() as work:
                self._rebuild_shards(work, shards)
        if tables[2] in damaged:
            with self._work() as work:
                with work.folder.writing(tables[2]) as file:
                    columns = scan_columns(Index(self._store, manifest), lambda _: None)
                    write_columns(file, manifest.index.sha256, columns)
                self._publish(work, tables[2:])
        if INCOMPLETE_NAME in self._store.entries():  # a copy that was begun while shards moved
            self._store.remove(INCOMPLETE_NAME)
        return [name for name in [*manifest.table.names, *tables] if name in self._rebuilt]

    def _damaged(self) -> set[str]:
        label = f"Checking {self._manifest.origin['split']}".rstrip()
        with self._context.progress.bar(label, self._manifest.size, "B") as bar:
            result = check_dataset(self._store, self._manifest, bar.update)
        return {file.name for file in result.damaged}

    @contextlib.contextmanager
    def _work(self) -> Iterator[SplitWork]:
        work = self._dest.workspace.work_on(self._manifest.origin["split"], resumable=False)
        yield work
        work.discard()

    def _build(self, base: Manifest | None) -> Build:
        return Build(self._context, self._source, self._manifest.origin, base, [self._manifest])

    def _publish(self, work: SplitWork, names: list[str]) -> None:
        self._dest.publish_files(work, names)
        self._rebuilt += names

    def _redo_last_build(self, names: list[str]) -> set[str]:
        """Returns the files that the new index shows to be damaged."""
        manifest, base, made = self._manifest, None, None
        if manifest.earlier:
            *earlier, last = manifest.earlier
            as_it_was: dict[str, Any] = vars(last) | {"shards": manifest.shards[: last.shards]}
            base = dataclasses.replace(manifest, earlier=earlier, **as_it_was)
        ways = self._build(None).settings.with_earlier()
        attempts = [(way, False) for way in ways] + [
            (way, True) for way in ways if way.as_version_0_1
        ]
        for settings, by_names in attempts:
            build = self._build(base)
            build.settings = settings
            if by_names:
                build.go_by_names()
            with self._work() as work:
                try:
                    build.resize(work)
                    made = build.write_shards(work)[0] if build.resized.samples else None
                except DataError as error:  # the index before it is gone too
                    raise_if_unavailable(error)
                same = made and made.index == manifest.index
                if made and same and manifest.original_sizes in ("", made.original_sizes):
                    self._publish(work, names)
                    damaged = self._damaged()
                    self._publish(work, sorted(damaged & work.file_names.keys()))
                    return damaged
        needed = "last append and the index from before it" if base else "first pack"
        raise ShardkitError(
            f"Cannot repair {self._store.describe(names[0])}: that takes the source of the "
            f"{needed}, unchanged, and {_LIBRARIES}. Restore those or this file, or pack "
            "again with --overwrite."
        )

    def _rebuild_shards(self, work: SplitWork, shards: list[int]) -> None:
        """Those whose samples the source has. Raises for the others."""
        index, build = Index(self._store, self._manifest), self._build(None)
        starts, missing = index.shard_starts.tolist(), np.zeros(index.samples, bool)
        for shard in shards:
            missing[starts[shard] : starts[shard + 1]] = True
        keys, seen = KeyTable(index, missing), set[int]()

        def select(item: Item) -> Item | None:
            appends = range(1, len(self._manifest.earlier) + 1) if item.keyless else ()
            names = [*tails(item.name), *(appended_key(item.name, each) for each in appends)]
            rows = [*filter(None, map(keys.of, names))] or [keys.namesakes(item.name)]
            if not (wanted := keys.samples(*rows)):
                return None
            if (mark := fingerprint(item, zlib.crc32(ascii(item.name).encode()))) in seen:
                return None
            seen.add(mark)
            item = build.labels.item(dataclasses.replace(item, label=None))
            return KnownItem.of(build.labels.as_stored(item), wanted)

        build.filter = ItemFilter(select)
        build.resize(work)
        for run in build.resized.runs:
            missing[run.table["key"]] = False
        plan = []
        for shard in shards:
            first, stop = starts[shard : shard + 2]
            if not missing[first:stop].any():
                name = self._manifest.table.names[shard]
                plan.append(PlannedShard(name, first, first, stop - 1, keys.schema(first)))
        self._publish(work, [shard.name for shard in build.gather(work, plan)])
        if missing.any():
            so_far = f" Rebuilt so far: {', '.join(self._rebuilt)}." if self._rebuilt else ""
            raise ShardkitError(
                f"Cannot repair {index.describe(int(missing.argmax()))}: the source no longer "
                "gives the bytes that were packed. Run the repair with the source that this shard "
                f"came from and {_LIBRARIES}, or pack again with --overwrite.{so_far}"
            )
