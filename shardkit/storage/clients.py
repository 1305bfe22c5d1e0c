"""Each process's own fsspec clients, and the event loop that they run on."""

import asyncio
import importlib
import os
import selectors
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from shardkit.errors import ShardkitError, UsageError
from shardkit.storage.urls import WEB, Url

T = TypeVar("T")

# By scheme: the class, and the extra that installs it. gcsfs's default class would also open a
# gRPC channel, which does not survive a fork.
_KNOWN = {
    "s3": ("s3fs", "S3FileSystem", "s3"),
    "gs": ("gcsfs.core", "GCSFileSystem", "gcs"),
    **dict.fromkeys(WEB, ("fsspec.implementations.http", "HTTPFileSystem", "http")),
}


class Clients:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: list[tuple[object, Any]] = []
        # Not epoll, whose state a forked child would share, and damage as it closes its sockets.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._thread = threading.Thread(target=self._loop.run_forever, name="shardkit-network")
        self._thread.daemon = True

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def filesystem(self, url: Url, options: Mapping[str, Any], connections: int) -> Any:
        """Stores with equal options share a client, which takes a tenth of a second to make."""
        key = url.scheme, url.login, url.host, dict(options), connections
        with self._lock:
            if not self._thread.is_alive():
                self._thread.start()
            for known, made in self._made:
                if known == key:
                    return made
            self._made.append((key, self._make(url, dict(options), connections)))
            return self._made[-1][1]

    def _make(self, url: Url, options: dict[str, Any], connections: int) -> Any:
        kind = filesystem_class(url)
        if kind.async_impl:
            options["loop"] = self._loop
        try:
            if url.scheme == "s3":
                ours = {"max_pool_connections": connections, "retries": {"total_max_attempts": 1}}
                options["config_kwargs"] = ours | (options.get("config_kwargs") or {})
            elif url.scheme not in _KNOWN:
                options = kind._get_kwargs_from_urls(url.with_secrets()) | options
            made = kind(**{**options, "skip_instance_cache": True, "use_listings_cache": False})
        except Exception as error:
            raise ShardkitError(
                f"Cannot connect to {url}: {url.scrub(str(error))}. Check the storage options."
            ) from None
        if url.scheme == "s3":
            made.retries = 1  # or three layers of retries would multiply
        return made


def filesystem_class(url: Url) -> Any:
    module, name, extra = _KNOWN.get(url.scheme, ("fsspec", "", "http"))
    try:
        found = importlib.import_module(module)
    except ImportError:
        raise ShardkitError(f"{url} needs an extra: pip install 'shardkit[{extra}]'") from None
    try:
        return getattr(found, name) if name else found.get_filesystem_class(url.scheme)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}. Use s3://, gs:// or https://.") from None


_BY_PROCESS: dict[int, Clients] = {}
_INHERITED: list[Clients] = []  # kept alive: closing them would wait for the parent's thread


def clients() -> Clients:
    pid = os.getpid()
    return _BY_PROCESS.get(pid) or _BY_PROCESS.setdefault(pid, Clients())


def _after_fork() -> None:
    _INHERITED.extend(_BY_PROCESS.values())
    _BY_PROCESS.clear()


os.register_at_fork(after_in_child=_after_fork)
