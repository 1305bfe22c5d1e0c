"""Adds operations to programs, from arguments such as angles and sigmas.

An argument is one number for all the selected samples, or an array with one for each.
"""

from typing import Any

import numpy as np

from shardkit.imaging.augment.programs import Code, Subset
from shardkit.imaging.crops import PADDING_MODES

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
MAX_RADIUS = 127
FIXED_ONE = 1 << 16

# (a, b, c, d, e, f): the point (x, y) of the result comes from (ax + by + c, dx + ey + f).
Matrix = tuple[Any, Any, Any, Any, Any, Any]


def turn_hue(samples: Subset, turns: Any) -> None:
    samples.add(Code.HUE, amount=np.trunc(turns * 255) % 256)


def posterize(samples: Subset, bits: Any) -> None:
    samples.add(Code.POSTERIZE, amount=256 - 2.0 ** (8 - np.clip(bits, 0, 8)))


def solarize(samples: Subset, threshold: Any) -> None:
    """Invert the levels from `threshold` up."""
    samples.add(Code.SOLARIZE, amount=np.ceil(np.clip(threshold, 0, 256)))


def gaussian_blur(samples: Subset, sigma: Any, width: int, height: int) -> None:
    """torchvision's: a kernel of that size, over a reflected border."""
    decay, edge = np.exp(-0.5 / np.square(sigma)), PADDING_MODES.index("reflect")
    for vertical, size in enumerate((width, height)):
        samples.add(Code.BLUR, vertical=vertical, edge=edge, radius=size // 2, decay=decay, rim=1)


def box_blur(samples: Subset, sigma: Any) -> None:
    """Pillow's Gaussian: three passes of a box whose outermost pixels count in part."""
    variance = np.square(sigma) / 3
    whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    # The weight at which the next pixel out brings the box's variance to what is wanted.
    rim = (whole + 0.5) * (variance - whole * (whole + 1) / 3) / ((whole + 1) ** 2 - variance)
    box = {"edge": PADDING_MODES.index("edge"), "radius": whole + 1, "rim": np.clip(rim, 0, 1)}
    for vertical in (0, 0, 0, 1, 1, 1):
        samples.add(Code.BLUR, vertical=vertical, decay=1, **box)


def warp(samples: Subset, matrix: Matrix, taps: Any = 1, fill: Any = 0) -> None:
    a, b, c, d, e, f = matrix

    def fixed(value: Any, limit: float = 2**31 - 1) -> Any:  # the limit is far outside any picture
        return np.clip(np.floor(value * FIXED_ONE + 0.5), -limit, limit)

    steps = {"xx": fixed(a), "xy": fixed(b), "yx": fixed(d), "yy": fixed(e)}
    centre = {"x0": fixed(c + a / 2 + b / 2, 2.0**59), "y0": fixed(f + d / 2 + e / 2, 2.0**59)}
    samples.add(Code.WARP, taps=taps, fill=fill, **steps, **centre)
    samples.draft.warped[samples.rows] = True


def mirror(samples: Subset) -> None:
    """The crop does it for free, and every operation but a warp treats left and right alike."""
    warped = samples.draft.warped[samples.rows]
    samples.draft.views["flip"][samples.rows[~warped]] ^= 1
    if late := samples[warped]:
        warp(late, (-1, 0, late.widths, 0, 1, 0))


def affine_matrix(
    samples: Subset,
    clockwise: Any,
    centre: Any = None,
    shift: Any = (0, 0),
    scale: Any = 1,
    shear: Any = (0, 0),
) -> Matrix:
    """Shear along x and then y, rotate and scale, all about `centre`, then shift. In degrees."""
    x, y = (samples.widths / 2, samples.heights / 2) if centre is None else centre
    cos, sin = np.cos(np.radians(clockwise)) / scale, np.sin(np.radians(clockwise)) / scale
    along_x, along_y = np.tan(np.radians(shear[0])), np.tan(np.radians(shear[1]))
    # Undone in the opposite order: the rotation, the shear along y, the shear along x.
    d, e = along_y * cos - sin, along_y * sin + cos
    a, b = cos + along_x * d, sin + along_x * e
    to_x, to_y = x + shift[0], y + shift[1]
    return a, b, x - a * to_x - b * to_y, d, e, y - d * to_x - e * to_y


def erase(
    samples: Subset, shares: Any, ratios: Any, value: Any, spread: float, parts: Any = 1
) -> None:
    """Overwrite a random box, if one of ten tries fits, with `value` plus `spread` times noise.

    `shares` bounds the box's share of the area, which is divided by `parts`, and `ratios` bounds
    its height over its width.
    """
    room = np.array([samples.heights, samples.widths])
    area, sizes = room[0] * room[1] / parts, np.zeros_like(room)
    missing = np.arange(len(samples))
    for _ in range(10):
        trying = samples[missing]
        wanted = area[missing] * trying.uniform(*shares)
        ratio = np.exp(trying.uniform(*np.log(ratios)))
        tried = np.rint(np.sqrt([wanted * ratio, wanted / ratio]))
        fits = (tried < room[:, missing]).all(axis=0)
        sizes[:, missing[fits]] = tried[:, fits]
        if not len(missing := missing[~fits]):
            break
    found = sizes.all(axis=0)
    value = np.broadcast_to(value, (len(samples), 3))[found]
    samples, (heights, widths) = samples[found], sizes[:, found]
    top = samples.integers(samples.heights - heights + 1)
    left = samples.integers(samples.widths - widths + 1)
    samples.add(
        Code.ERASE,
        left=left,
        top=top,
        right=left + widths,
        bottom=top + heights,
        seed=samples.integers(2**32),
        value=value * samples.value_scale + samples.value_bias,
        spread=spread * samples.value_scale,
    )
