"""Where a reader meets code that was written for a DataLoader."""

import sys
import warnings

from shardkit.errors import ShardkitWarning, UsageError
from shardkit.reading.cursor import Cursor

NOT_A_DATASET = (
    "A Reader makes its own batches, in parallel, so it takes a DataLoader's place: loop over it, "
    "or hand it to your trainer. For a DataLoader, use shardkit.Dataset(path, transform=...)."
)


class Sampler:
    """Answers `loader.sampler.set_epoch(epoch)`, as Lightning and many scripts call it."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def set_epoch(self, epoch: int) -> None:
        if not (hasattr(epoch, "__index__") and epoch >= 0):
            raise UsageError(f"`epoch` must be a whole number of at least 0, not {epoch!r}.")
        self._cursor.set_epoch(int(epoch))


def check_dataloader_worker(shuffle: bool) -> None:
    """Each of a DataLoader's workers has its own copy of the reader, made anew every epoch."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker is None:
        return
    if worker.num_workers > 1:
        raise UsageError(
            f"Each of the DataLoader's {worker.num_workers} workers would deliver the same "
            f"samples. {NOT_A_DATASET}"
        )
    if shuffle:
        warnings.warn(
            "A DataLoader's worker reads from a copy of the Reader, so the original's epoch and "
            f"state do not advance, and epochs may repeat one order. {NOT_A_DATASET}",
            ShardkitWarning,
            stacklevel=3,
        )
