"""Samples made of a tree's files, cut into parts that are read in storage order."""

import contextlib
import functools
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

from shardkit.errors import ShardkitError
from shardkit.format.paired import noun_of, twin_name
from shardkit.sources.base import (
    EXAMPLES,
    MAX_FIELD_BYTES,
    MAX_FILE_BYTES,
    PART_BYTES,
    PART_ENTRIES,
    Annotation,
    Item,
    Overlay,
    Part,
    Skip,
    Source,
    Unreadable,
    check_file_size,
    digest,
    spread,
)
from shardkit.sources.names import SIDECAR_EXTENSIONS, UNREAD_PICTURES, extension, is_archive
from shardkit.sources.rules.array_files import is_npy, stem_and_member
from shardkit.sources.spool import Extent, Spool, SpooledFields, SpooledOverlay
from shardkit.sources.volumes import Member, Members, Volume

_LOOK_AHEAD = 32 << 20  # the most that is held of a stream while waiting for a sample's caption
_MOST_SENT = 2 * PART_BYTES  # of spooled values, which travel inside a pickled part
_NOTHING: dict = {}  # shared, to save a million empty dicts

ListedAnnotation = Annotation | SpooledOverlay | Member  # a Member is an overlay's, in any volume


class FileSample(NamedTuple):
    """A sample that is yet to be read."""

    number: int
    name: str
    label: int | None
    image: Member
    sidecars: Mapping[str, Member]  # in the image's volume
    fields: Mapping[str, bytes]  # those that are known already
    annotations: Mapping[str, ListedAnnotation] = _NOTHING

    @property
    def members(self) -> tuple[Member, ...]:
        return self.image, *self.sidecars.values()

    @property
    def size(self) -> int:
        size = sum(member.size for member in self.members) if self.sidecars else self.image.size
        if self.annotations:
            files = self.annotations.values()
            size += sum(each.size for each in files if isinstance(each, Member | SpooledOverlay))
        return size + self.fields.size if type(self.fields) is SpooledFields else size


class Sidecars:
    """Pairs `x.txt` or `x.jpg.txt` with `x.jpg`. With `arrays`, also `x.npy` and `x.NAME.npy`."""

    def __init__(self, members: Iterable[Member], arrays: bool = True) -> None:
        self._by_stem: dict[str, dict[str, Member]] = {}
        for member in members:
            if (field := extension(member.name)) in SIDECAR_EXTENSIONS:
                self._add(member.name[: -len(field) - 1], field, member)
            elif arrays and field == "npy":
                self._add(*stem_and_member(member.name), member)
                self._add(member.name[: -len(field) - 1], field, member)  # for an `x.NAME.jpg`

    def _add(self, stem: str, field: str, member: Member) -> None:
        found = self._by_stem.setdefault(stem, {})
        found[field] = max(found.get(field, member), member, key=attrgetter("name"))

    def __bool__(self) -> bool:
        return bool(self._by_stem)

    def of(self, image: Member) -> dict[str, Member]:
        if not self._by_stem:
            return {}
        name = image.name
        stems = stem_and_member(name)[0] if is_npy(name) else name.rpartition(".")[0], name
        found = self._by_stem.get(stems[0], {}) | self._by_stem.get(stems[1], {})
        return {key: found[key] for key in sorted(found) if found[key].volume == image.volume}


def left_out(name: str, stems: Container[str] = ()) -> Skip:
    """The skip of a file that is neither an image nor an image's sidecar.

    `stems` are the images', as a camera may save each picture in two formats.
    """
    if extension(name) in SIDECAR_EXTENSIONS:
        return Skip(name, "no image has this name", error=False)
    if extension(name) in UNREAD_PICTURES and name.rpartition(".")[0] not in stems:
        return Skip(name, f"pictures in .{extension(name)} files are not read: convert them")
    if is_archive(name):
        return Skip(name, "an archive among images is not opened", error=False)
    return Skip(name, "the extension is not an image's", error=False)


@dataclass
class SkipsPart(Part):
    """What the listing already ruled out."""

    skips: list[Skip]

    def __post_init__(self) -> None:
        self.identity = digest((skip.name, skip.reason) for skip in self.skips)
        self.size, self.count = 0, len(self.skips)

    def read(self, start: int = 0) -> Iterator[Skip]:
        return iter(self.skips[start:])


def skip_parts(skips: Iterable[Skip]) -> list[Part]:
    ordered = sorted(set(skips), key=attrgetter("name", "reason"))
    step = 16 * PART_ENTRIES
    return [SkipsPart(ordered[start : start + step]) for start in range(0, len(ordered), step)]


class FilesPart(Part):
    """Samples of one volume, held deflated: as objects, a million would take half a gigabyte."""

    def __init__(self, batches: Iterable[tuple[list[FileSample], int]]) -> None:
        self._blocks: list[bytes] = []
        self._elsewhere: list[Any] = []  # values in a spool or a volume; blocks have their places
        identities = []
        self.size = self.count = 0
        for batch, size in batches:
            self._volume = batch[0].image.volume
            numbers, names, labels, images, sidecars, fields, annotations = zip(*batch, strict=True)
            paths, sizes, _, places, details = zip(*images, strict=True)
            beside = [self._flatten(each) if each else None for each in sidecars]
            known = [self._refer(each) if each else None for each in fields]
            named = [
                {k: self._refer(v) for k, v in each.items()} if each else None
                for each in annotations
            ]
            columns = numbers, names, labels, beside, known, named, paths, sizes, places, details
            self._blocks.append(zlib.compress(pickle.dumps(columns), 1))
            identities.append(digest([list(numbers)]))
            self.size += size
            self.count += len(batch)
        self.identity = digest(identities)
        spooled = (each.size for each in self._elsewhere if not isinstance(each, Member))
        self.portable = sum(spooled) <= _MOST_SENT

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        return read_samples(self._samples()[start:])

    def prefetch(self) -> None:
        samples = [sample for sample in self._samples() if not _oversized(sample)]
        files = _annotation_files(samples)
        files[self._volume] += (member for sample in samples for member in sample.members)
        for volume, members in files.items():
            volume.prefetch(sorted(members, key=attrgetter("place")))

    def _samples(self) -> list[FileSample]:
        blocks = (pickle.loads(zlib.decompress(block)) for block in self._blocks)
        return [self._restore(*row) for columns in blocks for row in zip(*columns, strict=True)]

    def _flatten(self, sidecars: Mapping[str, Member]) -> dict[str, tuple]:
        return {key: (m.name, m.size, m.place, m.detail) for key, m in sidecars.items()}

    def _refer(self, value: object) -> object:
        if not isinstance(value, SpooledFields | SpooledOverlay | Member):
            return value
        self._elsewhere.append(value)
        return len(self._elsewhere) - 1

    def _follow(self, value: Any) -> Any:
        return self._elsewhere[value] if isinstance(value, int) else value or _NOTHING

    def _restore(
        self, number: int, name: str, label: int, beside: dict, known: Any, named: dict, *image: Any
    ) -> FileSample:
        sidecars = {key: self._member(*row) for key, row in beside.items()} if beside else _NOTHING
        annotations = (
            {key: self._follow(each) for key, each in named.items()} if named else _NOTHING
        )
        file, fields = self._member(*image), self._follow(known)
        return FileSample(number, name, label, file, sidecars, fields, annotations)

    def _member(self, name: str, size: int, place: int, detail: int) -> Member:
        return Member(name, size, self._volume, place, detail)


@dataclass
class FileSplit:
    """A split whose samples are listed, and not yet cut into parts."""

    source: Source  # with any other parts
    images: Members
    sample: Callable[[int, Member], FileSample]  # `sample(i, images[i])` has that image

    def cut(self) -> Source:
        parts: list[Part] = []
        for volume, indices in self.images.storage_order().items():
            batches = _batches(map(self.sample, indices, self.images.take(indices)))
            parts += (
                [FilesPart(batches)] if volume.sequential else (FilesPart([b]) for b in batches)
            )
        source = replace(self.source, parts=[*parts, *self.source.parts])
        chosen = [self.sample(i, self.images[i]) for i in spread(range(len(self.images)), EXAMPLES)]
        if not any(sample.image.volume.sequential for sample in chosen):
            source.examples = [FilesPart([([each], each.size)]) for each in map(_pictures, chosen)]
        return source


def _pictures(sample: FileSample) -> FileSample:
    """Only its image and its twins."""
    twins = {key: value for key, value in sample.annotations.items() if twin_name(key)}
    return sample._replace(sidecars={}, fields={}, annotations=twins)


def _batches(samples: Iterable[FileSample]) -> Iterator[tuple[list[FileSample], int]]:
    """Each with its size."""
    batch: list[FileSample] = []
    size = 0
    for sample in samples:
        batch.append(sample)
        size += sample.size
        if size >= PART_BYTES or len(batch) == PART_ENTRIES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def read_samples(samples: Sequence[FileSample]) -> Iterator[Item | Skip]:
    """Read samples of one volume, which are in their images' storage order."""
    if not samples:
        return
    volume = samples[0].image.volume
    wanted = [sample for sample in samples if not _oversized(sample)]
    held: dict[Member, bytes | Extent | Unreadable] = {}
    spool = functools.cache(Spool)  # seldom needed
    distant = {m for s in wanted for m in s.members if abs(m.place - s.image.place) > _LOOK_AHEAD}

    def hold(member: Member) -> None:
        content = _attempt(read, member)
        held[member] = (
            spool().put(content) if member in distant and isinstance(content, bytes) else content
        )

    if volume.sequential:
        # Waiting for a caption far behind its image would mean holding every image in between.
        far = {m for s in wanted for m in s.members if m.place > s.image.place + _LOOK_AHEAD}
        with volume.open() as read:
            for member in sorted(far, key=attrgetter("place")):
                hold(member)
    uses = Counter(member for sample in wanted for member in sample.members)
    ahead = iter(sorted(uses.keys() - held.keys(), key=attrgetter("place", "name")))
    annotation_files = _annotation_files(wanted)
    del wanted

    def take(member: Member) -> bytes | Unreadable:
        while member not in held:
            hold(next(ahead))
        uses[member] -= 1
        content = held[member] if uses[member] else held.pop(member)
        return spool().get(content) if isinstance(content, tuple) else content

    with volume.open_for(uses) as read, contextlib.ExitStack() as stack:
        readers = {
            each: stack.enter_context(each.open_for(files))
            for each, files in annotation_files.items()
        }
        for sample in samples:
            yield _oversized(sample) or _item(sample, list(map(take, sample.members)), readers)


def _annotation_files(samples: Iterable[FileSample]) -> dict[Volume, list[Member]]:
    files = defaultdict(list)
    for value in (value for sample in samples for value in sample.annotations.values()):
        if isinstance(value, Member):
            files[value.volume].append(value)
    return files


def _attempt(read: Callable[[Member], bytes], member: Member) -> bytes | Unreadable:
    try:
        return read(member)
    except Unreadable as problem:
        return problem
    except MemoryError:  # no fault of the file, so it is not skipped
        raise ShardkitError(
            f"There is not enough memory to read {member.name} ({member.size:,} bytes) in "
            f"{member.volume.path}. Allow more memory, or take that file out of the source."
        ) from None


def _oversized(sample: FileSample) -> Skip | None:
    for member in sample.members:
        try:
            check_file_size(
                member.size, MAX_FILE_BYTES if member is sample.image else MAX_FIELD_BYTES
            )
        except Unreadable as problem:
            return _skip(sample, member, problem)
    return None


def _item(
    sample: FileSample,
    contents: list[bytes | Unreadable],
    readers: Mapping[Volume, Callable[[Member], bytes]],
) -> Item | Skip:
    whole: list[bytes] = []
    for member, content in zip(sample.members, contents, strict=True):
        if isinstance(content, Unreadable):
            return _skip(sample, member, content)
        whole.append(content)
    fields = {**sample.fields, **dict(zip(sample.sidecars, whole[1:], strict=True))}
    annotations: dict[str, Annotation] = {}
    for name, value in sample.annotations.items():
        if isinstance(value, Member):
            data = _attempt(readers[value.volume], value)
            if isinstance(data, Unreadable):
                reason = f"its {noun_of(name)} {value.name}: {data}"
                return Skip(sample.name, reason, label=sample.label)
            value = Overlay(data, value.name)
        annotations[name] = value.load() if isinstance(value, SpooledOverlay) else value
    return Item(sample.number, sample.name, whole[0], sample.label, fields, annotations=annotations)


def _skip(sample: FileSample, member: Member, problem: Unreadable) -> Skip:
    where = "" if member is sample.image else f"its .{extension(member.name)} file: "
    return Skip(sample.name, f"{where}{problem}", label=sample.label)
