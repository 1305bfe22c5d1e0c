"""One view of a sample: its crop, its steps and its levels, gathered from a pipeline.

A pipeline crops, changes the picture, converts it to floats and erases, in that order. A flip may
also follow the conversion, or precede a crop that treats both sides alike. A crop may follow
`ToTensor`. An erased value means what it does at its place: a level before `ToTensor`, a share of
white after it, and a normalised value after `Normalize`.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.manifest import Pixels
from shardkit.imaging.augment.programs import Code, Draft, RandomStream
from shardkit.imaging.augment.steps import (
    Erasing,
    RandomAffine,
    RandomErasing,
    RandomGrayscale,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
    Step,
)
from shardkit.imaging.augment.translate import (
    Channels,
    Conversion,
    LeastBox,
    Padding,
    Scaling,
    Translated,
    no_native_form,
    translate,
)
from shardkit.imaging.crops import (
    PADDING_MODES,
    CenterCrop,
    Crop,
    Draw,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    RandomSize,
    Resize,
    ScaleJitter,
    colour,
)
from shardkit.imaging.geometry import INTERPOLATIONS, whole_views
from shardkit.imaging.levels import Levels, Normalize

_ARGUMENT = "`crop`"
_CASTS = ("ToDtype", "ConvertImageDtype")
_ANY_BOX = LeastBox(0, 0)
_FLIPS = RandomHorizontalFlip | RandomVerticalFlip
_GEOMETRIC = _FLIPS | RandomRotation | RandomAffine


@dataclass(frozen=True)
class Augmentation:
    crop: Crop | None
    # Each with what the values are where it stands, which matters to erasing.
    steps: tuple[tuple[Step, Levels], ...]
    levels: Levels
    converts: bool = False  # whether the pipeline itself makes floats
    mask_fills: frozenset[int] = frozenset()  # those that the pipeline names
    least_box: LeastBox = _ANY_BOX

    @classmethod
    def gather(
        cls,
        pipeline: Any,
        crop: Crop | None = None,
        normalize: Normalize | None = None,
        dtype: Any = None,
        stored_shape: tuple[int, int] | None = None,
        pixels: Pixels | None = None,
        channels: int | None = None,
    ) -> "Augmentation":
        """From a pipeline and the reader's arguments. `stored_shape` is that of all pictures."""
        parts = [*translate([crop] if crop else []), *translate(pipeline)]
        if crop:
            parts[0] = dataclasses.replace(parts[0], name=_ARGUMENT)
        plain, parts = _channels(parts, pixels, channels)
        least_box, parts = _least_box(parts)
        _check_order(parts)
        crop = _one_crop(parts, stored_shape)
        if plain.native:
            _check_for_native_pixels(parts, plain)
        conversions = [part for part in parts if isinstance(part.native, Conversion)]
        levels = _levels(conversions, plain, normalize, dtype)
        # A pipeline that converts nothing itself is taken to erase last of all.
        values, steps = plain if conversions else levels, []
        for part in parts:
            if plain.native:
                steps += [(part.native, levels)] if isinstance(part.native, Step) else []
            elif isinstance(part.native, Conversion):
                values = _after(part, values)
            elif isinstance(part.native, Step):
                _check_values(part.name, part.native, values, converted=bool(conversions))
                steps.append((part.native, values))
        converts = bool(conversions) and (levels if plain.native else values).converts
        mask_fills = frozenset(fill for part in parts for fill in part.mask_fills)
        return cls(crop, tuple(steps), levels, converts, mask_fills, least_box)

    @property
    def operates(self) -> bool:
        """Whether its programs do more than crop."""
        return bool(self.steps) or self._pads

    @property
    def interpolation(self) -> str:
        return self.crop.interpolation if self.crop else "bilinear"

    @property
    def padding_mode(self) -> str:
        return getattr(self.crop, "padding_mode", "constant")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        return self.crop.views(widths, heights, draw) if self.crop else whole_views(widths, heights)

    def programs(self, views: np.ndarray, stream: RandomStream) -> np.ndarray:
        """A program for each of the crop's `views`."""
        draft = Draft(views.copy(), stream)
        samples = draft.everything()
        filters: Any
        if self.interpolation == "random":  # bicubic is the next
            filters = INTERPOLATIONS.index("bilinear") + samples.integers(2)
        else:
            filters = INTERPOLATIONS.index(self.interpolation)
        for step, values in self.steps:
            scale = np.divide(self.levels.scale, values.scale)
            bias = self.levels.bias - scale * values.bias
            step.draw(dataclasses.replace(samples, value_scale=scale, value_bias=bias))
        if self._pads:
            _pad_first(draft, self.padding_mode, self._fill)
        return draft.finish(filters)

    @property
    def _pads(self) -> bool:
        """Whether the padding is other than the black that a view has by itself."""
        return self.padding_mode != "constant" or any(self._fill)

    @property
    def _fill(self) -> tuple[float, ...]:
        return getattr(self.crop, "fill", (0, 0, 0))


def _pad_first(draft: Draft, mode: str, fill: tuple[float, ...]) -> None:
    """Drawn last, as steps may still mirror the views."""
    x, y, flipped = draft.views["x"], draft.views["y"], draft.views["flip"] == 1
    (left, right), (top, bottom) = (
        np.clip([-axis["shift"], axis["scaled"] - axis["shift"]], 0, axis["size"])
        for axis in (x, y)
    )
    left, right = np.where(flipped, x["size"] - [right, left], [left, right])
    box = {"left": left, "top": top, "right": right, "bottom": bottom}
    draft.everything().add(Code.PAD, **box, edge=PADDING_MODES.index(mode), fill=fill)
    draft.additions.insert(0, draft.additions.pop())


def _twice(what: str, names: Iterable[str]) -> UsageError:
    return UsageError(f"{what} is given twice, by {' and by '.join(names)}. Leave one out.")


def _channels(
    parts: list[Translated], pixels: Pixels | None, channels: int | None
) -> tuple[Levels, list[Translated]]:
    """What is delivered if nothing is converted, and the other parts.

    Grey is made as the values are stored. It commutes with geometry, so only a colour step after
    Grayscale(1) needs it sooner.
    """
    others: list[Translated] = []
    named = greyed = None
    for part in parts:
        if not isinstance(part.native, Channels):
            if greyed and any(not isinstance(leaf, _GEOMETRIC | Erasing) for leaf in _leaves(part)):
                others.append(Translated(greyed, RandomGrayscale(p=1)))
                greyed = None
            others.append(part)
            continue
        count = part.native.count
        if pixels and count != pixels.bands:
            raise _not_for_native_pixels(part.name)
        if count == 3 and named:
            raise no_native_form(f"{part.name} after {named}", "use Grayscale(3) alone.")
        if count == 1 and channels not in (None, 1):
            raise UsageError(f"{part.name} gives one channel, and `channels` is {channels!r}.")
        for each in others if count == 1 and not pixels else ():
            erases = any(isinstance(leaf, Erasing) for leaf in _leaves(each))
            if erases or getattr(each.native, "normalize", None):
                raise no_native_form(f"{part.name} after {each.name}", "make it grey first.")
        if count == 1 and not pixels:
            named = greyed = part.name
    return Levels.of(pixels, 1 if named else channels), others


def _leaves(part: Translated) -> Iterable[Step]:
    return part.native.leaves() if isinstance(part.native, Step) else ()


def _check_for_native_pixels(parts: list[Translated], plain: Levels) -> None:
    """They are moved as floats anyway, so a step may follow a conversion. Its fill may not."""
    converted = normalized = ""
    for part in parts:
        name, native = part.name, part.native
        if isinstance(native, Conversion):
            to_bytes = native == Conversion() and name in _CASTS
            if to_bytes and (converted or plain.dtype != "uint8"):
                raise _not_for_native_pixels(f"{name} to uint8")
            converted = name if native.floats or native.normalize else converted
            normalized = name if native.normalize else normalized
        for each in _leaves(part) if isinstance(native, Step) else [native]:
            fill = colour(getattr(each, "fill", 0))
            if isinstance(each, Step) and not isinstance(each, _GEOMETRIC):
                raise _not_for_native_pixels(name)
            if plain.channels != 3 and len(set(fill)) > 1:
                raise UsageError(f"{name} needs one `fill` for all {plain.channels} bands.")
            if (
                isinstance(each, Letterbox)
                and plain.dtype == "float32"
                and fill == Letterbox(1).fill
            ):
                raise UsageError("Letterbox's grey is for 8 bits. Give it a `fill`, such as 0.")
            if any(level % 1 for level in fill):
                raise no_native_form(f"{name} with a `fill` that is no whole number")
            if hasattr(each, "fill") and (normalized or (converted and any(fill))):
                raise no_native_form(f"{name} with its `fill` after {converted}", "move it first.")


def _not_for_native_pixels(name: str) -> UsageError:
    return UsageError(
        f"{name} is defined on 8-bit colours, and the dataset has native pixels. These take crops, "
        "flips, rotations and affine warps. Change their values in `transform=`, or on the batch."
    )


def _least_box(parts: list[Translated]) -> tuple[LeastBox, list[Translated]]:
    """The smallest box to keep, and the other parts."""
    least, name, others = _ANY_BOX, "", []
    for part in parts:
        if isinstance(part.native, LeastBox):
            least, name = LeastBox(*map(max, least, part.native)), part.name
        elif name and not isinstance(part.native, Conversion | _FLIPS):
            raise no_native_form(f"{part.name} after {name}", "boxes are sifted last.")
        else:
            others.append(part)
    return least, others


def _check_order(parts: list[Translated]) -> None:
    """A program crops, changes levels, converts them and erases, in that order."""
    flips = [
        part.name
        for part in parts
        if isinstance(part.native, RandomHorizontalFlip) or getattr(part.native, "flip", False)
    ]
    if len(flips) > 1:
        raise _twice("The flip", flips[:2])
    changed = erased = tensor = floats = normalized = ""
    for part in parts:
        name, native = part.name, part.native
        if isinstance(native, Conversion):
            tensor, normalized = name, name if native.normalize else normalized
            floats = name if native.floats else floats
        elif isinstance(native, Step):
            for leaf in native.leaves():
                if erased and not isinstance(leaf, Erasing):
                    raise no_native_form(f"{name} after {erased}", "erasing must come last.")
                erased = name if isinstance(leaf, Erasing) else erased
            changed = changed if isinstance(native, _FLIPS) else name
        elif changed or normalized:
            raise no_native_form(f"{name} after {changed or normalized}", "crop first.")
        elif floats and any(colour(getattr(native, "fill", 0))):
            raise no_native_form(f"{name} with a `fill` after {floats}", "crop first.")
        elif tensor and part.only_on_pil:
            raise no_native_form(f"{name} with {part.only_on_pil} after {tensor}")


def _one_crop(parts: list[Translated], stored_shape: tuple[int, int] | None) -> Crop | None:
    """Joins a resize, padding and a crop into one."""
    found = [part for part in parts if not isinstance(part.native, Step | Conversion)]
    if not found:
        return None
    crop: Any = found[-1].native
    if isinstance(crop, Padding):
        raise no_native_form(f"{found[-1].name} without a RandomCrop after it")
    if isinstance(crop, Scaling):
        crop = Resize(_scaled_shape(crop.size, stored_shape), interpolation=crop.interpolation)
    for part in reversed(found[:-1]):
        before = part.native
        whole = isinstance(crop, CenterCrop | RandomCrop) and crop.resize is None
        mirrors = getattr(before, "flip", False)
        if isinstance(getattr(before, "size", None), RandomSize):
            whole = whole and isinstance(crop, RandomCrop)
        if part.name == _ARGUMENT:
            raise _twice("The crop", (part.name, found[-1].name))
        if whole and isinstance(before, Scaling | Resize) and not mirrors:
            crop = dataclasses.replace(crop, resize=before.size, interpolation=before.interpolation)
        elif whole and isinstance(before, Padding) and crop == _unpadded(crop):
            crop = dataclasses.replace(crop, **vars(before))
        elif isinstance(before, Crop):
            raise _twice("The crop", (part.name, found[-1].name))
        else:
            raise no_native_form(f"{part.name} before {found[-1].name}")
    last = max(place for place, part in enumerate(parts) if part is found[-1])
    for part in parts[:last]:
        if isinstance(part.native, _FLIPS) and not _treats_sides_alike(crop):
            raise no_native_form(f"{part.name} before this {found[-1].name}", "crop first.")
    joined: Crop = crop
    return joined


def _unpadded(crop: Any) -> Crop | None:
    if not isinstance(crop, RandomCrop):
        return None
    return dataclasses.replace(crop, padding=None, pad_if_needed=False)


def _treats_sides_alike(crop: Crop) -> bool:
    """Whether a flip before it is as good as one after it."""
    if isinstance(crop, RandomCrop):
        return bool(crop.padding[:2] == crop.padding[2:])
    return isinstance(crop, RandomResizedCrop | Resize | ScaleJitter)


def _scaled_shape(size: Any, stored_shape: tuple[int, int] | None) -> tuple[int, int]:
    if isinstance(size, RandomSize):
        raise no_native_form("A random resize with no RandomCrop after it")
    if not isinstance(size, int):
        return size[0], size[1]
    if stored_shape is None:
        raise no_native_form(
            f"Resize({size}) with no crop after it",
            "the pictures differ in size. Add a crop, or resize to (height, width).",
        )
    height, width = (size * side // min(stored_shape) for side in stored_shape)
    return height, width


def _levels(
    conversions: list[Translated], plain: Levels, normalize: Normalize | None, dtype: Any
) -> Levels:
    def only(what: str, attribute: str, argument: Any) -> Any:
        given = [(part.name, getattr(part.native, attribute)) for part in conversions]
        given = [each for each in [*given, (f"`{attribute}`", argument)] if each[1] is not None]
        if len(given) > 1:
            raise _twice(what, (name for name, _ in given[:2]))
        return given[0][1] if given else None

    normalize, dtype = (
        only("Normalisation", "normalize", normalize),
        only("The type", "dtype", dtype),
    )
    floats = [part.name for part in conversions if getattr(part.native, "floats", False)]
    if len(floats) > len(set(floats)):
        raise _twice("The conversion to floats", floats[:2])
    # ToTensor scales nothing but uint8.
    scaled = any("ToTensor" not in name or plain.dtype == "uint8" for name in floats)
    levels = plain.converted(normalize, "float32" if floats and dtype is None else dtype, scaled)
    if floats and "float" not in levels.dtype:
        raise UsageError(f"{floats[0]} gives floats, so `dtype` cannot be {levels.dtype}.")
    return levels


def _after(part: Translated, values: Levels) -> Levels:
    """What the values are once a conversion has acted on them."""
    conversion: Any = part.native
    are_levels = not values.converts
    if conversion.normalize:
        return values.converted(conversion.normalize, None)
    if conversion.dtype and are_levels and not conversion.floats:
        raise no_native_form(f"{part.name} with scale=False", "floats run from 0 to 1.")
    if conversion == Conversion() and not are_levels and part.name in _CASTS:
        raise no_native_form(f"{part.name} from floats back to uint8")
    return values.converted(None, "float32") if conversion.floats and are_levels else values


def _check_values(name: str, step: Step, values: Levels, converted: bool) -> None:
    for leaf in step.leaves():
        if isinstance(leaf, Erasing):
            if not values.converts and not leaf.writes_levels():
                raise UsageError(
                    f"{name} acts on uint8 here, which holds neither noise nor fractions. Erase "
                    "with levels from 0 to 255, or after normalising."
                )
            by_channel = isinstance(leaf, RandomErasing) and np.size(leaf.value) > 1
            if by_channel and values.channels == 1:
                raise UsageError(f"{name} needs one `value`, as there is one channel.")
        elif converted and values.converts and not isinstance(leaf, _FLIPS):
            raise no_native_form(f"{name} on floats", "move it before ToTensor or ToDtype.")
