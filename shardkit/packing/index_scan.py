"""One tar's part of the index. Every image is decoded, so that no epoch will stop at a bad one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

from shardkit.errors import ShardkitError
from shardkit.format import tar
from shardkit.format.classes import ClassTable
from shardkit.format.manifest import Shard
from shardkit.format.record import NO_LABEL
from shardkit.format.shard import ShardIndex, ShardIndexBuilder
from shardkit.imaging.convert import BadImage, PixelRules
from shardkit.packing.options import PackOptions
from shardkit.packing.runs import Notes
from shardkit.packing.transcode import as_stored
from shardkit.sources.base import Skip, Unreadable
from shardkit.sources.names import base_name, is_clutter
from shardkit.sources.rules.members import find_label, image_field, key_and_field
from shardkit.storage import Store
from shardkit.storage.stream import FileStream

_MOST_BYTES, _MOST_MEMBERS = 1 << 30, 100  # of a sample


@dataclass(frozen=True)
class Scanned:
    shard: Shard
    index: ShardIndex
    label_names: list[str]  # until these are numbered, their records have the labels -2, -3...
    fields: set[str]
    skips: list[Skip]
    damage: str  # why the tar could not be read to its end
    notes: Notes  # of its pictures


@dataclass(frozen=True)
class ScanTask:
    """A task: one tar."""

    store: Store
    name: str
    size: int
    options: PackOptions
    classes: ClassTable

    def __call__(self) -> Scanned:
        try:
            first = _ScanPass(self, ())
            scanned = first.run()
            # Only the tar's end shows which samples were incomplete. Such a tar is read again.
            return _ScanPass(self, first.scattered).run() if first.scattered else scanned
        except OSError as error:
            where = self.store.describe(self.name)
            raise ShardkitError(f"Cannot read {where}: {error.strerror or error}.") from None


@dataclass
class _AdjacentMembers:
    key: str
    start: int
    stop: int = 0
    members: dict[str, tar.TarEntry] = field(default_factory=dict)
    flaw: str = ""


class _ScanPass:
    def __init__(self, scan: ScanTask, scattered: Collection[str]) -> None:
        self._scan, self._known_scattered = scan, scattered
        self._stream = FileStream(scan.store, scan.name, scan.size)
        self._index = ShardIndexBuilder()
        self._fields: set[str] = set()
        self._label_names: dict[str, int] = {}
        self._skips: list[Skip] = []
        self._notes = Notes()
        self._seen: dict[str, frozenset[str]] = {}  # each key's fields
        self._usual: frozenset[str] = frozenset()
        self._sample: _AdjacentMembers | None = None
        self.scattered: set[str] = set()

    def run(self) -> Scanned:
        scan, stream, end, damage = self._scan, self._stream, 0, ""
        try:
            for entry in tar.entries(stream.peek, 0, scan.size):
                if entry.start > end:  # blank blocks, between joined archives
                    self._close()
                end = entry.stop
                self._meet(entry)
        except tar.DamagedTar as error:
            damage = f"{error}, so what follows byte {end:,} is left out"
            self._skips.append(Skip(scan.name, damage))
            if self._sample and self._sample.members.keys() != self._usual:
                self._sample.flaw = "the tar is damaged, so the sample may be incomplete"
        self._close()
        stream.skip_to(scan.size)
        index = self._index.finish()
        shard = Shard(scan.name, len(index.records), scan.size, stream.gap_checksum)
        skips = list(dict.fromkeys(self._skips))
        return Scanned(
            shard, index, list(self._label_names), self._fields, skips, damage, self._notes
        )

    def _meet(self, entry: tar.TarEntry) -> None:
        (key, extension), end = key_and_field(entry.name), entry.stop
        if extension and entry.kind not in b"5D" and not is_clutter(base_name(entry.name)):
            if self._sample and (self._sample.key != key or extension in self._sample.members):
                self._close()
            sample = self._sample = self._sample or _AdjacentMembers(key, entry.start)
            sample.members[extension] = entry
            sample.stop = end
            if entry.kind not in b"0\0":
                sample.flaw = "a member is a link, or no plain file"
            if end - sample.start > _MOST_BYTES:
                sample.flaw = "the sample is larger than 1 GiB"
        elif self._sample and end - self._sample.start > _MOST_BYTES:
            self._close()  # it cannot go on past this other file
        if not self._sample or self._sample.flaw:  # it will not be needed, so it is not held
            self._stream.skip_to(end)

    def _close(self) -> None:
        sample, self._sample = self._sample, None
        if not sample:
            return
        fields = frozenset(sample.members)
        self._usual = self._usual if fields == self._usual else fields  # one object for many keys
        if self._seen.setdefault(sample.key, self._usual).isdisjoint(fields):
            self.scattered.add(sample.key)
        try:
            self._add(sample)
        except (Unreadable, BadImage) as problem:
            self._skips.append(Skip(f"{self._scan.name}/{sample.key}", str(problem)))
            self._stream.skip_to(sample.stop)

    def _add(self, sample: _AdjacentMembers) -> None:
        if sample.key in self._known_scattered:
            raise Unreadable(
                "its members are not adjacent in the tar; `shardkit pack` can join them"
            )
        if len(sample.members) > _MOST_MEMBERS:
            raise Unreadable(f"{len(sample.members):,} files share the key; use `shardkit pack`")
        if sample.flaw:
            raise Unreadable(sample.flaw)
        chosen = image_field(sample.members, self._scan.options.image_column)
        if chosen is None or chosen not in sample.members:
            raise Unreadable(f"the sample has no {chosen or 'image'}")
        start, size = sample.start, sample.stop - sample.start
        span = self._stream.peek(start, size)
        fields = {
            extension: span[entry.offset - start : entry.offset - start + entry.size]
            for extension, entry in sample.members.items()
        }
        entry = sample.members[chosen]
        label = self._label(fields, entry.name)
        note = functools.partial(self._notes.note_finding, f"{self._scan.name}/{entry.name}")
        image = as_stored(fields[chosen], chosen, PixelRules(note=note))
        self._index.add(entry.name, label, start, span, entry.offset - start, image)
        self._stream.span(start, size)  # taken, so that it does not count as a gap
        self._fields |= fields.keys()

    def _label(self, fields: dict[str, bytes], name: str) -> int:
        scan, options = self._scan, self._scan.options
        where = f"{name} in {scan.store.describe(scan.name)}"
        label = find_label(fields, options.label_column, options.encoding, where)[1]
        if isinstance(label, str):
            return self._label_names.setdefault(label, NO_LABEL - 1 - len(self._label_names))
        return NO_LABEL if label is None else scan.classes.number(label, where)
