"""The labels of a source that may name its own classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardkit.errors import ShardkitError
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL


@dataclass(frozen=True)
class Numbering:
    """From a source's raw values to labels. Names are left for `ClassTable.complete`."""

    classes: ClassTable
    places: Mapping[int, int] | None = None  # in `classes`, of the source's own labels

    @classmethod
    def of(cls, own: Sequence[str] | None, classes: ClassTable, where: str) -> "Numbering":
        """A list from the user that shares no name with the source's only renames the labels."""
        if not own:
            return cls(classes)
        if not classes or classes == own or (classes.given and {*own}.isdisjoint(classes)):
            return cls(
                ClassTable(classes or own)
            )  # the source counts from 0, however the list does
        return cls(classes, classes.renumbering(own, where))

    def label(self, value: object, where: str) -> int | str:
        if isinstance(value, str):
            return value or NO_LABEL
        if self.places is None or value == NO_LABEL or not isinstance(value, int | float):
            return self.classes.number(value, where)
        if value not in self.places:
            raise ShardkitError(f"{where} has the label {value}, which the source gives no name.")
        return self.places[int(value)]
