"""Where a source's files are kept: a folder, a bucket, a tar or a zip.

Listing any of them gives a Tree of Members, so one rule can find the classes in all.
"""

from shardkit.sources.volumes.listing import Member, Members, Tree, Volume, prefetch_range

__all__ = ["Member", "Members", "Tree", "Volume", "prefetch_range"]
