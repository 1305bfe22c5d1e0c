"""One kernel resizes, pads, flips and normalises a round of pictures, as kernel/resize.c does."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

SUPPORT = {"nearest": 0.5, "box": 0.5, "bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
BLOCK = 256  # output pixels for each program
OPTIONS = {"enable_fp_fusion": False}  # ties must fall as they do on the CPU


def resize(
    arena: Tensor, table: Tensor, rows: np.ndarray, out: Tensor, levels: Tensor, interpolation: str
) -> None:
    """`table` is `rows` (PLACEMENT) on the device. `out` and `levels` have one integer type."""
    pixels = int((rows["x_size"] * rows["y_size"]).max())
    kernel[-(-pixels // BLOCK), len(rows)](
        arena, table, out, levels, interpolation, SUPPORT[interpolation], BLOCK, **OPTIONS
    )


@triton.jit
def kernel(
    arena, table, out, levels, FILTER: tl.constexpr, SUPPORT: tl.constexpr, BLOCK: tl.constexpr
):
    row = table + tl.program_id(1) * 12
    source, stride = arena + tl.load(row), _number(row + 1)
    target, flip = out + tl.load(row + 2), _number(row + 3)
    width, height = _number(row + 7), _number(row + 11)
    first = tl.program_id(0) * BLOCK
    if first < width * height:
        pixel = first + tl.arange(0, BLOCK)
        y = pixel // width
        x = tl.where(flip != 0, width - 1 - pixel % width, pixel % width)
        left, right, x_centre, x_step, x_taps = _window(row + 4, x, FILTER, SUPPORT)
        top, bottom, y_centre, y_step, y_taps = _window(row + 8, y, FILTER, SUPPORT)

        zero = tl.full((BLOCK,), 0.0, tl.float32)
        red, green, blue, total = zero, zero, zero, zero
        for y_tap in range(y_taps):
            line = top + y_tap
            line_red, line_green, line_blue, line_total = zero, zero, zero, zero
            for x_tap in range(x_taps):
                column = left + x_tap
                inside = (line < bottom) & (column < right)
                values = source + (line * stride + column * 3)
                weight = _weight(column, inside, x_centre, x_step, FILTER)
                line_red += weight * tl.load(values, inside, 0).to(tl.float32)
                line_green += weight * tl.load(values + 1, inside, 0).to(tl.float32)
                line_blue += weight * tl.load(values + 2, inside, 0).to(tl.float32)
                line_total += weight
            line_weight = _weight(line, line < bottom, y_centre, y_step, FILTER)
            red += line_weight * _level(line_red, line_total)
            green += line_weight * _level(line_green, line_total)
            blue += line_weight * _level(line_blue, line_total)
            total += line_weight

        wanted = y < height
        _store(target + pixel * 3, levels, _level(red, total), wanted)
        _store(target + pixel * 3 + 1, levels + 256, _level(green, total), wanted)
        _store(target + pixel * 3 + 2, levels + 512, _level(blue, total), wanted)


@triton.jit
def _number(place):
    return tl.load(place).to(tl.int32)


@triton.jit
def _window(axis, output, FILTER: tl.constexpr, SUPPORT: tl.constexpr):
    """The inputs under each output: none where it is padding."""
    length, scaled, shift = _number(axis), _number(axis + 1), _number(axis + 2)
    place = output + shift
    # Where a filter has a sharp edge, only the CPU's own arithmetic picks the same pixels.
    if SUPPORT == 0.5:
        scale = length.to(tl.float64) / scaled.to(tl.float64)
    else:
        scale = tl.div_rn(length.to(tl.float32), scaled.to(tl.float32))
    spread = tl.where(scale > 1, scale, 1)
    if FILTER == "nearest":
        centre = place.to(tl.float64) * 0 + scale * 0.5
        for walked in range(shift + _number(axis + 3)):
            centre = tl.where(walked < place, centre + scale, centre)
        low = tl.minimum(centre.to(tl.int32), length - 1)
        high = low + 1
        taps = tl.minimum(length, 1)
    else:
        centre = (place.to(scale.dtype) + 0.5) * scale
        reach = spread * SUPPORT
        low = tl.maximum((centre - reach + 0.5).to(tl.int32), 0)
        high = tl.minimum((centre + reach + 0.5).to(tl.int32), length)
        taps = (reach * 2).to(tl.int32) + 1
    return low, tl.where((place >= 0) & (place < scaled), high, low), centre, 1 / spread, taps


@triton.jit
def _weight(place, inside, centre, step, FILTER: tl.constexpr):
    x = (place.to(centre.dtype) - centre + 0.5) * step
    a = tl.abs(x)
    if FILTER == "nearest":
        weight = inside
    elif FILTER == "box":
        weight = (x > -0.5) & (x <= 0.5)
    elif FILTER == "bilinear":
        weight = tl.maximum(1 - a, 0.0)
    elif FILTER == "bicubic":
        far = tl.where(a < 2, ((2.5 - 0.5 * a) * a - 4) * a + 2, 0.0)
        weight = tl.where(a < 1, (1.5 * a - 2.5) * a * a + 1, far)
    else:
        angle = tl.maximum(a, 0.005) * 3.141592653589793  # flat enough there to avoid 0 / 0
        weight = tl.where(a < 3, 3 * tl.sin(angle) * tl.sin(angle / 3) / (angle * angle), 0.0)
    return tl.where(inside, weight.to(tl.float32), 0.0)


@triton.jit
def _level(weighted, total):
    """Each pass ends in whole levels, as on the CPU."""
    level = tl.floor(weighted / tl.maximum(total, 1e-6) + 0.5)
    return tl.minimum(tl.maximum(level, 0.0), 255.0)


@triton.jit
def _store(target, levels, level, wanted):
    tl.store(target, tl.load(levels + level.to(tl.int32)), wanted)
