"""What `pack` knows of the reader's `Dataset` and `Sample`, which it takes as a source."""

from dataclasses import dataclass, field
from typing import Any

from shardkit.format.index import Index
from shardkit.format.manifest import Pixels


@dataclass(frozen=True)
class StoredSample:
    index: int
    key: str  # the source's own name for it
    label: Any  # an int, or what `with_labels` was given
    fields: dict[str, bytes] = field(repr=False)  # every member, by extension
    encoded: bytes = field(repr=False)  # the image's member
    shard: str = field(repr=False, compare=False)
    # Its stored dataset and its number there. Too large to go with a pickled sample.
    place: tuple[Index, int] | None = field(default=None, repr=False, compare=False)
    has_image: bool = field(default=True, repr=False)  # else `encoded` is its first member

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"place": None}


class StoredDataset:
    """Its samples are stored ones, unless it has a transform."""

    @property
    def is_weighted(self) -> bool:
        raise NotImplementedError

    @property
    def training_size(self) -> int:
        raise NotImplementedError

    @property
    def pixels(self) -> Pixels | None:
        raise NotImplementedError
