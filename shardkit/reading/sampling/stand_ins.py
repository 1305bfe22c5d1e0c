"""What trainers find in the place of a sampler that a reader does not have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from shardkit.errors import UsageError


@dataclass
class EpochSetter:
    """Answers `loader.sampler.set_epoch(epoch)`, as Lightning and many scripts call it."""

    set_epoch: Callable[[int], None]


@dataclass
class NoBatchSampler:
    """Lightning expects a `batch_sampler` of whatever has a `sampler`, and tells the epoch to the
    `sampler` within it too. So it reaches a reader whose own sampler has no `set_epoch`."""

    sampler: EpochSetter

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "A Reader cannot be rebuilt as a DataLoader, as `skip_first_batches` does. To resume, "
            "load its state_dict(), or call reader.set_epoch(epoch, step=batches_done)."
        )

    __len__ = __iter__

    def __bool__(self) -> bool:
        return False
