"""A reader's arguments, in one group for each stage. A group checks itself when it is made."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import InitVar, dataclass
from numbers import Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.annotations import BOXES, MASK
from shardkit.format.arrays import find_member, is_array_member, name_of
from shardkit.format.index import Index
from shardkit.format.manifest import IndexSummary
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.crops import Buckets, Crop, RandomCrop
from shardkit.imaging.cuda import EMULATE
from shardkit.imaging.levels import Levels, Normalize
from shardkit.reading.arguments import snapshot, whole_number
from shardkit.reading.contents.composition import Composition
from shardkit.reading.contents.samples import check_largest_picture
from shardkit.reading.fidelity import check_recipe
from shardkit.reading.functions import Takes
from shardkit.reading.overlays import twin_specs
from shardkit.storage.waiting import Opening

MASK_FILL = 255
_MOST_VIEWS = 256
_OF_IMAGES = ("crop", "augment", "views", "normalize", "dtype", "channels", "max_pixels")
_TRUSTED_PIXELS = 1 << 24  # in a batch


@dataclass
class FetchOptions:
    buffer_bytes: int
    page_cache: str
    timeout: float | None

    def __post_init__(self) -> None:
        self.buffer_bytes = whole_number("buffer_bytes", self.buffer_bytes)
        _choice("page_cache", self.page_cache, ("auto", "keep", "drop"))
        if self.timeout is not None and not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise UsageError(f"`timeout` must be None or positive seconds, not {self.timeout!r}.")


@dataclass
class BatchSpec:
    """What a batch holds. The fields are the reader's arguments; the rest follows from them."""

    source: InitVar[Composition]
    opening: InitVar[Opening]
    batch_size: int | None
    max_pixels: int | None
    crop: Crop | None
    augment: Any
    views: Any
    normalize: Normalize | None
    dtype: Any
    layout: str
    masks: bool
    mask_fill: int
    boxes: bool
    device: Any  # None for NumPy; else it becomes a torch.device
    takes: Takes | None  # of the function that workers call, if there is one
    sampler: str | None = None  # the name of the argument, if the caller chooses the samples
    channels: int | None = None
    images: bool | None = None  # by default, if the dataset has any
    paired: Any = ()
    upscale: bool = False
    transform: InitVar[Any] = None

    def __post_init__(self, source: Composition, opening: Opening, transform: Any) -> None:
        self.augment, self.views = snapshot(self.augment), snapshot(self.views)
        self.normalize, self.device = snapshot(self.normalize), _torch_device(self.device)
        self.mask_fill = whole_number("mask_fill", self.mask_fill, -math.inf)
        self.has_images = self._wants_images(source)
        self.stored = source.images  # the sizes of the stored pictures
        self.native_pixels = source.native_pixels
        self.has_views = self.views is not None  # whether an output is a list of views
        self.augmentations = self._gather(source)  # one for each view, and always at least one
        self.concern: str | None = None  # to warn of
        if self.has_images and not self.upscale:
            crops = [each.crop for each in self.augmentations]
            check = functools.partial(check_recipe, source, crops, transform)
            self.concern = opening.step(source.location, check)
        for each in self.augmentations:
            _check_crop_fits(each.crop, source)
        self.buckets = _buckets_of(self.augmentations)
        # For each view, the height and width of all its pictures, or of the largest bucket. None
        # if they differ within a batch.
        self.shapes = [
            each.crop.shape if each.crop else _stored_shape(self.stored)
            for each in self.augmentations
        ]
        self.transform_levels = self._transform_levels()  # of the pictures that it returns
        self._check_form()
        self._check_annotations(source)
        self.paired = snapshot(self.paired or ())
        levels = [view.levels for view in self.augmentations]
        if self.has_transform and not self.moves_annotations:  # else workers convert them last
            levels = [self.transform_levels] * len(levels)
        self.twins = twin_specs(self.paired, source, levels)
        self.size = self._fitting_size(source, opening)
        self.largest_batch = self.size
        if self.sampler:
            self._check_sampling(source)
        else:
            self.largest_batch = min(self.size, source.selection.epoch_length)
        # Do not allocate much on the word of the index alone.
        whole = self.has_images and not self._is_cropped
        if whole and self.largest_batch * self.stored.max_pixels > _TRUSTED_PIXELS:
            largest = source.with_largest_picture
            opening.step(source.location, functools.partial(check_largest_picture, largest))

    @property
    def on_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @property
    def has_transform(self) -> bool:
        """Or a `map`, whose results are treated alike."""
        return self.takes is not None

    @property
    def function_name(self) -> str:
        return "map" if self.takes is Takes.SAMPLE else "transform"

    @property
    def has_annotations(self) -> bool:
        return self.masks or self.boxes or bool(self.paired)

    @property
    def moves_annotations(self) -> bool:
        """Whether the workers deliver them, with the images."""
        if self.takes is Takes.TV_TENSORS:  # which would colour a twin, and has its own fills
            is_plain = not (self.paired or self.native_pixels) and self.mask_fill == MASK_FILL
            return is_plain and self.has_annotations
        return self.takes is Takes.KEYWORDS

    @property
    def is_ragged(self) -> bool:
        """Whether batches have sizes of their own. `size` is then the most that has room."""
        return self.sampler == "batch_sampler"

    @property
    def planned_size(self) -> int:
        return 1 if self.is_ragged else self.size

    def idle_arguments(self) -> Iterator[str]:
        """A warning for each that has no effect."""
        if self.max_pixels is not None and self._is_cropped:
            yield "`max_pixels` has no effect with a crop."
        if self.mask_fill != MASK_FILL and not self.masks:
            yield "`mask_fill` has no effect without masks=True."

    @property
    def _is_cropped(self) -> bool:
        return all(each.crop for each in self.augmentations)

    def _wants_images(self, source: Composition) -> bool:
        if self.takes is Takes.SAMPLE:  # it decodes what it needs itself
            self._check_map()
            return False
        without = [each.store.location for each in source.indexes if not each.manifest.has_images]
        if self.images is not None and not isinstance(self.images, bool | np.bool_):
            raise UsageError(f"`images` must be True or False, not {self.images!r}.")
        wanted = len(without) < len(source.indexes) if self.images is None else bool(self.images)
        if wanted and without:
            raise UsageError(f"{without[0]} has no images. Pass images=False.")
        given = {name: getattr(self, name) is not None for name in _OF_IMAGES}
        given |= {"layout": self.layout != "NCHW", "transform": self.has_transform}
        given |= {"masks": self.masks, "boxes": self.boxes, "paired": bool(self.paired)}
        if not wanted and (name := next(filter(given.get, given), None)):
            cause = f"{without[0]} has none" if without else "images=False delivers none"
            raise UsageError(f"`{name}` applies to images, and {cause}. Leave it out.")
        return wanted

    def _gather(self, source: Composition) -> tuple[Augmentation, ...]:
        """Before a `transform` they make uint8, and `normalize` comes after."""
        crop, views = self.crop, self.views
        if crop is not None and not isinstance(crop, Crop):
            raise UsageError(
                "`crop` must be shardkit's RandomResizedCrop or CenterCrop, or another of its "
                f"crops, not {crop!r}. Pass torchvision's as `augment`, and other code as "
                "`transform`."
            )
        if views is None:
            views = [[] if self.augment is None else self.augment]
        elif self.augment is not None:
            raise UsageError("Give `augment` or `views`, not both: each view is a whole pipeline.")
        elif not isinstance(views, tuple) or not 0 < len(views) <= _MOST_VIEWS:
            raise UsageError(f"`views` must be a list of 1 to {_MOST_VIEWS} pipelines.")
        normalize, dtype = (None, None) if self.has_transform else (self.normalize, self.dtype)
        stored = _stored_shape(self.stored)
        form = stored, self.native_pixels, self.channels
        found = tuple(Augmentation.gather(each, crop, normalize, dtype, *form) for each in views)
        for each in found:
            if self.has_transform and each.converts:
                raise UsageError(
                    "A `transform` takes plain pixels, so the pipeline before it cannot make "
                    "floats. Move ToTensor, ToDtype and Normalize to the end of the `transform`."
                )
        return found

    def _check_map(self) -> None:
        names = "crop", "augment", "views", "channels", "max_pixels", "masks", "boxes", "paired"
        if name := next((name for name in names if getattr(self, name)), None):
            raise UsageError(
                f"`map` gets each sample as it is stored, so `{name}` cannot apply. Do that in the "
                "function, with sample.image(), mask(), boxes() or paired(), or use `transform`."
            )
        if self.images is not None:
            raise UsageError(
                "`map` decodes only what it asks for, and `images` holds its results. Leave "
                "`images` out."
            )

    def _transform_levels(self) -> Levels:
        if not self.has_transform:
            return Levels()
        if self.takes is Takes.SAMPLE:
            return Levels.choose(self.normalize, self.dtype)
        if not self.native_pixels or self.takes is Takes.KEYWORDS:
            channels = max(each.levels.channels for each in self.augmentations)
            return Levels.of(self.native_pixels, channels).converted(self.normalize, self.dtype)
        if self.normalize is not None or self.dtype is not None:
            raise UsageError(
                "A `transform` takes native pixels as an array, and what it returns is delivered "
                "as it is. Leave `normalize` and `dtype` out, and let it do their work."
            )
        return Levels()

    def _check_sampling(self, source: Composition) -> None:
        for name, is_given in {
            "the dataset's weights": source.selection.is_weighted,
            "`Buckets`": self.buckets is not None,
            "`max_pixels`": self.is_ragged and self.max_pixels is not None,
        }.items():
            if is_given:
                raise UsageError(f"A `{self.sampler}` decides the batches, so {name} cannot.")

    def _check_form(self) -> None:
        _choice("layout", self.layout, ("NCHW", "NHWC"))
        if self.layout != "NCHW" and self.has_transform and self.takes is not Takes.KEYWORDS:
            raise UsageError(
                f"A `{self.function_name}` decides the layout of what it returns, so leave "
                "`layout` out. For H,W,C, end it with numpy.asarray."
            )
        dtypes = {self.transform_levels.dtype, *(each.levels.dtype for each in self.augmentations)}
        if "bfloat16" in dtypes and self.device is None:
            raise UsageError('NumPy has no bfloat16: pass device="cpu" or "cuda" for tensors.')

    def _check_annotations(self, source: Composition) -> None:
        for index in source.indexes:
            where, manifest = index.store.location, index.manifest
            if self.masks and MASK not in manifest.fields:
                raise UsageError(f"{where} has no masks. Pack it with --masks FOLDER.")
            if self.boxes and BOXES not in manifest.annotations:
                raise UsageError(f"{where} has no boxes. Pack it with its annotations as --labels.")
        if abs(self.mask_fill) >= 2**31:
            raise UsageError(f"`mask_fill` must fit in 32 bits, and {self.mask_fill} does not.")
        for view in self.augmentations:
            if self.masks and (others := view.mask_fills - {self.mask_fill}):
                raise UsageError(
                    f"The pipeline fills masks with {min(others)}, and `mask_fill` is "
                    f"{self.mask_fill}. Make them the same."
                )
            if self.boxes and view.padding_mode != "constant":
                raise UsageError(
                    f"padding_mode={view.padding_mode!r} can show objects that have no box. Pad "
                    'with "constant".'
                )

    def _fitting_size(self, source: Composition, opening: Opening) -> int:
        """`batch_size`, or less if `max_pixels` asks for it."""
        size = whole_number("batch_size", self.batch_size)
        if self.max_pixels is None or self._is_cropped:
            return size
        max_pixels = whole_number("max_pixels", self.max_pixels)
        fitting = functools.partial(_pictures_within, max_pixels, source.with_largest_picture)
        return min(size, opening.step(source.location, fitting))


@dataclass
class DecodeOptions:
    """How the pixels of a `BatchSpec` are made."""

    spec: InitVar[BatchSpec]
    decoder: str
    threads: int | None
    gpu_bytes: int
    transform: Callable[..., Any] | None
    map: Callable[[Any], Any] | None
    timeout: float | None

    def __post_init__(self, spec: BatchSpec) -> None:
        if self.threads is not None:
            self.threads = whole_number("threads", self.threads)
        self.gpu_bytes = whole_number("gpu_bytes", self.gpu_bytes, 1 << 20)
        if spec.has_transform and not callable(self.function):
            raise UsageError(f"`{spec.function_name}` must be callable, not {self.function!r}.")
        _choice("decoder", self.decoder, ("auto", "cpu", "gpu"))
        emulated = spec.device is not None and os.environ.get(EMULATE, "") not in ("", "0")
        if self.decoder == "gpu" and not (spec.on_cuda or emulated):
            raise UsageError(
                f'decoder="gpu" needs device="cuda". To try it without a GPU, set {EMULATE}=1 and '
                'pass device="cpu".'
            )
        if self.decoder == "gpu" and spec.native_pixels:
            raise UsageError(
                'decoder="gpu" takes no native pixels. Leave `decoder` out: the CPU then moves '
                "them, and uploads the batch."
            )
        if self.decoder == "gpu" and spec.has_transform:
            raise UsageError(
                f'A `{spec.function_name}` runs on the CPU, so it cannot follow decoder="gpu". '
                "Leave `decoder` out, or use `augment`, which runs on the GPU."
            )
        if spec.on_cuda:
            from shardkit.imaging.cuda.gpu import count_devices, require_device

            require_device(spec.device, count_devices())

    @property
    def function(self) -> Any:
        """The one that workers call, or None."""
        return self.transform if self.map is None else self.map

    def concerns(self, spec: BatchSpec) -> Iterator[str]:
        """What the user should be warned of."""
        if spec.concern:
            yield spec.concern
        takes_images = spec.takes in (Takes.IMAGE, Takes.TV_TENSORS)
        if takes_images and _could_run_natively(self.transform, spec):
            yield (
                "This `transform` can run natively, several times as fast and on the GPU too: pass "
                "it as `augment=` instead."
            )


@dataclass
class FieldOptions:
    """A member's own name gives its bytes, and the name of an array gives the array."""

    source: Composition
    fields: Any
    timeout: float | None

    def __post_init__(self) -> None:
        fields = self.fields = snapshot(self.fields)
        self.names = (fields,) if isinstance(fields, str) else tuple(fields)
        self._given = dict(fields) if isinstance(fields, Mapping) else {}
        self.functions = {name: each for name, each in self._given.items() if callable(each)}
        stored = self.source.fields
        arrays = [name_of(member) for member in stored if is_array_member(member)]
        self.arrays = [name for name in self.names if name not in stored]
        # An array's name may stand for several, in joined datasets.
        self.members: dict[str, tuple[str, ...]] = {name: (name,) for name in self.names}
        for name in self.arrays:
            if not (isinstance(name, str) and find_member(name, stored)):
                _choice("fields", name, dict.fromkeys([*arrays, *stored]))
            self.members[name] = tuple(each for each in stored if find_member(name, [each]))
        self.on_device = [name for name in self.arrays if name not in self.functions]
        self.on_host = [name for name in self.names if name not in self.on_device]

    def idle_arguments(self) -> Iterator[str]:
        for name, function in self._given.items():
            if not (function is None or callable(function)):
                yield f"`fields` has no function for {name!r}, so its bytes are delivered."


def _could_run_natively(transform: Any, spec: BatchSpec) -> bool:
    first = spec.augmentations[0]
    if spec.has_views or first.steps or first.levels != Levels():
        return False
    try:
        native = Augmentation.gather(transform, first.crop, stored_shape=_stored_shape(spec.stored))
    except Exception:  # it is the caller's code, and a hint must not stop it
        return False
    return not (spec.transform_levels.converts and native.converts)


def _buckets_of(views: Iterable[Augmentation]) -> Buckets | None:
    found = [view.crop for view in views if isinstance(view.crop, Buckets)]
    if len({each.shapes for each in found}) > 1:
        raise UsageError("A batch is of one bucket, so all views' `Buckets` need the same shapes.")
    return found[0] if found else None


def _stored_shape(images: IndexSummary) -> tuple[int, int] | None:
    largest = images.max_height, images.max_width
    return largest if largest == (images.min_height, images.min_width) else None


def _check_crop_fits(crop: Crop | None, source: Composition) -> None:
    """Now, rather than when the one small picture comes up."""
    if not isinstance(crop, RandomCrop):
        return
    images = source.images
    # The narrowest and the lowest shape that any of the pictures can have.
    widths, heights = (images.min_width, images.max_width), (images.max_height, images.min_height)
    if not crop.fits(np.array(widths), np.array(heights)).all():
        raise UsageError(
            f"RandomCrop({crop.size}) can be larger than a picture of {source.location}: "
            f"the least height is {images.min_height} and the least width {images.min_width}. Pass "
            "pad_if_needed=True, or resize to at least that size first."
        )


def _pictures_within(max_pixels: int, index: Index) -> int:
    images = index.manifest.index
    if images.max_pixels > max_pixels:
        check_largest_picture(index)
        raise UsageError(
            f"max_pixels={max_pixels:,} is too small for {index.describe(images.largest_sample)}, "
            f"which has {images.max_pixels:,}. Raise it, or pass a `crop`."
        )
    return max_pixels // images.max_pixels


def _torch_device(device: Any) -> Any:
    if device is None:
        return None
    try:
        import torch
    except ImportError:
        raise UsageError(
            f"device={device!r} needs PyTorch: install it, or leave `device` out for NumPy arrays."
        ) from None
    if isinstance(device, int):
        return torch.device("cuda", device)
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not valid: {error}") from None


def _choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise UsageError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
