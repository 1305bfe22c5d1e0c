"""`shardkit bench-io`"""

import contextlib
import json
import sys
from typing import Annotated

import typer

from shardkit.bench.recipes.standard import STANDARD
from shardkit.cli.shared import JsonFlag, StorageFlag, TimeoutFlag, storage_from_flags
from shardkit.errors import UsageError
from shardkit.imaging.picture_file import PictureFile
from shardkit.option import parse_bytes
from shardkit.storage.waiting import TIMEOUT


def bench_io(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Folders of images and packed datasets.")
    ],
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"Also time an augmentation: {', '.join(STANDARD)}, or your own pipeline as "
            "FILE.py:NAME or MODULE:NAME.",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(metavar="N", help="The longest that each main probe runs.")
    ] = 10,
    ranks: Annotated[int, typer.Option(metavar="N", help="Readers that share the storage.")] = 1,
    epochs: Annotated[
        int, typer.Option(metavar="N", help="Also run whole epochs, and watch for a stall.")
    ] = 0,
    target: Annotated[
        float | None, typer.Option(metavar="N", help="The images/s that training needs.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Act as if the page cache held only this, such as 64GB."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw throughput and memory over time.")
    ] = None,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Find out whether the disk, decoding or augmentation will hold training back."""
    from shardkit.bench import report
    from shardkit.bench.findings import BenchOptions
    from shardkit.bench.probe import measure

    room = None if memory is None else parse_bytes(memory)
    if memory is not None and (room or 0) < 1000:
        raise UsageError(f"--memory must be a size with its unit, such as 64GB, not {memory!r}.")
    options = BenchOptions(seconds, ranks, epochs, target, room, recipe)
    chart = None if plot is None else PictureFile("--plot", plot, (".png", ".svg", ".pdf", ".jpg"))
    with contextlib.redirect_stdout(sys.stderr):  # a recipe's own code may print
        results = measure(
            paths, options, storage_from_flags(storage_options, timeout), progress=True
        )
    if as_json:
        print(json.dumps(report.as_dict(results)))
    else:
        print(report.as_text(results))
    if chart:
        from shardkit.bench.chart import draw

        chart.write(draw(results).savefig)
