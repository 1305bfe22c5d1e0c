"""What an append makes of each of a source's samples, and what stops it.

A sample whose picture, label and fields are stored is known, whatever its key: a source may have
moved, grown a level or been cut into other shards. Any other is new, unless it contradicts the
dataset.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from shardkit.packing.known import KnownSamples, Match
from shardkit.packing.labels import Relabelling
from shardkit.packing.sifting import appended_key
from shardkit.sources import keys
from shardkit.sources.base import Item, Skip
from shardkit.text import counted, lines

_SHOWN = 3
_MOST_SHIFTS = 64
_REMEDY = (
    "If the source is right and complete, --overwrite in place of --append packs it anew. To keep "
    "what is stored, undo the change or take these files out of the source. New samples need "
    "names of their own, or pack them apart and join the two datasets with `+`."
)


class Comparison:
    """Of one pass over a source with the dataset `own`, if there is one, and the other splits."""

    def __init__(
        self, labels: Relabelling, own: KnownSamples | None, others: Sequence[KnownSamples]
    ) -> None:
        self._labels, self._own, self._others = labels, own, others
        self.folder: keys.CommonFolder = None
        self.copies, self.first_copy = 0, ""  # of stored samples, under other file names
        self.lowest_met: int | None = None  # of the stored samples that the source has
        self._conflicts: list[tuple[str, str]] = []  # a name and a clause
        self._met = np.zeros(own.index.samples if own else 0, np.uint32)  # by a key's first row
        self._namesakes: list[str] = []  # of samples that may be changed ones
        self._altered: list[tuple[str, int]] = []  # known pictures with other fields
        self._shifts: dict[tuple[str, str], None] = {}  # how names start now, and how keys do

    def select(self, item: Item) -> Item | None:
        """The item if it is to be added."""
        item, own = self._labels.item(item), self._own
        self.folder = keys.shared(self.folder, keys.folder_of(item.name))
        as_stored = self._labels.as_stored(item)
        matches = own.matches(item, as_stored) if own else []
        if own and (same := next((match for match in matches if match.same), None)):
            if _is_meant_as_a_copy(own, item, same):
                return self._as_new(own, item, [])
            self._meet(own, item, same)
            return None
        if own and matches and not any(match.same_label for match in matches):
            key = own.key(matches[0].number)
            self._conflicts.append((item.name, f"it is stored with another label, as {key!r}"))
            return None
        for other in () if matches else self._others:
            if elsewhere := other.matches(item, as_stored, by_key=False):
                key, where = other.key(elsewhere[0].number), other.index.store.location
                self._conflicts.append((item.name, f"it is in {where}, as {key!r}"))
                return None
        return self._as_new(own, item, matches) if own else item

    def conflicts(self) -> dict[str, str]:
        """After the whole source: a clause for each sample that contradicts what is stored."""
        found = dict([*self._conflicts, *self._changed()])
        for known in filter(None, [self._own, *self._others]):
            clause = f"it seems to be in {known.index.store.location}, under another key"
            found = dict.fromkeys(known.unconfirmed(), clause) | found
        return {keys.key_of(name, self.folder): clause for name, clause in found.items()}

    def _meet(self, own: KnownSamples, item: Item, match: Match) -> None:
        if self.lowest_met is None or match.number < self.lowest_met:
            self.lowest_met = match.number
        rows = own.keys.of_sample(match.number)
        if item.keyless or rows.start in own.keys.namesakes(item.name):
            self._met[rows.start] += 1
            if not item.keyless and rows != own.keys.of(item.name):
                self._note_shift(own, item.name, match.number)
        else:  # a copy, which may have been written over another
            self._namesakes.append(item.name)
            self.copies += 1
            self.first_copy = self.first_copy or keys.key_of(item.name, None)

    def _note_shift(self, own: KnownSamples, name: str, number: int) -> None:
        if len(self._shifts) < _MOST_SHIFTS:
            rows = own.keys.of_sample(number)
            if all(own.keys.of(key) != rows for key in self._shifted(name)):
                key = own.key(number)
                end = keys.alike(name[::-1], key[::-1])
                self._shifts[name[: len(name) - end], key[: len(key) - end]] = None

    def _shifted(self, name: str) -> Iterable[str]:
        return (old + name[len(now) :] for now, old in self._shifts if name.startswith(now))

    def _as_new(self, own: KnownSamples, item: Item, matches: Sequence[Match]) -> Item:
        namesakes = own.keys.namesakes(item.name)
        for match in matches:
            if item.keyless or own.keys.of_sample(match.number).start in namesakes:
                self._altered.append((item.name, match.number))
                break
        if item.keyless and own.keys.of(item.name):
            key = appended_key(item.name, len(own.index.manifest.earlier) + 1)
            return dataclasses.replace(item, name=key)
        if not item.keyless and namesakes:
            self._namesakes.append(item.name)
        return item

    def _changed(self) -> Iterable[tuple[str, str]]:
        """A sample takes the place of a stored one, unless the source still has that one too."""
        if not (own := self._own):
            return

        def is_missed(rows: range) -> bool:
            return bool(rows) and self._met[rows.start] < len(rows)

        for name in self._namesakes:
            # The common folder of a part of a source lies deeper than that of the whole.
            tails = keys.tails(name)
            had = [*tails[: tails.index(keys.key_of(name, self.folder)) + 1], *self._shifted(name)]
            if any(is_missed(own.keys.of(key)) for key in had):
                yield name, "its key is stored with other content"
        for name, number in self._altered:
            if is_missed(own.keys.of_sample(number)):
                yield name, "it is stored with another caption, field, mask, twin or box"


def _is_meant_as_a_copy(own: KnownSamples, item: Item, match: Match) -> bool:
    """A program gave it a new key, and the stored one's was no mere position or file name."""
    if not item.key_given or keys.is_absolute(item.name):
        return False
    named = own.keys.of_sample(match.number) == own.keys.of_tail(item.name)
    return not (named or (key := own.key(match.number)).isdigit() or item.name in keys.tails(key))


def refusal(conflicts: Mapping[str, str], where: str) -> str:
    problem = (
        f"Nothing can be added, as {where} and the source disagree on "
        f"{counted(len(conflicts), 'sample')}."
    )
    shown = (f"  {key}: {conflicts[key]}" for key in sorted(conflicts)[:_SHOWN])
    return lines(problem, *shown, _REMEDY)


def first_difference(
    entries: Iterable[Item | Skip],
    labels: Relabelling,
    known: KnownSamples,
    progress: Callable[[], object],
) -> str | None:
    """A clause, unless the entries are those of the dataset's first pack."""
    count = 0
    for item in (labels.item(entry) for entry in entries if isinstance(entry, Item)):
        progress()
        matches = [each for each in known.matches(item, labels.as_stored(item)) if each.same]
        if matches and known.keys.of_sample(matches[0].number) == known.keys.of_tail(item.name):
            count += 1
        elif not known.is_bad(item):
            return f"{keys.key_of(item.name, None)!r} differs"
    packed = min(known.index.manifest.earlier_samples.values(), default=known.index.samples)
    return "samples are gone from it" if count < packed else None
