"""What a pack would make of a source, from its listing and a few of its samples."""

import dataclasses
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import warn
from shardkit.format import tar
from shardkit.format.annotations import BOXES, MASK, decode_mask
from shardkit.format.arrays import outlines
from shardkit.format.paired import annotation_of
from shardkit.format.record import NO_LABEL
from shardkit.packing.build import Build
from shardkit.packing.comparing import refusal
from shardkit.packing.findings import (
    ENOUGH_TO_TELL,
    describe_warnings,
    native_pixels,
    stop_if_wrong,
)
from shardkit.packing.gather import LABEL_BYTES
from shardkit.packing.resize import ResizeSettings, convert
from shardkit.packing.runs import Notes, PackedSample
from shardkit.packing.sizing import Sizing
from shardkit.sources.base import Detected, Item, Part, Skip, Source, plural_of, spread
from shardkit.sources.files import SkipsPart
from shardkit.sources.keys import key_of
from shardkit.text import byte_size, columns, counted, printable

_PARTS, _ENTRIES = 4, 4  # read of a split, and of each of those parts
_SHOWN = 3  # samples, and classes at either end
_LONGEST_CAPTION = 200
_CLASSES_SHOWN = 12  # of boxes, and values of a mask


@dataclass(frozen=True)
class SampleOutlook:
    key: str
    label: int | None  # None without a label, or if its name is numbered only after reading
    class_name: str | None
    caption: str | None
    mask_values: list[int] | None = None  # the lowest few
    boxes: list[int | str] | None = None  # the class of each
    arrays: dict[str, str] = field(default_factory=dict)  # the type and shape of each


@dataclass(frozen=True)
class LeftOut:
    reason: str
    count: int
    example: str


@dataclass(frozen=True)
class SplitOutlook:
    split: str
    samples: int | None  # None if only reading tells
    exact: bool  # whether the listing counted the samples, and their labels
    labels_from: str
    captions_from: str
    class_counts: dict[str, int]  # by name or number, largest first; of those read if not `exact`
    examples: list[SampleOutlook]
    left_out: list[LeftOut]
    estimated_bytes: int | None
    masks_from: str = ""
    boxes_from: str = ""
    pixels: str = ""  # the bands and type of native ones
    paired_from: dict[str, str] = field(default_factory=dict)  # by name, with their form
    size: int = 0  # the short side that larger pictures are shrunk to, or 0


@dataclass(frozen=True)
class AdditionOutlook:
    """What an append would make of one split."""

    path: str
    new: int
    known: int
    may_differ: int  # those that contradict the dataset, and so stop the append
    new_classes: list[str]


@dataclass(frozen=True)
class DryRun:
    """What `pack(..., dry_run=True)` understood. `str` gives what `--dry-run` prints."""

    kind: str
    description: str
    classes: list[str]  # empty if the labels have no names, or only reading tells them
    splits: list[SplitOutlook]
    warnings: list[str]
    box_classes: list[str] = field(default_factory=list)
    additions: list[AdditionOutlook] = field(default_factory=list)  # then `splits` has only the new

    def __str__(self) -> str:
        lines = [f"Source: {self.description} (--kind {self.kind})"]
        for split in self.splits:
            lines += ["", *_describe(split)]
        if names := self.box_classes:
            shown = ", ".join(
                f"{label} {name}" for label, name in enumerate(names[:_CLASSES_SHOWN])
            )
            more = f" and {len(names) - _CLASSES_SHOWN:,} more" * (len(names) > _CLASSES_SHOWN)
            lines += ["", f"Box classes: {shown}{more}"]
        for addition in self.additions:
            lines += ["", *_describe_addition(addition)]
        return "\n".join(map(printable, lines))


def summary(detected: Detected, sizing: Sizing) -> str:
    """The short form, which reads no sample."""
    lines = [f"Detected {detected.description} (--kind {detected.kind})."]
    for split, source in detected.splits.items():
        facts = [_samples(_count(source), source.label_counts is not None)]
        if source.labels_from and source.classes:
            facts.append(counted(len(source.classes), "class", "classes"))
        facts.append(f"labels from {source.labels_from}" if source.labels_from else "no labels")
        facts += ["no images"] * bool(source.main_member)
        facts += [f"captions from {source.captions_from}"] * bool(source.captions_from)
        facts += [f"{plural_of(key)} from {where}" for key, where in source.overlays_from.items()]
        facts += [f"boxes from {source.boxes_from}"] * bool(source.boxes_from)
        if (size := sizing.evaluation_size(split)) is not None and not source.main_member:
            facts.append(f"kept {f'up to {size:,} px' if size else 'whole'} for evaluation")
        if skips := len(_known_skips(source)):
            facts.append(f"{skips:,} left out")
        lines.append(f"  {split + ': ' if split else ''}{', '.join(facts)}")
    return "\n".join(map(printable, lines))


def foresee(
    detected: Detected, settings: Mapping[str, ResizeSettings], additions: list[AdditionOutlook]
) -> DryRun:
    """Without its warnings, which are raised. `settings` are each split's."""
    sources, notes = detected.splits, Notes()
    classes = next((list(each.classes) for each in sources.values() if each.classes), [])
    box_classes = next(
        (list(each.box_classes) for each in sources.values() if each.box_classes), []
    )
    splits = [
        _foresee_split(name, sources[name], classes, settings[name], notes) for name in sources
    ]
    shown = sum(len(split.examples) for split in splits)
    stop_if_wrong(notes.warnings, shown, unanimous=ENOUGH_TO_TELL if additions else 1)
    for message in describe_warnings(notes.warnings):
        warn(message)
    return DryRun(detected.kind, detected.description, classes, splits, [], box_classes, additions)


def foresee_addition(build: Build) -> tuple[Source, AdditionOutlook]:
    """Sift the whole source. The source that returns stands for what is new."""
    examples, skips, counts = _Examples(), list[Skip](), Counter[Any]()
    with build.sifted() as source:
        for entry in (entry for part in source.parts for entry in part.read()):
            if isinstance(entry, Skip):
                skips.append(entry)
            else:
                counts[NO_LABEL if entry.label is None else entry.label] += 1
                examples.items += [entry] * (len(examples.items) < _ENTRIES)
    if conflicts := build.conflicts():
        warn(refusal(conflicts, build.store.location))
    labels = build.labels.labels
    classes, _ = labels.finish([name for name in counts if isinstance(name, str)], NO_LABEL)
    gained = classes[len(labels.known) :] if counts else []
    known = build.filter.dropped if build.filter else 0
    parts = [examples, SkipsPart(skips)]
    new = dataclasses.replace(source, parts=parts, label_counts=counts, classes=classes)
    return new, AdditionOutlook(build.store.location, counts.total(), known, len(conflicts), gained)


class _Examples(Part):
    identity, size, count = "", 0, None

    def __init__(self) -> None:
        self.items: list[Item] = []

    def read(self, start: int = 0) -> Iterator[Item]:
        return iter(self.items[start:])


def _foresee_split(
    split: str, source: Source, classes: list[str], settings: ResizeSettings, all_notes: Notes
) -> SplitOutlook:
    parts = spread(_sample_parts(source), _PARTS)
    # Sorted, as a part gives its files in the order in which they lie on the disk.
    firsts = [sorted(itertools.islice(part.read(), _ENTRIES), key=_in_order) for part in parts]
    entries = [entry for row in itertools.zip_longest(*firsts) for entry in row if entry]
    items = [entry for entry in entries if isinstance(entry, Item)]
    notes = Notes()
    packed = {item.number: sample for item, sample in convert(entries, settings, notes)}
    all_notes.add(notes)
    sizes = [
        _tar_size([each.image.data, *each.fields.values()]) + LABEL_BYTES * (each.label is not None)
        for each in packed.values()
    ]
    box_classes = list(source.box_classes or ())
    examples = [_example(item, packed.get(item.number), classes, box_classes) for item in items]

    samples = _count(source)
    if samples is None and all(len(each) < _ENTRIES for each in firsts) and len(parts) < _PARTS:
        samples = len(items)
    likely = samples
    if likely is None and items:  # by bytes, as if all samples were like those read
        read = sum(_tar_size([item.image, *item.fields.values()]) for item in items)
        likely = sum(part.size for part in source.parts) * len(items) // read
    labels: Mapping = source.label_counts or Counter(item.label for item in items)
    return SplitOutlook(
        split,
        samples,
        source.label_counts is not None,
        source.labels_from,
        source.captions_from,
        _class_counts(labels, classes),
        examples[:_SHOWN],
        _by_reason(_known_skips(source) + notes.skips),
        likely * sum(sizes) // len(sizes) if sizes and likely else None,
        source.overlays_from.get(MASK, ""),
        source.boxes_from,
        str(native_pixels(notes.warnings) or ""),
        {
            form.name: f"{where}: {form}"
            for form in settings.paired
            if (where := source.overlays_from.get(annotation_of(form.name)))
        },
        0 if source.main_member else settings.options.size,
    )


def _in_order(entry: Item | Skip) -> float:
    return entry.number if isinstance(entry, Item) else math.inf


def _sample_parts(source: Source) -> list[Part]:
    return [part for part in source.parts if not isinstance(part, SkipsPart)]


def _known_skips(source: Source) -> list[Skip]:
    return [skip for part in source.parts if isinstance(part, SkipsPart) for skip in part.skips]


def _count(source: Source) -> int | None:
    if source.label_counts is not None:
        return sum(source.label_counts.values())
    counts = [part.count for part in _sample_parts(source)]
    return None if None in counts else sum(filter(None, counts))


def _tar_size(members: Iterable[bytes | memoryview]) -> int:
    return sum(tar.stored_size(len(member)) for member in members)


def _name(label: int | str | None, classes: Sequence[str]) -> str | None:
    if isinstance(label, int):
        return classes[label] if 0 <= label < len(classes) else None
    return label


def _class_counts(labels: Mapping[int | str | None, int], classes: list[str]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for label, count in labels.items():
        if label not in (None, NO_LABEL):
            counts[_name(label, classes) or str(label)] += count
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))


def _example(
    item: Item, packed: PackedSample | None, classes: list[str], box_classes: list[str]
) -> SampleOutlook:
    text = item.fields.get("txt", item.fields.get("caption"))
    caption = None if text is None else text.decode(errors="replace")[:_LONGEST_CAPTION]
    label = item.label if isinstance(item.label, int) and item.label != NO_LABEL else None
    values = boxes = None
    if packed and item.mask:
        values = np.unique(decode_mask(packed.fields[MASK]))[:_CLASSES_SHOWN].tolist()
    if packed and item.boxes:
        labels = json.loads(packed.fields[BOXES])["labels"]
        boxes = [_name(each, box_classes) or each for each in labels]
    key = key_of(item.name, None)
    arrays = outlines({item.main_member: item.image, **item.fields})
    return SampleOutlook(key, label, _name(item.label, classes), caption, values, boxes, arrays)


def _by_reason(skips: Sequence[Skip]) -> list[LeftOut]:
    examples = {skip.reason: skip.name for skip in reversed(skips)}
    counts = Counter(skip.reason for skip in skips)
    return [LeftOut(reason, count, examples[reason]) for reason, count in counts.most_common()]


def _samples(count: int | None, exact: bool) -> str:
    if count is None:
        return "samples not counted until they are read"
    return ("" if exact else "about ") + counted(count, "sample")


def _describe(split: SplitOutlook) -> list[str]:
    size = f", about {byte_size(split.estimated_bytes)} packed" if split.estimated_bytes else ""
    rows = [("Labels", split.labels_from or "none"), ("Captions", split.captions_from or "none")]
    annotations = ("Masks", split.masks_from), ("Boxes", split.boxes_from)
    rows += [(what, origin) for what, origin in annotations if origin]
    rows += [("Size", f"a short side of up to {split.size:,} px")] * bool(split.size)
    rows += [("Pixels", f"native: {split.pixels}")] * bool(split.pixels)
    rows += [("Paired", f"{name} from {origin}") for name, origin in split.paired_from.items()]
    counts = [f"{name} ({count:,})" for name, count in split.class_counts.items()]
    if counts and not split.exact:
        rows.append(("Classes", f"among the few samples read: {', '.join(counts[:_SHOWN])}"))
    elif counts:
        rows += [("Classes", f"{len(counts):,}"), ("Largest", ", ".join(counts[:_SHOWN]))]
        rows.append(("Smallest", ", ".join(counts[::-1][:_SHOWN])))
    for sample in split.examples:
        label = " ".join(
            str(each) for each in (sample.label, sample.class_name) if each is not None
        )
        caption = "" if sample.caption is None else f"  {sample.caption.strip()[:60]!r}"
        rows.append(("Sample", f"{sample.key}  {label or 'no label'}{caption}"))
        rows += [("", f"  {name}: {outline}") for name, outline in sample.arrays.items()]
        if values := sample.mask_values:
            more = " ..." * (len(values) == _CLASSES_SHOWN)
            rows.append(("", f"  mask values: {' '.join(map(str, values))}{more}"))
        if sample.boxes is not None:
            found = [f"{name} ({n:,})" for name, n in Counter(sample.boxes).most_common(_SHOWN * 2)]
            rows.append(("", f"  boxes: {', '.join(found) or 'none'}"))
    for left in split.left_out[:10]:
        rows.append(("Left out", f"{left.count:,}, such as {left.example}: {left.reason}"))
    heading = f"{split.split or 'One dataset'}: {_samples(split.samples, split.exact)}{size}"
    return [heading, *(f"  {line}" for line in columns(rows))]


def _describe_addition(addition: AdditionOutlook) -> list[str]:
    names = addition.new_classes
    listed = ", ".join(names[:_SHOWN] + ["..."] * (len(names) > _SHOWN))
    rows = [("New samples", f"{addition.new:,}"), ("There already", f"{addition.known:,}")]
    rows += [("In conflict", f"{addition.may_differ:,}")] * bool(addition.may_differ)
    rows.append(("New classes", f"{len(names):,}: {listed}" if names else "none"))
    return [f"Appending to {addition.path}", *(f"  {line}" for line in columns(rows))]
