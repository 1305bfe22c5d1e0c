"""Small pieces from all over local files, read by one call that leaves the GIL alone.

It is only a quick way. Where it declines or fails, the store's own reads do the work, or name what
is wrong.
"""

import os
from collections.abc import Sequence

import numpy as np

from shardkit.storage import machine

try:
    from shardkit.storage._pieces import read

    _BUILT = True
except ImportError:  # it was installed without a compiler
    _BUILT = False


def read_pieces(
    paths: Sequence[str | None], pieces: np.ndarray, out: np.ndarray, keep_cached: bool
) -> int | None:
    """A row of `pieces` has a place in `paths`, an offset, a size and a place in `out`. The disk is
    asked in that order. Returns how many were not cached, or None if not all were read."""
    if not (_BUILT and all(paths)):
        return None
    names = tuple(os.fsencode(path) for path in paths if path)
    try:
        direct = not keep_cached and machine.is_local_disk(os.stat(names[0]).st_dev)
    except OSError:
        return None
    misses = read(names, pieces.astype(np.int64).tobytes(), out, keep_cached, direct)
    return None if misses < 0 else misses
