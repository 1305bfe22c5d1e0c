"""From a path or a URL to a dataset's index."""

import os
from numbers import Real

from shardkit.errors import UsageError
from shardkit.format.index import INDEX_NAME, Index, section_ends
from shardkit.format.manifest import read_manifest
from shardkit.storage import LocalStore, StorageOptions, open_store

CACHE_BYTES = 100 << 30


def open_index(
    location: str | os.PathLike[str],
    storage_options: StorageOptions = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int = CACHE_BYTES,
) -> Index:
    """The manifest never comes from the cache, so a dataset that was replaced is seen to be."""
    if isinstance(cache_bytes, bool) or not (
        isinstance(cache_bytes, Real) and 0 < cache_bytes < 2**62
    ):
        raise UsageError(f"`cache_bytes` must be a positive number, not {cache_bytes!r}.")
    store = open_store(location, storage_options)
    manifest = read_manifest(store)
    if cache_dir is None or isinstance(store, LocalStore):
        return Index(store, manifest)
    from shardkit.storage.cache import BlockCache, CachedStore

    sizes = {shard.name: shard.size for shard in manifest.shards}
    sizes[INDEX_NAME] = section_ends(manifest)[-1]
    cache = BlockCache(cache_dir, int(cache_bytes))
    return Index(CachedStore(store, cache, manifest.encode(), sizes), manifest)
