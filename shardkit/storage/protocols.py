"""One attempt at a file's size or a range of it, for each kind of server.

fsspec's `cat_file` holds the whole answer in memory and does not look at which bytes it was sent,
so for S3 and HTTP we take only its connection, and stream the body ourselves.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from typing import Any

from shardkit.storage.store import ShortRead
from shardkit.storage.urls import WEB, Url

# Bytes, each piece with its place in the file. They start at 0 if the server ignores ranges.
Pieces = AsyncGenerator[tuple[int, bytes], None]

_PIECE_BYTES = 1 << 20


class Refused(Exception):
    """An HTTP error."""

    def __init__(self, status: int) -> None:
        self.status = status


class Protocol:
    """Any fsspec file system."""

    def __init__(self, filesystem: Any) -> None:
        self.fs = filesystem

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self.fs.async_impl:
            return await getattr(self.fs, f"_{method}")(*arguments, **options)
        return await asyncio.to_thread(getattr(self.fs, method), *arguments, **options)

    def path(self, url: Url) -> str:
        return str(self.fs._strip_protocol(url.with_secrets()))

    async def size(self, url: Url) -> int:
        info = await self.call("info", self.path(url))
        if info["type"] == "directory":
            raise FileNotFoundError
        return int(info["size"])

    async def pieces(self, url: Url, start: int, stop: int) -> Pieces:
        for first in range(start, stop, 2 * _PIECE_BYTES):
            end = min(first + 2 * _PIECE_BYTES, stop)
            data = await self.call("cat_file", self.path(url), start=first, end=end)
            if len(data) != end - first:
                size = await self.size(url)
                _check_end(size, stop)
                if len(data) == size:
                    yield 0, data
                return
            yield first, data


class S3(Protocol):
    async def size(self, url: Url) -> int:
        return int((await self._request("head_object", url))["ContentLength"])

    async def pieces(self, url: Url, start: int, stop: int) -> Pieces:
        answer = await self._request("get_object", url, Range=f"bytes={start}-{stop - 1}")
        try:
            position, size = _extent(answer.get("ContentRange"), answer.get("ContentLength"))
            _check_end(size, stop)
            while data := await answer["Body"].read(_PIECE_BYTES):
                yield position, data
                position += len(data)
        finally:
            answer["Body"].close()

    async def _request(self, method: str, url: Url, **more: str) -> Any:
        return await self.fs._call_s3(
            method, self.fs.req_kw, Bucket=url.host, Key=url.path[1:], **more
        )


class Web(Protocol):
    async def size(self, url: Url) -> int:
        """Not by HEAD, which a signed URL may not allow."""
        async with await self._get(url, 0, 1) as answer:
            if answer.status == 416:
                return 0
            _, size = self._extent(answer)
            if answer.status == 206:
                await answer.read()  # so that the connection can be used again
            if size is not None:
                return size
        async with await self._get(url, 0, None) as answer:
            return sum([len(data) async for data in answer.content.iter_any()])

    async def pieces(self, url: Url, start: int, stop: int) -> Pieces:
        async with await self._get(url, start, stop) as answer:
            position, size = self._extent(answer)
            _check_end(size, stop)
            async for data in answer.content.iter_any():
                yield position, data
                position += len(data)

    async def _get(self, url: Url, start: int, stop: int | None) -> Any:
        import aiohttp
        import yarl

        options = {"timeout": aiohttp.ClientTimeout(), **self.fs.kwargs}
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            "Range": f"bytes={start}-{stop - 1 if stop else ''}",
        }
        address = yarl.URL(url.with_secrets())
        if url.query:  # byte for byte, or a signature would no longer match
            address = yarl.URL(f"{address.with_query(None)}?{url.query}", encoded=True)
        return await (await self.fs.set_session()).get(address, **options)

    def _extent(self, answer: Any) -> tuple[int, int | None]:
        if answer.status not in (200, 206):
            raise Refused(answer.status)
        if answer.status == 206 and "Content-Range" not in answer.headers:
            raise ConnectionError("the server did not say which bytes it sent")
        length = None if "Content-Encoding" in answer.headers else answer.content_length
        return _extent(answer.headers.get("Content-Range"), length)


def protocol_for(url: Url, filesystem: Any) -> Protocol:
    return (S3 if url.scheme == "s3" else Web if url.scheme in WEB else Protocol)(filesystem)


def _extent(content_range: str | None, length: int | None) -> tuple[int, int | None]:
    """Where a body starts in its file, and the file's size if the server tells."""
    if content_range is None:
        return 0, length
    if not (found := re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", content_range.strip())):
        raise ConnectionError("the server sent a malformed Content-Range")
    return int(found[1]), None if found[2] == "*" else int(found[2])


def _check_end(size: int | None, stop: int) -> None:
    if size is not None and size < stop:
        raise ShortRead(size)
