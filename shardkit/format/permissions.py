"""The permissions that a dataset's new files get."""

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
