"""A folder on a mounted file system."""

import contextlib
import errno
import fcntl
import io
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from shardkit.storage import machine, page_cache
from shardkit.storage.permissions import Permissions
from shardkit.storage.store import Folder, ShortRead, Taken, Versions

UNFINISHED = ".tmp"  # ends the name of a file that is being written, or whose writer was killed


class LocalStore(Folder):
    """Opens a file for each read, so there is no descriptor to leak, share or pickle."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(os.path.expanduser(folder))

    def size(self, name: str) -> int:
        status = os.stat(os.path.join(self.location, name))
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would hang
            raise OSError("it is not a regular file")
        return status.st_size

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        with self._open(name) as file:
            _fill(file, offset, out)

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        with self._open(name) as file:
            for out in outs:
                _fill(file, offset, out)
                offset += out.nbytes
            status = os.fstat(file.fileno())  # last, because a write sets the times first
        return frozenset([(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)])

    def stream_into(self, name: str, offset: int, out: memoryview, *, keep_cached: bool) -> None:
        with self._open(name) as file:
            if keep_cached or not page_cache.read_around(file.fileno(), offset, out):
                page_cache.request(file, offset, len(out))
                _fill(file, offset, out)
            if not keep_cached:
                page_cache.evict(file.fileno(), offset, len(out))

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def may_seek(self, name: str) -> bool:
        with contextlib.suppress(OSError):  # the read will report it
            return machine.may_seek(os.stat(os.path.join(self.location, name)).st_dev)
        return True

    def stream_cached(self, name: str, offset: int, out: memoryview) -> bool:
        with contextlib.suppress(OSError), self._open(name) as file:
            return page_cache.read_without_waiting(file.fileno(), offset, out)
        return False

    def read_cached(self, name: str, pieces: Iterable[tuple[int, memoryview]]) -> bool:
        with contextlib.suppress(OSError), self._open(name) as file:
            return page_cache.read_cached(file.fileno(), pieces)
        return False

    def prefetch(self, name: str, size: int) -> None:
        with self._open(name) as file:
            page_cache.request(file, 0, size)

    def child(self, name: str) -> Self:
        return type(self)(os.path.join(self.location, name))

    def parent(self) -> Self | None:
        above = os.path.dirname(self.location)
        return None if above == self.location else type(self)(above)

    def entries(self) -> dict[str, int | None]:
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.location) as listing:
            for entry in listing:
                try:
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
                except OSError:  # a broken link, or a file that has just been renamed
                    found[entry.name] = 0
        return found

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        temporary = Path(self.location, f".{name}.{secrets.token_hex(4)}{UNFINISHED}")
        try:
            with open(temporary, "xb", buffering=1 << 20) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self.transfer(temporary.name, self, name)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        if durable:
            self.sync()

    def transfer(self, name: str, target: Self, new_name: str) -> None:
        old, new = Path(self.location, name), Path(target.location, new_name)
        if replaced := Permissions.of(new):
            replaced.give_to(old)
        os.replace(old, new)

    def remove(self, name: str) -> None:
        Path(self.location, name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        for _ in range(20):  # a worker that has lost its driver may add a last file meanwhile
            shutil.rmtree(self.location, ignore_errors=True)
            if not os.path.exists(self.location):
                return
            time.sleep(0.1)

    def lock(self) -> "LocalLock":
        return LocalLock(Path(self.location, "lock"))

    def make(self) -> None:
        os.makedirs(self.location, exist_ok=True)

    def sync(self) -> None:
        with contextlib.suppress(OSError):  # not every file system can
            descriptor = os.open(self.location, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _open(self, name: str) -> io.FileIO:
        return io.FileIO(os.path.join(self.location, name))


class LocalLock:
    """The kernel frees it when its holder dies. It leaves no file behind, and no empty folder.

    Without `flock`, nothing tells whether a holder lives. So the latest signs the file, and wins.
    """

    lost = False
    _signature = b""

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> None:
        while True:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o666)
                undo.callback(os.close, self._descriptor)
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise Taken from None
                except OSError as error:  # some cluster file systems are mounted without locks
                    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                        raise
                    self._signature = secrets.token_bytes(16)
                    os.pwrite(self._descriptor, self._signature, 0)
                    os.fsync(self._descriptor)
                # Otherwise the last holder removed the file that we opened.
                if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                    undo.pop_all()
                    return

    def check(self) -> None:
        if self._signature and not self.lost:
            self.lost = not self._path.exists() or self._path.read_bytes() != self._signature
        if self.lost:
            raise Taken

    def release(self) -> None:
        with contextlib.suppress(OSError, Taken):
            self.check()
            self._path.unlink()
        os.close(self._descriptor)
        with contextlib.suppress(OSError):
            self._path.parent.rmdir()


def _fill(file: io.FileIO, offset: int, out: memoryview) -> None:
    file.seek(offset)
    done = 0
    while done < len(out):
        count = file.readinto(out[done:])
        if not count:
            raise ShortRead(offset + done)
        done += count
