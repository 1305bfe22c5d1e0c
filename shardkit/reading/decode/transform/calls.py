"""What a worker gives the caller's function: a PIL image, or the whole sample."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkit.imaging.levels import Levels
from shardkit.reading.contents.composition import Composition
from shardkit.reading.contents.keys import keys_of
from shardkit.reading.contents.samples import Sample, as_own, parse_sample, sample_at
from shardkit.reading.decode.annotations import AnnotationDecoder
from shardkit.reading.decode.cpu import CpuDecoder
from shardkit.reading.decode.interface import Decoder, Encoded, Outputs
from shardkit.reading.decode.transform.results import Parts, as_given, take_apart
from shardkit.reading.options import BatchSpec


class Calls(ABC):
    """One way to call the function. It is made in the reader, and each worker has a copy."""

    def __init__(self, function: Callable[..., Any], spec: BatchSpec) -> None:
        self.function, self.spec = function, spec

    def start(self) -> None:  # noqa: B027
        """In the worker, before all else."""

    @abstractmethod
    def inputs(self, part: Encoded) -> list[list[Any]]:
        """For each sample, each view's. Raises BadSample, DataError or UsageError.

        An empty batch takes its form from a result too, so no samples give one stand-in.
        """

    @abstractmethod
    def call(self, given: Any) -> Any:
        """One view's result. It leaves `given` as it is, for another call."""

    def take_apart(self, results: list[Any]) -> Parts:
        spec = self.spec
        result = results if spec.has_views else results[0]
        return take_apart(result, spec.transform_levels, spec.device is not None)


class ImageCalls(Calls):
    """A plain `transform`."""

    def start(self) -> None:
        self._decoding = Decoding(self.spec, with_annotations=False)

    def inputs(self, part: Encoded) -> list[list[Any]]:
        return [[view["images"] for view in views] for views in self._decoding.samples(part)]

    def call(self, given: np.ndarray) -> Any:
        return self.function(as_given(given, Levels.of(self.spec.native_pixels, given.shape[2])))


class SampleCalls(Calls):
    """A `map`. The worker reads keys and given values itself, as a DataLoader's would."""

    def __init__(self, function: Callable[..., Any], spec: BatchSpec, source: Composition) -> None:
        super().__init__(function, spec)
        self._source = source

    def inputs(self, part: Encoded) -> list[list[Any]]:
        source = self._source
        if not len(part):
            return [[sample_at(source, 0)]]
        numbers, labels = part.indices.tolist(), part.labels.tolist()
        keys = keys_of(source, part.indices)
        inputs: list[list[Any]] = [[]] * len(part)
        for component, rows, stored in source.divided(part.indices):
            for row, place in zip(np.flatnonzero(rows).tolist(), stored.tolist(), strict=True):
                label, task = labels[row], part.tasks[row]
                sample = parse_sample(
                    component.index, place, keys[row], label, task, part.span(row)
                )
                inputs[row] = [as_own(sample, source, component, numbers[row], label)]
        return inputs

    def call(self, given: Sample) -> Any:
        return self.function(dataclasses.replace(given, fields=dict(given.fields)))


class Decoding:
    """The host's decoders at work in a worker, for what a reader without a `transform` delivers."""

    def __init__(self, spec: BatchSpec, with_annotations: bool) -> None:
        self._spec, self._with_annotations = spec, with_annotations
        self._decoders = self._open([None] * len(spec.shapes))

    def samples(self, part: Encoded) -> list[list[Outputs]]:
        """For each sample and view, its share of each output. Pictures are H,W,C."""
        if not len(part):
            return [self._blank()]
        outputs, views = _decode(self._decoders, part), range(len(self._spec.shapes))
        return [[_share(outputs, view, row) for view in views] for row in range(len(part))]

    def _blank(self) -> list[Outputs]:
        """Black pictures with no boxes."""
        stored = self._spec.stored
        shapes = [each or (stored.max_height, stored.max_width) for each in self._spec.shapes]
        outputs = _decode(decoders := self._open(shapes), None)
        for each in decoders:
            each.close()
        if "boxes" in outputs:
            outputs["boxes"] = [[np.empty((0, 4), np.float32)]] * len(shapes)
            outputs["box_labels"] = [[np.empty(0, np.int64)]] * len(shapes)
        return [_share(outputs, view, 0) for view in range(len(shapes))]

    def _open(self, shapes: list[Any]) -> list[Decoder]:
        spec = copy.copy(self._spec)
        spec.device, spec.has_views, spec.shapes, spec.largest_batch = None, True, shapes, 1
        decoders: list[Decoder] = [CpuDecoder(spec, 0)]
        if self._with_annotations:
            decoders.append(AnnotationDecoder(spec, 0, np.int32))
        return decoders


def _decode(decoders: list[Decoder], part: Encoded | None) -> Outputs:
    """In turn, as the first checks the checksums."""
    outputs: Outputs = {}
    for decoder in decoders:
        builder = decoder.begin(len(part) if part else 0)
        if part:
            builder.add(part)
        while not builder.wait(1):
            pass
        outputs |= builder.result()
    del outputs["labels"]
    return outputs


def _share(outputs: Outputs, view: int, row: int) -> Outputs:
    def of(values: Any) -> Any:
        if isinstance(values, dict):
            return {name: of(each) for name, each in values.items()}
        rows = values[view]
        value = rows[row] if len(rows) else np.zeros(rows.shape[1:], rows.dtype)
        return np.ascontiguousarray(value.transpose(1, 2, 0)) if value.ndim == 3 else value

    return {name: of(values) for name, values in outputs.items()}
