"""`shardkit verify`"""

import dataclasses
import json
import shlex
from collections.abc import Iterator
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
from shardkit.format.checking import Verification
from shardkit.format.manifest import MANIFEST_NAME
from shardkit.inspection import verify as verifying
from shardkit.inspection.splits import find_splits
from shardkit.storage import open_store
from shardkit.storage.waiting import TIMEOUT
from shardkit.text import byte_size, counted

_LINES_PER_FILE = 50


def verify(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A dataset, or a folder of splits.")
    ],
    decode: Annotated[
        bool, typer.Option("--decode", help="Decode every image, mask, twin and list of boxes too.")
    ] = False,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    quiet: QuietFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every byte of a dataset, and name what is damaged."""
    root = open_store(dataset, storage_from_flags(storage_options, timeout))
    results = {}
    for split in find_splits(root) or [""]:
        results[split] = verifying.verify(
            root.child(split), decode, not quiet, expected=bool(split)
        )
        if not as_json:
            show(*_lines(results[split]))
    ok = all(each.ok for each in results.values())
    if as_json:
        found = {
            name: {"ok": each.ok, **dataclasses.asdict(each)} for name, each in results.items()
        }
        print(json.dumps(found.get("") or {"ok": ok, "path": root.location, "splits": found}))
    if not ok:
        raise typer.Exit(1)


def _lines(result: Verification) -> Iterator[str]:
    if result.ok:
        yield (
            f"{result.path} is sound: {counted(result.samples, 'sample')} in "
            f"{counted(result.shards, 'shard')}, {byte_size(result.bytes)}"
            + (", and every image decodes." if result.decoded else ".")
        )
        return
    if result.damaged[0].name == MANIFEST_NAME:
        yield from result.damaged[0].causes
        return
    for file in result.damaged:
        yield from (f"{file.name}: {cause}" for cause in file.causes[:_LINES_PER_FILE])
        for sample in file.samples[:_LINES_PER_FILE]:
            name = "" if sample.key is None else f" ({sample.key})"
            yield f"{file.name}: sample {sample.index}{name}: {sample.cause}"
        if more := sum(len(each[_LINES_PER_FILE:]) for each in (file.causes, file.samples)):
            yield f"{file.name}: and {more:,} more, which --json lists"
    samples = sum(len(file.samples) for file in result.damaged)
    yield (
        f"{result.path} is damaged: {counted(len(result.damaged), 'file')}"
        + (f", with {samples:,} of its {counted(result.samples, 'sample')}." if samples else ".")
    )
    if result.unchecked:
        yield f"Without the index, {counted(result.unchecked, 'sample')} could not be checked."
    if result.undecodable:
        yield "What does not decode was stored that way: mend the source, and pack again."
    if samples > result.undecodable or any(file.causes for file in result.damaged):
        if result.packed:
            command = f"shardkit pack SOURCE {shlex.quote(_destination(result))} --repair"
            how = "with the options of the first pack"
            how = "with the source that those samples came from" if result.appends else how
            yield f"To rebuild, run this {how}: {command}"
        else:
            yield "Restore those files from a copy."


def _destination(result: Verification) -> str:
    """A split is repaired through the folder that holds all splits."""
    return result.path.removesuffix(f"/{result.split}") if result.split else result.path
