"""Epochs, restarts and resuming."""

import itertools
import json
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.pictures import write_dataset

from shardkit import Dataset, RandomResizedCrop, Reader, ShardkitError, ShardkitWarning, UsageError


@pytest.fixture
def make(uneven):
    def make(batch_size=16, **options):
        defaults = {
            "shuffle": True,
            "seed": 0,
            "crop": RandomResizedCrop(8, flip=True),
            "buffer_bytes": 150_000,
        }
        return Reader(uneven, batch_size, **defaults | options)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardkitWarning)
        yield make


def contents(batches):
    return [(batch.indices.tolist(), batch.images.tobytes()) for batch in batches]


def resumed(reader, state):
    reader.load_state_dict(json.loads(json.dumps(state)))
    return reader


def test_the_epoch_advances_with_its_last_batch(make):
    reader = make()
    assert [reader.epoch for _ in reader] == [0] * 6 + [1]
    second = contents(itertools.islice(reader, len(reader)))  # never sees StopIteration
    assert reader.epoch == 2
    other = make()
    other.set_epoch(1)
    assert contents(other) == second != contents(make())


def test_an_epoch_that_comes_again_has_its_order_and_fresh_draws(make):
    reader, passes = make(), []
    for _ in range(3):
        reader.set_epoch(0)
        passes.append(contents(reader))
    for orders, pixels in (zip(*batches, strict=True) for batches in zip(*passes, strict=True)):
        assert orders[0] == orders[1] == orders[2] and len(set(pixels)) == 3


def test_a_look_that_is_kept_changes_neither_epochs_nor_checkpoints(make):
    reader, plain = make(), make()
    next(kept := iter(reader))
    for _ in range(3):
        for ours, theirs in zip(reader, plain, strict=True):
            assert contents([ours]) == contents([theirs])
            assert reader.state_dict() == plain.state_dict()
    assert len(list(kept)) == 6 and reader.state_dict() == plain.state_dict()


def test_looks_at_every_step_leave_the_loop_alone(make):
    reader, plain = make(), make()
    for _ in range(2):
        for ours, theirs in zip(reader, plain, strict=True):
            next(iter(reader)), next(iter(reader))
            assert contents([ours]) == contents([theirs])


def test_looks_do_not_move_an_iterator_that_a_trainer_made_early(make):
    reader = make()
    early = iter(reader)
    next(iter(reader)), next(iter(reader))
    assert contents(early) == contents(make())


@pytest.mark.parametrize(("lengths", "epoch"), [([1], 0), ([1, 1], 1), ([3], 1), ([2, 1, 2], 2)])
def test_breaking_off_leads_to_a_new_epoch(make, lengths, epoch):
    reader, plain = make(), make()
    for steps in lengths:
        list(itertools.islice(reader, steps))
    plain.set_epoch(epoch)
    assert contents(reader) == contents(plain)


def test_a_prefetcher_that_outlives_the_last_one_takes_over(make):
    reader, orders = make(), set()
    for _ in range(3):
        new = iter(reader)
        first = next(new)
        batches = new  # and the old iterator goes only now
        orders.add(str(contents([first, next(batches), next(batches)])))
    state = reader.state_dict()
    assert len(orders) == 3 and state["epoch"] == 2
    assert contents(resumed(make(), state)) == contents(batches)


def test_a_loop_that_was_left_open_is_pointed_out_and_set_epoch_overrules_it(make):
    reader = make()
    next(kept := iter(reader)), next(kept)
    assert contents(reader) != contents(reader)
    with pytest.warns(ShardkitWarning, match="open iterator in epoch 0"):
        reader.state_dict()
    reader.set_epoch(0)
    assert [b.indices.tolist() for b in reader] == [b.indices.tolist() for b in make()]
    assert reader.state_dict()["epoch"] == 1


def test_iterators_on_two_threads(make):
    reader = make()
    next(loop := iter(reader)), next(loop)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(list, reader)
        assert contents(loop) == contents(make())[2:]
    assert sorted(i for batch in beside.result() for i in batch.indices) == list(range(103))


def test_steps_go_on_across_epochs_from_the_readers_position(make):
    reader, plain = make(), make()
    whole = [batch for _ in range(4) for batch in contents(plain)]
    assert contents([b for count in (1, 1, 0, 10) for b in reader.steps(count)]) == whole[:12]
    assert contents(resumed(make(), reader.state_dict()).steps(5)) == whole[12:17]
    assert contents(reader) == whole[12:14]
    list(itertools.islice(reader, 2))
    assert contents(itertools.islice(reader.steps(None), 9)) == whole[16:25]


def test_a_loaded_state_ends_a_loop_and_moves_steps(make):
    reader, whole = make(), contents(make())
    start = reader.state_dict()
    assert len([reader.load_state_dict(start) for _ in reader]) == 1
    seen = []
    for batch in reader.steps(5):
        seen.append(batch)
        if len(seen) == 3:
            reader.load_state_dict(start)
    assert contents(seen) == whole[:3] + whole[:2]


def test_the_default_seed_follows_torch_and_is_kept_in_the_state(make):
    import torch

    def first(seed):
        torch.manual_seed(seed)
        return contents(make(seed=None).steps(1))

    assert first(1) == first(1) != first(2)
    reader = make(seed=None)
    list(reader.steps(3))
    state = reader.state_dict()
    for seed in None, state["seed"]:
        assert contents(resumed(make(seed=seed), state)) == contents(resumed(reader, state))
    with pytest.raises(UsageError, match="drew a seed"):
        make(seed=None).set_epoch(1, step=2)


def test_without_torch_the_default_seed_follows_numpy(make, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    seeds = [np.random.seed(each) or make(seed=None).state_dict()["seed"] for each in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_ranks_without_a_seed_take_one_from_the_dataset(uneven):
    def seeds(dataset):
        return {Reader(dataset, 4, rank=r, world_size=2).state_dict()["seed"] for r in range(2)}

    whole = Dataset(uneven)
    assert len(seeds(whole)) == 1 and seeds(whole) != seeds(whole.select(slice(50)))


def test_the_dataset_can_be_set_between_epochs(make, uneven):
    def epoch(reader, number):
        reader.dataset = Dataset(uneven).weighted(np.arange(103) % (number + 2))
        return contents(reader)

    reader = make(fields="txt")
    assert len(epoch(reader, 0)) == len(reader) == 4
    again = resumed(make(), reader.state_dict())  # whose weights are not known any more
    second = epoch(reader, 1)
    assert epoch(again, 1) == second
    counts = np.bincount([number for numbers, _ in second for number in numbers], minlength=103)
    assert counts.tolist() == [number % 3 for number in range(103)]
    for _ in zip(range(2), reader, strict=False):
        with pytest.raises(UsageError, match="`dataset` can be set between epochs"):
            reader.dataset = uneven
    with pytest.raises(UsageError, match="other weights"):
        make().load_state_dict(reader.state_dict())
    reader.dataset = uneven
    assert reader.epoch == 3 and len(list(reader)) == 7


def test_an_old_iterator_cannot_go_on_in_another_dataset(make, uneven):
    reader = make()
    next(old := iter(reader))
    reader.set_epoch(1)
    reader.dataset = Dataset(uneven).select(slice(50))
    with pytest.raises(UsageError, match="cannot finish its epoch"):
        next(old)


def test_each_repr_is_one_useful_line(make, uneven):
    reader = make(fields="txt", device="cpu")
    (batch,) = reader.steps(1)
    dataset = f"Dataset({str(uneven)!r}, samples=103, classes=10, fields=['jpg', 'cls', 'txt'])"
    assert repr(reader.dataset) == dataset
    assert (
        repr(reader) == f"Reader({dataset}, batch_size=16, shuffle=True, seed=0, epoch=0, step=1)"
    )
    assert repr(batch) == (
        "Batch(images=uint8[16, 3, 8, 8], labels=int64[16], fields={'txt': [bytes, ... 16 in all]})"
    )


def test_breaking_early_with_set_epoch_sees_new_samples(make):
    reader, seen = make(), set()
    for epoch in range(3):
        reader.set_epoch(epoch)
        seen.add(str(contents(itertools.islice(reader, 2))))
    assert len(seen) == 3


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"shuffle": False}, {"rank": 1, "world_size": 2}]
)
def test_resuming_at_every_step_gives_identical_batches(make, options):
    reader = make(**options)
    steps = [(contents([batch]), reader.state_dict()) for _ in range(3) for batch in reader]
    unbroken = [batch for (batch,), _ in steps]
    for done, (_, state) in enumerate(steps[: 2 * len(reader)], 1):
        with resumed(make(**options), state) as again:
            rest = [b for _ in range(again.epoch, 3) for b in contents(again)]
        assert rest == unbroken[done:]


def test_resuming_twice_in_one_epoch(make):
    state, batches = make().state_dict(), []
    for steps in (2, 3, None):
        reader = resumed(make(), state)
        batches += contents(itertools.islice(reader, steps))
        state = reader.state_dict()
    assert batches == contents(make())


def test_a_loaded_position_survives_set_epoch_and_a_peek(make):
    first = make()
    list(itertools.islice(first, 3))
    reader = resumed(make(), first.state_dict())
    reader.set_epoch(0)
    next(iter(reader))
    assert contents(reader) == contents(make())[3:]
    assert len(reader) == len(list(reader)) == 7


def test_other_worlds_batches_and_buffers_get_each_remaining_sample_once(make):
    state, seen = make().state_dict(), []
    for world_size, batch_size, buffer_bytes, steps in [
        (3, 4, 150_000, 2),
        (2, 7, 10**8, 2),
        (2, 7, 40_000, 2),
        (5, 3, 150_000, None),
    ]:
        options = {"world_size": world_size, "buffer_bytes": buffer_bytes}
        ranks = [resumed(make(batch_size, rank=r, **options), state) for r in range(world_size)]
        seen += [i for r in ranks for batch in itertools.islice(r, steps) for i in batch.indices]
        state = ranks[0].state_dict()
        assert all(reader.state_dict() == state for reader in ranks)
    assert sorted(seen) == list(range(103))
    assert (state["epoch"], state["history"]) == (1, [])


def test_resuming_reads_no_more_than_the_rest_and_one_buffer(make, uneven):
    first = make(1, buffer_bytes=40_000)
    list(itertools.islice(first, 80))
    reader = resumed(make(1, buffer_bytes=40_000), first.state_dict())
    next(iter(reader))
    assert 0 < reader.stats()["read_bytes"] <= 3 * 20_000  # two slots, and one filled again


@pytest.mark.parametrize("change", [{"seed": 1}, {"shuffle": False}, {"drop_last": True}])
def test_a_state_from_other_settings_is_refused_by_name(make, change):
    with pytest.raises(UsageError, match=f"saved with {next(iter(change))}="):
        make(**change).load_state_dict(make().state_dict())


def test_a_state_follows_the_dataset_not_its_path(make, copy, tmp_path):
    state = {**make().state_dict(), "epoch": 4}
    assert resumed(Reader(copy, 4, shuffle=True), state).epoch == 4
    other = Reader(write_dataset(tmp_path / "other", [103]), 4, shuffle=True)
    with pytest.raises(UsageError, match="saved with dataset="):
        other.load_state_dict(state)


def test_ranks_without_samples_get_empty_batches(tmp_path):
    reader = Reader(write_dataset(tmp_path, [2], size=(8, 8)), 4, rank=2, world_size=3)
    assert [images.shape for _ in range(3) for images, _ in reader] == [(0, 3, 8, 8)] * 3


def test_an_epoch_too_small_for_one_step_is_warned_of(make):
    with pytest.warns(ShardkitWarning, match="every epoch is empty"):
        reader = make(200, drop_last=True)
    assert (len(reader), list(reader), reader.epoch) == (0, [], 1)
    with pytest.raises(UsageError, match="no batches in an epoch"):
        next(reader.steps(None))


def test_unshuffled_data_whose_labels_are_mixed_is_not_warned_of(make, tmp_path):
    write_dataset(tmp_path, [160], shuffled=False)
    reader = Reader(tmp_path, 4, shuffle=True, buffer_bytes=50_000)
    assert list(reader) and not reader.stats()["seeks_per_s"]


def test_a_running_reader_pickles(make):
    reader = make()
    list(reader)
    assert contents(pickle.loads(pickle.dumps(reader))) == contents(reader)


def test_a_closed_reader_says_so_rather_than_ending_the_epoch(make):
    with make() as reader:
        batches = iter(reader)
        next(batches)
    for use in (lambda: next(batches), lambda: iter(reader)):
        with pytest.raises(ShardkitError, match="closed"):
            use()


def test_a_checkpoint_after_a_peek_and_set_epoch_loses_nothing(make):
    reader = make()
    next(iter(reader))
    reader.set_epoch(0)
    assert contents(resumed(make(), reader.state_dict())) == contents(make())


def test_naming_the_current_epoch_does_not_disturb_a_pass(make):
    reader = make()
    assert [reader.set_epoch(reader.epoch) for _ in reader] == [None] * 7


def test_an_iterator_that_has_not_begun_follows_a_loaded_state(make):
    first, reader = make(), make()
    list(itertools.islice(first, 3))
    batches = iter(reader)
    reader.load_state_dict(first.state_dict())
    assert contents(batches) == contents(make())[3:]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_holds_a_state_from_mid_epoch(make, tmp_path):
    from torch.distributed import checkpoint

    first, second = make(), make()
    list(itertools.islice(first, 3))
    checkpoint.save({"reader": first}, checkpoint_id=tmp_path)
    checkpoint.load({"reader": second}, checkpoint_id=tmp_path)
    assert contents(second) == contents(make())[3:]


def test_going_to_a_step(uneven):
    with Reader(uneven, 10, shuffle=True, seed=0) as reader:
        reader.set_epoch(3)
        whole = [batch.indices.tolist() for batch in reader]
        for step in (4, 0):
            reader.set_epoch(3, step=step)
            reader.set_epoch(3)
            assert [batch.indices.tolist() for batch in reader] == whole[step:]
        with pytest.raises(UsageError, match="less than the epoch's 11 steps"):
            reader.set_epoch(3, step=11)
