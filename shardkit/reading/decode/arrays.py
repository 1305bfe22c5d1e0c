"""A batch's arrays: each name's in one stack, or in a list if their shapes differ."""

import contextlib
import math
import time
from typing import Any

import numpy as np

from shardkit.format.arrays import (
    BFLOAT16,
    for_numpy,
    holds_numbers,
    type_name,
    view_array,
)
from shardkit.reading.decode.cpu import BATCHES_HELD
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Decoder,
    Encoded,
    Outputs,
    hand_over,
)
from shardkit.reading.decode.members import find_values
from shardkit.reading.memory import Recycler
from shardkit.reading.options import FieldOptions

_SMALLEST_RECYCLED = 1 << 17


class ArrayDecoder(Decoder):
    """It only copies, so the pipeline's own thread does the work."""

    threads = 1

    def __init__(self, options: FieldOptions, device: Any) -> None:
        self.source, self.device, self.seconds = options.source, device, 0.0
        self.stackers = {name: _Stacker(name, options.members[name]) for name in options.on_device}
        self.members = tuple(m for each in self.stackers.values() for m in each.members)

    def begin(self, count: int) -> BatchBuilder:
        return _ArrayBuilder(self, count)

    def busy_seconds(self) -> float:
        return self.seconds

    def close(self) -> None:
        for stacker in self.stackers.values():
            stacker.recycler.clear()


class _Stacker:
    """What lasts from batch to batch for one name."""

    def __init__(self, name: str, members: tuple[str, ...]) -> None:
        self.name, self.members = name, members
        self.dtype: np.dtype | None = None  # that of the first array with values
        self.recycler, self._size = Recycler(0, BATCHES_HELD), 0

    def fitting_type(self, stored: np.dtype, shape: tuple[int, ...], number: int) -> np.dtype:
        dtype = stored.newbyteorder("=")
        if not holds_numbers(dtype) or dtype.char in "gG":
            raise BadSample(number, f"its array {self.name!r} holds {dtype}, which no batch can")
        if all(shape) and self.dtype is None:
            self.dtype = dtype
        if all(shape) and dtype != self.dtype:
            assert self.dtype is not None
            types = f"{type_name(dtype)}, and those before it {type_name(self.dtype)}"
            raise BadSample(number, f"its array {self.name!r} is {types}")
        return dtype if self.dtype is None else self.dtype

    def stack(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if (size := math.prod(shape) * dtype.itemsize) < _SMALLEST_RECYCLED:
            return np.empty(shape, dtype)
        if size > self._size:
            self.recycler, self._size = Recycler(size, BATCHES_HELD), size
        return self.recycler.take()[:size].view(dtype).reshape(shape)


class _ArrayBuilder(BatchBuilder):
    def __init__(self, decoder: ArrayDecoder, count: int) -> None:
        self._decoder, self._count, self._added = decoder, count, 0
        self._values: dict[str, Any] = {}  # a stack, until a shape differs
        for stacker in () if count else decoder.stackers.values():
            self._values[stacker.name] = self._empty(stacker)

    def add(self, part: Encoded) -> None:
        started, stackers = time.perf_counter(), self._decoder.stackers
        for stacker in stackers.values():
            values = find_values(self._decoder.source, part, stacker.members)
            self._put(stacker, values.as_arrays(stacker.name), part.indices.tolist())
        self._added += len(part)
        self._decoder.seconds += time.perf_counter() - started

    def wait(self, seconds: float) -> bool:
        return True

    def result(self) -> Outputs:
        arrays = {
            name: list(map(self._handed, values))
            if isinstance(values, list)
            else self._handed(values)
            for name, values in self._values.items()
        }
        return {"arrays": arrays}

    def cancel(self) -> None:
        pass

    def _put(self, stacker: _Stacker, arrays: Any, numbers: list[int]) -> None:
        """`arrays` is a stack or a list."""
        is_stack = isinstance(arrays, np.ndarray)
        kinds: dict[tuple[np.dtype, tuple[int, ...]], int] = {}  # the first sample of each
        for array, number in zip([arrays[0, ...]] if is_stack else arrays, numbers, strict=False):
            kinds.setdefault((array.dtype, array.shape), number)
        *_, dtype = (stacker.fitting_type(*kind, number) for kind, number in kinds.items())
        shape, *others = {shape for _, shape in kinds}
        values = self._values.get(stacker.name)
        if values is None and not others:
            values = self._values[stacker.name] = stacker.stack((self._count, *shape), dtype)
        if isinstance(values, np.ndarray) and not others and values.shape[1:] == shape:
            rows = values[self._added : self._added + len(arrays)]
            for row, array in [(..., arrays)] if is_stack else enumerate(arrays):
                rows[row] = array
            return
        if not isinstance(values, list):
            done = () if values is None else values[: self._added]
            values = self._values[stacker.name] = list(map(np.array, done))
        values += (np.array(each, dtype, order="C") for each in arrays)

    def _empty(self, stacker: _Stacker) -> np.ndarray:
        """With the type and the shape of the dataset's first array."""
        source = self._decoder.source
        if source.selection.count:
            component, sample = source.locate(0)
            fields = component.index.fields(sample) | component.given_fields(sample)
            with contextlib.suppress(ValueError, BadSample):  # the rank that gets it will say so
                first = view_array(next(filter(None, map(fields.get, stacker.members)), b""))
                return np.empty((0, *first.shape), stacker.fitting_type(first.dtype, (0,), 0))
        return np.empty(0, np.float32)

    def _handed(self, array: np.ndarray) -> Any:
        if (device := self._decoder.device) is None:
            return for_numpy(array)
        is_bfloat16 = array.dtype == BFLOAT16
        return hand_over(
            array.view(np.int16) if is_bfloat16 else array, device, bfloat16=is_bfloat16
        )
