"""`Reader`, which a training loop iterates over."""

import inspect
import os
import sys
import warnings
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

from shardkit.errors import ShardkitError, ShardkitWarning, UsageError
from shardkit.format.index import CACHE_BYTES
from shardkit.imaging.crops import Crop
from shardkit.imaging.levels import Normalize
from shardkit.plan.passes import Pass, Passes
from shardkit.plan.position import Past, Position
from shardkit.reading.accelerating import AccelerateLoop, LengthUse
from shardkit.reading.agreement import Watch
from shardkit.reading.arguments import check_reader_assignment, same, whole_number
from shardkit.reading.composition import Composition
from shardkit.reading.dataset import Dataset, composition_of, native_arguments
from shardkit.reading.decode import open_decoders
from shardkit.reading.deliver import Batch
from shardkit.reading.options import MASK_FILL, BatchSpec, DecodeOptions, FetchOptions, FieldOptions
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.planner import OrderOptions, Planner, draw_seed
from shardkit.reading.ranks import Ranks
from shardkit.reading.threads import deferring_interrupts
from shardkit.storage import StorageOptions, open_store
from shardkit.storage.access import Access
from shardkit.storage.waiting import Opening

_NOT_A_DATASET = (
    "A Reader makes its own batches, in parallel, so it takes a DataLoader's place: loop over it, "
    "or hand it to your trainer. For a DataLoader, use shardkit.Dataset(path, augment=...)."
)
_READERS: "weakref.WeakValueDictionary[int, Reader]" = weakref.WeakValueDictionary()


class _NoBatchSampler:
    def __iter__(self) -> NoReturn:
        raise UsageError(
            "A Reader cannot be rebuilt as a DataLoader, as `skip_first_batches` does. To resume, "
            "load its state_dict(), or call reader.set_epoch(epoch, step=batches_done)."
        )

    __len__ = __iter__

    def __bool__(self) -> bool:
        return False


def _changeable(name: str) -> property:
    return property(
        lambda reader: getattr(reader._spec, name),
        lambda reader, value: reader._change(name, **{name: value}),
    )


class Reader:
    """Streams a packed dataset in batches, in constant memory.

        crop = RandomResizedCrop(224, flip=True)
        reader = Reader("packed/train", 256, shuffle=True, crop=crop, normalize=IMAGENET)
        for epoch in range(90):
            for images, labels in reader:
                ...

    `dataset`, `crop`, `augment`, `views` and `batch_size` can be set between epochs. docs/python.md
    has the details.

    Args:
        dataset: A path, a URL or a `Dataset`.
        batch_size: Samples in each of this rank's batches.
        shuffle, drop_last: As in PyTorch.
        seed: By default drawn from torch's or NumPy's generator, or agreed among the ranks.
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
        device: None for NumPy arrays; a torch device, such as "cpu" or "cuda", for tensors.
        decoder: "cpu", "gpu", or "auto": the GPU for a CUDA device.
        threads: Decode threads. By default, this rank's share of the usable cores.
        buffer_bytes: The most encoded bytes to hold: shuffle window and read-ahead.
        rank, world_size: By default from torch.distributed, else RANK and WORLD_SIZE.
        group: A ProcessGroup or DeviceMesh of the ranks that divide the data, if not all do.
        max_pixels: Without a crop, lowers the batch size until no batch can have more pixels.
        page_cache: "keep" or "drop" what was read. "auto" keeps a dataset that fits in memory.
        timeout: Seconds after which a stuck read is an error, while opening too. None: never.
        gpu_bytes: Device memory for the GPU decoder to work in. Finished batches come on top.
        storage_options: For a URL: fsspec's options, such as credentials or an endpoint.
        cache_dir, cache_bytes: For a URL: where to keep what was read, and how much of it.
    """

    batch_sampler = _NoBatchSampler()  # Lightning expects one of whatever has a `sampler`
    prefetch_factor = None  # or `skip_first_batches` would fail on this before it asks that
    crop = _changeable("crop")
    augment = _changeable("augment")
    views = _changeable("views")

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Dataset,
        batch_size: int,
        *,
        shuffle: bool | str = False,
        seed: int | None = None,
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
        group: Any = None,
        max_pixels: int | None = None,
        page_cache: str = "auto",
        timeout: float | None = 300.0,
        gpu_bytes: int = 512 << 20,
        storage_options: StorageOptions = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        drawn = draw_seed() if seed is None else 0  # before `device` imports torch
        self._fetch = FetchOptions(buffer_bytes, page_cache, timeout)
        self._access = Access(storage_options or {})  # keeps their secrets out of pickles
        self._storage: dict[str, Any] = {"cache_dir": cache_dir, "cache_bytes": cache_bytes}
        opening = Opening(timeout)
        self._made_dataset = not isinstance(dataset, Dataset)
        if not self._made_dataset and (
            storage_options or cache_dir is not None or cache_bytes != CACHE_BYTES
        ):
            raise UsageError(
                "Give `storage_options`, `cache_dir` and `cache_bytes` to the Dataset."
            )
        self._dataset = self._open(dataset, opening)
        source = composition_of(self._dataset)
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
        order = OrderOptions(
            source, shuffle if shuffle == "full" else bool(shuffle), seed, drop_last, drawn
        )
        ranks = Ranks(rank, world_size, group)
        self._planner = Planner(source, order, ranks, self._fetch, spec.size, spec.buckets, opening)
        _READERS[id(self)] = self
        self._passes, self._pid = Passes(Position()), os.getpid()
        self._pipeline: Pipeline | None = None
        self._closed, self._length_use = False, LengthUse()
        idle = *spec.idle_arguments(), *self._fields.idle_arguments()
        for concern in (*idle, *self._concerns(spec, self._planner)):
            warnings.warn(concern, ShardkitWarning, stacklevel=2)

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @dataset.setter
    def dataset(self, value: str | os.PathLike[str] | Dataset) -> None:
        dataset = self._open(value, Opening(self._fetch.timeout))
        self._change("dataset", source=composition_of(dataset))
        if dataset is not self._dataset:
            self._dataset, self._made_dataset = dataset, dataset is not value
            self._planner.options.dataset_changes = True

    @property
    def batch_size(self) -> int:
        """The one in use, which `max_pixels` may have lowered."""
        return self._spec.size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._change("batch_size", batch_size=value)

    @property
    def decoder(self) -> str:
        """The decoder in use: "cpu" or "gpu"."""
        return self._running_pipeline().decoder.name

    @property
    def epoch(self) -> int:
        """The epoch of the reader's position, which is what `state_dict()` saves."""
        return self._passes.position.epoch

    @property
    def sampler(self) -> "Sampler":
        """For code that calls `loader.sampler.set_epoch(epoch)`, as Lightning does."""
        return Sampler(self._passes)

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Decide the next loop's epoch. Naming the current one keeps a loaded position.

        With `step`, go past that many of its batches: for a trainer that saves only its counts.
        """
        epoch = whole_number("epoch", epoch, 0)
        if step is None:
            self._passes.set_epoch(epoch)
            return
        step, planner = whole_number("step", step, 0), self._planner
        if planner.options.is_drawn(planner.ranks):
            raise UsageError(
                "set_epoch(step=) needs the order of the run that it resumes, and this reader drew "
                "a seed of its own. Pass `seed` to the Reader, or save its state_dict()."
            )
        start = self._passes.position.start_of(epoch)
        schedule = planner.schedule(start)
        if step and step >= (steps := schedule.steps_left(start)):
            raise UsageError(f"`step` must be less than the epoch's {steps} steps, not {step}.")
        if step:  # as with a loaded state, the draws are those of the run that is resumed
            start = Position(epoch, ((schedule.setup, step),), Past(range(epoch)))
        self._passes.load(start)

    def steps(self, count: int | None) -> Iterator[Batch]:
        """The next `count` batches from the reader's position, across epochs. None: for ever.

        for images, labels in reader.steps(100_000 - steps_done):
            ...
        """
        count = None if count is None else whole_number("count", count, 0)
        return self._iterate(self._passes.make(endless=True), count)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: small JSON, the same on all ranks."""
        if (epochs := self._passes.epochs_aside) > 1:
            warnings.warn(
                f"This is the state of an open iterator in epoch {self.epoch}, beside which "
                f"{epochs} epochs were read. If it will not go on, delete it or call set_epoch().",
                ShardkitWarning,
                stacklevel=2,
            )
        return self._planner.state_of(self._passes.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._passes.load(self._planner.load(state))

    def stats(self) -> dict[str, Any]:
        """Whether the loop waits on the disk, on decoding or on neither; rates and buffer use."""
        found = self._running_pipeline().stats()
        if census := self._planner.census(self._passes.position):
            found["buckets"] = census
        return found

    def close(self) -> None:
        """Stop all threads and free all buffers. Batches that were delivered stay valid."""
        self._closed = True
        if self._pipeline:
            self._pipeline.close()

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on all ranks."""
        self._planner.ranks.check_launch()
        position, self._length_use.was_asked = self._passes.position, True
        return self._planner.schedule(position).steps_after(position.epoch, ())

    def __getitem__(self, position: object) -> NoReturn:
        raise UsageError(_NOT_A_DATASET)

    def __iter__(self) -> Iterator[Batch]:
        return self._iterate(self._passes.make(), None)

    def __repr__(self) -> str:
        options, position = self._planner.options, self._passes.position
        step = sum(steps for _, steps in position.history)
        return (
            f"Reader({self._dataset!r}, batch_size={self.batch_size}, shuffle={options.shuffle}, "
            f"seed={options.seed}, epoch={position.epoch}, step={step}{', closed' * self._closed})"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_planner" in vars(self):
            check_reader_assignment(name, value, self._argument(name))
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipeline": None}

    def _open(self, dataset: str | os.PathLike[str] | Dataset, opening: Opening) -> Dataset:
        if not isinstance(dataset, Dataset):
            if not self._access.usable:
                raise UsageError(f"{self._access.lack}.")
            options, timeout = self._access.options, self._fetch.timeout
            making = partial(
                Dataset, dataset, storage_options=options, timeout=timeout, **self._storage
            )
            dataset = opening.step(open_store(dataset, options).location, making)
        _check_no_transforms(dataset, refuse=True)
        return dataset

    def _argument(self, name: str) -> Any:
        """Its value, from whichever group has it."""
        planner = self._planner
        groups = planner.ranks, planner.options, self._fetch, self._spec, self._fields, self._decode
        storage = self._storage | {"storage_options": self._access.options or None}
        return ChainMap(storage, *map(vars, groups)).get(name)

    def _concerns(self, spec: BatchSpec, planner: Planner) -> list[str]:
        return [*planner.concerns(), *self._decode.concerns(spec)]

    def _change(self, name: str, source: Composition | None = None, **arguments: Any) -> None:
        old, before, opening = self._spec, self._planner, Opening(self._fetch.timeout)
        source = source or before.source
        spec = replace(old, source=source, opening=opening, **arguments)
        shapes = ((each.augmentations, each.has_views, each.size) for each in (old, spec))
        if source is not before.source or not same(*shapes):
            fields = replace(self._fields, source=source)
            planner = replace(
                before, source=source, batch_size=spec.size, buckets=spec.buckets, opening=opening
            )
            upcoming, reorders = self._passes.upcoming, planner.digest != before.digest
            if self._passes.is_under_way or (reorders and upcoming and upcoming.history):
                raise UsageError(
                    f"`{name}` can be set between epochs, and epoch {self.epoch} is under way. "
                    "Finish it, or call set_epoch() with another."
                )
            for concern in sorted(
                {*self._concerns(spec, planner)} - {*self._concerns(old, before)}
            ):
                warnings.warn(concern, ShardkitWarning, stacklevel=4)
            if reorders and upcoming and self._passes.position.history:  # where a loop broke off
                self._passes.set_epoch(upcoming.epoch)
            if self._pipeline:
                self._pipeline.close()
            self._planner, self._fields, self._pipeline = planner, fields, None
        self._spec = spec

    def _iterate(self, this: Pass, count: int | None) -> Iterator[Batch]:
        self._check_open()
        _check_no_transforms(self._dataset, refuse=self._made_dataset)
        _check_dataloader_worker(is_copy=self._pid != os.getpid())
        self._planner.ranks.check_launch()
        self._planner.ranks.check_model_is_whole()
        pipeline, start = self._running_pipeline(), self._passes.upcoming
        if start and not this.endless:
            with pipeline.turn:  # start reading now
                pipeline.prefetcher_at(self._planner.schedule(start), start)
        return self._batches(this, count, os.getpid())

    def _batches(self, this: Pass, count: int | None, pid: int) -> Iterator[Batch]:
        planner, began, delivered = self._planner, 0, 0
        watch = Watch(this, lambda: [each._planner for each in list(_READERS.values())])
        accelerate = AccelerateLoop(self._length_use, planner.source.selection.epoch_length)
        try:
            while delivered != count:
                self._check_open()
                if os.getpid() != pid:
                    raise ShardkitError("An iterator does not survive a fork: call iter() again.")
                pipeline = self._running_pipeline()
                with pipeline.turn:
                    if (position := self._passes.ask(this)) is None:
                        watch.at_end()
                        return
                    if began != this.began or planner is not self._planner:
                        if began == this.began and position.history:
                            _check_same_order(planner, self._planner)
                        planner, began = self._planner, this.began
                        schedule = planner.schedule(position)
                    if not schedule.steps_left(position):
                        if this.endless and not position.history:
                            raise UsageError(f"{self!r} has no batches in an epoch.")
                        self._passes.delivered(this, position.next_epoch())
                        continue
                    watch.before_batch(planner, schedule, position)
                    prefetcher = pipeline.prefetcher_at(schedule, position)
                    batches = [prefetcher.next_batch()]
                    self._passes.delivered(this, prefetcher.position)
                delivered += 1
                this.is_open = delivered != count
                accelerate.delivering(schedule, position)
                yield batches.pop()  # a waiting iterator keeps no batch alive
        except BaseException as error:
            if isinstance(error, Exception):
                self._passes.failed(this)
            # After a whole epoch or all the steps, the next ones are wanted and stay under way.
            if self._pipeline and this.is_open and not this.is_over:
                self._pipeline.stop_if_at(this.position)
            raise
        finally:
            this.is_open = False
            accelerate.close()

    def _running_pipeline(self) -> Pipeline:
        """Started on first use, so that a reader can be made before ranks and devices are set."""
        if self._pipeline is None or self._pipeline.inherited:
            self._check_open()
            with deferring_interrupts():
                planner, spec = self._planner, self._spec
                _, world_size = planner.ranks.find()
                decoders = open_decoders(spec, self._decode, self._fields, world_size)
                self._pipeline = Pipeline(planner.source, self._fetch, spec, decoders)
                self._pipeline.close_with(self)
        return self._pipeline

    def _check_open(self) -> None:
        if self._closed:
            raise ShardkitError("The reader is closed. Make a new one.")


class Sampler:
    """Answers `loader.sampler.set_epoch(epoch)`, as Lightning and many scripts call it."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_epoch(whole_number("epoch", epoch, 0))


# The arguments that cannot change, and those that only a DataLoader has.
_FIXED = {*inspect.signature(Reader).parameters, "collate_fn", "batch_sampler", "target_transform"}
_FIXED -= {"dataset", "crop", "augment", "views", "batch_size"}


def _check_no_transforms(dataset: Dataset, refuse: bool) -> None:
    """One that is set later on the caller's own Dataset may be meant for a DataLoader."""
    if native := ", ".join(f"`{name}`" for name in native_arguments(dataset)):
        message = (
            f"A Reader does not apply its Dataset's {native}. Give {native} to the Reader, with a "
            "Dataset that has none."
        )
    elif dataset.transform is not None or dataset.target_transform is not None:
        message = (
            "A Reader does not apply its Dataset's transforms. Give `transform` to the Reader, "
            "and map `labels` in the loop."
        )
    else:
        return
    if refuse:
        raise UsageError(message)
    warnings.warn(message, ShardkitWarning, stacklevel=3)


def _check_same_order(old: Planner, new: Planner) -> None:
    if old.digest != new.digest:
        raise UsageError(
            "The reader's dataset or buckets have changed, so this iterator cannot finish its "
            "epoch. Call iter() again."
        )


def _check_dataloader_worker(is_copy: bool) -> None:
    """Each of a DataLoader's workers has its own copy of the reader, made anew every epoch."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker and worker.num_workers > 1:
        raise UsageError(
            f"Each of the DataLoader's {worker.num_workers} workers would deliver the same "
            f"samples. {_NOT_A_DATASET}"
        )
    if worker and is_copy:
        raise UsageError(
            "A DataLoader's worker reads from a copy of the Reader, whose epoch and state never "
            f"reach the original, so epochs would repeat. {_NOT_A_DATASET}"
        )
