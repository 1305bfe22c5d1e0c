"""What a sample's fields must be to be stored."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardkit.errors import DataError, ShardkitError
from shardkit.format.arrays import is_array_member, name_of, type_name, view_array
from shardkit.format.columns import json_object
from shardkit.imaging.convert import BadImage
from shardkit.packing.findings import WouldBeWrong
from shardkit.sources.array_values import is_metadata
from shardkit.sources.names import split_named
from shardkit.sources.text import decoded

MAX_FIELD_NAMES = 10_000  # the manifest lists them
MOST_RARE_PADDED = 8
# In `origin`, by the number of appends before: the fields that a sample has though it lacks them.
# Without an entry, those are all.
_PADDED = "padded_fields"
_TEXT_FIELDS = ("txt", "caption", "json")


def text_as_utf8(
    fields: Mapping[str, bytes], encoding: str | None, note: Callable[[str], None]
) -> dict[str, bytes]:
    """The fields that are text, without a byte-order mark. One that is not gets a `note`."""
    text = {}
    for name in (name for name in _TEXT_FIELDS if name in fields):
        try:
            text[name] = decoded(fields[name], encoding, name).encode()
        except ShardkitError:
            note(f"encoded {name}")
    return text


def array_types(fields: Mapping[str, bytes], has_image: bool = False) -> dict[str, str]:
    """By member, of the arrays that must keep their type. Raises BadImage for one that is none.

    Beside an image, a few numbers may be whole in one sample and not in the next, as in `json`.
    """
    types = {}
    for member, data in fields.items():
        try:
            array = view_array(data) if data and is_array_member(member) else None
        except ValueError as error:
            raise BadImage(f"its {member} {error}") from None
        if array is not None and array.size and not (has_image and is_metadata(array)):
            types[member] = type_name(array.dtype)
    return types


def check_array_types(*found: Mapping[str, Mapping[str, str]]) -> None:
    """Each has, by member and type, a sample that has that type. A batch can have only one."""
    for member in sorted(found[0]):
        kinds = {kind: name for each in found for kind, name in each.get(member, {}).items()}
        if len(kinds) > 1:
            listed = " and ".join(f"{kinds[kind]} in {kind}" for kind in sorted(kinds))
            raise WouldBeWrong(
                f"The array {name_of(member)!r} has several types: {listed}. Give it one type in "
                "all samples."
            )


def with_padding(
    origin: Mapping[str, Any],
    appends: int,
    names: Collection[str],
    counts: Mapping[str, int],
    samples: int,
) -> dict[str, Any]:
    """`origin`, with the fields to pad in so many new `samples`, if not all.

    Other libraries want the same members in every sample. Many rare fields would multiply the
    dataset's size that way.
    """
    common = sorted(name for name in names if 2 * counts.get(name, 0) >= samples)
    if len(names) - len(common) <= MOST_RARE_PADDED:
        return dict(origin)
    return {**origin, _PADDED: {**origin.get(_PADDED, {}), str(appends): common}}


def padded_fields(origin: Mapping[str, Any], appends: int, names: list[str]) -> list[str]:
    try:
        return list(map(str, origin.get(_PADDED, {}).get(str(appends), names)))
    except (AttributeError, TypeError):
        raise DataError(
            f"The dataset's {_PADDED!r} is impossible. Pack again with --overwrite."
        ) from None


def splits_named(fields: Mapping[str, bytes]) -> set[str]:
    """Under `split` in the `json` field, where no listing of the source could see it."""
    data = fields.get("json", b"")
    value = json_object(data).get("split") if b'"split"' in data else None
    return {split} if isinstance(value, str) and (split := split_named(value)) else set()


def check_one_split(splits: Collection[str]) -> None:
    if len(splits) > 1:
        raise ShardkitError(
            f"The samples say under 'split' that they are of {' and '.join(sorted(splits))}. "
            "Pack each split's samples by themselves. Or pass --split-column none to pack all "
            "together, and select by dataset.column('split')."
        )


def check_field_names(names: Collection[str]) -> None:
    if len(names) > MAX_FIELD_NAMES:
        raise ShardkitError(
            f"The samples have more than {MAX_FIELD_NAMES:,} fields of different names, such as "
            f"{min(names)!r} and {max(names)!r}. Name a field alike in all samples: in a tar, its "
            "name is what follows the first dot."
        )
