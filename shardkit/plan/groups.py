"""Dividing groups of samples by chance, where a group's lot depends on its own value alone."""

import datetime
import functools
import hashlib
import uuid
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np


class NoGroup(ValueError):
    """A sample's value is missing, or is of no plain type."""

    def __init__(self, number: int, value: object) -> None:
        self.number, self.value = number, value


def group_share(groups: Iterable[Any], fraction: float, key: int) -> np.ndarray:
    """A mask of the samples whose groups draw a lot below `fraction`."""

    @functools.lru_cache(1 << 16)
    def is_taken(text: str) -> bool:
        digest = hashlib.blake2b(text.encode(), digest_size=8, key=key.to_bytes(8)).digest()
        return int.from_bytes(digest) < fraction * 2**64

    mask = bytearray()
    for number, value in enumerate(groups):
        try:
            mask.append(is_taken(_spelled(value)))
        except TypeError:
            raise NoGroup(number, value) from None
    return np.frombuffer(mask, bool)


def _spelled(value: Any) -> str:
    """Alike for equal values, on any machine: a column's 7 becomes 7.0 once another is 7.5."""
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]")
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or value != value or value in ("", b""):
        raise TypeError
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, str | PurePath | uuid.UUID):
        return ascii(value.as_posix() if isinstance(value, PurePath) else str(value))
    if isinstance(value, bytes):
        return f"x{value.hex()}"
    if isinstance(value, datetime.date):
        return f"@{value.isoformat().removesuffix('T00:00:00')}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spelled, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    raise TypeError
