"""TFRecord files of `tf.Example`, as TFDS and TensorFlow's ImageNet scripts write them."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.sources.base import (
    Detected,
    Item,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    digest,
)
from shardkit.sources.class_lists import Numbering
from shardkit.sources.containers import ROW_BITS, field_name, image_extension, open_splits
from shardkit.sources.kinds import Found
from shardkit.sources.paths import beside, read_if_there
from shardkit.sources.rules.columns import LABEL_NAMES, caption_column, choose
from shardkit.sources.tables import as_fields
from shardkit.sources.text import Text
from shardkit.sources.tf_examples import Example, read_examples
from shardkit.sources.volumes import Member, prefetch_range
from shardkit.sources.volumes.folder import path_of

_PROBES = 16  # the records by which a split's features are judged
_IMAGE_NAMES = (("imageencoded", "image", "img"),)
_KEY_NAMES = ("image/filename", "file_name", "filename", "id")
# Names go first, as only some scripts count from 1. ImageNet has two classes with the text "crane".
_LABEL_NAMES = (("imageclasssynset",), ("imageclasstext",), ("imageclasslabel",), *LABEL_NAMES)
_NUMBER = "image/class/label"


@dataclass(frozen=True)
class Features:
    image: str
    label: str | None
    key: str | None
    caption: str | None
    lists: frozenset[str]  # the format cannot tell a value from a list of one
    numbering: Numbering


def open_files(found: Found, options: SourceOptions) -> Detected:
    by_folder = {os.path.dirname(path): path for path in map(path_of, found.files)}
    infos = {folder: _dataset_info(path) for folder, path in by_folder.items()}
    _refuse_several(sorted(folder for folder in infos if infos[folder]))
    labelled: list[Features] = []

    def open_split(files: list[Member]) -> Source:
        paths = [path_of(file) for file in files]
        probes = _probe(paths)
        features = _features(probes, paths[0], options, found.classes)
        labelled.extend([features] if features.label else [])
        if features.label and features.label != labelled[0].label:
            raise ShardkitError(
                f"{paths[0]} has its labels in {features.label!r}, and another split in "
                f"{labelled[0].label!r}. Choose one that both have with --label-column."
            )
        sizes = [len(image) for probe in probes if (image := _single(probe, features.image))]
        mean = sum(sizes) / len(sizes)
        parts = []
        for number, (file, path) in enumerate(zip(files, paths, strict=True)):
            listed = _listed_count(path, infos[os.path.dirname(path)])
            count = round(file.size / (mean + 100)) if listed is None else listed
            base = number << ROW_BITS
            parts.append(ExamplesPart(path, file.name, base, features, file.size, count, listed))
        source = Source(parts, "", features.numbering.classes or None)
        source.labels_from = f"feature {features.label!r}" if features.label else ""
        source.captions_from = f"feature {features.caption!r}" if features.caption else ""
        return source

    return Detected("tfrecord", "TFRecord of tf.Example", open_splits(found, open_split))


@dataclass
class ExamplesPart(Part):
    """A whole file: nothing marks where a record starts."""

    path: str
    name: str
    base: int
    features: Features
    size: int
    count: int
    listed: int | None  # the records that TFDS says it has

    def __post_init__(self) -> None:
        self.identity = digest(["examples", self.base])

    def prefetch(self) -> None:
        prefetch_range(self.path, 0, self.size)

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        row = start
        for example in read_examples(self.path, start):
            yield self._entry(row, example)
            row += 1
        if self.listed is not None and row < self.listed:
            raise ShardkitError(
                f"{self.path} is cut short: it has {row:,} records, and dataset_info.json lists "
                f"{self.listed:,}. Download or copy it again."
            )

    def _entry(self, row: int, example: Example | Unreadable) -> Item | Skip:
        features, name = self.features, f"{self.name}/{row}"
        if isinstance(example, Unreadable):
            return Skip(name, str(example))
        keyless = True
        if isinstance(key := _single(example, features.key), bytes) and key:
            name, keyless = key.decode(errors="surrogateescape"), False
            del example[str(features.key)]
        if not isinstance(image := _single(example, features.image), bytes):
            return Skip(name, f"the record has no {features.image!r}")
        label = self._label(example, row) if features.label else None
        fields, others = {}, {}
        for feature in sorted(example.keys() - {features.image, features.label}):
            value = _single(example, feature)
            if isinstance(value, bytes) and not _is_text(value):  # such as a mask
                fields[field_name(feature, image_extension(value) or "bin")] = value
                continue
            values = [_decoded(each) for each in example[feature]]
            others[feature] = values if value is None or feature in features.lists else values[0]
        fields |= as_fields(others, features.caption)
        return Item(self.base + row, name, image, label, fields, keyless=keyless)

    def _label(self, example: Example, row: int) -> int | str:
        feature, where = str(self.features.label), f"Record {row:,} of {self.path}"
        values = [_decoded(value) for value in example.get(feature, ()) if value != b""]
        if not values and feature != _NUMBER and _single(example, _NUMBER) not in (None, 0, -1):
            raise ShardkitError(
                f"{where} has a label but no {feature!r}. Pass --label-column {_NUMBER}."
            )
        value = values[0] if len(values) == 1 else values or NO_LABEL
        return self.features.numbering.label(value, where)


def _probe(paths: Sequence[str]) -> list[Example]:
    records = itertools.islice(itertools.chain.from_iterable(map(read_examples, paths)), _PROBES)
    if examples := [record for record in records if isinstance(record, dict)]:
        return examples
    raise ShardkitError(f"{paths[0]} is empty, or its records are not tf.Example.")


def _features(
    probes: list[Example], path: str, options: SourceOptions, given: ClassTable
) -> Features:
    every = sorted({name for probe in probes for name in probe})
    singles = {
        name: values
        for name in every
        if (values := [v for probe in probes if (v := _single(probe, name)) not in (None, b"")])
    }
    binary = [name for name, values in singles.items() if all(type(v) is bytes for v in values)]
    images = [name for name in binary if any(map(image_extension, singles[name]))]
    if not images:
        raise ShardkitError(
            f"No feature of {path} holds an image file, such as a JPEG or PNG, and raw pixels are "
            f"not read. It has: {', '.join(every)}."
        )
    image = choose(images, options.image_column, _IMAGE_NAMES, "--image-column", path)
    if not image and len(images) > 1:
        raise ShardkitError(
            f"Cannot tell which feature of {path} holds the images. Pass --image-column with one "
            f"of: {', '.join(images)}."
        )
    lists = {name for probe in probes for name, values in probe.items() if len(values) != 1}
    lists |= {name for name in every if re.search(r"(^|/)objects?/", name)}
    scalars = [name for name in singles if name not in lists and name not in images]
    label = choose(scalars, options.label_column, _LABEL_NAMES, "--label-column", path)
    texts = [name for name in scalars if name in binary and name != label]
    key = next((name for name in _KEY_NAMES if name in texts), None)
    caption = caption_column(texts)
    unused = [name for name in every if name not in (*images, key)]
    if not (label or options.label_column or caption or options.overlays) and unused:
        warn(
            f"{path} has no feature with one value and a label's usual name, so the images get no "
            f"labels. It has: {', '.join(unused)}. --label-column can name one, or none."
        )
    own = _class_names(path, label, options.encoding) if label and label not in binary else None
    stray = beside(path, "labels.txt")
    if label and label not in binary and not (own or given) and read_if_there(stray, 1):
        warn(f"{stray} is not used. If it names the classes, pass it as --classes.")
    numbering = Numbering.of(own, given, path)
    return Features(image or images[0], label, key, caption, frozenset(lists), numbering)


def _class_names(path: str, feature: str, encoding: str | None) -> list[str] | None:
    """TFDS writes a name a line for each ClassLabel, and nothing else."""
    file = beside(path, f"{feature.replace('/', '-')}.labels.txt")
    if "\0" in file or not (data := read_if_there(file)):
        return None
    return [line.strip() for line in Text(data, file, encoding).checked().lines() if line.strip()]


def _dataset_info(path: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(read_if_there(beside(path, "dataset_info.json")) or b"null")
    return None


def _listed_count(path: str, about: Any) -> int | None:
    """From TFDS's dataset_info.json. Only it can show a cut between two records."""
    shard = re.search(r"-(\w+)\.tfrecord-(\d{5})-of-(\d{5})$", path)
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        for split in about["splits"]:
            if shard and split["name"] == shard[1] and len(split["shardLengths"]) == int(shard[3]):
                return int(split["shardLengths"][int(shard[2])])
    return None


def _refuse_several(folders: Sequence[str]) -> None:
    """`folders` are those that TFDS wrote."""
    if len(folders) > 1:
        raise ShardkitError(
            f"These are different datasets, or versions of one: {', '.join(folders)}. Pack one of "
            "these folders."
        )


def _single(example: Example, feature: str | None) -> Any:
    values = example.get(feature, []) if feature else []
    return values[0] if len(values) == 1 else None


def _is_text(value: bytes) -> bool:
    return b"\0" not in value and value.decode(errors="ignore").encode() == value


def _decoded(value: Any) -> Any:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
