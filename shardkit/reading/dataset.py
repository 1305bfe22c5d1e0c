"""`Dataset`: samples one at a time, and new datasets chosen and combined from others."""

import copy
import dataclasses
import functools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from shardkit.errors import DataError, UsageError
from shardkit.format import tar
from shardkit.format.index import CACHE_BYTES, Index, open_index
from shardkit.format.record import Codec
from shardkit.format.stored import StoredDataset, StoredSample
from shardkit.imaging.convert import BadImage, decode_reduced, decode_rgb
from shardkit.imaging.headers import jpeg_header
from shardkit.plan.extents import SEEK_BYTES
from shardkit.reading import combining
from shardkit.reading.arguments import FixedDict, FixedList, check_dataset_assignment, whole_number
from shardkit.reading.columns import read_column
from shardkit.reading.composition import Component, Composition
from shardkit.reading.keys import Keys
from shardkit.storage import StorageOptions
from shardkit.storage.waiting import TIMEOUT, with_timeout

_RECORDS_PER_READ = 4096
_BYTES_PER_READ = 8 << 20


class Sample(StoredSample):
    """One sample of a `Dataset`, as in `dataset[7].image()`."""

    def image(self) -> np.ndarray:
        """The picture as H,W,3 uint8."""
        try:
            return np.require(decode_rgb(self.encoded), requirements=["C", "W"])
        except BadImage as error:
            raise DataError(
                f"Cannot decode sample {self.index} ({self.key!r}) in shard {self.shard}: {error}."
            ) from error


class Dataset(StoredDataset):
    """A packed dataset, whose samples can be read one at a time, by number or in stored order.

        dataset = Dataset("packed/train")
        sample = dataset[7]
        print(sample.key, dataset.classes[sample.label], sample.image().shape)

    It holds no open files, so it pickles and survives a fork. `select`, `split`, `with_labels`,
    `weighted` and `+` each return a new Dataset, and copy no image: see docs/recipes.md.

    Its items are `Sample`s. With either transform they are (image, label), as ImageFolder's are:
    `transform` is called with a PIL image and `target_transform` with the label. The other
    arguments are for URLs, as in `Reader`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        storage_options: StorageOptions = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = CACHE_BYTES,
        timeout: float | None = TIMEOUT,
    ) -> None:
        self.transform, self.target_transform = transform, target_transform
        index = open_index(path, with_timeout(storage_options, timeout), cache_dir, cache_bytes)
        self._source = Composition.of(index, cache_dir)

    @property
    def _index(self) -> Index:
        return self._source.components[0].index

    @property
    def classes(self) -> list[str]:
        """Class names, in label order."""
        return list(self._source.classes)

    @property
    def is_weighted(self) -> bool:
        return "weights" in self._source.selection.digests

    @property
    def box_classes(self) -> list[str]:
        """The names of the boxes' labels, in label order."""
        return list(self._source.box_classes)

    @functools.cached_property
    def class_to_idx(self) -> dict[str, int]:
        return FixedDict({name: label for label, name in enumerate(self.classes)})

    @functools.cached_property
    def targets(self) -> list[Any]:
        """Every sample's label, read from the index on first use."""
        return FixedList(self._source.read_labels().tolist())

    @functools.cached_property
    def keys(self) -> Keys:
        """Every sample's name in its source, as a sequence that reads the index on demand."""
        return Keys(self._source)

    def index_of(self, key: str) -> int:
        """The number of the first sample with this key. Raises KeyError if there is none."""
        if (number := self.keys.find(key)) is None:
            raise KeyError(key)
        return number

    def column(self, name: str) -> np.ndarray:
        """One key of every sample's `json` field.

        Numbers give a numeric array, with NaN where a sample has none. Anything else gives an array
        of objects, with None.
        """
        return read_column(self._source, name)

    def select(self, which: Any) -> Self:
        """The samples that a mask, a slice or some sample numbers name, in that order."""
        return self._with(combining.select(self._source, which))

    def split(self, fraction: float, *, seed: int = 0, stratify: bool = False) -> tuple[Self, Self]:
        """A random `fraction` of the samples, and the rest. `stratify` divides each class so.

        No sample changes sides when the dataset is appended to.
        """
        seed = whole_number("seed", seed, -math.inf)
        first, rest = combining.split(self._source, fraction, seed, stratify)
        return self._with(first), self._with(rest)

    def with_labels(self, labels: Any, classes: Iterable[str] | None = None) -> Self:
        """The same samples with other labels: N or N,K numbers, delivered in their own dtype.

        Without `classes` it keeps its class names, if they fit the new labels.
        """
        return self._with(combining.with_labels(self._source, labels, classes))

    def weighted(self, weights: Any) -> Self:
        """The same samples, which a Reader delivers so many times in an epoch.

        `weights` is a number, or one for each sample, and multiplies any earlier weights. 2.25 is
        twice, and a third time in a quarter of the epochs.
        """
        return self._with(combining.weighted(self._source, weights))

    def __add__(self, other: "Dataset") -> Self:
        """These samples and then the other's. Classes are matched by name."""
        if not isinstance(other, Dataset):
            return NotImplemented
        return self._with(combining.concatenate(_sources([self, other])))

    def __setattr__(self, name: str, value: Any) -> None:
        check_dataset_assignment(self, name, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Without the fixed labels, whose copies could be changed, and the table of keys."""
        remade = FixedList | FixedDict | Keys
        return {k: v for k, v in vars(self).items() if not isinstance(v, remade)}

    def __len__(self) -> int:
        return self._source.selection.count

    def __repr__(self) -> str:
        source = self._source
        parts = [repr(source.location), f"samples={len(self)}", f"classes={len(source.classes)}"]
        if source.fields:
            parts.append(f"fields={source.fields}")
        if self.is_weighted:
            parts.append(f"epoch={source.selection.epoch_length}")
        return f"Dataset({', '.join(parts)})"

    def __getitem__(self, index: int) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"sample {number} is outside a dataset of {len(self)}")
        number %= len(self)
        component, stored = self._source.locate(number)
        (sample,) = _samples(component.index, stored, component.index.records(stored, stored + 1))
        return self._item(self._as_own(sample, number, component))

    def __iter__(self) -> Iterator[Any]:
        """Each sample once, whatever its weight."""
        if self._source.places is not None:
            yield from map(self.__getitem__, range(len(self)))
            return
        samples = ((each, c) for c in self._source.components for each in _chosen_samples(c))
        for number, (sample, component) in enumerate(samples):
            yield self._item(self._as_own(sample, number, component))

    def _with(self, source: Composition) -> Self:
        derived = copy.copy(self)
        for cached in ("targets", "class_to_idx", "keys"):
            vars(derived).pop(cached, None)
        derived._source = source
        return derived

    def _as_own(self, sample: Sample, number: int, component: Component) -> Sample:
        """A stored sample with the number and label that it has here."""
        given, label = self._source.given_labels, sample.label
        if given is not None:
            label = given[number].copy() if given.ndim > 1 else given[number].item()
        elif component.renumbering is not None:
            label = component.labels(np.array(label)).item()
        return dataclasses.replace(sample, index=number, label=label)

    def _item(self, sample: Sample) -> Any:
        if self.transform is None and self.target_transform is None:
            return sample
        image, label = Image.fromarray(sample.image()), sample.label
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )


def mix(datasets: Iterable[Dataset], proportions: Any, samples: int | None = None) -> Dataset:
    """The datasets joined as by `+`, and weighted so that each has its proportion of an epoch.

        blend = mix([laion, coco], [0.7, 0.3], samples=1_000_000)

    `samples` is the length of an epoch, by default the sum of the datasets' lengths.
    """
    listed = [] if isinstance(datasets, Dataset) else list(datasets)
    if not listed or not all(isinstance(each, Dataset) for each in listed):
        raise UsageError("mix() takes a list of one or more Datasets.")
    samples = None if samples is None else whole_number("samples", samples)
    return listed[0]._with(combining.mix(_sources(listed), proportions, samples))


def index_of(dataset: Dataset) -> Index:
    """For the rest of shardkit, of a dataset as it was opened: the index is not public."""
    return dataset._index


def composition_of(dataset: Dataset) -> Composition:
    return dataset._source


def check_largest_picture(index: Index) -> None:
    """No entry may claim more pixels than this one, so if it is true, it bounds all the others."""
    images = index.manifest.index
    number = images.largest_sample
    records = index.records(number, number + 1)
    (sample,) = _samples(index, number, records)
    width, height, codec = records[["width", "height", "codec"]].item()
    # The kernel takes JPEGs whose metadata Pillow refuses.
    header = jpeg_header(sample.encoded) if codec == Codec.JPEG else None
    try:
        found = (header.width, header.height) if header else decode_reduced(sample.encoded, 1)[1]
    except BadImage as error:
        raise index.sample_error(number, str(error)) from error
    if found != (width, height) or width * height != images.max_pixels:
        raise index.sample_error(number, "the image's size differs from the index's")


def _sources(datasets: Sequence[Dataset]) -> list[Composition]:
    transforms = [(each.transform, each.target_transform) for each in datasets]
    if any(each != transforms[0] for each in transforms):
        raise UsageError("Datasets that are joined must have the same transforms, or none.")
    return [each._source for each in datasets]


def _chosen_samples(component: Component) -> Iterator[Sample]:
    for first, records, rows in component.blocks(_RECORDS_PER_READ):
        offsets = records["offset"][rows].astype(np.int64)
        gaps = np.diff(offsets) - records["size"][rows[:-1]]
        apart = (np.diff(offsets // _BYTES_PER_READ) > 0) | (gaps > SEEK_BYTES)
        for near in np.split(rows, np.flatnonzero(apart) + 1):
            start, stop = int(near[0]), int(near[-1]) + 1
            yield from _samples(component.index, first + start, records[start:stop], near - start)


def _samples(
    index: Index, first: int, records: np.ndarray, rows: Iterable[Any] = (0,)
) -> Iterator[Sample]:
    """Some `rows` of neighbours in one shard, from one read."""
    shard = index.shard_of(first)
    start, end = int(records[0]["offset"]), int(records[-1]["offset"] + records[-1]["size"])
    data = memoryview(index.read_shard(shard, start, end - start))
    names, where = list(index.names(first, records)), index.store.describe(shard.name)
    for row in map(int, rows):
        number, record, name = first + row, records[row], names[row]
        span = data[int(record["offset"]) - start :][: int(record["size"])]
        fields = index.parse_checked(number, span, int(record["checksum"]), tar.read_fields)
        image = bytes(span[int(record["image_offset"]) :][: int(record["image_size"])])
        yield Sample(number, name, int(record["label"]), fields, image, where, (index, number))
