"""The fields of `Dataset.with_fields`: the caller's own sequences, looked up by sample number."""

import mmap
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.arrays import holds_numbers, member_for, to_numpy
from shardkit.plan.sample_set import SampleSet

Value = bytes | np.ndarray | None


class GivenValues:
    """Text and bytes are a plain member, and anything else an array. The first value tells."""

    def __init__(self, name: str, values: Any, count: int) -> None:
        is_sequence = isinstance(values, Sized) and hasattr(values, "__getitem__")
        if not is_sequence or isinstance(values, str | bytes | Mapping) or _is_scalar(values):
            raise UsageError(
                f"`{name}` must be a list, an array or another sequence, not of the type "
                f"{type(values).__name__}."
            )
        if len(values) != count:
            raise UsageError(f"`{name}` has {len(values):,} values, for {count:,} samples.")
        self.name, self._values, self._file = name, values, _identity(_file_map(values))
        try:
            first = next((v for v in map(self._value, range(count)) if v is not None), b"")
        except TypeError as error:
            raise UsageError(f"`{name}` cannot be a field: {error}.") from None
        self.is_array = isinstance(first, np.ndarray)
        self.member = member_for(name) if self.is_array else name

    def __getitem__(self, number: int) -> Value:
        """Raises TypeError, or whatever the sequence does."""
        value = self._value(number)
        if value is not None and isinstance(value, np.ndarray) != self.is_array:
            raise TypeError("some of its values are text or bytes, and some are numbers")
        return value

    def __getstate__(self) -> dict[str, Any]:
        """A memory map goes as its place in its file, if that is still the same file."""
        whole = _file_map(self._values)
        if whole is None or self._file is None or _identity(whole) != self._file:
            return vars(self)
        view = self._values
        start = view.ctypes.data - whole.ctypes.data
        place = whole.filename, whole.offset, whole.nbytes, start
        return vars(self) | {"_values": _Mapped(*place, view.shape, view.dtype, view.strides)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._values, _Mapped):
            self._values = self._values.open()

    def _value(self, number: int) -> Value:
        value = getattr(self._values, "iloc", self._values)[number]  # pandas would go by label
        value = value.as_py() if hasattr(value, "as_py") else value  # Arrow's
        if value is None:
            return None
        if isinstance(value, str):
            return value.encode(errors="surrogatepass")
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        try:
            array = to_numpy(value)
        except ValueError:
            raise TypeError("a value is a ragged list") from None
        if not holds_numbers(array.dtype):
            raise TypeError(f"a value is a {type(value).__name__}, and not text, bytes or numbers")
        return array


@dataclass(frozen=True, eq=False)
class GivenField:
    """One stored dataset's share. It goes by stored numbers, so no later selection changes it."""

    values: GivenValues
    chosen: SampleSet  # the samples that were given a value
    first_place: int
    numbers: np.ndarray | None  # of each place at that time, if they differed

    def rows(self, samples: np.ndarray) -> np.ndarray:
        places = self.first_place + self.chosen.count_before(samples)
        return places if self.numbers is None else self.numbers[places]


@dataclass(frozen=True)
class _Mapped:
    path: Any
    offset: int
    size: int
    start: int  # of the view, in those bytes
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]

    def open(self) -> np.ndarray:
        whole = np.memmap(self.path, np.uint8, "r", self.offset, (self.size,))
        return np.ndarray(self.shape, self.dtype, whole, self.start, self.strides)


def _is_scalar(values: Any) -> bool:
    return getattr(values, "shape", None) == ()


def _file_map(values: Any) -> np.memmap | None:
    """The whole map that an array is a view of, if its file has what it has."""
    while isinstance(values, np.ndarray) and not isinstance(values.base, mmap.mmap):
        values = values.base
    shared = isinstance(values, np.memmap) and values.filename and values.mode != "c"
    return values if shared else None


def _identity(whole: np.memmap | None) -> int | None:
    try:
        return None if whole is None else os.stat(str(whole.filename)).st_ino
    except OSError:
        return None
