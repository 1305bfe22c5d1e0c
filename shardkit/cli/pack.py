"""`shardkit pack`"""

import json
import sys
from collections.abc import Iterator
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
from shardkit.packing import pack as packing
from shardkit.packing.options import OPTIONS
from shardkit.storage.waiting import TIMEOUT
from shardkit.text import byte_size, counted


@with_flags(OPTIONS)
def pack(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A folder, archive, list, WebDataset, parquet, Arrow, TFRecord, RecordIO, LMDB or "
            "array, "
            "by its path or URL.",
        ),
    ],
    dest: Annotated[
        str, typer.Argument(metavar="DEST", help="A new or empty folder, s3:// or gs://.")
    ],
    *,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Read options from a .toml, .yaml or .json file."),
    ] = None,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Resize and shuffle a source of images into tar shards. Run it again to carry on."""
    options["storage_options"] = storage_from_flags(storage_options, timeout)
    try:
        result = packing.pack(source, dest, config=config, progress=not quiet, **options)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from the finished work.", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(result.as_dict()))
        return
    if result.preview:
        show(*str(result.preview).split("\n"), "", "This was a dry run: nothing was written.")
    for dataset in result.datasets:
        show(*_summary(dataset))
    made = [d.samples if d.status == "packed" else d.added for d in result.datasets]
    if new := sum(made) - sum(dataset.resumed for dataset in result.datasets):
        how = f"on {counted(result.workers, 'Ray worker')}" if result.workers else "without Ray"
        rate = new / max(result.seconds, 0.01)
        show(f"Took {result.seconds:,.1f} s {how}: {rate:,.0f} {_noun(result.datasets[0])}s/s.")


def _noun(dataset: packing.PackedDataset) -> str:
    return "image" if dataset.has_images else "sample"


def _summary(dataset: packing.PackedDataset) -> Iterator[str]:
    if dataset.status == "repaired":
        yield f"Repaired {dataset.path}: rebuilt {', '.join(dataset.repaired)}."
        return
    if dataset.status == "sound":
        yield f"{dataset.path} is sound: there is nothing to repair."
        return
    classes = f" of {counted(dataset.classes, 'class', 'classes')}" if dataset.classes else ""
    contents = (
        f"{counted(dataset.samples, _noun(dataset))}{classes} in "
        f"{counted(dataset.shards, 'shard')}, {byte_size(dataset.bytes)}"
    )
    lead = {
        "packed": f"Packed {dataset.path}:",
        "appended": f"Added {counted(dataset.added, _noun(dataset))} to {dataset.path}, "
        "which now has",
        "nothing new": f"There is nothing to add to {dataset.path}:",
    }
    yield f"{lead.get(dataset.status, f'{dataset.path} is already packed:')} {contents}."
    if dataset.reencoded:
        yield (
            f"Encoded {counted(dataset.reencoded, 'picture')} anew at full size, with no visible "
            "loss. Only --format png keeps the very pixels of a lossless file, or of a JPEG that "
            "is CMYK, turned by EXIF or flawed."
        )
    if dataset.skipped:
        yield (
            f"Skipped {counted(dataset.skipped - dataset.left_out, 'bad file')} and left out "
            f"{counted(dataset.left_out, 'other file')}: see {dataset.path}/{SKIPPED_NAME}"
        )
