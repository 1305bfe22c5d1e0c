"""SOURCE as a pack sees it: found, listed, and watched for changes."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.manifest import TRAINING
from shardkit.format.paired import twin_name
from shardkit.imaging.native import warn_if_slow
from shardkit.option import Location
from shardkit.packing.destination import Destination, Target
from shardkit.packing.options import OPTIONS, PackOptions
from shardkit.packing.sizing import Sizing
from shardkit.packing.transcode import are_kept_by_png
from shardkit.packing.workspace import Workspace
from shardkit.sources import iterables, open_source
from shardkit.sources.base import EXAMPLES, Item, Source, SourceOptions, digest, spread
from shardkit.sources.paths import size_and_time, was_modified
from shardkit.storage import StorageOptions
from shardkit.storage.urls import is_url, split_urls, without_secrets
from shardkit.storage.waiting import only_timeout


class MapStyle(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


AnySource = Location | Iterable[Any] | MapStyle


def title_of(source: AnySource) -> str:
    if isinstance(source, str | os.PathLike):
        return without_secrets(os.fspath(source))
    return iterables.TITLE


class OpenSource:
    """Making one lists the source."""

    def __init__(
        self,
        source: AnySource,
        dest: Destination,
        options: PackOptions,
        sizing: Sizing,
        storage: StorageOptions,
        target: Target | None,
    ) -> None:
        self.options = _source_options(options, dest, target)
        self.title, self.sizing = title_of(source), sizing
        self.landmark = Path(os.sep)  # a path that every worker must see
        if not isinstance(source, str | os.PathLike):
            if options.repair:
                raise UsageError(
                    "Samples from Python cannot repair a dataset. Pass overwrite=True."
                )
            own = sizing.options_for("")
            as_they_are = not (own.size or own.format or own.range)
            self.detected = iterables.open_iterable(source, self.options, as_they_are)
        elif is_url(path := os.fspath(source)):
            # The options are DEST's first: one service's credentials must not go to another.
            ours = dest.path or dest.location.startswith(f"{split_urls(path)[0].scheme}:")
            storage = storage if ours else only_timeout(storage)
            self.detected = open_source(path, self.options, storage)
        else:
            path = os.path.expanduser(path)
            self.landmark = _landmark(path, dest)
            self.detected = open_source(path, self.options)
        self.kind = self.detected.kind
        if options.overwrite and isinstance(source, str | os.PathLike):
            self._check_is_spared(dest)
        # Whether the listing saw a time for every file that is read. A table may name others.
        remote = is_url(self.title) or any(map(is_url, options.overlays.values()))
        self.has_times = not remote and self.kind not in ("parquet", "arrow")
        if not (options.format or options.pixels == "native"):
            self._choose_format()
        for each in self.detected.splits.values():
            if twins := sorted(filter(twin_name, each.overlays_from)):
                each.fingerprint = digest([each.fingerprint, *twins])
        warn_if_slow()
        self._warn_if_unused(options)
        sizing.warn_of_surprises(self.detected.splits)

    def _choose_format(self) -> None:
        """The training split's, for all. Other libraries take one member name for a whole folder,
        and Hugging Face gives None for the images under another."""
        splits = self.detected.splits
        first = splits[min(splits, key=lambda split: self.sizing.purpose(split) != TRAINING)]
        if first.main_member:
            return
        if first.default_format == "png" or are_kept_by_png(
            [item.image for item in examples_of(first)], self.sizing.training_size
        ):
            for each in splits.values():
                each.default_format = "png"

    @contextlib.contextmanager
    def at_rest(self, workspace: Workspace) -> Iterator[None]:
        """Check after a failure too: read at its old offsets, a changed file looks damaged."""
        try:
            yield
        finally:
            for path, listed in self.detected.files.items():
                if (now := size_and_time(path)) and was_modified(listed, now):
                    workspace.end()  # any run may hold a mixture
                    raise ShardkitError(
                        f"{path} changed while the pack ran, so the unfinished work is dropped. "
                        "Pack again once the source is at rest."
                    ) from None

    def _check_is_spared(self, dest: Destination) -> None:
        """A pattern or a link may lead to shards that the pack would replace."""
        reached: Iterable[str] = self.detected.files
        if self.kind == "webdataset" and os.path.isdir(folder := os.path.expanduser(self.title)):
            reached = [*reached, *_linked_folders(folder, dest)]
        for path in filter(dest.contains, reached):
            raise UsageError(
                f"{path}, of the source, lies in the destination {dest.location}, which "
                "--overwrite replaces. Choose a new folder, or add the other samples with --append."
            )

    def _warn_if_unused(self, options: PackOptions) -> None:
        sources = self.detected.splits.values()
        boxes = any(source.boxes_from for source in sources)
        if all(source.main_member for source in sources) and options.range:
            warn("--range has no effect, as there are no images. Arrays are kept as they are.")
        if options.box_classes and not boxes:
            warn("--box-classes has no effect, as there are no boxes. Give them with --boxes.")
        if options.drawn_on and not (boxes or any(source.overlays_from for source in sources)):
            warn("--drawn-on has no effect, as there are no masks or boxes.")


def examples_of(source: Source) -> list[Item]:
    """A few of its samples, and the same for a copy of it."""
    parts = source.examples or spread([each for each in source.parts if each.size], 4)
    firsts = (itertools.islice(part.read(), EXAMPLES // len(parts) or 1) for part in parts)
    return [entry for entries in firsts for entry in entries if isinstance(entry, Item)]


def _source_options(
    options: PackOptions, dest: Destination, target: Target | None
) -> SourceOptions:
    shared = {name: getattr(options, name) for name in vars(SourceOptions()).keys() & OPTIONS}
    exclude = os.path.realpath(dest.location) if dest.path else dest.location
    if target:
        shared |= {
            "typed_cells": target.has_typed_fields,
            "stored_columns": target.stored_columns(),
            "main_member": target.model.main_member,
        }
    return SourceOptions(exclude=exclude, **shared)


def _linked_folders(folder: str, dest: Destination) -> Iterator[str]:
    """A listing passes over DEST, so it does not show that a link there was meant as a source."""
    for above, folders, _ in os.walk(os.path.abspath(folder)):
        paths = (os.path.join(above, name) for name in folders)
        yield from (path for path in paths if os.path.islink(path) and path != dest.location)


def _landmark(source: str, dest: Destination) -> Path:
    """The source itself, or the folder above a glob or a brace pattern."""
    path = Path(os.path.abspath(source))
    found = next(each for each in (path, *path.parents) if os.path.exists(each))
    if dest.contains(found):
        raise UsageError(
            f"The source {source} lies in the destination {dest.location}. Choose a new folder."
        )
    return found
