"""What several commands share: flags, their checks, and printing."""

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardkit.errors import UsageError
from shardkit.option import Option, PlacesOption, SwitchOption, flag
from shardkit.packing.options import OPTIONS
from shardkit.storage.waiting import TIMEOUT, with_timeout
from shardkit.text import counted, lines

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
QuietFlag = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
StorageFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-options",
        metavar="KEY=VALUE|JSON",
        help="Settings for a URL, such as anon=true. May be repeated.",
    ),
]
TimeoutFlag = Annotated[
    float,
    typer.Option(
        metavar="SECONDS",
        help="Give up on a read from a server that takes longer.",
        show_default=f"{TIMEOUT:g}",
    ),
]
_ALWAYS_TEXT = ("key", "secret", "token", "password", "username", "profile", "project")


class DiscreetCommand(TyperCommand):
    """It does not quote a stray argument, which may be a storage option that lacks its flag."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, args):
            ctx.fail(
                f"Got {counted(len(extra), 'extra argument')}. Quote a pattern or a path with "
                "spaces, and repeat --storage-options for each KEY=VALUE."
            )
        return extra


def with_flags(names: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Have a command take these options of `pack` in its `**options`, before its own flags."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        declared = [_flag(OPTIONS[name]) for name in names]
        parameters = sorted([*declared, *own], key=lambda each: each.kind)
        command.__signature__ = inspect.Signature(parameters)
        return command

    return decorate


def _flag(option: Option[Any, Any]) -> inspect.Parameter:
    """It defaults to None, so that a config file's value, or a dataset's own, can stand."""
    names = flag(option.name)
    if isinstance(option, SwitchOption) and option.has_negative:
        names += f"/{flag('no_' + option.name)}"
    declaration = typer.Option(
        names,
        metavar=option.metavar or None,
        help=option.help,
        show_default=option.shown not in ("none", "off") and option.shown,
        rich_help_panel=option.group,
    )
    kind: Any = option.accepts if option.accepts in (int, bool) else str
    kind = list[str] if isinstance(option, PlacesOption) else kind
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def show(*report: str) -> None:
    """Print a result's lines, with the names in them escaped."""
    print(lines(*report))


def storage_from_flags(flags: list[str] | None, timeout: float) -> dict[str, Any]:
    return dict(with_timeout(parse_storage_options(flags), timeout))


def parse_storage_options(flags: list[str] | None) -> dict[str, Any]:
    """No message quotes a value, which may be a secret."""
    options: dict[str, Any] = {}
    for text in flags or ():
        key, equals, value = text.partition("=")
        if isinstance(whole := _value(text), dict):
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
