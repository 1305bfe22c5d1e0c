"""DEST, on a disk or in a bucket: all that looks at it, removes from it or publishes into it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardkit.errors import DataError, ShardkitError, UsageError
from shardkit.format import companions, tar
from shardkit.format.changing import INCOMPLETE_NAME, WORK_NAME, Change
from shardkit.format.checking import raise_if_unavailable
from shardkit.format.columns import COLUMNS_NAME, ColumnFile, DamagedColumns
from shardkit.format.manifest import (
    MANIFEST_NAME,
    SKIPPED_NAME,
    TYPED_FIELDS,
    Manifest,
    NoDataset,
    load_dataset,
    name_after,
    read_manifest,
)
from shardkit.format.record import SIZES_NAME
from shardkit.format.sections import INDEX_NAME
from shardkit.packing.gather import shard_name
from shardkit.packing.options import PackOptions
from shardkit.packing.origin import changes, note_on_version, with_own_options
from shardkit.packing.publishing import Publisher
from shardkit.packing.sifting import FINGERPRINTS_NAME
from shardkit.packing.workspace import APPENDED_TO, REPLACING, Origins, SplitWork, Workspace
from shardkit.sources.base import Detected, Source
from shardkit.sources.names import split_order
from shardkit.storage import LocalStore, StorageOptions, open_store
from shardkit.storage.urls import is_url

_SHARD_NAME = re.compile(r"shard-[0-9]{6,}\.tar")
_HARMLESS = {"lost+found", ".DS_Store", "Thumbs.db", ".gitkeep", ".gitignore"}
_OTHER_SPLITS = {"source": "the source has changed (its splits differ)"}
# The lists of shards that `export` writes.
_EXPORTED = {
    companions.OPEN_CLIP_NAME: companions.open_clip_sizes,
    companions.WIDS_NAME: companions.wids_index,
}

# The files that describe all samples, which each append writes under new names.
_TABLE_NAMES = (INDEX_NAME, SIZES_NAME, COLUMNS_NAME, FINGERPRINTS_NAME)
_APPEND_NUMBER = re.compile(r"-[1-9][0-9]*(?=\.bin$)")

# What a pack replaces in a dataset's folder, and does not write in a folder of splits.
_DATASET_NAMES = {
    MANIFEST_NAME,
    *_TABLE_NAMES,
    SKIPPED_NAME,
    shard_name(0),
    companions.OPEN_CLIP_NAME,
    companions.WIDS_NAME,
}


@dataclasses.dataclass(frozen=True)
class Staged:
    """A dataset whose new files are finished, and still in the workspace."""

    manifest: Manifest
    work: SplitWork
    names: Sequence[str] = ()


class Destination:
    """A folder with a dataset for each split. The split "" is the folder itself."""

    def __init__(
        self, dest: str | os.PathLike[str], storage_options: StorageOptions = None
    ) -> None:
        if not os.fspath(dest):
            raise UsageError("The destination must be a folder's path or a bucket's URL, not ''.")
        self.folder = open_store(dest, storage_options)
        self.location = self.folder.location
        # Only a disk has links, empty folders and a limit to its room.
        self.path = Path(self.location) if isinstance(self.folder, LocalStore) else None
        if not (self.path or self.location.startswith(("s3://", "gs://"))):
            raise UsageError(f"Cannot pack into {self.location}: give a folder, s3:// or gs://.")
        self._publisher = Publisher(self.folder)
        self.workspace = self._publisher.workspace

    def manifest(self, split: str) -> Manifest | None:
        """It names the split where it lies now: DEST/train can be a DEST of its own, too."""
        try:
            manifest = read_manifest(self.folder.child(split))
        except NoDataset:
            return None
        return dataclasses.replace(manifest, origin={**manifest.origin, "split": split})

    def datasets(self) -> dict[str, Manifest]:
        """DEST itself if it is one, or else its splits."""
        if manifest := self.manifest(""):
            return {"": manifest}
        self._check_place()
        found = self._own_splits()
        return {name: found[name] for name in split_order(found)}

    def contains(self, path: str | Path) -> bool:
        """Whether a file or a folder is DEST or lies in it, whatever links lead there."""
        if not self.path or is_url(os.fspath(path)):
            return f"{os.fspath(path)}/".startswith(f"{self.location.rstrip('/')}/")
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path))

    def occupied(self, splits: Collection[str]) -> list[str]:
        """The splits where an earlier pack has published files: `splits`, and others of its own.

        Raises if a folder that we are to write in belongs to someone else.
        """
        self._check_place()
        inside = [name for name in self._list("") if name != WORK_NAME]
        packed = sorted(
            split for split in {"", *splits, *self._own_splits()} if self._is_packed(split)
        )
        strangers = [name for name in inside if name not in splits]
        if strangers and not (packed or self.workspace.job() or self.workspace.journal()):
            raise self._not_ours("", strangers)
        in_the_way = [name for name in strangers if name in _DATASET_NAMES]
        if in_the_way and "" in splits and "" not in packed and not self.workspace.has(""):
            raise self._not_ours("", in_the_way)
        for split in filter(None, splits):
            names = self._list(split)
            ours = split in packed or self.workspace.has(split)
            if WORK_NAME in names or (names and not ours):
                raise self._not_ours(split, names)
        return packed

    def packed(self, split: str, resuming: bool) -> Manifest | None:
        """The split's manifest. Raises if it is damaged, or missing from shards that we wrote."""
        try:
            manifest = self.manifest(split)
        except DataError as error:
            raise DataError(f"{error} --overwrite packs it anew.") from None
        if not (manifest or resuming) and self._is_packed(split):
            where = self.folder.child(split).location
            raise ShardkitError(
                f"{where} holds shards without a manifest. Add --overwrite to pack it anew."
            )
        return manifest

    def finished(self, job: Origins, resuming: bool = False) -> dict[str, Manifest]:
        """The splits of `job` that DEST has already. Raises if it holds another dataset."""
        found = {}
        for split in self.occupied(job):
            if not (manifest := self.packed(split, resuming)):
                continue
            causes = _OTHER_SPLITS
            if split in job:
                causes = changes(manifest.origin, job[split])
            if causes:
                grown = " --append adds the samples that are new." * (
                    next(iter(causes)) == "source"
                )
                where = self.folder.child(split).location
                refusal = _refusal(f"{where} holds a dataset", causes) + grown
                raise ShardkitError(refusal + note_on_version(manifest.origin))
            found[split] = manifest
        return {split: found[split] for split in job if split in found}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Shut out other packs. A folder made for a pack that came to nothing is removed."""
        new = self.path and not self.path.exists()
        with self._publisher.locked():
            try:
                yield
            finally:
                bare = new and self._list("") == [WORK_NAME]
                if bare and not self.workspace.has_finished_work():
                    self.workspace.end()

    def begin(self, job: Origins, overwrite: bool) -> tuple[dict[str, Manifest], list[str]]:
        """Carry on with unfinished work, or begin anew.

        Returns the splits that are finished, and those that are to be replaced.
        """
        old = self.workspace.job()
        if old == job or self._publisher.completed == _as_replacement(job):
            return self.finished(job, resuming=True), []
        if overwrite and self.occupied(job):
            return {}, self.begin_replacing(job)
        if old and any(origin.keys() & {APPENDED_TO, REPLACING} for origin in old.values()):
            old = None  # DEST is as it was before that began
        if old and not overwrite and self.workspace.has_finished_work():
            found = (changes(old[name], job[name]) for name in job if old.keys() == job.keys())
            if causes := next(filter(None, found), old.keys() != job.keys() and _OTHER_SPLITS):
                raise ShardkitError(_refusal(f"{self.location} holds an unfinished pack", causes))
        finished = self.finished(job)
        if len(finished) < len(job):
            self._begin_anew(job)
        return finished, []

    def begin_replacing(self, job: Origins) -> list[str]:
        replaced = self.occupied(job)
        if self.workspace.job() != _as_replacement(job):
            self._begin_anew(_as_replacement(job))
        return replaced

    def begin_once(self, job: Origins, overwrite: bool) -> list[str]:
        """As `begin`, for a source that cannot be compared with an earlier one, or read again."""
        old = self.occupied(job)
        if not overwrite:
            self.check_free()
        self._begin_anew(job)
        return old

    def check_free(self) -> None:
        if self.occupied([""]) or self.workspace.has_finished_work():
            raise ShardkitError(
                f"{self.location} holds a dataset or an unfinished pack, and samples from Python "
                "cannot be compared with it. Choose another destination, or pass overwrite=True."
            )

    def publish(self, staged: Sequence[Staged], replaced: Collection[str] = ()) -> None:
        """At one moment, have these datasets in DEST, and no longer those of `replaced`."""
        new = {each.work.split: each.manifest for each in staged}
        links = [split for split in replaced if self._is_link(split)]
        plan = [self._arrival(each, replaced, links) for each in staged]
        gone = [split for split in replaced if split not in (*new, *links)]
        removals = {s: Change(s, removed=self._own_files(s), manifest="") for s in gone}
        if "" not in new:
            plan.append(self._describe_splits(new, replaced, removals.pop("", Change(""))))
        plan += removals.values()
        self._publisher.commit(plan, links)

    def publish_files(self, work: SplitWork, names: Sequence[str]) -> None:
        """Files that leave the manifest as it is."""
        self._publisher.place(work.folder, work.files(names), work.split)

    def update_folder_above(self) -> None:
        """If it tells timm and Hugging Face of DEST as a split, that must stay true."""
        above, name = self.folder.parent(), self.location.rpartition("/")[2]
        with contextlib.suppress(PermissionError, FileNotFoundError, DataError):
            listed = companions.folders_in(above.get(companions.TIMM_NAME)) if above else []
            if above and name in listed:
                splits = {split: read_manifest(above.child(split)) for split in listed}
                for file, data in companions.for_a_packed_folder(splits).items():
                    if above.get(file) != data:
                        above.put(file, data)

    def _begin_anew(self, job: Origins) -> None:
        """A first pack that met too many bad files has left a list of them."""
        for split in self.workspace.job() or ():
            if {*self._list(split)} - {WORK_NAME} == {SKIPPED_NAME}:
                self.folder.child(split).remove(SKIPPED_NAME)
                self._publisher.remove_if_empty(split)
        self.workspace.begin(job)

    def _arrival(self, staged: Staged, replaced: Collection[str], links: list[str]) -> Change:
        manifest, work, split = staged.manifest, staged.work, staged.work.split
        present = set() if split in links else {*self._list(split)}
        small = companions.for_a_packed_folder({"": manifest})
        if split not in replaced and (old := self.manifest(split)):
            small |= {name: _EXPORTED[name](manifest) for name in self._exported(old)}
            # The last ones stay: a repair makes the index from them.
            kept = {name_after(len(manifest.earlier) - n, t) for t in _TABLE_NAMES for n in (0, 1)}
            removed = {*_tables_among(present, old)} - kept
        else:
            removed = present.intersection(self._own_files(split))
        for name in sorted(present.intersection(staged.names)):
            if _SHARD_NAME.fullmatch(name) and name not in removed:
                raise ShardkitError(
                    f"{self.folder.child(split).describe(name)} is in the way of a new shard, and "
                    "is not one of the dataset's. Move it, and the same command carries on."
                )
        for name, data in small.items():
            work.folder.put(name, data)
        return work.change([*staged.names, *small], removed, manifest.encode().decode())

    def _own_files(self, split: str) -> list[str]:
        """Those that a pack wrote or `export` made from them, besides the manifest."""
        manifest, present = None, self._list(split)
        try:
            manifest = self.manifest(split)
        except DataError as error:
            raise_if_unavailable(error)
        if manifest:
            shards, exported = manifest.table.names, self._exported(manifest)
        else:
            named = filter(_SHARD_NAME.fullmatch, present)
            shards = [name for name in named if self._is_our_shard(split, name)]
            exported = list(_EXPORTED) if shards else []
        own = {*shards, *map(companions.dali_name, shards), *exported, SKIPPED_NAME}
        own |= {companions.TIMM_NAME, companions.HUGGING_FACE_NAME, INCOMPLETE_NAME}
        if shards or self._publisher.signpost(split):
            own.update(_tables_among(present, manifest))
        return sorted(own.intersection(present))

    def _exported(self, manifest: Manifest) -> list[str]:
        """Another program may have written a file of such a name."""
        folder = self.folder.child(manifest.origin["split"])
        there = sorted(_EXPORTED.keys() & folder.entries().keys())
        return [name for name in there if folder.get(name) == _EXPORTED[name](manifest)]

    def _describe_splits(
        self, new: dict[str, Manifest], replaced: Collection[str], root: Change
    ) -> Change:
        """Besides `root`, tell timm and Hugging Face of the splits that there will be."""
        found = {s: each for s, each in self._own_splits().items() if s not in replaced} | new
        files = companions.for_a_packed_folder({name: found[name] for name in split_order(found)})
        work = self.workspace.work_on("", resumable=False)
        for name, data in files.items():
            work.folder.put(name, data)
        return work.change(files, root.removed, root.manifest)

    def _check_place(self) -> None:
        if self.path and self.path.exists() and not self.path.is_dir():
            raise ShardkitError(f"The destination {self.path} is a file. Choose a folder.")
        above, name = self.folder.parent(), self.location.rpartition("/")[2]
        with contextlib.suppress(PermissionError):  # a grant may cover only DEST
            if above and Workspace(above).has(name):
                raise ShardkitError(
                    f"{self.location} belongs to an unfinished pack into {above.location}. Finish "
                    "that one, or choose another destination."
                )

    def _is_link(self, split: str) -> bool:
        return bool(self.path and split and (self.path / split).is_symlink())

    def _list(self, split: str) -> list[str]:
        return sorted(self.folder.child(split).entries().keys() - _HARMLESS)

    def _own_splits(self) -> dict[str, Manifest]:
        """Packed as splits of this folder, rather than by commands of their own."""
        found = {}
        for name in [name for name, size in self.folder.entries().items() if size is None]:
            with contextlib.suppress(NoDataset, DataError):
                found[name] = read_manifest(self.folder.child(name))
        return {name: each for name, each in found.items() if each.origin.get("split") == name}

    def _is_packed(self, split: str) -> bool:
        with contextlib.suppress(DataError):
            if manifest := self.manifest(split):
                return "options" in manifest.origin
        return bool(self._publisher.signpost(split)) or self._is_our_shard(split, shard_name(0))

    def _is_our_shard(self, split: str, name: str) -> bool:
        """Told by its first header, for want of a manifest."""
        store = self.folder.child(split)
        try:
            head = bytes(store.read(name, 0, min(tar.BLOCK, store.size(name))))
            key = re.match(rb"[0-9]{10}\.[a-z]+", head)
            return key is not None and head == tar.header(key[0].decode(), int(head[124:135], 8))
        except (OSError, ValueError):
            return False

    def _not_ours(self, split: str, names: list[str]) -> ShardkitError:
        where = self.folder.child(split).location
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        return ShardkitError(
            f"The destination {where} holds something else ({names[0]}{more}). "
            "Choose a new or empty folder: --overwrite replaces only what shardkit packed."
        )


@dataclasses.dataclass(frozen=True)
class Target:
    """The datasets in DEST that are to be appended to or repaired."""

    dest: Destination
    manifests: dict[str, Manifest]  # by split
    named_split: str = ""  # if DEST was given as DEST/train

    @property
    def model(self) -> Manifest:
        """The dataset that says how the source is to be read."""
        return self.manifests.get(self.named_split) or next(iter(self.manifests.values()))

    @property
    def has_typed_fields(self) -> bool:
        return TYPED_FIELDS in self.model.origin

    def stored_columns(self) -> dict[str, bool]:
        """Whether each key of the `json` fields is numbers, where it is that or text."""
        found = {}
        for split, manifest in self.manifests.items() if self.has_typed_fields else ():
            with contextlib.suppress(FileNotFoundError, DamagedColumns):
                files, _, _ = load_dataset(self.dest.folder.child(split))  # they may be moving
                for name, kinds in ColumnFile(files, manifest).kinds().items():
                    if str in kinds or (kinds <= {int, float, type(None)} and name not in found):
                        found[name] = str not in kinds
        return found

    @classmethod
    def find(
        cls, dest: Destination, options: PackOptions, storage: StorageOptions
    ) -> "Target | None":
        """None for an ordinary pack, which is also what the first append to an empty DEST is."""
        try:
            if not ((options.append or options.repair) and (manifests := dest.datasets())):
                return None
        except DataError:
            if options.append:
                raise
            return None  # an ordinary pack explains it
        # The splits share their classes and their companion files.
        above, name = dest.folder.parent(), dest.location.rpartition("/")[2]
        with contextlib.suppress(PermissionError):  # a grant may cover only DEST
            if "" in manifests and above and companions.TIMM_NAME in above.entries():
                root = Destination(above.location, storage)
                if name in (splits := root.datasets()):
                    return cls(root, splits, name)
        return cls(dest, manifests)

    def own_options(self, given: Mapping[str, Any]) -> PackOptions:
        origin = self.model.origin
        return with_own_options(given, origin, self._location(origin["split"]))

    def sources(self, detected: Detected) -> dict[str, Source]:
        """By the split of DEST that each goes to."""
        splits, where = dict(detected.splits), self._location(self.named_split)
        if "" not in splits and ("" in self.manifests or self.named_split):
            raise UsageError(
                f"The source has splits ({', '.join(splits)}), and {where} is a single dataset. "
                "Give one split as the source. If a column or a list gives the splits, "
                "--split-column none takes them together."
            )
        if "" in splits and "" not in self.manifests and not self.named_split:
            raise UsageError(
                f"The source has no splits, and {where} has ({', '.join(self.manifests)}). Name "
                f"the one that it belongs to, as in {self._location(next(iter(self.manifests)))}."
            )
        return {self.named_split: splits[""]} if self.named_split else splits

    def _location(self, split: str) -> str:
        return self.dest.folder.child(split).location


def _as_replacement(job: Origins) -> Origins:
    return {split: origin | {REPLACING: True} for split, origin in job.items()}


def _refusal(what: str, causes: Mapping[str, str]) -> str:
    return (
        f"{what} that was made differently: {'; '.join(causes.values())}. Undo that, choose "
        "another destination, or add --overwrite to replace it."
    )


def _tables_among(names: Collection[str], manifest: Manifest | None) -> list[str]:
    """The files that describe all samples of the dataset, as it is or as it was."""
    if not manifest:
        return [name for name in names if _APPEND_NUMBER.sub("", name) in _TABLE_NAMES]
    appends = range(len(manifest.earlier) + 1)
    return sorted({name_after(n, name) for name in _TABLE_NAMES for n in appends} & {*names})
