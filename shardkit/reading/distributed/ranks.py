"""Which rank this process is, and its share of the machine."""

import sys
from typing import Any

from shardkit.errors import UsageError
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.reading.arguments import whole_number
from shardkit.reading.distributed.groups import Members, distributed, members_of
from shardkit.reading.distributed.launchers import find_launch, launcher_pid, variable
from shardkit.reading.distributed.parallelism import peer_groups, sign_of_split_model
from shardkit.storage.machine import memory_for_cache, usable_cores

_USUAL_RANKS_PER_MACHINE = 8
_CACHE_HEADROOM = 0.8  # a dataset that only just fits is evicted a moment before each reuse


class Ranks:
    """The caller's arguments. Of a group it keeps only the members, so that it can be pickled."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any = None) -> None:
        self.rank = None if rank is None else whole_number("rank", rank, 0)
        self.world_size = None if world_size is None else whole_number("world_size", world_size)
        self._members = None if group is None else members_of(group)
        self._must_agree = group is not None and _processes() > 1
        if self._members is not None:
            found = self.find()
            if self.rank not in (None, found[0]) or self.world_size not in (None, found[1]):
                raise UsageError(
                    f"In `group`, this process is rank {found[0]} of {found[1]}, which "
                    f"rank={rank} and world_size={world_size} contradict. Pass `group` alone."
                )
            self.rank, self.world_size = found

    def find(self) -> tuple[int, int]:
        """This process's rank among those that divide the data, and their number."""
        if self._members is None or not (dist := distributed()):
            return _fill_in(self.rank, self.world_size)
        if dist.get_rank() not in self._members:
            raise UsageError(
                f"Rank {dist.get_rank()} is not in `group`. Give each process the group in which "
                "it divides the data, or make no reader on this one."
            )
        return self._members.index(dist.get_rank()), len(self._members)

    def must_agree(self) -> bool:
        """Whether other processes need this one's seed: to divide the data, or to read the same.

        It stays true, as a state may be saved after the process group has ended.
        """
        if not self._must_agree:
            has_peers = _processes() > 1 and (self.rank is not None or bool(peer_groups()))
            self._must_agree = has_peers or self.find()[1] > 1
        return self._must_agree

    def circles(self) -> dict[Members, bool]:
        """The sets of processes that must read in step, and whether each needs the same batches."""
        if not (dist := distributed()):
            return {}
        (rank, size), everyone = self.find(), tuple(range(dist.get_world_size()))
        if (rank, size) == (dist.get_rank(), len(everyone)):
            return {everyone: False} if size > 1 else {}
        if self.rank is None or (size >= len(everyone) and self._members is None):
            return {}
        # A `rank` does not say with whom the data is divided, unless the others are peers.
        peers, members = peer_groups(), self._members or ()
        circles = {each: True for each in peers if len({*each} & {*members}) <= 1}
        if size > 1 and (members or peers):
            circles[members or everyone] = False
        return circles

    def check_launch(self) -> None:
        """`mpirun` and `srun` also start separate runs, so only the caller can ask for shares."""
        launch = find_launch() if self.world_size is None and not _detect() else None
        if launch and launch.size > 1:
            raise UsageError(
                f"{launch.command} started {launch.size} processes. To divide the dataset among "
                f"them, pass world_size={launch.size} or start torch.distributed first. If they "
                "are separate runs that each read all of it, pass world_size=1."
            )

    def check_model_is_whole(self) -> None:
        if self.world_size is None and _processes() > 1 and (sign := sign_of_split_model()):
            raise UsageError(
                f"{sign}, so some ranks may need the same batches. Pass the ranks that divide the "
                'data as `group`: group=mesh["dp"] for a mesh\'s data-parallel dimensions, or '
                "group=torch.distributed.group.WORLD for all. If every rank needs the same "
                "batches, pass rank=0 and world_size=1."
            )


def _fill_in(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What the caller left out comes from torch.distributed, else from the environment."""
    if world_size is None:
        if rank is not None and (rank or _processes() > 1):
            raise UsageError(
                f"rank={rank} needs `world_size` too: the number of ranks that divide the data. "
                "Or leave out both, or pass `group`."
            )
        rank, world_size = _detect() or (0, 1)
    elif rank is None:
        launch = find_launch()
        found = _detect() or (launch and (launch.rank, launch.size))
        rank, size = found if found and world_size > 1 else (0, 1)
        if size != world_size:
            raise UsageError(
                f"world_size={world_size} needs `rank` too, or pass `group`: the number of "
                f"processes that could be detected is {size}."
            )
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        raise UsageError(
            f"rank={rank} and world_size={world_size} do not fit: "
            f"0 <= rank < world_size <= {MAX_WORLD_SIZE} must hold."
        )
    return rank, world_size


def local_rank() -> int | None:
    return variable("LOCAL_RANK")


def share_of_cores(world_size: int) -> int:
    processes = _processes(world_size)
    per_task = variable("SLURM_CPUS_PER_TASK")
    if per_task and variable("SLURM_STEP_NUM_TASKS") == processes:
        return min(per_task, usable_cores())  # srun has already divided the machine
    # A rank that is bound to cores has been given its share: divide the launcher's, not its own.
    launch = find_launch()
    rank_variable = launch.rank_variable if launch and launch.size >= processes else "LOCAL_RANK"
    own = usable_cores()
    to_share = max(usable_cores(pid=launcher_pid(rank_variable)), own)
    return max(min(to_share // _ranks_here(processes), own), 1)


def fits_in_cache(dataset_bytes: int, world_size: int, buffer_bytes: int) -> bool:
    room = memory_for_cache()
    if room is None:
        return True
    buffers = _ranks_here(_processes(world_size)) * min(buffer_bytes, 2 * dataset_bytes)
    return dataset_bytes <= _CACHE_HEADROOM * (room - buffers)


def _detect() -> tuple[int, int] | None:
    if dist := distributed():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = variable("RANK"), variable("WORLD_SIZE")
    return None if rank is None or world_size is None else (rank, world_size)


def _processes(at_least: int = 1) -> int:
    """All of the run's, whether or not they divide the data among them."""
    _, size = _detect() or (0, 1)
    return max(size, at_least)


def _ranks_here(processes: int) -> int:
    told = variable("LOCAL_WORLD_SIZE") or variable("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not told and (launch := find_launch()) and launch.size >= processes:
        told = launch.size_here
    if told:
        return told
    devices = 0
    if sys.modules.get("torch") and processes > 1:
        from shardkit.imaging.cuda.gpu import count_devices

        devices = count_devices() or 0
    return min(processes, devices if devices > 1 else _USUAL_RANKS_PER_MACHINE)
