"""Checking every byte of a dataset in one pass, and going on past whatever is damaged."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from shardkit.errors import DataError
from shardkit.format.columns import COLUMNS_NAME, FIELD, ColumnFile, DamagedColumns
from shardkit.format.index import DamagedIndex, Index
from shardkit.format.manifest import Manifest, Shard
from shardkit.format.record import ENTRY_BYTES, RECORD, SIZES_NAME, seals
from shardkit.format.sections import INDEX_NAME
from shardkit.storage import Store
from shardkit.storage.store import Unavailable
from shardkit.storage.stream import FileStream, Submit

_RECORDS_PER_READ = 1 << 14
_MISMATCH = "its checksum does not match"


@dataclass
class DamagedSample:
    index: int
    key: str | None  # None if the index has lost it
    cause: str


@dataclass
class DamagedFile:
    name: str
    causes: list[str] = field(default_factory=list)  # of the file as a whole
    samples: list[DamagedSample] = field(default_factory=list)


@dataclass
class Verification:
    path: str
    samples: int = 0
    shards: int = 0
    bytes: int = 0
    decoded: bool = False
    unchecked: int = 0  # samples whose entries in the index are lost
    undecodable: int = 0  # samples that are as they were stored, and yet do not decode
    damaged: list[DamagedFile] = field(default_factory=list)
    packed: bool = False  # by `shardkit pack`, which can therefore rebuild it
    split: str = ""  # of the source
    appends: int = 0

    @property
    def ok(self) -> bool:
        return not self.damaged


class SampleDecoder(Protocol):
    """Tries to decode the samples whose checksums match."""

    def tasks(self, records: np.ndarray) -> np.ndarray:
        """A row for each record, which comes back to `add`."""

    def add(self, number: int, task: np.ndarray, span: memoryview) -> None: ...

    def finish(self) -> list[DamagedSample]:
        """Those added since the last call that do not decode."""


def check_dataset(
    store: Store,
    manifest: Manifest,
    progress: Callable[[int], object] = lambda _: None,
    *,
    submit: Submit | None = None,
    decoder: SampleDecoder | None = None,
) -> Verification:
    """Check the index, and all shards. Damage is a result; Unavailable is raised.

    `progress` is told the bytes of shards as they are done. `submit` is as for a FileStream.
    """
    return _Checker(store, manifest, progress, submit, decoder).run()


class _Checker:
    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        progress: Callable[[int], object],
        submit: Submit | None,
        decoder: SampleDecoder | None,
    ) -> None:
        self._store, self._manifest, self._decoder = store, manifest, decoder
        self._progress, self._unreported = progress, 0
        self._stream = functools.partial(FileStream, store, submit=submit, keep_going=True)
        self._index: Index | None = None
        names = map(manifest.file, (INDEX_NAME, SIZES_NAME, COLUMNS_NAME))
        self._index_name, self._sizes_name, self._columns_name = names
        self._index_file = self._file = DamagedFile(self._index_name)
        facts = store.location, manifest.samples, len(manifest.shards), manifest.size
        packed, split = "options" in manifest.origin, str(manifest.origin.get("split", ""))
        self._result = Verification(*facts, decoder is not None, packed=packed, split=split)
        self._result.appends = len(manifest.earlier)

    def run(self) -> Verification:
        self._check_index()
        files, first = [self._index_file], 0
        for shard in self._manifest.shards:
            self._file, self._unreported = DamagedFile(shard.name), shard.size
            self._check_shard(shard, first)
            undecodable = self._decoder.finish() if self._decoder else []
            self._result.undecodable += len(undecodable)
            self._file.samples += undecodable
            self._name_samples()
            self._advance(self._unreported)
            files.append(self._file)
            first += shard.samples
        if FIELD in self._manifest.fields:
            files.append(self._check_columns())
        if self._manifest.original_sizes:
            files.append(self._check_sizes())
        self._result.damaged = [file for file in files if file.causes or file.samples]
        return self._result

    def _check_columns(self) -> DamagedFile:
        try:
            with contextlib.suppress(FileNotFoundError):  # a dataset is whole without them
                ColumnFile(self._store, self._manifest).check()
        except DamagedColumns as error:
            return DamagedFile(self._columns_name, [error.cause])
        return DamagedFile(self._columns_name)

    def _check_sizes(self) -> DamagedFile:
        self._file, expected = DamagedFile(self._sizes_name), self._manifest.samples * ENTRY_BYTES
        if (size := self._size(self._sizes_name)) == expected:
            self._check_digest(self._sizes_name, expected, self._manifest.original_sizes)
        elif size is not None:
            self._file.causes.append(f"it has {size:,} bytes, not {expected:,}")
        return self._file

    def _check_digest(self, name: str, size: int, expected: str) -> None:
        stream = self._stream(name, size, keep_cached=True)  # it is read again in pieces
        sha256 = stream.sha256(size)
        if failure := stream.failure_in(0, size):
            self._file.causes.append(f"it cannot be read: {failure}")
        elif sha256 != expected:
            self._file.causes.append(_MISMATCH)

    def _advance(self, size: int) -> None:
        self._unreported -= size
        self._progress(size)

    def _check_index(self) -> None:
        if (size := self._size(self._index_name)) is None:
            return
        self._check_digest(self._index_name, size, self._manifest.index.sha256)
        with self._noting_index_damage():
            self._index = Index(self._store, self._manifest)
            self._index.marks()

    def _check_shard(self, shard: Shard, first: int) -> None:
        size = self._size(shard.name)
        if size not in (None, shard.size):
            self._file.causes.append(f"it has {size:,} bytes, not {shard.size:,}")
        end = min(size or 0, shard.size)
        stream = self._stream(shard.name, end, progress=self._advance)
        known = 0
        for number, records in self._sound_records(first, first + shard.samples):
            known += len(records)
            tasks = self._decoder.tasks(records) if self._decoder else records
            entries = records[["offset", "size", "checksum"]].tolist()
            for row, (offset, length, checksum) in enumerate(entries):
                if offset + length > end:
                    cause = "the shard ends before it does" if size else "it is lost with its shard"
                elif offset < stream.position:
                    cause = "the index has it overlap the sample before"
                elif zlib.crc32(span := stream.span(offset, length)) == checksum:
                    if self._decoder:
                        self._decoder.add(number + row, tasks[row : row + 1], span)
                    continue
                elif failure := stream.failure_in(offset, offset + length):
                    cause = f"it lies in a block that cannot be read: {failure}"
                else:
                    cause = _MISMATCH
                self._file.samples.append(DamagedSample(number + row, None, cause))
        self._result.unchecked += shard.samples - known
        if known == shard.samples and end == shard.size:
            stream.skip_to(end)
            if stream.gap_checksum != shard.gap_checksum:
                self._file.causes.append("bytes outside its samples have changed")
        if stream.failures and not (self._file.causes or self._file.samples):
            self._file.causes.append(f"it cannot be read: {stream.failures[0][1]}")

    def _sound_records(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of entries that can be trusted, each with the number of its first sample."""
        for block in range(start, stop, _RECORDS_PER_READ) if self._index else ():
            for first, end in self._sealed_runs(block, min(block + _RECORDS_PER_READ, stop)):
                with self._noting_index_damage():
                    assert self._index
                    yield first, self._index.records(first, end)

    def _sealed_runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        with self._noting_index_damage():
            size = RECORD.itemsize
            data = self._store.read(self._index_name, start * size, (stop - start) * size)
            records = np.frombuffer(data, RECORD)
            sealed = records["seal"] == seals(records, start)
            edges = start + np.flatnonzero(np.diff(sealed, prepend=False, append=False))
            if not sealed.all():
                sample = start + int(sealed.argmin())
                self._note_index(f"the entry of sample {sample} in {self._file.name} is wrong")
            return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
        return []

    def _name_samples(self) -> None:
        """Neighbours share a read, as a lost shard has thousands."""
        samples = {sample.index: sample for sample in self._file.samples}
        numbers = np.array(sorted(samples), np.int64)
        self._file.samples = [samples[number] for number in numbers.tolist()]
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if samples else ():
            with self._noting_index_damage():
                assert self._index
                first = int(run[0])
                names = self._index.names(first, self._index.records(first, first + len(run)))
                for number, name in enumerate(names, first):
                    samples[number].key = name

    def _size(self, name: str) -> int | None:
        try:
            return self._store.size(name)
        except Unavailable:
            raise
        except FileNotFoundError:
            self._file.causes.append("it is missing")
        except OSError as error:
            self._file.causes.append(f"it cannot be read: {error.strerror or error}")
        return None

    @contextlib.contextmanager
    def _noting_index_damage(self) -> Iterator[None]:
        try:
            yield
        except (DataError, OSError) as error:
            raise_if_unavailable(error)
            self._note_index(error.cause if isinstance(error, DamagedIndex) else str(error))

    def _note_index(self, cause: str) -> None:
        if cause not in self._index_file.causes[-10:]:
            self._index_file.causes.append(cause)


def raise_if_unavailable(error: Exception) -> None:
    for each in (error, error.__cause__):
        if isinstance(each, Unavailable):
            raise each
