"""Finished files leave the workspace, so that all datasets in DEST change at one moment.

1. The journal lists the changes.
2. A signpost takes each manifest's place. It still leads to the old dataset.
3. The journal is marked as committed. From here on, every signpost leads to the new dataset.
4. The old files go, the new ones move in, and the new manifests replace the signposts.

Whoever has the lock next undoes a journal that is not committed, and finishes one that is. Where
there is no old dataset to keep, the new manifest is the commitment, and steps 2 and 3 are left out.
`format/changing.py` is the readers' side of this. Other libraries know no signposts, so while
shards move, a file that is no tar lies among them and stops whoever reads `shard-*.tar`.
"""

import contextlib
import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.format.changing import INCOMPLETE_NAME, JOURNAL_NAME, Change, Journal, Signpost
from shardkit.format.manifest import MANIFEST_NAME
from shardkit.format.permissions import dataset_permissions, folder_mode
from shardkit.packing.workspace import Origins, Workspace
from shardkit.storage import Folder, LocalStore

_INCOMPLETE = b"Shards are missing here. If the pack was stopped, the same command finishes it.\n"


class Publisher:
    def __init__(self, root: Folder) -> None:
        self._root, self.workspace = root, Workspace(root)
        self.completed: Origins | None = None  # a stopped pack's job, whose journal we finished

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, with no change half made. A folder that was made in vain goes."""
        on_disk = isinstance(self._root, LocalStore)
        with contextlib.ExitStack() as stack:
            if on_disk and not os.path.exists(self._root.location):
                stack.callback(_remove_if_empty, self._root.location)
            stack.enter_context(self.workspace.locked())
            if permissions := dataset_permissions(self._root):
                permissions.guard(Path(self.workspace.folder.location))
            self._recover()
            try:
                yield
            except BaseException:
                if on_disk:  # it takes a moment. A bucket would copy all shards, or has just failed
                    with contextlib.suppress(OSError, ShardkitError):
                        self._recover()
                raise

    def commit(self, changes: Sequence[Change], links: Collection[str] = ()) -> None:
        """Manifests are written in this order. Of the splits that are `links`, only those go."""
        for each in changes:  # while the old files are there to tell
            self._give_permissions(each.staging(self._root), each.files.values(), each.split)
        modes = {c.split: folder_mode(self._root, c.split) for c in changes if c.manifest}
        for split in links:  # what it leads to may be shared
            self._root.remove(split)
        for split, mode in modes.items():
            if mode is not None:
                Path(self._root.location, split).mkdir(mode, exist_ok=True)
        old = {each.split: self._old(each.split) for each in changes if each.manifest is not None}
        self._note(Journal(changes))
        if any(old.values()):
            for split, before in old.items():
                self._set_manifest(split, Signpost(split, before).encode())
            self._note(Journal(changes, committed=True))
            self._finish(changes)
        else:
            self._move(changes)
        self._forget()

    def place(self, folder: Folder, files: Mapping[str, str], split: str) -> None:
        """Publish files that need no journal, as a dataset is whole before and after each."""
        self._give_permissions(folder, files.values(), split)
        self.transfer(folder, files, split)

    def transfer(self, folder: Folder, files: Mapping[str, str], split: str) -> None:
        """`files` gives, for each name in the split, that in `folder`."""
        target = self._root.child(split)

        def transfer(name: str) -> None:
            self.workspace.check_lock(ask=False)
            folder.transfer(files[name], target, name)

        if files:
            self.workspace.check_lock()
            target.make()
            target.each(transfer, list(files))
            target.sync()

    def signpost(self, split: str) -> Signpost | None:
        with contextlib.suppress(ValueError, RecursionError):
            return Signpost.decode(self._stored(split))
        return None

    def _recover(self) -> None:
        if not (journal := self.workspace.journal()):
            return
        if journal.committed:
            self._finish(journal.changes)
            self.completed = self.workspace.job()
            self.workspace.end()
        else:
            self._undo(journal.changes)
        self._forget()

    def _finish(self, changes: Sequence[Change]) -> None:
        """It may have been begun, or even done, before."""
        waiting = [c for c in changes if c.manifest is not None and self.signpost(c.split)]
        for change in waiting:  # a copy of the folder must not pass for the old dataset
            self._set_manifest(change.split, Signpost(change.split, b"").encode())
        self._move([each for each in changes if each.manifest is None or each in waiting])
        for change in changes:
            self.remove_if_empty(change.split)

    def _move(self, changes: Sequence[Change]) -> None:
        """Old shards go first, so that a pattern never finds them beside new ones."""
        arrivals, incomplete = [], [each.split for each in changes if _moves_shards(each)]
        for split in incomplete:
            self._put(split, INCOMPLETE_NAME, _INCOMPLETE)
        for change in changes:
            staged = (staging := change.staging(self._root)).entries()
            files = {name: file for name, file in change.files.items() if file in staged}
            arrived = change.files.keys() - files.keys()
            self._remove(change.split, [name for name in change.removed if name not in arrived])
            arrivals.append((staging, files, change.split))
        for arrival in arrivals:
            self.transfer(*arrival)
        for split in incomplete:
            self._remove(split, [INCOMPLETE_NAME])
        for change in changes:
            if change.manifest is not None:
                self._set_manifest(change.split, change.manifest.encode())

    def _undo(self, changes: Sequence[Change]) -> None:
        changes = [each for each in changes if each.manifest is not None]
        was_moving = not any(self._old(each.split) for each in changes)
        for change in changes:
            if signpost := self.signpost(change.split):
                self._set_manifest(change.split, signpost.before)
            if was_moving:
                self._remove(change.split, list(change.files))
                self._remove(change.split, [INCOMPLETE_NAME] * _moves_shards(change))
            self.remove_if_empty(change.split)

    def _old(self, split: str) -> bytes:
        """The manifest, even if the workspace was deleted while a signpost stood in its place."""
        return signpost.before if (signpost := self.signpost(split)) else self._stored(split)

    def _stored(self, split: str) -> bytes:
        try:
            return self._root.child(split).get(MANIFEST_NAME)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def _set_manifest(self, split: str, data: bytes) -> None:
        if data:
            self._put(split, MANIFEST_NAME, data)
        else:
            self._remove(split, [MANIFEST_NAME])

    def _put(self, split: str, name: str, data: bytes) -> None:
        """By way of the workspace, so that a crash leaves no temporary file in a dataset."""
        self.workspace.scratch.put(staged := f"{name}.new", data)
        self.place(self.workspace.scratch, {name: staged}, split)

    def _give_permissions(self, folder: Folder, names: Iterable[str], split: str) -> None:
        if permissions := dataset_permissions(self._root.child(split), self._root):
            for name in names:
                permissions.give_to(Path(folder.location, name))

    def _remove(self, split: str, names: Sequence[str]) -> None:
        if names:
            self.workspace.check_lock()
            folder = self._root.child(split)
            folder.each(folder.remove, names)
            folder.sync()

    def remove_if_empty(self, split: str) -> None:
        if split and isinstance(self._root, LocalStore):
            _remove_if_empty(self._root.describe(split))

    def _note(self, journal: Journal) -> None:
        self.workspace.check_lock()
        self.workspace.folder.put(JOURNAL_NAME, journal.encode())
        self._give_permissions(self.workspace.folder, [JOURNAL_NAME], "")

    def _forget(self) -> None:
        self.workspace.check_lock()
        self.workspace.folder.remove(JOURNAL_NAME)
        self.workspace.folder.sync()


def _moves_shards(change: Change) -> bool:
    """More than one, so that there is a moment when only some are there."""
    return sum(name.endswith(".tar") for name in {*change.files, *change.removed}) > 1


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)


def remedy_for(error: OSError) -> str | None:
    """For a file system that cannot publish a file at all."""
    refused_rename = error.errno == errno.EPERM and error.filename2 is not None
    if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP) or refused_rename:
        return (
            "Its file system must be able to rename files. If it is a mounted bucket, as with "
            "mountpoint-s3, give the bucket's URL in its place: s3://BUCKET/FOLDER."
        )
    return None
