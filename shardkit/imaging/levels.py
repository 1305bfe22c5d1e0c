"""How a picture's 256 levels, or its native pixels, become a batch's values."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.manifest import Pixels

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

Normalize = tuple[Sequence[float] | float, Sequence[float] | float]

# NumPy has no bfloat16, so those values travel as their bits.
_FLOATS = {"float32": "f4", "float16": "f2", "bfloat16": "u2"}
# In the kernel's order. The last two are for masks.
_STORAGE = {"uint8": "u1", **_FLOATS, "uint16": "u2", "int16": "i2", "int32": "i4", "int64": "i8"}
FORMATS = tuple(_STORAGE)


@dataclass(frozen=True)
class Levels:
    """A value is `level * scale + bias` for its channel, in float32, rounded to `dtype`."""

    dtype: str = "uint8"
    scale: tuple[float, ...] = (1.0, 1.0, 1.0)
    bias: tuple[float, ...] = (0.0, 0.0, 0.0)
    native: str | None = None  # the type of native pixels. Else one channel is the grey of RGB

    @classmethod
    def of(cls, pixels: Pixels | None, channels: int | None = None) -> "Levels":
        """A dataset's pixels as they are, or with `channels=1` the grey of its RGB."""
        if pixels is None:
            if channels not in (None, 1, 3):
                raise UsageError(f"`channels` must be 1 or 3, not {channels!r}.")
            return cls._unchanged(channels or 3, None)
        if channels not in (None, pixels.bands):
            raise UsageError(
                f"`channels` cannot be {channels!r}: native pixels keep their bands, and these "
                f"have {pixels.bands}. Leave it out, and choose bands from the batch."
            )
        return cls._unchanged(pixels.bands, pixels.type)

    @classmethod
    def _unchanged(cls, channels: int, native: str | None) -> "Levels":
        return cls(native or "uint8", (1.0,) * int(channels), (0.0,) * int(channels), native)

    @classmethod
    def choose(cls, normalize: Normalize | None, dtype: object) -> "Levels":
        """For RGB."""
        return cls().converted(normalize, dtype)

    def converted(
        self, normalize: Normalize | None, dtype: object, scaled: bool = False
    ) -> "Levels":
        """By the reader's arguments. Floats without `normalize` lie between 0 and 1.

        Native pixels keep their own units, unless they are `scaled` by their type's largest value.
        """
        own = self.plain.dtype
        default = own if normalize is None else "float32"
        name = default if dtype is None else _dtype_name(dtype, own)
        if name not in _FLOATS:
            if normalize is not None:
                raise UsageError(f"`normalize` gives floats, so `dtype` cannot be {name}.")
            return self.plain
        top = np.iinfo(own).max if own not in _FLOATS and (scaled or not self.native) else 1
        mean, std = self._mean_and_std((0, 1) if normalize is None else normalize, top)
        scale, bias = tuple((1 / (top * std)).tolist()), tuple((-mean / std).tolist())
        return dataclasses.replace(self, dtype=name, scale=scale, bias=bias)

    @property
    def channels(self) -> int:
        return len(self.scale)

    @property
    def plain(self) -> "Levels":
        """The same channels, with no conversion."""
        return self._unchanged(self.channels, self.native)

    @property
    def converts(self) -> bool:
        return self != self.plain

    @property
    def storage(self) -> np.dtype:
        return np.dtype(_STORAGE[self.dtype])

    @property
    def format(self) -> int:
        """The kernel's number for `dtype`."""
        return FORMATS.index(self.dtype)

    @cached_property
    def table(self) -> np.ndarray:
        """The stored value of each channel and level."""
        scale, bias = np.array([self.scale, self.bias], np.float32)[:, :, None]
        return self.stored(np.arange(256, dtype=np.float32) * scale + bias)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """float32 values, rounded to `dtype`."""
        if self.dtype == "bfloat16":
            bits = values.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
        return values.astype(self.storage)

    @cached_property
    def for_kernel(self) -> bytes:
        factors = np.array([self.scale, self.bias], np.float32)
        if self.native:
            return factors.tobytes()
        if self.dtype == "float32":
            return np.broadcast_to(factors, (2, 3)).tobytes()
        return b"" if self.dtype == "uint8" else np.broadcast_to(self.table, (3, 256)).tobytes()

    def store(self, pixels: np.ndarray, out: np.ndarray) -> None:
        """Write H,W,C bytes into `out`, as the kernel would."""
        if self.dtype == "uint8":
            out[...] = pixels
        else:
            for channel in range(self.channels):
                out[..., channel] = self.table[channel].take(pixels[..., channel])

    def _mean_and_std(self, normalize: Normalize, top: int) -> tuple[np.ndarray, np.ndarray]:
        count = self.channels
        try:
            mean, std = (np.broadcast_to(np.asarray(part, np.float64), count) for part in normalize)
        except (TypeError, ValueError):
            numbers = {1: "one number", 3: "one or three numbers"}.get(count)
            raise UsageError(
                f"`normalize` must be (mean, std), each with {numbers or f'1 or {count} numbers'}, "
                f"not {normalize!r}."
            ) from None
        sound = np.all(np.isfinite(mean)) and np.all(std > 0) and np.all(np.isfinite(std))
        if top > 1 and not (sound and np.all(np.abs(mean) <= 1)):
            raise UsageError(
                f"`normalize` needs a mean on the 0-1 scale and a positive std, not {normalize!r}. "
                f"Divide figures on the 0-{top} scale by {top}."
            )
        if not sound:
            raise UsageError(f"`normalize` needs a mean and a positive std, not {normalize!r}.")
        if top == 1 and self.native not in _FLOATS and np.all((np.abs(mean) <= 1) & (std < 1)):
            raise UsageError(
                f"`normalize` is in the pixels' own units, which are whole numbers of "
                f"{self.native}, and {normalize!r} is on the 0-1 scale. Multiply it by the value "
                "that stands for 1."
            )
        return mean, std


def _dtype_name(dtype: object, own: str) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in (choices := dict.fromkeys([own, *_FLOATS])):
        raise UsageError(f"`dtype` must be one of {', '.join(choices)}, not {dtype!r}.")
    return name
