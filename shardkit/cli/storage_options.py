"""`--storage-options`, for every command that takes a URL."""

import json
from typing import Annotated, Any

import typer

from shardkit.errors import UsageError

StorageFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-options",
        metavar="KEY=VALUE|JSON",
        help="For a URL: fsspec's options, such as anon=true. May be repeated.",
    ),
]
_ALWAYS_TEXT = ("key", "secret", "token", "password", "username", "profile", "project")


def parse_storage_options(flags: list[str] | None) -> dict[str, Any]:
    """No message quotes a value, which may be a secret."""
    options: dict[str, Any] = {}
    for flag in flags or ():
        key, equals, value = flag.partition("=")
        if isinstance(whole := _value(flag), dict):
            options |= whole
        elif equals and key.isidentifier():
            options[key] = value if key in _ALWAYS_TEXT else _value(value)
        else:
            raise UsageError("--storage-options takes KEY=VALUE, or a JSON object.")
    return options


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
