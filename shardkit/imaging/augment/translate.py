"""Reads torchvision's and timm's pipelines, by their attributes and without importing either.

A class is known by its exact name and package, since a subclass may do anything.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging import crops
from shardkit.imaging.augment import policies, steps
from shardkit.imaging.augment.steps import Compose, Group, Step
from shardkit.imaging.augment.timm_steps import TimmErasing, TimmOperation, TimmRandAugment

_PACKAGES = {
    "torchvision.transforms.": "torchvision",
    "timm.data.": "timm",
    "torch.nn.modules.container": "torch",
}
# torchvision's training scripts define these two, so they are found in the user's own modules.
_PRESETS = ("ClassificationPresetTrain", "ClassificationPresetEval")

# Ours have the same arguments as theirs, which keep them in attributes of the same names.
_SAME_ARGUMENTS: dict[str, Any] = {
    f"torchvision.{kind.__name__}": kind
    for kind in (
        *(steps.RandomApply, steps.RandomChoice, steps.RandomOrder, steps.ColorJitter),
        *(steps.RandomGrayscale, steps.RandomSolarize, steps.RandomInvert, steps.RandomPosterize),
        *(steps.RandomAdjustSharpness, steps.RandomAutocontrast, steps.RandomEqualize),
        *(steps.GaussianBlur, steps.RandomHorizontalFlip, steps.RandomVerticalFlip),
        *(steps.RandomRotation, steps.RandomAffine, steps.RandomErasing),
        *(policies.RandAugment, policies.TrivialAugmentWide, policies.AutoAugment),
    )
}


@dataclass(frozen=True)
class Scaling:
    """A resize to a short side, or to (height, width), which a crop may follow."""

    size: Any
    interpolation: Any


@dataclass(frozen=True)
class Padding:
    """Padding that a RandomCrop must follow."""

    padding: Any
    fill: Any
    padding_mode: str


@dataclass(frozen=True)
class Conversion:
    """A change of the values' form. With no attribute set, it makes a tensor of levels."""

    floats: bool = False  # levels become floats from 0 to 1
    dtype: str | None = None
    normalize: Any = None


@dataclass(frozen=True)
class Channels:
    """From here on there are so many: grey, or RGB."""

    count: int


class LeastBox(NamedTuple):
    """Smaller boxes are dropped, as is any without an area."""

    side: float
    area: float

    def keeps(self, boxes: np.ndarray) -> np.ndarray:
        sides = boxes[:, 2:] - boxes[:, :2]
        shortest = sides.min(axis=1)
        return np.asarray((shortest > 0) & (shortest >= self.side) & (sides.prod(1) >= self.area))


@dataclass(frozen=True)
class Translated:
    name: str  # as the user knows it
    native: Step | crops.Crop | Scaling | Padding | Conversion | Channels | LeastBox
    only_on_pil: str = ""  # the setting that means something else on a tensor
    mask_fills: tuple[int, ...] = ()  # what it says masks are filled with


class NoNativeForm(UsageError):
    reason: str  # the message without its remedy


def no_native_form(name: str, cause: str = "") -> NoNativeForm:
    reason = f"{name} has no native form{f': {cause}' if cause else '.'}"
    error = NoNativeForm(f"{reason} Any code can run as `transform=`, which may follow `augment=`.")
    error.reason = reason
    return error


def translate(pipeline: Any) -> Iterator[Translated]:
    """The parts of a pipeline in order, with those of any pipelines inside it."""
    if (parts := _parts(pipeline)) is not None:
        for part in parts:
            yield from translate(part)
        return
    name = getattr(pipeline, "__name__", type(pipeline).__name__)
    if isinstance(pipeline, type):
        raise UsageError(f"{name} is a class. Pass a step: {name}(...).")
    try:
        pipeline, mask_fills = _for_images(pipeline)
        natives = _natives(pipeline)
    except UsageError as error:
        raise no_native_form(f"This {name}", str(error)) from None
    if natives is None:
        raise no_native_form(repr(pipeline) if isinstance(pipeline, str | int) else name)
    for native in natives:
        if isinstance(native, Group):
            inner = [list(translate(part)) for part in native.transforms]
            mask_fills += tuple(fill for part in inner for each in part for fill in each.mask_fills)
            native = dataclasses.replace(native, transforms=[_step_within(name, p) for p in inner])
        yield Translated(name, native, _only_on_pil(pipeline), mask_fills)


def _for_images(step: Any) -> tuple[Any, tuple[int, ...]]:
    """v2 takes a `fill` or `dtype` for each type of input. The step as it treats images, and any
    fill that it has for masks."""
    setting = next((s for s in ("fill", "dtype") if isinstance(getattr(step, s, 0), dict)), None)
    if setting is None or not _kind(step).startswith("torchvision."):
        return step, ()
    by_type = [
        (getattr(key, "__name__", key), each) for key, each in getattr(step, setting).items()
    ]
    others = [each for key, each in by_type if key == "others"]
    default = getattr(getattr(step, setting), "default_factory", None)
    others = others or [default and default()]
    images = [each for key, each in by_type if key in ("Image", "Tensor")] or others
    if any(each != images[0] for each in images):
        raise UsageError(f"`{setting}` must have one value for images.")
    masks = [each for key, each in by_type if key == "Mask"] or others
    step = copy.copy(step)
    setattr(step, setting, images[0])
    return step, tuple(int(np.ravel(each or 0)[0]) for each in masks if setting == "fill")


def _kind(value: Any) -> str:
    kind = type(value)
    package = next(
        (name for path, name in _PACKAGES.items() if kind.__module__.startswith(path)), ""
    )
    return f"{package}.{kind.__name__}"


def _parts(value: Any) -> Any:
    if isinstance(value, tuple | list) or _kind(value) in ("torch.Sequential", "torch.ModuleList"):
        return list(value)
    if type(value) is Compose or _kind(value) == "torchvision.Compose":
        return value.transforms
    if (
        type(value).__name__ in _PRESETS
        and _kind(getattr(value, "transforms", None)) != ".NoneType"
    ):
        return [value.transforms]
    return None


def _step_within(group: str, found: list[Translated]) -> Step:
    found = [each for each in found if each.native != Channels(3)]
    for each in found:
        if not isinstance(each.native, Step):
            raise no_native_form(f"{each.name} inside {group}")
    return Compose([each.native for each in found])


def _natives(step: Any) -> list[Any] | None:
    if isinstance(step, Step | crops.Crop):
        return [step]
    kind = _kind(step)
    if kind in _SAME_ARGUMENTS:
        return [_with_same_arguments(_SAME_ARGUMENTS[kind], step)]
    match kind:
        case "torchvision.RandomResizedCrop" | "timm.RandomResizedCropAndInterpolation":
            scale, ratio = tuple(step.scale), tuple(step.ratio)
            filter = _crop_interpolation(step.interpolation)
            return [crops.RandomResizedCrop(tuple(step.size), scale, ratio, interpolation=filter)]
        case "torchvision.CenterCrop":
            return [crops.CenterCrop(tuple(step.size))]
        case "torchvision.RandomCrop":
            padding = step.padding
            if padding and ".v2." in type(step).__module__:  # kept as left, right, top, bottom
                padding = [padding[side] for side in (0, 2, 1, 3)]
            settings = step.pad_if_needed, step.fill, step.padding_mode
            return [crops.RandomCrop(tuple(step.size), padding, *settings)]
        case "torchvision.Pad":
            return [Padding(step.padding, step.fill, step.padding_mode)]
        case "torchvision.Resize":
            if step.max_size is not None:
                raise UsageError("`max_size` is not supported.")
            return [Scaling(_size(step.size), step.interpolation)]
        case "torchvision.ScaleJitter":  # which reads its size as width and height
            fit = crops.RandomFit(tuple(step.target_size)[::-1], tuple(step.scale_range))
            return [Scaling(fit, step.interpolation)]
        case "torchvision.RandomResize":
            return [Scaling(crops.RandomSide(step.min_size, step.max_size), step.interpolation)]
        case "torchvision.SanitizeBoundingBoxes":
            return [LeastBox(step.min_size, step.min_area)]
        case "torchvision.ImageClassification":  # what `weights.transforms()` returns
            size, resize = _size(step.crop_size), _size(step.resize_size)
            crop = crops.CenterCrop(size, resize, interpolation=step.interpolation)
            return [crop, Conversion(floats=True, normalize=(step.mean, step.std))]
        case "torchvision.Grayscale":
            if step.num_output_channels not in (1, 3):
                raise UsageError("`num_output_channels` must be 1 or 3.")
            grey = [steps.RandomGrayscale(p=1)] if step.num_output_channels == 3 else []
            return [*grey, Channels(step.num_output_channels)]
        case "torchvision.RGB":
            return [Channels(3)]
        case "torchvision.ToPureTensor" | "torchvision.ClampBoundingBoxes":
            return []
        case "torchvision.PILToTensor" | "torchvision.ToImage" | "timm.MaybePILToTensor":
            return [Conversion()]
        case "torchvision.ToTensor" | "timm.MaybeToTensor":
            return [Conversion(floats=True)]
        case "torchvision.ToDtype" | "torchvision.ConvertImageDtype":
            return [_to_dtype(step)] if step.dtype else []
        case "torchvision.Normalize":
            return [Conversion(normalize=[_numbers(step.mean), _numbers(step.std)])]
        case "timm.AugmentOp":
            return [_timm_operation(step)]
        case "timm.RandAugment":
            return [TimmRandAugment(list(step.ops), step.num_layers, step.choice_weights)]
        case "timm.AutoAugment":
            return [steps.RandomChoice(list(step.policy))]
        case "timm.RandomErasing":
            if step.num_splits > 1:
                raise UsageError("`num_splits` is not supported.")
            low, high = map(math.exp, step.log_aspect_ratio)
            shares, counts = (step.min_area, step.max_area), (step.min_count, step.max_count)
            return [TimmErasing(step.probability, shares, (low, high), counts, step.mode)]
    return None


def _with_same_arguments(ours: Any, theirs: Any) -> Step:
    arguments = {field.name: getattr(theirs, field.name) for field in dataclasses.fields(ours)}
    if "transforms" in arguments:
        arguments["transforms"] = list(arguments["transforms"])  # it may be a ModuleList
    if arguments.get("value", 0) is None:  # how v2 keeps it
        arguments["value"] = "random"
    step: Step = ours(**arguments)
    return step


def _only_on_pil(step: Any) -> str:
    if not hasattr(step, "antialias"):
        return ""
    if str(getattr(step.interpolation, "value", step.interpolation)) == "nearest":
        return 'interpolation="nearest"'
    return "" if step.antialias else f"antialias={step.antialias}"


def _crop_interpolation(interpolation: Any) -> Any:
    if not isinstance(interpolation, tuple | list):
        return interpolation
    if sorted(getattr(each, "value", "") for each in interpolation) != ["bicubic", "bilinear"]:
        raise UsageError("a random `interpolation` must be between bilinear and bicubic.")
    return "random"


def _size(size: Any) -> Any:
    if isinstance(size, tuple | list):
        return _size(size[0]) if len(size) == 1 else tuple(size)
    return size


def _numbers(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _to_dtype(step: Any) -> Conversion:
    name = str(step.dtype).removeprefix("torch.")
    if name == "uint8":
        return Conversion()
    if name not in ("float32", "float16", "bfloat16"):
        raise UsageError(f"`dtype` must be uint8, float32, float16 or bfloat16, not {step.dtype}.")
    return Conversion(floats=getattr(step, "scale", True), dtype=name)


def _timm_operation(step: Any) -> TimmOperation:
    resample, fill = step.kwargs["resample"], step.kwargs["fillcolor"]
    if not isinstance(fill, tuple):  # Pillow reads a single number as packed channels
        raise UsageError(f"`img_mean` must be a tuple of three levels, not {fill!r}.")
    return TimmOperation(
        name=step.name,
        p=min(step.prob, 1),
        magnitude=step.magnitude,
        deviation=step.magnitude_std,
        largest_magnitude=step.magnitude_max or 10,
        interpolations=resample if isinstance(resample, tuple | list) else [resample],
        fill=fill,
        shift_pixels=step.hparams.get("translate_const", 0),
        shift_share=step.hparams.get("translate_pct", 0.45),
    )
