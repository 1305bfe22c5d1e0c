"""The random generators that a transform can draw from, seeded for each sample."""

import contextlib
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardkit.plan import randomness

# The search stays clear of data, and of code that keeps no generator but the global ones.
_MOST_ENTRIES, _MOST_OBJECTS = 1024, 100_000
_LIBRARIES = {*sys.stdlib_module_names, "PIL", "cv2", "numpy", "scipy", "shardkit", "torch"}
_ATOMS = {type(None), bool, int, float, str, bytes, np.ndarray}
# After these calls it is made again, for generators that a transform makes on first use.
_SEARCH_AFTER = {8**power for power in range(7)}

Parts = Iterator[tuple[Any, Any]]  # each with a name that is the same in every process


class Generators:
    """The global ones of Python, NumPy, torch and OpenCV, and those that `transform` can reach."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._transform, self._calls = transform, 0
        self._torch: Any = None
        self._opencv: Any = None
        self._notice_libraries()
        self._own = _search(transform)

    def seed(self, *draw: int | str) -> None:
        # A key each, as equal seeds could give equal draws.
        def key(name: str) -> int:
            return randomness.key("transform", name, *draw)

        random.seed(key("python"))
        np.random.seed(divmod(key("numpy"), 1 << 32))
        if self._torch:
            self._torch.default_generator.manual_seed(key("torch"))
        if self._opencv:
            self._opencv.setRNGSeed(key("opencv") >> 33)
        if self._own:
            base = key("own")
            for place, generator in self._own.items():
                _seed(generator, randomness.scramble(base ^ place))

    def notice_new(self) -> bool:
        """After a call: whether there are generators now that were not seeded for it."""
        self._calls += 1
        imported, known = self._notice_libraries(), self._own
        if imported or self._calls in _SEARCH_AFTER:
            self._own = _search(self._transform)
        return imported or self._own.keys() != known.keys()

    def _notice_libraries(self) -> bool:
        found = sys.modules.get("torch"), sys.modules.get("cv2")
        if found == (self._torch, self._opencv):
            return False
        self._torch, self._opencv = found
        if self._torch:
            self._torch.set_num_threads(1)
        return True


def reduce_if_global(value: Any) -> tuple[Any, ...] | None:
    """So that `from random import random` means the same generator in a spawned worker."""
    if isinstance(value, random.Random | np.random.RandomState | np.random.BitGenerator):
        for number, each in enumerate(_global_generators()):
            if value is each:
                return _global_generator, (number,)
    return None


def _global_generator(number: int) -> Any:
    return _global_generators()[number]


def _global_generators() -> list[Any]:
    methods: list[Any] = [random.random, np.random.rand]
    torch = sys.modules.get("torch")
    return [*(each.__self__ for each in methods), *([torch.default_generator] if torch else [])]


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif type(generator) is np.random.PCG64:  # the usual one, at a tenth of the cost of a new one
        state = {"state": key << 64 | randomness.scramble(key), "inc": 2 * key + 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(divmod(key, 1 << 32))
        except TypeError:  # it wraps another kind than MT19937
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(key).state)
    else:
        generator.manual_seed(key)


def _search(root: Any) -> dict[int, Any]:
    """The generators by a key for their place, which is the shortest way from `root`."""
    kinds: tuple[type, ...] = random.Random, np.random.RandomState, np.random.BitGenerator
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    found, seen = {}, {id(each): each for each in _global_generators()}
    queue = deque([(0, root)])
    while queue and len(seen) < _MOST_OBJECTS:
        place, value = queue.popleft()
        if issubclass(type(value), kinds):  # `isinstance` would run a proxy's code
            found[place] = value
            continue
        with contextlib.suppress(Exception):  # the caller's objects may refuse to be looked into
            for name, part in _parts_of(value):
                if type(part) not in _ATOMS and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((randomness.key(place, name), part))
    return found


def _parts_of(value: Any) -> Parts:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _parts_of_function(value)
    elif kind is types.BuiltinMethodType:
        yield "__self__", value.__self__
    elif issubclass(kind, np.random.Generator):
        yield "bit_generator", value.bit_generator
    elif issubclass(kind, type):
        if not _is_library(value.__module__):
            yield from sorted(vars(value).items())
            yield from enumerate(value.__bases__)
    elif not issubclass(kind, types.ModuleType):
        yield from _entries_of(value)
        yield "__class__", kind
        for name, member in (each for base in kind.__mro__ for each in vars(base).items()):
            if type(member) is types.MemberDescriptorType:  # slots; a partial's or method's parts
                with contextlib.suppress(AttributeError):
                    yield name, member.__get__(value)
        yield from sorted(vars(value).items())


def _entries_of(value: Any) -> Parts:
    for kind in (dict, list, tuple, deque, set, frozenset):
        if issubclass(type(value), kind) and len(value) <= _MOST_ENTRIES:
            yield from enumerate(dict.values(value) if kind is dict else value)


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
