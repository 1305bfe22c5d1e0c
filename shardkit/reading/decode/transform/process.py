"""One worker process, from outside: how it starts, and how it is made to end.

On Linux it is forked, as a DataLoader's is. Any callable then works, it starts in milliseconds,
and all workers share one copy of torch. `multiprocessing` is not used: it refuses daemonic
parents, and its fresh interpreters run the caller's script again.
"""

import contextlib
import fcntl
import gc
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
import weakref
from typing import IO, Any, NoReturn

from shardkit.errors import UsageError
from shardkit.reading.decode.transform import wire, worker
from shardkit.reading.decode.transform.calls import Calls
from shardkit.reading.decode.transform.generators import reduce_if_global
from shardkit.storage.access import sending_secrets

START_METHOD = "SHARDKIT_START_METHOD"
_TRACEBACK_SECONDS = 0.2
_SPAWNED = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:]\n"
    f"from {__name__} import run_spawned; run_spawned(*map(int, sys.argv[1:3]))"
)

# Each side learns of the other's death when its ends close, so no forked copy may hold them open.
_private: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_private() -> None:
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_private)


def pickled_for_spawning(calls: Calls) -> bytes | None:
    """What a fresh interpreter needs; or None where workers are forked."""
    method = os.environ.get(START_METHOD) or ("fork" if sys.platform == "linux" else "spawn")
    if method == "fork":
        return None
    if method != "spawn":
        raise UsageError(f"{START_METHOD} must be fork or spawn, not {method!r}.")
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            return reduce_if_global(value) or super().reducer_override(value)

    try:
        with sending_secrets():  # the transform may read a Dataset of its own
            Pickler(stream := io.BytesIO()).dump(calls)
        return stream.getvalue()
    except Exception as error:
        raise UsageError(
            f"`{calls.spec.function_name}` cannot be sent to a new process: {error}. "
            f"Let it open such things on first use, or set {START_METHOD}=fork."
        ) from error


class Process:
    def __init__(self, calls: Calls, pickled: bytes | None) -> None:
        self._pickled = pickled
        self._spawned: subprocess.Popen[bytes] | None = None
        self.channel, their_channel = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._notes = _unnamed_file()
        self._notes.write(worker.PROGRESS.pack(worker.NO_SAMPLE, 0))
        _private.update([self.channel, self._lifeline])
        with their_channel, their_lifeline:
            for end in (self.channel, their_channel):
                end.setblocking(True)  # whatever socket.setdefaulttimeout says
            if pickled is None:
                self.pid = _fork(calls, their_channel, self._notes.fileno())
            else:
                self._spawned = _spawn(their_channel, self._notes.fileno(), their_lifeline)
                self.pid = self._spawned.pid
            _kill_on_hangup(their_lifeline, self.pid)
        _private.add(self._notes)

    def introduce(self) -> None:
        """Comes before any request. It may block while a fresh interpreter starts."""
        if self._pickled is not None:
            wire.send(self.channel, self._pickled)

    def progress(self) -> tuple[int, int]:
        """The sample in hand, and a number that changes as work goes on."""
        return worker.PROGRESS.unpack(os.pread(self._notes.fileno(), worker.PROGRESS.size, 0))

    def hang_up(self) -> None:
        """Wake the thread that is talking to it."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def ask_for_traceback(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, worker.DUMP_SIGNAL)
        time.sleep(_TRACEBACK_SECONDS)

    def end(self) -> tuple[int | None, int, str]:
        """Kill it. Gives its exit code, the sample that it had in hand, and what it last wrote."""
        code = None
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # reaped by the caller
            os.kill(self.pid, signal.SIGKILL)
            if self._spawned:
                code = self._spawned.wait()
            else:
                code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.channel, self._lifeline, self._notes:
            words = os.pread(self._notes.fileno(), 1 << 16, worker.PROGRESS.size)
            return code, self.progress()[0], words.decode(errors="replace")


def run_spawned(descriptor: int, notes: int) -> NoReturn:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    _run(lambda: wire.receive(channel), channel, notes)


def _fork(calls: Calls, channel: socket.socket, notes: int) -> int:
    worker.flush_output()  # or the worker would print it again
    # Until the worker has its own handlers, a signal would run the caller's code in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            try:
                # Collecting inherited objects would copy their pages, and free CUDA tensors.
                gc.freeze()
                gc.enable()
                _leave_signals_to_parent()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _run(lambda: calls, channel, notes)
            finally:
                os._exit(1)
        return pid
    finally:
        if collecting:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _spawn(channel: socket.socket, notes: int, lifeline: socket.socket) -> subprocess.Popen[bytes]:
    arguments = map(str, [channel.fileno(), notes, *sys.path])
    return subprocess.Popen(
        [sys.executable, "-c", _SPAWNED, *arguments],
        stdin=subprocess.DEVNULL,
        env={**os.environ, "NO_ALBUMENTATIONS_UPDATE": "1"},  # or its import asks the internet
        pass_fds=[channel.fileno(), notes, lifeline.fileno()],
    )


def _run(load: Any, channel: socket.socket, notes: int) -> NoReturn:
    _private.add(channel)
    try:
        worker.serve(load, channel, notes)
    finally:
        os._exit(1)  # without the caller's exit handlers


def _leave_signals_to_parent() -> None:
    """Ctrl-C and a scheduler's warning reach the whole job. The parent decides what they mean."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)


def _kill_on_hangup(lifeline: socket.socket, pid: int) -> None:
    """Have Linux kill the worker when this process dies, even in a call that never returns.

    Elsewhere a worker ends when it next uses its channel.
    """
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("shardkit-notes"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
