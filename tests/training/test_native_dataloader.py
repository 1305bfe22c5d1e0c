"""A stock DataLoader over `Dataset(augment=)`, alone and inside the frameworks that want one."""

import multiprocessing
import os
import threading

import lightning
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.servers import Front, files
from torch.utils._pytree import tree_map
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from shardkit import IMAGENET, CenterCrop, Dataset, RandomResizedCrop, Reader

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|worker processes)")

# Four of these are enough for a worker to stack them in memory that it uses again.
LARGE = {"crop": CenterCrop(160, resize=160), "normalize": IMAGENET}


@pytest.fixture(scope="module")
def expected(numbered):
    with Reader(numbered, 45, device="cpu", **LARGE) as reader:
        return tuple(next(iter(reader)))


def assert_delivers(batches, expected, rows=slice(None)):
    for found, wanted in zip(zip(*batches, strict=True), expected, strict=True):
        assert torch.equal(torch.cat(found), wanted[rows])


def pictures(loader):
    return [image.numpy().tobytes() for images, _ in loader for image in images]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
            marks=pytest.mark.lengthy,
        ),
    ],
)
def test_batches_are_as_torchvisions_and_stay_the_callers(numbered, expected, options):
    dataset = Dataset(numbered, **LARGE)
    dataset.__getitems__(range(4))  # before any fork
    loader = DataLoader(dataset, 4, **options)
    kept = list(loader)
    assert type(kept[0]) is list and [type(each) for each in kept[0]] == [torch.Tensor] * 2
    assert kept[0][0].view(4, -1).shape == (4, 3 * 160 * 160)
    rows = [images[1].numpy() for number, (images, _) in enumerate(loader) if number % 3 == 0]
    assert np.array_equal(rows, expected[0][1::12])
    assert_delivers(kept, expected)


def file_of(tensor):
    with open("/proc/self/maps") as maps:
        return next(line.split()[4:6] for line in maps if line.startswith(f"{tensor.data_ptr():x}"))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only on Linux")
def test_memory_is_used_again_once_no_process_has_it(numbered, expected):
    loader = DataLoader(Dataset(numbered, **LARGE), 4, num_workers=1, persistent_workers=True)
    images, _ = next(iter(loader))
    context = multiprocessing.get_context("fork")
    go_on = context.Event()

    def check_later(values):
        assert go_on.wait(60) and np.array_equal(values, expected[0][:4].numpy())

    child = context.Process(target=check_later, args=[images.numpy()])
    child.start()
    held, _ = file_of(images)
    del images
    used = [file_of(images) for _ in range(2) for images, _ in loader if len(images) == 4]
    go_on.set()
    child.join()
    assert child.exitcode == 0
    assert {name for _, name in used} == {"/memfd:shardkit-batch"}
    assert held not in (inodes := {inode for inode, _ in used}) and len(inodes) <= 6


def test_a_collate_fn_gets_and_makes_plain_things(numbered, expected):
    earlier = []

    def collate(items):
        assert type(items) is list and {type(item) for item in items} == {tuple}
        assert "shardkit" not in str(threading.enumerate())
        images, labels = default_collate(items)
        default_collate(items)[0].zero_()
        earlier[:] = earlier or [images]
        arrays = tree_map(np.asarray, default_collate(items))
        return {"part": images[:, 1:, ::2], "first": earlier[0].clone(), "arrays": arrays}, labels

    loader = DataLoader(Dataset(numbered, **LARGE), 5, num_workers=1, collate_fn=collate)
    for (batch, _), wanted in zip(loader, expected[0].split(5), strict=True):
        assert torch.equal(batch["part"], wanted[:, 1:, ::2])
        assert torch.equal(batch["first"], expected[0][:5])
        assert np.array_equal(batch["arrays"][0], wanted)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_workers_and_epochs_differ_and_a_seed_repeats_them(packed, options):
    def run(seed):
        torch.manual_seed(seed)
        dataset = Dataset(packed / "val", crop=RandomResizedCrop(16))
        loader = DataLoader(dataset, 2, sampler=[3] * 8, **options)
        return pictures(loader) + pictures(loader)

    assert (first := run(1)) == run(1)
    assert len({*first, *run(2)}) == 32


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, number):
        return self.dataset[number][0], number


class Numbering(Dataset):
    def __getitem__(self, number):
        return super().__getitem__(number)[0], number


class NumberingBatches(Numbering):
    def __getitems__(self, numbers):
        items = super().__getitems__(numbers)
        return [(image, number) for (image, _), number in zip(items, numbers, strict=True)]


def test_wrappers_and_subclasses(numbered, expected, monkeypatch):
    dataset, rows = Dataset(numbered, **LARGE), [44, 3, 20, 19, 3]
    joined = ConcatDataset([dataset, Subset(dataset, rows)])
    assert_delivers(DataLoader(joined, 8, num_workers=1), expected, [*range(45), *rows])
    for own in (
        Forwarding(dataset),
        Numbering(numbered, **LARGE),
        NumberingBatches(numbered, **LARGE),
    ):
        for each in own, Subset(own, range(45)):
            assert_delivers(DataLoader(each, 8), (expected[0], torch.arange(45)))
    monkeypatch.setattr(Dataset, "__getitem__", lambda *_: pytest.fail("asked one at a time"))
    assert_delivers(DataLoader(Subset(dataset, rows), 4), expected, rows)


def test_forked_workers_read_a_url(numbered, expected):
    with Front(files(numbered)) as server:
        dataset = Dataset(server.url, **LARGE)
        dataset[0]
        assert_delivers(DataLoader(dataset, 16, num_workers=2, timeout=60), expected)


def test_fabric(numbered, expected):
    loader = DataLoader(Dataset(numbered, **LARGE), 8, num_workers=1)
    assert_delivers(lightning.Fabric(accelerator="cpu").setup_dataloaders(loader), expected)


def test_accelerate(numbered, expected):
    accelerator = Accelerator(cpu=True)
    try:
        loader = accelerator.prepare(DataLoader(Dataset(numbered, **LARGE), 8, num_workers=1))
        assert_delivers(loader, expected)
        assert_delivers(accelerator.skip_first_batches(loader, 2), expected, slice(16, None))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_lightning_overfits_the_same_batches(numbered, expected):
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3 * 160 * 160, 10)

        def training_step(self, batch):
            seen.append(batch)
            images, labels = batch
            logits = self.layer(images.view(len(images), -1))
            return torch.nn.functional.cross_entropy(logits, labels)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", overfit_batches=2, max_epochs=3, **quiet)
    trainer.fit(Model(), DataLoader(Dataset(numbered, **LARGE), 4, shuffle=True, num_workers=1))
    assert_delivers(seen, expected, [*range(8)] * 3)
