"""Keeps what was read from a remote dataset on a local disk, for all processes that share it.

    CACHE_DIR/shardkit-blocks/     for its owner alone; other users get shardkit-blocks-UID
        ledger                 how many bytes the blocks take; its lock guards every change
        incoming               the block being written
        DATASET/FILE/NUMBER    a block and its CRC-32, under digests of the manifest and the name

A full cache makes room by dropping other datasets' blocks, never this one's. An epoch reads every
block once, so a block just read is the one that is needed last. With room for half of a dataset
and shuffled epochs, this served 50% of the reads, and dropping the block used longest ago 15%.
fsspec's disk caches take no limit on their size.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardkit.errors import UsageError, warn
from shardkit.storage.permissions import open_private, private_folder
from shardkit.storage.store import Store

BLOCK_BYTES = 1 << 20
_CHECKSUM_BYTES = 4
_EVICTED_AT_ONCE = 64 * BLOCK_BYTES


def cache_folder(cache_dir: str | os.PathLike[str] | None = None) -> Path:
    """A folder for this user alone, in `cache_dir` or the usual place. Raises OSError."""
    if cache_dir is None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        return private_folder(Path(os.path.expanduser(home), "shardkit"))
    given = Path(os.path.abspath(os.path.expanduser(cache_dir)))
    given.mkdir(parents=True, exist_ok=True)  # other users may share it
    folder = given / "shardkit-blocks"
    if folder.exists() and folder.stat().st_uid != os.geteuid():
        folder = given / f"shardkit-blocks-{os.geteuid()}"
    private_folder(folder)
    for exposed in given.glob(f"{'[0-9a-f]' * 32}.columns"):  # as version 0.1 left them
        with contextlib.suppress(OSError):
            exposed.chmod(0o600)
            exposed.rename(folder / exposed.name)
    return folder


class CachedStore(Store):
    """`sizes` are those of the files to cache, and `identity` changes when any of them does."""

    keeps_copies = True

    def __init__(
        self, remote: Store, cache: "BlockCache", identity: bytes, sizes: Mapping[str, int]
    ) -> None:
        self._remote, self._cache, self._sizes = remote, cache, sizes
        self._folder = cache.root / _digest(identity)
        self.location, self.parallel_reads = remote.location, remote.parallel_reads
        with contextlib.suppress(OSError):
            os.utime(self._folder)  # the dataset that was used longest ago is evicted first

    def size(self, name: str) -> int:
        return self._sizes[name] if name in self._sizes else self._remote.size(name)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        out = out.cast("B")
        if not out or offset + len(out) > self._sizes.get(name, 0):
            self._remote.read_into(name, offset, out)
            return
        folder, stop = self._folder_of(name), offset + len(out)
        blocks, edges = {}, []
        for start in range(offset - offset % BLOCK_BYTES, stop, BLOCK_BYTES):
            end = min(start + BLOCK_BYTES, self._sizes[name])
            if offset <= start and end <= stop:
                blocks[start] = out[start - offset : end - offset]
            else:
                blocks[start] = memoryview(bytearray(end - start))
                edges.append(start)
        paths = {start: folder / str(start // BLOCK_BYTES) for start in blocks}
        found = {start: self._cache.load(paths[start], blocks[start]) for start in blocks}
        for hit, run in itertools.groupby(blocks, found.get):
            if not hit:
                starts = list(run)
                self._remote.read_scattered(name, starts[0], [blocks[each] for each in starts])
                for start in starts:
                    self._cache.keep(paths[start], blocks[start])
        for start in edges:
            part = blocks[start][max(offset - start, 0) : stop - start]
            out[max(start - offset, 0) :][: len(part)] = part

    def distrust(self, name: str) -> None:
        self._cache.drop(self._folder_of(name))

    def _folder_of(self, name: str) -> Path:
        return self._folder / _digest(os.fsencode(name))


class BlockCache:
    """The ledger rises before a block is written and falls after one is removed, so after a kill
    it can only overstate. It is recounted when a process first finds the cache full."""

    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self._limit = limit
        self._recounted = self._warned = False
        try:
            self.root = cache_folder(folder)
        except OSError as error:
            raise UsageError(f"Cannot use the cache_dir {folder}: {error.strerror}.") from None

    def load(self, path: Path, out: memoryview) -> bool:
        try:
            with open(path, "rb") as file:
                if file.readinto(out) == len(out) and file.read(8) == _checksum(out):
                    return True
        except OSError:
            return False
        self.drop(path)  # as a power cut can leave it
        return False

    def keep(self, path: Path, data: memoryview) -> None:
        size, checksum = len(data) + _CHECKSUM_BYTES, _checksum(data)
        with self._tolerating_failure(), self._ledger() as ledger:
            if path.exists() or not self._make_room(ledger, size, spare=path.parents[1]):
                return
            ledger.set(ledger.used + size)
            incoming = self.root / "incoming"
            try:
                with open(incoming, "wb", opener=open_private) as file:
                    file.writelines([data, checksum])
                private_folder(path.parents[1])
                private_folder(path.parent)
                incoming.replace(path)
            except OSError:
                incoming.unlink(missing_ok=True)
                ledger.set(ledger.used - size)
                raise

    def drop(self, path: Path) -> None:
        """A block, or a folder of them."""
        with self._tolerating_failure(), self._ledger() as ledger:
            for block in [path] if path.is_file() else list(path.glob("*")):
                ledger.remove(block)

    def _make_room(self, ledger: "_Ledger", size: int, spare: Path) -> bool:
        if ledger.used + size > self._limit and not self._recounted:
            ledger.recount()
            self._recounted = True
        if ledger.used + size > self._limit:
            others = [each for each in self.root.iterdir() if each.is_dir() and each != spare]
            target = self._limit - size - min(_EVICTED_AT_ONCE, self._limit // 16)
            for dataset in sorted(others, key=os.path.getmtime):
                self._evict(ledger, dataset, target)
        if ledger.used > self._limit:  # the limit was lowered
            self._evict(ledger, spare, self._limit)
        return ledger.used + size <= self._limit

    def _evict(self, ledger: "_Ledger", dataset: Path, target: int) -> None:
        for folder in list(dataset.glob("*")):
            for block in list(folder.iterdir()):
                if ledger.used <= target:
                    return
                ledger.remove(block)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator["_Ledger"]:
        private_folder(self.root)  # it may have been deleted
        fd = open_private(self.root / "ledger", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                yield _Ledger(fd, self.root)
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do: a fork may have copied it
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"Cannot write to the cache {self.root}: {error.strerror or error}. Reading "
                    "goes on from the server."
                )


class _Ledger:
    def __init__(self, fd: int, root: Path) -> None:
        self._fd, self._root = fd, root
        text = os.pread(fd, 20, 0)
        if len(text) == 20 and text.isdigit():
            self.used = int(text)
        else:
            self.recount()

    def set(self, used: int) -> None:
        self.used = max(used, 0)
        os.pwrite(self._fd, b"%020d" % self.used, 0)

    def recount(self) -> None:
        (self._root / "incoming").unlink(missing_ok=True)
        self.set(sum(block.stat().st_size for block in self._root.glob("*/*/*")))

    def remove(self, block: Path) -> None:
        size = block.stat().st_size
        block.unlink()
        self.set(self.used - size)
        with contextlib.suppress(OSError):
            block.parent.rmdir()
            block.parents[1].rmdir()


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
