import numpy as np

def read(
    paths: tuple[bytes, ...], pieces: bytes, out: np.ndarray, keep_cached: bool, direct: bool, /
) -> int:
    """Each piece is four int64: a place in `paths`, an offset, a size and a place in `out`.

    `direct` tries O_DIRECT first. Returns how many were asked of the disk, or -1 if one could not
    be read.
    """
