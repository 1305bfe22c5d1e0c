"""An albumentations pipeline as the `transform`. The caller has imported the library already."""

import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.levels import Levels
from shardkit.reading.decode.interface import Outputs
from shardkit.reading.decode.transform.results import as_picture
from shardkit.reading.decode.transform.targets import TargetCalls
from shardkit.reading.options import MASK_FILL, BatchSpec
from shardkit.reading.overlays import OverlaySpec, is_like, twin_levels

_NEAREST, _CONSTANT_BORDER = (0, 6), 0  # OpenCV's numbers
_LEAST_SIDE = 1e-3
_DROPOUTS = "albumentations.augmentations.dropout"
# A mask that shows where a step has padded, as twins are padded with 0 and not with its fills.
_INSIDE, _NO_FILL = "inside the picture", -0.5


class AlbumentationsCalls(TargetCalls):
    def __init__(self, pipeline: Any, spec: BatchSpec) -> None:
        super().__init__(pipeline, spec)
        steps = list(_steps_of(pipeline))
        self._fills = [0, *(fill for step in steps for fill in _mask_fills(step))]
        self._twins = [_TwinTarget(each, pipeline, spec.transform_levels) for each in spec.twins]
        self._followers = [twin for twin in self._twins if not twin.is_declared]
        for step in steps:
            if spec.masks or any(twin.target == "mask" for twin in self._followers):
                _check_for_masks(step, spec.mask_fill)
            for twin in self._followers:
                twin.follows(step)  # or it says why not
        fills = (np.any(getattr(step, "fill", 0)) for step in steps if _moves_pixels(step))
        self._tracks_padding = any(twin.pads_with_zero for twin in self._followers) and (
            any(self._fills) or any(fills)
        )

    def start(self) -> None:
        """This is the worker's own copy of the pipeline, so it may be changed.

        Only the outermost Compose converts boxes, so one more around it decides their format.
        """
        super().start()
        library, pipeline = sys.modules["albumentations"], self.function
        for step in _steps_of(pipeline):  # a step hands on any keyword that it does not know
            step.add_targets({t.key: t.target for t in self._followers if t.follows(step)})
            if _moves_pixels(step):
                step.add_targets({_INSIDE: "mask"})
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
        targets |= {twin.key: given["paired"][twin.name].copy() for twin in self._twins}
        if self._tracks_padding:
            targets[_INSIDE] = np.full(given["images"].shape[:2], _NO_FILL, np.float32)
        targets = self.function(**targets)
        moved = {"images": as_picture(targets["image"], self.spec.transform_levels)}
        if self.spec.masks:
            moved["masks"] = targets["mask"]
        if self.spec.boxes:
            rows = np.reshape(targets["bboxes"], (-1, 6))
            moved["boxes"], moved["box_labels"] = rows[:, :4], labels[rows[:, 5].astype(np.intp)]
        if self._twins:
            moved["paired"] = {twin.name: self._finished(twin, targets) for twin in self._twins}
        return moved

    def _finished(self, twin: "_TwinTarget", targets: dict[str, Any]) -> Any:
        """In the type and units that it has without such a pipeline."""
        pixels, levels = targets[twin.key], self.spec.transform_levels
        if self._tracks_padding and twin.pads_with_zero:
            pixels = np.array(pixels)
            pixels[targets[_INSIDE] != _NO_FILL] = 0
        if twin.is_like_image:
            return as_picture(pixels, levels)
        if pixels.dtype != np.uint8:
            return as_picture(pixels, Levels())
        if np.asarray(targets["image"]).dtype.kind == "f":
            levels = Levels.choose(None, "float32")
        return as_picture(pixels, twin_levels(twin.form, levels))

    def _narrowed(self, mask: np.ndarray) -> np.ndarray:
        """As a file would give it, unless OpenCV would then cut a fill to that type's range."""
        low, high = min(mask.min(), *self._fills), max(mask.max(), *self._fills)
        if low < 0 or high >= 1 << 16:
            return mask.astype(np.float32 if max(-low, high) <= 1 << 24 else np.float64)
        return mask.astype(np.uint8 if high < 256 else np.uint16)


class _TwinTarget:
    """A paired picture as one more target, of only those steps that move pixels."""

    def __init__(self, overlay: OverlaySpec, pipeline: Any, image: Levels) -> None:
        assert overlay.form
        self.form, self.name = overlay.form, overlay.form.name
        if self.form.scale != 1:
            raise UsageError(
                f"albumentations moves pictures of one size, and {self.name!r} has "
                f"{self.form.scale} times its image's. Use `crop` and `augment`, or `map`."
            )
        # The pipeline may itself ask that all its steps treat it as an image.
        self.is_declared = getattr(pipeline, "additional_targets", {}).get(self.name) == "image"
        self.key = self.name if self.is_declared else f"paired {self.name}"
        self.target = "mask" if overlay.interpolation == "nearest" else "image"
        self.is_like_image = is_like(self.form, image)
        self.pads_with_zero = overlay.fill == 0 and not self.is_declared

    def follows(self, step: Any) -> bool:
        library = sys.modules["albumentations"]
        converts = isinstance(step, library.Normalize | library.ToFloat | library.FromFloat)
        if isinstance(step, library.Lambda) or (
            converts
            and self.is_like_image
            and (self.target == "mask" or getattr(step, "normalization", "standard") != "standard")
        ):
            raise UsageError(
                f"Cannot tell what {type(step).__name__} should do to {self.name!r}. To apply all "
                f"steps to it, give the Compose additional_targets={{{self.name!r}: 'image'}}. Or "
                "use `map`."
            )
        return self.is_like_image if converts else _moves_pixels(step)


def _moves_pixels(step: Any) -> bool:
    """Those that have a rule for masks do, but for dropouts and morphology."""
    library = sys.modules["albumentations"]
    drops = any(kind.__module__.startswith(_DROPOUTS) for kind in type(step).__mro__)
    return isinstance(step, library.DualTransform) and not (
        drops or isinstance(step, library.Morphological)
    )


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
