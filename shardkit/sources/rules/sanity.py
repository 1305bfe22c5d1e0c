"""Results that are rarely meant. Each is a warning, which a flag settles."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardkit.errors import warn
from shardkit.sources.base import SourceOptions
from shardkit.sources.names import WORDNET_ID
from shardkit.sources.rules.columns import are_sentences

_MANY = 20  # samples, below which a class for each is no surprise


def warn_of_odd_labels(
    splits: Iterable[Mapping[int, int]],
    classes: Sequence[str],
    kind: str,
    options: SourceOptions,
    where: str,
) -> None:
    """`splits` holds the samples of each label in each split, with -1 for none."""
    counts: Counter[int] = Counter()
    for split in splits:
        counts.update(split if max(split, default=-1) >= 0 else {})
    used = {label: count for label, count in counts.items() if label >= 0}
    labelled, samples = sum(used.values()), sum(counts.values())
    if not labelled:
        return
    by_folder = kind in ("folder", "archive") and not options.labels
    without = "--kind flat" if by_folder else "--label-column none"
    if 2 * labelled < samples and not options.classes:
        warn(
            f"Only {labelled:,} of the {samples:,} samples of {where} have a label. Check "
            f"--label-column, pass {without} for no labels, or confirm them with --classes."
        )
    are_imagenets = len(used) > 1 and classes and all(map(WORDNET_ID.fullmatch, classes))
    if options.classes or options.kind == "classes" or are_imagenets:
        return
    remedy = f"Pass {without} for no labels, or confirm the classes with --classes."
    # A split with bare numbers may go past the names of another.
    named = Counter({classes[label]: n for label, n in used.items() if label < len(classes)})
    if len(used) == 1 and labelled > 1:
        warn(f"All labelled samples of {where} have one class, {[*named, *used][0]!r}. {remedy}")
    elif not by_folder and named and are_sentences(named) and len(named) > 2:
        warn(f"The classes of {where} look like sentences, such as {min(named)!r}. {remedy}")
    elif labelled >= _MANY and 5 * len(used) > 4 * labelled:
        warn(f"{where} has {len(used):,} classes for {labelled:,} samples, like ids. {remedy}")
    elif not by_folder and (tags := _tag_list(named)):
        warn(
            f"The labels of {where} look like lists of tags, such as {tags!r}, and each list "
            f"becomes one class. Pass {without} to keep them as metadata, or confirm the classes "
            "with --classes."
        )
    elif kind == "tfrecord" and not classes and 0 not in used:
        warn(
            f"No sample of {where} has the label 0, so its labels may count from 1, as those of "
            "TensorFlow's ImageNet scripts do. They are kept as they are. To start them at 0, give "
            "--classes a list that is numbered from 1, and add --overwrite."
        )
    elif odd := _out_of_order(classes):
        warn(
            f"The classes of {where} are numbers, but are sorted as text: {odd!r} gets the label "
            f"{classes.index(odd)}. Give their order with --classes."
        )


def _out_of_order(classes: Sequence[str]) -> str | None:
    """The first of numbered names, such as `10` or `class10`, that is not in its number's place."""
    parts = [re.fullmatch(r"(\D*)([0-9]{1,18})", name) for name in classes]
    numbers = {part.string: int(part[2]) for part in parts if part}
    if len(numbers) < len(classes) or len({part[1] for part in parts if part}) > 1:
        return None
    pairs = zip(classes, sorted(classes, key=numbers.__getitem__), strict=True)
    return next((name for name, right in pairs if name != right), None)


def _tag_list(names: Collection[str]) -> str | None:
    """A name that is made of the same few words as the others, in another combination."""
    words = {name: frozenset(re.split(r"[\s,;|]+", name)) for name in sorted(names)}
    several = [name for name in words if len(words[name]) > 1]
    combinations = Counter(words.values())
    for name in several:
        if combinations[words[name]] > 1 or all(word in words for word in words[name]):
            return name
    vocabulary = {word for each in words.values() for word in each}
    return several[0] if len(words) > len(vocabulary) else None


def warn_of_overlap(name: str, first: str, second: str, where: str) -> None:
    warn(
        f"{name!r} of {where} is in both {first} and {second}, and others may be. Remove it from "
        "one, or give --labels a table of the images to keep."
    )
