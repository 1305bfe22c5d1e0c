"""Caffe's LMDB databases, whose values are protobuf `Datum` messages."""

import contextlib
import functools
import itertools
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.classes import ClassTable
from shardkit.sources.base import (
    PART_BYTES,
    PART_ENTRIES,
    Detected,
    Item,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    check_file_size,
    digest,
)
from shardkit.sources.containers import ROW_BITS, message_class, open_splits, require, wrap_pixels
from shardkit.sources.kinds import Found
from shardkit.sources.volumes import Member
from shardkit.sources.volumes.folder import path_of

# A process may open a database only once, so threads share it.
_lock = threading.Lock()
_environments: dict[str, Any] = {}
_users: Counter[str] = Counter()


def open_files(found: Found, options: SourceOptions) -> Detected:
    classes, orders = found.classes, set()
    labelled = options.label_column != "none"

    def open_split(databases: list[Member]) -> Source:
        parts: list[Part] = []
        raw = False
        for number, database in enumerate(databases):
            path = path_of(database)
            with _cursor(path) as (cursor, count):
                datum = _first_datum(cursor, path)
                # Caffe's CIFAR converter writes RGB, under keys of five digits. OpenCV gives BGR.
                cifar = _shape(datum) == (3, 32, 32) and re.fullmatch(rb"\d{5}", cursor.key())
                rgb = options.kind == "lmdb-rgb" or bool(cifar and options.kind != "lmdb-bgr")
                raw = raw or not datum.encoded
                if not datum.encoded and datum.channels > 2:
                    orders.add(" of raw RGB pixels" if rgb else " of raw BGR pixels")
                each = max(1, database.size // count)
                step = min(PART_ENTRIES, max(1, PART_BYTES // each))
                keys = itertools.islice(cursor.iternext(values=False), 0, count, step)
                for row, key in zip(itertools.count(0, step), keys):
                    rows = min(step, count - row)
                    first = number << ROW_BITS | row
                    size = rows * each
                    parts.append(DatumsPart(path, key, first, rows, size, rgb, classes, labelled))
        format, origin = "png" if raw else "jpeg", "each record" if labelled else ""
        return Source(parts, "", classes or None, default_format=format, labels_from=origin)

    splits = open_splits(found, open_split)
    return Detected(options.kind or "lmdb", "Caffe LMDB" + min(orders, default=""), splits)


@dataclass
class DatumsPart(Part):
    path: str
    key: bytes
    first: int
    count: int
    size: int
    rgb: bool
    classes: ClassTable
    labelled: bool

    def __post_init__(self) -> None:
        self.identity = digest(["datums", self.first, self.count])

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        with _cursor(self.path) as (cursor, _):
            cursor.set_range(self.key)
            keys = itertools.islice(cursor.iternext(values=False), start, self.count)
            for number, key in enumerate(keys, self.first + start):
                # `convert_imageset` puts the line's number before the path.
                name = re.sub(r"^\d{8}_(?=.)", "", key.decode(errors="surrogateescape"))
                try:
                    datum = parse_datum(cursor.value())
                    image = _image_of(datum, self.rgb)
                except Unreadable as problem:
                    yield Skip(name, str(problem))
                    continue
                where = f"{name} in {self.path}"
                label = self.classes.number(datum.label, where) if self.labelled else None
                yield Item(number, name, image, label, keyless=name.isdigit())


def _first_datum(cursor: Any, path: str) -> Any:
    """Leaves the cursor at the start."""
    reason = "it is empty"
    for value in itertools.islice(cursor.iternext(keys=False), 16):
        try:
            datum = parse_datum(value)
        except Unreadable as problem:
            reason = str(problem)
        else:
            cursor.first()
            return datum
    raise ShardkitError(
        f"{path} is not a Caffe database of images: {reason}. Pickled records are never loaded; "
        "write the images out as files, and pack those."
    )


@contextlib.contextmanager
def _cursor(path: str) -> Iterator[tuple[Any, int]]:
    """A cursor, and the number of records. No lock file is written beside the database."""
    lmdb = require("lmdb", "lmdb", path)
    require("google.protobuf", "lmdb", path)
    with _lock:
        _users[path] += 1
    try:
        with _lock:
            if path not in _environments:
                _environments[path] = lmdb.open(path, subdir=False, readonly=True, lock=False)
        environment = _environments[path]
        about = environment.stat()
        # Touching a mapped page past the end would kill the process.
        if (environment.info()["last_pgno"] + 1) * about["psize"] > os.path.getsize(path):
            raise lmdb.Error("it is cut short")
        with environment.begin() as transaction:
            yield transaction.cursor(), about["entries"]
    except lmdb.Error as error:
        raise ShardkitError(
            f"{path} is not a whole LMDB database ({error}). Download or copy it again."
        ) from None
    finally:
        with _lock:
            _users[path] -= 1
            if not _users[path] and path in _environments:
                _environments.pop(path).close()


def parse_datum(message: bytes) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    check_file_size(len(message))
    with contextlib.suppress(DecodeError):
        datum = _datum_class().FromString(message)
        if datum.floats:
            raise Unreadable("the record holds floats, not an image")
        if datum.data:
            return datum
    raise Unreadable("the record is not a Datum with an image")


@functools.cache
def _datum_class() -> Any:
    return message_class(
        Datum={
            "channels": "uint32",
            "height": "uint32",
            "width": "uint32",
            "data": "bytes",
            "label": "int32",
            "floats": ["float"],
            "encoded": "bool",
        }
    )


def _shape(datum: Any) -> tuple[int, int, int]:
    return datum.channels, datum.height, datum.width


def _image_of(datum: Any, rgb: bool) -> bytes:
    """`rgb` is the order of raw pixels, which is otherwise BGR."""
    if datum.encoded:
        return datum.data
    data, shape, channels = datum.data, _shape(datum), datum.channels
    if channels not in (1, 3, 4) or math.prod(shape) != len(data):
        raise Unreadable(f"{len(data):,} bytes of shape {shape} are not an image")
    planes = np.frombuffer(data, np.uint8).reshape(shape)
    if channels > 1 and not rgb:
        planes = planes[[2, 1, 0, 3][:channels]]
    return wrap_pixels(planes.transpose(1, 2, 0))
