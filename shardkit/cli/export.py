"""`shardkit export`"""

import json
from typing import Annotated

import typer

from shardkit.cli.shared import (
    JsonFlag,
    QuietFlag,
    StorageFlag,
    TimeoutFlag,
    show,
    storage_from_flags,
)
from shardkit.inspection import export as exporting
from shardkit.progress import Progress
from shardkit.storage import open_store
from shardkit.storage.waiting import TIMEOUT
from shardkit.text import counted


def export(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A dataset, or a folder of splits.")
    ],
    readers: Annotated[
        str,
        typer.Option("--for", metavar="NAMES", help=f"Any of {', '.join(exporting.READERS)}."),
    ] = ",".join(exporting.DEFAULT_READERS),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace such files where they differ.")
    ] = False,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the index files that DALI, wids and open_clip want, beside the shards."""
    root = open_store(dataset, storage_from_flags(storage_options, timeout))
    names = [name.strip() for name in readers.split(",")]
    files = exporting.export(root, names, overwrite, Progress(not quiet))
    if as_json:
        print(json.dumps({"path": root.location, "files": files}))
        return
    lines = [name for name in files if not name.endswith(".idx")]
    if count := len(files) - len(lines):
        lines.append(f"{counted(count, '.idx file')} for DALI, beside the shards")
    show(f"Exported {root.location}:", *(f"  {line}" for line in lines))
