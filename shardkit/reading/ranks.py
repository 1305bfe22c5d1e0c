"""Which rank this process is, and its share of the machine. Ranks never talk to each other."""

import os
import sys

from shardkit.errors import UsageError
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.storage.machine import memory_for_cache, usable_cores

_USUAL_RANKS_PER_MACHINE = 8
_CACHE_HEADROOM = 0.8  # a dataset that only just fits is evicted a moment before each reuse


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what the caller left out: from torch.distributed, else the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = _detect()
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


def local_rank() -> int | None:
    return _variable("LOCAL_RANK")


def share_of_cores(world_size: int) -> int:
    per_task = _variable("SLURM_CPUS_PER_TASK")
    if per_task and _variable("SLURM_STEP_NUM_TASKS") == world_size:
        return min(per_task, usable_cores())  # srun has already divided the machine
    return max(usable_cores() // _ranks_here(world_size), 1)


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
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    return None if rank is None or world_size is None else (rank, world_size)


def _ranks_here(world_size: int) -> int:
    told = _variable("LOCAL_WORLD_SIZE") or _variable("OMPI_COMM_WORLD_LOCAL_SIZE")
    if told:
        return told
    torch = sys.modules.get("torch")
    devices = torch.cuda.device_count() if torch and world_size > 1 else 0
    return min(world_size, devices if devices > 1 else _USUAL_RANKS_PER_MACHINE)


def _variable(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(
            f"The environment variable {name} must be a number, not {text!r}."
        ) from None
