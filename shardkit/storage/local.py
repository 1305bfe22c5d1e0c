"""A folder on a mounted file system."""

import io
import os
import stat
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Self

from shardkit.storage import page_cache
from shardkit.storage.publish import publishing
from shardkit.storage.store import Folder, ShortRead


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

    def stream_into(self, name: str, offset: int, out: memoryview, *, keep_cached: bool) -> None:
        with self._open(name) as file:
            page_cache.request(file.fileno(), offset, len(out))
            _fill(file, offset, out)
            if not keep_cached:
                page_cache.evict(file.fileno(), offset, len(out))

    def prefetch(self, name: str, size: int) -> None:
        with self._open(name) as file:
            page_cache.request(file.fileno(), 0, size)

    def child(self, name: str) -> Self:
        return type(self)(os.path.join(self.location, name))

    def entries(self) -> dict[str, int | None]:
        try:
            found = list(os.scandir(self.location))
        except FileNotFoundError:
            return {}
        return {
            each.name: None if each.is_dir() else each.stat(follow_symlinks=each.is_file()).st_size
            for each in found
        }

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        os.makedirs(self.location, exist_ok=True)
        return publishing(Path(self.location, name))

    def remove(self, name: str) -> None:
        Path(self.location, name).unlink(missing_ok=True)

    def _open(self, name: str) -> io.FileIO:
        return io.FileIO(os.path.join(self.location, name))


def _fill(file: io.FileIO, offset: int, out: memoryview) -> None:
    file.seek(offset)
    done = 0
    while done < len(out):
        count = file.readinto(out[done:])
        if not count:
            raise ShortRead(offset + done)
        done += count
