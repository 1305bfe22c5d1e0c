"""torchvision's three policies, which draw from one set of operations at magnitudes in bins."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.augment import arguments, operations
from shardkit.imaging.augment.programs import Code, Subset
from shardkit.imaging.augment.steps import Step
from shardkit.imaging.crops import colour

ENHANCEMENTS = {
    "Brightness": Code.BRIGHTNESS,
    "Color": Code.SATURATION,
    "Contrast": Code.CONTRAST,
    "Sharpness": Code.SHARPNESS,
}
HISTOGRAMS = {"AutoContrast": Code.AUTOCONTRAST, "Equalize": Code.EQUALIZE}
_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_CHOICES = ("Identity", *_WARPS, *ENHANCEMENTS, "Posterize", "Solarize", *HISTOGRAMS)
_MOST_OPERATIONS = 32

# The policies that Cubuk et al. learnt ("AutoAugment", CVPR 2019): 25 pairs of operations, each
# with its probability and its bin out of ten.
_LEARNT = {
    "imagenet": """
        Posterize 0.4 8, Rotate 0.6 9; Solarize 0.6 5, AutoContrast 0.6;
        Equalize 0.8, Equalize 0.6; Posterize 0.6 7, Posterize 0.6 6;
        Equalize 0.4, Solarize 0.2 4; Equalize 0.4, Rotate 0.8 8; Solarize 0.6 3, Equalize 0.6;
        Posterize 0.8 5, Equalize 1; Rotate 0.2 3, Solarize 0.6 8; Equalize 0.6, Posterize 0.4 6;
        Rotate 0.8 8, Color 0.4 0; Rotate 0.4 9, Equalize 0.6; Equalize 0, Equalize 0.8;
        Invert 0.6, Equalize 1; Color 0.6 4, Contrast 1 8; Rotate 0.8 8, Color 1 2;
        Color 0.8 8, Solarize 0.8 7; Sharpness 0.4 7, Invert 0.6; ShearX 0.6 5, Equalize 1;
        Color 0.4 0, Equalize 0.6; Equalize 0.4, Solarize 0.2 4; Solarize 0.6 5, AutoContrast 0.6;
        Invert 0.6, Equalize 1; Color 0.6 4, Contrast 1 8; Equalize 0.8, Equalize 0.6
    """,
    "cifar10": """
        Invert 0.1, Contrast 0.2 6; Rotate 0.7 2, TranslateX 0.3 9;
        Sharpness 0.8 1, Sharpness 0.9 3; ShearY 0.5 8, TranslateY 0.7 9;
        AutoContrast 0.5, Equalize 0.9; ShearY 0.2 7, Posterize 0.3 7;
        Color 0.4 3, Brightness 0.6 7; Sharpness 0.3 9, Brightness 0.7 9;
        Equalize 0.6, Equalize 0.5; Contrast 0.6 7, Sharpness 0.6 5;
        Color 0.7 7, TranslateX 0.5 8; Equalize 0.3, AutoContrast 0.4;
        TranslateY 0.4 3, Sharpness 0.2 6; Brightness 0.9 6, Color 0.2 8;
        Solarize 0.5 2, Invert 0; Equalize 0.2, AutoContrast 0.6; Equalize 0.2, Equalize 0.6;
        Color 0.9 9, Equalize 0.6; AutoContrast 0.8, Solarize 0.2 8;
        Brightness 0.1 3, Color 0.7 0; Solarize 0.4 5, AutoContrast 0.9;
        TranslateY 0.9 9, TranslateY 0.7 9; AutoContrast 0.9, Solarize 0.8 3;
        Equalize 0.8, Invert 0.1; TranslateY 0.7 9, AutoContrast 0.9
    """,
    "svhn": """
        ShearX 0.9 4, Invert 0.2; ShearY 0.9 8, Invert 0.7; Equalize 0.6, Solarize 0.6 6;
        Invert 0.9, Equalize 0.6; Equalize 0.6, Rotate 0.9 3; ShearX 0.9 4, AutoContrast 0.8;
        ShearY 0.9 8, Invert 0.4; ShearY 0.9 5, Solarize 0.2 6; Invert 0.9, AutoContrast 0.8;
        Equalize 0.6, Rotate 0.9 3; ShearX 0.9 4, Solarize 0.3 3; ShearY 0.8 8, Invert 0.7;
        Equalize 0.9, TranslateY 0.6 6; Invert 0.9, Equalize 0.6; Contrast 0.3 3, Rotate 0.8 4;
        Invert 0.8, TranslateY 0 2; ShearY 0.7 6, Solarize 0.4 8; Invert 0.6, Rotate 0.8 4;
        ShearY 0.3 7, TranslateX 0.9 3; ShearX 0.1 6, Invert 0.6;
        Solarize 0.7 2, TranslateY 0.6 7; ShearY 0.8 4, Invert 0.8;
        ShearX 0.7 9, TranslateY 0.8 3; ShearY 0.8 5, AutoContrast 0.7; ShearX 0.7 2, Invert 0.1
    """,
}


@dataclass(frozen=True)
class _Limits:
    """What the operations do in the last bin."""

    shear: float
    degrees: float
    enhancement: float
    bits_lost: int
    shift_pixels: float = 0
    shift_share: float = 0


_USUAL = _Limits(0.3, 30, 0.9, 4, shift_share=150 / 331)
_WIDE = _Limits(0.99, 135, 0.99, 6, shift_pixels=32)


class _Policy(Step):
    interpolation: Any
    fill: Any
    num_magnitude_bins = 10
    _limits = _USUAL

    def __post_init__(self) -> None:
        self.interpolation = arguments.warp_interpolation(self.interpolation)
        self.fill = colour(self.fill)
        arguments.whole("num_magnitude_bins", self.num_magnitude_bins, 2, arguments.LARGEST)

    def _apply(self, name: str, samples: Subset, bins: Any) -> None:
        limits, last = self._limits, self.num_magnitude_bins - 1
        if name in _WARPS:
            matrix = self._matrix(name, samples, samples.signs() * bins, last)
            operations.warp(samples, matrix, operations.TAPS[self.interpolation], self.fill)
        elif name in ENHANCEMENTS:
            change = samples.signs() * limits.enhancement * bins / last
            samples.add(ENHANCEMENTS[name], factor=1 + change)
        elif name in HISTOGRAMS:
            samples.add(HISTOGRAMS[name])
        elif name == "Posterize":
            operations.posterize(samples, 8 - np.rint(limits.bits_lost * bins / last))
        elif name == "Solarize":
            operations.solarize(samples, 255 * (last - bins) / last)
        elif name == "Invert":
            operations.solarize(samples, 0)

    def _matrix(self, name: str, samples: Subset, bins: Any, last: int) -> operations.Matrix:
        limits = self._limits
        if name == "Rotate":
            return operations.affine_matrix(samples, -limits.degrees * bins / last)
        if name.startswith("Shear"):  # about the corner
            shear = limits.shear * bins / last
            return (1, shear, 0, 0, 1, 0) if name == "ShearX" else (1, 0, 0, shear, 1, 0)
        sides = samples.widths if name == "TranslateX" else samples.heights
        shift = np.trunc((limits.shift_pixels + limits.shift_share * sides) * bins / last)
        return (1, 0, -shift, 0, 1, 0) if name == "TranslateX" else (1, 0, 0, 0, 1, -shift)


@dataclass
class RandAugment(_Policy):
    """`num_ops` random operations, all at bin `magnitude` of `num_magnitude_bins`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.whole("num_ops", self.num_ops, 0, _MOST_OPERATIONS)
        arguments.whole("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)

    def draw(self, samples: Subset) -> None:
        for _ in range(self.num_ops):
            for name, chosen in samples.choose(_CHOICES):
                self._apply(name, chosen, self.magnitude)


@dataclass
class TrivialAugmentWide(_Policy):
    """One random operation at a random magnitude."""

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    _limits = _WIDE

    def draw(self, samples: Subset) -> None:
        for name, chosen in samples.choose(_CHOICES):
            self._apply(name, chosen, chosen.integers(self.num_magnitude_bins))


@dataclass
class AutoAugment(_Policy):
    """A pair of operations from the `policy` learnt on "imagenet", "cifar10" or "svhn"."""

    policy: Any = "imagenet"
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.policy = getattr(self.policy, "value", self.policy)
        if self.policy not in tuple(_LEARNT):
            raise UsageError(f"`policy` must be one of {', '.join(_LEARNT)}, not {self.policy!r}.")

    def draw(self, samples: Subset) -> None:
        for pair, chosen in samples.choose(_LEARNT[self.policy].split(";")):
            for name, probability, *bins in map(str.split, pair.split(",")):
                self._apply(name, chosen.with_chance(float(probability)), int(*bins))
