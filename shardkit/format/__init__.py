"""The disk format: tar shards, one index and a manifest. See docs/format.md."""
