"""Stacks of images in NumPy files, with their labels in another array.

Rows are read here, a few at a time: `np.load` cannot map an array in an .npz, and holds all of
one of 246 MB where this holds 17 MB.
"""

import contextlib
import io
import itertools
import math
import os
import re
import struct
import sys
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.lib import format as npy

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.arrays import encode_array, holds_numbers, member_for
from shardkit.format.record import MAX_BANDS, NO_LABEL
from shardkit.imaging.depth import Range, array_to_eight_bits
from shardkit.sources import imageless, names
from shardkit.sources.base import (
    MAX_FILE_BYTES,
    PART_BYTES,
    Detected,
    Item,
    Part,
    Source,
    SourceOptions,
    digest,
    fingerprint_of,
    stamp_of,
)
from shardkit.sources.containers import wrap_pixels
from shardkit.sources.kinds import Found
from shardkit.sources.rules.array_files import LABEL_WORDS
from shardkit.sources.rules.columns import are_ids
from shardkit.sources.text import decoded
from shardkit.sources.volumes.folder import path_of

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
_CHANNELS = (1, 3, 4)

_LONGEST_HEADER = 1 << 14
_DAMAGE = (ValueError, TypeError, EOFError, OSError, SyntaxError, tokenize.TokenError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, KeyError)


@dataclass(frozen=True)
class StoredArray:
    path: str
    member: str | None  # in an .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    offset: int

    @property
    def title(self) -> str:
        return f"{self.member.removesuffix('.npy')} in {self.path}" if self.member else self.path

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.shape[0] if stop is None else stop
        if self.dtype.hasobject:
            raise ShardkitError(
                f"{self.title} holds Python objects, and pickles are never loaded. Save it as one "
                "array of numbers or strings."
            )
        if self.row_bytes * (self.shape[0] if self.fortran and self.member else 1) > MAX_FILE_BYTES:
            raise ShardkitError(
                f"{self.title} cannot be read in pieces under {MAX_FILE_BYTES:,} bytes. Save "
                "np.ascontiguousarray of it, or smaller images."
            )
        step = max(1, PART_BYTES // max(1, self.row_bytes))
        with _open(self.path, self.member) as (file, _):
            file.seek(self.offset + (0 if self.fortran else start * self.row_bytes))
            if self.fortran and self.member:
                data = file.read(self.shape[0] * self.row_bytes)
                yield np.frombuffer(data, self.dtype).reshape(self.shape, order="F")[start:stop]
            elif self.fortran:
                mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F")
                yield mapped[start:stop]
            else:
                for row in range(start, stop, step):
                    rows = min(step, stop - row)
                    data = file.read(rows * self.row_bytes)
                    yield np.frombuffer(data, self.dtype).reshape(rows, *self.shape[1:])


def open_files(found: Found, options: SourceOptions) -> Detected:
    paths = [path_of(file) for file in found.files]
    arrays = _gather(paths)
    native = options.pixels == "native"
    as_they_are = imageless.is_asked(options)
    stacks = (
        _largest(arrays, paths[0])
        if as_they_are
        else _stacks(arrays, paths[0], options.image_column, native)
    )
    if options.labels:
        others = _gather([options.labels])
    else:
        others = {n: a for n, a in arrays.items() if a not in stacks.values()} or _beside(paths)
    for name in [name for name in others if names.base_name(name).lower() == "split"]:
        if options.split_column != "none" and len(set(_cells(others[name], options))) > 1:
            raise ShardkitError(
                f"{others[name].title} divides the images into splits. Save each split's arrays "
                "under names such as x_train and y_train, or pass --split-column none to pack "
                "all together."
            )
        if not options.label_column:
            del others[name]
    if as_they_are and not (options.labels or options.label_column):  # the rest are fields
        others = {name: array for name, array in others.items() if _words(name) & LABEL_WORDS}
    chosen = {split: _labels_for(stack, split, others, options) for split, stack in stacks.items()}
    if options.labels and not any(chosen.values()) and options.label_column != "none":
        raise ShardkitError(f"{options.labels} is named for another split. Check --labels.")
    if shared := [array for array, uses in Counter(chosen.values()).items() if array and uses > 1]:
        raise ShardkitError(
            f"{shared[0].title} fits the images of several splits, and is named for none. Pack one "
            "split, chosen with --image-column, or pass --label-column none."
        )
    cells = {split: _cells(array, options) for split, array in chosen.items() if array}
    where = next((array.title for array in chosen.values() if array), "")
    distinct = set().union(*cells.values())
    classes, numbers = found.classes.number_column(distinct, where)

    splits = {}
    for split, stack in stacks.items():
        labels = [numbers[cell] for cell in cells[split]] if split in cells else None
        count = stack.shape[0]
        top = None if native else 1 if options.range or as_they_are else _top(stack)
        # An .npz is a stream, which cannot be entered in the middle.
        step = count if stack.member else max(1, PART_BYTES // stack.row_bytes)
        parts = [
            ArrayPart(
                stack,
                row,
                min(step, count - row),
                top,
                options.range,
                labels and labels[row : row + step],
            )
            for row in range(0, count, step)
        ]
        fingerprint = digest([fingerprint_of([stack.path]), stack.member, *(labels or ())])
        splits[split] = Source(parts, fingerprint, classes or None, stamp_of([stack.path]), "png")
        if as_they_are:
            own = _members(arrays, split, stack, chosen[split])
            splits[split].parts = [RowsPart(own, p.first, p.count, p.labels) for p in parts]
            files = [each.path for each in own.values()]
            splits[split].fingerprint = digest([fingerprint, *own, fingerprint_of(files)])
            splits[split].stamp = stamp_of(files)
            sizes = {member: each.row_bytes for member, each in own.items()}
            splits[split].main_member = imageless.main_member(sizes, options)
        splits[split].label_counts = Counter(labels) if labels else {NO_LABEL: count}
        if array := chosen[split]:
            splits[split].labels_from = array.member or os.path.basename(array.path)
    labelled = f"labels from {os.path.basename(where)}" if where else "no labels"
    return Detected("arrays", f"NumPy arrays with {labelled}", splits)


@dataclass
class ArrayPart(Part):
    array: StoredArray
    first: int
    count: int
    top: int | None  # the value that is white, unless there is a range. None keeps native pixels
    range: Range | None
    labels: list[int] | None

    def __post_init__(self) -> None:
        self.identity = digest(["rows", self.first, self.count])
        self.size = self.count * self.array.row_bytes

    def read(self, start: int = 0) -> Iterator[Item]:
        blocks = self.array.blocks(self.first + start, self.first + self.count)
        for index, image in enumerate((image for block in blocks for image in block), start):
            row, label = self.first + index, self.labels[index] if self.labels else None
            if self.top is None:
                yield Item(row, str(row), encode_array(image), label, keyless=True)
                continue
            if image.ndim == 2:
                image = image[..., None]
            elif image.shape[2] not in _CHANNELS:
                image = image.transpose(1, 2, 0)
            if image.dtype != np.uint8 and not self.range:
                image = image.astype(np.float32)
            image, findings = array_to_eight_bits(image, self.top, self.range)
            yield Item(row, str(row), wrap_pixels(image), label, findings=findings, keyless=True)


@dataclass
class RowsPart(Part):
    """Samples without images, which have a row of each array."""

    arrays: dict[str, StoredArray]  # by member
    first: int
    count: int
    labels: list[int] | None

    def __post_init__(self) -> None:
        self.identity = digest(["rows", self.first, self.count])
        self.size = self.count * sum(array.row_bytes for array in self.arrays.values())

    def read(self, start: int = 0) -> Iterator[Item]:
        span = self.first + start, self.first + self.count
        columns = [itertools.chain.from_iterable(a.blocks(*span)) for a in self.arrays.values()]
        for index, rows in enumerate(zip(*columns, strict=True), start):
            fields = {
                m: encode_array(np.asarray(r)) for m, r in zip(self.arrays, rows, strict=True)
            }
            row, label = self.first + index, self.labels[index] if self.labels else None
            yield Item(row, str(row), b"", label, fields, keyless=True)


def _largest(arrays: dict[str, StoredArray], path: str) -> dict[str, StoredArray]:
    """The array of each split that says how many samples it has."""
    usable = {
        n: a for n, a in arrays.items() if holds_numbers(a.dtype) and a.shape and all(a.shape)
    }
    if not usable:
        raise ShardkitError(f"{path} has no array of numbers with a row for each sample.")
    ranked = sorted(usable, key=lambda name: usable[name].row_bytes)
    by_split = {names.any_split_in(name) or "": usable[name] for name in ranked}
    if "" in by_split or len(by_split) == 1:
        return {"": usable[ranked[-1]]}
    return {split: by_split[split] for split in names.split_order(by_split)}


def _members(
    arrays: dict[str, StoredArray], split: str, stack: StoredArray, labels: StoredArray | None
) -> dict[str, StoredArray]:
    """A split's arrays but for its labels, each named for what it holds: `x` of `x_train`."""
    found = {}
    for name, array in arrays.items():
        if array == labels or (split and names.any_split_in(name) != split):
            continue
        member = member_for(names.without_split(names.base_name(name)).strip("_-. ") or "npy")
        if array.shape[:1] != stack.shape[:1] or member in found:
            raise ShardkitError(
                f"{array.title} is not one more value for each of the {stack.shape[0]:,} rows of "
                f"{stack.title}. Pack only the arrays that belong together."
            )
        found[member] = array
    return found


def _gather(paths: Sequence[str]) -> dict[str, StoredArray]:
    """Every array by name, with the file's own name before it where several files could clash."""
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    arrays = {}
    for path in map(os.path.abspath, paths):
        stem = os.path.splitext(os.path.relpath(path, common))[0]
        for name, array in _arrays_in(path).items():
            arrays[(f"{stem}/{name}" if array.member else stem) if len(paths) > 1 else name] = array
    return arrays


def _beside(paths: Sequence[str]) -> dict[str, StoredArray]:
    """The labels of a lone `x_train.npy` or `images.npy`: `y_train.npy`, `labels.npy`."""
    folder, name = os.path.split(paths[0])
    pattern = rf"(?<![a-z])({'|'.join(_IMAGE_WORDS)})(?![a-z])"
    for word in sorted(LABEL_WORDS | {"Y"}):
        other = re.sub(pattern, word, name, flags=re.IGNORECASE)
        if other != name and os.path.isfile(path := os.path.join(folder, other)):
            return _gather([path])
    return {}


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _is_stack(array: StoredArray, native: bool) -> bool:
    shape = array.shape
    if array.dtype.kind not in "buif" or 0 in shape:
        return False
    if len(shape) == 3:
        return shape[2] not in (3, 4) or shape[1] == shape[2]  # else it is one colour picture
    bands = range(1, MAX_BANDS + 1) if native else _CHANNELS
    return len(shape) == 4 and (shape[3] in bands or shape[1] in bands)


def _stacks(
    arrays: dict[str, StoredArray], path: str, asked: str | None, native: bool
) -> dict[str, StoredArray]:
    """The array of images of each split."""
    stacks = {name: array for name, array in arrays.items() if _is_stack(array, native)}
    listing = ", ".join(f"{name} {a.shape} {a.dtype}" for name, a in list(arrays.items())[:8])
    if asked:
        stacks = {name: a for name, a in stacks.items() if asked in (name, names.base_name(name))}
    if not stacks:
        raise (UsageError if asked else ShardkitError)(
            f"{path} has no {asked or 'array'} of numbers shaped N,H,W or N,H,W,C or N,C,H,W "
            f"with 1, 3 or 4 channels. It has: {listing or 'nothing'}. Save the images in such a "
            "shape, or pass --image-column none to keep the rows as arrays; pickles are never "
            "loaded. --pixels native takes up to 64 bands."
        )
    likely = {name: a for name, a in stacks.items() if _words(name) & _IMAGE_WORDS} or stacks
    covered = {None, *map(names.any_split_in, likely)}  # `test` beside `train_images` is a split
    stacks = {
        n: a for n, a in stacks.items() if n in likely or names.any_split_in(n) not in covered
    }
    if len(stacks) == 1:
        return {"": next(iter(stacks.values()))}
    by_split = {names.any_split_in(name) or "": array for name, array in stacks.items()}
    if "" in by_split or len(by_split) < len(stacks):
        raise ShardkitError(
            f"{path}: several arrays may be the images: {listing}. Choose one with --image-column."
        )
    return {split: by_split[split] for split in names.split_order(by_split)}


def _labels_for(
    stack: StoredArray, split: str, others: dict[str, StoredArray], options: SourceOptions
) -> StoredArray | None:
    asked = options.label_column
    if asked == "none":
        return None
    split = split or names.any_split_in(stack.member or os.path.basename(stack.path)) or ""
    if asked:
        others = {name: a for name, a in others.items() if asked in (name, names.base_name(name))}
        if not others:
            raise UsageError(
                f"There is no array {asked!r} for --label-column beside {stack.title}."
            )
    ours = {n: a for n, a in others.items() if not split or names.any_split_in(n) in (split, None)}
    named = {name: array for name, array in ours.items() if _words(name) & LABEL_WORDS}
    fitting = {n: a for n, a in (named or ours).items() if a.shape[:1] == stack.shape[:1]}
    fitting = {name: array for name, array in fitting.items() if len(array.shape) <= 2}
    if not fitting and (named or ((asked or options.labels) and ours)):
        array = next(iter((named or ours).values()))
        raise ShardkitError(
            f"{array.title} has the shape {array.shape}, which is not a label for each of "
            f"{stack.shape[0]:,} images. Name other labels with --label-column, or none."
        )
    if len(fitting) > 1:
        raise ShardkitError(
            f"{stack.title}: the labels may be {' or '.join(fitting)}. Choose with --label-column."
        )
    found = next(iter(fitting.values()), None)
    if (
        found
        and not (named or asked or options.labels)
        and are_ids(Counter(_cells(found, options)))
    ):
        warn(
            f"{found.title} looks like ids, so the images get no labels. Pass --label-column "
            f"{next(iter(fitting))} if it holds labels, or else --label-column none."
        )
        return None
    return found


def _cells(array: StoredArray, options: SourceOptions) -> list[str]:
    """The labels as text, to be numbered like a table's. One-hot rows become their class."""
    if array.row_bytes * array.shape[0] > MAX_FILE_BYTES:
        raise ShardkitError(f"{array.title} is too large for labels. Save them as integers.")
    values = np.concatenate(list(array.blocks())).reshape(array.shape[0], -1)
    if values.dtype.kind == "V" or (values.dtype.kind == "U" and not _is_unicode(values)):
        raise ShardkitError(f"{array.title} is not numbers or text. Save the labels as integers.")
    if values.shape[1] != 1:
        numeric = values.dtype.kind in "buif" and values.size
        if not numeric or not np.isin(values, (0, 1)).all() or (values.sum(axis=1) != 1).any():
            raise ShardkitError(
                f"{array.title} has several labels an image, and a sample has one. Pass "
                "--label-column none, or the name of another array."
            )
        values = values.argmax(axis=1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    return [
        decoded(value, options.encoding, array.title) if isinstance(value, bytes) else str(value)
        for value in values.reshape(-1).tolist()
    ]


def _is_unicode(text: np.ndarray) -> bool:
    """NumPy does not check the code points that it reads from a file."""
    points = np.frombuffer(text.tobytes(), text.dtype.byteorder + "u4")
    return bool(points.max(initial=0) <= sys.maxunicode)


def _top(stack: StoredArray) -> int:
    """Other types than uint8 have no fixed range, so the whole array's decides."""
    if stack.dtype == np.uint8:
        return 255
    low, high = math.inf, -math.inf
    for block in stack.blocks():
        low, high = float(np.minimum(low, block.min())), float(np.maximum(high, block.max()))
    for top in (1, 255) if stack.dtype.kind in "bf" else (255, 65_535):
        if low >= -1e-3 * top and high <= 1.001 * top:
            return top
    raise ShardkitError(
        f"{stack.title} has values from {low:g} to {high:g}, not 0 to 1 or 0 to 255. Give those "
        "that become black and white as --range LOW,HIGH. Or pass --pixels native, which keeps "
        "them as they are."
    )


def _arrays_in(path: str) -> dict[str, StoredArray]:
    """By name: the file's stem for an .npy, the keys for an .npz."""
    with _open(path, None) as (file, _):
        if file.read(2) != b"PK":
            return {os.path.splitext(os.path.basename(path))[0]: _describe(path, None)}
        members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): _describe(path, member) for member in members}


def _describe(path: str, member: str | None) -> StoredArray:
    with _open(path, member) as (file, size):
        head = io.BytesIO(file.read(_LONGEST_HEADER))
        first = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(head)
        needed = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or head.tell() + needed > size:
            raise ValueError("it is cut short")
        return StoredArray(path, member, shape, dtype, fortran, head.tell())


@contextlib.contextmanager
def _open(path: str, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    try:
        if member:
            with zipfile.ZipFile(path) as archive:
                entry = archive.getinfo(member)
                # zipfile would expand other methods all at once, whatever their size.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is compressed by a method that NumPy does not use")
                with archive.open(entry) as inside:
                    yield inside, entry.file_size
        else:
            with open(path, "rb") as file:
                yield file, os.path.getsize(path)
    except ShardkitError:
        raise
    except (*_DAMAGE, *_ZIP_DAMAGE) as error:
        raise ShardkitError(
            f"{path} is not a whole NumPy file ({error}). Save or copy it again."
        ) from None
