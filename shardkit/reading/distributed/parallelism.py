"""Signs that several processes hold one model between them, and so need the same batches.

They do not say which model a reader feeds, so they are grounds to ask for `group`, not to guess it.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardkit.reading.distributed.groups import Members, distributed, stores_by_group
from shardkit.reading.distributed.heap import instances, lasting_instances
from shardkit.reading.distributed.launchers import variable

# The first of these words in a dimension's name tells its use: "dp_shard_cp" is FSDP's.
_USES = re.compile(
    r"(?<![a-z])(?:(?P<data>d?dp|[eh]?f?sdp|data|batch|rep|replica[a-z]*|shard[a-z]*|world)"
    r"|(?P<model>[tcpsm]p|tensor|context|pipe|pipeline|sequence|model))(?![a-z])"
)
_UNNAMED = re.compile(r"dim_\d+")
_MEGATRON = (
    "TENSOR_MODEL_PARALLEL_GROUP",
    "PIPELINE_MODEL_PARALLEL_GROUP",
    "CONTEXT_PARALLEL_GROUP",
)


class _Dimension(NamedTuple):
    """The line through this process, in a device mesh or in Megatron's grid."""

    name: str
    members: Members

    @property
    def use(self) -> str | None:
        found = _USES.search(self.name.lower())
        return found.lastgroup if found else None


def peer_groups() -> set[Members]:
    """Those in which this process holds a part of a model."""
    return {each.members for each in _dimensions() if each.use == "model" and each.members[1:]}


def sign_of_split_model() -> str | None:
    return _in_accelerate() or _in_deepspeed() or _in_meshes()


def _in_accelerate() -> str | None:
    """Its sequence parallelism makes no mesh."""
    state = sys.modules.get("accelerate.state")
    started = state.AcceleratorState() if state and state.is_initialized() else None
    config = getattr(started, "parallelism_config", None)  # older versions have none
    is_asked_for = os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true"
    for name in ("tp_size", "cp_size", "sp_size"):
        asked = is_asked_for and variable(f"PARALLELISM_CONFIG_{name.upper()}")
        if (size := getattr(config, name, asked or 1)) > 1:
            return f"Accelerate has {name}={size}"
    return None


def _in_deepspeed() -> str | None:
    grid = getattr(sys.modules.get("deepspeed.utils.groups"), "mpu", None)
    size, dist = getattr(grid, "get_data_parallel_world_size", None), distributed()
    if size and dist and size() < dist.get_world_size():
        return "DeepSpeed splits the model"
    return None


def _in_meshes() -> str | None:
    dimensions = _dimensions()
    wide = [each for each in dimensions if each.members[1:]]
    for each in wide:
        if each.use != "data" and not _UNNAMED.fullmatch(each.name):
            return f"The ranks have a parallel dimension {each.name!r} of size {len(each.members)}"
    for each in dimensions:
        if each.use == "data" and not wide:  # a dropped mesh, whose other dimension left no trace
            return f"A device mesh has only one rank along {each.name!r}"
    unnamed = [len(each.members) for each in dimensions if _UNNAMED.fullmatch(each.name)]
    return _in_models(has_grid=min(unnamed) < distributed().get_world_size()) if unnamed else None


def _in_models(has_grid: bool) -> str | None:
    """A mesh without names may be FSDP's or tensor parallelism's, and only the model tells."""
    nn, fsdp = sys.modules["torch.nn"], sys.modules.get("torch.distributed.fsdp")
    sharded = fsdp.FSDPModule.__subclasses__() if fsdp and hasattr(fsdp, "FSDPModule") else []
    if any(issubclass(each, nn.Module) for each in sharded):
        return None
    tensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if tensor and any(isinstance(each, nn.Parameter) for each in instances(tensor)):
        return "A model's parameters are spread over a device mesh, and not by FSDP"
    if has_grid and not (fsdp and instances(fsdp.FullyShardedDataParallel)):
        return "A device mesh has several dimensions without names"
    return None


def _dimensions() -> list[_Dimension]:
    dist = distributed()
    if not dist or dist.get_world_size() == 1:
        return []
    # A mesh's groups outlive it. But a dimension that spans all ranks gets no group of its own.
    meshes = lasting_instances(dist.device_mesh.DeviceMesh)
    found = [dimension for mesh in meshes for dimension in _of_mesh(mesh)]
    for group in stores_by_group():
        name = group.group_desc
        if name in _MEGATRON or (name.startswith("mesh_") and name != "mesh_default"):
            members = tuple(dist.get_process_group_ranks(group))
            found.append(_Dimension(name.removeprefix("mesh_"), members))
    return found


def _of_mesh(mesh: Any) -> Iterator[_Dimension]:
    # It has no groups if this process is outside it, or if they have been destroyed.
    with contextlib.suppress(RuntimeError, LookupError, AttributeError):
        for number, group in enumerate(mesh.get_all_groups()):
            name = mesh.mesh_dim_names[number] if mesh.mesh_dim_names else f"dim_{number}"
            yield _Dimension(name, tuple(distributed().get_process_group_ranks(group)))
