"""The arrays among a row's or a sample's values become members of their own."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.arrays import encode_array, for_numpy, member_for

MOST_IN_JSON = 16  # so few numbers are metadata too, such as a box or some tags


def take_arrays(
    values: dict[str, Any], arrays: Mapping[str, np.ndarray], where: str
) -> dict[str, bytes]:
    """The members of the `arrays`, which leave `values`. The small ones stay there, as lists."""
    members: dict[str, bytes] = {}
    uses = Counter(map(member_for, arrays))
    for name, array in arrays.items():
        values.pop(name, None)
        if is_metadata(array):
            values[name] = for_numpy(array).tolist()
        if uses[member := member_for(name)] == 1:
            members[member] = encode_array(array)
        elif name not in values:  # a camera's `K` and `k` are told apart in `json`
            raise UsageError(
                f"{where} has two arrays that would both be {member}. Rename {name!r}."
            )
    return members


def is_metadata(array: np.ndarray) -> bool:
    return array.size <= MOST_IN_JSON and array.dtype.kind != "c"


@dataclass(frozen=True)
class ArrowArrays:
    """A column of Arrow whose cells are numbers in lists, to any depth, or tensors."""

    dtype: np.dtype
    depth: int  # of the lists
    shape: tuple[int, ...] = ()  # a tensor's, whose values lie in one list
    axes: tuple[int, ...] = ()  # and the order that they are meant in

    @classmethod
    def of(cls, kind: Any) -> "ArrowArrays | None":
        from pyarrow import types  # type: ignore[import-untyped]

        shape = axes = ()
        if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
            shape, axes = tuple(kind.shape), tuple(kind.permutation or ())
        kind, depth = getattr(kind, "storage_type", kind), 0
        while hasattr(kind, "value_field"):
            kind, depth = kind.value_type, depth + 1
        numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
        if not (depth and numeric):
            return None
        return cls(np.dtype(kind.to_pandas_dtype()), depth, shape, axes)

    def array(self, cell: Any) -> np.ndarray | None:
        """`cell` is an Arrow array with one row. None if that is ragged, or has gaps."""
        values, shape = getattr(cell, "storage", cell), []
        for _ in range(self.depth):
            if values.null_count or len(lengths := set(values.value_lengths().to_pylist())) > 1:
                return None
            values = values.flatten()
            shape.append(lengths.pop() if lengths else 0)
        if values.null_count or len(values) != math.prod(self.shape or shape):
            return None
        array = values.to_numpy(zero_copy_only=False).reshape(self.shape or shape)
        return array.transpose(self.axes) if self.axes else array

    def typed(self, cell: list[Any]) -> Any:
        """Python's lists as an array, or as they are if they are ragged or have gaps."""
        try:
            array = np.array(cell)
        except ValueError:
            return cell
        return cell if array.dtype.hasobject else np.array(cell, self.dtype)


def array_columns(schema: Any) -> dict[str, ArrowArrays]:
    return {each.name: found for each in schema if (found := ArrowArrays.of(each.type))}
