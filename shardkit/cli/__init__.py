"""The `shardkit` command: a thin file for each subcommand."""

import io
import sys
import warnings

import typer
from tqdm import tqdm

from shardkit.cli.bench_io import bench_io
from shardkit.cli.export import export
from shardkit.cli.index import index
from shardkit.cli.info import info
from shardkit.cli.pack import pack
from shardkit.cli.shared import DiscreetCommand
from shardkit.cli.verify import verify
from shardkit.errors import ShardkitError, UsageError
from shardkit.text import lines

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in pack, bench_io, info, verify, index, export:
    app.command(cls=DiscreetCommand)(_command)


@app.callback()
def _shardkit() -> None:
    """Pack image datasets into sequential tar shards, and see what the disk is doing."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="shardkit")
    except (ShardkitError, OSError) as error:
        _complain("Error", error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _complain("Error", "There is not enough memory.")
        sys.exit(1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _complain("Warning", message)


def _complain(level: str, message: object) -> None:
    """Other libraries' messages come unescaped."""
    tqdm.write(lines(*f"{level}: {message}".split("\n")), sys.stderr)
