"""What some samples hold under some members' names: as stored, or as `with_fields` gave it."""

from collections.abc import Sequence
from typing import Any

from shardkit.format import tar
from shardkit.reading.composition import Composition
from shardkit.reading.decode.interface import BadSample, Encoded
from shardkit.reading.decode.pool import check_checksum


def member_values(
    source: Composition, part: Encoded, wanted: Sequence[Sequence[str]]
) -> list[list[Any]]:
    """For each of the `wanted`, which may be any of a few members, each sample's value.

    That is a view of the part's buffer, empty if the sample lacks it; or given bytes or an array.
    """
    places = {member: place for place, members in enumerate(wanted) for member in members}
    try:
        starts, sizes = tar.locate(part.buffer, part.tasks["start"], part.tasks["size"], places)
    except tar.DamagedSpan as error:
        check_checksum(part, error.row)
        raise BadSample(int(part.indices[error.row]), "its tar headers are damaged") from None
    data, found = part.buffer.data, []
    for members in wanted:
        place = places[members[0]]
        spans = zip(starts[place].tolist(), (starts[place] + sizes[place]).tolist(), strict=True)
        values: list[Any] = [data[start:stop] for start, stop in spans]
        for row, value in source.given_values(members, part.indices):
            values[row] = b"" if value is None else value
        found.append(values)
    return found
