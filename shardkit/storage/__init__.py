"""Where bytes live: ranged reads, atomic publishing and page-cache advice."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from shardkit.storage.local import LocalStore
from shardkit.storage.store import Folder, Store
from shardkit.storage.urls import Url, is_url

__all__ = ["Folder", "LocalStore", "StorageOptions", "Store", "open_store"]

StorageOptions = Mapping[str, Any] | None


def open_store(location: str | os.PathLike[str], storage_options: StorageOptions = None) -> Folder:
    """The folder at a path or a URL. A path has no use for the options."""
    text = os.fspath(location)
    if text.startswith("file://"):
        return LocalStore(unquote(text.removeprefix("file://")))
    if not is_url(text):
        return LocalStore(text)
    from shardkit.storage.remote import RemoteStore  # asyncio and ssl are slow to import

    return RemoteStore(Url.parse(text), storage_options)
