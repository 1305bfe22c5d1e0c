"""How the pictures that lie on the image are delivered: its twins, and a mask as one of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkit.errors import UsageError
from shardkit.format.annotations import MASK
from shardkit.format.paired import Paired, annotation_of, members_of
from shardkit.imaging.geometry import interpolation_name
from shardkit.imaging.levels import Levels
from shardkit.reading.contents.composition import Composition


@dataclass(frozen=True)
class OverlaySpec:
    output: str  # its name among a decoder's outputs
    members: Sequence[str]  # it is in one of them
    interpolation: str | None  # None is the image's
    fill: int | None  # None is the image's
    form: Paired | None = None  # None for a mask, which has no axis for channels
    levels: Sequence[Levels] = ()  # for each view; a mask keeps its numbers

    @classmethod
    def of_mask(cls, fill: int) -> "OverlaySpec":
        return cls("masks", [MASK], "nearest", fill)

    def shape(self, height: int, width: int) -> tuple[int, ...]:
        """Beside an image of this size."""
        if form := self.form:
            return form.scale * height, form.scale * width, form.channels
        return height, width


def twin_specs(paired: Any, source: Composition, levels: Sequence[Levels]) -> list[OverlaySpec]:
    """`paired` is the reader's argument, and `levels` are those of each view's images."""
    names = [paired] if isinstance(paired, str) else paired
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise UsageError(f'`paired` must be names, such as ("hr",), not {paired!r}.')
    specs, native = [], source.native_pixels.type if source.native_pixels else None
    for name in dict.fromkeys(names):
        form = _form_of(name, source)
        if isinstance(paired, Mapping) and paired[name] is not None:
            interpolation: str | None = interpolation_name(paired[name])
        else:
            interpolation = "nearest" if form.is_measured(native) else None
        fill = None if form.is_rgb or is_like(form, levels[0]) else 0
        own = [twin_levels(form, each) for each in levels]
        specs.append(
            OverlaySpec(annotation_of(name), members_of(name), interpolation, fill, form, own)
        )
    return specs


def _form_of(name: str, source: Composition) -> Paired:
    forms: dict[Paired, str] = {}
    for index in source.indexes:
        where, own = index.store.location, {each.name: each for each in index.manifest.paired}
        if name not in own:
            remedy = f"It has: {', '.join(own)}." if own else f"Pack it with --paired {name}=WHERE."
            raise UsageError(f"{where} has no paired pictures {name!r}. {remedy}")
        forms.setdefault(own[name], where)
    if len(forms) > 1:
        found = "; ".join(f"{where} has {form}" for form, where in forms.items())
        raise UsageError(f"The paired pictures {name!r} cannot be in one batch: {found}.")
    return next(iter(forms))


def twin_levels(form: Paired, image: Levels) -> Levels:
    """A twin that is like the image is a target for it, and so is in the same units."""
    if is_like(form, image):
        return image
    scale, dtype = 1.0, "float32"
    if form.dtype == "uint8":
        scale, dtype = (1 / 255, image.dtype) if "float" in image.dtype else (1.0, "uint8")
    return Levels(dtype, (scale,) * form.channels, (0.0,) * form.channels)


def is_like(form: Paired, image: Levels) -> bool:
    return (form.channels, form.dtype) == (image.channels, image.native or "uint8")
