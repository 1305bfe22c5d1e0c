"""`--masks` and `--paired` for samples that bring those as fields: shards and records."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.paired import noun_of
from shardkit.sources.base import (
    Detected,
    Item,
    Overlay,
    Skip,
    Source,
    WrappedPart,
    digest,
    flag_of,
    plural_of,
    spread,
)

_PARTS, _ENTRIES = 4, 16  # that are looked at before packing


def field_named(asked: str, fields: Collection[str]) -> str | None:
    """`seg` means `seg.png`, and `image/mask` the field that this feature becomes."""
    if asked.lower() in fields:
        return asked.lower()
    stem = re.sub("[^a-z0-9]+", "_", asked.lower())
    return min((name for name in fields if name.rpartition(".")[0] == stem), default=None)


def take_overlays(detected: Detected, key: str, asked: str, location: str) -> Detected:
    splits, offered = dict(detected.splits), set[str]()
    for split, source in detected.splits.items():
        firsts = (itertools.islice(part.read(), _ENTRIES) for part in spread(source.parts, _PARTS))
        items = [entry for entries in firsts for entry in entries if isinstance(entry, Item)]
        fields = {name for item in items for name, data in item.fields.items() if data}
        offered |= fields
        if field := field_named(asked, fields):
            splits[split] = replace(
                source,
                parts=[OverlaidPart(part, key, asked) for part in source.parts],
                fingerprint=digest([source.fingerprint, field]),
                overlays_from=source.overlays_from | {key: f"{field!r} of each sample"},
            )
    if not field_named(asked, offered):
        raise UsageError(
            f"{location} has no {asked!r} for {flag_of(key)}, which here names a member, a column "
            f"or a feature. Besides the image, it has: {', '.join(sorted(offered)) or 'nothing'}."
        )
    for split in [split for split in splits if splits[split] is detected.splits[split]]:
        lack = f"The first samples of {split} have no {asked!r}"
        warn(f"{lack}, so it is packed without {plural_of(key)}.")
        splits[split] = without_overlay(splits[split], key, asked)
    return replace(detected, splits=splits)


def without_overlay(source: Source, key: str, asked: str) -> Source:
    """For a split whose first samples have none. If a later one has, the pack stops."""
    return replace(source, parts=[BarePart(part, key, asked) for part in source.parts])


@dataclass
class OverlaidPart(WrappedPart):
    key: str  # the annotation
    asked: str

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in self.part.read(start):
            if isinstance(entry, Item):
                fields = dict(entry.fields)
                data = fields.pop(field_named(self.asked, fields) or "", b"")
                whole = replace(entry, fields=fields).annotated(self.key, Overlay(data))
                entry = whole if data else Skip(entry.name, f"it has no {noun_of(self.key)}")
            yield entry


class BarePart(OverlaidPart):
    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in self.part.read(start):
            fields = entry.fields if isinstance(entry, Item) else {}
            if fields.get(field_named(self.asked, fields) or ""):
                raise ShardkitError(
                    f"{entry.name} has a {noun_of(self.key)}, and the first samples of its split "
                    "have none. Pack that split by a command of its own, which skips the samples "
                    "without one."
                )
            yield entry
