"""`Dataset`: samples one at a time, and new datasets chosen and combined from others."""

import copy
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from shardkit.errors import UsageError
from shardkit.format.index import CACHE_BYTES, Index, open_index
from shardkit.format.manifest import Pixels
from shardkit.format.stored import StoredDataset
from shardkit.imaging.crops import Crop
from shardkit.imaging.levels import Normalize
from shardkit.reading.arguments import (
    FixedDict,
    FixedList,
    check_dataset_assignment,
    same,
    snapshot,
    whole_number,
)
from shardkit.reading.contents import combining
from shardkit.reading.contents.columns import read_column
from shardkit.reading.contents.composition import Composition
from shardkit.reading.contents.keys import Keys
from shardkit.reading.contents.samples import Sample, as_own, chosen_samples, sample_at
from shardkit.reading.fidelity import check_recipe
from shardkit.reading.items import NATIVE_ARGUMENTS, ItemMaker, ItemMemory
from shardkit.storage import StorageOptions
from shardkit.storage.waiting import TIMEOUT, with_timeout

_ITEMS_AT_ONCE = 64


class Dataset(StoredDataset):
    """A packed dataset, whose samples can be read one at a time, by number or in stored order.

        dataset = Dataset("packed/train")
        sample = dataset[7]
        print(sample.key, dataset.classes[sample.label], sample.image().shape)

    It holds no open files, so it pickles and survives a fork. `select`, `split`, `with_labels`,
    `with_fields`, `weighted` and `+` each return a new Dataset, and copy no image: see
    docs/recipes.md.

    Its items are `Sample`s. With either transform they are (image, label), as ImageFolder's are:
    `transform` is called with a PIL image, or with an H,W,C array of native pixels, and
    `target_transform` with the label.

    With `crop`, `augment`, `views`, `normalize`, `dtype` or `channels`, as in a `Reader`, they are
    (tensor, label), made natively and with draws from torch's global generator:

        DataLoader(Dataset("packed/train", augment=pipeline), 256, shuffle=True, num_workers=8)

    `upscale` and the other arguments, which are for URLs, are as in `Reader`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        crop: Crop | None = None,
        augment: Any = None,
        views: Sequence[Any] | None = None,
        upscale: bool = False,
        normalize: Normalize | None = None,
        dtype: Any = None,
        channels: int | None = None,
        storage_options: StorageOptions = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = CACHE_BYTES,
        timeout: float | None = TIMEOUT,
    ) -> None:
        self.target_transform, self.upscale = target_transform, upscale
        self.crop, self.augment, self.views = crop, augment, views
        self.normalize, self.dtype, self.channels = normalize, dtype, channels
        index = open_index(path, with_timeout(storage_options, timeout), cache_dir, cache_bytes)
        self._source, self._memory = Composition.of(index, cache_dir), ItemMemory()
        self.transform = transform
        if native_arguments(self):
            self._maker()  # which checks them

    @property
    def _index(self) -> Index:
        return self._source.components[0].index

    @property
    def classes(self) -> list[str]:
        """Class names, in label order."""
        return list(self._source.classes)

    @property
    def is_weighted(self) -> bool:
        return self._source.selection.is_weighted

    @property
    def training_size(self) -> int:
        """The training split's short side, if these samples were kept at another. Else 0."""
        return max(index.manifest.training_size for index in self._source.indexes)

    @property
    def pixels(self) -> Pixels | None:
        """The `type` and `bands` of native pixels. None for 8-bit RGB."""
        return self._source.native_pixels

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
        """The number of the first sample with this key. Raises KeyError if there is none.

        The first call reads the index, and keeps 8 bytes for each sample.
        """
        if (number := self.keys.find(key)) is None:
            raise KeyError(key)
        return number

    def column(self, name: str) -> np.ndarray:
        """One key of every sample's `json` field, or an array's values.

        Numbers give a numeric array, with NaN where a sample has none. Anything else gives an array
        of objects, with None. If the dataset has no file of columns, the first call reads all
        shards, and keeps the columns in `cache_dir` or ~/.cache/shardkit. They may be deleted.
        """
        return read_column(self._source, name)

    def select(self, which: Any) -> Self:
        """The samples that a mask, a slice or some sample numbers name, in that order.

        An unshuffled Reader follows that order by random reads, so sort them for a hard disk.
        """
        return self._with(combining.select(self._source, which))

    def split(
        self, fraction: float, *, seed: int = 0, stratify: bool = False, groups: Any = None
    ) -> tuple[Self, Self]:
        """A random `fraction` of the samples, and the rest. `stratify` divides each class so.

        `groups` has a value for each sample, and those with equal values stay on one side. It is
        then a `fraction` of the groups, give or take chance.

        No sample changes sides when the dataset is appended to.
        """
        seed = whole_number("seed", seed, -math.inf)
        first, rest = combining.split(self._source, fraction, seed, stratify, groups)
        return self._with(first), self._with(rest)

    def with_labels(self, labels: Any, classes: Iterable[str] | None = None) -> Self:
        """The same samples with other labels: N or N,K numbers, delivered in their own dtype.

        Without `classes` it keeps its class names, if they fit the new labels. The stored `cls`
        field does not change.
        """
        return self._with(combining.with_labels(self._source, labels, classes))

    def with_fields(self, **fields: Any) -> Self:
        """The same samples with more fields, from sequences that have a value for each sample.

            dataset.with_fields(txt=captions, latent=np.load("latents.npy", mmap_mode="r"))

        Text and bytes are delivered as bytes, and numbers as arrays. They take the place of a
        stored field of that name. Nothing is copied: a value is looked up when its sample is read.
        """
        return self._with(combining.with_fields(self._source, fields))

    def weighted(self, weights: Any) -> Self:
        """The same samples, which a Reader delivers so many times in an epoch.

        `weights` is a number, or one for each sample, and multiplies any earlier weights. 2.25 is
        twice, and a third time in a quarter of the epochs. An epoch has round(sum(weights))
        samples. Shuffling spreads the copies over it; without shuffling they come together, and
        every epoch has the same ones. `len`, indexing and iterating ignore weights.
        """
        return self._with(combining.weighted(self._source, weights))

    def __add__(self, other: "Dataset") -> Self:
        """These samples and then the other's. Classes are matched by name, and new ones follow."""
        if not isinstance(other, Dataset):
            return NotImplemented
        return self._joined([other], combining.concatenate(_sources([self, other])))

    def __setattr__(self, name: str, value: Any) -> None:
        check_dataset_assignment(self, name, value)
        is_open = "_source" in vars(self)  # a subclass may set it sooner
        if name == "transform" and is_open and not (self.upscale or native_arguments(self)):
            check_recipe(self._source, [None] * (value is not None), value)
        super().__setattr__(name, snapshot(value) if name in NATIVE_ARGUMENTS else value)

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
        number = self._number(index)
        if native_arguments(self):
            return self._maker().items([number])[0]
        return self._item(sample_at(self._source, number))

    @property
    def __getitems__(self) -> Callable[[Iterable[int]], list[Any]]:
        """How a DataLoader asks for a whole batch, which it then does in place of `__getitem__`.

        So it is hidden from a subclass that overrides only that, and from a forwarding wrapper.
        """
        kind = type(self)
        own_item = kind.__getitem__ is not Dataset.__getitem__
        bypassed = own_item and kind.__getitems__ is Dataset.__getitems__
        forwarded = sys._getframe(1).f_code.co_name == "__getattr__"
        if bypassed or forwarded or not native_arguments(self):
            raise AttributeError("__getitems__")
        return self._items

    def __iter__(self) -> Iterator[Any]:
        """Each sample once, whatever its weight."""
        if native_arguments(self):
            for first in range(0, len(self), _ITEMS_AT_ONCE):
                yield from self._items(range(len(self))[first : first + _ITEMS_AT_ONCE])
            return
        if self._source.places is not None:
            yield from map(self.__getitem__, range(len(self)))
            return
        samples = ((each, c) for c in self._source.components for each in chosen_samples(c))
        for number, (sample, component) in enumerate(samples):
            label = component.labels(np.array(sample.label)).item()
            yield self._item(as_own(sample, self._source, component, number, label))

    def _with(self, source: Composition) -> Self:
        derived = copy.copy(self)
        for cached in ("targets", "class_to_idx", "keys"):
            vars(derived).pop(cached, None)
        derived._source = source
        return derived

    def _joined(self, others: Sequence["Dataset"], source: Composition) -> Self:
        """They have one recipe, which each has accepted for its own samples."""
        joined = self._with(source)
        joined.upscale = self.upscale or any(each.upscale for each in others)
        return joined

    def _number(self, index: int) -> int:
        number, count = operator.index(index), len(self)
        if not -count <= number < count:
            raise IndexError(f"sample {number} is outside a dataset of {count}")
        return number % count

    def _maker(self) -> ItemMaker:
        arguments = {name: getattr(self, name) for name in NATIVE_ARGUMENTS}
        transforms = self.transform, self.target_transform
        return ItemMaker(self._source, arguments, *transforms, self._memory, bool(self.upscale))

    def _items(self, indices: Iterable[int]) -> list[Any]:
        return self._maker().items([self._number(index) for index in indices])

    def _item(self, sample: Sample) -> Any:
        if self.transform is None and self.target_transform is None:
            return sample
        pixels, label = sample.image(), sample.label
        image = pixels if self.pixels else Image.fromarray(pixels)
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
    return listed[0]._joined(listed, combining.mix(_sources(listed), proportions, samples))


def index_of(dataset: Dataset) -> Index:
    """For the rest of shardkit, of a dataset as it was opened: the index is not public."""
    return dataset._index


def composition_of(dataset: Dataset) -> Composition:
    return dataset._source


def native_arguments(dataset: Dataset) -> list[str]:
    """The names of those that it has."""
    return [name for name in NATIVE_ARGUMENTS if getattr(dataset, name) is not None]


def _sources(datasets: Sequence[Dataset]) -> list[Composition]:
    transforms = [(each.transform, each.target_transform) for each in datasets]
    if any(each != transforms[0] for each in transforms):
        raise UsageError("Datasets that are joined must have the same transforms, or none.")
    for name in NATIVE_ARGUMENTS:
        if not all(same(getattr(each, name), getattr(datasets[0], name)) for each in datasets):
            raise UsageError(
                f"Datasets that are joined must have the same `{name}`, or none. torch's "
                "ConcatDataset lets each keep its own."
            )
    return [each._source for each in datasets]
