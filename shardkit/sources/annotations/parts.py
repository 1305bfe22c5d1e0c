"""Parts of loose files whose samples get a mask from another file, and boxes that are known."""

import contextlib
import marshal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardkit.sources.base import (
    MAX_FILE_BYTES,
    Boxes,
    Item,
    Mask,
    Part,
    Skip,
    Unreadable,
    check_file_size,
)
from shardkit.sources.files import FileSample, FilesPart, file_parts
from shardkit.sources.volumes import Member, Members, Volume

# Among a sample's fields until it is read. No real field has a slash in its name.
BOXES_FIELD = "/boxes"
MASK_FIELD = "/mask"  # only for one in a stream


def flatten(boxes: Boxes) -> bytes:
    values: Any = boxes.corners, boxes.labels, boxes.size, boxes.relative
    return marshal.dumps(values)


def annotated_parts(samples: Sequence[FileSample], masks: Mapping[int, Member]) -> Iterator[Part]:
    for part in file_parts(Members(sample.image for sample in samples), lambda i, _: samples[i]):
        assert isinstance(part, FilesPart)
        numbers = (sample.number for sample in part.samples())
        yield AnnotatedPart(part, {number: masks[number] for number in numbers if number in masks})


@dataclass
class AnnotatedPart(Part):
    files: FilesPart
    masks: dict[int, Member]  # by the samples' numbers

    def __post_init__(self) -> None:
        self.identity, self.count = self.files.identity, self.files.count
        self.size = self.files.size + sum(mask.size for mask in self._unread())
        self.portable = self.files.portable

    def prefetch(self) -> None:
        self.files.prefetch()
        for volume, masks in self._by_volume().items():
            volume.prefetch(sorted(masks, key=lambda mask: mask.place))

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        with contextlib.ExitStack() as stack:
            readers = {
                volume: stack.enter_context(volume.open_for(masks))
                for volume, masks in self._by_volume().items()
            }
            for entry in self.files.read(start):
                yield self._annotated(entry, readers) if isinstance(entry, Item) else entry

    def _annotated(self, item: Item, readers: dict) -> Item | Skip:
        fields = dict(item.fields)
        if BOXES_FIELD in fields:
            item = replace(item, boxes=Boxes(*marshal.loads(fields.pop(BOXES_FIELD))))
        if mask := self.masks.get(item.number):
            try:
                check_file_size(mask.size)
                data = (
                    fields.pop(MASK_FIELD, b"")
                    if mask.volume.sequential
                    else readers[mask.volume](mask)
                )
            except Unreadable as problem:
                return Skip(item.name, f"its mask {mask.name}: {problem}")
            item = replace(item, mask=Mask(data, mask.name))
        return replace(item, fields=fields)

    def _unread(self) -> list[Member]:
        masks = self.masks.values()
        return [
            mask for mask in masks if not mask.volume.sequential and mask.size <= MAX_FILE_BYTES
        ]

    def _by_volume(self) -> dict[Volume, list[Member]]:
        found: dict[Volume, list[Member]] = {}
        for mask in self._unread():
            found.setdefault(mask.volume, []).append(mask)
        return found
