"""Ranks that disagree all get the error, and other ranks never do."""

import contextlib
import itertools
import multiprocessing
import pickle
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from support.on_ranks.launch import SIZE, gather, launch, reader, start_group
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

from shardkit import Dataset, UsageError


def train(batches, limit=None):
    for _ in itertools.islice(batches, limit):
        dist.all_reduce(torch.ones(1))


def all_stop(cause, batches):
    """At the same step, or the barrier would meet another rank's all-reduce."""
    with pytest.raises(UsageError, match=f"ranks disagree on {cause}"):
        train(batches)
    dist.barrier()


@contextlib.contextmanager
def in_turn(rank):
    """Each rank runs to the end before the next begins."""
    for _ in range(rank):
        dist.barrier()
    yield
    for _ in range(rank, SIZE):
        dist.barrier()


def settings(rank):
    odd, dataset = rank == 2, Dataset(sys.argv[1])
    for cause, options in [
        ("`seed`", {"seed": 42 + rank}),
        ("`seed`", {"seed": odd + 0, "batch_size": 26}),  # an epoch of one step
        ("`seed`", {"seed": odd + 0, "batch_size": 13}),
        ("`batch_size`", {"batch_size": 4 + 9 * odd}),
        ("`shuffle`", {"shuffle": odd}),
        ("`drop_last`", {"drop_last": odd}),
        ("`buffer_bytes`", {"buffer_bytes": (1 + odd) << 20}),
        ("the dataset:", {"dataset": dataset + dataset if odd else dataset}),
        ("the dataset's selection", {"dataset": dataset.select(range(odd, 100 + odd))}),
        ("the dataset's order", {"dataset": dataset.select([1 + odd, 2 - odd, 0, *range(3, 99)])}),
        ("the dataset's weights", {"dataset": dataset.weighted([1 + odd] + [1] * 102)}),
    ]:
        all_stop(cause, reader(**options))
    all_stop("`seed`", pickle.loads(pickle.dumps(reader(seed=rank))))


def a_long_epoch_with_a_progress_bar_on_one_rank(rank):
    made = reader(1, Dataset(sys.argv[1]).weighted([4] * 103), seed=rank)
    all_stop("`seed`", made if rank else tqdm(made, disable=True))


def positions(rank):
    made = reader()
    train(made.steps(3))
    state, made = made.state_dict(), reader()
    if rank == 0:
        made.load_state_dict(state)
    all_stop("the step: rank 0 has 3", made)
    made = reader()
    made.set_epoch(rank // 3)
    all_stop("the epoch", made)
    made = reader()
    if rank == 1:
        list(itertools.islice(made, 3))
    all_stop("the epoch", made)


def a_loop_that_breaks_off_on_one_rank(rank):
    made = reader()
    with pytest.raises(UsageError, match="whether the last loop broke off"):
        for epoch in range(2):
            for step, _ in enumerate(made):
                if epoch:
                    dist.barrier()
                elif step == 3 and rank == 0:
                    break


def a_few_steps_at_a_time(rank):
    made = reader(seed=rank)
    all_stop("`seed`", (batch for _ in range(7) for batch in made.steps(1)))


def a_rank_that_starts_far_behind(rank):
    made, errors = reader(13, seed=rank), []
    with in_turn(rank):
        try:
            for _ in range(20):
                list(made)
        except UsageError as error:
            errors.append(error)
    assert len(errors) == (rank > 0)


def peers(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    all_stop("`seed`", reader(group=mesh["dp"], seed=rank % 2))
    all_stop("`seed`", reader(rank=rank // 2, world_size=2, seed=rank // 2))
    all_stop("`rank`, which peers share", reader(rank=rank % 2, world_size=2))
    made = reader(group=mesh["dp"])
    if rank == 0:
        list(made)
    made.set_epoch(0)
    all_stop("the random crops", made)


def groups_that_are_separate_runs(rank):
    group, _ = dist.new_subgroups(2)
    train(reader(group=group, seed=rank // 2))
    train(reader(rank=rank % 2, world_size=2, seed=rank // 2))
    train(reader(world_size=1, seed=rank))
    all_stop("`seed`", reader(group=group, seed=rank // 3))


def _busy_program(rank):
    recipes = {"train": {}, "twin": {}, "val": {"shuffle": False}, "small": {"batch_size": 13}}
    order = list(recipes)[:: 1 if rank % 2 else -1]
    readers = {name: reader(**recipes[name]) for name in order}
    if rank == 0:
        next(iter(readers["train"]))
        list(reader(5, seed=5))
    for epoch in range(11):
        for step, _ in enumerate(readers["train"]):
            if step == 3:
                list(readers["train"] if epoch == 1 else readers["val"])
            if step == 4 and rank == 1:
                next(iter(readers["train"]))
        if rank == 0 or epoch % 2:
            list(readers["val"])
        for name in order if epoch < 2 else ():
            list(readers[name])
        list(reader(26, seed=epoch))
        fresh = reader(13)
        fresh.set_epoch(epoch)
        list(fresh)
        list(readers["twin"].steps(3))
        readers["small"].batch_size = 13 + epoch
    if rank == 3:
        list(itertools.islice(readers["train"], 3))
    readers["train"].set_epoch(50)
    list(readers["train"])
    list(reader(seed=rank, shuffle=False, buffer_bytes=(1 + rank) << 20))


def no_false_alarm_at_once(rank):
    _busy_program(rank)


def no_false_alarm_in_turn(rank):
    with in_turn(SIZE - 1 - rank):
        _busy_program(rank)


def samplers(rank):
    def sampled(dataset=None, seed=0):
        sampler = torch.utils.data.DistributedSampler(range(40), seed=seed)
        return reader(dataset=dataset, sampler=sampler, shuffle=False)

    train(sampled())
    all_stop("the sampler's `seed`", sampled(seed=rank))
    all_stop("the dataset's selection", sampled(Dataset(sys.argv[1]).split(0.8, seed=rank)[0]))


def previews_on_one_rank(rank):
    class Broadcast:
        def __iter__(self):
            dist.broadcast(order := torch.randperm(40), 0)
            return iter(order[rank::SIZE].tolist())

    for made in reader(13), reader(4, sampler=Broadcast(), shuffle=False):
        for _ in range(2):
            if rank == 0:
                made.preview(count=1), made.preview(count=1)
            for _ in made:
                if rank == 1:
                    made.preview(count=1)
                dist.all_reduce(torch.ones(1))


def validation_on_one_rank(rank):
    training, shared, own = reader(), reader(7, shuffle=False), reader(shuffle=False, world_size=1)
    errors = []
    for _ in range(4):
        train(training)
        try:
            if rank == 0:
                list(own), list(shared)
        except UsageError as error:
            errors.append(str(error))
    assert ["pass world_size=1" in each for each in errors] == [True] * (rank == 0)


def restarts_on_one_store(rank):
    """gloo needs keys of its own each time, and the reader's stay where they were."""
    shared = dist.group.WORLD.get_group_store()
    for attempt in range(4):
        dist.barrier()
        group = weakref.ref(dist.group.WORLD)
        dist.destroy_process_group()
        assert group() is None
        start_group(_SharedForReaders(shared, attempt), rank)
        made = reader(seed=rank if attempt == 3 else 0)
        made.set_epoch(max(attempt, 1))
        if attempt == 0 and rank == 1:  # it fails before the first checkpoint
            continue
        with pytest.raises(UsageError, match="seed") if attempt == 3 else contextlib.nullcontext():
            for _ in made:
                if attempt:
                    dist.barrier()


class _SharedForReaders(dist.Store):
    def __init__(self, store, attempt):
        super().__init__()
        self.store, self.attempt, self.keys = store, attempt, set()
        self.answers = threading.Event()
        self.answers.set()
        _STORES.append(self)

    def _key(self, key):
        if "shardkit" not in key:
            return f"{self.attempt}/{key}"
        self.keys.add(key)
        self.answers.wait()
        return key

    def set(self, key, value):
        self.store.set(self._key(key), value)

    def get(self, key):
        return self.store.get(self._key(key))

    def add(self, key, value):
        return self.store.add(self._key(key), value)

    def compare_set(self, key, expected, desired):
        return self.store.compare_set(self._key(key), expected, desired)

    def check(self, keys):
        return self.store.check([*map(self._key, keys)])

    def wait(self, keys, *timeout):
        self.store.wait([*map(self._key, keys)], *timeout)


_STORES = []  # torch does not keep their Python side alive


def the_store_does_not_grow_and_may_fall_silent(rank):
    store = _SharedForReaders(dist.group.WORLD.get_group_store(), 0)
    dist.destroy_process_group()
    start_group(store, rank)
    made, sizes = reader(26), []
    for _ in range(2):
        for epoch in range(10):
            train(made)
            train(reader(26, seed=epoch))
        sizes.append(len(store.keys))
    assert 0 < sizes[0] == sizes[1]
    store.answers.clear()
    assert sum(len(list(made)) for _ in range(100)) == 100
    store.answers.set()
    list(reader(26))


def a_fork_leaves_the_store_alone(rank):
    """The children disagree, and would say so if they used their parents' connections."""
    train(reader())
    multiprocessing.current_process().daemon = False
    child = multiprocessing.get_context("fork").Process(target=lambda: list(reader(seed=rank)))
    child.start()
    child.join()
    assert gather(child.exitcode) == [0] * SIZE


if __name__ == "__main__":
    launch(
        [
            settings,
            a_long_epoch_with_a_progress_bar_on_one_rank,
            positions,
            a_loop_that_breaks_off_on_one_rank,
            a_few_steps_at_a_time,
            a_rank_that_starts_far_behind,
            peers,
            groups_that_are_separate_runs,
            no_false_alarm_at_once,
            no_false_alarm_in_turn,
            samplers,
            previews_on_one_rank,
            validation_on_one_rank,
            restarts_on_one_store,
            the_store_does_not_grow_and_may_fall_silent,
            a_fork_leaves_the_store_alone,
        ]
    )
