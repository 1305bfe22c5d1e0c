"""Runs: temporary files of finished samples, sorted by key.

A run holds its samples, a table of them, notes in JSON and a footer. It is not synced to disk,
which would cost a hard disk several seeks; checksums catch what a power cut does to it.
"""

import dataclasses
import heapq
import itertools
import json
import operator
import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.record import Codec
from shardkit.format.shard import StoredImage
from shardkit.imaging.native import crc32
from shardkit.sources import keys
from shardkit.sources.base import Skip
from shardkit.storage import Folder
from shardkit.storage.store import ShortRead

# `payload` is what the image and the fields will take in a shard, without their tar headers.
ROW = np.dtype([("key", "<u8"), ("size", "<u4"), ("payload", "<u4"), ("checksum", "<u4")])
_FOOTER = struct.Struct("<QQI")  # rows, bytes of notes, checksum of both sections
_READ_BYTES = 4 << 20
_key = operator.itemgetter(0)

Row = tuple[int, int, bytes | memoryview]  # key, payload, encoded sample


class PackedSample(NamedTuple):
    """Ready for a shard, but for the labels that are still names."""

    name: str
    label: int | str | None
    image: StoredImage
    fields: Mapping[str, bytes]


@dataclass
class Notes:
    """What a run knows besides its samples."""

    covers: list[tuple[str, int, int]] = field(default_factory=list)  # part, start, stop
    source_bytes: int = 0
    skips: list[Skip] = field(default_factory=list)
    contents: dict[str, int] = field(default_factory=dict)  # each part's sum of entries' hashes
    folder: keys.CommonFolder = None  # of the absolute names
    labels: set[int | str] = field(default_factory=set)  # of the samples
    label_names: set[str] = field(default_factory=set)
    top_label: int = -1  # the highest integer label
    extensions: set[str] = field(default_factory=set)  # of the images
    fields: dict[str, int] = field(default_factory=dict)  # the samples with each
    imageless: int = 0  # the samples without an image
    array_types: dict[str, dict[str, str]] = field(default_factory=dict)  # a sample with each
    splits: set[str] = field(default_factory=set)  # those that the `json` fields name
    annotations: dict[str, int] = field(default_factory=dict)  # the samples with each
    box_names: set[str] = field(default_factory=set)
    top_box_label: int = -1
    fingerprints: list[str] = field(default_factory=list)  # of the samples, joined in any way
    # For each kind of `findings`: how many samples, and the first one's name.
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)

    def note_warning(self, kind: str, name: str, count: int = 1) -> None:
        before, first = self.warnings.get(kind, (0, name))
        self.warnings[kind] = before + count, min(first, name)

    def note_finding(self, name: str, kind: str, details: str) -> None:
        self.note_warning(kind, f"{name} ({details})" if details else name)

    def note_array(self, member: str, kind: str, name: str) -> None:
        kinds = self.array_types.setdefault(member, {})
        kinds[kind] = min(kinds.get(kind, name), name)

    def note_contents(self, part: str, total: int) -> None:
        self.contents[part] = (self.contents.get(part, 0) + total) % 2**64

    def count_annotation(self, member: str, count: int = 1) -> None:
        self.annotations[member] = self.annotations.get(member, 0) + count

    def count_fields(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self.fields[name] = self.fields.get(name, 0) + count

    def add(self, other: "Notes") -> None:
        self.covers += other.covers
        self.source_bytes += other.source_bytes
        self.skips += other.skips
        for part, total in other.contents.items():
            self.note_contents(part, total)
        self.folder = keys.shared(self.folder, other.folder)
        self.labels |= other.labels
        self.label_names |= other.label_names
        self.top_label = max(self.top_label, other.top_label)
        self.extensions |= other.extensions
        self.count_fields(other.fields)
        self.splits |= other.splits
        self.imageless += other.imageless
        for member, kinds in other.array_types.items():
            for kind, name in kinds.items():
                self.note_array(member, kind, name)
        self.fingerprints += other.fingerprints
        self.box_names |= other.box_names
        self.top_box_label = max(self.top_box_label, other.top_box_label)
        for member, count in other.annotations.items():
            self.count_annotation(member, count)
        for kind, (count, name) in other.warnings.items():
            self.note_warning(kind, name, count)


@dataclass(frozen=True)
class Run:
    name: str
    table: np.ndarray
    notes: Notes


@dataclass
class Resized:
    """All the runs of a split, and their totals."""

    runs: list[Run] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    samples: int = 0
    bad: list[Skip] = field(default_factory=list)  # the skips that count toward `--max-errors`
    excused: frozenset[tuple[str, str]] = frozenset()
    resumed: int = 0  # the samples that an earlier attempt had finished

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.notes.add(run.notes)
        self.samples += len(run.table)
        bad = (skip for skip in run.notes.skips if skip.error)
        self.bad += [skip for skip in bad if not (self.excused and self._is_excused(skip))]

    def excuse(self, skips: Iterable[Skip]) -> None:
        """A source that is appended again brings its old ones again."""
        self.excused = frozenset((skip.name, keys.without_places(skip.reason)) for skip in skips)

    def _is_excused(self, skip: Skip) -> bool:
        names = keys.tails(skip.name) if keys.is_absolute(skip.name) else [skip.name]
        return any((name, keys.without_places(skip.reason)) in self.excused for name in names)

    @property
    def entries(self) -> int:
        return self.samples + len(self.notes.skips)


@dataclass(frozen=True)
class Slice:
    """Consecutive samples of a run."""

    run_name: str
    offset: int
    table: np.ndarray


class DamagedRun(ShardkitError):
    """Its argument is the run's name."""


def encode_sample(sample: PackedSample) -> bytes:
    name, label, image, fields = sample
    sizes = {extension: len(data) for extension, data in fields.items()}
    picture = [image.extension, image.width, image.height, image.codec, image.original]
    head = json.dumps([name, label, sizes, *picture]).encode()
    return b"".join([len(head).to_bytes(4), head, *fields.values(), image.data])


def decode_sample(data: bytes | memoryview) -> PackedSample:
    position = 4 + int.from_bytes(data[:4])
    name, label, sizes, extension, width, height, codec, full = json.loads(bytes(data[4:position]))
    fields = {}
    for field_name, size in sizes.items():
        fields[field_name] = bytes(data[position : position + size])
        position += size
    original = (full[0], full[1]) if full else None
    image = StoredImage(data[position:], extension, width, height, Codec(codec), original)
    return PackedSample(name, label, image, fields)


def write_run(folder: Folder, rows: Iterable[Row], notes: Notes, durable: bool = False) -> Run:
    name, table = f"{secrets.token_hex(8)}.run", bytearray()
    with folder.writing(name, durable=durable) as file:
        for key, payload, data in rows:
            table += struct.pack("<QIII", key, len(data), payload, crc32(data))
            file.write(data)
        text = json.dumps(dataclasses.asdict(notes), default=list).encode()
        footer = _FOOTER.pack(len(table) // ROW.itemsize, len(text), crc32(table + text))
        file.write(table + text + footer)
    return Run(name, np.frombuffer(table, ROW), notes)


def load_run(folder: Folder, name: str) -> Run | None:
    """None if the file is not a whole run."""
    end = folder.size(name) - _FOOTER.size
    if end < 0:
        return None
    rows, text_size, checksum = _FOOTER.unpack(folder.read(name, end, _FOOTER.size))
    start = end - text_size - rows * ROW.itemsize
    if start < 0 or not text_size:
        return None
    tail = folder.read(name, start, end - start)
    if crc32(tail) != checksum:
        return None
    notes = Notes(**json.loads(tail[-text_size:]))
    notes.covers = [(part, first, stop) for part, first, stop in notes.covers]
    notes.skips = [Skip(**skip) for skip in vars(notes)["skips"]]
    notes.label_names, notes.labels = set(notes.label_names), set(notes.labels)
    notes.extensions, notes.box_names = set(notes.extensions), set(notes.box_names)
    notes.splits = set(notes.splits)
    return Run(name, np.frombuffer(tail, ROW, rows).copy(), notes)


def merged(folder: Folder, slices: Sequence[Slice]) -> Iterator[Row]:
    """One sample for each key in the slices, by rising key, holding a few megabytes of each."""
    # Most slices take one read, so starting them together overlaps the waits for a bucket.
    streams = folder.each(_started, [_read(folder, piece) for piece in slices])
    rows = heapq.merge(*streams, key=_key)
    return (next(alike) for _, alike in itertools.groupby(rows, _key))


def _started(rows: Iterator[Row]) -> Iterator[Row]:
    return itertools.chain(list(itertools.islice(rows, 1)), rows)


def _read(folder: Folder, piece: Slice) -> Iterator[Row]:
    table, offset = piece.table, piece.offset
    ends = offset + table["size"].cumsum(dtype=np.int64)
    first = 0
    while first < len(table):
        stop = min(len(table), int(ends.searchsorted(offset + _READ_BYTES)) + 1)
        block = np.empty(int(ends[stop - 1]) - offset, np.uint8).data
        try:
            folder.stream_into(piece.run_name, offset, block, keep_cached=True)
        except ShortRead:
            raise DamagedRun(piece.run_name) from None
        position = 0
        for key, size, payload, checksum in table[first:stop].tolist():
            data = block[position : position + size]
            if crc32(data) != checksum:
                raise DamagedRun(piece.run_name)
            yield key, payload, data
            position += size
        first, offset = stop, offset + position
