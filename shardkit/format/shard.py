"""Writing one shard, and noting where its samples went."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from shardkit.format import tar
from shardkit.format.manifest import Shard
from shardkit.format.record import NO_LABEL, RECORD, Codec


@dataclass(frozen=True)
class StoredImage:
    data: bytes | memoryview
    extension: str
    width: int
    height: int
    codec: Codec


@dataclass(frozen=True)
class ShardIndex:
    """One shard's part of the index: unsealed records, whose names start at offset 0."""

    records: np.ndarray
    names: bytes


@dataclass
class ShardIndexBuilder:
    _rows: list[tuple[int, ...]] = field(default_factory=list)
    _names: bytearray = field(default_factory=bytearray)

    def add(
        self, name: str, label: int, offset: int, span: bytes, image_offset: int, image: StoredImage
    ) -> None:
        """Note a sample whose members, `span`, lie at `offset` in the shard."""
        encoded = name.encode(errors="surrogateescape")
        place = (offset, label, len(self._names), len(span), zlib.crc32(span))
        picture = (image_offset, len(image.data), image.width, image.height, image.codec)
        self._rows.append((*place, *picture, len(encoded), zlib.crc32(encoded), 0))
        self._names += encoded

    def finish(self) -> ShardIndex:
        return ShardIndex(np.array(self._rows, RECORD), bytes(self._names))


class ShardWriter:
    """Appends samples to a tar. `first` is the number of its first sample in the dataset."""

    def __init__(self, file: BinaryIO, name: str, first: int) -> None:
        self._file, self._name, self._number = file, name, first
        self._offset = 0
        self._index = ShardIndexBuilder()

    def add(
        self, name: str, image: StoredImage, label: int | None, fields: Mapping[str, bytes]
    ) -> None:
        """`label` is None in a dataset without labels, whose samples have no `cls` member."""
        members: dict[str, bytes | memoryview] = {image.extension: image.data}
        if label is not None:
            members["cls"] = b"%d" % label
        members.update(sorted(fields.items()))
        pieces: list[bytes | memoryview] = []
        for extension, data in members.items():
            head = tar.header(f"{self._number:010d}.{extension}", len(data))
            pieces += head, data, bytes(-len(data) % tar.BLOCK)
        span = b"".join(pieces)
        self._file.write(span)
        stored_label = NO_LABEL if label is None else label
        self._index.add(name, stored_label, self._offset, span, tar.BLOCK, image)
        self._offset += len(span)
        self._number += 1

    def finish(self) -> tuple[Shard, ShardIndex]:
        self._file.write(tar.END_OF_ARCHIVE)
        index = self._index.finish()
        size = self._offset + len(tar.END_OF_ARCHIVE)
        return Shard(self._name, len(index.records), size, zlib.crc32(tar.END_OF_ARCHIVE)), index
