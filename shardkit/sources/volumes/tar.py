"""A tar archive, plain or compressed, on disk or inside a plain tar."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import posixpath
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from shardkit.errors import ShardkitError
from shardkit.format.tar import BLOCK, DamagedTar, ReadAt, entries, is_header
from shardkit.sources.base import Skip
from shardkit.sources.names import is_image
from shardkit.sources.paths import SizedFile, open_file
from shardkit.sources.volumes import Member, Tree, Volume

MAX_NESTING = 3  # archives within archives, the outermost included
GLANCE = 64  # the files by which an archive is judged

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_MAX_LINK_HOPS = 16
_SEEK_COST = 1 << 20  # a hard disk reads this much in the time of one seek


@dataclass(frozen=True)
class TarVolume(Volume):
    path: str
    offset: int
    size: int
    title: str  # for messages
    compression: bytes  # a key of _DECOMPRESSORS, or empty

    @classmethod
    def at(cls, path: str, offset: int, size: int, title: str) -> "TarVolume":
        with open_file(path) as file:
            file.seek(offset)
            head = file.read(BLOCK)
        return cls(path, offset, size, title, head[:3] if is_compressed(head) else b"")

    @property
    def sequential(self) -> bool:
        return bool(self.compression)

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Member], bytes]]:
        # A link is read right after its target, and going back would decompress all over again.
        @functools.lru_cache(1)
        def read(place: int, size: int) -> bytes:
            if len(data := read_at(place, size)) < size:
                raise DamagedTar("it is cut short")
            return data

        with self._reading() as read_at:
            yield lambda member: read(member.place, member.size)

    def list(self, limit: int | None = None) -> Tree:
        """The archive's files, or the first `limit` of them."""
        with self._reading() as read_at:
            return self._list(read_at, 0, None, limit, depth=1)

    def guess_count(self, count_samples: Callable[[Sequence[Member]], int]) -> int | None:
        """About how many samples it holds, by its first files. None if it is compressed."""
        if self.sequential or not (members := self.list(GLANCE).members):
            return None
        end = max(member.place + member.size for member in members)
        return count_samples(members) * (self.size if len(members) == GLANCE else end) // end

    @contextlib.contextmanager
    def _reading(self) -> Iterator[ReadAt]:
        try:
            with open_file(self.path, buffering=0) as file:
                stream: Any = io.BufferedReader(_FileRange(file, self.offset, self.size), 1 << 16)
                stream = _DECOMPRESSORS[self.compression](stream) if self.compression else stream
                yield functools.partial(_read_at, stream)
        except MemoryError:  # an xz header may ask for a dictionary of 4 GiB
            raise ShardkitError(f"Cannot read {self.title}: there is not enough memory.") from None
        except (DamagedTar, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise ShardkitError(f"Cannot read {self.title}: {error.strerror}.") from None
            cause = "it is cut short" if isinstance(error, EOFError) else error
            raise ShardkitError(
                f"{self.title} is not a whole tar archive: {cause}. Download or copy it again."
            ) from None

    def _list(
        self, read_at: ReadAt, start: int, end: int | None, limit: int | None, depth: int
    ) -> Tree:
        tree, links = Tree(), {}
        for entry in entries(read_at, start, end):
            if not (name := tree.admit(entry.name)):
                continue
            if entry.kind in b"5D" or entry.name.endswith("/"):
                tree.folders.add(name)
            elif entry.kind in b"12":
                folder = posixpath.dirname(name) if entry.kind == b"2" else ""
                links[name] = posixpath.normpath(posixpath.join(folder, entry.link)).lstrip("/")
            elif entry.kind not in b"07\0":
                tree.skips.append(Skip(name, "it is sparse or not a file", error=is_image(name)))
            else:
                tree.members.add(name, entry.size, self, entry.offset)
                if len(tree.members) == limit:
                    return tree
                # A stream cannot be entered later, so a tar inside it is listed now.
                if self.sequential and name.lower().endswith(".tar") and depth < MAX_NESTING:
                    with contextlib.suppress(DamagedTar):
                        span = entry.offset, entry.offset + entry.size
                        tree.inner[name] = self._list(read_at, *span, None, depth + 1)
        _follow(links, tree)
        return tree


def is_compressed(head: bytes) -> bool:
    """A plain tar starts with a name, which may look like a compressor's mark."""
    return head[:3] in _DECOMPRESSORS and not is_header(head)


def is_tar(head: bytes) -> bool:
    """Whether a file that starts so is a tar, or compressed as one may be."""
    return is_compressed(head) or is_header(head)


def _read_at(stream: BinaryIO, position: int, size: int) -> bytes:
    gap = position - stream.tell()
    if 0 <= gap <= _SEEK_COST:
        stream.read(gap)
    elif position >= 2**62:
        raise DamagedTar("a header claims an impossible size")
    else:
        stream.seek(position)
    return stream.read(size)


def _follow(links: dict[str, str], tree: Tree) -> None:
    """A link to a file in the archive is that file under another name."""
    targets = set(links.values())
    files = {member.name: member for member in tree.members.named(targets.__contains__)}
    for name, target in links.items():
        for _ in range(_MAX_LINK_HOPS):
            target = links.get(target, target)
        if target in files:
            tree.members.append(files[target]._replace(name=name))
        else:
            reason = "the link does not lead to a file in the archive"
            tree.skips.append(Skip(name, reason, error=is_image(name)))


class _FileRange(SizedFile):
    """A stretch of a file, as a file."""

    def __init__(self, file: io.FileIO, offset: int, size: int) -> None:
        super().__init__(size)
        self._file, self._offset = file, offset

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: self._size - self._position]) or 0
        self._position += count
        return count
