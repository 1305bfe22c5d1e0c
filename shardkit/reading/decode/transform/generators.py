"""The random generators that a transform can draw from, seeded for each sample."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardkit.plan import randomness
from shardkit.reading.decode.transform.reach import Sweep, reach

# After these calls the search is made again, for generators that a transform makes on first use.
_SEARCH_AFTER = {8**power for power in range(7)}


class Generators:
    """The global ones of Python, NumPy, torch and OpenCV, and those that `transform` can reach."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._transform, self._calls = transform, 0
        self._torch: Any = None
        self._opencv: Any = None
        self._notice_libraries()
        self._plain: dict[tuple[int, int], Any] = {}
        self._own = _search(transform, self._plain)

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
            self._own = _search(self._transform, self._plain)
        return imported or self._own.keys() != known.keys()

    def _notice_libraries(self) -> bool:
        found = sys.modules.get("torch"), sys.modules.get("cv2")
        if found == (self._torch, self._opencv):
            return False
        self._torch, self._opencv = found
        if self._torch:
            self._torch.set_num_threads(1)
        if self._opencv:
            self._opencv.setNumThreads(0)  # 1 would wait for threads that a fork has left behind
        return True


@contextlib.contextmanager
def keeping_generators(root: Any = None) -> Iterator[None]:
    """Afterwards the global ones, and those that `root` can reach, are as they were."""
    with contextlib.ExitStack() as stack:
        for each in (*_global_generators(), *_search(root, {}).values()):
            if isinstance(each, np.random.BitGenerator):
                stack.callback(setattr, each, "state", each.state)
            elif isinstance(each, np.random.RandomState):
                stack.callback(each.set_state, each.get_state(legacy=False))
            elif not isinstance(each, random.Random):
                stack.callback(each.set_state, each.get_state())
            elif not isinstance(each, random.SystemRandom):
                stack.callback(each.setstate, each.getstate())
        yield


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
        state: Any = {"state": key << 64 | randomness.scramble(key), "inc": 2 * key + 1}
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


def _search(root: Any, plain: dict[tuple[int, int], Any]) -> dict[int, Any]:
    """Those that are not global, by their places. `plain` keeps the data that holds none."""
    kinds: tuple[type, ...] = random.Random, np.random.RandomState, np.random.BitGenerator
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    sweep = Sweep(kinds)

    def enters(data: Any) -> bool:
        if (key := (id(data), sys.getsizeof(data))) not in plain and not sweep.finds_in(data):
            plain[key] = data
        return key not in plain

    others = {id(each) for each in _global_generators()}
    return {
        place: value
        for place, value in reach(root, enters)
        if issubclass(type(value), kinds) and id(value) not in others  # `isinstance` asks proxies
    }
