"""Iterators that a pack has begun and not finished, as in a dry run or before a failure.

What was taken from one cannot be put back. So a later pack either gets it from here, or is refused.
"""

import contextlib
import gc
import inspect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CellType
from typing import Any

from shardkit.errors import UsageError
from shardkit.sources.base import Detected

_HEADS_KEPT = 4  # each may take tens of megabytes
_ENDLESS = itertools.count, itertools.cycle, itertools.repeat
_TAKEN = (
    "An earlier pack or dry run took samples from this iterator, or from one that it draws on, and "
    "they would be missing. Make it anew, as by calling the generator's function again."
)


@dataclass
class Begun:
    iterator: Iterator[Any]
    samples: object  # it, or what wraps it
    settings: object  # those that its first samples were read with
    opened: Detected | None = None  # for as long as that holds all that was taken

    def finish(self) -> None:
        """It is exhausted, which a later pack can see for itself."""
        for key in [key for key, (_, begun) in _begun.items() if begun is self]:
            del _begun[key]

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """Afterwards, the iterators that it drew on are begun too. Raises if one was already."""
        inner = _drawn_on(self.iterator)  # an ended generator no longer tells
        try:
            yield
        finally:
            for key, each in (inner | _drawn_on(self.iterator)).items():
                if inspect.isgenerator(each) and inspect.getgeneratorstate(each) == "GEN_CREATED":
                    continue
                if (earlier := _begun.setdefault(key, (each, self))[1]) is not self:
                    earlier.opened = None  # it has now lost samples in turn
                    raise UsageError(_TAKEN)


_begun: dict[int, tuple[Iterator[Any], Begun]] = {}  # each is held, so that none gets its id


def begin(iterator: Iterator[Any], samples: object, settings: object) -> Begun:
    """If it has `opened`, that is the whole source."""
    if id(iterator) in _begun:
        _, begun = _begun[id(iterator)]
        if begun.opened and begun.samples is samples and begun.settings == settings:
            return begun
        raise UsageError(_TAKEN)
    heads = [each for own, each in _begun.values() if each.opened and each.iterator is own]
    for each in heads[: 1 - _HEADS_KEPT]:
        each.opened = None
    begun = Begun(iterator, samples, settings)
    _begun[id(iterator)] = iterator, begun
    return begun


def behind(samples: Any) -> Iterator[Any] | None:
    """The iterator that `samples` is, or that it wraps, as tqdm or an IterableDataset may."""
    held = getattr(samples, "__dict__", {}).values() if isinstance(samples, Iterable) else ()
    inner = (each for each in held if not hasattr(each, "fileno"))  # a file can be read again
    return next((each for each in (samples, *inner) if isinstance(each, Iterator)), None)


def _drawn_on(iterator: Iterator[Any]) -> dict[int, Iterator[Any]]:
    """By their ids: Python's own iterators that a generator, `map` or the like holds, at any depth.

    Others, such as a file or a database's cursor, may have been set back.
    """
    found, left = {}, list[object]([iterator])
    seen = {id(iterator)}
    while left:
        for held in gc.get_referents(left.pop()):
            each = held if (wrapped := behind(held)) is None else wrapped
            is_own = type(each).__module__ in ("builtins", "itertools")
            is_inner = is_own and isinstance(each, Iterator) and not isinstance(each, _ENDLESS)
            if (is_inner or isinstance(each, tuple | CellType)) and id(each) not in seen:
                seen.add(id(each))
                left.append(each)
                if is_inner:
                    found[id(each)] = each
    return found
