"""When a pack or an index gives up for too many bad files, and the list of them."""

import contextlib
import heapq
import json
from collections.abc import Collection, Iterable

from shardkit.format.manifest import SKIPPED_NAME
from shardkit.sources.base import Skip
from shardkit.storage import Folder


def too_many_errors(bad: Collection[Skip], files: int, max_errors: int | None) -> list[str]:
    """The lines of a message, if so many are bad out of about `files`."""
    limit = max(100, files // 100) if max_errors is None else max_errors
    problem = f"{len(bad):,} files or samples are bad, and --max-errors allows {limit:,}."
    return [problem, *examples(bad)] if len(bad) > limit else []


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
