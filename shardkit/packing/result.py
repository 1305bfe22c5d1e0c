"""What a pack returns."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shardkit.format.manifest import Manifest
from shardkit.packing.destination import Destination
from shardkit.packing.preview import PackPreview


@dataclass(frozen=True)
class PackedDataset:
    """What became of one split."""

    path: str
    split: str  # "" for a source without splits
    status: str  # "packed", "already packed", "appended", "nothing new", "repaired" or "sound"
    samples: int
    classes: int
    shards: int
    bytes: int
    skipped: int  # every line of skipped.jsonl
    left_out: int  # those of them that were left out for their extension
    resumed: int = 0  # samples that an earlier attempt had finished
    repaired: tuple[str, ...] = ()  # the files that were rebuilt
    added: int = 0  # by an append
    changed: tuple[str, ...] = ()  # keys that an append found with other content, and left alone


def report(dest: Destination, manifest: Manifest, status: str, **more: Any) -> PackedDataset:
    split = manifest.origin["split"]
    counts = manifest.samples, len(manifest.classes), len(manifest.shards), manifest.size
    skips = manifest.skipped, manifest.origin.get("left_out", 0)
    return PackedDataset(dest.folder.child(split).location, split, status, *counts, *skips, **more)


@dataclass(frozen=True)
class PackResult:
    """What `pack` made or found.

    Example:
        result = shardkit.pack("photos", "out")
        print(result.samples, [dataset.path for dataset in result.datasets])
    """

    kind: str  # of the source
    datasets: list[PackedDataset]  # one for each split
    workers: int  # Ray's; 0 if it did not run
    seconds: float
    preview: PackPreview | None = None  # of a dry run, which has no `datasets`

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
        whole = {**totals, **dataclasses.asdict(self)}
        preview = whole.pop("preview")
        return {"dry_run": True, **preview} if preview else whole
