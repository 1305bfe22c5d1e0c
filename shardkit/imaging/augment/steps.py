"""torchvision's steps, with its names, arguments and defaults, and its results on a PIL image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.augment import arguments, operations
from shardkit.imaging.augment.operations import MAX_RADIUS, TAPS
from shardkit.imaging.augment.programs import Code, Subset
from shardkit.imaging.crops import colour

_TINY = 1e-4


class Step(ABC):
    """A description of some randomness. The reader's decoder does the work."""

    @abstractmethod
    def draw(self, samples: Subset) -> None:
        """Add this step's operations to the programs of `samples`."""

    def leaves(self) -> Iterator["Step"]:
        """The steps in it that hold no others."""
        yield self


class Sometimes(Step):
    """A step that applies with probability `p`."""

    p: float

    def __post_init__(self) -> None:
        arguments.number("p", self.p, 0, 1)

    def draw(self, samples: Subset) -> None:
        if chosen := samples.with_chance(self.p):
            self.apply(chosen)

    @abstractmethod
    def apply(self, samples: Subset) -> None: ...


@dataclass
class Group(Step):
    """A step made of other steps, which may be torchvision's or timm's."""

    transforms: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, tuple | list):
            raise UsageError(f"`transforms` must be a list of steps, not {self.transforms!r}.")

    def leaves(self) -> Iterator[Step]:
        for step in self.transforms:
            yield from step.leaves()


@dataclass
class Compose(Group):
    """Each of `transforms`, in order."""

    def draw(self, samples: Subset) -> None:
        for step in self.transforms:
            step.draw(samples)


@dataclass
class RandomApply(Group):
    """All of `transforms` with probability `p`, else none."""

    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("p", self.p, 0, 1)

    def draw(self, samples: Subset) -> None:
        Compose(self.transforms).draw(samples.with_chance(self.p))


@dataclass
class RandomChoice(Group):
    """One of `transforms`, drawn evenly or by the weights `p`."""

    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.transforms:
            raise UsageError("RandomChoice needs at least one step.")
        if self.p is not None:
            self.p = arguments.weights("p", self.p, len(self.transforms))

    def draw(self, samples: Subset) -> None:
        for step, chosen in samples.choose(self.transforms, self.p):
            step.draw(chosen)


@dataclass
class RandomOrder(Group):
    """Each of `transforms`, in a random order."""

    def draw(self, samples: Subset) -> None:
        for step, chosen in samples.shuffled(self.transforms):
            step.draw(chosen)


@dataclass
class ColorJitter(Step):
    """Brightness, contrast, saturation and hue, changed by random amounts in a random order.

    Each is (low, high), or how far it may stray: the first three from a factor of 1, and the hue
    from 0, in turns of up to a half.
    """

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            setattr(self, name, arguments.around(name, _or_zero(getattr(self, name)), 1, least=0))
        self.hue = arguments.around("hue", _or_zero(self.hue), 0, -0.5, 0.5)

    def draw(self, samples: Subset) -> None:
        changes = [
            (Code.BRIGHTNESS, self.brightness, 1),
            (Code.CONTRAST, self.contrast, 1),
            (Code.SATURATION, self.saturation, 1),
            (Code.HUE, self.hue, 0),
        ]
        wanted = [(code, bounds) for code, bounds, idle in changes if bounds != (idle, idle)]
        for (code, bounds), chosen in samples.shuffled(wanted):
            if code == Code.HUE:
                operations.turn_hue(chosen, chosen.uniform(*bounds))
            else:
                chosen.add(code, factor=chosen.uniform(*bounds))


@dataclass
class RandomGrayscale(Sometimes):
    """Grey, in three channels."""

    p: float = 0.1

    def apply(self, samples: Subset) -> None:
        samples.add(Code.SATURATION, factor=0)


@dataclass
class RandomSolarize(Sometimes):
    """Inverts the levels from `threshold` up, on the scale of 0 to 255."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("threshold", self.threshold)

    def apply(self, samples: Subset) -> None:
        operations.solarize(samples, self.threshold)


@dataclass
class RandomInvert(Sometimes):
    """The negative."""

    p: float = 0.5

    def apply(self, samples: Subset) -> None:
        operations.solarize(samples, 0)


@dataclass
class RandomPosterize(Sometimes):
    """Keeps the highest `bits` of each level."""

    bits: int
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.whole("bits", self.bits, 0, 8)

    def apply(self, samples: Subset) -> None:
        operations.posterize(samples, self.bits)


@dataclass
class RandomAdjustSharpness(Sometimes):
    """A factor of 0 smooths, 1 changes nothing, and 2 sharpens."""

    sharpness_factor: float
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("sharpness_factor", self.sharpness_factor, 0)

    def apply(self, samples: Subset) -> None:
        samples.add(Code.SHARPNESS, factor=self.sharpness_factor)


@dataclass
class RandomAutocontrast(Sometimes):
    """Stretches each channel to run from 0 to 255."""

    p: float = 0.5

    def apply(self, samples: Subset) -> None:
        samples.add(Code.AUTOCONTRAST)


@dataclass
class RandomEqualize(Sometimes):
    """Flattens each channel's histogram."""

    p: float = 0.5

    def apply(self, samples: Subset) -> None:
        samples.add(Code.EQUALIZE)


@dataclass
class GaussianBlur(Step):
    """`kernel_size` is an odd number, or (width, height). `sigma` is a number, or (low, high)."""

    kernel_size: Any
    sigma: Any = (0.1, 2.0)

    def __post_init__(self) -> None:
        sizes = self.kernel_size
        self.kernel_size = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes, sizes)
        if len(self.kernel_size) != 2 or not all(
            isinstance(size, Integral) and size in range(1, 2 * MAX_RADIUS + 2, 2)
            for size in self.kernel_size
        ):
            raise UsageError(
                f"`kernel_size` must be one or two odd numbers up to {2 * MAX_RADIUS + 1}, "
                f"not {sizes!r}."
            )
        sigma = (self.sigma,) * 2 if isinstance(self.sigma, Real) else self.sigma
        self.sigma = arguments.bounds("sigma", sigma, 1e-9)

    def draw(self, samples: Subset) -> None:
        operations.gaussian_blur(samples, samples.uniform(*self.sigma), *self.kernel_size)


@dataclass
class RandomHorizontalFlip(Sometimes):
    """Swaps left and right."""

    p: float = 0.5

    def apply(self, samples: Subset) -> None:
        operations.mirror(samples)


@dataclass
class RandomVerticalFlip(Sometimes):
    """Swaps top and bottom."""

    p: float = 0.5

    def apply(self, samples: Subset) -> None:
        operations.warp(samples, (1, 0, 0, 0, -1, samples.heights))


@dataclass
class RandomRotation(Step):
    """Rotates anticlockwise by `degrees`: (low, high), or up to so many either way.

    `center` is (x, y), and by default the middle. `expand` must be False.
    """

    degrees: Any
    interpolation: Any = "nearest"
    expand: bool = False
    center: Any = None
    fill: Any = 0

    def __post_init__(self) -> None:
        _settle_warp(self)
        if self.expand:
            raise UsageError("expand=True would give each picture a size of its own.")

    def draw(self, samples: Subset) -> None:
        matrix = operations.affine_matrix(samples, -samples.uniform(*self.degrees), self.center)
        operations.warp(samples, matrix, TAPS[self.interpolation], self.fill)


@dataclass
class RandomAffine(Step):
    """Shears, rotates clockwise, scales and shifts.

    `translate` is the largest shift as shares of (width, height), and `scale` is (low, high).
    `shear` is like `degrees` and along x, or four numbers: the bounds along x and along y.
    """

    degrees: Any
    translate: Any = None
    scale: Any = None
    shear: Any = None
    interpolation: Any = "nearest"
    fill: Any = 0
    center: Any = None

    def __post_init__(self) -> None:
        _settle_warp(self)
        if self.translate is not None:
            self.translate = arguments.pair("translate", self.translate, 0, 1)
        if self.scale is not None:
            self.scale = arguments.bounds("scale", self.scale, _TINY)
        shear = _or_zero(self.shear)
        both = isinstance(shear, tuple | list) and len(shear) == 4
        along_x, along_y = (shear[:2], shear[2:]) if both else (shear, 0)
        self.shear = arguments.around("shear", along_x, 0) + arguments.around("shear", along_y, 0)

    def draw(self, samples: Subset) -> None:
        angle = samples.uniform(*self.degrees)
        sides = zip(self.translate or (0, 0), (samples.widths, samples.heights), strict=True)
        shift = [np.rint(share * side * samples.uniform(-1, 1)) for share, side in sides]
        scale = samples.uniform(*self.scale or (1, 1))
        shear = samples.uniform(*self.shear[:2]), samples.uniform(*self.shear[2:])
        matrix = operations.affine_matrix(samples, angle, self.center, shift, scale, shear)
        operations.warp(samples, matrix, TAPS[self.interpolation], self.fill)


class Erasing(Sometimes):
    """A step that overwrites delivered values, and so comes after all others."""

    @abstractmethod
    def writes_levels(self) -> bool:
        """Whether all that it writes is whole numbers from 0 to 255."""


@dataclass
class RandomErasing(Erasing):
    """Overwrites a box with `value`: a number, one for each channel, or "random" for noise.

    `scale` bounds the box's share of the area, and `ratio` its height over its width. `value` is
    written after the reader's `normalize`, so 0 is the mean colour there, and black without it.
    """

    p: float = 0.5
    scale: Any = (0.02, 0.33)
    ratio: Any = (0.3, 3.3)
    value: Any = 0
    inplace: bool = False  # of no consequence here

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scale = arguments.bounds("scale", self.scale, 0, 1)
        self.ratio = arguments.bounds("ratio", self.ratio, _TINY)
        if not (isinstance(self.value, str) and self.value == "random"):
            values = self.value if isinstance(self.value, tuple | list) else [self.value]
            if len(values) not in (1, 3):
                raise UsageError(f"`value` must be one or three numbers, not {self.value!r}.")
            self.value = tuple(arguments.number("value", value) for value in values)

    def writes_levels(self) -> bool:
        return self.value != "random" and all(value in range(256) for value in self.value)

    def apply(self, samples: Subset) -> None:
        value, spread = (0, 1) if self.value == "random" else (self.value, 0)
        operations.erase(samples, self.scale, self.ratio, value, spread)


def _or_zero(value: Any) -> Any:
    return 0 if value is None else value


def _settle_warp(step: RandomRotation | RandomAffine) -> None:
    step.degrees = arguments.around("degrees", step.degrees, 0)
    step.interpolation = arguments.warp_interpolation(step.interpolation)
    step.fill = colour(step.fill)
    if step.center is not None:
        step.center = arguments.pair("center", step.center, -65_535, 65_535)
