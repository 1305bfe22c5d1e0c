"""`group`, and the ways in which a model may be split."""

import contextlib
import gc
import logging
import os
import pickle
import sys
import types

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from support.on_ranks.launch import SIZE, gather, launch, reader
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from shardkit import RandomResizedCrop, UsageError

CROP = RandomResizedCrop(8)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def divides(batches, shares=(0, 1, 2, 3)):
    """Ranks with the same share get the same pixels, and the shares make up the dataset."""
    got = gather([(each.indices.tolist(), each.images.tolist()) for each in batches])
    assert all(got[rank] == got[shares.index(share)] for rank, share in enumerate(shares))
    seen = [i for share in {*shares} for numbers, _ in got[shares.index(share)] for i in numbers]
    assert sorted(seen) == list(range(103))


def refuses(made, cause):
    with pytest.raises(UsageError, match=f"{cause}.* `group`"):
        iter(made)


def cropped(**options):
    return reader(crop=CROP, **options)


def two_by_two(rank):
    torch.manual_seed(rank)
    made_before = cropped()
    begun_before = iter(cropped())
    mesh = mesh_of(dp=2, tp=2)
    refuses(made_before, "'tp' of size 2")
    with pytest.raises(UsageError, match="`group`"):
        list(begun_before)
    divides(cropped(group=mesh["dp"]), (0, 0, 1, 1))
    divides(cropped(group=mesh.get_group("dp")), (0, 0, 1, 1))
    divides(pickle.loads(pickle.dumps(cropped(group=mesh["dp"]))), (0, 0, 1, 1))
    divides(pickle.loads(gather(pickle.dumps(cropped(group=dist.group.WORLD)))[0]))
    divides(cropped(rank=rank // 2, world_size=2), (0, 0, 1, 1))
    divides(cropped(group=mesh["dp"], rank=rank // 2, world_size=2), (0, 0, 1, 1))
    del mesh
    gc.collect()
    refuses(cropped(), "'tp' of size 2")


def a_slice_of_two_dimensions(rank):
    mesh = mesh_of(replicate=2, shard=1, tp=2)
    divides(cropped(group=mesh["replicate", "shard"]), (0, 0, 1, 1))
    mesh = mesh_of(tp=1, replicate=2, shard=2)
    divides(cropped(group=mesh["replicate", "shard"]))


def all_ranks_are_peers(rank):
    torch.manual_seed(rank)
    mesh = mesh_of(tp=4)
    refuses(cropped(), "'tp' of size 4")
    divides(cropped(rank=0, world_size=1), (0,) * 4)
    divides(cropped(world_size=1), (0,) * 4)
    mesh = mesh_of(dp=1, tp=4)
    alone = cropped(group=mesh["dp"])
    del mesh
    gc.collect()
    refuses(cropped(), "only one rank along 'dp'")
    divides(alone, (0,) * 4)


def wrong_groups(rank):
    first_two, part = dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1])
    for group in (first_two, part):
        if rank < 2:
            assert len(reader(1, group=group)) == 52
        else:
            with pytest.raises(UsageError, match=f"Rank {rank} is not in `group`"):
                reader(group=group)
    for options in ({"rank": (rank + 1) % SIZE}, {"world_size": 2}):
        with pytest.raises(UsageError, match="Pass `group` alone"):
            reader(group=dist.group.WORLD, **options)
    with pytest.raises(UsageError, match="must be a ProcessGroup or a DeviceMesh"):
        reader(group=[0, 1])
    with pytest.raises(UsageError, match="needs `world_size` too"):
        reader(rank=0)
    dist.destroy_process_group(gone := dist.new_group())
    with pytest.raises(UsageError, match="has been destroyed"):
        reader(group=gone)


def data_parallel_needs_no_argument(rank):
    kept = [dist.new_group(backend="gloo"), dist.new_subgroups(2)]  # as for SyncBatchNorm
    kept.append(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
    kept += [mesh_of(dp=4, tp=1), mesh_of(replicate=2, shard=2), mesh_of(replicate=1, fsdp=4)]
    kept.append(init_device_mesh("cpu", (4,)))
    kept.append(accelerate.ParallelismConfig(2, 2).build_device_mesh("cpu"))
    divides(cropped())


def names_that_tell_nothing(rank):
    mesh = mesh_of(rows=2, columns=2)
    refuses(cropped(), "'(rows|columns)' of size 2")
    divides(cropped(group=mesh))


def megatron(rank):
    """Its groups, as it describes them."""
    dist.new_subgroups(1, group_desc="PIPELINE_MODEL_PARALLEL_GROUP")
    divides(cropped())
    dist.new_subgroups(2, group_desc="TENSOR_MODEL_PARALLEL_GROUP")
    refuses(cropped(), "TENSOR_MODEL_PARALLEL_GROUP")


def deepspeed(rank):
    """A stand-in for its module."""
    grid = types.SimpleNamespace(get_data_parallel_world_size=lambda: 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed.utils.groups", types.SimpleNamespace(mpu=grid))
        divides(cropped())
        grid.get_data_parallel_world_size = lambda: 2
        refuses(cropped(), "DeepSpeed")


def as_under_torchrun(patch, rank):
    patch.setattr(os, "environ", os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
    os.environ |= {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "test"}
    os.environ |= {"GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ |= {"OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def accelerator(rank, **sizes):
    config = accelerate.ParallelismConfig(**sizes)
    with pytest.MonkeyPatch.context() as patch:
        as_under_torchrun(patch, rank)
        patch.setattr(config, "_validate_accelerator", lambda _: None)  # it wants GPUs
        try:
            yield accelerate.Accelerator(cpu=True, parallelism_config=config)
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def accelerates_config(rank):
    with accelerator(rank, dp_shard_size=2, tp_size=2) as made:
        refuses(cropped(), "Accelerate has tp_size=2")
        divides(cropped(group=made.torch_device_mesh["dp_shard"]), (0, 0, 1, 1))


def accelerates_context_parallelism(rank):
    mesh = accelerate.ParallelismConfig(dp_shard_size=2, cp_size=2).build_device_mesh("cpu")
    refuses(cropped(), "'cp' of size 2")
    divides(cropped(group=mesh["dp_shard"]), (0, 0, 1, 1))


def accelerates_sequence_parallelism(rank):
    with accelerator(rank, dp_replicate_size=2, sp_size=2):
        refuses(cropped(), "Accelerate has sp_size=2")
    with accelerator(rank, dp_replicate_size=2, dp_shard_size=2) as made:
        divides(cropped())
        del made.state.parallelism_config  # as in older versions
        divides(cropped())


def fabric(rank):
    strategy = FabricModelParallel(lambda model, _: model, 2, 2)
    with pytest.MonkeyPatch.context() as patch:
        as_under_torchrun(patch, rank)
        lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy).launch()
        refuses(cropped(), "'tensor_parallel' of size 2")
        divides(cropped(group=strategy.device_mesh["data_parallel"]), (0, 0, 1, 1))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def configure_model(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return cropped(group=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.seen.append(batch)
        return self.layer(torch.ones(1)).sum()


def lightnings_trainer(rank):
    def fit(*loaders):
        strategy, module = ModelParallelStrategy(2, 2), Module()
        options = {"accelerator": "cpu", "devices": 4, "max_epochs": 1, "barebones": True}
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        lightning.Trainer(strategy=strategy, **options).fit(module, *loaders)
        return module.seen

    with pytest.MonkeyPatch.context() as patch:
        as_under_torchrun(patch, rank)
        with pytest.raises(UsageError, match=r"'tensor_parallel' of size 2.* `group`"):
            fit(cropped())
        divides(fit(), (0, 0, 1, 1))


def without_names_the_model_tells(rank):
    """Last, as torch's caches keep these meshes and classes."""
    grid = init_device_mesh("cpu", (2, 2))
    refuses(cropped(), "several dimensions without names")
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_id": torch.device("cpu")}
    models = [FullyShardedDataParallel(torch.nn.Linear(4, 4), device_mesh=grid, **hybrid)]
    divides(cropped())
    line = init_device_mesh("cpu", (4,))
    models.append(parallelize_module(torch.nn.Linear(4, 4), line, ColwiseParallel()))
    refuses(cropped(), "not by FSDP")
    models[:] = [fully_shard(torch.nn.Linear(4, 4), mesh=line)]
    divides(cropped())


if __name__ == "__main__":
    launch(
        [
            two_by_two,
            a_slice_of_two_dimensions,
            all_ranks_are_peers,
            wrong_groups,
            data_parallel_needs_no_argument,
            names_that_tell_nothing,
            megatron,
            deepspeed,
            accelerates_sequence_parallelism,
            accelerates_config,
            accelerates_context_parallelism,
            fabric,
            lightnings_trainer,
            without_names_the_model_tells,
        ]
    )
