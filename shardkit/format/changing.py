"""A dataset that is being replaced or appended to reads as the whole old one or the whole new one.

Files cannot all be swapped at once, least of all in a bucket. So while they move, a signpost stands
in the place of each manifest, and one file in the workspace says which dataset counts: the journal.
`packing/publishing.py` writes both.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from shardkit.storage import Folder, LocalStore, Store
from shardkit.storage.store import Versions

T = TypeVar("T")

WORK_NAME = ".packing"
JOURNAL_NAME = "journal.json"
INCOMPLETE_NAME = "shard-000000-incomplete.tar"  # it sorts before the first shard
# A shardkit that knows no signposts refuses this version, and so reads no mixture either.
# A manifest of the same version begins otherwise.
_SIGNPOST_HEAD = b'{"format": "shardkit", "version": 3, "changing": '
_MISSING = (FileNotFoundError, PermissionError)  # the second from a bucket that cannot be listed


@dataclass(frozen=True)
class Change:
    """What becomes of one folder: a split, or DEST itself for ""."""

    split: str
    work: Sequence[str] = ()  # the way from the workspace to the folder with the new files
    files: Mapping[str, str] = field(default_factory=dict)  # their names there, by final name
    removed: Sequence[str] = ()  # before any new file arrives
    manifest: str | None = None  # the new one's text, or "" to remove it. None leaves it alone.

    def staging(self, root: Folder) -> Folder:
        folder = root.child(WORK_NAME)
        for name in self.work:
            folder = folder.child(name)
        return folder


@dataclass(frozen=True)
class Journal:
    changes: Sequence[Change]
    committed: bool = False

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def of(cls, root: Folder) -> "Journal | None":
        """Raises ValueError if it is damaged."""
        try:
            body = json.loads(root.child(WORK_NAME).get(JOURNAL_NAME))
            changes = [Change(**each) for each in body["changes"]]
            for each in changes:
                _check_names(each.split, *each.work, *each.removed, *each.files)
                _check_names(*each.files.values())
                if not isinstance(each.manifest, str | None):
                    raise TypeError
            return cls(changes, body["committed"])
        except (*_MISSING, NotADirectoryError):
            return None
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("its journal does not decode") from None


@dataclass(frozen=True)
class Signpost:
    split: str
    before: bytes  # the old manifest, for as long as all its files are there

    def encode(self) -> bytes:
        rest = json.dumps([self.split, self.before.decode("latin-1")])
        return _SIGNPOST_HEAD + rest.encode() + b"}\n"

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Signpost | None":
        """None for any other file. Raises ValueError if it is damaged."""
        if not data.startswith(_SIGNPOST_HEAD):
            return None
        match json.loads(data)["changing"]:
            case [str(split), str(before)]:
                return cls(split, before.encode("latin-1"))
        raise ValueError("its signpost does not decode")

    def follow(self, folder: Folder) -> tuple[Store, bytes]:
        """The files and the manifest of the dataset that counts. No bytes if there is none."""
        roots = [folder.parent() if self.split else folder]
        if self.split and isinstance(folder, LocalStore):  # it may be a link, or be reached by one
            roots.append(LocalStore(os.path.realpath(folder.location)).parent())
        for root in filter(None, roots):
            journal = Journal.of(root)
            for change in journal.changes if journal and journal.committed else ():
                if change.split == self.split and change.manifest is not None:
                    files = Arriving(folder, change.staging(root), change.files)
                    return files, change.manifest.encode()
        return folder, self.before


def is_filling(folder: Folder) -> bool:
    """Whether a first pack, which needs no signpost, has moved only some files into the folder."""
    name = folder.location.rpartition("/")[2]
    for root, split in (folder, ""), (folder.parent(), name):
        with contextlib.suppress(ValueError):
            journal = Journal.of(root) if root else None
            if journal and any(each.split == split and each.manifest for each in journal.changes):
                return True
    return False


class Arriving(Store):
    """A new dataset's files. Each is in the workspace until it is at home."""

    def __init__(self, home: Folder, staging: Store, files: Mapping[str, str]) -> None:
        self.home, self._staging, self._waiting = home, staging, dict(files)
        self.location, self.parallel_reads = home.location, home.parallel_reads

    def size(self, name: str) -> int:
        return self._ask(name, lambda store, name: store.size(name))

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        self._ask(name, lambda store, name: store.read_into(name, offset, out))

    def stream_into(self, name: str, offset: int, out: memoryview, *, keep_cached: bool) -> None:
        self._ask(name, lambda s, name: s.stream_into(name, offset, out, keep_cached=keep_cached))

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        return self._ask(name, lambda store, name: store.read_scattered(name, offset, outs))

    def _ask(self, name: str, question: Callable[[Store, str], T]) -> T:
        if staged := self._waiting.get(name):
            try:
                return question(self._staging, staged)
            except _MISSING:
                self._waiting.pop(name, None)
        return question(self.home, name)


def _check_names(*names: str) -> None:
    if any("/" in name or name == ".." for name in names):
        raise ValueError("its journal names a file outside the folder")
