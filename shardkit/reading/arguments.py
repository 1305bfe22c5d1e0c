"""Checks of single arguments of `Dataset` and `Reader`."""

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from shardkit.errors import UsageError


def whole_number(name: str, value: Any, least: float = 1) -> int:
    exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not exact or isinstance(value, bool) or int(value) < least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise UsageError(f"`{name}` must be a whole number{bound}, not {value!r}.")
    return int(value)


def snapshot(value: Any) -> Any:
    """An iterator would not last, and a list could change without the reader's knowing."""
    return tuple(value) if isinstance(value, Iterator | list) else value
