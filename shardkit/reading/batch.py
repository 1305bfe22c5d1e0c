"""What a reader yields."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(eq=False)
class Batch:
    """Unpacks to `images, labels`. It is the caller's: nothing overwrites it while in reach."""

    images: Any  # RGB; N,C,H,W, or a list of C,H,W where sizes differ; or a transform's results
    labels: Any  # int64; -1 for none
    indices: Any  # int64 sample numbers, always in host memory
    fields: dict[str, list[bytes]]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The batch with images and labels as tensors on a device. Lightning calls this."""
        import torch

        target = torch.device(device)
        # A copy to the host that does not block could be read before it has arrived.
        non_blocking = non_blocking and target.type != "cpu"

        def move(value: Any) -> Any:
            if not isinstance(value, np.ndarray | torch.Tensor):
                return value
            return torch.as_tensor(value).to(target, non_blocking=non_blocking)

        return dataclasses.replace(self, images=_map(move, self.images), labels=move(self.labels))


def _map(call: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(call, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        make = getattr(value, "_make", type(value))  # a named tuple has its own way
        return make(_map(call, part) for part in value)
    return call(value)
