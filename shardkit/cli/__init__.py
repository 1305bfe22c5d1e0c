"""The `shardkit` command: a thin file for each subcommand."""

import sys
import warnings

import typer

from shardkit.cli.bench_io import bench_io
from shardkit.cli.export import export
from shardkit.cli.index import index
from shardkit.cli.info import info
from shardkit.cli.pack import pack, show_warning
from shardkit.cli.verify import verify
from shardkit.errors import ShardkitError, UsageError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(pack)
app.command()(bench_io)
app.command()(info)
app.command()(verify)
app.command()(index)
app.command()(export)


@app.callback()
def _shardkit() -> None:
    """Pack image datasets into sequential tar shards, and see what the disk is doing."""


def main() -> None:
    warnings.showwarning = show_warning
    try:
        app(prog_name="shardkit")
    except ShardkitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
