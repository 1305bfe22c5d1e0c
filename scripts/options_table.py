"""Write the manual's tables of options from their declarations.

A table stands between two marks, in any page under docs/:

    <!-- options of bench-io -->
    <!-- end of options -->

The first mark names a command, or `Reader`. To leave out flags that another table has, write
`<!-- options of info, without --json --timeout -->`.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from shardkit import Reader
from shardkit.cli import app

PAGES = sorted(Path(__file__).parents[1].glob("docs/*.md"))
MARKED = re.compile(
    r"^(<!-- options of (\S+?)(?:, without (.+))? -->\n)(?:\|.*\n|\n)*(<!-- end of options -->)",
    re.MULTILINE,
)
Row = tuple[str, str, str]


def flag_rows(command: str, without: list[str]) -> Iterator[Row]:
    group: Any = typer.main.get_command(app)
    yield "Flag", "Default", "Meaning"
    for flag in group.commands[command].params:
        if flag.param_type_name == "option" and flag.opts[0] not in without:
            value = f" {flag.metavar}" if flag.metavar else ""
            names = ", ".join(f"`{name}{value}`" for name in flag.opts + flag.secondary_opts)
            yield names, flag_default(flag), flag.help


def flag_default(flag: Any) -> str:
    if isinstance(flag.show_default, str):
        return flag.show_default
    if flag.is_flag:
        return "off"
    return "none" if flag.default is None else str(flag.default)


def reader_rows() -> Iterator[Row]:
    """A row for each entry of the docstring's Args, which may describe several arguments."""
    parameters = inspect.signature(Reader).parameters
    entries = inspect.cleandoc(Reader.__doc__ or "").partition("\nArgs:\n")[2]
    yield "Argument", "Default", "Meaning"
    for entry in re.split(r"\n(?=    \S)", entries):
        heading, meaning = " ".join(entry.split()).split(": ", 1)
        names = heading.split(", ")
        defaults = dict.fromkeys(argument_default(parameters[name]) for name in names)
        yield ", ".join(f"`{name}`" for name in names), ", ".join(defaults), meaning


def argument_default(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if value is parameter.empty:
        return "required"
    if parameter.name.endswith("_bytes"):
        return f"{value / 2**30:g} GiB" if value >= 2**30 else f"{value / 2**20:g} MiB"
    return f'`"{value}"`' if isinstance(value, str) else f"`{value}`"


def table(rows: Iterator[Row]) -> str:
    head, *body = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows)
    return f"| {head} |\n|---|---|---|\n" + "".join(f"| {line} |\n" for line in body)


def with_tables(page: str) -> str:
    def fill(found: re.Match[str]) -> str:
        start, name, without, end = found.groups("")
        rows = reader_rows() if name == "Reader" else flag_rows(name, without.split())
        return f"{start}\n{table(rows)}\n{end}"

    return MARKED.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
