"""Where bytes live: ranged reads, atomic publishing and page-cache advice."""

import os

from shardkit.storage.local import LocalStore
from shardkit.storage.store import Store

__all__ = ["LocalStore", "Store", "open_store"]


def open_store(location: str | os.PathLike[str]) -> Store:
    """The folder at `location`."""
    return LocalStore(location)
