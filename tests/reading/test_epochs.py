"""Epochs, restarts and resuming."""

import itertools
import json
import pickle
import warnings

import pytest
from support.pictures import write_dataset

from shardkit import RandomResizedCrop, Reader, ShardkitError, ShardkitWarning, UsageError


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
    reader.set_epoch(1)
    assert contents(reader) == second != contents(make())


def test_a_peek_loses_nothing_and_a_new_iterator_ends_the_old(make):
    reader = make()
    old = iter(reader)
    next(old)
    new = iter(reader)
    assert list(old) == []
    assert contents(new) == contents(make())


@pytest.mark.parametrize(("steps", "quiet_passes"), [(3, 1), (1, 2)])
def test_breaking_early_without_set_epoch_is_warned_of(make, steps, quiet_passes):
    reader = make()
    for _ in range(quiet_passes):
        list(itertools.islice(reader, steps))
    with pytest.warns(ShardkitWarning, match="set_epoch"):
        iter(reader)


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
        (2, 7, 10**8, 1),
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


def test_unshuffled_data_is_warned_of_unless_the_window_holds_it(make, tmp_path):
    write_dataset(tmp_path, [40], shuffled=False)
    Reader(tmp_path, 4, shuffle=True)
    Reader(tmp_path, 4, buffer_bytes=50_000)
    with pytest.warns(ShardkitWarning, match="not shuffled when it was packed"):
        Reader(tmp_path, 4, shuffle=True, buffer_bytes=50_000)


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
    with Reader(uneven, 10, shuffle=True) as reader:
        reader.set_epoch(3)
        whole = [batch.indices.tolist() for batch in reader]
        for step in (4, 0):
            reader.set_epoch(3, step=step)
            reader.set_epoch(3)
            assert [batch.indices.tolist() for batch in reader] == whole[step:]
        with pytest.raises(UsageError, match="less than the epoch's 11 steps"):
            reader.set_epoch(3, step=11)
