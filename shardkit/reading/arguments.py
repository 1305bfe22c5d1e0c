"""Checks of the values that `Dataset` and `Reader` are given, as arguments or by assignment.

An assignment that would change nothing is refused, such as `reader.seed = 1` or `targets[i] = 3`.
Trainers hang attributes of their own on loaders, so only names that look like settings are refused.
"""

import contextlib
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NoReturn

from shardkit.errors import UsageError

_RELABEL = (
    "A Dataset's labels come from its index, so changing `targets` or `class_to_idx` would not "
    "change its samples. Change a copy, or use `with_labels` or `target_transform`."
)


def whole_number(name: str, value: Any, least: float = 1) -> int:
    if getattr(value, "ndim", None) == 0:  # a tensor from a checkpoint
        value = value.item()
    exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not exact or isinstance(value, bool) or int(value) < least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise UsageError(f"`{name}` must be a whole number{bound}, not {value!r}.")
    return int(value)


def snapshot(value: Any) -> Any:
    """An iterator would not last, and a list could change without the reader's knowing."""
    return tuple(value) if isinstance(value, Iterator | list) else value


def check_reader_assignment(name: str, value: Any, current: Any) -> None:
    if name == "device":  # "cpu" is torch.device("cpu")
        value, current = str(value), str(current)
    if not same(value, current):
        raise UsageError(
            f"Setting `{name}` on a Reader would have no effect: only `dataset`, `crop`, "
            "`augment`, `views` and `batch_size` can change. Make a new Reader, and load this "
            "one's state_dict() to carry on from the same place."
        )


def check_dataset_assignment(dataset: Any, name: str, value: Any) -> None:
    """The same labels in another form, such as a tensor, are fine."""
    if name in ("targets", "class_to_idx") and not same(value, getattr(dataset, name)):
        raise UsageError(_RELABEL)
    if name in ("storage_options", "cache_dir", "cache_bytes", "timeout", "loader"):
        raise UsageError(f"Setting `{name}` on a Dataset would have no effect. Make a new one.")


def same(value: Any, current: Any) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # arrays within have no one truth
        return value is current or bool(_plain(value) == _plain(current))
    return False


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(_RELABEL)


class FixedList(list[int]):
    """Its slices and copies are plain lists."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class FixedDict(dict[str, int]):
    """Its copies are plain dicts."""

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
