"""Threads that cannot hold up the process's exit, as concurrent.futures' would on a stuck read."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from queue import SimpleQueue
from types import FrameType
from typing import Any, Generic, TypeVar

_JOIN_SECONDS = 2.0
_POLL_SECONDS = 0.2

T = TypeVar("T")


def start(name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"shardkit-{name}", daemon=True)
    thread.start()
    return thread


def join(threads: Iterable[threading.Thread]) -> None:
    """Wait for threads that were told to stop. One that is stuck is left to end by itself."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # a finalizer can run on any thread
            thread.join(max(deadline - time.monotonic(), 0))


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, as it would leave a thread or a lock astray.

    A second one takes effect at once, in case the block never ends.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = 0

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        pressed += 1
        if pressed > 1:
            handler(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed == 1:
            handler(signal.SIGINT, None)


class Latch:
    """An Event that is set once. Ctrl-C can leave an Event or a Future locked, but not this."""

    def __init__(self) -> None:
        self._is_set, self._lock = False, threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._is_set = True
        self._lock.release()

    def wait(self, seconds: float) -> bool:
        if not self._is_set and self._lock.acquire(timeout=seconds):
            self._lock.release()  # for the next who waits
        return self._is_set


class Call(Latch, Generic[T]):
    """Work for another thread. It is set when that has ended, well or badly."""

    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self._work = [work]  # whoever takes it out, to run it or to cancel it, sets the latch
        self._error: BaseException | None = None

    def run(self) -> None:
        if work := self._take():
            try:
                self._value = work()
            except BaseException as error:
                self._error = error
            self.set()

    def cancel(self) -> None:
        """Unless it has begun."""
        if self._take():
            self._error = CancelledError()
            self.set()

    def result(self) -> T:
        while not self.wait(_POLL_SECONDS):
            pass
        if self._error is not None:
            raise self._error
        return self._value

    def _take(self) -> Callable[[], T] | None:
        try:
            return self._work.pop()
        except IndexError:
            return None


def wait_for(latches: Iterable[Latch], seconds: float) -> bool:
    """Whether all are set within so many seconds."""
    deadline = time.monotonic() + seconds
    return all(latch.wait(max(deadline - time.monotonic(), 0)) for latch in latches)


class ThreadPool:
    """Runs calls on `count` threads, which start on first use. With none, on the caller's."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._calls: SimpleQueue[Call[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Call[T]:
        call = Call(work)
        if not self._count:
            call.run()
            return call
        self._calls.put(call)
        if self._closed:
            call.cancel()
        elif len(self._threads) < self._count:
            self._threads.append(start(self._name, self._work))
        return call

    def close(self) -> None:
        """Cancel the calls that have not begun."""
        self._closed = True
        for _ in range(self._count):
            self._calls.put(None)
        join(self._threads)

    def _work(self) -> None:
        while call := self._calls.get():
            if self._closed:
                call.cancel()
            else:
                call.run()
            del call  # or an idle thread would keep a batch alive
