"""DEST, on a disk or in a bucket: all that looks at it, removes from it or publishes into it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardkit.errors import DataError, ShardkitError, UsageError
from shardkit.format import companions, tar
from shardkit.format.columns import COLUMNS_NAME, ColumnFile, DamagedColumns
from shardkit.format.index import INDEX_NAME
from shardkit.format.manifest import (
    MANIFEST_NAME,
    SKIPPED_NAME,
    TYPED_FIELDS,
    Manifest,
    NoDataset,
    name_after,
    read_manifest,
)
from shardkit.format.permissions import dataset_permissions
from shardkit.format.record import SIZES_NAME
from shardkit.packing.gather import shard_name
from shardkit.packing.options import PackOptions, changes, with_own_options
from shardkit.packing.sifting import FINGERPRINTS_NAME
from shardkit.packing.workspace import APPENDED_TO, WORK_NAME, Origins, SplitWork, Workspace
from shardkit.sources.base import Detected, Source
from shardkit.sources.names import split_order
from shardkit.storage import Folder, LocalStore, StorageOptions, open_store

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
        self.workspace = Workspace(self.folder)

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

    def contains(self, path: Path) -> bool:
        """Whether `path` lies in DEST, or holds a link to a tar or a folder that does."""
        if not self.path:
            return False
        root = Path(os.path.realpath(self.path))
        return Path(os.path.realpath(path)).is_relative_to(root) or (
            root.exists() and any(root in target.parents for target in _linked_from(path))
        )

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
        if strangers and not packed and self.workspace.job() is None:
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
                raise ShardkitError(_refusal(f"{where} holds a dataset", causes) + grown)
            found[split] = manifest
        return {split: found[split] for split in job if split in found}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Shut out other packs. A folder made for a pack that came to nothing is removed."""
        new = self.path if self.path and not self.path.exists() else None
        try:
            with self.workspace.locked():
                if permissions := dataset_permissions(self.folder):
                    permissions.guard(Path(self.workspace.folder.location))
                try:
                    yield
                finally:
                    bare = new and self._list("") == [WORK_NAME]
                    if bare and not self.workspace.has_finished_work():
                        self.workspace.end()
        finally:
            if new:
                with contextlib.suppress(OSError):
                    new.rmdir()

    def begin(self, job: Origins, overwrite: bool) -> dict[str, Manifest]:
        """Carry on with unfinished work, or begin anew. Returns the splits that are finished."""
        old = self.workspace.job()
        if old == job:
            return self.finished(job, resuming=True)
        if old and any(APPENDED_TO in origin for origin in old.values()):
            old = None  # an unfinished append must not stand in the way of a repair
        if old and not overwrite and self.workspace.has_finished_work():
            found = (changes(old[name], job[name]) for name in job if old.keys() == job.keys())
            causes = next(filter(None, found), _OTHER_SPLITS)
            raise ShardkitError(_refusal(f"{self.location} holds an unfinished pack", causes))
        if overwrite:
            # Noted first, so that half-cleared folders are still known as ours after a crash.
            doomed = {*self.occupied(job), *(old or ())}
            self.workspace.begin({split: {} for split in doomed})
            for split in doomed:
                self.clear(split)
        finished = self.finished(job)
        if len(finished) < len(job):
            self.workspace.begin(job)
        return finished

    def begin_once(self, job: Origins, overwrite: bool) -> list[str]:
        """As `begin`, for a source that cannot be compared with an earlier one, or read again.

        It removes no dataset, which the source may be reading. Returns the splits to clear later.
        """
        old = self.occupied(job)
        if not overwrite:
            self.check_free()
        self.workspace.begin(job)
        return old

    def check_free(self) -> None:
        if self.occupied([""]) or self.workspace.has_finished_work():
            raise ShardkitError(
                f"{self.location} holds a dataset or an unfinished pack, and samples from Python "
                "cannot be compared with it. Choose another destination, or pass overwrite=True."
            )

    def clear(self, split: str) -> None:
        """Remove our own files, and no others."""
        if self._remove_link(split):
            self._describe_splits({})
            return
        listed = set()
        with contextlib.suppress(DataError):
            if manifest := self.manifest(split):
                listed = {*manifest.table.names, *self._left_by_append(manifest)}
        names = [
            name
            for name in filter(_SHARD_NAME.fullmatch, self._list(split))
            if name in listed or (not listed and self._is_our_shard(split, name))
        ]
        # What `export` wrote would be stale.
        small = {SKIPPED_NAME, *companions.NAMES, *map(companions.dali_name, names)}
        small |= {n for n in self._list(split) if _APPEND_NUMBER.sub("", n) in _TABLE_NAMES}
        self._remove(split, [MANIFEST_NAME])  # first
        if split:
            self._describe_splits({})
        self._remove(split, [*sorted(small.intersection(self._list(split))), *names])

    def publish(self, work: SplitWork, names: list[str], manifest: Manifest | None = None) -> None:
        """Bring finished files in from the workspace, and then write the manifest."""
        files = {name: work.file_names.get(name, name) for name in names}
        if manifest:
            shards = list(filter(_SHARD_NAME.fullmatch, names))
            self._check_names_are_free(work.split, shards, replacing_ours=not manifest.earlier)
        if manifest and manifest.earlier:  # its index goes first, and tells whose the rest are
            index = manifest.file(INDEX_NAME)
            self._transfer(work.folder, {index: files.pop(index)}, work.split)
        self._transfer(work.folder, files, work.split)
        if manifest:
            self.republish(manifest)

    def republish(self, manifest: Manifest) -> None:
        """Write the files that repeat what the manifest says, and then the manifest."""
        split = manifest.origin["split"]
        exported = {n: _EXPORTED[n](manifest) for n in self._list(split) if n in _EXPORTED}
        self._write(split, companions.for_a_packed_folder({"": manifest}) | exported)
        if split:
            self._describe_splits({split: manifest})
        self._write(split, {MANIFEST_NAME: manifest.encode()})

    def undo_unfinished_append(self, manifest: Manifest) -> None:
        if left := self._left_by_append(manifest):
            self.republish(manifest)
            self._remove(manifest.origin["split"], left[:-1])
            self._remove(manifest.origin["split"], left[-1:])

    def _left_by_append(self, manifest: Manifest) -> list[str]:
        """The files of an append that died before it wrote its manifest, with its index last."""
        split = manifest.origin["split"]
        present = self._list(split)
        tables = [name_after(len(manifest.earlier) + 1, name) for name in reversed(_TABLE_NAMES)]
        if tables[-1] not in present:
            return []
        shards = {*filter(_SHARD_NAME.fullmatch, present)} - {*manifest.table.names}
        ours = [name for name in sorted(shards) if self._is_our_shard(split, name)]
        return ours + [name for name in tables if name in present]

    def _check_names_are_free(self, split: str, shards: list[str], replacing_ours: bool) -> None:
        for name in sorted({*shards} & {*self._list(split)}):
            if not (replacing_ours and self._is_our_shard(split, name)):
                where = self.folder.child(split).describe(name)
                raise ShardkitError(
                    f"{where} is in the way of a new shard, and is not one of the dataset's. Move "
                    "it, and the same command carries on."
                )

    def _describe_splits(self, new: dict[str, Manifest]) -> None:
        """Tell timm and Hugging Face of the splits that are whole, and of `new`."""
        found = self._own_splits() | new
        splits = {name: found[name] for name in split_order(found)}
        files = companions.for_a_packed_folder(splits)
        if splits:
            self._write("", files)
        else:
            self._remove("", [name for name in self._list("") if name in files])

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

    def _transfer(self, folder: Folder, files: Mapping[str, str], split: str) -> None:
        """`files` gives, for each name in the split, the file's name in `folder`."""
        target = self.folder.child(split)
        permissions = dataset_permissions(target, self.folder)

        def transfer(name: str) -> None:
            self.workspace.check_lock(ask=False)
            if permissions:
                permissions.give_to(Path(folder.location, files[name]))
            folder.transfer(files[name], target, name)

        self.workspace.check_lock()
        target.make()
        target.each(transfer, list(files))
        target.sync()

    def _write(self, split: str, files: Mapping[str, bytes]) -> None:
        """By way of the workspace, so that a crash leaves no temporary file in a dataset."""
        for name, data in files.items():
            self.workspace.scratch.put(f"{name}.new", data)
        self._transfer(self.workspace.scratch, {name: f"{name}.new" for name in files}, split)

    def _remove(self, split: str, names: list[str]) -> None:
        folder = self.folder.child(split)
        if names:
            self.workspace.check_lock()
            folder.each(folder.remove, names)
            folder.sync()
        if self.path and split:
            with contextlib.suppress(OSError):
                (self.path / split).rmdir()  # if it is empty

    def _remove_link(self, split: str) -> bool:
        """A dataset that is only linked here may be shared, or be the source."""
        link = self.path / split if self.path and split else None
        if link and link.is_symlink() and (link / MANIFEST_NAME).exists():
            link.unlink()
            return True
        return False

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
        return self._is_our_shard(split, shard_name(0))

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
    def has_typed_fields(self) -> bool:
        manifest = self.manifests.get(self.named_split) or next(iter(self.manifests.values()))
        return TYPED_FIELDS in manifest.origin

    def stored_columns(self) -> dict[str, bool]:
        """Whether each key of the `json` fields is numbers, where it is that or text."""
        found = {}
        for split, manifest in self.manifests.items() if self.has_typed_fields else ():
            with contextlib.suppress(FileNotFoundError, DamagedColumns):
                for name, kinds in (
                    ColumnFile(self.dest.folder.child(split), manifest).kinds().items()
                ):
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
        manifest = self.manifests.get(self.named_split) or next(iter(self.manifests.values()))
        return with_own_options(given, manifest.origin, self._location(manifest.origin["split"]))

    def sources(self, detected: Detected) -> dict[str, Source]:
        """By the split of DEST that each goes to."""
        splits, where = dict(detected.splits), self._location(self.named_split)
        if "" not in splits and ("" in self.manifests or self.named_split):
            raise UsageError(
                f"The source has splits ({', '.join(splits)}), and {where} is a single dataset. "
                "Give one split as the source."
            )
        if "" in splits and "" not in self.manifests and not self.named_split:
            raise UsageError(
                f"The source has no splits, and {where} has ({', '.join(self.manifests)}). Name "
                f"the one that it belongs to, as in {self._location(next(iter(self.manifests)))}."
            )
        return {self.named_split: splits[""]} if self.named_split else splits

    def _location(self, split: str) -> str:
        return self.dest.folder.child(split).location


def _refusal(what: str, causes: Mapping[str, str]) -> str:
    return (
        f"{what} that was made differently: {'; '.join(causes.values())}. Undo that, choose "
        "another destination, or add --overwrite to replace it."
    )


def _linked_from(folder: Path) -> Iterator[Path]:
    """The tars and folders that links in `folder` point to."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and (entry.name.endswith(".tar") or os.path.isdir(entry)):
                yield Path(os.path.realpath(entry))
