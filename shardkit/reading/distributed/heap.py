"""Finds the objects of a library's class, where the library keeps no list of them."""

import gc
import sys
import weakref
from typing import Any

_FOUND: dict[type, tuple[int, list[weakref.ref[Any]]]] = {}


def instances(kind: type) -> list[Any]:
    """This walks the whole heap, which can take a second."""
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def lasting_instances(kind: type) -> list[Any]:
    """Each refers to its class, so the heap is walked again only if one has come or gone."""
    count, references = _FOUND.setdefault(kind, (0, []))
    if count != sys.getrefcount(kind) or any(each() is None for each in references):
        references = [weakref.ref(each) for each in instances(kind)]
        _FOUND[kind] = sys.getrefcount(kind), references
    return [found for each in references if (found := each()) is not None]
