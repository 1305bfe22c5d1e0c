"""A dataset's classes keep their labels, and the source's new ones follow."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from shardkit.errors import UsageError
from shardkit.format.annotations import BOXES
from shardkit.format.classes import ClassTable
from shardkit.format.manifest import Manifest
from shardkit.format.record import NO_LABEL
from shardkit.sources.base import Item, Source
from shardkit.sources.labels import number_seen
from shardkit.text import fold


@dataclass(frozen=True)
class ClassLists:
    """Of labels, and of boxes. None where they are bare numbers, and empty if there are none."""

    labels: ClassTable | None
    boxes: ClassTable | None

    @classmethod
    def of(cls, manifest: Manifest | None, splits: Collection[Manifest]) -> "ClassLists":
        """For one of `splits`, or a new one. They share a list, but one may lag behind."""
        own = manifest or next(iter(splits))
        labels = _longest(own.classes, (each.classes for each in splits))
        boxes = _longest(own.box_classes, (each.box_classes for each in splits))
        numbered = "cls" in own.fields and not own.classes
        boxes_numbered = BOXES in own.annotations and not own.box_classes
        return cls(
            None if numbered else ClassTable(labels),
            None if boxes_numbered else ClassTable(boxes, of_boxes=True),
        )


class Renumbering:
    """From a source's labels to a dataset's. Names that only reading tells are left for `final`."""

    def __init__(self, source: Source, known: ClassLists, where: str) -> None:
        self._labels = _Numbers(source.classes, known.labels, "--classes", where)
        self._boxes = _Numbers(source.box_classes, known.boxes, "--box-classes", where)

    def item(self, item: Item) -> Item:
        label = None if item.label is None else self._labels.number(item.label)
        if boxes := item.boxes:
            boxes = dataclasses.replace(boxes, labels=list(map(self._boxes.number, boxes.labels)))
        same = label == item.label and not boxes
        return item if same else dataclasses.replace(item, label=label, boxes=boxes)

    def agrees(self, label: int | str | None, stored: int) -> bool:
        """Whether a renumbered label is the stored one."""
        if not isinstance(label, str):
            return stored == (NO_LABEL if label is None else label)
        classes = self._labels.classes or ClassTable()
        return 0 <= stored < len(classes) and fold(classes[stored]) == fold(label)

    def final(self, names: Collection[str], box_names: Collection[str]) -> ClassLists:
        return ClassLists(self._labels.joined(sorted(names)), self._boxes.joined(sorted(box_names)))


class _Numbers:
    def __init__(
        self, own: ClassTable | None, known: ClassTable | None, flag: str, where: str
    ) -> None:
        self._own, self._flag, self._where = own, flag, where
        self.classes = known
        self._places: dict[int | str, int] = {}
        if not own:
            return
        if known is not None and own[: len(known)] == known[: len(own)]:  # a name may stand twice
            self.classes = known.merge(own)
            self._places.update((label, label) for label in range(len(own)))
        else:
            self.classes = self.joined(own)
            places = ClassTable(self.classes or ()).match(own, "The source")
            self._places.update((label, places[name]) for label, name in enumerate(own))

    def joined(self, names: Sequence[str]) -> ClassTable | None:
        if self.classes is None and names:
            raise UsageError(
                f"The labels of {self._where} are bare numbers, and the source's have names such "
                f"as {names[0]!r}. Give the source numbers, or pack all anew with {self._flag}."
            )
        if self.classes is None:
            return None
        return self.classes.merge(names, ignore_case=True)

    def number(self, label: int | str) -> int | str:
        if label == NO_LABEL or (not self._own and (isinstance(label, str) or not self.classes)):
            return label
        if not self._own:
            raise UsageError(
                f"The source's labels are bare numbers, and those of {self._where} have names. "
                f"Give {self._flag} the list in which the numbers are places, which may be the "
                "dataset itself."
            )
        if isinstance(label, str) and label not in self._places:
            own = number_seen([label], self._own).labels[label]
            self._places[label] = self._places.get(own, NO_LABEL)
        if label not in self._places:
            raise UsageError(
                f"The source has the label {label}, but its class list has only "
                f"{len(self._own):,} names, which count from 0. Give {self._flag} a full list."
            )
        return self._places[label]


def _longest(own: list[str], others: Iterable[list[str]]) -> list[str]:
    return max([own, *(each for each in others if each[: len(own)] == own)], key=len)
