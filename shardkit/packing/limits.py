"""When a pack gives up or warns: too many bad files, which it lists, and too little room."""

import itertools
import json
import shutil
from collections.abc import Iterable

from tqdm import tqdm

from shardkit.errors import ShardkitError
from shardkit.format import tar
from shardkit.format.manifest import SKIPPED_NAME
from shardkit.packing.destination import Destination
from shardkit.packing.gather import LABEL_BYTES
from shardkit.packing.resize import expected_entries
from shardkit.packing.runs import Resized
from shardkit.packing.workspace import SplitWork
from shardkit.sources.base import Skip, Source, warn
from shardkit.storage import Folder
from shardkit.text import lines


def allowed_errors(max_errors: int | None, files: int) -> int:
    return max(100, files // 100) if max_errors is None else max_errors


class ResizeLimits:
    """Watches the resizing of a split."""

    def __init__(
        self, dest: Destination, work: SplitWork, source: Source, max_errors: int | None
    ) -> None:
        self._dest, self._work, self._source, self._max_errors = dest, work, source, max_errors
        self._expected = expected_entries(source)
        self._room_checked = not dest.path  # a bucket does not fill

    def watch(self, resized: Resized) -> None:
        if self._expected is not None or self._max_errors is not None:
            self._check_errors(resized, self._expected or 0)
        if resized.samples and not self._room_checked:
            self._room_checked = True
            self._check_room(resized)

    def check_result(self, resized: Resized, source: str) -> None:
        if not resized.samples:
            self._dest.workspace.end()  # there is nothing to carry on from
            raise ShardkitError(
                lines(f"{source}: There is no readable image to pack.", *_examples(resized))
            )
        self._check_errors(resized, resized.samples + resized.errors)

    def _check_errors(self, resized: Resized, files: int) -> None:
        limit = allowed_errors(self._max_errors, files)
        if resized.errors > limit and not self._source.repeatable:  # DEST is not ours to write yet
            problem = f"{resized.errors:,} samples are bad, and max_errors allows {limit:,}."
            raise ShardkitError(lines(problem, *_examples(resized)))
        if resized.errors > limit:
            self._dest.publish(self._work, list_skips(resized.notes.skips, self._work))
            listing = self._dest.folder.child(self._work.split).describe(SKIPPED_NAME)
            raise ShardkitError(
                lines(
                    f"{resized.errors:,} files could not be packed, and --max-errors allows "
                    f"{limit:,}.",
                    *_examples(resized),
                    f"{listing} lists them. With a higher --max-errors, the same command "
                    "carries on from the finished work.",
                )
            )

    def _check_room(self, resized: Resized) -> None:
        """Judge by the first results."""
        if self._expected:
            share = (resized.samples + len(resized.notes.skips)) / self._expected
        else:
            share = resized.notes.source_bytes / max(1, sum(p.size for p in self._source.parts))
        written = sum(int(run.table["payload"].sum()) for run in resized.runs)
        headers = resized.samples * (tar.BLOCK + LABEL_BYTES)
        needed = (2 * written + headers) / min(1, share or 1) - written
        free = shutil.disk_usage(self._work.folder.location).free
        if needed > free:
            wanted, left = (tqdm.format_sizeof(size, "B") for size in (needed, free))
            warn(
                f"Space looks short: the pack will need about {wanted} more in "
                f"{self._dest.location}, and {left} is free. Half of it is for "
                "temporary files. If the disk fills, make room and run the same command again."
            )


def list_skips(skips: list[Skip], work: SplitWork) -> list[str]:
    """Write skipped.jsonl if there are any. Returns the names of the files written."""
    if not skips:
        return []
    write_skips(work.folder, _in_order(skips))
    return [SKIPPED_NAME]


def write_skips(folder: Folder, skips: Iterable[Skip]) -> None:
    with folder.writing(SKIPPED_NAME) as file:
        for skip in skips:
            line = json.dumps({"name": skip.name, "reason": skip.reason, "error": skip.error})
            file.write(line.encode() + b"\n")


def examples(skips: Iterable[Skip]) -> list[str]:
    """Lines about the first few, for a message."""
    return [f"  {skip.name}: {skip.reason}" for skip in itertools.islice(skips, 3)]


def _in_order(skips: list[Skip]) -> list[Skip]:
    return sorted(skips, key=lambda skip: (not skip.error, skip.name, skip.reason))


def _examples(resized: Resized) -> list[str]:
    return examples(_in_order(resized.notes.skips))
