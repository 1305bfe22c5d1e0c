"""The first stage: the source, read in storage order, becomes sorted runs of finished samples."""

import collections
import dataclasses
import functools
import hashlib
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.format import tar
from shardkit.format.paired import Paired
from shardkit.format.record import NO_LABEL, Codec
from shardkit.format.shard import StoredImage
from shardkit.imaging.convert import BadImage, PixelRules
from shardkit.packing.annotate import annotate
from shardkit.packing.fields import array_types, splits_named, text_as_utf8
from shardkit.packing.options import PackOptions
from shardkit.packing.runs import Notes, PackedSample, Resized, Row, Run, encode_sample, write_run
from shardkit.packing.sifting import KnownItem, fingerprint
from shardkit.packing.transcode import as_stored, fit_to_store, keep_native, transcode
from shardkit.packing.workspace import SplitWork
from shardkit.plan.randomness import scramble
from shardkit.progress import Progress
from shardkit.sources import keys
from shardkit.sources.base import Item, Part, Skip, Source, entry_size
from shardkit.storage import Folder, LocalStore
from shardkit.workers.pool import WorkerPool

END = sys.maxsize  # as the stop of a span: to the part's end
BATCH_BYTES = 64 << 20
BATCH_ENTRIES = 4096
_LARGEST_PART = 256 << 20  # a larger one would keep one worker busy and the others idle
_GROUP_BYTES = 2 << 20
_LONGEST_NAME = 65_535
_LONGEST_FIELD_NAME = 80


Cover = tuple[str, int, int]  # a part's identity, and a range of its entries
_Ranges = dict[str, list[tuple[int, int]]]  # of entries, by their part's identity


@dataclass(frozen=True, slots=True)
class Span:
    """A whole part that the worker is to read, or entries of one that the driver has read."""

    cover: Cover
    content: Part | tuple[Item | Skip, ...]
    size: int
    count: int

    def entries(self) -> Iterable[Item | Skip]:
        return self.content.read() if isinstance(self.content, Part) else self.content


@dataclass(frozen=True)
class SortKeys:
    """Samples are packed by rising key. Different numbers always have different keys."""

    salt: int | None  # None keeps the source's order

    @classmethod
    def of(cls, shuffle: bool, seed: int) -> "SortKeys":
        salt = int.from_bytes(hashlib.sha256(b"%d" % seed).digest()[:8])
        return cls(salt if shuffle else None)

    def key(self, number: int) -> int:
        return number if self.salt is None else scramble(scramble(number) ^ self.salt)


@dataclass(frozen=True)
class ResizeSettings:
    """All that a worker needs to know besides its batch."""

    options: PackOptions  # the dataset's own, with its format
    landmark: Path  # of the source: every worker must be able to see it
    restart_mcus: int | None
    typed_fields: bool = True
    as_version_0_1: bool = False
    paired: Sequence[Paired] = ()  # the form of each name's twins
    spares_lossless: bool = False  # those that are not resized, where they become JPEG

    def with_earlier(self) -> list["ResizeSettings"]:
        """Itself, and what else may have made a stored sample of its dataset."""
        first = dataclasses.replace(self, options=dataclasses.replace(self.options, range=None))
        ways = [self, first] if self.options.range else [self]  # an append may have given it
        if self.restart_mcus is None:  # only version 0.1 leaves it out of the origin
            ways.append(dataclasses.replace(first, as_version_0_1=True))
        return ways


def resize(
    source: Source,
    settings: ResizeSettings,
    resized: Resized,
    work: SplitWork,
    pool: WorkerPool,
    progress: Progress,
    watch: Callable[[], None],
) -> bool:
    """Fill `resized`, and return whether `work` had runs already. `watch` follows each new one."""
    read_ahead = pool.is_parallel and not settings.options.workers_read
    runs = work.runs({part.identity for part in source.parts})
    if found := bool(runs):
        with progress.bar(work.label("Comparing"), None, " files") as bar:
            changed = _changed_parts(source.parts, runs, pool, read_ahead, bar.update)
        stale = {run.name for run in runs if not changed.isdisjoint(run.notes.contents)}
        work.folder.each(work.folder.remove, sorted(stale))
        runs = [run for run in runs if run.name not in stale]
    for run in runs:
        resized.add(run)
    resized.resumed = resized.samples
    if resized.resumed:
        progress.say(f"Carrying on: {resized.resumed:,} samples are done already.")
    left = _batches(source.parts, _gaps(source.parts, resized.notes.covers), pool, read_ahead)
    tasks = (ResizeTask(batch, settings, work.folder) for batch in left)
    total = expected_entries(source)
    with progress.bar(work.label("Resizing"), total, " files", resized.entries) as bar:
        for task, run in pool.run(tasks, divide=ResizeTask.divide):
            work.check_lock()
            resized.add(run)
            bar.update(sum(span.count for span in task.batch))
            watch()
    return found


def _changed_parts(
    parts: Sequence[Part],
    runs: Iterable[Run],
    pool: WorkerPool,
    read_ahead: bool,
    progress: Callable[[int], object],
) -> set[str]:
    """Those that no longer give what the runs were made of. It reads, and decodes nothing."""
    then, now = Notes(), Notes()
    for run in runs:
        then.add(Notes(run.notes.covers, contents=run.notes.contents))
    gaps = _gaps(parts, then.covers)
    done = _gaps(parts, [(part, *gap) for part, each in gaps.items() for gap in each])
    for task, notes in pool.run(map(HashTask, _batches(parts, done, pool, read_ahead))):
        now.add(notes)
        progress(sum(span.count for span in task.batch))
    return {part for part, total in then.contents.items() if now.contents.get(part, 0) != total}


@dataclass(frozen=True)
class HashTask:
    batch: list[Span]

    def __call__(self) -> Notes:
        collections.deque(_hashed(self.batch, notes := Notes(), {}), 0)
        return notes


def _hashed(batch: Iterable[Span], notes: Notes, marks: dict[int, int]) -> Iterator[Item | Skip]:
    """The entries. `notes` gets their contents, and `marks` the items' fingerprints by number."""
    for span in batch:
        total = 0
        for entry in span.entries():
            if isinstance(entry, Item):
                marks[entry.number] = mark = fingerprint(entry)
                text = ascii((entry.number, entry.name, entry.label, mark))
            else:
                text = ascii((entry.name, entry.reason))
            total += int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
            yield entry
        notes.note_contents(span.cover[0], total)


def expected_entries(source: Source) -> int | None:
    counts = [part.count for part in source.parts]
    return None if None in counts else sum(filter(None, counts))


@dataclass(frozen=True)
class ResizeTask:
    """One batch to one run."""

    batch: list[Span]
    settings: ResizeSettings
    folder: Folder  # for the run

    def __call__(self) -> Run:
        folder, options = self.folder, self.settings.options
        shared = [Path(folder.location)] if isinstance(folder, LocalStore) else []
        for path in (self.settings.landmark, *shared):
            if not os.path.exists(path):
                raise ShardkitError(
                    f"A worker on {socket.gethostname()} cannot see {path}. SOURCE and DEST must "
                    "be mounted at the same paths on every node, unless DEST is a bucket."
                )
        notes = Notes(_join_covers(span.cover for span in self.batch))
        notes.source_bytes = sum(span.size for span in self.batch)
        rows: list[Row] = []
        order, marks = SortKeys.of(options.shuffle, options.seed), dict[int, int]()
        for group in _groups(_hashed(self.batch, notes, marks)):
            new = [entry for entry in group if not isinstance(entry, KnownItem)]
            for item, sample in convert(new, self.settings, notes):
                notes.fingerprints.append(f"{marks[item.number]:016x}")
                rows.append(_row(order.key(item.number), sample))
            for entry in group:
                rows += self._restore(entry) if isinstance(entry, KnownItem) else ()
        notes.fingerprints = ["".join(notes.fingerprints)]
        rows.sort(key=lambda row: row[0])
        return write_run(folder, rows, notes)

    def divide(self) -> Iterator["ResizeTask"]:
        """Close in on the file that kills workers, and at last pack a note in its place."""
        spans = _single_entries(self.batch)
        if sum(span.count for span in spans) > 1:
            step = -(-len(spans) // 8)
            for start in range(0, len(spans), step):
                yield dataclasses.replace(self, batch=spans[start : start + step])
        elif any(isinstance(entry, Item) for span in spans for entry in span.entries()):
            yield dataclasses.replace(self, batch=[_as_crashed(span) for span in spans])
        else:
            raise ShardkitError(
                "Ray's workers die even on tasks without images. If memory is short, lower "
                "--workers. The same command carries on from the finished work."
            )

    def _restore(self, item: KnownItem) -> list[Row]:
        """The stored samples that it gives, whose keys are their numbers."""
        rows: dict[int, Row] = {}
        for settings in self.settings.with_earlier():
            for _, new in convert([item], settings, Notes()):
                for each in item.candidates.get(len(new.image.data), ()):
                    if each.equals(new):
                        rows[each.number] = _row(each.number, new._replace(label=each.label))
            if len(rows) == sum(map(len, item.candidates.values())):
                break
        return list(rows.values())


def convert(
    entries: Iterable[Item | Skip], settings: ResizeSettings, notes: Notes
) -> list[tuple[Item, PackedSample]]:
    """The good items as they are to be stored. The others become skips in `notes`."""
    # A stage at a time: between two decodes, Python runs on cold caches, far more slowly.
    items = [item for entry in entries if (item := _admit(entry, notes))]
    images = [_transcode(item, settings, notes) for item in items]
    samples = []
    for item, image in zip(items, images, strict=True):
        try:
            samples += [(item, _sample(item, image, settings, notes))] if image else []
        except BadImage as error:
            notes.skips.append(item.skipped(str(error)))
    return samples


def _admit(entry: Item | Skip, notes: Notes) -> Item | None:
    if isinstance(entry, Skip):
        notes.skips.append(entry)
        return None
    notes.folder = keys.shared(notes.folder, keys.folder_of(entry.name))
    if isinstance(entry.label, str):
        notes.label_names.add(entry.label)
    if flaw := _flaw(entry):
        notes.skips.append(Skip((entry.title or entry.name)[:1000], flaw, label=entry.label))
        return None
    return entry


def _pixel_rules(item: Item, settings: ResizeSettings, notes: Notes) -> PixelRules:
    note = functools.partial(notes.note_finding, item.title or item.name)
    return PixelRules(
        settings.options.range, note, settings.as_version_0_1, settings.options.band_axis
    )


def _transcode(item: Item, settings: ResizeSettings, notes: Notes) -> StoredImage | None:
    if item.main_member:
        return StoredImage(item.image, item.main_member, 1, 1, Codec.OTHER)
    options = settings.options
    rules = _pixel_rules(item, settings, notes)
    for finding in item.findings:
        rules.note(*finding)
    try:
        if options.pixels == "native":
            return keep_native(
                item.image, item.arranged, options.size, options.interpolation, rules
            )
        assert options.format
        if item.stored_as:
            return as_stored(fit_to_store(item.image, rules), item.stored_as, rules)
        return transcode(
            item.image,
            size=options.size,
            format=options.format,
            quality=options.quality,
            interpolation=options.interpolation,
            restart_mcus=settings.restart_mcus,
            rules=rules,
            spares_lossless=settings.spares_lossless,
        )
    except MemoryError:
        raise ShardkitError(
            f"There is not enough memory to decode {item.name}. With more, or with fewer "
            "--workers, the same command carries on from the finished work."
        ) from None
    except BadImage as error:
        notes.skips.append(item.skipped(str(error)))
        return None


def _sample(item: Item, image: StoredImage, settings: ResizeSettings, notes: Notes) -> PackedSample:
    """Raises BadImage for a bad mask, twin, box or array."""
    # A packed dataset's samples stay as they are.
    typed = settings.typed_fields and not item.stored_as
    members = {item.main_member: item.image, **item.fields}
    arrays = array_types(members, has_image=not item.main_member) if typed else {}
    moved: dict[str, bytes] = {}
    own: dict[str, bytes] = {}
    if item.fields or item.annotations:
        rules = _pixel_rules(item, settings, notes)
        moved = annotate(item, image, settings.options, settings.paired, rules)
        own = {name: fit_to_store(data, rules) for name, data in item.fields.items()}
    for annotation in item.annotations:
        notes.count_annotation(annotation)
    for label in item.boxes.labels if item.boxes else ():
        if isinstance(label, str):
            notes.box_names.add(label)
        else:
            notes.top_box_label = max(notes.top_box_label, label)
    if item.label is not None:
        notes.labels.add(item.label)
    if isinstance(item.label, int):
        notes.top_label = max(notes.top_label, item.label)
    if item.original_size:
        image = dataclasses.replace(image, original=item.original_size)
    fields = {
        f"source.{name}" if name in ("cls", image.extension, *moved) else name: data
        for name, data in own.items()
    } | moved
    if typed:
        note = functools.partial(notes.note_warning, name=item.title or item.name)
        fields |= text_as_utf8(fields, settings.options.encoding, note)
        notes.splits |= splits_named(fields)
    notes.count_fields(dict.fromkeys(fields, 1))
    notes.extensions.add(image.extension)
    notes.imageless += bool(item.main_member)
    for member, kind in arrays.items():
        notes.note_array(member, kind, item.title or item.name)
    return PackedSample(item.name, item.label, image, fields)


def _row(key: int, sample: PackedSample) -> Row:
    blobs = [sample.image.data, *sample.fields.values()]
    payload = sum(tar.stored_size(len(blob)) - tar.BLOCK for blob in blobs)
    return key, payload, encode_sample(sample)


def _groups(entries: Iterable[Item | Skip]) -> Iterator[list[Item | Skip]]:
    group: list[Item | Skip] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += entry_size(entry)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    yield group


def _flaw(item: Item) -> str | None:
    """What the disk format could not hold."""
    if isinstance(item.label, int) and not NO_LABEL <= item.label < 2**63:
        return f"the label {item.label} is negative or too large"
    if len(item.name.encode(errors="surrogateescape")) > _LONGEST_NAME:
        return f"the name is longer than {_LONGEST_NAME:,} bytes"
    for name in (*item.fields, item.main_member):
        if "/" in name or not name.isprintable() or len(name.encode()) > _LONGEST_FIELD_NAME:
            return f"the field {name!r} cannot be named in a tar"
    return None


def _as_crashed(span: Span) -> Span:
    reason = "it crashed the worker that decoded it, or took all its memory"
    content = tuple(
        entry.skipped(reason) if isinstance(entry, Item) else entry for entry in span.entries()
    )
    return dataclasses.replace(span, content=content)


def _batches(
    parts: Sequence[Part], gaps: _Ranges, pool: WorkerPool, read_ahead: bool
) -> Iterator[list[Span]]:
    """The entries in `gaps`, in storage order.

    With `read_ahead`, this process is the disk's only reader: it pulls each part into the page
    cache, where a worker finds it. That is cheaper than passing the bytes through Ray.
    """
    left = sum(part.size for part in parts if gaps[part.identity])
    batch: list[Span] = []
    size = count = 0
    for part in parts:
        for span in _spans(part, gaps[part.identity], read_ahead):
            batch.append(span)
            size, count = size + span.size, count + span.count
            # Batches shrink toward the end, so that the workers finish together. Past the expected
            # size, they grow again.
            limit = min(BATCH_BYTES, max(abs(left) // (4 * pool.workers), 1 << 20))
            if size >= limit or count >= BATCH_ENTRIES:
                yield batch
                left -= size
                batch, size, count = [], 0, 0
    if batch:
        yield batch


def _single_entries(batch: Iterable[Span]) -> list[Span]:
    """The same work with at most one entry in a span, so that it can be divided anywhere."""
    spans: list[Span] = []
    for span in batch:
        spans += _read(span.content, [(0, END)]) if isinstance(span.content, Part) else [span]
    return spans


def _join_covers(covers: Iterable[Cover]) -> list[Cover]:
    joined: list[Cover] = []
    for identity, start, stop in covers:
        if joined and joined[-1][::2] == (identity, start):
            start = joined.pop()[1]
        joined.append((identity, start, stop))
    return joined


def _spans(part: Part, gaps: list[tuple[int, int]], read_ahead: bool) -> Iterator[Span]:
    if (
        gaps == [(0, END)]
        and part.portable
        and part.size <= _LARGEST_PART
        and part.count is not None
    ):
        if read_ahead:
            part.prefetch()
        yield Span((part.identity, 0, END), part, part.size, part.count)
    elif gaps:
        yield from _read(part, gaps)


def _read(part: Part, gaps: list[tuple[int, int]]) -> Iterator[Span]:
    place = gaps[0][0]
    for entry in part.read(place):
        if any(start <= place < stop for start, stop in gaps):
            yield Span((part.identity, place, place + 1), (entry,), entry_size(entry), 1)
        place += 1
        if place == gaps[-1][1]:
            return
    yield Span((part.identity, place, END), (), 0, 0)


def _gaps(parts: Iterable[Part], done: Iterable[Cover]) -> _Ranges:
    covered: dict[str, list[int]] = collections.defaultdict(list)
    for identity, start, stop in sorted(done):
        covered[identity] += start, stop
    gaps = {}
    for part in parts:
        edges = [0, *covered.get(part.identity, ()), END]
        pairs = zip(edges[::2], edges[1::2], strict=True)
        gaps[part.identity] = [(start, stop) for start, stop in pairs if start < stop]
    return gaps
