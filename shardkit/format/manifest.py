"""The manifest: a dataset's table of contents. It is written last, so it marks a whole dataset."""

import dataclasses
import functools
import hashlib
import json
import operator
import re
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from shardkit.errors import DataError, ShardkitError
from shardkit.format import tar
from shardkit.format.changing import Arriving, Signpost
from shardkit.format.paired import Paired
from shardkit.format.record import MAX_BANDS, MAX_PIXELS, MAX_SIDE, PIXEL_TYPES
from shardkit.storage import Folder, Store

MANIFEST_NAME = "manifest.json"
SKIPPED_NAME = "skipped.jsonl"
FORMAT_VERSION = 3  # the latest; each dataset has the lowest that describes it
# In `origin`: `txt` and `json` are UTF-8, a CSV's numbers are numbers, and arrays are members. A
# dataset without it has the source's bytes, a CSV's text and arrays as lists in `json`, and so do
# the samples that are appended to it.
TYPED_FIELDS = "typed_fields"
# In `origin`: how many appends `Dataset.split` divides as one with the first pack. By default all,
# as splits of them may be in use.
JOINED_APPENDS = "joined_appends"
# In `origin`, if the splits for the other purpose have another size: their `size`.
TRAINING, EVALUATION = "training", "evaluation"
_OPTIONAL: dict[str, Any] = {"original_sizes": "", "annotations": [], "box_classes": []}
_OPTIONAL |= {"earlier": [], "pixels": None, "paired": []}
_MAX_BYTES = 256 << 20
_MAX_ORIGIN_DEPTH = 32  # much deeper, and copying or pickling it would overflow the stack

# Separators, and what no path can hold.
_NOT_IN_NAMES = re.compile(r"[/\\:\0\ud800-\udc7f\udd00-\udfff]")
_NOT_NAMES = {"", ".", ".."}

_HEAD = re.compile(rb'\{\n "format": "shardkit",\n "version": \d+,\n "shards": \[')
_ROW = re.compile(
    rb',\n  \{\n   "name": "([ !#-\[\]-~]*+)",\n   "samples": N,\n   "size": N,\n'
    rb'   "gap_checksum": N\n  \}'.replace(b"N", rb"(0|[1-9][0-9]{0,17}+)")
)
_CANONICAL_ROW = b'{"gap_checksum":%s,"name":"%s","samples":%s,"size":%s}'
_BYTES_PER_PIECE = 1 << 17  # so that its values stay in the processor's cache


@dataclass(frozen=True)
class Shard:
    name: str
    samples: int
    size: int
    gap_checksum: int  # CRC-32 of the bytes that belong to no sample, such as the tar's end


class ShardTable(Sequence[Shard]):
    """Kept as columns: a million objects would take seconds to make."""

    def __init__(self, names: list[str], numbers: np.ndarray) -> None:
        self.names, self._numbers = names, numbers
        self.samples, self.sizes, _ = numbers

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "ShardTable":
        if isinstance(shards, ShardTable):
            return shards
        rows = [(shard.samples, shard.size, shard.gap_checksum) for shard in shards]
        return cls([shard.name for shard in shards], np.array(rows, np.int64).reshape(-1, 3).T)

    def check(self) -> None:
        """Raises ValueError."""
        if not 0 < sum(self.sizes.tolist()) < 2**62:
            raise ValueError("its shards have an impossible size")
        ascending = all(map(operator.lt, self.names, self.names[1:]))  # quicker than a set
        if not ascending and len(set(self.names)) < len(self):
            raise ValueError("it lists a shard twice")
        if any(name in self.names for name in _NOT_NAMES) or _NOT_IN_NAMES.search(
            "".join(self.names)
        ):
            name = next(n for n in self.names if n in _NOT_NAMES or _NOT_IN_NAMES.search(n))
            raise ValueError(f"the shard {name!r} is not a file in the dataset's folder")
        for wrong, cause in [
            (self.samples == 0, "is empty"),
            (self.samples > self.sizes // tar.BLOCK, "is too small for its samples"),
        ]:
            if wrong.any():
                raise ValueError(f"the shard {self.names[wrong.argmax()]!r} {cause}")

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, which: int) -> Shard: ...
    @overload
    def __getitem__(self, which: slice) -> list[Shard]: ...
    def __getitem__(self, which: int | slice) -> Shard | list[Shard]:
        if isinstance(which, slice):
            return list(map(Shard, self.names[which], *self._numbers[:, which].tolist()))
        return Shard(self.names[which], *self._numbers[:, which].tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


@dataclass(frozen=True)
class IndexSummary:
    """The index's layout, and what a reader must know about all samples before it meets them."""

    sha256: str  # of the whole file; it identifies the dataset in a reader's state
    names_size: int
    marks: int
    marks_checksum: int
    min_width: int
    max_width: int
    min_height: int
    max_height: int
    max_pixels: int
    largest_sample: int  # the number of the first sample with `max_pixels`


@dataclass(frozen=True)
class Earlier:
    """What the manifest said before an append."""

    shards: int  # the first so many
    index: IndexSummary
    fields: list[str]
    original_sizes: str


@dataclass(frozen=True)
class Pixels:
    """What all images of a dataset hold, if they are not to be read as 8-bit RGB."""

    type: str  # one of PIXEL_TYPES
    bands: int

    def __str__(self) -> str:
        return f"{self.bands} {'band' if self.bands == 1 else 'bands'} of {self.type}"


NO_IMAGES = Pixels("none", 0)


@dataclass(frozen=True)
class Manifest:
    shards: Sequence[Shard]
    index: IndexSummary
    classes: list[str]  # in label order; empty if the labels have no names
    fields: list[str]  # every member extension, the image's and `cls` included
    shuffled: bool
    skipped: int  # source files left out
    origin: dict[str, Any]  # how it was made: options and the source's fingerprint
    # These are left out of the file when they are empty.
    original_sizes: str = ""  # the SHA-256 of their file
    annotations: list[str] = field(default_factory=list)  # the fields that fit the stored image
    paired: list[Paired] = field(default_factory=list)  # the twins among those, by name
    box_classes: list[str] = field(default_factory=list)  # in label order
    earlier: list[Earlier] = field(default_factory=list)  # one for each append, oldest first
    pixels: Pixels | None = None

    @property
    def version(self) -> int:
        return 3 if self.pixels else 2 if self.earlier else 1

    @property
    def native_pixels(self) -> Pixels | None:
        return self.pixels if self.has_images else None

    @property
    def has_images(self) -> bool:
        return self.pixels != NO_IMAGES

    @property
    def main_member(self) -> str:
        """The one that stands in the image's place, if there are no images."""
        return "" if self.has_images else self.fields[0]

    @property
    def earlier_samples(self) -> dict[str, int]:
        """The count before each append, by the SHA-256 of the index of that time."""
        ends = self.table.samples.cumsum()
        return {each.index.sha256: int(ends[each.shards - 1]) for each in self.earlier}

    @property
    def joined_appends(self) -> int:
        count = self.origin.get(JOINED_APPENDS)
        return count if isinstance(count, int) else len(self.earlier)

    @property
    def options(self) -> dict[str, Any]:
        """Those that `pack` noted. An indexed dataset has none."""
        options = self.origin.get("options")
        return options if isinstance(options, dict) else {}

    @property
    def packed_size(self) -> int:
        """The short side that larger pictures were shrunk to. 0 if none was."""
        return _size_in(self.options)

    @property
    def training_size(self) -> int:
        """That of the training split, if this one is for evaluation and has another. Else 0."""
        return _size_in(self.origin.get(TRAINING))

    def file(self, name: str) -> str:
        """The present name of a file that describes all samples, such as the index."""
        return name_after(len(self.earlier), name)

    @functools.cached_property
    def table(self) -> ShardTable:
        return ShardTable.of(self.shards)

    @property
    def samples(self) -> int:
        return int(self.table.samples.sum())

    @property
    def size(self) -> int:
        return int(self.table.sizes.sum())

    def encode(self) -> bytes:
        body = {"format": "shardkit", "version": self.version}
        body |= dataclasses.asdict(dataclasses.replace(self, shards=[]))
        body["shards"] = [vars(shard) for shard in self.shards]
        body = {key: value for key, value in body.items() if value or key not in _OPTIONAL}
        return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode() + b"\n"


def _size_in(options: Any) -> int:
    size = options.get("size") if isinstance(options, dict) else None
    return size if type(size) is int and 0 < size <= MAX_SIDE else 0


def name_after(appends: int, name: str) -> str:
    """An append writes such files under new names, as a reader may be using the old ones."""
    return name.replace(".", f"-{appends}.") if appends else name


def read_manifest(store: Store) -> Manifest:
    return load_dataset(store)[1]


def read_settled_manifest(store: Store) -> Manifest:
    """For those who go by the files in the folder, and not by what `load_dataset` gives."""
    files, manifest, _ = load_dataset(store)
    if isinstance(files, Arriving):
        raise still_moving(store)
    return manifest


def still_moving(store: Store) -> ShardkitError:
    return ShardkitError(
        f"A pack is still moving the files of {store.location} into place. Wait for it, or run it "
        "again if it was stopped."
    )


def load_dataset(store: Store) -> tuple[Store, Manifest, bytearray]:
    """The dataset's files, and its manifest with its bytes.

    A pack may replace the manifest between the question for its size and the read, or finish
    between the reads of a signpost and of its journal.
    """
    folder = store.home if isinstance(store, Arriving) else store
    found, where = fetch_manifest(folder), folder.describe(MANIFEST_NAME)
    while True:
        try:
            files, stored = _past_signpost(folder, found)
            manifest = decode_manifest(stored, where)
        except (DataError, NoDataset):
            if (again := fetch_manifest(folder)) == found:
                raise
        else:
            if stored is found or (again := fetch_manifest(folder)) == found:
                return files, manifest, stored
        found = again


def _past_signpost(folder: Store, found: bytearray) -> tuple[Store, bytearray]:
    where = folder.describe(MANIFEST_NAME)
    try:
        if not (isinstance(folder, Folder) and (signpost := Signpost.decode(found))):
            return folder, found
        files, stored = signpost.follow(folder)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is damaged: {error}. Restore it, or pack again.") from None
    except OSError as error:
        raise DataError(f"Cannot read {where}: {error.strerror or error}.") from error
    if not stored:
        raise NoDataset(
            f"{folder.location} is not a packed dataset: a pack has not finished with it. Wait for "
            "that, or run it again if it was stopped."
        )
    return files, bytearray(stored)


def fetch_manifest(store: Store) -> bytearray:
    where = store.describe(MANIFEST_NAME)
    try:
        size = store.size(MANIFEST_NAME)
        if size > _MAX_BYTES:
            raise DataError(f"{where} is too large for a manifest ({size:,} bytes).")
        return store.read(MANIFEST_NAME, 0, size)
    except (FileNotFoundError, NotADirectoryError):
        raise NoDataset(
            f"{store.location} is not a packed dataset: there is no {where}. Check the path (a "
            "source with splits gives DEST/train and DEST/val), or run `shardkit pack` to make "
            "or finish it. To read WebDataset tars where they lie, run `shardkit index` on them."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {where}: {error.strerror or error}.") from error


class NoDataset(ShardkitError, FileNotFoundError):
    """There is no manifest at the location."""


def decode_manifest(data: bytes | bytearray, where: str) -> Manifest:
    try:
        data, table, canonical = lift_table(data) or (data, None, None)
        body = json.loads(data)
        if not isinstance(body, dict) or body.get("format") != "shardkit":
            raise ValueError("it is not a shardkit manifest")
        version = _parse(int, body.get("version"), "version")
        if version > FORMAT_VERSION:
            raise DataError(
                f"{where} has format version {version}, and this shardkit reads up to version "
                f"{FORMAT_VERSION}. Upgrade shardkit."
            )
        if body.pop("checksum", None) != _checksum(body, canonical):
            raise ValueError("its checksum does not match")
        table = table or ShardTable.of(_parse(list[Shard], body.get("shards"), "shards"))
        manifest: Manifest = _parse(Manifest, _OPTIONAL | body | {"shards": table}, "manifest")
        table.check()
        for summary in (manifest.index, *(each.index for each in manifest.earlier)):
            _check_summary(summary, manifest.samples)
        _check_pixels(manifest.pixels)
        if not (manifest.has_images or manifest.fields):
            raise ValueError("its samples have no members")
        _check_depth(manifest.origin, _MAX_ORIGIN_DEPTH)
        counts = [0, *(each.shards for each in manifest.earlier), len(table)]
        if counts != sorted(set(counts)):
            raise ValueError("its earlier counts of shards are impossible")
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is damaged: {error}. Restore it, or pack again.") from None
    return manifest


def lift_table(manifest: bytes | bytearray) -> tuple[bytes, ShardTable, list[bytes]] | None:
    """The manifest without its shards, their table, and their canonical JSON in pieces.

    This takes under half the time and memory of `json`, but only the layout that shardkit writes.
    """
    head = _HEAD.match(manifest)
    if not head or (end := manifest.find(b"\n ],", head.end())) < 0:
        return None
    names: list[str] = []
    canonical: list[bytes] = []
    numbers, start = [], head.end()
    while start < end:
        stop = manifest.find(b",\n  {", start + _BYTES_PER_PIECE, end)
        stop = end if stop < 0 else stop
        # Five values a row: what lies before it, name, samples, size and gap checksum.
        *values, rest = _ROW.split(b"," + manifest[start:stop])
        if rest or any(values[::5]):
            return None
        names += b"\n".join(values[1::5]).decode().split("\n")
        numbers.append([np.fromstring(b" ".join(values[n::5]), "i8", sep=" ") for n in (2, 3, 4)])
        values[::5] = values[4::5]
        del values[4::5]
        rows = b",".join([_CANONICAL_ROW] * (len(values) // 4)) % tuple(values)
        canonical += b"," if canonical else b"[", rows
        start = stop + 1
    if not names:
        return None
    table = ShardTable(names, np.concatenate(numbers, axis=1))
    return bytes(head[0] + manifest[end:]), table, [*canonical, b"]"]


def _checksum(body: dict[str, Any], shards: list[bytes] | None = None) -> str:
    """Of the canonical JSON. `shards` is that of the shards, if they were lifted out."""
    dumps = functools.partial(json.dumps, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256()
    for number, key in enumerate(sorted(body)):
        digest.update(f"{',' if number else '{'}{dumps(key)}:".encode())
        for piece in shards if shards and key == "shards" else [dumps(body[key]).encode()]:
            digest.update(piece)
    digest.update(b"}")
    return digest.hexdigest()


def _parse(kind: Any, value: Any, name: str) -> Any:
    """Build `kind` from JSON, checking every type. Unknown keys are left for later versions."""
    if isinstance(value, ShardTable):
        return value
    if isinstance(kind, types.UnionType):  # with None
        return None if value is None else _parse(typing.get_args(kind)[0], value, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = dataclasses.fields(kind)
        return kind(*(_parse(each.type, value.get(each.name), each.name) for each in fields))
    plain = typing.get_origin(kind) or kind
    if type(value) is not plain or (plain is int and not 0 <= value < 2**62):
        raise ValueError(f"{name!r} is missing or has an impossible value")
    if plain is list:
        (item_kind,) = typing.get_args(kind)
        return [_parse(item_kind, item, name) for item in value]
    return value


def _check_summary(summary: IndexSummary, samples: int) -> None:
    if not re.fullmatch("[0-9a-f]{64}", summary.sha256):
        raise ValueError("its index's 'sha256' is not a hash")
    least, most = summary.min_width * summary.min_height, summary.max_width * summary.max_height
    if not (
        0 < summary.min_width <= summary.max_width <= MAX_SIDE
        and 0 < summary.min_height <= summary.max_height <= MAX_SIDE
        and least <= summary.max_pixels <= min(most, MAX_PIXELS)
        and summary.largest_sample < samples
    ):
        raise ValueError("its image sizes are impossible")


def _check_pixels(pixels: Pixels | None) -> None:
    if pixels is None or pixels == NO_IMAGES:
        return
    if pixels.type not in PIXEL_TYPES or not 1 <= pixels.bands <= MAX_BANDS:
        raise ValueError("its pixels have an impossible type or count of bands")


def _check_depth(value: Any, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise ValueError("'origin' is nested too deeply")
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, room - 1)
