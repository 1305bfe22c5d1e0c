"""When a pack or an index gives up for too many bad files, and the list of them."""

import contextlib
import heapq
import json
from collections.abc import Collection, Iterable, Sequence

from shardkit.format.manifest import SKIPPED_NAME
from shardkit.format.record import NO_LABEL
from shardkit.sources import keys
from shardkit.sources.base import Skip
from shardkit.storage import Folder


def too_many_errors(
    bad: Collection[Skip], files: int, max_errors: int | None, *, midway: bool = False
) -> list[str]:
    """The lines of a message, if so many are bad out of `files`, which `midway` is a guess."""
    files = max(files, 2000) if midway else files
    limit = _default_limit(files) if max_errors is None else max_errors
    problem = f"{len(bad):,} files or samples are bad, and --max-errors allows {limit:,}."
    return [problem, *examples(bad)] if len(bad) > limit else []


def _default_limit(files: int) -> int:
    """5% up to 100 files, or else 1%, and at least one."""
    return max(files // 100, min(100, files // 20), 1)


def lost_classes(
    bad: Iterable[Skip], packed: Iterable[int | str], classes: Sequence[str]
) -> list[str]:
    """The lines of a message, if bad files have a label that no packed sample has."""

    def name(label: int | str) -> int | str:
        return classes[label] if isinstance(label, int) and 0 <= label < len(classes) else label

    kept, known = {NO_LABEL, None, *map(name, packed)}, set(classes)
    lost: dict[int | str | None, Skip] = {}
    for skip in in_order(bad):
        folder = skip.name.partition("/")[0]  # a file that is no image is given no label
        by_folder = folder if folder in known else None
        if (label := by_folder if skip.label is None else name(skip.label)) not in kept:
            lost.setdefault(label, skip)
    if not lost:
        return []
    more = f" and of {len(lost) - 1:,} more" * (len(lost) > 1)
    problem = f"Every sample of the class {next(iter(lost))!r}{more} is bad."
    return [problem, *examples(lost.values())]


def as_listed(skip: Skip, folder: keys.CommonFolder) -> Skip:
    """As skipped.jsonl has it: without this machine's paths."""
    return Skip(keys.key_of(skip.name, folder), keys.without_places(skip.reason), skip.error)


def write_skips(folder: Folder, skips: Iterable[Skip]) -> None:
    with folder.writing(SKIPPED_NAME) as file:
        for skip in skips:
            line = json.dumps({"name": skip.name, "reason": skip.reason, "error": skip.error})
            file.write(line.encode() + b"\n")


def read_skips(folder: Folder) -> list[Skip]:
    """The lines that can still be read."""
    skips = []
    with contextlib.suppress(FileNotFoundError):
        for line in folder.get(SKIPPED_NAME).splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                entry = json.loads(line)
                skips.append(Skip(str(entry["name"]), str(entry["reason"]), bool(entry["error"])))
    return skips


def in_order(skips: Iterable[Skip]) -> list[Skip]:
    return sorted(skips, key=_errors_first)


def examples(skips: Iterable[Skip]) -> list[str]:
    """Lines about the first few, for a message."""
    return [f"  {skip.name}: {skip.reason}" for skip in heapq.nsmallest(3, skips, _errors_first)]


def _errors_first(skip: Skip) -> tuple[bool, str, str]:
    return not skip.error, skip.name, skip.reason
