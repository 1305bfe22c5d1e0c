"""The resize task for a dataset that exists: it can also tell whether an item is stored in it."""

import bisect
import dataclasses
import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkit.format.annotations import BOXES, number_box_labels
from shardkit.format.manifest import Manifest
from shardkit.format.shard import ShardWriter, StoredImage
from shardkit.packing.gather import Members
from shardkit.packing.resize import ResizeTask
from shardkit.packing.runs import Notes, Row, decode_sample
from shardkit.packing.transcode import EXTENSIONS
from shardkit.sources.base import Item, Skip
from shardkit.sources.labels import Labelling

CHANGED = "the dataset has this key with other content"


@dataclass(frozen=True)
class Stored:
    """A sample of the dataset."""

    number: int
    label: int
    checksum: int
    members: Members

    def is_made_by(self, encoded: bytes | memoryview) -> bool:
        name, _, image, fields = decode_sample(encoded)
        members, writer = self.members, ShardWriter(io.BytesIO(), "", self.number)
        if BOXES in fields and members.box_labelling.labels:
            fields[BOXES] = number_box_labels(fields[BOXES], members.box_labelling.labels)
        blanks = dict.fromkeys(members.fields, b"")
        writer.add(name, image, self.label if members.labelled else None, blanks | fields)
        return int(writer.finish()[1].records["checksum"][0]) == self.checksum


class MembersByNumber:
    """An append may bring fields that the samples before it lack."""

    def __init__(self, manifest: Manifest) -> None:
        self._ends = list(manifest.earlier_samples.values())
        names = manifest.box_classes
        boxes = Labelling(names, {name: label for label, name in enumerate(names)})
        self._members = [
            Members(
                Labelling([], {}), "cls" in fields, split_fields(fields, manifest.origin)[1], boxes
            )
            for fields in [*(each.fields for each in manifest.earlier), manifest.fields]
        ]

    def __getitem__(self, sample: int) -> Members:
        return self._members[bisect.bisect(self._ends, sample)]


def split_fields(fields: list[str], origin: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """A manifest's fields: the images' extensions, and those besides the label."""
    count = 1
    if "cls" in fields:
        count = fields.index("cls")
    elif origin["options"].get("kind") == "python":  # only joined datasets bring several formats
        count = sum(
            1 for _ in itertools.takewhile(lambda name: name in EXTENSIONS.values(), fields)
        )
    return fields[:count], [name for name in fields[count:] if name != "cls"]


@dataclass(frozen=True, slots=True)
class Recheck(Item):
    """An item whose key the dataset has. Unless it gives one of `stored`, it has changed."""

    stored: tuple[Stored, ...] = ()
    keep: bool = False  # in the run, if it is the same

    @classmethod
    def of(cls, item: Item, stored: Sequence[Stored], keep: bool = False) -> "Recheck":
        values = {each.name: getattr(item, each.name) for each in dataclasses.fields(Item)}
        return cls(**values, stored=tuple(stored), keep=keep)


class RecheckingTask(ResizeTask):
    def _transcode(self, item: Item, notes: Notes) -> StoredImage | None:
        if not isinstance(item, Recheck):
            return super()._transcode(item, notes)
        if not (image := super()._transcode(item, Notes())):
            notes.skips.append(Skip(item.name, CHANGED, error=False))
        return image

    def _row(self, item: Item, image: StoredImage, notes: Notes) -> Row | None:
        if not isinstance(item, Recheck):
            return super()._row(item, image, notes)
        row = super()._row(item, image, own := Notes())
        if not row or not any(each.is_made_by(row[2]) for each in item.stored):
            notes.skips.append(Skip(item.name, CHANGED, error=False))
            return None
        notes.fingerprints += own.fingerprints  # so that the next append need not decode it
        return row if item.keep else None
