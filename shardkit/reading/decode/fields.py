"""A batch's fields: their bytes, or what the caller's functions make of those on another thread."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.format.arrays import own_copy
from shardkit.reading.decode.interface import BatchBuilder, Decoder, Encoded, Outputs
from shardkit.reading.decode.members import find_values
from shardkit.reading.options import FieldOptions
from shardkit.reading.threads import Call, ThreadPool

_MOST_NAMED = 8


class _FailedFunction(Exception):
    def __init__(self, name: str, rows: list[int]) -> None:
        self.name, self.rows = name, rows


class FieldDecoder(Decoder):
    threads = 1  # tokenizers are seldom safe on several

    def __init__(self, options: FieldOptions) -> None:
        self._options = weakref.proxy(options)  # the caller's functions may refer to the reader
        self._pool = ThreadPool("fields", self.threads)
        self.members = tuple(each for name in options.on_host for each in options.members[name])

    def begin(self, count: int) -> BatchBuilder:
        return _FieldBuilder(self._options, self._pool, count)

    def busy_seconds(self) -> float:
        return 0.0  # the caller's functions are no part of decoding

    def close(self) -> None:
        self._pool.close()


class _FieldBuilder(BatchBuilder):
    def __init__(self, options: FieldOptions, pool: ThreadPool, count: int) -> None:
        self._options, self._pool, self._count = options, pool, count
        self._values: dict[str, Any] = {name: [] for name in options.on_host}
        self._numbers: list[int] = []
        self._call: Call[None] | None = None
        self._waited = 0.0
        self._start_if_complete()

    def add(self, part: Encoded) -> None:
        """The first decoder checks these bytes before the batch is delivered."""
        options = self._options
        for name, values in self._values.items():
            new = find_values(options.source, part, options.members[name])
            if name in options.arrays:
                values += (own_copy(np.asarray(each)) for each in new.as_arrays(name))
            else:
                values += new.as_bytes()
        self._numbers += part.indices.tolist()
        self._start_if_complete()

    def wait(self, seconds: float) -> bool:
        if not self._call or self._call.wait(seconds):
            return True
        self._waited += seconds  # counted, not clocked: a suspended job is not a stuck one
        if self._options.timeout is not None and self._waited > self._options.timeout:
            raise ShardkitError(
                f"A function of `fields` has been stuck for {self._waited:.0f} s on "
                f"{self._named(self._numbers)}. Mend it, or raise `timeout`."
            )
        return False

    def result(self) -> Outputs:
        try:
            if self._call:
                self._call.result()
        except _FailedFunction as failure:
            cause, numbers = failure.__cause__, np.take(self._numbers, failure.rows).tolist()
            raise ShardkitError(
                f"The function for the field {failure.name!r} failed on {self._named(numbers)}: "
                f"{type(cause).__name__}: {cause}"
            ) from cause
        return {"fields": self._values}

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()

    def _start_if_complete(self) -> None:
        if self._options.functions and len(self._numbers) == self._count:
            self._call = self._pool.submit(self._apply)

    def _apply(self) -> None:
        for name, function in self._options.functions.items():
            values = self._values[name]
            try:
                self._values[name] = function(list(values))
            except BaseException as error:
                fails = functools.partial(_fails, function)
                alone = [row for row, value in enumerate(values) if fails([value])]
                raise _FailedFunction(name, alone or list(range(len(values)))) from error

    def _named(self, numbers: list[int]) -> str:
        names = [self._options.source.describe(number) for number in numbers[:_MOST_NAMED]]
        more = f" and {len(numbers) - len(names):,} more" * (len(numbers) > len(names))
        return ", ".join(names) + more if names else "an empty batch"


def _fails(function: Callable[[list[bytes]], Any], values: list[bytes]) -> bool:
    try:
        function(values)
    except BaseException:
        return True
    return False
