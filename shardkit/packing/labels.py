"""From a source's labels to a dataset's. Its classes keep their labels, and new ones follow."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from shardkit.errors import UsageError
from shardkit.format.annotations import BOXES
from shardkit.format.classes import ClassTable
from shardkit.format.manifest import Manifest
from shardkit.format.record import NO_LABEL
from shardkit.sources.base import Item, Skip, Source
from shardkit.text import fold

_SOURCE = "The source"


class Renumbering:
    """Of labels, or of box labels. Numbers change as they are read, and names in `finish`.

    `own` are the source's classes. `known` are the dataset's: None if its labels are bare numbers.
    `places` name the numbers of a source without classes, as those of another split do.
    """

    def __init__(
        self, own: ClassTable, known: list[str] | None, where: str, places: Sequence[str] = ()
    ) -> None:
        self._named_by = places
        self._own, self._where, self._bare = own, where, known is None
        self.known = ClassTable(known or (), of_boxes=own.of_boxes)
        self._match()

    def number(self, label: int | str) -> int | str:
        self._follow()
        if self.keeps_numbers or isinstance(label, str) or label == NO_LABEL:
            return label
        if not self._own and 0 <= label < len(self._named_by):
            return self._named_by[label]
        if not self._own:
            raise UsageError(
                f"The source's labels are bare numbers, and those of {self._where} have names. "
                f"Give {self._own.flag} the list in which the numbers are places, which may be the "
                "dataset itself."
            )
        if label not in self._places:
            self._own.complete((), label)  # says that the list is too short
        return self._places.get(label, label)

    def name(self, label: int) -> int | str:
        """Of one of the source's labels, if it has one."""
        return self._own[label] if 0 <= label < len(self._own) else label

    def stored_as(self, label: int | str) -> int | str:
        """What the dataset has for a renumbered label. A name that it lacks stays a name."""
        if isinstance(label, int):
            return label
        if self._own and label not in self._by_name:
            place = self._own.complete([label])[1][label]
            self._by_name[label] = self._places.get(place, NO_LABEL)
        return self._by_name.get(label, self._by_name.get(fold(label), label))

    def finish(self, names: Collection[str], highest: int) -> tuple[ClassTable, dict[str, int]]:
        """The dataset's classes, and the label of each of the names that were read."""
        self._follow()
        own, labels = self._own.complete(names, highest if self.keeps_numbers else NO_LABEL)
        classes = self._merged(own)
        places = classes.renumbering(own, _SOURCE)
        return classes, {name: places.get(label, label) for name, label in labels.items()}

    def _follow(self) -> None:
        """An iterable gains classes with each packed dataset. The labels given so far stand."""
        if len(self._own) > len(self._places):
            self.known = self.classes
            self._match()

    def _match(self) -> None:
        self.classes = self._merged(self._own)
        self._places = self.classes.renumbering(self._own, _SOURCE)
        self.keeps_numbers = self.classes.starts_with(self._own) and bool(
            self._own or not self.known
        )

    def _merged(self, own: ClassTable) -> ClassTable:
        if self._bare and own:
            raise UsageError(
                f"The labels of {self._where} are bare numbers, and the source's have names such "
                f"as {own[0]!r}. Give the source numbers, or pack all anew with {own.flag}."
            )
        return self.known.merge(own, ignore_case=True)

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        """A source with classes of its own says what a name means, as each is met."""
        exact = {} if self._own else {name: label for label, name in enumerate(self.known)}
        return {fold(name): label for name, label in exact.items()} | exact


class Relabelling:
    """Both renumberings, for the dataset `base`, or else for a new split beside `splits`."""

    def __init__(
        self,
        source: Source,
        base: Manifest | None,
        splits: Collection[Manifest],
        where: str,
        places: Sequence[str] = (),
    ) -> None:
        classes: list[str] | None = []
        box_classes: list[str] | None = []
        if model := base or next(iter(splits), None):
            classes, box_classes = shared_classes(model, splits)
            classes = None if "cls" in model.fields and not model.classes else classes
            bare_boxes = BOXES in model.annotations and not model.box_classes
            box_classes = None if bare_boxes else box_classes
        self.labels = Renumbering(source.classes or ClassTable(), classes, where, places)
        own_boxes = ClassTable(of_boxes=True) if source.box_classes is None else source.box_classes
        self.boxes = Renumbering(own_boxes, box_classes, where)
        may_clash_later = bool(box_classes) and not source.repeatable  # its own may grow
        kept = self.labels.keeps_numbers and self.boxes.keeps_numbers
        self.keeps_numbers = kept and not may_clash_later

    def item(self, item: Item) -> Item:
        if self.keeps_numbers:
            return item
        label = None if item.label is None else self.labels.number(item.label)
        return _relabelled(item, label, self.boxes.number)

    def skip(self, skip: Skip) -> Skip:
        own = self.labels.name(skip.label) if isinstance(skip.label, int) else skip.label
        return dataclasses.replace(skip, label=own)

    def as_stored(self, item: Item) -> Item:
        """A renumbered item, with numbers for the names that the dataset has."""
        label = NO_LABEL if item.label is None else self.labels.stored_as(item.label)
        return _relabelled(item, label, self.boxes.stored_as)


def _relabelled(
    item: Item, label: int | str | None, box_label: Callable[[int | str], int | str]
) -> Item:
    if boxes := item.boxes:
        labels = list(map(box_label, boxes.labels))
        item = item.annotated(BOXES, dataclasses.replace(boxes, labels=labels))
    return item if label == item.label else dataclasses.replace(item, label=label)


def shared_classes(manifest: Manifest, splits: Collection[Manifest]) -> tuple[list[str], list[str]]:
    """Of labels and of boxes. The splits share their lists, but one may lag behind."""

    def longest(own: list[str], others: Iterable[list[str]]) -> list[str]:
        return max([own, *(each for each in others if each[: len(own)] == own)], key=len)

    return (
        longest(manifest.classes, (each.classes for each in splits)),
        longest(manifest.box_classes, (each.box_classes for each in splits)),
    )


def with_classes_of(manifest: Manifest, source: Source) -> Source:
    """A source that lists no classes of its own takes those of the dataset."""
    return dataclasses.replace(source, classes=source.classes or ClassTable(manifest.classes))
