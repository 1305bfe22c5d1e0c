"""What some samples hold under some members' names: as stored, or as `with_fields` gave it."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.format import tar
from shardkit.format.arrays import encode_array, view_array, view_rows
from shardkit.reading.contents.composition import Composition
from shardkit.reading.contents.given import Value
from shardkit.reading.decode.interface import BadSample, Encoded
from shardkit.reading.decode.pool import check_checksum

_LARGEST_GATHERED = 40_000  # bytes; beyond this, one more copy costs more than Python does


@dataclass(frozen=True)
class MemberValues:
    """One member of each of a part's samples. Where a sample lacks it, its size is 0."""

    part: Encoded
    starts: np.ndarray  # in the part's buffer
    sizes: np.ndarray
    given: dict[int, Value]  # by row

    def as_bytes(self) -> list[bytes]:
        if not self.given:
            return list(map(memoryview.tobytes, self._values()))
        return [encode_array(v) if isinstance(v, np.ndarray) else bytes(v) for v in self._values()]

    def as_arrays(self, name: str) -> np.ndarray | list[np.ndarray]:
        """A stack or a list, which may lie in the part's buffer. Raises BadSample."""
        size = int(self.sizes[0])
        if not self.given and 0 < size <= _LARGEST_GATHERED and (self.sizes == size).all():
            rows = np.lib.stride_tricks.sliding_window_view(self.part.buffer, size)[self.starts]
            with contextlib.suppress(ValueError):
                return view_rows(rows)
        return [self._array(value, name, row) for row, value in enumerate(self._values())]

    def _values(self) -> list[Any]:
        data, stops = self.part.buffer.data, self.starts + self.sizes
        spans = zip(self.starts.tolist(), stops.tolist(), strict=True)
        values: list[Any] = [data[start:stop] for start, stop in spans]
        for row, value in self.given.items():
            values[row] = b"" if value is None else value
        return values

    def _array(self, value: Any, name: str, row: int) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value
        try:
            if not value:
                raise ValueError("is missing")
            return view_array(value)
        except ValueError as error:
            check_checksum(self.part, row)  # the likelier cause
            raise BadSample(int(self.part.indices[row]), f"its array {name!r} {error}") from None


def with_places(samples: Encoded, members: Collection[str]) -> Encoded:
    """For thousands of samples at once, which hides NumPy's cost per call."""
    if not members:
        return samples
    tasks = samples.tasks
    return replace(
        samples, places=tar.locate(samples.buffer, tasks["start"], tasks["size"], members)
    )


def find_values(source: Composition, part: Encoded, members: Sequence[str]) -> MemberValues:
    """Of whichever of the members each sample has. Raises BadSample."""
    places = part.places[members[0]]
    for other in members[1:]:
        places = np.where(places[1] > 0, places, part.places[other])
    if places[1, row := int(places[1].argmin())] < 0:
        check_checksum(part, row)
        raise BadSample(int(part.indices[row]), "its tar headers are damaged")
    return MemberValues(
        part, places[0], places[1], dict(source.given_values(members, part.indices))
    )
