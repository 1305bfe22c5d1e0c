"""`shardkit info`"""

import json
import statistics
from collections.abc import Iterator
from operator import itemgetter
from typing import Annotated, Any

import typer

from shardkit.cli.shared import (
    JsonFlag,
    StorageFlag,
    TimeoutFlag,
    show,
    storage_from_flags,
)
from shardkit.errors import UsageError
from shardkit.format.index import index_in
from shardkit.format.manifest import SKIPPED_NAME, Pixels
from shardkit.format.paired import Paired
from shardkit.imaging.drawing import SHEET_SUFFIXES
from shardkit.imaging.picture_file import PictureFile
from shardkit.inspection.contact_sheet import contact_sheet
from shardkit.inspection.splits import find_splits
from shardkit.inspection.summary import summarise
from shardkit.option import flag
from shardkit.reading.dataset import Dataset, index_of
from shardkit.storage import open_store
from shardkit.storage.waiting import TIMEOUT
from shardkit.text import byte_size, columns, counted, lines

_CLASSES_SHOWN = 12
_BAR = 24


def info(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A dataset, or a folder of splits.")
    ],
    preview: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Draw a contact sheet: labels, masks, twins, boxes."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Count all samples, even past ten million.")
    ] = False,
    storage_options: StorageFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Show what a dataset holds: samples, classes, image sizes, shards and pack options."""
    sheet = None if preview is None else PictureFile("--preview", preview, SHEET_SUFFIXES)
    options = storage_from_flags(storage_options, timeout)
    root = open_store(dataset, options)
    if splits := find_splits(root):
        if sheet:
            raise UsageError(f"--preview draws one split. Name it: {root.describe(splits[0])}.")
        found = {name: summarise(index_in(root.child(name)), exact) for name in splits}
        if as_json:
            print(json.dumps({"path": root.location, "splits": found}))
        else:
            print("\n\n".join(lines(*columns(list(_rows(each)))) for each in found.values()))
        return
    opened = Dataset(dataset, storage_options=options)
    summary = summarise(index_of(opened), exact)
    if as_json:
        print(json.dumps(summary))
    else:
        show(*columns(list(_rows(summary))))
    if sheet:
        sheet.write(contact_sheet(opened).save)


def _rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Dataset", summary["path"]
    order = "shuffled" if summary["shuffled"] else "not shuffled"
    yield "Samples", f"{summary['samples']:,}, {order}"
    if added := summary["appends"]:
        last = f", {added[-1]:,} in the last" * (len(added) > 1)
        yield "", f"{sum(added):,} of them came in {counted(len(added), 'append')}{last}"
    if summary["counted"] < summary["samples"]:
        yield "", f"Counts and medians are of {summary['counted']:,} of them: --exact takes all."
    mean = byte_size(summary["mean_image_bytes"])
    yield "Images", f"{_sizes(summary)}; {mean} on average" if summary["images"] else "none"
    if summary["images"] and (size := summary["training_size"]):
        yield "", f"sized for evaluation: the training split has a short side of up to {size:,}"
    if pixels := summary["pixels"]:
        yield "Pixels", f"native: {Pixels(**pixels)}"
    if arrays := summary["arrays"]:
        listed = ", ".join(f"{name} {outline or ''}".strip() for name, outline in arrays.items())
        yield "Arrays", f"{listed}, in the first sample"
    yield "Fields", ", ".join(summary["fields"])
    sizes = [shard["bytes"] for shard in summary["shards"]]
    each = f", {_span(byte_size(min(sizes)), byte_size(max(sizes)))} each" * (len(sizes) > 1)
    yield "Shards", f"{len(sizes):,}, {byte_size(summary['bytes'])} in all{each}"
    if summary["options"]:
        yield "Options", " ".join(filter(None, map(_flag, summary["options"].items())))
    yield from _classes(summary)
    if summary["masks"]:
        yield "Masks", "one for each image, at its stored size"
    for each in summary["paired"]:
        yield "Paired", f"{each['name']}: {Paired(**each)}"
    if summary["boxes"]:
        names = summary["box_classes"]
        shown = [f"{label} {name[:40]}" for label, name in enumerate(names[:_CLASSES_SHOWN])]
        listed = ", ".join(shown + ["..."] * (len(names) > len(shown)))
        yield (
            "Boxes",
            f"of {counted(len(names), 'class', 'classes')}: {listed}"
            if names
            else "their labels have no names",
        )
    skipped = summary["skipped"]
    yield "Skipped", f"{counted(skipped, 'file')}, listed in {SKIPPED_NAME}" if skipped else "none"
    for skip in summary["skipped_examples"][:5]:
        yield "", f"  {skip['name']}: {skip['reason']}"


def _sizes(summary: dict[str, Any]) -> str:
    width, height = summary["width"], summary["height"]
    if (width["min"], height["min"]) == (width["max"], height["max"]):
        return f"all {width['min']} x {height['min']}"
    return ", ".join(
        f"{_span(side['min'], side['max'])} {name} (median {side['median']})"
        for name, side in (("wide", width), ("high", height))
    )


def _classes(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    labels = summary["labels"]
    if not labels:
        yield "Classes", "none: the samples have no labels"
        return
    counts = [label["samples"] for label in labels]
    balance = f"samples in each: {_span(f'{min(counts):,}', f'{max(counts):,}')}"
    if min(counts) < max(counts):
        balance += f" (median {statistics.median_low(counts):,})"
    if empty := counts.count(0):
        balance += f"; {empty:,} empty"
    if summary["unlabelled"]:
        balance += f"; {counted(summary['unlabelled'], 'sample')} without a label"
    yield "Classes", f"{len(labels):,}; {balance}"
    hidden, half = len(labels) - _CLASSES_SHOWN, _CLASSES_SHOWN // 2
    if hidden > 0:  # the largest and the smallest
        labels = sorted(labels, key=lambda label: -label["samples"])
        labels = labels[:half] + labels[-half:]
    table = [
        [str(label), (name or "")[:40], f"{samples:,}", _bar(samples, max(counts))]
        for label, name, samples in map(itemgetter("label", "name", "samples"), labels)
    ]
    rows = columns(table, right=(0, 2))
    if hidden > 0:
        rows.insert(half, f"... {hidden:,} more, which --json lists")
    yield from (("", f"  {line}") for line in rows)


def _bar(count: int, most: int) -> str:
    return "#" * -(-_BAR * count // max(most, 1))


def _span(low: object, high: object) -> str:
    return str(low) if low == high else f"{low} to {high}"


def _flag(option: tuple[str, Any]) -> str:
    name, value = option
    if isinstance(value, bool):
        return "" if value else flag(f"no_{name}")
    return "" if value is None else f"{flag(name)} {value}"
