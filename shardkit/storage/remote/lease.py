"""A lock on a folder in a bucket, where nothing tells that its holder has died.

The holder is whoever created the `lock-N` with the highest N, and it rewrites that file every few
seconds. A file that stops changing is outbid by creating the next, which the server grants to one
writer only. No clocks are compared.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from shardkit.errors import warn
from shardkit.storage.remote.retries import Unsupported
from shardkit.storage.store import Folder, Taken

BEAT_SECONDS = 3.0
_BEATS_MISSED = 10


class Lease:
    """`create` writes a file of the folder, or raises FileExistsError if it is there."""

    def __init__(self, folder: Folder, create: Callable[[str, bytes], None]) -> None:
        self._create = create
        self._folder, self._owner, self._name = folder, secrets.token_hex(8), ""
        self._released = threading.Event()
        self._beater = threading.Thread(target=self._beat, name="shardkit-lease", daemon=True)
        self.lost = False

    def acquire(self) -> None:
        while (numbers := self._numbers()) and not self._is_abandoned(f"lock-{numbers[-1]}"):
            pass  # it was released while we watched
        self._name = f"lock-{numbers[-1] + 1 if numbers else 0}"
        try:
            with contextlib.suppress(FileExistsError):  # it may be ours, if an answer was lost
                self._create(self._name, self._note())
        except Unsupported:  # then the last writer wins, and the others see that as they check
            self._folder.put(self._name, self._note())
        self.check()
        for number in numbers:
            self._folder.remove(f"lock-{number}")
        self._beater.start()

    def check(self) -> None:
        """Ask the server. Raises Taken."""
        if not self.lost:
            newest = [f"lock-{number}" for number in self._numbers()[-1:]] == [self._name]
            self.lost |= not (newest and self._owner.encode() in self._read(self._name))
        if self.lost:
            raise Taken

    def release(self) -> None:
        self._released.set()
        self._beater.join()
        with contextlib.suppress(OSError):
            if self._owner.encode() in self._read(self._name):
                self._folder.remove(self._name)

    def _beat(self) -> None:
        with contextlib.suppress(Taken):
            while not self._released.wait(BEAT_SECONDS):
                with contextlib.suppress(OSError):
                    self.check()
                    self._folder.put(self._name, self._note())

    def _is_abandoned(self, name: str) -> bool:
        """False if it goes away meanwhile. Raises Taken if it is renewed."""
        first = self._read(name)
        if _holder_has_exited(first):
            return True
        for step in range(3 * _BEATS_MISSED):
            if step == 6:
                warn(
                    f"{self._folder.describe(name)} seems to be left from a run that died. Waiting "
                    f"{BEAT_SECONDS * (_BEATS_MISSED - 2):.0f} s more to be sure."
                )
            time.sleep(BEAT_SECONDS / 3)
            if (now := self._read(name)) != first:
                if now:
                    raise Taken
                return False
        return True

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"lock-([0-9]{1,9})", name) for name in self._folder.entries())
        return sorted(int(match[1]) for match in found if match)

    def _read(self, name: str) -> bytes:
        try:
            return self._folder.get(name)
        except FileNotFoundError:
            return b""

    def _note(self) -> bytes:
        holder = {"owner": self._owner, "machine": _machine(), "pid": os.getpid()}
        return json.dumps({**holder, "beat": secrets.token_hex(4)}).encode()


def _machine() -> str:
    """The same wherever a process id means the same process; empty where that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return hashlib.sha256((boot + os.readlink("/proc/self/ns/pid")).encode()).hexdigest()[:16]
    except OSError:
        return ""


def _holder_has_exited(note: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        holder = json.loads(note)
        if holder["machine"] and holder["machine"] == _machine():
            return not os.path.exists(f"/proc/{int(holder['pid'])}")
    return False
