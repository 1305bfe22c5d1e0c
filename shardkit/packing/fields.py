"""What a sample's fields must be to be stored."""

from collections.abc import Collection, Mapping

from shardkit.errors import ShardkitError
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


def check_field_names(names: Collection[str]) -> None:
    if len(names) > MAX_FIELD_NAMES:
        raise ShardkitError(
            f"The samples have more than {MAX_FIELD_NAMES} fields of different names, such as "
            f"{min(names)!r} and {max(names)!r}, and each sample would get them all. Name a field "
            "alike in all samples: in a tar, its name is what follows the first dot."
        )
