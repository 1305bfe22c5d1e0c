"""Class names and their labels. Whatever matches a name or checks a label does it here."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from shardkit.errors import ShardkitError
from shardkit.format.record import NO_LABEL
from shardkit.text import MISSING, as_integer, fold

_NUMBERS = re.compile(r"[-+(\[]?[0-9.][-+0-9.,;eE%)\]' \xa0\u202f]*")


class ClassTable(list[str]):
    """Class names in label order. Empty if the labels are bare numbers, or not yet read.

    A name may stand twice, as ImageNet's "crane" does, but cannot then be matched. In each method,
    `where` starts the message of a ShardkitError.

    Args:
        of_boxes: whether they are the classes of boxes, which always have a label.
        given: whether the user gave the list, so that the text "3" may be a place in it.
        first: the number that the list's file, and so the source, gives the label 0.
        as_written: that file's lines with their numbers, which may belong to the names.
        may_have_title: whether the first name may be a title, which would shift every label.
    """

    def __init__(
        self,
        names: Iterable[str] = (),
        *,
        of_boxes: bool = False,
        given: bool = False,
        first: int = 0,
        as_written: Sequence[str] = (),
        may_have_title: bool = False,
    ) -> None:
        super().__init__(names)
        self.of_boxes, self.given, self.first, self.as_written = of_boxes, given, first, as_written
        self.may_have_title = may_have_title

    @property
    def flag(self) -> str:
        return "--box-classes" if self.of_boxes else "--classes"

    def starts_with(self, other: Sequence[str]) -> bool:
        """Whether the labels of `other` mean the same here."""
        return self[: len(other)] == list(other)

    def merge(self, other: Sequence[str], ignore_case: bool = False) -> "ClassTable":
        """These classes with their labels, followed by those of `other` that are new.

        With `ignore_case`, its "Cat" is this table's "cat", unless it has both.
        """
        if list(other[: len(self)]) == self:
            return self._with(other)
        exact = set(self)
        loose = set(map(fold, exact.difference(other) if ignore_case else ()))
        return self._with(self + [n for n in other if n not in exact and fold(n) not in loose])

    def grow(self, other: Sequence[str]) -> None:
        """`merge`, in place."""
        self[:] = self.merge(other)
        vars(self).pop("_labels", None)

    def renumbering(
        self, other: Sequence[str], where: str, used: Iterable[int] | None = None
    ) -> dict[int, int]:
        """From the labels of `other` to this table's, by name. Only those `used` must be here."""
        if self.starts_with(other):
            return {label: label for label in range(len(other))}
        labels = range(len(other)) if used is None else used
        names = {label: other[label] for label in labels if 0 <= label < len(other)}
        numbers = self.match(names.values(), where)
        return {label: numbers[name] for label, name in names.items()}

    def number(self, value: object, where: str) -> int:
        """The label for a name, or for a whole number that counts as the table does."""
        if isinstance(value, str) and value:
            return self.match([value], where)[value]
        has = f"{where} has the {self._noun} {value!r:.60}"
        if not isinstance(value, int | float) or value % 1:
            remedy = "" if self.of_boxes else " Pass --label-column none to keep it as metadata."
            raise ShardkitError(f"{has}, which is not one whole number or a name.{remedy}")
        if value == NO_LABEL and not self.of_boxes:
            return NO_LABEL
        if not 0 <= value < (2**31 if self.of_boxes else 2**63):
            none = "" if self.of_boxes else ", and -1 means none"
            raise ShardkitError(f"{has}. Labels start at 0{none}.")
        if self and not 0 <= value - self.first < len(self):
            raise ShardkitError(
                f"{has}, but the class list has {len(self):,} names and labels start at "
                f"{self.first}. Give {self.flag} a list with a line for each label. A number "
                "before each name says where they start."
            )
        return int(value) - self.first

    def match(self, names: Iterable[str], where: str) -> dict[str, int]:
        """Each name's label. Letter case matters only where the table makes it matter."""
        exact, folded = self._labels
        found = {name: exact.get(name) or folded.get(fold(name), []) for name in sorted(names)}
        if unknown := [name for name, labels in found.items() if not labels]:
            more = f" (and {len(unknown) - 1:,} more)" if len(unknown) > 1 else ""
            start = f"starts with {self[0]!r} and " if self else ""
            origin = self.flag + ("" if self.of_boxes else " or else the first split")
            raise ShardkitError(
                f"{where}: the class {unknown[0]!r}{more} is not in the class list, which {start}"
                f"comes from {origin}. Correct its name, or give {self.flag} a list with it."
            )
        for name, labels in found.items():
            if len(labels) > 1:
                raise ShardkitError(
                    f"{where}: the class {name!r} is in the class list twice, as labels "
                    f"{labels[0]} and {labels[1]}. Remove or rename one."
                )
        numbers = {name: labels[0] for name, labels in found.items()}
        used = set(numbers.values())
        if self.may_have_title and len(self) - 1 == len(used) > 1 and 0 not in used:
            raise ShardkitError(
                f"{where} has every class of {self.flag} but the first, {self[0]!r}, which may be "
                "a title. Delete that line, or put it in double quotes if it is a class."
            )
        return numbers

    def number_column(
        self, cells: Collection[str], where: str
    ) -> tuple["ClassTable", dict[str, int]]:
        """The classes, and the label of each of a column's distinct values: names or numbers."""
        blank = {cell: NO_LABEL for cell in cells if not cell}
        filled = sorted(set(cells) - blank.keys())
        for table in (self, self._with(self.as_written)):
            if {*map(fold, filled)} <= {*map(fold, table)}:
                return table, blank | table.match(filled, where)
        integers = {cell: number for cell in filled if (number := as_integer(cell)) is not None}
        words = [cell for cell in filled if cell not in integers]
        if integers and all(fold(word) in MISSING for word in words):
            values = dict.fromkeys(words, NO_LABEL) | integers
            return self, blank | {cell: self.number(value, where) for cell, value in values.items()}
        if not self:
            self._check_names(words, len(integers), where)
        table = self or self._with(filled)
        return table, blank | table.match(filled, where)

    def complete(
        self, names: Collection[str], highest: int = NO_LABEL
    ) -> tuple["ClassTable", dict[str, int]]:
        """The classes and the label of each name, once all of a source's samples have been read.

        `names` are the labels that came as text, and `highest` is the largest of the others.
        """
        if names and highest >= 0 and not self:
            raise ShardkitError(
                f"Some {self._noun}s are numbers, and some are names such as {min(names)!r}. Give "
                f"{self.flag} a list in which the numbers are places."
            )
        if self and highest >= len(self):
            raise ShardkitError(
                f"The source has the {self._noun} {highest}, but the class list has only "
                f"{len(self):,} names, which count from 0. Give {self.flag} a full list."
            )
        if self.given:
            return self.number_column(names, "The source")
        table = self or self._with(sorted(names))
        return table, table.match(names, "The source")

    @property
    def _noun(self) -> str:
        return "box label" if self.of_boxes else "label"

    @functools.cached_property
    def _labels(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """By name, and by folded name."""
        exact, folded = defaultdict(list), defaultdict(list)
        for label, name in enumerate(self):
            exact[name].append(label)
            folded[fold(name)].append(label)
        return exact, folded

    def _with(self, names: Iterable[str]) -> "ClassTable":
        return ClassTable(names, of_boxes=self.of_boxes)

    def _check_names(self, words: list[str], integers: int, where: str) -> None:
        """Refuse values that were probably not meant as the names of different classes."""
        remedy = f"If they are all class names, list them in a file for {self.flag}."
        if listed := next((word for word in words if re.match(r"""\[\s*['"\]]""", word)), None):
            raise ShardkitError(
                f"{where}: the label {listed!r} is a list of tags, and a sample has one label. "
                "Pass --label-column none to keep the column as metadata."
            )
        if all(map(_NUMBERS.fullmatch, words)):
            raise ShardkitError(
                f"{where}: the label {words[0]!r} is not one whole number. Correct it, or pass "
                f"--label-column none to keep the column as metadata. {remedy}"
            )
        if len(words) <= 2 and integers > len(words):
            raise ShardkitError(f"{where}: the label {words[0]!r} stands among numbers. {remedy}")
        spellings: dict[str, str] = {}
        for word in words:
            if (other := spellings.setdefault(fold(word).rstrip("."), word)) != word:
                raise ShardkitError(
                    f"{where}: the labels {other!r} and {word!r} may be one class or two. Spell "
                    f"them alike, or list the classes in a file for {self.flag}."
                )
