"""What torch.distributed knows, if the program has started it. Nothing here imports torch."""

import sys
from typing import Any

from shardkit.errors import UsageError

Members = tuple[int, ...]  # ranks in the default process group


def distributed() -> Any:
    """The module, while there is a process group, and else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def stores_by_group() -> dict[Any, Any]:
    """Of every group that this process is in. torch has no public list of them."""
    groups = distributed().distributed_c10d._world.pg_map
    return {group: store for group, (_, store) in list(groups.items())}


def members_of(group: Any) -> Members:
    """Of a ProcessGroup or a DeviceMesh, in the order of their ranks within it."""
    dist = distributed()
    if not dist:
        raise UsageError("`group` needs torch.distributed, which is not running.")
    if isinstance(group, dist.device_mesh.DeviceMesh):
        return tuple(group.mesh.flatten().tolist()) if group.get_coordinate() else ()
    if isinstance(group, dist.ProcessGroup):
        try:
            return tuple(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):
            raise UsageError("`group` has been destroyed.") from None
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return ()
    raise UsageError(
        f'`group` must be a ProcessGroup or a DeviceMesh, such as mesh["dp"], not {group!r}.'
    )
