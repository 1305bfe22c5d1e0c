"""The result of a pack."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shardkit.format.manifest import Manifest


@dataclass(frozen=True)
class PackedDataset:
    path: str
    split: str  # "" for a source without splits
    status: str  # "packed", "already packed", "repaired" or "sound"
    samples: int
    classes: int
    shards: int
    bytes: int
    skipped: int  # every line of skipped.jsonl
    left_out: int  # those of them that were left out for their extension
    resumed: int = 0  # samples that an earlier attempt had finished
    repaired: tuple[str, ...] = ()  # the files that were rebuilt

    @classmethod
    def of(cls, manifest: Manifest, path: str, status: str, **more: Any) -> "PackedDataset":
        counts = manifest.samples, len(manifest.classes), len(manifest.shards), manifest.size
        skips = manifest.skipped, manifest.origin.get("left_out", 0)
        return cls(path, manifest.origin["split"], status, *counts, *skips, **more)


@dataclass(frozen=True)
class PackResult:
    kind: str  # of the source
    datasets: list[PackedDataset]  # one for each split
    workers: int  # Ray's; 0 if it did not run
    seconds: float

    @property
    def samples(self) -> int:
        return sum(dataset.samples for dataset in self.datasets)

    @property
    def skipped(self) -> int:
        return sum(dataset.skipped for dataset in self.datasets)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        summed = ("samples", "shards", "bytes", "skipped", "left_out")
        totals = {name: sum(getattr(each, name) for each in self.datasets) for name in summed}
        return {**totals, **dataclasses.asdict(self)}
