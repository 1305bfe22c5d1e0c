"""TensorFlow's two wrappings, read without it: TFRecord's frames, and the `tf.Example` in each."""

import functools
import gzip
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.base import MAX_FILE_BYTES, Unreadable
from shardkit.sources.containers import message_class, require
from shardkit.sources.paths import open_file

Example = dict[str, list[Any]]  # each feature's bytes, floats or integers

_HEAD = struct.Struct("<QI")  # the record's length, and the checksum of that
_GZIP = b"\x1f\x8b\x08"


def read_examples(path: str, start: int = 0) -> Iterator[Example | Unreadable]:
    """The records from number `start` on. Damage that hides the next one raises ShardkitError."""
    require("google.protobuf", "tfrecord", path)
    crc32c = require("google_crc32c", "tfrecord", path).value

    def checksum(data: bytes) -> int:
        value = crc32c(data)
        return ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32

    def length_in(head: bytes) -> int | None:
        length, expected = _HEAD.unpack(head.ljust(_HEAD.size))
        return length if checksum(head[:8]) == expected and length <= MAX_FILE_BYTES else None

    number = 0
    try:
        with open_file(path, buffering=1 << 16) as stored:
            head = stored.read(_HEAD.size)
            stored.seek(0)
            # A record's length may begin as gzip does.
            compressed = head.startswith(_GZIP) and length_in(head) is None
            file = gzip.GzipFile(fileobj=stored) if compressed else stored
            while head := file.read(_HEAD.size):
                if (length := length_in(head)) is None:
                    raise EOFError
                if number < start:
                    file.seek(length, os.SEEK_CUR)
                record = b"" if number < start else file.read(length)
                if len(tail := file.read(4)) < 4:
                    raise EOFError
                if number >= start:
                    sound = checksum(record) == int.from_bytes(tail, "little")
                    yield parse_example(record) if sound else Unreadable("its checksum is wrong")
                number += 1
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ShardkitError(
            f"{path} is not whole TFRecord: record {number:,} is damaged, cut short or over "
            f"{MAX_FILE_BYTES:,} bytes. Download or copy it again."
        ) from None
    except OSError as error:
        raise ShardkitError(f"Cannot read {path}: {error.strerror}.") from None


def parse_example(record: bytes) -> Example | Unreadable:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        entries = _example_class().FromString(record).features.entries
    except DecodeError:
        entries = []
    example = {
        entry.name.decode(errors="replace"): [
            value for _, held in entry.feature.ListFields() for value in held.values
        ]
        for entry in entries
    }
    return dict(sorted(example.items())) or Unreadable("the record is not a tf.Example")


@functools.cache
def _example_class() -> Any:
    return message_class(
        Bytes={"values": ["bytes"]},
        Floats={"values": ["float"]},
        Integers={"values": ["int64"]},
        Feature={"bytes": "Bytes", "floats": "Floats", "integers": "Integers"},
        Entry={"name": "bytes", "feature": "Feature"},
        Features={"entries": ["Entry"]},
        Example={"features": "Features"},
    )
