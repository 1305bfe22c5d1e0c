"""What `--repair` must rebuild in a finished dataset, and putting it in if it is the same."""

import contextlib
from collections.abc import Iterator

import numpy as np

from shardkit.errors import DataError, ShardkitError
from shardkit.format.checking import check_dataset, raise_if_unavailable
from shardkit.format.columns import COLUMNS_NAME, scan_columns, write_columns
from shardkit.format.index import INDEX_NAME, Index
from shardkit.format.manifest import MANIFEST_NAME, Manifest, Shard
from shardkit.format.original_sizes import ENTRY_BYTES, SIZES_NAME, decode_sizes, write_sizes
from shardkit.format.shard import ShardIndex, stored_part, write_index
from shardkit.packing.destination import Destination, shard_name
from shardkit.packing.gather import Members, ShardPlan
from shardkit.packing.result import PackedDataset, report
from shardkit.packing.runs import Notes
from shardkit.packing.stages import Stages
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import Source
from shardkit.sources.labels import Labelling, number_box_names, number_seen


def repair_split(source: Source, manifest: Manifest, stages: Stages) -> PackedDataset:
    """The stages of a pack, for the samples of the damaged shards only."""
    work = stages.dest.workspace.work_on(manifest.origin["split"], resumable=False)
    repair = _Repair(stages.dest, work, manifest, stages.progress)
    shards = []
    if repair.wanted:
        resized = stages.resize(source, manifest.origin, work, only=repair.key_ranges())
        shards = stages.gather(resized, repair.plan(source, resized.notes), repair.wanted, work)
    sizes = repair.replace_sizes(shards)  # first, as `replace` moves the shards away
    names = (*repair.replace(shards), *sizes, *repair.replace_columns())
    work.discard()
    return report(stages.dest, manifest, "repaired" if names else "sound", repaired=names)


def rebuild_columns(dest: Destination, work: SplitWork, manifest: Manifest) -> str:
    """From the shards, which must be sound. Returns the file's name."""
    name, index = manifest.file(COLUMNS_NAME), Index(dest.folder.child(work.split), manifest)
    with work.folder.writing(name) as file:
        write_columns(file, manifest.index.sha256, scan_columns(index, lambda _: None))
    dest.publish(work, [name])
    return name


class _Repair:
    """Making one checks the dataset."""

    def __init__(
        self, dest: Destination, work: SplitWork, manifest: Manifest, progress: Progress
    ) -> None:
        self._dest, self._work, self._manifest = dest, work, manifest
        self._store = dest.folder.child(work.split)
        with progress.bar(work.label("Checking"), manifest.size, "B") as bar:
            result = check_dataset(self._store, manifest, bar.update)
        names = [file.name for file in result.damaged]
        self._damaged = [name for name in names if name not in (COLUMNS_NAME, SIZES_NAME)]
        self._columns_damaged, self._sizes_damaged = COLUMNS_NAME in names, SIZES_NAME in names
        wanted = {n for n, shard in enumerate(manifest.shards) if shard.name in self._damaged}
        if INDEX_NAME in self._damaged:  # a shard's part of it comes only from packing the shard
            wanted |= {number for number, part in enumerate(self._old_parts()) if part is None}
        if self._sizes_damaged:  # and so do its original sizes
            wanted |= {number for number, part in enumerate(self._old_sizes()) if part is None}
        self.wanted = sorted(wanted)  # the shards to pack again

    def key_ranges(self) -> tuple[int, ...]:
        """Of the wanted shards' samples: start, stop, start..."""
        edges = [*self._first_keys(), 2**64]
        return tuple(edge for number in self.wanted for edge in edges[number : number + 2])

    def plan(self, source: Source, notes: Notes) -> ShardPlan:
        """The plan of the first pack."""
        manifest = self._manifest
        fields = [name for name in manifest.fields[1:] if name != "cls"]
        if not notes.fields <= set(fields):
            raise self._not_the_same()
        labelling = number_seen(notes.label_names, source.classes or manifest.classes or None)
        names = manifest.box_classes
        boxes = Labelling(names, number_box_names(notes.box_names, names, "The source"))
        members = Members(labelling, "cls" in manifest.fields, fields, boxes)
        return ShardPlan(self._first_keys(), [shard.samples for shard in manifest.shards], members)

    def replace(self, rebuilt: list[Shard]) -> list[str]:
        """`rebuilt` are the wanted shards. Returns the names of the files that were replaced."""
        if not self._damaged:
            return []
        work, manifest = self._work, self._manifest
        if rebuilt != [manifest.shards[number] for number in self.wanted]:
            raise self._not_the_same()
        new, wanted = work.index_parts(rebuilt), set(self.wanted)
        parts = (next(new) if n in wanted else old for n, old in enumerate(self._old_parts()))
        # The index holds every sample's checksum, so the same index means the same shards.
        with work.folder.writing(INDEX_NAME) as file:
            if write_index(file, manifest.shards, map(self._present, parts)) != manifest.index:
                raise self._not_the_same()
        if INDEX_NAME not in self._damaged:
            self._dest.publish(work, self._damaged)
            return self._damaged
        self._dest.publish(work, [INDEX_NAME])
        # Only with a sound index can we tell which of the wanted shards are damaged themselves.
        names = [file.name for file in check_dataset(self._store, manifest, only=wanted).damaged]
        self._dest.publish(work, names)
        return [*names, INDEX_NAME]

    def replace_sizes(self, rebuilt: list[Shard]) -> list[str]:
        if not self._sizes_damaged:
            return []
        new, wanted = self._work.index_parts(rebuilt), set(self.wanted)
        parts = (
            next(new).original_sizes if number in wanted else old
            for number, old in enumerate(self._old_sizes())
        )
        with self._work.folder.writing(SIZES_NAME) as file:
            present = (part for part in parts if part is not None)
            digest = write_sizes(file, self._manifest.index.sha256, present)
        if digest != self._manifest.original_sizes:
            raise self._not_the_same()
        self._dest.publish(self._work, [SIZES_NAME])
        return [SIZES_NAME]

    def replace_columns(self) -> list[str]:
        """Once `replace` has made the shards sound."""
        if not self._columns_damaged:
            return []
        return [rebuild_columns(self._dest, self._work, self._manifest)]

    def _first_keys(self) -> list[int]:
        shards = self._manifest.shards
        with contextlib.suppress(KeyError, TypeError, ValueError):
            keys = [int(key, 16) for key in self._manifest.origin["first_keys"]]
            named = [shard.name for shard in shards] == list(map(shard_name, range(len(keys))))
            if named and [0, *keys, 2**64] == sorted([0, *keys, 2**64]):
                return keys
        raise DataError(
            f"{self._store.describe(MANIFEST_NAME)} does not say how its shards were cut, so they "
            "cannot be rebuilt one by one. Pack again with --overwrite."
        )

    def _old_parts(self) -> Iterator[ShardIndex | None]:
        """Each shard's part of the index as the packer made it, or None where it is damaged."""
        index, first = None, 0
        for shard in self._manifest.shards:
            try:
                index = index or Index(self._store, self._manifest)
                yield stored_part(index, first, first + shard.samples)
            except DataError as error:
                raise_if_unavailable(error)  # the server's fault: no reason to pack again
                yield None
            first += shard.samples

    def _old_sizes(self) -> Iterator[np.ndarray | None]:
        """Each shard's original sizes, or None where they are damaged."""
        first = 0
        for shard in self._manifest.shards:
            try:
                data = self._store.read(
                    SIZES_NAME, first * ENTRY_BYTES, shard.samples * ENTRY_BYTES
                )
                yield decode_sizes(data, first, self._manifest.index.sha256)
            except (OSError, ValueError) as error:
                raise_if_unavailable(error)
                yield None
            first += shard.samples

    def _present(self, part: ShardIndex | None) -> ShardIndex:
        if part is None:
            where = self._store.describe(INDEX_NAME)
            raise DataError(f"{where} changed while it was being repaired. Run the repair again.")
        return part

    def _not_the_same(self) -> ShardkitError:
        return ShardkitError(
            f"Cannot repair {self._store.location}: the source no longer gives the bytes that were "
            "packed, so nothing was replaced. Its files, or the versions of shardkit, Pillow or "
            "turbojpeg, have changed. Restore them, or pack again with --overwrite."
        )
