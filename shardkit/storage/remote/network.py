"""Connections belong to a process, so that a store survives a fork."""

import asyncio
import importlib
import os
import selectors
import threading
import urllib.request
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from shardkit.errors import ShardkitError, UsageError
from shardkit.storage import waiting
from shardkit.storage.access import Access
from shardkit.storage.remote.clients import raise_if_passing
from shardkit.storage.urls import WEB, Url

T = TypeVar("T")

# By scheme: the class, and the extra that installs it. gcsfs's default class would also open a
# gRPC channel, which does not survive a fork.
_KNOWN = {
    "s3": ("s3fs", "S3FileSystem", "s3"),
    "gs": ("gcsfs.core", "GCSFileSystem", "gcs"),
    **dict.fromkeys(WEB, ("fsspec.implementations.http", "HTTPFileSystem", "http")),
}


@dataclass(frozen=True)
class Connection:
    key: object
    fs: Any  # an fsspec file system
    surroundings: object  # as they were when it was made


class Network:
    """One process's connections, and the event loop that they run on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: list[Connection] = []
        # Not epoll, whose state a forked child would share, and damage as it closes its sockets.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._thread = threading.Thread(target=self._loop.run_forever, name="shardkit-network")
        self._thread.daemon = True

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return waiting.result(future)
        finally:
            future.cancel()  # on Ctrl-C

    def connect(self, url: Url, access: Access, sockets: int, *, renew: bool = False) -> Connection:
        """Stores with equal options share a connection, which takes a tenth of a second to make.

        With `renew`, one whose credentials or proxies have changed is replaced.
        """
        key = url.scheme, url.login, url.host, dict(access.options), sockets
        with self._lock:
            if not self._thread.is_alive():
                self._thread.start()
            known = next((each for each in self._made if each.key == key), None)
            if known and not renew:
                return known
            now = _surroundings(url, access.options)
            if known and known.surroundings == now:
                return known
            made = Connection(key, self._filesystem(url, access, sockets), now)
            self._made = [each for each in self._made if each is not known] + [made]
            return made

    def _filesystem(self, url: Url, access: Access, sockets: int) -> Any:
        kind, options = filesystem_class(url), dict(access.options)
        if kind.async_impl:
            options["loop"] = self._loop
        try:
            if url.scheme == "s3":
                ours = {"max_pool_connections": sockets, "retries": {"total_max_attempts": 1}}
                options["config_kwargs"] = ours | (options.get("config_kwargs") or {})
            elif url.scheme == "gs":
                # Only if need be: it also makes aiohttp read .netrc for every request.
                trust = bool({"http", "https"} & urllib.request.getproxies().keys())
                session = {"trust_env": trust, "raise_for_status": raise_if_passing}
                options["session_kwargs"] = session | (options.get("session_kwargs") or {})
            elif url.scheme not in _KNOWN:
                options = kind._get_kwargs_from_urls(url.with_secrets()) | options
            made = kind(**{**options, "skip_instance_cache": True, "use_listings_cache": False})
        except Exception as error:
            cause = url.scrub(access.scrub(str(error)))
            raise ShardkitError(
                f"Cannot connect to {url}: {cause}. Check the storage options."
            ) from None
        if url.scheme == "s3":
            made.retries = 1  # or three layers of retries would multiply
        return made


def _surroundings(url: Url, options: Mapping[str, Any]) -> object:
    """The variables and files that s3fs and gcsfs read only once.

    Credentials that state when they expire, such as a role's, they renew by themselves.
    """
    env = dict(os.environ)
    if url.scheme == "s3":
        prefix = "AWS_"
        files = [
            env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            env.get("AWS_CONFIG_FILE", "~/.aws/config"),
        ]
    elif url.scheme == "gs":
        prefix, gcloud = "GOOGLE_", env.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
        files = [
            env.get("GOOGLE_APPLICATION_CREDENTIALS", ""),
            f"{gcloud}/application_default_credentials.json",
            token if isinstance(token := options.get("token"), str) else "",
        ]
    else:
        return None
    variables = {name: value for name, value in env.items() if name.startswith(prefix)}
    return variables, urllib.request.getproxies(), [_version(path) for path in files]


def _version(path: str) -> object:
    try:
        status = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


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


_BY_PROCESS: dict[int, Network] = {}
_INHERITED: list[Network] = []  # kept alive: closing them would wait for the parent's thread


def network() -> Network:
    pid = os.getpid()
    return _BY_PROCESS.get(pid) or _BY_PROCESS.setdefault(pid, Network())


def _after_fork() -> None:
    _INHERITED.extend(_BY_PROCESS.values())
    _BY_PROCESS.clear()


os.register_at_fork(after_in_child=_after_fork)
