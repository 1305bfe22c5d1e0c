"""The permissions that a dataset's new files get."""

import functools
import operator
from pathlib import Path

from shardkit.format.manifest import MANIFEST_NAME
from shardkit.storage import Folder, LocalStore
from shardkit.storage.permissions import Permissions


def dataset_permissions(*folders: Folder) -> Permissions | None:
    """Those of a shard in the first of these that is a dataset on a disk, or a folder of splits."""
    for root in (Path(each.location) for each in folders if isinstance(each, LocalStore)):
        for manifest in [*root.glob(MANIFEST_NAME), *sorted(root.glob(f"[!.]*/{MANIFEST_NAME}"))]:
            return Permissions.of(min(manifest.parent.glob("*.tar"), default=manifest))
    return None


def folder_mode(root: Folder, split: str) -> int | None:
    """For a split on a disk: as closed as it is, or else as all others are. None if none tells."""
    if not isinstance(root, LocalStore):
        return None
    others = [each.parent for each in Path(root.location).glob(f"[!.]*/{MANIFEST_NAME}")]
    models = [own] if (own := Path(root.location, split)).exists() else others
    modes = [each.stat().st_mode & 0o777 for each in models]
    return functools.reduce(operator.and_, modes) | 0o700 if modes else None
