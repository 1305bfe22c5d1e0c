"""A `transform` that raises, dies or never returns."""

import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from reading.transforming import CROP, children, read
from support.pictures import write_dataset
from torchvision import transforms

from shardkit import IMAGENET, DataError, Dataset, Reader, ShardkitError

pytestmark = pytest.mark.lengthy


def on_sample(dataset, index, action):
    """A transform that acts on one sample, which it knows by its pixels."""
    target = Dataset(dataset)[index].image()
    return lambda image: action() if np.array_equal(image, target) else image


def test_an_exception_names_the_sample_and_keeps_its_traceback(uneven):
    def look_up():
        return {}["colour"]

    delivered = []
    with Reader(uneven, 10, transform=on_sample(uneven, 45, look_up)) as reader:
        for _ in range(2):  # the reader is still usable
            with pytest.raises(ShardkitError) as caught:
                delivered.extend(reader)
            assert len(delivered) == 4
            delivered.clear()
    for words in ("sample 45 ('class5/45.jpg')", "shard-000002.tar", "KeyError: 'colour'"):
        assert words in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)
    assert 'return {}["colour"]' in "".join(traceback.format_exception(caught.value))


class Fussy(Exception):
    def __init__(self, one, two):  # pickles, but does not unpickle
        super().__init__(one + two)


def throw(error):
    raise error


@pytest.mark.parametrize(
    "action, words",
    [
        (lambda: throw(Fussy("no ", "good")), "Fussy: no good"),
        (lambda: throw(ValueError(threading.Lock())), "ValueError"),
        (lambda: throw(StopIteration()), "StopIteration"),
        (lambda: throw(EOFError()), "EOFError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: None, "returned None"),
        (lambda: threading.Lock(), "cannot pickle"),
        (lambda: (np.ones(1), np.ones(1)), "a sequence of 2 where sample 40 gave an array"),
        (lambda: torch.ones(1, dtype=torch.bfloat16), "NumPy has no bfloat16"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9.*memory"),
    ],
)
def test_every_way_of_failing_is_an_error(uneven, action, words):
    before = children()
    with pytest.raises(ShardkitError, match=f"sample 45 .*shard-000002.tar.*{words}"):
        read(uneven, on_sample(uneven, 45, action), 10, crop=None)
    assert children() <= before


def test_normalize_is_an_error_with_tensors(uneven):
    with pytest.raises(ShardkitError, match="`normalize` and `dtype` apply to PIL images"):
        read(uneven, transforms.ToTensor(), normalize=IMAGENET)


def test_a_stuck_transform_times_out_and_says_where(uneven):
    def dawdle():
        time.sleep(1000)

    with pytest.raises(ShardkitError, match=r"sample 45 .*has not returned") as caught:
        read(uneven, on_sample(uneven, 45, dawdle), crop=None, timeout=1.5)
    assert "in dawdle" in str(caught.value.__cause__)


def test_the_timeout_is_for_one_sample(tmp_path):
    dataset = write_dataset(tmp_path, [16])
    assert read(dataset, lambda image: time.sleep(0.15) or image, threads=1, timeout=1.5)


def test_a_worker_killed_from_outside_is_an_error(uneven):
    before = children()
    with Reader(uneven, 4, transform=np.asarray, crop=CROP, threads=2) as reader:
        list(reader)
        (children() - before).pop().kill()
        with pytest.raises(ShardkitError, match="signal 9"):
            for _ in range(100):
                list(reader)


def test_damage_is_still_a_data_error(copy):
    shard = copy / "shard-000001.tar"
    data = bytearray(shard.read_bytes())
    data[700] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DataError, match=r"sample 40 .*shard-000001.tar.*checksum"):
        read(copy, np.asarray)
