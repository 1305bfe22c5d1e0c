"""A zip archive, listed by `zipfile`.

Members are read here, by offset. `ZipFile` would parse the whole directory again for every part
(9 microseconds an entry), and expands bzip2 and LZMA members without a limit.
"""

import bz2
import contextlib
import lzma
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from shardkit.errors import ShardkitError
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources.base import Skip, Unreadable
from shardkit.sources.names import is_image
from shardkit.sources.paths import open_file
from shardkit.sources.text import decoded
from shardkit.sources.volumes import Member, Tree, Volume, prefetch_range

_LOCAL = struct.Struct("<4s22xHH")  # a member's own header: signature, name and extra lengths
_LZMA_HEADER = struct.Struct("<4xBI")
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8 = 0x1, 0x800  # flags
_UNICODE_FIELD = 0x7075
_END_BYTES, _LONGEST_COMMENT = 22, 65_535
# What another code page looks like in cp437: signs, a word of accents alone, or `âL`.
_GARBLED = re.compile(r"[^ -~À-ÿ°²µ]|÷|(?<![^\W\d_])[À-ÿ]{2,}(?![^\W\d_])|[à-ÿ][A-Z]")


@dataclass(frozen=True)
class ZipVolume(Volume):
    """A member's `detail` holds its stored size, its method and its CRC."""

    path: str
    encoding: str | None = None  # of names that are not Unicode

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Member], bytes]]:
        try:
            with open_file(self.path) as file:
                yield lambda member: _read(file, member)
        except OSError as error:
            raise ShardkitError(f"Cannot read {self.path}: {error.strerror}.") from None

    def prefetch(self, members: Iterable[Member]) -> None:
        for member in members:
            header = _LOCAL.size + len(member.name)
            prefetch_range(self.path, member.place, header + (member.detail >> 40))

    def list(self) -> Tree:
        self._check_end()
        try:
            with open_file(self.path) as file, zipfile.ZipFile(file) as archive:
                entries, data_end = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise self._damaged("its directory is damaged") from None
        tree = Tree()
        del archive  # so that each entry is freed as it becomes a member
        entries.reverse()
        while entries:
            self._add(entries.pop(), tree, data_end)
        return tree

    def _add(self, entry: zipfile.ZipInfo, tree: Tree, data_end: int) -> None:
        path, method = self._name(entry), entry.compress_type
        encrypted = entry.flag_bits & _ENCRYPTED
        if len(path) > MAX_NAME_BYTES:
            raise self._damaged("its directory is damaged")
        if not 0 <= entry.header_offset <= data_end - entry.compress_size:
            raise self._damaged("a member lies outside it")
        if not (name := tree.admit(path)):
            return
        if path.endswith("/"):
            tree.folders.add(name)
        elif encrypted or method not in _METHODS:
            cause = "encrypted" if encrypted else f"compressed by method {method}"
            raise ShardkitError(
                f"{name} in {self.path} is {cause}. Unpack the archive, and pack the folder."
            )
        elif stat.S_ISLNK(entry.external_attr >> 16):
            tree.skips.append(Skip(name, "a link in a zip is not followed", error=is_image(name)))
        else:
            detail = entry.compress_size << 40 | method << 32 | entry.CRC
            tree.members.add(name, entry.file_size, self, entry.header_offset, detail)

    def _name(self, entry: zipfile.ZipInfo) -> str:
        """Many tools write UTF-8 without saying so. Windows writes a code page and backslashes."""
        name, extra = entry.orig_filename, entry.extra
        raw = b"" if entry.flag_bits & _UTF8 or name.isascii() else name.encode("cp437")
        while len(extra) >= 4:  # `zipfile` reads this field only from Python 3.12 on
            field, size = struct.unpack_from("<HH", extra)
            if field == _UNICODE_FIELD:
                raw = extra[9 : 4 + size] or raw
            extra = extra[4 + size :]
        try:
            name = raw.decode() or name
        except UnicodeError:
            if self.encoding:
                name = decoded(raw, self.encoding, f"The name {raw!r} in {self.path}")
            else:
                *folders, base = name.replace("\\", "/").split("/")
                name = "/".join([*map(_unless_garbled, folders), base])
        return name.replace("\\", "/")

    def _check_end(self) -> None:
        """`zipfile` does not say that an archive is cut short, nor notice that it is split."""
        with open_file(self.path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES - _LONGEST_COMMENT))
            tail = file.read()
        if (end := tail.rfind(b"PK\5\6", 0, len(tail) - _END_BYTES + 4)) < 0:
            raise self._damaged("it is cut short")
        if tail[end + 4 : end + 6] not in (b"\0\0", b"\xff\xff"):  # the disk's number, or zip64's
            raise self._damaged("it is one piece of a split archive, which `zip -s 0` can join")

    def _damaged(self, cause: str) -> ShardkitError:
        return ShardkitError(
            f"{self.path} is not a whole zip archive: {cause}. Download or copy it again."
        )


def _unless_garbled(folder: str) -> str:
    """In cp437, the format's default, or else as bytes, which make no class without --encoding."""
    return os.fsdecode(folder.encode("cp437")) if _GARBLED.search(folder) else folder


def _read(file: BinaryIO, member: Member) -> bytes:
    stored, method, crc = member.detail >> 40, member.detail >> 32 & 0xFF, member.detail % 2**32
    file.seek(member.place)
    try:
        signature, *lengths = _LOCAL.unpack(file.read(_LOCAL.size))
        file.read(sum(lengths))
        # No method doubles a file's size, so a false claim costs no more than a true one.
        raw = file.read(min(stored, 2 * member.size + 1024))
        data = _expand(method, raw, member.size) if signature == b"PK\3\4" else None
    except (struct.error, zlib.error, lzma.LZMAError, EOFError):
        data = None
    if data is None or len(data) != member.size or zlib.crc32(data) != crc:
        raise Unreadable("its copy in the archive is damaged")
    return data


def _expand(method: int, raw: bytes, size: int) -> bytes | None:
    """Never much more than `size` bytes, whatever `raw` holds."""
    if method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw, size + 1)
    if method == zipfile.ZIP_LZMA:
        # Its dictionary is allocated at once. The -1 stands for any size.
        properties, dictionary = _LZMA_HEADER.unpack_from(raw)
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE)
        decompressor.decompress(struct.pack("<BIq", properties, min(dictionary, size), -1))
        return decompressor.decompress(raw[_LZMA_HEADER.size :], size)
    if method == zipfile.ZIP_BZIP2:
        try:
            return bz2.BZ2Decompressor().decompress(raw, size + 1)
        except OSError:
            return None
    return raw
