"""At start-up: a few built-in pictures through the GPU, against the CPU."""

import io

import numpy as np
import torch
from PIL import Image

from shardkit.errors import ShardkitError
from shardkit.format.record import Codec
from shardkit.imaging.convert import decode_rgb
from shardkit.imaging.cuda.renderer import Renderer
from shardkit.imaging.geometry import Axis, make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.resize import render
from shardkit.imaging.tasks import TASK

# In levels of 255, for each picture. JPEG leaves decoders some freedom in rounding and upsampling.
MEAN_TOLERANCE = 2.0
TOLERANCE_OF_99_PERCENT = 8.0

SIZE = 75, 58  # of the pictures: no whole number of blocks
_SIDE = 16
_CASES: tuple[tuple[str, str, Axis, Axis, int], ...] = (  # mode, subsampling, x, y and flip
    ("RGB", "4:2:0", (21, 41, _SIDE, 0, _SIDE), (19, 30, _SIDE, 0, _SIDE), 1),
    ("RGB", "4:4:4", (0, 75, 31, 7, _SIDE), (0, 58, 24, 4, _SIDE), 0),
    ("L", "4:4:4", (60, 11, _SIDE, 0, _SIDE), (3, 12, 12, -2, _SIDE), 0),
)


def self_test(renderer: Renderer) -> None:
    """Raises ShardkitError unless the renderer gives the CPU's pixels, within the tolerance."""
    gpu, levels = renderer.gpu, renderer.levels
    tasks, encoded = np.zeros(len(_CASES), TASK), b""
    expected = np.empty((len(_CASES), _SIDE, _SIDE, 3), levels.storage)
    for task, pixels, (mode, subsampling, x, y, flip) in zip(tasks, expected, _CASES, strict=True):
        jpeg = _jpeg(mode, subsampling)
        task["start"], task["image_size"], task["codec"] = len(encoded), len(jpeg), Codec.JPEG
        (task["width"], task["height"]), task["view"] = SIZE, make_views(1, x, y, flip)[0]
        render(decode_rgb(jpeg), task["view"].tobytes(), renderer.interpolation, levels, pixels)
        encoded += jpeg

    out, found = gpu.reserve(expected.nbytes), np.zeros_like(expected)
    places = np.arange(len(tasks)) * expected[0].size
    if not renderer.render(np.frombuffer(encoded, np.uint8), tasks, out, places).all():
        raise ShardkitError("nvImageCodec declines plain JPEGs, as it does when nvJPEG is missing")
    gpu.run(torch.from_numpy(found.view(np.uint8).reshape(-1)).copy_, out)
    gpu.block_until(gpu.mark())

    errors = np.abs(_in_levels(found, levels) - _in_levels(expected, levels))
    for error in errors:
        mean, high = error.mean(), np.percentile(error, 99)
        if not (mean <= MEAN_TOLERANCE and high <= TOLERANCE_OF_99_PERCENT):
            raise ShardkitError(
                f"its test pictures differ from the CPU's by {mean:.1f} levels on average, and by "
                f"{high:.0f} at the 99th percentile"
            )


def _jpeg(mode: str, subsampling: str) -> bytes:
    """Like a photograph: detail in brightness, and colour that changes slowly."""
    y, x = np.indices(SIZE[::-1])
    light = 128 + 45 * np.sin(x / 3) + 35 * np.cos(y / 4)
    pixels = np.stack([light + x / 2, light - 40, light + 30 - y], axis=2).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", quality=90, subsampling=subsampling)
    return file.getvalue()


def _in_levels(values: np.ndarray, levels: Levels) -> np.ndarray:
    if levels.dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values / np.array(levels.scale)
