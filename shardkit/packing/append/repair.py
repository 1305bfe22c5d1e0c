"""`--repair` for a dataset that has grown.

Its source has grown too, or is one of several, so samples are found by their keys in the index.
A damaged index has lost those, and is made by doing the last append again.
"""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from shardkit.errors import DataError, ShardkitError
from shardkit.format.checking import check_dataset, raise_if_unavailable
from shardkit.format.columns import COLUMNS_NAME
from shardkit.format.index import INDEX_NAME, Index
from shardkit.format.manifest import Manifest
from shardkit.format.original_sizes import SIZES_NAME
from shardkit.packing.append.addition import Addition
from shardkit.packing.append.classes import ClassLists, Renumbering
from shardkit.packing.append.recheck import MembersByNumber, Recheck, Stored
from shardkit.packing.append.sifting import sifted
from shardkit.packing.fingerprints import fingerprint
from shardkit.packing.gather import ShardPlan
from shardkit.packing.repair import rebuild_columns
from shardkit.packing.resize import expected_entries
from shardkit.packing.result import PackedDataset, report
from shardkit.packing.stages import Stages
from shardkit.packing.workspace import SplitWork
from shardkit.sources.base import Item, Source


def repair(
    source: Source, manifest: Manifest, splits: Collection[Manifest], stages: Stages
) -> PackedDataset:
    names = _Repair(source, manifest, ClassLists.of(manifest, splits), stages).run()
    return report(stages.dest, manifest, "repaired" if names else "sound", repaired=tuple(names))


class _Repair:
    def __init__(
        self, source: Source, manifest: Manifest, classes: ClassLists, stages: Stages
    ) -> None:
        self._source, self._manifest = source, manifest
        self._classes, self._stages = classes, stages
        self._store = stages.dest.folder.child(manifest.origin["split"])

    def run(self) -> list[str]:
        manifest, damaged = self._manifest, self._damaged()
        done = [name for name in map(manifest.file, (INDEX_NAME, SIZES_NAME)) if name in damaged]
        if done:
            self._redo_last_append(done)
            damaged = self._damaged()  # only a sound index tells which shards are
        if shards := [n for n, name in enumerate(manifest.table.names) if name in damaged]:
            done += self._rebuild(shards)
        if manifest.file(COLUMNS_NAME) in damaged:
            with self._work() as work:
                done.append(rebuild_columns(self._stages.dest, work, manifest))
        return done

    def _damaged(self) -> set[str]:
        with self._stages.progress.bar("Checking", self._manifest.size, "B") as bar:
            result = check_dataset(self._store, self._manifest, bar.update)
        return {file.name for file in result.damaged}

    @contextlib.contextmanager
    def _work(self) -> Iterator[SplitWork]:
        work = self._stages.dest.workspace.work_on(self._manifest.origin["split"], resumable=False)
        yield work
        work.discard()

    def _redo_last_append(self, names: list[str]) -> None:
        manifest, before, made = self._manifest, None, None
        if manifest.earlier:
            *earlier, last = manifest.earlier
            as_it_was: dict[str, Any] = vars(last) | {"shards": manifest.shards[: last.shards]}
            before = dataclasses.replace(manifest, earlier=earlier, **as_it_was)
        with self._work() as work:
            try:
                addition = Addition(
                    self._source, manifest.origin, before, self._classes, work, self._stages
                )
                addition.resize()
                made = addition.write_shards() if addition.resized.samples else None
            except DataError as error:  # the index before it is gone too
                raise_if_unavailable(error)
            same = made and made.index == manifest.index
            if not (made and same and manifest.original_sizes in ("", made.original_sizes)):
                raise ShardkitError(
                    f"Cannot repair {self._store.describe(names[0])}: that takes the source of the "
                    "last append as it was then, and the index from before it. Restore those or "
                    "this file, or pack again with --overwrite."
                )
            self._stages.dest.publish(work, names)

    def _rebuild(self, shards: list[int]) -> list[str]:
        """Those of the shards whose samples the source has. Raises for the others."""
        manifest, stages = self._manifest, self._stages
        index, members = Index(self._store, manifest), MembersByNumber(manifest)
        starts = index.shard_starts.tolist()
        wanted: dict[str, list[Stored]] = {}
        for first, stop in (starts[shard : shard + 2] for shard in shards):
            records = index.records(first, stop)
            rows = zip(
                index.names(first, records), records[["label", "checksum"]].tolist(), strict=True
            )
            for number, (key, (label, checksum)) in enumerate(rows, first):
                wanted.setdefault(key, []).append(Stored(number, label, checksum, members[number]))
        labels, seen = Renumbering(self._source, self._classes, self._store.location), set()

        def candidates(item: Item) -> Iterator[Item]:
            """The item in the place of each sample that has its key."""
            if item.name in wanted and (mark := fingerprint(item)) not in seen:
                seen.add(mark)
                item = labels.item(dataclasses.replace(item, label=None))
                for each in wanted[item.name]:
                    placed = dataclasses.replace(item, number=each.number, label=each.label)
                    yield Recheck.of(placed, [each], keep=True)

        with self._work() as work:
            with stages.progress.bar("Searching", expected_entries(self._source), " files") as bar:
                source = sifted(self._source, candidates, bar.update)
                resized = stages.resize(source, manifest.origin, work, shuffle=False)
            found = Counter(number for run in resized.runs for number in run.table["key"].tolist())
            lost = {
                index.shard_of(each.number).name: key
                for key, stored in wanted.items()
                for each in stored
                if found[each.number] != 1
            }
            whole = [shard for shard in shards if manifest.table.names[shard] not in lost]
            names = []
            for _, group in itertools.groupby(whole, lambda shard: id(members[starts[shard]])):
                alike = list(group)
                counts, own = manifest.table.samples.tolist(), members[starts[alike[0]]]
                rebuilt = stages.gather(resized, ShardPlan(starts[:-1], counts, own), alike, work)
                stages.dest.publish(work, [shard.name for shard in rebuilt])
                names += [shard.name for shard in rebuilt]
        if lost:
            shard, key = min(lost.items())
            raise ShardkitError(
                f"Cannot repair {self._store.describe(shard)}: the source does not have {key!r} as "
                "it was packed. Run the repair with the source that this shard came from."
                + f" Rebuilt so far: {', '.join(names)}."
                * bool(names)
            )
        return names
