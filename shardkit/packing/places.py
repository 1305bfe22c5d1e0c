"""Where a task leaves a file: on a disk that all nodes share, or in a bucket."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from shardkit.storage import Folder, LocalStore


@dataclass(frozen=True)
class Uploaded:
    """A file in a bucket, with the little of a Path that the rounds use."""

    folder: Folder
    name: str

    def __str__(self) -> str:
        return self.folder.describe(self.name)

    def unlink(self) -> None:
        self.folder.remove(self.name)


Outbox = Path | Folder
Place = Path | Uploaded


def scratch_file(outbox: Outbox, suffix: str) -> Place:
    """A name for one attempt at a task."""
    name = f"{secrets.token_hex(8)}{suffix}"
    return outbox / name if isinstance(outbox, Path) else Uploaded(outbox, name)


def folder_of(place: Place) -> Folder:
    return LocalStore(place.parent) if isinstance(place, Path) else place.folder


@contextlib.contextmanager
def creating(place: Place, *, durable: bool) -> Iterator[BinaryIO]:
    if isinstance(place, Uploaded):
        with place.folder.writing(place.name) as file:
            yield file
        return
    with open(place, "xb", buffering=1 << 20) as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
