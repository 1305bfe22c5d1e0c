"""Writing a large object to GCS in parts. gcsfs would start again from the first when one fails."""

import contextlib
import io
import re
from collections.abc import Callable
from typing import Any

from shardkit.storage.remote import multipart
from shardkit.storage.remote.clients import Client, HttpError
from shardkit.storage.remote.requester import Requester
from shardkit.storage.urls import Url

_DONE, _UNFINISHED = (200, 201), 308


def upload(store: Requester, url: Url, size: int, read: Callable[[int, int], bytes]) -> None:
    """`read(start, stop)` gives a part's bytes."""
    from gcsfs.core import initiate_upload

    session = store.request(lambda client: initiate_upload(client.fs, url.host, url.path[1:]))
    kept = 0
    try:
        while kept < size:
            data = read(kept, min(kept + multipart.PART_BYTES, size))
            kept = store.request(
                _PartUpload(session, kept, data, size), store.seconds_to_send(len(data))
            )
    except BaseException:
        with contextlib.suppress(OSError):
            store.request(lambda client: _ask(client, "DELETE", session, {}, b""))
        raise


class _PartUpload:
    """A call is one try. It returns how many of the object's bytes the server has."""

    def __init__(self, session: str, start: int, data: bytes, size: int) -> None:
        self._session, self._start, self._data, self._size = session, start, data, size
        self._tried = False

    async def __call__(self, client: Client) -> int:
        start, data = self._start, self._data
        if self._tried and (kept := await self._send(client, "*", b"")) > start:
            return kept  # the last try arrived, whole or in part
        self._tried = True
        kept = await self._send(client, f"{start}-{start + len(data) - 1}", data)
        if kept <= start:
            raise ConnectionError("the server kept none of the bytes that it was sent")
        return kept

    async def _send(self, client: Client, span: str, data: bytes) -> int:
        headers = {"Content-Range": f"bytes {span}/{self._size}"}
        method = "POST" if data else "PUT"  # as gcsfs sends parts: aiohttp repeats a broken PUT
        answer = await _ask(client, method, self._session, headers, data)
        if answer.status in _DONE:
            return self._size
        if answer.status != _UNFINISHED:
            raise HttpError(answer.status, answer.headers)
        last = re.fullmatch(r"bytes=0-(\d+)", answer.headers.get("Range", ""))
        return min(int(last[1]) + 1, self._size - 1) if last else 0


async def _ask(client: Client, method: str, session: str, headers: dict, data: bytes) -> Any:
    """Past gcsfs, which would send a part again without asking what arrived."""
    connection = await client.fs._set_session()
    headers = client.fs._get_headers(headers)
    async with connection.request(
        method, session, headers=headers, data=io.BytesIO(data), timeout=client.fs.requests_timeout
    ) as answer:
        await answer.read()
        return answer
