"""A `transform` that moves masks, boxes and paired pictures along with their image."""

from abc import abstractmethod
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.augment.translate import LeastBox
from shardkit.imaging.levels import Levels
from shardkit.reading.decode.interface import Encoded, Outputs
from shardkit.reading.decode.transform.calls import Calls, Decoding
from shardkit.reading.decode.transform.results import Parts, Picture, take_apart


class TargetCalls(Calls):
    """A result holds the sample's share of several outputs, by their names."""

    def start(self) -> None:
        self._decoding = Decoding(self.spec, self.spec.has_annotations)

    def inputs(self, part: Encoded) -> list[list[Any]]:
        return self._decoding.samples(part)

    def call(self, given: Outputs) -> Outputs:
        moved = self.move(given)
        image = moved["images"]
        size = image.values.shape[:2] if isinstance(image, Picture) else tuple(image.shape[-2:])
        if self.spec.masks:
            moved["masks"] = _checked_mask(np.asarray(moved["masks"]), size)
        if self.spec.boxes:
            boxes = np.asarray(moved["boxes"], np.float32).clip(
                0, np.array(size[::-1] * 2, np.float32)
            )
            kept = LeastBox(0, 0).keeps(boxes)
            moved["boxes"], moved["box_labels"] = boxes[kept], np.asarray(moved["box_labels"])[kept]
        return moved

    @abstractmethod
    def move(self, given: Outputs) -> Outputs:
        """The same outputs, as the library leaves them. Pictures have their levels."""

    def take_apart(self, results: list[Outputs]) -> Parts:
        result = results[0]
        if self.spec.has_views:
            result = _by_name(results)
        return take_apart(result, Levels(), self.spec.device is not None)


def _by_name(views: list[Any]) -> Any:
    if not isinstance(views[0], dict):
        return views
    return {name: _by_name([view[name] for view in views]) for name in views[0]}


def _checked_mask(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    numbers = mask.astype(np.int64)
    if mask.shape != size or (mask.dtype.kind == "f" and not np.array_equal(numbers, mask)):
        raise UsageError(
            f"it made a mask of {mask.dtype}{list(mask.shape)} for a picture of {size}, and a mask "
            "has one whole number for each pixel. For other targets, use `map`"
        )
    return numbers
