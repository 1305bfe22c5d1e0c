"""Write the table of options in docs/packing.md from the flags of `shardkit pack`."""

import re
from pathlib import Path
from typing import Any

import typer

from shardkit.cli import app

PAGE = Path(__file__).parents[1] / "docs/packing.md"
HEAD = "| Flag | Default | Meaning |\n|---|---|---|\n"


def row(flag: Any) -> str:
    names = [f"{name} {flag.metavar or ''}".strip() for name in flag.opts + flag.secondary_opts]
    default = flag.show_default if isinstance(flag.show_default, str) else None
    cells = ", ".join(f"`{name}`" for name in names), default or ("off" if flag.is_flag else "none")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (*cells, flag.help)) + " |\n"


def with_table(page: str) -> str:
    command: Any = typer.main.get_command(app)
    flags = [each for each in command.commands["pack"].params if each.param_type_name == "option"]
    table = HEAD + "".join(map(row, flags))
    before, after = re.split(re.escape(HEAD) + r"(?:\|.*\n)*", page)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
