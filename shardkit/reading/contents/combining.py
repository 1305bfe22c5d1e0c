"""The operations that make one `Composition` from others, each with the check of its arguments."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from numbers import Real
from typing import Any, cast

import numpy as np

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.annotations import BOXES
from shardkit.format.arrays import is_array_member, name_of
from shardkit.format.classes import ClassTable
from shardkit.format.index import Index
from shardkit.format.record import NO_LABEL
from shardkit.plan import randomness
from shardkit.plan.groups import NoGroup, group_share
from shardkit.plan.shares import lasting_share
from shardkit.plan.weights import MAX_EPOCH
from shardkit.reading.contents.composition import Component, Composition, without_empty
from shardkit.reading.contents.given import GivenField, GivenValues


def select(source: Composition, which: Any) -> Composition:
    selection = source.selection
    kept, mask = _kept(which, selection.count)
    masks = np.split(source.by_place(mask), selection.starts[1:-1])
    choices = [each.select(own) for each, own in zip(selection.choices, masks, strict=True)]
    labels = None if source.given_labels is None else source.given_labels[kept]
    places = None
    if source.places is not None or kept is not mask:
        old = source.places_of(np.flatnonzero(mask) if kept is mask else kept)
        places = old.argsort().argsort() if (np.diff(old) < 0).any() else None
    return dataclasses.replace(source.with_choices(choices), given_labels=labels, places=places)


def split(
    source: Composition, fraction: float, seed: int, stratify: bool, groups: Any
) -> list[Composition]:
    if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise UsageError(f"`fraction` must lie between 0 and 1, not {fraction!r}.")
    if stratify and groups is not None:
        raise UsageError(
            "`stratify` and `groups` exclude each other: to keep each class's share, a group would "
            "have to change sides as the dataset grows. Give one of them."
        )
    key = randomness.key("split", seed)
    if groups is not None:
        mask = _share_of_groups(source, groups, float(fraction), key)
    else:
        strata = np.broadcast_to(np.uint8(0), source.selection.count)
        if stratify:
            strata = _strata(source.by_place(source.read_labels()))
        mask = source.by_number(lasting_share(source.selection, strata, float(fraction), key))
    return [select(source, mask), select(source, ~mask)]


def with_fields(source: Composition, fields: Mapping[str, Any]) -> Composition:
    given = [GivenValues(name, each, source.selection.count) for name, each in fields.items()]
    members = [*source.fields, *(each.member for each in given)]
    for each in given:
        _check_given_name(source, each, members)
    if len({each.member for each in given}) < len(given):
        raise UsageError(f"Two of {', '.join(fields)} would be the same member. Rename one.")

    def with_own(component: Component, first: int) -> Component:
        place = component.choice.chosen, first, source.numbers
        own = {each.member: GivenField(each, *place) for each in given}
        return dataclasses.replace(component, given={**component.given, **own})

    components = map(with_own, source.components, source.selection.starts.tolist())
    return dataclasses.replace(source, components=tuple(components))


def with_labels(source: Composition, values: Any, classes: Iterable[str] | None) -> Composition:
    labels, count = _numbers("labels", values), source.selection.count
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise UsageError(
            f"`labels` must have the shape ({count},) or ({count}, K), not {labels.shape}."
        )
    labels = labels.astype(labels.dtype.newbyteorder("="), order="C")  # a copy, and fit for torch
    if classes is None:
        kept = source.classes if _can_name(source.classes, labels) else []
        return dataclasses.replace(source, classes=kept, given_labels=labels)
    names = [] if isinstance(classes, str) else list(classes)
    if isinstance(classes, str) or len({n for n in names if isinstance(n, str)}) < len(names):
        raise UsageError("`classes` must be a list of names, all different.")
    if names and not _can_name(names, labels):
        raise UsageError(
            f"{len(names):,} `classes` do not fit these labels, which must then be whole numbers "
            f"from -1 (none) to {len(names) - 1:,}, or have a column for each class."
        )
    return dataclasses.replace(source, classes=list(map(str, names)), given_labels=labels)


def weighted(source: Composition, values: Any) -> Composition:
    weights, selection = _numbers("weights", values), source.selection
    if weights.shape not in ((), (selection.count,)):
        raise UsageError(
            f"`weights` must be a number, or one for each of the {selection.count:,} samples, not "
            f"of shape {weights.shape}."
        )
    if not 0 <= weights.min(initial=0) <= float(weights.max(initial=0)) <= MAX_EPOCH:
        wrong = weights[~((weights >= 0) & (weights.astype(float) <= MAX_EPOCH))][0]
        raise UsageError(f"`weights` must lie between 0 and {MAX_EPOCH:,}, and one is {wrong}.")
    choices = selection.choices
    factors = [weights] * len(choices)
    if weights.ndim:
        factors = np.split(source.by_place(weights), selection.starts[1:-1])
    choices = [each.times(factor) for each, factor in zip(choices, factors, strict=True)]
    return _within_limit(source.with_choices(choices))


def mix(sources: Sequence[Composition], values: Any, samples: int | None) -> Composition:
    shares = _numbers("proportions", values).astype(np.float64)
    if shares.shape != (len(sources),) or not (0 < shares.sum() < np.inf and shares.min() >= 0):
        raise UsageError(
            f"`proportions` must be a number for each of the {len(sources)} datasets, none "
            f"negative and not all 0, not {values!r}."
        )
    samples = sum(each.selection.count for each in sources) if samples is None else samples
    scaled = []
    for source, share in zip(sources, shares.tolist(), strict=True):
        if share and not source.selection.weight:
            raise UsageError(f"Cannot mix in {source.location}: none of its samples is delivered.")
        wanted = samples * share / sum(shares.tolist())
        scaled.append(weighted(source, wanted and wanted / float(source.selection.weight)))
    return concatenate(scaled)


def concatenate(sources: Sequence[Composition]) -> Composition:
    classes = functools.reduce(ClassTable.merge, [each.classes for each in sources], ClassTable())
    for source in sources:
        if classes and not source.classes and _has_labels(source):
            raise UsageError(
                f"The labels of {source.location} have no class names, and those of the other "
                "dataset have. Name them: dataset.with_labels(dataset.targets, classes=[...])."
            )
    _check_pixels([index for source in sources for index in source.indexes])
    _check_box_classes([index for source in sources for index in source.indexes])
    sources = [_renumbered(each, classes) for each in sources]
    components = without_empty([each for source in sources for each in source.components])
    given = any(each.given_labels is not None for each in sources)
    labels = _joined([each.read_labels() for each in sources]) if given else None
    places = None
    if any(each.places is not None for each in sources):
        own = [each.places_of(np.arange(each.selection.count)) for each in sources]
        firsts = np.cumsum([0, *map(len, own)])
        places = np.concatenate([first + each for first, each in zip(firsts, own, strict=False)])
    return _within_limit(Composition(components, classes, labels, places))


def _check_pixels(indexes: Sequence[Index]) -> None:
    first = indexes[0]
    for index in indexes:
        if index.manifest.native_pixels != first.manifest.native_pixels:
            ours, theirs = (each.manifest.native_pixels or "none" for each in (first, index))
            raise UsageError(
                f"{first.store.location} and {index.store.location} have different native pixels "
                f"({ours}, and {theirs}), so no batch can hold both. Give each a Reader of its own."
            )


def _share_of_groups(source: Composition, groups: Any, fraction: float, key: int) -> np.ndarray:
    count = source.selection.count
    if (
        isinstance(groups, str | Mapping | Set)
        or not isinstance(groups, Sized)
        or len(groups) != count
    ):
        raise UsageError(
            f"`groups` must have a value for each of the {count:,} samples, as "
            "dataset.column(NAME) has."
        )
    try:
        mask = group_share(cast(Iterable[Any], groups), fraction, key)
    except NoGroup as error:
        raise UsageError(
            f"`groups` has {error.value!r} for {source.describe(error.number)}. Give each sample "
            "text, a number, a date or a tuple of them; its key makes it a group by itself."
        ) from None
    if count and mask.all() == mask.any():
        warn("All groups fell on one side of the split. With so few, try another `seed`.")
    return mask


def _check_given_name(source: Composition, given: GivenValues, members: Sequence[str]) -> None:
    name, member = given.name, given.member
    taken = {"cls", "json"}  # `with_labels` and `column` would not see them
    for manifest in (index.manifest for index in source.indexes):
        taken |= {*manifest.annotations, *manifest.fields[: manifest.has_images]}
    if not given.is_array and not re.fullmatch(r"[^\sA-Z/]+", name):
        raise UsageError(f"A field of text or bytes needs a name in lower case, not {name!r}.")
    if taken & {name, member}:
        raise UsageError(f"with_fields() cannot replace {name!r}. Choose another name.")
    arrays = {name_of(each) for each in members if is_array_member(each)}
    if (name in members and name != member) if given.is_array else name in arrays:
        kinds = ("bytes", "arrays") if given.is_array else ("arrays", "bytes")
        raise UsageError(f"`{name}` has {kinds[0]} already, so give {kinds[1]} another name.")


def _check_box_classes(indexes: Sequence[Index]) -> None:
    """Stored box labels are delivered as they are, so they must mean the same everywhere."""
    longest = max(indexes, key=lambda index: len(index.manifest.box_classes))
    names = ClassTable(longest.manifest.box_classes)
    for index in indexes:
        own = index.manifest.box_classes
        unnamed = not own and BOXES in index.manifest.annotations
        if not names.starts_with(own) or (names and unnamed):
            raise UsageError(
                f"The boxes of {index.store.location} and {longest.store.location} have different "
                "classes. Pack both with the same --box-classes, or both into one dataset, which "
                "matches them by name."
            )


def _renumbered(source: Composition, classes: ClassTable) -> Composition:
    """With the labels that its classes have in `classes`."""
    own, labels = source.classes, source.given_labels
    try:
        numbers = classes.renumbering(own, f"Cannot join {source.location}")
    except ShardkitError as error:
        raise UsageError(f"{error} with_labels(labels, classes=[...]) sets the names.") from None
    new = np.array(list(numbers.values()))
    if labels is not None and labels.ndim == 2 and own:
        wider = np.zeros((len(labels), len(classes)), labels.dtype)
        wider[:, new] = labels
        return dataclasses.replace(source, classes=classes, given_labels=wider)
    if classes.starts_with(own):
        return source
    if labels is not None:
        labels = np.append(new, NO_LABEL)[labels]
        return dataclasses.replace(source, classes=classes, given_labels=labels)

    def renumber(component: Component) -> Component:
        old = component.renumbering
        return dataclasses.replace(component, renumbering=new if old is None else new[old])

    components = tuple(map(renumber, source.components))
    return dataclasses.replace(source, components=components, classes=classes)


def _joined(labels: list[np.ndarray]) -> np.ndarray:
    kinds = {(each.shape[1:], each.ndim == 1 and each.dtype.kind == "f") for each in labels}
    if len(kinds) > 1:
        found = " and ".join(f"{each.dtype} of shape {each.shape}" for each in labels)
        raise UsageError(
            f"Cannot join labels that are {found}. Make them alike with with_labels()."
        )
    return np.concatenate(labels)


def _has_labels(source: Composition) -> bool:
    """`pack` stores labels as `cls`, which spares reading a large index to find none."""
    manifests = [index.manifest for index in source.indexes]
    bare = all("cls" not in each.fields and "indexed" not in each.origin for each in manifests)
    if bare and source.given_labels is None:
        return False
    return bool((source.read_labels() != NO_LABEL).any())


def _can_name(classes: Sequence[str], labels: np.ndarray) -> bool:
    """Whether the classes can be the names of these labels."""
    if labels.ndim == 2:
        return bool(labels.shape[1] == len(classes))
    whole = labels.dtype.kind in "iu"
    return whole and NO_LABEL <= int(labels.min(initial=0)) <= labels.max(initial=0) < len(classes)


def _strata(labels: np.ndarray) -> np.ndarray:
    """A small number for each class."""
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise UsageError(
            "`stratify` needs one whole-number label for each sample. Split before with_labels()."
        )
    least, most = int(labels.min(initial=0)), int(labels.max(initial=0))
    if most - least > len(labels):
        return np.unique(labels, return_inverse=True)[1]
    groups = np.empty(len(labels), np.min_scalar_type(most - least))
    np.subtract(labels, least, out=groups, dtype=np.int64, casting="unsafe")
    return groups


def _kept(which: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """What indexes the samples in the order asked for, and their mask, which may be the same."""
    if isinstance(which, slice):
        which = np.arange(*which.indices(count))
    numbers = _numbers("which", sorted(which) if isinstance(which, set | frozenset) else which)
    if numbers.dtype == bool and numbers.shape == (count,):
        return numbers, numbers
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise UsageError(
            f"select() takes a mask of {count:,} booleans, or whole sample numbers, not "
            f"{numbers.dtype} of shape {numbers.shape}."
        )
    mask = np.zeros(count, bool)
    if numbers.size:
        for number in int(numbers.min()), int(numbers.max()):
            if not -count <= number < count:
                raise UsageError(f"Cannot select sample {number} of a dataset of {count:,}.")
        mask[numbers] = True
    if np.count_nonzero(mask) < len(numbers):
        raise UsageError(
            "select() was given a sample number twice. For a mask, pass booleans; to repeat "
            "samples, use weighted()."
        )
    return numbers.astype(np.int64) % max(count, 1), mask


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged, or a tensor on a GPU
        raise UsageError(f"`{name}` must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"`{name}` must be an array of numbers, not of {array.dtype}.")
    return array


def _within_limit(source: Composition) -> Composition:
    selection = source.selection
    heaviest = max(np.max(each.weight) for each in selection.choices)
    if heaviest > MAX_EPOCH or selection.epoch_length > MAX_EPOCH:
        raise UsageError(f"An epoch can have at most {MAX_EPOCH:,} samples. Lower the weights.")
    return source
