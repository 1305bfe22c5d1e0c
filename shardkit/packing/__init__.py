"""Turning a source of images into a packed dataset. See docs/packing.md."""
