"""A reader's arguments: checked once, and the one object that every stage is given."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.annotations import BOXES, MASK
from shardkit.format.index import Index
from shardkit.format.manifest import IndexSummary
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.crops import Crop, RandomCrop
from shardkit.imaging.cuda import EMULATE
from shardkit.imaging.levels import Levels, Normalize
from shardkit.plan.buckets import BucketSchedule, Membership, least_buffer, make_schedule
from shardkit.plan.extents import SLOTS, Extents
from shardkit.plan.schedule import Order, Schedule
from shardkit.plan.split import Layout
from shardkit.reading import ranks
from shardkit.reading.buckets import bucket_concerns
from shardkit.reading.composition import Composition, by_shard
from shardkit.reading.dataset import check_largest_picture

DECODERS = ("auto", "cpu", "gpu")
PAGE_CACHE = ("auto", "keep", "drop")
LAYOUTS = ("NCHW", "NHWC")
_MOST_VIEWS = 256
_TRUSTED_PIXELS = 1 << 24  # in a batch


@dataclass(frozen=True)
class ReaderOptions:
    source: Composition
    extents: Extents
    order: Order
    batch_size: int
    augmentations: tuple[Augmentation, ...]  # one for each view, and always at least one
    has_views: bool  # whether `images` is a list of views
    levels: Levels  # of the PIL images that `transform` returns
    layout: str
    transform: Callable[[Any], Any] | None
    fields: tuple[str, ...]
    field_functions: dict[str, Callable[[list[bytes]], Any]]
    masks: bool
    mask_fill: int
    boxes: bool
    device: Any  # None for NumPy, else a torch.device
    decoder: str
    threads: int | None
    buffer_bytes: int
    rank: int | None
    world_size: int | None
    page_cache: str
    timeout: float | None
    gpu_bytes: int
    membership: Membership | None  # with buckets

    def __post_init__(self) -> None:
        if not self.source.selection.epoch_length:
            raise UsageError(
                f"An epoch of {self.source.location} would be empty: no sample is selected, or the "
                "weights add up to less than one."
            )
        if self.transform is not None and not callable(self.transform):
            raise UsageError(f"`transform` must be callable, not {self.transform!r}.")
        _choice("layout", self.layout, LAYOUTS)
        if self.layout != "NCHW" and self.transform is not None:
            raise UsageError(
                "A `transform` decides the layout of what it returns, so leave `layout` out. For "
                "H,W,C, end it with numpy.asarray."
            )
        _choice("decoder", self.decoder, DECODERS)
        _choice("page_cache", self.page_cache, PAGE_CACHE)
        for name in self.fields:
            _choice("fields", name, self.source.fields)
        check_annotations(self.source, self.augmentations, self.masks, self.mask_fill, self.boxes)
        emulated = self.device is not None and os.environ.get(EMULATE, "") not in ("", "0")
        if self.decoder == "gpu" and not (self.on_cuda or emulated):
            raise UsageError(
                f'decoder="gpu" needs device="cuda". To try it without a GPU, set {EMULATE}=1 and '
                'pass device="cpu".'
            )
        if self.decoder == "gpu" and self.transform is not None:
            raise UsageError(
                'A `transform` takes PIL images, so it cannot follow decoder="gpu". Leave '
                "`decoder` out, or use `augment`, which runs on the GPU."
            )
        if self.on_cuda:
            from shardkit.imaging.cuda.gpu import count_devices, require_device

            require_device(self.device, count_devices())
        dtypes = {self.levels.dtype, *(each.levels.dtype for each in self.augmentations)}
        if "bfloat16" in dtypes and self.device is None:
            raise UsageError('NumPy has no bfloat16: pass device="cpu" or "cuda" for tensors.')

    def check_sizes(self) -> None:
        """Do not allocate much, or tell the user to, on the word of the index alone."""
        source = self.source
        least = least_buffer(self.extents, self.membership)
        if self.buffer_bytes < least:
            for index, shard, _, _ in by_shard(source.indexes, *self.extents.around_widest_gap()):
                index.read_shard(shard, shard.size - 1, 1)
            raise UsageError(
                f"buffer_bytes={self.buffer_bytes:,} is too small for the samples of "
                f"{source.location}: the least is {least:,}."
            )
        pixels = self.largest_batch * self.images.max_pixels
        if any(each.crop is None for each in self.augmentations) and pixels > _TRUSTED_PIXELS:
            check_largest_picture(source.with_largest_picture)

    @property
    def on_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @property
    def images(self) -> IndexSummary:
        """The sizes of the stored pictures."""
        return self.source.images

    @property
    def largest_batch(self) -> int:
        return min(self.batch_size, self.source.selection.epoch_length)

    @property
    def shapes(self) -> list[tuple[int, int] | None]:
        """For each view, the height and width of all its pictures, or of the largest bucket; None
        if they differ within a batch."""
        stored = _stored_shape(self.images)
        return [each.crop.shape if each.crop else stored for each in self.augmentations]

    def concerns(self) -> Iterator[str]:
        """What the user should be warned of."""
        schedule, where = self.schedule(), self.source.location
        if not schedule.steps_per_epoch:
            yield (
                f"{where} has {self.source.selection.epoch_length} samples, less than one batch "
                "for each rank, so with drop_last=True every epoch is empty."
            )
        if isinstance(schedule, BucketSchedule):
            yield from bucket_concerns(schedule, self.augmentations, self.source)
        if (self.masks or self.boxes) and self.transform is not None:
            yield "Masks and boxes do not follow a `transform`, so it must not move any pixel."
        window = self.extents.window_bytes(self.buffer_bytes, shuffle=True)
        shuffled = all(index.manifest.shuffled for index in self.source.indexes)
        if self.order.shuffle and not shuffled and self.extents.size > window:
            yield (
                f"{where} was not shuffled when it was packed, and the shuffle window holds only "
                f"{window / self.extents.size:.0%} of it, so batches may hold few classes. Pack it "
                f"without --no-shuffle, or raise buffer_bytes to {SLOTS * self.extents.size:,}."
            )
        if self._transform_could_run_natively():
            yield (
                "This `transform` can run natively, several times as fast and on the GPU too: pass "
                "it as `augment=` instead."
            )

    def _transform_could_run_natively(self) -> bool:
        first = self.augmentations[0]
        if self.transform is None or self.has_views or first.steps:
            return False
        try:
            given = getattr(self.transform, "func", None)  # the reader wraps it in a `partial`
            native = Augmentation.gather(given, first.crop, stored_shape=_stored_shape(self.images))
        except Exception:  # it is the caller's code, and a hint must not stop it
            return False
        return self.levels == Levels() or not native.converts

    def schedule(self) -> Schedule:
        """Asked afresh each time, as trainers often start their process group after the reader."""
        rank, world_size = ranks.find_rank(self.rank, self.world_size)
        layout = Layout(world_size, self.batch_size, self.buffer_bytes)
        selection = self.source.selection
        return make_schedule(self.extents, self.order, layout, rank, selection, self.membership)

    def thread_count(self) -> int:
        return self.threads or ranks.share_of_cores(self.schedule().layout.world_size)

    def keeps_cached(self, world_size: int) -> bool:
        if self.page_cache == "auto":
            return ranks.fits_in_cache(self.extents.size, world_size, self.buffer_bytes)
        return self.page_cache == "keep"


def gather_augmentations(
    source: Composition,
    crop: Crop | None,
    augment: Any,
    views: Any,
    normalize: Normalize | None,
    dtype: Any,
    for_transform: bool,
) -> tuple[Augmentation, ...]:
    """What makes each view. Before a `transform` they make uint8, and `normalize` comes after."""
    if crop is not None and not isinstance(crop, Crop):
        raise UsageError(
            "`crop` must be shardkit's RandomResizedCrop or CenterCrop, or another of its crops, "
            f"not {crop!r}. Pass torchvision's as `augment`, and other code as `transform`."
        )
    if views is None:
        views = [[] if augment is None else augment]
    elif augment is not None:
        raise UsageError("Give `augment` or `views`, not both: each view is a whole pipeline.")
    elif not isinstance(views, tuple | list) or not 0 < len(views) <= _MOST_VIEWS:
        raise UsageError(f"`views` must be a list of 1 to {_MOST_VIEWS} pipelines.")
    if for_transform:
        normalize = dtype = None
    stored = _stored_shape(source.images)
    found = tuple(Augmentation.gather(each, crop, normalize, dtype, stored) for each in views)
    for each in found:
        if for_transform and each.converts:
            raise UsageError(
                "A `transform` takes PIL images, so the pipeline before it cannot make floats. "
                "Move ToTensor, ToDtype and Normalize to the end of the `transform`."
            )
        _check_crop_fits(each.crop, source)
    return found


def check_annotations(
    source: Composition, views: Iterable[Augmentation], masks: bool, mask_fill: int, boxes: bool
) -> None:
    for index in source.indexes:
        where, manifest = index.store.location, index.manifest
        if masks and MASK not in manifest.fields:
            raise UsageError(f"{where} has no masks. Pack it with --masks FOLDER.")
        if boxes and BOXES not in manifest.annotations:
            raise UsageError(f"{where} has no boxes. Pack it with its annotations as --labels.")
    if abs(mask_fill) >= 2**31:
        raise UsageError(f"`mask_fill` must fit in 32 bits, and {mask_fill} does not.")
    for view in views:
        if masks and (others := view.mask_fills - {mask_fill}):
            raise UsageError(
                f"The pipeline fills masks with {min(others)}, and `mask_fill` is {mask_fill}. "
                "Make them the same."
            )
        if boxes and view.padding_mode != "constant":
            raise UsageError(
                f"padding_mode={view.padding_mode!r} can show objects that have no box. Pad with "
                '"constant".'
            )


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


def batch_size_within(max_pixels: int, batch_size: int, index: Index) -> int:
    images = index.manifest.index
    if images.max_pixels > max_pixels:
        check_largest_picture(index)
        raise UsageError(
            f"max_pixels={max_pixels:,} is too small for {index.describe(images.largest_sample)}, "
            f"which has {images.max_pixels:,}. Raise it, or pass a `crop`."
        )
    return min(batch_size, max_pixels // images.max_pixels)


def torch_device(device: Any) -> Any:
    if device is None:
        return None
    try:
        import torch
    except ImportError:
        raise UsageError(
            f"device={device!r} needs PyTorch: install it, or leave `device` out for NumPy arrays."
        ) from None
    kind = str(device).partition(":")[0]
    if isinstance(device, int):
        return torch.device("cuda", device)
    _choice("device", kind, ("cpu", "cuda"))
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not valid: {error}") from None


def _choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise UsageError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
