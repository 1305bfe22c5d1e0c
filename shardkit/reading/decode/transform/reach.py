"""What a transform can reach: through attributes, containers, closures and the globals it names."""

import contextlib
import functools
import gc
import itertools
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardkit.plan import randomness

# More than this is data, as a rule, and too slow to walk without a reason.
_MOST_ENTRIES, _MOST_OBJECTS, _MOST_BYTES = 1024, 100_000, 1 << 20
_CONTAINERS = dict, list, tuple, deque, set, frozenset
# Their code keeps nothing of a transform's.
_LIBRARIES = {
    *sys.stdlib_module_names,
    "PIL",
    "albucore",
    "albumentations",
    "cv2",
    "numpy",
    "pydantic",
    "scipy",
    "shardkit",
    "torch",
    "transformers",
}
_ATOMS = {type(None), bool, int, float, str, bytes}
# From these the garbage collector would go on to the whole program, or from an array to nothing.
_NOT_FOR_THE_COLLECTOR = type, types.ModuleType, types.FunctionType, np.ndarray
_NEVER_THE_SAME = itertools.count()

Parts = Iterator[tuple[Any, Any]]  # each with a name that is the same in every process


def reach(root: Any, enters: Callable[[Any], bool]) -> Iterator[tuple[int, Any]]:
    """Each object with a key for its place, which is the shortest way to it. A number or a text
    has its owner's. `enters` is asked before the walk goes into what is likely to be data."""
    seen, queue = {id(root): root}, deque([(0, root)])
    while queue:
        place, value = queue.popleft()
        yield place, value
        with contextlib.suppress(Exception):  # the caller's objects may refuse to be looked into
            if (len(seen) >= _MOST_OBJECTS or _is_large(value)) and not enters(value):
                continue
            for name, part in _parts_of(value):
                if type(part) in _ATOMS:
                    yield place, part
                elif id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((randomness.key(place, name), part))


def fingerprint(root: Any) -> int:
    """It changes when something that `root` can reach is set, and every time if that is too much
    to compare. Valid within this process."""
    unseen: list[Any] = []

    def note(data: Any) -> bool:
        unseen.append(data)
        return False

    walk = itertools.takewhile(lambda _: not unseen, reach(root, note))
    found = hash(tuple((place, _summary(value)) for place, value in walk))
    return next(_NEVER_THE_SAME) if unseen else found


class Sweep:
    """Whether data holds a `wanted` object, told far faster than by `reach`."""

    def __init__(self, wanted: tuple[type, ...]) -> None:
        self._wanted = wanted
        self._without: set[int] = set()

    def finds_in(self, data: Any) -> bool:
        seen, level = set[int](), [data]
        while level:
            kinds = set(map(type, level)) - _ATOMS
            if any(issubclass(kind, self._wanted) for kind in kinds):
                return True
            named = {kind for kind in kinds if issubclass(kind, _NOT_FOR_THE_COLLECTOR)}
            new = {id(each): each for each in level if type(each) in kinds}
            new = {at: new[at] for at in new.keys() - seen - self._without}
            seen.update(new)
            level = gc.get_referents(*(each for each in new.values() if type(each) not in named))
            for each in (each for each in new.values() if type(each) in named) if named else ():
                with contextlib.suppress(Exception):
                    level += (part for _, part in _parts_of(each))
        self._without |= seen
        return False


def _is_large(value: Any) -> bool:
    kind, torch = type(value), sys.modules.get("torch")
    if kind is np.ndarray or (torch and issubclass(kind, torch.Tensor)):
        return bool(value.nbytes > _MOST_BYTES)
    return issubclass(kind, _CONTAINERS) and len(value) > _MOST_ENTRIES


def _summary(value: Any) -> Any:
    kind, torch = type(value), sys.modules.get("torch")
    if kind in _ATOMS:
        return repr(value) if kind in (int, float) else value  # -1 hashes as -2, and NaN by its id
    with contextlib.suppress(Exception):  # not every tensor has bytes to read
        is_tensor = torch and issubclass(kind, torch.Tensor)
        array = value.detach().numpy() if is_tensor else value
        if type(array) is np.ndarray and array.nbytes <= _MOST_BYTES:
            return array.shape, zlib.crc32(array.tobytes())
    if kind in (list, dict, set):
        return id(value), len(value)
    return id(value)


def _parts_of(value: Any) -> Parts:
    kind: Any = type(value)
    if kind is types.FunctionType:
        yield from _parts_of_function(value)
    elif kind is types.BuiltinMethodType:
        yield "__self__", value.__self__
    elif issubclass(kind, np.random.Generator):
        yield "bit_generator", value.bit_generator
    elif issubclass(kind, type):
        if not _is_library(value.__module__):
            for name, member in sorted(vars(value).items()):
                if callable(member) or not name.startswith("__"):  # such as a schema
                    yield name, member
            yield from enumerate(value.__bases__)
    elif not issubclass(kind, types.ModuleType):
        yield from _entries_of(value)
        yield "__class__", kind
        for slot in _slots_of(kind):
            with contextlib.suppress(AttributeError):
                yield slot.__name__, slot.__get__(value)
        yield from sorted(vars(value).items())


@functools.cache
def _slots_of(kind: type) -> list[Any]:
    """A partial's and a method's parts are such too."""
    members = (each for base in kind.__mro__ for each in vars(base).values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def _entries_of(value: Any) -> Parts:
    if issubclass(kind := type(value), _CONTAINERS):
        yield from enumerate(dict.values(value) if issubclass(kind, dict) else value)
    elif kind is np.ndarray and value.dtype == object:
        yield from enumerate(value.flat)


def _parts_of_function(function: types.FunctionType) -> Parts:
    code = function.__code__
    held = dict(vars(function), defaults=function.__defaults__, keywords=function.__kwdefaults__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            held[f"cell {name}"] = cell.cell_contents
    yield from held.items()
    if not _is_library(function.__globals__.get("__name__")):
        yield from _named(function.__globals__, sorted(set(_names_in(code))), "", set())


def _named(space: dict[str, Any], names: list[str], prefix: str, visited: set[int]) -> Parts:
    """What a function's names can mean in its module, and in the modules that those lead to."""
    visited.add(id(space))
    for name in filter(space.__contains__, names):
        if not issubclass(type(value := space[name]), types.ModuleType):
            yield f"{prefix}.{name}", value
        elif not (_is_library(value.__name__) or id(vars(value)) in visited):
            yield from _named(vars(value), names, f"{prefix}.{name}", visited)


def _names_in(code: types.CodeType) -> Iterator[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return itertools.chain(code.co_names, *map(_names_in, inner))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
