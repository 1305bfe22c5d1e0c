"""`Reader`, which a training loop iterates over."""

import inspect
import math
import os
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

from shardkit.errors import ShardkitError, ShardkitWarning, UsageError
from shardkit.format.index import CACHE_BYTES
from shardkit.imaging.crops import Crop
from shardkit.imaging.levels import Normalize
from shardkit.plan.schedule import Order, Position, Schedule
from shardkit.plan.state import carry_over_append
from shardkit.reading.arguments import check_reader_assignment, same, whole_number
from shardkit.reading.cursor import Cursor, Sampler
from shardkit.reading.dataset import Dataset, composition_of
from shardkit.reading.decode import open_decoders
from shardkit.reading.deliver import Batch
from shardkit.reading.options import MASK_FILL, BatchSpec, DecodeOptions, FetchOptions, FieldOptions
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.planner import Planner
from shardkit.reading.ranks import warn_if_undivided
from shardkit.reading.threads import deferring_interrupts
from shardkit.storage import StorageOptions, open_store
from shardkit.storage.waiting import Opening

_NOT_A_DATASET = (
    "A Reader makes its own batches, in parallel, so it takes a DataLoader's place: loop over it, "
    "or hand it to your trainer. For a DataLoader, use shardkit.Dataset(path, transform=...)."
)


def _changeable(name: str) -> property:
    return property(
        lambda reader: getattr(reader._spec, name),
        lambda reader, value: reader._change(name, value),
    )


class Reader:
    """Streams a packed dataset in batches, in constant memory.

        crop = RandomResizedCrop(224, flip=True)
        reader = Reader("packed/train", 256, shuffle=True, crop=crop, normalize=IMAGENET)
        for epoch in range(90):
            for images, labels in reader:
                ...

    `crop`, `augment`, `views` and `batch_size` can be set between epochs. docs/python.md has the
    details.

    Args:
        dataset: A path, a URL or a `Dataset`.
        batch_size: Samples in each of this rank's batches.
        shuffle, seed, drop_last: As in PyTorch.
        crop: Such as `RandomResizedCrop`, `CenterCrop` or `Buckets`. None keeps the stored sizes.
        augment: Steps from `shardkit.augment`, or a torchvision or timm pipeline, to run natively.
        views: A list of such pipelines. `images` is then a list, with a batch for each.
        normalize: (mean, std) on the 0-1 scale, such as `IMAGENET`. None gives uint8.
        dtype: float32, float16 or bfloat16, by name or as a NumPy or torch type.
        layout: "NCHW", or "NHWC" for JAX and TensorFlow.
        transform: Called with each PIL image, after `crop` and `augment`, in worker processes.
        fields: Other members to deliver, such as ("txt",). In {"txt": tokenize}, the function gets
            each batch's list of bytes on another thread, and its result is delivered.
        masks, boxes: Deliver them too, moved as their images were.
        mask_fill: What a mask holds where padding or a rotation leaves no picture.
        device: None for NumPy arrays; "cpu" or "cuda" for torch tensors.
        decoder: "cpu", "gpu", or "auto": the GPU for a CUDA device.
        threads: Decode threads. By default, this rank's share of the usable cores.
        buffer_bytes: The most encoded bytes to hold: shuffle window and read-ahead.
        rank, world_size: By default from torch.distributed, else RANK and WORLD_SIZE.
        max_pixels: Without a crop, lowers the batch size until no batch can have more pixels.
        page_cache: "keep" or "drop" what was read. "auto" keeps a dataset that fits in memory.
        timeout: Seconds after which a stuck read is an error, while opening too. None: never.
        gpu_bytes: Device memory for the GPU decoder to work in. Finished batches come on top.
        storage_options: For a URL: fsspec's options, such as credentials or an endpoint.
        cache_dir, cache_bytes: For a URL: where to keep what was read, and how much of it.
    """

    batch_sampler = None  # Lightning expects one of whatever has a `sampler`
    crop = _changeable("crop")
    augment = _changeable("augment")
    views = _changeable("views")

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        crop: Crop | None = None,
        augment: Any = None,
        views: Sequence[Any] | None = None,
        normalize: Normalize | None = None,
        dtype: Any = None,
        layout: str = "NCHW",
        transform: Callable[[Any], Any] | None = None,
        fields: Iterable[str] | Mapping[str, Callable[[list[bytes]], Any] | None] = (),
        masks: bool = False,
        mask_fill: int = MASK_FILL,
        boxes: bool = False,
        device: Any = None,
        decoder: str = "auto",
        threads: int | None = None,
        buffer_bytes: int = 512 << 20,
        rank: int | None = None,
        world_size: int | None = None,
        max_pixels: int | None = None,
        page_cache: str = "auto",
        timeout: float | None = 300.0,
        gpu_bytes: int = 512 << 20,
        storage_options: StorageOptions = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._fetch = FetchOptions(buffer_bytes, page_cache, timeout)
        self._storage: dict[str, Any] = {
            "storage_options": storage_options,
            "cache_dir": cache_dir,
            "cache_bytes": cache_bytes,
        }
        opening = Opening(timeout)
        self._made_dataset = not isinstance(dataset, Dataset)
        if not isinstance(dataset, Dataset):
            making = partial(Dataset, dataset, timeout=timeout, **self._storage)
            dataset = opening.step(open_store(dataset, storage_options).location, making)
        elif storage_options or cache_dir is not None or cache_bytes != CACHE_BYTES:
            raise UsageError(
                "Give `storage_options`, `cache_dir` and `cache_bytes` to the Dataset."
            )
        self.dataset, source = dataset, composition_of(dataset)
        _check_no_transforms(dataset, refuse=True)
        self._spec = spec = BatchSpec(
            source,
            opening,
            batch_size=batch_size,
            max_pixels=max_pixels,
            crop=crop,
            augment=augment,
            views=views,
            normalize=normalize,
            dtype=dtype,
            layout=layout,
            masks=bool(masks),
            mask_fill=mask_fill,
            boxes=bool(boxes),
            device=device,
            has_transform=transform is not None,
        )
        self._fields = FieldOptions(source, fields, timeout)
        self._decode = DecodeOptions(spec, decoder, threads, gpu_bytes, transform, timeout)
        order = Order(bool(shuffle), whole_number("seed", seed, -math.inf), bool(drop_last))
        self._planner = Planner(
            source, order, rank, world_size, self._fetch, spec.size, spec.buckets, opening
        )
        self._cursor = Cursor(order.shuffle)
        self._pipeline: Pipeline | None = None
        self._closed = False
        idle = *spec.idle_arguments(), *self._fields.idle_arguments()
        for concern in (*idle, *self._concerns(spec, self._planner)):
            warnings.warn(concern, ShardkitWarning, stacklevel=2)

    @property
    def batch_size(self) -> int:
        """The one in use, which `max_pixels` may have lowered."""
        return self._spec.size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._change("batch_size", value)

    @property
    def decoder(self) -> str:
        """The decoder in use: "cpu" or "gpu"."""
        return self._running_pipeline().decoder.name

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._cursor.position.epoch

    @property
    def sampler(self) -> Sampler:
        """For code that calls `loader.sampler.set_epoch(epoch)`, as Lightning does."""
        return Sampler(self._cursor)

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Go to an epoch's start. Naming the current epoch keeps a loaded position.

        With `step`, go past that many of its batches: for a trainer that saves only its counts.
        """
        epoch = whole_number("epoch", epoch, 0)
        if step is None:
            self._cursor.set_epoch(epoch)
            return
        step, schedule = whole_number("step", step, 0), self._planner.schedule()
        if step and step >= (steps := schedule.steps_after(epoch, ())):
            raise UsageError(f"`step` must be less than the epoch's {steps} steps, not {step}.")
        self._cursor.move_to(Position(epoch, ((schedule.setup, step),) if step else ()))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: small JSON, the same on all ranks."""
        return self._planner.state_of(self._cursor.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        source = self._planner.source
        state = carry_over_append(state, source.identity, source.earlier_samples)
        self._cursor.move_to(self._planner.position_of(state))

    def stats(self) -> dict[str, Any]:
        """Whether the loop waits on the disk, on decoding or on neither; rates and buffer use."""
        found = self._running_pipeline().stats()
        if census := self._planner.census(self.epoch):
            found["buckets"] = census
        return found

    def close(self) -> None:
        """Stop all threads and free all buffers. Batches that were delivered stay valid."""
        self._closed = True
        if self._pipeline:
            self._pipeline.close()

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on all ranks."""
        return self._planner.schedule().steps_after(self.epoch, ())

    def __getitem__(self, position: object) -> NoReturn:
        raise UsageError(_NOT_A_DATASET)

    def __iter__(self) -> Iterator[Batch]:
        self._check_open()
        _check_no_transforms(self.dataset, refuse=self._made_dataset)
        _check_dataloader_worker(self._planner.order.shuffle)
        warn_if_undivided(self._planner.world_size)
        pipeline, schedule = self._running_pipeline(), self._planner.schedule()
        this_pass = self._cursor.begin_pass()
        pipeline.prefetcher_at(schedule, self._cursor.position)  # start reading now
        return self._batches(pipeline, schedule, this_pass)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_planner" in vars(self):
            check_reader_assignment(name, value, self._argument(name))
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        storage = self._storage | {"storage_options": None}  # the dataset guards their secrets
        return {**vars(self), "_pipeline": None, "_storage": storage}

    def _argument(self, name: str) -> Any:
        """Its value, from whichever group has it."""
        planner = self._planner
        groups = planner, planner.order, self._fetch, self._spec, self._fields, self._decode
        return ChainMap({"dataset": self.dataset}, self._storage, *map(vars, groups)).get(name)

    def _concerns(self, spec: BatchSpec, planner: Planner) -> list[str]:
        return [*planner.concerns(), *self._decode.concerns(spec)]

    def _change(self, name: str, value: Any) -> None:
        old, opening = self._spec, Opening(self._fetch.timeout)
        spec = replace(old, source=self._planner.source, opening=opening, **{name: value})
        if not same(*((each.augmentations, each.has_views, each.size) for each in (old, spec))):
            before = self._planner
            planner = replace(before, batch_size=spec.size, buckets=spec.buckets, opening=opening)
            digests = {each.membership and each.membership.digest for each in (before, planner)}
            if self._cursor.is_within_pass or (self._cursor.position.history and len(digests) > 1):
                raise UsageError(
                    f"`{name}` can be set between epochs, and epoch {self.epoch} is under way. "
                    "Finish it, or call set_epoch() with another."
                )
            for concern in sorted(
                {*self._concerns(spec, planner)} - {*self._concerns(old, before)}
            ):
                warnings.warn(concern, ShardkitWarning, stacklevel=4)
            if self._pipeline:
                self._pipeline.close()
            self._planner, self._pipeline = planner, None
        self._spec = spec

    def _batches(
        self, pipeline: Pipeline, schedule: Schedule, this_pass: object
    ) -> Iterator[Batch]:
        cursor = self._cursor
        try:
            while cursor.current_pass is this_pass:
                self._check_open()
                if pipeline.inherited:
                    raise ShardkitError("An iterator does not survive a fork: call iter() again.")
                if pipeline is not self._pipeline:  # a setting changed after a trainer's iter()
                    pipeline, schedule = self._running_pipeline(), self._planner.schedule()
                if not schedule.steps_left(cursor.position):
                    cursor.delivered(schedule.advance(cursor.position))
                    return
                yield self._deliver(pipeline, schedule)
        finally:
            if cursor.current_pass is this_pass:  # dropped, or failed
                cursor.abandon_pass()
                pipeline.stop()

    def _deliver(self, pipeline: Pipeline, schedule: Schedule) -> Batch:
        prefetcher = pipeline.prefetcher_at(schedule, self._cursor.position)
        batch = prefetcher.next_batch()
        self._cursor.delivered(prefetcher.position)
        return batch

    def _running_pipeline(self) -> Pipeline:
        """Started on first use, so that a reader can be made before ranks and devices are set."""
        if self._pipeline is None or self._pipeline.inherited:
            self._check_open()
            with deferring_interrupts():
                planner, spec = self._planner, self._spec
                decoders = open_decoders(spec, self._decode, self._fields, planner.schedule())
                self._pipeline = Pipeline(planner.source, self._fetch, spec, decoders)
                self._pipeline.close_with(self)
        return self._pipeline

    def _check_open(self) -> None:
        if self._closed:
            raise ShardkitError("The reader is closed. Make a new one.")


# The arguments that cannot change, and those that only a DataLoader has.
_FIXED = {*inspect.signature(Reader).parameters, "collate_fn", "batch_sampler", "target_transform"}
_FIXED -= {"crop", "augment", "views", "batch_size"}


def _check_no_transforms(dataset: Dataset, refuse: bool) -> None:
    """One that is set later on the caller's own Dataset may be meant for a DataLoader."""
    if dataset.transform is not None or dataset.target_transform is not None:
        message = (
            "A Reader does not apply its Dataset's transforms. Give `transform` to the Reader, "
            "and map `labels` in the loop."
        )
        if refuse:
            raise UsageError(message)
        warnings.warn(message, ShardkitWarning, stacklevel=3)


def _check_dataloader_worker(shuffle: bool) -> None:
    """Each of a DataLoader's workers has its own copy of the reader, made anew every epoch."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker is None:
        return
    if worker.num_workers > 1:
        raise UsageError(
            f"Each of the DataLoader's {worker.num_workers} workers would deliver the same "
            f"samples. {_NOT_A_DATASET}"
        )
    if shuffle:
        warnings.warn(
            "A DataLoader's worker reads from a copy of the Reader, so the original's epoch and "
            f"state do not advance, and epochs may repeat one order. {_NOT_A_DATASET}",
            ShardkitWarning,
            stacklevel=3,
        )
