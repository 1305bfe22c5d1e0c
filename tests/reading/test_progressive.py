"""Setting `crop`, `augment` and `batch_size` between epochs."""

import gc
import threading
import weakref

import numpy as np
import pytest

from shardkit import (
    Buckets,
    CenterCrop,
    RandomResizedCrop,
    Reader,
    UsageError,
    augment,
)

STAGES = [
    {"crop": RandomResizedCrop(8), "batch_size": 32, "augment": None},
    {"crop": RandomResizedCrop(16), "batch_size": 16, "augment": (augment.RandAugment(),)},
    {"crop": Buckets([(24, 24), (16, 32)]), "batch_size": 8, "augment": None},
]


def assert_same(batches, others):
    for ours, theirs in zip(batches, others, strict=True):
        assert np.array_equal(ours.indices, theirs.indices)
        assert np.array_equal(ours.images, theirs.images)


def test_each_epoch_is_that_of_a_reader_made_so(uneven):
    with Reader(uneven, 5, shuffle=True, threads=2) as reader:
        for stage in STAGES:
            early = iter(reader)  # as Lightning does
            for name, value in stage.items():
                setattr(reader, name, value)
                assert getattr(reader, name) == value
            with Reader(uneven, shuffle=True, **stage) as fresh:
                fresh.load_state_dict(reader.state_dict())
                assert len(reader) == len(fresh)
                assert_same(early, fresh)
        assert reader.epoch == 3


def test_a_loaded_position_is_kept(uneven):
    with Reader(uneven, shuffle=True, **STAGES[1]) as first:
        batches = iter(first)
        next(batches)
        with Reader(uneven, shuffle=True, **STAGES[0]) as resumed:
            resumed.load_state_dict(first.state_dict())
            for name, value in STAGES[1].items():
                setattr(resumed, name, value)
            with pytest.raises(UsageError, match="epoch 0 is under way"):
                resumed.crop = STAGES[2]["crop"]
            assert_same(resumed, batches)


def test_a_refused_change_changes_nothing(uneven):
    with Reader(uneven, 50, crop=CenterCrop(8)) as reader:
        batches = iter(reader)
        next(batches)
        reader.crop = CenterCrop(8)
        with pytest.raises(UsageError, match="between epochs"):
            reader.crop = CenterCrop(9)
        with pytest.raises(UsageError, match="whole number"):
            reader.batch_size = 0
        assert [batch.images.shape for batch in batches] == [(50, 3, 8, 8), (3, 3, 8, 8)]


def test_what_the_old_settings_held_is_freed(uneven):
    with Reader(uneven, 50, crop=CenterCrop(8), threads=2) as reader:
        list(reader)
        threads, decoder = threading.active_count(), weakref.ref(reader._engine.pipeline.decoder)
        for size in range(9, 14):
            reader.crop = CenterCrop(size)
            list(reader)
        gc.collect()
        assert decoder() is None and threading.active_count() <= threads


def test_a_list_that_changes_later_does_not_reach_the_reader(uneven):
    steps = []
    with Reader(uneven, 200, crop=CenterCrop(8), augment=steps) as reader:
        before = list(reader)
        steps.append(augment.RandomInvert(1))
        reader.batch_size = 300
        assert_same(before, reader)
