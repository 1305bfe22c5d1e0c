"""An albumentations pipeline as the `transform`. The caller has imported the library already."""

import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.reading.decode.interface import Outputs
from shardkit.reading.decode.transform.results import as_picture
from shardkit.reading.decode.transform.targets import TargetCalls
from shardkit.reading.options import MASK_FILL, BatchSpec

_NEAREST, _CONSTANT_BORDER = (0, 6), 0  # OpenCV's numbers
_LEAST_SIDE = 1e-3


class AlbumentationsCalls(TargetCalls):
    def __init__(self, pipeline: Any, spec: BatchSpec) -> None:
        super().__init__(pipeline, spec)
        steps = list(_steps_of(pipeline))
        self._fills = [0, *(fill for step in steps for fill in _mask_fills(step))]
        for step in steps if spec.masks else ():
            _check_for_masks(step, spec.mask_fill)

    def start(self) -> None:
        """This is the worker's own copy of the pipeline, so it may be changed.

        Only the outermost Compose converts boxes, so one more around it decides their format.
        """
        super().start()
        library, pipeline = sys.modules["albumentations"], self.function
        with warnings.catch_warnings(action="ignore"):  # of boxes that no step moves
            boxes = _box_parameters(library, pipeline) if self.spec.boxes else None
            self.function = library.Compose([pipeline], boxes, is_check_shapes=False)

    def move(self, given: Outputs) -> Outputs:
        targets = {"image": given["images"].copy()}
        if self.spec.masks:
            targets["mask"] = self._narrowed(given["masks"])
        if self.spec.boxes:  # steps look for a label after the corners, where it is a float
            labels = given["box_labels"]
            columns = given["boxes"], labels, np.arange(len(labels))
            targets["bboxes"] = np.column_stack(columns).astype(np.float32)
        targets = self.function(**targets)
        moved = {"images": as_picture(targets["image"], self.spec.transform_levels)}
        if self.spec.masks:
            moved["masks"] = targets["mask"]
        if self.spec.boxes:
            rows = np.reshape(targets["bboxes"], (-1, 6))
            moved["boxes"], moved["box_labels"] = rows[:, :4], labels[rows[:, 5].astype(np.intp)]
        return moved

    def _narrowed(self, mask: np.ndarray) -> np.ndarray:
        """As a file would give it, unless OpenCV would then cut a fill to that type's range."""
        low, high = min(mask.min(), *self._fills), max(mask.max(), *self._fills)
        if low < 0 or high >= 1 << 16:
            return mask.astype(np.float32 if max(-low, high) <= 1 << 24 else np.float64)
        return mask.astype(np.uint8 if high < 256 else np.uint16)


def _steps_of(pipeline: Any) -> Iterator[Any]:
    if isinstance(pipeline, sys.modules["albumentations"].BaseCompose):
        for each in pipeline.transforms:
            yield from _steps_of(each)
    else:
        yield pipeline


def _box_parameters(library: Any, pipeline: Any) -> Any:
    """The pipeline's own rules for dropping boxes, with shardkit's format and labels."""
    own = pipeline.processors.get("bboxes")
    parameters = copy.copy(own.params) if own else library.BboxParams("pascal_voc")
    parameters.format, parameters.label_fields = "pascal_voc", None
    parameters.clip = parameters.filter_invalid_bboxes = True  # against rounding
    for side in ("min_width", "min_height"):  # or a box that has left the picture is an error
        setattr(parameters, side, max(getattr(parameters, side), _LEAST_SIDE))
    return parameters


def _mask_fills(step: Any) -> list[float]:
    values = (getattr(step, name, None) for name in ("fill_mask", "mask_drop_value"))
    return [fill for each in values if each is not None for fill in np.ravel(each).tolist()]


def _check_for_masks(step: Any, mask_fill: int) -> None:
    name = type(step).__name__
    if (
        getattr(step, "mask_interpolation", 0) not in _NEAREST
        or getattr(step, "area_for_downscale", None) == "image_mask"
    ):
        raise UsageError(
            f"{name} would blend a mask's classes into other classes. Leave out its "
            '`mask_interpolation` and area_for_downscale="image_mask".'
        )
    pads = getattr(step, "border_mode", None) == _CONSTANT_BORDER
    others = set(_mask_fills(step)) - {mask_fill}
    if pads and getattr(step, "pad_if_needed", True) and mask_fill != MASK_FILL and others:
        raise UsageError(
            f"{name} fills masks with {min(others):g}, and `mask_fill` is {mask_fill}. Give it "
            f"fill_mask={mask_fill}."
        )
