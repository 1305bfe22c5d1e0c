"""MXNet's RecordIO, as `im2rec` writes it. The .idx file is not needed."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from shardkit.errors import ShardkitError
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.sources.base import (
    MAX_FILE_BYTES,
    PART_BYTES,
    Detected,
    Item,
    Part,
    Skip,
    Source,
    SourceOptions,
    digest,
)
from shardkit.sources.containers import ROW_BITS, open_splits
from shardkit.sources.kinds import Found
from shardkit.sources.volumes import Member, prefetch_range
from shardkit.sources.volumes.folder import path_of

MAGIC = struct.pack("<I", 0xCED7230A)

_FRAME = struct.Struct("<4sI")  # the magic; 3 bits of flag above 29 of length
_HEADER = struct.Struct("<IfQQ")  # the number of further labels, the label, two ids
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_SEARCH_STEP = 1 << 16


def open_files(found: Found, options: SourceOptions) -> Detected:
    classes, labelled = found.classes, options.label_column != "none"

    def open_split(group: list[Member]) -> Source:
        parts = []
        for number, file in enumerate(group):
            path, stem = path_of(file), file.name.rpartition(".")[0] or file.name
            count = _indexed_count(path, file.size)
            for start in range(0, file.size, PART_BYTES):
                size = min(PART_BYTES, file.size - start)
                share = count and count * (start + size) // file.size - count * start // file.size
                base = number << ROW_BITS
                parts.append(RecordsPart(path, stem, base, start, size, share, classes, labelled))
        return Source(parts, "", classes or None, labels_from="each record" if labelled else "")

    return Detected("recordio", "MXNet RecordIO", open_splits(found, open_split))


@dataclass
class RecordsPart(Part):
    """The records that start in a range of bytes.

    A writer splits any record that holds the magic at an aligned place, so a search for it finds
    only true frames.
    """

    path: str
    stem: str
    base: int
    offset: int
    size: int
    count: int | None
    classes: ClassTable
    labelled: bool

    def __post_init__(self) -> None:
        self.identity = digest(["records", self.base, self.offset])

    def prefetch(self) -> None:
        prefetch_range(self.path, self.offset, self.size)

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        end = self.offset + self.size
        try:
            with open(self.path, "rb", buffering=1 << 16) as file:
                length = os.fstat(file.fileno()).st_size
                first = _find_record(file, self.offset, end) if self.offset else 0
                position = file.seek(first)
                while position < end:
                    payload = self._payload(file, length)
                    if (start := start - 1) < 0:
                        yield self._entry(position, payload)
                    position = file.tell()
                if first < end and position < length:
                    self._check_start(file, length)
        except OSError as error:
            raise ShardkitError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _check_start(self, file: BinaryIO, length: int) -> None:
        """The next part's search would pass silently over a damaged first frame."""
        if self._frame(file, length)[0] not in (_WHOLE, _FIRST):
            raise self._damaged(file.tell() - _FRAME.size)

    def _payload(self, file: BinaryIO, length: int) -> bytes:
        pieces: list[bytes] = []
        total = 0
        while True:
            flag, size = self._frame(file, length)
            total += size + len(MAGIC)
            if (
                flag not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST))
                or total > MAX_FILE_BYTES
            ):
                raise self._damaged(file.tell() - _FRAME.size)
            pieces.append(file.read(size))
            file.read(-size % 4)
            if flag in (_WHOLE, _LAST):
                return MAGIC.join(pieces)

    def _frame(self, file: BinaryIO, length: int) -> tuple[int, int]:
        position = file.tell()
        magic, word = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
        flag, size = divmod(word, 2**29)
        if magic != MAGIC or flag > _LAST or position + _FRAME.size + size > length:
            raise self._damaged(position)
        return flag, size

    def _damaged(self, position: int) -> ShardkitError:
        return ShardkitError(
            f"{self.path} is not whole RecordIO: it is damaged or cut short at byte {position:,}. "
            "Download or copy it again."
        )

    def _entry(self, position: int, payload: bytes) -> Item | Skip:
        try:
            extra, label, identifier, _ = _HEADER.unpack_from(payload)
            labels = struct.unpack_from(f"<{extra}f", payload, _HEADER.size) or (label,)
        except struct.error:
            return Skip(f"{self.stem} at byte {position}", "the record is not an image record")
        name, image = f"{self.stem}/{identifier}", payload[_HEADER.size + 4 * extra :]
        if not image:  # face datasets keep tables of identities so
            return Skip(name, "the record holds only labels", error=False)
        number = self.base + position // 4
        whole = self.labelled and labels[0].is_integer()
        kept = (
            {} if whole and len(labels) == 1 else {"json": json.dumps({"labels": labels}).encode()}
        )
        label = self.classes.number(labels[0], f"{name} in {self.path}") if whole else NO_LABEL
        return Item(number, name, image, label if self.labelled else None, kept, keyless=True)


def _find_record(file: BinaryIO, start: int, end: int) -> int:
    """Where the first record in a range starts, or the range's end."""
    for block_start in range(start, end, _SEARCH_STEP):
        file.seek(block_start)
        block = file.read(min(_SEARCH_STEP, end - block_start) + 4)
        at = -1
        while 0 <= (at := block.find(MAGIC, at + 1)) <= len(block) - _FRAME.size:
            if at % 4 == 0 and block[at + 7] >> 5 in (_WHOLE, _FIRST):
                return block_start + at
    return end


def _indexed_count(path: str, size: int) -> int | None:
    """The records that an .idx beside the file lists. Only it can show a cut between records."""
    index = path.rpartition(".")[0] + ".idx"
    count = last = 0
    with contextlib.suppress(OSError, ValueError, IndexError), open(index, "rb") as lines:
        for line in filter(bytes.strip, lines):
            count, last = count + 1, max(last, int(line.split()[1]))
    if last >= size:
        raise ShardkitError(
            f"{path} is cut short or empty: it has {size:,} bytes, and a record should start at "
            f"byte {last:,}. Download or copy it again."
        )
    return count or None
