"""What a sample's fields must be to be stored."""

from collections.abc import Collection, Mapping

from shardkit.errors import ShardkitError
from shardkit.sources.names import split_named
from shardkit.sources.rules.members import json_object
from shardkit.sources.text import decoded

MAX_FIELD_NAMES = 256  # every sample gets a member for each, so they multiply
_TEXT_FIELDS = ("txt", "caption", "json")


def text_as_utf8(fields: Mapping[str, bytes], encoding: str | None, name: str) -> dict[str, bytes]:
    """The fields that are text, without a byte-order mark."""
    return {
        field: decoded(fields[field], encoding, f"The {field} of {name}").encode()
        for field in _TEXT_FIELDS
        if field in fields
    }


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
            f"The samples have more than {MAX_FIELD_NAMES} fields of different names, such as "
            f"{min(names)!r} and {max(names)!r}, and each sample would get them all. Name a field "
            "alike in all samples: in a tar, its name is what follows the first dot."
        )
