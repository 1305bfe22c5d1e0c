"""The deliver stage: a decoded batch becomes the caller's `Batch`, or an error with its name."""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.reading.containers import map_leaves
from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Encoded,
    FailedTransform,
    Outputs,
    Wait,
    hand_over,
)
from shardkit.reading.options import BatchSpec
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
    fields: dict[str, Any]  # for each: a list of bytes, its arrays, or what its function made
    _: KW_ONLY
    masks: Any = None  # N,H,W int64, or a list of H,W where sizes differ
    paired: dict[str, Any] = dataclasses.field(default_factory=dict)  # each laid out as `images`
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
        """N,4 float32: the top, left, height and width of each crop, in those pixels.

        Padding counts, so a box may reach past the picture. Flips and warps come after it.
        """
        return self._provenance and self._provenance.crop_boxes

    @property
    def flipped(self) -> Any:
        """N booleans: whether each crop was mirrored."""
        return self._provenance and self._provenance.flipped

    @property
    def matrices(self) -> Any:
        """N,3,3 float32: from a point (x, y, 1) in those pixels to its place in the picture.

        The first pixel spans 0 to 1, so add 0.5 to a pixel's index. A `transform` comes after it,
        and with one that moves masks it is None.
        """
        return self._provenance and self._provenance.matrices

    @property
    def source_indices(self) -> Any:
        """N int64: each sample's number in its stored dataset, before any `select` or `+`."""
        return self._provenance and self._provenance.source_indices

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in _MOVED}
        values |= {"paired": self.paired or None, "fields": self.fields or None}
        named = (f"{name}={_outline(v)}" for name, v in values.items() if v is not None)
        return f"Batch({', '.join(named)})"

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

        changes = {name: map_leaves(move, getattr(self, name)) for name in _MOVED}
        if not all(map(_are_bytes, self.fields.values())):
            changes["fields"] = {name: move_field(value) for name, value in self.fields.items()}
        return dataclasses.replace(self, **changes)


_ATTRIBUTES = [each.name for each in dataclasses.fields(Batch)]
_MOVED = [name for name in _ATTRIBUTES if name not in ("indices", "fields", "_provenance")]
_MOST_OUTLINED = 3


def _outline(value: Any) -> str:
    """Its type and shape, without its values."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        device = str(getattr(value, "device", "cpu"))
        where = "" if device == "cpu" else f" on {device}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{where}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_outline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list):
        shown = value if len(value) <= _MOST_OUTLINED else value[:1]
        more = f", ... {len(value)} in all" * (len(shown) < len(value))
        return f"[{', '.join(map(_outline, shown))}{more}]"
    return type(value).__name__


def _moved(device: Any, value: Any) -> Any:
    import torch

    return value.to(device) if isinstance(value, torch.Tensor) else value


def _channels_last(images: Any) -> Any:
    return images.swapaxes(-3, -2).swapaxes(-2, -1)


def _are_bytes(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(each, bytes) for each in values)


class PendingBatch:
    """A batch whose samples are on their way through the decoders."""

    def __init__(self, builders: list[BatchBuilder], source: Composition, spec: BatchSpec) -> None:
        self._builders, self._source, self._spec = builders, source, spec
        self._provenance = Provenance(source, spec)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, part: Encoded) -> list[Wait]:
        """The answer has a wait for each builder that still needs the part's bytes."""
        self._provenance.add(part)
        self._count += len(part)
        try:
            return [wait for builder in self._builders if (wait := builder.add(part))]
        except BadSample as error:
            raise self._named(error) from error.__cause__

    def wait(self, seconds: float) -> bool:
        return all(each.wait(seconds) for each in self._builders)

    def deliver(self) -> Batch:
        """Call once it has finished."""
        device, numbers = self._spec.device, self._provenance.numbers()
        outputs: Outputs = {"indices": hand_over(numbers, device), "fields": {}}
        try:
            for builder in self._builders:
                outputs |= builder.result()
        except BadSample as error:
            raise self._named(error) from error.__cause__
        if device is not None and device.type not in ("cpu", "cuda"):  # no decoder knows it
            for name in outputs.keys() & {*_MOVED, "arrays"}:
                outputs[name] = map_leaves(functools.partial(_moved, device), outputs[name])
        outputs["fields"] = outputs.pop("arrays", {}) | outputs["fields"]
        batch = Batch(**outputs, _provenance=self._provenance)
        if self._spec.layout == "NHWC":  # which is how they lie in memory
            batch.images = map_leaves(_channels_last, batch.images)
            batch.paired = map_leaves(_channels_last, batch.paired)
        if (given := self._source.given_labels) is not None:
            own = hand_over(given[numbers], device)
            batch.labels = own if device is None else own.to(batch.labels.device, non_blocking=True)
        return batch

    def cancel(self) -> None:
        for builder in self._builders:
            builder.cancel()

    def _named(self, error: BadSample) -> ShardkitError:
        source = self._source
        if not isinstance(error, FailedTransform):
            return source.sample_error(error.index, error.cause)
        what = source.describe(error.index) if error.index >= 0 else "an empty batch"
        return ShardkitError(f"`{self._spec.function_name}` failed on {what}: {error.cause}")
