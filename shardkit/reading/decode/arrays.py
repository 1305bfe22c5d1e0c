"""A batch's arrays: each name's in one stack, or in a list if their shapes differ."""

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
from shardkit.reading.decode.members import member_values
from shardkit.reading.decode.pool import check_checksum
from shardkit.reading.memory import Recycler
from shardkit.reading.options import FieldOptions

_SMALLEST_RECYCLED = 1 << 17


class ArrayDecoder(Decoder):
    """It only copies, so the pipeline's own thread does the work."""

    threads = 1

    def __init__(self, options: FieldOptions, device: Any) -> None:
        self.source, self.device, self.seconds = options.source, device, 0.0
        self.stackers = {name: _Stacker(name, options.members[name]) for name in options.on_device}

    def begin(self, count: int) -> BatchBuilder:
        return _ArrayBuilder(self, count)

    def busy_seconds(self) -> float:
        return self.seconds

    def close(self) -> None:
        for stacker in self.stackers.values():
            stacker.recycler.clear()


def as_array(value: Any, name: str, part: Encoded, row: int) -> np.ndarray:
    """What `member_values` gave for a row, without a copy. Raises BadSample."""
    try:
        if isinstance(value, np.ndarray):
            return value
        if not value:
            raise ValueError("is missing")
        return view_array(value)
    except ValueError as error:
        check_checksum(part, row)  # the likelier cause
        raise BadSample(int(part.indices[row]), f"its array {name!r} {error}") from None


class _Stacker:
    """What lasts from batch to batch for one name."""

    def __init__(self, name: str, members: tuple[str, ...]) -> None:
        self.name, self.members = name, members
        self.dtype: np.dtype | None = None  # that of the first array with values
        self.recycler, self._size = Recycler(0, BATCHES_HELD), 0

    def fitting_type(self, array: np.ndarray, number: int) -> np.dtype:
        dtype = array.dtype.newbyteorder("=")
        if not holds_numbers(dtype) or dtype.char in "gG":
            raise BadSample(number, f"its array {self.name!r} holds {dtype}, which no batch can")
        if array.size and self.dtype is None:
            self.dtype = dtype
        if array.size and dtype != self.dtype:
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
        found = member_values(
            self._decoder.source, part, [each.members for each in stackers.values()]
        )
        for stacker, values in zip(stackers.values(), found, strict=True):
            arrays = [as_array(each, stacker.name, part, row) for row, each in enumerate(values)]
            self._put(stacker, arrays, part.indices.tolist())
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

    def _put(self, stacker: _Stacker, arrays: list[np.ndarray], numbers: list[int]) -> None:
        alike = len({(each.dtype, each.shape) for each in arrays}) == 1
        pairs = zip(arrays[:1] if alike else arrays, numbers, strict=False)
        *_, dtype = (stacker.fitting_type(*pair) for pair in pairs)
        shape, values = arrays[0].shape, self._values.get(stacker.name)
        fits = alike or all(each.shape == shape for each in arrays)
        if fits and values is None:
            values = self._values[stacker.name] = stacker.stack((self._count, *shape), dtype)
        if fits and isinstance(values, np.ndarray) and values.shape[1:] == shape:
            for row, array in enumerate(arrays, self._added):
                values[row] = array
            return
        if not isinstance(values, list):
            done = () if values is None else values[: self._added]
            values = self._values[stacker.name] = list(map(np.array, done))
        values += (each.astype(dtype, order="C") for each in arrays)

    def _empty(self, stacker: _Stacker) -> np.ndarray:
        """With the type and the shape of the dataset's first array."""
        source = self._decoder.source
        component, sample = source.locate(0)
        fields = component.index.fields(sample) | component.given_fields(sample)
        try:
            first = view_array(next(filter(None, map(fields.get, stacker.members)), b""))
        except ValueError:  # the rank that gets it will say so
            first = np.empty(0, np.float32)
        return np.empty((0, *first.shape), stacker.fitting_type(first[None][:0], 0))

    def _handed(self, array: np.ndarray) -> Any:
        if (device := self._decoder.device) is None:
            return for_numpy(array)
        is_bfloat16 = array.dtype == BFLOAT16
        return hand_over(
            array.view(np.int16) if is_bfloat16 else array, device, bfloat16=is_bfloat16
        )
