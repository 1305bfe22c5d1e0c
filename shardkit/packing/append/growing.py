"""Appending each split of a source in turn."""

import dataclasses
from collections.abc import Collection
from typing import Any

from shardkit.errors import ShardkitError, UsageError
from shardkit.format import companions
from shardkit.format.manifest import Manifest
from shardkit.packing.annotate import describe_doubts
from shardkit.packing.append.addition import Addition
from shardkit.packing.append.classes import ClassLists
from shardkit.packing.append.recheck import RecheckingTask
from shardkit.packing.append.repair import repair
from shardkit.packing.append.target import GROWN, Target
from shardkit.packing.opening import OpenSource
from shardkit.packing.options import origin_of, with_markers_of
from shardkit.packing.result import PackedDataset, report
from shardkit.packing.stages import Stages
from shardkit.packing.workspace import APPENDED_TO, SplitWork
from shardkit.sources.base import Source, warn
from shardkit.text import counted

_KEYED_BY_POSITION = ("arrays", "python")
_EXPORTED = {
    companions.OPEN_CLIP_NAME: companions.open_clip_sizes,
    companions.WIDS_NAME: companions.wids_index,
}


def grow(target: Target, opened: OpenSource, stages: Stages) -> list[PackedDataset]:
    """An append, or the repair of datasets that have had one."""
    dest, sources = target.dest, target.sources(opened.detected)
    stages = dataclasses.replace(stages, task_type=RecheckingTask)
    dest.occupied(sources)  # a new split's folder may be someone else's
    with dest.claimed():
        manifests = dest.datasets()  # another append may have finished meanwhile
        if _options(manifests) != _options(target.manifests) or not manifests:
            raise ShardkitError(f"{dest.location} has just been replaced. Run the command again.")
        if stages.options.repair:
            return [
                repair(source, manifests[split], manifests.values(), stages)
                for split, source in sources.items()
                if split in manifests
            ]
        return _Appender(manifests, opened, stages).run(sources)


class _Appender:
    def __init__(self, manifests: dict[str, Manifest], opened: OpenSource, stages: Stages) -> None:
        self._manifests, self._opened, self._stages = manifests, opened, stages
        self._dest, self._kind = stages.dest, opened.kind

    def run(self, sources: dict[str, Source]) -> list[PackedDataset]:
        workspace, options = self._dest.workspace, self._stages.options
        for split, manifest in self._manifests.items():
            if left := self._dest.left_by_append(manifest):
                self._republish(manifest)
                self._dest.drop(split, left)
        for split, source in sources.items():
            check_labels(source, self._manifests.get(split), options.label_column)
        origins = {s: origin_of(s, each, self._kind, options) for s, each in sources.items()}
        for split in origins.keys() & self._manifests.keys():
            origins[split] = with_markers_of(self._manifests[split].origin, origins[split])
        # What is new, and how it is labelled, depends on every dataset here.
        onto = [[m.index.sha256, len(m.classes)] for m in self._manifests.values()]
        job = {
            s: {**origins[s], "stamp": each.stamp, APPENDED_TO: onto} for s, each in sources.items()
        }
        resumable = all(source.repeatable for source in sources.values())
        if not resumable or workspace.job() != job:
            workspace.begin(job)
        try:
            done = {s: self._append(s, source, origins[s]) for s, source in sources.items()}
            self._share_classes()
        except BaseException as error:
            if not resumable or isinstance(error, UsageError):
                workspace.end()
            raise
        workspace.end()
        return [
            report(self._dest, self._manifests[split], status, **more)
            for split, (status, more) in done.items()
        ]

    def _append(
        self, split: str, source: Source, origin: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        dest, old = self._dest, self._manifests.get(split)
        work = dest.workspace.work_on(split, resumable=source.repeatable)
        if not old:
            dest.clear(split)  # an attempt may have died while publishing
        classes = ClassLists.of(old, self._manifests.values())
        origin = old.origin if old else origin | {"first_keys": []}
        addition = Addition(source, origin, old, classes, work, self._stages)
        with self._opened.at_rest(dest.workspace):
            addition.resize()
        addition.check_errors()
        resized, where = addition.resized, dest.folder.child(split).location
        changed = addition.changed
        if old and changed and self._kind in _KEYED_BY_POSITION:
            _check_positions(changed, old, where)
        if changed:
            warn(
                f"{where} has {counted(len(changed), 'key')} with other content than the source's, "
                f"such as {changed[0]!r}, and keeps what it has. New samples need names of their "
                "own. To replace old ones, pack again with --overwrite."
            )
        if not resized.samples:
            if not old:
                raise ShardkitError(f"There is no readable image to pack into {where}.")
            work.discard()
            return "nothing new", {"changed": tuple(changed)}
        new = addition.write_notes(addition.write_shards())
        if old:
            dest.extend(work, addition.names + self._exports(work, new), new)
            _warn_of_differences(old, new, where, dest.folder.child(split).entries())
        else:
            dest.publish(work, addition.names, new)
        work.discard()
        for message in describe_doubts(resized.notes.doubts):
            warn(message)
        self._manifests[split] = new
        more = {"added": resized.samples, "changed": tuple(changed), "resumed": resized.resumed}
        return "appended" if old else "packed", more

    def _share_classes(self) -> None:
        """A split that gained no sample gains the others' new classes all the same."""
        for split, old in self._manifests.items():
            lists = ClassLists.of(old, self._manifests.values())
            classes = (old.classes and lists.labels) or []
            box_classes = (old.box_classes and lists.boxes) or []
            if (classes, box_classes) != (old.classes, old.box_classes):
                origin = old.origin | {GROWN: True}
                self._manifests[split] = new = dataclasses.replace(
                    old, classes=classes, box_classes=box_classes, origin=origin
                )
                self._republish(new)

    def _republish(self, manifest: Manifest) -> None:
        work = self._dest.workspace.work_on(manifest.origin["split"], resumable=False)
        self._dest.publish(work, self._exports(work, manifest), manifest)

    def _exports(self, work: SplitWork, manifest: Manifest) -> list[str]:
        """Those lists of shards that `export` has written, brought up to date."""
        names = sorted(_EXPORTED.keys() & self._dest.folder.child(work.split).entries())
        for name in names:
            work.folder.put(name, _EXPORTED[name](manifest))
        return names


def check_labels(source: Source, old: Manifest | None, label_column: str | None) -> None:
    """Before any work, as an append cannot be taken back."""
    if old and "cls" in old.fields and not source.labels_from and label_column != "none":
        raise UsageError(
            "The dataset has labels, and the source has none. Give the folder that holds the class "
            "folders, or pass --label-column none to add samples without labels."
        )


def _check_positions(changed: list[str], old: Manifest, where: str) -> None:
    """Of a second collection whose keys also count from 0, only a tail would be added."""
    if len(changed) == old.samples and all(map(str.isdigit, changed)):
        raise UsageError(
            f"The samples' keys are their positions, and {where} has others under all of them, so "
            "nothing was added. Pack them from Python with a `key` each, or give the old samples "
            "followed by the new."
        )


def _options(manifests: dict[str, Manifest]) -> list[Any]:
    return [each.origin.get("options") for each in manifests.values()][:1]


def _warn_of_differences(old: Manifest, new: Manifest, where: str, files: Collection[str]) -> None:
    if gained := sorted({*new.fields} - {*old.fields}):
        warn(
            f"The new samples of {where} have {', '.join(gained)}, which the old ones lack. Other "
            "libraries may expect every sample to have the same members."
        )
    if companions.dali_name(old.shards[0].name) in files:
        warn(f"The new shards of {where} have no index for DALI yet: run `shardkit export`.")
