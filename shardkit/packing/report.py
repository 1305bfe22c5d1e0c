"""What a pack tells its user: progress on standard error, and a result."""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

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


class Progress:
    def __init__(self, shown: bool | None) -> None:
        self._live = sys.stderr is not None and sys.stderr.isatty()
        self._shown = self._live if shown is None else shown

    def say(self, message: str) -> None:
        if self._shown:
            tqdm.write(message, sys.stderr)

    def bar(self, label: str, total: int | None, unit: str, done: int = 0) -> tqdm:
        return tqdm(
            desc=label,
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "B",
            smoothing=0.05,  # work arrives in lumps
            mininterval=0.2 if self._live else 30,  # spare log files
            maxinterval=60,
            disable=not self._shown,
        )
