"""Tar members: the plain USTAR that we write, and the members of one sample of any tar."""

import re
from collections.abc import Container, Iterator

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)

_OWNER = b"0000444\0" + b"0000000\0" * 2  # mode, uid, gid
_TIME = b"00000000000\0"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")  # type, link, magic
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _TAIL)
_PAX_PATH = re.compile(rb"^[^ \n]* path=(.*)", re.MULTILINE)


def header(name: str, size: int) -> bytes:
    """A regular file's header, with a fixed owner and time. A name has at most 100 bytes."""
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


def members(span: memoryview) -> Iterator[tuple[str, int, int]]:
    """The name, data offset and size of each file in `span`, which starts at a header.

    Raises ValueError if the headers do not fit the span.
    """
    position, long_name = 0, None
    while position < len(span):
        head = bytes(span[position : position + BLOCK])
        size = int(head[124:136].strip(b"\0 ") or b"0", 8)
        start = position + BLOCK
        if size < 0 or start + size > len(span):
            raise ValueError("a tar member reaches past the end of its sample")
        kind = head[156:157]
        if kind == b"L":
            long_name = _text(bytes(span[start : start + size]))
        elif kind == b"x":
            long_name = _pax_path(bytes(span[start : start + size])) or long_name
        else:
            if kind in b"0\0":
                yield long_name or _text(head[:100]), start, size
            long_name = None
        position += stored_size(size)


def read_fields(span: memoryview, wanted: Container[str] | None = None) -> dict[str, bytes]:
    """A sample's members by extension: all, or the `wanted` ones."""
    fields = {}
    for name, start, size in members(span):
        extension = split_name(name)[1]
        if wanted is None or extension in wanted:
            fields[extension] = bytes(span[start : start + size])
    return fields


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="surrogateescape")


def _pax_path(records: bytes) -> str | None:
    found = _PAX_PATH.search(records)
    return _text(found[1]) if found else None
