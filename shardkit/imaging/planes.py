"""Moves pictures of any bands and type through programs: in the kernel, or else with NumPy.

Filtering is in float32, with Pillow's weights. Only what is stored as integers is rounded.
"""

from collections.abc import Sequence

import numpy as np

from shardkit.format.record import MAX_SIDE
from shardkit.imaging import native
from shardkit.imaging.augment.programs import LAYOUTS, Code, operations_of, shape_of
from shardkit.imaging.crops import PADDING_MODES
from shardkit.imaging.geometry import INTERPOLATIONS
from shardkit.imaging.levels import FORMATS, Levels

_EXACT = 2**24  # float32 holds every whole number up to this
_FORMATS = {np.dtype(name): number for number, name in enumerate(FORMATS) if name != "bfloat16"}

Fill = float | Sequence[float] | None


def move(
    pixels: np.ndarray,
    program: np.void,
    out: np.ndarray,
    *,
    zoom: int = 1,
    interpolation: str | None = None,
    fill: Fill = None,
    levels: Levels | None = None,
) -> None:
    """Write a picture into `out`, through a program's view, padding, flips and warps.

    Its colour steps and erasing are skipped.

    Args:
        pixels: H,W,C or H,W, of uint8, uint16, int16 or float32, with up to 64 bands.
        out: With the view's shape times `zoom`, and as many bands. Of one of those
            types, float16, int32 or int64; or of `levels.storage`.
        zoom: How many times larger `pixels` is than the picture that the program was drawn for.
        interpolation: In place of the program's filter. "nearest" holds for its warps too.
        fill: For what lies outside the picture, in place of the program's own fills: one value,
            or one for each band, in the units of `pixels`.
        levels: A scale and a bias for each band.
    """
    programs = zoomed(np.asarray(program).reshape(1), zoom)
    if interpolation:
        programs = filtered_by(programs, interpolation)
    pixels, out = np.atleast_3d(pixels), np.atleast_3d(out)
    if out.shape != (*shape_of(programs[0]), pixels.shape[2]):
        raise ValueError("the pixels do not fit the output")
    if out.dtype.kind == "i" and isinstance(fill, int) and abs(fill) > _EXACT:  # as for a mask
        move(pixels, programs[0], out, fill=_EXACT)
        out[out == _EXACT] = fill
    elif native.kernel is None or not out.flags.c_contiguous or max(pixels.shape) > MAX_SIDE:
        _store(_moved(pixels, programs[0], fill), levels, out)
    else:
        height, width, bands = pixels.shape
        rows = np.empty((2 if fill is None else 3, bands), np.float32)
        rows[0], rows[1] = (levels.scale, levels.bias) if levels else (1, 0)
        rows[2:] = fill
        format = levels.format if levels else _FORMATS[out.dtype]
        place, length = bytes(8), programs["operations"].shape[1]
        stored = rows.tobytes(), format, bands, _FORMATS[pixels.dtype]
        output = out, place, programs.tobytes(), length, *stored
        native.kernel.run_programs(np.ascontiguousarray(pixels), width, height, (output,))


def zoomed(programs: np.ndarray, zoom: int | np.ndarray) -> np.ndarray:
    """The same geometry for pictures that are `zoom` times larger: one number, or one for each."""
    if np.all(zoom == 1):
        return programs
    programs, zoom = programs.copy(), np.broadcast_to(zoom, len(programs))
    for axis in "xy":
        for name in ("start", "length", "scaled", "shift", "size"):
            programs["view"][axis][name] *= zoom
    operations = programs["operations"]
    zoom = np.broadcast_to(zoom[:, None], operations.shape)
    for code in (Code.PAD, Code.ERASE):
        boxes, chosen = operations.view(LAYOUTS[code]), operations["code"] == code
        for side in ("left", "top", "right", "bottom"):
            boxes[side][chosen] *= zoom[chosen]
    warps, chosen = operations.view(LAYOUTS[Code.WARP]), operations["code"] == Code.WARP
    for axis in "xy":  # x0 and y0 are those of the first pixel's centre
        step = warps[f"{axis}x"][chosen].astype(np.int64) + warps[f"{axis}y"][chosen]
        first = warps[f"{axis}0"][chosen].clip(-(2**48), 2**48)
        warps[f"{axis}0"][chosen] = first * zoom[chosen] - step * (zoom[chosen] - 1) // 2
    return programs


def filtered_by(programs: np.ndarray, interpolation: str) -> np.ndarray:
    """With another filter. "nearest" holds for the warps too, so that no new value arises."""
    programs = programs.copy()
    programs["filter"] = INTERPOLATIONS.index(interpolation)
    if interpolation == "nearest":
        operations = programs["operations"]
        operations.view(LAYOUTS[Code.WARP])["taps"][operations["code"] == Code.WARP] = 1
    return programs


@np.errstate(invalid="ignore", over="ignore")
def _moved(pixels: np.ndarray, program: np.void, fill: Fill) -> np.ndarray:
    view, bands = program["view"], pixels.shape[2]
    (top, height), (left, width) = (view[axis].tolist()[:2] for axis in "yx")
    if top + height > pixels.shape[0] or left + width > pixels.shape[1]:
        raise ValueError("the view does not fit the image")
    values = pixels[top : top + height, left : left + width].astype(np.float32)
    margins: list[tuple[int, int]] = []
    for axis in "yx":
        values, margin = _resized(values, view[axis], INTERPOLATIONS[program["filter"]])
        values, margins = values.swapaxes(0, 1), [*margins, margin]
    if view["flip"]:
        values, margins[1] = values[:, ::-1], margins[1][::-1]

    def fill_of(operation: np.void | None) -> np.ndarray:
        own = 0 if operation is None else np.resize(operation["fill"], bands)
        return np.asarray(own if fill is None else fill, np.float32)

    operations = operations_of(program)
    pad = next((each for each in operations if each["code"] == Code.PAD), None)
    if pad is not None and (mode := PADDING_MODES[pad["edge"]]) != "constant":
        values = np.pad(values, [*margins, (0, 0)], mode)  # type: ignore[call-overload]
    elif np.any(margins):
        (top, _), (left, _), inner = *margins, values
        values = np.full((*shape_of(program), bands), fill_of(pad), np.float32)
        values[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
    for warp in operations:
        if warp["code"] == Code.WARP:
            values = _warped(values, warp, fill_of(warp))
    return values


def _resized(
    values: np.ndarray, axis: np.void, interpolation: str
) -> tuple[np.ndarray, tuple[int, int]]:
    """Along the first axis: the rows that are kept, and the padding before and after those."""
    _, length, scaled, shift, size = axis.tolist()
    first, end, scale = max(shift, 0), min(shift + size, scaled), length / scaled
    margin = first - shift, shift + size - end
    if interpolation == "nearest" or length == scaled:
        steps = np.full(end, scale)  # added up as Pillow does, which decides its ties
        steps[0] /= 2
        return values[np.minimum(steps.cumsum()[first:].astype(np.intp), length - 1)], margin
    spread = max(scale, 1)
    reach = max(INTERPOLATIONS.index(interpolation) - 1, 0.5) * spread
    centres = (np.arange(first, end) + 0.5) * scale
    low = np.maximum((centres - reach + 0.5).astype(np.intp), 0)
    high = np.minimum((centres + reach + 0.5).astype(np.intp), length)
    taps = low + np.arange((high - low).max())[:, None]
    weights = _response(interpolation, (taps - centres + 0.5) * (1 / spread)) * (taps < high)
    weights[0] += weights.sum(axis=0) == 0  # a box's edge can fall between two pixels
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    total = np.zeros((end - first, *values.shape[1:]), np.float32)
    for rows, weight in zip(np.minimum(taps, length - 1), weights[..., None, None], strict=True):
        np.add(total, weight * values[rows], total, where=weight != 0)  # NaN times 0 is NaN
    return total, margin


def _response(interpolation: str, x: np.ndarray) -> np.ndarray:
    a = np.abs(x)
    match interpolation:
        case "box":
            return (x > -0.5) & (x <= 0.5)
        case "bilinear":
            return np.maximum(1 - a, 0)
        case "bicubic":
            far = (((2.5 - 0.5 * a) * a - 4) * a + 2) * (a < 2)
            return np.where(a < 1, (1.5 * a - 2.5) * a * a + 1, far)
    return np.sinc(a) * np.sinc(a / 3) * (a < 3) * ((a == 0) | (a % 1 != 0))


def _warped(values: np.ndarray, warp: np.void, fill: np.ndarray) -> np.ndarray:
    (height, width, _), taps = values.shape, int(warp["taps"])
    rows, columns = np.mgrid[:height, :width].astype(np.int64)
    x, y = (warp[f"{a}x"] * columns + warp[f"{a}y"] * rows + warp[f"{a}0"] for a in "xy")
    inside = (x >= 0) & (x < width << 16) & (y >= 0) & (y < height << 16)
    total = np.zeros_like(values)
    for row, down in _warp_taps(y, taps, height):
        for column, across in _warp_taps(x, taps, width):
            weight = (down * across)[..., None]
            np.add(total, weight * values[row, column], total, where=weight != 0)
    return np.where(inside[..., None], total, fill)


def _warp_taps(at: np.ndarray, taps: int, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Nearest, linear, or the cubic with a slope of -1 that Pillow warps with."""
    at = at - (0x8000 if taps > 1 else 0)
    t = (at & 0xFFFF).astype(np.float32) / 65536
    if taps == 4:
        weights = [((2 - t) * t - 1) * t, (t - 2) * t * t + 1, ((1 - t) * t + 1) * t]
        weights.append((t - 1) * t * t)
    else:
        weights = [1 - t, t] if taps == 2 else [np.ones_like(t)]
    first = (at >> 16) - (taps == 4)
    return [((first + tap).clip(0, size - 1), weight) for tap, weight in enumerate(weights)]


@np.errstate(invalid="ignore", over="ignore")
def _store(values: np.ndarray, levels: Levels | None, out: np.ndarray) -> None:
    if levels:
        values = values * np.array(levels.scale, np.float32) + np.array(levels.bias, np.float32)
    if levels and levels.dtype == "bfloat16":
        values = levels.stored(np.where(np.isnan(values), np.float32("nan"), values))
    elif out.dtype.kind != "f":
        limits = np.iinfo(out.dtype)
        values = np.rint(np.nan_to_num(values).clip(max(limits.min, -2e9), min(limits.max, 2e9)))
    out[...] = values
