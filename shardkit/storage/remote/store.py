"""A folder in a bucket or on a web server, through fsspec."""

import asyncio
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from shardkit.errors import UsageError, warn
from shardkit.storage.remote import multipart, resumable
from shardkit.storage.remote.clients import Client
from shardkit.storage.remote.lease import Lease
from shardkit.storage.remote.requester import SLOW, Requester
from shardkit.storage.remote.retries import OutOfRange
from shardkit.storage.store import Folder, ShortRead, Versions
from shardkit.storage.urls import WEB, Url

T = TypeVar("T")


class RemoteStore(Requester, Folder):
    _warned = False

    def size(self, name: str) -> int:
        return self.request(lambda client: client.size(self.url / name))

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        self.read_scattered(name, offset, [out])

    def read_scattered(self, name: str, offset: int, outs: Sequence[memoryview]) -> Versions:
        """Fill several buffers, one after the other, with one request."""
        download = _Download(self.url / name, offset, outs, self._timeout)
        try:
            if download.position < download.stop:
                self.request(download.carry_on, progress=lambda: download.position)
        except OutOfRange:
            raise ShortRead(self.size(name)) from None
        finally:
            download.abandon()
        if download.range_ignored and not self._warned:
            self._warned = True
            warn(
                f"The server of {self.location} ignores Range requests, so each read downloads its "
                "file from the start. Use another server, or a `cache_dir`."
            )
        return download.versions if all(download.versions) else frozenset()

    def child(self, name: str) -> Self:
        return self._at(self.url / name)

    def parent(self) -> Self | None:
        path = self.url.path.rpartition("/")[0]
        return self._at(dataclasses.replace(self.url, path=path)) if self.url.path else None

    def entries(self) -> dict[str, int | None]:
        self._refuse_web()
        try:
            listing = self._call("ls", "", detail=True, seconds=10 * self._timeout)
        except FileNotFoundError:
            return {}
        own = self._client().path(self.url).strip("/")
        if any(each["name"].lstrip("/") == own and each["size"] for each in listing):
            raise NotADirectoryError(f"{self.location} is a file")
        return {
            path.rpartition("/")[2]: None if each["type"] == "directory" else each["size"]
            for each in listing
            if (path := each["name"].strip("/")) != own
        }

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        self._refuse_web()
        with tempfile.TemporaryDirectory(prefix="shardkit-") as folder:
            with open(Path(folder, "upload"), "xb", buffering=1 << 20) as file:
                yield file
            self.upload(Path(file.name), name)

    def upload(self, path: Path, name: str) -> None:
        url, size = self.url / name, path.stat().st_size

        def read(start: int, stop: int) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        if not self._write_in_parts(url, size, read):
            seconds = self.seconds_to_send(size)
            self.request(lambda c: c.call("put_file", os.fspath(path), c.path(url)), seconds)

    def put(self, name: str, data: bytes) -> None:
        if not self._write_in_parts(self.url / name, len(data), lambda a, b: data[a:b]):
            self._call("pipe_file", name, data, seconds=self.seconds_to_send(len(data)))

    def get(self, name: str) -> bytes:
        """A small file. From a bucket it comes in one request, so that it may change meanwhile."""
        if self.url.scheme in WEB:
            return super().get(name)
        return self.request(lambda client: client.whole(self.url / name))

    def transfer(self, name: str, target: Self, new_name: str) -> None:
        """A bucket cannot rename, so the server makes a copy."""
        if self.url.scheme == "s3":
            multipart.copy(self, self.url / name, target.url / new_name, self.size(name))
        else:
            new_path = self._client().path(target.url / new_name)
            self._call("cp_file", name, new_path, seconds=SLOW * self._timeout)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", name)

    def remove_all(self) -> None:
        if self.url.scheme == "s3":
            multipart.abort_unfinished(self, self.url, folder=True)
        entries = self.entries()
        self.each(self.remove, [name for name, size in entries.items() if size is not None])
        for name, size in entries.items():
            if size is None:
                self.child(name).remove_all()

    def lock(self) -> Lease:
        return Lease(self, self._create)

    def each(self, work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`map`, with the waits for the server overlapping."""
        with ThreadPoolExecutor(self.parallel_reads) as pool:
            return list(pool.map(work, items))

    def _refuse_web(self) -> None:
        if self.url.scheme in WEB:
            raise UsageError(f"{self.location} can only be read. Give a folder or a bucket.")

    def _create(self, name: str, data: bytes) -> None:
        self._call("pipe_file", name, data, seconds=self.seconds_to_send(len(data)), mode="create")

    def _write_in_parts(self, url: Url, size: int, read: Callable[[int, int], bytes]) -> bool:
        """False if the file is left to fsspec, as it is for gcsfs to check its `consistency`."""
        checked = self._access.options.get("consistency", "none") != "none"
        if url.scheme == "s3":
            multipart.upload(self, url, size, read)
        elif url.scheme == "gs" and size > multipart.PART_BYTES and not checked:
            resumable.upload(self, url, size, read)
        else:
            return False
        return True


class _Download:
    """A range of a file. After a failure it carries on from the last byte that arrived."""

    def __init__(self, url: Url, offset: int, outs: Sequence[memoryview], timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._outs = [out.cast("B") for out in reversed(outs) if out.nbytes]
        self.position, self.stop = offset, offset + sum(map(len, self._outs))
        self.range_ignored = False
        self.versions: Versions = frozenset()

    async def carry_on(self, client: Client) -> None:
        pieces = client.pieces(self._url, self.position, self.stop)
        async with asyncio.timeout(self._timeout) as patience, contextlib.aclosing(pieces):
            async for start, data, version in pieces:
                self.versions |= {version}
                if start > self.position:
                    raise ConnectionError("the server sent other bytes than were asked for")
                self.range_ignored |= start < self.position
                self._take(memoryview(data)[self.position - start :])
                if start + len(data) > self.stop:  # do not wait for the rest of the file
                    break
                patience.reschedule(asyncio.get_running_loop().time() + self._timeout)
        if self.position < self.stop:
            raise ConnectionError("the server sent too few bytes")

    def abandon(self) -> None:
        """Let go of the buffers, which a traceback would keep alive."""
        self._outs = []

    def _take(self, data: memoryview) -> None:
        while data and self._outs:
            out = self._outs.pop()
            count = min(len(out), len(data))
            out[:count], data = data[:count], data[count:]
            self.position += count
            if count < len(out):
                self._outs.append(out[count:])
