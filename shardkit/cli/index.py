"""`shardkit index`"""

import json
from typing import Annotated

import typer

from shardkit.cli.shared import JsonFlag, QuietFlag, StorageFlag, parse_storage_options, show
from shardkit.format.manifest import SKIPPED_NAME
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress
from shardkit.text import byte_size, counted


def index(
    source: Annotated[
        str,
        typer.Argument(metavar="TARS", help="A folder of tars, or a glob or braces within one."),
    ],
    output: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Put the index here, with links to the tars."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="FILE|DATASET", help="Class names in label order.")
    ] = None,
    image_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The member with the image.")
    ] = None,
    label_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The member or JSON key with the label, or none."),
    ] = None,
    max_errors: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Fail past this many bad samples.",
            show_default="100 or 1%, whichever is more",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Ray workers; 0 runs without Ray.", show_default="one per core"
        ),
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier index.")
    ] = False,
    storage_options: StorageFlag = None,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make existing WebDataset tars readable by Reader, without copying or changing them."""
    options = PackOptions(
        classes=classes,
        image_column=image_column,
        label_column=label_column,
        max_errors=max_errors,
        workers=workers,
        ray_address=ray_address,
        overwrite=overwrite,
    )
    storage = parse_storage_options(storage_options)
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
