"""Runs the parts in a worker process, which is replaced if it breaks, crashes or hangs.

Only the worker imports torch and shardkit, so nothing that they do can hold up this process.
"""

import contextlib
import ctypes
import faulthandler
import json
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from bench.gpu.report import Report, Result, checked

OpenBench = Callable[[], AbstractContextManager[Any]]

_PR_SET_PDEATHSIG = 1


class Part(NamedTuple):
    name: str
    function: str  # "module:name", which takes the bench and yields results
    runs_peers: bool = False  # which may leave the device in any state


class CannotRun(Exception):
    """The bench lacks a library, or exits with a message: no part can run."""


def supervise(
    parts: Iterable[Part], open_bench: OpenBench, report: Report, time_limit: float, patience: float
) -> None:
    """Return within two seconds of the limit. A part that is silent for `patience` has hung."""
    deadline, left = time.monotonic() + time_limit, deque(parts)
    while left and time.monotonic() < deadline:
        with contextlib.closing(_Worker(left, open_bench)) as worker:
            _follow(worker, left, report, deadline, patience)


def _follow(
    worker: "_Worker", left: deque[Part], report: Report, deadline: float, patience: float
) -> None:
    """Take parts off `left` for as long as this worker can be trusted."""
    while left:
        part = left.popleft()
        report.begin(part.name)
        for kind, content in worker.messages(deadline, patience):
            match kind:
                case "machine":
                    report.describe(content)
                case "result":
                    report.add(part.name, Result(**content))
                case "done":
                    report.finish(part.name)
                    break
                case "stopped" | "cannot run":
                    report.add(part.name, checked("stopped", False, by=content))
                    report.finish(part.name)
                    if kind == "cannot run":
                        raise CannotRun(content)
                    return  # after a fault on the device, every later call of CUDA fails
        else:
            return  # the time is up
        if part.runs_peers:
            return


class _Worker:
    def __init__(self, parts: Iterable[Part], open_bench: OpenBench) -> None:
        self._pipe, sending = multiprocessing.Pipe(duplex=False)
        # Not a multiprocessing.Process: Python would wait for that at exit, and one that is stuck
        # in the driver outlives SIGKILL.
        self._pid = os.fork()
        if not self._pid:
            try:
                os.setpgid(0, 0)  # here too, or it might start a process before the call below
                _work(parts, open_bench, sending)
            finally:
                os._exit(0)
        os.setpgid(self._pid, self._pid)  # so that the processes it starts can be killed with it
        # Kept open, as those processes hold it too: the pipe's end cannot tell of a crash.
        self._sending, self._exit_code = sending, None

    def messages(self, deadline: float, patience: float) -> Iterator[tuple[str, Any]]:
        """Until the deadline. A crash or a hang comes as a message too."""
        heard = time.monotonic()
        while time.monotonic() < deadline:
            ended = self._has_ended()  # asked first, so that its last words are not lost
            if self._pipe.poll(0.05):
                yield json.loads(self._pipe.recv_bytes())
                heard = time.monotonic()
            elif ended:
                code = self._exit_code
                cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                yield "stopped", f"a crash: {cause}"
            elif time.monotonic() - heard > patience:
                self._end_with_stacks()
                yield "stopped", f"a hang: no result for {patience:g} s"

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._wait(1)  # for its memory on the device
        self._pipe.close()
        self._sending.close()

    def _end_with_stacks(self) -> None:
        os.kill(self._pid, signal.SIGUSR1)
        self._wait(0.5)

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self._has_ended() and time.monotonic() < until:
            time.sleep(0.01)

    def _has_ended(self) -> bool:
        if self._exit_code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code is not None


def _work(parts: Iterable[Part], open_bench: OpenBench, pipe: Connection) -> None:
    def send(kind: str, content: Any = None) -> None:
        pipe.send_bytes(json.dumps([kind, content]).encode())  # a pickle could import torch

    # However the supervisor dies, the worker must not keep the device.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    try:
        try:
            bench = open_bench()
        except (ImportError, SystemExit) as error:
            send("cannot run", str(error))
            return
        with bench:
            send("machine", bench.describe())
            for part in parts:
                for result in pkgutil.resolve_name(part.function)(bench):
                    send("result", vars(result))
                send("done")
                if part.runs_peers:
                    break
    except BaseException as error:
        traceback.print_exc()
        send("stopped", repr(error))
