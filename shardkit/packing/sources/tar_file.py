"""A tar archive, plain or compressed, on disk or inside a plain tar.

`tarfile` takes a damaged header for the archive's end, and holds whatever size a long name claims.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import posixpath
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from shardkit.errors import ShardkitError
from shardkit.format.tar import BLOCK
from shardkit.packing.sources.base import Skip
from shardkit.packing.sources.names import is_image
from shardkit.packing.sources.tree import MAX_NAME_BYTES, Member, Tree, Volume

MAX_NESTING = 3  # archives within archives, the outermost included
GLANCE = 64  # the files by which an archive is judged

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_SEEK_COST = 1 << 20  # a hard disk reads this much in the time of one seek
_MAX_EXTENDED_HEADER = 1 << 20
_MAX_PADDING = 16 << 20
_MAX_LINK_HOPS = 16
_ZEROS = bytes(BLOCK)


class Header(NamedTuple):
    name: str
    kind: bytes
    size: int
    link: str


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Tar(Volume):
    path: str
    offset: int
    size: int
    title: str  # for messages
    compression: bytes  # a key of _DECOMPRESSORS, or empty

    @classmethod
    def at(cls, path: str, offset: int, size: int, title: str) -> "Tar":
        with open(path, "rb") as file:
            file.seek(offset)
            head = file.read(BLOCK)
        compressed = head[:3] in _DECOMPRESSORS and not is_header(head)
        return cls(path, offset, size, title, head[:3] if compressed else b"")

    @property
    def sequential(self) -> bool:
        return bool(self.compression)

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Member], bytes]]:
        def read(member: Member) -> bytes:
            _advance(stream, member.place)
            return _exactly(stream, member.size)

        with self._stream() as stream:
            yield read

    def list(self, limit: int | None = None) -> Tree:
        """The archive's files, or the first `limit` of them."""
        with self._stream() as stream:
            return self._list(stream, None, limit, depth=1)

    def guess_count(self, count_samples: Callable[[Sequence[Member]], int]) -> int | None:
        """About how many samples it holds, by its first files. None if it is compressed."""
        if self.sequential or not (members := self.list(GLANCE).members):
            return None
        end = max(member.place + member.size for member in members)
        return count_samples(members) * (self.size if len(members) == GLANCE else end) // end

    @contextlib.contextmanager
    def _stream(self) -> Iterator[BinaryIO]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                stream: Any = io.BufferedReader(_Window(file, self.offset, self.size), 1 << 16)
                yield _DECOMPRESSORS[self.compression](stream) if self.compression else stream
        except (Damaged, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise ShardkitError(f"Cannot read {self.title}: {error.strerror}.") from None
            cause = "it is cut short" if isinstance(error, EOFError) else error
            raise ShardkitError(
                f"{self.title} is not a whole tar archive: {cause}. Download or copy it again."
            ) from None

    def _list(self, stream: BinaryIO, end: int | None, limit: int | None, depth: int) -> Tree:
        tree, links = Tree(), {}
        for header in headers(stream, end):
            if not (name := tree.admit(header.name)):
                continue
            if header.kind in b"5D" or header.name.endswith("/"):
                tree.folders.add(name)
            elif header.kind in b"12":
                start = posixpath.dirname(name) if header.kind == b"2" else ""
                links[name] = posixpath.normpath(posixpath.join(start, header.link)).lstrip("/")
            elif header.kind not in b"07\0":
                tree.skips.append(Skip(name, "it is sparse or not a file", error=is_image(name)))
            else:
                tree.members.append(Member(name, header.size, self, stream.tell()))
                if len(tree.members) == limit:
                    return tree
                # A stream cannot be entered later, so a tar inside it is listed now.
                if self.sequential and name.lower().endswith(".tar") and depth < MAX_NESTING:
                    with contextlib.suppress(Damaged):
                        stop = stream.tell() + header.size
                        tree.inner[name] = self._list(stream, stop, None, depth + 1)
        _follow(links, tree)
        return tree


def is_header(block: bytes) -> bool:
    try:
        stated = _number(block[148:156])
    except Damaged:
        return False
    return len(block) == BLOCK and stated == sum(block) - sum(block[148:156]) + 8 * ord(" ")


def is_tar(head: bytes) -> bool:
    """Whether a file that starts so is a tar, or compressed as one may be."""
    return head[:3] in _DECOMPRESSORS or is_header(head[:BLOCK])


def headers(stream: BinaryIO, end: int | None) -> Iterator[Header]:
    """Yield each header with the stream at its data. It goes on into concatenated archives."""
    extended: dict[bytes, bytes] = {}
    padding = 0
    while (end is None or stream.tell() + BLOCK <= end) and (block := stream.read(BLOCK)):
        if block == _ZEROS or (padding and not block.strip(b"\0")):
            padding += BLOCK
            if padding > _MAX_PADDING:
                raise Damaged("a long stretch of it is blank")
            continue
        if not is_header(block):
            raise Damaged(f"there is no valid header at byte {stream.tell() - len(block):,}")
        padding, kind, size = 0, block[156:157], _number(block[124:136])
        if kind not in b"LKxXg":
            size = _decimal(extended[b"size"]) if b"size" in extended else size
            size = 0 if kind in b"123456" else size
        following = stream.tell() + size + -size % BLOCK
        if end is not None and following > end:
            raise Damaged("it is cut short")
        if kind in b"LKxXg":
            extended |= _extension(kind, size, stream)
        else:
            yield _header(block, size, extended)
            extended = {}
        _advance(stream, following)
    if not padding:
        raise Damaged("it is cut short")


def _header(block: bytes, size: int, extended: dict[bytes, bytes]) -> Header:
    name, link, folder = (
        block[a:b].partition(b"\0")[0] for a, b in ((0, 100), (157, 257), (345, 500))
    )
    if folder and block[257:263] == b"ustar\0":
        name = folder + b"/" + name
    name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
    if len(name) > MAX_NAME_BYTES:
        raise Damaged(f"a name is longer than {MAX_NAME_BYTES} bytes")
    sparse = any(key.startswith(b"GNU.sparse") for key in extended)
    link = extended.get(b"linkpath", link)
    name_text, link_text = (raw.decode(errors="surrogateescape") for raw in (name, link))
    return Header(name_text, b"S" if sparse else block[156:157], size, link_text)


def _extension(kind: bytes, size: int, stream: BinaryIO) -> dict[bytes, bytes]:
    """What a GNU or PAX header says about the next member."""
    if size > _MAX_EXTENDED_HEADER:
        raise Damaged(f"an extended header claims {size:,} bytes")
    data = _exactly(stream, size)
    if kind in b"LK":
        return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
    values, position = {}, 0
    while kind != b"g" and position < size and data[position]:
        digits = data[position : position + 12].partition(b" ")[0]
        record = data[position + len(digits) + 1 : position + _decimal(digits) - 1]
        key, _, values[key] = record.partition(b"=")
        position += max(_decimal(digits), 1)
    return values


def _number(field: bytes) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise Damaged("a header holds a malformed number")
    return int(digits or b"0", 8)


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise Damaged("an extended header is malformed")
    return int(digits)


def _follow(links: dict[str, str], tree: Tree) -> None:
    """A link to a file in the archive is that file under another name."""
    targets = set(links.values())
    files = {member.name: member for member in tree.members if member.name in targets}
    for name, target in links.items():
        for _ in range(_MAX_LINK_HOPS):
            target = links.get(target, target)
        if target in files:
            tree.members.append(files[target]._replace(name=name))
        else:
            reason = "the link does not lead to a file in the archive"
            tree.skips.append(Skip(name, reason, error=is_image(name)))


def _advance(stream: BinaryIO, position: int) -> None:
    gap = position - stream.tell()
    if 0 <= gap <= _SEEK_COST:
        _exactly(stream, gap)
    elif position >= 2**62:
        raise Damaged("a header claims an impossible size")
    else:
        stream.seek(position)


def _exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise Damaged("it is cut short")
    return data


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: io.FileIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: self._size - self._position]) or 0
        self._position += count
        return count
