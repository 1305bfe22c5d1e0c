"""The deliver stage: a decoded batch becomes the caller's `Batch`, or an error with its name."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.reading.containers import map_leaves
from shardkit.reading.decode.annotations import unpack
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Encoded,
    FailedTransform,
    Wait,
    hand_over,
)
from shardkit.reading.fields import BatchFields
from shardkit.reading.options import ReaderOptions
from shardkit.reading.provenance import Provenance


@dataclass(eq=False)
class Batch:
    """One step's samples. It unpacks to `images, labels`.

        for batch in reader:
            images, labels = batch
            print(batch.indices)

    It belongs to the caller: nothing overwrites it while the caller can reach it.
    """

    images: Any  # RGB; N,C,H,W, or a list of C,H,W where sizes differ; or a transform's results
    labels: Any  # int64, and -1 for none; or as `with_labels` was given them
    indices: Any  # int64 sample numbers, always in host memory
    fields: dict[str, Any]  # a list of bytes for each, or what its function made of that
    _: KW_ONLY
    masks: Any = None  # N,H,W int64, or a list of H,W where sizes differ
    boxes: Any = None  # for each sample, K,4 float32: x1, y1, x2, y2
    box_labels: Any = None  # for each sample, K int64
    _provenance: Any = dataclasses.field(default=None, repr=False)

    @property
    def keys(self) -> list[str]:
        """The samples' names in their source, read from the index when they are asked for."""
        return list(self._provenance.keys) if self._provenance else []

    @property
    def original_sizes(self) -> Any:
        """N,2 int64: the height and width of each upright source picture."""
        return self._provenance and self._provenance.original_sizes

    @property
    def crop_boxes(self) -> Any:
        """N,4 float32: the top, left, height and width of each crop, in those pixels."""
        return self._provenance and self._provenance.crop_boxes

    @property
    def flipped(self) -> Any:
        """N booleans: whether each crop was mirrored."""
        return self._provenance and self._provenance.flipped

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The batch with its arrays as tensors on a device. Lightning calls this."""
        import torch

        target = torch.device(device)
        # A copy to the host that does not block could be read before it has arrived.
        non_blocking = non_blocking and target.type != "cpu"

        def move(value: Any) -> Any:
            numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
            if not (numeric or isinstance(value, torch.Tensor)):
                return value
            return torch.as_tensor(value).to(target, non_blocking=non_blocking)

        def move_field(value: Any) -> Any:
            if not isinstance(value, UserDict):
                return map_leaves(move, value)
            moved = copy.copy(value)  # a tokenizer's result has methods to keep
            moved.update(map_leaves(move, value))
            return moved

        names = "images", "labels", "masks", "boxes", "box_labels"
        changes = {name: map_leaves(move, getattr(self, name)) for name in names}
        if not all(map(_are_bytes, self.fields.values())):
            changes["fields"] = {name: move_field(value) for name, value in self.fields.items()}
        return dataclasses.replace(self, **changes)


def _are_bytes(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(each, bytes) for each in values)


class PendingBatch:
    """A batch whose samples are on their way through the decoders: of images, and of any masks
    and boxes."""

    def __init__(
        self, builders: list[BatchBuilder], fields: BatchFields, options: ReaderOptions
    ) -> None:
        self._builders, self._fields, self._options = builders, fields, options
        self._provenance = Provenance(options)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, part: Encoded) -> Wait:
        """Only the images' decoder needs the part's bytes for longer than this call."""
        self._provenance.add(part)
        self._count += len(part)
        decoded, *_ = [builder.add(part) for builder in self._builders]
        try:
            self._fields.add(part)
        except BadSample as error:
            raise self._named(error) from error.__cause__
        return decoded

    def wait(self, seconds: float) -> bool:
        return all(each.wait(seconds) for each in self._builders) and self._fields.wait(seconds)

    def deliver(self) -> Batch:
        """Call once it has finished."""
        options, numbers = self._options, self._provenance.numbers()
        try:
            (images, labels), *others = [builder.result() for builder in self._builders]
        except BadSample as error:
            raise self._named(error) from error.__cause__
        if options.layout == "NHWC":  # which is how they lie in memory
            images = map_leaves(lambda each: each.swapaxes(-3, -2).swapaxes(-2, -1), images)
        if (given := options.source.given_labels) is not None:
            own = hand_over(given[numbers], options.device)
            labels = own if options.device is None else own.to(labels.device, non_blocking=True)
        annotations = unpack(others[0][0], options.has_views) if others else {}
        indices, fields = hand_over(numbers, options.device), self._fields.result()
        return Batch(images, labels, indices, fields, **annotations, _provenance=self._provenance)

    def cancel(self) -> None:
        self._fields.cancel()
        for builder in self._builders:
            builder.cancel()

    def _named(self, error: BadSample) -> ShardkitError:
        source = self._options.source
        if not isinstance(error, FailedTransform):
            return source.sample_error(error.index, error.cause)
        what = source.describe(error.index) if error.index >= 0 else "an empty batch"
        return ShardkitError(f"`transform` failed on {what}: {error.cause}")
