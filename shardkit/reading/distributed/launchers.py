"""What `mpirun`, `srun` and `torchrun` tell a process, and what they had to share out."""

import contextlib
import os
import re
from dataclasses import dataclass

import psutil

from shardkit.errors import UsageError

# The variables for the rank, the number of ranks, and that number on this machine. An allocation
# sets Slurm's too, but for the step's, and `mpirun` may run inside one.
_LAUNCHERS = [
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
]


@dataclass(frozen=True)
class Launch:
    """Processes that were started together. They need not be the ranks of one training run."""

    command: str
    rank_variable: str
    rank: int
    size: int
    size_here: int | None


def find_launch() -> Launch | None:
    for command, rank_name, size_name, here_name in _LAUNCHERS:
        rank, size = variable(rank_name), variable(size_name)
        if rank is not None and size is not None:
            # Slurm lists all machines, as in "4(x2),3". The fullest gives the smallest share.
            counts = re.findall(r"(?:^|,)(\d+)", os.environ.get(here_name, ""))
            return Launch(command, rank_name, rank, size, max(map(int, counts), default=None))
    return None


def launcher_pid(rank_variable: str) -> int:
    """The nearest of this process and its ancestors that did not start with a rank."""
    process = psutil.Process()
    with contextlib.suppress(psutil.Error):  # as for Slurm's daemon, which is root's
        while rank_variable in process.environ() and (parent := process.parent()):
            process = parent
    return int(process.pid)


def variable(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(
            f"The environment variable {name} must be a number, not {text!r}."
        ) from None
