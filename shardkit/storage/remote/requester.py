"""Requests to one address, each with a time limit and retries."""

import asyncio
import copy
import dataclasses
import errno
import functools
from collections.abc import Awaitable, Callable, Mapping
from numbers import Real
from typing import Any, Self, TypeVar, cast

from shardkit.errors import UsageError
from shardkit.storage import waiting
from shardkit.storage.access import Access
from shardkit.storage.remote.clients import Client, Redirects, S3Client, client_for
from shardkit.storage.remote.network import Connection, filesystem_class, network
from shardkit.storage.remote.retries import Retries
from shardkit.storage.store import Unavailable
from shardkit.storage.urls import Url

T = TypeVar("T")

SLOW = 20  # timeouts, for a server to copy or to join an object
_SLOWEST_UPLOAD = 100_000  # bytes a second


class Requester:
    """It holds only its address and options: connections belong to the process."""

    def __init__(self, url: Url, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise UsageError(f"`storage_options` must be a dict, not {type(options).__name__}.")
        filesystem_class(url)
        self.url, self.location, options = url, str(url), dict(options or {})
        self.parallel_reads = int(_take(options, "parallel_reads", 32, least=1))
        self._timeout = _take(options, "request_timeout", 30, least=0.001)
        self._total_timeout = waiting.checked_timeout(options.pop(waiting.OPTION, waiting.TIMEOUT))
        self._retries = Retries(_take(options, "max_retries", 8, least=0))
        if url.scheme == "s3":
            self.parallel_parts = int(_take(options, "max_concurrency", 4, least=1))
        self._access = Access.of(url, options)
        # Not the process's: a dataset that is opened anew must be found where it is now.
        self._redirects: Redirects = {}

    def __getstate__(self) -> dict[str, Any]:
        """Secrets are `_access`'s to give or withhold. Redirects may be signed."""
        url = dataclasses.replace(self.url, login="", query="")
        return {**vars(self), "url": url, "_redirects": {}, "_retries": copy.copy(self._retries)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.url = dataclasses.replace(self.url, login=self._access.login, query=self._access.query)
        self._retries.answered &= not self._access.withheld

    def request(
        self,
        attempt: Callable[[Client], Awaitable[T]],
        seconds: float = 0,
        progress: Callable[[], int] | None = None,
    ) -> T:
        """With retries. Each try gets `seconds`, unless it has `progress` and times itself."""
        tries = functools.partial(self._tries, attempt, seconds or self._timeout, progress)
        try:
            # What takes a time of its own, such as an upload, is bounded by that.
            return tries() if seconds else waiting.within(self._total_timeout, tries)
        except OSError as error:
            # Some servers tell a stranger that there is no such file.
            refused = isinstance(error, PermissionError) or not self._retries.answered
            if not (refused and self._access.withheld and self._access.usable):
                raise
            cause = (
                f"{error.strerror or error}. {self._access.lack}, or set them in the environment"
            )
            if isinstance(error, Unavailable):
                raise Unavailable(cause) from None
            raise PermissionError(errno.EACCES, cause) from None

    def _tries(
        self,
        attempt: Callable[[Client], Awaitable[T]],
        seconds: float,
        progress: Callable[[], int] | None,
    ) -> T:
        connection = self._connect(renew=not self._retries.answered)

        async def once() -> T:
            async with asyncio.timeout(None if progress else seconds):
                return await attempt(client_for(self.url, connection.fs, self._redirects))

        def renew() -> bool:
            nonlocal connection
            old, connection = connection, self._connect(renew=True)
            return connection is not old

        return self._retries.run(
            lambda: network().run(once()),
            self.url,
            seconds,
            renew=renew,
            progress=progress or int,
            scrub=self._access.scrub,
        )

    def s3(
        self, method: str, url: Url, *, sending: int = 0, slow: bool = False, **more: Any
    ) -> Any:
        """One of botocore's methods, with retries."""
        seconds = SLOW * self._timeout if slow else self.seconds_to_send(sending)
        return self.request(lambda c: cast(S3Client, c).request(method, url, **more), seconds)

    def seconds_to_send(self, size: int) -> float:
        return self._timeout + size / _SLOWEST_UPLOAD

    def _at(self, url: Url) -> Self:
        other = copy.copy(self)
        other.url, other.location = url, str(url)
        return other

    def _call(
        self, method: str, name: str, *arguments: Any, seconds: float = 0, **options: Any
    ) -> Any:
        url = self.url / name
        return self.request(lambda c: c.call(method, c.path(url), *arguments, **options), seconds)

    def _client(self) -> Client:
        return client_for(self.url, self._connect().fs, self._redirects)

    def _connect(self, renew: bool = False) -> Connection:
        if not self._access.usable:
            raise Unavailable(self._access.lack)
        return network().connect(self.url, self._access, 2 * self.parallel_reads, renew=renew)


def _take(options: dict[str, Any], name: str, default: float, least: float) -> float:
    """Remove an option of our own from those for fsspec."""
    value = options.pop(name, default)
    if isinstance(value, bool) or not (isinstance(value, Real) and least <= float(value) < 1e9):
        raise UsageError(f"The storage option {name} must be {least} or more, not {value!r}.")
    return float(value)
