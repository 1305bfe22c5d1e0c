"""Pickling for a worker of our own, which needs the secrets that other pickles leave out."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_WANTED = ContextVar("secrets_wanted", default=False)


@contextlib.contextmanager
def sending_secrets() -> Iterator[None]:
    """What is pickled meanwhile must not be stored."""
    token = _WANTED.set(True)
    try:
        yield
    finally:
        _WANTED.reset(token)


def secrets_wanted() -> bool:
    return _WANTED.get()
