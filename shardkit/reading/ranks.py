"""Which rank this process is, and its share of the machine. Ranks never talk to each other."""

import sys
import warnings
from dataclasses import dataclass

from shardkit.errors import ShardkitWarning, UsageError
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.reading.arguments import whole_number
from shardkit.reading.launchers import find_launch, launcher_pid, variable
from shardkit.storage.machine import memory_for_cache, usable_cores

_USUAL_RANKS_PER_MACHINE = 8
_CACHE_HEADROOM = 0.8  # a dataset that only just fits is evicted a moment before each reuse


@dataclass
class Ranks:
    """The caller's arguments."""

    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        if self.rank is not None:
            self.rank = whole_number("rank", self.rank, 0)
        if self.world_size is not None:
            self.world_size = whole_number("world_size", self.world_size)

    def find(self) -> tuple[int, int]:
        return find_rank(self.rank, self.world_size)

    def must_agree(self) -> bool:
        """Whether other processes need this one's seed: to divide the data, or to read the same."""
        _, processes = _detect() or (0, 1)
        return self.find()[1] > 1 or (self.rank is not None and processes > 1)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what the caller left out: from torch.distributed, else the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found, launch = _detect(), find_launch()
        if found is None and launch and launch.size == world_size:
            found = launch.rank, launch.size
        if found is None and world_size is not None:
            raise UsageError(f"world_size={world_size} needs `rank` too: none could be detected.")
        found_rank, found_size = found or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        raise UsageError(
            f"rank={rank} and world_size={world_size} do not fit: "
            f"0 <= rank < world_size <= {MAX_WORLD_SIZE} must hold."
        )
    return rank, world_size


def warn_if_undivided(world_size: int | None) -> None:
    """`mpirun` and `srun` also start separate runs, so only the caller can ask for shares."""
    if world_size is None and not _detect() and (launch := find_launch()) and launch.size > 1:
        warnings.warn(
            f"{launch.command} started {launch.size} processes, and every one reads the whole "
            f"dataset. To divide it among them, pass world_size={launch.size} or start "
            "torch.distributed first. If they are separate runs, pass world_size=1.",
            ShardkitWarning,
            stacklevel=3,
        )


def local_rank() -> int | None:
    return variable("LOCAL_RANK")


def share_of_cores(world_size: int) -> int:
    per_task = variable("SLURM_CPUS_PER_TASK")
    if per_task and variable("SLURM_STEP_NUM_TASKS") == world_size:
        return min(per_task, usable_cores())  # srun has already divided the machine
    # A rank that is bound to cores has been given its share: divide the launcher's, not its own.
    launch = find_launch()
    rank_variable = launch.rank_variable if launch and launch.size >= world_size else "LOCAL_RANK"
    own = usable_cores()
    to_share = max(usable_cores(pid=launcher_pid(rank_variable)), own)
    return max(min(to_share // _ranks_here(world_size), own), 1)


def fits_in_cache(dataset_bytes: int, world_size: int, buffer_bytes: int) -> bool:
    room = memory_for_cache()
    if room is None:
        return True
    buffers = _ranks_here(world_size) * min(buffer_bytes, 2 * dataset_bytes)
    return dataset_bytes <= _CACHE_HEADROOM * (room - buffers)


def _detect() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = variable("RANK"), variable("WORLD_SIZE")
    return None if rank is None or world_size is None else (rank, world_size)


def _ranks_here(world_size: int) -> int:
    told = variable("LOCAL_WORLD_SIZE") or variable("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not told and (launch := find_launch()) and launch.size >= world_size:
        told = launch.size_here
    if told:
        return told
    devices = 0
    if sys.modules.get("torch") and world_size > 1:
        from shardkit.imaging.cuda.gpu import count_devices

        devices = count_devices() or 0
    return min(world_size, devices if devices > 1 else _USUAL_RANKS_PER_MACHINE)
