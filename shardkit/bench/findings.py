"""Everything that was measured on one path."""

from dataclasses import dataclass, field

from shardkit.bench.epochs import EpochRun
from shardkit.bench.trial import Trial


@dataclass(frozen=True)
class PackedEstimate:
    """What a folder would be after `shardkit pack` with the default options."""

    sample: int  # images that were packed to find out
    bytes: int
    read_images_per_s: float
    decode_images_per_s: float

    @property
    def images_per_s(self) -> float:
        return min(self.read_images_per_s, self.decode_images_per_s)


@dataclass
class Findings:
    path: str
    kind: str  # "folder" or "dataset"
    images: int
    count: str  # what `images` is: "exact", "estimate" or "at least"
    bytes: int
    cache_room: int | None
    uncached: float | None  # the share that cannot stay in the page cache
    cold: bool
    storage: Trial  # cold reads, in the way that training would make them
    fastest_images_per_s: float  # of those, with as many readers as training would have
    seek_share: float  # of the storage's time
    reads: dict[str, Trial]  # every probe of the storage, by its key in the JSON
    decoding: dict[str, Trial]  # "cpu", and "gpu" where there is one
    notes: list[str] = field(default_factory=list)
    remote: bool = False
    packed: PackedEstimate | None = None
    epochs: EpochRun | None = None

    @property
    def decode_images_per_s(self) -> float:
        return max(trial.images_per_s for trial in self.decoding.values())

    @property
    def image_bytes(self) -> float:
        return self.bytes / self.images
