"""A pool of Ray workers, reached through a child process (ray_host.py).

Ray changes the environment, the signal handlers and the exception hook of the process that
starts it, and allows that process one cluster. In a child, none of that touches the caller.
"""

import contextlib
import functools
import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.storage.access import sending_secrets
from shardkit.text import lines
from shardkit.workers.build import PACKAGE, run_on_build, this_build
from shardkit.workers.pool import WorkerDied, WorkerPool

_START_SECONDS = 180
_HOST = Path(__file__).with_name("ray_host.py")


class RayPool(WorkerPool):
    """Ray starts by the first task. Without an address, it is a private one on this machine."""

    def __init__(self, workers: int | None, address: str | None) -> None:
        self._address, self._limit = address, workers
        self.workers = workers or 1
        self._host: subprocess.Popen[bytes] | None = None
        self._ready = False
        self._has_cores = True
        self._tasks: dict[int, Callable[[], Any]] = {}
        self._tickets = itertools.count()

    @property
    def depth(self) -> int:
        # A cluster runs all that it is given, so there the depth is what enforces `--workers`.
        return self.workers if self._address and self._limit else 2 * self.workers

    def submit(self, task: Callable[[], Any]) -> None:
        if not self._ready:
            self.launch()
            self._await_start()
        ticket = next(self._tickets)
        self._tasks[ticket] = task
        checked = functools.partial(run_on_build, this_build(), task)
        with sending_secrets(), contextlib.suppress(ConnectionError):  # `collect` reports it
            self._connection.send(ticket)
            self._connection.send_bytes(pickle.dumps(checked, 5))

    def collect(self) -> tuple[Any, Any]:
        ticket, outcome, value = self._receive()
        task = self._tasks.pop(ticket)
        if outcome == "died":
            return task, WorkerDied(
                lines(
                    f"Ray's workers keep dying: {value}",
                    "If memory is short, lower --workers. The same command carries on from the "
                    "finished work.",
                )
            )
        if outcome == "failed":
            raise ShardkitError(
                lines(
                    f"A Ray worker cannot run shardkit's task: {value}",
                    "Every node needs the same versions of Python, Ray and shardkit.",
                )
            )
        result = pickle.loads(value)
        if outcome == "raised":
            raise result
        return task, result

    def close(self) -> None:
        if self._host is not None:
            self._connection.close()
            self._host.communicate(b"stop")
            self._log.close()
            self._host, self._ready = None, False

    def launch(self) -> None:
        """Have Ray start in the background."""
        if self._host is not None:
            return
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the caller has set
        theirs.setblocking(True)
        self._connection = Connection(ours.detach())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [str(theirs.fileno()), str(self.workers), self._address or ""]
        with theirs:
            self._host = subprocess.Popen(
                [sys.executable, "-P", _HOST, *arguments],
                stdin=subprocess.PIPE,  # it closes when we die, however we die
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(_search_path())},
                process_group=0,  # Ctrl-C is for us; we then stop the host in good order
            )

    def _await_start(self) -> None:
        answered = self._connection.poll(_START_SECONDS)
        _, _, failure = self._receive() if answered else (0, "", "no answer in three minutes")
        if failure and self._address:
            raise ShardkitError(
                lines(
                    *f"Cannot join the Ray cluster at {self._address}: {failure}".splitlines(),
                    "Check the address with `ray status`, or leave out --ray-address to pack on "
                    "this machine.",
                )
            )
        if failure:
            raise ShardkitError(
                lines(*f"Cannot start Ray: {failure}".splitlines(), "--workers 0 packs without it.")
            )
        self._ready = True

    def _receive(self) -> tuple[int, str, Any]:
        try:
            ticket, outcome, value, cores = self._connection.recv()
        except (EOFError, ConnectionError):
            self._log.seek(0)
            last_words = self._log.read()[-600:].decode(errors="replace").strip()
            raise ShardkitError(
                lines(
                    "Ray stopped in the middle of the pack. The same command carries on from the "
                    "finished work.",
                    *last_words.splitlines(),
                )
            ) from None
        if self._has_cores and not cores and outcome != "failed":
            warn(
                f"The Ray cluster at {self._address} has no CPUs yet, so this waits for a node "
                "that has some. Add one, or leave out --ray-address to work on this machine."
            )
        self.workers, self._has_cores = self._limit or max(1, cores), cores > 0
        return ticket, outcome, value


def _search_path() -> list[str]:
    """Ours, less the script's own folder, unless shardkit came from there."""
    first, *others = map(os.path.abspath, sys.path)
    root = os.path.abspath(PACKAGE.parent)
    return [root, *others] if first == root else [*others, root]
