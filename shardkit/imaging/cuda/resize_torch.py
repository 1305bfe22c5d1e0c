"""The work of resize_triton.py where Triton is missing: a dozen launches for each picture."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

INTERPOLATIONS = ("bilinear", "bicubic")  # those that torch antialiases on every device


def resize(
    arena: Tensor, table: Tensor, rows: np.ndarray, out: Tensor, levels: Tensor, interpolation: str
) -> None:
    channels = torch.arange(0, 768, 256, device=arena.device)
    for source, stride, target, flip, *axes in rows.tolist():
        width, x_scaled, x_shift, x_size, height, y_scaled, y_shift, y_size = axes
        picture = arena.as_strided((1, 3, height, width), (0, 1, stride, 3), source).float()
        for size in ((height, x_scaled), (y_scaled, x_scaled)):  # each pass ends in whole levels
            if size != picture.shape[2:]:
                picture = functional.interpolate(picture, size, mode=interpolation, antialias=True)
                picture = picture.add_(0.5).floor_().clamp_(0, 255)
        borders = -x_shift, x_shift + x_size - x_scaled, -y_shift, y_shift + y_size - y_scaled
        picture = functional.pad(picture, borders)[0].permute(1, 2, 0)  # negative ones cut
        values = levels.take((picture.flip(1) if flip else picture).long() + channels)
        out[target : target + values.numel()].view(y_size, x_size, 3).copy_(values)
