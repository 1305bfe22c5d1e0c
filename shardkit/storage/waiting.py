"""Ending a wait for storage: when its time is up, or when nobody wants its result any more."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from numbers import Real
from typing import Any, TypeVar

from shardkit.errors import DataError, UsageError
from shardkit.storage.store import Unavailable

T = TypeVar("T")

TIMEOUT = 300.0
OPTION = "total_timeout"  # the storage option that carries a `timeout` to a store
_POLL_SECONDS = 0.1


class Waits:
    """Calls whose requests to a server, and pauses between tries, can be ended from outside."""

    def __init__(self, timeout: float | None = None) -> None:
        self.cancelled = threading.Event()
        self._timeout = self._left = timeout or math.inf

    def run(self, call: Callable[[], T]) -> T:
        token = _CURRENT.set(self)
        try:
            return call()
        finally:
            _CURRENT.reset(token)

    def cancel(self) -> None:
        self.cancelled.set()

    def pause(self, seconds: float, waited: float = 0) -> None:
        """`waited` is time that has passed elsewhere."""
        self._left -= waited
        if self.cancelled.wait(min(seconds, self._left)):
            raise Unavailable("the request was cancelled")
        self._left -= seconds
        if self._left <= 0:
            raise Unavailable(
                f"the request has been stuck for {self._timeout:g} s. Check the network, or raise "
                "`timeout` (--timeout for a command)"
            )


_CURRENT: ContextVar[Waits] = ContextVar("waits")


def _current() -> Waits:
    return _CURRENT.get(None) or Waits()


def checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and float(timeout) > 0):
        raise UsageError(f"`timeout` must be None or positive seconds, not {timeout!r}.")
    return float(timeout)


def with_timeout(options: Any, timeout: float | None) -> Any:
    """Storage options that carry `timeout`, unless they have their own or are no options at all."""
    own = {OPTION: checked_timeout(timeout)}
    return {**own, **(options or {})} if isinstance(options, Mapping | None) else options


def only_timeout(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The one option that may go to any service."""
    return {OPTION: (options or {}).get(OPTION, TIMEOUT)}


def within(timeout: float | None, call: Callable[[], T]) -> T:
    """A caller that watches its waits itself, as a reader does, keeps its own limit."""
    return call() if _CURRENT.get(None) else Waits(timeout).run(call)


def pause(seconds: float) -> None:
    _current().pause(seconds)


def result(future: Future[T]) -> T:
    waits, done = _current(), False
    while not done:
        began = time.monotonic()
        done = _is_done(future, _POLL_SECONDS)
        if not done or future.exception():
            # Never much more than a poll: a suspended job is not a stuck one.
            waits.pause(0, waited=min(time.monotonic() - began, 2 * _POLL_SECONDS))
    return future.result()


class Opening:
    """The steps of opening a dataset, which share one `timeout`."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._waited = 0.0  # counted, not clocked: a suspended job is not a stuck one

    def step(self, location: str, call: Callable[[], T]) -> T:
        """On a thread of its own, because nothing interrupts a read from a mount that hangs."""
        if self._timeout is None:
            return Waits().run(call)
        waits, future = Waits(), Future[T]()

        def work() -> None:
            try:
                future.set_result(waits.run(call))
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=work, name="shardkit-open", daemon=True)
        try:
            thread.start()
            while not _is_done(future, _POLL_SECONDS):
                self._waited += _POLL_SECONDS
                if self._waited >= self._timeout:
                    raise DataError(
                        f"Opening {location} has been stuck for {self._timeout:g} s. Check the "
                        "disk or the network, or raise `timeout`."
                    )
        finally:
            waits.cancel()
        thread.join()
        return future.result()


def _is_done(future: Future[T], seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        future.exception(seconds)
    return future.done()
