"""A pack's unfinished work, kept so that the same command can carry on after a crash.

lock           held by the pack that is running
job.json       what the work is for
scratch-XXXX/  files being written: only the driver moves one out, once it is whole
split-NAME/    finished runs, shards and their parts of the index
"""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Shard
from shardkit.format.record import RECORD
from shardkit.format.shard import ShardIndex
from shardkit.packing.places import Outbox, Place
from shardkit.packing.runs import Run, load_run
from shardkit.storage.publish import publishing


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # New for each attempt, as the workers of a killed one may still be writing in theirs.
        self.scratch = folder / f"scratch-{secrets.token_hex(4)}"
        self._job = folder / "job.json"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only pack at work here. At the end, remove all that is not worth resuming."""
        lock = self._lock()
        try:
            self._remove("scratch-*")
            self.scratch.mkdir()
            yield
        finally:
            with contextlib.suppress(OSError):
                self._remove("scratch-*")
                if not self._job.exists():
                    self._remove("split-*")
                    (self.folder / "lock").unlink()
            os.close(lock)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def exists(self) -> bool:
        return self.folder.exists()

    def job(self) -> dict[str, Any] | None:
        """What `begin` was given, by split, if it is unfinished."""
        try:
            return parse_job(self._job.read_bytes())
        except OSError:
            return None

    def begin(self, job: dict[str, Any]) -> None:
        self._remove("split-*")
        with publishing(self._job, self.scratch) as file:
            file.write(json.dumps(job).encode())

    def end(self) -> None:
        self._job.unlink(missing_ok=True)

    def has(self, split: str) -> bool:
        return split in (self.job() or ())

    def has_finished_work(self) -> bool:
        return any(self.folder.glob("split-*/*"))

    def shelf(self, split: str) -> "Shelf":
        return Shelf(self.folder / f"split-{split}", self.scratch)

    def spare_shelf(self) -> "Shelf":
        """For work that is not worth resuming."""
        return Shelf(self.scratch / "repair", self.scratch)

    def _lock(self) -> int:
        path = self.folder / "lock"
        while True:
            self.folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
                undo.callback(os.close, lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ShardkitError(
                        f"Another pack is writing to {self.folder.parent}. Wait for it to end, or "
                        "choose another destination."
                    ) from None
                except OSError as error:  # some cluster file systems are mounted without locks
                    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                        raise
                if os.path.samestat(os.fstat(lock), path.stat()):  # else its holder removed it
                    undo.pop_all()
                    return lock

    def _remove(self, pattern: str) -> None:
        for folder in self.folder.glob(pattern):
            remove_tree(folder)


class Shelf:
    """The finished work for one split."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.outbox: Outbox = scratch  # where tasks write
        folder.mkdir(exist_ok=True)

    def runs(self, parts: Collection[str]) -> list[Run]:
        """The whole runs that hold entries of these parts only, and no entry twice."""
        found = self._load_runs()
        taken: dict[str, list[tuple[int, int]]] = {part: [] for part in parts}
        runs = []
        # After a crash in a merge, the merged run lies beside its inputs, and goes first.
        for run in sorted(filter(None, found.values()), key=lambda run: -len(run.notes.covers)):
            if all(
                part in taken and all(stop <= low or high <= start for low, high in taken[part])
                for part, start, stop in run.notes.covers
            ):
                for part, start, stop in run.notes.covers:
                    taken[part].append((start, stop))
                runs.append(run)
                del found[run.path]
        for path in found:
            path.unlink()
        return runs

    def keep_run(self, run: Run) -> Run:
        os.replace(str(run.path), self.folder / run.path.name)
        return dataclasses.replace(run, path=self.folder / run.path.name)

    def keep_shard(self, path: Place, shard: Shard, index: ShardIndex, plan: str) -> None:
        """`plan` is a digest of all that decides the shard's contents."""
        os.replace(str(path), self.folder / shard.name)
        with publishing(self.folder / f"{shard.name}.index", self.scratch) as file:
            file.write(write_note(shard, index, plan))

    def shard(self, name: str, plan: str) -> tuple[Shard, ShardIndex] | None:
        """The finished shard of that name and plan, if there is one."""
        try:
            note = (self.folder / f"{name}.index").read_bytes()
            return read_note(note, plan, (self.folder / name).stat().st_size)
        except FileNotFoundError:
            return None

    def discard(self) -> None:
        remove_tree(self.folder)

    def _load_runs(self) -> dict[Place, Run | None]:
        return {path: load_run(path) for path in self.folder.glob("*.run")}


def parse_job(data: bytes) -> dict[str, Any] | None:
    try:
        job = json.loads(data)
    except (ValueError, RecursionError):
        return None
    whole = isinstance(job, dict) and all(
        isinstance(value, dict) and "/" not in split and split != ".."
        for split, value in job.items()
    )
    return job if whole else None


def write_note(shard: Shard, index: ShardIndex, plan: str) -> bytes:
    """A finished shard's part of the index."""
    body = index.records.tobytes() + index.names
    return json.dumps([plan, dataclasses.astuple(shard), zlib.crc32(body)]).encode() + b"\n" + body


def read_note(note: bytes, plan: str, size: int | None) -> tuple[Shard, ShardIndex] | None:
    """None unless it is whole, and of a shard with that plan and size."""
    head, _, body = note.partition(b"\n")
    try:
        its_plan, values, checksum = json.loads(head)
        shard = Shard(*values)
    except (ValueError, TypeError):
        return None
    if (its_plan, checksum, shard.size) != (plan, zlib.crc32(body), size):
        return None
    records = np.frombuffer(body, RECORD, shard.samples)
    return shard, ShardIndex(records, body[records.nbytes :])


def remove_tree(folder: Path) -> None:
    """A worker that has lost its driver may add a last file meanwhile, so try again."""
    for _ in range(20):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        time.sleep(0.1)
