"""`Reader`, which a training loop iterates over."""

import inspect
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self

from PIL import Image

from shardkit.errors import UsageError, warn
from shardkit.format.index import CACHE_BYTES
from shardkit.imaging.crops import Crop
from shardkit.imaging.drawing import SHEET_SUFFIXES
from shardkit.imaging.levels import Normalize
from shardkit.imaging.picture_file import PictureFile
from shardkit.plan.position import Past, Position
from shardkit.plan.schedule import SAMPLER
from shardkit.reading.arguments import check_reader_assignment, whole_number
from shardkit.reading.contents.samples import Sample
from shardkit.reading.dataset import Dataset, composition_of, native_arguments
from shardkit.reading.deliver import Batch
from shardkit.reading.distributed.ranks import Ranks
from shardkit.reading.engine import Engine
from shardkit.reading.functions import what_it_takes
from shardkit.reading.iteration import Iteration
from shardkit.reading.options import MASK_FILL, BatchSpec, DecodeOptions, FetchOptions, FieldOptions
from shardkit.reading.planner import OrderOptions, Planner, draw_seed, shuffle_of
from shardkit.reading.preview.tiles import draw_next_batch
from shardkit.reading.sampling.resuming import Sampling
from shardkit.reading.sampling.samplers import callers_sampler
from shardkit.reading.sampling.stand_ins import EpochSetter, NoBatchSampler
from shardkit.storage import StorageOptions, open_store
from shardkit.storage.access import Access
from shardkit.storage.waiting import Opening

_NOT_A_DATASET = (
    "A Reader makes its own batches, in parallel, so it takes a DataLoader's place: loop over it, "
    "or hand it to your trainer. For a DataLoader, use shardkit.Dataset(path, augment=...)."
)


def _changeable(name: str) -> property:
    return property(
        lambda reader: getattr(reader._engine.spec, name),
        lambda reader, value: reader._engine.change(name, **{name: value}),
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
        batch_size: The number of samples in each batch, for one rank. It is required, unless you
            pass `batch_sampler`.
        shuffle, drop_last: As in PyTorch. `shuffle="full"` is a perfect shuffle, by random reads.
        sampler, batch_sampler: As in PyTorch. Each rank has its own.
        seed: Fixes the order, the crops and the augmentations.
        crop: A crop, such as `RandomResizedCrop(224)`. Without one, images keep their stored sizes,
            and come as a list if those differ.
        augment: A torchvision or timm pipeline, or steps from `shardkit.augment`.
        views: A list of such pipelines. `batch.images` is then a list, with one entry for each.
        upscale: Allows a crop that needs more pixels than were packed. It also allows an unresized
            crop of a validation split that was packed larger than the training split.
        normalize: `(mean, std)` on the 0-1 scale, such as `IMAGENET`. Images that were packed with
            `--pixels native` use their own units.
        dtype: `"float32"`, `"float16"` or `"bfloat16"`. Without `dtype` or `normalize`, images
            keep their stored type, usually uint8. With `dtype` alone, RGB runs from 0 to 1.
        channels: 1 gives greyscale images.
        layout: `"NHWC"` suits JAX and TensorFlow.
        transform: A function of a PIL image, or an albumentations pipeline. It runs in worker
            processes, after `crop` and `augment`. Native pixels come as an H,W,C array.
        map: A function of a whole `Sample`, which runs in worker processes. `batch.images` holds
            its results.
        images: `False` skips decoding, and `batch.images` is then `None`.
        fields: The fields and arrays to deliver in `batch.fields`, such as `("txt",)`. With
            `{"txt": tokenize}`, a background thread calls the function on each batch's list.
        masks, boxes: Deliver segmentation masks and bounding boxes, transformed with their images.
        mask_fill: The mask's value where padding or rotation leaves no image.
        paired: The paired images to deliver, such as `("hr",)`. `{"depth": "bilinear"}` also
            chooses the interpolation.
        device: A torch device, such as `"cpu"` or `"cuda"`. `None` gives NumPy arrays.
        decoder: `"cpu"` or `"gpu"`. `"auto"` chooses the GPU for a CUDA device.
        threads: The number of decoding threads. By default, the machine's ranks share its cores.
        buffer_bytes: The memory for shuffling and reading ahead. More gives a better shuffle.
        rank, world_size: The defaults come from `torch.distributed`, or else from the variables
            `RANK` and `WORLD_SIZE`.
        group: The data-parallel `ProcessGroup` or `DeviceMesh`.
        max_pixels: Without a crop, this lowers the batch size until no batch can have more pixels.
        page_cache: `"keep"` or `"drop"` what was read. `"auto"` keeps a dataset that fits in
            memory.
        timeout: The seconds after which a stuck read, `transform` or `map` is an error. `None`
            waits for ever.
        gpu_bytes: The GPU decoder's working memory, not counting finished batches.
        storage_options: fsspec's options for a URL, such as credentials or an endpoint.
        cache_dir, cache_bytes: The folder and size of a local cache for a URL.
    """

    prefetch_factor = None  # or `skip_first_batches` would fail on this before it asks that
    crop = _changeable("crop")
    augment = _changeable("augment")
    views = _changeable("views")

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Dataset,
        batch_size: int | None = None,
        *,
        shuffle: bool | str = False,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        crop: Crop | None = None,
        augment: Any = None,
        views: Sequence[Any] | None = None,
        upscale: bool = False,
        normalize: Normalize | None = None,
        dtype: Any = None,
        channels: int | None = None,
        layout: str = "NCHW",
        transform: Callable[..., Any] | None = None,
        map: Callable[[Sample], Any] | None = None,
        images: bool | None = None,
        fields: Iterable[str] | Mapping[str, Callable[[list[Any]], Any] | None] = (),
        masks: bool = False,
        mask_fill: int = MASK_FILL,
        boxes: bool = False,
        paired: Iterable[str] | Mapping[str, Any] = (),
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
        own = callers_sampler(sampler, batch_sampler, batch_size, shuffle, drop_last)
        spec = BatchSpec(
            source,
            opening,
            batch_size=own.likely_batch_size if own and own.is_batched else batch_size,
            max_pixels=max_pixels,
            crop=crop,
            augment=augment,
            views=views,
            normalize=normalize,
            dtype=dtype,
            channels=channels,
            layout=layout,
            masks=bool(masks),
            mask_fill=mask_fill,
            boxes=bool(boxes),
            paired=paired,
            device=device,
            takes=what_it_takes(transform, map),
            sampler=own.name if own else None,
            images=images,
            upscale=bool(upscale),
            transform=transform,
        )
        field_options = FieldOptions(source, fields, timeout)
        decode = DecodeOptions(spec, decoder, threads, gpu_bytes, transform, map, timeout)
        shuffle = SAMPLER if own else shuffle_of(shuffle)
        order = OrderOptions(source, shuffle, seed, drop_last, drawn)
        ranks, size = Ranks(rank, world_size, group), spec.planned_size
        planner = Planner(source, order, ranks, self._fetch, size, spec.buckets, opening)
        self._engine = Engine(planner, spec, decode, field_options, Sampling(own) if own else None)
        self._pid = os.getpid()

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @dataset.setter
    def dataset(self, value: str | os.PathLike[str] | Dataset) -> None:
        dataset = self._open(value, Opening(self._fetch.timeout))
        self._engine.change("dataset", source=composition_of(dataset))
        if dataset is not self._dataset:
            self._dataset, self._made_dataset = dataset, dataset is not value
            self._engine.planner.options.dataset_changes = True

    @property
    def batch_size(self) -> Any:
        """The one in use, which `max_pixels` may have lowered. None with a `batch_sampler`."""
        return None if self._engine.spec.is_ragged else self._engine.spec.size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        if self._engine.spec.is_ragged:
            raise UsageError(
                "A `batch_sampler` decides the batches, so `batch_size` cannot be set."
            )
        self._engine.change("batch_size", batch_size=value)

    @property
    def decoder(self) -> str:
        """The decoder in use: "cpu" or "gpu"."""
        return self._engine.running_pipeline().decoder.name

    @property
    def epoch(self) -> int:
        """The epoch of the reader's position, which is what `state_dict()` saves."""
        return self._engine.position().epoch

    @property
    def sampler(self) -> Any:
        """The caller's. Without one, it serves code that calls `loader.sampler.set_epoch`."""
        own = self._engine.sampling and self._engine.sampling.sampler
        return own.source if own and not own.is_batched else EpochSetter(self.set_epoch)

    @property
    def batch_sampler(self) -> Any:
        own = self._engine.sampling and self._engine.sampling.sampler
        return own.source if own and own.is_batched else NoBatchSampler(EpochSetter(self.set_epoch))

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Decide the next loop's epoch. Naming the current one keeps a loaded position.

        With `step`, go past that many of its batches: for a trainer that saves only its counts.
        """
        epoch, engine = whole_number("epoch", epoch, 0), self._engine
        if step is None:
            engine.passes.set_epoch(epoch)
            if engine.sampling:
                engine.sampling.sampler.set_epoch(epoch)
            return
        step, planner = whole_number("step", step, 0), engine.planner
        if planner.options.is_drawn(planner.ranks):
            raise UsageError(
                "set_epoch(step=) needs the order of the run that it resumes, and this reader drew "
                "a seed of its own. Pass `seed` to the Reader, or save its state_dict()."
            )
        start = engine.passes.position.start_of(epoch)
        if step and (steps := engine.steps_in(start)) is not None and step >= steps:
            raise UsageError(f"`step` must be less than the epoch's {steps} steps, not {step}.")
        if step:  # as with a loaded state, the draws are those of the run that is resumed
            start = Position(epoch, ((planner.schedule(start).setup, step),), Past(range(epoch)))
        self._load(start, None)

    def steps(self, count: int | None) -> Iterator[Batch]:
        """The next `count` batches from the reader's position, across epochs. None: for ever.

        for images, labels in reader.steps(100_000 - steps_done):
            ...
        """
        count = None if count is None else whole_number("count", count, 0)
        return self._iterate(True, count)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: small JSON, the same on all ranks.

        After a loop that broke off, it resumes that loop. It holds the seed, which a reader without
        one adopts. Once `dataset` has been set, a state from between epochs fits any dataset.
        """
        engine = self._engine
        position = engine.position()
        if (epochs := engine.passes.epochs_aside) > 1:
            warn(
                f"This is the state of an open iterator in epoch {position.epoch}, beside which "
                f"{epochs} epochs were read. If it will not go on, delete it or call set_epoch()."
            )
        state = engine.planner.state_of(position)
        if engine.sampling:
            state["sampler"] = engine.sampling.record(position, engine.planner.schedule(position))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load(self._engine.planner.load(state), state.get("sampler"))

    def stats(self) -> dict[str, Any]:
        """Whether the loop waits on the disk, on decoding or on neither; rates and buffer use.

        Counts run from the first use, or from the last change of an argument. The waits leave out
        `startup_s`, the time spent waiting for first batches. `read_mb_per_s` and `seeks_per_s`
        are rates while reading. `decode_images_per_s` is the decoder's rate if it never waited.
        """
        found = self._engine.running_pipeline().stats()
        if census := self._engine.planner.census(self._engine.passes.position):
            found["buckets"] = census
        return found

    def preview(
        self, path: str | os.PathLike[str] | None = None, *, count: int | None = None
    ) -> Image.Image:
        """Draw the next batch as the model will get it, but not normalised. The reader stays as
        it is, so this may be called anywhere, and on one rank alone.

            reader.preview("batch.png")

        A sampler is copied to ask it for the batch. If that is not possible, other samples are
        drawn, under the heading "Not the next batch". Boxes among a `map`'s results are not drawn.

        Args:
            path: A .png, .jpg or .webp file to write. A notebook shows the result without one.
            count: The most samples to draw. By default 32, or fewer if each has several pictures.
        """
        self._engine.check_open()
        file = None if path is None else PictureFile("preview", os.fspath(path), SHEET_SUFFIXES)
        count = None if count is None else whole_number("count", count)
        sheet = draw_next_batch(self._engine, count)
        if file:
            file.write(sheet.save)
        return sheet

    def close(self) -> None:
        """Stop all threads and free all buffers. Batches that were delivered stay valid."""
        self._engine.close()

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on all ranks."""
        engine = self._engine
        if not engine.sampling:
            engine.planner.ranks.check_launch()
        if (steps := engine.steps_in(engine.passes.position)) is None:
            raise TypeError("The reader's sampler has no len().")
        engine.length_was_asked = True
        return steps

    def __bool__(self) -> bool:
        return self._engine.steps_in(self._engine.passes.position) != 0

    def __getitem__(self, position: object) -> NoReturn:
        raise UsageError(_NOT_A_DATASET)

    def __iter__(self) -> Iterator[Batch]:
        return self._iterate(False, None)

    def __repr__(self) -> str:
        options, position = self._engine.planner.options, self._engine.passes.position
        closed = ", closed" * self._engine.is_closed
        return (
            f"Reader({self._dataset!r}, batch_size={self.batch_size}, shuffle={options.shuffle!r}, "
            f"seed={options.seed}, epoch={position.epoch}, step={position.step}{closed})"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_engine" in vars(self):
            check_reader_assignment(name, value, self._argument(name))
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, position: Position, sampler_record: Any) -> None:
        engine = self._engine
        if engine.sampling:
            engine.sampling.load(position, engine.planner.schedule(position), sampler_record)
        engine.passes.load(position)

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
        engine, planner = self._engine, self._engine.planner
        groups = (
            planner.ranks,
            planner.options,
            self._fetch,
            engine.spec,
            engine.fields,
            engine.decode,
        )
        storage = self._storage | {"storage_options": self._access.options or None}
        if name in ("sampler", "batch_sampler"):
            return getattr(self, name)
        return ChainMap(storage, *map(vars, groups)).get(name)

    def _iterate(self, endless: bool, count: int | None) -> Iterator[Batch]:
        self._engine.check_open()
        _check_no_transforms(self._dataset, refuse=self._made_dataset)
        _check_dataloader_worker(is_copy=self._pid != os.getpid())
        return Iteration(self._engine, endless).start(count)


# The arguments that cannot change, and those that only a DataLoader has.
_FIXED = {*inspect.signature(Reader).parameters, "collate_fn", "target_transform"}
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
    warn(message)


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
