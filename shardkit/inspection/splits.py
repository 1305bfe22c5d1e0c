"""The datasets that a command's argument means: itself, or the splits in it."""

import contextlib

from shardkit.errors import DataError, UsageError
from shardkit.format.checking import raise_if_unavailable
from shardkit.format.manifest import MANIFEST_NAME, NoDataset, read_manifest
from shardkit.format.sections import INDEX_NAME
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
            if not _is_vacant(root):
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


def _is_vacant(folder: Folder) -> bool:
    """Whether its manifest is a signpost to no dataset, as in a split that is coming or going."""
    try:
        read_manifest(folder)
    except NoDataset:
        return True
    except DataError as error:
        raise_if_unavailable(error)
    return False


def _holds_dataset(folder: Folder) -> bool:
    if folder.location.endswith("/lost+found"):
        return False
    try:
        names = folder.entries()
        return not _is_vacant(folder) if MANIFEST_NAME in names else INDEX_NAME in names
    except PermissionError:  # it must not pass for sound by being left out
        return True
