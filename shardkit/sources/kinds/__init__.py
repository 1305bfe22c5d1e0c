"""The kinds of source, a module each. A module is imported when a source of its kind is opened.

To add a kind, add a line to KINDS, and write a module here with one function:

    def open_files(found: Found, options: SourceOptions) -> Detected

It cuts `found.files` into Parts, whose `read` yields the samples. `shardkit.sources.base` defines
these types, and `containers.open_splits` sorts files into splits and fingerprints them.
`recordio` is an example of files cut into ranges, and `tfrecord` of whole files with columns.

Give a part a `count`, if only a guess, or the driver reads it instead of a worker. Open files with
`paths.open_file` and mark the kind `remote`, and it can be packed from a URL. For the options, use
what the other kinds use:

    --classes                  `found.classes`
    labels, perhaps from 1     `ClassTable.number`; `class_lists.Numbering` if classes are named
    --image-column and others  `rules.columns.choose`
    captions, other columns    `tables.as_fields` and `containers.field_name`
    the summary and --dry-run  `Source.labels_from` and `captions_from`
    warnings                   `errors.warn` while opening, as a worker's do not reach the caller;
                               `rules/sanity.py` for what only reading can tell
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from shardkit.format.classes import ClassTable
from shardkit.sources import names
from shardkit.sources.volumes import Member, Tree


@dataclass(frozen=True)
class Found:
    """The files that make up a source, and the class lists that the user gave."""

    location: str  # as the user gave it, for messages
    files: Sequence[Member]  # those of the kind, in order; `path_of` gives one's path
    tree: Tree  # these, and whatever lies beside them
    classes: ClassTable  # from `--classes`, or empty
    box_classes: ClassTable
    is_folder: bool = False  # and not a file or a pattern, by which the user chose the files
    splits: Sequence[str] = ()  # of each file, if its kind knows better than its name


@dataclass(frozen=True)
class Kind:
    module: str
    suffixes: tuple[str, ...] = ()  # of its files' names, in lower case
    magic: bytes | None = None  # a regular expression for its files' first bytes
    takes_labels: bool = False  # whether `--labels` applies
    remote: bool = False  # whether it opens its files with `paths`, so that they may be on a server


# By the name that `--kind` takes.
KINDS = {
    "folder": Kind("folder", remote=True),
    "archive": Kind("archive", names.ARCHIVE_SUFFIXES, takes_labels=True, remote=True),
    "classes": Kind("folder"),
    "flat": Kind("folder"),
    "list": Kind("file_list"),
    "webdataset": Kind("webdataset", remote=True),
    "parquet": Kind("parquet", (".parquet", ".parq"), b"PAR1", remote=True),
    "arrow": Kind("arrow", (".arrow",), b"ARROW1\0\0"),
    "recordio": Kind("recordio", (".rec",), b"\x0a\x23\xd7\xce"),
    "lmdb": Kind("lmdb", (".mdb", ".lmdb"), b".{16}\xde\xc0\xef\xbe"),
    "lmdb-rgb": Kind("lmdb"),
    "lmdb-bgr": Kind("lmdb"),
    "tfrecord": Kind("tfrecord", magic=rb".{3}\0{5}.{4}\n[\x80-\xff]{0,3}[\0-\x7f]\n", remote=True),
    "cifar": Kind("cifar"),
    "arrays": Kind("arrays", (".npy", ".npz"), b"\x93NUMPY", takes_labels=True),
}

NO_PICKLES = (
    "is a Python pickle, which is never loaded because it can run code. For CIFAR, download the "
    "binary version; otherwise save the arrays with np.savez."
)

_CIFAR_BATCH = re.compile(r"(.*/)?(data_batch_\d+|test_batch|train|test)\.bin")
_TFRECORD = re.compile(
    r"(.*\.(tfrecords?|tfrec|record)(-\d{5}-of-\d{5})?|(.*/)?[^./]+-\d{5}-of-\d{5})(\.gz)?"
)


def kind_by_name(name: str) -> str | None:
    if _CIFAR_BATCH.fullmatch(name):
        return "cifar"
    if _TFRECORD.fullmatch(name):
        return "tfrecord"
    if name.endswith("lock.mdb") or (names.is_archive(name) and not names.is_image_archive(name)):
        return None
    return next((key for key, kind in KINDS.items() if name.lower().endswith(kind.suffixes)), None)


def files_of_kind(members: Sequence[Member], kind: str) -> list[Member]:
    kind = "archive" if kind == "webdataset" else kind
    files = (member for member in members if kind_by_name(member.name) == kind)
    return sorted(files, key=attrgetter("name"))
