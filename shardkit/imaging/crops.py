"""The crops, with torchvision's geometry, worked out for many samples at once."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.imaging.geometry import Axis, interpolation_name, make_views

# draw(rows, n): the n-th uniform number in [0, 1) of each of those samples; for a range of n, a
# row of such numbers for each.
Draw = Callable[[np.ndarray, int | range], np.ndarray]
Size = int | tuple[int, int]

_ATTEMPTS = range(1), range(1, 2), range(2, 10)  # so few need the last that they go together
_MAX_SIZE = 16_384
_MOST_BUCKETS = 256
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")  # in the kernel's order


@dataclass(frozen=True)
class RandomResizedCrop:
    """A random part of the picture, resized to `size`: a side, or (height, width).

        Reader(path, 256, crop=RandomResizedCrop(224, flip=True))

    `scale` bounds its share of the area and `ratio` its width over its height. `flip` mirrors half
    of the samples. With `interpolation="random"`, as in any crop, half are resized by the bilinear
    filter and half by the bicubic.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    _: KW_ONLY
    flip: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        _check_size_and_filter(self)
        _check_bounds("scale", self.scale)
        _check_bounds("ratio", self.ratio)

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        sides = np.stack([widths, heights]).astype(np.float64)
        rows = np.arange(len(widths))
        cut = self._cut_sizes(sides, draw)
        missed = cut[0] == 0
        luck = draw(rows, range(3))
        corner = np.floor(luck[:2] * (sides - cut + 1))
        if missed.any():  # the largest central part with an allowed ratio
            width, height = sides[:, missed]
            wanted = np.clip(width / height, *self.ratio)
            fitted = np.minimum([width, height], np.rint([height * wanted, width / wanted]))
            cut[:, missed] = np.maximum(fitted, 1)
            corner[:, missed] = (sides - cut)[:, missed] // 2
        out_height, out_width = self.shape
        x = (corner[0], cut[0], out_width, 0, out_width)
        y = (corner[1], cut[1], out_height, 0, out_height)
        return make_views(len(rows), x, y, luck[2] < 0.5 if self.flip else 0)

    def _cut_sizes(self, sides: np.ndarray, draw: Draw) -> np.ndarray:
        """Each sample's first attempt that fits its picture, or zeros."""
        (small, large), (low, high) = self.scale, map(math.log, self.ratio)
        cut = np.zeros_like(sides)
        rows = np.arange(sides.shape[1])
        for attempts in _ATTEMPTS:
            luck = draw(rows, range(3 + 2 * attempts.start, 3 + 2 * attempts.stop))
            room = sides.take(rows, 1)[:, None]
            area = room[0] * room[1] * (small + (large - small) * luck[::2])
            ratio = np.exp(low + (high - low) * luck[1::2])
            tried = np.rint(np.sqrt([area * ratio, area / ratio]))  # by side, attempt and sample
            fits = ((tried > 0) & (tried <= room)).all(axis=0)
            found = fits.any(axis=0)
            firsts = fits.argmax(axis=0) * len(rows) + np.arange(len(rows))
            cut[:, rows] = tried.reshape(2, -1).take(firsts, 1) * found
            rows = rows[~found]
        return cut


@dataclass(frozen=True)
class CenterCrop:
    """The middle `size` pixels, after resizing the short side to `resize` if that is given.

        Reader(path, 256, crop=CenterCrop(224, resize=256))

    Either may be (height, width). A picture smaller than `size` is padded with black.
    """

    size: Size
    resize: Size | None = None
    _: KW_ONLY
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        _check_size_and_filter(self)
        if self.resize is not None:
            _shape(self.resize, "resize")

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        scaled = _resized(self.resize, heights, widths)
        y, x = map(_centred, (heights, widths), scaled, self.shape)
        return make_views(len(widths), x, y)


@dataclass(frozen=True)
class RandomCrop:
    """`size` pixels from a random place, after resizing as `CenterCrop` does and then padding.

    `padding` is for all sides, or (left and right, top and bottom), or (left, top, right, bottom).
    `padding_mode` is "constant", which pads with `fill`, or "edge", "reflect" or "symmetric".
    A picture that is still too small is an error, unless `pad_if_needed`.
    """

    size: Size
    padding: Any = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"
    _: KW_ONLY
    resize: "Size | RandomSize | None" = None
    flip: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        _check_size_and_filter(self)
        if not isinstance(self.resize, RandomSize | None):
            _shape(self.resize, "resize")
        object.__setattr__(self, "padding", _four_sides(self.padding))
        object.__setattr__(self, "fill", colour(self.fill))
        if self.padding_mode not in PADDING_MODES:
            raise UsageError(
                f"`padding_mode` must be one of {', '.join(PADDING_MODES)}, "
                f"not {self.padding_mode!r}."
            )
        # The padding is made from what the crop shows of the picture, so that must be enough.
        mirrors = self.padding_mode in ("reflect", "symmetric")
        height, width = self.shape
        if (np.multiply(self.padding, 1 + mirrors) >= (width, height) * 2).any():
            raise UsageError(
                f"`padding` must be less than {'half of ' * mirrors}`size` with "
                f"padding_mode={self.padding_mode!r}, and {self.padding} is not."
            )
        if mirrors and self.pad_if_needed and any(self.padding):
            raise UsageError(
                f"padding_mode={self.padding_mode!r} takes `padding` or `pad_if_needed`, not both."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def fits(self, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Which pictures are large enough."""
        left, top, right, bottom = self.padding
        (heights, widths), (height, width) = _resized(self.resize, heights, widths), self.shape
        large = (heights + top + bottom >= height) & (widths + left + right >= width)
        return large | bool(self.pad_if_needed)

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        rows = np.arange(len(widths))
        left, top, right, bottom = self.padding
        luck = draw(rows, 3) if isinstance(self.resize, RandomSize) else 0.0
        scaled, (height, width) = _resized(self.resize, heights, widths, luck), self.shape
        x = _anywhere(widths, scaled[1], width, left, right, draw(rows, 0))
        y = _anywhere(heights, scaled[0], height, top, bottom, draw(rows, 1))
        return make_views(len(rows), x, y, draw(rows, 2) < 0.5 if self.flip else 0)


@dataclass(frozen=True)
class Resize:
    """The whole picture, stretched to `size`: (height, width). `flip` mirrors half of them."""

    size: tuple[int, int]
    _: KW_ONLY
    flip: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        if isinstance(self.size, Integral):
            raise UsageError(
                f"Resize takes (height, width), not {self.size}. To keep the aspect ratio, use "
                f"CenterCrop({self.size}, resize={self.size})."
            )
        _check_size_and_filter(self)

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        rows, (height, width) = np.arange(len(widths)), self.shape
        x, y = (0, widths, width, 0, width), (0, heights, height, 0, height)
        return make_views(len(rows), x, y, draw(rows, 2) < 0.5 if self.flip else 0)


@dataclass(frozen=True)
class ScaleJitter:
    """Scale jitter with a padded crop, for detection and segmentation.

        Reader(path, 16, crop=ScaleJitter(1024, scale=(0.1, 2.0), flip=True), boxes=True)

    The picture is resized to a random multiple, within `scale`, of the largest size that fits in
    `size`. It is then cropped, or padded with `fill`, at a random place.
    """

    size: Size
    scale: tuple[float, float] = (0.1, 2.0)
    _: KW_ONLY
    fill: Any = 0
    flip: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        _check_size_and_filter(self)
        _check_bounds("scale", self.scale)
        object.__setattr__(self, "fill", colour(self.fill))

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        resize = RandomFit(self.shape, self.scale)
        crop = RandomCrop(self.size, pad_if_needed=True, resize=resize, flip=self.flip)
        return crop.views(widths, heights, draw)


@dataclass(frozen=True)
class Letterbox:
    """The whole picture, as large as fits in `size`.

        Reader(path, 16, crop=Letterbox(640), boxes=True)

    It lies in the middle, with `fill` on either side.
    """

    size: Size
    _: KW_ONLY
    fill: Any = 114
    flip: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        _check_size_and_filter(self)
        object.__setattr__(self, "fill", colour(self.fill))

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.size, "size")

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        rows, (height, width) = np.arange(len(widths)), self.shape
        factor = np.minimum(height / heights, width / widths)
        scaled = [np.maximum(np.rint(side * factor), 1) for side in (heights, widths)]
        y, x = map(_centred, (heights, widths), scaled, self.shape)
        return make_views(len(rows), x, y, draw(rows, 2) < 0.5 if self.flip else 0)


@dataclass(frozen=True)
class Buckets:
    """Batches that each have one of several `shapes`, as (height, width).

        Reader(path, 16, shuffle=True, crop=Buckets(bucket_shapes(1024 * 1024, 64), flip=True))

    A picture goes to the shape with the nearest aspect ratio, and is resized to cover it. What
    sticks out is cut off at both ends alike, or with `random` at a random place.

    Making the reader reads the whole index. It keeps a byte for each sample, and the plans of up to
    four epochs. Samples wait for their batch in a quarter of `buffer_bytes`, and one that finds no
    room there is read again, by a seek.
    """

    shapes: Sequence[tuple[int, int]]
    _: KW_ONLY
    flip: bool = False
    random: bool = False
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        given = self.shapes.tolist() if isinstance(self.shapes, np.ndarray) else self.shapes
        if not (
            isinstance(given, tuple | list)
            and 0 < len(given) <= _MOST_BUCKETS
            and all(isinstance(each, tuple | list) for each in given)
        ):
            raise UsageError(
                f"`shapes` must be a list of 1 to {_MOST_BUCKETS} pairs of height and width."
            )
        shapes = sorted({_shape(each, "shapes") for each in given}, key=lambda s: s[1] / s[0])
        for one, other in itertools.pairwise(shapes):
            if one[0] * other[1] == one[1] * other[0]:
                raise UsageError(
                    f"The buckets {one} and {other} have one aspect ratio, so neither is nearer to "
                    "any picture. Keep one."
                )
        object.__setattr__(self, "shapes", tuple(shapes))
        _check_size_and_filter(self)

    @property
    def shape(self) -> tuple[int, int]:
        """The one with the most pixels."""
        return max(self.shapes, key=math.prod)

    @property
    def ratios(self) -> list[float]:
        return [width / height for height, width in self.shapes]

    def nearest(self, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Each picture's place in `shapes`, which run from the tallest to the widest."""
        ratios = np.array(self.ratios)
        return (ratios[:-1] * ratios[1:]).searchsorted(np.square(widths / heights))

    def views(self, widths: np.ndarray, heights: np.ndarray, draw: Draw) -> np.ndarray:
        rows, sides = np.arange(len(widths)), np.array([heights, widths])
        sizes = np.array(self.shapes)[self.nearest(widths, heights)].T
        scaled = np.rint(sides * (sizes / sides).max(axis=0))
        places = np.array([draw(rows, 1), draw(rows, 0)]) if self.random else 0.5
        shifts = np.floor(places * (scaled - sizes + 1))
        y, x = zip((0, 0), sides, scaled, shifts, sizes, strict=True)
        return make_views(len(rows), x, y, draw(rows, 2) < 0.5 if self.flip else 0)


@dataclass(frozen=True, kw_only=True)
class JoinedBuckets(Buckets):
    """For an epoch in which some buckets are too small for a batch."""

    joins: tuple[int, ...]  # the bucket that takes each one's pictures

    def nearest(self, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        return np.take(self.joins, super().nearest(widths, heights))


Crop = RandomResizedCrop | CenterCrop | RandomCrop | Resize | ScaleJitter | Letterbox | Buckets


def bucket_shapes(area: int, step: int = 64, max_ratio: float = 4.0) -> list[tuple[int, int]]:
    """The usual list for `Buckets`: shapes of up to `area` pixels, in multiples of `step`.

        bucket_shapes(1024 * 1024, 64)    # (2048, 512), ..., (1024, 1024), ..., (512, 2048)

    Each length of one side gets the longest other side that fits. No side is more than `max_ratio`
    times the other.
    """
    whole = isinstance(area, Integral) and isinstance(step, Integral)
    if not (whole and 0 < step * step <= area <= _MAX_SIZE**2 and step > 0 and max_ratio >= 1):
        raise UsageError(
            "`area` must be a number of pixels, such as 1024 * 1024, with room for a square of "
            f"`step`, and `max_ratio` at least 1: not {area!r}, {step!r} and {max_ratio!r}."
        )
    square = math.isqrt(area) // step * step
    pairs = [(side, area // side // step * step) for side in range(step, _MAX_SIZE + 1, step)]
    shapes = {(square, square), *pairs, *(pair[::-1] for pair in pairs)}
    kept = [each for each in shapes if max(each) <= min(max_ratio * min(each), _MAX_SIZE)]
    by_ratio = {width / height: (height, width) for height, width in sorted(kept)}
    return [by_ratio[ratio] for ratio in sorted(by_ratio)]


@dataclass(frozen=True)
class RandomFit:
    """A resize to a multiple, within `scale`, of the largest size that fits in `shape`."""

    shape: tuple[int, int]
    scale: tuple[float, float]


@dataclass(frozen=True)
class RandomSide:
    """A resize of the short side to at least `low`, and less than `high`."""

    low: int
    high: int


RandomSize = RandomFit | RandomSide


def resizes(crop: Crop) -> bool:
    return not isinstance(crop, CenterCrop | RandomCrop) or crop.resize is not None


def enlargement(crop: Crop, widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """How many times as large each picture must be, for the crop not to enlarge or outgrow it.

    To zoom in at random is augmentation, so a random scale counts at its widest view, and one that
    jitters around a size counts at that size.
    """
    height, width = crop.shape
    resize = getattr(crop, "resize", None)
    resize = RandomFit(crop.shape, crop.scale) if isinstance(crop, ScaleJitter) else resize
    resize = RandomFit(crop.shape, (1, 1)) if isinstance(crop, Letterbox) else resize
    if isinstance(resize, RandomFit):
        fit = np.minimum(resize.shape[0] / heights, resize.shape[1] / widths)
        return np.asarray(fit * np.clip(1, *resize.scale))
    if isinstance(resize, RandomSide | Integral):
        short = resize.low if isinstance(resize, RandomSide) else int(resize)
        return np.asarray(short / np.minimum(widths, heights))
    if resize is not None:
        height, width = resize
    elif isinstance(crop, Buckets):
        height, width = np.array(crop.shapes)[crop.nearest(widths, heights)].T
    elif isinstance(crop, RandomCrop):
        left, top, right, bottom = crop.padding
        height, width = height - top - bottom, width - left - right
    cover: np.ndarray = np.maximum(height / heights, width / widths)
    if isinstance(crop, RandomResizedCrop):
        cover = np.maximum(cover, np.sqrt(height * width / (crop.scale[1] * heights * widths)))
    return cover


def colour(fill: Any) -> tuple[float, ...]:
    """Three levels, from torchvision's forms of a fill: None, a level, or one for each channel."""
    try:
        levels = np.broadcast_to(np.asarray(0 if fill is None else fill, np.float64), 3)
    except (TypeError, ValueError):
        levels = np.array([-1])
    if not ((levels >= 0) & (levels < 256)).all():
        raise UsageError(f"`fill` must be one or three levels from 0 to 255, not {fill!r}.")
    # Programs drop a fraction, as Pillow does. It is kept here so that floats can refuse it.
    return tuple(level if level % 1 else int(level) for level in levels.tolist())


def _resized(
    resize: Any, heights: np.ndarray, widths: np.ndarray, luck: Any = 0.0
) -> list[np.ndarray]:
    """`luck`, from 0 to 1, is for a random size."""
    sides = [heights.astype(np.int64), widths.astype(np.int64)]
    if isinstance(resize, RandomFit):
        (height, width), (low, high) = resize.shape, resize.scale
        factor = np.minimum(height / heights, width / widths) * (low + (high - low) * luck)
        return [np.maximum(side * factor, 1).astype(np.int64) for side in sides]
    if isinstance(resize, RandomSide):
        short = resize.low + np.int64(luck * (resize.high - resize.low))
        return [short * side // np.minimum(*sides) for side in sides]
    if isinstance(resize, Integral):
        return [int(resize) * side // np.minimum(*sides) for side in sides]
    if resize is not None:
        return [np.full_like(sides[0], side) for side in _shape(resize, "resize")]
    return sides


def _anywhere(
    side: np.ndarray, scaled: np.ndarray, size: int, before: int, after: int, uniform: np.ndarray
) -> Axis:
    spare = before + scaled + after - size  # a picture that lacks some gets it on both sides
    return (
        0,
        side,
        scaled,
        np.floor(uniform * (abs(spare) + 1)) + np.minimum(spare, 0) - before,
        size,
    )


def _four_sides(padding: Any) -> tuple[int, ...]:
    sides = tuple(padding) if isinstance(padding, tuple | list) else (padding or 0,)
    if len(sides) not in (1, 2, 4) or not all(
        isinstance(s, Integral) and int(s) >= 0 for s in sides
    ):
        raise UsageError(
            f"`padding` must be one, two or four whole numbers, none negative, not {padding!r}."
        )
    return tuple(map(int, sides)) * (4 // len(sides))


def _centred(side: np.ndarray, scaled: np.ndarray, size: int) -> Axis:
    spare = scaled - size
    return 0, side, scaled, np.where(spare >= 0, np.rint(spare / 2), -(-spare // 2)), size


def _check_bounds(name: str, bounds: Any) -> None:
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] < math.inf:
        raise UsageError(f"`{name}` must be (low, high) with 0 < low <= high, not {bounds}.")


def _check_size_and_filter(crop: Crop) -> None:
    _ = crop.shape  # which checks it
    if crop.interpolation != "random":
        object.__setattr__(crop, "interpolation", interpolation_name(crop.interpolation))


def _shape(size: Any, name: str) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(
        isinstance(s, Integral) and 0 < int(s) <= _MAX_SIZE for s in sides
    ):
        raise UsageError(
            f"`{name}` must be a side or (height, width), from 1 to {_MAX_SIZE}, not {size!r}."
        )
    return int(sides[0]), int(sides[1])
