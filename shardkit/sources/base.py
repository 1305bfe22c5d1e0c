"""The source protocol: all that the packer knows of a source, whatever its kind.

    Detected        what was found at a location: a Source for each split
      Source        one split: its parts, its class names, and a fingerprint
        Part        a stretch of it that one worker reads in one sweep
          Item      a sample: an encoded image, a label, other fields
          Skip      a file or row that is left out, with the reason

Opening a source lists it, but reads no more image bytes than it must. A source that is missing,
empty, ambiguous or needs an absent library raises ShardkitError; a wrong option raises UsageError.
`shardkit.sources.kinds` says how to add a kind.
"""

# ruff: noqa: RUF009 (an Option is a descriptor, and no shared default)

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

from shardkit.format.annotations import BOXES, MASK
from shardkit.format.classes import ClassTable
from shardkit.format.paired import NAME, Paired, annotation_of, twin_name
from shardkit.option import (
    ChoiceOption,
    EncodingOption,
    FileOption,
    NamesOption,
    PlacesOption,
    TextOption,
)
from shardkit.sources.paths import RemotePath, open_file, times_of
from shardkit.text import hide_url_secrets

# What a part should hold, where the format lets the source choose: whichever limit comes first.
PART_BYTES = 8 << 20
PART_ENTRIES = 1024
EXAMPLES = 16  # the samples that are looked at to choose how a split is stored

MAX_FILE_BYTES = 1 << 30
UNUSED_OVERLAY = "it is no packed image's "  # and the noun
MAX_FIELD_BYTES = 64 << 20

Value = TypeVar("Value")


@dataclass(kw_only=True)
class InputOptions:
    GROUP = "Source"

    kind: TextOption = TextOption("NAME", "The kind of source.", "detected")
    classes: FileOption = FileOption(
        None,
        "FILE|DATASET",
        "The class names in label order.",
        "from the source",
    )
    labels: FileOption = FileOption(
        None, "FILE", "A separate file of labels: a table, COCO's JSON, a devkit or an array."
    )
    image_column: TextOption = TextOption(
        "NAME", "The column that holds the image, or none.", "detected"
    )
    label_column: TextOption = TextOption(
        "NAME", "The column that holds the label, or none.", "detected"
    )
    split_column: TextOption = TextOption(
        "NAME", "The column that holds the split, or none.", "detected"
    )
    encoding: EncodingOption = EncodingOption(
        "NAME", "The encoding of text, such as cp1252.", "Unicode"
    )


@dataclass(kw_only=True)
class AnnotationOptions:
    GROUP = "Masks, pairs and boxes"

    masks: FileOption = FileOption(
        None, "PATH|NAME", "The folder, archive, glob or column that holds the masks."
    )
    paired: PlacesOption = PlacesOption(
        NAME,
        "NAME=WHERE, such as hr=HR, with another name in lower case each time",
        "Paired images, found like masks. May be repeated. In Python it is a dict.",
    )
    boxes: FileOption = FileOption(
        None, "PATH", "Bounding boxes: COCO's JSON, or a folder of Pascal VOC or YOLO files."
    )
    box_classes: NamesOption = NamesOption(
        None,
        "FILE|DATASET",
        "The class names of the boxes, in label order. In Python it may be a list.",
        "from the source",
    )
    drawn_on: ChoiceOption[str | None] = ChoiceOption(
        None,
        ("raw", "upright"),
        "Whether masks and boxes were drawn before or after EXIF rotation.",
    )

    @property
    def overlays(self) -> dict[str, str]:
        """Where the masks and each name's twins are, by their annotation."""
        twins = {annotation_of(name): where for name, where in (self.paired or {}).items()}
        return ({MASK: self.masks} if self.masks else {}) | twins


def flag_of(annotation: str) -> str:
    return f"--paired {name}" if (name := twin_name(annotation)) else "--masks"


def plural_of(annotation: str) -> str:
    return f"paired pictures {name!r}" if (name := twin_name(annotation)) else "masks"


@dataclass(kw_only=True)
class SourceOptions(AnnotationOptions, InputOptions):
    """All that decides how a source is read."""

    exclude: str | None = None  # DEST's real path: never listed, should it lie inside the source
    range: tuple[float, float] | None = None  # for raw pixels, which a source brings to 8 bits
    pixels: str = "rgb"  # with "native" it passes them on as they are, as .npy
    band_axis: str | None = None  # of those, where a shape allows both ends
    typed_cells: bool = True  # whether a CSV's numbers are stored as numbers, and arrays as arrays
    main_member: str = ""  # for an append or a repair: that of a dataset without images
    # For an append or a repair: whether each column that the dataset has is numbers.
    stored_columns: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Overlay:
    """A picture that lies on the image: a mask or a twin."""

    data: bytes  # an image file, or for a twin also an .npy
    name: str = ""  # for messages
    upright: bool = False  # whether it is known to fit the upright picture


@dataclass(frozen=True, slots=True)
class Boxes:
    corners: Sequence[Sequence[float]]  # x1, y1, x2, y2, where the first pixel spans 0 to 1
    labels: Sequence[int | str]  # a str is numbered at the end
    size: tuple[int, int] | None = None  # the width and height that they were drawn on, if stated
    relative: bool = False  # in parts of the width and the height, as YOLO has them
    upright: bool = field(default=False, repr=False)  # whether known to fit the upright picture


Annotation = Overlay | Boxes  # a value that lies on the image, and moves with it


@dataclass(frozen=True, slots=True)
class Item:
    """One sample, as the source holds it.

    `number` is its place in the source's logical order: ImageFolder's for a folder, row order for
    a table, stream order for a stream. Numbers are unique in a source and in [0, 2**63), and may
    have gaps (`file << 32 | row`). They alone decide the packed order, shuffled or not, so they
    must not depend on inodes, listing order or the source's path.
    """

    number: int
    name: str  # with "/", undecodable bytes as surrogate escapes; it may repeat. See `keys`.
    image: bytes  # in any encoding that Pillow reads: wrap raw pixels as PPM
    label: int | str | None = None  # an int is kept (-1 is none); a str is numbered at the end
    fields: Mapping[str, bytes] = field(default_factory=dict)  # by lower-case member extension
    title: str = ""  # stands for it among the bad files, if its name would not help to find it
    stored_as: str = ""  # an extension, if the image is to be stored byte for byte
    annotations: Mapping[str, Annotation] = field(default_factory=dict)  # by the manifest's name
    turned_by: int = 0  # the EXIF orientation, if the source has applied it to `image` already
    original_size: tuple[int, int] | None = None  # height and width, before an earlier pack
    findings: Sequence[tuple[str, str]] = ()  # of `imaging.depth`, if the source made it 8-bit
    arranged: bool = False  # whether an `image` that is an .npy is known to be H,W,C
    keyless: bool = False  # whether `name` is only its position, so that its content identifies it
    key_given: bool = False  # whether a program chose `name`, and so says which samples differ
    main_member: str = ""  # the member that `image` holds, if the sample has no image

    @property
    def mask(self) -> Overlay | None:
        return cast(Overlay | None, self.annotations.get(MASK))

    @property
    def boxes(self) -> Boxes | None:
        return cast(Boxes | None, self.annotations.get(BOXES))

    def annotated(self, name: str, value: Annotation) -> "Item":
        return replace(self, annotations={**self.annotations, name: value})

    def skipped(self, reason: str) -> "Skip":
        return Skip(self.title or self.name, reason, label=self.label)


@dataclass(frozen=True, slots=True)
class Skip:
    """A file or row that will not be packed. It is listed in skipped.jsonl."""

    name: str
    reason: str  # a lower-case clause without an absolute path: "the file is empty"
    error: bool = True  # False if left out for its extension, which `--max-errors` does not count
    label: int | str | None = field(default=None, compare=False)  # if it is known

    def __post_init__(self) -> None:
        """A list may name signed URLs."""
        for part in "name", "reason":
            object.__setattr__(self, part, hide_url_secrets(getattr(self, part)))


def entry_size(entry: Item | Skip) -> int:
    if isinstance(entry, Skip):
        return 0
    pictures = (each.data for each in entry.annotations.values() if isinstance(each, Overlay))
    return sum(map(len, [entry.image, *entry.fields.values(), *pictures]))


class Unreadable(Exception):
    """One file or record cannot be used, and the rest can. The text is the reason."""


def check_file_size(size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise Unreadable(f"{size:,} bytes is over the limit of {limit:,}")


class Part(ABC):
    """A stretch of a source that is read in one sweep, on the driver or on a cluster's worker.

    It pickles small: absolute paths and offsets, no open file and no image bytes. A stream that
    cannot be entered in the middle, such as a tar.gz, is a single part of any size.
    """

    # Unique in the source, and the same next time only if `read` will yield the same entries in
    # the same order: finished work is filed under it. For example `digest(numbers)`.
    identity: str
    size: int  # about how many bytes `read` takes from storage
    # About how many entries it yields. With None, the driver reads it and sends the workers bytes.
    count: int | None
    portable = True  # False if only the driver may read it: it does not pickle, or not small

    @abstractmethod
    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        """Yield the entries lazily, in storage order, passing cheaply over the first `start`.

        Items and skips both count, and every call yields the same sequence. One unreadable or
        oversized file is a Skip. Damage that hides an unknown number of samples, such as an
        archive cut short, raises ShardkitError.
        """

    def prefetch(self) -> None:
        """Pull the part into the page cache, where a worker on this machine is about to read it."""
        for _ in self.read():
            pass


@dataclass
class WrappedPart(Part):
    """Another part, whose entries a subclass changes as they are read."""

    part: Part

    def __post_init__(self) -> None:
        part = self.part
        self.identity, self.size, self.count = part.identity, part.size, part.count
        self.portable = part.portable

    def prefetch(self) -> None:
        self.part.prefetch()


@dataclass
class Source:
    """One split of a source. It stays on the driver, and should take few bytes a sample."""

    parts: Sequence[Part]  # in storage order: by inode for a folder, by offset within a file

    # Changes when names, sizes or labels do. It goes into the manifest, so a copy of the source
    # elsewhere must give the same one: no times, inodes or absolute paths.
    fingerprint: str

    # In label order: those of `--classes` if given, and the same for all splits. None if they are
    # known only after reading, or if the labels have no names.
    classes: ClassTable | None = None

    # A digest of its files' times. While it stays the same, a rerun need not read them.
    stamp: str = ""

    default_format: str = "jpeg"  # "png" for raw pixels

    main_member: str = ""  # if its samples have no image: see `imageless`
    is_packed: bool = False  # whether it is a packed dataset's shards

    # For the user. Empty if there are none.
    labels_from: str = ""
    captions_from: str = ""
    overlays_from: dict[str, str] = field(default_factory=dict)  # by annotation
    boxes_from: str = ""

    box_classes: ClassTable | None = None  # as `classes`

    # The samples of each label, with -1 for none. None if only reading tells.
    label_counts: Mapping[int, int] | None = None

    # False if it can be read only once, and the fingerprint cannot tell it from another source.
    repeatable: bool = True

    # Samples to look at before the pack, if not the parts' first: those may lie in a disk's order.
    examples: Sequence[Part] = ()

    paired: Sequence[Paired] = ()  # what its twins must be like, if the examples are not to tell


@dataclass(frozen=True)
class Detected:
    kind: str  # as `--kind` spells it
    description: str  # for the user: "class folders in a zip archive"
    splits: Mapping[str, Source]  # by folder under DEST, "train" first; {"": source} if unsplit
    # The archives and other containers that parts reopen, with each one's size and modification
    # time from before it was listed.
    files: Mapping[str, tuple[int, int]] = field(default_factory=dict)


def spread(values: Sequence[Value], count: int) -> list[Value]:
    """At most `count` of the values, evenly from the first to the last."""
    if len(values) <= count:
        return list(values)
    return [values[step * (len(values) - 1) // (count - 1)] for step in range(count)]


def digest(values: Iterable[object]) -> str:
    """A short hash of strings, bytes, numbers and tuples of them, the same in every process."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(ascii(value).encode() + b"\n")
    return hasher.hexdigest()[:32]


def digest_many(*columns: Iterable[object]) -> str:
    """`digest` for millions of values, which it takes a slice at a time."""
    values, hasher = itertools.chain(*columns), hashlib.sha256()
    while some := list(itertools.islice(values, 4096)):
        # The text of the list, a few values at a time: each may be a long caption.
        for start in range(0, len(some), 16):
            text = ascii(some[start : start + 16])[1:-1]
            hasher.update((", " if start else "[").encode() + text.encode())
        hasher.update(b"]\n")
    return hasher.hexdigest()[:32]


def fingerprint_of(paths: Iterable[str]) -> str:
    return digest(map(_file_fingerprint, paths))


def stamp_of(paths: Iterable[str]) -> str:
    return digest(times_of(os.stat(path)) for path in paths if not isinstance(path, RemotePath))


def _file_fingerprint(path: str) -> str:
    """A large file's size and both its ends: cheap, and the same for a copy."""
    end = 64 << 10
    with open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(end)
        file.seek(max(0, size - end))
        return digest([size, hashlib.sha256(head + file.read(end)).digest()])
