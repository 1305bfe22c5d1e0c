"""Runs programs on decoded pixels: in the kernel, or with Pillow where that is missing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from shardkit.imaging import native, planes
from shardkit.imaging.augment.operations import FIXED_ONE, TAPS
from shardkit.imaging.augment.programs import Code, Output, operations_of
from shardkit.imaging.crops import PADDING_MODES
from shardkit.imaging.geometry import INTERPOLATIONS
from shardkit.imaging.levels import Levels
from shardkit.imaging.resize import pillow_view

_ENHANCERS: dict[Code, Any] = {
    Code.BRIGHTNESS: ImageEnhance.Brightness,
    Code.CONTRAST: ImageEnhance.Contrast,
    Code.SATURATION: ImageEnhance.Color,
    Code.SHARPNESS: ImageEnhance.Sharpness,
}
_RESAMPLING = {taps: Image.Resampling[name.upper()] for name, taps in TAPS.items()}
# The two polynomials of `noise` in kernel/operations.h.
_LOG2 = np.array([-0.08427316, 0.32361048, -0.67807154, 1.43854537, 0], np.float32)
_QUANTILE = np.array(
    [4.613384e-8, -3.752575e-6, 1.201107e-4, -1.825999e-3, 9.242045e-3, 0.2265452, 1.25339],
    np.float32,
)


def run_programs(pixels: np.ndarray, outputs: Sequence[Output]) -> None:
    """Write each view of one picture, RGB or native. Each output has one program."""
    if native.kernel:
        height, width, _ = pixels.shape
        parts = tuple(output.for_kernel() for output in outputs)
        native.kernel.run_programs(np.ascontiguousarray(pixels), width, height, parts)
        return
    if outputs[0].levels.native:
        for output in outputs:
            planes.move(pixels, output.programs[0], output.pictures()[0], levels=output.levels)
        return
    source = Image.fromarray(pixels)
    for output in outputs:
        (program,), (out,) = output.programs, output.pictures()
        image = pillow_view(source, program["view"].tobytes(), INTERPOLATIONS[program["filter"]])
        operations = operations_of(program)
        for operation in operations:
            image = _operate(image, operation)
        image = image.convert("L") if output.levels.channels == 1 else image
        output.levels.store(np.atleast_3d(np.asarray(image)), out)
        for operation in operations:
            if operation["code"] == Code.ERASE:
                _erase(out, operation, output.levels)


def _operate(image: Image.Image, operation: np.void) -> Image.Image:
    code, levels = Code(operation["code"]), np.arange(256)
    match code:
        case Code.BRIGHTNESS | Code.CONTRAST | Code.SATURATION | Code.SHARPNESS:
            enhanced: Image.Image = _ENHANCERS[code](image).enhance(float(operation["factor"]))
            return enhanced
        case Code.HUE:
            table = [(levels + operation["amount"]) % 256, levels, levels]
            return image.convert("HSV").point(np.ravel(table).tolist()).convert("RGB")
        case Code.POSTERIZE:
            return image.point((levels & operation["amount"]).tolist() * 3)
        case Code.SOLARIZE:
            return ImageOps.solarize(image, int(operation["amount"]))
        case Code.LIGHTEN:
            return image.point((levels + (levels < 128) * operation["amount"]).tolist() * 3)
        case Code.AUTOCONTRAST:
            return ImageOps.autocontrast(image)
        case Code.EQUALIZE:
            return ImageOps.equalize(image)
        case Code.WARP:
            return _warp(image, operation)
        case Code.BLUR:
            return Image.fromarray(_blur(np.asarray(image), operation))
        case Code.PAD:
            return Image.fromarray(_pad(np.asarray(image), operation))
    return image


def warp_matrix(warp: np.void) -> tuple[float, ...]:
    """As Pillow takes it: from a point of the result to the point that it shows."""
    a, b, x, d, e, y = (
        int(warp[name]) / FIXED_ONE for name in ("xx", "xy", "x0", "yx", "yy", "y0")
    )
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def _warp(image: Image.Image, warp: np.void) -> Image.Image:
    matrix = warp_matrix(warp)
    resample, fill = _RESAMPLING[int(warp["taps"])], tuple(warp["fill"].tolist())
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)


def _blur(pixels: np.ndarray, blur: np.void) -> np.ndarray:
    radius, mode = int(blur["radius"]), PADDING_MODES[blur["edge"]]
    weights = float(blur["decay"]) ** np.arange(-radius, radius + 1) ** 2
    weights[[0, -1]] *= blur["rim"]
    weights = (weights / weights.sum()).astype(np.float32)
    lines = pixels if blur["vertical"] else pixels.swapaxes(0, 1)
    padded = np.pad(lines, [(radius, radius), (0, 0), (0, 0)], mode)  # type: ignore[call-overload]
    total = np.full(lines.shape, 0.5, np.float32)
    for tap in np.flatnonzero(weights > 1e-6):
        total += weights[tap] * padded[tap : tap + len(lines)]
    return (total if blur["vertical"] else total.swapaxes(0, 1)).astype(np.uint8)


def _pad(pixels: np.ndarray, pad: np.void) -> np.ndarray:
    (height, width, _), box, mode = pixels.shape, _box(pad), PADDING_MODES[pad["edge"]]
    if mode == "constant":
        padded = np.broadcast_to(pad["fill"], pixels.shape).copy()
        padded[box] = pixels[box]
        return padded
    margins = (pad["top"], height - pad["bottom"]), (pad["left"], width - pad["right"]), (0, 0)
    return np.asarray(np.pad(pixels[box], margins, mode))  # type: ignore[call-overload]


def _erase(out: np.ndarray, erase: np.void, levels: Levels) -> None:
    box = _box(erase)
    numbers = np.arange(out.size, dtype=np.uint32).reshape(out.shape)[box]
    value, spread = erase["value"][: levels.channels], erase["spread"][: levels.channels]
    out[box] = levels.stored(value + spread * _noise(erase["seed"], numbers))


def _noise(seed: np.uint32, numbers: np.ndarray) -> np.ndarray:
    bits = seed + numbers * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    even = (bits >> 8 | 1).astype(np.float32) / np.float32(2**23) - 1
    half_mantissa, exponent = np.frexp((1 - even) * (1 + even))
    depth = (1 - exponent).astype(np.float32) - np.polyval(_LOG2, 2 * half_mantissa - 1)
    return np.asarray(even * np.polyval(_QUANTILE, depth))


def _box(operation: np.void) -> tuple[slice, slice]:
    return slice(operation["top"], operation["bottom"]), slice(
        operation["left"], operation["right"]
    )
