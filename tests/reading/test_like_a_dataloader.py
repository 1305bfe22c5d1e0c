"""Random programs of what training loops do, run on a Reader and on a real DataLoader."""

import collections
import itertools
import json

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.pictures import write_dataset
from torch.utils.data import DataLoader, DistributedSampler

from shardkit import Dataset, RandomResizedCrop, Reader, augment
from shardkit.plan import passes
from shardkit.plan.position import Past, Position

COUNT = 24
pytestmark = pytest.mark.filterwarnings("ignore:This is the state of an open iterator")


class Noise:
    """The DataLoader's dataset: each sample's number, and a draw."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return number, torch.rand((), dtype=torch.float64)


class Ranks:
    """A loader for each rank. Its steps are lists of (sample, draw), over all ranks."""

    def __init__(self, loaders):
        self.loaders = loaders

    def __iter__(self):
        return self.join([iter(each) for each in self.loaders])

    def join(self, iterators):
        for batches in zip(*iterators, strict=True):
            yield [pair for batch in batches for pair in self.pairs(batch)]


class Readers(Ranks):
    def pairs(self, batch):
        return zip(batch.indices.tolist(), (each.tobytes() for each in batch.images), strict=True)

    def steps(self, count):
        return self.join([each.steps(count) for each in self.loaders])

    def state(self):
        first, *others = (json.loads(json.dumps(each.state_dict())) for each in self.loaders)
        assert all(each == first for each in others)
        return first


class DataLoaders(Ranks):
    def pairs(self, batch):
        return zip(*(each.tolist() for each in batch), strict=True)


def samples(steps):
    return [number for step in steps for number, _ in step]


class Loops(RuleBasedStateMachine):
    def __init__(self, path):
        super().__init__()
        self.whole, self.made = Dataset(path), []

    @initialize(world_size=st.sampled_from([1, 1, 2]), seed=st.sampled_from([None, 7]))
    def start(self, world_size, seed):
        torch.manual_seed(0)
        self.world_size, self.seed = world_size, seed
        self.dataset, self.batch_size, self.side = self.whole, 2, 4
        self.ours = self.readers()
        self.forget()

    def teardown(self):
        for reader in self.made:
            reader.close()

    def readers(self):
        options = {"world_size": self.world_size, "seed": self.seed, "shuffle": True, "threads": 1}
        options |= {"crop": RandomResizedCrop(self.side), "augment": augment.ColorJitter(0.9, 0.9)}
        ranks = range(self.world_size)
        self.made += (
            new := [Reader(self.dataset, self.batch_size, rank=r, **options) for r in ranks]
        )
        return Readers(new)

    @property
    def oracle(self):
        noise, ranks = Noise(len(self.dataset)), range(self.world_size)
        samplers = [DistributedSampler(noise, self.world_size, rank) for rank in ranks]
        return DataLoaders([DataLoader(noise, self.batch_size, sampler=s) for s in samplers])

    def forget(self):
        self.draws, self.orders = (set(), set()), set()
        self.named = False  # whether an epoch number may have come again

    def note(self, ours, theirs):
        """One pass of each. Its first step may have been looked at before."""
        assert len(ours) == len(theirs)
        repeats = []
        for seen, steps in zip(self.draws, (ours, theirs), strict=True):
            pairs = [pair for step in steps[1:] for pair in step]
            repeats.append(len(pairs) - len(set(pairs) - seen))
            seen.update(pairs)
        assert repeats[0] <= repeats[1], "draws came again"
        if len(order := samples(ours)) >= 10 and not self.named:
            assert tuple(order[:10]) not in self.orders, "an order came again"
            self.orders.add(tuple(order[:10]))

    def finished(self, ours, theirs):
        assert collections.Counter(samples(ours)) == collections.Counter(samples(theirs))
        self.note(ours, theirs)

    def on_both(self, program):
        return program(self.ours), program(self.oracle)

    @rule()
    def iterate(self):
        self.finished(*self.on_both(list))

    @rule(steps=st.integers(2, 5))
    def break_off(self, steps):
        steps = min(steps, len(self.ours.loaders[0]))
        self.note(*self.on_both(lambda loader: list(itertools.islice(loader, steps))))

    @rule(keep=st.booleans())
    def peek_and_iterate(self, keep):
        first = next(looking := iter(self.ours))
        if not keep:
            del looking
        ours, theirs = self.on_both(list)
        assert ours[0] == first
        self.finished(ours, theirs)

    @rule()
    def peek_again_and_again(self):
        looks = [tuple(next(iter(self.ours))) for _ in range(4)]
        assert len(set(looks)) >= 3
        self.iterate()

    @rule(at=st.integers(0, 2), inner=st.lists(st.sampled_from([1, 2, None]), max_size=3))
    def nest(self, at, inner):
        """A loop at its first step cannot be told from a look that was kept, so it only looks."""
        oracle, outer = self.oracle, []
        at = min(at, len(self.ours.loaders[0]) - 2)
        for step in self.ours:
            outer.append(step)
            if len(outer) == at + 1:
                state = self.ours.state()
                for steps in inner if at else [1] * len(inner):
                    both = [list(itertools.islice(each, steps)) for each in (self.ours, oracle)]
                    self.note(*both) if steps else self.finished(*both)
                    assert self.ours.state() == state
                undisturbed = list(self.resumed(state))
        assert outer[at + 1 :] == undisturbed
        self.finished(outer, list(oracle))

    @rule()
    def zip_with_itself(self):
        ours, theirs = self.on_both(lambda loader: list(zip(loader, loader, strict=False)))
        for side in range(2):
            self.finished([pair[side] for pair in ours], [pair[side] for pair in theirs])

    @rule(steps=st.sampled_from([2, 3]))
    def cycle(self, steps):
        length = len(self.ours.loaders[0])

        def program(loader):
            endless = itertools.chain.from_iterable(itertools.repeat(loader))
            return list(itertools.islice(endless, length + min(steps, length)))

        ours, theirs = self.on_both(program)
        self.finished(ours[:length], theirs[:length])
        self.note(ours[length:], theirs[length:])

    @rule(epoch=st.integers(0, 4))
    def set_epoch(self, epoch):
        self.named = True
        for reader in self.ours.loaders:
            reader.sampler.set_epoch(epoch)
            assert reader.epoch == epoch

    @rule(epoch=st.integers(0, 4), at=st.integers(0, 2))
    def set_epoch_within_a_loop(self, epoch, at):
        ours = []
        for step in self.ours:
            ours.append(step)
            if len(ours) == at + 1:
                self.set_epoch(epoch)
        self.finished(ours, list(self.oracle))

    @rule(steps=st.integers(1, 5), epoch=st.integers(0, 4), by_steps=st.booleans())
    def save_and_load(self, steps, epoch, by_steps):
        """The resumed run and the unbroken one go on alike, and the test with the resumed one."""
        steps = min(steps, len(self.ours.loaders[0]) - 1)
        if by_steps:
            self.set_epoch(epoch)
        loop = self.ours.steps(steps) if by_steps else iter(self.ours)
        before = [next(loop) for _ in range(steps)]
        unbroken, self.ours = self.ours, self.resumed(self.ours.state())
        rest = list(self.ours)
        assert rest == list(unbroken if by_steps else loop)
        self.finished(before + rest, list(self.oracle))
        for reader in unbroken.loaders:
            reader.set_epoch(epoch)
        self.set_epoch(epoch)
        for _ in range(2):
            ours = list(self.ours)
            assert ours == list(unbroken)
            self.finished(ours, list(self.oracle))

    @rule(batch_size=st.sampled_from([2, 3]), side=st.sampled_from([4, 5]), half=st.booleans())
    def change_settings(self, batch_size, side, half):
        self.batch_size, self.side = batch_size, side
        self.dataset = self.whole.select(slice(18)) if half else self.whole
        for reader in self.ours.loaders:
            reader.batch_size, reader.crop = batch_size, RandomResizedCrop(side)
            reader.dataset = self.dataset

    @precondition(lambda self: self.seed is None and self.world_size == 1)
    @rule()
    def make_a_new_reader(self):
        """With a seed, given or agreed, it would repeat the old one, as it should."""
        self.ours = self.readers()

    def resumed(self, state):
        readers = self.readers()
        for reader in readers.loaders:
            reader.load_state_dict(state)
        return readers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = write_dataset(tmp_path_factory.mktemp("loops"), [10, COUNT - 10], size=(40, 40))
    options = {"derandomize": True, "deadline": None, "database": None, "phases": [Phase.generate]}
    options |= {"suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
    limits = settings(max_examples=30, stateful_step_count=12, **options)
    return lambda: run_state_machine_as_test(lambda: Loops(path), settings=limits)


def test_a_whole_loop_within_the_first_step_leaves_the_outer_one_undisturbed(tmp_path):
    loops = Loops(write_dataset(tmp_path, [COUNT], size=(40, 40)))
    loops.start(1, 7)
    alone, first = loops.readers(), next(outer := iter(loops.ours))
    assert sorted(samples(list(loops.ours))) == list(range(COUNT))
    assert [first, *outer] == list(alone) and loops.ours.state() == alone.state()
    loops.teardown()


@pytest.mark.lengthy
def test_a_reader_keeps_what_a_dataloader_keeps(run):
    run()


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Position, "draw_seed", lambda self, seed: seed),
        (Position, "aside", lambda self: Position(self.epoch, (), self.past)),
        (Position, "start_of", lambda self, epoch: Position(epoch, (), Past())),
        (passes._Lane, "start_for", lambda self, new: self.rest),
        (passes._Lane, "count_look", lambda self, look: self.looks.append(look)),
    ],
    ids=["replays", "lockstep", "forgets", "goes on after a break", "looks for ever"],
)
def test_a_planted_fault_is_found(run, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        run()
