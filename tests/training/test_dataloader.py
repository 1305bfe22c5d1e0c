import numpy as np
import pytest
import torch
from support.pictures import encode, picture
from torch.utils.data import DataLoader, IterableDataset
from torchvision import datasets, transforms

import shardkit
from shardkit import CenterCrop, Dataset, Reader, UsageError


class Wrapper(IterableDataset):
    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        return iter(self.reader)


def drain(loader):
    batches = iter(loader)
    try:
        return list(batches)
    finally:  # after an error, leaving this to the collector costs 5 s a worker
        if loader.num_workers:
            batches._shutdown_workers()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_acts_as_imagefolder_does(photos, tmp_path, workers):
    shardkit.pack(photos / "val", tmp_path, format="png", shuffle=False, workers=0)
    pair = transforms.ToTensor(), lambda label: label + 10
    ours, theirs = Dataset(tmp_path, *pair), datasets.ImageFolder(photos / "val", *pair)
    paths = [path for path, _ in theirs.samples]
    order = [paths.index(str(photos / "val" / sample.key)) for sample in Dataset(tmp_path)]
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert ours.targets == [theirs.targets[row] for row in order]
    expected = DataLoader(theirs, 8, sampler=order)
    for found, wanted in zip(DataLoader(ours, 8, num_workers=workers), expected, strict=True):
        assert torch.equal(found[0], wanted[0]) and torch.equal(found[1], wanted[1])


def test_either_transform_makes_items_pairs(numbered):
    image, label = Dataset(numbered, target_transform=str)[-1]
    assert (image.mode, image.size, label) == ("RGB", (8, 8), "4")
    dataset = Dataset(numbered, transform=np.shape)
    assert list(dataset) == [((8, 8, 3), label) for label in dataset.targets]
    with pytest.raises(UsageError, match="Give `transform` to the Reader"):
        Reader(dataset, 4)


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"num_workers": 2}])
def test_a_reader_is_no_dataset(numbered, options):
    with pytest.raises(UsageError, match="takes a DataLoader's place"):
        drain(DataLoader(Reader(numbered, 4), **options))


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_several_workers_refuse_to_duplicate_a_reader(numbered, ranks):
    with pytest.raises(UsageError, match="2 workers would deliver the same samples"):
        drain(DataLoader(Wrapper(Reader(numbered, 4, **ranks)), None, num_workers=2))


def test_one_worker_refuses_a_copy_whose_epochs_would_repeat(numbered):
    with pytest.raises(UsageError, match="reads from a copy"):
        drain(DataLoader(Wrapper(Reader(numbered, 4)), None, num_workers=1))


def test_a_batch_moves_with_all_its_views(numbered):
    def views(image):
        return image, {"small": [np.ones(2)], "name": "x"}

    batch = next(iter(Reader(numbered, 4, transform=views, fields="txt")))
    moved = batch.to("meta")
    (image, more), labels = moved
    assert image.is_meta and more["small"][0].is_meta and labels.is_meta
    assert more["name"] == ["x"] * 4
    assert moved.indices is batch.indices and moved.fields is batch.fields


def test_the_sampler_moves_only_an_unstarted_pass(numbered):
    with Reader(numbered, 9, shuffle=True) as reader:
        epochs = [[batch.indices.tolist() for batch in reader] for _ in range(2)]
        batches = iter(reader)
        reader.sampler.set_epoch(1)
        assert next(batches).indices.tolist() == epochs[1][0]
        reader.sampler.set_epoch(0)
        assert [batch.indices.tolist() for batch in batches] == epochs[1][1:]
        with pytest.raises(UsageError, match="whole number"):
            reader.sampler.set_epoch(-1)


@pytest.mark.parametrize("transform", [None, lambda image: image])
def test_captions_stay_with_their_images(tmp_path, transform):
    (source := tmp_path / "source").mkdir()
    pictures = {f"图 {number}\n'é'": picture(16, 16, number) for number in range(20)}
    for number, (caption, pixels) in enumerate(pictures.items()):
        (source / f"{number}.png").write_bytes(encode(pixels, "PNG"))
        if number:
            (source / f"{number}.txt").write_text(caption)
    pictures[""] = pictures.pop("图 0\n'é'")
    shardkit.pack(source, tmp_path / "packed", format="png", workers=0)
    options = {"shuffle": True, "crop": CenterCrop(16), "fields": ("txt",), "transform": transform}
    for batch in Reader(tmp_path / "packed", 6, **options):
        assert set(batch.labels) == {-1}
        for image, text in zip(batch.images, batch.fields["txt"], strict=True):
            assert np.array_equal(image.transpose(1, 2, 0), pictures.pop(text.decode()))
    assert not pictures
