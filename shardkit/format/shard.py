"""Writing shards, and the index of where their samples went."""

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import numpy as np

from shardkit.format import tar
from shardkit.format.columns import FIELD, ColumnsBuilder, ShardColumns
from shardkit.format.index import Index
from shardkit.format.manifest import IndexSummary, Shard
from shardkit.format.record import MAX_SIDE, NO_LABEL, RECORD, Codec, seals
from shardkit.format.sections import MARK, MarksBuilder


@dataclass(frozen=True)
class StoredImage:
    data: bytes | memoryview
    extension: str
    width: int
    height: int
    codec: Codec
    original: tuple[int, int] | None = None  # the upright source's height and width, if not these


@dataclass(frozen=True)
class ShardIndex:
    """One shard's part of the index: unsealed records, whose names start at offset 0."""

    records: np.ndarray
    names: bytes
    columns: ShardColumns = field(default_factory=dict)  # for a file of their own
    original_sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), "<u4"))  # likewise


@dataclass
class ShardIndexBuilder:
    crc32: Callable[[bytes], int] = zlib.crc32  # or a faster equal
    _rows: list[tuple[int, ...]] = field(default_factory=list)
    _names: bytearray = field(default_factory=bytearray)

    def add(
        self, name: str, label: int, offset: int, span: bytes, image_offset: int, image: StoredImage
    ) -> None:
        """Note a sample whose members, `span`, lie at `offset` in the shard."""
        encoded = name.encode(errors="surrogateescape")
        place = (offset, label, len(self._names), len(span), self.crc32(span))
        picture = (image_offset, len(image.data), image.width, image.height, image.codec)
        self._rows.append((*place, *picture, len(encoded), zlib.crc32(encoded), 0))
        self._names += encoded

    def finish(self) -> ShardIndex:
        return ShardIndex(np.array(self._rows, RECORD), bytes(self._names))


class ShardWriter:
    """Appends samples to a tar. `first` is the number of its first sample in the dataset."""

    def __init__(
        self, file: BinaryIO, name: str, first: int, crc32: Callable[[bytes], int] = zlib.crc32
    ) -> None:
        self._file, self._name, self._number = file, name, first
        self._offset = 0
        self._index, self._columns = ShardIndexBuilder(crc32), ColumnsBuilder()
        self._originals: list[tuple[int, int]] = []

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
        self._columns.add(bytes(members.get(FIELD, b"")))
        self._originals.append(image.original or (image.height, image.width))
        self._offset += len(span)
        self._number += 1

    def finish(self) -> tuple[Shard, ShardIndex]:
        self._file.write(tar.END_OF_ARCHIVE)
        columns, sizes = self._columns.finish(), np.array(self._originals, "<u4")
        index = replace(self._index.finish(), columns=columns, original_sizes=sizes)
        size = self._offset + len(tar.END_OF_ARCHIVE)
        return Shard(self._name, len(index.records), size, zlib.crc32(tar.END_OF_ARCHIVE)), index


def stored_part(index: Index, first: int, stop: int) -> ShardIndex:
    """The records and names of the shard with these samples, as its writer gave them."""
    records = index.records(first, stop)
    names = [name.encode(errors="surrogateescape") for name in index.names(first, records)]
    records["name_offset"] -= records["name_offset"][0]
    return ShardIndex(records, b"".join(names))


def write_index(
    file: BinaryIO, shards: Sequence[Shard], parts: Iterable[ShardIndex]
) -> IndexSummary:
    """Write the records, the marks and the names, holding one shard's part at a time."""
    digest = hashlib.sha256()

    def write(data: bytes) -> None:
        digest.update(data)
        file.write(data)

    marks, sizes, first = MarksBuilder(shards), _ImageSizes(), 0
    with tempfile.SpooledTemporaryFile(4 << 20) as names:
        for shard, part in zip(shards, parts, strict=True):
            records = part.records.copy()
            records["name_offset"] += names.tell()
            records["seal"] = seals(records, first)
            write(records.tobytes())
            names.write(part.names)
            marks.add(shard, records)
            sizes.add(records, first)
            first += shard.samples
        table = marks.finish()
        write(table)
        names_size = names.tell()
        names.seek(0)
        while piece := names.read(1 << 20):
            write(piece)
    count = len(table) // MARK.itemsize
    return IndexSummary(digest.hexdigest(), names_size, count, zlib.crc32(table), **vars(sizes))


class _ImageSizes:
    def __init__(self) -> None:
        self.min_width = self.min_height = MAX_SIDE
        self.max_width = self.max_height = self.max_pixels = self.largest_sample = 0

    def add(self, records: np.ndarray, first: int) -> None:
        widths, heights = records["width"], records["height"]
        self.min_width = min(self.min_width, int(widths.min()))
        self.max_width = max(self.max_width, int(widths.max()))
        self.min_height = min(self.min_height, int(heights.min()))
        self.max_height = max(self.max_height, int(heights.max()))
        pixels = widths.astype(np.int64) * heights
        if pixels.max() > self.max_pixels:
            self.max_pixels, self.largest_sample = int(pixels.max()), first + int(pixels.argmax())
