"""The datasets that a command's argument means: itself, or the splits in it."""

import contextlib

from shardkit.errors import DataError, UsageError
from shardkit.format.index import INDEX_NAME
from shardkit.format.manifest import MANIFEST_NAME
from shardkit.sources.names import split_order
from shardkit.storage import Folder
from shardkit.storage.store import Unavailable


def find_splits(root: Folder) -> list[str]:
    """The folders in `root` that hold a dataset, even one that has lost its manifest.

    Empty if `root` is a dataset itself, or cannot be listed: opening it then tells what is wrong.
    """
    try:
        with contextlib.suppress(FileNotFoundError):
            root.size(MANIFEST_NAME)
            return []
        return split_order(
            name
            for name, size in root.entries().items()
            if size is None and not name.startswith(".") and _holds_dataset(root.child(name))
        )
    except Unavailable as error:
        raise DataError(f"Cannot read {root.location}: {error}.") from error
    except (OSError, UsageError):
        return []


def _holds_dataset(folder: Folder) -> bool:
    if folder.location.endswith("/lost+found"):
        return False
    try:
        return bool({MANIFEST_NAME, INDEX_NAME} & folder.entries().keys())
    except PermissionError:  # it must not pass for sound by being left out
        return True
