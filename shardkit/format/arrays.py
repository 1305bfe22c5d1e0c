"""Arrays as `.npy` members: their names, and their bytes. Nothing here can load a pickle."""

import functools
import io
import math
import re
import tokenize
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

# NumPy has no bfloat16, so a record of this one field holds each value's bits.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
UNNAMED = "array"  # the name of the array in a member that is only `npy`

_LONGEST_HEADER = 10_000  # NumPy's own limit
_DAMAGE = (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError)
_TOO_DEEP = (RecursionError, MemoryError)  # as Python's parser calls it


def is_array_member(member: str) -> bool:
    return member == "npy" or member.endswith(".npy")


def member_for(name: str) -> str:
    """`Text Embeds` is stored as `text_embeds.npy`."""
    member = re.sub(r"[^\w.-]+", "_", name.lower())
    return member if is_array_member(member) else f"{member}.npy"


def find_member(name: str, members: Container[str]) -> str | None:
    """The one that holds the array of this name."""
    candidates = member_for(name), *["npy"] * (name == UNNAMED)
    return next((each for each in candidates if each in members), None)


def name_of(member: str) -> str:
    return UNNAMED if member == "npy" else member.removesuffix(".npy")


def holds_numbers(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype == BFLOAT16


def type_name(dtype: np.dtype) -> str:
    """Whatever its byte order. Text of any length is one type."""
    return "bfloat16" if dtype == BFLOAT16 else "text" if dtype.kind in "SU" else dtype.name


def outline(array: np.ndarray) -> str:
    return f"{type_name(array.dtype)}{list(array.shape)}"


def outlines(fields: Mapping[str, bytes]) -> dict[str, str]:
    """For people: the type and shape of each of a sample's arrays, or what is wrong with it."""
    found = {}
    for member in sorted(name for name, data in fields.items() if data and is_array_member(name)):
        try:
            found[name_of(member)] = outline(view_array(fields[member]))
        except ValueError as error:
            found[name_of(member)] = f"it {error}"
    return found


def to_numpy(value: Any) -> np.ndarray:
    """An array or a tensor in a type that can be stored, if it has one. Raises TypeError."""
    if np.ma.is_masked(value):
        raise TypeError("it is a masked array, whose mask would be lost: fill it")
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        if str(tensor.dtype) != "torch.bfloat16":
            return np.asarray(tensor)
        import torch

        return np.asarray(tensor.view(torch.int16)).view(BFLOAT16)
    array = np.asarray(value)
    return array.view(BFLOAT16) if array.dtype.kind == "V" and _is_bfloat16(array.dtype) else array


def for_numpy(array: np.ndarray) -> np.ndarray:
    """With bfloat16 as float32, which holds each value exactly."""
    if array.dtype != BFLOAT16:
        return array
    bits = array.view("<u2").astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def encode_array(array: np.ndarray) -> bytes:
    """As `np.save` writes it, but always by rows and little-endian."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return _header(array.dtype, array.shape) + array.tobytes()


def view_array(data: bytes | memoryview) -> np.ndarray:
    """It shares the bytes' memory, so no header can make it allocate. Raises ValueError."""
    if (end := _header_size(data)) > _LONGEST_HEADER:
        raise ValueError("is not a NumPy file")
    shape, dtype, order, size = _parse(bytes(data[:end]))
    if end + size > len(data):
        raise ValueError("is cut short")
    return np.ndarray(shape, dtype, data, end, None, order)


def view_rows(rows: np.ndarray) -> np.ndarray:
    """The arrays in the rows of N,size bytes, as a stack. Raises ValueError unless alike."""
    rows = np.ascontiguousarray(rows)
    first, end = view_array(rows[0].data), _header_size(rows[0].data)
    if not first.size or (rows[:, :end] != rows[0, :end]).any():
        raise ValueError("their headers differ")
    strides = rows.shape[1], *first.strides
    return np.ndarray((len(rows), *first.shape), first.dtype, rows, end, strides)


def own_copy(array: np.ndarray) -> np.ndarray:
    """In memory of its own, as NumPy can best hold it."""
    array = for_numpy(array)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _header_size(data: bytes | memoryview) -> int:
    start = 10 if data[6:7] == b"\1" else 12
    return start + int.from_bytes(data[8:start], "little")


def _is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16"  # that of ml_dtypes, which JAX uses


@functools.lru_cache(256)
def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    about = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file := io.BytesIO(), about)
    return file.getvalue()


@functools.lru_cache(1024)  # NumPy takes longer over a header than all else takes over a sample
def _parse(header: bytes) -> tuple[tuple[int, ...], np.dtype, Any, int]:
    """The shape, the type, the order and the size in bytes."""
    try:
        first = npy.read_magic(file := io.BytesIO(header)) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (*_DAMAGE, *_TOO_DEEP, OverflowError):
        raise ValueError("is not a NumPy file") from None
    if dtype.hasobject:
        raise ValueError("holds Python objects, and pickles are never loaded")
    sides = [max(side, 1) for side in shape]
    possible = len(shape) <= 32 and math.prod(sides) * dtype.itemsize in range(1, 2**40)
    if not possible or dtype.shape or any(type(side) is not int or side < 0 for side in shape):
        raise ValueError("has an impossible shape")
    return shape, dtype, "F" if fortran else "C", math.prod(shape) * dtype.itemsize
