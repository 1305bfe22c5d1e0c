"""Reader(sampler=) and Reader(batch_sampler=), against a DataLoader with the same."""

import itertools
import json
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from support.annotated import write_scenes
from support.servers import Front, files
from timm.data.distributed_sampler import RepeatAugSampler
from torch.distributed import checkpoint
from torch.utils import data

from shardkit import (
    Buckets,
    CenterCrop,
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    ShardkitWarning,
    UsageError,
)
from shardkit.imaging.cuda import EMULATE

ALL = range(103)
pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")


@pytest.fixture
def make(uneven):
    def make(batch_size=None, dataset=uneven, **options):
        defaults = {"crop": RandomResizedCrop(8, flip=True), "seed": 0, "threads": 1}
        return Reader(dataset, batch_size, **defaults | options)

    return make


def numbers(batches):
    return [batch.indices.tolist() for batch in batches]


def contents(batches):
    return [(batch.indices.tolist(), batch.images.tobytes()) for batch in batches]


def resumed(reader, state):
    reader.load_state_dict(json.loads(json.dumps(state)))
    return reader


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


class Counting:
    """It has a new order for each pass, and its state counts those that ended."""

    def __init__(self, seed=0):
        self.seed, self.passes = seed, 0

    def __iter__(self):
        yield from np.random.default_rng([self.seed, self.passes]).permutation(103)
        self.passes += 1

    def state_dict(self):
        return {"seed": self.seed, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Endless:
    """Its state is its place."""

    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place**2 % 103

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Resuming(data.DistributedSampler):
    """As torchdata's: only the pass that follows a load begins at the loaded place."""

    place = loaded = 0

    def __init__(self):
        super().__init__(ALL, 1, 0)

    def __iter__(self):
        self.place, self.loaded = self.loaded, 0
        for number in list(super().__iter__())[self.place :]:
            self.place += 1
            yield number

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.loaded = state["place"]


class Hidden:
    """Its epoch does not show."""

    seed = 0

    def set_epoch(self, epoch):
        self.seed = 100 * epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(103))


def m_per_class():
    from pytorch_metric_learning.samplers import MPerClassSampler

    return MPerClassSampler([i % 10 for i in ALL], 4, 16, length_before_new_iter=96)


def uneven_batches():
    return [[5], [], torch.tensor([1, 1, 2]), np.arange(40), [7] * 3, range(103)]


ARGUMENTS = {
    "a list": lambda: {"batch_size": 2, "sampler": [4, 4, 102, 0, 9]},
    "a tensor": lambda: {"batch_size": 9, "sampler": torch.arange(50), "drop_last": True},
    "random": lambda: {"batch_size": 4, "sampler": data.RandomSampler(ALL)},
    "weighted": lambda: {"batch_size": 300, "sampler": data.WeightedRandomSampler(ALL, 2000)},
    "distributed": lambda: {"batch_size": 8, "sampler": data.DistributedSampler(ALL, 2, 1)},
    "repeated": lambda: {"batch_size": 8, "sampler": RepeatAugSampler(ALL, 1, 0, selected_round=0)},
    "m per class": lambda: {"batch_size": 16, "sampler": m_per_class()},
    "batches": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(ALL), 10, False)},
    "uneven batches": lambda: {"batch_sampler": uneven_batches()},
    "nothing": lambda: {"batch_size": 4, "sampler": []},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_batches_are_a_dataloaders(make, name):
    def epochs(loader, listed):
        found = []
        for epoch in range(2):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            torch.manual_seed(epoch), np.random.seed(epoch)
            found.append((len(loader), listed(loader)))
        return found

    stock = data.DataLoader(ALL, collate_fn=list, generator=generator(), **ARGUMENTS[name]())
    with make(**ARGUMENTS[name]()) as reader:
        assert epochs(reader, numbers) == epochs(stock, list)
        assert (reader.epoch, reader.batch_size) == (2, stock.batch_size)


@pytest.mark.parametrize("decoder", ["cpu", "gpu"])
def test_everything_that_a_batch_holds_follows_the_numbers(tmp_path, monkeypatch, decoder):
    monkeypatch.setenv(EMULATE, "1")
    scenes = Dataset(write_scenes(tmp_path / "scenes", format="jpeg"))
    dataset = (scenes + scenes.select([3, 1])).select(range(25, 3, -1))
    options = {"masks": True, "boxes": True, "fields": "txt", "device": "cpu", "decoder": decoder}
    options["views"] = [CenterCrop(32, resize=40), CenterCrop(16)]

    def samples(reader):
        for b in reader:
            arrays = [*b.images, *b.masks, *b.boxes, b.labels]
            for row, number in enumerate(b.indices.tolist()):
                yield number, b.keys[row], b.fields["txt"][row], [a[row].tolist() for a in arrays]

    truth, asked = list(samples(Reader(dataset, 5, **options))), [[21, 0], [3, 3, 1, 20, 7], [2]]
    found = samples(Reader(dataset, batch_sampler=asked, **options))
    assert list(found) == [truth[number] for batch in asked for number in batch]


def test_a_url_and_a_transform(make, uneven):
    options = {"sampler": [90, 2, 41, 2, 40], "transform": lambda image: np.flip(image).copy()}
    with (
        Front(files(uneven.parent)) as front,
        make(2, f"{front.url}/{uneven.name}", **options) as r,
    ):
        assert contents(r) == contents(make(2, **options))


def test_a_number_gets_a_new_crop_each_time_in_each_epoch_on_each_rank(make):
    readers = [make(4, sampler=[40] * 12, rank=rank, world_size=2) for rank in range(2)]
    assert len({bytes(image) for r in readers * 2 for b in r for image in b.images}) == 48


def test_it_is_drawn_on_the_loops_thread_a_little_ahead_and_not_into_the_next_epoch(make):
    drawn = []

    class Noting:
        def __iter__(self):
            for number in range(1000):
                drawn.append(threading.current_thread())
                yield number % 103

    reader = make(10, sampler=Noting())
    assert all(len(drawn) <= 10 * step + 200 for step, _ in enumerate(reader))
    assert drawn == [threading.current_thread()] * 1000
    with pytest.raises(TypeError, match="has no len"):
        len(reader)


def test_an_endless_iterator_loses_nothing_between_loops(make):
    reader = make(3, sampler=(number % 103 for number in itertools.count()))
    batches = [batch for _ in range(3) for batch in numbers(itertools.islice(reader, 4))]
    batches += numbers(reader.steps(2)) + numbers(reader.steps(30))
    assert np.ravel(batches).tolist() == [number % 103 for number in range(3 * 44)]


@pytest.mark.parametrize("kind", ["shown", "hidden", "within"])
def test_epochs_reach_the_sampler_and_the_caller_decides(make, kind):
    def fresh():
        return Hidden() if kind == "hidden" else data.DistributedSampler(ALL, 1, 0)

    def order(epoch):
        (sampler := fresh()).set_epoch(epoch)
        return [list(sampler)]

    sampler = fresh()
    if kind == "within":
        reader = make(batch_sampler=data.BatchSampler(sampler, 103, False))
    else:
        reader = make(103, sampler=sampler)
        assert reader.sampler is sampler
    assert [numbers(reader), numbers(reader)] == [order(0), order(1)]
    reader.set_epoch(7)
    assert numbers(reader) == order(7)
    for epoch in 3, 20:
        sampler.set_epoch(epoch)
        assert numbers(reader) == order(epoch)


def test_the_callers_epoch_counts_though_the_sampler_had_it_already(make):
    sampler, stock = (data.DistributedSampler(ALL, 1, 0) for _ in range(2))
    reader = make(40, sampler=sampler)
    list(itertools.islice(reader, 2))  # to warm up
    for epoch in 0, 1, 1:
        sampler.set_epoch(epoch), stock.set_epoch(epoch)
        assert numbers(reader) == list(data.BatchSampler(stock, 40, False))
    copied = pickle.loads(pickle.dumps(reader))
    assert (copied.epoch, type(copied.sampler.epoch)) == (2, int)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    "sampler",
    [lambda: data.DistributedSampler(ALL, 2, 0), Counting, Hidden, lambda: ALL, Endless, Resuming],
)
def test_resuming_at_any_step_is_exact_and_reads_nothing_skipped(make, sampler, world_size):
    def reader():
        return make(13, sampler=sampler(), rank=0, world_size=world_size)

    first = reader()
    steps = [(*contents([batch]), first.state_dict()) for batch in first.steps(20)]
    for done, (_, state) in list(enumerate(steps[:17], 1))[1::2]:
        with resumed(reader(), state) as again:
            assert again.state_dict() == state or sampler is Resuming  # which hides a load
            next(iter(again))  # a look changes nothing
            assert contents(again.steps(20 - done)) == [batch for batch, _ in steps[done:]]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("sampler", [Counting, Endless, Resuming])
def test_a_copy_and_a_distributed_checkpoint_resume_within_an_epoch(make, sampler, tmp_path):
    first, loaded = (make(13, sampler=sampler()) for _ in range(2))
    list(first.steps(11))
    checkpoint.save({"reader": first}, checkpoint_id=tmp_path, no_dist=True)
    checkpoint.load({"reader": loaded}, checkpoint_id=tmp_path, no_dist=True)
    copied, expected = pickle.loads(pickle.dumps(first)), contents(first.steps(14))
    assert contents(loaded.steps(14)) == contents(copied.steps(14)) == expected


def test_resuming_reads_no_image_that_it_skips(make, copy):
    first = make(10, sampler=ALL)
    list(first.steps(4))
    (shard := copy / "shard-000000.tar").write_bytes(bytes(shard.stat().st_size))
    rest = numbers(resumed(make(9, copy, sampler=ALL), first.state_dict()))
    assert np.ravel(rest).tolist() == list(range(40, 103))
    with pytest.raises(DataError):
        list(make(10, copy, sampler=ALL))


def test_what_the_loop_tells_a_sampler_survives_a_resume(make):
    first = make(50, sampler=Counting())
    list(first.steps(1))
    first.sampler.seed = 5
    again = resumed(make(50, sampler=Counting()), first.state_dict())
    assert contents(again.steps(5)) == contents(first.steps(5))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("steps", [6, 9])
@pytest.mark.parametrize(
    "sampler",
    [
        m_per_class,
        lambda: data.RandomSampler(range(96)),
        lambda: data.RandomSampler(range(96), generator=generator()),
    ],
)
def test_a_sampler_that_does_not_repeat_itself_is_said_not_to(make, sampler, steps, world_size):
    first, second = (make(16, sampler=sampler(), rank=0, world_size=world_size) for _ in range(2))
    list(first.steps(steps))
    with pytest.warns(ShardkitWarning, match="does not repeat itself"):
        assert len(list(resumed(second, first.state_dict()))) == 12 - steps


def test_one_that_repeats_itself_only_within_a_run_is_found_out(make):
    first, second = (make(8, sampler=random.Random(seed).sample(ALL, 99)) for seed in range(2))
    list(first.steps(3))
    with pytest.warns(ShardkitWarning, match="does not repeat itself"):
        list(resumed(second, first.state_dict()))


def test_ranks_share_a_state_unless_it_holds_their_own_samplers(make):
    def ranks(sampler, size=2):
        return [make(4, sampler=sampler(r), rank=r, world_size=size) for r in range(size)]

    def shared(rank):
        return data.DistributedSampler(ALL, 2, rank)

    readers = ranks(shared)
    (state,) = {json.dumps(each.state_dict()) for each in readers if list(each.steps(3))}
    assert contents(resumed(ranks(shared)[1], json.loads(state))) == contents(readers[1])
    with pytest.raises(UsageError, match="on 2 ranks"):
        resumed(ranks(lambda rank: ALL, 3)[0], json.loads(state))
    own = ranks(Counting)
    with pytest.raises(UsageError, match="of rank 0"):
        own[1].load_state_dict(own[0].state_dict())


@pytest.mark.parametrize("sampler", [Counting, Resuming])
def test_a_look_leaves_a_samplers_state_and_an_open_loop_alone(make, sampler):
    reader, plain = make(20, sampler=sampler()), make(20, sampler=sampler())
    for _ in range(2):
        next(iter(reader))
        for ours, theirs in zip(reader, plain, strict=True):
            next(iter(reader))
            assert contents([ours]) == contents([theirs])
    assert contents(pickle.loads(pickle.dumps(reader))) == contents(plain)


def test_steps_go_on_in_their_own_order_after_a_look(uneven):
    reader = Reader(uneven, 4, sampler=torch.utils.data.RandomSampler(range(20)), images=False)
    next(iter(reader))
    seen = [i for _ in range(5) for batch in reader.steps(1) for i in batch.indices.tolist()]
    assert sorted(seen) == [*range(20)]


def test_a_generator_that_the_caller_has_restored_is_not_used_up(uneven):
    def made(generator):
        sampler = torch.utils.data.RandomSampler(range(20), generator=generator)
        return Reader(uneven, 20, sampler=sampler, seed=0, images=False)

    list(first := made(generator := torch.Generator()))
    second = made(torch.Generator().set_state(generator.get_state()))
    second.load_state_dict(first.state_dict())
    with pytest.warns(ShardkitWarning, match="may not be the order"):
        assert next(iter(second)).indices.tolist() == next(iter(first)).indices.tolist()


def test_a_trainer_that_kept_only_its_counts(make):
    reader, plain = (make(9, sampler=data.DistributedSampler(ALL, 1, 0)) for _ in range(2))
    reader.set_epoch(2, step=5), plain.set_epoch(2)
    assert contents(reader) == contents(plain)[5:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2, "sampler": [1, 103]}, "the number 103, .* 0 to 102"),
        ({"batch_sampler": [[1], [-1]]}, "the number -1"),
        ({"batch_size": 2, "sampler": [2**70]}, str(2**70)),
        ({"batch_size": 2, "sampler": [0.5]}, "must give sample numbers"),
        ({"batch_sampler": [1, 2]}, "must give lists"),
        ({"batch_size": 2, "sampler": 5}, "must be iterable"),
        ({"sampler": ALL}, "`batch_size` must be"),
        ({"batch_size": 2, "sampler": ALL, "shuffle": True}, "leave out `shuffle`"),
        ({"batch_size": 2, "batch_sampler": [[1]]}, "leave out `batch_size`"),
        ({"batch_sampler": [[1]], "sampler": ALL}, "leave out `sampler`"),
        ({"batch_size": 2, "sampler": ALL, "crop": Buckets([(8, 8)])}, "Buckets"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises(UsageError, match=message):
        list(make(**options))


def test_weights_and_another_readers_state_are_refused(make, uneven):
    with pytest.raises(UsageError, match="weights"):
        make(2, Dataset(uneven).weighted(2), sampler=ALL)
    with pytest.raises(UsageError, match="saved with shuffle="):
        make(2, sampler=ALL).load_state_dict(make(2).state_dict())
