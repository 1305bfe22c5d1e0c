"""Tar: the plain USTAR that we write, and the one parser for what any program wrote.

`tarfile` does not parse for us: it takes a damaged header for the archive's end, holds whatever
size a long name claims, and takes 3.6 times as long over a header.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)
MAX_NAME_BYTES = 4096

_OWNER = b"0000444\0" + b"0000000\0" * 2  # mode, uid, gid
_TIME = b"00000000000\0"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")  # type, link, magic
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _TAIL)

_BLANK = bytes(BLOCK)
_MAX_EXTENDED_HEADER = 1 << 20
_MAX_PADDING = 16 << 20
_USED_KEYS = {b"path", b"linkpath", b"size", b"GNU.sparse.name"}
_SPARSE = b"GNU.sparse"

ReadAt = Callable[[int, int], bytes]  # takes an offset and a size; gives less only at the end


class DamagedTar(ValueError):
    """The text is the cause, as a clause: "it is cut short"."""


class TarEntry(NamedTuple):
    name: str
    kind: bytes  # tar's type flag; b"S" for every form of sparse file
    link: str
    start: int  # of its first header
    offset: int  # of its data
    size: int

    @property
    def stop(self) -> int:
        return self.offset + self.size + -self.size % BLOCK


def header(name: str, size: int) -> bytes:
    """A regular file's header, with a fixed owner and time. A name has at most 100 bytes."""
    # `TarInfo.tobuf` gives the same bytes, but in 17 microseconds where this takes 0.9.
    encoded, octal_size = name.encode(), b"%011o\0" % size
    if len(encoded) > 100:
        raise ValueError(f"the member name {name!r} is longer than 100 bytes")
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(octal_size))
    return encoded.ljust(100, b"\0") + _OWNER + octal_size + _TIME + checksum + _TAIL


def stored_size(size: int) -> int:
    """The bytes that a member of `size` bytes takes, with its header and padding."""
    return BLOCK + size + -size % BLOCK


def split_name(name: str) -> tuple[str, str]:
    """WebDataset's rule: the key ends at the base name's first dot, and the rest is the field."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def is_header(block: bytes) -> bool:
    try:
        stated = _number(block[148:156])
    except DamagedTar:
        return False
    return len(block) == BLOCK and stated == sum(block) - sum(block[148:156]) + 8 * ord(" ")


def entries(read: ReadAt, start: int = 0, end: int | None = None) -> Iterator[TarEntry]:
    """The entries of an archive, and of any that are joined to it. `read` only goes forward."""
    return map(TarEntry._make, _parse(read, start, end, is_archive=True))


def members(span: memoryview) -> Iterator[tuple[str, int, int]]:
    """The name, data offset and size of each file among one sample's bytes."""
    parsed = _parse(lambda at, size: span[at : at + size].tobytes(), 0, len(span), is_archive=False)
    return ((name, offset, size) for name, kind, _, _, offset, size in parsed if kind in b"0\0")


def read_fields(span: memoryview, wanted: Container[str] | None = None) -> dict[str, bytes]:
    """A sample's members by extension: all, or the `wanted` ones."""
    fields = {}
    for name, start, size in members(span):
        extension = split_name(name)[1]
        if wanted is None or extension in wanted:
            fields[extension] = bytes(span[start : start + size])
    return fields


def locate(
    buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray, wanted: Iterable[str]
) -> dict[str, np.ndarray]:
    """For each wanted extension, its offset and size in many samples, as 2,N.

    The size is 0 in a sample that lacks it, and -1 in one whose headers are damaged. Headers like
    those that we write are read for all samples at once, several times as fast as by `members`,
    which takes any sample that has another.
    """
    found = {extension: np.zeros((2, len(starts)), np.int64) for extension in wanted}
    at, ends = starts.astype(np.int64), (starts + sizes).astype(np.int64)
    rows = np.flatnonzero(at + BLOCK <= ends)
    while len(rows):
        heads = np.lib.stride_tricks.sliding_window_view(buffer, 157)[at[rows]]
        digits = heads[:, 124:135] - np.uint8(ord("0"))
        size = digits @ 8 ** np.arange(10, -1, -1)
        stop = at[rows] + BLOCK + size + -size % BLOCK
        plain = (digits < 8).all(axis=1) & (heads[:, 135] == 0) & (heads[:, 156] == ord("0"))
        plain &= (heads[:, :10] - np.uint8(ord("0")) < 10).all(axis=1) & (stop <= ends[rows])
        tails = np.ascontiguousarray(heads[:, 10:100]).view("S90")[:, 0]
        for tail in set(tails.tolist()):
            name = tail.partition(b"\0")[0].decode("utf-8", "surrogateescape")
            if (places := found.get(split_name(name)[1])) is not None:
                own = plain & (tails == tail)
                places[:, rows[own]] = at[rows[own]] + BLOCK, size[own]
        at[rows[plain]] = stop[plain]
        rows = rows[plain & (stop + BLOCK <= ends[rows])]
    for row in np.flatnonzero(at != ends).tolist():
        start = int(starts[row])
        try:
            for name, offset, length in members(buffer.data[start : ends[row]]):
                if (places := found.get(split_name(name)[1])) is not None:
                    places[:, row] = start + offset, length
        except ValueError:
            for places in found.values():
                places[1, row] = -1
    return found


def _parse(
    read: ReadAt, position: int, end: int | None, is_archive: bool
) -> Iterator[tuple[str, bytes, str, int, int, int]]:
    """An archive must end in a blank block. A sample has none, and its CRC covers its headers."""
    extended: dict[bytes, bytes] = {}
    start, padding = None, 0
    while (end is None or position + BLOCK <= end) and (block := read(position, BLOCK)):
        offset = position + BLOCK
        if block == _BLANK or (padding and not block.strip(b"\0")):
            position, padding = position + len(block), padding + BLOCK
            if padding > _MAX_PADDING:
                raise DamagedTar("a long stretch of it is blank")
            continue
        if is_archive and not is_header(block):
            raise DamagedTar(f"there is no valid header at byte {position:,}")
        start = position if start is None else start
        padding, kind, size = 0, block[156:157], _number(block[124:136])
        is_extension = kind in b"LKxXg"
        if not is_extension:
            size = _decimal(extended[b"size"]) if b"size" in extended else size
            size = 0 if kind in b"123456" else size
        position = offset + size + -size % BLOCK
        if end is not None and position > end:
            raise DamagedTar("it is cut short")
        if is_extension:
            extended |= _extension(kind, read, offset, size)
            continue
        name = block[:100].partition(b"\0")[0]
        if block[345] and block[257:263] == b"ustar\0":
            name = block[345:500].partition(b"\0")[0] + b"/" + name
        link = block[157:257].partition(b"\0")[0] if block[157] else b""
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
            link, kind = extended.get(b"linkpath", link), b"S" if _SPARSE in extended else kind
            extended = {}
            if len(name) > MAX_NAME_BYTES:
                raise DamagedTar(f"a name is longer than {MAX_NAME_BYTES} bytes")
        target = link.decode("utf-8", "surrogateescape") if link else ""
        yield name.decode("utf-8", "surrogateescape"), kind, target, start, offset, size
        start = None
    if not padding and (is_archive or position != end):
        raise DamagedTar("it is cut short")


def _extension(kind: bytes, read: ReadAt, offset: int, size: int) -> dict[bytes, bytes]:
    """What a GNU or PAX header says about the next member."""
    if size > _MAX_EXTENDED_HEADER:
        raise DamagedTar(f"an extended header claims {size:,} bytes")
    if len(data := read(offset, size)) < size:
        raise DamagedTar("it is cut short")
    if kind in b"LK":
        return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
    values, position = {}, 0
    while kind != b"g" and position < size and data[position]:
        digits = data[position : position + 12].partition(b" ")[0]
        length = _decimal(digits)
        key, _, value = data[position + len(digits) + 1 : position + length - 1].partition(b"=")
        if key in _USED_KEYS:  # any others could pile up, header after header
            values[key] = value
        if key.startswith(_SPARSE):
            values[_SPARSE] = b""
        position += length or 1
    return values


def _number(field: bytes) -> int:
    digits = field.partition(b"\0")[0].strip()
    if not digits.strip(b"01234567"):
        return int(digits or b"0", 8)
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    raise DamagedTar("a header holds a malformed number")


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise DamagedTar("an extended header is malformed")
    return int(digits)
