"""Pixels: crop geometry, the native kernel, and the Pillow path that stands in for it."""
