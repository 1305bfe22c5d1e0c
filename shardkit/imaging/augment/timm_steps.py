"""timm's steps. Its operations have torchvision's names, but other magnitudes and directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.augment import arguments, operations
from shardkit.imaging.augment.policies import ENHANCEMENTS, HISTOGRAMS
from shardkit.imaging.augment.programs import Code, Subset
from shardkit.imaging.augment.steps import Erasing, Group, Sometimes
from shardkit.imaging.crops import colour

_FULL = 10  # the magnitude at which an operation has its nominal strength
_WARPS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_NAMES = {
    *_WARPS,
    *ENHANCEMENTS,
    *HISTOGRAMS,
    *(f"{name}Increasing" for name in (*ENHANCEMENTS, "Posterize", "Solarize")),
    *("TranslateXRel", "TranslateYRel", "Posterize", "PosterizeOriginal", "Solarize"),
    *("SolarizeAdd", "Invert", "Desaturate", "GaussianBlur", "GaussianBlurRand"),
}


@dataclass
class TimmOperation(Sometimes):
    """timm's `AugmentOp`."""

    name: str
    p: float
    magnitude: float
    deviation: float  # of the magnitude; infinity draws it evenly from 0 up
    largest_magnitude: float
    interpolations: Sequence[Any]
    fill: Any
    shift_pixels: float
    shift_share: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in _NAMES:
            raise UsageError(f"The operation {self.name!r} is not one of timm's own.")
        arguments.number("magnitude", self.magnitude)
        arguments.number("magnitude_max", self.largest_magnitude, 0, 500)
        self.interpolations = [arguments.warp_interpolation(each) for each in self.interpolations]
        self.fill = colour(self.fill)

    def apply(self, samples: Subset) -> None:
        if self.deviation == np.inf:
            magnitude = samples.uniform(0, self.magnitude)
        else:
            magnitude = self.magnitude + max(self.deviation, 0) * samples.normal()
        strength = np.clip(magnitude, 0, self.largest_magnitude) / _FULL
        name = self.name.removesuffix("Increasing")
        rising = name != self.name
        if name.startswith(_WARPS):
            matrix = self._matrix(samples, strength * samples.signs())
            taps = np.array([operations.TAPS[each] for each in self.interpolations])
            operations.warp(samples, matrix, taps[samples.integers(len(taps))], self.fill)
        elif name in ENHANCEMENTS:
            either_way = np.maximum(1 + 0.9 * strength * samples.signs(), 0.1)
            samples.add(ENHANCEMENTS[name], factor=either_way if rising else 0.1 + 1.8 * strength)
        elif name in HISTOGRAMS:
            samples.add(HISTOGRAMS[name])
        elif name.startswith("Posterize"):
            bits = np.floor(4 * strength) + 4 * (name == "PosterizeOriginal")
            operations.posterize(samples, 4 - bits if rising else bits)
        elif name == "Solarize":
            threshold = np.floor(256 * strength)
            operations.solarize(samples, 256 - threshold if rising else threshold)
        elif name == "SolarizeAdd":
            samples.add(Code.LIGHTEN, amount=np.minimum(np.floor(110 * strength), 128))
        elif name == "Invert":
            operations.solarize(samples, 0)
        elif name == "Desaturate":
            samples.add(Code.SATURATION, factor=np.maximum(0.5 - 0.5 * strength, 0))
        elif name == "GaussianBlur":
            operations.box_blur(samples, 0.1 + 1.9 * np.minimum(strength, 1))
        else:
            operations.box_blur(samples, samples.uniform(0.1, 2 * np.minimum(strength, 1)))

    def _matrix(self, samples: Subset, strength: np.ndarray) -> operations.Matrix:
        if self.name == "Rotate":
            return operations.affine_matrix(samples, -30 * strength)
        along_x = "X" in self.name
        if self.name.startswith("Shear"):
            return (1, 0.3 * strength, 0, 0, 1, 0) if along_x else (1, 0, 0, 0.3 * strength, 1, 0)
        sides = samples.widths if along_x else samples.heights
        reach = self.shift_share * sides if self.name.endswith("Rel") else self.shift_pixels
        return (1, 0, reach * strength, 0, 1, 0) if along_x else (1, 0, 0, 0, 1, reach * strength)


@dataclass
class TimmRandAugment(Group):
    """`count` of `transforms`: drawn evenly and perhaps twice, or by `weights` and never twice."""

    count: int
    weights: Sequence[float] | None

    def __post_init__(self) -> None:
        arguments.whole("num_layers", self.count, 0, 32)
        if self.weights is not None:
            self.weights = arguments.weights("choice_weights", self.weights, len(self.transforms))
            arguments.whole("num_layers", self.count, 0, int(np.count_nonzero(self.weights)))

    def draw(self, samples: Subset) -> None:
        if self.weights is None:
            drawn = (each for _ in range(self.count) for each in samples.choose(self.transforms))
        else:
            drawn = (each for each in samples.shuffled(self.transforms, self.weights, self.count))
        for step, chosen in drawn:
            step.draw(chosen)


@dataclass
class TimmErasing(Erasing):
    """Boxes of zeros ("const"), of a random colour each ("rand"), or of noise ("pixel")."""

    p: float
    shares: tuple[float, float]
    ratios: tuple[float, float]
    counts: tuple[int, int]
    mode: str

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.pair("min_area, max_area", self.shares, 0)
        arguments.whole("min_count", self.counts[0], 0, 32)
        arguments.whole("max_count", self.counts[1], self.counts[0], 32)

    def writes_levels(self) -> bool:
        return self.mode not in ("rand", "pixel")

    def apply(self, samples: Subset) -> None:
        fewest, most = self.counts
        counts = fewest + samples.integers(most - fewest + 1)
        for done in range(most):
            chosen, parts = samples[counts > done], counts[counts > done]
            value = np.array([chosen.normal() for _ in range(3)]).T if self.mode == "rand" else 0
            operations.erase(chosen, self.shares, self.ratios, value, self.mode == "pixel", parts)
