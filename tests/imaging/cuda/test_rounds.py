"""The arena that rounds share."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from shardkit.imaging.cuda.rounds import Arena


@pytest.fixture
def arena():
    return Arena(torch.zeros(4096, dtype=torch.uint8))


def test_rounds_that_fit_together_get_aligned_parts_of_their_own(arena):
    with contextlib.ExitStack() as stack:
        with arena.borrow(1000):
            parts = [stack.enter_context(arena.borrow(size)) for size in (1, 2000)]
        parts += [stack.enter_context(arena.borrow(size)) for size in (1024, 768)]
        assert [part.storage_offset() for part in parts] == [1024, 1280, 0, 3328]


def test_a_large_round_waits_its_turn_and_is_not_overtaken(arena):
    order, asking = [], threading.Event()

    def run(size):
        asking.set()
        with arena.borrow(size):
            order.append(size)

    with ThreadPoolExecutor(2) as pool, arena.borrow(1):
        large = pool.submit(run, 4096)
        assert asking.wait(10) and wait([large], 0.2).not_done
        assert wait([pool.submit(run, 1)], 0.2).not_done
    assert order == [4096, 1]


def test_a_round_that_fails_gives_its_part_back(arena):
    with pytest.raises(RuntimeError), arena.borrow(4096):
        raise RuntimeError
    with arena.borrow(4096) as part:
        assert len(part) == 4096
