"""Iterators that a pack has begun and not finished, as in a dry run or before a failure.

What was taken from one cannot be put back. So a later pack either gets it from here, or is refused.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardkit.errors import UsageError
from shardkit.sources.base import Detected

_HEADS_KEPT = 4  # each may take tens of megabytes


@dataclass
class Begun:
    iterator: Iterator[Any]  # held, so that no other object gets its id
    samples: object  # it, or what wraps it
    settings: object  # those that its first samples were read with
    opened: Detected | None = None  # for as long as that holds all that was taken

    def finish(self) -> None:
        """It is exhausted, which a later pack can see for itself."""
        _begun.pop(id(self.iterator), None)


_begun: dict[int, Begun] = {}


def begin(iterator: Iterator[Any], samples: object, settings: object) -> Begun:
    """If it has `opened`, that is the whole source."""
    if begun := _begun.get(id(iterator)):
        if begun.opened and begun.samples is samples and begun.settings == settings:
            return begun
        raise UsageError(
            "An earlier pack or dry run took samples from this iterator, and they would be "
            "missing. Make it anew, as by calling the generator's function again."
        )
    for each in [each for each in _begun.values() if each.opened][: 1 - _HEADS_KEPT]:
        each.opened = None
    begun = _begun[id(iterator)] = Begun(iterator, samples, settings)
    return begun


def behind(samples: Any) -> Iterator[Any] | None:
    """The iterator that `samples` is, or that it wraps, as tqdm or an IterableDataset may."""
    held = getattr(samples, "__dict__", {}).values() if isinstance(samples, Iterable) else ()
    inner = (each for each in held if not hasattr(each, "fileno"))  # a file can be read again
    return next((each for each in (samples, *inner) if isinstance(each, Iterator)), None)
