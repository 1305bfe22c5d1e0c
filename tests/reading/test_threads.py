import threading
from concurrent.futures import CancelledError

import pytest

from shardkit.reading.threads import Latch, ThreadPool, wait_for


def test_a_latch_wakes_all_who_wait():
    latch, pool = Latch(), ThreadPool("test", 3)
    waiters = [pool.submit(lambda: latch.wait(60)) for _ in range(3)]
    assert not wait_for(waiters, 0.01) and not latch.wait(0)
    latch.set()
    assert wait_for(waiters, 30) and all(each.result() for each in waiters)
    pool.close()


def test_a_call_gives_its_result_or_its_error_unless_it_is_cancelled_in_time():
    pool, begun, go = ThreadPool("test", 1), threading.Event(), threading.Event()
    running = pool.submit(lambda: begun.set() or go.wait(60))
    queued, failing = pool.submit(lambda: 1), pool.submit(lambda: 1 / 0)
    begun.wait(60)
    running.cancel(), queued.cancel(), go.set()
    assert running.result() is True
    with pytest.raises(ZeroDivisionError):
        failing.result()
    pool.close()
    for call in queued, pool.submit(lambda: 1):
        with pytest.raises(CancelledError):
            call.result()
