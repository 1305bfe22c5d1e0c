"""A file that the user has named for a drawing."""

import os
from collections.abc import Callable, Sequence

from shardkit.errors import ShardkitError, UsageError


class PictureFile:
    """It is checked when made, before the work begins."""

    def __init__(self, flag: str, path: str, suffixes: Sequence[str]) -> None:
        self._path = os.path.expanduser(path)
        folder = os.path.dirname(self._path) or "."
        if os.path.splitext(path)[1].lower() not in suffixes:
            raise UsageError(f"{flag} {path}: the name must end in one of {', '.join(suffixes)}.")
        if not os.path.isdir(folder):
            raise UsageError(f"{flag} {path}: there is no folder {folder}. Make it first.")
        target = self._path if os.path.exists(self._path) else folder
        if os.path.isdir(self._path) or not os.access(target, os.W_OK):
            raise UsageError(f"{flag} {path}: it cannot be written. Choose another place.")

    def write(self, save: Callable[[str], None]) -> None:
        try:
            save(self._path)
        except OSError as error:
            raise ShardkitError(f"Cannot write {self._path}: {error.strerror or error}.") from error
