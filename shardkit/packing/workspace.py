"""A pack's unfinished work, in DEST/.packing, kept so that the same command can carry on.

    lock, or lock-N         held by the pack that is running
    job.json                what the work is for
    journal.json            the changes to DEST that are being published
    work-JOB/split-NAME/    runs, shards under random names, and a note on each finished shard
    work-RANDOM/            what is not worth resuming

Workers write here themselves, so with a bucket they need no shared disk. Those of a killed pack
may live a little longer. They cannot touch a dataset, as only the driver publishes, nor another
job's work, as JOB is a digest. It also covers shardkit's code and the image libraries, so the work
of another version is never found, and is done again.
"""

import contextlib
import dataclasses
import functools
import io
import json
import secrets
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.changing import JOURNAL_NAME, WORK_NAME, Change, Journal
from shardkit.format.manifest import Shard
from shardkit.format.record import RECORD
from shardkit.format.shard import ShardIndex
from shardkit.packing.runs import Run, load_run
from shardkit.sources.base import digest
from shardkit.storage import Folder
from shardkit.storage.local import UNFINISHED
from shardkit.storage.store import Taken
from shardkit.workers.build import this_build

_JOB_NAME = "job.json"

Origins = dict[str, dict[str, Any]]  # by split: what a job is to make
APPENDED_TO = "onto"  # a key that only the origins of an append have
REPLACING = "replacing"  # and one that only those of a replacement have


class Workspace:
    def __init__(self, dest: Folder) -> None:
        self._dest, self.folder = dest, dest.child(WORK_NAME)
        self.scratch_name = f"work-{secrets.token_hex(4)}"
        self.scratch = self.folder.child(self.scratch_name)
        self._lock = self.folder.lock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only pack at work here. At the end, remove all that is not worth resuming."""
        try:
            self._lock.acquire()
        except Taken:
            raise ShardkitError(
                f"Another pack is writing to {self._dest.location}. Wait for it to end, or choose "
                "another destination."
            ) from None
        try:
            self._remove_work(keep=self.job())
            self.scratch.make()
            yield
        finally:
            try:
                with contextlib.suppress(OSError, ShardkitError):
                    self._remove_work(keep=self.job())
            finally:  # after Ctrl-C too, as a notebook's process lives on
                self._lock.release()

    def check_lock(self, *, ask: bool = True) -> None:
        """Before a change: a pack that stalled may have been taken for dead."""
        with contextlib.suppress(Taken):
            if ask:
                self._lock.check()
        if self._lock.lost:
            raise ShardkitError(
                f"Another pack has taken over {self._dest.location}, as this one stalled or lost "
                "its connection. Let that one finish."
            )

    def exists(self) -> bool:
        return WORK_NAME in self._dest.entries()

    def job(self) -> Origins | None:
        """What `begin` was given, if it is unfinished."""
        job = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            data = self.folder.get(_JOB_NAME)
            with contextlib.suppress(ValueError, RecursionError):
                job = json.loads(data)
        whole = isinstance(job, dict) and all(
            isinstance(origin, dict) and "/" not in split and split != ".."
            for split, origin in job.items()
        )
        return job if whole else None

    def journal(self) -> Journal | None:
        try:
            return Journal.of(self._dest)
        except ValueError as error:
            raise ShardkitError(
                f"{self.folder.location} is damaged: {error}. Remove {JOURNAL_NAME} from it, and "
                "pack again with --overwrite."
            ) from None

    def begin(self, job: Origins) -> None:
        self._remove_work(keep=None)
        self.scratch.make()
        self.folder.put(_JOB_NAME, json.dumps(job).encode())

    def end(self) -> None:
        self.check_lock()
        self.folder.remove(_JOB_NAME)

    def has(self, split: str) -> bool:
        journal = self.journal()
        changing = [each.split for each in journal.changes if each.manifest] if journal else []
        return split in (*(self.job() or ()), *changing)

    def is_replacing(self) -> bool:
        return any(REPLACING in origin for origin in (self.job() or {}).values())

    def has_finished_work(self) -> bool:
        folder = self.folder.child(_folder_name(self.job()))
        splits = [folder.child(name) for name in folder.entries() if name.startswith("split-")]
        return any(not name.endswith(UNFINISHED) for split in splits for name in split.entries())

    def work_on(self, split: str, *, resumable: bool = True) -> "SplitWork":
        above = _folder_name(self.job()) if resumable else self.scratch_name
        return SplitWork(self, split, (above, f"split-{split}"))

    def _remove_work(self, keep: Origins | None) -> None:
        self.check_lock()
        entries = self.folder.entries()
        for name in () if JOURNAL_NAME in entries else entries:  # a dataset may lie in the work
            if name.endswith(UNFINISHED):
                self.folder.remove(name)
            elif name.startswith("work-") and (not keep or name != _folder_name(keep)):
                self.folder.child(name).remove_all()


class SplitWork:
    """The finished runs and shards of one split."""

    def __init__(self, workspace: Workspace, split: str, way: tuple[str, str]) -> None:
        self._workspace, self.split, self._way = workspace, split, way
        self.folder = workspace.folder.child(way[0]).child(way[1])
        self.file_names: dict[str, str] = {}  # of the finished shards, by the names they will get
        self.folder.make()

    def files(self, names: Iterable[str]) -> dict[str, str]:
        """What finished files are called here, by the names they will get."""
        return {name: self.file_names.get(name, name) for name in names}

    def change(self, names: Iterable[str], removed: Iterable[str], manifest: str | None) -> Change:
        return Change(self.split, self._way, self.files(names), sorted(removed), manifest)

    def label(self, verb: str) -> str:
        """For a progress bar."""
        return f"{verb} {self.split}".rstrip()

    def check_lock(self) -> None:
        self._workspace.check_lock(ask=False)

    def runs(self, parts: Collection[str]) -> list[Run]:
        """The whole runs that hold entries of these parts only, and no entry twice."""
        listing = self.folder.entries()
        names = [name for name in listing if name.endswith(".run")]
        found = self.folder.each(functools.partial(load_run, self.folder), names)
        taken: dict[str, list[tuple[int, int]]] = {part: [] for part in parts}
        runs = []
        # After a crash in a merge, the merged run lies beside its inputs, and goes first.
        for run in sorted(filter(None, found), key=lambda run: -len(run.notes.covers)):
            if all(
                part in taken and all(stop <= low or high <= start for low, high in taken[part])
                for part, start, stop in run.notes.covers
            ):
                for part, start, stop in run.notes.covers:
                    taken[part].append((start, stop))
                runs.append(run)
        self._remove_others(listing, (".run", UNFINISHED), {run.name for run in runs})
        return runs

    def shards(self, plan: str) -> dict[str, Shard]:
        """The finished shards of the plan with this digest, by name."""
        sizes, found = self.folder.entries(), {}
        names = [name.removesuffix(".index") for name in sizes if name.endswith(".index")]
        for note in filter(None, self._notes(names)):
            if note.plan == plan and sizes.get(note.file_name) == note.shard.size:
                found[note.shard.name] = note.shard
                self.file_names[note.shard.name] = note.file_name
        self._remove_others(sizes, (".tar",), set(self.file_names.values()))
        return found

    def keep_shard(self, file_name: str, shard: Shard, index: ShardIndex, plan: str) -> None:
        self.check_lock()
        self.folder.put(f"{shard.name}.index", _ShardNote(file_name, plan, shard, index).encode())
        self.file_names[shard.name] = file_name

    def index_parts(self, shards: Sequence[Shard]) -> Iterator[ShardIndex]:
        """Of finished shards, which are seen to be still there."""
        sizes, notes = self.folder.entries(), self._notes([shard.name for shard in shards])
        for shard, note in zip(shards, notes, strict=True):
            file_name = self.file_names[shard.name]
            if note is None or (note.shard, sizes.get(file_name)) != (shard, shard.size):
                raise ShardkitError(
                    f"{self.folder.describe(file_name)} changed while the pack ran. The same "
                    "command makes it again."
                )
            yield note.index

    def discard(self) -> None:
        self._workspace.check_lock()
        self.folder.remove_all()

    def _notes(self, names: Sequence[str]) -> Iterator["_ShardNote | None"]:
        """A few at a time, so that memory does not grow with the dataset."""
        step = self.folder.parallel_reads
        for start in range(0, len(names), step):
            yield from self.folder.each(self._note, names[start : start + step])

    def _note(self, shard_name: str) -> "_ShardNote | None":
        try:
            return _ShardNote.decode(self.folder.get(f"{shard_name}.index"))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def _remove_others(self, names: Collection[str], ends: tuple[str, ...], keep: set[str]) -> None:
        stale = [name for name in names if name.endswith(ends) and name not in keep]
        self.folder.each(self.folder.remove, stale)


@dataclasses.dataclass(frozen=True)
class _ShardNote:
    """Says that a shard is finished, and holds its part of the index."""

    file_name: str
    plan: str
    shard: Shard
    index: ShardIndex

    def encode(self) -> bytes:
        columns = self.index.columns
        tables = self.index.records.tobytes(), self.index.original_sizes.tobytes()
        body = b"".join([*tables, *columns.values(), self.index.names])
        sizes = [[name, len(data)] for name, data in columns.items()]
        head = json.dumps([self.plan, dataclasses.astuple(self.shard), zlib.crc32(body), *sizes])
        return f"{self.file_name}\n{head}\n".encode() + body

    @classmethod
    def decode(cls, data: bytes) -> "_ShardNote":
        file_name, head, body = data.split(b"\n", 2)
        plan, values, checksum, *sizes = json.loads(head)
        if checksum != zlib.crc32(body):
            raise ValueError("the note is damaged")
        shard = Shard(*values)
        records = np.frombuffer(body, RECORD, shard.samples)
        originals = np.frombuffer(body, "<u4", 2 * shard.samples, records.nbytes).reshape(-1, 2)
        rest = io.BytesIO(body[records.nbytes + originals.nbytes :])
        columns = {name: rest.read(size) for name, size in sizes}
        index = ShardIndex(records, rest.read(), columns, originals)
        return cls(file_name.decode(), plan, shard, index)


def _folder_name(job: Origins | None) -> str:
    return f"work-{digest([json.dumps([job, this_build()], sort_keys=True)])}"
