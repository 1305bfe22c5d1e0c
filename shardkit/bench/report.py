"""Findings and their verdicts, as a table and as JSON.

The JSON is public. An MB is 10**6 bytes. Of an entry's keys, these need explaining:

images_per_s, mb_per_s   cold reads as training makes them, for all ranks together
cold                     whether the system confirmed that the bytes came from storage
count                    how `images` was found: "exact", "estimate" or "at least"
seek_share               the share of the storage's time that is spent getting to the data
reads                    by probe. A folder has `random` (as ImageFolder reads), `workers` (the same
                         on every core) and `in_order` (by inode). A dataset has `reader`,
                         `scattered` (shuffle="full") and `webdataset`. `seeks` is 4 kB at random.
decode_images_per_s      by device, from memory to the bare crop
recipe.native            whether no Python code ran on the pictures
timeline                 its iowait (0 to 1) and page cache are the whole machine's
"""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from shardkit.bench.findings import Findings, Measurement
from shardkit.bench.judge import Verdict, judge, judge_epochs
from shardkit.text import byte_size, columns, counted, duration, figure, printable

_WIDTH = 96


def as_dict(results: Sequence[Findings]) -> dict[str, Any]:
    return {
        "options": dataclasses.asdict(results[0].options),
        "results": [_entry(found, judge(found, results)) for found in results],
    }


def _entry(found: Findings, verdict: Verdict) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "path": found.path,
        "kind": found.kind,
        "images_per_s": found.storage.images_per_s,
        "mb_per_s": found.storage.mb_per_s,
        "latency_ms": found.storage.latency_ms(),
        "cold": found.cold,
        "images": found.images,
        "count": found.count,
        "bytes": found.bytes,
        "cache_room_bytes": found.cache_room,
        "seek_share": found.seek_share,
        "reads": {key: _probe_entry(probe) for key, probe in found.reads.items()},
        "decode_images_per_s": _by_device(found.decoding),
        "recipe": None,
        "packed_estimate": None,
        "epochs": None,
        "verdict": dataclasses.asdict(verdict),
        "notes": found.notes,
        "timeline": found.storage.timeline.steps(),
    }
    if recipe := found.recipe:
        entry["recipe"] = {
            "views": recipe.views,
            "native": recipe.native,
            "images_per_s": _by_device(recipe.decoding),
            "augmentation_share": found.augmentation_share,
        }
    if packed := found.packed:
        entry["packed_estimate"] = {
            **dataclasses.asdict(packed),
            "images_per_s": packed.images_per_s,
        }
    if found.epochs and (run := judge_epochs(found)):
        entry["epochs"] = {
            "stall": run.stall,
            "growing_memory": run.growing_memory,
            "memory_growth_mb": run.memory_growth_mb,
            "each": [dataclasses.asdict(epoch) for epoch in run.each],
            "timeline": found.epochs.timeline.steps(),
        }
    return entry


def _by_device(decoding: dict[str, Measurement]) -> dict[str, float]:
    return {device: each.images_per_s for device, each in decoding.items()}


def _probe_entry(probe: Measurement) -> dict[str, Any]:
    names = ("readers", "seconds", "bytes", "images_per_s", "mb_per_s", "reads_per_s")
    return {
        "started_at": probe.timeline.started_at,
        **{name: getattr(probe, name) for name in names},
        "latency_ms": probe.latency_ms(),
        "iowait": probe.timeline.iowait(),
    }


def as_text(results: Sequence[Findings]) -> str:
    """All tables, and then all verdicts."""
    lines: list[str] = []
    for found in results:
        lines += [printable(_heading(found)), ""]
        for table in _tables(found):
            lines += [f"  {line}".rstrip() for line in columns(table, right=range(1, 9))] + [""]
        for note in found.notes:
            lines += [*_wrapped(f"Note: {note}"), ""]
    for found in results:
        verdict = judge(found, results)
        lines.append(printable(f"Verdict on {found.path}"))
        for sentence in verdict.text:
            lines += _wrapped(sentence)
        lines += [printable(f"  Next: {verdict.next_command}"), ""]
    if len(results) == 2 and {found.kind for found in results} == {"folder", "dataset"}:
        rates = {found.kind: found.fastest_images_per_s for found in results}
        ratio = figure(rates["dataset"] / rates["folder"])
        lines.append(f"From storage, the shards give {ratio} times the folder's images/s.")
    return "\n".join(lines).rstrip()


def _heading(found: Findings) -> str:
    images, size = counted(found.images, "image"), byte_size(found.bytes)
    if found.kind == "dataset":
        return f"{found.path}: a packed dataset of {images}, {size}"
    if found.count == "exact":
        return f"{found.path}: a folder of {images}, about {size}"
    about = "about" if found.count == "estimate" else found.count
    return f"{found.path}: a folder of {about} {images} and {size}, judging by a part of it"


def _tables(found: Findings) -> Iterator[list[list[str]]]:
    title = "Storage, cold cache" if found.cold else "Storage, see the note"
    latency = ["p50 ms", "p90 ms", "p99 ms"] if found.kind == "folder" else []
    rows = [[title, "readers", "images/s", "MB/s", "iowait", *latency]]
    for key, probe in found.reads.items():
        if key != "seeks":
            iowait, times = probe.timeline.iowait(), probe.latency_ms()
            rates = [str(probe.readers), figure(probe.images_per_s), figure(probe.mb_per_s)]
            percentiles = [figure(times[name[:3]]) if times else "" for name in latency]
            rows.append(
                [probe.name, *rates, "" if iowait is None else f"{iowait:.0%}", *percentiles]
            )
    blank = [""] * (2 + len(latency))
    sections = {"Decoding, from memory": found.decoding}
    if recipe := found.recipe:
        views = f", {recipe.views} views" * (recipe.views > 1)
        sections = {
            "Decoding to a bare crop": found.decoding,
            f"Decoding with the recipe{views}": recipe.decoding,
        }
    for title, decoding in sections.items():
        rows += [["", "", "", *blank], [title, "", "images/s", *blank]]
        rows += [[each.name, "", figure(each.images_per_s), *blank] for each in decoding.values()]
    yield rows
    if run := judge_epochs(found):
        rows = [["Epoch", "time", "images/s", "first half", "last tenth", "memory", ""]]
        for number, epoch in enumerate(run.each, 1):
            pace = epoch.images_per_s, epoch.start_images_per_s, epoch.end_images_per_s
            memory, flag = byte_size(epoch.process_mb * 1e6), "stall" * epoch.stall
            rows.append([str(number), duration(epoch.seconds), *map(figure, pace), memory, flag])
        yield rows


def _wrapped(sentence: str) -> list[str]:
    return textwrap.wrap(
        printable(sentence),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
