"""The times that a source's files had when it was last seen to be what a dataset holds.

They spare a rerun the reading. As they must not change a dataset's bytes, they are an extended
attribute of its manifest. Where there is none, as in a bucket, the source is read.
"""

import contextlib
import os

from shardkit.format.manifest import MANIFEST_NAME, Manifest
from shardkit.packing.opening import OpenSource
from shardkit.sources.base import Source, digest
from shardkit.storage import LocalStore, Store

_ATTRIBUTE = "user.shardkit.source"


def stamp_for(opened: OpenSource, source: Source, manifest: Manifest) -> bytes:
    """Empty if the times do not tell."""
    if not (source.stamp and opened.has_times):
        return b""
    files = sorted(opened.detected.files.values())
    return digest([source.stamp, *files, opened.options, manifest.index.sha256]).encode()


def keep(store: Store, stamp: bytes) -> None:
    if stamp and isinstance(store, LocalStore) and hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.setxattr(store.describe(MANIFEST_NAME), _ATTRIBUTE, stamp)


def has(store: Store, stamp: bytes) -> bool:
    if stamp and isinstance(store, LocalStore) and hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            return os.getxattr(store.describe(MANIFEST_NAME), _ATTRIBUTE) == stamp
    return False
