"""Accelerate on one process. test_two_ranks.py has two."""

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from training.accelerated import RIGHT, train

from shardkit import Reader, UsageError
from shardkit.reading.distributed import heap

pytestmark = pytest.mark.filterwarnings("ignore", "error::shardkit.ShardkitWarning")


@pytest.mark.parametrize("name", RIGHT)
def test_rates_and_updates_are_a_dataloaders(numbered, name):
    assert train(numbered, Reader, **RIGHT[name]) == train(numbered, DataLoader, **RIGHT[name])


def test_each_epoch_ends_with_an_update_whatever_runs_inside(numbered):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    reader, updates = Reader(numbered, 10), []
    before = accelerator.gradient_state.active_dataloader
    for _ in reader.steps(10):
        next(iter(reader)), list(Reader(numbered, 45))
        with accelerator.accumulate():
            updates.append(accelerator.sync_gradients)
    assert updates == [False, False, True, False, True] * 2
    assert accelerator.gradient_state.active_dataloader is before


def test_a_dataloaders_last_step_does_not_cut_what_a_reader_gathers(numbered):
    accelerator = Accelerator(cpu=True)
    for _ in accelerator.prepare(DataLoader(range(3), 2)):
        val = Reader(numbered, 10, device="cpu")
        found = [accelerator.gather_for_metrics(batch.indices) for batch in val]
        assert torch.cat(found).tolist() == [*range(45)]


def test_a_reader_inside_a_dataloader_that_has_no_length(numbered):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(2))

    accelerator = Accelerator(cpu=True)
    for _ in (loader := accelerator.prepare(DataLoader(Stream()))):
        assert len(list(Reader(numbered, 45))) == 1
        assert accelerator.gradient_state.active_dataloader is loader


def test_the_heap_is_walked_only_when_a_scheduler_comes_or_goes(monkeypatch):
    class Scheduler:
        pass

    walks, walk, kept, found = [], heap.instances, [], []
    monkeypatch.setattr(heap, "instances", lambda kind: walks.append(1) or walk(kind))
    for name in (None, None, "first", None, "second", None):
        if name:
            kept[:] = [Scheduler()]
            kept[0].name = name
        found += [each.name for each in heap.lasting_instances(Scheduler)]
    assert (found, len(walks)) == (["first", "first", "second", "second"], 3)


def test_skip_first_batches_names_what_works(numbered):
    reader = Reader(numbered, 10, shuffle=True, seed=0)
    whole = [batch.indices.tolist() for batch in reader]
    for use in (len, list):
        with pytest.raises(UsageError, match=r"set_epoch\(epoch, step="):
            use(Accelerator(cpu=True).skip_first_batches(reader, 2))
    reader.set_epoch(0, step=2)
    assert [batch.indices.tolist() for batch in reader] == whole[2:]
