"""`shardkit index`"""

import json
from typing import Annotated, Any

import typer

from shardkit.cli.shared import (
    JsonFlag,
    QuietFlag,
    StorageFlag,
    TimeoutFlag,
    show,
    storage_from_flags,
    with_flags,
)
from shardkit.format.manifest import SKIPPED_NAME
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress
from shardkit.storage.waiting import TIMEOUT
from shardkit.text import byte_size, counted

_SHARED = (
    "classes",
    "image_column",
    "label_column",
    "encoding",
    "max_errors",
    "workers",
    "ray_address",
)


@with_flags(_SHARED)
def index(
    source: Annotated[
        str,
        typer.Argument(metavar="TARS", help="A folder of tars, or a glob or braces within one."),
    ],
    *,
    output: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Put the index here, with links to the tars."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier index.")
    ] = False,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
    **given: Any,
) -> None:
    """Make existing WebDataset tars readable by Reader, without copying or changing them."""
    options = PackOptions(overwrite=overwrite, **given)
    storage = storage_from_flags(storage_options, timeout)
    result = index_tars(source, options, Progress(not quiet), output, storage)
    if as_json:
        print(json.dumps(result))
        return
    path = result["path"]
    show(
        f"Indexed {path}: {counted(result['samples'], 'sample')} in "
        f"{counted(result['shards'], 'shard')}, {byte_size(result['bytes'])}."
    )
    if result["skipped"]:
        show(f"Left out {counted(result['skipped'], 'bad sample')}: see {path}/{SKIPPED_NAME}")
