"""Writing a large object to S3 in parts.

s3fs starts again from the first part when one fails, and leaves the unfinished upload of a copy.
"""

import contextlib
import hashlib
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from shardkit.storage.remote.requester import Requester
from shardkit.storage.urls import Url
from shardkit.storage.waiting import Waits

PART_BYTES = 16 << 20
LARGEST_COPY = 5 * 10**9  # in one request
_MOST_PARTS = 10_000


def upload(store: Requester, url: Url, size: int, read: Callable[[int, int], bytes]) -> None:
    """`read(start, stop)` gives a part's bytes."""

    def send(start: int, stop: int, **part: Any) -> Any:
        return store.s3("upload_part", url, sending=stop - start, Body=read(start, stop), **part)

    if size <= PART_BYTES:
        store.s3("put_object", url, sending=size, Body=read(0, size))
    else:
        _in_parts(store, url, size, send)


def copy(store: Requester, source: Url, url: Url, size: int) -> None:
    ask = partial(store.s3, url=url, CopySource={"Bucket": source.host, "Key": source.path[1:]})

    def send(start: int, stop: int, **part: Any) -> Any:
        span = f"bytes={start}-{stop - 1}"
        return ask("upload_part_copy", slow=True, CopySourceRange=span, **part)["CopyPartResult"]

    if size <= LARGEST_COPY:
        ask("copy_object", slow=True)
    else:
        abort_unfinished(store, url)  # of a run that was killed here
        _in_parts(store, url, size, send)


def abort_unfinished(store: Requester, url: Url, *, folder: bool = False) -> None:
    """Abort the uploads to a file, or into a folder, as far as the credentials allow."""
    prefix, marker = url.path[1:] + "/" * folder, dict[str, Any]()
    with contextlib.suppress(OSError):
        while True:
            page = store.s3("list_multipart_uploads", url, Prefix=prefix, **marker)
            for each in page.get("Uploads", []):
                if each["Key"].startswith(prefix) if folder else each["Key"] == prefix:
                    _abort(store, Url(url.scheme, url.host, f"/{each['Key']}"), each["UploadId"])
            if not page.get("IsTruncated"):
                return
            marker = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}


def _in_parts(store: Requester, url: Url, size: int, send: Callable[..., Any]) -> None:
    step = max(PART_BYTES, -(-size // _MOST_PARTS))
    tries, upload_id = 0, None

    def begin(client: Any) -> Any:
        nonlocal tries
        tries += 1
        return client.request("create_multipart_upload", url)

    try:
        upload_id = store.request(begin)["UploadId"]
        parts = [
            partial(send, start, min(start + step, size), UploadId=upload_id, PartNumber=number)
            for number, start in enumerate(range(0, size, step), 1)
        ]
        _complete(
            store, url, upload_id, [part["ETag"] for part in _all(parts, store.parallel_parts)]
        )
    except BaseException:
        if upload_id:
            _abort(store, url, upload_id)
        raise
    finally:
        if tries > 1 or not upload_id:  # the server may have begun one whose answer was lost
            abort_unfinished(store, url)


def _all(calls: list[partial[Any]], at_once: int) -> list[Any]:
    """The first failure, or Ctrl-C, ends the others."""
    waits, pool = Waits(), ThreadPoolExecutor(at_once)
    try:
        futures = [pool.submit(waits.run, call) for call in calls]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    finally:
        waits.cancel()
        pool.shutdown(cancel_futures=True)


def _complete(store: Requester, url: Url, upload_id: str, tags: list[str]) -> None:
    parts = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]}
    try:
        store.s3(
            "complete_multipart_upload", url, slow=True, UploadId=upload_id, MultipartUpload=parts
        )
    except FileNotFoundError:
        # A try whose answer was lost may have completed it. Then the tag is that of our parts.
        with contextlib.suppress(ValueError):
            digests = b"".join(bytes.fromhex(tag.strip('"')) for tag in tags)
            ours = f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(tags)}"
            if store.s3("head_object", url)["ETag"].strip('"') == ours:
                return
        raise


def _abort(store: Requester, url: Url, upload_id: str) -> None:
    with contextlib.suppress(OSError):
        store.s3("abort_multipart_upload", url, UploadId=upload_id)
