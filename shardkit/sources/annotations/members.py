"""`--masks` for a source whose samples bring their masks as fields: shards and records."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.annotations import MASK
from shardkit.sources.base import Detected, Item, Mask, Part, Skip, Source, digest, spread

_PARTS, _ENTRIES = 4, 16  # that are looked at before packing


def field_named(asked: str, fields: Collection[str]) -> str | None:
    """`seg` means `seg.png`, and `image/mask` the field that this feature becomes."""
    if asked.lower() in fields:
        return asked.lower()
    stem = re.sub("[^a-z0-9]+", "_", asked.lower())
    return min((name for name in fields if name.rpartition(".")[0] == stem), default=None)


def take_masks(detected: Detected, asked: str, location: str) -> Detected:
    splits, offered = dict(detected.splits), set[str]()
    for split, source in detected.splits.items():
        firsts = (itertools.islice(part.read(), _ENTRIES) for part in spread(source.parts, _PARTS))
        items = [entry for entries in firsts for entry in entries if isinstance(entry, Item)]
        fields = {name for item in items for name, data in item.fields.items() if data}
        offered |= fields
        if field := field_named(asked, fields):
            splits[split] = replace(
                source,
                parts=[MaskedPart(part, asked) for part in source.parts],
                fingerprint=digest([source.fingerprint, field]),
                masks_from=f"{field!r} of each sample",
            )
    if not field_named(asked, offered):
        raise UsageError(
            f"{location} has no {asked!r} for --masks, which here names a member, a column or a "
            f"feature. Besides the image, it has: {', '.join(sorted(offered)) or 'nothing'}."
        )
    for split in [split for split in splits if splits[split] is detected.splits[split]]:
        warn(f"The first samples of {split} have no {asked!r}, so it is packed without masks.")
        splits[split] = without_masks(splits[split], asked)
    return replace(detected, splits=splits)


def without_masks(source: Source, asked: str) -> Source:
    """For a split whose first samples have no mask. If a later one has, the pack stops."""
    return replace(source, parts=[UnmaskedPart(part, asked) for part in source.parts])


@dataclass
class MaskedPart(Part):
    part: Part
    asked: str

    def __post_init__(self) -> None:
        part = self.part
        self.identity, self.size, self.count = part.identity, part.size, part.count
        self.portable = part.portable

    def prefetch(self) -> None:
        self.part.prefetch()

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in self.part.read(start):
            if isinstance(entry, Item):
                fields = dict(entry.fields)
                data = fields.pop(field_named(self.asked, fields) or "", b"")
                masked = replace(entry, fields=fields).annotated(MASK, Mask(data))
                entry = masked if data else Skip(entry.name, "it has no mask")
            yield entry


class UnmaskedPart(MaskedPart):
    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in self.part.read(start):
            fields = entry.fields if isinstance(entry, Item) else {}
            if fields.get(field_named(self.asked, fields) or ""):
                raise ShardkitError(
                    f"{entry.name} has a mask, and the first samples of its split have none. Pack "
                    "that split by a command of its own, which skips the samples without one."
                )
            yield entry
