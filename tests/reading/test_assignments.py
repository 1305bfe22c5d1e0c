"""An argument or assignment takes effect, or says that it would not."""

import copy
import pickle

import numpy as np
import pytest

from shardkit import IMAGENET, CenterCrop, Dataset, Reader, ShardkitWarning, UsageError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transform", abs),
        ("normalize", None),
        ("shuffle", True),
        ("world_size", 2),
        ("collate_fn", list),
        ("seed", 3),
    ],
)
def test_a_readers_settings_are_fixed(uneven, name, value):
    reader = Reader(uneven, 4, crop=CenterCrop(8), normalize=IMAGENET, fields=iter(["txt"]))
    for each in reader, pickle.loads(pickle.dumps(reader)):
        with pytest.raises(UsageError, match=f"`{name}` on a Reader"):
            setattr(each, name, value)


def test_tags_and_unchanged_values_are_let_through(uneven):
    reader = Reader(uneven, 4, crop=CenterCrop(8), drop_last=True)
    reader.crop, reader.drop_last, reader.dataset = CenterCrop(8), True, reader.dataset
    reader._is_accelerate_prepared = reader.mixup_enabled = True
    assert reader.mixup_enabled


def test_a_transform_set_on_a_readers_dataset(uneven):
    own, shared = Reader(uneven, 4), Reader(Dataset(uneven), 4)
    own.dataset.transform = shared.dataset.target_transform = abs
    with pytest.raises(UsageError, match="does not apply its Dataset's transforms"):
        iter(own)
    with pytest.warns(ShardkitWarning, match="does not apply its Dataset's transforms"):
        iter(shared)


def test_labels_are_fixed_and_their_copies_are_not(uneven):
    dataset, labels = Dataset(uneven), [i % 10 for i in range(103)]
    assert dataset.targets == labels and dataset.class_to_idx["class3"] == 3
    for each in dataset, pickle.loads(pickle.dumps(dataset)):
        with pytest.raises(UsageError, match="labels come from its index"):
            each.targets[0] = 3
        with pytest.raises(UsageError, match="labels come from its index"):
            each.class_to_idx["class3"] = 0
        with pytest.raises(UsageError, match="labels come from its index"):
            each.targets = labels[::-1]
    mine = copy.deepcopy(dataset.targets)
    mine[0] = 3
    dataset.targets = np.array(labels)
    assert dataset.targets.shape == (103,)


def test_a_subclass_has_the_same_rules(uneven):
    with pytest.raises(UsageError, match="labels come from its index"):
        type("Noisy", (Dataset,), {})(uneven).targets[0] = 3
    with type("Own", (Reader,), {})(uneven, 200) as reader:
        with pytest.raises(UsageError, match="`transform` on a Reader"):
            reader.transform = abs
        reader.views = [[CenterCrop(8)], [CenterCrop(9)]]
        assert [view.shape[-1] for view in next(iter(reader)).images] == [8, 9]


def test_arguments_that_do_nothing(uneven, tmp_path):
    with pytest.raises(UsageError, match=r"`cache_bytes`.* to the Dataset"):
        Reader(Dataset(uneven), 4, cache_bytes=1000)
    with pytest.warns(ShardkitWarning, match="`cache_bytes` has no effect"):
        Reader(uneven, 4, cache_bytes=1000)
    with pytest.warns(ShardkitWarning, match="`cache_dir` has no effect"):
        Dataset(uneven, cache_dir=tmp_path)
    with pytest.warns(ShardkitWarning, match="`max_pixels` has no effect"):
        Reader(uneven, 4, crop=CenterCrop(8), max_pixels=100)
