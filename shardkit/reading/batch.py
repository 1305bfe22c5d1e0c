"""What a reader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Batch:
    """Unpacks to `images, labels`. It is the caller's: nothing overwrites it while in reach."""

    images: Any  # RGB; N,C,H,W, or a list of C,H,W where sizes differ
    labels: Any  # int64; -1 for none
    indices: Any  # int64 sample numbers, always in host memory
    fields: dict[str, list[bytes]]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]
