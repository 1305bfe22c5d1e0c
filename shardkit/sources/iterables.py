"""Samples from Python: any iterable, and the datasets of Hugging Face, torch and shardkit.

The driver walks it once and sends the workers bytes, so it need not pickle. No library is imported
to recognise its datasets.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.arrays import is_array_member
from shardkit.format.classes import ClassTable
from shardkit.format.index import Index
from shardkit.format.record import NO_LABEL
from shardkit.format.stored import StoredDataset, StoredSample
from shardkit.sources import imageless, keys, objects, one_shot
from shardkit.sources.annotations.from_python import Annotator
from shardkit.sources.array_values import array_columns
from shardkit.sources.base import (
    PART_BYTES,
    PART_ENTRIES,
    Detected,
    Item,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    digest,
    entry_size,
)
from shardkit.sources.class_lists import Numbering, read_classes
from shardkit.sources.rules.columns import IMAGE_NAMES, LABEL_NAMES, caption_column, choose

TITLE = "the iterable"

_HEAD_BYTES = 4 * PART_BYTES
_END = object()


def open_iterable(samples: Any, options: SourceOptions, keep_stored: bool) -> Detected:
    """With `keep_stored`, the images of a packed dataset stay as they are."""
    for name in ("kind", "labels", "boxes"):
        if getattr(options, name):
            raise UsageError(f"{name}= applies to files, and not to samples from Python.")
    if isinstance(samples, Mapping):
        raise UsageError(
            f"Cannot pack a {type(samples).__name__} of {', '.join(map(repr, list(samples)[:5]))}. "
            "Give an iterable of samples, and pack each split by a call of its own."
        )
    if isinstance(samples, StoredDataset) and samples.is_weighted:
        warn("Weights are not packed: each sample is stored once. Weigh the new dataset again.")
    if (iterator := one_shot.behind(samples)) is None:
        return _open(samples, options, keep_stored, None)
    begun = one_shot.begin(iterator, samples, (replace(options, exclude=None), keep_stored))
    if not begun.opened:
        with begun.taking():
            opened = _open(samples, options, keep_stored, begun)
        begun.opened = opened
    return begun.opened


def _open(
    samples: Any, options: SourceOptions, keep_stored: bool, begun: one_shot.Begun | None
) -> Detected:
    features = _hub_features(samples)
    converter = _Converter(options, features, _class_names(samples), keep_stored)
    rest = converter.entries(_walk(_undecoded(samples, features)))
    head: list[Item | Skip] = []
    size = 0
    for entry in rest:
        head.append(entry)
        if (size := size + entry_size(entry)) >= _HEAD_BYTES or len(head) >= PART_ENTRIES:
            break
    if not head:
        if begun:
            begun.finish()
        raise ShardkitError("There are no samples to pack. A generator can be used only once.")
    ended = size < _HEAD_BYTES and len(head) < PART_ENTRIES
    length = len(head) if ended else _length(samples)
    part = IterablePart(head, rest, length, size * (length or 0) // len(head), begun)
    fingerprint = digest((e.name, entry_size(e), getattr(e, "label", None)) for e in head)
    source = Source([part], fingerprint, converter.classes or None, repeatable=False)
    source.default_format = "png" if converter.lossless else "jpeg"
    source.examples = [IterablePart(head, iter(()), len(head), size)]
    source.labels_from, source.captions_from = converter.labels_from, converter.captions_from
    source.main_member = converter.main_member
    converter.annotator.describe(source)
    return Detected("python", "samples from Python", {"": source})


@dataclass
class IterablePart(Part):
    """It can be read only once, so `Source.repeatable` is False."""

    head: list[Item | Skip]  # read to learn what the samples are like
    rest: Iterator[Item | Skip]
    count: int | None
    size: int  # 0 if the count is not known
    begun: one_shot.Begun | None = None
    identity = "iterable"
    portable = False

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        return itertools.islice(self._entries(), start, None)

    def _entries(self) -> Iterator[Item | Skip]:
        yield from self.head
        if self.begun:
            self.begun.opened = None
        yield from self.rest
        if self.begun:
            self.begun.finish()


class _Converter:
    """Makes entries of samples, and notes what the first ones are like."""

    def __init__(
        self,
        options: SourceOptions,
        features: Mapping[str, Any],
        own_classes: list[str] | None,
        keep_stored: bool,
    ) -> None:
        self._options, self._features, self._keep_stored = options, features, keep_stored
        self._given = read_classes(options.classes, options.encoding)
        self._roles = functools.lru_cache(64)(self._find_roles)
        self._own_classes = own_classes
        self.annotator = Annotator(options)
        self._numbering: Numbering | None = None
        self.lossless: bool | None = None
        self.labels_from = self.captions_from = self.main_member = ""
        self._has_images: bool | None = None  # as the first sample has
        schema = getattr(features, "arrow_schema", ()) if options.typed_cells else ()
        self._lists = array_columns(schema)

    @property
    def classes(self) -> ClassTable:
        return self._numbering.classes if self._numbering else self._given

    def entries(self, samples: Iterable[Any]) -> Iterator[Item | Skip]:
        for position, sample in enumerate(samples):
            title = f"sample {position}"
            try:
                values, stored = _as_values(
                    sample, title.capitalize(), not imageless.is_asked(self._options)
                )
                key = objects.plain(values.pop("key", None))
                title += "" if key is None else f" ({keys.key_of(str(key), None)})"
                yield self._item(position, key, values, stored, title)
            except Unreadable as problem:
                yield Skip(title, str(problem))

    def _item(
        self, position: int, key: Any, values: dict[str, Any], stored: "_Stored | None", title: str
    ) -> Item | Skip:
        where = "S" + title[1:]
        self._type_lists(values)
        annotations = self.annotator.take(values)
        try:
            image_name, label_name, caption = self._roles(
                tuple(values), self._may_lack_image(values, stored)
            )
        except ShardkitError as error:
            raise type(error)(f"{where}: {error}") from None
        self._has_images = bool(image_name) if self._has_images is None else self._has_images
        if self._has_images != bool(image_name):
            raise UsageError(
                f"{where} and the first sample: only one has an image. Pack them apart."
            )
        if not image_name:  # so a `mask` is an array like any other
            values |= annotations
        image = _fetched(values.pop(image_name), where) if image_name else None
        turned_by = objects.orientation(image) if annotations else 0
        key_given = key is not None and not stored
        if key is None and (key := objects.file_name(image) or None):
            title += f" ({keys.key_of(key, None)})"
        label = objects.plain(values.pop(label_name)) if label_name else None
        if label_name and not self._numbering:
            own = getattr(self._features.get(label_name), "names", self._own_classes)
            self._numbering = Numbering.of(own, self._given, TITLE.capitalize())
        if self._numbering and label is not None:
            label = self._numbering.label(label, where)
        if label not in (None, NO_LABEL):
            self.labels_from = f"each sample's {label_name!r}"
        if self.lossless is None and image is not None:
            self.lossless = stored.extension == "png" if stored else objects.is_array(image)
        self.captions_from = f"each sample's {caption!r}" if caption else self.captions_from
        name = str(position if key is None else key)
        try:
            fields = objects.fields_of(values, caption, where, self._options.typed_cells)
            fields |= stored.fields if stored else {}
            data, findings = (
                objects.picture(image, where, self._options) if image_name else (b"", [])
            )
            extension = stored.extension if stored and self._keep_stored else ""
            item = Item(position, name, data, label, fields, title, extension, turned_by=turned_by)
            keyless = key is None or bool(stored and keys.looks_like_a_position(name))
            item = replace(item, findings=findings, keyless=keyless, key_given=key_given)
            item = replace(item, arranged=bool(stored) or objects.is_array(image))
            if not image_name:
                return self._without_image(item, where, sure=bool(stored))
            if stored and stored.place:
                return self.annotator.restore(item, *stored.place)
            return self.annotator.add(
                item, {k: _fetched(v, where) for k, v in annotations.items()}, where
            )
        except Unreadable as problem:
            return Skip(title, str(problem), label=label)

    def _type_lists(self, values: dict[str, Any]) -> None:
        """Hugging Face gives its arrays as lists."""
        for name, column in self._lists.items():
            if isinstance(values.get(name), list):
                values[name] = column.typed(values[name])

    def _may_lack_image(self, values: Mapping[str, Any], stored: "_Stored | None") -> bool:
        if self._has_images is not None:
            return not self._has_images
        has_arrays = any(objects.is_array(v) and v.shape != () for v in values.values())
        return bool(stored) or has_arrays or any(map(is_array_member, values))

    def _without_image(self, item: Item, where: str, sure: bool) -> Item | Skip:
        options, sizes = self._options, {name: len(data) for name, data in item.fields.items()}
        self.main_member = self.main_member or imageless.main_member(sizes, options)
        if options.overlays:
            name = "masks" if options.masks else "paired"
            raise UsageError(f"{name}= names what lies on an image, and these samples have none.")
        if not self.main_member:
            raise UsageError(f"{where} has nothing to store besides a key and a label.")
        entry = imageless.without_image(item, self.main_member)
        if isinstance(entry, Item) and not (
            sure or options.main_member or imageless.is_asked(options)
        ):
            imageless.check_no_picture(entry, where)
        return entry

    def _find_roles(
        self, names: tuple[str, ...], may_lack_image: bool
    ) -> tuple[str | None, str | None, str | None]:
        """Which are the image, the label and the caption, by the rules for a table's columns."""
        options, features = self._options, self._features
        images = [name for name in names if _is_feature(features.get(name), "Image")]
        asked = options.image_column or ("image" if "image" in names else None)
        candidates = names if asked else images or names
        image = None
        if not imageless.is_asked(options):
            image = choose(candidates, asked, IMAGE_NAMES[1:2], "--image-column", "it")
            image = image or (images[0] if len(images) == 1 else None)
            if not image and (images or not may_lack_image):
                raise UsageError(
                    f"it has no 'image'. image_column= can name one of: {', '.join(names)}; or "
                    '"none", to pack without images.'
                )
        others = [name for name in names if name != image]
        label = choose(others, options.label_column, LABEL_NAMES, "--label-column", "it")
        caption = caption_column([name for name in others if name != label])
        if not label and not options.label_column:
            named = [name for name in others if _is_feature(features.get(name), "ClassLabel")]
            label = named[0] if len(named) == 1 else None
            if named and not label:
                raise UsageError(
                    f"it has classes in {', '.join(named)}. Name one with label_column=, or pass "
                    '"none".'
                )
        return image, label, caption


@dataclass(frozen=True)
class _Stored:
    """What a packed dataset's sample has besides its values."""

    extension: str  # of its image
    fields: dict[str, bytes]
    place: tuple[Index, int] | None  # its dataset, and its number there


def _as_values(sample: Any, where: str, with_images: bool) -> tuple[dict[str, Any], _Stored | None]:
    if isinstance(sample, Unreadable):
        raise sample
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}, None
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return {"image": sample[0], "label": sample[1]}, None
    if isinstance(sample, StoredSample) and not (sample.has_image and with_images):
        fields = {name: data for name, data in sample.fields.items() if name != "cls"}
        return {"label": sample.label, "key": sample.key}, _Stored("", fields, None)
    if isinstance(sample, StoredSample):
        extension = next(name for name, data in sample.fields.items() if data == sample.encoded)
        fields = {k: v for k, v in sample.fields.items() if k not in (extension, "cls")}
        values = {"image": sample.encoded, "label": sample.label, "key": sample.key}
        return values, _Stored(extension.rpartition(".")[2], fields, sample.place)
    raise UsageError(
        f"{where} is of the type {type(sample).__name__}. Give a dict with an 'image', or a pair "
        "of an image and a label."
    )


def _walk(samples: Any) -> Iterator[Any]:
    """A map-style dataset can carry on past a file that is missing or damaged."""
    by_number = not isinstance(samples, Iterable)
    if by_number and not (isinstance(samples, Sized) and hasattr(samples, "__getitem__")):
        raise UsageError(
            f"Cannot pack a value of the type {type(samples).__name__}. Give a path, an iterable "
            "of samples, or a dataset with a length."
        )
    iterator = iter(() if by_number else samples)
    for position in range(len(samples)) if by_number else itertools.count():
        try:
            sample = samples[position] if by_number else next(iterator, _END)
        except ShardkitError:
            raise
        except Exception as error:
            where = f"Sample {position}"
            sample = objects.failure(error, where) if isinstance(error, OSError) else None
            if not (by_number and isinstance(sample, Unreadable)):
                raise ShardkitError(f"The source failed at sample {position}: {error!r}") from error
        if sample is _END:
            return
        yield sample


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:  # a wrapper, such as tqdm or a DataLoader, has one only if its source has
        return None


def _class_names(samples: Any) -> list[str] | None:
    """Those of torchvision's datasets and ours, also behind a Subset."""
    if hasattr(samples, "indices") and hasattr(samples, "dataset"):
        return _class_names(samples.dataset)
    classes = getattr(samples, "classes", None)
    if getattr(samples, "target_transform", None) or not isinstance(classes, list | tuple):
        return None
    return list(classes) if all(isinstance(name, str) for name in classes) else None


def _hub_features(samples: Any) -> Mapping[str, Any]:
    from_hub = any(each.__module__.startswith("datasets.") for each in type(samples).__mro__)
    return (getattr(samples, "features", None) if from_hub else None) or {}


def _is_feature(feature: Any, kind: str) -> bool:
    return type(feature).__name__ == kind


def _undecoded(samples: Any, features: Mapping[str, Any]) -> Any:
    """So that the workers decode, and a small JPEG keeps its pixels. A transform needs pictures."""
    if features and getattr(samples, "format", {}).get("type") != "custom":
        for name, feature in features.items():
            if _is_feature(feature, "Image") and feature.decode and not feature.mode:
                samples = samples.cast_column(name, type(feature)(decode=False))
    return samples


def _fetched(image: Any, where: str) -> Any:
    """A streaming dataset may name a file in an archive or on a hub, which `datasets` opens."""
    remote = objects.is_file_record(image) and not image["bytes"] and "://" in str(image["path"])
    if not remote or "datasets" not in sys.modules:
        return image
    try:
        with sys.modules["datasets.utils.file_utils"].xopen(image["path"], "rb") as file:
            return {"bytes": file.read(), "path": image["path"].partition("::")[0]}
    except OSError as error:
        raise objects.failure(error, where) from error
